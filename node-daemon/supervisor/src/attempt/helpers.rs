//! Takes what the helpers say to the step that they serve, or to the attempt's own tasks.

use rackem_proto::node::failure::Kind;
use rackem_proto::node::{Failure, MpiAbort};

use super::Attempt;
use crate::mpi::Sockets;
use crate::{failure, task};

impl Attempt {
    pub(super) fn serve_mpi(&mut self, step: Option<u32>, sockets: Sockets) {
        let Some(steps) = &mut self.steps else { return };
        if let Some(number) = step {
            steps.serve_mpi(number, sockets);
        } else if let Err(error) = self.private.helpers.serve_mpi(&steps.stage, sockets) {
            self.fail_part(None, failure(Kind::Job, Some(1), error));
        }
    }

    pub(super) fn abort(&mut self, step: Option<u32>, MpiAbort { status, message, rank }: MpiAbort) {
        self.fail_part(step, Failure { rank, ..failure(Kind::Job, Some((status % 256).max(1)), message) });
    }

    pub(super) fn settle_rank(&mut self, step: Option<u32>, rank: u32) {
        if let Some(number) = step {
            self.with_steps(|steps| steps.settle_rank(number, rank));
        } else if let Some(cause) = self.private.helpers.settle(rank) {
            self.fail_part(None, Failure { rank: Some(rank), ..failure(Kind::Job, Some(1), cause) });
        }
    }

    /// What goes wrong once the attempt has been told to stop comes of that.
    pub(super) fn fail_part(&mut self, step: Option<u32>, failed: Failure) {
        match step {
            Some(number) => self.with_steps(|steps| steps.fail(number, failed.exit_code.unwrap_or(1), failed.message)),
            None if self.countdown.is_stopping() || self.is_done() => {}
            None => self.fail(failed),
        }
    }

    /// Helpers sit out SIGTERM, so that ranks can finalize in their grace. They end once no task needs them.
    pub(super) fn dismiss_helpers(&mut self) {
        let Some(steps) = self.steps.as_mut().filter(|_| task::living(&self.tasks).next().is_none()) else { return };
        let is_stopping = self.countdown.is_stopping();
        if is_stopping && !steps.has_tasks() {
            steps.hub = None;
        }
        let have_succeeded = !is_stopping && self.tasks.iter().all(|task| task.succeeded);
        if let Err(error) = self.private.helpers.tasks_ended(&steps.stage, have_succeeded) {
            self.fail_part(None, failure(Kind::Job, Some(1), error));
        }
    }
}
