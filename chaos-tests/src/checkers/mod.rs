//! Judges a [`History`]. Nothing here knows the controller's code, or takes its word for what ran.
//!
//! A new checker is a function and a row of [`CHECKERS`], with a bug in `seeded-bugs.toml`. It passes every case
//! to [`Findings`], also those that it cannot judge. An excuse names a node and a moment: see [`outages`].

mod attempts;
mod containment;
mod gangs;
mod isolation;
mod linearizability;
#[cfg(test)]
mod made_up;
mod memory;
mod outages;
mod permits;
mod preemption;
mod ranks;
mod replication;
mod roles;
mod sizes;
mod slices;
mod stops;
mod survival;
mod trays;
mod verdict;

use std::collections::BTreeMap;

use serde::Serialize;

use self::verdict::Needs;
pub use self::verdict::{Conclusion, Scope, Verdict};
use crate::History;
use crate::lab::Kind;

pub struct Checker {
    pub name: &'static str,
    pub promise: &'static str,
    needs: Needs,
    check: fn(&History, &mut Findings),
}

const FAILED_TRAY: Needs = Needs::OneOf(&[Kind::Reboot, Kind::Trouble]);
const TROUBLE: Needs = Needs::OneOf(&[Kind::Trouble]);

pub const CHECKERS: &[Checker] = &[
    Checker {
        name: "linearizable",
        promise: "The clients' history is linearizable",
        needs: Needs::Nothing,
        check: linearizability::check,
    },
    Checker {
        name: "P1",
        promise: "No acknowledged job is lost",
        needs: Needs::Nothing,
        check: replication::durability,
    },
    Checker {
        name: "P2",
        promise: "A retried request takes effect once",
        needs: Needs::Nothing,
        check: replication::once,
    },
    Checker {
        name: "P3",
        promise: "A gang gets all that it asked for, and nothing has two holders",
        needs: Needs::Nothing,
        check: isolation::allocation,
    },
    Checker { name: "P4", promise: "A gang starts whole, and once", needs: Needs::Nothing, check: gangs::launch },
    Checker { name: "P5", promise: "A segment stays in one block", needs: Needs::Nothing, check: gangs::segments },
    Checker {
        name: "P6",
        promise: "A channel has one attempt, and a task reaches no other",
        needs: Needs::Nothing,
        check: isolation::channels,
    },
    Checker {
        name: "P7",
        promise: "Nothing is reused until the old processes are gone",
        needs: Needs::Nothing,
        check: isolation::reuse,
    },
    Checker {
        name: "P8",
        promise: "Losing controllers, or a daemon briefly, costs no job",
        needs: Needs::Nothing,
        check: survival::check,
    },
    Checker {
        name: "P9",
        promise: "No lease is broken, and a preemptor gets the place that it cleared",
        needs: Needs::Budgets,
        check: preemption::leases,
    },
    Checker {
        name: "P10",
        promise: "Replicas at one index have one state",
        needs: Needs::Nothing,
        check: replication::agreement,
    },
    Checker {
        name: "P11",
        promise: "Attempts never overlap, and losing controllers pauses no task",
        needs: Needs::Nothing,
        check: permits::check,
    },
    Checker {
        name: "P12",
        promise: "One job, tray or check does only so much harm",
        needs: Needs::OneOf(&[Kind::BadJob, Kind::BadTray, Kind::BadCheck]),
        check: containment::check,
    },
    Checker {
        name: "P13",
        promise: "What a controller keeps does not grow with its history",
        needs: Needs::Nothing,
        check: memory::check,
    },
    Checker {
        name: "fence",
        promise: "A fenced job's attempts never overlap",
        needs: FAILED_TRAY,
        check: gangs::fences,
    },
    Checker {
        name: "warning",
        promise: "A preempted task is warned once, and has its lead",
        needs: Needs::Budgets,
        check: preemption::warnings,
    },
    Checker {
        name: "ranks",
        promise: "The survivors of a kept gang keep their ranks",
        needs: FAILED_TRAY,
        check: ranks::check,
    },
    Checker {
        name: "blame",
        promise: "A node's fault never counts against a job",
        needs: TROUBLE,
        check: trays::blame,
    },
    Checker { name: "repair", promise: "No task begins on a node under repair", needs: TROUBLE, check: trays::repairs },
    Checker {
        name: "hook",
        promise: "A repair hook runs once, and beside no task",
        needs: TROUBLE,
        check: trays::hooks,
    },
    Checker {
        name: "slices",
        promise: "A segment restarts alone, with its ranks and a new start number",
        needs: Needs::Roles,
        check: slices::check,
    },
    Checker {
        name: "roles",
        promise: "Roles share a block, a channel and a node as asked",
        needs: Needs::Roles,
        check: roles::check,
    },
    Checker {
        name: "sizes",
        promise: "Extras give way when needed and in time, and a resize gives no new lease",
        needs: Needs::Simulation,
        check: sizes::check,
    },
    Checker {
        name: "progress",
        promise: "Once the faults end, all work is finished",
        needs: Needs::Nothing,
        check: survival::progress,
    },
];

/// Why a promise does not cover a case, in a few words.
type Excuse = &'static str;

const RESTORED: Excuse = "a restore";

/// One checker's result.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Findings {
    /// How many cases it found right or wrong.
    pub judged: usize,
    /// How many others it let pass, by reason.
    pub excused: BTreeMap<Excuse, usize>,
    pub violations: Vec<String>,
}

impl Findings {
    fn require(&mut self, holds: bool, violation: impl FnOnce() -> String) {
        self.judged += 1;
        self.violations.extend((!holds).then(violation));
    }

    /// The excuse is sought only if the rule does not hold.
    fn require_or(&mut self, holds: bool, excuse: impl FnOnce() -> Option<Excuse>, violation: impl FnOnce() -> String) {
        match (!holds).then(excuse).flatten() {
            Some(excuse) => self.excuse(excuse),
            None => self.require(holds, violation),
        }
    }

    fn excuse(&mut self, excuse: Excuse) {
        *self.excused.entry(excuse).or_default() += 1;
    }

    pub fn excused_count(&self) -> usize {
        self.excused.values().sum()
    }
}
