//! Who is to blame for the failures so far.

use std::collections::{BTreeMap, BTreeSet};

use super::Outcome;
use super::evidence::{BlockId, Evidence, Group, Path, TrayId};

/// The failures that convict if nothing else in the search has failed.
const FEWEST_FAILURES: u32 = 3;
/// Those that convict otherwise. At 1% each, three in a row strike one of 5,000 good trays once in 200 searches.
const FAILURES_AMONG_OTHERS: u32 = 4;
/// A tray that has failed this often in any company needs only the fewest failures of its own.
const MANY_FAILURES: u32 = 5;
/// Of a tray's own failures, this many must have been beside other trays.
const FAILURES_IN_COMPANY: u32 = 2;

#[derive(Debug, Default)]
pub struct Verdict {
    /// The suspects that keep failing beside good trays.
    failing: BTreeSet<TrayId>,
    /// The blocks of each group that keeps failing, although each of its trays has passed in another.
    failing_together: BTreeSet<BTreeSet<BlockId>>,
    /// Such groups that have not yet failed often enough, smallest first.
    pub to_repeat: Vec<Vec<TrayId>>,
}

/// The failures that only one tray explains.
#[derive(Default)]
struct OwnFailures {
    all: u32,
    in_company: u32,
}

fn is_beyond_chance(failures: u32, failures_in_search: u32) -> bool {
    failures >= FAILURES_AMONG_OTHERS || (failures >= FEWEST_FAILURES && failures == failures_in_search)
}

/// Whether all of its trays have also passed together.
fn was_chance(failure: &Group, evidence: &Evidence) -> bool {
    let mut passes = evidence.tests_of(failure.trays[0]).filter(|test| test.outcome == Outcome::Pass);
    let is_alike = |pass: &Group| pass.path == failure.path || failure.trays.len() == 1;
    passes.any(|pass| is_alike(pass) && failure.trays.iter().all(|tray| pass.has(*tray)))
}

impl Verdict {
    pub fn of(evidence: &Evidence) -> Verdict {
        let mut own: BTreeMap<TrayId, OwnFailures> = BTreeMap::new();
        let mut unexplained: BTreeMap<&[TrayId], u32> = BTreeMap::new();
        for failure in evidence.failures() {
            let mut culprits = failure.trays.clone();
            culprits.retain(|tray| !evidence.is_cleared_of(*tray, failure));
            if culprits.is_empty() && !was_chance(failure, evidence) {
                *unexplained.entry(&failure.trays).or_default() += 1;
            }
            if culprits.len() > 1 {
                culprits.retain(|tray| !evidence.trays[*tray].has_passed());
            }
            if let [culprit] = culprits[..] {
                let own = own.entry(culprit).or_default();
                own.all += 1;
                own.in_company += u32::from(failure.trays.len() > 1);
            }
        }

        let in_search = evidence.failures().count() as u32;
        let mut verdict = Verdict::default();
        for (id, own) in own {
            let tray = &evidence.trays[id];
            let has_failed_often = own.all >= FEWEST_FAILURES && tray.failures() >= MANY_FAILURES;
            let is_certain = has_failed_often || is_beyond_chance(own.all, in_search);
            if tray.is_suspect && is_certain && own.in_company >= FAILURES_IN_COMPANY {
                verdict.failing.insert(id);
            }
        }

        let mut unexplained = Vec::from_iter(unexplained);
        unexplained.sort_by_key(|(trays, _)| trays.len());
        for (trays, failures) in unexplained {
            let blocks = BTreeSet::from_iter(trays.iter().filter_map(|tray| evidence.trays[*tray].block));
            let has_suspect = trays.iter().any(|tray| evidence.trays[*tray].is_suspect);
            if !has_suspect || verdict.failing_together.iter().any(|blamed| blamed.is_subset(&blocks)) {
                continue;
            }
            if is_beyond_chance(failures, in_search) {
                verdict.failing_together.insert(blocks);
            } else {
                verdict.to_repeat.push(trays.to_vec());
            }
        }
        verdict
    }

    pub fn has_culprit(&self) -> bool {
        !self.failing.is_empty() || !self.failing_together.is_empty()
    }

    pub fn is_failing(&self, tray: TrayId) -> bool {
        self.failing.contains(&tray)
    }

    fn has_failing_tray(&self, group: &Group) -> bool {
        // Either may be thousands.
        if self.failing.len() < group.trays.len() {
            self.failing.iter().any(|tray| group.has(*tray))
        } else {
            group.trays.iter().any(|tray| self.is_failing(*tray))
        }
    }

    /// The tray's failures on this path, of which it is not cleared, and which no failing tray explains.
    pub fn open_failures(&self, tray: TrayId, path: Path, evidence: &Evidence) -> u32 {
        if evidence.trays[tray].on(path).failed == 0 {
            return 0;
        }
        let failures = evidence.tests_of(tray).filter(|test| test.outcome == Outcome::Fail && test.path == path);
        let uncleared = failures.filter(|test| !evidence.is_cleared_of(tray, test));
        uncleared.filter(|test| !self.has_failing_tray(test)).count() as u32
    }

    /// A failing tray is itself bad if another of its block passes where it fails, or if no other is known.
    fn is_bad(&self, tray: TrayId, evidence: &Evidence) -> bool {
        let differs_on = |path| {
            let own = evidence.trays[tray].on(path);
            let mut block = evidence.block_of(tray).iter();
            own.failed > 0 && own.passed == 0 && block.any(|other| evidence.trays[*other].is_good_on(path))
        };
        self.is_failing(tray)
            && (evidence.block_of(tray).len() == 1 || differs_on(Path::Within) || differs_on(Path::Across))
    }

    pub fn bad_trays(&self, evidence: &Evidence) -> Vec<TrayId> {
        self.failing.iter().copied().filter(|tray| self.is_bad(*tray, evidence)).collect()
    }

    pub fn suspect_blocks(&self, evidence: &Evidence) -> BTreeSet<BlockId> {
        if !evidence.has_pass() {
            return BTreeSet::new();
        }
        let fails_with_its_block = |tray: &TrayId| {
            let keeps_failing = |path| self.open_failures(*tray, path, evidence) >= FEWEST_FAILURES;
            let fails = self.is_failing(*tray) || keeps_failing(Path::Within) || keeps_failing(Path::Across);
            fails && !self.is_bad(*tray, evidence)
        };
        let of_trays = evidence.suspects().filter(fails_with_its_block).filter_map(|tray| evidence.trays[tray].block);
        of_trays.chain(self.failing_together.iter().flatten().copied()).collect()
    }

    pub fn untested(&self, evidence: &Evidence) -> Vec<TrayId> {
        let is_in_doubt = |tray: &TrayId| {
            let is_open = |path| self.open_failures(*tray, path, evidence) > 0;
            let is_cleared = evidence.trays[*tray].has_passed() && !is_open(Path::Within) && !is_open(Path::Across);
            if self.is_failing(*tray) { !self.is_bad(*tray, evidence) } else { !is_cleared }
        };
        evidence.suspects().filter(is_in_doubt).collect()
    }
}
