//! A node as a witness: it vouches for others only while it has no leader itself. Pure.

/// With the usual permit, a leader is missed after this long, which is several heartbeats.
const LONGEST_QUIET_MS: u64 = 5_000;

#[derive(Debug, Clone, Copy)]
pub struct Witness {
    led_ms: u64,
    vouched_ms: u64,
}

impl Witness {
    /// An earlier daemon may have done either until now.
    pub fn new(now_ms: u64) -> Witness {
        Witness { led_ms: now_ms, vouched_ms: now_ms }
    }

    /// A leader with a quorum has answered.
    pub fn hear_leader(&mut self, now_ms: u64) {
        self.led_ms = now_ms;
    }

    /// If it vouches for a permit of this length: for how long it has had no leader.
    pub fn answer(&mut self, permit_ms: u64, now_ms: u64) -> Option<u64> {
        let leaderless_ms = now_ms.saturating_sub(self.led_ms);
        if permit_ms == 0 || leaderless_ms < (permit_ms / 3).min(LONGEST_QUIET_MS) {
            return None;
        }
        self.vouched_ms = now_ms;
        Some(leaderless_ms)
    }

    pub fn unvouched_ms(&self, now_ms: u64) -> u64 {
        now_ms.saturating_sub(self.vouched_ms)
    }
}
