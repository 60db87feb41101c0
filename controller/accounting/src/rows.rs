//! A period's figures by account, user, size or time.

use std::collections::BTreeMap;

use rackem_state::Time;

use crate::bins::{Bins, bin_of};
use crate::tally::Tally;
use crate::trays::{self, Supply};
use crate::usage::Measured;
use crate::{Goodput, Job, Query, Waits, goodput, gpu_hours, owed, percent};

/// The most nodes of each class, and its name. No spreadsheet takes these names for dates.
const SIZES: [(u32, &str); 7] = [
    (1, "1 node"),
    (2, "2 nodes"),
    (8, "3 to 8 nodes"),
    (31, "9 to 31 nodes"),
    (127, "32 to 127 nodes"),
    (511, "128 to 511 nodes"),
    (u32::MAX, "512 nodes or more"),
];

fn size_class(nodes: u32) -> usize {
    SIZES.partition_point(|size| size.0 < nodes)
}

pub(crate) fn size_name(nodes: u32) -> &'static str {
    SIZES[size_class(nodes)].1
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Grouping {
    Account,
    User,
    Size,
    /// A row begins with the period, and at each of these times that lies inside it.
    Time(Vec<Time>),
}

/// Fields mean what they do in a [`Summary`](crate::Summary).
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Row {
    /// Empty for a stretch of time, and for the jobs with no account.
    pub name: String,
    pub since: Time,
    pub charged_gpu_hours: f64,
    pub free_gpu_hours: f64,
    pub occupancy_pct: Option<f64>,
    pub occupancy_allocated_pct: Option<f64>,
    pub occupancy_gangs_pct: Option<f64>,
    pub waits: Waits,
    pub preemptions: u64,
    pub goodput: Option<Goodput>,
    /// A record has none of it: see [`RowUsage`](crate::usage::RowUsage).
    pub usage: Measured,
    /// These three only for a team.
    pub budget_gpu_hours: Option<f64>,
    pub owed_gpu_hours: Option<f64>,
    pub delivered_gpu_hours: Option<f64>,
    /// These four only for a stretch of time.
    pub idle_trays: Option<f64>,
    pub stranded_trays: Option<f64>,
    pub repairs: Option<u64>,
    pub repairs_needing_person: Option<u64>,
}

impl Row {
    fn new(name: &str, since: Time, tally: Tally, supply: &Supply) -> Row {
        Row {
            name: name.into(),
            since,
            charged_gpu_hours: gpu_hours(tally.charged),
            free_gpu_hours: gpu_hours(tally.free),
            occupancy_pct: percent(tally.held(), supply.capacity),
            occupancy_allocated_pct: percent(tally.charged, supply.capacity),
            occupancy_gangs_pct: percent(tally.by_gangs, supply.capacity),
            preemptions: tally.preemptions,
            goodput: tally.goodput(),
            waits: Waits::of(tally.waits),
            ..Row::default()
        }
    }
}

impl<'a> Query<'a> {
    /// In order of name, size or time. Every team has a row; others only if they submitted or ran something.
    pub fn rows(&self, grouping: &Grouping) -> Vec<Row> {
        let whole = || trays::sweep(self.record, &self.edges([]))[0];
        match grouping {
            Grouping::Account => self.accounts(),
            Grouping::User => {
                let (users, supply) = (self.tallies(|job| job.user.as_str()), whole());
                users.into_iter().map(|(user, tally)| Row::new(user, self.since, tally, &supply)).collect()
            }
            Grouping::Size => {
                let (sizes, supply) = (self.tallies(|job| size_class(job.nodes)), whole());
                sizes.into_iter().map(|(size, tally)| Row::new(SIZES[size].1, self.since, tally, &supply)).collect()
            }
            Grouping::Time(cuts) => self.stretches(&self.edges(cuts.iter().copied())),
        }
    }

    fn tallies<K: Ord>(&self, key: impl Fn(&'a Job) -> K) -> BTreeMap<K, Tally> {
        let mut tallies: BTreeMap<K, Tally> = BTreeMap::new();
        self.jobs().for_each(|job| tallies.entry(key(job)).or_default().add(self, job));
        tallies.retain(|_, tally| {
            tally.has_run || tally.preemptions > 0 || !tally.waits.is_empty() || tally.goodput().is_some()
        });
        tallies
    }

    fn accounts(&self) -> Vec<Row> {
        let hours = self.hours();
        let hourly = trays::sweep(self.record, &hours);
        let supply = Supply::total(&hourly);
        let teams: BTreeMap<_, _> = owed::by_team(self, &hours, &hourly).into_iter().collect();
        let mut tallies = self.tallies(|job| job.account.as_str());
        teams.keys().for_each(|team| _ = tallies.entry(team).or_default());
        let rows = tallies.into_iter().map(|(account, tally)| {
            let due = teams.get(account);
            Row {
                budget_gpu_hours: due.map(|due| gpu_hours(due.budget)),
                owed_gpu_hours: due.map(|due| gpu_hours(due.owed)),
                delivered_gpu_hours: due.map(|due| gpu_hours(due.delivered)),
                ..Row::new(account, self.since, tally, &supply)
            }
        });
        rows.collect()
    }

    fn stretches(&self, edges: &[Time]) -> Vec<Row> {
        let mut tallies = vec![Tally::default(); edges.len() - 1];
        let [mut charged, mut free, mut by_gangs] = [(); 3].map(|()| Bins::new(edges));
        for job in self.jobs() {
            tallies[bin_of(edges, job.submitted)].waits.extend(self.wait(job));
            for run in job.preemptions().filter(|run| self.contains(run.stop)) {
                tallies[bin_of(edges, run.stop)].preemptions += 1;
            }
            for held in job.holdings() {
                charged.add(held.from, held.until, held.charged);
                free.add(held.from, held.until, held.free);
                if job.is_gang() {
                    by_gangs.add(held.from, held.until, held.gpus());
                }
            }
        }
        for (tally, progress) in tallies.iter_mut().zip(goodput::Totals::by_time(self, edges)) {
            tally.progress = progress;
        }
        let held = charged.gpu_ms().zip(free.gpu_ms()).zip(by_gangs.gpu_ms());
        let tallies = tallies.into_iter().zip(held).map(|(tally, ((charged, free), by_gangs))| Tally {
            charged,
            free,
            by_gangs,
            ..tally
        });
        let rows = tallies.zip(trays::sweep(self.record, edges)).zip(edges).map(|((tally, supply), since)| Row {
            idle_trays: supply.idle_trays(),
            stranded_trays: supply.stranded_trays(),
            repairs: Some(0),
            repairs_needing_person: Some(0),
            ..Row::new("", *since, tally, &supply)
        });
        let mut rows: Vec<Row> = rows.collect();
        for repair in self.repairs() {
            let row = &mut rows[bin_of(edges, repair.from)];
            *row.repairs.get_or_insert(0) += 1;
            *row.repairs_needing_person.get_or_insert(0) += u64::from(repair.needed_person);
        }
        rows
    }
}
