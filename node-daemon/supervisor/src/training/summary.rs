//! Boils any number of steps down to the few that the leader needs, however long it has been away. Pure.

use rackem_proto::node as pb;
use rackem_proto::node::step_report::Kind;

use super::lines::Said;

/// A lower step that comes sooner than this after a higher one is from a rank that lags, and is no rewind.
const LAG_MS: u64 = 3_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Mark {
    step: u64,
    at_ms: u64,
}

#[derive(Clone, Copy)]
struct Rewind {
    from: Mark,
    to: Mark,
}

#[derive(Default)]
pub struct Summary {
    first: Option<Mark>,
    /// The latest.
    rewind: Option<Rewind>,
    saved: Option<Mark>,
    last: Option<Mark>,
}

impl Summary {
    pub fn note(&mut self, said: Said, at_ms: u64) {
        match (said, self.last) {
            (Said::Done(step), _) => self.note_step(Mark { step, at_ms }),
            (Said::Saved(step), _) | (Said::SavedLast, Some(Mark { step, .. })) => self.note_save(Mark { step, at_ms }),
            (Said::SavedLast, None) => {}
        }
    }

    fn note_step(&mut self, mark: Mark) {
        match self.last {
            None => (self.first, self.last) = (Some(mark), Some(mark)),
            Some(last) if mark.step > last.step => self.last = Some(mark),
            Some(last) if mark.step < last.step && mark.at_ms >= last.at_ms + LAG_MS => {
                (self.rewind, self.last) = (Some(Rewind { from: last, to: mark }), Some(mark));
                self.saved.take_if(|saved| saved.step > mark.step);
            }
            Some(_) => {}
        }
    }

    /// One that was written in the background is of an earlier step than the last.
    fn note_save(&mut self, mark: Mark) {
        if self.last.is_none_or(|last| last.step < mark.step) {
            self.note_step(mark);
        }
        if self.saved.is_none_or(|saved| saved.step < mark.step) {
            self.saved = Some(mark);
        }
    }

    /// Oldest first.
    pub fn reports(&self) -> Vec<pb::StepReport> {
        let marks = [
            (Kind::First, self.first),
            (Kind::Done, self.rewind.map(|rewind| rewind.from)),
            (Kind::Rewind, self.rewind.map(|rewind| rewind.to)),
            (Kind::Saved, self.saved),
            (Kind::Done, self.last),
        ];
        let report = |(kind, mark): (Kind, Option<Mark>)| {
            mark.map(|Mark { step, at_ms }| pb::StepReport { kind: kind.into(), step, at_ms })
        };
        let mut reports = Vec::from_iter(marks.into_iter().filter_map(report));
        reports.sort_by_key(|report| report.at_ms);
        reports
    }
}

#[cfg(test)]
mod tests {
    use super::Said::{Done, Saved, SavedLast};
    use super::*;

    /// Each is said at that second.
    fn summary(said: &[(Said, u64)]) -> String {
        let mut summary = Summary::default();
        said.iter().for_each(|(said, second)| summary.note(*said, second * 1_000));
        let show = |report: &pb::StepReport| format!("{:?} {} at {}", report.kind(), report.step, report.at_ms / 1_000);
        Vec::from_iter(summary.reports().iter().map(show)).join(", ")
    }

    #[test]
    fn a_rank_that_lags_and_a_save_that_ends_late_are_no_rewind() {
        let said = [(SavedLast, 0), (Done(1), 1), (Done(3), 2), (Done(2), 2), (Done(3), 9), (Saved(2), 20)];
        assert_eq!(summary(&said), "First 1 at 1, Done 3 at 2, Saved 2 at 20");
    }

    #[test]
    fn a_rewind_keeps_both_of_its_ends_and_only_a_checkpoint_below_it() {
        let said = |step| [(Done(5), 1), (SavedLast, 2), (Done(9), 3), (Done(step), 30), (Done(7), 31)];
        assert_eq!(summary(&said(6)), "First 5 at 1, Saved 5 at 2, Done 9 at 3, Rewind 6 at 30, Done 7 at 31");
        assert_eq!(summary(&said(1)), "First 5 at 1, Done 9 at 3, Rewind 1 at 30, Done 7 at 31");
    }
}
