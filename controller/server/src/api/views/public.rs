//! Takes what is a job's owner's to see out of the texts that everyone may read.
//!
//! A failure can name a job's program, paths or image, and a node's trouble can quote them. Those texts are stored
//! whole, for owners and operators, and are cut as they are read. So the rows of any release are covered.

use std::borrow::Cow;
use std::sync::Arc;

use rackem_proto::api::Event;
use rackem_state::{Failure, Job, Outcome};

use crate::journal::Kind;

/// The events whose detail says why an attempt ended.
const ENDINGS: [Kind; 4] = [Kind::JobStopping, Kind::JobRequeued, Kind::JobFailed, Kind::JobTimedOut];
/// How the endings that quote no failure begin. One that does begins with its rank or its node.
const PLAIN_ENDINGS: [&str; 5] =
    ["every task succeeded", "cancelled by ", "reached its time limit of ", "preempted for ", "requeued by "];
/// In a node's text, the next `: ` after one of these begins a job's failure, or what a script said of a job.
const BEFORE_QUOTES: [&str; 3] = [" attempt ", "prolog", "epilog"];
/// With these the driver names the process that met an Xid.
const PROCESS_FIELDS: [&str; 2] = ["pid=", "name="];

/// The job with a general cause in place of each failure. Reasons that are made from it are fit for anyone.
pub fn job(job: &Job) -> Cow<'_, Job> {
    if job.attempts.iter().all(|attempt| attempt.first_failure.is_none()) {
        return Cow::Borrowed(job);
    }
    let mut job = job.clone();
    for attempt in &mut job.attempts {
        let Some(Failure { node, rank, exit_code, .. }) = &attempt.first_failure else { continue };
        let cause = match attempt.stopped.as_ref().map(|stopped| stopped.outcome) {
            Some(Outcome::Stalled) => "it made no progress",
            Some(Outcome::Aborted) => "it could not start there",
            Some(Outcome::NodeFailed | Outcome::Requeued) => "the node failed or was drained",
            _ => "it failed",
        };
        let general = Failure { rank: *rank, exit_code: *exit_code, ..Failure::of_node(node, cause) };
        Arc::make_mut(attempt).first_failure = Some(general);
    }
    Cow::Owned(job)
}

/// A node's reason or trouble, up to where it begins to quote something of a job's.
pub fn node_text(text: &str) -> &str {
    let quotes = BEFORE_QUOTES.into_iter().filter_map(|word| {
        let start = text.find(word)?;
        Some(start + text[start..].find(": ")?)
    });
    let processes = PROCESS_FIELDS.into_iter().filter_map(|field| text.find(field));
    match quotes.chain(processes).min() {
        Some(end) => text[..end].trim_end_matches([' ', ',', ':']),
        None => text,
    }
}

fn ending(detail: &str) -> String {
    if detail.is_empty() || PLAIN_ENDINGS.iter().any(|start| detail.starts_with(start)) {
        return detail.into();
    }
    match detail.split_once(": ") {
        Some(("stalled", _)) => "stalled".into(),
        Some((place, _)) => format!("{place}: the attempt failed"),
        None => "the attempt failed".into(),
    }
}

/// The event for someone who is neither an operator nor the owner of its job.
pub fn event(event: Event) -> Event {
    if ENDINGS.iter().any(|kind| kind.word() == event.kind) {
        Event { detail: ending(&event.detail), ..event }
    } else if event.kind.starts_with("node.") {
        Event { detail: node_text(&event.detail).into(), ..event }
    } else {
        event
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The details are as the controllers of feature level 2 stored them.
    #[test]
    fn stored_events_keep_their_place_and_lose_their_quotes() {
        for (kind, stored, shown) in [
            ("job.failed", "rank 3 on r1t01: cannot enter the folder /x: y", "rank 3 on r1t01: the attempt failed"),
            ("job.stopping", "r1t01: the image x was not ready within 5m", "r1t01: the attempt failed"),
            ("job.requeued", "r1t01: cancelled by /x", "r1t01: the attempt failed"),
            ("job.requeued", "stalled: no heartbeat for 5m from rank 1", "stalled"),
            ("job.requeued", "preempted for job 7", "preempted for job 7"),
            ("job.requeued", "", ""),
            ("job.timed_out", "reached its time limit of 1h", "reached its time limit of 1h"),
            ("job.submitted", "train: 2 nodes", "train: 2 nodes"),
            ("node.suspect", "not answering; job 7 attempt 1: cannot open /x", "not answering; job 7 attempt 1"),
            ("node.trouble", "warning: the epilog of job 7 failed: rm: /x", "warning: the epilog of job 7 failed"),
            ("node.repair", "draining, after the prolog keeps failing: /x", "draining, after the prolog keeps failing"),
            ("node.trouble", "fatal: Xid 79 on PCI:0008:01:00: pid=7, name=x, lost", "fatal: Xid 79 on PCI:0008:01:00"),
            ("node.drained", "fan: too loud", "fan: too loud"),
        ] {
            let stored = Event { kind: kind.into(), detail: stored.into(), ..Default::default() };
            assert_eq!(event(stored).detail, shown);
        }
    }
}
