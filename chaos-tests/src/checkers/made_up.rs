//! Histories of one job for the checkers' tests. Times are in seconds, and a node's first letter is its rack.

use std::ops::Range;

use super::Findings;
use crate::History;
use crate::history::{
    Answer, Call, Fault, Harm, Key, Op, Phase, Placement, Plan, Preemption, SECOND, Setup, Task, View,
};

use crate::roles::{Restart, Role};

const JOB: u64 = 1;

pub struct MadeUp(pub History);

fn names(nodes: &str) -> Vec<String> {
    nodes.split(' ').map(String::from).collect()
}

pub fn silence(node: &str) -> Harm {
    Harm::Silences(names(node))
}

pub fn reboots(node: &str) -> Harm {
    Harm::Reboots(node.into())
}

pub fn breaks(node: &str) -> Harm {
    Harm::Sickens { node: node.into(), fatal: true }
}

impl MadeUp {
    /// It is accepted at 0 s.
    pub fn job(nodes: u32) -> MadeUp {
        let plan = Plan { nodes, requeue: true, ..Plan::default() };
        let racks = names("a1 a2 a3 a4 b1 b2 b3 b4").into_iter().map(|node| (node.clone(), node[..1].into())).collect();
        let setup = Setup { racks, node_timeout: 8 * SECOND, reconnect: 4 * SECOND, ..Setup::default() };
        let history = History { setup, plans: vec![plan], ended: 100 * SECOND, ..History::default() };
        MadeUp(history).call(Op::Submit, 0, Answer::Accepted { job: JOB })
    }

    pub fn with(mut self, change: impl FnOnce(&mut History)) -> MadeUp {
        change(&mut self.0);
        self
    }

    /// Its tasks may be a second late with their notes.
    pub fn real(self) -> MadeUp {
        self.with(|history| history.setup.slack = SECOND)
    }

    pub fn no_requeue(self) -> MadeUp {
        self.with(|history| history.plans[0].requeue = false)
    }

    pub fn fenced(self, after: u64) -> MadeUp {
        self.with(|history| history.plans[0].fence_ms = Some(after * 1_000))
    }

    /// Any attempt but the first is on kept nodes.
    pub fn placed(self, attempt: u32, nodes: &str) -> MadeUp {
        let placement = Placement {
            plan: 0,
            job: JOB,
            attempt,
            nodes: names(nodes),
            roles: Vec::new(),
            kept: attempt > 1,
            lease_ms: None,
        };
        self.with(|history| history.placements.push(placement))
    }

    pub fn ran(mut self, attempt: u32, nodes: &str, life: Range<u64>, exit: Option<u8>) -> MadeUp {
        let (gang, began, last_seen) = (names(nodes), life.start * SECOND, life.end * SECOND);
        let task = Task { job: JOB, attempt, start: 1, gang, began, last_seen, exit, ..Task::default() };
        let size = self.0.plans[0].segment.unwrap_or(u32::MAX);
        self.0.tasks.extend((0..).zip(names(nodes)).map(|(rank, node)| Task {
            rank,
            segment: rank / size,
            node,
            ..task.clone()
        }));
        self.placed(attempt, nodes)
    }

    /// Each restarts alone.
    pub fn in_segments(self, size: u32) -> MadeUp {
        self.with(|history| {
            let plan = &mut history.plans[0];
            plan.segment = Some(size);
            plan.roles = vec![Role { restart: Restart::Segment, ..plan.role(0) }];
        })
    }

    /// These ranks of the first attempt were stopped then.
    pub fn stopped(mut self, ranks: Range<usize>, at: u64) -> MadeUp {
        self.0.tasks[ranks].iter_mut().for_each(|task| (task.last_seen, task.exit) = (at * SECOND, None));
        self
    }

    /// These ranks of the first attempt ran again, and succeeded. `nodes` are those of all its ranks.
    pub fn slice_ran(mut self, nodes: &str, ranks: Range<usize>, start: u32, life: Range<u64>) -> MadeUp {
        let (began, last_seen) = (life.start * SECOND, life.end * SECOND);
        for rank in ranks {
            let (gang, node, old) = (names(nodes), names(nodes).swap_remove(rank), self.0.tasks[rank].clone());
            self.0.tasks.push(Task { gang, node, start, launch: 1, began, last_seen, exit: Some(0), ..old });
        }
        self
    }

    pub fn call(self, op: Op, at: u64, answer: Answer) -> MadeUp {
        let call = Call { plan: 0, op, key: Key::Fresh, begin: at * SECOND, end: at * SECOND + 1, answer };
        self.with(|history| history.calls.push(call))
    }

    pub fn seen(self, at: u64, attempt: u32, phase: Phase) -> MadeUp {
        self.call(Op::Read, at, Answer::Seen(View { job: JOB, plan: 0, phase, held: false, attempt }))
    }

    pub fn ended(self, attempt: u32, phase: Phase) -> MadeUp {
        self.with(|history| history.jobs.push(View { job: JOB, plan: 0, phase, held: false, attempt }))
    }

    pub fn fault(self, harm: Harm, span: Range<u64>) -> MadeUp {
        let fault = Fault { harm, begin: span.start * SECOND, end: span.end * SECOND, ..Fault::default() };
        self.with(|history| history.faults.push(fault))
    }

    pub fn restored(self, backup: u64, at: u64) -> MadeUp {
        self.fault(Harm::Restores, at..at + 1).with(|history| history.backup = Some(backup * SECOND))
    }

    pub fn preempted(self, attempt: u32, at: u64) -> MadeUp {
        let preemption = Preemption { job: JOB, attempt, at: at * SECOND, ..Preemption::default() };
        self.with(|history| history.preemptions.push(preemption))
    }

    pub fn findings(&self, check: fn(&History, &mut Findings)) -> Findings {
        let mut findings = Findings::default();
        check(&self.0, &mut findings);
        findings
    }

    pub fn violations(&self, check: fn(&History, &mut Findings)) -> usize {
        self.findings(check).violations.len()
    }
}
