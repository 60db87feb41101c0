//! P13: what a controller keeps in memory of its past, by count.

use super::Findings;
use crate::History;
use crate::history::{Stock, Tally};
use crate::lab::SNAPSHOT_EVERY;

/// As docs/contributor/storage.md gives them.
fn limit(stock: Stock) -> u64 {
    match stock {
        Stock::FinishedJobs => 2_000,
        Stock::RequestKeys => 4_096,
        Stock::LogEntries => SNAPSHOT_EVERY,
    }
}

pub fn check(history: &History, findings: &mut Findings) {
    // Until there have been more than the limit, keeping to it shows nothing.
    for &Tally { stock, made, kept } in history.tallies.iter().filter(|tally| tally.made > limit(tally.stock)) {
        findings.require(kept <= limit(stock), || {
            format!("a controller keeps {kept} {stock:?} after {made} were made, and may keep {}", limit(stock))
        });
    }
}

#[cfg(test)]
mod tests {
    use super::super::made_up::MadeUp;
    use super::*;

    #[test]
    fn only_a_history_past_the_limit_is_a_case() {
        let found = |made, kept| {
            let tally = Tally { stock: Stock::FinishedJobs, made, kept };
            let findings = MadeUp::job(1).with(|history| history.tallies.push(tally)).findings(check);
            (findings.judged, findings.violations.len())
        };
        assert_eq!([found(2_000, 2_000), found(2_001, 2_000), found(2_001, 2_001)], [(0, 0), (1, 0), (1, 1)]);
    }
}
