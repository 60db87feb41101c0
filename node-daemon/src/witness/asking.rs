//! A node as one that needs witnesses: when to ask them, and what their answers add up to. Pure.

use rackem_proto::node::Renewal;

/// Between questions that have had no answer, at the most.
const LONGEST_RETRY_MS: u64 = 1_000;
/// Witnesses that have not answered for this long cannot be reached.
const PATIENCE_MS: std::ops::RangeInclusive<u64> = 2_000..=5_000;

/// What to ask every witness.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Question {
    pub sent_ms: u64,
    /// Zero only tries them.
    pub permit_ms: u64,
}

#[derive(Debug, Clone, Copy, Default)]
struct Seat {
    /// When the latest question that it has answered was sent.
    answered_ms: Option<u64>,
    vouched: Option<Renewal>,
}

/// What a tick asks of the caller.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Due {
    pub question: Option<Question>,
    pub renewal: Option<Renewal>,
}

/// For one panel. A new panel gets a new one.
#[derive(Debug)]
pub struct Asker {
    seats: Vec<Seat>,
    permit_ms: u64,
    is_exempt: bool,
    /// When the latest renewal was asked for.
    renewed_ms: Option<u64>,
    asked_ms: Option<u64>,
    /// Since when it has been trying the witnesses with no majority's answer.
    trying_since_ms: Option<u64>,
    reaches_panel: Option<bool>,
}

impl Asker {
    pub fn new(witnesses: usize, permit_ms: u64, is_exempt: bool) -> Asker {
        Asker {
            seats: vec![Seat::default(); witnesses],
            permit_ms,
            is_exempt,
            renewed_ms: None,
            asked_ms: None,
            trying_since_ms: None,
            reaches_panel: None,
        }
    }

    /// How often [`Asker::tick`] is to be called.
    pub fn interval_ms(&self) -> u64 {
        (self.permit_ms / 10).clamp(1, LONGEST_RETRY_MS)
    }

    /// Whether a majority answers. `None` until that is known.
    pub fn reaches_panel(&self) -> Option<bool> {
        self.reaches_panel
    }

    /// A leader has answered the report that was sent then.
    pub fn hear_leader(&mut self, sent_ms: u64) {
        self.renewed_ms = self.renewed_ms.max(Some(sent_ms));
    }

    /// Permits are asked for once a third of the last has passed. Otherwise the witnesses are tried once in a permit.
    pub fn tick(&mut self, has_attempts: bool, now_ms: u64) -> Due {
        let is_older = |time: Option<u64>, age_ms| time.is_none_or(|time| now_ms.saturating_sub(time) >= age_ms);
        let mut due = Due::default();
        let mut wants_permit = has_attempts && is_older(self.renewed_ms, self.permit_ms / 3);
        if wants_permit && self.is_exempt {
            due.renewal = Some(Renewal { from_ms: now_ms, until_ms: now_ms + self.permit_ms });
            (self.renewed_ms, wants_permit) = (Some(now_ms), false);
        }
        let is_trying = is_older(self.of_majority(|seat| seat.answered_ms), self.permit_ms);
        if is_trying {
            let since_ms = *self.trying_since_ms.get_or_insert(now_ms);
            if now_ms - since_ms >= (self.permit_ms / 2).clamp(*PATIENCE_MS.start(), *PATIENCE_MS.end()) {
                self.reaches_panel = Some(false);
            }
        }
        // A firewall is not hammered.
        let may_try = self.reaches_panel != Some(false) || is_older(self.asked_ms, self.permit_ms / 3);
        if wants_permit || (is_trying && may_try) {
            due.question = Some(Question { sent_ms: now_ms, permit_ms: if wants_permit { self.permit_ms } else { 0 } });
            self.asked_ms = Some(now_ms);
        }
        due
    }

    /// The witness in this place has answered the question sent at `sent_ms`. Gives what a majority has vouched for.
    pub fn hear(&mut self, place: usize, sent_ms: u64, leaderless_ms: Option<u64>, now_ms: u64) -> Option<Renewal> {
        let seat = self.seats.get_mut(place).filter(|seat| seat.answered_ms < Some(sent_ms))?;
        seat.answered_ms = Some(sent_ms);
        // One part in a hundred is for clocks that run at different rates.
        let from_ms = leaderless_ms.map(|span_ms| now_ms.saturating_sub(span_ms - span_ms / 100));
        seat.vouched = from_ms.map(|from_ms| Renewal { from_ms, until_ms: sent_ms + self.permit_ms });
        if self.of_majority(|seat| seat.answered_ms) >= Some(self.trying_since_ms.unwrap_or(0)) {
            (self.trying_since_ms, self.reaches_panel) = (None, Some(true));
        }

        let until_ms = self.of_majority(|seat| Some(seat.vouched?.until_ms))?;
        let vouchers = self.seats.iter().filter_map(|seat| seat.vouched).filter(|one| one.until_ms >= until_ms);
        let mut starts = Vec::from_iter(vouchers.map(|one| one.from_ms));
        starts.sort_unstable();
        self.renewed_ms = self.renewed_ms.max(Some(until_ms - self.permit_ms));
        Some(Renewal { from_ms: starts[self.seats.len() / 2], until_ms })
    }

    /// The latest time that a majority of the seats have reached.
    fn of_majority(&self, time: impl Fn(&Seat) -> Option<u64>) -> Option<u64> {
        let mut times = Vec::from_iter(self.seats.iter().filter_map(time));
        times.sort_unstable();
        times.into_iter().rev().nth(self.seats.len() / 2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERMIT: u64 = 9_000;

    #[test]
    fn half_of_the_witnesses_renew_nothing_and_the_last_to_have_had_a_leader_counts() {
        let mut asker = Asker::new(4, PERMIT, false);
        assert_eq!(asker.tick(true, 10_000).question, Some(Question { sent_ms: 10_000, permit_ms: PERMIT }));
        assert_eq!(asker.hear(0, 10_000, Some(5_000), 10_010), None);
        assert_eq!(asker.hear(1, 10_000, None, 10_010), None);
        assert_eq!(asker.hear(2, 10_000, Some(4_000), 10_010), None);
        assert_eq!(asker.hear(2, 10_000, Some(4_000), 10_010), None);
        assert_eq!(asker.hear(3, 10_000, Some(6_000), 10_010), Some(Renewal { from_ms: 6_050, until_ms: 19_000 }));
        assert_eq!(asker.tick(true, 12_999), Due::default());
        assert!(asker.tick(true, 13_000).question.is_some());
    }

    #[test]
    fn a_node_with_a_leader_only_tries_its_witnesses_and_finds_out_if_they_fall_silent() {
        let mut asker = Asker::new(1, PERMIT, false);
        let mut asked = Vec::new();
        for now_ms in (0..20_000).step_by(900) {
            asker.hear_leader(now_ms);
            asked.extend(asker.tick(true, now_ms).question.map(|question| (now_ms, question.permit_ms)));
            if now_ms == 0 {
                assert_eq!(asker.reaches_panel(), None);
                asker.hear(0, 0, None, 1);
            }
            assert_eq!(asker.reaches_panel(), Some(now_ms < 13_500), "{now_ms}");
        }
        assert_eq!(asked, [0, 9_000, 9_900, 10_800, 11_700, 12_600, 16_200, 19_800].map(|time| (time, 0)));
    }

    #[test]
    fn an_exempt_node_renews_only_what_has_not_lapsed() {
        let due = Asker::new(3, PERMIT, true).tick(true, 500);
        assert_eq!(due.renewal, Some(Renewal { from_ms: 500, until_ms: 9_500 }));
    }
}
