//! Fails an attempt that has passed its limit on memory or on processes.

use rackem_proto::node::failure::Kind;
use rackem_proto::node::{self as pb, Cgroups};
use rackem_text::quantity::show_size;
use rustix::process::WaitStatus;

use super::Attempt;
use crate::failure;
use crate::sandbox::cgroup;
use crate::steps::Steps;

impl Attempt {
    pub(super) fn watch_memory_limit(&mut self, ended: &[(i32, WaitStatus)]) {
        let has_passed = |own: &Cgroups| {
            // The kernel counts a kill in the step's cgroup first, so they are read in the other order.
            let counted = cgroup::memory_kills(own);
            let in_steps = self.steps.as_ref().map(Steps::memory_kills).unwrap_or_default();
            let counted_for_steps = if own.memory_v1.is_some() { 0 } else { in_steps.for_steps_limit };
            counted > counted_for_steps || in_steps.for_jobs_limit > 0
        };
        if !self.countdown.is_stopping() && !self.is_done() && self.cgroups().is_some_and(has_passed) {
            let limit = show_size(self.plan.launch.as_ref().map_or(0, |launch| launch.memory_bytes));
            let killed = ended.iter().filter(|(_, status)| status.terminating_signal() == Some(libc::SIGKILL));
            let rank = killed
                .filter_map(|(pid, _)| self.tasks.iter().find(|task| task.process.pid == *pid))
                .map(|task| task.rank)
                .next();
            let message = format!("out of memory: killed for passing its limit of {limit}");
            self.with_steps(Steps::note_out_of_memory);
            self.fail(pb::Failure {
                rank,
                out_of_memory: true,
                ..failure(Kind::Job, Some(128 + libc::SIGKILL as u32), message)
            });
        }
    }

    /// Programs report a refused `fork` badly or hang on it, so it fails the attempt, as a kill for memory does.
    pub(super) fn watch_process_limit(&mut self) {
        if !self.countdown.is_stopping() && !self.is_done() && self.cgroups().is_some_and(cgroup::ran_out_of_processes)
        {
            let limit = self.plan.sandbox.as_ref().map_or(0, |sandbox| sandbox.max_processes);
            let message =
                format!("too many processes: its limit is {limit}, threads included (`max_processes` in node.toml)");
            self.fail(failure(Kind::Job, Some(1), message));
        }
    }
}
