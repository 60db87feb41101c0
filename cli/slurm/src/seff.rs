//! `seff`: how much of what it was given a job has used, in its current or last attempt.

use std::collections::BTreeSet;

use nix::unistd::{Group, User};
use rackem_client::api::{Job, NodeUsage};
use rackem_text::printable;

use super::jobs::Entry;
use super::options::Options;
use super::times::clock;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show::{self, usage};

fn size(bytes: u64) -> String {
    let (value, unit) = usage::scaled(bytes as f64 / f64::from(1 << 20), 1_024.0, &["MB", "GB", "TB", "PB"]);
    format!("{value:.2} {unit}")
}

fn percent(part: f64, whole: f64) -> String {
    format!("{:.2}%", if whole > 0.0 { 100.0 * part / whole } else { 0.0 })
}

/// As this host knows it.
fn group_of(user: &str) -> Option<String> {
    Some(Group::from_gid(User::from_name(user).ok()??.gid).ok()??.name)
}

pub async fn run(options: Options) -> Outcome {
    let [id] = &options.words[..] else { return Err(Exit::bad_input("name one job, as in `seff 12`")) };
    let id = rackem_console::named::job(id).map_err(|cause| Exit::bad_input(cause.0))?;
    let client = super::client(Some(id.id))?;
    let id = client.job_id(id).await?;
    let (job, used) = (show::fresh(client.job(id).await?), client.usage(id).await?.value);
    // A heterogeneous job's first row has its state.
    let row = Entry::all_of(job.clone()).swap_remove(0);

    let mut lines = vec![format!("Job ID: {id}")];
    lines.extend(job.array.map(|_| format!("Array Job ID: {}", row.id())));
    lines.push(format!("Cluster: {}", rackem_client::slurm::CLUSTER_NAME));
    lines.push(format!("User/Group: {}/{}", job.user, group_of(&job.user).unwrap_or_default()));
    let ending = row.end.map(|_| format!(" (exit code {})", row.exit_code().status));
    lines.push(format!("State: {}{}", row.state, ending.unwrap_or_default()));
    lines.extend(efficiency(&job, &used.nodes));
    Ok(lines.iter().try_for_each(|line| show::line(printable(line)))?)
}

fn efficiency(job: &Job, nodes: &[NodeUsage]) -> Vec<String> {
    // A job can wait in the queue long after its last attempt, so its own times will not do.
    let attempt = job.attempts.last().cloned().unwrap_or_default();
    let usage = attempt.usage.unwrap_or_default();
    let Some(cpu_s) = usage.cpu_s else {
        return vec!["Efficiency is not available: the job has no usage on record.".into()];
    };
    // A node is listed for each role that is on it.
    let count = BTreeSet::from_iter(job.nodes.iter().map(|node| &node.name)).len().max(1) as u64;
    let cpus: u64 = job.nodes.iter().map(|node| u64::from(node.cpus)).sum();
    let memory: u64 = job.nodes.iter().map(|node| node.memory_bytes).sum();
    let peaks: u64 = nodes.iter().filter_map(|node| node.usage?.max_memory_bytes).sum();
    // To the millisecond, or a short job would seem to have used more than it had.
    let start = show::moment(attempt.started_at);
    let end = show::moment(attempt.ended_at).unwrap_or_else(jiff::Timestamp::now);
    let wall_s = start.map_or(0.0, |start| (end.as_millisecond() - start.as_millisecond()).max(0) as f64 / 1e3);
    let (core_s, time) = (wall_s * cpus as f64, |seconds: f64| clock(Some(seconds.round() as i64)));

    let mut lines = match cpus {
        1 => vec!["Cores: 1".to_owned()],
        _ => vec![format!("Nodes: {count}"), format!("Cores per node: {}", cpus / count)],
    };
    lines.extend([
        format!("CPU Utilized: {}", time(cpu_s)),
        format!("CPU Efficiency: {} of {} core-walltime", percent(cpu_s, core_s), time(core_s)),
        format!("Job Wall-clock time: {}", time(wall_s)),
        format!("Memory Utilized: {}", size(peaks)),
        format!(
            "Memory Efficiency: {} of {} ({}/node)",
            percent(peaks as f64, memory as f64),
            size(memory),
            size(memory / count)
        ),
    ]);
    lines.extend(usage.gpu_busy_pct.map(|busy| format!("GPU Efficiency: {busy:.2}%")));
    lines.extend(usage.max_gpu_memory_bytes.map(|bytes| format!("GPU Memory Utilized: {} (fullest GPU)", size(bytes))));
    lines.extend(usage.energy_j.map(|joules| format!("GPU Energy: {}", usage::energy(joules))));
    lines
}

#[cfg(test)]
mod tests {
    use rackem_client::api::{Attempt, JobNode, Usage};

    use super::*;

    #[test]
    fn neither_a_later_wait_nor_a_second_role_on_a_node_counts() {
        let at = |seconds| Some(prost_types::Timestamp { seconds, nanos: 0 });
        let usage = Some(Usage { cpu_s: Some(120.0), ..Usage::default() });
        let attempts = vec![Attempt { started_at: at(0), ended_at: at(60), usage, ..Attempt::default() }];
        let nodes = [3, 1].map(|cpus| JobNode { name: "r1t01".into(), cpus, ..JobNode::default() });
        let job = Job { started_at: at(0), ended_at: at(6_000), attempts, nodes: nodes.into(), ..Job::default() };
        let lines = efficiency(&job, &[]);
        assert_eq!(lines[..2], ["Nodes: 1", "Cores per node: 4"]);
        assert_eq!(lines[3..5], ["CPU Efficiency: 50.00% of 00:04:00 core-walltime", "Job Wall-clock time: 00:01:00"]);
    }
}
