//! The work that a job has left, and what its nodes are doing about it.
//!
//! A job has one pool of work, to which each of its nodes adds at the same rate.

use std::collections::BTreeMap;

use rackem_accounting::{Cause, Loss, LossKind};
use rackem_state::{Span, Time};
use rackem_workload::{Arrival, Checkpoints};

/// Nodes that started together, and have not been told to stop.
#[derive(Debug, Clone, Copy)]
struct Stint {
    nodes: u32,
    start: Time,
    works_from: Time,
    /// Of the time between those two.
    cause: Cause,
}

/// What becomes of the work since the last checkpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unsaved {
    Kept,
    Lost,
}

#[derive(Debug)]
pub struct Work {
    checkpoints: Checkpoints,
    /// Any ranks beyond these are extras.
    least_nodes: u32,
    gpus_per_node: u32,
    /// In node-milliseconds, as of when the last stint ended.
    left: u128,
    /// Those that are left of the nodes with which the attempt began.
    gang: Option<Stint>,
    /// The slices that started later, by their first ranks.
    slices: BTreeMap<u32, Stint>,
}

fn node_ms(nodes: u32, span: Span) -> u128 {
    u128::from(nodes) * u128::from(span.0)
}

impl Work {
    pub fn of(job: &Arrival, checkpoints: Checkpoints) -> Work {
        let left = node_ms(job.nodes(), Span::secs(job.runtime_s));
        Work {
            checkpoints,
            least_nodes: job.nodes(),
            gpus_per_node: job.gpus_per_node(),
            left,
            gang: None,
            slices: BTreeMap::new(),
        }
    }

    pub fn gpus_per_node(&self) -> u32 {
        self.gpus_per_node
    }

    /// `cause` is what ended the attempt before.
    pub fn start_gang(&mut self, cause: Cause, nodes: u32, now: Time) {
        let works_from = if cause == Cause::Start { now } else { now + self.checkpoints.load_time };
        self.gang = Some(Stint { nodes, start: now, works_from, cause });
    }

    pub fn start_slice(&mut self, rank: u32, nodes: u32, now: Time) {
        let cause = if rank < self.least_nodes { Cause::Fault } else { Cause::Start };
        self.slices.insert(rank, Stint { nodes, start: now, works_from: now + self.checkpoints.load_time, cause });
    }

    pub fn stop_all(&mut self, unsaved: Unsaved, now: Time) -> Vec<Loss> {
        let stints = self.gang.take().into_iter().chain(std::mem::take(&mut self.slices).into_values());
        stints.flat_map(|stint| self.close(stint, unsaved, now)).collect()
    }

    pub fn stop_slice(&mut self, rank: u32, nodes: u32, unsaved: Unsaved, now: Time) -> Vec<Loss> {
        let stint = match (self.slices.remove(&rank), &mut self.gang) {
            (Some(own), _) => own,
            (None, Some(gang)) => {
                gang.nodes -= nodes;
                Stint { nodes, ..*gang }
            }
            (None, None) => return Vec::new(),
        };
        self.close(stint, unsaved, now)
    }

    fn close(&mut self, Stint { nodes, start, works_from, cause }: Stint, unsaved: Unsaved, now: Time) -> Vec<Loss> {
        let worked = now.since(works_from);
        let undone = if unsaved == Unsaved::Lost { worked.0 % self.checkpoints.interval.0 } else { 0 };
        self.left = self.left.saturating_sub(node_ms(nodes, Span(worked.0 - undone)));
        let gpus = nodes * self.gpus_per_node;
        let losses = [
            Loss { kind: LossKind::Restart, cause, from: start, until: works_from.min(now), gpus },
            Loss { kind: LossKind::Undone, cause: Cause::Fault, from: Time(now.0 - undone), until: now, gpus },
        ];
        losses.into_iter().filter(|loss| loss.from < loss.until && loss.gpus > 0).collect()
    }

    fn stints(&self) -> impl Iterator<Item = &Stint> {
        self.gang.iter().chain(self.slices.values()).filter(|stint| stint.nodes > 0)
    }

    pub fn is_done(&self, now: Time) -> bool {
        self.stints().map(|stint| node_ms(stint.nodes, now.since(stint.works_from))).sum::<u128>() >= self.left
    }

    /// If no node starts or stops until then.
    pub fn done_at(&self) -> Option<Time> {
        let mut joining = Vec::from_iter(self.stints().map(|stint| (stint.works_from, stint.nodes)));
        joining.sort_unstable();
        // By time t, the nodes that have joined have done `nodes * t - late`.
        let (mut nodes, mut late, mut done_at) = (0, 0, None::<Time>);
        for (works_from, more) in joining {
            if done_at.is_some_and(|at| at <= works_from) {
                break;
            }
            nodes += u128::from(more);
            late += node_ms(more, Span(works_from.0));
            done_at = u64::try_from((self.left + late).div_ceil(nodes)).ok().map(Time);
        }
        done_at
    }
}
