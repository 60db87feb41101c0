//! `topology` and `hostlist`.

mod discovery;
pub mod place;

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand, ValueEnum};
use rackem_client::api::ApplyTopologyResponse;
use rackem_topology::{Layout, Topologies, files, hostlist};
use serde_json::json;

use self::discovery::Discovery;
pub use self::discovery::exit_for;
use crate::Changing;
use crate::Reading;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show;

/// Reads a topology file and whatever it includes, and prints its warnings.
pub fn read(path: &Path) -> Outcome<Topologies> {
    let load = |path: &Path| rackem_disk::read_limited(path, files::MAX_BYTES).map_err(|error| format!("{error:#}"));
    // As in Slurm, every include starts from the first file's folder.
    let include = &mut |included: &str| load(&path.with_file_name("").join(included));
    let parsed = files::parse(&path.display().to_string(), &load(path).map_err(Exit::bad_input)?, include)
        .map_err(Exit::bad_input)?;
    parsed.warnings.into_iter().for_each(show::warn);
    Ok(parsed.topologies)
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Yaml,
    Conf,
}

#[derive(Subcommand)]
pub enum Topology {
    /// Show a topology.yaml or a topology.conf, or the cluster's own
    Show(Show),
    /// Replace the cluster's topologies. Running jobs stay where they are
    Apply {
        file: PathBuf,
        /// Only check the file against the cluster
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        changing: Changing,
    },
    /// Go back to what discovery finds
    Reset(Changing),
    #[command(flatten)]
    Discovery(Discovery),
}

#[derive(Args)]
pub struct Show {
    file: Option<PathBuf>,
    /// Which topology [default: the default one; with --format yaml, all of them]
    #[arg(long, value_name = "TOPOLOGY")]
    name: Option<String>,
    /// Write a file that Slurm reads too, instead of a table
    #[arg(long, conflicts_with = "json")]
    format: Option<Format>,
    #[command(flatten)]
    reading: Reading,
}

impl Topology {
    pub async fn run(self) -> Outcome {
        let (ApplyTopologyResponse { warnings, changed }, dry_run) = match self {
            Topology::Show(show) => return show.run().await,
            Topology::Discovery(discovery) => return discovery.run().await,
            Topology::Apply { file, dry_run, changing } => {
                let yaml = files::to_yaml(&read(&file)?.list);
                (changing.client()?.apply_topology(yaml.as_bytes(), dry_run).await?, dry_run)
            }
            Topology::Reset(changing) => (changing.client()?.reset_topology().await?, false),
        };
        // Those about the text have been given already, with the user's own file and lines.
        warnings.into_iter().filter(|warning| !warning.starts_with("the topology")).for_each(show::warn);
        show::note(match (changed, dry_run) {
            (false, _) => "rackem: nothing differs",
            (true, true) => "rackem: the topology differs; a dry run, so nothing was changed",
            (true, false) => "rackem: the topology is replaced",
        });
        Ok(())
    }
}

impl Show {
    async fn run(self) -> Outcome {
        let topologies = match &self.file {
            Some(file) => read(file)?,
            None => {
                let yaml = show::fresh(self.reading.reach.client()?.topology().await?);
                files::parse("the cluster's topology", yaml.as_bytes(), &mut |_| Err(String::new()))
                    .map_err(anyhow::Error::from)?
                    .topologies
            }
        };
        let chosen = rackem_console::named::topology(&topologies, self.name.as_deref())?;
        match self.format {
            Some(Format::Yaml) if self.name.is_none() => show::line(files::to_yaml(&topologies.list).trim_end())?,
            Some(Format::Yaml) => show::line(files::to_yaml([chosen]).trim_end())?,
            Some(Format::Conf) => show::line(files::to_conf(chosen).map_err(Exit::bad_input)?.trim_end())?,
            None => print(&topologies, chosen, self.reading.json)?,
        }
        Ok(())
    }
}

fn print(all: &Topologies, chosen: &rackem_topology::Topology, as_json: bool) -> std::io::Result<()> {
    let (kind, sizes, blocks, switches) = match &chosen.layout {
        Layout::Blocks(blocks) => ("block", &blocks.sizes()[..], &blocks.blocks()[..], &[][..]),
        Layout::Tree(tree) => ("tree", &[][..], &[][..], &tree.switches[..]),
        Layout::Flat(()) => ("flat", &[][..], &[][..], &[][..]),
    };
    let effective: Vec<usize> = match &chosen.layout {
        Layout::Blocks(blocks) => blocks.widths().iter().map(|width| width * blocks.base()).collect(),
        _ => Vec::new(),
    };
    let names: Vec<&str> = all.list.iter().map(|topology| topology.name.as_str()).collect();
    if as_json {
        return show::json(&json!({
            "name": chosen.name, "kind": kind, "block_sizes": sizes, "effective_block_sizes": effective,
            "blocks": blocks, "switches": switches, "topologies": names,
        }));
    }
    let listed = effective.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    let facts = [
        Some(("Topology", format!("{} ({kind})", chosen.name))),
        (!effective.is_empty()).then(|| {
            ("Block sizes", listed + if sizes.is_empty() { " (Slurm's default, since none are given)" } else { "" })
        }),
        (names.len() > 1).then(|| ("All topologies", names.join(", "))),
    ];
    show::table(&[], facts.into_iter().flatten().map(|(label, fact)| vec![label.into(), fact]))?;
    if !blocks.is_empty() {
        show::line("")?;
        let rows = blocks
            .iter()
            .map(|block| vec![block.name.to_string(), block.nodes.len().to_string(), hostlist::compress(&block.nodes)]);
        show::table(&["BLOCK", "SIZE", "NODES"], rows)?;
    }
    if let Layout::Tree(tree) = &chosen.layout {
        show::line("")?;
        let rows = switches.iter().zip(tree.levels()).map(|(switch, level)| {
            vec![
                switch.name.to_string(),
                show::or_dash(level),
                hostlist::compress(&switch.nodes) + &hostlist::compress(&switch.switches),
            ]
        });
        show::table(&["SWITCH", "LEVEL", "BELOW IT"], rows)?;
    }
    Ok(())
}

#[derive(Args)]
pub struct Lists {
    /// Names or hostlists; - reads them from standard input
    #[arg(required = true, value_name = "HOSTLIST")]
    lists: Vec<String>,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

#[derive(Subcommand)]
pub enum Hostlist {
    /// Print one name a line
    Expand(Lists),
    /// Print the names, in their order, as one hostlist
    Compress(Lists),
}

impl Hostlist {
    pub fn run(self) -> Outcome {
        let (Hostlist::Expand(Lists { lists, json }) | Hostlist::Compress(Lists { lists, json })) = &self;
        let mut text = lists.join(",");
        if text == "-" {
            let mut bytes = Vec::new();
            std::io::stdin().take(files::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
            if bytes.len() > files::MAX_BYTES {
                return Err(Exit::bad_input(format!(
                    "the input is larger than the limit of {} MiB",
                    files::MAX_BYTES >> 20
                )));
            }
            text = rackem_text::decode(&bytes).map_err(Exit::bad_input)?;
        }
        let names = hostlist::expand(&text).map_err(Exit::bad_input)?;
        Ok(match (&self, json) {
            (Hostlist::Expand(_), true) => show::json(&json!(names)),
            (Hostlist::Expand(_), false) => {
                std::io::stdout().write_all(names.into_iter().map(|name| name + "\n").collect::<String>().as_bytes())
            }
            (Hostlist::Compress(_), true) => show::json(&json!(hostlist::compress(&names))),
            (Hostlist::Compress(_), false) => show::line(hostlist::compress(&names)),
        }?)
    }
}
