//! A job that cannot start on some nodes tries others, and how it fares there shows whose fault that was.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rackem_scheduler::{Capacity, Tuning, debug_pool_may_bar, fits_on};
use rackem_state::command::{Acquit, BackOff, Divert, Stop};
use rackem_state::{
    Attempt, AttemptId, Command, Failure, FalseStarts, Job, JobId, Liveness, Node, NodeName, Outcome, Phase, Repair,
    Shape, Slice, Span, State, Time,
};

use super::{Allowance, FEW};
use crate::gangs::View;
use crate::report::Blame;

/// A job whose own paths keep failing on one node or another is given up once this many attempts have failed on new nodes.
const MOST_ATTEMPTS: u32 = 8;
/// A service that all nodes share gets this long to come back, before a job that they all refuse is failed.
const SECOND_CHANCE: Span = Span::secs(30);
/// How long a job keeps off the nodes on which it could not start.
const DIVERSION: Span = Span::minutes(10);
/// How long one job's false start on a node casts doubt on the next job's. It outlasts a diversion.
const DOUBT: Span = Span::minutes(30);
/// Several racks' worth.
const MOST_DOUBTFUL: usize = 72;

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

/// The last false start of one job.
#[derive(Clone)]
struct Mishap {
    job: JobId,
    user: String,
    at: Time,
}

impl Mishap {
    fn of(job: &Job, at: Time) -> Mishap {
        Mishap { job: job.id, user: job.user.clone(), at }
    }
}

/// The last two that were of different jobs, or users, so that each can learn of another's.
#[derive(Default)]
struct LastTwo(Vec<Mishap>);

impl LastTwo {
    fn note(&mut self, new: Mishap, is_same: impl Fn(&Mishap, &Mishap) -> bool) {
        self.0.retain(|old| !is_same(old, &new));
        self.0.insert(0, new);
        self.0.truncate(2);
    }

    fn since(&self, time: Time) -> impl Iterator<Item = &Mishap> {
        self.0.iter().filter(move |mishap| mishap.at >= time)
    }
}

#[derive(Default)]
pub(crate) struct Starts {
    by_node: BTreeMap<NodeName, LastTwo>,
    /// By nodes that seemed well.
    refused_jobs: LastTwo,
    refused_users: LastTwo,
    /// When the last attempt to have started was allocated.
    last_start: Time,
    allowance: Allowance,
}

impl Starts {
    pub fn begin_plan(&mut self) {
        self.allowance = Allowance::default();
    }

    /// The commands that stop the attempt, and that carry out the verdict.
    pub fn judge(
        &mut self,
        view: View,
        job: &Job,
        (id, attempt): (AttemptId, &Attempt),
        start: FalseStart,
    ) -> Vec<Command> {
        let has_own_fault = |name: &NodeName| {
            view.report(name).is_some_and(|report| report.fault.is_some() || report.inventory.cut_off.is_some())
        };
        let is_the_nodes = start.is_local() || start.failed.iter().all(has_own_fault);
        let can_divert = view.state.at_level(3);
        match start.blame {
            Blame::Job if !can_divert => vec![start.stop(id, Outcome::Failed, Vec::new())],
            Blame::Job => judge_own_paths(view, job, id, self.trial(view, job, attempt, &start), &start),
            _ if is_the_nodes || !can_divert => vec![start.stop(id, Outcome::NodeFailed, start.failed.clone())],
            _ => {
                let trial = self.trial(view, job, attempt, &start);
                self.judge_refusal(view, job, id, trial, &start)
            }
        }
    }

    /// The attempt has started, so the nodes on which its job could not are at fault.
    pub fn started(&mut self, state: &State, job: &Job, attempt: &Attempt) -> Vec<Command> {
        self.last_start = self.last_start.max(attempt.allocated_at);
        self.convict(state, job, job.false_starts.as_ref().map_or(&[], |record| &record.suspects))
    }

    /// The same for a slice. What kept an extra from running may have been its own crash.
    pub fn slice_started(&mut self, state: &State, job: &Job, slice: &Slice) -> Vec<Command> {
        let own = job.attempt().map_or(&[][..], |attempt| attempt.members_in(slice));
        let mut suspects = union(&[], slice.false_starts.iter().filter(|_| !slice.extra));
        suspects.retain(|name| own.iter().all(|member| member.node != *name));
        self.convict(state, job, &suspects)
    }

    fn convict(&mut self, state: &State, job: &Job, suspects: &[NodeName]) -> Vec<Command> {
        // With more, it is as likely that the job needs something that few nodes have.
        if !(1..=FEW).contains(&suspects.len()) {
            return Vec::new();
        }
        let reason = format!("job {} could not start here, and did start elsewhere", job.id);
        let back_off = |node| Command::BackOff(BackOff { node, reason: reason.clone(), strikes: 0 });
        self.allowance.take(state, suspects).into_iter().map(back_off).collect()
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
        let Trial { mut record, elsewhere, is_conclusive } = trial;
        let has_company = self.refused_jobs.since(record.since).any(|other| other.job != job.id);
        let is_shared = has_company && self.last_start <= record.since;
        let hits_others = self.refused_users.since(record.since).any(|other| other.user != job.user);
        let mishap = Mishap::of(job, view.now);
        self.refused_jobs.note(mishap.clone(), |a, b| a.job == b.job);
        self.refused_users.note(mishap, |a, b| a.user == b.user);

        let last_pause = job.false_starts.as_ref().and_then(|earlier| earlier.pause);
        let is_the_jobs = is_conclusive && !is_shared;
        let acquittal =
            is_the_jobs.then(|| Command::Acquit(Acquit { nodes: record.nodes.clone(), since: record.since }));
        if is_the_jobs && last_pause.is_some() {
            return [start.stop(id, Outcome::Failed, Vec::new())].into_iter().chain(acquittal).collect();
        }
        let blamed = match (is_the_jobs, hits_others) {
            (true, _) => Vec::new(),
            (false, true) => start.failed.clone(),
            (false, false) => self.allowance.take(view.state, &start.failed),
        };
        // A node that does not back off would be tried again at once.
        let is_open = blamed.len() < start.failed.len();
        let others = || if_possible(avoiding(job, &record.nodes), view.capacity).filter(|_| is_open && !is_conclusive);
        let elsewhere = elsewhere.or_else(others);
        let pause =
            last_pause.map_or(SECOND_CHANCE, |last| Span(last.0 * 2).min(view.state.restart_rules().longest_backoff));
        record.pause = (is_conclusive || (is_open && elsewhere.is_none())).then_some(pause);
        record.shape = elsewhere.unwrap_or_else(|| avoiding(job, &record.suspects));
        let divert = Command::Divert(Divert { attempt: id, record: Arc::new(record) });
        [divert, start.stop(id, Outcome::Aborted, blamed)].into_iter().chain(acquittal).collect()
    }

    fn trial(&mut self, view: View, job: &Job, attempt: &Attempt, start: &FalseStart) -> Trial {
        let mut record = job.false_starts.as_deref().cloned().unwrap_or_else(|| FalseStarts {
            attempts: 0,
            since: attempt.allocated_at,
            nodes: Vec::new(),
            suspects: Vec::new(),
            shape: job.spec.shape.clone(),
            pause: None,
        });
        let nodes = union(&record.nodes, &start.failed);
        record.attempts += u32::from(nodes.len() > record.nodes.len());
        (record.nodes, record.pause) = (nodes, None);
        if start.is_local() {
            return Trial { record, elsewhere: None, is_conclusive: false };
        }

        let doubtful = self.doubtful_nodes(job.id, view.now);
        for node in &start.failed {
            self.by_node.entry(node.clone()).or_default().note(Mishap::of(job, view.now), |a, b| a.job == b.job);
        }
        // A failure where others have failed too says little about the job, as long as it could try a node with no such past.
        let says_little = start.failed.iter().all(|node| doubtful.contains(node));
        let clean = || avoiding(job, doubtful.iter().chain(&record.nodes));
        let clean = says_little.then(clean).and_then(|shape| if_possible(shape, view.capacity));

        // A block may have lost something as a whole.
        let blocks = BTreeSet::from_iter(record.nodes.iter().filter_map(|name| Some(&view.state.node(name)?.block)));
        let suspects_block = blocks.len() == 1 && record.nodes.len() > 1;
        let block = view.state.blocks().find(|(name, _)| suspects_block && blocks.contains(name));
        let other_block = block.and_then(|(_, nodes)| if_possible(avoiding(job, nodes), view.capacity));

        let elsewhere = other_block.or(clean);
        let is_conclusive = record.nodes.len() >= FEW && elsewhere.is_none();
        Trial { record, elsewhere, is_conclusive }
    }

    /// Those on which another job has lately failed to start. If there are very many, that says more about the jobs.
    fn doubtful_nodes(&mut self, job: JobId, now: Time) -> BTreeSet<NodeName> {
        let earliest = Time(now.0.saturating_sub(DOUBT.0));
        self.by_node.retain(|_, mishaps| mishaps.since(earliest).next().is_some());
        let has_failed_another = |mishaps: &LastTwo| mishaps.since(earliest).any(|mishap| mishap.job != job);
        let doubtful = self.by_node.iter().filter(|(_, mishaps)| has_failed_another(mishaps)).map(|(node, _)| node);
        doubtful.filter(|_| self.by_node.len() <= MOST_DOUBTFUL).cloned().collect()
    }
}

/// Where a job's false starts stand after one more.
struct Trial {
    record: FalseStarts,
    /// Its shape for a try that would tell more than one on just any other node.
    elsewhere: Option<Shape>,
    /// It has failed on enough nodes, and different enough ones, to fail anywhere.
    is_conclusive: bool,
}

/// No node is held to blame until the job has started elsewhere, or a user's typo could take nodes out.
fn judge_own_paths(view: View, job: &Job, id: AttemptId, trial: Trial, start: &FalseStart) -> Vec<Command> {
    let Trial { mut record, elsewhere, is_conclusive } = trial;
    record.suspects = union(&record.suspects, &start.failed);
    let elsewhere = elsewhere.or_else(|| if_possible(avoiding(job, &record.suspects), view.capacity));
    let is_refused_everywhere = start.failure.message.contains(rackem_text::ROOT_IS_REFUSED);
    // Nodes that are kept for debug jobs are no place to try.
    let has_no_place = debug_pool_may_bar(job, &record.suspects, view.capacity, &Tuning::default(), needs_no_help);
    let is_hopeless = is_conclusive || is_refused_everywhere || has_no_place;
    match elsewhere.filter(|_| !is_hopeless && record.attempts < MOST_ATTEMPTS) {
        None => vec![start.stop(id, Outcome::Failed, Vec::new())],
        Some(shape) => {
            let record = Arc::new(FalseStarts { shape, ..record });
            vec![Command::Divert(Divert { attempt: id, record }), start.stop(id, Outcome::Aborted, Vec::new())]
        }
    }
}

/// When a pending job is to stop keeping off nodes, which may have been mended.
pub(crate) fn diverted_until(job: &Job) -> Option<Time> {
    job.false_starts.as_ref().filter(|record| record.shape != job.spec.shape)?;
    Some(job.attempt()?.ended_at? + DIVERSION)
}

pub(crate) fn end_diversion(job: &Job) -> Option<Command> {
    let record = FalseStarts { shape: job.spec.shape.clone(), ..job.false_starts.as_deref()?.clone() };
    Some(Command::Divert(Divert { attempt: job.next_attempt(), record: Arc::new(record) }))
}

fn union<'a>(first: &'a [NodeName], second: impl IntoIterator<Item = &'a NodeName>) -> Vec<NodeName> {
    BTreeSet::from_iter(first.iter().chain(second)).into_iter().cloned().collect()
}

fn avoiding<'a>(job: &'a Job, nodes: impl IntoIterator<Item = &'a NodeName>) -> Shape {
    Shape { exclude: union(&job.spec.shape.exclude, nodes), ..job.spec.shape.clone() }
}

/// The shape, if it fits without the nodes that may wait for a person.
fn if_possible(shape: Shape, capacity: &Capacity) -> Option<Shape> {
    fits_on(&shape, capacity, needs_no_help).then_some(shape)
}

fn needs_no_help(node: &Node) -> bool {
    let is_stuck = |repair: &Repair| matches!(repair.phase, Phase::NeedsPerson | Phase::Quarantined);
    node.liveness != Liveness::Down && node.drain.is_none() && !node.repair.as_ref().is_some_and(is_stuck)
}
