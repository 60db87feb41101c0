//! Records what an attempt holds over time, where that is not simply its job's size.

use rackem_accounting::{Cause, Loss, LossKind, Node, Run, Size};
use rackem_state::{AttemptId, State, Time};

/// What an attempt has on its nodes now.
#[derive(Debug, Default)]
pub struct Holdings {
    size: Size,
    /// These two are GPUs that do no work while the rest of the attempt does.
    in_grace: u32,
    kept: u32,
}

impl Holdings {
    /// `nodes` are the record's.
    pub fn of(id: AttemptId, gpus_per_node: u32, state: &State, nodes: &[Node], now: Time) -> Holdings {
        let mut holdings = Holdings { size: Size { from: now, ..Size::default() }, ..Holdings::default() };
        let Some(attempt) = state.live_job(id).and_then(|job| job.attempt()) else { return holdings };
        for member in attempt.members.iter().filter(|member| !member.vacant) {
            let Some(hold) = state.node(&member.node).and_then(|node| node.holds_of(id).next()) else { continue };
            holdings.size.nodes.extend(crate::cluster::number_of(&member.node, nodes));
            if hold.extra {
                holdings.size.extra_gpus += gpus_per_node;
            } else {
                holdings.size.gpus += gpus_per_node;
            }
            // The grace of a whole attempt is in its run's own times.
            if hold.stopped_at.is_some() && attempt.stopped.is_none() {
                holdings.in_grace += gpus_per_node;
            } else if hold.spare {
                holdings.kept += gpus_per_node;
            }
        }
        holdings
    }

    /// They last until the run's end, unless others are written before that.
    pub fn write(self, run: &mut Run, end: Time) {
        let now = self.size.from;
        // Only these are left open, and each write adds its own last.
        let open = run.losses.iter_mut().rev().take_while(|loss| loss.until == end);
        open.for_each(|loss| loss.until = now);
        let idle = [(LossKind::Grace, Cause::Preemption, self.in_grace), (LossKind::Restart, Cause::Fault, self.kept)];
        for (kind, cause, gpus) in idle {
            run.losses.extend((gpus > 0).then_some(Loss { kind, cause, from: now, until: end, gpus }));
        }

        run.sizes.pop_if(|last| last.from == now);
        let is_same = |last: &Size| (last.gpus, &last.nodes) == (self.size.gpus, &self.size.nodes);
        if !run.sizes.last().is_some_and(is_same) {
            run.sizes.push(self.size);
        }
    }
}

/// Adds losses that are over, ahead of those that [`Holdings::write`] has left open until `end`.
pub fn add_losses(run: &mut Run, losses: Vec<Loss>, end: Time) {
    let open = run.losses.iter().rev().take_while(|loss| loss.until == end).count();
    let place = run.losses.len() - open;
    run.losses.splice(place..place, losses);
}
