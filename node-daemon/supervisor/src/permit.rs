//! The time until which an attempt's tasks may run on this node. After that they are frozen. Pure.
//!
//! Times are the node's own. A renewal counts from when the node asked for it, so no delay of the answer can carry
//! the permit past what the leader will wait for.

use rackem_proto::node::Renewal;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Permit {
    until_ms: u64,
}

impl Permit {
    /// It may count from the start of preparing, since nothing runs until a leader has heard of that.
    pub fn new(length_ms: u64, now_ms: u64) -> Option<Permit> {
        (length_ms > 0).then(|| Permit { until_ms: now_ms.saturating_add(length_ms) })
    }

    /// A leader knows that the attempt is current, so its word also renews a permit that lapsed long ago.
    pub fn from_leader(asked_ms: u64, length_ms: u64) -> Renewal {
        Renewal { from_ms: 0, until_ms: asked_ms.saturating_add(length_ms) }
    }

    /// A permit that had lapsed before the renewal's start stays so, since a leader may have replaced the attempt.
    pub fn renew(&mut self, renewal: Renewal) {
        if renewal.from_ms <= self.until_ms {
            self.until_ms = self.until_ms.max(renewal.until_ms);
        }
    }

    pub fn left_ms(&self, now_ms: u64) -> u64 {
        self.until_ms.saturating_sub(now_ms)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_leader_renews_a_permit_that_lapsed_while_there_was_one() {
        let mut permit = Permit::new(100, 0).unwrap();
        permit.renew(Renewal { from_ms: 101, until_ms: 500 });
        assert_eq!(permit.left_ms(100), 0);
        permit.renew(Renewal { from_ms: 100, until_ms: 500 });
        assert_eq!(permit.left_ms(400), 100);
        permit.renew(Permit::from_leader(900, 100));
        permit.renew(Permit::from_leader(800, 100));
        assert_eq!(permit.left_ms(950), 50);
        assert_eq!(Permit::new(0, 5), None);
    }
}
