//! The results so far, by tray. Trays and blocks are numbered here, so that the rest of the search is not generic.

use std::collections::BTreeMap;

use super::{Outcome, Test};

/// A tray is left out once this many of its tests could not run: in its block, in a pair, and beside a good tray.
const MAX_UNTESTED: u32 = 3;
/// A group of up to this many trays is not split further. An odd tray makes a pair three.
const SMALL_GROUP: usize = 3;

/// Indices into [`Evidence::trays`] and [`Evidence::blocks`].
pub type TrayId = usize;
pub type BlockId = usize;

/// What a group exercises. A pass on one path says nothing of the other.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Path {
    /// One block's NVLink.
    Within,
    /// The network between blocks.
    Across,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Tally {
    pub passed: u32,
    pub failed: u32,
    pub untested: u32,
}

impl Tally {
    pub fn is_empty(self) -> bool {
        self == Tally::default()
    }
}

#[derive(Debug, Default)]
pub struct Tray {
    /// `None` for a partner that is no longer on offer.
    pub block: Option<BlockId>,
    pub is_suspect: bool,
    pub within: Tally,
    pub across: Tally,
    /// Indices into [`Evidence::tests`].
    tests: Vec<usize>,
}

impl Tray {
    pub fn on(&self, path: Path) -> Tally {
        match path {
            Path::Within => self.within,
            Path::Across => self.across,
        }
    }

    pub fn is_good_on(&self, path: Path) -> bool {
        self.on(path).passed > 0
    }

    pub fn has_passed(&self) -> bool {
        self.within.passed > 0 || self.across.passed > 0
    }

    pub fn failures(&self) -> u32 {
        self.within.failed + self.across.failed
    }

    pub fn is_testable(&self) -> bool {
        self.block.is_some() && self.within.untested + self.across.untested < MAX_UNTESTED
    }
}

#[derive(Debug)]
pub struct Group {
    /// Sorted.
    pub trays: Vec<TrayId>,
    pub path: Path,
    pub outcome: Outcome,
}

impl Group {
    pub fn has(&self, tray: TrayId) -> bool {
        self.trays.binary_search(&tray).is_ok()
    }
}

#[derive(Debug, Default)]
pub struct Evidence {
    /// The suspects come first, in order of name.
    pub trays: Vec<Tray>,
    /// Each block's suspects, and then its partners.
    pub blocks: Vec<Vec<TrayId>>,
    /// Oldest first.
    pub tests: Vec<Group>,
}

/// What the caller calls the numbered trays and blocks.
pub struct Names<'a, T, B> {
    trays: Vec<&'a T>,
    blocks: Vec<&'a B>,
}

impl<T: Ord + Clone, B: Ord + Clone> Names<'_, T, B> {
    pub fn trays(&self, ids: impl IntoIterator<Item = TrayId>) -> Vec<T> {
        sorted_names(&self.trays, ids)
    }

    pub fn blocks(&self, ids: impl IntoIterator<Item = BlockId>) -> Vec<B> {
        sorted_names(&self.blocks, ids)
    }
}

fn sorted_names<N: Ord + Clone>(names: &[&N], ids: impl IntoIterator<Item = usize>) -> Vec<N> {
    let mut chosen = Vec::from_iter(ids.into_iter().map(|id| names[id].clone()));
    chosen.sort();
    chosen
}

impl Evidence {
    pub fn gather<'a, T: Ord, B: Ord>(
        suspects: &'a BTreeMap<T, B>,
        partners: &'a BTreeMap<T, B>,
        rounds: &'a [Vec<Test<T>>],
    ) -> (Evidence, Names<'a, T, B>) {
        let mut evidence = Evidence::default();
        let mut names = Names { trays: Vec::new(), blocks: Vec::new() };
        let mut block_ids = BTreeMap::new();
        let others = partners.iter().filter(|(name, _)| !suspects.contains_key(name));
        for (id, (name, block)) in suspects.iter().chain(others).enumerate() {
            let block = *block_ids.entry(block).or_insert_with(|| {
                names.blocks.push(block);
                evidence.blocks.push(Vec::new());
                evidence.blocks.len() - 1
            });
            names.trays.push(name);
            evidence.blocks[block].push(id);
            evidence.trays.push(Tray { block: Some(block), is_suspect: id < suspects.len(), ..Tray::default() });
        }

        let mut tray_ids = BTreeMap::from_iter(names.trays.iter().copied().zip(0..));
        for test in rounds.iter().flatten().filter(|test| !test.trays.is_empty()) {
            let id_of = |name| {
                *tray_ids.entry(name).or_insert_with(|| {
                    names.trays.push(name);
                    evidence.trays.push(Tray::default());
                    evidence.trays.len() - 1
                })
            };
            let trays = test.trays.iter().map(id_of).collect();
            evidence.add(trays, test.outcome);
        }
        (evidence, names)
    }

    fn add(&mut self, mut trays: Vec<TrayId>, outcome: Outcome) {
        trays.sort_unstable();
        let path = self.path_of(&trays);
        for id in &trays {
            let tray = &mut self.trays[*id];
            let tally = if path == Path::Within { &mut tray.within } else { &mut tray.across };
            match outcome {
                Outcome::Pass => tally.passed += 1,
                Outcome::Fail => tally.failed += 1,
                Outcome::Untested => tally.untested += 1,
            }
            tray.tests.push(self.tests.len());
        }
        self.tests.push(Group { trays, path, outcome });
    }

    fn path_of(&self, group: &[TrayId]) -> Path {
        let trays = || group.iter().map(|id| &self.trays[*id]);
        let mut blocks = trays().filter_map(|tray| tray.block);
        let first = blocks.next();
        if blocks.any(|block| Some(block) != first) {
            return Path::Across;
        }
        // A former partner's block is not known. Suspects that had passed borrowed it for the other path.
        let has_former_partner = trays().any(|tray| tray.block.is_none());
        let mut suspects = trays().filter(|tray| tray.is_suspect).peekable();
        let had_passed = suspects.peek().is_some() && suspects.all(|tray| tray.is_good_on(Path::Within));
        if has_former_partner && had_passed { Path::Across } else { Path::Within }
    }

    pub fn has_pass(&self) -> bool {
        self.tests.iter().any(|test| test.outcome == Outcome::Pass)
    }

    pub fn suspects(&self) -> impl Iterator<Item = TrayId> {
        0..self.trays.partition_point(|tray| tray.is_suspect)
    }

    pub fn failures(&self) -> impl Iterator<Item = &Group> {
        self.tests.iter().filter(|test| test.outcome == Outcome::Fail)
    }

    pub fn tests_of(&self, tray: TrayId) -> impl Iterator<Item = &Group> {
        self.trays[tray].tests.iter().map(|test| &self.tests[*test])
    }

    /// It and the other trays of its block.
    pub fn block_of(&self, tray: TrayId) -> &[TrayId] {
        self.trays[tray].block.map_or(&[], |block| &self.blocks[block])
    }

    pub fn was_in_small_group(&self, tray: TrayId) -> bool {
        self.tests_of(tray).any(|test| test.trays.len() <= SMALL_GROUP)
    }

    /// How often the two have been in a small group together.
    pub fn meetings(&self, tray: TrayId, other: TrayId) -> usize {
        self.tests_of(tray).filter(|test| test.trays.len() <= SMALL_GROUP && test.has(other)).count()
    }

    /// Whether the tray has passed a test like this one.
    pub fn is_cleared_of(&self, tray: TrayId, test: &Group) -> bool {
        let tray = &self.trays[tray];
        if test.trays.len() == 1 { tray.has_passed() } else { tray.is_good_on(test.path) }
    }
}
