//! Holds the figures of a round against the check's floor, and against those of like groups.

use rackem_state::{Figure, GroupCheck, GroupTest, Round, State, limits};

use crate::blame::search::{Outcome, judge_figure};

/// The places of the tests whose figures are too low.
pub(super) fn slow_tests(state: &State, check: &GroupCheck, round: &Round) -> Vec<u32> {
    let is_slow = |place: u32, test: &GroupTest| {
        let Some(figure) = test.figure else { return false };
        let baseline = state.baselines().iter().find(|baseline| baseline.is_for(&check.name, test));
        let earlier = baseline.into_iter().flat_map(|baseline| baseline.figures.iter().copied());
        let is_like =
            |other: &GroupTest| (other.trays.len(), other.spans_blocks) == (test.trays.len(), test.spans_blocks);
        let beside = (0..).zip(&round.tests).filter(|(other_place, other)| *other_place != place && is_like(other));
        let beside = beside.filter_map(|(_, other)| other.figure).take(limits::FIGURES_KEPT);
        let peers = Vec::from_iter(earlier.chain(beside).map(Figure::value));
        let (floor, share) = (check.floor.map(Figure::value), check.share_of_median.value());
        judge_figure(figure.value(), floor, &peers, share) == Outcome::Fail
    };
    (0..).zip(&round.tests).filter(|(place, test)| is_slow(*place, test)).map(|(place, _)| place).collect()
}
