//! Steps, signals and forwarded ports. None is state: the leader checks the caller, and talks to the supervisors.

mod absence;
mod callers;
mod forward;
mod gang;
mod levels;
mod relay;
mod roster;
mod supervisors;
mod wishes;

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use rackem_proto::api as pb;
use rackem_proto::api::run_step_request::Item;
use rackem_proto::node::{self, from_supervisor, to_supervisor};
use rackem_state::command::Note;
use rackem_state::{AttemptId, Digest, Job, JobId, RequestKey, RoleId, State, Step, limits};
use rackem_text::{excerpt, printable};
use rackem_topology::hostlist;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

pub use self::absence::end_abandoned;
pub use self::callers::Callers;
use self::callers::{Presence, Present};
pub use self::forward::forward_port;
use self::relay::Relay;
use self::supervisors::Supervisors;
use super::environment::check_environment;
use super::{Answers, Context};
use crate::controller::Reading;
use crate::views::{self, description, topology};
use rackem_store::codec::Wire;
use rackem_store::journal::Deed;

const KEY_BYTES: usize = 64;
const NAME_BYTES: usize = 64;
const GPU_MASKS: usize = limits::TASKS_PER_NODE as usize;
/// For a node to pass a signal on, to list its steps, or to connect to a port.
const NODE_PATIENCE: Duration = Duration::from_secs(5);

fn own_job(context: &Context, state: &State, job: u64) -> Result<Arc<Job>, Status> {
    let job = context.controller.job(state, JobId(job))?;
    if !context.owns(&job) {
        return Err(Status::permission_denied(format!("job {} belongs to {}", job.id, job.user)));
    }
    Ok(job)
}

/// The attempt, or with `None` the current one, if it is the caller's and its tasks may run.
fn running(context: &Context, state: &State, job: u64, number: Option<u32>) -> Result<AttemptId, Status> {
    context.require_scope(job)?;
    // A restored backup may not know it, and then its own token is the proof.
    let is_adopted = |id: &AttemptId| state.adopted(id.job).any(|(adopted, _)| adopted == id);
    if let Some(id) = context.scope.filter(|id| number == Some(id.number) && is_adopted(id)) {
        return Ok(id);
    }
    let job = own_job(context, state, job)?;
    match (job.live_attempt().filter(|(_, attempt)| attempt.committed_at.is_some()), number) {
        (Some((id, _)), Some(asked)) if asked != id.number => {
            Err(Status::failed_precondition(format!("job {} is in attempt {}, not {asked}", job.id, id.number)))
        }
        (Some((id, _)), _) => Ok(id),
        (None, _) => Err(Status::failed_precondition(format!("job {} is not running: it is {}", job.id, job.state))),
    }
}

/// A session stays in the queue for as long as its user reads or watches it.
pub fn wait_for_session(context: &Context, job: &Job) -> Option<Present> {
    if !absence::is_session(job) || job.user != context.caller.user {
        return None;
    }
    Some(context.controller.office().ok()?.steps.attend(job.id, Presence::Waiting))
}

/// Puts in the audit trail what someone is about to do to another's attempt.
async fn note_stranger(
    context: &Context,
    state: &State,
    id: AttemptId,
    key: Option<RequestKey>,
    deed: Deed,
    what: &str,
) -> Result<(), Status> {
    if context.scope.is_some() || state.job(id.job).is_some_and(|job| job.user == context.caller.user) {
        return Ok(());
    }
    let note = Note { job: Some(id.job), ..deed.note("", format!("{what}, in attempt {}", id.number)) };
    context.controller.note(&context.caller, key, note).await
}

pub async fn signal(context: Context, request: pb::SignalJobRequest) -> Result<pb::SignalJobResponse, Status> {
    let key = context.key(&request.request_id, "SignalJob", &request)?;
    if rackem_text::signal::name(request.signal).is_none() || pb::SignalTarget::try_from(request.target).is_err() {
        return Err(Status::invalid_argument("a signal is from 1 to 31, and its target must be a known one"));
    }
    let (office, state) = (context.controller.office()?, context.controller.confirmed().await?);
    let id = running(&context, &state, request.job_id, None)?;
    let chosen = role_with_command(&state, id, &request.role).map_err(Status::invalid_argument)?;
    let name = rackem_text::signal::name(request.signal).unwrap_or_default();
    note_stranger(&context, &state, id, key, Deed::Signal, &format!("SIG{name}")).await?;
    let mut roles = Supervisors::of_each_role(&context.controller, &office, id);
    roles.retain(|own| request.role.is_empty() || own.role == chosen);
    let message = &to_supervisor::Message::Signal(request);
    let targets = Vec::from_iter(
        roles.iter().enumerate().flat_map(|(role, own)| own.nodes().into_iter().map(move |node| (role, node))),
    );
    let roles = &roles;
    let ask = |(role, node): (usize, _)| async move {
        let supervisors = &roles[role];
        match tokio::time::timeout(NODE_PATIENCE, supervisors.call(&node, message)).await {
            Ok(Some((_, from_supervisor::Message::Done(tasks)))) => Ok(tasks),
            // The attempt has left the node, perhaps because this signal has ended it elsewhere.
            Ok(None) if supervisors.is_up(&node) => Ok(0),
            _ => Err(node),
        }
    };
    let answers = futures_util::future::join_all(targets.into_iter().map(ask)).await;
    if office.closed.is_cancelled() {
        return Err(Status::unavailable("the leader changed"));
    }
    let unreached = hostlist::compress(answers.iter().filter_map(|answer| answer.as_ref().err()));
    tracing::info!(job = id.job.0, user = context.caller.user, unreached, "job signalled");
    Ok(pb::SignalJobResponse { tasks: answers.into_iter().flatten().sum(), unreached })
}

pub async fn list(context: Context, request: pb::ListStepsRequest) -> Result<pb::ListStepsResponse, Status> {
    let (Reading { stale, .. }, job) = super::jobs::read_job(&context, request.job_id).await?;
    let running = job.live_attempt().filter(|(_, attempt)| attempt.committed_at.is_some());
    let untold = running.filter(|(_, attempt)| attempt.steps.is_none() || job.spec.has_worlds());
    let Some((id, _)) = untold else { return Ok(pb::ListStepsResponse { steps: views::steps(&job), stale }) };
    let roles = Supervisors::of_each_role(&context.controller, &context.controller.office()?, id);
    let asked = futures_util::future::join_all(roles.iter().map(Supervisors::list_steps));
    let silent = |_| Status::unavailable(format!("the first node of job {} does not answer", job.id));
    let listed = tokio::time::timeout(NODE_PATIENCE, asked).await.map_err(silent)?;
    let told = listed.into_iter().flatten().flat_map(|steps| steps.records).collect();
    // It may have ended meanwhile.
    let state = context.controller.state();
    let job = context.controller.job(&state, job.id)?;
    let live = crate::usage::live(&context.controller, &state, &job);
    Ok(pb::ListStepsResponse { steps: views::steps_with(&job, told, &live), stale })
}

pub async fn run(
    context: Context,
    mut requests: Streaming<pb::RunStepRequest>,
) -> Result<Answers<pb::RunStepResponse>, Status> {
    let Some(Item::Start(mut start)) = requests.message().await?.and_then(|first| first.item) else {
        return Err(Status::invalid_argument("a step's first message must be its start"));
    };
    let (office, state) = (context.controller.office()?, context.controller.confirmed().await?);
    let id = running(&context, &state, start.job_id, Some(start.attempt))?;
    office.steps.check_room()?;
    let role = role_with_command(&state, id, &start.role).map_err(Status::invalid_argument)?;
    let mut spec = start.spec.take().unwrap_or_default();
    let mut allot = check(&state, id, start.key, &mut spec).map_err(Status::invalid_argument)?;
    // A first node that has restarted knows no earlier step, and would start this one a second time.
    allot.only_find = start.has_begun
        && state.live_job(id).is_some_and(|job| job.spec.has_slices() && job.spec.first_step.kind.is_none());
    // A caller that comes back to its step after a break has the same key, and gets no second entry.
    let key = RequestKey::new(&context.caller.user, &format!("\0step of {id}: {}", allot.key), b"");
    let program = spec.command.first().and_then(|path| path.rsplit('/').next()).unwrap_or("no program");
    let what = excerpt(program, limits::NAME_BYTES) + if spec.terminal { " on a terminal" } else { "" };
    note_stranger(&context, &state, id, Some(key), Deed::Exec, &what).await?;
    let (client, stream) = mpsc::channel(4);
    let supervisors = Supervisors { controller: context.controller, office, id, role };
    let relay = Relay::new(supervisors, allot, spec, start.resume, client, context.scope.is_some());
    relay.wishes.send_modify(|wishes| wishes.control(start.control.unwrap_or_default()));
    tokio::spawn(Arc::new(relay).run(requests));
    Ok(ReceiverStream::new(stream).boxed())
}

fn role_with_command(state: &State, id: AttemptId, name: &str) -> Result<RoleId, String> {
    match state.job(id.job).filter(|_| !name.is_empty()) {
        None => Ok(RoleId::default()),
        Some(job) if job.spec.first_step.kind.is_some() => {
            Err("only a role that has a command has tasks and steps of its own".into())
        }
        Some(job) => views::roles::find(&job.spec, name),
    }
}

/// Gives what the first node is asked for.
fn check(state: &State, id: AttemptId, key: String, spec: &mut pb::StepSpec) -> Result<node::Allot, String> {
    if !(1..=KEY_BYTES).contains(&key.len()) {
        return Err(format!("a step's key has 1 to {KEY_BYTES} bytes"));
    }
    if spec.ends_job && state.live_job(id).is_some_and(|job| !absence::is_session(job)) {
        return Err(format!("job {} is no session, so no step can end it", id.job));
    }
    if spec.command.is_empty() && spec.later_components.is_empty() {
        return Ok(node::Allot { key, ends_job: spec.ends_job, ..Default::default() });
    }
    if spec.later_components.len() >= limits::ROLES {
        return Err(format!("a step can have at most {} components", limits::ROLES));
    }
    let mut allot = check_component(state, spec)?;
    for (index, later) in (1..).zip(&mut spec.later_components) {
        if !later.later_components.is_empty() {
            return Err("only a step's first component lists the others".into());
        }
        (later.input, later.terminal) = (spec.input, spec.terminal);
        let checked = check_component(state, later).map_err(|cause| format!("component {index}: {cause}"))?;
        allot.later_components.push(checked);
    }
    let program = spec.command[0].rsplit('/').next().unwrap_or_default();
    let name = excerpt(&printable(if spec.name.is_empty() { program } else { &spec.name }), NAME_BYTES);
    Ok(node::Allot { key, name, ends_job: spec.ends_job, ..allot })
}

/// Gives its shape and its hostlists.
fn check_component(state: &State, spec: &mut pb::StepSpec) -> Result<node::Allot, String> {
    if spec.command.is_empty() {
        return Err("each component of a step needs a command".into());
    }
    let environment = spec.environment.get_or_insert_default();
    check_environment(environment)?;
    if !environment.script.is_empty() {
        return Err("a script is for a batch job, and not for a step".into());
    }
    pb::StepInput::try_from(spec.input).map_err(|_| format!("{} is not a known kind of input", spec.input))?;
    if spec.level_3_feature().is_some() && !state.at_level(3) {
        return Err(levels::REFUSAL.into());
    }
    let shape = spec.shape.get_or_insert_default();
    let counts = [
        ("nodes", shape.nodes),
        ("tasks", shape.tasks),
        ("CPUs for each task", shape.cpus_per_task),
        ("ranks in a plane", shape.plane),
    ];
    if let Some((what, _)) = counts.iter().find(|(_, count)| *count == Some(0)) {
        return Err(format!("a step cannot have 0 {what}"));
    }
    if shape.memory_bytes.is_some_and(|bytes| bytes < limits::MIN_MEMORY) || shape.gpu_masks.len() > GPU_MASKS {
        let least = rackem_text::quantity::show_size(limits::MIN_MEMORY);
        return Err(format!("a step's memory is at least {least}, and it has at most {GPU_MASKS} masks for GPUs"));
    }
    spec.output = description::file(std::mem::take(&mut spec.output));
    spec.error = description::file(std::mem::take(&mut spec.error));
    let as_first = node::Step {
        command: spec.command.clone(),
        working_dir: if spec.working_dir.is_empty() { "/".into() } else { spec.working_dir.clone() },
        environment: Digest::of(b"").0.to_vec(),
        output: spec.output.clone(),
        separate_stderr: true,
        tasks_per_node: shape.tasks_per_node.unwrap_or(1),
        kind: pb::JobKind::Unspecified.into(),
        error: spec.error.clone(),
        open_mode: spec.open_mode,
        container: spec.container.clone(),
    };
    Step::from_wire(as_first).map_err(|error| error.to_string())?.validate()?;
    let names = |list: &mut String| match topology::hosts(state, &std::mem::take(list))? {
        names if names.len() > limits::NODES_PER_JOB as usize => {
            Err(format!("a step's hostlists can each name at most {} nodes", limits::NODES_PER_JOB))
        }
        names => Ok(names.iter().map(ToString::to_string).collect()),
    };
    let nodelist = match shape.arbitrary {
        true => hostlist::expand(&std::mem::take(&mut shape.nodelist)).map_err(|error| error.0)?,
        false => names(&mut shape.nodelist)?,
    };
    Ok(node::Allot { nodelist, exclude: names(&mut shape.exclude)?, shape: Some(shape.clone()), ..Default::default() })
}
