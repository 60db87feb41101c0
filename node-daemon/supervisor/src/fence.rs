//! `--fence-after`: the time by which a node must have stopped an attempt, unless a leader renews it. Pure.
//!
//! Times are the node's own. A renewal names the moment at which the node sent a report, so no delay
//! of the answer can carry the fence past what the leader will wait for.

/// Between SIGTERM and SIGKILL at a fence. It is fixed, because the controller's margin counts on it.
pub const GRACE_MS: u64 = 1_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fence {
    after_ms: u64,
    closes_at_ms: u64,
}

impl Fence {
    /// It may count from the start of preparing, since nothing runs until a leader has heard of that.
    pub fn new(after_ms: u64, now_ms: u64) -> Option<Fence> {
        (after_ms > 0).then(|| Fence { after_ms, closes_at_ms: now_ms.saturating_add(after_ms) })
    }

    /// A fence that has closed stays closed: the next attempt may be running.
    pub fn renew(&mut self, confirmed_ms: u64, now_ms: u64) {
        if self.left_ms(now_ms) > 0 {
            self.closes_at_ms = self.closes_at_ms.max(confirmed_ms.saturating_add(self.after_ms));
        }
    }

    pub fn left_ms(&self, now_ms: u64) -> u64 {
        self.closes_at_ms.saturating_sub(now_ms)
    }

    pub fn reason(&self) -> String {
        format!("fenced: the node heard from no leader for {}", rackem_text::Span(self.after_ms))
    }
}

#[cfg(test)]
mod tests {
    use super::Fence;

    #[test]
    fn it_counts_from_the_sending_and_never_reopens() {
        let mut fence = Fence::new(100, 0).unwrap();
        fence.renew(40, 99);
        fence.renew(10, 99);
        assert_eq!(fence.left_ms(99), 41);
        fence.renew(139, 140);
        assert_eq!(fence.left_ms(140), 0);
        assert_eq!(Fence::new(0, 5), None);
    }
}
