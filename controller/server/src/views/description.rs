//! A job's description, between the API's terms and the state's.

use std::sync::Arc;

use rackem_proto::{api as pb, node};
use rackem_state::{
    Ask, Digest, JobSpec, NodeName, Recovery, Resize, Restart, Retry, Shape, Span, State, Step, Time, Warning,
};
use rackem_store::codec::Wire;
use rackem_text::{excerpt, gpu_type, printable, signal};
use rackem_topology::hostlist;

use super::topology::hosts;
use super::{duration, roles, time, timestamp};

pub fn span(what: &str, duration: Option<prost_types::Duration>) -> Result<Option<Span>, String> {
    let duration = duration.map(std::time::Duration::try_from).transpose();
    Ok(duration.map_err(|_| format!("{what} cannot be negative"))?.map(Span::from))
}

fn retry(wire: &pb::JobSpec) -> Result<Retry, String> {
    let statuses = |flag: &str, text: &str| text.parse().map_err(|error| format!("{flag}: {error}"));
    let mut retry = Retry {
        max_attempts: wire.max_attempts,
        on_exit: statuses("--requeue-on-exit", &wire.requeue_on_exit)?,
        never_on_exit: statuses("--no-requeue-on-exit", &wire.no_requeue_on_exit)?,
        ..Retry::default()
    };
    // Either would otherwise do nothing.
    let has_exceptions = !retry.never_on_exit.is_empty();
    let is_limit_alone = retry.max_attempts.is_some() && wire.requeue_on.is_empty();
    retry.failure = retry.on_exit.is_empty() && (has_exceptions || is_limit_alone);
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

pub(super) fn read_recovery(wire: &pb::JobSpec) -> Result<Recovery, String> {
    if wire.run_on_spares && wire.spares == 0 {
        return Err("--run-on-spares needs --spares".into());
    }
    let restart = match pb::Restart::try_from(wire.restart) {
        Ok(pb::Restart::Unspecified) if wire.run_on_spares => Restart::Node,
        Ok(pb::Restart::Unspecified | pb::Restart::Gang) => Restart::Gang,
        Ok(pb::Restart::Segment) => Restart::Segment,
        Ok(pb::Restart::Node) => Restart::Node,
        Err(_) => return Err(format!("{} is not a known value of --restart", wire.restart)),
    };
    Ok(Recovery { restart, running_spares: if wire.run_on_spares { wire.spares } else { 0 } })
}

fn read_resize(wire: &pb::JobSpec) -> Result<Option<Resize>, String> {
    match pb::Resize::try_from(wire.resize) {
        Ok(pb::Resize::Unspecified) => Ok(None),
        Ok(pb::Resize::Restart) => Ok(Some(Resize::Restart)),
        Ok(pb::Resize::Live) => Ok(Some(Resize::Live)),
        Err(_) => Err(format!("{} is not a known value of --resize", wire.resize)),
    }
}

/// For each role, the spares that wait idle.
pub fn idle_spares(wire: &pb::JobSpec) -> Vec<u32> {
    let idle = |spec: &pb::JobSpec| if spec.run_on_spares { 0 } else { spec.spares };
    match wire.roles.is_empty() {
        true => vec![idle(wire)],
        false => wire.roles.iter().map(|role| idle(&roles::inherit(wire, role))).collect(),
    }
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
    let nodes = wire.nodes.unwrap_or(nodelist.len().max(1) as u32);
    Ok(Shape {
        nodes,
        most: wire.max_nodes.filter(|most| *most != nodes),
        rides: false,
        roles: None,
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

/// The same as the cluster can take it.
pub(super) fn shape_in(wire: &pb::JobSpec, state: &State) -> Result<Shape, String> {
    let mut shape = read_shape(wire, |list| hosts(state, list))?;
    // Below that level the job gets the least that it would do with.
    if !state.at_level(3) {
        (shape.ask.all_cpus, shape.ask.all_memory) = (false, false);
    }
    Ok(shape)
}

pub(super) fn read_step(wire: &pb::JobSpec, environment: Digest) -> Result<Step, String> {
    let step = node::Step {
        command: wire.command.clone(),
        working_dir: wire.working_dir.clone(),
        environment: environment.0.to_vec(),
        output: file(wire.output.clone()),
        separate_stderr: wire.separate_stderr,
        tasks_per_node: wire.tasks_per_node.unwrap_or(1),
        kind: wire.kind,
        error: file(wire.error.clone()),
        open_mode: wire.open_mode,
        container: wire.container.clone(),
    };
    Step::from_wire(step).map_err(|error| error.to_string())
}

/// As it was asked for. Admission resolves the defaults that the cluster gives.
pub fn read(wire: pb::JobSpec, environment: Digest, state: &State, now: Time) -> Result<JobSpec, String> {
    let (mut shape, mut first_step) = (shape_in(&wire, state)?, read_step(&wire, environment)?);
    let (role_shapes, roles) = roles::read(&wire, environment, state)?;
    let recovery = if roles.is_empty() { read_recovery(&wire)? } else { Recovery::default() };
    if !roles.is_empty() {
        shape = shape.with_roles(role_shapes);
    }
    let main = roles.iter().filter(|role| !role.sidecar).find_map(|role| role.step.as_ref());
    let command = &main.unwrap_or(&first_step).command;
    let program = command.first().and_then(|program| program.rsplit('/').next()).unwrap_or_default();
    let name = given(wire.name.clone()).unwrap_or_else(|| excerpt(&printable(program), 64));
    if !roles.is_empty() && first_step.kind.is_none() {
        // Each role has taken its own copy.
        (first_step.command, first_step.output, first_step.error, first_step.container) = Default::default();
    }
    let (retry, resize) = (retry(&wire)?, read_resize(&wire)?);
    let notify = super::notify::read(&wire)?;
    let warning = |pb::Warning { signal, lead, script }| {
        let lead = span("the lead of --signal", lead)?.unwrap_or(signal::DEFAULT_LEAD);
        Ok::<_, String>(Warning { signal, lead, script })
    };
    Ok(JobSpec {
        name,
        account: given(wire.account),
        shape,
        first_step,
        roles,
        recovery,
        resize,
        time_limit: span("the time limit", wire.time_limit)?,
        grace: span("the grace", wire.grace)?,
        priority: wire.priority,
        requeue: !wire.no_requeue,
        fence_after: span("--fence-after", wire.fence_after)?,
        min_runtime: span("--min-runtime", wire.min_runtime)?,
        warning: wire.warning.map(warning).transpose()?,
        retry,
        start_timeout: span("--start-timeout", wire.start_timeout)?,
        stall_timeout: span("--stall-timeout", wire.stall_timeout)?,
        begin: begin(wire.begin, now)?,
        comment: wire.comment,
        notify,
        reservation: given(wire.reservation),
        kill_on_invalid_dep: wire.kill_on_invalid_dep,
        check_first: wire.check_first,
        burn_in: wire.burn_in,
    })
}

/// The fields that a role can have. Only `own` has the parts that are the owner's to see.
pub(super) fn show_role(shape: &Shape, step: &Step, recovery: Recovery, own: bool) -> pb::JobSpec {
    let step: node::Step = step.to_wire();
    let private = if own { step.clone() } else { node::Step::default() };
    let spares = shape.spares + recovery.running_spares;
    let asked = if shape.roles.is_some() {
        shape.ranked().into_owned()
    } else {
        Shape { spares, ..shape.clone() }.with_spares(0)
    };
    let restart = match recovery.restart {
        Restart::Gang => pb::Restart::Unspecified,
        Restart::Segment => pb::Restart::Segment,
        Restart::Node => pb::Restart::Node,
    };
    let largest = asked.placed_roles().map(|(_, role)| role.largest()).sum();
    pb::JobSpec {
        nodes: Some(asked.nodes),
        max_nodes: shape.has_range().then_some(largest),
        segment: asked.segment,
        spares,
        run_on_spares: recovery.running_spares > 0,
        restart: restart.into(),
        gpus_per_node: shape.ask.gpus,
        cpus_per_node: shape.ask.cpus,
        memory_bytes: shape.ask.memory,
        bandwidth_mbit: shape.ask.bandwidth,
        all_cpus: shape.ask.all_cpus,
        all_memory: shape.ask.all_memory,
        spread_segments: shape.spread,
        consolidate_segments: shape.consolidate,
        imex_per_segment: shape.channel_per_segment,
        nodelist: hostlist::compress(&shape.nodelist),
        exclude: hostlist::compress(&shape.exclude),
        constraint: shape.constraint.as_ref().map(ToString::to_string).unwrap_or_default(),
        gpu_type: shape.gpu_type.clone().unwrap_or_default(),
        partition: shape.partition.clone().unwrap_or_default(),
        tasks_per_node: Some(step.tasks_per_node),
        separate_stderr: step.separate_stderr,
        open_mode: step.open_mode,
        command: private.command,
        working_dir: private.working_dir,
        output: private.output,
        error: private.error,
        container: private.container,
        ..pb::JobSpec::default()
    }
}

/// Only `own` has the parts that are the owner's to see.
pub fn show(spec: &JobSpec, own: bool) -> pb::JobSpec {
    let retry = spec.retry;
    let causes = [
        (retry.failure, pb::RequeueOn::Failure),
        (retry.timeout, pb::RequeueOn::Timeout),
        (retry.stall, pb::RequeueOn::Stall),
    ];
    let resize = match spec.resize {
        None => pb::Resize::Unspecified,
        Some(Resize::Restart) => pb::Resize::Restart,
        Some(Resize::Live) => pb::Resize::Live,
    };
    let (roles, same_block) = roles::show(spec, own);
    pb::JobSpec {
        name: spec.name.clone(),
        requeue_on: causes.into_iter().filter(|(is_asked, _)| *is_asked).map(|(_, cause)| cause.into()).collect(),
        requeue_on_exit: retry.on_exit.to_string(),
        no_requeue_on_exit: retry.never_on_exit.to_string(),
        max_attempts: retry.max_attempts,
        start_timeout: spec.start_timeout.map(duration),
        stall_timeout: spec.stall_timeout.map(duration),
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
        exclusive_topo: spec.shape.exclusive,
        account: spec.account.clone().unwrap_or_default(),
        begin: spec.begin.map(|time| pb::Moment { when: Some(pb::moment::When::At(timestamp(time))) }),
        comment: spec.comment.clone(),
        notify: super::notify::show(&spec.notify),
        mail_user: if own { spec.notify.mail_user.clone() } else { String::new() },
        reservation: spec.reservation.clone().unwrap_or_default(),
        kill_on_invalid_dep: spec.kill_on_invalid_dep,
        check_first: spec.check_first,
        burn_in: spec.burn_in,
        kind: spec.first_step.kind.to_wire(),
        resize: resize.into(),
        roles,
        same_block,
        ..show_role(&spec.shape, &spec.first_step, spec.recovery, own)
    }
}
