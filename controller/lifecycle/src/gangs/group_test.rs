//! Takes the gang of a group check from its allocation to its result. No rule of blame applies to it.

use rackem_state::command::{Commit, EndTest};
use rackem_state::{Command, Failure, Figure, Liveness, Span, TestResult, Time};

use super::Gatherings;
use super::advance::Gang;
use super::view::first_failure;
use crate::{Blame, Progress};

/// The status with which a check says that it could not test.
const COULD_NOT_TEST: u32 = 75;
/// After a task has failed, the others get this long to say that they could not test.
const LAST_WORDS: Span = Span::secs(3);

fn describe(failure: &Failure) -> String {
    match failure.last_lines.lines().last() {
        Some(line) => format!("{failure}: {line}"),
        None => failure.to_string(),
    }
}

impl Gang<'_> {
    /// Gives the next deadline.
    pub(super) fn advance_test(&self, gatherings: &mut Gatherings, commands: &mut Vec<Command>) -> Option<Time> {
        let Gang { view, job, id, attempt, .. } = *self;
        let progress = Vec::from_iter(attempt.members.iter().map(|member| view.progress_of(id, member)));
        let all = |is_so: fn(&Progress) -> bool| progress.iter().all(|own| own.is_some_and(is_so));
        let known = || progress.iter().flatten().copied();
        let has_run = attempt.committed_at.is_some();
        if !has_run && all(|own| own.prepared && own.failure.is_none()) {
            let master_port = known().next().map_or(0, |first| first.master_port);
            commands.push(Command::Commit(Commit { attempt: id, master_port, ports: Vec::new() }));
            return None;
        }
        let mut end = |result, figure, note| {
            commands.push(Command::EndTest(EndTest { gang: job.id, result, figure, note }));
            None
        };
        let mut failures = known().filter_map(|own| own.failure.as_ref());
        let excuse =
            failures.find(|own| !has_run || own.blame != Blame::Job || own.failure.exit_code == Some(COULD_NOT_TEST));
        if let Some(excuse) = excuse {
            return end(TestResult::Untested, None, describe(&excuse.failure));
        }
        if let Some(first) = first_failure(known()) {
            let until = *gatherings.entry(None).or_insert(view.now) + LAST_WORDS;
            if view.now < until && !all(|own| own.succeeded || own.failure.is_some()) {
                return Some(until);
            }
            return end(TestResult::Failed, None, describe(&first.failure));
        }
        if has_run && all(|own| own.succeeded) {
            let lowest = known().filter_map(|own| own.figure).map(Figure::value).reduce(f64::min);
            return end(TestResult::Passed, lowest.and_then(Figure::new), String::new());
        }

        let timeout = job.spec.time_limit.unwrap_or_default();
        let deadline = attempt.deadline(timeout).unwrap_or(attempt.allocated_at + view.state.policy().start_timeout);
        if view.now < deadline {
            return Some(deadline);
        }
        let mut nodes = attempt.members.iter().filter_map(|member| view.state.node(&member.node));
        if nodes.clone().any(|node| node.liveness != Liveness::Alive) {
            return end(TestResult::Untested, None, "a node fell silent".into());
        }
        // A new leader has yet to hear how far they are.
        if nodes.any(|node| view.report(&node.name).is_none()) {
            return None;
        }
        match all(|own| own.started) {
            true => end(TestResult::Failed, None, format!("it did not end within {timeout}")),
            false => end(TestResult::Untested, None, "it did not start in time".into()),
        }
    }
}
