//! What the period's jobs used, by team and by row, and which of them sat idle.

use rackem_accounting::Grouping;
use rackem_accounting::usage::{IdleJob, MeteredJob, MeteredRun, RowUsage, TeamUsage, UsageTally};
use rackem_proto::api as pb;
use rackem_state::{Job, ResourceUsage, Span, State, Time, is_within_account};
use tonic::Status;

use crate::controller::Controller;
use crate::{usage, views};

const DEFAULT_IDLE_FOR: Span = Span::minutes(10);
const MAX_TEAMS: usize = 200;

pub struct Usage<'a> {
    controller: &'a Controller,
    state: &'a State,
    account: &'a str,
    now: Time,
    tally: UsageTally,
    pub by_row: RowUsage,
}

impl<'a> Usage<'a> {
    pub fn new(
        controller: &'a Controller,
        state: &'a State,
        request: &'a pb::GetReportRequest,
        period: std::ops::Range<Time>,
        grouping: Grouping,
        now: Time,
    ) -> Result<Usage<'a>, Status> {
        let idle_for = request.idle_for.map(std::time::Duration::try_from).transpose();
        let idle_for = idle_for.map_err(|_| Status::invalid_argument("idle_for cannot be negative"))?;
        let tally = UsageTally::new(period.start, period.end, idle_for.map_or(DEFAULT_IDLE_FOR, Span::from));
        let by_row = RowUsage::new(period.start, period.end, grouping);
        Ok(Usage { controller, state, account: &request.account, now, tally, by_row })
    }

    pub fn count(&mut self, job: &Job) {
        let account = job.spec.account.as_deref().unwrap_or_default();
        if !self.account.is_empty() && !is_within_account(account, self.account) {
            return;
        }
        let totals = views::usage::of_attempts(job, &usage::live(self.controller, self.state, job));
        let metered = job.attempts.iter().zip(totals).filter(|(_, usage)| *usage != ResourceUsage::default());
        let runs = Vec::from_iter(metered.filter_map(|(attempt, usage)| {
            let gpus = attempt.gpus() + attempt.extra_gpus();
            Some(MeteredRun { from: attempt.committed_at?, until: attempt.ended_at.unwrap_or(self.now), gpus, usage })
        }));
        let (nodes, is_running) = (job.spec.shape.nodes, job.state.has_nodes());
        let metered = MeteredJob { id: job.id.0, account, user: &job.user, nodes, is_running, runs: &runs };
        self.tally.count(metered);
        self.by_row.count(metered);
    }

    pub fn report(&self) -> pb::UsageReport {
        let teams = self.tally.teams().into_iter().take(MAX_TEAMS).map(|(account, usage)| team(account, usage));
        pb::UsageReport { total: Some(team("", &self.tally.total)), teams: teams.collect() }
    }
}

fn team(account: &str, TeamUsage { sums, idle_jobs, idle }: &TeamUsage) -> pb::TeamUsage {
    let allocation = |job: &IdleJob| pb::IdleAllocation {
        job_id: job.id,
        user: job.user.clone(),
        idle_gpu_hours: job.sums.idle_gpu_hours().unwrap_or_default(),
        idle_pct: job.sums.idle_pct().unwrap_or_default(),
        running: job.is_running,
    };
    pb::TeamUsage {
        account: account.into(),
        cpu_hours: sums.cpu_hours(),
        gpu_busy_pct: sums.gpu_busy_pct(),
        idle_gpu_hours: sums.idle_gpu_hours(),
        energy_kwh: sums.energy_kwh(),
        idle_jobs: *idle_jobs,
        idle: idle.iter().map(allocation).collect(),
    }
}
