//! Checks a submission, resolves its defaults, and logs it.

use std::sync::Arc;

use rackem_proto::api as pb;
use rackem_scheduler::{add_spares, rule_messages, settle_account, settle_segment};
use rackem_state::command::{Action, Array, Submit};
use rackem_state::{Ask, Digest, JobSpec, Retry, RuleAction, Shape, Span, State, Time, Warning};
use rackem_text::{excerpt, printable, signal};
use rackem_topology::hostlist;
use tonic::Status;

use super::topology::hosts;
use super::{Context, constraints, gates, tasks};
use crate::controller::Controller;

pub async fn submit(context: Context, mut request: pb::SubmitRequest) -> Result<pb::SubmitResponse, Status> {
    // A retry from another shell inherits other variables, and is still the same request.
    let own = request.environment.get_or_insert_default();
    let environment = pb::Environment {
        inherited: std::mem::take(&mut own.inherited),
        explicit: own.explicit.clone(),
        umask: own.umask.take(),
        slurm: own.slurm,
        script: own.script.clone(),
        limits: own.limits.clone(),
    };
    let key = context.key(&request.request_id, "Submit", &request)?;

    let (controller, mut warnings) = (&context.controller, Vec::new());
    let state = controller.state();
    let kind = request.spec.as_ref().map(|spec| spec.kind()).unwrap_or_default();
    if (environment.slurm || !environment.script.is_empty()) && kind == pb::JobKind::Unspecified {
        return Err(Status::invalid_argument("a script, and Slurm's variables, are for batch jobs and their steps"));
    }
    let environment = tasks::stored_environment(environment).map_err(Status::invalid_argument)?;
    let wire = request.spec.unwrap_or_default();
    let (spares, array) = (wire.spares, (!wire.array.is_empty()).then(|| wire.array.parse::<Array>()));
    let array = array.transpose().map_err(|error| Status::invalid_argument(format!("--array: {error}")))?;
    let dependency = gates::dependency(controller, &wire.dependency).await;
    let spec = resolve(wire, Digest::of(&environment), &state, controller.now(), &mut warnings);
    let mut spec = spec.map_err(Status::invalid_argument)?;
    let charged = settle_account(state.config(), &context.caller, &mut spec).map(|said| warnings.extend(said));
    let spared = (spares > 0).then(|| add_spares(&spec.shape, spares, controller.admission().capacity(&state)));
    let spared = spared.transpose().map(|shape| shape.into_iter().for_each(|shape| spec.shape = shape));
    spec.validate().map_err(Status::invalid_argument)?;
    let spec = Arc::new(spec);
    warnings.extend(advice(controller, &state, &spec));
    let reply = controller.call(context.caller.clone(), key, |state| {
        // Refused only here, so that a retry gets its first answer whatever has become of the budgets and blocks.
        charged.and(spared).map_err(Status::failed_precondition)?;
        let rejections = rule_messages(state.config(), &spec, RuleAction::Reject);
        if !rejections.is_empty() {
            return Err(Status::failed_precondition(rejections.join(" ")));
        }
        let possible = controller.admission().judge(state, &spec.shape).possible;
        possible.map_err(|why| Status::failed_precondition(constraints::unmet(state, &spec.shape).unwrap_or(why)))?;
        Ok(Action::Submit(Submit {
            spec,
            environment: environment.into(),
            held: request.held,
            array,
            dependency: dependency?,
        }))
    });
    let job = reply.await?.job.ok_or_else(|| Status::internal("the submission made no job"))?;
    tracing::debug!(job = job.0, user = context.caller.user, "submitted");
    warnings.extend(gates::advice(&controller.state(), job));
    Ok(pb::SubmitResponse { job_id: job.0, warnings })
}

pub fn advice(controller: &Controller, state: &State, spec: &JobSpec) -> Vec<String> {
    let mut advice: Vec<String> =
        rule_messages(state.config(), spec, RuleAction::Warn).into_iter().map(Into::into).collect();
    let cap = state.policy().grace;
    advice.extend((spec.grace > Some(cap)).then(|| format!("the cluster caps the grace at {cap}")));
    let is_tight = spec.fence_after.is_some_and(|after| after < Span::secs(5));
    advice.extend(
        is_tight.then(|| "with a fence of under 5s, a failover of the controllers can stop the job".to_owned()),
    );
    let is_unwatched = spec.retry.stall && spec.stall_timeout(state.config()) == Span::ZERO;
    advice.extend(is_unwatched.then(|| "--requeue-on stall does nothing with a stall timeout of 0".to_owned()));
    let is_untimed = spec.retry.timeout && spec.time_limit.is_none();
    advice.extend(is_untimed.then(|| "--requeue-on timeout does nothing with no time limit".to_owned()));
    let strangers = hostlist::compress(spec.shape.exclude.iter().filter(|name| state.node(name).is_none()));
    advice.extend(
        (!strangers.is_empty())
            .then(|| format!("--exclude names {}, which the cluster does not have", excerpt(&strangers, 200))),
    );
    if spec.shape.segment.is_some() {
        advice.extend(controller.admission().judge(state, &spec.shape).fragility);
    }
    advice
}

pub fn span(what: &str, duration: Option<prost_types::Duration>) -> Result<Option<Span>, String> {
    let duration = duration.map(std::time::Duration::try_from).transpose();
    Ok(duration.map_err(|_| format!("{what} cannot be negative"))?.map(Span::from))
}

fn retry(wire: &pb::JobSpec) -> Result<Retry, String> {
    let is_implied = wire.max_attempts.is_some() && wire.requeue_on.is_empty();
    let mut retry = Retry { max_attempts: wire.max_attempts, failure: is_implied, ..Retry::default() };
    for cause in &wire.requeue_on {
        match pb::RequeueOn::try_from(*cause) {
            Ok(pb::RequeueOn::Failure) => retry.failure = true,
            Ok(pb::RequeueOn::Timeout) => retry.timeout = true,
            Ok(pb::RequeueOn::Stall) => retry.stall = true,
            _ => return Err(format!("{cause} is not a known cause for --requeue-on")),
        }
    }
    Ok(retry)
}

fn resolve(
    wire: pb::JobSpec,
    environment: Digest,
    state: &State,
    now: Time,
    warnings: &mut Vec<String>,
) -> Result<JobSpec, String> {
    let asked = Some(wire.partition.as_str()).filter(|name| !name.is_empty());
    let partition = state.config().partition(asked);
    let retry = retry(&wire)?;
    let first_step = tasks::first_step(&wire, environment)?;
    let program = wire.command.first().and_then(|program| program.rsplit('/').next()).unwrap_or_default();
    let ask = Ask {
        gpus: wire.gpus_per_node,
        cpus: wire.cpus_per_node,
        memory: wire.memory_bytes,
        bandwidth: wire.bandwidth_mbit,
    };
    let nodelist = hosts(state, &wire.nodelist)?;
    let mut shape = Shape {
        nodes: wire.nodes.unwrap_or(nodelist.len().max(1) as u32),
        segment: wire.segment,
        spares: 0,
        ask,
        spread: wire.spread_segments,
        consolidate: wire.consolidate_segments,
        exclusive: wire.exclusive_topo,
        channel_per_segment: wire.imex_per_segment,
        partition: partition.map(|found| found.name.as_str()).or(asked).map(Into::into),
        nodelist,
        exclude: hosts(state, &wire.exclude)?,
        constraint: constraints::constraint(&wire.constraint)?,
        gpu_type: constraints::gpu_type(&wire.gpu_type)?,
    };
    warnings.extend(settle_segment(&mut shape));
    let time_limit =
        span("the time limit", wire.time_limit)?.or(partition.and_then(|partition| partition.default_time));
    let fence_after = span("--fence-after", wire.fence_after)?.unwrap_or(state.policy().fence_after);
    let warning = |pb::Warning { signal, lead, script }| {
        span("the lead of --signal", lead).map(|lead| Warning {
            signal,
            lead: lead.unwrap_or(signal::DEFAULT_LEAD),
            script,
        })
    };
    let spec = JobSpec {
        name: if wire.name.is_empty() { excerpt(&printable(program), 64) } else { wire.name },
        account: Some(wire.account).filter(|account| !account.is_empty()),
        shape,
        time_limit: time_limit.filter(|limit| *limit > Span::ZERO),
        grace: span("the grace", wire.grace)?,
        priority: wire.priority,
        requeue: !wire.no_requeue,
        fence_after: Some(fence_after).filter(|after| *after > Span::ZERO),
        min_runtime: span("--min-runtime", wire.min_runtime)?,
        warning: wire.warning.map(warning).transpose()?,
        retry,
        start_timeout: span("--start-timeout", wire.start_timeout)?,
        stall_timeout: span("--stall-timeout", wire.stall_timeout)?,
        begin: gates::begin(wire.begin, now)?,
        comment: wire.comment,
        first_step,
    };
    spec.validate()?;
    Ok(spec)
}
