//! `rackem import slurm`: Slurm's configuration files in, and a configuration for `config apply` out.

mod accounts;
mod conf;
mod dump;
mod nodes;
mod partitions;
mod policy;
mod setting;

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Subcommand;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show;
use serde_json::json;
use toml::{Table, Value};

use self::accounts::Accounts;
use self::nodes::Nodes;
use self::partitions::Partitions;
use self::policy::Policy;
use self::setting::{Fate, LeftOut, table};

#[derive(Subcommand)]
pub enum Import {
    /// Print a configuration made from Slurm's, and list what it leaves out
    Slurm {
        /// slurm.conf
        #[arg(long, value_name = "FILE")]
        conf: PathBuf,
        /// gres.conf, for the types of the GPUs
        #[arg(long, value_name = "FILE")]
        gres: Option<PathBuf>,
        /// What `sacctmgr dump CLUSTER file=FILE` writes, for budgets and users' limits
        #[arg(long, value_name = "FILE")]
        accounts: Option<PathBuf>,
        /// Print one JSON document, with the configuration, the nodes' settings and what is left out
        #[arg(long)]
        json: bool,
    },
}

struct Imported {
    /// TOML.
    config: String,
    /// Keys for `node.toml`, by hostlist.
    nodes: Vec<(String, Table)>,
    left_out: LeftOut,
}

impl Import {
    pub fn run(self) -> Outcome {
        let Import::Slurm { conf, gres, accounts, json } = self;
        let imported = import(&conf, gres.as_deref(), accounts.as_deref()).map_err(Exit::bad_input)?;
        if json { imported.print_json() } else { imported.print() }
    }
}

impl Imported {
    fn print(&self) -> Outcome {
        show::line(self.config.trim_end())?;
        for (hostlist, keys) in &self.nodes {
            show::line(format!("\n# For node.toml on {hostlist}:"))?;
            for (key, value) in keys {
                show::line(format!("#   {key} = {value}"))?;
            }
        }
        for (place, fate, what, reason) in self.left_out.entries() {
            let words = if fate == Fate::Noted { "note on" } else { "left out" };
            show::note(format_args!("{place}: {words} {}: {reason}", what.join(", ")));
        }
        Ok(())
    }

    fn print_json(&self) -> Outcome {
        let nodes = Vec::from_iter(self.nodes.iter().map(|(names, keys)| json!({"hostlist": names, "settings": keys})));
        let (mut left_out, mut notes) = (Vec::new(), Vec::new());
        for (place, fate, what, reason) in self.left_out.entries() {
            let entries = if fate == Fate::Noted { &mut notes } else { &mut left_out };
            entries.push(json!({"file": place.file.to_string(), "line": place.line, "what": what, "reason": reason}));
        }
        Ok(show::json(&json!({"config": self.config, "nodes": nodes, "left_out": left_out, "notes": notes}))?)
    }
}

fn import(slurm_conf: &Path, gres_conf: Option<&Path>, dump_file: Option<&Path>) -> anyhow::Result<Imported> {
    let mut left_out = LeftOut::default();
    let lines = conf::read(slurm_conf)?;
    let associations = dump_file.map(dump::read).transpose()?.unwrap_or_default();
    let accounts = Accounts::read(&associations, &mut left_out)?;

    // A partition may come before its nodes in the file.
    let (mut nodes, mut partitions, mut policy) = (Nodes::default(), Partitions::default(), Policy::default());
    let (mut set_lines, mut partition_lines) = (Vec::new(), Vec::new());
    for line in &lines {
        match line.head.name().as_str() {
            "nodename" => nodes.add(line, &mut left_out)?,
            "nodeset" => set_lines.push(line),
            "partitionname" => partition_lines.push(line),
            _ => policy.add(line, &accounts, &mut left_out)?,
        }
    }
    let is_slurm_conf = !nodes.is_empty() || !partition_lines.is_empty();
    ensure!(is_slurm_conf, "{} has no NodeName or PartitionName line", slurm_conf.display());
    for line in set_lines {
        nodes.add_set(line, &mut left_out)?;
    }
    for line in &partition_lines {
        partitions.add(line, &mut nodes, &accounts, &mut left_out)?;
    }
    if let Some(last) = partition_lines.last() {
        let cause = "no partition has nodes and a name that rackem takes, and with none every node is open to everyone";
        ensure!(!partitions.tables.is_empty(), "{}: {cause}", last.head.place);
    }
    partitions.mark_default(&mut left_out);
    partitions.rules.extend(policy.rule());
    for line in gres_conf.map(conf::read).transpose()?.unwrap_or_default() {
        nodes.add_gres(&line, &mut left_out)?;
    }

    let budgets = accounts.budgets(&mut left_out);
    let mut config = table([
        ("policy", policy.keys.into()),
        ("partitions", partitions.tables.into()),
        ("rules", Value::Array(partitions.rules)),
        ("budgets", budgets.into()),
        ("limits", accounts.limits.into()),
        ("users", accounts.users.into()),
    ]);
    config
        .retain(|_, part| !part.as_table().is_some_and(Table::is_empty) && !part.as_array().is_some_and(Vec::is_empty));
    let config = toml::to_string(&config)?;
    rackem_state::Config::parse(config.as_bytes()).context("`config apply` would refuse what these files become")?;
    Ok(Imported { config, nodes: nodes.settings(), left_out })
}
