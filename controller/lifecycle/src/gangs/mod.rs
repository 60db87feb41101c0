//! Decisions about attempts that have nodes: commit, mark started, flag, stop, release and settle.
//!
//! Each waits for the whole gang, or for the whole of one slice, so a gang costs a few log entries however many nodes it
//! has.

mod advance;
mod group_test;
mod slices;
mod stopping;
mod view;

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::command::{Settle, SliceStep, Wake};
use rackem_state::{Command, Hold, JobId, Node, NodeName, Place, Time};

use self::advance::Gang;
pub(crate) use self::stopping::KILL_PATIENCE;
use self::stopping::{Next, Stopping, release};
pub(crate) use self::view::View;
use crate::blame::{self, Crashes, Starts};

/// Since when the nodes that have stopped have waited for the rest: of an attempt, or of its slice with this first place.
type Gatherings = BTreeMap<Option<Place>, Time>;

#[derive(Default)]
pub(crate) struct Gangs {
    starts: Starts,
    crashes: Crashes,
    /// For each user, the investigations of crashes that this plan opens.
    investigated: BTreeMap<String, usize>,
    wakes: BTreeSet<(Time, JobId)>,
    wake_of: BTreeMap<JobId, Time>,
    gatherings: BTreeMap<JobId, Gatherings>,
}

/// A slice's stop or end can take its whole attempt with it, which only `apply` decides. What was planned for the
/// attempt after that is then left out. The job has changed, so the next plan looks at it again.
fn without_stale(view: View, job: JobId, commands: Vec<Command>) -> Vec<Command> {
    let may_stop_attempt = |command: &Command| match command {
        Command::ChangeSlice(change) => matches!(change.step, SliceStep::Stop(_) | SliceStep::Settle(_)),
        other => matches!(other, Command::Release(_)),
    };
    if !commands.iter().rev().skip(1).any(may_stop_attempt) {
        return commands;
    }
    let mut after = view.state.clone();
    let results = after.apply(view.state.index() + 1, view.now, commands.iter().cloned()).results;
    if after.job(job).is_some_and(|job| job.active_attempt().is_some()) {
        return commands;
    }
    commands.into_iter().zip(results).filter(|(_, result)| result.is_ok()).map(|(command, _)| command).collect()
}

impl Gangs {
    pub fn next_wake(&self) -> Option<Time> {
        self.wakes.first().map(|(time, _)| *time)
    }

    pub fn plan(&mut self, view: View, changed_jobs: &[JobId], changed_nodes: &BTreeSet<NodeName>) -> Vec<Command> {
        let View { state, now, .. } = view;
        self.starts.begin_plan();
        self.crashes.begin_plan();
        self.investigated.clear();
        let mut commands = Vec::new();
        // Each with its holds on the nodes that have news.
        let woken = self.wakes.iter().take_while(|(time, _)| *time <= now).map(|(_, job)| job);
        let mut due: BTreeMap<JobId, Vec<(&Node, &Hold)>> =
            changed_jobs.iter().chain(woken).map(|job| (*job, Vec::new())).collect();
        for node in changed_nodes.iter().filter_map(|name| state.node(name)) {
            for hold in node.working_holds() {
                if state.holder(hold).is_some() {
                    due.entry(hold.attempt.job).or_default().push((node, hold));
                } else if let Some(straggler) = view.freed(node, hold) {
                    commands.push(release(hold.attempt, vec![straggler]));
                }
            }
        }
        for (job_id, news) in due {
            if let Some(time) = self.wake_of.remove(&job_id) {
                self.wakes.remove(&(time, job_id));
            }
            let mut gatherings = self.gatherings.remove(&job_id).unwrap_or_default();
            let Some(job) = state.job(job_id) else { continue };
            let wake = match job.live_attempt() {
                Some((id, attempt)) => {
                    let gang = Gang { view, job, id, attempt, news: &news };
                    match &attempt.stopped {
                        None if job_id.is_test() => gang.advance_test(&mut gatherings, &mut commands),
                        None if job.awaits_checks() => None,
                        None => {
                            let first = commands.len();
                            let wake =
                                gang.advance(&mut self.starts, &mut self.crashes, &mut gatherings, &mut commands);
                            let own = commands.split_off(first);
                            commands.extend(without_stale(view, job_id, own));
                            wake
                        }
                        Some(stopped) => self.wind_down(&gang, stopped.at, &mut gatherings, &mut commands),
                    }
                }
                None if job.not_before.is_some_and(|time| time <= now) => {
                    commands.push(Command::Wake(Wake { job: job_id }));
                    None
                }
                None => match blame::diverted_until(job) {
                    Some(due) if due <= now => {
                        commands.extend(blame::end_diversion(job));
                        job.not_before
                    }
                    due => due.into_iter().chain(job.not_before).min(),
                },
            };
            if let Some(time) = wake {
                self.wakes.insert((time, job_id));
                self.wake_of.insert(job_id, time);
                self.gatherings.extend((!gatherings.is_empty()).then_some((job_id, gatherings)));
            }
        }
        commands
    }

    /// Releases the nodes that have stopped, and in the end gives up on the rest. Gives the next deadline.
    fn wind_down(
        &mut self,
        gang: &Gang,
        stopped_at: Time,
        gatherings: &mut Gatherings,
        commands: &mut Vec<Command>,
    ) -> Option<Time> {
        let Gang { view, job, id, attempt, .. } = *gang;
        let holds = stopping::holds(view, id, attempt.members.iter());
        let held = holds.len();
        match (Stopping { view, job, stopped_at, may_have_run: job.may_have_run(), holds })
            .next(gatherings.remove(&None))
        {
            Next::Gather { since, until } => {
                gatherings.insert(None, since);
                return Some(until);
            }
            Next::Release(freed) if job.id.is_test() => commands.push(release(id, freed)),
            Next::Release(freed) => {
                let verdicts = self.crashes.judge(view, job, (id, attempt), stopping::sign(&freed));
                let is_excused = verdicts.iter().any(|verdict| matches!(verdict, Command::Excuse(_)));
                commands.extend(verdicts);
                if !is_excused && freed.len() == held {
                    let opened = self.investigated.get(&job.user).copied().unwrap_or(0);
                    if let Some(command) = blame::investigate_crash(view.state, job, opened, view.now) {
                        self.investigated.insert(job.user.clone(), opened + 1);
                        commands.push(command);
                    }
                }
                commands.push(release(id, freed));
            }
            // It has ended, and only its group checks keep the job from going on.
            Next::Wait(_) | Next::GiveUp if attempt.ended_at.is_some() => {}
            Next::Wait(deadline) => return deadline,
            Next::GiveUp => commands.push(Command::Settle(Settle { attempt: id })),
        }
        None
    }
}
