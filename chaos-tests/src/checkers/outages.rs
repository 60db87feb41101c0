//! When nodes and a leader may have been out of touch. Every excuse takes its bounds in time from here.

use crate::History;
use crate::history::{Fault, Harm, Micros, SECOND};

/// With no fault, the longest that news takes from a node or a client, through the log, to another node.
const ROUND_TRIP: Micros = 3 * SECOND;

/// From and to, inclusive.
pub type Span = (Micros, Micros);

pub fn silences(harm: &Harm, node: &String) -> bool {
    matches!(harm, Harm::Silences(nodes) if nodes.contains(node)) || matches!(harm, Harm::Reboots(one) if one == node)
}

/// Whether it may keep the node's news from the log, or the log's from the node.
pub fn parts(harm: &Harm, node: &String) -> bool {
    matches!(harm, Harm::None | Harm::Restores) || silences(harm, node)
}

/// These faults, with the time to reconnect after each, joined where they touch. Sorted.
fn outages(history: &History, counts: impl Fn(&Harm) -> bool) -> Vec<Span> {
    let span = |fault: &Fault| {
        // A restore forgets all that was heard since its backup.
        let backup = history.backup.filter(|_| fault.harm == Harm::Restores);
        (backup.unwrap_or(fault.begin), fault.end + history.setup.reconnect)
    };
    let mut spans = Vec::from_iter(history.faults.iter().filter(|fault| counts(&fault.harm)).map(span));
    spans.sort_unstable();
    let mut joined = Vec::<Span>::new();
    for (begin, end) in spans {
        match joined.last_mut() {
            Some(last) if begin <= last.1 => last.1 = last.1.max(end),
            _ => joined.push((begin, end)),
        }
    }
    joined
}

/// Whether these faults add up to an outage that had this length at some time in the span.
pub fn was_outage(history: &History, counts: impl Fn(&Harm) -> bool, length: Micros, (from, to): Span) -> bool {
    // A node may have been between two leaders as its fault began.
    let lead_time = length.saturating_sub(history.setup.reconnect);
    outages(history, counts).iter().any(|&(begin, end)| end - begin >= length && begin + lead_time <= to && end >= from)
}

/// Whether the node may have been unheard for `node_timeout`, at some time in this span.
pub fn was_silenced(history: &History, node: &String, span: Span) -> bool {
    was_outage(history, |harm| silences(harm, node), history.setup.node_timeout, span)
}

/// Whether a fault touched one of these nodes in the span.
pub fn was_harmed(history: &History, nodes: &[String], span: Span) -> bool {
    let counts = |harm: &Harm| match harm {
        Harm::Sickens { node, .. } => nodes.contains(node),
        Harm::FailsEverywhere => true,
        _ => nodes.iter().any(|node| silences(harm, node)),
    };
    was_outage(history, counts, 0, span)
}

/// Whether a fault touched the controllers in the span.
pub fn was_leaderless(history: &History, span: Span) -> bool {
    was_outage(history, |harm| matches!(harm, Harm::None | Harm::Restores), 0, span)
}

/// Whether a fault touched the controllers or these nodes in the span.
pub fn was_disturbed(history: &History, nodes: &[String], span: Span) -> bool {
    was_harmed(history, nodes, span) || was_leaderless(history, span)
}

fn partings(history: &History, nodes: &[String]) -> Vec<Span> {
    let counts = |harm: &Harm| matches!(harm, Harm::None | Harm::Restores) || nodes.iter().any(|one| parts(harm, one));
    outages(history, counts)
}

/// By when the controllers must have acted on what these nodes knew at `at`.
pub fn heard_by(history: &History, nodes: &[String], at: Micros) -> Micros {
    let trip = ROUND_TRIP + history.setup.slack;
    let mut by = at + trip;
    for (begin, end) in partings(history, nodes) {
        if begin <= by {
            by = by.max(end + trip);
        }
    }
    by
}

/// The oldest news that may still have been on its way to or from these nodes at `at`.
pub fn unheard_since(history: &History, nodes: &[String], at: Micros) -> Micros {
    let trip = ROUND_TRIP + history.setup.slack;
    let mut since = at.saturating_sub(trip);
    for (begin, end) in partings(history, nodes).into_iter().rev() {
        if end >= since {
            since = since.min(begin.saturating_sub(trip));
        }
    }
    since
}
