//! What people ask for: their rights, their request keys, and their commands on jobs.

use std::sync::Arc;

use rackem_text::array;
use rackem_text::quantity::show_size;

use super::RefusalKind::{Conflict, Denied, Full, Invalid};
use super::launch::last_attempt;
use super::{Change, Effect, Refusal, Reply};
use crate::command::{Action, Call, ControlJob, JobAction, Submit};
use crate::{ArrayTask, Caller, Job, JobId, JobState, Kind, Outcome, Request, Strikes, limits};

fn is_timing_out(job: &Job) -> bool {
    let stopped = job.attempt().and_then(|attempt| attempt.stopped.as_ref());
    job.cancelled_by.is_none() && stopped.is_some_and(|stopped| stopped.outcome == Outcome::TimedOut)
}

impl Change<'_> {
    pub(super) fn call(&mut self, Call { caller, request, action }: Call) -> Result<Reply, Refusal> {
        if let Some(answer) = request.and_then(|request| self.state.earlier_answer(&request)) {
            return answer;
        }
        // A disabled user's job still has its own token. It may stop itself, since it is held if it returns to the queue.
        if !matches!(action, Action::ControlJob(_) | Action::ControlArray(_)) {
            self.state.check_enabled(&caller).map_err(|why| Denied.because(why))?;
        }
        let mut reply = Reply::default();
        match action {
            Action::Submit(submit) => reply.job = Some(self.submit(&caller, submit)?),
            Action::ControlJob(control) => self.control_job(&caller, control)?,
            Action::ControlArray(control) => self.control_array(&caller, control)?,
            Action::Update(update) => self.update(&caller, update)?,
            Action::SetShares(set) => self.set_shares(&caller, set)?,
            Action::RevokeToken(revoke) => self.revoke_token(&caller, revoke)?,
            Action::Enrol(enrol) => self.enrol(enrol)?,
            Action::Vouch(vouch) => self.vouch(&caller, vouch)?,
            Action::OidcLogin(login) => self.oidc_login(&caller, login)?,
            Action::BindToken(bind) => self.bind_token(&caller, bind)?,
            Action::Note(_) => {}
            _ if !caller.is_operator() => return Err(Denied.because("only an operator may do this")),
            Action::ControlNodes(control) => self.control_nodes(&caller, control)?,
            Action::CheckNodes(check) => reply.investigation = Some(self.check_nodes(check)?),
            Action::Configure(config) => self.configure(config)?,
            Action::ApplyTopologies(topologies) => self.apply_topologies(topologies)?,
            Action::Book(book) => reply.booking = Some(self.book(&caller, book)?),
            Action::Unbook(unbook) => self.unbook(unbook)?,
            Action::CreateToken(create) => self.create_token(Some(&caller), create)?,
            Action::RevokeTokens(revoke) => self.revoke_tokens(revoke)?,
            Action::SetUserDisabled(set) => self.set_user_disabled(&caller, set)?,
            Action::RevokeCertificates(revoke) => self.revoke_certificates(revoke)?,
            Action::RotateCa(rotate) => self.rotate_ca(rotate)?,
        }
        if let Some(id) = request {
            let sequence = self.state.next_sequence();
            self.state.requests.insert(Request { id, reply, at: self.state.now(), sequence });
        }
        Ok(reply)
    }

    fn submit(&mut self, caller: &Caller, submit: Submit) -> Result<JobId, Refusal> {
        let Submit { spec, environment, held, array, dependency, task_dependencies } = submit;
        spec.validate().map_err(|cause| Invalid.because(cause))?;
        if spec.burn_in && !caller.is_operator() {
            return Err(Denied.because("only an operator may use --burn-in"));
        }
        let count = array.as_ref().map_or(1, |array| array.indexes.len());
        let is_sound = |array: &array::Array| array.indexes.is_sorted_by(|a, b| a < b) && array.throttle != Some(0);
        if !(1..=array::MAX_TASKS).contains(&count) || !array.as_ref().is_none_or(is_sound) {
            return Err(Invalid.because(format!("an array has 1 to {} indexes, in order", array::MAX_TASKS)));
        }
        if self.state.live_jobs() + count > limits::LIVE_JOBS {
            return Err(Full.because(format!("the cluster holds its limit of {} unfinished jobs", limits::LIVE_JOBS)));
        }
        if let Some(label) = spec.reservation.as_ref().filter(|label| self.state.booking(label).is_none()) {
            return Err(Conflict.because(format!("the reservation {label} is over")));
        }
        let mut task_dependencies = self.take_task_dependencies(caller, &task_dependencies, count)?.into_iter();
        let job = Job {
            held_by: held.then(|| caller.user.clone()),
            dependency: self.take_dependency(&dependency, count)?,
            environment_bytes: if self.state.at_level(2) { environment.len() as u64 } else { 0 },
            ..self.new_job(caller, spec)
        };
        self.check_conditions(caller, job.dependency.as_deref())?;
        self.check_bytes(job.bytes() * count as u64)?;
        self.check_allowance(caller, count as u64, self.state.holding(&job.user).growth(&job, count as u64))?;
        if !self.state.uses_blob(&job.spec.first_step.environment) {
            self.effects.push(Effect::StoreBlob(job.spec.first_step.environment, environment));
        }
        self.state.header.last_job.0 += count as u64;
        let id = job.id;
        let Some(array::Array { indexes, throttle }) = array else {
            self.save(job);
            return Ok(id);
        };
        let (min, max, step) = (indexes[0], indexes[count - 1], array::step(&indexes).unwrap_or(1));
        let first = ArrayTask { array: id, index: min, count: count as u32, min, max, step, throttle };
        for (id, index) in first.ids().zip(indexes) {
            let dependency = task_dependencies.next().unwrap_or_else(|| job.dependency.clone());
            self.save(Job { id, task: Some(Arc::new(ArrayTask { index, ..first })), dependency, ..job.clone() });
        }
        Ok(id)
    }

    /// A pending job with the next id.
    pub(super) fn new_job(&self, caller: &Caller, spec: Arc<crate::JobSpec>) -> Job {
        Job {
            id: JobId(self.state.last_job().0 + 1),
            user: caller.user.clone(),
            has_own_priority: self.state.is_own_priority(caller, spec.priority),
            traded: None,
            spec,
            state: JobState::Pending,
            held_by: None,
            held_by_operator: false,
            cancelled_by: None,
            submitted_at: self.state.now(),
            ended: None,
            attempts: Vec::new(),
            forgotten: None,
            forgotten_usage: None,
            skipped_attempts: 0,
            claim: None,
            promised: None,
            kept: None,
            strikes: Strikes::default(),
            not_before: None,
            task: None,
            dependency: None,
            throttled: false,
            ungated_at: None,
            environment_bytes: 0,
            false_starts: None,
            hold_reason: None,
            investigation: None,
            requeued: None,
        }
    }

    /// Whether the unfinished jobs may grow by so much.
    pub(super) fn check_bytes(&self, more: u64) -> Result<(), Refusal> {
        if more > limits::ARRAY_BYTES {
            return Err(Invalid.because(format!(
                "an array's tasks times its command and node lists can be at most {} MiB",
                limits::ARRAY_BYTES >> 20
            )));
        }
        if more > 0 && self.state.spec_bytes + more > limits::SPEC_BYTES {
            return Err(Full
                .because(format!("the jobs' commands have reached their limit of {} GiB", limits::SPEC_BYTES >> 30)));
        }
        Ok(())
    }

    /// Whether the caller may have so many more pending jobs and bytes. What the cluster requeues is never refused.
    pub(super) fn check_allowance(&self, caller: &Caller, pending: u64, bytes: u64) -> Result<(), Refusal> {
        let Some(most) = self.state.config().allowance(caller).filter(|_| self.state.at_level(2)) else {
            return Ok(());
        };
        let (held, user) = (self.state.holding(&caller.user), &caller.user);
        if pending > 0 && held.pending + pending > most.pending_jobs.into() {
            return Err(Full.because(format!(
                "{user} has {} jobs pending, and {pending} more would pass the limit of {} (`pending_jobs`)",
                held.pending, most.pending_jobs
            )));
        }
        if bytes > 0 && held.bytes + bytes > most.bytes {
            return Err(Full.because(format!(
                "the commands, scripts and environments of {user}'s unfinished jobs would pass the limit of {} (`bytes`)",
                show_size(most.bytes)
            )));
        }
        Ok(())
    }

    /// What only an operator may requeue.
    fn check_requeue(&self, job: &Job) -> Result<(), Refusal> {
        let name = job.label();
        if job.spec.burn_in {
            return Err(Denied.because(format!("job {name} is for burn-in, so only an operator can requeue it")));
        }
        // The others wait already, or are stopping for a cause that a requeue does not change.
        let gets_another_attempt = job.state.is_finished() || job.active_attempt().is_some() || is_timing_out(job);
        match self.state.check_may_run_again(job) {
            Err(cause) if gets_another_attempt && job.state != JobState::Pending => {
                Err(Denied.because(format!("only an operator can requeue job {name} now: {cause}")))
            }
            _ => Ok(()),
        }
    }

    /// Takes effect if it does for any task.
    fn control_array(&mut self, caller: &Caller, ControlJob { job: id, action }: ControlJob) -> Result<(), Refusal> {
        let requeues = matches!(action, JobAction::Requeue | JobAction::RequeueHeld);
        let is_concerned = |job: &&Arc<Job>| requeues || !job.state.is_finished();
        let mut tasks = Vec::from_iter(self.state.tasks(id).filter(is_concerned).map(|job| job.id));
        if tasks.is_empty() {
            // For the answer that one job would get.
            tasks.push(self.state.tasks(id).last().map_or(id, |job| job.id));
        }
        let results = Vec::from_iter(tasks.into_iter().map(|job| self.control_job(caller, ControlJob { job, action })));
        results.into_iter().reduce(|first, next| if next.is_ok() { next } else { first }).unwrap_or(Ok(()))
    }

    fn control_job(&mut self, caller: &Caller, ControlJob { job: id, action }: ControlJob) -> Result<(), Refusal> {
        if id.is_test() && !(action == JobAction::Cancel && caller.is_operator()) {
            return Err(self.state.missing(id));
        }
        let adopted = self.state.adopted(id).next().map(|(attempt, _)| *attempt);
        let Some(mut job) = self.state.job(id).map(|job| Job::clone(job)) else {
            if adopted.is_some() && action == JobAction::Cancel && caller.is_operator() {
                self.dismiss_everywhere(id, None);
                return Ok(());
            }
            return Err(match adopted {
                Some(_) => Denied.because(format!("job {id} is not in the restored backup; an operator can cancel it")),
                None => self.state.missing(id),
            });
        };
        let name = job.label();
        if !caller.acts_for(&job.user) {
            return Err(Denied.because(format!("job {name} belongs to {}", job.user)));
        }
        if action == JobAction::Requeue && !caller.is_operator() {
            self.check_requeue(&job)?;
        }
        let user = || Some(caller.user.clone());
        match (action, adopted) {
            (JobAction::Release | JobAction::Requeue, Some(attempt)) => {
                return Err(Conflict.because(format!("{attempt} began before the restore, and has not ended")));
            }
            (JobAction::Cancel, Some(_)) => {
                self.dismiss_everywhere(id, None);
                if job.state.is_finished() {
                    return Ok(());
                }
            }
            _ => {}
        }
        match (action, job.state) {
            (JobAction::RequeueHeld, _) => {
                self.control_job(caller, ControlJob { job: id, action: JobAction::Requeue })?;
                return self.control_job(caller, ControlJob { job: id, action: JobAction::Hold });
            }
            (JobAction::Cancel, JobState::Cancelled) => return Ok(()),
            (JobAction::Requeue, JobState::Pending) if job.strikes.quick == 0 && job.not_before.is_none() => {
                return Ok(());
            }
            // Whoever asks has seen to the cause.
            (JobAction::Requeue, JobState::Pending) => {
                (job.not_before, job.strikes.quick) = (job.spec.begin.filter(|begin| *begin > self.state.now()), 0);
            }
            (JobAction::Requeue, _) if !job.spec.requeue => {
                let cause = match job.spec.first_step.kind {
                    Some(Kind::Allocation | Kind::Session) => {
                        "is interactive (`run --pty`, `srun` or `salloc`), so it cannot be requeued"
                    }
                    Some(Kind::Batch) | None => "was submitted with --no-requeue",
                };
                return Err(Conflict.because(format!("job {name} {cause}")));
            }
            // Scripts ask from their handler of the time limit's SIGTERM.
            (JobAction::Requeue, JobState::Stopping) if is_timing_out(&job) && self.state.at_level(2) => {
                let stopped = last_attempt(&mut job).and_then(|attempt| attempt.stopped.as_mut());
                stopped.into_iter().for_each(|stopped| (stopped.outcome, stopped.by) = (Outcome::Requeued, user()));
            }
            (JobAction::Requeue, JobState::Stopping) => {
                let outcome = job.attempt().and_then(|attempt| attempt.stopped.as_ref()).map(|stopped| stopped.outcome);
                let returns = matches!(
                    outcome,
                    Some(Outcome::Aborted | Outcome::NodeFailed | Outcome::Requeued | Outcome::Preempted)
                );
                return match returns && job.cancelled_by.is_none() {
                    true => Ok(()),
                    false => Err(Conflict.because(format!("job {name} is stopping; requeue it once it has finished"))),
                };
            }
            (JobAction::Requeue, state) if state.is_finished() => {
                self.check_allowance(caller, 1, self.state.holding(&job.user).growth(&job, 1))?;
                self.check_conditions(caller, job.dependency.as_deref())?;
                (job.state, job.ended, job.cancelled_by) = (JobState::Pending, None, None);
                job.strikes = Strikes::default();
                self.send_to_the_back(&mut job);
            }
            (JobAction::Requeue, _) => self.begin_stop(&mut job, Outcome::Requeued, None, user()),
            (_, state) if state.is_finished() => {
                return Err(Conflict.because(format!("job {name} has already finished ({state})")));
            }
            (JobAction::Cancel, state) => {
                job.cancelled_by = job.cancelled_by.or_else(user);
                match state {
                    JobState::Pending => self.finish(&mut job, JobState::Cancelled),
                    JobState::Stopping => self.end_if_stopped(&mut job),
                    _ => self.begin_stop(&mut job, Outcome::Cancelled, None, user()),
                }
            }
            (JobAction::Hold, _) if job.held_by_operator => return Ok(()),
            (JobAction::Hold, _) => (job.held_by, job.held_by_operator) = (user(), caller.user != job.user),
            (JobAction::Release, _) if self.state.is_disabled(&job.user) => {
                return Err(Conflict.because(format!("job {name} belongs to {}, who is disabled", job.user)));
            }
            (JobAction::Release, _) if job.held_by_operator && !caller.is_operator() => {
                return Err(
                    Denied.because(format!("an operator holds job {name}, and only an operator can release it"))
                );
            }
            (JobAction::Release, _) => (job.held_by, job.held_by_operator) = (None, false),
        }
        self.save(job);
        Ok(())
    }
}
