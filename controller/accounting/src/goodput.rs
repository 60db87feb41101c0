//! Goodput: how much of jobs' GPU time since their first starts was productive, and what cost the rest.

use std::io::{self, Write};

use rackem_state::{Span, Time};
use serde::Serialize;

use crate::bins::Bins;
use crate::{Cause, Job, LossKind, Query, Record, Run, Split, gpu_hours, percent, rounded};

/// Of the jobs whose progress is known. A job that waits counts for the GPUs that it waits for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Goodput {
    /// Productive time over all but the queued.
    pub ratio: Option<f64>,
    /// The part of the GPU time held that these jobs held.
    pub covered_pct: Option<f64>,
    /// Before their first starts.
    pub queued_gpu_hours: f64,
    pub starting_gpu_hours: f64,
    pub productive_gpu_hours: f64,
    pub redone_gpu_hours: f64,
    /// Stopping, waiting to run again, and getting back to work.
    pub recovering_gpu_hours: f64,
    /// These four divide the redone and recovering time by its cause.
    pub lost_to_faults_gpu_hours: f64,
    pub lost_to_preemptions_gpu_hours: f64,
    pub lost_to_failures_gpu_hours: f64,
    pub lost_to_other_gpu_hours: f64,
}

/// What GPU time is added up under. Productive time is what the losses leave of [`Counter::SinceStart`].
#[derive(Debug, Clone, Copy)]
enum Counter {
    Queued,
    SinceStart,
    Held,
    Starting,
    Redone,
    Recovering,
    Faults,
    Preemptions,
    Failures,
    Other,
}

const COUNTERS: usize = Counter::Other as usize + 1;

/// In GPU-milliseconds, for each [`Counter`].
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Totals([f64; COUNTERS]);

impl Totals {
    pub fn add(&mut self, query: &Query, job: &Job) {
        let mut add = |counter: Counter, from: Time, until: Time, gpus: f64| {
            self.0[counter as usize] += gpus * query.gpu_ms(1, from, until);
        };
        Timeline { job, add: &mut add }.walk(query.record.end);
    }

    /// For each stretch between these edges.
    pub fn by_time(query: &Query, edges: &[Time]) -> Vec<Totals> {
        let mut bins = [(); COUNTERS].map(|()| Bins::new(edges));
        let mut add =
            |counter: Counter, from: Time, until: Time, gpus: f64| bins[counter as usize].add(from, until, gpus);
        query.jobs().for_each(|job| Timeline { job, add: &mut add }.walk(query.record.end));
        let mut stretches = vec![Totals::default(); edges.len() - 1];
        for (counter, bins) in bins.iter().enumerate() {
            stretches.iter_mut().zip(bins.gpu_ms()).for_each(|(totals, gpu_ms)| totals.0[counter] = gpu_ms);
        }
        stretches
    }

    /// `held` is by all jobs, known or not. `None` unless some known job had started.
    pub fn goodput(&self, held: f64) -> Option<Goodput> {
        Some(self.figures(held)).filter(|goodput| goodput.ratio.is_some())
    }

    fn figures(&self, held: f64) -> Goodput {
        let total = |counter: Counter| self.0[counter as usize];
        let hours = |counter: Counter| gpu_hours(total(counter));
        let since_start = total(Counter::SinceStart);
        let lost = total(Counter::Starting) + total(Counter::Redone) + total(Counter::Recovering);
        let productive = (since_start - lost).max(0.0);
        Goodput {
            ratio: (since_start > 0.0).then(|| rounded(productive / since_start, 4)),
            covered_pct: percent(total(Counter::Held), held),
            queued_gpu_hours: hours(Counter::Queued),
            starting_gpu_hours: hours(Counter::Starting),
            productive_gpu_hours: gpu_hours(productive),
            redone_gpu_hours: hours(Counter::Redone),
            recovering_gpu_hours: hours(Counter::Recovering),
            lost_to_faults_gpu_hours: hours(Counter::Faults),
            lost_to_preemptions_gpu_hours: hours(Counter::Preemptions),
            lost_to_failures_gpu_hours: hours(Counter::Failures),
            lost_to_other_gpu_hours: hours(Counter::Other),
        }
    }
}

/// Tells `add` of each stretch of one job's life: its counter, its two ends, and its GPUs.
struct Timeline<'a> {
    job: &'a Job,
    add: &'a mut dyn FnMut(Counter, Time, Time, f64),
}

impl Timeline<'_> {
    fn walk(&mut self, end: Time) {
        let job = self.job;
        if !job.runs.is_empty() && job.runs.iter().all(|run| run.split.is_none()) {
            return;
        }
        let left = job.left.unwrap_or(end);
        (self.add)(Counter::Queued, job.submitted, job.runs.first().map_or(left, |run| run.start), job.gpus.into());
        let mut start_cause = Cause::Start;
        let next_starts = job.runs.iter().skip(1).map(|run| run.start).chain([left]);
        for (run, next_start) in job.runs.iter().zip(next_starts) {
            self.split(run, start_cause);
            start_cause = run.end_cause();
            self.wait(start_cause, run.end, next_start, job.gpus);
        }
    }

    fn split(&mut self, run: &Run, start_cause: Cause) {
        let (job, end_cause) = (self.job, run.end_cause());
        let known_until = match run.split {
            Some(Split::InOrder { before_work, working, redone, recovering }) => {
                run.start + before_work + working + redone + recovering
            }
            Some(Split::ByLosses) | None => run.end,
        };
        for held in job.holdings_in(run) {
            (self.add)(Counter::SinceStart, held.from, held.until.min(known_until), held.gpus().into());
            (self.add)(Counter::Held, held.from, held.until, held.gpus().into());
        }
        match run.split {
            // Its job's other runs tell of their progress, so this one made none.
            None => {
                let cause = run.cause.map_or(start_cause, Cause::from);
                self.lose_all(run, Counter::Recovering, cause, run.start, run.end);
            }
            Some(Split::InOrder { before_work, working, redone, .. }) => {
                let works_from = run.start + before_work;
                let saved = works_from + working;
                self.lose_all(run, Counter::Recovering, start_cause, run.start, works_from);
                let share = |span: Span| span.0 as f64 / working.0.max(1) as f64;
                for setback in &run.setbacks {
                    let cause = Cause::from(setback.cause);
                    self.lose_share(run, Counter::Redone, cause, works_from, saved, share(setback.redone));
                    self.lose_share(run, Counter::Recovering, cause, works_from, saved, share(setback.recovering));
                }
                // Unless it was stopped, only a stall costs it time after its last step.
                let cause = run.cause.map_or(Cause::Failure, Cause::from);
                self.lose_all(run, Counter::Redone, cause, saved, saved + redone);
                self.lose_all(run, Counter::Recovering, cause, saved + redone, known_until);
            }
            Some(Split::ByLosses) => {
                for loss in &run.losses {
                    let counter = if loss.kind == LossKind::Undone { Counter::Redone } else { Counter::Recovering };
                    self.lose(counter, loss.cause, loss.from, loss.until, loss.gpus.into());
                }
                self.lose_all(run, Counter::Recovering, end_cause, run.stop, run.end);
                // A segment that waits for a tray does not hold it.
                for held in job.holdings_in(run) {
                    self.wait(Cause::Fault, held.from, held.until.min(run.stop), job.gpus.saturating_sub(held.gpus()));
                }
            }
        }
    }

    /// The job lacked these GPUs.
    fn wait(&mut self, cause: Cause, from: Time, until: Time, gpus: u32) {
        (self.add)(Counter::SinceStart, from, until, gpus.into());
        self.lose(Counter::Recovering, cause, from, until, gpus.into());
    }

    /// On all that the run held.
    fn lose_all(&mut self, run: &Run, counter: Counter, cause: Cause, from: Time, until: Time) {
        self.lose_share(run, counter, cause, from, until, 1.0);
    }

    /// `share` is from 0 to 1.
    fn lose_share(&mut self, run: &Run, counter: Counter, cause: Cause, from: Time, until: Time, share: f64) {
        let job = self.job;
        for held in job.holdings_in(run) {
            self.lose(counter, cause, from.max(held.from), until.min(held.until), share * f64::from(held.gpus()));
        }
    }

    fn lose(&mut self, counter: Counter, cause: Cause, from: Time, until: Time, gpus: f64) {
        let of_cause = match cause {
            Cause::Start => return (self.add)(Counter::Starting, from, until, gpus),
            Cause::Fault => Counter::Faults,
            Cause::Preemption => Counter::Preemptions,
            Cause::Failure => Counter::Failures,
            Cause::Other => Counter::Other,
        };
        (self.add)(counter, from, until, gpus);
        (self.add)(of_cause, from, until, gpus);
    }
}

/// A name in CSV, and its figure.
type Column = (&'static str, fn(&Goodput) -> f64);

const COLUMNS: [Column; 9] = [
    ("queued_gpu_hours", |of| of.queued_gpu_hours),
    ("starting_gpu_hours", |of| of.starting_gpu_hours),
    ("productive_gpu_hours", |of| of.productive_gpu_hours),
    ("redone_gpu_hours", |of| of.redone_gpu_hours),
    ("recovering_gpu_hours", |of| of.recovering_gpu_hours),
    ("lost_to_faults_gpu_hours", |of| of.lost_to_faults_gpu_hours),
    ("lost_to_preemptions_gpu_hours", |of| of.lost_to_preemptions_gpu_hours),
    ("lost_to_failures_gpu_hours", |of| of.lost_to_failures_gpu_hours),
    ("lost_to_other_gpu_hours", |of| of.lost_to_other_gpu_hours),
];

/// CSV with a row for each job, over the whole record. One that never started has no ratio.
pub fn write_goodput(record: &Record, out: &mut dyn Write) -> io::Result<()> {
    let query = Query::new(record, Time(0), record.end);
    writeln!(out, "job,gpus,goodput_ratio,{}", COLUMNS.map(|(name, _)| name).join(","))?;
    for job in &record.jobs {
        let mut totals = Totals::default();
        totals.add(&query, job);
        let goodput = totals.figures(0.0);
        let ratio = goodput.ratio.map(|ratio| ratio.to_string()).unwrap_or_default();
        let hours = COLUMNS.map(|(_, figure)| figure(&goodput).to_string());
        writeln!(out, "{},{},{ratio},{}", job.id, job.gpus, hours.join(","))?;
    }
    Ok(())
}
