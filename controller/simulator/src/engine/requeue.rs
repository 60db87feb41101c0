//! The baseline's answer to a fault, which is Slurm's: the job gives up all its nodes, and waits before it is queued.

use rackem_state::command::{Action, Call, ControlJob, JobAction, Keep};
use rackem_state::{Command, JobId, Role, Span, bench};

use super::{Engine, Event, place};

/// The default of Slurm's `cred_expire`, which is how long a requeued job must wait.
const DELAY: Span = Span::secs(120);

impl Engine<'_> {
    /// The job's attempt has just ended.
    pub(super) fn begin_requeue_delay(&mut self, id: JobId) {
        if let Some(job) = self.scheduler.state().job(id).filter(|job| job.kept.is_some()) {
            let attempt = job.next_attempt();
            self.tell([Command::Keep(Keep { attempt, nodes: Vec::new() })]);
        }
        self.control(id, JobAction::Hold);
        self.events.insert((self.now + DELAY, Event::Requeue(id)));
    }

    pub(super) fn end_requeue_delay(&mut self, id: JobId) {
        self.control(id, JobAction::Release);
    }

    fn control(&mut self, job: JobId, action: JobAction) {
        let caller = bench::caller(&self.record.jobs[place(job)].user, Role::User);
        let action = Action::ControlJob(ControlJob { job, action });
        self.tell([Command::Call(Call { caller, request: None, action })]);
    }
}
