//! The scheduler's own tests of trays, and how far each search for a bad one has got.
//!
//! An investigation makes one search for each group check. A search has rounds, and a round has tests on groups of
//! trays. Each test is a gang: a job in a table of its own, which no listing, budget or history has.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Serialize;

use crate::{BlockName, Job, JobId, Node, NodeName, State, Time};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct InvestigationId(pub u64);

/// A finite number that a check has printed, or is held against. The state keeps its bits and never computes with it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Figure(u64);

impl Figure {
    pub fn new(value: f64) -> Option<Figure> {
        // Protobuf does not keep the sign of zero.
        value.is_finite().then(|| Figure((value + 0.0).to_bits()))
    }

    pub fn value(self) -> f64 {
        f64::from_bits(self.0)
    }
}

impl JobId {
    /// Far above any job's, and still exact as a number in JSON.
    pub(crate) const FIRST_TEST: JobId = JobId(1 << 52);

    /// Whether it is that of a test's gang.
    pub fn is_test(self) -> bool {
        self >= JobId::FIRST_TEST
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Trigger {
    /// `rackem check`.
    Request,
    /// The trays are new, or back from repair.
    Arrival,
    /// They are idle or spares. It keeps none, and gives way to any job.
    Idle,
    /// `--check-first`.
    BeforeStart,
    /// A gang has crashed, and waits to learn whether that was a tray's fault.
    Crash,
    /// Several jobs have crashed on each of them.
    Record,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Investigation {
    pub id: InvestigationId,
    pub trigger: Trigger,
    /// The one that waits for it.
    pub job: Option<JobId>,
    /// That job's.
    pub user: Option<String>,
    /// Those that are in question. Sorted.
    pub trays: Vec<NodeName>,
    /// Those that it keeps from work, with any that it has borrowed.
    pub kept: Vec<NodeName>,
    pub searches: Vec<Search>,
    /// How many the planner has taken, so that a stale one is refused.
    pub steps: u32,
    pub opened_at: Time,
    pub ended_at: Option<Time>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Search {
    pub check: String,
    pub suspects: Vec<NodeName>,
    pub rounds: Vec<Round>,
    pub finding: Option<Finding>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Round {
    pub tests: Vec<GroupTest>,
    /// Its figures have been compared.
    pub is_scored: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct GroupTest {
    pub trays: Vec<NodeName>,
    pub spans_blocks: bool,
    /// `None` if it could not be started.
    pub gang: Option<JobId>,
    pub result: Option<TestResult>,
    pub figure: Option<Figure>,
    /// Why it did not pass. It is for operators.
    pub note: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum TestResult {
    Passed,
    Failed,
    /// Its tasks succeeded, and its figure was too low.
    Slow,
    Untested,
}

/// Each list is sorted.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub bad: Vec<NodeName>,
    pub suspect_blocks: Vec<BlockName>,
    pub untested: Vec<NodeName>,
}

/// The latest figures with which groups of one kind have passed a check.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct FigureBaseline {
    pub check: String,
    pub trays: u32,
    pub spans_blocks: bool,
    pub figures: Vec<Figure>,
}

impl FigureBaseline {
    pub fn is_for(&self, check: &str, test: &GroupTest) -> bool {
        self.check == check && self.trays as usize == test.trays.len() && self.spans_blocks == test.spans_blocks
    }
}

impl Investigation {
    /// The tests of its latest round that have no result yet.
    pub fn running_tests(&self) -> impl Iterator<Item = &GroupTest> {
        let round = self.searches.last().and_then(|search| search.rounds.last());
        round.into_iter().flat_map(|round| &round.tests).filter(|test| test.result.is_none())
    }

    pub fn rounds(&self) -> usize {
        self.searches.iter().map(|search| search.rounds.len()).sum()
    }

    /// Of all searches together. A tray that is neither bad nor untested has passed each of them.
    pub fn finding(&self) -> Finding {
        let (mut bad, mut blocks) = (BTreeSet::new(), BTreeSet::new());
        let mut passed = BTreeSet::from_iter(self.trays.iter().filter(|_| !self.searches.is_empty()));
        for search in &self.searches {
            let Some(finding) = &search.finding else {
                passed.clear();
                continue;
            };
            bad.extend(finding.bad.iter().cloned());
            blocks.extend(finding.suspect_blocks.iter().cloned());
            passed.retain(|name| {
                search.suspects.binary_search(name).is_ok() && finding.untested.binary_search(name).is_err()
            });
        }
        let untested = self.trays.iter().filter(|name| !passed.contains(name) && !bad.contains(*name));
        Finding {
            untested: untested.cloned().collect(),
            bad: Vec::from_iter(bad),
            suspect_blocks: Vec::from_iter(blocks),
        }
    }
}

impl Job {
    /// Whether its last attempt has crashed or stalled in a way that a tray could have caused.
    pub fn has_unexplained_crash(&self) -> bool {
        // A session's end may come from its login host.
        let is_session = self.spec.first_step.kind == Some(crate::Kind::Session);
        self.attempt().filter(|attempt| attempt.has_crashed() && !is_session).is_some_and(|attempt| {
            let is_foreseen = attempt.exit_code.is_some_and(|status| self.spec.retry.never_on_exit.contains(status));
            !is_foreseen && attempt.first_failure.as_ref().is_some_and(|first| !first.out_of_memory)
        })
    }

    /// Whether it waits for group checks: to start its attempt, or to learn whose fault that one's crash was.
    pub fn awaits_checks(&self) -> bool {
        self.investigation.is_some() && !self.id.is_test()
    }
}

impl State {
    pub fn investigation(&self, id: InvestigationId) -> Option<&Arc<Investigation>> {
        self.investigations.get(&id)
    }

    /// Oldest first, with some that have ended.
    pub fn investigations(&self) -> impl Iterator<Item = &Arc<Investigation>> {
        // Mostly there are none, and even an empty walk allocates.
        (!self.investigations.is_empty()).then(|| self.investigations.values()).into_iter().flatten()
    }

    pub fn has_investigations_of(&self, other: &State) -> bool {
        self.investigations.ptr_eq(&other.investigations) || self.investigations == other.investigations
    }

    pub fn baselines(&self) -> &[FigureBaseline] {
        &self.header.baselines
    }

    /// Whether an investigation for this job, or for none, may have the node once what is stopping there has gone.
    pub fn is_open_to_tests(&self, node: &Node, job: Option<JobId>) -> bool {
        node.is_testable()
            && node.working_holds().all(|hold| hold.stopped_at.is_some() || hold.attempt.job.is_test())
            && self.claimants(&node.name).iter().all(|claimant| Some(*claimant) == job)
    }
}
