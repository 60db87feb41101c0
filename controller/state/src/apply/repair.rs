//! A node's troubles, and the steps of its repair. Whatever the planner asks, no hook is ordered beside a
//! running attempt, and no node returns with a trouble.

use super::RefusalKind::{Conflict, Invalid};
use super::{Change, Refusal};
use crate::command::{Diagnose, SetPhase};
use crate::{Diagnosis, Failure, Node, NodeName, PastRepair, Phase, Repair, Time, Trouble, limits};

fn begun(trouble: &Trouble, now: Time) -> Repair {
    Repair {
        cause: trouble.message.clone(),
        fatal: trouble.fatal,
        since: now,
        phase: Phase::Draining,
        phase_since: now,
        note: String::new(),
        order: 0,
        only_check: false,
        needed_person: false,
        acquitted: false,
    }
}

impl Change<'_> {
    pub(super) fn diagnose(&mut self, Diagnose { node: name, troubles }: Diagnose) -> Result<(), Refusal> {
        let (old, now) = (self.known(&name)?, self.state.now());
        if troubles.len() > limits::TROUBLES {
            return Err(Invalid.because(format!("{name} has more than {} troubles", limits::TROUBLES)));
        }
        let fatal = troubles.iter().find(|trouble| trouble.fatal).filter(|_| !old.has_failed()).cloned();
        let dated = troubles.into_iter().map(|trouble| {
            let known = old.troubles.iter().find(|known| known.trouble.check == trouble.check);
            Diagnosis { since: known.map_or(now, |known| known.since), trouble }
        });
        self.state.edit_node(&name, |node| {
            node.troubles = dated.collect();
            if let Some(trouble) = &fatal {
                let repair = node.repair.get_or_insert_with(|| begun(trouble, now));
                (repair.fatal, repair.cause) = (true, trouble.message.clone());
            }
        });
        if let Some(trouble) = fatal {
            self.note_casualty(&name, true);
            self.lose_attempts(&Failure::of_node(&name, trouble.message));
            self.dismiss_all_on(&name);
        }
        Ok(())
    }

    pub(super) fn set_phase(&mut self, SetPhase { node: name, phase, note }: SetPhase) -> Result<(), Refusal> {
        let (node, now) = (self.known(&name)?, self.state.now());
        let stale = || Conflict.because(format!("the repair of {name} has moved on"));
        let Some(repair) = &node.repair else {
            let trouble = node.worst_trouble().filter(|_| phase == Some(Phase::Draining)).ok_or_else(stale)?;
            self.state.edit_node(&name, |node| node.repair = Some(begun(trouble, now)));
            self.drop_spares(&name);
            return Ok(());
        };
        match (repair.phase, phase) {
            (Phase::Draining, Some(Phase::Running)) if node.holds.iter().any(|hold| hold.stopped_at.is_none()) => {
                Err(Conflict.because(format!("{name} is not empty")))
            }
            (Phase::Draining, Some(next @ (Phase::Running | Phase::Quarantined)))
            | (Phase::Running | Phase::Checking, Some(next @ Phase::NeedsPerson))
            | (Phase::Checking, Some(next @ Phase::Draining)) => {
                self.enter(&name, next, note);
                Ok(())
            }
            (Phase::Quarantined, None) | (_, Some(_)) => Err(stale()),
            (_, None) if !node.troubles.is_empty() => Err(Conflict.because(format!("{name} still has a trouble"))),
            (_, None) => {
                self.end_repair(&node, repair);
                Ok(())
            }
        }
    }

    fn enter(&mut self, name: &NodeName, phase: Phase, note: String) {
        let now = self.state.now();
        // The time keeps it apart from the orders that a restored backup does not know.
        let order = now.0.wrapping_add(self.state.next_sequence());
        self.state.edit_node(name, |node| {
            let Some(repair) = &mut node.repair else { return };
            (repair.phase, repair.phase_since, repair.note) = (phase, now, note);
            repair.needed_person |= matches!(phase, Phase::NeedsPerson | Phase::Quarantined | Phase::Checking);
            if matches!(phase, Phase::Running | Phase::Checking) {
                (repair.order, repair.only_check) = (order, phase == Phase::Checking);
            }
            if phase == Phase::Running && !repair.acquitted {
                node.repaired_at.push(now);
                node.repaired_at.drain(..node.repaired_at.len().saturating_sub(limits::REPAIRS_COUNTED as usize));
            }
        });
    }

    /// An operator has resumed the node. A hook that is running may be about to reboot it, and is left to finish.
    pub(super) fn vouch_for(&mut self, name: &NodeName) {
        self.state.edit_node(name, |node| node.repaired_at.clear());
        if self.state.node(name).and_then(|node| node.repair.as_ref()).is_some_and(|one| one.phase != Phase::Running) {
            self.enter(name, Phase::Checking, String::new());
        }
    }

    fn end_repair(&mut self, node: &Node, repair: &Repair) {
        let (now, history) = (self.state.now(), self.state.policy().history);
        self.state.edit_node(&node.name, |node| node.repair = None);
        // A warning that went away by itself was never repaired.
        if repair.order == 0 {
            return;
        }
        let clearance = self.clearance_on_arrival(node.record.clearance);
        self.state.edit_node(&node.name, |node| (node.record.clearance, node.record.tested_at) = (clearance, None));
        let past = &mut self.state.past_repairs;
        past.push_back(PastRepair {
            node: node.name.clone(),
            cause: repair.cause.clone(),
            from: repair.since,
            until: now,
            needed_person: repair.needed_person,
        });
        while past.len() > limits::PAST_REPAIRS || past.front().is_some_and(|old| now.since(old.until) > history) {
            past.pop_front();
        }
    }
}
