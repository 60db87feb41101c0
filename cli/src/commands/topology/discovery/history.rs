//! The versions of the discovered topology: a cluster's, or those in a service's folder.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use rackem_client::Client;
use rackem_client::api::{DiscoveryStatus, GetTopologyHistoryResponse};
use rackem_discovery::service::{Archive, DEFAULT_SOURCE, Files, Store};
use rackem_discovery::{Model, changes};
use rackem_topology::hostlist;
use serde_json::json;

use crate::Reach;
use crate::Reading;
use rackem_console::exit::{Exit, Outcome, REFUSED};
use rackem_console::show::{self, moment, or_dash};

const POLL: Duration = Duration::from_millis(200);
const OVERRIDDEN: &str = "a topology file is applied, so the scheduler follows that; `rackem topology reset` undoes it";

#[derive(Args)]
struct Place {
    /// The folder of a `topology serve` or `generate`, in place of the cluster
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// That of some requests to the API [default: the configured providers', or else the only one]
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
    #[command(flatten)]
    reading: Reading,
}

enum Keeper {
    Cluster(Client),
    Folder(Archive),
}

impl Keeper {
    async fn history(&self, source: &str) -> Outcome<GetTopologyHistoryResponse> {
        Ok(match self {
            Keeper::Cluster(client) => show::fresh(client.topology_history(Some(source)).await?),
            Keeper::Folder(archive) => archive.history(source).map_err(super::exit_for)?,
        })
    }

    /// Version 0 is the empty one before the first.
    async fn model(&self, source: &str, number: u64) -> Outcome<Model> {
        let json = match self {
            _ if number == 0 => return Ok(Model::default()),
            Keeper::Cluster(client) => client.topology_model(Some(source), number).await?.value,
            Keeper::Folder(archive) => archive.json(source, number).map_err(super::exit_for)?,
        };
        Model::from_json(&json).map_err(super::exit_for)
    }
}

impl Place {
    /// Also gives the source's name and history.
    async fn open(&self) -> Outcome<(Keeper, String, GetTopologyHistoryResponse)> {
        let keeper = match &self.dir {
            Some(folder) => Keeper::Folder(Archive(Files::open(folder).map_err(Exit::bad_input)?.records())),
            None => Keeper::Cluster(self.reading.reach.client()?),
        };
        let mut source = self.source.clone().unwrap_or(DEFAULT_SOURCE.into());
        let mut history = keeper.history(&source).await?;
        if let ([only], []) = (&history.sources[..], &history.versions[..])
            && self.dir.is_some()
        {
            source = only.name.clone();
            history = keeper.history(&source).await?;
        }
        Ok((keeper, source, history))
    }
}

fn to_the_second(time: Option<prost_types::Timestamp>) -> String {
    or_dash(moment(time).map(|at| format!("{at:.0}")))
}

#[derive(Args)]
pub struct History {
    /// Print this version's model, as JSON
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    version: Option<u64>,
    #[command(flatten)]
    place: Place,
}

impl History {
    pub async fn run(self) -> Outcome {
        let (keeper, source, history) = self.place.open().await?;
        if let Some(number) = self.version {
            return Ok(show::line(keeper.model(&source, number).await?.to_json())?);
        }
        let GetTopologyHistoryResponse { versions, sources, status, overridden, .. } = history;
        let DiscoveryStatus { last_success, alarm, alarm_since, warnings, .. } = status.unwrap_or_default();
        if self.place.reading.json {
            let versions = versions.iter().map(|one| {
                json!({
                    "version": one.number, "found_at": show::time(one.found_at), "nodes": one.nodes,
                    "cause": one.cause, "changes": one.summary,
                })
            });
            let sources = sources.iter().map(|one| json!({"name": one.name, "provider": one.provider}));
            return Ok(show::json(&json!({
                "source": source, "versions": Vec::from_iter(versions), "sources": Vec::from_iter(sources),
                "last_success": show::time(last_success), "alarm": alarm, "alarm_since": show::time(alarm_since),
                "warnings": warnings, "overridden": overridden,
            }))?);
        }
        let rows = versions.into_iter().map(|one| {
            vec![one.number.to_string(), to_the_second(one.found_at), one.nodes.to_string(), one.summary, one.cause]
        });
        show::table(&["VERSION", "FOUND", "NODES", "CHANGES", "CAUSE"], rows)?;
        let others =
            sources.iter().filter(|one| one.name != source).map(|one| format!("{} ({})", one.name, one.provider));
        let facts = [
            last_success.map(|_| format!("Last success: {}", to_the_second(last_success))),
            alarm.map(|alarm| format!("ALARM since {}: {alarm}", to_the_second(alarm_since))),
            others.reduce(|all, next| format!("{all}, {next}")).map(|others| format!("Other sources: {others}")),
        ];
        facts.iter().flatten().try_for_each(|fact| show::line(rackem_text::printable(fact)))?;
        warnings.into_iter().chain(overridden.then(|| OVERRIDDEN.into())).for_each(show::warn);
        Ok(())
    }
}

#[derive(Args)]
pub struct Diff {
    /// [default: the one before the last]
    from: Option<u64>,
    /// [default: the last]
    to: Option<u64>,
    #[command(flatten)]
    place: Place,
}

impl Diff {
    pub async fn run(self) -> Outcome {
        let (keeper, source, history) = self.place.open().await?;
        let last = history.versions.last().ok_or_else(|| Exit::new(REFUSED, "discovery has found no version yet"))?;
        let (from, to) = (self.from.unwrap_or(last.number - 1), self.to.unwrap_or(last.number));
        let changes = changes(&keeper.model(&source, from).await?, &keeper.model(&source, to).await?);
        if self.place.reading.json {
            return Ok(show::json(&json!({"from": from, "to": to, "changes": changes}))?);
        }
        if changes.is_empty() {
            show::note(format_args!("rackem: versions {from} and {to} are the same"));
            return Ok(());
        }
        let row = |one: rackem_discovery::Change| {
            vec![one.change.into(), hostlist::compress(one.nodes), or_dash(one.from), or_dash(one.to)]
        };
        Ok(show::table(
            &["CHANGE", "NODES", &format!("VERSION {from}"), &format!("VERSION {to}")],
            changes.into_iter().map(row),
        )?)
    }
}

#[derive(Args)]
pub struct Refresh {
    /// Take the result even if it is empty or much smaller than the last
    #[arg(long)]
    accept_shrink: bool,
    #[command(flatten)]
    reach: Reach,
}

impl Refresh {
    pub async fn run(self) -> Outcome {
        let client = self.reach.client()?;
        let asked_at = moment(client.refresh_topology(self.accept_shrink).await?.asked_at);
        loop {
            let GetTopologyHistoryResponse { versions, status, overridden, .. } =
                client.topology_history(None).await?.value;
            let no_leader =
                || Exit::new(REFUSED, "the controllers have no leader; the next one begins with a discovery");
            let DiscoveryStatus { last_try, alarm, warnings, .. } = status.ok_or_else(no_leader)?;
            if moment(last_try) >= asked_at {
                alarm.map_or(Ok(()), |alarm| Err(Exit::new(REFUSED, alarm)))?;
                warnings.into_iter().chain(overridden.then(|| OVERRIDDEN.into())).for_each(show::warn);
                show::note(match versions.last() {
                    Some(last) if moment(last.found_at) >= asked_at => {
                        format!("rackem: version {}: {}", last.number, last.summary)
                    }
                    Some(last) => format!("rackem: nothing differs from version {}", last.number),
                    None => "rackem: no node has an NVLink domain or a switch yet".into(),
                });
                return Ok(());
            }
            tokio::time::sleep(POLL).await;
        }
    }
}
