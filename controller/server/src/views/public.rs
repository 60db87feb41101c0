//! Takes what is a job's owner's to see out of the texts that everyone may read.
//!
//! A failure can name a job's program, paths or image, and a node's trouble can quote them. Those texts are stored
//! whole, for owners and operators, and are cut as they are read. So the rows of any release are covered.
//! A node's trouble becomes the failure of every job that it stops, so it is cut there too, even for their owners.

use std::borrow::Cow;
use std::sync::Arc;

use rackem_proto::api::Event;
use rackem_state::{Failure, Job, Outcome, SliceOutage};

use rackem_store::journal::Kind;

/// The events whose detail says why an attempt ended.
const ENDINGS: [Kind; 4] = [Kind::JobStopping, Kind::JobRequeued, Kind::JobFailed, Kind::JobTimedOut];
/// How the endings that quote no failure begin. One that does begins with its rank or its node.
const PLAIN_ENDINGS: [&str; 6] = [
    "every task succeeded",
    "cancelled by ",
    "reached its time limit of ",
    "preempted for ",
    "preempted to grow ",
    "requeued by ",
];
/// In a node's text, a job's failure or what a script said of a job comes after one of these. `#` is a number.
const BEFORE_QUOTES: [&str; 4] =
    ["job # attempt #: ", OWN_PROLOG, "the prolog keeps failing: ", "the epilog of job # failed: "];
/// How an attempt's failure begins if the prolog failed for that very attempt.
const OWN_PROLOG: &str = "the prolog failed: ";
/// How it begins if it quotes an operator's reason.
const DRAINED: &str = "the node was drained (";
/// With these the driver names the process that met an Xid.
const PROCESS_FIELDS: [&str; 2] = ["pid=", "name="];

/// The job with some of its failures replaced. `cut` is given the outcome of what each has stopped.
fn with_failures(job: &Job, cut: impl Fn(&Failure, Option<Outcome>) -> Option<Failure>) -> Cow<'_, Job> {
    let mut shown = Cow::Borrowed(job);
    for (place, attempt) in job.attempts.iter().enumerate() {
        let outcome = attempt.stopped.as_ref().map(|stopped| stopped.outcome);
        if let Some(general) = attempt.first_failure.as_ref().and_then(|failure| cut(failure, outcome)) {
            Arc::make_mut(&mut shown.to_mut().attempts[place]).first_failure = Some(general);
        }
        for (index, slice) in attempt.slices.list.iter().enumerate() {
            if let Some(general) = slice.failure.as_ref().and_then(|failure| cut(failure, slice.outcome())) {
                let slices = &mut Arc::make_mut(&mut shown.to_mut().attempts[place]).slices;
                Arc::make_mut(&mut slices.list[index]).failure = Some(general);
            }
        }
    }
    shown
}

/// The job with a general cause in place of each failure. Reasons that are made from it are fit for anyone.
pub fn job(job: &Job) -> Cow<'_, Job> {
    with_failures(job, |failure, outcome| {
        let cause = match outcome {
            Some(Outcome::Stalled) => "it made no progress",
            Some(Outcome::Aborted) => "it could not start there",
            Some(Outcome::NodeFailed) if failure.message.contains(SliceOutage::AFTER_CRASH) => {
                "it failed soon after the job lost a node"
            }
            Some(Outcome::NodeFailed | Outcome::Requeued) => "the node failed or was drained",
            _ => "it failed (only its owner is shown the cause)",
        };
        Some(Failure { message: cause.into(), last_lines: String::new(), ..failure.clone() })
    })
}

/// The job for an owner who is no operator.
pub fn own_job(job: &Job) -> Cow<'_, Job> {
    with_failures(job, |failure, _| {
        // What a job does wrong itself has a rank or an exit code.
        let is_of_node = failure.rank.is_none() && failure.exit_code.is_none();
        let message = own_crash(if is_of_node { own_message(&failure.message) } else { &failure.message });
        (message != failure.message).then(|| Failure { message: message.into(), ..failure.clone() })
    })
}

/// What a job's owner may read of a failure that its node may have caused.
fn own_message(message: &str) -> &str {
    if message.starts_with(OWN_PROLOG) || message.starts_with(DRAINED) { message } else { node_text(message) }
}

/// What a job's owner may read of its own crash, which may end with the trouble of a node that the job had lost.
fn own_crash(message: &str) -> &str {
    let outage = message.split_once(SliceOutage::AFTER_CRASH).map(|(_, outage)| outage);
    let Some((_, trouble)) = outage.and_then(|outage| outage.split_once(": ")) else { return message };
    &message[..message.len() - trouble.len() + own_message(trouble).len()]
}

/// A node's reason or trouble, up to where it begins to quote something of a job's.
pub fn node_text(text: &str) -> &str {
    let quotes = BEFORE_QUOTES.into_iter().filter_map(|phrase| end_of(phrase, text));
    let fields = PROCESS_FIELDS.into_iter().flat_map(|field| text.match_indices(field)).map(|(start, _)| start);
    let processes = fields.filter(|start| !text[..*start].ends_with(char::is_alphanumeric));
    match quotes.chain(processes).min() {
        Some(end) => text[..end].trim_end_matches([' ', ',', ':']),
        None => text,
    }
}

/// Where the phrase first ends in the text. A `#` in it stands for a number.
fn end_of(phrase: &str, text: &str) -> Option<usize> {
    let mut words = phrase.split('#');
    let first = words.next()?;
    text.match_indices(first).find_map(|(start, _)| {
        let mut rest = &text[start + first.len()..];
        for word in words.clone() {
            rest = rest.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix(word)?;
        }
        Some(text.len() - rest.len())
    })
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

/// The event for its job's owner, who is no operator.
pub fn own_event(event: Event) -> Event {
    let is_ending = ENDINGS.iter().any(|kind| kind.word() == event.kind);
    match event.detail.split_once(": ") {
        Some((place, message)) if is_ending && !place.starts_with("rank ") => {
            Event { detail: format!("{place}: {}", own_message(message)), ..event }
        }
        _ if is_ending => Event { detail: own_crash(&event.detail).into(), ..event },
        _ => event,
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
            ("job.requeued", "preempted to grow to 8 nodes", "preempted to grow to 8 nodes"),
            ("job.requeued", "", ""),
            ("job.timed_out", "reached its time limit of 1h", "reached its time limit of 1h"),
            ("job.submitted", "train: 2 nodes", "train: 2 nodes"),
            ("node.suspect", "not answering; job 7 attempt 1: cannot open /x", "not answering; job 7 attempt 1"),
            ("node.trouble", "warning: the epilog of job 7 failed: rm: /x", "warning: the epilog of job 7 failed"),
            ("node.repair", "draining, after the prolog keeps failing: /x", "draining, after the prolog keeps failing"),
            ("node.trouble", "fatal: Xid 79 on PCI:0008:01:00: pid=7, name=x, lost", "fatal: Xid 79 on PCI:0008:01:00"),
            ("node.drained", "fan: too loud", "fan: too loud"),
            ("node.drained", "wrong hostname=a", "wrong hostname=a"),
            ("node.drained", "prolog update: second attempt today: ada", "prolog update: second attempt today: ada"),
        ] {
            let stored = Event { kind: kind.into(), detail: stored.into(), ..Default::default() };
            assert_eq!(event(stored).detail, shown);
        }
    }

    #[test]
    fn an_owner_reads_their_own_errors_and_nothing_of_other_jobs() {
        let shown = |detail: &str| {
            own_event(Event { kind: "job.requeued".into(), detail: detail.into(), ..Default::default() }).detail
        };
        for (stored, cut) in [
            ("r1t01: Xid 79 on PCI:0008:01:00: pid=7, name=x, lost", "r1t01: Xid 79 on PCI:0008:01:00"),
            ("r1t01: the epilog of job 7 failed: rm: /x", "r1t01: the epilog of job 7 failed"),
            ("rank 0 on a: died, soon after b failed: Xid 79: pid=7", "rank 0 on a: died, soon after b failed: Xid 79"),
            ("r1t01: the prolog keeps failing: /x", "r1t01: the prolog keeps failing"),
        ] {
            assert_eq!(shown(stored), cut);
        }
        for whole in [
            "r1t01: the prolog failed: no quota for name=x",
            "r1t01: the node was drained (name=x)",
            "r1t01: cannot enter the folder /prolog: no such folder",
            "rank 3 on r1t01: cannot run /name=x: no such file",
        ] {
            assert_eq!(shown(whole), whole);
        }
    }
}
