//! What a set of jobs used, and how long they waited.

use rackem_state::Span;
use serde::Serialize;

use crate::{Goodput, Job, Outcome, Query, Run, goodput};

/// From submit to first start. A job that never started counts for as long as it waited.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Waits {
    /// Those submitted in the period. With none, there are no percentiles.
    pub jobs: u64,
    pub p50_s: Option<f64>,
    pub p90_s: Option<f64>,
    pub p99_s: Option<f64>,
    pub max_s: Option<f64>,
}

impl Waits {
    /// Percentiles are by nearest rank, so each is the wait of some job.
    pub(crate) fn of(mut waits: Vec<Span>) -> Waits {
        waits.sort_unstable();
        let [p50_s, p90_s, p99_s, max_s] = [50, 90, 99, 100].map(|point| {
            let rank = (waits.len() * point).div_ceil(100);
            Some(waits[rank.checked_sub(1)?].0 as f64 / 1_000.0)
        });
        Waits { jobs: waits.len() as u64, p50_s, p90_s, p99_s, max_s }
    }
}

impl Job {
    pub(crate) fn is_charged(&self) -> bool {
        self.lease != Some(Span::ZERO)
    }

    pub(crate) fn is_debug(&self) -> bool {
        self.nodes <= 2 && self.is_charged() && self.lease.is_some_and(|lease| lease <= Span::minutes(15))
    }

    pub(crate) fn is_gang(&self) -> bool {
        self.nodes >= 32
    }

    pub(crate) fn preemptions(&self) -> impl Iterator<Item = &Run> {
        self.runs.iter().filter(|run| run.outcome == Outcome::Preempted)
    }
}

impl Query<'_> {
    /// `None` for a job that was submitted outside the period.
    pub(crate) fn wait(&self, job: &Job) -> Option<Span> {
        let over = job.runs.first().map(|run| run.start).or(job.left).unwrap_or(self.record.end);
        self.contains(job.submitted).then(|| over.since(job.submitted))
    }
}

/// GPU time is in GPU-milliseconds.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Tally {
    pub charged: f64,
    pub free: f64,
    /// Charged or free.
    pub by_gangs: f64,
    /// With or without GPUs.
    pub has_run: bool,
    pub preemptions: u64,
    pub waits: Vec<Span>,
    pub progress: goodput::Totals,
}

impl Tally {
    pub fn add(&mut self, query: &Query, job: &Job) {
        for held in job.holdings() {
            self.has_run |= held.from.max(query.since) < held.until.min(query.until);
            self.charged += query.gpu_ms(held.charged, held.from, held.until);
            self.free += query.gpu_ms(held.free, held.from, held.until);
            if job.is_gang() {
                self.by_gangs += query.gpu_ms(held.gpus(), held.from, held.until);
            }
        }
        self.preemptions += job.preemptions().filter(|run| query.contains(run.stop)).count() as u64;
        self.waits.extend(query.wait(job));
        self.progress.add(query, job);
    }

    pub fn goodput(&self) -> Option<Goodput> {
        self.progress.goodput(self.held())
    }

    pub fn held(&self) -> f64 {
        self.charged + self.free
    }
}
