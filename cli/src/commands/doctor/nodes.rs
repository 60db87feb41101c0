//! The nodes as the controllers know them, and the topology against what they report.

use std::collections::{BTreeMap, BTreeSet};

use rackem_client::api::{GetTopologyHistoryResponse, Node, NodeState};
use rackem_text::{count, excerpt};
use rackem_topology::{Layout, files, hostlist};

use super::report::{Report, Status};
use rackem_console::show::{self, or_dash};

/// Of a hostlist in a message.
const LIST_BYTES: usize = 300;
/// Findings of one kind that get a line each.
const LINES: usize = 10;

pub fn list<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    excerpt(&hostlist::compress(names), LIST_BYTES)
}

fn names(nodes: &[Node], has: impl Fn(&Node) -> bool) -> Option<String> {
    Some(list(nodes.iter().filter(|node| has(node)).map(|node| &node.name))).filter(|names| !names.is_empty())
}

/// A line for each distinct text among the conditions of these kinds.
fn flag_conditions<'a>(
    report: &mut Report,
    finding: (Status, &'static str),
    nodes: impl IntoIterator<Item = &'a Node>,
    kinds: &[&str],
    fix: &str,
) {
    let mut by_text = BTreeMap::<&str, Vec<&str>>::new();
    for node in nodes {
        for condition in node.conditions.iter().filter(|condition| kinds.contains(&&*condition.kind)) {
            by_text.entry(&condition.text).or_default().push(&node.name);
        }
    }
    flag_texts(report, finding, &by_text, fix);
}

fn flag_texts(
    report: &mut Report,
    (status, check): (Status, &'static str),
    by_text: &BTreeMap<&str, Vec<&str>>,
    fix: &str,
) {
    for (text, names) in by_text.iter().take(LINES) {
        report.flag(status, check, format_args!("{}: {text}", list(names)), fix);
    }
    let rest = BTreeSet::from_iter(by_text.values().skip(LINES).flatten());
    if !rest.is_empty() {
        report.flag(status, check, format_args!("{}: more of the kind", list(rest)), fix);
    }
}

/// Only operators are told of any, so to find none proves nothing.
fn flag_advice(report: &mut Report, nodes: &[Node]) {
    let mut by_text = BTreeMap::<&str, Vec<&str>>::new();
    for node in nodes {
        for advice in &node.advice {
            by_text.entry(advice).or_default().push(&node.name);
        }
    }
    flag_texts(report, (Status::Warning, "advice"), &by_text, "run `rackem doctor host` there, as root");
}

pub fn check(report: &mut Report, nodes: &[Node]) {
    if nodes.is_empty() {
        return report.warn("nodes", "none has joined", "run `rackem enrol` and `rackem node-daemon` on each tray");
    }
    let has = |node: &Node, kind| node.conditions.iter().any(|condition| condition.kind == kind);
    let is_revoked = |node: &Node| node.conditions.iter().any(|condition| condition.text == rackem_lifecycle::REVOKED);
    // An operator who has drained a node knows of it.
    if let Some(revoked) = names(nodes, |node| is_revoked(node) && !has(node, "drain")) {
        let fix = "enrol them again, with a token from `rackem cluster join-token --replace`; or drain them";
        report.fail("nodes", format_args!("revoked: {revoked}"), fix);
    }
    if let Some(down) = names(nodes, |node| node.state() == NodeState::Down && !has(node, "drain") && !is_revoked(node))
    {
        let fix = "start their daemons, and run `rackem doctor` there; `rackem node drain` those that are to stay off";
        report.fail("nodes", format_args!("down: {down}"), fix);
    }
    let up = || nodes.iter().filter(|node| node.state() != NodeState::Down && !has(node, "drain"));
    let resume = "mend them, and then `rackem node resume HOSTLIST`";
    flag_conditions(report, (Status::Failed, "nodes"), up(), &["needs-person", "quarantined"], resume);
    let lesser = ["silent", "unreported", "fault", "fatal", "warning", "backoff"];
    flag_conditions(report, (Status::Warning, "nodes"), up(), &lesser, "if it lasts, run `rackem doctor` there");
    let warnings = up().flat_map(|node| &node.conditions).filter(|condition| condition.kind == "warning");
    if warnings.count() * 2 > nodes.len().max(2) {
        let fix = "look at the check's script, and at what the nodes share; until then no job is stopped for it";
        report.warn("nodes", "checks fail on most of them, so the cause is unlikely to be theirs", fix);
    }
    let ready = nodes.iter().filter(|node| node.state() == NodeState::Ready).count();
    if ready == 0 {
        report.fail("nodes", "none takes work", "`rackem nodes` gives each one's reason");
    }
    report.otherwise_ok("nodes", format_args!("{ready} of {} are ready", nodes.len()));

    match names(nodes, |node| !node.isolated) {
        Some(open) => {
            let fix = "run their daemons as root, without `unenforced` in node.toml";
            report.warn("isolation", format_args!("jobs have no sandbox on {open}"), fix);
        }
        None => report.ok("isolation", "every node enforces it"),
    }
    let fix = "run `rackem doctor host` there, and see `nvidia-imex-ctl -N`, `ibstat` and `nvidia-smi -q`";
    flag_conditions(report, (Status::Failed, "interconnect"), nodes, &["cut-off"], fix);
    report.otherwise_ok("interconnect", "no node is cut off from its IMEX peers, its NVLink domain or an RDMA port");
    let fix = "let trays reach each other's `address` on the UDP port `witness_port`";
    flag_conditions(report, (Status::Warning, "witnesses"), nodes, &["no-witnesses"], fix);
    report.otherwise_ok("witnesses", "no node has failed to reach them");
    let fix = "bring the nodes back; if they are powered off for good, `rackem node confirm-dead HOSTLIST`";
    flag_conditions(report, (Status::Warning, "channels"), nodes, &["leftover"], fix);
    report.otherwise_ok("channels", "none is quarantined");
    flag_advice(report, nodes);
}

/// `yaml` is what the cluster places by: an operator's topologies if they are `applied`, and else what was found.
pub fn check_topology(report: &mut Report, nodes: &[Node], yaml: &str, applied: bool) {
    let correct = match applied {
        true => "correct the file, and `rackem topology apply` it",
        false => "correct `block` in node.toml, or the provider's data",
    };
    flag_conditions(
        report,
        (Status::Failed, "topology"),
        nodes,
        &["domain"],
        &format!("check the tray's NVLink cabling and partition, or {correct}"),
    );
    let mut blocks_of = BTreeMap::<&str, BTreeSet<&str>>::new();
    let fitting = nodes.iter().filter(|node| node.conditions.iter().all(|condition| condition.kind != "domain"));
    for node in fitting.filter(|node| node.state() != NodeState::Down) {
        node.nvlink_domain.iter().for_each(|domain| _ = blocks_of.entry(domain).or_default().insert(&node.block));
    }
    for (domain, blocks) in blocks_of.iter().filter(|(_, blocks)| blocks.len() > 1).take(LINES) {
        let message = format!("the NVLink domain {domain} is split among the blocks {}", list(blocks));
        report.warn("topology", message, format_args!("unless that is meant, {correct}"));
    }
    if applied {
        check_listed(report, nodes, yaml, correct);
    }
    let blocks = count(BTreeSet::from_iter(nodes.iter().map(|node| &node.block)).len(), "block");
    report.otherwise_ok("topology", format_args!("{blocks}, with no node in another NVLink domain than its block's"));
}

fn check_listed(report: &mut Report, nodes: &[Node], yaml: &str, correct: &str) {
    let topologies = match files::parse("the topology", yaml.as_bytes(), &mut |_| Err(String::new())) {
        Ok(parsed) => parsed.topologies,
        Err(error) => return report.skip("topology", format_args!("this rackem cannot read it: {error}")),
    };
    let joined = BTreeSet::from_iter(nodes.iter().map(|node| node.name.as_str()));
    let absent = list(topologies.nodes().into_iter().filter(|name| !joined.contains(name.as_str())));
    if !absent.is_empty() {
        let message = format!("it lists nodes that have not joined: {absent}");
        report.warn("topology", message, format_args!("enrol them and start their daemons, or {correct}"));
    }
    for topology in topologies.list.iter().filter(|topology| topology.layout != Layout::Flat(())) {
        let listed = BTreeSet::from_iter(topology.layout.nodes().into_iter().map(|name| name.as_str()));
        if let Some(left_out) = names(nodes, |node| !listed.contains(node.name.as_str())) {
            let message = format!("{} leaves out {left_out}, where only one-node jobs can run", topology.name);
            report.warn("topology", message, correct);
        }
    }
}

pub fn check_discovery(report: &mut Report, history: &GetTopologyHistoryResponse) {
    let status = history.status.clone().unwrap_or_default();
    if let Some(alarm) = &status.alarm {
        let message = format!("it has failed since {}: {alarm}", or_dash(show::time(status.alarm_since)));
        report.fail("discovery", message, "mend that, and `rackem topology refresh`; the last good version is in use");
    }
    for warning in status.warnings.iter().take(LINES) {
        report.warn("discovery", warning, "see `rackem topology history`");
    }
    match show::time(status.last_success) {
        Some(time) => report.otherwise_ok("discovery", format_args!("it last succeeded at {time}")),
        None if status.alarm.is_none() => report.skip("discovery", "it is off, or has not run yet"),
        None => {}
    }
}
