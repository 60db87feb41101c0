//! `sinfo`.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use rackem_client::api::{Node, NodeState, Partition};
use rackem_topology::hostlist;
use serde_json::{Value, json};

use super::format::{self, Field, Format, Listing, Order};
use super::json::Document;
use super::nodes::{self, Site, is_silent, total, used};
use super::options::Options;
use super::request;
use super::times::{date, short_clock};
use rackem_console::exit::{Exit, Outcome};

/// One row: nodes that are alike in every column but those that count or list them.
struct Group {
    partition: Rc<Partition>,
    nodes: Vec<Rc<Node>>,
}

/// The letters of the columns that count or list.
const SUMS: &str = "DNAFC";
const IN_JSON: &str = "Partition,StateLong,CPUs,Memory,Gres,GresUsed,Features,Reason";
/// The states that can be asked for, by any start of their names.
const STATES: &str = "idle mixed allocated down drain drained draining drng fail no_respond completing reserved maint \
    planned future unknown blocked";

impl Group {
    fn of_first(&self, value: impl Fn(&Node) -> String) -> String {
        self.nodes.first().map_or("n/a".into(), |node| value(node))
    }

    fn features(&self) -> String {
        self.nodes.first().map_or("(null)".into(), |node| nodes::features(node))
    }

    fn state(&self, name: fn((&'static str, &'static str)) -> &'static str) -> String {
        self.of_first(|node| format!("{}{}", name(nodes::state(node)), if is_silent(node) { "*" } else { "" }))
    }

    /// Allocated, idle, other and total, of what `amounts` says that each node has in use and in all.
    fn sums(&self, amounts: fn(&Node) -> (u32, u32)) -> [u64; 4] {
        let mut sums = [0u64; 4];
        for node in &self.nodes {
            let (used, total) = amounts(node);
            sums[0] += u64::from(used);
            sums[if node.state() == NodeState::Ready && node.set_aside.is_none() { 1 } else { 2 }] +=
                u64::from(total - used);
            sums[3] += u64::from(total);
        }
        sums
    }

    fn counts(&self, amounts: fn(&Node) -> (u32, u32)) -> [String; 4] {
        self.sums(amounts).map(|sum| sum.to_string())
    }

    /// Its nodes are alike in the fields of [`IN_JSON`].
    fn json(&self) -> Option<Value> {
        let first = self.nodes.first()?;
        let counted = |[allocated, idle, other, total]: [u64; 4]| json!({"allocated": allocated, "idle": idle, "other": other, "total": total});
        let (mut nodes, mut cpus) = (counted(self.sums(whole)), counted(self.sums(cpus)));
        nodes["nodes"] = self.nodes.iter().map(|node| node.name.as_str()).collect();
        (cpus["minimum"], cpus["maximum"]) = (total(first).cpus.into(), total(first).cpus.into());
        let (memory, features) = (total(first).memory_bytes >> 20, first.features.join(","));
        Some(json!({
            "partition": {"name": self.partition.name, "partition": {"state": [nodes::partition_state(&self.partition)]}},
            "node": {"state": nodes::state_and_flags(first)},
            "nodes": nodes,
            "cpus": cpus,
            "memory": {"minimum": memory, "maximum": memory},
            "gres": {"total": nodes::typed_gres(first, total(first).gpus), "used": nodes::typed_gres(first, used(first).gpus)},
            "features": {"total": features, "active": features},
            "reason": {"description": first.reason()},
        }))
    }
}

fn whole(node: &Node) -> (u32, u32) {
    (u32::from(!node.jobs.is_empty()), 1)
}

fn cpus(node: &Node) -> (u32, u32) {
    (used(node).cpus, total(node).cpus)
}

static FIELDS: &[Field<Group>] = &[
    Field('P', "Partition", "PARTITION", |row| {
        row.partition.name.clone() + if row.partition.default { "*" } else { "" }
    }),
    Field('R', "PartitionName", "PARTITION", |row| row.partition.name.clone()),
    Field('L', "DefaultTime", "DEFAULTTIME", |row| {
        row.partition.default_time.map_or("n/a".into(), |limit| short_clock(Some(limit.seconds)))
    }),
    Field('D', "Nodes", "NODES", |row| row.nodes.len().to_string()),
    Field('N', "NodeList", "NODELIST", |row| hostlist::compress(row.nodes.iter().map(|node| &node.name))),
    Field('A', "NodeAI", "NODES(A/I)", |row| row.counts(whole)[..2].join("/")),
    Field('F', "NodeAIOT", "NODES(A/I/O/T)", |row| row.counts(whole).join("/")),
    Field('C', "CPUsState", "CPUS(A/I/O/T)", |row| row.counts(cpus).join("/")),
    Field('n', "NodeHost", "HOSTNAMES", |row| row.of_first(|node| node.name.clone())),
    Field('o', "NodeAddr", "NODE_ADDR", |row| row.of_first(|node| node.name.clone())),
    Field('t', "StateCompact", "STATE", |row| row.state(|names| names.1)),
    Field('T', "StateLong", "STATE", |row| row.state(|names| names.0)),
    Field('c', "CPUs", "CPUS", |row| row.of_first(|node| total(node).cpus.to_string())),
    Field('m', "Memory", "MEMORY", |row| row.of_first(|node| (total(node).memory_bytes >> 20).to_string())),
    Field('e', "FreeMem", "FREE_MEM", |row| {
        row.of_first(|node| (node.free.unwrap_or_default().memory_bytes >> 20).to_string())
    }),
    Field(' ', "AllocMem", "ALLOCMEM", |row| row.of_first(|node| (used(node).memory_bytes >> 20).to_string())),
    Field('G', "Gres", "GRES", |row| row.of_first(|node| nodes::gres(total(node).gpus))),
    Field(' ', "GresUsed", "GRES_USED", |row| row.of_first(|node| format!("gpu:{}", used(node).gpus))),
    Field('f', "Features", "AVAIL_FEATURES", Group::features),
    Field('b', "Features_Act", "ACTIVE_FEATURES", Group::features),
    Field('E', "Reason", "REASON", |row| row.of_first(|node| node.reason.clone().unwrap_or("none".into()))),
    Field('H', "Timestamp", "TIMESTAMP", |row| row.of_first(|node| date(nodes::since(node), "Unknown"))),
    Field('V', "Cluster", "CLUSTER", |_| rackem_client::slurm::CLUSTER_NAME.into()),
    Field('a', "Available", "AVAIL", |row| String::from(if row.partition.closed { "inactive" } else { "up" })),
    Field('l', "Time", "TIMELIMIT", |row| {
        row.partition.max_time.map_or("infinite".into(), |limit| short_clock(Some(limit.seconds)))
    }),
    // These are the same for every partition and node, or are not known.
    Field('s', "Size", "JOB_SIZE", |_| "1-infinite".into()),
    Field('r', "Root", "ROOT", |_| "no".into()),
    Field('h', "OverSubscribe", "OVERSUBSCRIBE", |_| "NO".into()),
    Field('g', "Groups", "GROUPS", |_| "all".into()),
    Field('i', "Reservation", "RESERVATION", |_| String::new()),
    Field('w', "Weight", "WEIGHT", |_| "1".into()),
    Field('d', "Disk", "TMP_DISK", |_| "0".into()),
    Field('z', "SocketCoreThread", "S:C:T", |_| "N/A".into()),
    Field('O', "CPUsLoad", "CPU_LOAD", |_| "N/A".into()),
    Field('u', "User", "USER", |_| "Unknown".into()),
    Field('U', "UserLong", "USER", |_| "Unknown".into()),
];

pub async fn run(mut options: Options) -> Outcome {
    options.expect_no_words()?;
    let (by_node, is_long) = (options.has("Node"), options.has("long"));
    let (has_reasons, is_summary) = (options.has("list-reasons"), options.has("summarize"));
    options.add_variables("SINFO_", "PARTITION SORT")?;
    options.add_variables("SINFO_", if by_node || is_long || has_reasons || is_summary { "" } else { "FORMAT" })?;
    let usual = match (has_reasons, is_summary, by_node, is_long) {
        (true, _, _, true) => "%20E %12U %19H %6t %N",
        (true, ..) => "%20E %9u %19H %N",
        (_, true, ..) => "%#P %.5a %.10l %.16F %N",
        (.., true, true) => "%#N %.6D %#P %.11T %.4c %.8z %.6m %.8d %.6w %.8f %20E",
        (.., true, false) => "%#N %.6D %#P %6t",
        (.., true) => "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %.11i %N",
        _ => "%#P %.5a %.10l %.6D %.6t %N",
    };
    let format = match options.has("json") {
        true => Format::by_names(FIELDS, IN_JSON).map_err(anyhow::Error::msg)?,
        false => Format::choose(&options, FIELDS, usual)?,
    };
    let order = Order::choose(&options, FIELDS, if by_node { "N" } else { "" })?;
    let (partitions, states) = (options.list("partition"), options.list("states").join(",").to_lowercase());
    let states = Vec::from_iter(states.split(',').filter(|state| !state.is_empty()));
    if let Some(state) = states.iter().find(|state| !STATES.split(' ').any(|known| known.starts_with(**state))) {
        return Err(Exit::bad_input(format!("Invalid node state specified: {state}; there are {STATES}")));
    }
    let client = super::client(None)?;
    let names = BTreeSet::from_iter(request::listed_nodes(&client, &request::hostlist_in(&options, "nodes")?).await?);
    let silence = options.get("dead responding").map(|given| given.name() == "dead");
    let is_chosen = |node: &Node| {
        (names.is_empty() || names.contains(&node.name))
            && (states.is_empty() || states.iter().any(|state| is_in(node, state)))
            && silence.is_none_or(|silence| silence == is_silent(node))
            && (!has_reasons || node.state() != NodeState::Ready || nodes::takes_no_gangs(node))
    };

    let groups = async || -> Outcome<Vec<Group>> {
        let site = Site::read(&client).await?;
        let nodes = Vec::from_iter(site.nodes.into_iter().map(Rc::new));
        let (mut rows, mut places, mut seen) = (Vec::<Group>::new(), BTreeMap::new(), BTreeSet::new());
        for (partition, members) in
            site.partitions.into_iter().filter(|(one, _)| partitions.is_empty() || partitions.contains(&one.name))
        {
            let (partition, mut chosen) = (Rc::new(partition), members);
            chosen.retain(|member| is_chosen(&nodes[*member]));
            if chosen.is_empty() && format.has("PR") && !by_node {
                rows.push(Group { partition: partition.clone(), nodes: Vec::new() });
            }
            for member in chosen {
                let single = Group { partition: partition.clone(), nodes: vec![nodes[member].clone()] };
                let alike = format.columns.iter().filter(|column| !SUMS.contains(column.field.0));
                let key = (by_node.then_some(member), Vec::from_iter(alike.map(|column| column.field.3(&single))));
                let place = *places.entry(key).or_insert(rows.len());
                match (rows.get_mut(place), seen.insert((place, member))) {
                    (Some(row), true) => row.nodes.extend(single.nodes),
                    (Some(_), false) => {}
                    (None, _) => rows.push(single),
                }
            }
        }
        Ok(rows)
    };
    if format::is_json(&options) {
        return Ok(Document::new("sinfo").finish(groups().await?.iter().filter_map(Group::json))?);
    }
    format::print(&options, async || {
        let mut listing = Listing::new(&format, &order);
        listing.add(&groups().await?);
        Ok(listing.text(!options.has("noheader")))
    })
    .await
}

fn is_in(node: &Node, asked: &str) -> bool {
    let (full, short) = nodes::state(node);
    // As in Slurm, a mixed node counts as allocated too.
    let also = [(full == "mixed", "allocated"), (is_silent(node), "no_respond")];
    let also = also.into_iter().filter(|(is_so, _)| *is_so).map(|(_, name)| name);
    [full, short].into_iter().chain(also).any(|name| name.starts_with(asked))
}
