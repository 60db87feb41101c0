//! Everything that keeps work off a node, or off part of it, and since when.

use rackem_scheduler::Capacity;
use rackem_state::{Clearance, Diagnosis, Hold, Liveness, Node, Phase, Repair, State, Time, TrayResult, Trigger};

use crate::orders::reboot_order;
use crate::repairs::awaits_verdict;

/// How many leftovers of attempts are listed.
const LEFTOVERS: usize = 4;
pub const REVOKED: &str = "its certificate has been revoked";
const NO_WITNESSES: &str = "it cannot reach the witnesses, so if it falls silent its jobs wait for it";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Condition {
    /// A word for programs; the API lists them.
    pub kind: &'static str,
    pub text: String,
    pub since: Option<Time>,
}

fn condition(kind: &'static str, text: impl Into<String>, since: Option<Time>) -> Condition {
    Condition { kind, text: text.into(), since }
}

/// `capacity` says which nodes have left their block's NVLink domain.
pub fn conditions(state: &State, capacity: &Capacity, node: &Node) -> Vec<Condition> {
    let (since, mut all) = (&node.since, Vec::new());
    all.extend((node.liveness != Liveness::Alive).then(|| condition("silent", "not answering", since.silence)));
    all.extend(node.unreported.then(|| condition("unreported", "has not said what it runs since the restore", None)));
    all.extend(node.revoked.then(|| condition("fault", REVOKED, None)));
    all.extend(node.drain.as_ref().map(|reason| condition("drain", reason, since.drain)));
    all.extend(node.reboot.map(|reboot| condition("reboot", rebooting(node, reboot.resumes), since.drain)));
    all.extend(node.troubles.iter().map(|found| trouble(node, found)));
    all.extend(node.repair.as_ref().map(|own| repair(state, node, own)));
    let fault = node.fault.as_ref().filter(|fault| node.troubles.iter().all(|found| found.trouble.message != **fault));
    all.extend(fault.map(|fault| condition("fault", fault, since.fault)));
    let backoff = node.backoff.as_ref().map(|backoff| format!("backing off after {}", backoff.reason));
    all.extend(backoff.map(|text| condition("backoff", text, since.backoff)));
    all.extend(node.exemption.map(|_| condition("no-witnesses", NO_WITNESSES, None)));
    let cut_off = node.inventory.cut_off.as_ref().filter(|_| node.fault.is_none());
    let cut_off = cut_off.map(|why| condition("cut-off", format!("no multi-node work: {why}"), None));
    all.extend(cut_off.or_else(|| stray(capacity, node)));
    all.extend(group_checks(state, node));
    let keepers = state
        .claimants(&node.name)
        .iter()
        .filter_map(|id| state.job(*id))
        .filter(|job| job.kept.is_some() && node.takes_work());
    all.extend(keepers.map(|job| {
        let stopped = job.attempt().and_then(|attempt| attempt.stopped.as_ref());
        condition("kept", format!("kept for the restart of job {}", job.id), stopped.map(|stopped| stopped.at))
    }));
    let leftovers = node.holds.iter().filter(|hold| state.holder(hold).is_none());
    all.extend(leftovers.take(LEFTOVERS).map(|hold| leftover(state, hold)));
    all
}

/// The conditions in one line.
pub fn node_reason(conditions: &[Condition]) -> Option<String> {
    (!conditions.is_empty()).then(|| Vec::from_iter(conditions.iter().map(|one| one.text.as_str())).join("; "))
}

fn group_checks(state: &State, node: &Node) -> Option<Condition> {
    let record = &node.record;
    if let Some(investigation) = record.kept_for.and_then(|id| state.investigation(id)) {
        let text = match (investigation.trigger, investigation.job) {
            (Trigger::Crash, Some(job)) => format!("kept for group checks, after job {job} crashed"),
            (_, Some(job)) => format!("kept for group checks, before job {job} starts"),
            (_, None) => "kept for group checks".into(),
        };
        return Some(condition("group-check", text, Some(investigation.opened_at)));
    }
    if node.holds.iter().any(|hold| hold.attempt.job.is_test() && hold.extra && hold.stopped_at.is_none()) {
        return Some(condition("group-check", "runs a group check, which gives way to any job", None));
    }
    match record.clearance {
        Clearance::Due => Some(condition("group-check", "waits for its group checks", None)),
        Clearance::Probation => Some(condition("group-check", "was found bad, and must pass its group checks", None)),
        Clearance::Convicted if node.repair.is_none() => {
            Some(condition("group-check", "takes no work until it has been repaired", record.tested_at))
        }
        Clearance::Clear | Clearance::Convicted => (record.last_result == Some(TrayResult::SuspectBlock)).then(|| {
            condition("suspect-block", "a group check fails in its block, and no node explains that", record.tested_at)
        }),
    }
}

fn rebooting(node: &Node, resumes: bool) -> String {
    let now = if reboot_order(node).is_some() { "told to reboot" } else { "reboots once it is idle" };
    if resumes { now.into() } else { format!("{now}, and stays drained") }
}

fn trouble(node: &Node, Diagnosis { trouble, since }: &Diagnosis) -> Condition {
    let kind = if trouble.fatal { "fatal" } else { "warning" };
    let waits = if node.repair.is_none() { " (the limits on drains have yet to give it a turn)" } else { "" };
    condition(kind, format!("{kind}: {}{waits}", trouble.message), Some(*since))
}

fn repair(state: &State, node: &Node, Repair { cause, phase, phase_since, note, fatal, .. }: &Repair) -> Condition {
    let (kind, text) = match phase {
        Phase::Draining if node.drain.is_some() => ("repair", "its repair waits until it is resumed".into()),
        Phase::Draining if awaits_verdict(state, node) => {
            ("repair", "its repair waits for its group checks to end".into())
        }
        Phase::Draining if node.holds.is_empty() => ("repair", "waits for its repair to begin".into()),
        Phase::Draining if *fatal => ("repair", "its repair waits for its jobs to stop".into()),
        Phase::Draining => ("repair", "draining for repair as its jobs' leases end".into()),
        Phase::Running => ("repair", "being repaired".into()),
        Phase::Checking => ("repair", "resumed, and checking itself".into()),
        Phase::NeedsPerson => ("needs-person", format!("needs a person: {note}")),
        Phase::Quarantined => ("quarantined", format!("kept out until it is resumed: {note}")),
    };
    let text = if node.troubles.is_empty() { format!("{text} (after {cause})") } else { text };
    condition(kind, text, Some(*phase_since))
}

fn stray(capacity: &Capacity, node: &Node) -> Option<Condition> {
    let (block, theirs) = capacity.stray(&node.name)?;
    let name = |node: &Node| match &node.inventory.fabric {
        Some(fabric) => format!("the NVLink domain {}", fabric.name()),
        None => "no NVLink domain".into(),
    };
    let text = format!("no multi-node work: it reports {}, and block {block} mostly {}", name(node), name(theirs));
    let since = [node, theirs].map(|node| node.since.moved.unwrap_or(node.joined_at)).into_iter().max();
    Some(condition("domain", text, since.filter(|since| since.0 > 0)))
}

fn leftover(state: &State, hold: &Hold) -> Condition {
    let id = hold.attempt;
    let text = match hold.adopted {
        true => format!("{id} began after the restored backup was taken, and keeps what it has until it ends"),
        false if id.job.is_test() => "the end of a group check is unconfirmed, so its resources are withheld".into(),
        false => {
            format!("the end of {id} is unconfirmed, so its resources and channel {} are withheld", hold.channel.0)
        }
    };
    let stopped = state.job(id.job).and_then(|job| job.attempt_numbered(id.number)?.stopped.as_ref());
    condition("leftover", text, stopped.map(|stopped| stopped.at))
}
