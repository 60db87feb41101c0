//! What keeps a pending job out of the queue by its owner's wish: a dependency, a time, or its array's throttle.

use std::fmt;

use rackem_text::array::JobRef;
pub use rackem_text::dependency::After;
use serde::Serialize;

use crate::{Job, JobId, JobState, ListId, Time};

/// A job's place in its array, and all that there is to know of the array, which has no record of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct ArrayTask {
    /// The first task's id. The others follow it, in the order of their indexes.
    pub array: JobId,
    pub index: u32,
    pub count: u32,
    pub min: u32,
    pub max: u32,
    /// 1 if the indexes are not evenly spaced.
    pub step: u32,
    pub throttle: Option<u32>,
}

impl ArrayTask {
    /// Those of all the array's tasks.
    pub fn ids(&self) -> impl Iterator<Item = JobId> + use<> {
        (self.array.0..self.array.0.saturating_add(self.count.into())).map(JobId)
    }
}

/// One job, or all the tasks of an array.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Target {
    pub job: JobId,
    pub whole_array: bool,
}

/// How far a target has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fate {
    /// Every job of it has started, or has finished without.
    pub begun: bool,
    /// Every job of it has.
    pub finished: bool,
    /// How one that did not complete has ended.
    pub failure: Option<JobState>,
}

impl Fate {
    /// That of no jobs, to which others can be joined.
    pub const DONE: Fate = Fate { begun: true, finished: true, failure: None };

    pub fn join(self, other: Fate) -> Fate {
        Fate {
            begun: self.begun && other.begun,
            finished: self.finished && other.finished,
            failure: self.failure.or(other.failure),
        }
    }

    /// Whether it decides or changes a condition of this kind.
    pub(crate) fn tells(self, after: After) -> bool {
        match after {
            After::Start => self.begun,
            After::Any => self.finished,
            After::Ok | After::NotOk => self.finished || self.failure.is_some(),
        }
    }
}

/// A condition on another job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Prerequisite {
    pub after: After,
    pub target: Target,
    /// The array and index of a target that is one task, by which people know it.
    pub array: Option<JobId>,
    pub index: Option<u32>,
}

impl Prerequisite {
    pub fn name(&self) -> JobRef {
        JobRef { id: self.array.unwrap_or(self.target.job).0, index: self.index }
    }
}

/// A condition that has gone the wrong way. It stays so, even if its target is requeued.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Unmet {
    pub prerequisite: Prerequisite,
    pub ending: JobState,
}

impl fmt::Display for Unmet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, word) = (self.prerequisite.name(), self.prerequisite.after.word());
        write!(f, "its dependency {word}:{name} can never be met, because ")?;
        match (self.prerequisite.target.whole_array, self.ending) {
            (true, JobState::Completed) => write!(f, "every task of array {name} completed"),
            (true, _) => write!(f, "a task of array {name} did not complete"),
            (false, JobState::Cancelled) => write!(f, "job {name} was cancelled"),
            (false, ending) => write!(f, "job {name} {ending}"),
        }
    }
}

/// What is left of a dependency. Each verdict is taken in as soon as it is known, because finished jobs leave the state.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Dependency {
    /// Undecided. Sorted and distinct.
    pub open: Vec<Prerequisite>,
    pub singleton: bool,
    /// One condition is enough.
    pub any: bool,
    pub unmet: Option<Unmet>,
    /// The list that has its open conditions, in place of `open`. [`crate::State::dependency_of`] gives them.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub list: Option<ListId>,
}

/// What the known fates make of a dependency.
pub(crate) enum Finding {
    /// One condition is enough, and one has been met.
    Met,
    /// All are needed, and this one never will be met.
    Failed(Unmet),
    /// No one condition decides it. This is what is left, which may be nothing.
    Remains(Dependency),
}

impl Finding {
    /// `None` once it is met.
    pub(crate) fn left(self) -> Option<Dependency> {
        match self {
            Finding::Met => None,
            Finding::Failed(unmet) => Some(Dependency { unmet: Some(unmet), ..Dependency::default() }),
            Finding::Remains(left) => (!left.open.is_empty() || left.singleton || left.unmet.is_some()).then_some(left),
        }
    }
}

impl Dependency {
    /// Takes in what is known of the targets. `None` once it is met.
    pub fn learn(&self, fate_of: impl Fn(Target) -> Option<Fate>) -> Option<Dependency> {
        self.examine(fate_of).left()
    }

    pub(crate) fn examine(&self, fate_of: impl Fn(Target) -> Option<Fate>) -> Finding {
        let mut left = Dependency { open: Vec::new(), list: None, ..*self };
        for &prerequisite in &self.open {
            let Some(fate) = fate_of(prerequisite.target).filter(|fate| fate.tells(prerequisite.after)) else {
                left.open.push(prerequisite);
                continue;
            };
            let ending = match (prerequisite.after, fate.failure) {
                (After::Ok, Some(ending)) => ending,
                (After::NotOk, None) => JobState::Completed,
                // One task has failed, so all that is left is for the others to finish.
                (After::NotOk, Some(_)) if !fate.finished => {
                    left.open.push(Prerequisite { after: After::Any, ..prerequisite });
                    continue;
                }
                _ if self.any => return Finding::Met,
                _ => continue,
            };
            let unmet = Unmet { prerequisite, ending };
            if !self.any {
                return Finding::Failed(unmet);
            }
            left.unmet = Some(unmet);
        }
        left.open.sort_unstable();
        left.open.dedup();
        Finding::Remains(left)
    }

    /// Why it can never be met, if it cannot.
    pub fn hopeless(&self) -> Option<Unmet> {
        self.unmet.filter(|_| self.open.is_empty() && !self.singleton)
    }

    /// Whether it is met once the job's namesakes have made way.
    pub(crate) fn turns_on_namesakes(&self) -> bool {
        self.singleton && (self.any || (self.open.is_empty() && self.list.is_none()))
    }
}

impl fmt::Display for Dependency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let left = self.open.iter().copied().chain(self.hopeless().map(|unmet| unmet.prerequisite));
        let jobs = left.map(|one| (one.after, one.name())).collect();
        rackem_text::dependency::Dependency { jobs, singleton: self.singleton, any: self.any, ..Default::default() }
            .fmt(f)
    }
}

impl Job {
    /// `12`, or `12_3`.
    pub fn label(&self) -> JobRef {
        self.task.as_ref().map_or(self.id.0.into(), |task| JobRef { id: task.array.0, index: Some(task.index) })
    }

    pub fn fate(&self) -> Fate {
        let finished = self.state.is_finished();
        Fate {
            begun: finished || self.attempts.iter().rev().any(|attempt| attempt.committed_at.is_some()),
            finished,
            failure: Some(self.state).filter(|state| finished && *state != JobState::Completed),
        }
    }

    /// Whether its `not_before` is its `begin`, and no back-off.
    pub fn awaits_begin(&self) -> bool {
        self.not_before.is_some() && self.not_before == self.spec.begin
    }

    pub fn is_gated(&self) -> bool {
        self.state == JobState::Pending && (self.dependency.is_some() || self.throttled || self.awaits_begin())
    }

    /// Whether it lacks nothing but a place under its array's throttle.
    pub fn awaits_turn(&self) -> bool {
        self.throttled && self.wants_turn()
    }

    pub(crate) fn wants_turn(&self) -> bool {
        self.state == JobState::Pending && self.held_by.is_none() && self.dependency.is_none() && !self.awaits_begin()
    }

    /// When its wait for a first start began.
    pub fn eligible_at(&self) -> Time {
        self.ungated_at.unwrap_or(self.submitted_at)
    }
}
