//! Jobs as Slurm would show them, and the ways in which its commands choose among them.

use std::collections::{BTreeMap, BTreeSet};

use rackem_client::api::{Attempt, Gate, Job, JobSpec, JobState, Outcome as Ending};
use rackem_client::{Client, Code, Error, JobFilter, JobRef, slurm};
use rackem_text::array::Array;
use rackem_text::{excerpt, pattern};
use rackem_topology::hostlist;

use super::options::Options;
use super::request;
use crate::exit::{Exit, Outcome};
use crate::show;

/// Each of Slurm's states, and its code. Those after PREEMPTED never occur here, but may be asked for.
const STATES: &str = "PENDING:PD CONFIGURING:CF RUNNING:R COMPLETING:CG COMPLETED:CD FAILED:F CANCELLED:CA TIMEOUT:TO \
    NODE_FAIL:NF REQUEUED:RQ PREEMPTED:PR SUSPENDED:S STOPPED:ST BOOT_FAIL:BF DEADLINE:DL OUT_OF_MEMORY:OOM RESIZING:RS \
    REVOKED:RV SIGNALING:SI SPECIAL_EXIT:SE STAGE_OUT:SO REQUEUE_HOLD:RH REQUEUE_FED:RF RESV_DEL_HOLD:RD";

fn states() -> impl Iterator<Item = (&'static str, &'static str)> {
    STATES.split(' ').filter_map(|state| state.split_once(':'))
}

pub fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

/// Local time, or as `SLURM_TIME_FORMAT` says.
pub fn date(seconds: Option<i64>, otherwise: &str) -> String {
    let Some(time) = seconds.and_then(|seconds| jiff::Timestamp::from_second(seconds).ok()) else {
        return otherwise.into();
    };
    let time = time.to_zoned_datetime(jiff::tz::TimeZone::system());
    let asked = std::env::var("SLURM_TIME_FORMAT").ok().filter(|format| format.contains('%'));
    (asked.and_then(|format| jiff::fmt::strtime::format(format, &time).ok()))
        .unwrap_or_else(|| time.strftime("%Y-%m-%dT%H:%M:%S").to_string())
}

/// `00:05:00` or `1-00:05:00`, as in sacct and scontrol. `None` is no limit.
pub fn clock(seconds: Option<i64>) -> String {
    let Some(seconds) = seconds.map(|seconds| seconds.max(0)) else { return "UNLIMITED".into() };
    let days = if seconds >= 86_400 { format!("{}-", seconds / 86_400) } else { String::new() };
    format!("{days}{:02}:{:02}:{:02}", seconds / 3_600 % 24, seconds / 60 % 60, seconds % 60)
}

/// `5:00` or `1:05:00`, as in squeue and sinfo.
pub fn short_clock(seconds: Option<i64>) -> String {
    let full = clock(seconds);
    let short = full.strip_prefix("00:").unwrap_or(&full);
    short.strip_prefix('0').unwrap_or(short).into()
}

pub fn or_null(text: &str) -> String {
    if text.is_empty() { "(null)" } else { text }.into()
}

pub fn partition_name(name: &str) -> &str {
    if name.is_empty() { slurm::PARTITION } else { name }
}

/// One row: a job, an earlier attempt of one, or several waiting tasks of an array.
#[derive(Clone)]
pub struct Entry {
    /// Its `spec` has been taken out.
    pub job: Job,
    pub spec: JobSpec,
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
        _ => "FAILED",
    }
}

impl Entry {
    pub fn new(mut job: Job) -> Entry {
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
        Entry {
            state,
            indexes: job.array.iter().map(|task| task.index).collect(),
            start: job.started_at.map(|time| time.seconds),
            end: job.ended_at.map(|time| time.seconds),
            nodes: last.map(|attempt| attempt.nodes.clone()).unwrap_or_default(),
            reserved_nodes: None,
            spec: job.spec.take().unwrap_or_default(),
            job,
        }
    }

    /// The attempts before the one that this row is of.
    pub fn earlier(&self) -> impl Iterator<Item = Entry> {
        let count = self.job.attempts.len().saturating_sub(usize::from(self.state != "PENDING"));
        self.job.attempts[..count].iter().map(|attempt| Entry {
            state: state_after(Some(attempt)),
            start: attempt.started_at.map(|time| time.seconds),
            end: attempt.ended_at.map(|time| time.seconds),
            nodes: attempt.nodes.clone(),
            job: Job {
                exit_code: attempt.first_failure.as_ref().and_then(|first| first.exit_code),
                ..self.job.clone()
            },
            ..self.clone()
        })
    }

    /// `12`, `12_3` or `12_[4-9%2]`.
    pub fn id(&self) -> String {
        match (&self.job.array, self.indexes.len()) {
            (None, _) => self.job.id.to_string(),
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
            ("TIMEOUT", _) => "TimeLimit",
            ("NODE_FAIL", _) => "NodeDown",
            ("PENDING", _) if self.job.held && self.job.held_by() == self.job.user => "JobHeldUser",
            ("PENDING", _) if self.job.held => "JobHeldAdmin",
            ("PENDING", Gate::DependencyNeverMet) => "DependencyNeverSatisfied",
            ("PENDING", Gate::Dependency) => "Dependency",
            ("PENDING", _) if self.job.not_before.is_some() => "BeginTime",
            ("PENDING", Gate::Throttle) => "JobArrayTaskLimit",
            ("PENDING", _) => "Resources",
            _ => "None",
        }
    }

    /// The status and the signal.
    pub fn exit_code(&self) -> String {
        match self.job.exit_code() {
            _ if self.state != "FAILED" => "0:0".into(),
            signalled @ 129..=192 => format!("0:{}", signalled - 128),
            status => format!("{status}:0"),
        }
    }

    pub fn partition(&self) -> &str {
        partition_name(&self.spec.partition)
    }

    pub fn submitted(&self) -> Option<i64> {
        self.job.submitted_at.map(|time| time.seconds)
    }

    pub fn eligible(&self) -> Option<i64> {
        self.job.not_before.map(|time| time.seconds).or(self.submitted())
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

    pub fn memory(&self) -> String {
        self.on_each().1.map_or("0".into(), |bytes| format!("{}M", bytes >> 20))
    }

    pub fn gres(&self) -> String {
        self.on_each().2.filter(|gpus| *gpus > 0).map_or("N/A".into(), |gpus| format!("gres/gpu:{gpus}"))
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
        let values = pattern::Values {
            job: self.job.id,
            name: &self.spec.name,
            user: &self.job.user,
            node: self.first_node().unwrap_or("%N"),
            restarts: self.job.restarts,
            array: self.job.array.map(|task| (task.job_id, task.index)),
            ..Default::default()
        };
        let name = pattern::expand(name, &values).ok().filter(|name| !name.is_empty());
        name.map(|name| std::path::Path::new(&self.spec.working_dir).join(name).display().to_string())
            .unwrap_or_default()
    }
}

/// Makes one row of the tasks of an array that have never started, and wait for the same reason.
pub fn fold(entries: Vec<Entry>) -> Vec<Entry> {
    let (mut rows, mut places) = (Vec::<Entry>::new(), BTreeMap::new());
    for entry in entries {
        let waits = entry.job.array.is_some() && entry.state == "PENDING" && entry.job.attempts.is_empty();
        let key = waits.then(|| (entry.array_id(), entry.reason(), entry.spec.name.clone(), entry.limit()));
        match key.map(|key| *places.entry(key).or_insert(rows.len())).and_then(|place| rows.get_mut(place)) {
            Some(row) => row.indexes.extend(entry.indexes),
            None => rows.push(entry),
        }
    }
    rows
}

/// `12`, `12_3` or `12_[1-3,7]`, with commas between them.
pub fn references(text: &str) -> Outcome<Vec<JobRef>> {
    let invalid = |cause: rackem_text::Error| Exit::bad_input(format!("Invalid job id specified: {cause}"));
    let (mut found, mut rest) = (Vec::new(), text.trim());
    while !rest.is_empty() {
        let (item, after) = rest.split_once([',', ' ']).unwrap_or((rest, ""));
        rest = match item.split_once("_[").and_then(|(id, _)| Some((id, rest[id.len() + 2..].split_once(']')?))) {
            Some((id, (list, after))) => {
                let (JobRef { id, .. }, array) =
                    (id.parse().map_err(invalid)?, list.parse::<Array>().map_err(invalid)?);
                found.extend(array.indexes.into_iter().map(|index| JobRef { id, index: Some(index) }));
                after
            }
            None => {
                found.extend((!item.is_empty()).then(|| item.parse::<JobRef>()).transpose().map_err(invalid)?);
                after
            }
        };
        if found.len() > MAX_REFERENCES {
            return Err(Exit::bad_input(format!("at most {MAX_REFERENCES} jobs can be named")));
        }
    }
    Ok(found)
}

const MAX_REFERENCES: usize = 100_000;

/// Those that exist, finished or not, by id. An array's id stands for all of its tasks.
pub async fn find(client: &Client, references: &[JobRef]) -> Outcome<Vec<Entry>> {
    let (wanted, mut found) = (BTreeSet::from_iter(references.iter().copied()), BTreeMap::new());
    for id in BTreeSet::from_iter(wanted.iter().map(|reference| reference.id)) {
        let mut filter = JobFilter::default();
        (filter.all, filter.array) = (true, Some(id));
        let jobs = match client.jobs(&filter).await {
            Err(Error::Refused { code: Code::NotFound, .. }) => continue,
            listed => show::fresh(listed?),
        };
        let is_wanted = |job: &Job| {
            let index = job.array.filter(|task| task.job_id == id).map(|task| task.index);
            (job.id == id || index.is_some())
                && [None, index].into_iter().any(|index| wanted.contains(&JobRef { id, index }))
        };
        found.extend(jobs.into_iter().filter(is_wanted).map(|job| (job.id, Entry::new(job))));
    }
    Ok(found.into_values().collect())
}

/// An empty list lets every job through.
#[derive(Default, PartialEq)]
pub struct Selection {
    pub users: Vec<String>,
    names: Vec<String>,
    pub states: Vec<&'static str>,
    partitions: Vec<String>,
    accounts: Vec<String>,
    nodes: BTreeSet<String>,
}

impl Selection {
    pub async fn read(options: &Options, client: &Client) -> Outcome<Selection> {
        let me = options.has("me").then(crate::commands::cluster::own_user);
        let user = |name: String| {
            let account =
                name.parse().ok().and_then(|uid| nix::unistd::User::from_uid(nix::unistd::Uid::from_raw(uid)).ok()?);
            account.map_or(name, |account| account.name)
        };
        let mut chosen = Vec::new();
        for word in options.list("state states").iter().map(|word| word.to_uppercase()) {
            let meant = Vec::from_iter(states().filter(|(name, code)| ["ALL", name, code].contains(&word.as_str())));
            if meant.is_empty() {
                return Err(Exit::bad_input(format!("Invalid job state specified: {}", excerpt(&word, 40))));
            }
            chosen.extend(meant.into_iter().map(|(name, _)| name));
        }
        // An unset variable in `scancel -u "$WHO"` must not come to mean everybody.
        let filters = options.all("user users name jobname state states partition account accounts nodelist");
        if let Some(given) = filters.iter().find(|given| given.value.trim_matches([',', ' ']).is_empty()) {
            return Err(given.error("it is empty"));
        }
        Ok(Selection {
            users: options.list("user users").into_iter().map(user).chain(me).collect(),
            names: options.list("name jobname"),
            states: chosen,
            partitions: options.list("partition"),
            accounts: options.list("account accounts"),
            nodes: BTreeSet::from_iter(
                request::listed_nodes(client, &request::hostlist_in(options, "nodelist")?).await?,
            ),
        })
    }

    pub fn admits(&self, entry: &Entry) -> bool {
        let among = |list: &[String], value: &str| list.is_empty() || list.iter().any(|one| one == value);
        let is_charged = |tree: &String| rackem_state::is_within_account(&entry.spec.account, tree);
        let is_there =
            || hostlist::expand(&entry.nodes).is_ok_and(|all| all.iter().any(|one| self.nodes.contains(one)));
        among(&self.users, &entry.job.user)
            && among(&self.names, &entry.spec.name)
            && among(&self.partitions, entry.partition())
            && (self.states.is_empty() || self.states.contains(&entry.state))
            && (self.accounts.is_empty() || self.accounts.iter().any(is_charged))
            && (self.nodes.is_empty() || is_there())
    }

    /// The unfinished jobs that it may admit, and those that finished after `since`.
    pub async fn candidates(&self, client: &Client, since: Option<i64>) -> Outcome<Vec<Entry>> {
        let mut filter = JobFilter::default();
        filter.all = since.is_some();
        filter.ended_after =
            since.map(|since| std::time::UNIX_EPOCH + std::time::Duration::from_secs(since.max(0) as u64));
        filter.user = self.users.first().filter(|_| self.users.len() == 1).cloned();
        Ok(show::fresh(client.jobs(&filter).await?).into_iter().map(Entry::new).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_print_both_ways() {
        for (seconds, short, full) in [
            (0, "0:00", "00:00:00"),
            (605, "10:05", "00:10:05"),
            (3_600, "1:00:00", "01:00:00"),
            (90_000, "1-01:00:00", "1-01:00:00"),
        ] {
            assert_eq!((short_clock(Some(seconds)).as_str(), clock(Some(seconds)).as_str()), (short, full));
        }
    }

    #[test]
    fn ids_and_ranges_of_tasks_are_read() {
        let read = |text| references(text).ok().map(|all| Vec::from_iter(all.iter().map(JobRef::to_string)).join(" "));
        assert_eq!(read("7,8_1,9_[2-3,5%2],10").as_deref(), Some("7 8_1 9_2 9_3 9_5 10"));
        for bad in ["x", "7_", "7_[1", "7_[]", "-1"] {
            assert_eq!(read(bad), None, "{bad}");
        }
    }
}
