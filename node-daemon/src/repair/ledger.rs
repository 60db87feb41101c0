//! Which repair orders the node has taken, and how they ended. Pure.

use rackem_proto::node::{RepairOrder, RepairRecord, Repaired, Repairs};

/// More than the last, because after a reboot a deposed leader's older order counts as current.
const REMEMBERED: usize = 16;

#[derive(Debug, Clone, Default)]
pub struct Ledger(pub Repairs);

impl Ledger {
    fn find(&self, id: u64) -> Option<&RepairRecord> {
        self.0.taken.iter().find(|record| record.order.as_ref().is_some_and(|order| order.id == id))
    }

    /// The controller thinks the node empty, but it may not know of a stray attempt or a running epilog.
    pub fn is_due(&self, order: &RepairOrder, is_empty: bool) -> bool {
        self.find(order.id).is_none() && (is_empty || order.only_check)
    }

    /// Must be on disk before the hook starts.
    pub fn take(&mut self, order: RepairOrder, boot_id: &str) {
        let taken = &mut self.0.taken;
        taken.push(RepairRecord { order: Some(order), boot_id: boot_id.into(), finished: false, failure: None });
        taken.drain(..taken.len().saturating_sub(REMEMBERED));
    }

    /// The order in hand, and the boot in which it was taken.
    pub fn unfinished(&self) -> Option<(RepairOrder, &str)> {
        let record = self.0.taken.last().filter(|record| !record.finished)?;
        Some((record.order.clone()?, &record.boot_id))
    }

    pub fn finish(&mut self, failure: Option<String>) {
        if let Some(record) = self.0.taken.last_mut() {
            (record.finished, record.failure) = (true, failure);
        }
    }

    /// For a report: the end of the order that the controller has given, or else the last end.
    pub fn answer(&self, order: Option<&RepairOrder>) -> Option<Repaired> {
        let asked = order.and_then(|order| self.find(order.id));
        let record = asked.into_iter().chain(self.0.taken.iter().rev()).find(|record| record.finished)?;
        Some(Repaired { id: record.order.as_ref()?.id, failure: record.failure.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_order_is_taken_once_and_only_on_an_empty_node() {
        let [first, second] = [1, 2].map(|id| RepairOrder { id, ..Default::default() });
        let mut ledger = Ledger::default();
        assert!(!ledger.is_due(&first, false));
        assert!(ledger.is_due(&RepairOrder { only_check: true, ..first.clone() }, false));
        ledger.take(first.clone(), "a");
        assert!(!ledger.is_due(&first, true));
        assert_eq!((ledger.unfinished(), ledger.answer(Some(&first))), (Some((first.clone(), "a")), None));
        ledger.finish(Some("no".into()));
        ledger.take(second, "b");
        ledger.finish(None);
        assert!(!ledger.is_due(&first, true));
        assert_eq!(ledger.answer(Some(&first)), Some(Repaired { id: 1, failure: Some("no".into()) }));
        assert_eq!(ledger.answer(None), Some(Repaired { id: 2, failure: None }));
    }
}
