//! Searches of made-up fleets with planted faults. Tray 205 is the sixth of block 2.

use std::collections::{BTreeMap, BTreeSet};

use super::Outcome::{Fail, Pass, Untested};
use super::{Finding, MAX_ROUNDS, Next, Outcome, Test, judge_figure, next};

type Trays = BTreeMap<u32, u32>;
type Found = Finding<u32, u32>;

fn block(tray: u32) -> u32 {
    tray / 100
}

fn trays(names: impl IntoIterator<Item = u32>) -> Trays {
    names.into_iter().map(|tray| (tray, block(tray))).collect()
}

fn racks(sizes: &[u32]) -> Trays {
    trays((1..).zip(sizes).flat_map(|(rack, size)| 100 * rack..100 * rack + size))
}

fn spans_blocks(group: &[u32]) -> bool {
    group.iter().any(|tray| block(*tray) != block(group[0]))
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    Tray(u32),
    /// Shows only beside another tray of its block.
    NvLink(u32),
    /// Shows only beside a tray of another block.
    Nic(u32),
}

impl Fault {
    fn tray(self) -> u32 {
        let (Fault::Tray(tray) | Fault::NvLink(tray) | Fault::Nic(tray)) = self;
        tray
    }

    fn breaks(self, group: &[u32]) -> bool {
        group.contains(&self.tray())
            && match self {
                Fault::Tray(_) => true,
                Fault::NvLink(tray) => group.iter().any(|other| *other != tray && block(*other) == block(tray)),
                Fault::Nic(_) => spans_blocks(group),
            }
    }
}

fn fails_if(is_broken: bool) -> Outcome {
    if is_broken { Fail } else { Pass }
}

/// `partners` is given the number of rounds so far.
fn search_with(suspects: &Trays, partners: impl Fn(usize) -> Trays, mut check: impl FnMut(&[u32]) -> Outcome) -> Found {
    let mut rounds = Vec::new();
    loop {
        let partners = partners(rounds.len());
        let groups = match next(suspects, &partners, &rounds) {
            Next::Done(finding) => return finding,
            Next::Test(groups) => groups,
        };
        assert!(rounds.len() < MAX_ROUNDS && !groups.is_empty() && groups.iter().all(|group| !group.is_empty()));
        let mut all = groups.concat();
        all.sort_unstable();
        assert!(all.windows(2).all(|pair| pair[0] != pair[1]), "{groups:?} overlap");
        assert!(all.iter().all(|tray| suspects.contains_key(tray) || partners.contains_key(tray)));
        rounds.push(groups.into_iter().map(|trays| Test { outcome: check(&trays), trays }).collect());
    }
}

fn search(suspects: &Trays, check: impl FnMut(&[u32]) -> Outcome) -> Found {
    search_with(suspects, |_| Trays::new(), check)
}

/// Requires that just these trays are found, and gives the rounds that it took.
#[track_caller]
fn rounds_to_find(faults: &[Fault], suspects: &Trays, partners: &Trays) -> u32 {
    let check = |group: &[u32]| fails_if(faults.iter().any(|fault| fault.breaks(group)));
    let found = search_with(suspects, |_| partners.clone(), check);
    let bad = BTreeSet::from_iter(faults.iter().map(|fault| fault.tray()).filter(|tray| suspects.contains_key(tray)));
    let expected = Finding { bad: Vec::from_iter(bad), suspect_blocks: vec![], untested: vec![], rounds: found.rounds };
    assert_eq!(found, expected, "{faults:?}");
    found.rounds
}

fn rounds_in(sizes: &[u32], faults: &[Fault]) -> u32 {
    rounds_to_find(faults, &racks(sizes), &Trays::new())
}

#[test]
fn a_healthy_fleet_takes_a_round_within_blocks_and_one_across() {
    assert_eq!(rounds_in(&[], &[]), 0);
    assert_eq!(rounds_in(&[18], &[]), 1);
    for sizes in [&[8, 8][..], &[18, 2], &[1, 1, 1], &[18; 17]] {
        assert_eq!(rounds_in(sizes, &[]), 2, "{sizes:?}");
    }
}

#[test]
fn one_bad_tray_takes_three_rounds() {
    for sizes in [&[8, 8][..], &[18], &[4], &[7, 9], &[18, 17, 18]] {
        for tray in racks(sizes).into_keys() {
            assert_eq!(rounds_in(sizes, &[Fault::Tray(tray)]), 3, "{tray} of {sizes:?}");
            assert_eq!(rounds_in(sizes, &[Fault::NvLink(tray)]), 3, "{tray} of {sizes:?}");
        }
    }
}

#[test]
fn small_blocks_borrow_trays_of_other_blocks() {
    for sizes in [&[1, 1, 1, 1][..], &[2, 2], &[2, 2, 2], &[1, 8], &[3, 3], &[5, 5], &[1, 2, 3]] {
        for tray in racks(sizes).into_keys() {
            assert!(rounds_in(sizes, &[Fault::Tray(tray)]) <= 5, "{tray} of {sizes:?}");
        }
    }
    for tray in 100..103 {
        assert!(rounds_in(&[3], &[Fault::Tray(tray)]) <= 6);
    }
}

#[test]
fn two_bad_trays_take_at_most_five_rounds_even_in_one_pair() {
    let all = Vec::from_iter(racks(&[8, 8]).into_keys());
    for (place, first) in all.iter().enumerate() {
        for second in &all[place + 1..] {
            assert!(rounds_in(&[8, 8], &[Fault::Tray(*first), Fault::NvLink(*second)]) <= 5, "{first} {second}");
        }
    }
}

#[test]
fn most_of_a_rack_can_be_bad() {
    for good in [&[200, 201, 202, 203][..], &[201, 206, 211, 216], &[209]] {
        let faults = Vec::from_iter((200..218).filter(|tray| !good.contains(tray)).map(Fault::Tray));
        assert!(rounds_in(&[18, 18], &faults) <= 6, "{good:?}");
    }
}

#[test]
fn a_lone_suspect_is_tested_beside_partners_of_its_block() {
    let (suspect, fleet) = (trays([105]), racks(&[8, 8]));
    assert_eq!(rounds_to_find(&[], &suspect, &fleet), 2);
    assert_eq!(rounds_to_find(&[Fault::Tray(105)], &suspect, &fleet), 3);
    assert_eq!(rounds_to_find(&[Fault::NvLink(105)], &suspect, &fleet), 3);
    assert!(rounds_to_find(&[Fault::Nic(105)], &suspect, &fleet) <= 6);
    assert!(rounds_to_find(&[Fault::Tray(105)], &suspect, &trays([100, 101])) <= 4);
    assert!(rounds_to_find(&[Fault::Tray(105)], &suspect, &trays(200..204)) <= 4);
}

#[test]
fn a_bad_partner_convicts_nobody() {
    let (suspect, fleet) = (trays([105]), racks(&[8, 8]));
    for partner in fleet.keys().filter(|tray| **tray != 105) {
        rounds_to_find(&[Fault::Tray(*partner)], &suspect, &fleet);
        rounds_to_find(&[Fault::Tray(*partner), Fault::Tray(105)], &suspect, &fleet);
    }
}

#[test]
fn partners_may_come_and_go() {
    let partners =
        |round: usize| trays((101..118).chain(200..218).filter(|tray| !(*tray as usize + round).is_multiple_of(3)));
    let found = search_with(&trays([100]), partners, |group| fails_if(group.contains(&100)));
    assert_eq!((found.bad, found.suspect_blocks), (vec![100], vec![]));
    let each_once = |round: usize| trays([101 + round as u32, 200 + round as u32]);
    let found = search_with(&trays([100]), each_once, |_| Pass);
    assert_eq!(found, Finding { bad: vec![], suspect_blocks: vec![], untested: vec![], rounds: 2 });
}

#[test]
fn a_fault_that_shows_only_between_racks_is_found() {
    for sizes in [&[8, 8][..], &[18, 18, 18], &[1, 1, 1, 1]] {
        for tray in racks(sizes).into_keys() {
            assert!(rounds_in(sizes, &[Fault::Nic(tray)]) <= 7, "{tray} of {sizes:?}");
        }
    }
    rounds_in(&[8, 8, 8], &[Fault::Tray(100), Fault::Nic(304)]);
}

#[test]
fn a_block_is_blamed_when_no_tray_explains_the_failure() {
    fn in_second(group: &[u32]) -> usize {
        group.iter().filter(|tray| block(**tray) == 2).count()
    }
    let faults: [fn(&[u32]) -> bool; 5] = [
        |group| in_second(group) > 4,
        |group| in_second(group) > 1,
        |group| in_second(group) > 0,
        |group| in_second(group) > 0 && spans_blocks(group),
        |group| group.contains(&200) && group.contains(&201),
    ];
    for (case, is_broken) in faults.into_iter().enumerate() {
        let found = search(&racks(&[8, 8, 8]), |group| fails_if(is_broken(group)));
        assert!(found.rounds <= 8 && found.untested.iter().all(|tray| block(*tray) == 2), "case {case}: {found:?}");
        assert_eq!((found.bad, found.suspect_blocks), (vec![], vec![2]), "case {case}");
    }
    let found = search(&racks(&[8, 8]), |group| fails_if(spans_blocks(group)));
    assert_eq!((found.bad, found.suspect_blocks), (vec![], vec![1, 2]));
    // Either tray's NVLink would explain it.
    let found = search(&racks(&[2, 8]), |group| fails_if(Fault::NvLink(100).breaks(group)));
    assert_eq!((found.bad, found.suspect_blocks), (vec![], vec![1]));
}

#[test]
fn a_check_that_cannot_run_or_fails_everywhere_convicts_nobody() {
    for outcome in [Fail, Untested] {
        for (suspects, partners) in
            [(racks(&[8, 8]), trays([])), (trays([100]), racks(&[8, 8])), (racks(&[1]), trays([]))]
        {
            let found = search_with(&suspects, |_| partners.clone(), |_| outcome);
            assert!(found.bad.is_empty() && found.suspect_blocks.is_empty() && found.rounds <= 4, "{found:?}");
            assert_eq!(found.untested, Vec::from_iter(suspects.into_keys()));
        }
    }
}

#[test]
fn a_tray_that_cannot_be_tested_hides_no_other() {
    let check = |group: &[u32]| if group.contains(&100) { Untested } else { fails_if(group.contains(&105)) };
    let found = search(&racks(&[8, 8]), check);
    assert_eq!((found.bad, found.suspect_blocks, found.untested), (vec![105], vec![], vec![100]));
}

/// SplitMix64.
struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: u32) -> u32 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % u64::from(bound)) as u32
    }
}

#[test]
fn any_results_end_the_search_and_convict_only_suspects() {
    for seed in 0..500 {
        let mut dice = Dice(seed);
        let fleet = racks(&Vec::from_iter((0..=dice.below(4)).map(|_| 1 + dice.below(7))));
        let suspects = trays(fleet.keys().copied().filter(|_| dice.below(3) > 0));
        let partners =
            |round: usize| trays(fleet.keys().copied().filter(|tray| !(*tray as usize + round).is_multiple_of(4)));
        let found = search_with(&suspects, partners, |_| [Pass, Fail, Fail, Fail, Untested][dice.below(5) as usize]);
        assert!(found.bad.iter().all(|tray| suspects.contains_key(tray) && !found.untested.contains(tray)));
    }
}

/// 5,000 trays in racks of 18, of which 1 to 5 are bad, and a check that fails by chance once in 100.
/// Gives the number of searches that convicted a good tray.
fn search_flaky_fleets(seeds: std::ops::Range<u64>) -> usize {
    let name = |number: u32| 100 * (number / 18) + number % 18;
    let fleet = trays((0..5_000).map(name));
    let (mut mistaken, mut by_rounds) = (0, BTreeMap::<u32, u32>::new());
    for seed in seeds {
        let mut dice = Dice(seed);
        let count = 1 + dice.below(5);
        let plant = |_| [Fault::Tray, Fault::NvLink][dice.below(2) as usize](name(dice.below(5_000)));
        let faults = Vec::from_iter((0..count).map(plant));
        let found =
            search(&fleet, |group| fails_if(dice.below(100) == 0 || faults.iter().any(|fault| fault.breaks(group))));
        assert!(faults.iter().all(|fault| found.bad.contains(&fault.tray())), "seed {seed}: {faults:?}, {found:?}");
        assert!(found.suspect_blocks.is_empty() && found.untested.is_empty(), "seed {seed}: {found:?}");
        mistaken += usize::from(found.bad.iter().any(|tray| faults.iter().all(|fault| fault.tray() != *tray)));
        *by_rounds.entry(found.rounds).or_default() += 1;
    }
    println!("searches by their rounds: {by_rounds:?}; {mistaken} convicted a good tray");
    mistaken
}

#[test]
fn bad_trays_are_found_among_5000_with_a_flaky_check() {
    // Unoptimised, a thousand would take over a minute.
    let searches = if cfg!(debug_assertions) { 20 } else { 1_000 };
    assert!(search_flaky_fleets(0..searches) as u64 <= searches / 1_000);
}

#[test]
fn a_figure_is_held_against_the_floor_and_the_median() {
    assert_eq!(judge_figure(99.0, Some(100.0), &[], 0.8), Fail);
    assert_eq!(judge_figure(100.0, Some(100.0), &[], 0.8), Pass);
    assert_eq!(judge_figure(10.0, None, &[100.0, 100.0, f64::NAN], 0.8), Pass);
    assert_eq!(judge_figure(79.0, None, &[1.0, 100.0, 9_000.0], 0.8), Fail);
    assert_eq!(judge_figure(80.0, None, &[1.0, 90.0, 110.0, 9_000.0], 0.8), Pass);
    assert_eq!(judge_figure(f64::NAN, Some(1.0), &[], 0.8), Untested);
}
