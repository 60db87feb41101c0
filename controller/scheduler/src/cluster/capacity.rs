//! What every node has free, and each partition's blocks. It follows the state at a cost that follows
//! what changed, and is rebuilt only when the nodes' arrangement does.

use std::sync::Arc;

use fixedbitset::FixedBitSet;
use rackem_state::{Applied, Command, Delta, Job, Node, NodeName, Shape, SliceState, State, Time};

use super::nodes::Nodes;
use super::table::NodeId;
use super::terrain::{Stray, Terrain};

#[derive(Debug, Clone, Default)]
pub struct Capacity {
    state: State,
    pub(crate) nodes: Nodes,
    /// The nodes in service with anything free. On a busy cluster these are few, and all that a start looks at.
    open: FixedBitSet,
    /// The nodes in service that will soon have more free.
    vacating: FixedBitSet,
    /// The nodes that have extras.
    borrowed: FixedBitSet,
    pub(crate) in_service: usize,
    terrains: Vec<Arc<Terrain>>,
}

/// What [`Capacity::update`] found.
#[derive(Debug, Default)]
pub(crate) struct Changes {
    pub delta: Delta,
    /// Nodes and teams may have other numbers than before.
    pub rearranged: bool,
    /// How many nodes have more free than they had.
    pub freed: usize,
    /// The nodes that have gone into or out of service, or changed in what they can run.
    pub serviced: Vec<NodeId>,
}

impl Capacity {
    /// Brings the index to `state`, which may be later or earlier than the last one.
    pub fn follow(&mut self, state: &State) -> &Capacity {
        self.update(state);
        self
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.len() == 0
    }

    pub(crate) fn update(&mut self, state: &State) -> Changes {
        let delta = state.changes_since(&self.state);
        self.state = state.clone();
        self.take_in(delta)
    }

    /// Applies commands to its own copy of the state.
    pub(crate) fn apply(&mut self, index: u64, at: Time, commands: Vec<Command>) -> (Applied, Changes) {
        let (applied, delta) = self.state.apply_noting(index, at, commands);
        (applied, self.take_in(delta))
    }

    fn take_in(&mut self, delta: Delta) -> Changes {
        let mut changes = Changes::default();
        if self.terrains.is_empty()
            || delta.is_rearranged
            || delta.has_lost_nodes
            || !self.refresh(&delta, &mut changes)
        {
            self.rebuild();
            changes = Changes { rearranged: true, freed: self.nodes.len(), ..Changes::default() };
        }
        Changes { delta, ..changes }
    }

    fn rebuild(&mut self) {
        self.nodes = Nodes::of(&self.state);
        self.open = FixedBitSet::with_capacity(self.nodes.len());
        (self.vacating, self.borrowed) = (self.open.clone(), self.open.clone());
        self.in_service = self.nodes.iter().filter(|(_, info)| info.in_service).count();
        self.nodes.ids().for_each(|node| self.note_openness(node));
        let partitions = &self.state.config().partitions;
        let names = partitions.iter().map(|partition| Some(partition.name.as_str()));
        let names = names.chain(partitions.is_empty().then_some(None));
        self.terrains = names.map(|name| Arc::new(Terrain::of(&self.state, &self.nodes, name))).collect();
    }

    /// Fails if a node has come, gone or moved.
    fn refresh(&mut self, delta: &Delta, changes: &mut Changes) -> bool {
        let ids = self.nodes.ids_of(delta.nodes.iter().map(|node| &node.name));
        if ids.len() < delta.nodes.len()
            || !ids.iter().zip(&delta.nodes).all(|(id, node)| self.refresh_node(*id, node, changes))
        {
            return false;
        }
        let jobs = delta.jobs.iter().map(|(id, old)| (old.as_deref(), self.state.job(*id).map(Arc::as_ref)));
        let mut others = self.nodes.ids_of(jobs.flat_map(|(old, new)| touched_by(old, new)));
        if others == ids {
            others.clear();
        }
        others.into_iter().all(|id| self.refresh_node(id, &self.nodes[id].node.clone(), changes))
    }

    fn refresh_node(&mut self, id: NodeId, node: &Arc<Node>, changes: &mut Changes) -> bool {
        let old = self.nodes.replace(id, node, &self.state);
        let (new, was, is) = (&self.nodes[id], &old.node.inventory, &node.inventory);
        let has_other_role = was.gpus.is_empty() != is.gpus.is_empty() || was.fabric.is_some() != is.fabric.is_some();
        let counts_otherwise = self.state.has_caps() && was.gpus.len() != is.gpus.len();
        if old.node.block != node.block || has_other_role || counts_otherwise {
            return false;
        }
        let has_other_vote = old.node.liveness != node.liveness
            || (!Arc::ptr_eq(was, is) && (&was.fabric, &was.cut_off) != (&is.fabric, &is.cut_off));
        let has_other_service = old.in_service != new.in_service || old.is_back_soon() != new.is_back_soon();
        if has_other_service || has_other_vote || old.kind != new.kind {
            changes.serviced.push(id);
        }
        changes.freed += usize::from(!old.free.covers(&new.free.amounts()));
        self.in_service = self.in_service + usize::from(new.in_service) - usize::from(old.in_service);
        self.note_openness(id);
        if has_other_vote {
            self.recount_strays(id);
        }
        true
    }

    fn note_openness(&mut self, node: NodeId) {
        let info = &self.nodes[node];
        self.open.set(node.index(), info.in_service && info.free.cpus > 0);
        self.vacating.set(node.index(), info.in_service && info.soon.cpus > info.free.cpus);
        self.borrowed.set(node.index(), info.is_borrowed);
    }

    fn recount_strays(&mut self, node: NodeId) {
        for terrain in &mut self.terrains {
            let has_node = || terrain.units.iter().position(|unit| unit.all_nodes.binary_search(&node).is_ok());
            let Some(unit) = terrain.unit_of(node).or_else(has_node) else { continue };
            let all_nodes = &terrain.units[unit].all_nodes;
            let old = Vec::from_iter(all_nodes.iter().filter_map(|node| Some((*node, *terrain.strays.get(node)?))));
            let new = terrain.strays_in(unit, &self.nodes);
            // A forecast may share the terrain, which a write would copy.
            if old != new {
                let strays = &mut Arc::make_mut(terrain).strays;
                old.iter().for_each(|(node, _)| _ = strays.remove(node));
                strays.extend(new);
            }
        }
    }

    pub(crate) fn open(&self) -> impl Iterator<Item = NodeId> {
        self.open.ones().map(NodeId::new)
    }

    pub(crate) fn borrowed(&self) -> impl Iterator<Item = NodeId> {
        self.borrowed.ones().map(NodeId::new)
    }

    pub(crate) fn is_any_borrowed(&self) -> bool {
        !self.borrowed.is_clear()
    }

    /// Those of [`Capacity::open`] that nothing is on, not even an extra.
    pub(crate) fn count_unused(&self) -> usize {
        self.open.difference(&self.borrowed).filter(|node| self.nodes[NodeId::new(*node)].is_idle()).count()
    }

    pub(crate) fn is_open(&self, node: NodeId) -> bool {
        self.open.contains(node.index())
    }

    pub(crate) fn count_open(&self) -> usize {
        self.open.count_ones(..)
    }

    pub(crate) fn is_any_vacating(&self) -> bool {
        !self.vacating.is_clear()
    }

    /// In no particular order.
    pub(crate) fn open_or_vacating(&self) -> impl Iterator<Item = NodeId> {
        self.open.union(&self.vacating).map(NodeId::new)
    }

    pub(crate) fn count_idle(&self, nodes: impl IntoIterator<Item = NodeId>) -> usize {
        nodes.into_iter().filter(|node| self.nodes[*node].is_idle()).count()
    }

    /// About how many GPUs a job of this shape will have.
    pub(crate) fn gpus_of(&self, shape: &Shape) -> u64 {
        shape.gpus(self.nodes.most_gpus)
    }

    /// If the node's NVLink domain is not its block's: that block, and a node that has the block's domain.
    pub fn stray(&self, name: &NodeName) -> Option<(&str, &Node)> {
        let node = self.nodes.id(name)?;
        self.terrains.iter().find_map(|terrain| {
            let Stray::Unlike(typical) = *terrain.strays.get(&node)? else { return None };
            Some((terrain.units[terrain.unit_of(node)?].name.as_str(), &*self.nodes[typical].node))
        })
    }

    /// One for each partition.
    pub(crate) fn terrains(&self) -> &[Arc<Terrain>] {
        &self.terrains
    }

    /// The partition's place in [`Capacity::terrains`].
    pub(crate) fn terrain_index(&self, partition: Option<&str>) -> Option<usize> {
        let name = self.state.config().partition(partition).map(|found| found.name.as_str()).or(partition);
        self.terrains.iter().position(|terrain| terrain.partition.as_deref() == name)
    }

    pub(crate) fn terrain(&self, partition: Option<&str>) -> Result<&Terrain, String> {
        if let Some(index) = self.terrain_index(partition) {
            return Ok(&self.terrains[index]);
        }
        let names = Vec::from_iter(self.state.config().partitions.iter().map(|partition| partition.name.as_str()));
        let known =
            if names.is_empty() { "the cluster has none".into() } else { format!("there are {}", names.join(", ")) };
        Err(format!("there is no partition {}; {known}", rackem_text::excerpt(partition.unwrap_or_default(), 80)))
    }
}

/// The nodes whose room changes with the job, though they themselves may be as they were.
fn touched_by<'a>(old: Option<&'a Job>, new: Option<&'a Job>) -> impl Iterator<Item = &'a NodeName> {
    let claims = [old, new].map(|job| job.map(|job| (job.firm_claim(), &job.kept, Vec::from_iter(job.slice_claims()))));
    let have_changed = claims[0] != claims[1];
    let claimants = [old, new].into_iter().flatten().filter(move |_| have_changed);
    // What an attempt has left behind is no longer about to come free.
    let ended = new.and_then(Job::attempt).filter(|attempt| attempt.ended_at.is_some());
    let with_leftovers = ended.filter(|attempt| {
        attempt.stopped.as_ref().is_some_and(|stopped| (stopped.released as usize) < attempt.members.len())
    });
    let leftovers = with_leftovers.into_iter().flat_map(|attempt| attempt.members.iter().map(|member| &member.node));
    // A group check's gang leaves the state as it ends.
    let ended_test = old.filter(|old| old.id.is_test() && new.is_none()).and_then(Job::attempt);
    let of_test = ended_test.into_iter().flat_map(|attempt| attempt.members.iter().map(|member| &member.node));
    // A slice that is stopping keeps its nodes only for as long as its attempt runs on.
    let stopped = old.and_then(Job::active_attempt).xor(new.and_then(Job::active_attempt));
    let of_slices = stopped.into_iter().flat_map(|attempt| {
        let stopping = attempt.slices.list.iter().filter(|slice| slice.state == SliceState::Stopping);
        stopping.flat_map(move |slice| attempt.members_in(slice)).map(|member| &member.node)
    });
    claimants.flat_map(Job::claimed_nodes).chain(leftovers).chain(of_test).chain(of_slices)
}
