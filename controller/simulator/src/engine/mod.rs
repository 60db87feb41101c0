//! The event loop. Within a second the order is ends, repairs, faults, submits, and then starts.

mod requeue;
mod slices;

use std::collections::BTreeSet;

use rackem_accounting::{self as accounting, Cause, Loss, Record, Run, Split};
use rackem_scheduler::{Scheduler, Tuning};
use rackem_state::command::{Allocate, Call, Commit, Freed, MarkStarted, Release, ResizeGang, SetLiveness, Stop};
use rackem_state::{AttemptId, Command, Hold, JobId, LaunchId, Liveness, Member, Outcome, Role, Time, bench};
use rackem_workload::Workload;

use crate::cluster::{self, Door, time};
use crate::holdings::{self, Holdings};
use crate::work::{Unsaved, Work};
use crate::{Policy, Simulation};

/// In the order that they take effect within a second.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    /// Its work is done, or its time is up.
    End(AttemptId),
    /// Its grace is over.
    Leave(AttemptId),
    /// So is that of an extra.
    LeaveSlice(LaunchId),
    Repair(usize),
    Fault(usize),
    /// The job's delay after a fault is over, under [`Policy::Requeue`].
    Requeue(JobId),
    Submit(usize),
}

/// What is known of a job beside its record.
struct Progress {
    work: Work,
    /// Its attempts have its one size from start to end.
    is_rigid: bool,
    /// When the [`Event::End`] of its last attempt is.
    due: Option<Time>,
}

pub struct Engine<'a> {
    workload: &'a Workload,
    policy: Policy,
    scheduler: Scheduler,
    door: Result<Door, String>,
    now: Time,
    events: BTreeSet<(Time, Event)>,
    /// Job 1 is the first of its jobs, and so on.
    record: Record,
    jobs: Vec<Progress>,
    /// The attempts that have gained or lost nodes since [`Engine::note_changes`].
    changed: BTreeSet<AttemptId>,
    refused: Vec<(usize, String)>,
}

fn place(job: JobId) -> usize {
    job.0 as usize - 1
}

impl<'a> Engine<'a> {
    pub fn new(workload: &'a Workload, policy: Policy, tuning: Tuning) -> Engine<'a> {
        let founded = cluster::found(workload, policy);
        let (door, state) = (founded.clone().and_then(|_| Door::new(workload)), founded.unwrap_or_default());
        let submits = workload.jobs.iter().enumerate().map(|(i, job)| (time(job.submit_s), Event::Submit(i)));
        let faults = workload
            .faults
            .iter()
            .enumerate()
            .flat_map(|(i, fault)| [(time(fault.down_s), Event::Fault(i)), (time(fault.up_s), Event::Repair(i))]);
        let mut scheduler = Scheduler::new(match policy {
            Policy::Budgets | Policy::Priority | Policy::Requeue => tuning,
            Policy::Leases | Policy::Blind => Tuning { reservations: 0, ..tuning },
        });
        scheduler.follow(&state, time(0));
        Engine {
            workload,
            policy,
            record: cluster::blank_record(workload, &state),
            scheduler,
            door,
            now: time(0),
            events: submits.chain(faults).collect(),
            jobs: Vec::new(),
            changed: BTreeSet::new(),
            refused: Vec::new(),
        }
    }

    pub fn run(mut self, progress: &mut dyn FnMut(u64, u64)) -> Simulation {
        let (total, mut told) = (self.workload.end_s(), 0);
        loop {
            let wake = self.scheduler.next_wake().map(|wake| time(wake.0.div_ceil(1_000)).max(self.now));
            let next = self.events.first().map(|(at, _)| *at).into_iter().chain(wake).min();
            let Some(now) = next.filter(|next| *next <= self.record.end) else { break };
            self.now = now;
            while let Some(&(_, event)) = self.events.first().filter(|(at, _)| *at <= now) {
                self.events.pop_first();
                self.handle(event);
                self.note_changes();
            }
            let decisions = self.scheduler.plan(now);
            assert_eq!(decisions.refused, [], "the scheduler is in step with the state");
            for command in decisions.commands {
                self.obey(command);
            }
            self.note_changes();
            if now.0 / 1_000 > told + total / 1_000 {
                told = now.0 / 1_000;
                progress(told, total);
            }
        }
        progress(total, total);
        for (job, Progress { work, .. }) in self.record.jobs.iter_mut().zip(&mut self.jobs) {
            let losses = work.stop_all(Unsaved::Kept, self.record.end);
            job.runs.last_mut().into_iter().for_each(|run| run.losses.extend(&losses));
        }
        for job in self.scheduler.state().queue() {
            self.record.jobs[place(job.id)].promised = job.promised.map(whole_seconds);
        }
        Simulation { record: self.record, refused: self.refused }
    }

    fn apply(&mut self, commands: impl IntoIterator<Item = Command>) -> Result<(), String> {
        let results = self.scheduler.apply(commands.into_iter().collect(), self.now).results;
        results.into_iter().try_for_each(|result| result.map(drop)).map_err(|refusal| refusal.message)
    }

    /// For what the nodes say, which the state has no cause to refuse.
    fn tell(&mut self, commands: impl IntoIterator<Item = Command>) {
        self.apply(commands).expect("the simulated nodes are in step with the state");
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Submit(i) => self.submit(i).unwrap_or_else(|reason| self.refused.push((i, reason))),
            Event::End(id) if self.is_running(id) => {
                let is_done = self.jobs[place(id.job)].work.is_done(self.now);
                let outcome = if is_done { Outcome::Completed } else { Outcome::TimedOut };
                self.tell([Command::Stop(Stop { attempt: id, outcome, failure: None, blamed: Vec::new() })]);
                self.stopped(id, if is_done { accounting::Outcome::Completed } else { accounting::Outcome::TimedOut });
            }
            Event::End(_) => {}
            Event::Leave(id) => self.leave(id),
            Event::LeaveSlice(launch) => self.leave_slice(launch),
            Event::Repair(i) => {
                let node = self.workload.faults[i].node.clone();
                self.tell([Command::SetLiveness(SetLiveness {
                    node,
                    liveness: Liveness::Alive,
                    last_lines: Vec::new(),
                })]);
            }
            Event::Fault(i) => self.fail(i),
            Event::Requeue(job) => self.end_requeue_delay(job),
        }
    }

    fn submit(&mut self, i: usize) -> Result<(), String> {
        let arrival = &self.workload.jobs[i];
        let spec = self.door.as_mut().map_err(|reason| reason.clone())?.admit(arrival, self.workload, self.policy)?;
        let job = accounting::Job {
            id: arrival.id,
            account: spec.account.clone().unwrap_or_default(),
            user: arrival.user.clone(),
            nodes: arrival.nodes(),
            gpus: arrival.nodes() * arrival.gpus_per_node(),
            segment: arrival.segment,
            // A baseline is measured by the leases that were asked for, even if it knows of none.
            lease: spec.lease(&self.workload.config),
            submitted: self.now,
            ..accounting::Job::default()
        };
        let is_rigid = !spec.has_slices() && !spec.shape.has_range();
        let caller = bench::caller(&arrival.user, Role::User);
        self.apply([Command::Call(Call { caller, request: None, action: bench::submit(spec) })])?;
        self.record.jobs.push(job);
        self.jobs.push(Progress { work: Work::of(arrival, self.workload.checkpoints), is_rigid, due: None });
        Ok(())
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Allocate(allocate) => self.launch(allocate),
            Command::Preempt(preempt) => {
                preempt.victims.iter().for_each(|id| self.stopped(*id, accounting::Outcome::Preempted))
            }
            Command::ChangeSlice(change) => self.obey_for_slice(change),
            Command::ResizeGang(ResizeGang { attempt, grows, .. }) => {
                // To grow, it gives way to nobody.
                let outcome = if grows { accounting::Outcome::Requeued } else { accounting::Outcome::Preempted };
                self.stopped(attempt, outcome);
            }
            _ => {}
        }
    }

    fn launch(&mut self, Allocate { attempt: id, members, .. }: Allocate) {
        let Some(job) = self.scheduler.state().job(id.job).cloned() else { return };
        let nodes = members.iter().filter_map(|member| cluster::number_of(&member.node, &self.record.nodes)).collect();
        let run = Run {
            attempt: id.number,
            start: self.now,
            stop: self.record.end,
            end: self.record.end,
            promised: job.attempt().and_then(|attempt| attempt.promised).map(whole_seconds),
            nodes,
            split: Some(Split::ByLosses),
            ..Run::default()
        };
        let runs = &mut self.record.jobs[place(id.job)].runs;
        let cause = runs.last().map_or(Cause::Start, Run::end_cause);
        runs.push(run);
        self.jobs[place(id.job)].work.start_gang(cause, members.len() as u32, self.now);
        self.changed.insert(id);
        // At lease 0, the pass that started it may have preempted it too.
        if self.is_running(id) {
            self.tell([
                Command::Commit(Commit { attempt: id, master_port: 0, ports: Default::default() }),
                Command::MarkStarted(MarkStarted { attempt: id }),
            ]);
        }
    }

    fn note_changes(&mut self) {
        for id in std::mem::take(&mut self.changed) {
            self.schedule_end(id);
            let (job, Record { jobs, nodes, end, .. }) = (&self.jobs[place(id.job)], &mut self.record);
            let run = jobs[place(id.job)].runs.last_mut().filter(|run| run.attempt == id.number);
            if let Some(run) = run.filter(|_| !job.is_rigid) {
                Holdings::of(id, job.work.gpus_per_node(), self.scheduler.state(), nodes, self.now).write(run, *end);
            }
        }
    }

    fn schedule_end(&mut self, id: AttemptId) {
        let Some(job) = self.scheduler.state().live_job(id) else { return };
        let Some(attempt) = job.active_attempt() else { return };
        let deadline = job.spec.time_limit.and_then(|limit| attempt.deadline(limit));
        let Progress { work, due, .. } = &mut self.jobs[place(id.job)];
        if let Some(earlier) = due.take() {
            self.events.remove(&(earlier, Event::End(id)));
        }
        *due = work.done_at().into_iter().chain(deadline).min().map(|at| whole_seconds(at).max(self.now));
        self.events.extend(due.map(|at| (at, Event::End(id))));
    }

    fn is_running(&self, id: AttemptId) -> bool {
        self.scheduler
            .state()
            .live_job(id)
            .and_then(|job| job.attempt())
            .is_some_and(|attempt| attempt.stopped.is_none())
    }

    fn end_of_grace(&self) -> Time {
        whole_seconds(self.now + self.scheduler.state().policy().grace)
    }

    fn lose(&mut self, id: AttemptId, losses: Vec<Loss>) {
        if let Some(run) = self.record.jobs[place(id.job)].runs.last_mut() {
            holdings::add_losses(run, losses, self.record.end);
        }
    }

    /// The attempt has been told to stop.
    fn stopped(&mut self, id: AttemptId, outcome: accounting::Outcome) {
        let unsaved = if outcome == accounting::Outcome::NodeFailed { Unsaved::Lost } else { Unsaved::Kept };
        let losses = self.jobs[place(id.job)].work.stop_all(unsaved, self.now);
        self.lose(id, losses);
        self.changed.insert(id);
        let cause = self.scheduler.state().job(id.job).and_then(|job| job.attempt_numbered(id.number)?.loss_cause());
        if let Some(run) = self.record.jobs[place(id.job)].runs.last_mut() {
            (run.stop, run.outcome, run.cause) = (self.now, outcome, cause);
        }
        match outcome {
            accounting::Outcome::Completed | accounting::Outcome::NodeFailed => self.leave(id),
            _ => _ = self.events.insert((self.end_of_grace(), Event::Leave(id))),
        }
    }

    /// Those of the chosen members that have been told to stop say that they have.
    fn release(&mut self, id: AttemptId, is_chosen: impl Fn(&Member) -> bool) {
        let state = self.scheduler.state();
        let Some(attempt) = state.live_job(id).and_then(|job| job.attempt()) else { return };
        let is_stopping = |member: &&Member| {
            let hold = state.node(&member.node).and_then(|node| node.hold(id.launch(member.launch)));
            hold.is_some_and(|hold| hold.stopped_at.is_some())
        };
        let leaving = attempt.members.iter().filter(|member| !member.vacant && is_chosen(member)).filter(is_stopping);
        let freed = |member: &Member| Freed {
            node: member.node.clone(),
            acted_on: u64::MAX,
            succeeded: false,
            launch: member.launch,
        };
        let nodes = Vec::from_iter(leaving.map(freed));
        if !nodes.is_empty() {
            self.tell([Command::Release(Release { attempt: id, nodes, failure: None, exit_code: None, steps: None })]);
            self.changed.insert(id);
        }
    }

    /// Its nodes say that it has gone.
    fn leave(&mut self, id: AttemptId) {
        if self.scheduler.state().live_job(id).is_none() {
            return;
        }
        self.release(id, |_| true);
        let job = &mut self.record.jobs[place(id.job)];
        let Some(run) = job.runs.last_mut() else { return };
        run.end = self.now;
        let is_final = matches!(run.outcome, accounting::Outcome::Completed | accounting::Outcome::TimedOut);
        job.left = is_final.then_some(self.now);
    }

    /// The node's attempts or their slices end at once, and so does any grace that they are in.
    fn fail(&mut self, i: usize) {
        let name = &self.workload.faults[i].node;
        let holds = self.scheduler.state().node(name).into_iter().flat_map(|node| node.holds.iter().cloned());
        let (of_slices, of_gangs): (Vec<Hold>, Vec<Hold>) = holds.partition(|hold| self.is_of_slice(hold));
        of_slices.iter().for_each(|hold| self.fail_slice(hold, name));
        for id in of_gangs.iter().map(|hold| hold.attempt) {
            if self.is_running(id) {
                self.tell([Command::Stop(Stop {
                    attempt: id,
                    outcome: Outcome::NodeFailed,
                    failure: None,
                    blamed: Vec::new(),
                })]);
                self.stopped(id, accounting::Outcome::NodeFailed);
                if self.policy == Policy::Requeue {
                    self.begin_requeue_delay(id.job);
                }
            }
            self.leave(id);
        }
        self.tell([Command::SetLiveness(SetLiveness {
            node: name.clone(),
            liveness: Liveness::Down,
            last_lines: Vec::new(),
        })]);
        // Only now, or a slice would keep the node that has failed.
        of_slices.iter().for_each(|hold| self.leave_slice(hold.id()));
    }
}

/// Rounds up.
fn whole_seconds(at: Time) -> Time {
    time(at.0.div_ceil(1_000))
}
