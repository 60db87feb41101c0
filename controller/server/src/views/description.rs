//! A job's description, between the API's terms and the state's. Each direction names every field.

use std::sync::Arc;

use rackem_proto::{api as pb, node};
use rackem_state::{Ask, Digest, JobSpec, NodeName, Retry, Shape, Span, State, Step, Time, Warning};
use rackem_store::codec::Wire;
use rackem_text::{excerpt, gpu_type, printable, signal};
use rackem_topology::hostlist;

use super::topology::hosts;
use super::{duration, time, timestamp};

pub fn span(what: &str, duration: Option<prost_types::Duration>) -> Result<Option<Span>, String> {
    let duration = duration.map(std::time::Duration::try_from).transpose();
    Ok(duration.map_err(|_| format!("{what} cannot be negative"))?.map(Span::from))
}

fn retry(requeue_on: &[i32], max_attempts: Option<u32>) -> Result<Retry, String> {
    let is_implied = max_attempts.is_some() && requeue_on.is_empty();
    let mut retry = Retry { max_attempts, failure: is_implied, ..Retry::default() };
    for cause in requeue_on {
        match pb::RequeueOn::try_from(*cause) {
            Ok(pb::RequeueOn::Failure) => retry.failure = true,
            Ok(pb::RequeueOn::Timeout) => retry.timeout = true,
            Ok(pb::RequeueOn::Stall) => retry.stall = true,
            _ => return Err(format!("{cause} is not a known cause for --requeue-on")),
        }
    }
    Ok(retry)
}

pub fn begin(moment: Option<pb::Moment>, now: Time) -> Result<Option<Time>, String> {
    let time = match moment.and_then(|moment| moment.when) {
        None => return Ok(None),
        Some(pb::moment::When::At(at)) => time(at),
        Some(pb::moment::When::After(after)) => now + span("--begin", Some(after))?.unwrap_or_default(),
    };
    if time > now + Span::MAX { Err(format!("--begin can be at most {} ahead", Span::MAX)) } else { Ok(Some(time)) }
}

/// To a task, these two paths are its ordinary output.
pub fn file(pattern: String) -> String {
    if ["/dev/stdout", "/dev/stderr"].contains(&pattern.as_str()) { String::new() } else { pattern }
}

fn given(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

/// What the placer reads of a job. `hosts` resolves its hostlists.
pub fn read_shape(wire: &pb::JobSpec, hosts: impl Fn(&str) -> Result<Vec<NodeName>, String>) -> Result<Shape, String> {
    let nodelist = hosts(&wire.nodelist)?;
    let constraint = given(wire.constraint.clone()).map(|text| text.parse().map(Arc::new)).transpose();
    let gpu_type = given(wire.gpu_type.clone()).map(|text| gpu_type::parse(&text)).transpose();
    Ok(Shape {
        nodes: wire.nodes.unwrap_or(nodelist.len().max(1) as u32),
        segment: wire.segment,
        spares: 0,
        ask: Ask {
            gpus: wire.gpus_per_node,
            cpus: wire.cpus_per_node,
            memory: wire.memory_bytes,
            bandwidth: wire.bandwidth_mbit,
            all_cpus: wire.all_cpus,
            all_memory: wire.all_memory,
        },
        spread: wire.spread_segments,
        consolidate: wire.consolidate_segments,
        exclusive: wire.exclusive_topo,
        channel_per_segment: wire.imex_per_segment,
        partition: given(wire.partition.clone()),
        nodelist,
        exclude: hosts(&wire.exclude)?,
        constraint: constraint.map_err(|error| format!("--constraint: {error}"))?,
        gpu_type: gpu_type.map_err(|error| format!("--gpu-type: {error}"))?,
    })
}

/// As it was asked for. Admission resolves the defaults that the cluster gives.
pub fn read(wire: pb::JobSpec, environment: Digest, state: &State, now: Time) -> Result<JobSpec, String> {
    let mut shape = read_shape(&wire, |list| hosts(state, list))?;
    // Below that level the job gets the least that it would do with.
    if !state.at_level(3) {
        (shape.ask.all_cpus, shape.ask.all_memory) = (false, false);
    }
    let program = wire.command.first().and_then(|program| program.rsplit('/').next()).unwrap_or_default();
    let name = given(wire.name).unwrap_or_else(|| excerpt(&printable(program), 64));
    let first_step = node::Step {
        command: wire.command,
        working_dir: wire.working_dir,
        environment: environment.0.to_vec(),
        output: file(wire.output),
        separate_stderr: wire.separate_stderr,
        tasks_per_node: wire.tasks_per_node.unwrap_or(1),
        kind: wire.kind,
        error: file(wire.error),
        open_mode: wire.open_mode,
        container: wire.container,
    };
    let warning = |pb::Warning { signal, lead, script }| {
        let lead = span("the lead of --signal", lead)?.unwrap_or(signal::DEFAULT_LEAD);
        Ok::<_, String>(Warning { signal, lead, script })
    };
    Ok(JobSpec {
        name,
        account: given(wire.account),
        shape,
        first_step: Step::from_wire(first_step).map_err(|error| error.to_string())?,
        time_limit: span("the time limit", wire.time_limit)?,
        grace: span("the grace", wire.grace)?,
        priority: wire.priority,
        requeue: !wire.no_requeue,
        fence_after: span("--fence-after", wire.fence_after)?,
        min_runtime: span("--min-runtime", wire.min_runtime)?,
        warning: wire.warning.map(warning).transpose()?,
        retry: retry(&wire.requeue_on, wire.max_attempts)?,
        start_timeout: span("--start-timeout", wire.start_timeout)?,
        stall_timeout: span("--stall-timeout", wire.stall_timeout)?,
        begin: begin(wire.begin, now)?,
        comment: wire.comment,
        reservation: given(wire.reservation),
        kill_on_invalid_dep: wire.kill_on_invalid_dep,
    })
}

/// Only `own` has the parts that are the owner's to see.
pub fn show(spec: &JobSpec, own: bool) -> pb::JobSpec {
    let (ranked, retry) = (spec.shape.ranked(), spec.retry);
    let step: node::Step = spec.first_step.to_wire();
    let private = if own { step.clone() } else { node::Step::default() };
    let causes = [
        (retry.failure, pb::RequeueOn::Failure),
        (retry.timeout, pb::RequeueOn::Timeout),
        (retry.stall, pb::RequeueOn::Stall),
    ];
    pb::JobSpec {
        name: spec.name.clone(),
        nodes: Some(ranked.nodes),
        segment: ranked.segment,
        spares: spec.shape.spares,
        requeue_on: causes.into_iter().filter(|(is_asked, _)| *is_asked).map(|(_, cause)| cause.into()).collect(),
        max_attempts: retry.max_attempts,
        start_timeout: spec.start_timeout.map(duration),
        stall_timeout: spec.stall_timeout.map(duration),
        gpus_per_node: spec.shape.ask.gpus,
        cpus_per_node: spec.shape.ask.cpus,
        memory_bytes: spec.shape.ask.memory,
        bandwidth_mbit: spec.shape.ask.bandwidth,
        time_limit: spec.time_limit.map(duration),
        grace: spec.grace.map(duration),
        fence_after: spec.fence_after.map(duration),
        min_runtime: spec.min_runtime.map(duration),
        warning: spec.warning.map(|warning| pb::Warning {
            signal: warning.signal,
            lead: Some(duration(warning.lead)),
            script: warning.script,
        }),
        priority: spec.priority,
        no_requeue: !spec.requeue,
        spread_segments: spec.shape.spread,
        consolidate_segments: spec.shape.consolidate,
        exclusive_topo: spec.shape.exclusive,
        imex_per_segment: spec.shape.channel_per_segment,
        nodelist: hostlist::compress(&spec.shape.nodelist),
        exclude: hostlist::compress(&spec.shape.exclude),
        constraint: spec.shape.constraint.as_ref().map(ToString::to_string).unwrap_or_default(),
        gpu_type: spec.shape.gpu_type.clone().unwrap_or_default(),
        partition: spec.shape.partition.clone().unwrap_or_default(),
        account: spec.account.clone().unwrap_or_default(),
        begin: spec.begin.map(|time| pb::Moment { when: Some(pb::moment::When::At(timestamp(time))) }),
        comment: spec.comment.clone(),
        reservation: spec.reservation.clone().unwrap_or_default(),
        kill_on_invalid_dep: spec.kill_on_invalid_dep,
        all_cpus: spec.shape.ask.all_cpus,
        all_memory: spec.shape.ask.all_memory,
        kind: step.kind,
        tasks_per_node: Some(step.tasks_per_node),
        separate_stderr: step.separate_stderr,
        open_mode: step.open_mode,
        command: private.command,
        working_dir: private.working_dir,
        output: private.output,
        error: private.error,
        container: private.container,
        array: String::new(),
        dependency: String::new(),
    }
}
