//! A crash beside a sign of trouble on one of the job's nodes is not the job's fault, a few times at most.

use rackem_state::command::Excuse;
use rackem_state::{Attempt, AttemptId, Command, Failure, Job, NodeName, Span};

use super::FEW;
use crate::gangs::View;

/// A job that has been excused a few times within this is taken to cause the signs itself.
const MEMORY: Span = Span::days(1);

/// `signs` are what the nodes that have stopped saw of their fabric, IMEX and GPUs around the end.
pub(crate) fn excuse<'a>(
    view: View,
    job: &Job,
    (id, attempt): (AttemptId, &Attempt),
    mut signs: impl Iterator<Item = (&'a NodeName, &'a String)>,
) -> Option<Command> {
    let (node, sign) = signs.next().filter(|_| attempt.has_crashed() && view.state.at_level(3))?;
    let stops = job.attempts.iter().filter_map(|earlier| earlier.stopped.as_ref());
    let excused = stops.filter(|stopped| stopped.excused && view.now.since(stopped.at) < MEMORY).count();
    let last_lines = attempt.first_failure.as_ref().map(|first| first.last_lines.clone()).unwrap_or_default();
    let failure = Failure { last_lines, ..Failure::of_node(node, sign) };
    (excused < FEW).then_some(Command::Excuse(Excuse { attempt: id, failure }))
}
