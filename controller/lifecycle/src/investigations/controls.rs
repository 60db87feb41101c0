//! Tells a check that has broken during a search from trays that are bad.
//!
//! A **control** is a test of trays that have already passed together. It is the last of its round. If a round has no pass
//! and its control has none either, its failures count against nobody. There can be no control before the first pass, so a tray
//! that has failed only until then is tested again before it is convicted.

use std::collections::BTreeSet;

use rackem_state::NodeName;

use crate::blame::search::{Outcome, Test};

type Round = Vec<Test<NodeName>>;

/// Enough to exercise the links between trays.
const TRAYS: usize = 2;

fn has(round: &Round, outcome: Outcome) -> bool {
    round.iter().any(|test| test.outcome == outcome)
}

fn passes(rounds: &[Round]) -> impl DoubleEndedIterator<Item = &Test<NodeName>> {
    rounds.iter().flatten().filter(|test| test.outcome == Outcome::Pass)
}

fn failures(rounds: &[Round]) -> impl DoubleEndedIterator<Item = &Test<NodeName>> {
    rounds.iter().flatten().filter(|test| test.outcome == Outcome::Fail)
}

fn have_passed_together(trays: &[NodeName], rounds: &[Round]) -> bool {
    passes(rounds).any(|pass| trays.iter().all(|tray| pass.trays.contains(tray)))
}

fn has_control(round: &Round, earlier: &[Round]) -> bool {
    round.last().is_some_and(|last| last.trays.len() <= TRAYS && have_passed_together(&last.trays, earlier))
}

/// Whether the latest round has only failures to show, and had no room for a control. The next is then a control alone.
pub(super) fn is_due(rounds: &[Round]) -> bool {
    rounds.split_last().is_some_and(|(last, earlier)| {
        has(last, Outcome::Fail) && !has(last, Outcome::Pass) && !has_control(last, earlier)
    })
}

/// A control to run beside `groups`. A search in which nothing has failed needs none.
pub(super) fn choose(
    rounds: &[Round],
    groups: &[Vec<NodeName>],
    can_use: impl Fn(&NodeName) -> bool,
    spans_blocks: impl Fn(&[NodeName]) -> bool,
) -> Option<Vec<NodeName>> {
    if !rounds.iter().any(|round| has(round, Outcome::Fail)) {
        return None;
    }
    let taken = BTreeSet::from_iter(groups.iter().flatten());
    let free_trays = |pass: &Test<NodeName>| {
        let free = pass.trays.iter().filter(|tray| !taken.contains(tray) && can_use(tray));
        let trays = Vec::from_iter(free.take(TRAYS).cloned());
        // Its result is evidence too. Alone, a tray that has passed only across blocks would be cleared within its own.
        (!trays.is_empty() && spans_blocks(&trays) == spans_blocks(&pass.trays)).then_some(trays)
    };
    passes(rounds).filter_map(free_trays).max_by_key(Vec::len)
}

/// The rounds, with the failures that a control has put in doubt as tests that could not run.
pub(super) fn discount(rounds: &[Round]) -> Vec<Round> {
    let is_void = |place: usize| {
        rounds.get(place).is_some_and(|round| !has(round, Outcome::Pass) && has_control(round, &rounds[..place]))
    };
    let mut kept = rounds.to_vec();
    for (place, round) in kept.iter_mut().enumerate() {
        if is_void(place) || (is_due(&rounds[..=place]) && is_void(place + 1)) {
            round.iter_mut().for_each(|test| test.outcome = Outcome::Untested);
        }
    }
    kept
}

/// Those of the `bad` trays that have not failed since the check first passed anywhere.
pub(super) fn unconfirmed(rounds: &[Round], bad: &[NodeName]) -> Vec<NodeName> {
    let first_pass = rounds.iter().position(|round| has(round, Outcome::Pass)).unwrap_or(rounds.len());
    let confirmed = BTreeSet::from_iter(failures(&rounds[first_pass..]).flat_map(|test| &test.trays));
    bad.iter().filter(|tray| !confirmed.contains(tray)).cloned().collect()
}

/// For as many of these sorted trays as can be had at once, the latest group in which only that tray can have failed.
pub(super) fn retests(rounds: &[Round], trays: &[NodeName], can_use: impl Fn(&NodeName) -> bool) -> Vec<Vec<NodeName>> {
    let passed = BTreeSet::from_iter(passes(rounds).flat_map(|test| &test.trays));
    let (mut taken, mut groups) = (BTreeSet::new(), Vec::new());
    for Test { trays: group, .. } in failures(rounds).rev() {
        let (doubted, others): (Vec<_>, Vec<_>) = group.iter().partition(|tray| trays.binary_search(tray).is_ok());
        let is_telling = doubted.len() == 1 && others.iter().all(|tray| passed.contains(tray));
        let is_free = group.iter().all(|tray| !taken.contains(tray) && can_use(tray));
        if is_telling && is_free && !have_passed_together(group, rounds) {
            taken.extend(group);
            groups.push(group.clone());
        }
    }
    groups
}
