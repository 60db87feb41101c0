//! Has a submission admitted, and logs it.

use std::sync::Arc;

use rackem_proto::api as pb;
use rackem_scheduler::{Admitted, Application, Rejection};
use rackem_state::Digest;
use rackem_state::command::{Action, Array, Submit};
use tonic::Status;

use super::{Context, environment::stored_environment, gates};
use crate::views::description;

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
    let environment = stored_environment(environment).map_err(Status::invalid_argument)?;
    let wire = request.spec.unwrap_or_default();
    let (spares, array) = (wire.spares, (!wire.array.is_empty()).then(|| wire.array.parse::<Array>()));
    let array = array.transpose().map_err(|error| Status::invalid_argument(format!("--array: {error}")))?;
    let dependency = gates::dependency(controller, &wire.dependency).await;
    let spec = description::read(wire, Digest::of(&environment), &state, controller.now());
    let spec = spec.map_err(Status::invalid_argument)?;
    let admitted = match controller.admission().admit(&state, &context.caller, spec, Application::New { spares }) {
        Ok(Admitted { spec, warnings: told }) => {
            warnings = told;
            Ok(Arc::new(spec))
        }
        Err(Rejection::Invalid(cause)) => return Err(Status::invalid_argument(cause)),
        Err(Rejection::Unsuitable(cause)) => Err(Status::failed_precondition(cause)),
    };
    // Refused only in here, so that a retry gets its first answer whatever has become of the budgets and blocks.
    let reply = controller.call(context.caller.clone(), key, |_| {
        let (spec, environment) = (admitted?, environment.into());
        Ok(Action::Submit(Submit { spec, environment, held: request.held, array, dependency: dependency? }))
    });
    let job = reply.await?.job.ok_or_else(|| Status::internal("the submission made no job"))?;
    tracing::debug!(job = job.0, user = context.caller.user, "submitted");
    warnings.extend(gates::advice(&controller.state(), job));
    Ok(pb::SubmitResponse { job_id: job.0, warnings })
}
