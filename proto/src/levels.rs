//! What in a client's request came with feature level 3. A controller of the release before drops it in silence.

use std::mem::take;

use crate::api::{Container, Environment, JobKind, JobSpec, Resize, Restart, StepSpec};

fn first<const N: usize>(parts: [(bool, &'static str); N]) -> Option<&'static str> {
    parts.into_iter().find_map(|(is_there, what)| is_there.then_some(what))
}

fn is_saved(container: Option<&Container>) -> bool {
    container.is_some_and(|container| !container.save.is_empty())
}

impl JobSpec {
    /// Takes out what one of Slurm's jobs goes without below level 3, and gives a warning for each. Scripts must run on
    /// through an upgrade, and no node can state a feature or a type until it is over.
    pub fn drop_level_3_options(&mut self) -> Vec<String> {
        if self.kind() == JobKind::Unspecified {
            return Vec::new();
        }
        let parts = [
            ("--constraint", !take(&mut self.constraint).is_empty()),
            ("a GPU's type", !take(&mut self.gpu_type).is_empty()),
            ("--reservation", !take(&mut self.reservation).is_empty()),
            ("--notify or --mail-type", !take(&mut self.notify).is_empty()),
            ("--mail-user", !take(&mut self.mail_user).is_empty()),
            ("--kill-on-invalid-dep", take(&mut self.kill_on_invalid_dep)),
        ];
        let dropped = parts.into_iter().filter(|(_, was_given)| *was_given);
        dropped.map(|(what, _)| format!("{what} is ignored until the cluster reaches feature level 3")).collect()
    }

    /// The first thing in it that needs level 3. `all_cpus` and `all_memory` do not: below that, the job gets the least
    /// that it would do with.
    pub fn level_3_feature(&self) -> Option<&'static str> {
        first([
            (!self.roles.is_empty() || !self.same_block.is_empty(), "a job with roles"),
            (self.max_nodes.is_some(), "a range of sizes"),
            (self.resize() != Resize::Unspecified, "--resize"),
            (self.run_on_spares, "--run-on-spares"),
            (!matches!(self.restart(), Restart::Unspecified | Restart::Gang), "--restart"),
            (!self.requeue_on_exit.is_empty(), "--requeue-on-exit"),
            (!self.no_requeue_on_exit.is_empty(), "--no-requeue-on-exit"),
            (!self.constraint.is_empty(), "--constraint"),
            (!self.gpu_type.is_empty(), "--gpu-type"),
            (!self.notify.is_empty(), "--notify"),
            (!self.mail_user.is_empty(), "--mail-user"),
            (!self.reservation.is_empty(), "--reservation"),
            (self.kill_on_invalid_dep, "--kill-on-invalid-dep"),
            (self.check_first, "--check-first"),
            (self.burn_in, "--burn-in"),
            (is_saved(self.container.as_ref()), "--container-save"),
        ])
    }
}

impl Environment {
    /// The first thing in it that needs level 3. `no_mpi` does not, since no task has MPI below that.
    pub fn level_3_feature(&self) -> Option<&'static str> {
        first([(!self.cpu_bind.is_empty(), "--cpu-bind"), (!self.mem_bind.is_empty(), "--mem-bind")])
    }
}

impl StepSpec {
    /// The first thing in it that cannot run below level 3.
    pub fn level_3_feature(&self) -> Option<&'static str> {
        first([
            (!self.later_components.is_empty(), "a heterogeneous step"),
            (self.shape.as_ref().is_some_and(|shape| shape.arbitrary), "an arbitrary distribution"),
            (self.shape.as_ref().is_some_and(|shape| shape.plane.is_some()), "a plane distribution"),
            (is_saved(self.container.as_ref()), "--container-save"),
        ])
    }
}
