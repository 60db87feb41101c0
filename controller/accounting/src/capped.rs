//! How much of what each team waited for was over a cap on GPUs or in a closed partition, and so not owed.
//! The rule is the ledger's own.

use std::collections::BTreeMap;

use rackem_state::{CapTally, Span, Time};

use crate::bins::Bins;
use crate::{Job, Query};

/// Each look goes through every kind of waiting job. Changes that come closer together than this part of the period
/// share one.
const LOOKS: u64 = 5_000;

/// Something that lasts for a while.
#[derive(Clone, Copy)]
enum Spell {
    Waiting,
    /// It waits for its partition to open.
    ShutOut,
    /// On so many GPUs, not counting extras.
    Running(u32),
}

struct Event<'a> {
    at: Time,
    begins: bool,
    job: &'a Job,
    spell: Spell,
}

/// Cuts a wait at the job's closures. Some of the pieces may end before they begin.
fn add_wait(job: &Job, mut from: Time, until: Time, add: &mut impl FnMut(Time, Time, Spell)) {
    for closure in &job.closures {
        add(from, closure.start.min(until), Spell::Waiting);
        add(from.max(closure.start), closure.end.min(until), Spell::ShutOut);
        from = from.max(closure.end);
    }
    add(from, until, Spell::Waiting);
}

/// In order. Jobs of all accounts count, since a user's cap spans them.
fn events<'a>(query: &Query<'a>) -> Vec<Event<'a>> {
    let (record, mut events) = (query.record, Vec::new());
    for job in &record.jobs {
        let mut add = |from: Time, until: Time, spell: Spell| {
            let (from, until) = (from.max(query.since), until.min(query.until));
            let counts = job.is_charged() || matches!(spell, Spell::Running(_));
            if counts && from < until {
                events.push(Event { at: from, begins: true, job, spell });
                events.push(Event { at: until, begins: false, job, spell });
            }
        };
        let mut queued = job.submitted;
        for run in &job.runs {
            add_wait(job, queued, run.start, &mut add);
            for held in job.holdings_in(run) {
                add(held.from, held.until, Spell::Running(if job.is_charged() { held.charged } else { job.gpus }));
            }
            queued = run.end;
        }
        add_wait(job, queued, job.left.unwrap_or(record.end), &mut add);
    }
    events.sort_unstable_by_key(|event| event.at);
    events
}

/// By account, the GPU time between each two of the `hours`.
pub fn by_team<'a>(query: &Query<'a>, hours: &[Time]) -> BTreeMap<&'a str, Vec<f64>> {
    if query.record.caps.is_none() && query.record.jobs.iter().all(|job| job.closures.is_empty()) {
        return BTreeMap::new();
    }
    let config = query.record.caps.clone().unwrap_or_default();
    let least_gap = Span(query.until.since(query.since).0 / LOOKS);
    let (mut tally, mut waiting) = (CapTally::default(), BTreeMap::<&str, u64>::new());
    let mut capped = BTreeMap::<&str, Bins>::new();
    let (mut events, mut now) = (events(query).into_iter().peekable(), query.since);
    while now < query.until {
        while let Some(Event { begins, job, spell, .. }) = events.next_if(|event| event.at <= now) {
            let change: fn(u64, u64) -> u64 = if begins { u64::saturating_add } else { u64::saturating_sub };
            match spell {
                Spell::Running(gpus) => {
                    let account = Some(job.account.as_str()).filter(|account| !account.is_empty());
                    tally.count_running(&job.user, account, gpus.into(), change);
                }
                Spell::Waiting | Spell::ShutOut => {
                    if matches!(spell, Spell::Waiting) {
                        tally.count_waiting(&job.user, &job.account, job.gpus.into(), change);
                    }
                    let gpus = waiting.entry(job.account.as_str()).or_default();
                    *gpus = change(*gpus, job.gpus.into());
                }
            }
        }
        let next = events.peek().map_or(query.until, |event| event.at.max(now + least_gap).min(query.until));
        // Each job's GPUs are known, so none is counted by the node.
        let startable = tally.startable(&config, 0);
        for (&account, &gpus) in &waiting {
            let over = gpus.saturating_sub(startable.get(account).copied().unwrap_or(0));
            if over > 0 {
                capped.entry(account).or_insert_with(|| Bins::new(hours)).add(now, next, over as f64);
            }
        }
        now = next;
    }
    capped.into_iter().map(|(account, bins)| (account, bins.gpu_ms().collect())).collect()
}
