//! Which jobs are for burn-in, and which nodes take them.

use crate::{JobSpec, Liveness, Node};

impl JobSpec {
    /// A burn-in job is started apart from the queue, so it can ask for nothing that the queue would have to plan.
    pub(crate) fn validate_burn_in(&self) -> Result<(), String> {
        if !self.burn_in {
            return Ok(());
        }
        let ruled_out = [
            (!self.roles.is_empty(), "roles"),
            (self.shape.has_spares(), "--spares"),
            (self.shape.most.is_some(), "a range of sizes"),
            (self.has_slices(), "--restart"),
            (self.shape.exclusive, "blocks to itself"),
            (self.check_first, "--check-first"),
            (self.reservation.is_some(), "--reservation"),
        ];
        if let Some((_, what)) = ruled_out.into_iter().find(|(is_asked, _)| *is_asked) {
            return Err(format!("a job with --burn-in cannot have {what}"));
        }
        if self.shape.nodelist.len() < self.shape.nodes as usize {
            return Err("with --burn-in, --nodelist must name at least as many nodes as the job needs".into());
        }
        Ok(())
    }
}

impl Node {
    /// Whether it is sound. Neither a drain nor a group check that is still due keeps a burn-in job off it.
    pub fn takes_burn_in(&self) -> bool {
        let is_known = self.liveness == Liveness::Alive && !self.unreported && !self.revoked;
        let is_sound = self.fault.is_none() && self.backoff.is_none() && !self.record.clearance.is_barred();
        let is_left_alone = self.repair.is_none() && self.reboot.is_none() && self.record.kept_for.is_none();
        is_known && is_sound && is_left_alone
    }
}
