//! The placer against every possible placement, on small clusters. The rules are written here afresh.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rackem_scheduler::offline::{Placement, place};
use rackem_state::bench::name;
use rackem_state::{NodeName, Shape};
use rackem_topology::{Block, Blocks, Layout, Topologies, Topology};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Tray {
    Free,
    Busy,
    Down,
    Excluded,
    Required,
}

#[derive(Debug, Clone)]
struct Case {
    blocks: Vec<Vec<Tray>>,
    base: usize,
    widths: Vec<usize>,
    nodes: usize,
    segment: Option<usize>,
    spread: bool,
    consolidate: bool,
    exclusive: bool,
}

/// For each segment, how many nodes it has in each block.
type Counts = Vec<Vec<usize>>;

impl Case {
    fn count(&self, block: usize, kinds: &[Tray]) -> usize {
        self.blocks[block].iter().filter(|tray| kinds.contains(tray)).count()
    }

    fn names(&self, kind: Tray) -> BTreeSet<NodeName> {
        let trays = self
            .blocks
            .iter()
            .enumerate()
            .flat_map(|(b, trays)| trays.iter().enumerate().map(move |(t, tray)| (b, t, *tray)));
        trays.filter(|(.., tray)| *tray == kind).map(|(b, t, _)| name(&format!("b{b}n{t}"))).collect()
    }

    fn size(&self) -> usize {
        self.segment.unwrap_or(self.nodes)
    }

    fn largest(&self) -> usize {
        self.blocks.iter().map(Vec::len).max().unwrap()
    }

    fn room(&self, block: usize, ideal: bool) -> usize {
        match ideal {
            true => self.blocks[block].len() - self.count(block, &[Tray::Excluded]),
            false if self.exclusive && self.count(block, &[Tray::Busy]) > 0 => 0,
            false => self.count(block, &[Tray::Free, Tray::Required]),
        }
    }

    fn segment_is_valid(&self, counts: &[usize]) -> bool {
        let runs = |width: usize| {
            (0..counts.len()).filter(|b| counts[*b] > 0).map(|b| b / width).collect::<BTreeSet<_>>().len()
        };
        let needed =
            if self.segment.is_some_and(|size| size <= self.largest()) { 1 } else { self.size().div_ceil(self.base) };
        let part = self.widths.iter().copied().filter(|width| *width < needed).max().unwrap_or(1);
        let run = self.widths.iter().find(|width| **width >= needed);
        counts.iter().sum::<usize>() == self.size()
            && runs(part) <= needed.div_ceil(part)
            && run.is_none_or(|width| runs(*width) == 1)
    }

    fn totals(&self, counts: &Counts) -> Vec<usize> {
        (0..self.blocks.len()).map(|b| counts.iter().map(|segment| segment[b]).sum()).collect()
    }

    fn is_valid(&self, counts: &Counts, ideal: bool, aggregate: usize) -> bool {
        let totals = self.totals(counts);
        let used = || (0..totals.len()).filter(|b| totals[*b] > 0);
        counts.iter().all(|segment| self.segment_is_valid(segment))
            && (0..totals.len()).all(|b| (self.count(b, &[Tray::Required])..=self.room(b, ideal)).contains(&totals[b]))
            && (!self.spread || used().all(|b| counts.iter().filter(|segment| segment[b] > 0).count() == 1))
            && used().map(|b| b / aggregate).collect::<BTreeSet<_>>().len() == 1
    }

    fn all_placements(&self, ideal: bool, aggregate: usize) -> Vec<Counts> {
        let mut segments = vec![Vec::new()];
        for block in 0..self.blocks.len() {
            segments = segments
                .iter()
                .flat_map(|start| (0..=self.room(block, ideal)).map(move |n| [&start[..], &[n]].concat()))
                .collect();
        }
        segments.retain(|segment| self.segment_is_valid(segment));
        let mut placements: Vec<Counts> = vec![Vec::new()];
        for _ in 0..self.nodes / self.size() {
            let longer = placements.iter().flat_map(|start| {
                segments
                    .iter()
                    .filter(|next| start.last().is_none_or(|last| last <= *next))
                    .map(|next| [&start[..], std::slice::from_ref(next)].concat())
            });
            placements = longer
                .filter(|counts| self.totals(counts).iter().enumerate().all(|(b, total)| *total <= self.room(b, ideal)))
                .collect();
        }
        placements.retain(|counts| self.is_valid(counts, ideal, aggregate));
        placements
    }

    /// The width of the aggregate that the whole job must lie in.
    fn aggregate(&self) -> usize {
        let needed = if self.spread {
            self.nodes / self.size() * self.size().div_ceil(self.base)
        } else {
            self.nodes.div_ceil(self.base)
        };
        let holds =
            |width: &usize| self.consolidate && *width >= needed && !self.all_placements(true, *width).is_empty();
        self.widths.iter().copied().find(holds).unwrap_or(usize::MAX)
    }

    fn cost(&self, counts: &Counts) -> [usize; 3] {
        let (totals, slot) = (self.totals(counts), 1 << self.largest().ilog2());
        let (mut blocks, mut slots, mut broken) = (0, 0, 0);
        for b in (0..totals.len()).filter(|b| totals[*b] > 0) {
            let idle = self.count(b, &[Tray::Free, Tray::Required, Tray::Excluded]);
            blocks += 1;
            slots += idle / slot - (idle - totals[b]) / slot;
            broken += usize::from(idle == self.blocks[b].len());
        }
        match self.segment {
            None if (0..totals.len()).any(|b| self.room(b, false) >= self.nodes) => [blocks, broken, slots],
            Some(_) if !self.consolidate => [slots, blocks, broken],
            _ => [blocks, slots, broken],
        }
    }

    fn ask(&self) -> Placement {
        let block = |(b, trays): (usize, &Vec<Tray>)| Block {
            name: format!("b{b}").parse().unwrap(),
            nodes: (0..trays.len()).map(|t| name(&format!("b{b}n{t}"))).collect(),
        };
        let sizes = self.widths.iter().map(|width| (width * self.base) as u32).collect();
        let layout = Layout::Blocks(Blocks::new(sizes, self.blocks.iter().enumerate().map(block).collect()));
        let shape = Shape {
            nodes: self.nodes as u32,
            segment: self.segment.map(|size| size as u32),
            spread: self.spread,
            consolidate: self.consolidate,
            exclusive: self.exclusive,
            nodelist: self.names(Tray::Required).into_iter().collect(),
            exclude: self.names(Tray::Excluded).into_iter().collect(),
            ..Shape::default()
        };
        let topologies = Topologies { list: vec![Topology { name: "t".into(), default: true, layout }] };
        place(&topologies, &self.names(Tray::Busy), &self.names(Tray::Down), shape).0
    }
}

fn cases() -> impl Strategy<Value = Case> {
    let tray = prop_oneof![28 => Just(Tray::Free), 6 => Just(Tray::Busy), 2 => Just(Tray::Down), 1 => Just(Tray::Excluded), 1 => Just(Tray::Required)];
    let size = prop_oneof![6 => Just(3), 2 => Just(4), 1 => 0..3usize];
    let blocks =
        proptest::collection::vec(size.prop_flat_map(move |size| proptest::collection::vec(tray.clone(), size)), 2..=6);
    let widths = proptest::sample::select(vec![vec![1], vec![1, 2], vec![1, 4], vec![1, 2, 4]]);
    let request = prop_oneof![
        (1..=14usize).prop_map(|nodes| (nodes, None)),
        (1..=3usize, 1..=6usize).prop_map(|(count, size)| (count * size, Some(size)))
    ];
    let flags = [0.25, 0.25, 0.15].map(proptest::bool::weighted);
    (blocks, 2..=4usize, widths, request, flags)
        .prop_map(|(blocks, base, widths, (nodes, segment), [spread, consolidate, exclusive])| {
            let (spread, consolidate) = (spread && segment.is_some(), consolidate && segment.is_some());
            Case { blocks, base, widths, nodes, segment, spread, consolidate, exclusive }
        })
        .prop_filter("a node list as long as the job means something else", |case| {
            case.largest() > 0 && case.names(Tray::Required).len() < case.nodes
        })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1_500, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
    #[test]
    fn the_placer_finds_the_best_placement_whenever_there_is_one(case in cases()) {
        let aggregate = case.aggregate();
        let best = case.all_placements(false, aggregate).iter().map(|counts| case.cost(counts)).min();
        match case.ask() {
            Placement::Rejected(reason) => prop_assert!(case.all_placements(true, aggregate).is_empty(), "{reason}"),
            Placement::Pending(reason) => prop_assert!(best.is_none() && !case.all_placements(true, aggregate).is_empty(), "{reason}"),
            Placement::Placed(nodes) => {
                let (chosen, required) = (nodes.iter().cloned().collect::<BTreeSet<_>>(), case.names(Tray::Required));
                prop_assert!(chosen.len() == case.nodes && chosen.is_superset(&required) && chosen.is_subset(&(&case.names(Tray::Free) | &required)));
                let in_block = |segment: &[NodeName], b| segment.iter().filter(|node| node.as_str().starts_with(&format!("b{b}n"))).count();
                let counts: Counts = nodes.chunks(case.size()).map(|segment| (0..case.blocks.len()).map(|b| in_block(segment, b)).collect()).collect();
                prop_assert!(case.is_valid(&counts, false, aggregate), "{counts:?}");
                // For segments larger than a block, only validity is promised.
                if case.segment.is_none_or(|size| size <= case.largest()) {
                    prop_assert_eq!(Some(case.cost(&counts)), best);
                }
            }
        }
    }
}
