//! `scontrol show`.

use std::io::Write;

use rackem_text::printable;
use rackem_topology::{Layout, NodeName, hostlist};
use serde_json::Value;

use super::records::{self, Record};
use super::{choose, topology};
use crate::jobs::{Entry, Folder};
use crate::json::{self, Document};
use crate::nodes::{self, Site, total};
use crate::options::Options;
use crate::selection;
use crate::selection::Selection;
use crate::steps::Named;
use crate::{FOLLOWS, client, request, squeue};
use rackem_console::exit::{Exit, Outcome};

const KINDS: &str = "jobs jobid nodes nodename partitions partitionname hostnames hostlist hostlistsorted topology \
    config steps reservations reservationname";

pub async fn run(options: &Options, words: &[String]) -> Outcome {
    // `job=7` is `job 7`.
    let first = words.first().map(|word| word.splitn(2, '=').map(String::from));
    let words = Vec::from_iter(first.into_iter().flatten().chain(words.iter().skip(1).cloned()));
    let (kind, words) = (choose(words.first(), KINDS)?, &words[1..]);
    let name = Some(words.join(",")).filter(|_| !words.is_empty());
    let (kind, found) = match kind {
        "jobs" | "jobid" => return jobs(options, name).await,
        "steps" => ("steps", steps(words).await?),
        "nodes" | "nodename" => ("nodes", listed_nodes(name).await?),
        "partitions" | "partitionname" => ("partitions", partitions(name).await?),
        "reservations" | "reservationname" => ("reservations", reservations(name).await?),
        _ if options.has("json") => return Err(Exit::bad_input(format!("show {kind} has no --json"))),
        "topology" => return print(topology::lines(words).await?),
        "config" => return print(config()),
        _ => return print(hosts(kind, name)?),
    };
    if options.has("json") {
        Ok(Document::new(kind).finish(found.into_iter().map(|one| one.json))?)
    } else if found.is_empty() {
        print(vec![format!("No {kind} in the system")])
    } else {
        print_records(options, found.into_iter().map(|one| one.record).collect())
    }
}

struct Shown {
    record: Record,
    json: Value,
}

fn print_records(options: &Options, records: Vec<Record>) -> Outcome {
    let lines = |record: Record| match options.has("oneliner") {
        true => vec![record.join(" ")],
        false => (record.into_iter().enumerate())
            .map(|(place, line)| if place == 0 { line } else { format!("   {line}") })
            .chain([String::new()])
            .collect(),
    };
    print(records.into_iter().flat_map(lines).collect())
}

fn print(lines: Vec<String>) -> Outcome {
    Ok(std::io::stdout().write_all(String::from_iter(lines.iter().map(|line| printable(line) + "\n")).as_bytes())?)
}

fn hosts(kind: &str, list: Option<String>) -> Outcome<Vec<String>> {
    let own = || ["SLURM_JOB_NODELIST", "SLURM_NODELIST"].into_iter().find_map(|name| std::env::var(name).ok());
    let mut list = list.or_else(own).ok_or_else(|| Exit::bad_input("host list is empty"))?;
    if list.starts_with('/') {
        list = rackem_text::decode_lossy(&rackem_disk::read_limited(list.as_ref(), rackem_topology::files::MAX_BYTES)?);
    }
    let mut names = hostlist::expand(&list).map_err(Exit::bad_input)?;
    if kind == "hostlistsorted" {
        names.sort_by_cached_key(|name| {
            let (prefix, digits) = name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
            (prefix.parse::<NodeName>().ok(), prefix.to_owned(), digits.len(), digits.to_owned())
        });
    }
    Ok(if kind == "hostnames" { names } else { vec![hostlist::compress(names)] })
}

fn config() -> Vec<String> {
    let facts = [
        ("ClusterName", rackem_client::slurm::CLUSTER_NAME.to_owned()),
        ("MaxArraySize", rackem_text::array::MAX_TASKS.to_string()),
        ("SLURM_VERSION", FOLLOWS.to_owned()),
    ];
    facts.map(|(key, value)| format!("{key:<23} = {value}")).into()
}

async fn jobs(options: &Options, ids: Option<String>) -> Outcome {
    let named = selection::references(ids.as_deref().unwrap_or_default())?;
    let (mut folder, mut printed) = (Folder::default(), 0);
    let mut document = options.has("json").then(|| Document::new("jobs"));
    let mut print_rows = |mut rows: Vec<Entry>| {
        squeue::estimate(&mut rows);
        printed += rows.len();
        match &mut document {
            Some(_) if rows.is_empty() => Ok(()),
            Some(document) => Ok(document.print(rows.iter().map(json::job))?),
            None => print_records(options, rows.iter().map(|row| records::job(row, options.has("details"))).collect()),
        }
    };
    if ids.is_none() || !named.is_empty() {
        Selection::default().each_page(&client(None)?, &named, None, async |rows| print_rows(folder.add(rows))).await?;
    }
    print_rows(folder.finish())?;
    match (ids, document) {
        (Some(ids), _) if printed == 0 => {
            Err(Exit::bad_input(format!("Invalid job id specified: there is no job {ids}")))
        }
        (_, Some(document)) => Ok(document.finish([])?),
        _ if printed == 0 => print(vec!["No jobs in the system".into()]),
        _ => Ok(()),
    }
}

async fn steps(ids: &[String]) -> Outcome<Vec<Shown>> {
    let steps = Selection::default().running_steps(&client(None)?, &Named::read(ids)?).await?;
    if steps.is_empty() && !ids.is_empty() {
        return Err(Exit::bad_input(format!("Job step {} not found", ids.join(","))));
    }
    Ok(steps.iter().map(|step| Shown { record: records::step(step), json: json::step(step) }).collect())
}

async fn listed_nodes(list: Option<String>) -> Outcome<Vec<Shown>> {
    let client = client(None)?;
    let site = Site::read(&client).await?;
    let place_of = |name: &String| {
        let place = site.nodes.iter().position(|node| node.name == *name);
        place.ok_or_else(|| Exit::bad_input(format!("Node {name} not found")))
    };
    let places: Vec<usize> = match list {
        Some(list) => request::listed_nodes(&client, &list).await?.iter().map(place_of).collect::<Outcome<_>>()?,
        None => (0..site.nodes.len()).collect(),
    };
    let topologies = nodes::topologies(&client).await?;
    let record = |place: usize| {
        let partitions = site.partitions.iter().filter(|(_, members)| members.binary_search(&place).is_ok());
        let name = site.nodes[place].name.parse().ok();
        let blocks = topologies.list.iter().filter_map(|topology| match &topology.layout {
            Layout::Blocks(all) => {
                Some(format!("{}:{}", topology.name, all.blocks()[all.place_of(name.as_ref()?)?].name))
            }
            _ => None,
        });
        let (node, partitions) = (&site.nodes[place], Vec::from_iter(partitions.map(|(one, _)| one.name.clone())));
        Shown { record: records::node(node, &partitions, blocks.collect()), json: json::node(node, &partitions) }
    };
    Ok(places.into_iter().map(record).collect())
}

async fn partitions(name: Option<String>) -> Outcome<Vec<Shown>> {
    let Site { nodes, mut partitions } = Site::read(&client(None)?).await?;
    partitions.retain(|(partition, _)| name.as_ref().is_none_or(|name| partition.name == *name));
    if let Some(name) = name.filter(|_| partitions.is_empty()) {
        return Err(Exit::bad_input(format!("Partition {name} not found")));
    }
    let shown = partitions.into_iter().map(|(partition, members)| {
        let (count, cpus) = (members.len(), members.iter().map(|place| u64::from(total(&nodes[*place]).cpus)).sum());
        Shown { record: records::partition(&partition, count, cpus), json: json::partition(&partition, count, cpus) }
    });
    Ok(shown.collect())
}

async fn reservations(asked: Option<String>) -> Outcome<Vec<Shown>> {
    let mut found = Vec::new();
    for one in rackem_console::show::fresh(client(None)?.reservations().await?) {
        let name = one.name.clone().unwrap_or(one.id.to_string());
        if asked.as_ref().is_none_or(|asked| *asked == name || *asked == one.id.to_string()) {
            found.push(Shown { record: records::reservation(&one, &name), json: json::reservation(&one, &name) });
        }
    }
    match asked {
        Some(name) if found.is_empty() => Err(Exit::bad_input(format!("Reservation {name} not found"))),
        _ => Ok(found),
    }
}
