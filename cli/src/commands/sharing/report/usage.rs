//! A report's measured usage: by team, and the jobs that sat idle.

use std::io;

use rackem_client::api::{IdleAllocation, TeamUsage, UsageReport};
use serde_json::{Value, json};

use rackem_console::show::{self, or_dash};

fn figures(team: &TeamUsage) -> Value {
    json!({
        "cpu_hours": team.cpu_hours, "gpu_busy_pct": team.gpu_busy_pct, "idle_gpu_hours": team.idle_gpu_hours,
        "energy_kwh": team.energy_kwh, "idle_jobs": team.idle_jobs,
    })
}

pub fn to_json(report: &UsageReport) -> Value {
    let allocation = |IdleAllocation { job_id, user, idle_gpu_hours, idle_pct, running }: &IdleAllocation| json!({"id": job_id, "user": user, "idle_gpu_hours": idle_gpu_hours, "idle_pct": idle_pct, "running": running});
    let of_team = |team: &TeamUsage| {
        let mut all = figures(team);
        all["account"] = json!(Some(&team.account).filter(|account| !account.is_empty()));
        all["idle"] = team.idle.iter().map(allocation).collect();
        all
    };
    let mut all = figures(&report.total.clone().unwrap_or_default());
    all["teams"] = report.teams.iter().map(of_team).collect();
    all
}

pub fn print(report: &UsageReport) -> io::Result<()> {
    if report.teams.is_empty() {
        return Ok(());
    }
    let account = |team: &TeamUsage| or_dash(Some(&team.account).filter(|account| !account.is_empty()));
    let number = |value: Option<f64>| or_dash(value.map(|value| format!("{value:.1}")));
    let row = |name: String, team: &TeamUsage| {
        let busy = or_dash(team.gpu_busy_pct.map(|percent| format!("{percent:.0}%")));
        let [cpu, idle, energy] = [team.cpu_hours, team.idle_gpu_hours, team.energy_kwh].map(number);
        vec![name, busy, idle, team.idle_jobs.to_string(), cpu, energy]
    };
    let total = report.total.iter().filter(|_| report.teams.len() > 1).map(|total| row("all".into(), total));
    let teams = report.teams.iter().map(|team| row(account(team), team));
    show::line("")?;
    show::table(&["MEASURED", "GPU BUSY", "IDLE GPU-H", "IDLE JOBS", "CPU-H", "GPU KWH"], teams.chain(total))?;

    let idle = report.teams.iter().flat_map(|team| team.idle.iter().map(move |job| (team, job)));
    let rows = Vec::from_iter(idle.map(|(team, job)| {
        let (hours, share) = (number(Some(job.idle_gpu_hours)), format!("{:.0}%", job.idle_pct));
        let running = if job.running { "yes" } else { "no" };
        vec![account(team), job.job_id.to_string(), job.user.clone(), hours, share, running.into()]
    }));
    if rows.is_empty() {
        return Ok(());
    }
    show::line("")?;
    show::table(&["SAT IDLE", "JOB", "USER", "IDLE GPU-H", "OF ITS TIME", "RUNNING"], rows)
}
