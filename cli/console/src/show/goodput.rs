//! A job's goodput as tables and as JSON.

use std::io;
use std::time::Duration;

use rackem_client::api::{Job, JobGoodput, JobLoss};
use rackem_text::Span;
use serde_json::{Value, json};

use super::{line, or_dash, table, time, word};

fn seconds(duration: Option<prost_types::Duration>) -> Option<f64> {
    Some(Duration::try_from(duration?).ok()?.as_millis() as f64 / 1_000.0)
}

/// To the second.
fn span(duration: Option<prost_types::Duration>) -> String {
    or_dash(seconds(duration).map(|seconds| Span::secs(seconds.round() as u64)))
}

fn cause(loss: &JobLoss) -> String {
    word(loss.cause().as_str_name(), "JOB_LOSS_CAUSE_")
}

pub fn to_json(job: &Job) -> Value {
    let JobGoodput { queued, starting, productive, redone, recovering, ratio, losses, step, checkpoint_step, step_at } =
        job.goodput.clone().unwrap_or_default();
    let losses = losses.iter().map(
        |one| json!({"cause": cause(one), "redone_s": seconds(one.redone), "recovering_s": seconds(one.recovering)}),
    );
    json!({
        "queued_s": seconds(queued), "starting_s": seconds(starting), "productive_s": seconds(productive),
        "redone_s": seconds(redone), "recovering_s": seconds(recovering), "ratio": ratio,
        "losses": Vec::from_iter(losses), "step": step, "checkpoint_step": checkpoint_step, "step_at": time(step_at),
    })
}

/// Nothing for a job that has reported no step.
pub fn print(job: &Job) -> io::Result<()> {
    let Some(all) = job.goodput.as_ref().filter(|all| all.productive.is_some()) else { return Ok(()) };
    let mut row = vec![or_dash(all.ratio.map(|ratio| format!("{:.1}%", 100.0 * ratio)))];
    row.extend([all.queued, all.starting, all.productive, all.redone, all.recovering].map(span));
    row.extend([all.step, all.checkpoint_step].map(or_dash));
    line("")?;
    table(&["GOODPUT", "QUEUED", "STARTING", "PRODUCTIVE", "REDONE", "RECOVERING", "STEP", "CHECKPOINT"], [row])?;
    if all.losses.is_empty() {
        return Ok(());
    }
    line("")?;
    let losses = all.losses.iter().map(|one| vec![cause(one), span(one.redone), span(one.recovering)]);
    table(&["LOST TO", "REDONE", "RECOVERING"], losses)
}
