//! A job that cannot start on some nodes tries others, and how it fares there shows whose fault that was.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rackem_state::command::{Acquit, BackOff, Divert, Stop};
use rackem_state::{
    Attempt, AttemptId, Command, Failure, FalseStarts, Job, Liveness, NodeName, Outcome, Shape, Span, State, Time,
    limits,
};

use super::{FEW, Family};
use crate::gangs::View;
use crate::placement::{Look, Outlook, Request};
use crate::{Blame, Capacity};

/// A job whose own paths keep failing on one node or another is given up after this many attempts.
const MOST_ATTEMPTS: u32 = 8;
/// A service that all nodes share gets this long to come back, before a job that they all refuse is failed.
const SECOND_CHANCE: Span = Span::secs(30);
/// Jobs' word alone keeps work off no more than this share of the nodes, or a few.
const CONVICTED_PERCENT: usize = 5;

/// An attempt that did not get as far as running.
pub(crate) struct FalseStart {
    pub failure: Failure,
    /// `Job` if what failed was the job's own folder, program, user or image. `Node` if the node refused it.
    pub blame: Blame,
    pub failed: Vec<NodeName>,
    /// How many other members were ready.
    pub prepared: usize,
}

impl FalseStart {
    /// Whether the attempt itself shows that the job can start elsewhere.
    fn is_local(&self) -> bool {
        self.prepared >= self.failed.len()
    }

    fn stop(&self, attempt: AttemptId, outcome: Outcome, blamed: Vec<NodeName>) -> Command {
        Command::Stop(Stop { attempt, outcome, failure: Some(self.failure.clone()), blamed })
    }
}

#[derive(Default)]
pub(crate) struct Starts {
    /// When nodes that seemed well last refused each.
    refused: BTreeMap<Family, Time>,
}

impl Starts {
    /// The commands that stop the attempt, and that carry out the verdict.
    pub fn judge(
        &mut self,
        view: View,
        job: &Job,
        (id, attempt): (AttemptId, &Attempt),
        start: FalseStart,
    ) -> Vec<Command> {
        let has_own_fault = |name: &NodeName| view.report(name).is_some_and(|report| report.fault.is_some());
        let is_the_nodes = start.is_local() || start.failed.iter().all(has_own_fault);
        match start.blame {
            Blame::Job if !view.state.at_level(3) => vec![start.stop(id, Outcome::Failed, Vec::new())],
            Blame::Job => judge_own_paths(view, job, id, Trial::after(view, job, attempt, &start), &start),
            _ if is_the_nodes || !view.state.at_level(3) => {
                vec![start.stop(id, Outcome::NodeFailed, start.failed.clone())]
            }
            _ => self.judge_refusal(view, job, id, Trial::after(view, job, attempt, &start), &start),
        }
    }

    /// The nodes back off, until so many have refused the job that the cause must be the job's or one that they share.
    fn judge_refusal(
        &mut self,
        view: View,
        job: &Job,
        id: AttemptId,
        trial: Trial,
        start: &FalseStart,
    ) -> Vec<Command> {
        let Trial { mut record, other_block, is_conclusive } = trial;
        let family = Family::of(job);
        let is_shared = self.refused.iter().any(|(other, time)| *other != family && *time >= record.since);
        self.refused.retain(|_, time| view.now.since(*time) <= limits::MAX_BACKOFF);
        self.refused.insert(family, view.now);

        let last_pause = job.false_starts.as_ref().and_then(|earlier| earlier.pause);
        let is_the_jobs = is_conclusive && !is_shared;
        let acquittal = Command::Acquit(Acquit { nodes: record.nodes.clone(), since: record.since });
        if is_the_jobs && last_pause.is_some() {
            return vec![start.stop(id, Outcome::Failed, Vec::new()), acquittal];
        }
        let pause = last_pause.map_or(SECOND_CHANCE, |last| Span(last.0 * 2).min(limits::MAX_BACKOFF));
        record.pause = is_conclusive.then_some(pause);
        record.shape = other_block.unwrap_or_else(|| avoiding(job, &record.suspects));
        let divert = Command::Divert(Divert { attempt: id, record: Arc::new(record) });
        if is_the_jobs {
            return vec![divert, start.stop(id, Outcome::Aborted, Vec::new()), acquittal];
        }
        let blamed = start.failed.iter().take(FEW).cloned().collect();
        vec![divert, start.stop(id, Outcome::Aborted, blamed)]
    }
}

/// No node is held to blame until the job has started elsewhere, or a user's typo could take nodes out.
fn judge_own_paths(view: View, job: &Job, id: AttemptId, trial: Trial, start: &FalseStart) -> Vec<Command> {
    let Trial { mut record, other_block, is_conclusive } = trial;
    record.suspects = union(&record.suspects, &start.failed);
    let elsewhere = other_block.or_else(|| if_possible(avoiding(job, &record.suspects), view.capacity));
    match elsewhere.filter(|_| !is_conclusive && record.attempts < MOST_ATTEMPTS) {
        None => vec![start.stop(id, Outcome::Failed, Vec::new())],
        Some(shape) => {
            let record = Arc::new(FalseStarts { shape, ..record });
            vec![Command::Divert(Divert { attempt: id, record }), start.stop(id, Outcome::Aborted, Vec::new())]
        }
    }
}

/// The job has started, so the nodes on which it could not are at fault.
pub(crate) fn convict(state: &State, job: &Job) -> Vec<Command> {
    // With more, it is as likely that the job needs something that few nodes have.
    let Some(record) = job.false_starts.as_ref().filter(|record| (1..=FEW).contains(&record.suspects.len())) else {
        return Vec::new();
    };
    let most = (state.node_count() * CONVICTED_PERCENT / 100).max(FEW);
    let room = most.saturating_sub(state.nodes().filter(|node| node.backoff.is_some()).count());
    let reason = format!("job {} could not start here, and did start elsewhere", job.id);
    let back_off = |node: &NodeName| Command::BackOff(BackOff { node: node.clone(), reason: reason.clone() });
    record.suspects.iter().take(room).map(back_off).collect()
}

/// Where a job's false starts stand after one more.
struct Trial {
    record: FalseStarts,
    /// All have been in one block, which may have lost something as a whole, and the job has room in another.
    other_block: Option<Shape>,
    /// It has failed on enough nodes, and in enough blocks, to fail anywhere.
    is_conclusive: bool,
}

impl Trial {
    fn after(view: View, job: &Job, attempt: &Attempt, start: &FalseStart) -> Trial {
        let mut record = job.false_starts.as_deref().cloned().unwrap_or_else(|| FalseStarts {
            attempts: 0,
            since: attempt.allocated_at,
            nodes: Vec::new(),
            suspects: Vec::new(),
            shape: job.spec.shape.clone(),
            pause: None,
        });
        (record.attempts, record.pause) = (record.attempts.saturating_add(1), None);
        record.nodes = union(&record.nodes, &start.failed);
        let nodes = record.nodes.iter().filter_map(|name| view.state.node(name));
        let blocks = BTreeSet::from_iter(nodes.map(|node| &node.block));
        let suspects_block = blocks.len() == 1 && record.nodes.len() > 1 && !start.is_local();
        let block = view.state.blocks().find(|(name, _)| suspects_block && blocks.contains(name));
        let other_block = block.and_then(|(_, nodes)| if_possible(avoiding(job, nodes), view.capacity));
        let is_conclusive = record.nodes.len() >= FEW && other_block.is_none() && !start.is_local();
        Trial { record, other_block, is_conclusive }
    }
}

fn union<'a>(first: &'a [NodeName], second: impl IntoIterator<Item = &'a NodeName>) -> Vec<NodeName> {
    BTreeSet::from_iter(first.iter().chain(second)).into_iter().cloned().collect()
}

fn avoiding<'a>(job: &'a Job, nodes: impl IntoIterator<Item = &'a NodeName>) -> Shape {
    Shape { exclude: union(&job.spec.shape.exclude, nodes), ..job.spec.shape.clone() }
}

fn if_possible(shape: Shape, capacity: &Capacity) -> Option<Shape> {
    let fits = Request::new(&shape, capacity).is_ok_and(|request| request.fits(&WithoutHelp(capacity)));
    fits.then_some(shape)
}

/// The cluster with no job on it, less the nodes that may wait for a person.
struct WithoutHelp<'a>(&'a Capacity);

impl Outlook for WithoutHelp<'_> {
    fn nodes(&self) -> impl Iterator<Item = usize> {
        0..self.0.spots.len()
    }

    fn look(&self, node: usize) -> Look {
        let node = &self.0.spots[node].node;
        let available = node.liveness != Liveness::Down && node.drain.is_none() && node.repair.is_none();
        Look { available, idle: available, preference: 0 }
    }

    fn is_clear(&self, _: usize) -> bool {
        true
    }
}
