//! The figures for a period as a whole.

use std::collections::BTreeMap;

use rackem_state::{Span, Time};
use serde::Serialize;

use crate::tally::Tally;
use crate::trays::{self, Supply};
use crate::{Goodput, Job, LossKind, Query, Run, Waits, gpu_hours, owed, percent, rounded};

/// A figure is `None` where there is nothing to divide by.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Summary {
    pub capacity_gpu_hours: f64,
    /// Held by jobs with a lease.
    pub charged_gpu_hours: f64,
    /// Held by jobs with a lease of 0, and by the nodes that jobs have grown by.
    pub free_gpu_hours: f64,
    pub occupancy_pct: Option<f64>,
    /// By charged jobs alone.
    pub occupancy_allocated_pct: Option<f64>,
    pub occupancy_gangs_pct: Option<f64>,
    /// How much of what teams were owed they got.
    pub owed_pct: Option<f64>,
    pub owed_worst_pct: Option<f64>,
    pub owed_worst_team: Option<String>,
    pub waits: ClassWaits,
    pub preemptions: u64,
    /// Of the GPU time held: the sum of the next three.
    pub lost_pct: Option<f64>,
    pub lost_grace_pct: Option<f64>,
    pub lost_restart_pct: Option<f64>,
    pub lost_work_pct: Option<f64>,
    pub goodput: Option<Goodput>,
    pub promises: u64,
    pub promises_missed: u64,
    /// Missed although no node went out of service while the job waited for the promised time.
    pub promises_missed_no_fault: u64,
    /// Blocks used over the fewest possible, averaged over the attempts of 3 nodes or more.
    pub blocks_ratio: Option<f64>,
    /// Trays in service with no job while some job waited, averaged over the period.
    pub idle_trays: Option<f64>,
    /// Those of them in a block with too few for the smallest piece that a waiting job needed.
    pub stranded_trays: Option<f64>,
    /// Of nodes, begun in the period.
    pub repairs: u64,
    pub repairs_needing_person: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct ClassWaits {
    pub all: Waits,
    /// At most 2 nodes, with a lease of up to 15 minutes.
    pub debug: Waits,
    /// 32 nodes or more.
    pub gang: Waits,
    /// A quarter of the cluster or more.
    pub giant: Waits,
}

impl Query<'_> {
    pub fn summary(&self) -> Summary {
        let hours = self.hours();
        let hourly = trays::sweep(self.record, &hours);
        let supply = Supply::total(&hourly);
        let mut tally = Tally::default();
        self.jobs().for_each(|job| tally.add(self, job));

        let teams = owed::by_team(self, &hours, &hourly);
        let (delivered, owed) =
            teams.iter().fold((0.0, 0.0), |sum, (_, due)| (sum.0 + due.delivered, sum.1 + due.owed));
        let parts = teams.iter().filter(|(_, due)| due.owed > 0.0).map(|(team, due)| (team, due.delivered / due.owed));
        let worst = parts.min_by(|a, b| a.1.total_cmp(&b.1));

        let grace = self.total(|run| (run.stop, run.end)) + self.lost(LossKind::Grace);
        let (restart, undone) = (self.lost(LossKind::Restart), self.lost(LossKind::Undone));
        let [promises, promises_missed, promises_missed_no_fault] = self.promises();
        let waits = |is_in: &dyn Fn(&Job) -> bool| {
            Waits::of(self.jobs().filter(|job| is_in(job)).filter_map(|job| self.wait(job)).collect())
        };
        Summary {
            capacity_gpu_hours: gpu_hours(supply.capacity),
            charged_gpu_hours: gpu_hours(tally.charged),
            free_gpu_hours: gpu_hours(tally.free),
            occupancy_pct: percent(tally.held(), supply.capacity),
            occupancy_allocated_pct: percent(tally.charged, supply.capacity),
            occupancy_gangs_pct: percent(tally.by_gangs, supply.capacity),
            owed_pct: percent(delivered, owed),
            owed_worst_pct: worst.and_then(|(_, part)| percent(part, 1.0)),
            owed_worst_team: worst.map(|(team, _)| team.to_string()),
            preemptions: tally.preemptions,
            lost_pct: percent(grace + restart + undone, tally.held()),
            lost_grace_pct: percent(grace, tally.held()),
            lost_restart_pct: percent(restart, tally.held()),
            lost_work_pct: percent(undone, tally.held()),
            goodput: tally.goodput(),
            waits: ClassWaits {
                all: Waits::of(tally.waits),
                debug: waits(&Job::is_debug),
                gang: waits(&Job::is_gang),
                giant: waits(&|job| 4 * job.nodes as usize >= self.record.nodes.len()),
            },
            promises,
            promises_missed,
            promises_missed_no_fault,
            blocks_ratio: self.blocks_ratio(),
            idle_trays: supply.idle_trays(),
            stranded_trays: supply.stranded_trays(),
            repairs: self.repairs().count() as u64,
            repairs_needing_person: self.repairs().filter(|repair| repair.needed_person).count() as u64,
        }
    }

    fn runs(&self) -> impl Iterator<Item = (&Job, &Run)> {
        self.jobs().flat_map(|job| job.runs.iter().map(move |run| (job, run)))
    }

    /// The GPU time in this part of every run.
    fn total(&self, part: impl Fn(&Run) -> (Time, Time)) -> f64 {
        let of_run = |(job, run): (&Job, &Run)| {
            let (from, to) = part(run);
            job.holdings_in(run)
                .map(|held| self.gpu_ms(held.gpus(), from.max(held.from), to.min(held.until)))
                .sum::<f64>()
        };
        self.runs().map(of_run).sum()
    }

    fn lost(&self, kind: LossKind) -> f64 {
        let losses = self.runs().flat_map(|(_, run)| &run.losses).filter(|loss| loss.kind == kind);
        losses.map(|loss| self.gpu_ms(loss.gpus, loss.from, loss.until)).sum()
    }

    /// Made for a time in the period; missed; and missed with no fault to blame.
    fn promises(&self) -> [u64; 3] {
        let mut faults: Vec<Time> = self.record.outages.iter().map(|outage| outage.from).collect();
        faults.sort_unstable();
        let mut counts = [0; 3];
        for job in self.jobs() {
            let mut queued = job.submitted;
            let open = (job.promised, job.left.unwrap_or(self.record.end), self.record.end);
            for (promised, start, end) in job.runs.iter().map(|run| (run.promised, run.start, run.end)).chain([open]) {
                if let Some(promised) = promised.filter(|promised| self.contains(*promised)) {
                    let next_fault = faults.get(faults.partition_point(|fault| *fault < queued));
                    let missed = start > promised;
                    counts[0] += 1;
                    counts[1] += u64::from(missed);
                    counts[2] += u64::from(missed && next_fault.is_none_or(|fault| *fault > promised));
                }
                // The fault that ended an attempt is no excuse for the next.
                queued = end + Span(1);
            }
        }
        counts
    }

    fn blocks_ratio(&self) -> Option<f64> {
        // A block is known by the place of its first node.
        let mut first = BTreeMap::new();
        let nodes = self.record.nodes.iter().enumerate();
        let block_of: Vec<usize> = nodes.map(|(place, node)| *first.entry(&node.block).or_insert(place)).collect();
        let mut last_seen_by = vec![0; block_of.len()];
        let (mut runs, mut sum) = (0u64, 0.0);
        for (job, run) in self.runs().filter(|(job, run)| job.nodes > 2 && self.contains(run.start)) {
            runs += 1;
            let blocks = run.nodes.iter().map(|node| block_of[*node as usize]);
            let used = blocks.filter(|block| std::mem::replace(&mut last_seen_by[*block], runs) != runs).count();
            let size = self.record.block_size.max(1);
            let usable = job.segment.filter(|segment| (1..=size).contains(segment)).map_or(size, |s| size / s * s);
            sum += used as f64 / f64::from(job.nodes.max(run.nodes.len() as u32).div_ceil(usable));
        }
        (runs > 0).then(|| rounded(sum / runs as f64, 3))
    }
}
