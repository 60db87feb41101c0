//! Ends the sessions and steps whose callers have not come to this leader.
//!
//! A caller that comes and then goes is its relay's business. This is for those that went under an earlier leader,
//! or before their jobs started. No absence is stored, so each leader gives every caller all of `lost_timeout`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use rackem_state::command::{Action, ControlJob, JobAction, Stop};
use rackem_state::{
    AttemptId, Caller, Command, Failure, Job, JobId, JobState, Kind, Liveness, Node, Outcome, Role, State,
};
use tokio::time::sleep;

use super::callers::Presence;
use super::supervisors::Supervisors;
use crate::controller::Controller;
use crate::leader::Office;

/// Absences are counted in ticks and not read off a clock, so that a controller that hangs counts none of that time.
pub const TICK: Duration = Duration::from_secs(1);
/// How many sessions are ended, or attempts asked for their steps, at a time.
const AT_ONCE: usize = 64;
/// Between tries to ask an attempt for its steps.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// Who cancels a session that has not started. No user's name has a space.
const CANCELLER: &str = "the session timeout";
pub const CALLER_GONE: &str = "the command that asked for it has gone";

pub fn is_session(job: &Job) -> bool {
    job.spec.first_step.kind == Some(Kind::Session)
}

/// Whether a caller's silence is its own. While the leader cannot hear the job's first node either, or for a job
/// with no nodes any node, it may be the leader that is cut off.
pub fn silence_counts(state: &State, job: JobId) -> bool {
    let is_alive = |node: &Arc<Node>| node.liveness == Liveness::Alive;
    let first = state.job(job).and_then(|job| job.live_attempt()?.1.members.first());
    match first {
        Some(member) => state.node(&member.node).is_none_or(is_alive),
        None => state.nodes().any(is_alive),
    }
}

/// For how long each caller has been missed.
struct Absences {
    seen: Arc<State>,
    /// Every unfinished session.
    sessions: BTreeMap<JobId, Duration>,
    /// The attempts that began under an earlier leader, until their steps have been checked.
    inherited: BTreeMap<AttemptId, Duration>,
}

#[derive(Default)]
struct Overdue {
    sessions: Vec<Arc<Job>>,
    inherited: Vec<AttemptId>,
}

impl Absences {
    fn new(state: Arc<State>) -> Absences {
        let sessions = state.jobs().filter(|job| is_session(job) && !job.state.is_finished());
        let attempts = state.nodes().flat_map(|node| &node.holds).map(|hold| hold.attempt);
        Absences {
            sessions: sessions.map(|job| (job.id, Duration::ZERO)).collect(),
            inherited: attempts.map(|id| (id, Duration::ZERO)).collect(),
            seen: state,
        }
    }

    fn tick(&mut self, state: Arc<State>, attended: &BTreeSet<(JobId, Presence)>) -> Overdue {
        for id in state.jobs_changed_since(&self.seen) {
            if state.job(id).is_some_and(|job| is_session(job) && !job.state.is_finished()) {
                self.sessions.entry(id).or_default();
            } else {
                self.sessions.remove(&id);
            }
        }
        let patience = Duration::from(state.policy().lost_timeout);
        let mut overdue = Overdue::default();
        for (&id, absent) in &mut self.sessions {
            let Some(job) = state.job(id) else { continue };
            // Anyone may look at a job that runs, so only the step shows that its nodes are still wanted.
            let is_awaited = job.state != JobState::Running && attended.contains(&(id, Presence::Waiting));
            if is_awaited || attended.contains(&(id, Presence::Holding)) || job.state == JobState::Stopping {
                *absent = Duration::ZERO;
            } else if silence_counts(&state, id) {
                *absent += TICK;
            }
            if *absent > patience {
                overdue.sessions.push(job.clone());
            }
        }

        self.inherited.retain(|id, absent| *absent <= patience && state.live_job(*id).is_some());
        for (&id, absent) in &mut self.inherited {
            if silence_counts(&state, id.job) {
                *absent += TICK;
            }
            if *absent > patience {
                overdue.inherited.push(id);
            }
        }
        self.seen = state;
        overdue
    }
}

/// Runs for as long as the office.
pub async fn end_abandoned(controller: Arc<Controller>, office: Arc<Office>) {
    let state = controller.state();
    let Ok(mut absences) = tokio::task::spawn_blocking(|| Absences::new(state)).await else { return };
    loop {
        sleep(TICK).await;
        let Overdue { sessions, inherited } = absences.tick(controller.state(), &office.steps.take_attendance());
        stream::iter(sessions).for_each_concurrent(AT_ONCE, |job| end_session(&controller, &office, job)).await;
        if !inherited.is_empty() {
            let checks = check_inherited(controller.clone(), office.clone(), inherited);
            tokio::spawn(office.closed.clone().run_until_cancelled_owned(checks));
        }
    }
}

/// A command that is not logged is tried again at the next tick.
async fn end_session(controller: &Controller, office: &Office, job: Arc<Job>) {
    let running = job.live_attempt().filter(|_| job.state == JobState::Running);
    let has_ended = match running {
        Some((id, attempt)) => {
            let first = attempt.members.first();
            let failure =
                first.map(|first| Failure { exit_code: Some(1), ..Failure::of_node(&first.node, CALLER_GONE) });
            let stop = Stop { attempt: id, outcome: Outcome::Failed, failure, blamed: Vec::new() };
            matches!(office.proposer.propose(&Command::Stop(stop)).await, Ok(Ok(_)))
        }
        None => {
            let caller = Caller { user: CANCELLER.into(), role: Role::Operator };
            let cancel = Action::ControlJob(ControlJob { job: job.id, action: JobAction::Cancel });
            controller.call(caller, None, |_| Ok(cancel)).await.is_ok()
        }
    };
    if has_ended {
        tracing::info!(job = job.id.0, "ended a session whose command has gone");
    }
}

/// Asks each attempt until it has answered or ended. A supervisor that is too old never answers, so the pauses grow.
async fn check_inherited(controller: Arc<Controller>, office: Arc<Office>, mut unchecked: Vec<AttemptId>) {
    let check = |id| {
        let roles = Supervisors::of_each_role(&controller, &office, id).into_iter().map(stop_steps);
        async { futures_util::future::join_all(roles).await.into_iter().flatten().next() }
    };
    let mut pause = TICK;
    while !unchecked.is_empty() {
        let unanswered: Vec<_> = stream::iter(unchecked).map(check).buffer_unordered(AT_ONCE).collect().await;
        unchecked = unanswered.into_iter().flatten().collect();
        sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

/// Stops the attempt's steps for which nobody has called. Gives the attempt back if it must be asked again.
async fn stop_steps(supervisors: Supervisors) -> Option<AttemptId> {
    let Some(steps) = supervisors.list_steps().await else { return Some(supervisors.id) };
    let has_caller = |key: &str| supervisors.office.steps.steps().contains_key(&(supervisors.id, key.to_owned()));
    for key in steps.keys {
        if !has_caller(&key) {
            supervisors.abandon(key).await;
        }
    }
    if supervisors.may_have_lost_steps() {
        supervisors.forget_where(|key| !has_caller(key)).await;
    }
    None
}

#[cfg(test)]
mod tests {
    use rackem_state::bench::{Bench, name, shape, spec};
    use rackem_state::command::SetLiveness;

    use super::*;

    /// A cluster of one tray in which job 1 is a session and job 2 is not, and the ticks in its `lost_timeout`.
    fn queued() -> (Bench, usize) {
        let (mut bench, mut session) = (Bench::with_racks(&[1]), spec(shape(1, None)));
        session.first_step.kind = Some(Kind::Session);
        bench.submit(session);
        bench.submit(spec(shape(1, None)));
        let ticks = Duration::from(bench.state.policy().lost_timeout).div_duration_f64(TICK) as usize;
        (bench, ticks)
    }

    /// The sessions that are overdue at the last of so many ticks.
    fn after(absences: &mut Absences, bench: &Bench, ticks: usize, attended: &[(JobId, Presence)]) -> Vec<JobId> {
        let (state, attended) = (Arc::new(bench.state.clone()), attended.iter().copied().collect());
        let mut overdue = Overdue::default();
        for _ in 0..ticks {
            overdue = absences.tick(state.clone(), &attended);
        }
        overdue.sessions.iter().map(|job| job.id).collect()
    }

    #[test]
    fn a_session_is_overdue_after_one_unbroken_absence() {
        let ((bench, ticks), mut absences) = (queued(), Absences::new(Arc::default()));
        assert_eq!(after(&mut absences, &bench, ticks, &[]), []);
        assert_eq!(after(&mut absences, &bench, 1, &[(JobId(1), Presence::Waiting)]), []);
        assert_eq!(after(&mut absences, &bench, ticks, &[]), []);
        assert_eq!(after(&mut absences, &bench, 1, &[]), [JobId(1)]);
    }

    #[test]
    fn a_leader_that_hears_no_node_misses_no_caller() {
        let (mut bench, ticks) = queued();
        let mut absences = Absences::new(Arc::new(bench.state.clone()));
        let set =
            |liveness| Command::SetLiveness(SetLiveness { node: name("r1t01"), liveness, last_lines: Vec::new() });
        bench.must(set(Liveness::Suspect));
        assert_eq!(after(&mut absences, &bench, 2 * ticks, &[]), []);
        bench.must(set(Liveness::Alive));
        assert_eq!(after(&mut absences, &bench, ticks, &[]), []);
        assert_eq!(after(&mut absences, &bench, 1, &[]), [JobId(1)]);
    }
}
