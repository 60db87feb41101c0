//! The search for bad trays: which groups to test next, and what the results come to.
//!
//! Each block is tested whole, a block that fails in pairs, and each tray of a pair that fails beside a good tray of
//! its block. Trays that have passed are then tested with trays of other blocks.
//! A partner comes from the suspect's own block where it can, because a bad NVLink passes beside a tray of another rack.

mod evidence;
mod figure;
mod lineup;
mod round;
#[cfg(test)]
mod tests;
mod verdict;

use std::collections::BTreeMap;

use evidence::Evidence;
pub use figure::judge_figure;
use verdict::Verdict;

/// No search takes more rounds than this.
pub const MAX_ROUNDS: usize = 16;
/// A check that has passed nowhere in this many rounds is taken to be broken itself.
const MAX_ROUNDS_WITH_NO_PASS: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Pass,
    Fail,
    /// The check could not run, which counts against nobody.
    Untested,
}

/// One run of the check, on a group of trays.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Test<T> {
    pub trays: Vec<T>,
    pub outcome: Outcome,
}

/// Each list is sorted. A suspect that is neither bad nor untested has passed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Finding<T, B> {
    /// Always suspects, never partners.
    pub bad: Vec<T>,
    /// Those in which a failure repeats that no tray explains.
    pub suspect_blocks: Vec<B>,
    /// The suspects that were neither convicted nor cleared.
    pub untested: Vec<T>,
    pub rounds: u32,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Next<T, B> {
    /// The groups of the next round. There is at least one, and no tray is in two.
    Test(Vec<Vec<T>>),
    Done(Finding<T, B>),
}

/// What to do after `rounds`, which are all the results so far. Both maps give each tray's block.
///
/// `partners` are further trays that may be borrowed, and may change between calls. They are believed good, but
/// count as good only once they have passed. A call takes time in proportion to the trays and their tests.
pub fn next<T: Ord + Clone, B: Ord + Clone>(
    suspects: &BTreeMap<T, B>,
    partners: &BTreeMap<T, B>,
    rounds: &[Vec<Test<T>>],
) -> Next<T, B> {
    let (evidence, names) = Evidence::gather(suspects, partners, rounds);
    let verdict = Verdict::of(&evidence);
    let max_rounds = if evidence.has_pass() { MAX_ROUNDS } else { MAX_ROUNDS_WITH_NO_PASS };
    let groups = if rounds.len() < max_rounds { round::plan(&evidence, &verdict) } else { Vec::new() };
    if !groups.is_empty() {
        return Next::Test(groups.into_iter().map(|group| names.trays(group)).collect());
    }
    Next::Done(Finding {
        bad: names.trays(verdict.bad_trays(&evidence)),
        suspect_blocks: names.blocks(verdict.suspect_blocks(&evidence)),
        untested: names.trays(verdict.untested(&evidence)),
        rounds: rounds.len() as u32,
    })
}
