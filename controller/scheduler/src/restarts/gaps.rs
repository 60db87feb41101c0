//! Finds nodes for the gaps in a kept gang, and leaves every other node its rank.
//!
//! For each segment with a gap, in this order: a spare, a free tray in its block, one whose jobs can be
//! preempted, and another block for the whole segment. Failing that, the gang is placed anew.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::{JobId, Shape};

use crate::cluster::{Candidate, Delays, NodeId};
use crate::placement::{FreeNow, NodeOffer, Only, Outlook, Placement, Request, Role, With};
use crate::preemption::{Circumstances, Eviction, Rule, VictimSearch, victims};
use crate::sizes::on_highest_extras;

/// For one role, or for one slice of it.
pub(super) struct GapSearch<'a> {
    pub at: Circumstances<'a>,
    pub role: &'a Role<'a>,
    pub candidate: Candidate<'a>,
    /// The nodes that it had, in rank order.
    pub old: Vec<NodeId>,
    /// The ranks that have lost their node to another rank, so that it stands in `old` twice.
    pub reassigned: BTreeSet<usize>,
    /// The kept nodes that are of use. Sorted.
    pub own: Vec<NodeId>,
    /// It may take nodes that are promised to others, if nothing else will do.
    pub is_early: bool,
    /// Which other nodes it may have.
    pub is_open: &'a dyn Fn(NodeId) -> bool,
}

/// A gang as far as it has been put together.
struct Draft<'r> {
    ranks: Vec<Option<NodeId>>,
    /// Kept nodes with no rank.
    unranked: Vec<NodeId>,
    /// Whom it may preempt, if anyone.
    rule: Option<&'r Rule>,
    victims: BTreeSet<JobId>,
}

impl GapSearch<'_> {
    fn is_own(&self, node: NodeId) -> bool {
        self.own.binary_search(&node).is_ok()
    }

    pub fn survivor(&self, rank: usize) -> Option<NodeId> {
        self.old.get(rank).copied().filter(|node| self.is_own(*node) && !self.reassigned.contains(&rank))
    }

    fn draft<'r>(&self, rule: Option<&'r Rule>) -> Draft<'r> {
        let ranked = BTreeSet::from_iter(&self.old);
        Draft {
            ranks: (0..self.old.len()).map(|rank| self.survivor(rank)).collect(),
            unranked: self.own.iter().copied().filter(|node| !ranked.contains(node)).collect(),
            rule,
            victims: BTreeSet::new(),
        }
    }

    /// With no blocks, all nodes are alike.
    fn block_of(&self, node: NodeId) -> Option<usize> {
        self.role.terrain.unit_of(node).filter(|_| self.role.terrain.has_blocks())
    }

    /// The runs of ranks that share a block and have a gap: segments, or a larger whole's part in one block.
    fn broken_pieces(&self) -> Vec<Vec<usize>> {
        let shape = self.role.shape;
        let together = |a: &usize, b: &usize| {
            shape.segment_of(*a) == shape.segment_of(*b) && self.block_of(self.old[*a]) == self.block_of(self.old[*b])
        };
        let ranks = Vec::from_iter(0..self.old.len());
        let broken = ranks.chunk_by(together).filter(|piece| piece.iter().any(|rank| self.survivor(*rank).is_none()));
        broken.map(<[usize]>::to_vec).collect()
    }

    /// The free trays that would fill gaps which the kept nodes cannot.
    pub fn free_replacements(&self) -> Vec<NodeId> {
        let mut draft = self.draft(None);
        for piece in self.broken_pieces() {
            self.patch(&mut draft, &piece);
        }
        draft.ranks.into_iter().flatten().filter(|node| !self.is_own(*node)).collect()
    }

    /// A node that is only silent is not worth a preemption or a move.
    fn is_sure(&self) -> bool {
        !self.old.iter().any(|node| self.at.snapshot.capacity.nodes[*node].is_away())
    }

    pub fn run(&self, rule: Option<&Rule>) -> Option<Eviction> {
        self.fill(rule).or_else(|| self.anew())
    }

    /// Only by filling the gaps.
    pub fn fill(&self, rule: Option<&Rule>) -> Option<Eviction> {
        let is_sure = self.is_sure();
        let mut draft = self.draft(rule.filter(|_| is_sure));
        let mut mend =
            |piece: &Vec<usize>| self.patch(&mut draft, piece) || (is_sure && self.relocate(&mut draft, piece));
        let is_whole = self.broken_pieces().iter().all(&mut mend);
        let nodes = Vec::from_iter(draft.ranks.into_iter().flatten());
        if is_whole && self.role.fits(nodes.iter().map(|node| NodeOffer::plain(*node, false)).collect()) {
            return Some(Eviction { placement: Placement(vec![nodes]), victims: draft.victims.into_iter().collect() });
        }
        None
    }

    fn anew(&self) -> Option<Eviction> {
        let anew = With(Only(FreeNow::new(self.at.snapshot, &self.candidate), self.is_open), &self.own);
        let nodes = self.is_sure().then(|| self.role.place(anew.usable_offers(self.role)))??;
        Some(Eviction { placement: Placement(vec![nodes]), victims: Vec::new() })
    }

    /// Fills the piece's gaps from its own block, or for a job with no segment from any of its blocks.
    fn patch(&self, draft: &mut Draft, piece: &[usize]) -> bool {
        let gaps = Vec::from_iter(piece.iter().copied().filter(|rank| draft.ranks[*rank].is_none()));
        let home = self.block_of(self.old[piece[0]]);
        let nodes = self.gather(draft, gaps.len(), &|node| self.block_of(node) == home).or_else(|| {
            let all = BTreeSet::from_iter(self.old.iter().map(|node| self.block_of(*node)));
            let may_stray = self.role.shape.segment.is_none() && all.len() > 1;
            may_stray.then(|| self.gather(draft, gaps.len(), &|node| all.contains(&self.block_of(node))))?
        });
        let Some(nodes) = nodes else { return false };
        gaps.iter().zip(nodes).for_each(|(rank, node)| draft.ranks[*rank] = Some(node));
        true
    }

    /// Takes this many nodes from there, kept ones with no rank first.
    fn gather(&self, draft: &mut Draft, count: usize, is_there: &dyn Fn(NodeId) -> bool) -> Option<Vec<NodeId>> {
        let mut nodes = Vec::from_iter(draft.unranked.iter().copied().filter(|node| is_there(*node)).take(count));
        if nodes.len() < count {
            // Each is placed by itself, since they need not share a block.
            let segment = self.role.terrain.has_blocks().then_some(1);
            let shape = Shape { nodes: (count - nodes.len()) as u32, segment, ..self.bare_shape() };
            nodes.extend(self.find(&shape, draft, is_there)?);
        }
        draft.unranked.retain(|node| !nodes.contains(node));
        Some(nodes)
    }

    /// Moves the whole piece to another block. Its survivors may then fill other gaps.
    fn relocate(&self, draft: &mut Draft, piece: &[usize]) -> bool {
        let (whole, size) = (self.role.shape, piece.len() as u32);
        let shape = Shape { nodes: size, segment: Some(size), exclusive: whole.exclusive, ..self.bare_shape() };
        let used = BTreeSet::from_iter(draft.ranks.iter().flatten().map(|node| self.block_of(*node)));
        let is_there = |node: NodeId| !whole.spread || !used.contains(&self.block_of(node));
        let mut kept = BTreeMap::<Option<usize>, usize>::new();
        draft
            .unranked
            .iter()
            .filter(|node| is_there(**node))
            .for_each(|node| *kept.entry(self.block_of(*node)).or_default() += 1);
        let with_kept = |draft: &mut Draft, least: usize| {
            let mut blocks = kept.iter().filter(|(_, count)| **count >= least).map(|(block, _)| *block);
            blocks.find_map(|block| self.gather(draft, piece.len(), &|node| self.block_of(node) == block))
        };
        // A block may have room only together with the nodes that the gang keeps there.
        let nodes = with_kept(draft, piece.len())
            .or_else(|| self.find(&shape, draft, &is_there))
            .or_else(|| with_kept(draft, 1));
        let Some(nodes) = nodes else { return false };
        for (rank, node) in piece.iter().zip(nodes) {
            draft.unranked.extend(draft.ranks[*rank].replace(node));
        }
        true
    }

    fn bare_shape(&self) -> Shape {
        Shape { ask: self.role.shape.ask, partition: self.role.shape.partition.clone(), ..Shape::default() }
    }

    /// Nodes that the gang does not have: free ones, else by preemption; and promised ones last.
    fn find(&self, shape: &Shape, draft: &mut Draft, is_there: &dyn Fn(NodeId) -> bool) -> Option<Vec<NodeId>> {
        let (snapshot, taken) = (self.at.snapshot, BTreeSet::from_iter(draft.ranks.iter().flatten().copied()));
        let is_open = |node: NodeId| {
            let is_new = !self.is_own(node) && !taken.contains(&node);
            is_there(node) && (self.is_open)(node) && self.role.need(node).is_some() && is_new
        };
        let request = Request::of(shape, &snapshot.capacity).ok()?;
        let delays = [Some(Delays::None), self.is_early.then_some(Delays::All)];
        let Eviction { placement, victims } = delays.into_iter().flatten().find_map(|delays| {
            let candidate = Candidate { delays, ..self.candidate };
            let is_unused = |node: NodeId| is_open(node) && !snapshot.capacity.nodes[node].is_borrowed;
            let on_extras = || on_highest_extras(&request, &candidate, snapshot, &is_open);
            let unused = request.place(&Only(FreeNow::new(snapshot, &candidate), &is_unused));
            match unused.or_else(|| snapshot.capacity.is_any_borrowed().then(on_extras)?) {
                Some(placement) => Some(Eviction { placement, victims: Vec::new() }),
                None => {
                    let is_of_use =
                        |(job, _): &(&crate::cluster::RunningJob, f64)| job.nodes.iter().any(|node| is_there(*node));
                    VictimSearch::new(snapshot, candidate).run(
                        &request,
                        victims(draft.rule?, self.at).filter(is_of_use),
                        &is_open,
                    )
                }
            }
        })?;
        draft.victims.extend(victims);
        Some(placement.nodes())
    }
}
