//! Finds nodes for the gaps in a kept gang, and leaves every other node its rank.
//!
//! For each segment with a gap, in this order: a spare, a free tray in its block, one whose jobs can be
//! preempted, and another block for the whole segment. Failing that, the gang is placed anew.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use rackem_state::{Job, JobId, Liveness, Shape};

use super::is_in_turn;
use crate::books::Books;
use crate::placement::{Look, Outlook, Request};
use crate::sharing::{Eviction, Field};
use crate::timeline::Seeker;

pub(super) struct Search<'a> {
    books: &'a Books,
    pub request: Request<'a>,
    seeker: Seeker<'a>,
    /// The last attempt's nodes, in rank order.
    old: Vec<usize>,
    /// The kept nodes that are of use. Sorted.
    own: Vec<usize>,
    /// It may take nodes that are promised to others, if nothing else will do.
    is_in_turn: bool,
}

/// A gang as far as it has been put together.
struct Draft {
    ranks: Vec<Option<usize>>,
    /// Kept nodes with no rank.
    pool: Vec<usize>,
    victims: BTreeSet<JobId>,
}

impl<'a> Search<'a> {
    /// `None` if its turn is over and its nodes are promised to another gang.
    pub fn new(books: &'a Books, job: &'a Job, request: Request<'a>) -> Option<Search<'a>> {
        let (attempt, is_in_turn) = (job.attempt()?, is_in_turn(job));
        let seeker = books.seeker(job, is_in_turn);
        let own = books.kept_nodes(job, &request, &Seeker { is_resuming: true, ..seeker });
        if !is_in_turn && own.len() > books.kept_nodes(job, &request, &seeker).len() {
            return None;
        }
        let old = books.capacity.places_of(attempt.members.iter().map(|member| &member.node));
        Some(Search { books, request, seeker, old, own, is_in_turn })
    }

    fn is_own(&self, node: usize) -> bool {
        self.own.binary_search(&node).is_ok()
    }

    fn draft(&self) -> Draft {
        let ranked = BTreeSet::from_iter(&self.old);
        Draft {
            ranks: self.old.iter().map(|node| Some(*node).filter(|node| self.is_own(*node))).collect(),
            pool: self.own.iter().copied().filter(|node| !ranked.contains(node)).collect(),
            victims: BTreeSet::new(),
        }
    }

    /// With no blocks, all nodes are alike.
    fn block_of(&self, node: usize) -> Option<usize> {
        self.request.terrain.unit_of[node].filter(|_| self.request.terrain.has_blocks())
    }

    /// The runs of ranks that share a block and have a gap: segments, or a larger whole's part in one block.
    fn broken_pieces(&self) -> Vec<Vec<usize>> {
        let shape = self.request.shape;
        let together = |a: &usize, b: &usize| {
            shape.segment_of(*a) == shape.segment_of(*b) && self.block_of(self.old[*a]) == self.block_of(self.old[*b])
        };
        let ranks = Vec::from_iter(0..self.old.len());
        let broken = ranks.chunk_by(together).filter(|piece| !piece.iter().all(|rank| self.is_own(self.old[*rank])));
        broken.map(<[usize]>::to_vec).collect()
    }

    /// The free trays that would fill gaps which the kept nodes cannot.
    pub fn free_replacements(&self) -> Vec<usize> {
        let mut draft = self.draft();
        self.broken_pieces().iter().for_each(|piece| _ = self.patch(&mut draft, piece, &|| None));
        draft.ranks.into_iter().flatten().filter(|node| !self.is_own(*node)).collect()
    }

    pub fn run(&self, victims: &dyn Fn() -> Option<Field>) -> Option<Eviction> {
        // A node that is only silent will soon have answered or be down, and is not worth a preemption or a move.
        let is_away = |node: &usize| {
            let node = &self.books.capacity.spots[*node].node;
            node.liveness == Liveness::Suspect && node.is_fit()
        };
        let is_sure = !self.old.iter().any(is_away);
        let field = LazyCell::new(|| is_sure.then(victims).flatten());
        let (mut draft, field) = (self.draft(), || field.as_ref());
        let is_whole = self.broken_pieces().iter().all(|piece| {
            self.patch(&mut draft, piece, &field) || (is_sure && self.relocate(&mut draft, piece, &field))
        });
        let nodes = Vec::from_iter(draft.ranks.into_iter().flatten());
        if is_whole && self.request.fits(&Among { own: &sorted(&nodes), rest: None::<&Self> }) {
            return Some(Eviction { nodes, victims: draft.victims.into_iter().collect() });
        }
        let nodes = is_sure.then(|| self.request.place(&Among { own: &self.own, rest: Some(self) }))??;
        Some(Eviction { nodes, victims: Vec::new() })
    }

    /// Fills the piece's gaps from its own block, or for a job with no segment from any of its blocks.
    fn patch<'f>(&self, draft: &mut Draft, piece: &[usize], field: &dyn Fn() -> Option<&'f Field>) -> bool {
        let gaps = Vec::from_iter(piece.iter().copied().filter(|rank| draft.ranks[*rank].is_none()));
        let home = BTreeSet::from([self.block_of(self.old[piece[0]])]);
        let all = BTreeSet::from_iter(self.old.iter().map(|node| self.block_of(*node)));
        let areas = [Some(&home), Some(&all).filter(|all| self.request.shape.segment.is_none() && all.len() > 1)];
        areas.into_iter().flatten().any(|blocks| {
            let is_there = |node: usize| blocks.contains(&self.block_of(node));
            let Some(nodes) = self.gather(draft, gaps.len(), is_there, field) else { return false };
            gaps.iter().zip(nodes).for_each(|(rank, node)| draft.ranks[*rank] = Some(node));
            true
        })
    }

    /// Takes this many nodes from there, kept ones with no rank first.
    fn gather<'f>(
        &self,
        draft: &mut Draft,
        count: usize,
        is_there: impl Fn(usize) -> bool,
        field: &dyn Fn() -> Option<&'f Field>,
    ) -> Option<Vec<usize>> {
        let mut nodes = Vec::from_iter(draft.pool.iter().copied().filter(|node| is_there(*node)).take(count));
        let wanted = count - nodes.len();
        if wanted > 0 {
            // Each is placed by itself, since they need not share a block.
            let shape = Shape {
                nodes: wanted as u32,
                segment: self.request.terrain.has_blocks().then_some(1),
                ..self.bare_shape()
            };
            let found = self.find(shape, draft, is_there, field)?;
            nodes.extend(found.nodes);
            draft.victims.extend(found.victims);
        }
        draft.pool.retain(|node| !nodes.contains(node));
        Some(nodes)
    }

    /// Moves the whole piece to another block. Its survivors may then fill other gaps.
    fn relocate<'f>(&self, draft: &mut Draft, piece: &[usize], field: &dyn Fn() -> Option<&'f Field>) -> bool {
        let (whole, size) = (self.request.shape, piece.len() as u32);
        let shape = Shape { nodes: size, segment: Some(size), exclusive: whole.exclusive, ..self.bare_shape() };
        let used = BTreeSet::from_iter(draft.ranks.iter().flatten().map(|node| self.block_of(*node)));
        let is_there = |node: usize| !whole.spread || !used.contains(&self.block_of(node));
        let nodes = match self.find(shape, draft, is_there, field) {
            Some(found) => {
                draft.victims.extend(found.victims);
                Some(found.nodes)
            }
            // A block may have room only together with the nodes that the gang keeps there.
            None => {
                let blocks = BTreeSet::from_iter(
                    draft.pool.iter().filter(|node| is_there(**node)).map(|node| self.block_of(*node)),
                );
                blocks
                    .into_iter()
                    .find_map(|block| self.gather(draft, piece.len(), |node| self.block_of(node) == block, field))
            }
        };
        let Some(nodes) = nodes else { return false };
        for (rank, node) in piece.iter().zip(nodes) {
            draft.pool.extend(draft.ranks[*rank].replace(node));
        }
        true
    }

    fn bare_shape(&self) -> Shape {
        Shape { ask: self.request.shape.ask, partition: self.request.shape.partition.clone(), ..Shape::default() }
    }

    /// Nodes that the gang does not have: free ones, else by preemption; and promised ones last.
    fn find<'f>(
        &self,
        shape: Shape,
        draft: &Draft,
        is_there: impl Fn(usize) -> bool,
        field: &dyn Fn() -> Option<&'f Field>,
    ) -> Option<Eviction> {
        let Books { capacity, timeline, .. } = self.books;
        let taken = BTreeSet::from_iter(draft.ranks.iter().flatten());
        let is_open =
            |node: &usize| is_there(*node) && self.request.suits(*node) && !self.is_own(*node) && !taken.contains(node);
        let request = Request::new(&shape, capacity).ok()?.within((0..capacity.spots.len()).filter(is_open).collect());
        let seekers = [Some(self.seeker), self.is_in_turn.then_some(Seeker { is_resuming: true, ..self.seeker })];
        seekers.into_iter().flatten().find_map(|seeker| {
            match request.place(&timeline.present(&request, &seeker, |_| true)) {
                Some(nodes) => Some(Eviction { nodes, victims: Vec::new() }),
                None => field()?.search(self.books, &request, &seeker.ahead(capacity.state()), &[]),
            }
        })
    }
}

fn sorted(nodes: &[usize]) -> Vec<usize> {
    BTreeSet::from_iter(nodes.iter().copied()).into_iter().collect()
}

/// The sorted `own` nodes, and with `rest` the free ones too.
struct Among<'a> {
    own: &'a [usize],
    rest: Option<&'a Search<'a>>,
}

impl Among<'_> {
    fn free(&self) -> Option<impl Outlook> {
        self.rest.map(|search| search.books.timeline.present(&search.request, &search.seeker, |_| true))
    }
}

impl Outlook for Among<'_> {
    fn nodes(&self) -> impl Iterator<Item = usize> {
        let open = self.rest.into_iter().flat_map(|search| &search.books.capacity.open);
        open.filter(|node| self.own.binary_search(node).is_err()).chain(self.own).copied()
    }

    fn look(&self, node: usize) -> Look {
        match self.own.binary_search(&node) {
            Ok(_) => Look { available: true, ..Look::default() },
            Err(_) => self.free().map(|free| free.look(node)).unwrap_or_default(),
        }
    }

    fn is_clear(&self, unit: usize) -> bool {
        self.free().is_none_or(|free| free.is_clear(unit))
    }
}
