//! Holds the figures of a round against the check's floor, and against those of like groups.

use std::collections::BTreeMap;

use rackem_state::{BlockName, Figure, GroupCheck, GroupTest, NodeName, Round, Search, State, TestResult, limits};

use crate::blame::search::{Outcome, judge_figure};

fn are_alike(one: &GroupTest, other: &GroupTest) -> bool {
    (one.trays.len(), one.spans_blocks) == (other.trays.len(), other.spans_blocks)
}

/// The places of the tests whose figures are too low.
pub(super) fn slow_tests(state: &State, check: &GroupCheck, round: &Round) -> Vec<u32> {
    let is_slow = |place: u32, test: &GroupTest| {
        let Some(figure) = test.figure else { return false };
        let baseline = state.baselines().iter().find(|baseline| baseline.is_for(&check.name, test));
        let earlier = baseline.into_iter().flat_map(|baseline| baseline.figures.iter().copied());
        let beside =
            (0..).zip(&round.tests).filter(|(other_place, other)| *other_place != place && are_alike(test, other));
        let beside = beside.filter_map(|(_, other)| other.figure).take(limits::FIGURES_KEPT);
        let peers = Vec::from_iter(earlier.chain(beside).map(Figure::value));
        let (floor, share) = (check.floor.map(Figure::value), check.share_of_median.value());
        judge_figure(figure.value(), floor, &peers, share) == Outcome::Fail
    };
    (0..).zip(&round.tests).filter(|(place, test)| is_slow(*place, test)).map(|(place, _)| place).collect()
}

/// The tray's last slow test, if only the median speaks against the tray and no like group has passed in this search.
/// The median may be from before the whole fleet slowed down, as it can with a new driver.
pub(super) fn unmatched<'a>(check: &GroupCheck, search: &'a Search, tray: &NodeName) -> Option<&'a GroupTest> {
    let tests = || search.rounds.iter().flat_map(|round| &round.tests);
    let is_below_floor =
        |test: &GroupTest| test.figure.zip(check.floor).is_some_and(|(own, floor)| own.value() < floor.value());
    let has_match = |test| tests().any(|other| other.result == Some(TestResult::Passed) && are_alike(test, other));
    let own = || tests().filter(|test| test.trays.contains(tray));
    let mut slow = own().filter(|test| test.result == Some(TestResult::Slow));
    let is_confirmed = own().any(|test| test.result == Some(TestResult::Failed))
        || slow.clone().any(|test| is_below_floor(test) || has_match(test));
    slow.next_back().filter(|_| !is_confirmed)
}

/// A group like the slow one, from the `good` trays, unless one has been tried.
pub(super) fn like_group(
    slow: &GroupTest,
    search: &Search,
    good: &BTreeMap<NodeName, BlockName>,
) -> Option<Vec<NodeName>> {
    let is_like = |test: &GroupTest| are_alike(slow, test) && test.trays.iter().all(|tray| good.contains_key(tray));
    if search.rounds.iter().flat_map(|round| &round.tests).any(is_like) {
        return None;
    }
    let mut blocks = BTreeMap::<_, Vec<NodeName>>::new();
    good.iter().for_each(|(tray, block)| blocks.entry(block).or_default().push(tray.clone()));
    let mut group = match slow.spans_blocks {
        true => blocks.into_values().filter_map(|trays| trays.into_iter().next()).collect(),
        false => blocks.into_values().max_by_key(Vec::len)?,
    };
    group.truncate(slow.trays.len());
    (group.len() == slow.trays.len()).then_some(group)
}
