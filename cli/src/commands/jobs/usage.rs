//! `top` and `steps`: what a job uses on each node, and in each step.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use clap::Args;
use rackem_client::JobRef;
use rackem_client::api::{CurrentUsage, GetJobUsageResponse, Job, NodeUsage, StepRecord, Usage};
use rackem_text::{Span, excerpt};
use serde_json::{Value, json};

use crate::Reading;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show::{self, usage};

/// Moves to the top left corner, and clears what is below.
const CLEAR: &str = "\x1b[H\x1b[J";
/// The lines of a frame that are not nodes'.
const OTHER_LINES: usize = 6;

#[derive(Args)]
pub struct Top {
    /// A job, or a task of an array, such as 12_3
    id: JobRef,
    /// Between frames, on a terminal
    #[arg(long, default_value = "2s", value_name = "DURATION")]
    interval: Span,
    /// Print one frame with every node, as is done when the output is not a terminal
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    reading: Reading,
}

impl Top {
    pub async fn run(self) -> Outcome {
        if self.interval < Span::secs(1) {
            return Err(Exit::bad_input("--interval is at least 1s, which is how often nodes sample"));
        }
        let client = self.reading.reach.client()?;
        let id = client.job_id(self.id).await?;
        let is_live = !self.once && io::stdout().is_terminal();
        loop {
            let (job, found) = (client.job(id).await?.value, client.usage(id).await?);
            if self.reading.json {
                return Ok(show::json(&to_json(&job, &show::fresh(found)))?);
            }
            if !is_live {
                return Ok(frame(&job, show::fresh(found), usize::MAX)?);
            }
            write!(io::stdout(), "{CLEAR}")?;
            io::stdout().flush()?;
            let lines = rustix::termios::tcgetwinsize(io::stdout()).map_or(0, |size| usize::from(size.ws_row));
            frame(&job, show::fresh(found), lines.checked_sub(OTHER_LINES).unwrap_or(usize::MAX))?;
            if job.state().is_finished() {
                return Ok(());
            }
            tokio::time::sleep(Duration::from(self.interval)).await;
        }
    }
}

fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

fn to_json(job: &Job, found: &GetJobUsageResponse) -> Value {
    let nodes = found.nodes.iter().map(|NodeUsage { name, role, usage, now }| {
        json!({"name": name, "role": given(role), "now": usage::current_json(*now), "usage": usage::to_json(*usage)})
    });
    let history = found
        .history
        .iter()
        .map(|point| json!({"at": show::time(point.at), "usage": usage::current_json(point.usage)}));
    json!({
        "id": job.id, "state": show::job::state(job), "attempt": job.attempt, "now": usage::current_json(found.now),
        "usage": usage::to_json(found.usage), "nodes": Vec::from_iter(nodes), "history": Vec::from_iter(history),
    })
}

/// If there is no room for every node, it has the least busy.
fn frame(job: &Job, found: GetJobUsageResponse, room: usize) -> io::Result<()> {
    let GetJobUsageResponse { usage: total, now, mut nodes, .. } = found;
    let name = rackem_text::printable(job.spec.as_ref().map_or("", |spec| &spec.name));
    show::line(format_args!("Job {} ({}) is {}\n", show::job::label(job), excerpt(&name, 40), show::job::state(job)))?;
    let left_out = nodes.len().saturating_sub(room);
    if left_out > 0 {
        let load = |node: &NodeUsage| node.now.and_then(|now| now.gpu_busy_pct.or(now.cpus)).unwrap_or(f64::MIN);
        nodes.sort_by(|a, b| load(a).total_cmp(&load(b)));
        nodes.truncate(room);
    }
    let row = |name: String, now: Option<CurrentUsage>, total: Option<Usage>| {
        Vec::from_iter([name].into_iter().chain(usage::current_cells(now)).chain(usage::cells(total)))
    };
    let of_node = |node: NodeUsage| {
        let role = given(&node.role).map(|role| format!(" ({})", rackem_text::role_label(role)));
        row(node.name.clone() + &role.unwrap_or_default(), node.now, node.usage)
    };
    let header = [&["NODE"], &usage::CURRENT_HEADINGS[..], &usage::HEADINGS[..]].concat();
    show::table(&header, [row("whole job".into(), now, total)].into_iter().chain(nodes.into_iter().map(of_node)))?;
    if left_out > 0 {
        show::line(format_args!("and {left_out} more that are no less busy; --once shows all"))?;
    }
    Ok(())
}

#[derive(Args)]
pub struct Steps {
    /// A job, or a task of an array, such as 12_3
    id: JobRef,
    #[command(flatten)]
    reading: Reading,
}

fn state(step: &StepRecord) -> &'static str {
    match (step.ended_at, step.status) {
        (None, _) => "running",
        _ if step.out_of_memory => "out_of_memory",
        (_, 0) => "completed",
        _ => "failed",
    }
}

fn exit_code(step: &StepRecord) -> Option<u32> {
    step.ended_at.map(|_| step.status)
}

fn step_json(step: &StepRecord) -> Value {
    json!({
        "step": step.step, "role": given(&step.role), "name": step.name, "state": state(step),
        "exit_code": exit_code(step), "hostlist": step.nodes, "tasks": step.tasks, "cpus": step.cpus, "gpus": step.gpus,
        "started_at": show::time(step.started_at), "ended_at": show::time(step.ended_at),
        "usage": usage::to_json(step.usage),
    })
}

fn step_row(step: &StepRecord) -> Vec<String> {
    let end = show::moment(step.ended_at).unwrap_or_else(jiff::Timestamp::now);
    let time =
        show::moment(step.started_at).map(|start| Span::secs((end.as_second() - start.as_second()).max(0) as u64));
    let role = given(&step.role).map(|role| format!("{role}.")).unwrap_or_default();
    let own = [
        format!("{role}{}", step.step),
        excerpt(&step.name, 24),
        state(step).into(),
        show::or_dash(exit_code(step)),
        excerpt(&step.nodes, 40),
        step.tasks.to_string(),
        show::or_dash(time),
    ];
    own.into_iter().chain(usage::cells(step.usage)).collect()
}

impl Steps {
    pub async fn run(self) -> Outcome {
        let client = self.reading.reach.client()?;
        let steps = show::fresh(client.steps(client.job_id(self.id).await?).await?);
        if self.reading.json {
            return Ok(show::json(&steps.iter().map(step_json).collect())?);
        }
        let header = [&["STEP", "NAME", "STATE", "EXIT", "NODES", "TASKS", "TIME"], &usage::HEADINGS[..]].concat();
        Ok(show::table(&header, steps.iter().map(step_row))?)
    }
}
