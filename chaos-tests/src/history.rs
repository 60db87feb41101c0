//! What a run records: what clients were told, what tasks saw, and what was done to the cluster.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::roles::{Resize, Role};

/// Since the run began, by one clock that no fault touches.
pub type Micros = u64;

pub const SECOND: Micros = 1_000_000;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct History {
    pub setup: Setup,
    /// Calls and tasks name these by their place.
    pub plans: Vec<Plan>,
    pub calls: Vec<Call>,
    pub tasks: Vec<Task>,
    pub faults: Vec<Fault>,
    pub replicas: Vec<Replica>,
    pub preemptions: Vec<Preemption>,
    pub placements: Vec<Placement>,
    /// These four need the log, so only a simulation has them.
    pub grants: Vec<Grant>,
    pub demands: Vec<Demand>,
    pub moves: Vec<Move>,
    /// When an extra of each of these jobs was told to leave the debug pool or, with no budgets, a reservation.
    /// Neither is logged.
    pub unlogged_yields: Vec<(u64, Micros)>,
    /// When the backup was taken, in a run with a restore.
    pub backup: Option<Micros>,
    pub hooks: Vec<Hook>,
    pub resumes: Vec<Resume>,
    pub false_starts: Vec<FalseStart>,
    pub tallies: Vec<Tally>,
    /// How often the controllers logged each sign that a fault had bitten. No checker reads these.
    pub effects: BTreeMap<String, u32>,
    /// When each controller began to lead.
    pub leaders: Vec<(Micros, String)>,
    /// Every job, once the faults had ended and the cluster had had time to finish its work.
    pub jobs: Vec<View>,
    pub ended: Micros,
    /// What had not come right by then, and crashes that no fault explains.
    pub troubles: Vec<String>,
}

/// The truth about the cluster, as it was built.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Setup {
    /// Each node's rack, which is also its IMEX domain.
    pub racks: BTreeMap<String, String>,
    pub node_timeout: Micros,
    /// How long a node may take to be heard again, once it can be.
    pub reconnect: Micros,
    /// How late a task may be in noting that it has begun, or that it is still there.
    pub slack: Micros,
    pub has_budgets: bool,
}

/// CPUs, GiB of memory and Gbit/s.
pub type Share = [u32; 3];

/// A job to submit.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// With roles, the sum of the least of each that has GPUs.
    pub nodes: u32,
    pub segment: Option<u32>,
    pub gpus: u32,
    pub share: Share,
    pub run_ms: u64,
    /// This rank of the first role fails after `run_ms`, and the others wait for it for ever.
    pub failing_rank: Option<u32>,
    /// Its tasks ignore SIGTERM.
    pub stubborn: bool,
    /// Its first rank gives its tray a fatal Xid, for as long as faults are drawn. A real run picks a job as it goes.
    pub harms_trays: bool,
    pub fence_ms: Option<u64>,
    pub requeue: bool,
    /// For each segment.
    pub spares: u32,
    /// It is requeued on failure, until it has failed this often.
    pub max_attempts: Option<u32>,
    /// Only on a cluster with budgets.
    pub sharing: Option<Sharing>,
    /// Empty for a plain gang.
    pub roles: Vec<Role>,
    /// All of its roles lie in one block.
    pub same_block: bool,
    pub resize: Option<Resize>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sharing {
    pub account: String,
    pub min_runtime_ms: Option<u64>,
    /// The lead of its SIGUSR1, on which a task that is not stubborn exits with 0.
    pub warning_ms: Option<u64>,
}

impl Plan {
    /// `None` if it must never be preempted.
    pub fn lease_ms(&self) -> Option<u64> {
        let cap = crate::workload::LONGEST_LEASE_MS;
        self.sharing.as_ref().map(|sharing| sharing.min_runtime_ms.map_or(cap, |asked| asked.min(cap)))
    }

    /// A job that can be preempted keeps half of its work each time, or two might take turns for ever.
    pub fn run_ms_in(&self, attempt: u32) -> u64 {
        if self.sharing.is_some() { self.run_ms >> attempt.saturating_sub(1).min(63) } else { self.run_ms }
    }

    /// Never reached, unless a wrong clock moves cluster time. The shorter one lets jobs backfill.
    pub fn time_limit(&self) -> rackem_text::Span {
        rackem_text::Span::minutes(if self.run_ms < 1_000 { 20 } else { 60 })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Op {
    Submit,
    Cancel,
    Hold,
    Release,
    Read,
}

/// How a call's request id relates to an earlier call's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Key {
    Fresh,
    /// An acknowledged request, sent again.
    Repeated,
    /// An acknowledged submission's id, with another body.
    Clashing,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    Accepted {
        job: u64,
    },
    Done,
    Seen(View),
    /// The job has finished, or the request id has been used.
    Conflict,
    Missing,
    Refused(String),
    /// No answer, or one marked stale.
    Unknown,
}

/// One request, from its first try to its last.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Call {
    pub plan: usize,
    pub op: Op,
    pub key: Key,
    pub begin: Micros,
    pub end: Micros,
    pub answer: Answer,
}

impl Call {
    /// Whether this write may have taken effect in the span.
    pub fn may_have_acted(&self, history: &History, (from, to): (Micros, Micros)) -> bool {
        let end = match self.answer {
            Answer::Done => self.end,
            // The next leader may yet commit it.
            Answer::Unknown => self.end + history.setup.reconnect,
            // The answer may be to a retry, from a state that has forgotten the first try.
            _ => match history.restore().filter(|restore| self.begin <= restore.begin && restore.begin <= self.end) {
                Some(restore) => restore.begin,
                None => return false,
            },
        };
        self.begin <= to && end >= from
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Phase {
    Pending,
    Preparing,
    Running,
    Stopping,
    Completed,
    Failed,
    Cancelled,
    TimedOut,
}

impl Phase {
    pub fn is_finished(self) -> bool {
        matches!(self, Phase::Completed | Phase::Failed | Phase::Cancelled | Phase::TimedOut)
    }
}

/// A job, as a client is shown it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    pub job: u64,
    /// From the job's name.
    pub plan: usize,
    pub phase: Phase,
    pub held: bool,
    pub attempt: u32,
}

/// One process of a job, in its own words.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Task {
    pub plan: usize,
    pub job: u64,
    pub attempt: u32,
    pub role: u32,
    /// Within its role.
    pub rank: u32,
    pub segment: u32,
    /// Which start of its slice this is, from 1, and the launch that its node knows it by.
    pub start: u32,
    pub launch: u32,
    pub node: String,
    /// Its role's, in rank order.
    pub gang: Vec<String>,
    pub gpus: Vec<String>,
    pub channel: u32,
    /// The nodes of its gang, or of its slice, that had not prepared when it began.
    pub unprepared: Vec<String>,
    /// Whether it could reach another channel. `None` where isolation is not enforced.
    pub trespassed: Option<bool>,
    pub began: Micros,
    /// It was alive at least until then.
    pub last_seen: Micros,
    /// When it got its first signal: SIGTERM, or a preemption's warning.
    pub warned: Option<Micros>,
    /// How often it got the warning, and when it got SIGTERM.
    pub warnings: u32,
    pub terminated: Option<Micros>,
    /// Its status, if it exited of its own accord.
    pub exit: Option<u8>,
    /// It exited with 1 because a GPU of its gang broke.
    pub crashed: bool,
    /// Its Xid made its tray fail.
    pub broke_its_tray: bool,
    /// When each of its freezes began. A real task shows only those that it outlived, as gaps in its notes.
    pub freezes: Vec<Micros>,
    /// When a simulated task was told to stop or lost its power, if it was frozen then.
    pub stopped_frozen: Option<Micros>,
}

impl Task {
    /// By its own fault.
    pub fn has_failed(&self) -> bool {
        self.exit.is_some_and(|status| status != 0)
    }
}

impl std::fmt::Display for Task {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (from, to) = (seconds(self.began), seconds(self.last_seen));
        write!(f, "job {} attempt {} on {} ({from} to {to})", self.job, self.attempt, self.node)
    }
}

/// The nodes that the controllers say an attempt had, whether or not a task began on them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Placement {
    pub plan: usize,
    pub job: u64,
    pub attempt: u32,
    /// In rank order.
    pub nodes: Vec<String>,
    /// Those of each role as the attempt ended. Only a simulation has them.
    pub roles: Vec<Vec<String>>,
    /// The gang had kept its nodes since the attempt before.
    pub kept: bool,
    pub lease_ms: Option<u64>,
}

/// Nodes that the log gives to an attempt, as it begins or later.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Grant {
    pub job: u64,
    pub attempt: u32,
    /// The role and the first rank of the slice, if it is for one.
    pub first: Option<(u32, u32)>,
    pub nodes: Vec<String>,
    pub at: Micros,
}

/// A job's extra was on a node that another had claimed or been promised.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Demand {
    pub job: u64,
    pub node: String,
    pub claimant: u64,
    pub since: Micros,
    /// The last moment at which to tell it to stop, given its warning and its grace.
    pub due: Micros,
    /// When it was told, or the claim changed.
    pub until: Micros,
    /// The nodes of its job's higher extras that would have served as well. `None` if the log cannot show that.
    pub passed_over: Option<Vec<String>>,
}

/// A slice was told to leave a node for that node's repair.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Move {
    pub plan: usize,
    pub job: u64,
    pub attempt: u32,
    pub node: String,
    /// From its attempt's commit, by cluster time.
    pub ran_ms: u64,
    pub at: Micros,
}

/// A node could not prepare an attempt, by no fault of the job.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FalseStart {
    pub job: u64,
    pub attempt: u32,
    pub node: String,
    pub at: Micros,
}

/// What a controller would have ever more of in memory, if it let none go.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stock {
    FinishedJobs,
    RequestKeys,
    /// Those that its snapshot has too.
    LogEntries,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Tally {
    pub stock: Stock,
    /// There have been at least this many.
    pub made: u64,
    pub kept: u64,
}

/// One run of a node's repair hook.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Hook {
    pub node: String,
    pub order: u64,
    pub began: Micros,
    pub ended: Micros,
    /// The node still needed a reboot or an operator.
    pub left_unwell: bool,
}

/// An operator's `node resume`, which took effect at some time in this span.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Resume {
    pub node: String,
    pub begin: Micros,
    pub end: Micros,
}

/// An attempt that the controllers say they preempted.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Preemption {
    pub plan: usize,
    pub job: u64,
    pub attempt: u32,
    pub nodes: Vec<String>,
    /// From its commit, by cluster time.
    pub ran_ms: Option<u64>,
    /// As the controllers have it.
    pub lease_ms: Option<u64>,
    /// In cluster time: its commit or, with none, its allocation, which a real run does not show; and its stop.
    pub began_ms: Option<u64>,
    pub stopped_ms: u64,
    /// It only starts again at another size.
    pub resizes: bool,
    /// It was to resize, and joined the queue instead. Only a simulation shows that.
    pub disbanded: Option<Disbanding>,
    pub at: Micros,
    /// `None` if the place was needed for debug jobs, a repair or a running job's slice.
    pub successor: Option<Successor>,
}

/// A job let go of the nodes that it had kept.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Disbanding {
    pub at: Micros,
    /// The same moment in cluster time.
    pub at_ms: u64,
    /// Another job had been promised one of them.
    pub was_wanted: bool,
}

/// The job that an attempt was preempted for.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Successor {
    pub plan: usize,
    /// `None` where the log cannot be read.
    pub claim: Option<Claim>,
    /// The nodes that it was given at the end of its wait, if it was given any, and when that was.
    pub started_on: Option<Vec<String>>,
    pub until: Micros,
}

/// What the entry that evicted also claimed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Claim {
    pub nodes: Vec<String>,
    /// How many of each segment's are spares. A gang that restarts claims none.
    pub spares: u32,
    /// For each of them, the plans of the other jobs that stay there or have claimed it.
    pub neighbours: Vec<Vec<usize>>,
    /// When one of them was last out of service while the claim lasted.
    pub node_failed_at: Option<Micros>,
}

impl std::fmt::Display for Preemption {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "job {} attempt {} was preempted at {}", self.job, self.attempt, seconds(self.at))
    }
}

/// What a fault may cost jobs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Harm {
    /// Nothing, as with any fault of the controllers.
    #[default]
    None,
    /// These nodes may not be heard.
    Silences(Vec<String>),
    /// These nodes hear the controllers, and no other node.
    Secludes(Vec<String>),
    Reboots(String),
    /// The node has a trouble. Only a fatal one may stop jobs within their leases.
    Sickens {
        node: String,
        fatal: bool,
    },
    /// A fatal check fails on every node.
    FailsEverywhere,
    /// The state went back to a backup.
    Restores,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Fault {
    pub kind: String,
    pub target: String,
    pub harm: Harm,
    pub begin: Micros,
    pub end: Micros,
}

/// One controller's state at one moment.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Replica {
    pub name: String,
    pub epoch: u64,
    pub applied: u64,
    pub hash: String,
}

pub fn seconds(time: Micros) -> String {
    format!("{}.{:03} s", time / SECOND, time % SECOND / 1_000)
}

impl History {
    /// A run has one at most.
    pub fn restore(&self) -> Option<&Fault> {
        self.faults.iter().find(|fault| fault.harm == Harm::Restores)
    }

    /// For each plan, whether it was submitted before a restore, which may have undone some of its story.
    pub fn undone(&self) -> Vec<bool> {
        let restored = self.restore().map(|fault| fault.begin);
        self.calls_by_plan()
            .iter()
            .map(|calls| restored.is_some_and(|at| calls.first().is_none_or(|first| first.begin <= at)))
            .collect()
    }

    /// The tasks of each job and attempt.
    pub fn attempts(&self) -> BTreeMap<(u64, u32), Vec<&Task>> {
        let mut attempts = BTreeMap::<_, Vec<_>>::new();
        self.tasks.iter().for_each(|task| attempts.entry((task.job, task.attempt)).or_default().push(task));
        attempts
    }

    /// Each is a job and an attempt.
    pub fn preempted(&self) -> BTreeSet<(u64, u32)> {
        self.preemptions.iter().map(|one| (one.job, one.attempt)).collect()
    }

    /// The calls about each plan, by the plan's place.
    pub fn calls_by_plan(&self) -> Vec<Vec<&Call>> {
        let mut calls = vec![Vec::new(); self.plans.len()];
        self.calls.iter().for_each(|call| calls[call.plan].push(call));
        calls
    }
}
