//! `simulate`: a workload replayed through the controller's own state machine and planner, under one policy or several.

mod inputs;
mod output;
mod policies;
mod progress;
mod replay;

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::Args;
use rackem_accounting::{write_goodput, write_runs};
use rackem_simulator::Policy;
use rackem_text::{Span, count};
use rackem_workload::Workload;
use serde_json::json;

use self::inputs::Inputs;
use self::output::Output;
use self::policies::PolicyName;
use self::progress::Progress;
use self::replay::Replay;
use crate::figures::{self, Kind, Sheet};
use crate::figures::{comparison, page};
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show;

type Heading = [(&'static str, String); 3];

#[derive(Args)]
pub struct Simulate {
    #[command(flatten)]
    inputs: Inputs,
    /// The scheduler to try; several, with commas between them or the option repeated, are compared
    #[arg(long, default_value = "budgets", value_name = "NAME", value_delimiter = ',', ignore_case = true)]
    policy: Vec<PolicyName>,
    /// Write a CSV file with a row for each attempt; for one policy only
    #[arg(long, value_name = "FILE")]
    runs: Option<PathBuf>,
    /// Write a CSV file with each job's goodput; for one policy only
    #[arg(long, value_name = "FILE")]
    goodput: Option<PathBuf>,
    /// Write a self-contained page with plots
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Print one JSON document instead of tables
    #[arg(long)]
    json: bool,
}

impl Simulate {
    pub fn run(self) -> Outcome {
        let policies = policies::chosen(&self.policy);
        for (path, what) in [(&self.runs, "--runs writes the attempts"), (&self.goodput, "--goodput writes the jobs")] {
            if path.is_some() && policies.len() > 1 {
                return Err(Exit::bad_input(format!(
                    "{what} of one policy, and --policy names {}; run each by itself",
                    policies.len()
                )));
            }
        }
        let files = self.inputs.find()?;
        let mut in_use = files.all();
        let runs = self.runs.map(|path| Output::check(path, &mut in_use)).transpose()?;
        let goodput = self.goodput.map(|path| Output::check(path, &mut in_use)).transpose()?;
        let report = self.report.map(|path| Output::check(path, &mut in_use)).transpose()?;
        let workload = self.inputs.read(&files)?;

        let file = files.jobs.display().to_string();
        let replays = replay_each(&workload, &policies, &file)?;
        let heading = heading(&workload, &replays, &file);
        if let Some(runs) = runs {
            runs.write(|out| write_runs(&replays[0].record, out))?;
        }
        if let Some(goodput) = goodput {
            goodput.write(|out| write_goodput(&replays[0].record, out))?;
        }
        match &replays[..] {
            [only] => show_one(heading, only, report, self.json),
            several => compare(heading, several, report, self.json),
        }
    }
}

/// Warns of each refusal once, however many policies make it.
fn replay_each<'a>(workload: &'a Workload, policies: &[Policy], file: &str) -> Outcome<Vec<Replay<'a>>> {
    let (mut replays, mut warned) = (Vec::new(), BTreeSet::new());
    for policy in policies {
        let under = if policies.len() > 1 { format!(" under {}", policies::name(*policy)) } else { String::new() };
        let replay = Replay::run(workload, *policy, Progress::new(under.clone()));
        for warning in replay.warnings(file) {
            if warned.insert(warning.clone()) {
                show::warn(warning);
            }
        }
        if replay.refuses_every_job() {
            return Err(Exit::bad_input(format!("{file}: a controller would refuse every job{under}")));
        }
        replays.push(replay);
    }
    Ok(replays)
}

fn heading(workload: &Workload, replays: &[Replay], file: &str) -> Heading {
    // Every policy has the same nodes and the same period.
    let record = &replays[0].record;
    let (jobs, nodes) = (count(workload.jobs.len(), "job"), count(record.nodes.len(), "node"));
    let left_out = match replays {
        [only] if !only.refused.is_empty() => format!(", {} of them refused", only.refused.len()),
        _ => String::new(),
    };
    let names = Vec::from_iter(replays.iter().map(|replay| replay.policy));
    [
        ("Workload", format!("{file}: {jobs}{left_out}; {nodes}; {}", count(workload.faults.len(), "fault"))),
        (if names.len() > 1 { "Policies" } else { "Policy" }, names.join(", ")),
        ("Period", format!("{}, of which the figures leave out the first tenth", Span(record.end.0))),
    ]
}

fn show_one(heading: Heading, replay: &Replay, report: Option<Output>, as_json: bool) -> Outcome {
    let Replay { record, summary, accounts, .. } = replay;
    if let Some(report) = report {
        report.write(|out| out.write_all(page::render(&heading, record, summary, accounts).as_bytes()))?;
    }
    if as_json {
        return Ok(show::json(&replay.to_json())?);
    }
    Ok(figures::print(heading, summary, &Sheet::new(Kind::Account, accounts))?)
}

fn compare(heading: Heading, replays: &[Replay], report: Option<Output>, as_json: bool) -> Outcome {
    let columns = Vec::from_iter(replays.iter().map(Replay::column));
    if let Some(report) = report {
        report.write(|out| out.write_all(page::render_comparison(&heading, &columns).as_bytes()))?;
    }
    if as_json {
        return Ok(show::json(&json!({"policies": Vec::from_iter(replays.iter().map(Replay::to_json))}))?);
    }
    Ok(comparison::print(heading, &columns)?)
}
