//! `config show` and `config apply`.

use std::path::{Path, PathBuf};

use clap::Subcommand;
use rackem_client::api::{ApplyConfigRequest, ApplyConfigResponse, ConfigChange};
use rackem_text::settings;
use serde_json::json;

use crate::Changing;
use crate::Reading;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show;

#[derive(Subcommand)]
pub enum Config {
    /// Print every key, defaults included, in a form that `apply` takes
    Show(Reading),
    /// Replace the whole configuration, and print the difference
    Apply {
        file: PathBuf,
        /// Only print the difference
        #[arg(long)]
        dry_run: bool,
        /// Go on even if it removes budgets or partitions, shortens the history, or drops limits
        #[arg(long)]
        force: bool,
        /// Print the difference as JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        changing: Changing,
    },
}

pub fn read(path: &Path) -> Outcome<rackem_state::Config> {
    let bytes = rackem_disk::read_limited(path, settings::MAX_BYTES).map_err(Exit::bad_input)?;
    rackem_state::Config::parse(&bytes).map_err(|error| Exit::bad_input(format!("{}: {error}", path.display())))
}

impl Config {
    pub async fn run(self) -> Outcome {
        match self {
            Config::Show(reading) => {
                let text = show::fresh(reading.reach.client()?.config().await?);
                match reading.json {
                    true => show::json(&toml::from_str(&text).map_err(anyhow::Error::from)?)?,
                    false => show::line(text.trim_end())?,
                }
            }
            Config::Apply { file, dry_run, force, json, changing } => {
                // The controller reads the file itself, since it may know keys that this release does not.
                let bytes = rackem_disk::read_limited(&file, settings::MAX_BYTES).map_err(Exit::bad_input)?;
                let request = ApplyConfigRequest { toml: bytes, dry_run, force, ..Default::default() };
                let answer = changing.client()?.replace_config(request).await.map_err(|error| match error {
                    rackem_client::Error::Refused { code: rackem_client::Code::InvalidArgument, message } => {
                        let hint =
                            if file.ends_with("slurm.conf") { "; `rackem import slurm` converts it" } else { "" };
                        Exit::bad_input(format!("{}: {message}{hint}", file.display()))
                    }
                    other => other.into(),
                })?;
                let ApplyConfigResponse { changes, losses } = answer;
                print_changes(&changes, json)?;
                for loss in losses.iter().filter(|_| dry_run && !force) {
                    show::note(rackem_text::printable(&format!("rackem: it needs --force, because it {loss}")));
                }
                if changes.is_empty() || dry_run {
                    show::note(if dry_run {
                        "rackem: a dry run, so nothing was changed"
                    } else {
                        "rackem: nothing differs"
                    });
                }
            }
        }
        Ok(())
    }
}

fn print_changes(changes: &[ConfigChange], as_json: bool) -> std::io::Result<()> {
    if as_json {
        return show::json(
            &changes.iter().map(|ConfigChange { key, old, new }| json!({"key": key, "old": old, "new": new})).collect(),
        );
    }
    for ConfigChange { key, old, new } in changes {
        for (sign, value) in [('-', old), ('+', new)] {
            value
                .iter()
                .try_for_each(|value| show::line(rackem_text::printable(&format!("{sign} {key} = {value}"))))?;
        }
    }
    Ok(())
}
