//! Which groups the next round tests.

use std::cmp::Reverse;

use super::evidence::{BlockId, Evidence, Path, TrayId};
use super::lineup::Lineup;
use super::verdict::Verdict;

/// After this many failures on a path, a tray is tested there only beside good trays.
const MAX_BLIND_FAILURES: u32 = 4;
/// A partner that has failed this often and never passed is no longer believed good.
const MAX_PARTNER_FAILURES: u32 = 2;
/// About how many blocks a first test across blocks spans.
const BLOCKS_IN_GROUP: usize = 16;

struct Round<'a> {
    evidence: &'a Evidence,
    verdict: &'a Verdict,
    lineup: Lineup<'a>,
}

/// Empty if there is nothing more to learn.
pub fn plan(evidence: &Evidence, verdict: &Verdict) -> Vec<Vec<TrayId>> {
    let mut round = Round { evidence, verdict, lineup: Lineup::new(evidence) };
    let blocks = 0..evidence.blocks.len();
    let open = Vec::from_iter(blocks.map(|block| (block, round.open_in(block))).filter(|(_, open)| !open.is_empty()));
    open.iter().for_each(|(block, open)| round.narrow_down(*block, open));
    let lacking = round.borrow_from_other_blocks(open.iter().flat_map(|(_, open)| open).copied());
    open.iter().for_each(|(block, open)| round.seek_good_trays(*block, open));
    round.prove_other_blocks(lacking);
    round.repeat_unexplained();
    round.narrow_down_across();
    // Once there is a culprit, the job that waits for it is not kept waiting for first tests alone.
    if !round.lineup.groups.is_empty() || !verdict.has_culprit() {
        round.start_across();
    }
    round.lineup.groups
}

impl Round<'_> {
    fn can_test(&self, tray: TrayId) -> bool {
        self.lineup.is_free(tray) && self.evidence.trays[tray].is_testable() && !self.verdict.is_failing(tray)
    }

    fn is_good(&self, tray: TrayId, path: Path) -> bool {
        self.evidence.trays[tray].is_good_on(path) && self.can_test(tray)
    }

    /// It has passed something, or is a partner that is still believed good.
    fn is_trusted(&self, id: TrayId) -> bool {
        let tray = &self.evidence.trays[id];
        let is_believed = !tray.is_suspect && tray.failures() < MAX_PARTNER_FAILURES;
        (tray.has_passed() || is_believed) && self.can_test(id)
    }

    fn in_block(&self, block: BlockId, is_chosen: impl Fn(TrayId) -> bool) -> Vec<TrayId> {
        self.evidence.blocks[block].iter().copied().filter(|tray| is_chosen(*tray)).collect()
    }

    /// The suspects that have yet to pass within their block.
    fn open_in(&self, block: BlockId) -> Vec<TrayId> {
        self.in_block(block, |id| {
            let tray = &self.evidence.trays[id];
            tray.is_suspect && !tray.is_good_on(Path::Within) && self.can_test(id)
        })
    }

    /// The partners that have yet to pass within their block. Those that shared a failure come first, since their
    /// pass lays it on the suspect.
    fn unproven_in(&self, block: BlockId) -> Vec<TrayId> {
        let trays = &self.evidence.trays;
        let is_unproven = |id: TrayId| !trays[id].is_suspect && !trays[id].is_good_on(Path::Within);
        let mut unproven = self.in_block(block, |id| is_unproven(id) && self.is_trusted(id));
        unproven.retain(|id| trays[*id].within.failed < MAX_BLIND_FAILURES);
        unproven.sort_by_key(|id| Reverse(trays[*id].failures()));
        unproven
    }

    /// Tests the block's suspects together, then in pairs, and then each beside a good tray of the block.
    fn narrow_down(&mut self, block: BlockId, open: &[TrayId]) {
        let evidence = self.evidence;
        let mut good = self.in_block(block, |tray| self.is_good(tray, Path::Within));
        let (fresh, mut doubted): (Vec<_>, Vec<_>) = open.iter().partition(|id| evidence.trays[**id].within.is_empty());
        let has_company = match fresh[..] {
            [] => true,
            [only] => self.lineup.pair(only, &mut good) || self.lineup.pair(only, &mut self.unproven_in(block)),
            _ => false,
        };
        if !has_company {
            self.lineup.add(fresh);
        }

        if doubted.len() > good.len() {
            let unsplit = Vec::from_iter(doubted.iter().copied().filter(|tray| !evidence.was_in_small_group(*tray)));
            self.lineup.pair_up(&unsplit);
            if let Some(odd) = unsplit.iter().find(|tray| self.lineup.is_free(**tray)).filter(|_| unsplit.len() > 1) {
                self.lineup.join_last(*odd);
            }
        }
        // With few good trays, those go first that are likely to become good ones.
        doubted.sort_by_key(|id| (!evidence.trays[*id].has_passed(), evidence.trays[*id].within.failed));
        for tray in &doubted {
            self.lineup.pair(*tray, &mut good);
        }

        // A partner that shared a failure must pass, before that failure counts against the suspect.
        for partner in self.unproven_in(block) {
            if !doubted.is_empty() && evidence.trays[partner].within.failed > 0 {
                self.lineup.pair(partner, &mut good);
            }
        }
    }

    /// For the suspects that have passed nothing and have no good tray at home. Says how many still lack one.
    fn borrow_from_other_blocks(&mut self, open: impl Iterator<Item = TrayId>) -> usize {
        let trays = &self.evidence.trays;
        let waiting = Vec::from_iter(open.filter(|id| self.lineup.is_free(*id) && !trays[*id].has_passed()));
        if waiting.is_empty() {
            return 0;
        }
        let has_no_doubt = |id: TrayId| trays[id].has_passed() && trays[id].across.failed == 0;
        let mut good = self.lineup.pool(|id| self.is_good(id, Path::Across) || (has_no_doubt(id) && self.can_test(id)));
        let mut others = self.lineup.pool(|id| trays[id].has_passed() && self.can_test(id));
        let mut is_paired = |id| self.lineup.pair_across(id, &mut good) || self.lineup.pair_across(id, &mut others);
        waiting.into_iter().filter(|id| !is_paired(*id)).count()
    }

    /// For the suspects that have no good tray to stand beside: proves partners, and tries new pairs.
    fn seek_good_trays(&mut self, block: BlockId, open: &[TrayId]) {
        let trays = &self.evidence.trays;
        let is_waiting = |id: &TrayId| self.lineup.is_free(*id) && trays[*id].within.failed < MAX_BLIND_FAILURES;
        let mut waiting = Vec::from_iter(open.iter().copied().filter(is_waiting));
        let lacks_good_tray = !self.evidence.blocks[block].iter().any(|id| trays[*id].is_good_on(Path::Within));
        let is_doubted = open.iter().any(|id| trays[*id].within.failed > 0);
        let mut unproven = self.unproven_in(block);
        if is_doubted && lacks_good_tray {
            self.lineup.pair_up(&unproven[..unproven.len().min(open.len().next_multiple_of(2))]);
        }
        waiting.sort_by_key(|id| (!trays[*id].has_passed(), trays[*id].within.failed));
        for tray in &waiting {
            self.lineup.pair(*tray, &mut unproven);
        }
        self.lineup.pair_up(&waiting);
        if let [only] = self.evidence.blocks[block][..]
            && waiting == [only]
            && !trays[only].has_passed()
        {
            self.lineup.add(vec![only]);
        }
    }

    /// Tests about this many partners in the blocks that have no suspects, to have good trays to borrow.
    fn prove_other_blocks(&mut self, mut wanted: usize) {
        for (block, trays) in self.evidence.blocks.iter().enumerate() {
            if wanted == 0 || self.evidence.trays[trays[0]].is_suspect {
                continue;
            }
            let mut unproven = self.unproven_in(block);
            unproven.truncate(wanted.next_multiple_of(2));
            wanted = wanted.saturating_sub(unproven.len());
            if trays.len() == 1 && unproven.len() == 1 {
                self.lineup.add(unproven);
            } else {
                self.lineup.pair_up(&unproven);
            }
        }
    }

    fn repeat_unexplained(&mut self) {
        for group in &self.verdict.to_repeat {
            if group.iter().all(|tray| self.can_test(*tray)) {
                self.lineup.add(group.clone());
            }
        }
    }

    /// Tests each tray of a group that spanned blocks and did not pass, beside a good tray of another block.
    fn narrow_down_across(&mut self) {
        let (evidence, trays) = (self.evidence, &self.evidence.trays);
        let is_doubted = |id: &TrayId| {
            let tray = &trays[*id];
            let has_doubt = tray.across.untested > 0 || self.verdict.open_failures(*id, Path::Across, evidence) > 0;
            has_doubt && tray.has_passed() && !tray.is_good_on(Path::Across) && self.can_test(*id)
        };
        let mut doubted = Vec::from_iter(evidence.suspects().filter(is_doubted));
        if doubted.is_empty() {
            return;
        }
        doubted.sort_by_key(|id| trays[*id].across.failed);
        let may_try = |id: TrayId| trays[id].across.failed < MAX_BLIND_FAILURES;
        let mut good = self.lineup.pool(|id| self.is_good(id, Path::Across));
        let mut others = self.lineup.pool(|id| self.is_trusted(id) && may_try(id));
        let mut lacking = Vec::new();
        for tray in doubted.iter().copied() {
            if !self.lineup.pair_across(tray, &mut good) && may_try(tray) {
                self.lineup.pair_across(tray, &mut others);
                lacking.push(tray);
            }
        }

        // Another tray of its block shows whether the fault is the tray's or the block's.
        let mut blocks = Vec::from_iter(doubted.iter().filter_map(|id| trays[*id].block));
        blocks.sort_unstable();
        blocks.dedup();
        for block in blocks.into_iter().map(|block| &evidence.blocks[block]) {
            let control = block.iter().find(|id| self.is_trusted(**id) && trays[**id].across.is_empty());
            if let Some(control) = control.filter(|_| !block.iter().any(|id| trays[*id].is_good_on(Path::Across))) {
                _ = self.lineup.pair_across(*control, &mut good) || self.lineup.pair_across(*control, &mut others);
            }
        }
        // And trays of two other blocks may give it a good one to stand beside.
        for tray in lacking {
            if let Some(control) = self.lineup.choose_across(tray, &mut others) {
                self.lineup.pair_across(control, &mut others);
            }
        }
    }

    /// Groups the trays that have passed only within their blocks by their places there.
    fn start_across(&mut self) {
        let trays = &self.evidence.trays;
        let is_ready = |id: TrayId| trays[id].is_suspect && trays[id].across.is_empty() && self.is_trusted(id);
        let mut blocks = Vec::from_iter((0..self.evidence.blocks.len()).map(|block| self.in_block(block, is_ready)));
        blocks.retain(|ready| !ready.is_empty());
        if let [ready] = &blocks[..] {
            let mut pool = self.lineup.pool(|id| self.is_trusted(id) && trays[id].across.failed == 0);
            let borrowed = Vec::from_iter(ready.iter().map_while(|id| self.lineup.choose_across(*id, &mut pool)));
            blocks.push(borrowed);
        }
        let bands = blocks.len().div_ceil(BLOCKS_IN_GROUP);
        for band in 0..bands {
            let mut band = Vec::from_iter(blocks.iter().skip(band).step_by(bands));
            band.sort_by_key(|ready| Reverse(ready.len()));
            // As many groups as the second largest block has trays, so that each spans blocks.
            let count = band.get(1).map_or(0, |second| second.len());
            for place in 0..count {
                let column = band.iter().flat_map(|ready| ready.iter().skip(place).step_by(count));
                self.lineup.add(column.copied().collect());
            }
        }
    }
}
