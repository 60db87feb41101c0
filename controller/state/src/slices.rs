//! The parts of an attempt that stop and start by themselves while the rest runs on.
//!
//! A slice is a segment or one node, by its role's [`Restart`], or a segment by which a job has grown. One that is still
//! in the gang with which the attempt began has no record.
//!
//! ```text
//! waiting -> preparing -> starting -> running -> stopping -> completed
//!    ^           |            |                     |
//!    +-----------+------------+---------------------+
//! ```
//!
//! As with a job, every way back passes through `stopping`.

use std::sync::Arc;

use serde::Serialize;

use crate::{
    Attempt, Failure, Hold, Job, JobSpec, LaunchNumber, Member, NodeName, Outcome, Place, Restart, RestartRules,
    Stopped, Time, limits,
};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Slices {
    /// By their first places.
    pub list: Vec<Arc<Slice>>,
    /// The highest number that has been given out.
    pub last_launch: LaunchNumber,
    /// Counts the changes to the members.
    pub generation: u64,
    /// Oldest first.
    pub past_launches: Arc<Vec<PastLaunch>>,
    /// Each change to what it has, oldest first. Empty if there has been none.
    pub sizes: Arc<Vec<Size>>,
    /// Some of its tasks are done, so it grows no more.
    pub is_finishing: bool,
    /// When a slice's crash last counted against the job.
    pub struck_at: Option<Time>,
    /// How many start numbers each slice must skip, for all the restores that the attempt has been through.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub skipped_starts: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Slice {
    pub first: Place,
    pub nodes: u32,
    /// The job has grown by it.
    pub extra: bool,
    pub state: SliceState,
    pub since: Time,
    /// How many times its code has started.
    pub starts: u32,
    /// These two are of its current or last launch.
    pub committed_at: Option<Time>,
    pub stopped: Option<Stopped>,
    /// Why it last stopped, unless it gave way.
    pub failure: Option<Failure>,
    /// The crash of another slice that its own last crash followed. That slice may start again before this one has stopped.
    pub first_crash: Option<Failure>,
    /// Where it could not start since it last ran, or as an extra crashed soon after. A node may come twice.
    pub false_starts: Vec<NodeName>,
    /// The nodes that it has lost in a row, each soon after it started there, and when the first of those starts was.
    pub losses: Vec<NodeName>,
    pub losses_since: Time,
    /// It is waiting, and gets no nodes until then.
    pub not_before: Option<Time>,
    /// Nodes that nobody else may take until it starts again.
    pub claim: Vec<NodeName>,
    /// What last stopped its tasks was a node's fault or drain.
    pub stopped_for_node: bool,
    /// How many of its crashes have been excused for a sign on a node since it last ran for a day.
    pub excuses: u32,
    /// The same for quick ones that followed an outage, which say nothing against its own nodes.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub outage_excuses: u32,
    /// Orders its last stop among those of the other slices, even within one log entry.
    pub stop_sequence: u64,
    /// The last time that a node's fault or drain stopped its tasks. A later crash leaves this as it is.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub outage: Option<SliceOutage>,
    /// How many of its sidecars' places had succeeded when it stopped. `stopped` counts only the others.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub sidecars_done: u32,
    /// How many of [`Slices::skipped_starts`] are in `starts`.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub skipped_starts: u32,
}

/// A slice's absence for the loss of a node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct SliceOutage {
    pub cause: Failure,
    /// The node was to be drained or repaired, and had not failed.
    pub is_planned: bool,
    /// When the slice's tasks were next told to start.
    pub ended_at: Option<Time>,
}

impl SliceOutage {
    /// In the message of a crash that is put down to an outage, the node and its trouble come after this.
    pub const AFTER_CRASH: &str = ", soon after ";

    /// The crash, with this as its likely cause.
    pub(crate) fn explain(&self, crash: Failure) -> Failure {
        let Failure { node, message: trouble, .. } = &self.cause;
        let event = if self.is_planned { "left the job" } else { "failed" };
        Failure { message: format!("{}{}{node} {event}: {trouble}", crash.message, Self::AFTER_CRASH), ..crash }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum SliceState {
    Preparing,
    /// Committed; until every node has started its tasks.
    Starting,
    Running,
    Stopping,
    /// For nodes. It keeps those that it can use again.
    Waiting,
    /// Its tasks turned out to have succeeded before it was stopped.
    Completed,
}

impl SliceState {
    /// It has nodes, and has not been told to stop.
    pub fn is_active(self) -> bool {
        matches!(self, SliceState::Preparing | SliceState::Starting | SliceState::Running)
    }
}

/// Where the output of a slice's earlier start is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct PastLaunch {
    pub number: LaunchNumber,
    pub first: Place,
    pub nodes: Vec<NodeName>,
}

/// What an attempt has had from some time on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Size {
    pub at: Time,
    /// The ranks that have a node.
    pub nodes: u32,
    /// With its spares'.
    pub gpus: u64,
    /// All that it had had until then, in GPU-milliseconds.
    pub gpu_time: u64,
}

impl Size {
    /// If it does not change before then.
    pub fn gpu_time_until(&self, time: Time) -> u64 {
        self.gpu_time.saturating_add(self.gpus.saturating_mul(time.since(self.at).0))
    }
}

impl Slice {
    pub(crate) fn new(first: Place, nodes: u32, now: Time) -> Slice {
        Slice {
            first,
            nodes,
            extra: true,
            state: SliceState::Waiting,
            since: now,
            starts: 0,
            committed_at: None,
            stopped: None,
            failure: None,
            first_crash: None,
            false_starts: Vec::new(),
            losses: Vec::new(),
            losses_since: Time::default(),
            not_before: None,
            claim: Vec::new(),
            stopped_for_node: false,
            excuses: 0,
            outage_excuses: 0,
            stop_sequence: 0,
            outage: None,
            sidecars_done: 0,
            skipped_starts: 0,
        }
    }

    pub fn places(&self) -> impl Iterator<Item = Place> + use<> {
        let Place { role, rank } = self.first;
        (rank..rank.saturating_add(self.nodes)).map(move |rank| Place { role, rank })
    }

    pub fn has(&self, place: Place) -> bool {
        place.role == self.first.role && place.rank.checked_sub(self.first.rank).is_some_and(|rank| rank < self.nodes)
    }

    /// The tasks at one of its places turn out to have succeeded before it was stopped.
    pub(crate) fn note_success(&mut self, is_sidecar: bool) {
        match &mut self.stopped {
            Some(_) if is_sidecar => self.sidecars_done += 1,
            Some(stopped) => stopped.succeeded += 1,
            None => {}
        }
    }

    pub fn outcome(&self) -> Option<Outcome> {
        self.stopped.as_ref().map(|stopped| stopped.outcome)
    }
}

impl Slices {
    /// The one that has this place, if it has a record.
    pub fn at(&self, place: Place) -> Option<&Slice> {
        let before = self.list.partition_point(|slice| slice.first <= place);
        self.list[..before].last().map(Arc::as_ref).filter(|slice| slice.has(place))
    }

    /// Whether the tasks at this place have a node, and have not been told to stop by themselves.
    pub fn is_active_at(&self, place: Place) -> bool {
        self.at(place).is_none_or(|slice| slice.state.is_active())
    }

    /// Whether a crash at this time, of tasks that began then, is part of one that has counted against the job. One
    /// crash often brings down several slices.
    pub(crate) fn has_counted(&self, committed_at: Option<Time>, crashed_at: Time, rules: &RestartRules) -> bool {
        self.struck_at
            .is_some_and(|struck| committed_at < Some(struck) && crashed_at.since(struck) < rules.quick_failure)
    }

    pub(crate) fn put(&mut self, slice: Slice) {
        match self.list.binary_search_by_key(&slice.first, |one| one.first) {
            Ok(place) => self.list[place] = Arc::new(slice),
            Err(place) => self.list.insert(place, Arc::new(slice)),
        }
    }

    pub(crate) fn next_launch(&mut self) -> LaunchNumber {
        self.last_launch.0 = self.last_launch.0.saturating_add(1);
        self.last_launch
    }
}

impl JobSpec {
    /// The place itself, or for a role that rides that of its host.
    pub fn host_of(&self, place: Place) -> Place {
        self.shape.host_of(place).unwrap_or(place)
    }

    /// The slice's own places, and then those of the roles that ride on them.
    pub fn places_of(&self, slice: &Slice) -> Vec<Place> {
        let riders = self.shape.rides_on(slice).into_iter().map(|ride| ride.rider);
        slice.places().chain(riders).collect()
    }
}

impl Attempt {
    /// The slice's own, in rank order. Empty for one that the job has shrunk by.
    pub fn members_in(&self, slice: &Slice) -> &[Member] {
        let first = slice.first.rank as usize;
        self.members_of(slice.first.role).get(first..first + slice.nodes as usize).unwrap_or_default()
    }

    /// Notes that the members have changed.
    pub(crate) fn note_change(&mut self, shape: &crate::Shape, now: Time) {
        self.slices.generation += 1;
        let nodes =
            self.members.iter().filter(|member| !member.vacant && !shape.role(member.role).rides).count() as u32;
        let (gpus, last) = (self.gpus() + self.extra_gpus(), self.slices.sizes.last().copied());
        if last.is_some_and(|last| (last.nodes, last.gpus) == (nodes, gpus)) {
            return;
        }
        let sizes = Arc::make_mut(&mut self.slices.sizes);
        sizes.pop_if(|last| last.at == now);
        sizes.push(Size { at: now, nodes, gpus, gpu_time: last.map_or(0, |last| last.gpu_time_until(now)) });
        sizes.drain(..sizes.len().saturating_sub(limits::SIZES_KEPT));
    }
}

impl Job {
    /// The live attempt, unless it has been told to stop.
    pub fn active_attempt(&self) -> Option<&Attempt> {
        self.live_attempt().map(|(_, attempt)| attempt).filter(|attempt| attempt.stopped.is_none())
    }

    /// The slice that a fault at this place would stop. `None` if that would stop the whole attempt.
    pub fn slice_at(&self, place: Place) -> Option<Slice> {
        let (attempt, place) = (self.active_attempt()?, self.spec.host_of(place));
        if let Some(known) = attempt.slices.at(place) {
            return Some(known.clone());
        }
        let role = self.spec.role(place.role);
        let nodes = match role.recovery.restart {
            Restart::Gang => return None,
            Restart::Node => 1,
            Restart::Segment if role.shape.segment.is_some() => role.shape.ranked().piece(),
            Restart::Segment => attempt.members_of(place.role).iter().filter(|one| !one.extra).count() as u32,
        };
        let first = Place { rank: place.rank.checked_div(nodes)? * nodes, ..place };
        // The first node of a batch job has its script, and the record of its steps.
        let has_script = role.step.kind.is_some() && first == Place::default();
        let committed_at = attempt.committed_at.filter(|_| attempt.started && !has_script)?;
        let running =
            Slice { extra: false, state: SliceState::Running, starts: 1, ..Slice::new(first, nodes, committed_at) };
        Some(Slice { committed_at: Some(committed_at), ..running })
    }

    /// Whether the slice has been stopped, and all of its tasks but its sidecars turn out to have succeeded.
    pub fn has_work_done_in(&self, slice: &Slice) -> bool {
        slice.stopped.as_ref().is_some_and(|stopped| {
            let work = self.spec.places_of(slice).into_iter().filter(|place| !self.spec.role(place.role).sidecar);
            stopped.succeeded as usize == work.count()
        })
    }

    /// The members whose tasks count their ranks together with this role's.
    pub fn world<'a>(&self, attempt: &'a Attempt, role: crate::RoleId) -> &'a [Member] {
        if self.spec.has_worlds() { attempt.members_of(role) } else { &attempt.members }
    }

    /// The record of the slice that the hold is of, as long as that has the hold.
    pub fn slice_of(&self, hold: &Hold) -> Option<&Slice> {
        let attempt = self.attempt_numbered(hold.attempt.number).filter(|_| !hold.adopted && !hold.abandoned)?;
        attempt.slices.at(self.spec.host_of(hold.place()))
    }

    /// Why the hold was told to stop: with its slice, or else with its attempt.
    pub fn stop_of(&self, hold: &Hold) -> Option<&Stopped> {
        let whole = self.attempt_numbered(hold.attempt.number)?.stopped.as_ref();
        self.slice_of(hold).and_then(|slice| slice.stopped.as_ref()).or(whole)
    }

    /// When the hold's tasks were told to start.
    pub fn commit_of(&self, hold: &Hold) -> Option<Time> {
        match self.slice_of(hold) {
            Some(slice) => slice.committed_at,
            None => self.attempt_numbered(hold.attempt.number)?.committed_at,
        }
    }
}
