//! Judges whether a running gang has stalled, from what all of its nodes have seen.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::{Attempt, Failure, Span};
use rackem_text::excerpt;
use rackem_topology::hostlist;

use crate::{Communicator, Progress};

/// How many ranks a reason names.
const NAMED: usize = 16;

/// The failure names the first rank at fault, if there is one. `progress` has an entry for each member.
pub(crate) fn judge(attempt: &Attempt, progress: &[&Progress], timeout: Span) -> Option<Failure> {
    let working = || progress.iter().enumerate().filter(|(_, progress)| !progress.succeeded);
    let with_gpus = || working().filter(|(place, _)| attempt.members[*place].resources.gpus.count() > 0);
    let is_idle = with_gpus().next().is_some() && with_gpus().all(|(_, progress)| progress.activity.gpus_idle);
    let silent =
        working().flat_map(|(place, own)| own.activity.silent_ranks.iter().map(move |rank| (*rank, Some(place))));
    let silent = Vec::from_iter(silent);
    let open = working().flat_map(|(_, progress)| &progress.activity.communicators);
    let open = open.filter(|one| !one.waiting.is_empty()).max_by_key(|one| (one.overdue, one.size));
    let is_overdue = open.is_some_and(|one| one.overdue);
    if !is_idle && !is_overdue && silent.is_empty() {
        return None;
    }

    let mut signs = Vec::new();
    // Whichever sign shows first, a rank that is missing is the likely cause.
    let missing = open.map(|open| (open.size, missing_from(open, progress)));
    match &missing {
        Some((size, (absent, _))) if !absent.is_empty() => {
            signs.push(format!("{} never joined NCCL's communicator of {size}", ranks(attempt, absent)));
        }
        Some((_, (_, waiting))) if is_overdue => {
            signs.push(format!("NCCL's init has not finished in {timeout} for {}", ranks(attempt, waiting)));
        }
        _ => {}
    }
    signs.extend((!silent.is_empty()).then(|| format!("no heartbeat for {timeout} from {}", ranks(attempt, &silent))));
    signs.extend(is_idle.then(|| format!("all of its GPUs have been idle for {timeout}")));
    let culprit = missing.as_ref().and_then(|(_, (absent, _))| absent.first()).or(silent.first());
    let node = &attempt.members.get(culprit.and_then(|(_, place)| *place).unwrap_or(0))?.node;
    let rank = culprit.and_then(|(rank, place)| place.map(|_| *rank));
    Some(Failure { rank, ..Failure::of_node(node, signs.join("; ")) })
}

/// Ranks, each with the place of its node among the members if that is known.
type Ranks = Vec<(u32, Option<usize>)>;

/// The ranks that no node has seen join, and those that have joined and still wait.
fn missing_from(open: &Communicator, progress: &[&Progress]) -> (Ranks, Ranks) {
    let (mut joined, mut waiting) = (BTreeMap::new(), Vec::new());
    for (place, own) in progress.iter().enumerate() {
        for part in own.activity.communicators.iter().filter(|part| (&part.id, part.size) == (&open.id, open.size)) {
            joined.extend(part.joined.iter().map(|rank| (*rank, place)));
            waiting.extend(part.waiting.iter().map(|rank| (*rank, Some(place))));
        }
    }
    // Launchers give each node an equal run of ranks. That is assumed only if those that have joined bear it out.
    let each = Some(open.size as usize / progress.len()).filter(|each| {
        each * progress.len() == open.size as usize
            && joined.iter().all(|(rank, place)| *rank as usize / each == *place)
    });
    let absent = (0..open.size).filter(|rank| !joined.contains_key(rank));
    (absent.map(|rank| (rank, each.map(|each| rank as usize / each))).collect(), waiting)
}

/// Such as `ranks 4, 5 (r1t02)`.
fn ranks(attempt: &Attempt, ranks: &Ranks) -> String {
    let numbers = Vec::from_iter(ranks.iter().take(NAMED).map(|(rank, _)| rank.to_string())).join(", ");
    let mut text = match ranks.len() {
        1 => format!("rank {numbers}"),
        ..=NAMED => format!("ranks {numbers}"),
        all => format!("ranks {numbers} and {} more", all - NAMED),
    };
    let places = BTreeSet::from_iter(
        ranks.iter().filter_map(|(_, place)| attempt.members.get((*place)?)).map(|member| &member.node),
    );
    if !places.is_empty() {
        text += &format!(" ({})", excerpt(&hostlist::compress(places), 200));
    }
    text
}
