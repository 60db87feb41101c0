//! Checks a submission, resolves its defaults, and logs it.

use std::sync::Arc;

use prost::Message;
use rackem_planner::check_possible;
use rackem_proto::api as pb;
use rackem_state::command::{Action, Submit};
use rackem_state::{Ask, Digest, JobSpec, Shape, Span, Step, limits};
use rackem_text::{count, excerpt, printable};
use tonic::Status;

use super::Context;

pub async fn submit(context: Context, mut request: pb::SubmitRequest) -> Result<pb::SubmitResponse, Status> {
    let environment = request.environment.clone().unwrap_or_default();
    // A retry from another shell inherits other variables, and is still the same request.
    let own = request.environment.get_or_insert_default();
    (own.inherited, own.umask) = (Vec::new(), None);
    let key = context.key(&request.request_id, "Submit", &request)?;

    let mut warnings = Vec::new();
    let environment = stored_environment(environment).map_err(Status::invalid_argument)?;
    let spec = resolve(request.spec.unwrap_or_default(), Digest::of(&environment), &mut warnings);
    let spec = Arc::new(spec.map_err(Status::invalid_argument)?);
    let controller = &context.controller;
    let cap = controller.state().policy().grace;
    if spec.grace > Some(cap) {
        warnings.push(format!("the cluster caps the grace at {cap}"));
    }
    let reply = controller.call(context.caller.clone(), key, |state| {
        let possible = controller.with_capacity(state, |capacity| check_possible(&spec.shape, capacity));
        possible.map_err(Status::failed_precondition)?;
        Ok(Action::Submit(Submit { spec, environment: environment.into(), held: request.held }))
    });
    let job = reply.await?.job.ok_or_else(|| Status::internal("the submission made no job"))?;
    tracing::debug!(job = job.0, user = context.caller.user, "submitted");
    Ok(pb::SubmitResponse { job_id: job.0, warnings })
}

fn span(what: &str, duration: Option<prost_types::Duration>) -> Result<Option<Span>, String> {
    let duration = duration.map(std::time::Duration::try_from).transpose();
    Ok(duration.map_err(|_| format!("{what} cannot be negative"))?.map(Span::from))
}

fn resolve(wire: pb::JobSpec, environment: Digest, warnings: &mut Vec<String>) -> Result<JobSpec, String> {
    let nodes = wire.nodes.unwrap_or(1);
    let segment = wire.segment.filter(|segment| (1..=nodes).contains(segment));
    if let (Some(asked), None) = (wire.segment, segment) {
        warnings.push(format!("--segment {asked} means no segment for a job of {}", count(nodes, "node")));
    }
    let program = wire.command.first().and_then(|program| program.rsplit('/').next()).unwrap_or_default();
    let ask = Ask {
        gpus: wire.gpus_per_node,
        cpus: wire.cpus_per_node,
        memory: wire.memory_bytes,
        bandwidth: wire.bandwidth_mbit,
    };
    let spec = JobSpec {
        name: if wire.name.is_empty() { excerpt(&printable(program), 64) } else { wire.name },
        shape: Shape { nodes, segment, ask },
        time_limit: span("the time limit", wire.time_limit)?.filter(|limit| *limit > Span::ZERO),
        grace: span("the grace", wire.grace)?,
        priority: wire.priority,
        requeue: !wire.no_requeue,
        first_step: Step {
            command: wire.command,
            working_dir: wire.working_dir,
            environment,
            // To a task, these two are its ordinary output.
            output: Some(wire.output).filter(|pattern| !["", "/dev/stdout", "/dev/stderr"].contains(&pattern.as_str())),
            separate_stderr: wire.separate_stderr,
            tasks_per_node: wire.tasks_per_node.unwrap_or(1),
        },
    };
    spec.validate()?;
    Ok(spec)
}

/// Sorted, so that equal environments are stored once.
fn stored_environment(mut environment: pb::Environment) -> Result<Vec<u8>, String> {
    let mut total = 0;
    for pb::Variable { name, value } in environment.inherited.iter().chain(&environment.explicit) {
        let shown = || excerpt(&String::from_utf8_lossy(name), 60);
        if name.is_empty() || name.contains(&b'=') || name.contains(&0) || value.contains(&0) {
            return Err(format!("the variable {:?} has no name, or an = in its name, or a NUL byte", shown()));
        }
        if name.len() + 1 + value.len() > limits::ARGUMENT_BYTES {
            return Err(format!(
                "the variable {} is longer than the limit of {} bytes",
                shown(),
                limits::ARGUMENT_BYTES
            ));
        }
        total += name.len() + value.len() + 10;
    }
    if total > limits::ENVIRONMENT_BYTES {
        return Err(format!("the environment has {total} bytes, and the limit is {}", limits::ENVIRONMENT_BYTES));
    }
    if environment.umask > Some(0o777) {
        return Err("the umask is above 0777".into());
    }
    environment.inherited.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(environment.encode_to_vec())
}
