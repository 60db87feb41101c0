//! Steps as Slurm would show them.

use std::cell::RefCell;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use rackem_client::Client;
use rackem_client::api::{JobKind, JobState, StepRecord, Usage};
use rackem_topology::hostlist;
use tokio::time::{Instant, timeout_at};

use super::jobs::{Entry, ExitCode};
use super::selection::{Reference, references};
use super::times::now;
use rackem_console::exit::Outcome;

/// How many jobs' first nodes are asked at a time, and how long those of one page have in all.
const ASKED_AT_ONCE: usize = 32;
const PATIENCE: Duration = Duration::from_secs(10);
const SIGTERM: u32 = 15;

pub struct Step {
    pub job_id: u64,
    /// Its job's, such as `12_3`.
    pub job_name: String,
    /// A number, or `batch` for the script.
    pub suffix: String,
    pub name: String,
    pub user: String,
    pub account: String,
    pub partition: String,
    pub state: &'static str,
    pub exit_code: ExitCode,
    pub start: Option<i64>,
    pub end: Option<i64>,
    /// A hostlist.
    pub nodes: String,
    pub tasks: u32,
    pub cpus: u32,
    pub gpus: u32,
    pub usage: Option<Usage>,
}

impl Step {
    /// The batch script of a job that has started, and then the steps in `row.job.steps`.
    pub fn all_of(row: &Entry) -> Vec<Step> {
        let has_script = row.spec.kind() == JobKind::Batch && row.start.is_some() && row.state != "PENDING";
        let script = (has_script && row.component_index().unwrap_or(0) == 0).then(|| Step::script(row));
        let records = row.job.steps.iter().filter(|record| row.lists_step(record));
        script.into_iter().chain(records.map(|record| Step::recorded(row, record))).collect()
    }

    fn script(row: &Entry) -> Step {
        let (state, exit_code) = match (row.state, row.exit_code()) {
            ("CONFIGURING" | "RUNNING" | "COMPLETING", code) => ("RUNNING", code),
            ("FAILED", code) if code.signal != 0 => ("CANCELLED", code),
            (state @ ("COMPLETED" | "FAILED" | "OUT_OF_MEMORY"), code) => (state, code),
            _ => ("CANCELLED", ExitCode { status: 0, signal: SIGTERM }),
        };
        let first = row.job.nodes.first();
        Step {
            job_id: row.job.id,
            job_name: row.id(),
            suffix: "batch".into(),
            name: "batch".into(),
            user: row.job.user.clone(),
            account: row.spec.account.clone(),
            partition: row.partition().into(),
            state,
            exit_code,
            start: row.start,
            end: row.end,
            nodes: row.first_node().unwrap_or_default().into(),
            tasks: 1,
            cpus: first.map_or(0, |node| node.cpus),
            gpus: first.map_or(0, |node| node.gpus.len() as u32),
            usage: row.job.script_usage,
        }
    }

    fn recorded(row: &Entry, record: &StepRecord) -> Step {
        let exit_code = if record.out_of_memory { ExitCode::OUT_OF_MEMORY } else { ExitCode::of(record.status) };
        let state = match exit_code {
            _ if record.ended_at.is_none() => "RUNNING",
            _ if record.out_of_memory => "OUT_OF_MEMORY",
            ExitCode { signal: 1.., .. } => "CANCELLED",
            ExitCode { status: 1.., .. } => "FAILED",
            _ => "COMPLETED",
        };
        Step {
            suffix: record.step.to_string(),
            name: record.name.clone(),
            state,
            exit_code,
            start: record.started_at.map(|time| time.seconds),
            end: record.ended_at.map(|time| time.seconds),
            nodes: record.nodes.clone(),
            tasks: record.tasks,
            cpus: record.cpus,
            gpus: record.gpus,
            usage: record.usage,
            ..Step::script(row)
        }
    }

    /// Such as `12.0` or `12_3.batch`.
    pub fn id(&self) -> String {
        format!("{}.{}", self.job_name, self.suffix)
    }

    pub fn node_count(&self) -> usize {
        hostlist::expand(&self.nodes).map_or(0, |names| names.len())
    }

    pub fn elapsed(&self) -> i64 {
        self.start.map_or(0, |start| (self.end.unwrap_or_else(now) - start).max(0))
    }

    pub fn tres(&self) -> String {
        let gpus = if self.gpus == 0 { String::new() } else { format!(",gres/gpu={}", self.gpus) };
        format!("cpu={}{gpus},node={}", self.cpus, self.node_count())
    }
}

/// Fills in the steps of the jobs that run, which only their first nodes know.
pub async fn ask_running(client: &Client, rows: &mut [Entry]) {
    let runs =
        |row: &&mut Entry| row.end.is_none() && matches!(row.job.state(), JobState::Running | JobState::Stopping);
    let (deadline, missed) = (Instant::now() + PATIENCE, RefCell::new(Vec::new()));
    let ask = async |row: &mut Entry| match timeout_at(deadline, client.steps(row.job.id)).await {
        Ok(Ok(steps)) => row.job.steps = steps.value,
        Ok(Err(error)) => missed.borrow_mut().push((row.id(), error.to_string())),
        Err(_) => missed.borrow_mut().push((row.id(), "the leader or the job's first node is silent".into())),
    };
    stream::iter(rows.iter_mut().filter(runs)).for_each_concurrent(ASKED_AT_ONCE, ask).await;
    let missed = missed.into_inner();
    if let Some((id, cause)) = missed.first() {
        let others = if missed.len() > 1 { format!(" and {} more", missed.len() - 1) } else { String::new() };
        super::warn(format_args!("the steps of job {id}{others} are left out: {cause}"));
    }
}

/// A list such as `12,13.0,14_2.batch`. An empty one means every job and step.
pub struct Named(Vec<(Reference, Option<String>)>);

impl Named {
    pub fn read(items: &[String]) -> Outcome<Named> {
        // A range of tasks has commas of its own, so the text is cut only after each step.
        let (text, mut named) = (items.join(","), Vec::new());
        let mut rest = text.as_str();
        while let Some((jobs, after)) = rest.split_once('.') {
            let (step, after) = after.split_once(',').unwrap_or((after, ""));
            let mut jobs = references(jobs)?;
            named.extend(jobs.pop().map(|job| (job, Some(step.to_owned()))));
            named.extend(jobs.into_iter().map(|job| (job, None)));
            rest = after;
        }
        named.extend(references(rest)?.into_iter().map(|job| (job, None)));
        named.sort();
        Ok(Named(named))
    }

    pub fn jobs(&self) -> Vec<Reference> {
        self.0.iter().map(|(job, _)| *job).collect()
    }

    /// Whether the step is named itself, and not only by its job.
    pub fn has_step(&self, row: &Entry, step: &Step) -> bool {
        Reference::all_to(row).any(|job| self.0.binary_search(&(job, Some(step.suffix.clone()))).is_ok())
    }

    /// Whether that step of the job is named, or the job as a whole.
    pub fn has(&self, row: &Entry, step: Option<&Step>) -> bool {
        let mut names = Reference::all_to(row);
        let is_listed = |job, step| self.0.binary_search(&(job, step)).is_ok();
        self.0.is_empty()
            || names
                .any(|job| is_listed(job, None) || step.is_some_and(|step| is_listed(job, Some(step.suffix.clone()))))
    }
}
