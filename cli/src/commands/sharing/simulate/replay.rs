//! One policy's run of the workload: its figures, its refusals, and its JSON.

use rackem_accounting::{Grouping, Query, Record, Row, Summary};
use rackem_simulator::{Policy, Simulation};
use rackem_workload::{Arrival, Workload};
use serde_json::{Value, json};

use super::policies;
use super::progress::Progress;
use crate::figures::comparison::Column;
use crate::figures::{Kind, Sheet};

/// More refusals than this are only counted, unless JSON is asked for.
const REFUSALS_SHOWN: usize = 20;

pub struct Replay<'a> {
    workload: &'a Workload,
    pub policy: &'static str,
    pub record: Record,
    pub refused: Vec<(&'a Arrival, String)>,
    /// This and `accounts` leave out the warm-up.
    pub summary: Summary,
    pub accounts: Vec<Row>,
}

impl Replay<'_> {
    pub fn run(workload: &Workload, policy: Policy, mut progress: Progress) -> Replay<'_> {
        let Simulation { record, refused } =
            rackem_simulator::simulate(workload, policy, &mut |done, total| progress.show(done, total));
        let refused = refused.into_iter().map(|(job, why)| (&workload.jobs[job], why)).collect();
        let query = Query::after_warm_up(&record);
        let (summary, accounts) = (query.summary(), query.rows(&Grouping::Account));
        Replay { workload, policy: policies::name(policy), record, refused, summary, accounts }
    }

    pub fn refuses_every_job(&self) -> bool {
        self.refused.len() == self.workload.jobs.len()
    }

    /// `file` is that of the jobs.
    pub fn warnings(&self, file: &str) -> Vec<String> {
        let shown = self.refused.iter().take(REFUSALS_SHOWN);
        let mut warnings = Vec::from_iter(
            shown.map(|(job, why)| format!("{file}, line {}: job {} is refused: {why}", job.line, job.id)),
        );
        if self.refused.len() > REFUSALS_SHOWN && !self.refuses_every_job() {
            warnings.push(format!("{file}: {} jobs are refused in all; --json lists them", self.refused.len()));
        }
        warnings
    }

    pub fn column(&self) -> Column<'_> {
        let Replay { policy, record, summary, accounts, .. } = self;
        Column { policy, record, summary, accounts, refused: self.refused.len() }
    }

    pub fn to_json(&self) -> Value {
        let query = Query::after_warm_up(&self.record);
        let rows = |kind, grouping| Sheet::new(kind, &query.rows(&grouping)).to_json();
        let refused = self.refused.iter().map(|(job, why)| json!({"id": job.id, "line": job.line, "reason": why}));
        json!({
            "policy": self.policy, "jobs": self.workload.jobs.len(), "nodes": self.record.nodes.len(),
            "since_s": query.since().0 / 1_000, "until_s": query.until().0 / 1_000, "summary": self.summary,
            "accounts": Sheet::new(Kind::Account, &self.accounts).to_json(),
            "users": rows(Kind::User, Grouping::User), "sizes": rows(Kind::Size, Grouping::Size),
            "refused": refused.collect::<Vec<_>>(),
        })
    }
}
