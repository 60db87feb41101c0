//! A job under which one node after another fails, soon after it starts there, is held.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rackem_state::command::{Acquit, Detain};
use rackem_state::{Attempt, Command, Job, JobId, JobState, NodeName, Outcome, Span, State, Time};
use rackem_text::{count, excerpt};
use rackem_topology::hostlist;

use super::FEW;

/// A node that fails later than this after the start is not held against the job.
const SOON: Span = Span::minutes(10);
/// The same, over all of its nodes together. A large gang loses nodes often, and at the usual rate of one in
/// 150 days a node, one in twenty of its attempts lasts less than this.
const SOON_IN_NODE_TIME: Span = Span::days(7);
/// Silence and reboots have many other causes, so they must come this often in a row.
const SILENT_ROUNDS: usize = 5;

/// Jobs that are taken to do the same thing: an array's tasks, or one user's submissions under one name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Family {
    user: String,
    name: String,
}

impl Family {
    fn of(job: &Job) -> Family {
        Family { user: job.user.clone(), name: job.spec.name.clone() }
    }

    fn has(&self, job: &Job) -> bool {
        self.user == job.user && self.name == job.spec.name
    }
}

/// An attempt that lost nodes soon after it started.
struct Loss<'a> {
    job: JobId,
    attempt: &'a Attempt,
    began: Time,
    ended: Time,
}

impl Loss<'_> {
    fn came_soon(&self) -> bool {
        let soon = Span(SOON_IN_NODE_TIME.0 / self.attempt.members.len().max(1) as u64).min(SOON);
        self.ended.since(self.began) < soon
    }

    /// Something else stopped it before it could show whether it does harm.
    fn was_cut_short(&self) -> bool {
        let outcome = self.attempt.stopped.as_ref().map(|stopped| stopped.outcome);
        let is_imposed = matches!(outcome, Some(Outcome::Preempted | Outcome::NodeFailed));
        is_imposed && self.attempt.casualties.is_empty() && self.came_soon()
    }
}

/// The job's last attempts, as far back as each was such a loss.
fn losses(job: &Job) -> impl Iterator<Item = Loss<'_>> {
    let ran = job.attempts.iter().rev().filter_map(|attempt| {
        let (began, ended) = (attempt.committed_at?, attempt.stopped.as_ref()?.at);
        Some(Loss { job: job.id, attempt, began, ended })
    });
    ran.filter(|loss| !loss.was_cut_short()).take_while(|loss| !loss.attempt.casualties.is_empty() && loss.came_soon())
}

/// How many of them came one after another. What strikes all at once is as likely a rack's own fault.
fn rounds<'a>(losses: impl Iterator<Item = &'a Loss<'a>>) -> usize {
    let mut spans = Vec::from_iter(losses.map(|loss| (loss.ended, loss.began)));
    spans.sort_unstable();
    let (mut rounds, mut last_end) = (0, Time(0));
    for (ended, began) in spans {
        if began >= last_end {
            (rounds, last_end) = (rounds + 1, ended);
        }
    }
    rounds
}

fn casualties<'a>(losses: &[Loss<'a>], only_fatal: bool) -> BTreeSet<&'a NodeName> {
    let all = losses.iter().flat_map(|loss| &loss.attempt.casualties);
    all.filter(|casualty| casualty.fatal || !only_fatal).map(|casualty| &casualty.node).collect()
}

fn are_no_accident(losses: &[Loss]) -> bool {
    let fatal = losses.iter().filter(|loss| loss.attempt.casualties.iter().any(|casualty| casualty.fatal));
    let (nodes, fatal_rounds) = (casualties(losses, true).len(), rounds(fatal));
    // Where repairs are quick, a job may go back and forth between two nodes.
    (nodes.min(fatal_rounds) >= 2 && nodes.max(fatal_rounds) >= FEW)
        || (casualties(losses, false).len() >= SILENT_ROUNDS && rounds(losses.iter()) >= SILENT_ROUNDS)
}

/// Holds the jobs of these losses and the `others`, and clears their nodes.
fn verdict(losses: &[Loss], others: impl Iterator<Item = JobId>, who: &str) -> Vec<Command> {
    let nodes = casualties(losses, false);
    let names = excerpt(&hostlist::compress(nodes.iter().copied()), 200);
    let reason = format!(
        "{} failed soon after {who} started there ({names}); `rackem release` lets it try again",
        count(nodes.len(), "node")
    );
    let jobs = BTreeSet::from_iter(losses.iter().map(|loss| loss.job).chain(others));
    let since = losses.iter().map(|loss| loss.began).min().unwrap_or_default();
    vec![
        Command::Detain(Detain { jobs: jobs.into_iter().collect(), reason: Arc::new(reason) }),
        Command::Acquit(Acquit { nodes: nodes.into_iter().cloned().collect(), since }),
    ]
}

#[derive(Default)]
pub(crate) struct Casualties {
    /// The jobs that have lately lost nodes, and when.
    recent: BTreeMap<Family, BTreeMap<JobId, Time>>,
}

impl Casualties {
    pub fn plan(&mut self, state: &State, changed: &[JobId], now: Time) -> Vec<Command> {
        self.recent.retain(|_, jobs| {
            jobs.retain(|_, ended| now.since(*ended) < SOON);
            !jobs.is_empty()
        });
        let (mut commands, mut families) = (Vec::new(), BTreeSet::new());
        for job in changed.iter().filter_map(|id| state.job(*id)) {
            let own = Vec::from_iter(losses(job));
            let Some(last) = own.first() else { continue };
            // A gang's nodes report one by one, and the last may come after the hold.
            if are_no_accident(&own) || job.hold_reason.is_some() {
                commands.extend(verdict(&own, std::iter::empty(), "it"));
            } else if now.since(last.ended) < SOON {
                self.recent.entry(Family::of(job)).or_default().insert(job.id, last.ended);
                families.insert(Family::of(job));
            }
        }
        commands.extend(families.iter().flat_map(|family| self.judge_family(state, family)));
        commands
    }

    /// Each of its arrays by itself, and then all of its jobs together.
    fn judge_family(&self, state: &State, family: &Family) -> Vec<Command> {
        let struck = self.recent.get(family).into_iter().flatten().filter_map(|(id, _)| state.job(*id));
        let struck = Vec::from_iter(struck.map(Arc::as_ref));
        let array_of = |job: &Job| job.task.as_ref().map(|task| task.array);
        for array in BTreeSet::from_iter(struck.iter().filter_map(|job| array_of(job))) {
            let is_task = |job: &Job| array_of(job) == Some(array);
            let own = Vec::from_iter(struck.iter().filter(|job| is_task(job)).flat_map(|job| losses(job)));
            if let Some(commands) = judge_together(state, &own, "tasks of its array", is_task) {
                return commands;
            }
        }
        // A name is often just a program's, so jobs that share no more than that need twice the evidence.
        let all = Vec::from_iter(struck.iter().flat_map(|job| losses(job)));
        if casualties(&all, false).len().max(rounds(all.iter())) < 2 * FEW {
            return Vec::new();
        }
        judge_together(state, &all, "jobs of this name", |job| family.has(job)).unwrap_or_default()
    }
}

/// A sweep of many short jobs meets many failures by chance, so most of its attempts must have been struck.
fn judge_together(state: &State, losses: &[Loss], who: &str, is_member: impl Fn(&Job) -> bool) -> Option<Vec<Command>> {
    let since = losses.iter().map(|loss| loss.began).min().filter(|_| are_no_accident(losses))?;
    let members = || state.jobs().filter(|job| is_member(job));
    let is_since = |attempt: &&Arc<Attempt>| attempt.committed_at.is_some_and(|began| began >= since);
    if members().flat_map(|job| job.attempts.iter().filter(is_since)).count() > 2 * losses.len() {
        return None;
    }
    let waiting = members().filter(|job| job.state == JobState::Pending && job.held_by.is_none());
    Some(verdict(losses, waiting.map(|job| job.id), who))
}
