//! What each team's jobs used of what they held, and which of them sat idle.
//!
//! Only a live cluster measures this. It takes one job at a time, so its memory follows the teams and not the jobs.

use std::collections::BTreeMap;

use rackem_state::{ResourceUsage, Span, Time};

use crate::bins::bin_of;
use crate::{Grouping, HOUR_MS, Row, percent, query, rounded, rows};

/// How many of a team's idle jobs are named.
const NAMED: usize = 10;
const MJ_PER_KWH: f64 = 3.6e9;

/// One attempt, from its start to its end or to now.
#[derive(Debug, Clone, Copy)]
pub struct MeteredRun {
    pub from: Time,
    pub until: Time,
    pub gpus: u64,
    pub usage: ResourceUsage,
}

impl MeteredRun {
    /// The part of its time that is between these two, if any is.
    fn share_within(&self, since: Time, until: Time) -> Option<f64> {
        let inside = self.until.min(until).since(self.from.max(since));
        (inside > Span::ZERO).then(|| inside.0 as f64 / self.until.since(self.from).0 as f64)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct MeteredJob<'a> {
    pub id: u64,
    pub account: &'a str,
    pub user: &'a str,
    /// With a range of sizes, the least.
    pub nodes: u32,
    pub is_running: bool,
    pub runs: &'a [MeteredRun],
}

/// Usage inside the period.
#[derive(Debug, Clone, Copy, Default)]
pub struct Sums {
    cpu_ms: Option<f64>,
    energy_mj: Option<f64>,
    gpu_ms: f64,
    busy_gpu_ms: f64,
    idle_gpu_ms: f64,
}

impl Sums {
    fn include(&mut self, usage: &ResourceUsage, share: f64) {
        for (sum, amount) in [(&mut self.cpu_ms, usage.cpu_ms), (&mut self.energy_mj, usage.energy_mj)] {
            if let Some(amount) = amount {
                *sum.get_or_insert(0.0) += share * amount as f64;
            }
        }
        self.gpu_ms += share * usage.gpu_ms as f64;
        self.busy_gpu_ms += share * usage.busy_gpu_ms as f64;
        self.idle_gpu_ms += share * usage.idle_gpu_ms as f64;
    }

    pub fn cpu_hours(&self) -> Option<f64> {
        self.cpu_ms.map(|ms| rounded(ms / HOUR_MS as f64, 6))
    }

    pub fn energy_kwh(&self) -> Option<f64> {
        self.energy_mj.map(|mj| rounded(mj / MJ_PER_KWH, 6))
    }

    pub fn gpu_busy_pct(&self) -> Option<f64> {
        percent(self.busy_gpu_ms, self.gpu_ms)
    }

    pub fn idle_pct(&self) -> Option<f64> {
        percent(self.idle_gpu_ms, self.gpu_ms)
    }

    pub fn idle_gpu_hours(&self) -> Option<f64> {
        (self.gpu_ms > 0.0).then(|| crate::gpu_hours(self.idle_gpu_ms))
    }
}

#[derive(Debug, Clone)]
pub struct IdleJob {
    pub id: u64,
    pub user: String,
    pub is_running: bool,
    pub sums: Sums,
}

#[derive(Debug, Clone, Default)]
pub struct TeamUsage {
    pub sums: Sums,
    pub idle_jobs: u64,
    /// Those with the most idle GPU time, in that order.
    pub idle: Vec<IdleJob>,
}

pub struct UsageTally {
    since: Time,
    until: Time,
    idle_for: Span,
    /// It names no job.
    pub total: TeamUsage,
    teams: BTreeMap<String, TeamUsage>,
}

impl UsageTally {
    /// A job sat idle if its GPUs did so for half of their sampled time in the period, and for `idle_for` on average.
    pub fn new(since: Time, until: Time, idle_for: Span) -> UsageTally {
        UsageTally { since, until, idle_for, total: TeamUsage::default(), teams: BTreeMap::new() }
    }

    /// An attempt has only totals, so one that crosses an end of the period counts in proportion to its time inside.
    pub fn count(&mut self, job: MeteredJob) {
        let (mut sums, mut idle_ms_per_gpu) = (Sums::default(), 0.0);
        for run in job.runs {
            let Some(share) = run.share_within(self.since, self.until) else { continue };
            let team = self.teams.entry(job.account.into()).or_default();
            for sums in [&mut sums, &mut team.sums, &mut self.total.sums] {
                sums.include(&run.usage, share);
            }
            // An attempt that has shrunk was sampled on more GPUs than it has now.
            let gpus = (run.gpus.max(1) as f64).max(run.usage.gpu_ms as f64 / run.until.since(run.from).0 as f64);
            idle_ms_per_gpu += share * run.usage.idle_gpu_ms as f64 / gpus;
        }
        let Some(idle_pct) = sums.idle_pct() else { return };
        if idle_pct < 50.0 || idle_ms_per_gpu < self.idle_for.0 as f64 {
            return;
        }
        let team = self.teams.entry(job.account.into()).or_default();
        self.total.idle_jobs += 1;
        team.idle_jobs += 1;
        let place = team.idle.partition_point(|other| other.sums.idle_gpu_ms >= sums.idle_gpu_ms);
        team.idle.insert(place, IdleJob { id: job.id, user: job.user.into(), is_running: job.is_running, sums });
        team.idle.truncate(NAMED);
    }

    /// By account, those with the most idle GPU time first.
    pub fn teams(&self) -> Vec<(&String, &TeamUsage)> {
        let mut teams = Vec::from_iter(&self.teams);
        teams.sort_by(|(_, a), (_, b)| b.sums.idle_gpu_ms.total_cmp(&a.sums.idle_gpu_ms));
        teams
    }
}

/// What the jobs of one row used. `None` was not measured.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Measured {
    pub cpu_hours: Option<f64>,
    pub gpu_busy_pct: Option<f64>,
    pub idle_gpu_hours: Option<f64>,
    pub energy_kwh: Option<f64>,
}

/// Usage for each of the rows that a [`Query`](crate::Query) gives for the same period and grouping.
pub struct RowUsage {
    grouping: Grouping,
    edges: Vec<Time>,
    /// By a row's name, and then for each stretch between the edges.
    sums: BTreeMap<String, Vec<Sums>>,
}

impl RowUsage {
    pub fn new(since: Time, until: Time, grouping: Grouping) -> RowUsage {
        let cuts = if let Grouping::Time(cuts) = &grouping { cuts.clone() } else { Vec::new() };
        RowUsage { grouping, edges: query::edges(since, until, cuts), sums: BTreeMap::new() }
    }

    pub fn count(&mut self, job: MeteredJob) {
        let name = match self.grouping {
            Grouping::Account => job.account,
            Grouping::User => job.user,
            Grouping::Size => rows::size_name(job.nodes),
            Grouping::Time(_) => "",
        };
        let edges = &self.edges;
        let stretches = self.sums.entry(name.into()).or_insert_with(|| vec![Sums::default(); edges.len() - 1]);
        for run in job.runs {
            let (first, last) = (bin_of(edges, run.from), bin_of(edges, run.until));
            for (sums, ends) in stretches.iter_mut().zip(edges.windows(2)).take(last + 1).skip(first) {
                if let Some(share) = run.share_within(ends[0], ends[1]) {
                    sums.include(&run.usage, share);
                }
            }
        }
    }

    pub fn of(&self, row: &Row) -> Measured {
        let Some(stretches) = self.sums.get(&row.name) else { return Measured::default() };
        let sums = &stretches[bin_of(&self.edges, row.since)];
        Measured {
            cpu_hours: sums.cpu_hours(),
            gpu_busy_pct: sums.gpu_busy_pct(),
            idle_gpu_hours: sums.idle_gpu_hours(),
            energy_kwh: sums.energy_kwh(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_row_has_what_its_jobs_used_in_its_time() {
        let hour = |hours: u64| Time(hours * HOUR_MS);
        let usage = ResourceUsage { cpu_ms: Some(8 * HOUR_MS), ..Default::default() };
        let runs = [MeteredRun { from: hour(0), until: hour(4), gpus: 0, usage }];
        let by_time = Grouping::Time([2, 4].map(hour).into());
        for (grouping, name, since, expected) in [
            (Grouping::Account, "nlp", 1, Some(6.0)),
            (Grouping::Account, "vision", 1, None),
            (Grouping::User, "ada", 1, Some(6.0)),
            (Grouping::Size, "3 to 8 nodes", 1, Some(6.0)),
            (by_time.clone(), "", 1, Some(2.0)),
            (by_time.clone(), "", 2, Some(4.0)),
            (by_time, "", 4, None),
        ] {
            let mut all = RowUsage::new(hour(1), hour(5), grouping);
            all.count(MeteredJob { id: 1, account: "nlp", user: "ada", nodes: 4, is_running: true, runs: &runs });
            let row = Row { name: name.into(), since: hour(since), ..Row::default() };
            assert_eq!(all.of(&row), Measured { cpu_hours: expected, ..Measured::default() }, "{name} from {since}");
        }
    }

    /// A job of 4 GPUs and one busy CPU, which ran between these minutes.
    fn count(tally: &mut UsageTally, id: u64, account: &str, [from, until]: [u64; 2], idle_gpus: u64) {
        let ms = (until - from) * 60_000;
        let (busy_gpu_ms, idle_gpu_ms) = ((4 - idle_gpus) * ms, idle_gpus * ms);
        let usage = ResourceUsage { cpu_ms: Some(ms), gpu_ms: 4 * ms, busy_gpu_ms, idle_gpu_ms, ..Default::default() };
        let runs = [MeteredRun { from: Time(from * 60_000), until: Time(until * 60_000), gpus: 4, usage }];
        tally.count(MeteredJob { id, account, user: "ada", nodes: 1, is_running: false, runs: &runs });
    }

    #[test]
    fn time_that_was_not_sampled_is_not_idle() {
        for (sampled_minutes, named) in [(9, 0), (10, 1)] {
            let mut tally = UsageTally::new(Time(0), Time(HOUR_MS), Span::minutes(10));
            let gpu_ms = 4 * sampled_minutes * 60_000;
            let usage = ResourceUsage { gpu_ms, idle_gpu_ms: gpu_ms, ..Default::default() };
            let runs = [MeteredRun { from: Time(0), until: Time(HOUR_MS), gpus: 4, usage }];
            tally.count(MeteredJob { id: 1, account: "nlp", user: "ada", nodes: 1, is_running: false, runs: &runs });
            assert_eq!(tally.total.idle_jobs, named);
        }
    }

    #[test]
    fn an_attempt_that_has_shrunk_is_averaged_over_the_gpus_that_were_sampled() {
        for (idle_minutes, named) in [(9, 0), (10, 1)] {
            let mut tally = UsageTally::new(Time(0), Time(HOUR_MS), Span::minutes(10));
            let (gpu_ms, idle_gpu_ms) = (8 * 15 * 60_000, 8 * idle_minutes * 60_000);
            let usage = ResourceUsage { gpu_ms, idle_gpu_ms, ..Default::default() };
            let runs = [MeteredRun { from: Time(0), until: Time(15 * 60_000), gpus: 4, usage }];
            tally.count(MeteredJob { id: 1, account: "nlp", user: "ada", nodes: 1, is_running: false, runs: &runs });
            assert_eq!(tally.total.idle_jobs, named);
        }
    }

    #[test]
    fn only_the_period_counts_and_the_idlest_are_named() {
        let mut tally = UsageTally::new(Time(HOUR_MS), Time(2 * HOUR_MS), Span::minutes(10));
        count(&mut tally, 1, "busy", [0, 120], 1);
        count(&mut tally, 2, "before", [0, 60], 4);
        count(&mut tally, 3, "squat", [60, 69], 4);
        (10..22).for_each(|id| count(&mut tally, id, "squat", [60, 70 + id], 3));
        let [(first, squat), (_, busy)] = tally.teams()[..] else { panic!("two teams ran in the period") };
        assert_eq!((first.as_str(), squat.idle_jobs, tally.total.idle_jobs), ("squat", 12, 12));
        assert!(squat.idle.iter().map(|job| job.id).eq((12..22).rev()));
        let Sums { energy_mj, .. } = busy.sums;
        let figures = [busy.sums.cpu_hours(), busy.sums.gpu_busy_pct(), busy.sums.idle_gpu_hours(), energy_mj];
        assert_eq!((figures, busy.idle_jobs), ([Some(1.0), Some(75.0), Some(1.0), None], 0));
    }
}
