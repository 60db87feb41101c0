//! Judges whether a running gang has stalled, from what all of its nodes have seen.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::{Failure, JobRole, Member, Span};
use rackem_text::excerpt;
use rackem_topology::hostlist;

use crate::{Communicator, Progress, ras};

/// How many ranks a reason names.
const NAMED: usize = 16;

/// The failure names the first rank at fault, if there is one. `progress` has an entry for each member.
pub(crate) fn judge(role: JobRole, members: &[&Member], progress: &[&Progress], timeout: Span) -> Option<Failure> {
    // A node that only hosts steps says from the start that it has succeeded.
    let has_steps = role.step.kind.is_some();
    let working = || progress.iter().enumerate().filter(move |(_, progress)| has_steps || !progress.succeeded);
    let with_gpus = || working().filter(|(place, _)| members[*place].resources.gpus.count() > 0);
    let is_idle = with_gpus().next().is_some() && with_gpus().all(|(_, progress)| progress.activity.gpus_idle);
    // Of ranks that stop together, one is reported first, and that must not single it out.
    let is_any_silent = working().any(|(_, own)| !own.activity.silent_ranks.is_empty());
    let silent = working().filter(|_| is_any_silent).flat_map(|(place, own)| {
        let ranks = BTreeSet::from_iter(own.activity.silent_ranks.iter().chain(&own.activity.fading_ranks).copied());
        ranks.into_iter().map(move |rank| (rank, Some(place)))
    });
    let silent = Vec::from_iter(silent);
    let standstill = ras::standstill(progress);
    let is_hung = standstill.is_some_and(|standstill| standstill.is_hang(progress));
    let has_sign = is_idle || !silent.is_empty() || is_hung;
    let parts = || progress.iter().flat_map(|progress| &progress.activity.communicators);
    if !has_sign && !parts().any(|part| part.overdue) {
        return None;
    }
    // A line can be lost or sit in a buffer, but no rank completes its init before all have joined.
    let complete = BTreeSet::from_iter(parts().filter(|part| part.waiting.len() < part.joined.len()).map(identity));
    // Whichever sign shows first, a rank that is missing is the likely cause.
    let open = parts().filter(|part| (has_sign || part.overdue) && !complete.contains(&identity(part)));
    let open = BTreeSet::from_iter(open.map(identity));
    let missing = open
        .into_iter()
        .rev()
        .map(|one| (one.0, absent(role, members, one, progress)))
        .find(|(_, ranks)| !ranks.is_empty());

    let mut signs = Vec::new();
    signs.extend(
        missing
            .as_ref()
            .map(|(size, absent)| format!("{} never joined NCCL's communicator of {size}", ranks(members, absent))),
    );
    let standstill = standstill.filter(|_| has_sign || missing.is_some());
    signs.extend(standstill.map(|standstill| standstill.describe(members, progress)));
    signs.extend(is_hung.then(|| format!("no collective has been launched for {timeout}")));
    signs.extend((!silent.is_empty()).then(|| format!("no heartbeat for {timeout} from {}", ranks(members, &silent))));
    signs.extend(is_idle.then(|| format!("all of its GPUs have been idle for {timeout}")));
    let suspect = standstill.and_then(|one| one.suspects.first()).map(|first| (first.rank, first.place(progress)));
    let culprit = missing.as_ref().and_then(|(_, absent)| absent.first()).or(suspect.as_ref()).or(silent.first());
    let node = &members.get(culprit.and_then(|(_, place)| *place).unwrap_or(0))?.node;
    let rank = culprit.and_then(|(rank, place)| place.map(|_| *rank));
    let whose = role.name.filter(|_| !has_steps).map(|name| format!("in the role {name}, ")).unwrap_or_default();
    (!signs.is_empty()).then(|| Failure { rank, role: role.id, ..Failure::of_node(node, whose + &signs.join("; ")) })
}

/// Ranks, each with the place of its node among the members if that is known.
type Ranks = Vec<(u32, Option<usize>)>;

fn identity(part: &Communicator) -> (u32, &str) {
    (part.size, &part.id)
}

/// The communicator's ranks that no node has seen join.
fn absent(role: JobRole, members: &[&Member], (size, id): (u32, &str), progress: &[&Progress]) -> Ranks {
    let mut joined = BTreeMap::new();
    for (place, own) in progress.iter().enumerate() {
        let parts = own.activity.communicators.iter().filter(|part| identity(part) == (size, id));
        joined.extend(parts.flat_map(|part| &part.joined).map(|rank| (*rank, place)));
    }
    // Launchers give each node a run of ranks, one for each task or GPU. Any other communicator numbers its own.
    let runs = [role.step.tasks_per_node, members[0].resources.gpus.count()];
    let each = runs.into_iter().map(|each| each as usize).find(|each| {
        // The first node reads an output file that all share.
        each * progress.len() == size as usize
            && joined.iter().all(|(rank, place)| [0, *rank as usize / each].contains(place))
    });
    (0..size)
        .filter(|rank| !joined.contains_key(rank))
        .map(|rank| (rank, each.map(|each| rank as usize / each)))
        .collect()
}

/// Such as `ranks 4, 5 (r1t02)`.
fn ranks(members: &[&Member], ranks: &Ranks) -> String {
    let numbers = Vec::from_iter(ranks.iter().take(NAMED).map(|(rank, _)| rank.to_string())).join(", ");
    let mut text = match ranks.len() {
        1 => format!("rank {numbers}"),
        ..=NAMED => format!("ranks {numbers}"),
        all => format!("ranks {numbers} and {} more", all - NAMED),
    };
    let places =
        BTreeSet::from_iter(ranks.iter().filter_map(|(_, place)| members.get((*place)?)).map(|member| &member.node));
    if !places.is_empty() {
        text += &format!(" ({})", excerpt(&hostlist::compress(places), 200));
    }
    text
}
