//! How far apart the nodes of a job, or of a segment larger than a block, may lie.

use std::cmp::Reverse;

use super::knapsack::Offer;
use crate::cluster::{Kind, Terrain};

/// Stands for an aggregate that has every block in it.
pub const ALL: usize = usize::MAX;

/// Slurm's rule for nodes that belong together: one aligned run of `run` blocks, and within that at
/// most `parts` aligned runs of `part` blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Extent {
    pub run: usize,
    pub part: usize,
    pub parts: usize,
}

impl Extent {
    pub const ANY: Extent = Extent { run: ALL, part: 1, parts: ALL };

    pub fn of(nodes: usize, terrain: &Terrain) -> Extent {
        match &terrain.kind {
            Kind::Listed { base, widths } => {
                let blocks = nodes.div_ceil(*base);
                let part = widths.iter().copied().rfind(|width| *width < blocks).unwrap_or(1);
                let run = widths.iter().copied().find(|width| *width >= blocks && blocks > 1).unwrap_or(ALL);
                Extent { run, part, parts: blocks.div_ceil(part) }
            }
            // Nobody has declared a size, so it is as few blocks as the empty cluster would need.
            Kind::Reported => {
                let mut sizes: Vec<usize> = terrain.units.iter().map(|unit| unit.nodes.len()).collect();
                sizes.sort_unstable_by_key(|size| Reverse(*size));
                let before_each = sizes.iter().scan(0, |sum, size| Some(std::mem::replace(sum, *sum + size)));
                Extent { parts: before_each.take_while(|sum| *sum < nodes).count(), ..Extent::ANY }
            }
            Kind::Tree | Kind::Flat => Extent::ANY,
        }
    }

    /// The run's parts: those with required nodes, then the fullest. `None` if the first `parts` cannot hold the nodes.
    pub fn parts_of<'a>(&self, run: &'a [Offer], nodes: usize) -> Option<Vec<&'a [Offer]>> {
        let mut parts: Vec<_> = run.chunk_by(|a, b| a.unit / self.part == b.unit / self.part).collect();
        parts.sort_by_cached_key(|part| Reverse((required(part) > 0, fitting(part))));
        let (first, rest) = parts.split_at(self.parts.min(parts.len()));
        (first.iter().map(|part| fitting(part)).sum::<usize>() >= nodes && rest.iter().all(|part| required(part) == 0))
            .then_some(parts)
    }
}

pub fn fitting(offers: &[Offer]) -> usize {
    offers.iter().map(|offer| offer.fitting).sum()
}

pub fn required(offers: &[Offer]) -> usize {
    offers.iter().map(|offer| offer.required).sum()
}
