//! The part of a record that is measured.

use rackem_state::{Time, is_within_account};

use crate::{HOUR_MS, Job, Record, Repair};

#[derive(Debug, Clone, Copy)]
pub struct Query<'a> {
    pub(crate) record: &'a Record,
    pub(crate) since: Time,
    pub(crate) until: Time,
    account: Option<&'a str>,
}

impl<'a> Query<'a> {
    /// The period is cut off at the record's end.
    pub fn new(record: &'a Record, since: Time, until: Time) -> Query<'a> {
        let until = until.min(record.end);
        Query { record, since: since.min(until), until, account: None }
    }

    /// All but the first tenth of a simulation, in which its empty cluster fills.
    pub fn after_warm_up(record: &'a Record) -> Query<'a> {
        Query::new(record, Time(record.end.0 / 10_000 * 1_000), record.end)
    }

    /// Only the jobs of this account and of those below it. Capacity and idle trays stay the cluster's.
    pub fn within(self, account: Option<&'a str>) -> Query<'a> {
        Query { account, ..self }
    }

    pub fn since(&self) -> Time {
        self.since
    }

    pub fn until(&self) -> Time {
        self.until
    }

    pub(crate) fn covers(&self, account: &str) -> bool {
        self.account.is_none_or(|tree| is_within_account(account, tree))
    }

    pub(crate) fn jobs(&self) -> impl Iterator<Item = &'a Job> {
        self.record.jobs.iter().filter(|job| self.covers(&job.account))
    }

    /// Those that began in the period, whatever the account.
    pub(crate) fn repairs(&self) -> impl Iterator<Item = &'a Repair> {
        self.record.repairs.iter().filter(|repair| self.contains(repair.from))
    }

    /// Adjacent periods count an event once. The last one takes all that is left.
    pub(crate) fn contains(&self, at: Time) -> bool {
        self.since <= at && (at < self.until || self.until == self.record.end)
    }

    /// The GPU time that falls inside the period.
    pub(crate) fn gpu_ms(&self, gpus: u32, from: Time, until: Time) -> f64 {
        until.min(self.until).since(from.max(self.since)).0 as f64 * f64::from(gpus)
    }

    /// The period's two ends, and the `cuts` between them, in order.
    pub(crate) fn edges(&self, cuts: impl IntoIterator<Item = Time>) -> Vec<Time> {
        edges(self.since, self.until, cuts)
    }

    pub(crate) fn hours(&self) -> Vec<Time> {
        self.edges((self.since.0..self.until.0).step_by(HOUR_MS as usize).map(Time))
    }
}

pub(crate) fn edges(since: Time, until: Time, cuts: impl IntoIterator<Item = Time>) -> Vec<Time> {
    let mut inside: Vec<Time> = cuts.into_iter().filter(|cut| since < *cut && *cut < until).collect();
    inside.sort();
    inside.dedup();
    [&[since], &inside[..], &[until]].concat()
}
