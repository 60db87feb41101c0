//! Runs the operator's mail program as Slurm runs its `MailProg`, so that programs and filters made for that work.

use std::time::Duration;

use rackem_discovery::Program;
use rackem_setup::notify::NotifySettings;
use rackem_slurm_variables::{CLUSTER_NAME, PARTITION};
use rackem_state::{JobState, Notification, Occasion, Span, check_mail_addresses};
use rackem_text::{excerpt, printable};

use super::SendError;
use super::message::{Audience, Message};

const TIMEOUT: Duration = Duration::from_secs(30);
/// From sysexits.h: bad data, no such user, and no such host.
const FINAL_STATUSES: [i32; 3] = [65, 67, 68];

pub async fn send(settings: &NotifySettings, message: &Message) -> Result<(), SendError> {
    let recipients = settings.recipients(&message.user, &message.notification.mail_user);
    // A user's name need not be an address.
    check_mail_addresses(&recipients).map_err(|cause| SendError::Refused { cause })?;
    let mut program = Program::new(settings.mail.clone()).with_timeout(TIMEOUT);
    for (name, value) in variables(message) {
        program = program.with_variable(name, value);
    }
    let ended = program.run(&["-s", &subject(message), &recipients], body(message).as_bytes()).await;
    let ended = ended.map_err(|error| SendError::Passing { cause: error.message, pause: None })?;
    if ended.is_success() {
        return Ok(());
    }
    let cause = program.failure(&ended.status, &ended.errors).message;
    match ended.status.ok().and_then(|status| status.code()) {
        Some(status) if FINAL_STATUSES.contains(&status) => Err(SendError::Refused { cause }),
        _ => Err(SendError::Passing { cause, pause: None }),
    }
}

fn mail_type(occasion: Occasion) -> &'static str {
    match occasion {
        Occasion::Begin => "Began",
        Occasion::End => "Ended",
        Occasion::Fail => "Failed",
        Occasion::Requeue => "Requeued",
        Occasion::TimeLimit => "Reached time limit",
        Occasion::TimeLimit90 => "Reached 90% of time limit",
        Occasion::TimeLimit80 => "Reached 80% of time limit",
        Occasion::TimeLimit50 => "Reached 50% of time limit",
        Occasion::InvalidDepend => "Invalid dependency",
        // Slurm has none of these.
        Occasion::Preempt => "Preempted",
        Occasion::Stall => "Stalled",
        Occasion::Hold => "Held",
    }
}

fn state_name(state: JobState) -> &'static str {
    match state {
        JobState::Pending => "PENDING",
        JobState::Preparing | JobState::Running | JobState::Stopping => "RUNNING",
        JobState::Completed => "COMPLETED",
        JobState::Failed => "FAILED",
        JobState::Cancelled => "CANCELLED",
        JobState::TimedOut => "TIMEOUT",
    }
}

/// `[DAYS-]HH:MM:SS`.
fn clock(span: Span) -> String {
    let seconds = span.0 / 1_000;
    let time = format!("{:02}:{:02}:{:02}", seconds / 3_600 % 24, seconds / 60 % 60, seconds % 60);
    match seconds / 86_400 {
        0 => time,
        days => format!("{days}-{time}"),
    }
}

/// The job id that stands for it: an array's own for all of its tasks.
fn job_id(notification: &Notification) -> u64 {
    notification.task.as_ref().filter(|_| notification.is_for_array).map_or(notification.job, |task| task.array).0
}

pub(super) fn subject(message: &Message) -> String {
    let notification = &*message.notification;
    let Notification { task, is_for_array, occasion, state, .. } = notification;
    let id = job_id(notification);
    let job = match task {
        Some(_) if *is_for_array => format!("Array Summary Job_id={id}_* ({id})"),
        Some(task) => format!("Array Task Job_id={}_{} ({id})", task.array, task.index),
        None => format!("Job_id={id}"),
    };
    // Mail readers decode what follows `=?` in a header.
    let name = format!("Name={}", printable(&notification.name)).replace("=?", "= ?");
    let time = match notification.elapsed.filter(|_| !is_for_array) {
        Some(time) if *occasion == Occasion::Begin => format!(", Queued time {}", clock(time)),
        Some(time) => format!(", Run time {}", clock(time)),
        None => String::new(),
    };
    let ending = match (&notification.endings, notification.exit_code) {
        (Some(endings), _) => {
            let (lowest, highest) = endings.exit_codes().into_inner();
            let state = if lowest == 0 && highest > 0 { "Mixed" } else { state_name(*state) };
            format!(", {state}, ExitCode [{lowest}-{highest}]")
        }
        (None, Some(code)) if matches!(occasion, Occasion::End | Occasion::Fail) => {
            format!(", {}, ExitCode {code}", state_name(*state))
        }
        (None, _) => String::new(),
    };
    format!("Slurm {job} {name} {}{time}{ending}", mail_type(*occasion))
}

/// No line begins with a user's text, since `mail` obeys one that begins with `~`.
pub(super) fn body(message: &Message) -> String {
    let facts = [
        ("Name", Some(message.notification.name.clone())),
        ("Owner", Some(message.user.clone())),
        ("Cause", message.cause(Audience::Owner)),
        ("Nodes", message.nodes().map(|nodes| excerpt(&nodes, 600))),
        ("Note", message.losses()),
        ("More", Some(format!("rackem job {}", job_id(&message.notification)))),
        ("Id", Some(message.id.clone())),
    ];
    let line = |(label, value): (&str, Option<String>)| Some(format!("{label}: {}\n", printable(&value?)));
    format!("{}.\n\n{}", message.headline(), String::from_iter(facts.into_iter().filter_map(line)))
}

fn variables(message: &Message) -> impl Iterator<Item = (&'static str, String)> {
    let (notification, spec) = (&*message.notification, message.job.as_ref().map(|job| &job.spec));
    let (id, task) = (job_id(notification).to_string(), notification.task.as_deref());
    let (is_begin, time) = (notification.occasion == Occasion::Begin, notification.elapsed.map(clock));
    let exit_code = notification.exit_code;
    let all = [
        ("RACKEM_NOTIFICATION_ID", Some(message.id.clone())),
        ("RACKEM_NOTIFICATION_OCCASION", Some(message.occasion().into())),
        ("SLURM_CLUSTER_NAME", Some(CLUSTER_NAME.into())),
        ("SLURM_JOB_ID", Some(id.clone())),
        ("SLURM_JOBID", Some(id)),
        ("SLURM_JOB_NAME", Some(notification.name.clone())),
        ("SLURM_JOB_USER", Some(message.user.clone())),
        ("SLURM_JOB_MAIL_TYPE", Some(mail_type(notification.occasion).into())),
        ("SLURM_JOB_STATE", Some(state_name(notification.state).into())),
        ("SLURM_JOB_ACCOUNT", spec.and_then(|spec| spec.account.clone())),
        ("SLURM_JOB_PARTITION", spec.map(|spec| spec.shape.partition.clone().unwrap_or(PARTITION.into()))),
        ("SLURM_JOB_WORK_DIR", spec.map(|spec| spec.first_step.working_dir.clone())),
        ("SLURM_JOB_NODELIST", message.nodes()),
        ("SLURM_JOB_QUEUED_TIME", time.clone().filter(|_| is_begin)),
        ("SLURM_JOB_RUN_TIME", time.filter(|_| !is_begin)),
        // As wait(2) gives it.
        ("SLURM_JOB_EXIT_CODE", exit_code.map(|code| (code << 8).to_string())),
        ("SLURM_JOB_EXIT_CODE2", exit_code.map(|code| format!("{code}:0"))),
        ("SLURM_JOB_EXIT_CODE_MAX", exit_code.map(|code| code.to_string())),
        ("SLURM_JOB_EXIT_CODE_MIN", notification.endings.map(|endings| endings.exit_codes().start().to_string())),
        ("SLURM_ARRAY_JOB_ID", task.map(|task| task.array.to_string())),
        ("SLURM_ARRAY_TASK_ID", task.map(|task| task.index.to_string())),
    ];
    all.into_iter().filter_map(|(name, value)| Some((name, printable(&value?))))
}
