//! Judges a [`History`]. Nothing here knows the controller's code, or takes its word for what ran.

mod gangs;
mod isolation;
mod linearizability;
mod preemption;
mod replication;
mod survival;
mod trays;

use serde::Serialize;

use crate::History;

pub struct Checker {
    pub name: &'static str,
    pub promise: &'static str,
    check: fn(&History, &mut Findings),
}

pub const CHECKERS: [Checker; 18] = [
    Checker { name: "linearizable", promise: "The clients' history is linearizable", check: linearizability::check },
    Checker { name: "P1", promise: "No acknowledged job is lost", check: replication::durability },
    Checker { name: "P2", promise: "A retried request takes effect once", check: replication::once },
    Checker {
        name: "P3",
        promise: "A gang gets all that it asked for, and nothing has two holders",
        check: isolation::allocation,
    },
    Checker { name: "P4", promise: "A gang starts whole, and once", check: gangs::launch },
    Checker { name: "P5", promise: "A segment stays in one block", check: gangs::segments },
    Checker {
        name: "P6",
        promise: "A channel has one attempt, and a task reaches no other",
        check: isolation::channels,
    },
    Checker { name: "P7", promise: "Nothing is reused until the old processes are gone", check: isolation::reuse },
    Checker { name: "P8", promise: "Losing controllers, or a daemon briefly, costs no job", check: survival::check },
    Checker {
        name: "P9",
        promise: "No lease is broken, and a preemptor gets the place that it cleared",
        check: preemption::leases,
    },
    Checker { name: "P10", promise: "Replicas at one index have one state", check: replication::agreement },
    Checker { name: "fence", promise: "A fenced job's attempts never overlap", check: gangs::fences },
    Checker {
        name: "warning",
        promise: "A preempted task is warned once, and has its lead",
        check: preemption::warnings,
    },
    Checker { name: "ranks", promise: "The survivors of a kept gang keep their ranks", check: trays::ranks },
    Checker { name: "blame", promise: "A node's fault never counts against a job", check: trays::blame },
    Checker { name: "repair", promise: "No task begins on a node under repair", check: trays::repairs },
    Checker { name: "hook", promise: "A repair hook runs once, and beside no task", check: trays::hooks },
    Checker { name: "progress", promise: "Once the faults end, all work is finished", check: survival::progress },
];

/// One checker's result.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Findings {
    /// How many things it could have found wrong.
    pub judged: usize,
    pub violations: Vec<String>,
}

impl Findings {
    fn require(&mut self, holds: bool, violation: impl FnOnce() -> String) {
        self.judged += 1;
        self.violations.extend((!holds).then(violation));
    }
}

/// In the order of [`CHECKERS`].
pub struct Verdict(pub Vec<Findings>);

impl Verdict {
    pub fn of(history: &History) -> Verdict {
        let run = |checker: &Checker| {
            let mut findings = Findings::default();
            (checker.check)(history, &mut findings);
            findings
        };
        Verdict(CHECKERS.iter().map(run).collect())
    }

    pub fn rows(&self) -> impl Iterator<Item = (&'static Checker, &Findings)> {
        CHECKERS.iter().zip(&self.0)
    }

    pub fn is_clean(&self) -> bool {
        self.0.iter().all(|findings| findings.violations.is_empty())
    }

    pub fn add(&mut self, other: Verdict) {
        self.0.resize_with(other.0.len(), Findings::default);
        for (own, more) in self.0.iter_mut().zip(other.0) {
            own.judged += more.judged;
            own.violations.extend(more.violations);
        }
    }
}
