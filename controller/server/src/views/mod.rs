//! The state's jobs and nodes, as clients see them.

pub mod description;
pub mod goodput;
pub mod notify;
pub mod parts;
pub mod public;
mod record;
pub mod roles;
pub mod topology;
pub mod usage;

use std::borrow::Cow;

use prost::Message;
use rackem_lifecycle::{Condition, conditions, node_reason};
use rackem_proto::api as pb;
use rackem_scheduler::{Earmark, Forecast};
use rackem_state::{ArrayTask, Attempt, Job, JobState, Member, Node, Outcome, Resources, RoleId};
pub use rackem_store::codec::api::{duration, node_state, time, timestamp};
use rackem_topology::hostlist;

pub fn job_state(state: JobState) -> pb::JobState {
    match state {
        JobState::Pending => pb::JobState::Pending,
        JobState::Preparing => pb::JobState::Preparing,
        JobState::Running => pb::JobState::Running,
        JobState::Stopping => pb::JobState::Stopping,
        JobState::Completed => pb::JobState::Completed,
        JobState::Failed => pb::JobState::Failed,
        JobState::Cancelled => pb::JobState::Cancelled,
        JobState::TimedOut => pb::JobState::TimedOut,
    }
}

pub fn array_task(job: &Job) -> Option<pb::ArrayTask> {
    job.task.as_deref().map(|&ArrayTask { array, index, count, min, max, step, throttle }| pb::ArrayTask {
        job_id: array.0,
        index,
        count,
        min,
        max,
        step,
        throttle,
    })
}

/// Who reads a job.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    Stranger,
    /// Sees all that is the job's own, and not what its nodes quote of other jobs.
    Owner,
    Operator,
}

/// The job from which a reader's view and reason are made.
pub fn readable(job: &Job, reader: Reader) -> Cow<'_, Job> {
    match reader {
        Reader::Stranger => public::job(job),
        Reader::Owner => public::own_job(job),
        Reader::Operator => Cow::Borrowed(job),
    }
}

/// The reason must be that of the [`readable`] job.
pub fn job(job: &Job, reason: Option<String>, reader: Reader) -> pb::Job {
    let job = &*readable(job, reader);
    let begun = job.attempt().filter(|_| job.state != JobState::Pending);
    pb::Job {
        id: job.id.0,
        user: job.user.clone(),
        spec: Some(pb::JobSpec {
            dependency: job.dependency.as_ref().map(ToString::to_string).unwrap_or_default(),
            ..description::show(&job.spec, reader != Reader::Stranger)
        }),
        state: job_state(job.state).into(),
        held: job.held_by.is_some(),
        held_by: job.held_by.clone(),
        attempt: job.attempt().map_or(0, |attempt| attempt.number),
        reason,
        exit_code: job.exit_code(),
        submitted_at: Some(timestamp(job.submitted_at)),
        started_at: begun.and_then(|attempt| attempt.committed_at).map(timestamp),
        starts_by: None,
        reserved_nodes: None,
        lease_ends_at: job.live_attempt().and_then(|(_, attempt)| attempt.lease_end()).map(timestamp),
        promised_by: begun.map_or(job.promised, |attempt| attempt.promised).map(timestamp),
        ended_at: job.ended.map(|ended| timestamp(ended.at)),
        nodes: parts::nodes(job),
        spares: parts::spares(job),
        parts: parts::parts(job),
        sizes: parts::sizes(job),
        attempts: job.attempts.iter().map(|one| attempt(job, one)).collect(),
        stalled_since: job.stall().map(|stall| timestamp(stall.since)),
        kept_nodes: job.kept.as_ref().map(|kept| hostlist::compress(kept.iter())),
        not_before: job.not_before.map(timestamp),
        restarts: job.restarts(),
        goodput: None,
        array: array_task(job),
        gate: gate(job).into(),
        steps: Vec::new(),
        usage: None,
        script_usage: None,
        completed_roles: Vec::new(),
    }
}

/// Those of an attempt that has ended, or of its roles that have.
pub fn steps(job: &Job) -> Vec<pb::StepRecord> {
    steps_with(job, Vec::new(), &Default::default())
}

/// [`steps`], and those of which nodes have told. Each comes once, by role and number.
pub fn steps_with(job: &Job, told: Vec<pb::StepRecord>, live: &crate::usage::Live) -> Vec<pb::StepRecord> {
    let stored = job.attempt().and_then(|attempt| attempt.steps.as_deref());
    let mut all = stored.and_then(|bytes| pb::ListStepsResponse::decode(bytes).ok()).unwrap_or_default().steps;
    all.extend(told);
    all.sort_by_cached_key(|one| {
        (job.spec.all_roles().position(|role| role.name == Some(one.role.as_str())), one.step)
    });
    all.dedup_by(|a, b| (&a.role, a.step) == (&b.role, b.step));
    usage::fill_steps(&mut all, job, live);
    all
}

fn gate(job: &Job) -> pb::Gate {
    match job.dependency.as_ref().filter(|_| job.is_gated()) {
        Some(dependency) if dependency.hopeless().is_some() => pb::Gate::DependencyNeverMet,
        Some(_) => pb::Gate::Dependency,
        None if job.awaits_turn() => pb::Gate::Throttle,
        None => pb::Gate::Unspecified,
    }
}

fn attempt(job: &Job, attempt: &Attempt) -> pb::Attempt {
    let stopped = attempt.stopped.as_ref();
    let outcome = match stopped.map(|stopped| stopped.outcome) {
        None => pb::Outcome::Unspecified,
        Some(Outcome::Completed) => pb::Outcome::Completed,
        Some(Outcome::Failed) => pb::Outcome::Failed,
        Some(Outcome::Cancelled) => pb::Outcome::Cancelled,
        Some(Outcome::TimedOut) => pb::Outcome::TimedOut,
        Some(Outcome::NodeFailed) => pb::Outcome::NodeFailed,
        Some(Outcome::Aborted) => pb::Outcome::Aborted,
        Some(Outcome::Requeued) => pb::Outcome::Requeued,
        Some(Outcome::Preempted) => pb::Outcome::Preempted,
        Some(Outcome::Stalled) => pb::Outcome::Stalled,
    };
    let is_kept = |one: &&Member| !(one.vacant && (one.extra || attempt.ended_at.is_none()));
    let is_listed = |one: &&Member| is_kept(one) && !job.spec.shape.role(one.role).rides;
    let of_role = |role| hostlist::compress(attempt.members_of(role).iter().filter(is_kept).map(|member| &member.node));
    pb::Attempt {
        attempt: attempt.number,
        outcome: outcome.into(),
        first_failure: attempt.first_failure.as_ref().map(|failure| pb::Failure {
            node: failure.node.to_string(),
            rank: failure.rank,
            exit_code: failure.exit_code,
            message: failure.message.clone(),
            last_lines: failure.last_lines.clone(),
            out_of_memory: failure.out_of_memory,
            role: failure
                .rank
                .filter(|_| job.spec.has_worlds())
                .map(|_| parts::role_name(job, failure.role))
                .unwrap_or_default(),
        }),
        nodes: hostlist::compress(attempt.members.iter().filter(is_listed).map(|member| &member.node)),
        role_nodes: (0..job.spec.roles.len() as u32).map(RoleId).map(of_role).collect(),
        usage: None,
        started_at: attempt.committed_at.map(timestamp),
        ended_at: attempt.ended_at.map(timestamp),
        lease: attempt.lease.map(duration),
        // One that turns out to have finished its work first was not preempted after all.
        preempted_by: stopped
            .filter(|_| outcome == pb::Outcome::Preempted)
            .and_then(|stopped| Some(stopped.successor?.0)),
        resized: stopped.and_then(rackem_lifecycle::resizing),
        stopped_at: stopped.map(|stopped| timestamp(stopped.at)),
    }
}

fn resources(resources: Resources) -> Option<pb::Resources> {
    let Resources { gpus, cpus, memory, bandwidth } = resources;
    Some(pb::Resources { gpus: gpus.count(), cpus, memory_bytes: memory, bandwidth_mbit: bandwidth })
}

fn set_aside(earmark: Earmark) -> pb::NodeCondition {
    let kind = match earmark {
        Earmark::Maintenance { .. } => "maintenance",
        Earmark::Account { .. } | Earmark::Users { .. } => "account",
        Earmark::Exclusive(_) => "exclusive",
        Earmark::DebugPool => "debug",
        Earmark::Planned(_) => "planned",
    };
    pb::NodeCondition { kind: kind.into(), text: earmark.to_string(), since: None }
}

/// Only an operator sees what its conditions quote of jobs. A drain's reason is an operator's own words.
pub fn node(state: &rackem_state::State, forecast: &Forecast, node: &Node, for_operator: bool) -> pb::Node {
    let record = record::of_node(node, state.now());
    let (state, mut conditions) = (node_state(node), conditions(state, forecast.capacity(), node));
    for condition in conditions.iter_mut().filter(|condition| !for_operator && condition.kind != "drain") {
        condition.text = public::node_text(&condition.text).into();
    }
    let mut jobs: Vec<u64> = node.holds.iter().map(|hold| hold.attempt.job.0).collect();
    jobs.retain(|id| !rackem_state::JobId(*id).is_test());
    jobs.sort_unstable();
    jobs.dedup();
    pb::Node {
        record,
        name: node.name.to_string(),
        block: node.block.to_string(),
        state: state.into(),
        reason: node_reason(&conditions),
        set_aside: forecast.earmark(&node.name).map(set_aside),
        advice: Vec::new(),
        conditions: conditions
            .into_iter()
            .map(|Condition { kind, text, since }| pb::NodeCondition {
                kind: kind.into(),
                text,
                since: since.map(timestamp),
            })
            .collect(),
        spare_for: node
            .holds
            .iter()
            .filter(|hold| hold.spare && hold.channel.0 == 0)
            .map(|hold| hold.attempt.job.0)
            .collect(),
        jobs,
        isolated: node.inventory.isolated,
        total: resources(node.inventory.total()),
        free: resources(node.free()),
        nvlink_domain: node.inventory.fabric.as_ref().map(|fabric| fabric.name()),
        instance: node.inventory.instance.clone(),
        region: node.inventory.region.clone(),
        features: node.inventory.features.clone(),
        gpu_type: node.inventory.gpu_type.clone(),
        imex_channels: node.working_holds().map(|hold| hold.channel.0).collect(),
    }
}
