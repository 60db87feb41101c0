//! `simulate`: a workload replayed through the controller's own state machine and planner.

mod inputs;
mod output;
mod progress;

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use rackem_accounting::{Grouping, Query, write_runs};
use rackem_simulator::{Policy, Simulation};
use rackem_text::{Span, count};
use rackem_workload::Arrival;
use serde_json::json;

use self::inputs::Inputs;
use self::output::Output;
use self::progress::Progress;
use crate::exit::{Exit, Outcome};
use crate::show;
use crate::show::figures::{self, Kind, Sheet};
use crate::show::page;

/// More refusals than this are only counted, unless JSON is asked for.
const REFUSALS_SHOWN: usize = 20;

#[derive(Clone, Copy, ValueEnum)]
enum PolicyName {
    /// What a controller does
    #[value(aliases = ["full", "default"])]
    Budgets,
    /// Priority with backfill: no fair share and no preemption
    #[value(aliases = ["backfill", "priority-backfill", "fifo"])]
    Priority,
    /// Fair share and leases, with no promised starts and no idle debug nodes
    #[value(alias = "leases-only")]
    Leases,
    /// As `leases`, but blind to topology: any nodes will do
    #[value(alias = "topology-blind")]
    Blind,
}

#[derive(Args)]
pub struct Simulate {
    #[command(flatten)]
    inputs: Inputs,
    /// The scheduler to try
    #[arg(long, default_value = "budgets", value_name = "NAME", ignore_case = true)]
    policy: PolicyName,
    /// Write a CSV file with a row for each attempt
    #[arg(long, value_name = "FILE")]
    runs: Option<PathBuf>,
    /// Write a self-contained page with plots
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Print one JSON document instead of tables
    #[arg(long)]
    json: bool,
}

impl Simulate {
    pub fn run(self) -> Outcome {
        let files = self.inputs.find()?;
        let mut in_use = files.all();
        let runs = self.runs.map(|path| Output::check(path, &mut in_use)).transpose()?;
        let report = self.report.map(|path| Output::check(path, &mut in_use)).transpose()?;
        let workload = self.inputs.read(&files)?;

        let policy = match self.policy {
            PolicyName::Budgets => Policy::Budgets,
            PolicyName::Priority => Policy::Priority,
            PolicyName::Leases => Policy::Leases,
            PolicyName::Blind => Policy::Blind,
        };
        let mut progress = Progress::new();
        let Simulation { record, refused } =
            rackem_simulator::simulate(&workload, policy, &mut |done, total| progress.show(done, total));
        drop(progress);

        let file = files.jobs.display().to_string();
        let refused: Vec<(&Arrival, String)> =
            refused.into_iter().map(|(job, why)| (&workload.jobs[job], why)).collect();
        for (job, why) in refused.iter().take(REFUSALS_SHOWN) {
            show::warn(format!("{file}, line {}: job {} is refused: {why}", job.line, job.id));
        }
        if refused.len() == workload.jobs.len() {
            return Err(Exit::bad_input(format!("{file}: a controller would refuse every job")));
        } else if refused.len() > REFUSALS_SHOWN {
            show::warn(format!("{file}: {} jobs are refused in all; --json lists them", refused.len()));
        }
        if let Some(runs) = runs {
            runs.write(|out| write_runs(&record, out))?;
        }

        let query = Query::after_warm_up(&record);
        let (summary, accounts) = (query.summary(), query.rows(&Grouping::Account));
        let policy = self.policy.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
        let (jobs, nodes) = (count(workload.jobs.len(), "job"), count(record.nodes.len(), "node"));
        let left_out = if refused.is_empty() { String::new() } else { format!(", {} of them refused", refused.len()) };
        let heading = [
            ("Workload", format!("{file}: {jobs}{left_out}; {nodes}; {}", count(workload.faults.len(), "fault"))),
            ("Policy", policy.clone()),
            ("Period", format!("{}, of which the figures leave out the first tenth", Span(record.end.0))),
        ];
        if let Some(report) = report {
            report.write(|out| out.write_all(page::render(&heading, &record, &summary, &accounts).as_bytes()))?;
        }
        if !self.json {
            return Ok(figures::print(heading, &summary, &Sheet::new(Kind::Account, &accounts))?);
        }
        let rows = |kind, grouping| Sheet::new(kind, &query.rows(&grouping)).to_json();
        let refused = refused.iter().map(|(job, why)| json!({"id": job.id, "line": job.line, "reason": why}));
        Ok(show::json(&json!({
            "policy": policy, "jobs": workload.jobs.len(), "nodes": record.nodes.len(),
            "since_s": query.since().0 / 1_000, "until_s": query.until().0 / 1_000, "summary": summary,
            "accounts": Sheet::new(Kind::Account, &accounts).to_json(),
            "users": rows(Kind::User, Grouping::User), "sizes": rows(Kind::Size, Grouping::Size),
            "refused": refused.collect::<Vec<_>>(),
        }))?)
    }
}
