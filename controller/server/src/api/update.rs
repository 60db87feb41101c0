//! Has the changed job admitted, and logs the update.

use rackem_proto::api as pb;
use rackem_scheduler::{Admitted, Application, Rejection};
use rackem_state::command::{Action, Update};
use rackem_state::{Job, JobId, JobState, Reach, Span, State, Time};
use rackem_text::count;
use tonic::Status;

use super::{Context, gates};
use crate::controller::refused;
use crate::views::description;
use crate::views::topology::hosts;

pub async fn update(context: Context, request: pb::UpdateJobRequest) -> Result<pb::UpdateJobResponse, Status> {
    let key = context.key(&request.request_id, "UpdateJob", &request)?;
    context.require_reach(request.job_id, request.whole_array)?;
    let (controller, id) = (&context.controller, JobId(request.job_id));
    let dependency = match &request.dependency {
        Some(text) => gates::replacement(controller, text).await.map(Some),
        None => Ok(None),
    };
    let (mut warnings, mut first) = (Vec::new(), None);
    let decide = |state: &State| {
        let update = resolve(&request, state, controller.now()).map_err(Status::invalid_argument)?;
        let mut update = Update { dependency: dependency?, ..update };
        if update == (Update { job: id, whole_array: update.whole_array, ..Update::default() }) {
            return Err(Status::invalid_argument("the update names nothing to change"));
        }
        let Reach { jobs, spared } = state.reach(&context.caller, &update).map_err(refused)?;
        first = jobs.first().map(|job| job.id);
        let others = count(spared.len(), "task");
        warnings.extend(spared.first().map(|cause| format!("this leaves {others} unchanged: {cause}")));
        let waiting = Vec::from_iter(jobs.iter().filter(|job| job.state == JobState::Pending));
        for alike in waiting.chunk_by(|a, b| a.spec == b.spec) {
            let said = admit(&context, state, alike[0], &mut update).map_err(Status::failed_precondition)?;
            warnings.extend(Vec::from_iter(said.into_iter().filter(|one| !warnings.contains(one))));
        }
        Ok(Action::Update(update))
    };
    controller.call(context.caller.clone(), key, decide).await?;
    tracing::info!(job = id.0, user = context.caller.user, "job updated");
    let first = first.filter(|_| request.dependency.is_some());
    warnings.extend(first.and_then(|first| gates::advice(&controller.state(), first)));
    Ok(pb::UpdateJobResponse { warnings })
}

fn resolve(wire: &pb::UpdateJobRequest, state: &State, now: Time) -> Result<Update, String> {
    let list = |text: &Option<String>| text.as_deref().map(|text| hosts(state, text)).transpose();
    let partition = wire.partition.as_deref().and_then(|name| {
        let asked = Some(name).filter(|name| !name.is_empty());
        state.config().partition(asked).map(|found| found.name.as_str()).or(asked)
    });
    if wire.name.as_ref().is_some_and(String::is_empty) {
        return Err("the job's name cannot be empty".into());
    }
    Ok(Update {
        job: JobId(wire.job_id),
        whole_array: wire.whole_array,
        name: wire.name.clone(),
        comment: wire.comment.clone(),
        priority: wire.priority,
        time_limit: description::span("the time limit", wire.time_limit)?,
        min_runtime: description::span("--min-runtime", wire.min_runtime)?,
        partition: partition.map(Into::into),
        account: wire.account.clone(),
        nodelist: list(&wire.nodelist)?,
        exclude: list(&wire.exclude)?,
        dependency: None,
        begin: description::begin(wire.begin, now)?,
        throttle: wire.throttle,
    })
}

/// Gives the warnings.
fn admit(context: &Context, state: &State, job: &Job, update: &mut Update) -> Result<Vec<String>, String> {
    let (old, owner) = (&*job.spec, job.user.as_str());
    let recharges = update.account.is_some() || update.min_runtime.is_some() || update.time_limit.is_some();
    let application = Application::Changed { old, owner, recharges, names_lease: update.min_runtime.is_some() };
    let patched = update.patched(old);
    let is_free = patched.lease(state.config()) == Some(Span::ZERO);
    let admitted = context.controller.admission().admit(state, &context.caller, patched, application);
    let Admitted { spec, mut warnings } = admitted.map_err(Rejection::into_message)?;
    // A lease is charged to a team, so a job that had none gets its caller's.
    if update.account.is_none() && spec.account != old.account {
        update.account = spec.account;
    }
    if update.account.is_some() && update.min_runtime.is_none() && is_free {
        warnings.push("the job stays at lease 0 until --min-runtime changes".into());
    }
    Ok(warnings)
}
