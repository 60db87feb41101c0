//! The signals that an attempt's tasks get: those that someone asks for, the warning, and SIGTERM.

use rackem_proto::api::{JobKind, SignalJobRequest, SignalTarget};

use super::Attempt;
use crate::attempt::freezer::Freezer;
use crate::countdown::Due;
use crate::first_step;
use crate::processes;
use crate::steps::{Line, Steps};
use crate::task;
use crate::uptime_ms;

impl Attempt {
    /// The processes of the tasks that a signal is for.
    fn targets(&self, target: SignalTarget) -> Vec<i32> {
        let is_script = self.plan.launch.as_ref().is_some_and(|launch| first_step::kind(launch) == JobKind::Batch);
        let (own, steps) = match target {
            SignalTarget::Unspecified => (!is_script, true),
            SignalTarget::Script => (is_script, false),
            SignalTarget::All => (true, true),
        };
        let of_steps = self.steps.iter().filter(|_| steps).flat_map(|steps| steps.living(None));
        task::living(&self.tasks).filter(|_| own && self.launched).chain(of_steps).collect()
    }

    /// As in Slurm, the script's whole process group. Not `srun`, which would hand its tasks the signal a second time.
    fn children_of_script(&self, target: SignalTarget) -> Vec<i32> {
        let script = self.targets(SignalTarget::Script).pop().filter(|_| target == SignalTarget::All);
        let mut group = script.map(processes::rest_of_group).unwrap_or_default();
        group.retain(|pid| !processes::is_named(*pid, "srun"));
        group
    }

    pub(super) fn signal(&mut self, request: SignalJobRequest, line: Line) {
        let targets = match request.step {
            Some(step) => self.steps.iter().flat_map(|steps| steps.living(Some(step))).collect(),
            None => [self.targets(request.target()), self.children_of_script(request.target())].concat(),
        };
        self.with_steps(|steps| steps.signal_once(request, &targets, line));
    }

    /// The time limit may have changed. Tasks that have had their warning get none for a time that is past too.
    pub(super) fn move_warning(&mut self, after_ms: u64) {
        let (before_ms, elapsed) =
            (std::mem::replace(&mut self.warn_after_ms, after_ms), uptime_ms() - self.launched_ms);
        let are_both_past = [before_ms, after_ms].iter().all(|after| (1..=elapsed).contains(after));
        if self.launched && before_ms != after_ms && !are_both_past && !self.countdown.is_stopping() {
            self.countdown.start(after_ms, self.launched_ms);
        }
    }

    pub(super) fn skip_useless_lead(&mut self) {
        // What they leave behind was never warned, so it has no use for the lead. A script's handler may yet start steps here.
        if self.countdown.is_stopping() && !self.only_hosts() && self.targets(SignalTarget::All).is_empty() {
            self.countdown.skip_lead(uptime_ms());
        }
    }

    pub(super) fn send_signals(&mut self, has_children: bool) {
        let warns_script = self.plan.launch.as_ref().is_some_and(|launch| launch.warns_script);
        let now = uptime_ms();
        // SIGTERM comes with SIGCONT, which would thaw them. Frozen tasks get no signal but the kill.
        let freezer = self.freezer.clone();
        let held = freezer.as_ref().map(Freezer::hold);
        let is_frozen = self.launched && held.as_ref().is_some_and(|held| !held.is_permitted());
        if is_frozen && self.countdown.overdue_ms(now).is_none() {
            return;
        }
        while let Some(due) = self.countdown.take_due(now) {
            if due == Due::Terminate {
                self.with_steps(Steps::close);
                if !is_frozen {
                    self.terminate_ssh_programs();
                }
            }
            match due {
                _ if !self.launched || !has_children || is_frozen => {}
                // A launcher passes it on as it sees fit, and its helpers might die of it.
                Due::Warning => {
                    let number = self.plan.launch.as_ref().map_or(0, |launch| launch.warning_signal);
                    let target = if warns_script { SignalTarget::Script } else { SignalTarget::Unspecified };
                    processes::signal_by_number(&self.targets(target), number);
                }
                Due::Terminate => {
                    processes::terminate(processes::descendants);
                    self.with_steps(Steps::note_terminated);
                }
            }
        }
    }
}
