//! The nodes' health, their group checks, their GPUs, idle and stranded trays, and IMEX channels.

use std::collections::{BTreeMap, BTreeSet};

use rackem_lifecycle::{conditions, widespread_troubles};
use rackem_proto::api::NodeState;
use rackem_scheduler::Capacity;
use rackem_state::{ChannelId, Domain, Node, State, TrayResult};

use super::sheet::Sheet;
use crate::views;

pub const NAMED_BLOCKS: usize = 500;
pub const NAMED_CONDITIONS: usize = 500;
const STATES: [(NodeState, &str); 5] = [
    (NodeState::Ready, "ready"),
    (NodeState::Suspect, "suspect"),
    (NodeState::Down, "down"),
    (NodeState::Draining, "draining"),
    (NodeState::Drained, "drained"),
];
/// Those that most need a person come first, since not every node may be named.
const KINDS: [&str; 18] = [
    "needs-person",
    "quarantined",
    "leftover",
    "domain",
    "cut-off",
    "no-witnesses",
    "fatal",
    "fault",
    "silent",
    "unreported",
    "warning",
    "repair",
    "backoff",
    "drain",
    "reboot",
    "kept",
    "suspect-block",
    "group-check",
];

pub fn write(sheet: &mut Sheet, state: &State, capacity: &Capacity, smallest_piece: Option<u32>) {
    let nodes: Vec<&Node> = state.nodes().map(|node| &**node).collect();
    health(sheet, state, &nodes, capacity);
    let widespread = widespread_troubles(state).into_iter().map(|(_, nodes)| nodes).max().unwrap_or(0) as f64;
    sheet.gauge(
        "rackem_nodes_failing_together",
        "The most nodes on which one check began to fail together",
        widespread,
    );
    group_checks(sheet, &nodes);
    gpus(sheet, &nodes);
    trays(sheet, &nodes, smallest_piece);
    channels(sheet, &nodes, state);
}

fn health(sheet: &mut Sheet, state: &State, nodes: &[&Node], capacity: &Capacity) {
    let count = |has: &dyn Fn(&Node) -> bool| nodes.iter().filter(|node| has(node)).count() as f64;
    let states = STATES.map(|(state, word)| ([word], count(&|node| views::node_state(node) == state)));
    sheet.gauges("rackem_nodes", "As `rackem nodes` shows them", ["state"], states);
    sheet.gauge("rackem_nodes_unenforced", "Nodes whose jobs have no sandbox", count(&|node| !node.inventory.isolated));

    let mut by_kind = BTreeMap::from(KINDS.map(|kind| (kind, Vec::new())));
    for node in nodes {
        for kind in BTreeSet::from_iter(conditions(state, capacity, node).iter().map(|condition| condition.kind)) {
            by_kind.entry(kind).or_default().push(node.name.as_str());
        }
    }
    let counts = by_kind.iter().map(|(kind, names)| ([*kind], names.len() as f64));
    sheet.gauges("rackem_nodes_with_condition", "Nodes that have this kind of condition", ["kind"], counts);
    let named = KINDS.into_iter().flat_map(|kind| by_kind[kind].iter().map(move |name| ([*name, kind], 1.0)));
    sheet.gauges("rackem_node_condition", "1 while the node has it", ["node", "kind"], named.take(NAMED_CONDITIONS));
}

fn group_checks(sheet: &mut Sheet, nodes: &[&Node]) {
    let count = |has: &dyn Fn(&Node) -> bool| nodes.iter().filter(|node| has(node)).count() as f64;
    let under_test =
        count(&|node| node.record.kept_for.is_some() || node.holds.iter().any(|hold| hold.attempt.job.is_test()));
    sheet.gauge("rackem_trays_under_test", "Trays that run a group check, or are kept for one", under_test);
    // One beyond the limit on convictions is out only once it has its turn to drain.
    let convicted =
        count(&|node| node.record.clearance.is_barred() || (node.conviction().is_some() && node.repair.is_some()));
    sheet.gauge("rackem_trays_convicted", "Trays that have been found bad, and are still out", convicted);
    let marked = nodes.iter().filter(|node| node.record.last_result == Some(TrayResult::SuspectBlock));
    let blocks = BTreeSet::from_iter(marked.map(|node| &node.block)).len() as f64;
    sheet.gauge("rackem_blocks_suspect", "Blocks in which a group check fails, and no tray explains that", blocks);
}

fn gpus(sheet: &mut Sheet, nodes: &[&Node]) {
    let (mut held, mut idle, mut out) = (0.0, 0.0, 0.0);
    for node in nodes {
        let free = f64::from(node.free().gpus.count());
        held += node.inventory.gpus.len() as f64 - free;
        *if node.is_healthy() { &mut idle } else { &mut out } += free;
    }
    let series = [(["held"], held), (["idle"], idle), (["out_of_service"], out)];
    sheet.gauges("rackem_gpus", "Those that a job holds count as held on any node", ["state"], series);
}

#[derive(Default)]
struct Block {
    idle: u32,
    busy: u32,
    out: u32,
}

/// Idle and stranded mean what they do in a report.
fn trays(sheet: &mut Sheet, nodes: &[&Node], smallest_piece: Option<u32>) {
    let mut blocks = BTreeMap::<_, Block>::new();
    for node in nodes {
        let block = blocks.entry(&node.block).or_default();
        match (node.is_healthy(), node.holds.is_empty()) {
            (false, _) => block.out += 1,
            (true, true) => block.idle += 1,
            (true, false) => block.busy += 1,
        }
    }
    let largest = blocks.values().map(|block| block.idle + block.busy + block.out).max().unwrap_or(0);
    let (piece, idle) = (smallest_piece.unwrap_or(0).min(largest), || blocks.values().map(|block| block.idle));
    sheet.gauge("rackem_trays_idle", "Trays in service with no job on them", idle().sum::<u32>());
    let stranded: u32 = idle().filter(|idle| *idle < piece).sum();
    sheet.gauge("rackem_trays_stranded", "Idle trays in blocks with too few for any queued job", stranded);
    let series = blocks.iter().take(NAMED_BLOCKS).flat_map(|(name, block)| {
        let counts = [("idle", block.idle), ("busy", block.busy), ("out_of_service", block.out)];
        counts.map(|(state, count)| ([name.as_str(), state], count.into()))
    });
    sheet.gauges("rackem_block_trays", "Each block's trays", ["block", "state"], series);
}

#[derive(Default)]
struct Pool {
    /// The least of its nodes'. `None` if it has no node left.
    limit: Option<u32>,
    /// Each id that is not free, and whether it is quarantined.
    held: BTreeMap<ChannelId, bool>,
}

fn channels(sheet: &mut Sheet, nodes: &[&Node], state: &State) {
    let mut pools = BTreeMap::<Domain, Pool>::new();
    for node in nodes {
        let domain = node.domain();
        for hold in node.working_holds() {
            let has_ended = !hold.adopted && state.holder(hold).is_none();
            let moved_to = (domain != hold.domain).then_some((&domain, true));
            for (domain, is_quarantined) in [(&hold.domain, has_ended)].into_iter().chain(moved_to) {
                *pools.entry(domain.clone()).or_default().held.entry(hold.channel).or_default() |= is_quarantined;
            }
        }
        let limit = &mut pools.entry(domain).or_default().limit;
        *limit =
            Some(limit.unwrap_or(u32::MAX).min(node.inventory.imex_channels)).filter(|limit| *limit > 0).or(*limit);
    }
    let count = |which| pools.values().flat_map(|pool| pool.held.values()).filter(|is| **is == which).count() as f64;
    let series = [(["in_use"], count(false)), (["quarantined"], count(true))];
    sheet.gauges("rackem_imex_channels", "Ids that are not free, over all domains", ["state"], series);
    // Id 0 is never used.
    let free = pools.values().filter_map(|pool| Some(pool.limit?.saturating_sub(1 + pool.held.len() as u32)));
    if let Some(fewest) = free.min() {
        sheet.gauge("rackem_imex_channels_fewest_free", "Free ids in the domain that has fewest", fewest);
    }
}
