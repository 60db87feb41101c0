//! When crashes call for a test of their trays, and what becomes of a tray that is found bad.
//!
//! Crashes alone only order a test. The one exception is a lemon, on which the jobs of several users keep failing first.

use std::collections::BTreeSet;
use std::sync::Arc;

use rackem_state::command::{Conviction, Investigate};
use rackem_state::{
    Attempt, Command, Failure, Investigation, Job, JobState, Node, NodeName, Outcome, Slice, Span, State, Time,
    Trigger, Trouble, limits,
};
use rackem_text::count;

use super::FEW;
use super::allowance::most_nodes;
use crate::Report;

/// A lemon has had this many jobs fail on it first, with none completing between them.
const LEMON_JOBS: usize = 2 * FEW;
/// Of the jobs that finished last, so many are searched for one that has completed.
const JOBS_SEARCHED: usize = 200;
/// A slice that runs for this long between its crashes loses less by them than its whole job would by the tests.
const LONG_RUN: Span = Span::days(1);

/// For a job whose last nodes are being released, and whose crash nothing has excused. The same plan has `opened` so many
/// for its user, which the state does not show yet.
pub(crate) fn investigate_crash(state: &State, job: &Job, opened: usize, now: Time) -> Option<Command> {
    if !may_wait_for_tests(state, job) || !job.has_unexplained_crash() {
        return None;
    }
    let attempt = job.attempt().filter(|attempt| attempt.ended_at.is_none())?;
    let trays = trays_of(attempt);
    let earlier = job.attempts.iter().rev().skip(1).find(|earlier| earlier.committed_at.is_some());
    let is_repeated = earlier.is_some_and(|earlier| earlier.has_crashed())
        || attempt.slices.list.iter().any(|slice| has_crashed_again(job, slice));
    let is_due = trays.len() > 1 && (is_repeated || is_last_try(job)) && !has_cried_wolf(state, &job.user, opened, now);
    is_due.then(|| {
        Command::Investigate(Investigate { trigger: Trigger::Crash, trays: Vec::from_iter(trays), job: Some(job.id) })
    })
}

/// For a slice whose nodes have all stopped with no sign of trouble: the crash for which its whole attempt is to stop,
/// if [`investigate_crash`] would then have its trays tested. By itself it would only start on the same trays again.
pub(crate) fn crash_to_test<'a>(state: &State, job: &Job, slice: &'a Slice, now: Time) -> Option<&'a Failure> {
    let first = slice.first_crash.as_ref().or(slice.failure.as_ref())?;
    let is_due = may_wait_for_tests(state, job)
        && job.spec.first_step.kind.is_none()
        && job.spec.retry.covers(Outcome::Failed, first.exit_code)
        && !first.out_of_memory
        && has_crashed_again(job, slice)
        && !has_cried_wolf(state, &job.user, 0, now)
        && trays_of(job.attempt()?).len() > 1;
    is_due.then_some(first)
}

fn may_wait_for_tests(state: &State, job: &Job) -> bool {
    !state.config().group_checks.is_empty() && job.spec.requeue && job.cancelled_by.is_none() && !job.awaits_checks()
}

fn trays_of(attempt: &Attempt) -> BTreeSet<NodeName> {
    attempt.members.iter().filter(|one| !one.vacant).map(|one| one.node.clone()).collect()
}

/// A slice starts again only after a crash or a node's loss. With no loss near that start or since, both of its stops
/// are crashes that nothing explains.
fn has_crashed_again(job: &Job, slice: &Slice) -> bool {
    let (Some(began), Some(stopped)) = (slice.committed_at, &slice.stopped) else { return false };
    !slice.extra
        && slice.starts > 1
        && stopped.outcome == Outcome::Failed
        && stopped.at.since(began) < LONG_RUN
        && job.outage_before(began).is_none()
}

/// Such a job cannot wait for a second crash.
fn is_last_try(job: &Job) -> bool {
    let retry = job.spec.retry;
    let outcome = job.attempt().and_then(|attempt| Some((attempt.stopped.as_ref()?.outcome, attempt.exit_code)));
    let is_retried = outcome.is_some_and(|(outcome, status)| retry.covers(outcome, status));
    !is_retried || retry.max_attempts.is_some_and(|most| job.strikes.all + 1 >= most)
}

/// Whether the user's crashes have lately kept enough trays from work for nothing.
fn has_cried_wolf(state: &State, user: &str, opened: usize, now: Time) -> bool {
    let own = state.investigations().filter(|one| one.trigger == Trigger::Crash && one.user.as_deref() == Some(user));
    let has_found_any =
        |one: &Investigation| one.searches.iter().flat_map(|own| &own.finding).any(|own| !own.bad.is_empty());
    own.filter(|one| is_recent(one, now) && !has_found_any(one)).count() + opened >= FEW
}

fn is_recent(investigation: &Investigation, now: Time) -> bool {
    investigation.ended_at.is_none_or(|ended| now.since(ended) < limits::INVESTIGATION_MEMORY)
}

/// The jobs that have crashed on it since it last passed.
fn fresh_crashes(node: &Node, now: Time) -> usize {
    node.record.recent_crashes(now).filter(|crash| Some(crash.at) > node.record.passed_at).count()
}

/// Of these idle nodes, those whose records call for a test, as many as may be kept from work at once.
pub(crate) fn accused<'a>(state: &State, idle: impl Iterator<Item = &'a Node>, now: Time) -> Vec<NodeName> {
    let past = state.investigations().filter(|one| one.trigger == Trigger::Record && is_recent(one, now));
    let past = Vec::from_iter(past);
    let was_tested = |node: &Node| past.iter().any(|one| one.trays.binary_search(&node.name).is_ok());
    let is_accused = |node: &&Node| {
        (fresh_crashes(node, now) >= FEW && !was_tested(node)) || lemon_record(state, node, now).is_some()
    };
    let mut nodes = Vec::from_iter(idle.filter(|node| node.conviction().is_none()).filter(is_accused));
    nodes.sort_by_key(|node| std::cmp::Reverse((row(node, now), fresh_crashes(node, now))));
    nodes.into_iter().take(most_nodes(state)).map(|node| node.name.clone()).collect()
}

fn row(node: &Node, now: Time) -> usize {
    node.record.recent_crashes(now).filter(|crash| crash.in_row).count()
}

/// What makes it a lemon, if it is one: it stands out, and other trays complete their jobs meanwhile.
fn lemon_record(state: &State, node: &Node, now: Time) -> Option<String> {
    let jobs = Some(row(node, now)).filter(|jobs| *jobs >= LEMON_JOBS)?;
    let crashes = node.record.recent_crashes(now).filter(|crash| crash.in_row);
    let users = BTreeSet::from_iter(crashes.clone().map(|crash| &crash.user)).len();
    let since = crashes.map(|crash| crash.at).min().filter(|_| users >= FEW)?;
    let has_completed = |job: &Job| job.state == JobState::Completed && job.ended.is_some_and(|ended| ended.at > since);
    let others_work = state.finished_jobs().rev().take(JOBS_SEARCHED).any(|job| has_completed(job));
    let stands_out = || state.nodes().filter(|other| row(other, now) >= FEW).take(FEW).count() < FEW;
    (others_work && stands_out()).then(|| {
        format!("{} of {} have failed here first, one after another", count(jobs, "job"), count(users, "user"))
    })
}

/// By the searches that have ended. Only so many trays are out at once; the rest wait for their turn to drain.
pub(crate) fn convictions(state: &State, investigation: &Investigation, now: Time) -> Vec<Conviction> {
    let mut guilty: Vec<(&Arc<Node>, String)> = Vec::new();
    for search in &investigation.searches {
        let bad = search.finding.iter().flat_map(|finding| &finding.bad).filter_map(|name| state.node(name));
        guilty.extend(
            bad.map(|node| (node, format!("it fails the group check {} where other nodes pass", search.check))),
        );
    }
    if investigation.trigger == Trigger::Record {
        let is_new = |name: &&NodeName| guilty.iter().all(|(node, _)| node.name != **name);
        let others = investigation.trays.iter().filter(is_new).filter_map(|name| state.node(name));
        let lemons = Vec::from_iter(others.filter_map(|node| Some((node, lemon_record(state, node, now)?))));
        guilty.extend(lemons);
    }
    if guilty.is_empty() {
        return Vec::new();
    }
    let barred = state.nodes().filter(|node| node.record.clearance.is_barred()).count();
    let mut room = most_nodes(state).saturating_sub(barred);
    let mut convictions = Vec::new();
    for (node, message) in guilty {
        let is_out = node.record.clearance.is_barred();
        let at_once = is_out || room > 0;
        room = room.saturating_sub(usize::from(!is_out));
        convictions.push(Conviction { node: node.name.clone(), message, at_once });
    }
    convictions
}

/// The node knows nothing of its conviction. It stands until a repair succeeds, as an Xid does.
pub(crate) fn standing_conviction<'a>(node: &'a Node, report: &Report) -> Option<&'a Trouble> {
    let repair = node.repair.as_ref().zip(report.repaired.as_ref());
    let is_repaired = repair.is_some_and(|(repair, done)| done.order == repair.order && done.failure.is_none());
    node.conviction().filter(|_| !is_repaired)
}
