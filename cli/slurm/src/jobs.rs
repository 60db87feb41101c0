//! Jobs as Slurm would show them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rackem_client::api::{Attempt, Gate, Job, JobKind, JobSpec, JobState, Outcome as Ending, StepRecord, Usage};
use rackem_client::slurm;
use rackem_text::pattern;
use rackem_topology::hostlist;

use super::times::now;
use rackem_console::show;

/// Each of Slurm's states, and its code. Those after OUT_OF_MEMORY never occur here, but may be asked for.
const STATES: &str = "PENDING:PD CONFIGURING:CF RUNNING:R COMPLETING:CG COMPLETED:CD FAILED:F CANCELLED:CA TIMEOUT:TO \
    NODE_FAIL:NF REQUEUED:RQ PREEMPTED:PR OUT_OF_MEMORY:OOM SUSPENDED:S STOPPED:ST BOOT_FAIL:BF DEADLINE:DL RESIZING:RS \
    REVOKED:RV SIGNALING:SI SPECIAL_EXIT:SE STAGE_OUT:SO REQUEUE_HOLD:RH REQUEUE_FED:RF RESV_DEL_HOLD:RD";

pub fn states() -> impl Iterator<Item = (&'static str, &'static str)> {
    STATES.split(' ').filter_map(|state| state.split_once(':'))
}

pub fn or_null(text: &str) -> String {
    if text.is_empty() { "(null)" } else { text }.into()
}

pub fn partition_name(name: &str) -> &str {
    if name.is_empty() { slurm::PARTITION } else { name }
}

/// How a process ended: one of the two is zero.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ExitCode {
    pub status: u32,
    pub signal: u32,
}

impl ExitCode {
    /// Slurm's mark for it, which is no real signal.
    pub const OUT_OF_MEMORY: ExitCode = ExitCode { status: 0, signal: 125 };

    /// From a shell's status.
    pub fn of(status: u32) -> ExitCode {
        match status {
            129..=192 => ExitCode { status: 0, signal: status - 128 },
            _ => ExitCode { status, signal: 0 },
        }
    }
}

impl std::fmt::Display for ExitCode {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.status, self.signal)
    }
}

/// A row's place in a heterogeneous job.
#[derive(Clone)]
pub struct Component {
    pub index: usize,
    /// The names of all of the job's.
    roles: Arc<[String]>,
    /// The components whose work is not done.
    unfinished: Arc<BTreeSet<usize>>,
    /// The first component that has each of the job's nodes.
    owners: Arc<BTreeMap<String, usize>>,
}

/// One row: a job, a component of one, an earlier attempt of one, or several waiting tasks of an array.
#[derive(Clone)]
pub struct Entry {
    /// Its `spec` has been taken out, and its `usage` is that of this row's attempt.
    pub job: Job,
    pub spec: JobSpec,
    pub component: Option<Component>,
    pub state: &'static str,
    /// Of an array's tasks.
    pub indexes: Vec<u32>,
    pub start: Option<i64>,
    pub end: Option<i64>,
    /// A hostlist; empty while it waits.
    pub nodes: String,
    /// Where the planner has reserved it a place, and that has been asked.
    pub reserved_nodes: Option<String>,
}

fn state_after(attempt: Option<&Attempt>) -> &'static str {
    match attempt.map(Attempt::outcome) {
        Some(Ending::NodeFailed | Ending::Aborted) => "NODE_FAIL",
        Some(Ending::Preempted) => "PREEMPTED",
        Some(Ending::Requeued) => "REQUEUED",
        Some(Ending::TimedOut) => "TIMEOUT",
        Some(Ending::Completed) => "COMPLETED",
        Some(Ending::Cancelled) => "CANCELLED",
        _ if attempt.and_then(|one| one.first_failure.as_ref()).is_some_and(|first| first.out_of_memory) => {
            "OUT_OF_MEMORY"
        }
        _ => "FAILED",
    }
}

impl Entry {
    /// One for each of its roles, unless it has none or is an array's task.
    pub fn all_of(job: Job) -> Vec<Entry> {
        let count = slurm::component_count(&job);
        if count == 0 || job.array.is_some() {
            return vec![Entry::new(job)];
        }
        let parts = Vec::from_iter((0..count).map(|index| slurm::component(&job, index)));
        let owned = parts
            .iter()
            .enumerate()
            .rev()
            .flat_map(|(index, part)| part.nodes.iter().map(move |node| (node.name.clone(), index)));
        let owners = Arc::new(BTreeMap::from_iter(owned));
        let roles: Arc<[String]> = job.spec.iter().flat_map(|spec| &spec.roles).map(|role| role.name.clone()).collect();
        let unfinished = (0..count).filter(|index| !job.completed_roles.contains(&roles[*index]));
        let unfinished = Arc::new(BTreeSet::from_iter(unfinished));
        let entry = |(index, part): (usize, Job)| {
            let entry = Entry::new(part);
            Entry {
                component: Some(Component {
                    index,
                    roles: roles.clone(),
                    unfinished: unfinished.clone(),
                    owners: owners.clone(),
                }),
                state: if unfinished.contains(&index) { entry.state } else { "COMPLETED" },
                ..entry
            }
        };
        parts.into_iter().enumerate().map(entry).collect()
    }

    /// Whether these rows of one job lack a component that has yet to complete.
    pub fn are_part_of_job(rows: &[Entry]) -> bool {
        let named = BTreeSet::from_iter(rows.iter().filter_map(Entry::component_index));
        rows.first().and_then(|row| row.component.as_ref()).is_some_and(|one| !one.unfinished.is_subset(&named))
    }

    fn new(mut job: Job) -> Entry {
        let state = match job.state() {
            JobState::Pending | JobState::Unspecified => "PENDING",
            JobState::Preparing => "CONFIGURING",
            JobState::Running => "RUNNING",
            JobState::Stopping => "COMPLETING",
            JobState::Completed => "COMPLETED",
            JobState::Cancelled => "CANCELLED",
            JobState::TimedOut => "TIMEOUT",
            JobState::Failed => state_after(job.attempts.last()),
        };
        let last = job.attempts.last().filter(|_| state != "PENDING");
        job.usage = last.and_then(|attempt| attempt.usage);
        Entry {
            state,
            component: None,
            indexes: job.array.iter().map(|task| task.index).collect(),
            start: job.started_at.map(|time| time.seconds),
            end: job.ended_at.map(|time| time.seconds),
            nodes: last.map(|attempt| attempt.nodes.clone()).unwrap_or_default(),
            reserved_nodes: None,
            spec: job.spec.take().unwrap_or_default(),
            job,
        }
        .at_its_size()
    }

    /// A job with a range of sizes shows the one that it got.
    fn at_its_size(mut self) -> Entry {
        if self.spec.max_nodes.is_some() && !self.nodes.is_empty() {
            let count = hostlist::expand(&self.nodes).ok().map(|names| names.len() as u32);
            self.spec.nodes = count.or(self.spec.nodes);
        }
        self
    }

    /// Whether the step is listed under this row. One that spans components is under the first.
    pub fn lists_step(&self, step: &StepRecord) -> bool {
        let Some(Component { index, roles, owners, .. }) = &self.component else { return true };
        if !step.role.is_empty() {
            return step.role == roles[*index];
        }
        let names = hostlist::expand(&step.nodes).unwrap_or_default();
        names.iter().find_map(|name| owners.get(name)).unwrap_or(&0) == index
    }

    /// A heterogeneous job has all of its usage on its first row.
    pub fn usage(&self) -> Option<Usage> {
        self.job.usage.filter(|_| self.component_index().unwrap_or(0) == 0)
    }

    pub fn component_index(&self) -> Option<usize> {
        self.component.as_ref().map(|component| component.index)
    }

    /// The attempts before the one that this row is of.
    pub fn earlier(&self) -> impl Iterator<Item = Entry> {
        let count = self.job.attempts.len().saturating_sub(usize::from(self.state != "PENDING"));
        self.job.attempts[..count]
            .iter()
            .map(|attempt| Entry {
                state: state_after(Some(attempt)),
                start: attempt.started_at.map(|time| time.seconds),
                end: attempt.ended_at.map(|time| time.seconds),
                nodes: attempt.nodes.clone(),
                job: Job {
                    exit_code: attempt.first_failure.as_ref().and_then(|first| first.exit_code),
                    steps: Vec::new(),
                    usage: attempt.usage,
                    script_usage: None,
                    ..self.job.clone()
                },
                ..self.clone()
            })
            .map(Entry::at_its_size)
    }

    /// `12`, `12+1`, `12_3` or `12_[4-9%2]`.
    pub fn id(&self) -> String {
        match (&self.job.array, self.indexes.len()) {
            (None, _) => {
                self.job.id.to_string() + &self.component_index().map(|index| format!("+{index}")).unwrap_or_default()
            }
            (Some(task), 1) => format!("{}_{}", task.job_id, task.index),
            (Some(task), _) => format!("{}_[{}]", task.job_id, self.index_list()),
        }
    }

    /// With no steps in the ranges, which submitit cannot read.
    pub fn index_list(&self) -> String {
        let runs = self.indexes.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        let throttle = self.job.array.and_then(|task| task.throttle).filter(|_| self.indexes.len() > 1);
        Vec::from_iter(runs).join(",") + &throttle.map(|most| format!("%{most}")).unwrap_or_default()
    }

    pub fn array_id(&self) -> u64 {
        self.job.array.map_or(self.job.id, |task| task.job_id)
    }

    pub fn code(&self) -> &'static str {
        states().find(|(name, _)| *name == self.state).unwrap_or_default().1
    }

    pub fn reason(&self) -> &'static str {
        match (self.state, self.job.gate()) {
            ("FAILED", _) => "NonZeroExitCode",
            ("OUT_OF_MEMORY", _) => "OutOfMemory",
            ("TIMEOUT", _) => "TimeLimit",
            ("NODE_FAIL", _) => "NodeDown",
            ("PENDING", _) if self.job.held && self.job.held_by() == self.job.user => "JobHeldUser",
            ("PENDING", _) if self.job.held => "JobHeldAdmin",
            ("PENDING", Gate::DependencyNeverMet) => "DependencyNeverSatisfied",
            ("PENDING", Gate::Dependency) => "Dependency",
            ("PENDING", _) if self.job.not_before.is_some() => "BeginTime",
            ("PENDING", Gate::Throttle) => "JobArrayTaskLimit",
            ("PENDING", Gate::UserGpuLimit) => "QOSMaxGRESPerUser",
            ("PENDING", Gate::BudgetGpuLimit) => "AssocGrpGRES",
            ("PENDING", Gate::PartitionClosed) => "PartitionInactive",
            ("PENDING", _) => "Resources",
            _ => "None",
        }
    }

    pub fn exit_code(&self) -> ExitCode {
        match self.state {
            "FAILED" => ExitCode::of(self.job.exit_code()),
            "OUT_OF_MEMORY" => ExitCode::OUT_OF_MEMORY,
            _ => ExitCode::default(),
        }
    }

    /// The highest among its steps, if those have been asked for. One that was stopped with the job does not count.
    pub fn derived_exit_code(&self) -> ExitCode {
        let was_stopped = ["CANCELLED", "TIMEOUT"].contains(&self.state);
        let codes = self.job.steps.iter().map(|step| ExitCode::of(step.status));
        codes.filter(|code| !(was_stopped && matches!(code.signal, 9 | 15))).max().unwrap_or_default()
    }

    pub fn partition(&self) -> &str {
        partition_name(&self.spec.partition)
    }

    pub fn submitted(&self) -> Option<i64> {
        self.job.submitted_at.map(|time| time.seconds)
    }

    pub fn eligible(&self) -> Option<i64> {
        self.job
            .not_before
            .map(|time| time.seconds)
            .or(self.submitted())
            .filter(|_| !self.job.held || self.start.is_some())
    }

    pub fn elapsed(&self) -> i64 {
        self.start.map_or(0, |start| (self.end.unwrap_or_else(now) - start).max(0))
    }

    pub fn limit(&self) -> Option<i64> {
        self.spec.time_limit.map(|limit| limit.seconds)
    }

    pub fn expected_end(&self) -> Option<i64> {
        self.end.or_else(|| Some(self.start? + self.limit()?))
    }

    pub fn first_node(&self) -> Option<&str> {
        self.job.nodes.first().filter(|_| !self.nodes.is_empty()).map(|node| node.name.as_str())
    }

    /// What each node gave it; or while it waits, what it asked of each, if it did.
    fn on_each(&self) -> (Option<u32>, Option<u64>, Option<u32>) {
        match self.job.nodes.first() {
            Some(node) => (Some(node.cpus), Some(node.memory_bytes), Some(node.gpus.len() as u32)),
            None => (self.spec.cpus_per_node, self.spec.memory_bytes, self.spec.gpus_per_node),
        }
    }

    pub fn cpus_per_node(&self) -> u32 {
        self.on_each().0.unwrap_or(1)
    }

    pub fn cpus(&self) -> u64 {
        u64::from(self.cpus_per_node()) * u64::from(self.spec.nodes())
    }

    pub fn memory_mib(&self) -> Option<u64> {
        self.on_each().1.map(|bytes| bytes >> 20)
    }

    pub fn memory(&self) -> String {
        self.memory_mib().map_or("0".into(), |mib| format!("{mib}M"))
    }

    /// As sacct has it.
    pub fn node_list(&self) -> String {
        if self.nodes.is_empty() { "None assigned".into() } else { self.nodes.clone() }
    }

    pub fn gres(&self) -> String {
        match (self.on_each().2, self.spec.gpu_type.as_str()) {
            (None | Some(0), _) => "N/A".into(),
            (Some(gpus), "") => format!("gres/gpu:{gpus}"),
            (Some(gpus), kind) => format!("gres/gpu:{kind}:{gpus}"),
        }
    }

    pub fn tres(&self) -> String {
        let ((_, memory, gpus), nodes) = (self.on_each(), u64::from(self.spec.nodes()));
        let memory = memory.map(|bytes| format!(",mem={}M", (bytes >> 20) * nodes));
        let gpus = gpus.filter(|gpus| *gpus > 0).map(|gpus| format!(",gres/gpu={}", u64::from(gpus) * nodes));
        format!("cpu={}{},node={nodes}{}", self.cpus(), memory.unwrap_or_default(), gpus.unwrap_or_default())
    }

    pub fn allocated_tres(&self) -> String {
        if self.nodes.is_empty() { String::new() } else { self.tres() }
    }

    /// The path of the first task's standard output, or of its standard error.
    pub fn file(&self, is_error: bool) -> String {
        let name = if is_error && !self.spec.error.is_empty() { &self.spec.error } else { &self.spec.output };
        // A script runs in the first component.
        let has_tasks = self.spec.kind() == JobKind::Unspecified;
        let values = pattern::Values {
            role: self.component.as_ref().map_or("", |own| &own.roles[if has_tasks { own.index } else { 0 }]),
            node: self.first_node().unwrap_or("%N"),
            ..show::job::pattern_values(&self.job, &self.spec.name)
        };
        let name = pattern::expand(name, &values).ok().filter(|name| !name.is_empty());
        name.map(|name| std::path::Path::new(&self.spec.working_dir).join(name).display().to_string())
            .unwrap_or_default()
    }
}

/// Gives the tasks of an array that wait alike one row, across the pages of a listing.
#[derive(Default)]
pub struct Folder {
    /// From the first row that tasks on the next page may join.
    held: Vec<Entry>,
}

impl Folder {
    /// Gives the rows that are complete.
    pub fn add(&mut self, page: Vec<Entry>) -> Vec<Entry> {
        let Some(last_array) = page.last().map(Entry::array_id) else { return page };
        let (mut rows, mut places) = (Vec::<Entry>::new(), BTreeMap::new());
        for entry in self.held.drain(..).chain(page) {
            let waits = entry.job.array.is_some() && entry.state == "PENDING" && entry.job.attempts.is_empty();
            let key = waits.then(|| (entry.array_id(), entry.reason(), entry.spec.name.clone(), entry.limit()));
            match key.map(|key| *places.entry(key).or_insert(rows.len())).and_then(|place| rows.get_mut(place)) {
                Some(row) => row.indexes.extend(entry.indexes),
                None => rows.push(entry),
            }
        }
        let open = places.iter().filter(|((array, ..), _)| *array == last_array).map(|(_, place)| *place).min();
        self.held = rows.split_off(open.unwrap_or(rows.len()));
        rows
    }

    pub fn finish(self) -> Vec<Entry> {
        self.held
    }
}
