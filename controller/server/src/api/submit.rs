//! Has a submission admitted, and logs it or says when it could start.

use std::mem::take;
use std::sync::Arc;

use rackem_proto::api as pb;
use rackem_scheduler::{Admitted, Application, Prospect, Rejection};
use rackem_state::Digest;
use rackem_state::command::{Action, Array, Submit};
use rackem_topology::hostlist;
use tonic::Status;

use super::{Context, environment::stored_environment, gates, off_thread};
use crate::controller::Reading;
use crate::views::{self, description};

pub async fn submit(context: Context, mut request: pb::SubmitRequest) -> Result<pb::SubmitResponse, Status> {
    // A retry from another shell inherits other variables, and is still the same request.
    let own = request.environment.get_or_insert_default();
    let mut environment = pb::Environment {
        inherited: take(&mut own.inherited),
        explicit: own.explicit.clone(),
        umask: own.umask.take(),
        slurm: own.slurm,
        script: own.script.clone(),
        limits: own.limits.clone(),
        no_mpi: own.no_mpi,
        cpu_bind: own.cpu_bind.clone(),
        mem_bind: own.mem_bind.clone(),
        roles: Vec::new(),
    };
    let key = context.key(&request.request_id, "Submit", &request)?;

    let (controller, mut warnings) = (&context.controller, Vec::new());
    let state = controller.state();
    let kind = request.spec.as_ref().map(|spec| spec.kind()).unwrap_or_default();
    if (environment.slurm || !environment.script.is_empty()) && kind == pb::JobKind::Unspecified {
        return Err(Status::invalid_argument("a script, and Slurm's variables, are for batch jobs and their steps"));
    }
    let mut wire = request.spec.unwrap_or_default();
    warnings.extend(drop_what_needs_level_3(&mut wire, &state));
    environment.roles = wire.roles.iter_mut().map(|role| role.environment.take().unwrap_or_default()).collect();
    let environment = stored_environment(environment).map_err(Status::invalid_argument)?;
    let (spares, array) = (&description::idle_spares(&wire), array(&wire)?);
    let gated = gates::dependencies(controller, &wire.dependency, array.as_ref()).await;
    let spec = description::read(wire, Digest::of(&environment), &state, controller.now());
    let spec = spec.map_err(Status::invalid_argument)?;
    let admitted = match controller.admission().admit(&state, &context.caller, spec, Application::New { spares }) {
        Ok(Admitted { spec, warnings: told }) => {
            warnings.extend(told);
            warnings.extend(controller.notifier.advice(&context.caller.user, &spec));
            Ok(Arc::new(spec))
        }
        Err(Rejection::Invalid(cause)) => return Err(Status::invalid_argument(cause)),
        Err(Rejection::Unsuitable(cause)) => Err(Status::failed_precondition(cause)),
    };
    // Refused only in here, so that a retry gets its first answer whatever has become of the budgets and blocks.
    let reply = controller.call(context.caller.clone(), key, |_| {
        let (spec, environment) = (admitted?, environment.into());
        let gates::Dependencies { shared: dependency, by_task: task_dependencies } = gated?;
        Ok(Action::Submit(Submit { spec, environment, held: request.held, array, dependency, task_dependencies }))
    });
    let job = reply.await?.job.ok_or_else(|| Status::internal("the submission made no job"))?;
    tracing::debug!(job = job.0, user = context.caller.user, "submitted");
    warnings.extend(gates::advice(&controller.state(), job));
    Ok(pb::SubmitResponse { job_id: job.0, warnings })
}

fn drop_what_needs_level_3(wire: &mut pb::JobSpec, state: &rackem_state::State) -> Vec<String> {
    if state.at_level(3) { Vec::new() } else { wire.drop_level_3_options() }
}

fn array(wire: &pb::JobSpec) -> Result<Option<Array>, Status> {
    let array = (!wire.array.is_empty()).then(|| wire.array.parse::<Array>());
    array.transpose().map_err(|error| Status::invalid_argument(format!("--array: {error}")))
}

pub async fn check(context: Context, request: pb::CheckJobRequest) -> Result<pb::CheckJobResponse, Status> {
    let (controller, mut wire) = (&context.controller, request.spec.unwrap_or_default());
    let Reading { state, stale } = context.read().await?;
    let dropped = drop_what_needs_level_3(&mut wire, &state);
    let gated = gates::dependencies(controller, &wire.dependency, array(&wire)?.as_ref()).await?;
    let application = Application::New { spares: &description::idle_spares(&wire) };
    let spec = description::read(wire, Digest::of(b""), &state, controller.now()).map_err(Status::invalid_argument)?;
    let admitted = controller.admission().admit(&state, &context.caller, spec, application);
    let Admitted { spec, warnings } = admitted.map_err(|rejection| match rejection {
        Rejection::Invalid(cause) => Status::invalid_argument(cause),
        Rejection::Unsuitable(cause) => Status::failed_precondition(cause),
    })?;
    let warnings = [dropped, warnings, controller.notifier.advice(&context.caller.user, &spec)].concat();
    if gated.by_task.iter().chain([&gated.shared]).any(|one| one.dependency.is_some()) {
        return Ok(pb::CheckJobResponse { warnings, stale, ..Default::default() });
    }
    let (forecast, now) = (controller.forecast(&state).await?, controller.now());
    let user = context.caller.user.clone();
    off_thread(move || {
        let Prospect { starts_by, reserved_nodes } = forecast.estimate(&spec, &user);
        let cpus = reserved_nodes.iter().zip(spec.shape.roles_by_rank()).filter_map(|(name, role)| {
            Some(u64::from(spec.shape.role(role).ask.on(&state.node(name)?.inventory.total()).cpus))
        });
        pb::CheckJobResponse {
            warnings,
            starts_at: starts_by.map(|start| views::timestamp(start.max(now))),
            cpus: cpus.sum(),
            nodes: hostlist::compress(&reserved_nodes),
            stale,
        }
    })
    .await
}
