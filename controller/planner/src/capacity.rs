//! What every node has free, and each partition's blocks. It follows the state at a cost that follows
//! what changed, and is rebuilt only when the nodes' arrangement does.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rackem_state::{Domain, JobId, Node, NodeName, Resources, State};

use crate::terrain::Terrain;

/// A node, with what placement asks of it worked out. Nodes are known by their place in name order.
#[derive(Debug)]
pub(crate) struct Spot {
    pub node: Arc<Node>,
    pub total: Resources,
    /// The place of `total` in [`Capacity::classes`].
    pub class: usize,
    pub domain: Domain,
    /// Free, and not claimed.
    pub free: Resources,
    /// What will be, once the attempts that have been told to stop have left.
    pub soon: Resources,
    pub in_service: bool,
    pub is_claimed: bool,
    pub holds: usize,
}

impl Spot {
    /// `old` is the node as it was, in the same block.
    fn of(node: &Arc<Node>, old: Option<&Spot>, state: &State, classes: &mut Vec<Resources>) -> Spot {
        let (total, is_claimed) = (node.inventory.total(), !state.claimants(&node.name).is_empty());
        let class =
            classes.iter().position(|class| *class == total).unwrap_or_else(|| (classes.len(), classes.push(total)).0);
        let old = old.filter(|old| Arc::ptr_eq(&old.node.inventory, &node.inventory));
        let domain = old.map_or_else(|| node.domain(), |old| old.domain.clone());
        let mut free = node.free();
        let is_changing = is_claimed || node.holds.iter().any(|hold| hold.stopped_at.is_some());
        let soon = if is_changing { state.room(node, JobId(0), |_| false).unwrap_or_default() } else { free };
        if is_claimed {
            free = free.take(&free.amounts().least(&soon.amounts())).unwrap_or_default();
        }
        Spot {
            node: node.clone(),
            total,
            class,
            domain,
            free,
            soon,
            in_service: node.takes_work(),
            is_claimed,
            holds: node.holds.len(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.holds == 0 && !self.is_claimed
    }
}

#[derive(Debug, Default)]
pub struct Capacity {
    seen: State,
    pub(crate) spots: Vec<Spot>,
    names: Vec<NodeName>,
    /// The distinct sizes of node.
    pub(crate) classes: Vec<Resources>,
    /// The nodes in service with anything free. On a busy cluster these are few, and all that a start looks at.
    pub(crate) open: BTreeSet<usize>,
    /// The nodes in service that will soon have more free.
    pub(crate) vacating: BTreeSet<usize>,
    pub(crate) in_service: usize,
    /// The jobs that have or keep nodes, and keep others out of their blocks.
    pub(crate) exclusive: BTreeSet<JobId>,
    terrains: BTreeMap<Option<String>, Terrain>,
}

/// What [`Capacity::update`] found.
pub(crate) struct Changes {
    pub jobs: Vec<JobId>,
    /// Nodes or budgets may have other places than before.
    pub rearranged: bool,
    /// A booking, an exclusive job, a reservation or what a job asks for has changed.
    pub windows: bool,
    /// How many nodes have more free than they had.
    pub freed: usize,
    /// Some node has gone into or out of service.
    pub service: bool,
}

impl Capacity {
    /// Brings the index to `state`, which may be later or earlier than the last one.
    pub fn follow(&mut self, state: &State) -> &Capacity {
        self.update(state);
        self
    }

    pub(crate) fn update(&mut self, state: &State) -> Changes {
        let seen = std::mem::replace(&mut self.seen, state.clone());
        let (mut nodes, jobs) = (state.nodes_changed_since(&seen), state.jobs_changed_since(&seen));
        let mut windows = !state.bookings().eq(seen.bookings());
        for id in &jobs {
            let [old, new] = [seen.job(*id), state.job(*id)];
            // Reservations rest on what jobs ask for, and on their time limits.
            windows |= old.zip(new).is_some_and(|(old, new)| old.spec != new.spec);
            windows |= match new
                .is_some_and(|job| job.spec.shape.exclusive && (job.state.has_nodes() || job.kept.is_some()))
            {
                true => (self.exclusive.insert(*id), true).1,
                false => self.exclusive.remove(id),
            };
            let claims =
                [old, new].map(|job| job.and_then(|job| Some((job.claim.as_ref()?, job.spec.shape.exclusive))));
            for (claim, is_exclusive) in claims.into_iter().flatten().filter(|_| claims[0] != claims[1]) {
                windows |= !claim.firm || is_exclusive;
                nodes.extend(claim.nodes.iter().filter(|_| claim.firm).cloned());
            }
            let kept = [old, new].map(|job| job.and_then(|job| job.kept.as_ref()));
            nodes.extend(
                kept.into_iter().flatten().filter(|_| kept[0] != kept[1]).flat_map(|kept| kept.iter().cloned()),
            );
            // What an attempt has left behind is no longer about to come free.
            let ended = new.and_then(|job| job.attempt()).filter(|attempt| attempt.ended_at.is_some());
            let left = ended.filter(|attempt| {
                attempt.stopped.as_ref().is_some_and(|stopped| (stopped.released as usize) < attempt.members.len())
            });
            nodes.extend(left.iter().flat_map(|attempt| attempt.members.iter()).map(|member| member.node.clone()));
        }
        let mut changes = Changes { jobs, rearranged: false, windows, freed: 0, service: false };
        let is_same = !self.terrains.is_empty() && state.is_arranged_like(&seen);
        let places = if is_same { self.places_of(&nodes) } else { Vec::new() };
        if is_same
            && places.len() == nodes.len()
            && nodes.iter().zip(places).all(|(name, place)| self.refresh(name, place, &mut changes))
        {
            return changes;
        }
        self.classes.clear();
        self.names = state.nodes().map(|node| node.name.clone()).collect();
        self.spots = state.nodes().map(|node| Spot::of(node, None, state, &mut self.classes)).collect();
        (self.open, self.vacating) = Default::default();
        self.in_service = self.spots.iter().filter(|spot| spot.in_service).count();
        (0..self.spots.len()).for_each(|place| self.note_openness(place));
        let named = state.config().partitions.iter().map(|partition| Some(partition.name.clone()));
        let names = named.chain(state.config().partitions.is_empty().then_some(None));
        self.terrains = names.map(|name| (name.clone(), Terrain::of(state, self, name.as_deref()))).collect();
        Changes { rearranged: true, windows: true, freed: self.spots.len(), service: true, ..changes }
    }

    /// Fails if the node has come, gone or moved.
    fn refresh(&mut self, name: &NodeName, place: usize, changes: &mut Changes) -> bool {
        let Some(node) = self.seen.node(name) else { return false };
        let (old, new) = (&self.spots[place], Spot::of(node, Some(&self.spots[place]), &self.seen, &mut self.classes));
        let (was, is) = (&old.node.inventory, &node.inventory);
        let has_other_kind = was.gpus.is_empty() != is.gpus.is_empty() || was.fabric.is_some() != is.fabric.is_some();
        let has_other_features = was.features != is.features || was.gpu_type != is.gpu_type;
        if old.node.block != node.block || has_other_kind || has_other_features {
            return false;
        }
        let has_other_vote = old.node.liveness != node.liveness || old.node.inventory.fabric != node.inventory.fabric;
        changes.service |= old.in_service != new.in_service || has_other_vote || old.class != new.class;
        changes.freed += usize::from(!old.free.covers(&new.free.amounts()));
        self.in_service = self.in_service + usize::from(new.in_service) - usize::from(old.in_service);
        self.spots[place] = new;
        for terrain in self.terrains.values_mut().filter(|_| has_other_vote) {
            let unit = terrain.unit_of[place]
                .or_else(|| terrain.units.iter().position(|unit| unit.all_nodes.binary_search(&place).is_ok()));
            unit.inspect(|unit| terrain.find_strays(*unit, &self.spots));
        }
        self.note_openness(place);
        true
    }

    fn note_openness(&mut self, place: usize) {
        let Spot { in_service, free, soon, .. } = &self.spots[place];
        for (set, is_in) in [(&mut self.open, free.cpus > 0), (&mut self.vacating, soon.cpus > free.cpus)] {
            _ = if *in_service && is_in { set.insert(place) } else { set.remove(&place) };
        }
    }

    pub(crate) fn state(&self) -> &State {
        &self.seen
    }

    /// About how many GPUs a waiting job will have.
    pub(crate) fn gpus_of(&self, job: &rackem_state::Job) -> u64 {
        let most = || self.classes.iter().map(|class| class.gpus.count()).max().unwrap_or(0);
        u64::from(job.spec.shape.ask.gpus.unwrap_or_else(most)) * u64::from(job.spec.shape.nodes)
    }

    /// If the node's NVLink domain is not its block's: that block, and a node that has the block's domain.
    pub(crate) fn stray(&self, name: &NodeName) -> Option<(&str, &Node)> {
        let node = self.place_of(name)?;
        self.terrains.values().find_map(|terrain| {
            let typical = *terrain.strays.get(&node)?;
            Some((terrain.units[terrain.unit_of[node]?].name.as_str(), &*self.spots[typical].node))
        })
    }

    pub(crate) fn name_of(&self, node: usize) -> &NodeName {
        &self.names[node]
    }

    pub(crate) fn place_of(&self, name: &NodeName) -> Option<usize> {
        self.names.binary_search(name).ok()
    }

    /// Of those that the cluster has. A gang's nodes mostly follow each other, so the next is tried first.
    pub fn places_of<'a>(&self, names: impl IntoIterator<Item = &'a NodeName>) -> Vec<usize> {
        let mut next = 0;
        let find = |name| {
            let place = if self.names.get(next) == Some(name) { next } else { self.place_of(name)? };
            next = place + 1;
            Some(place)
        };
        names.into_iter().filter_map(find).collect()
    }

    pub(crate) fn terrain(&self, partition: Option<&str>) -> Result<&Terrain, String> {
        let config = self.seen.config();
        let name = config.partition(partition).map(|found| found.name.as_str()).or(partition);
        self.terrains.values().find(|terrain| terrain.partition.as_deref() == name).ok_or_else(|| {
            let names: Vec<_> = config.partitions.iter().map(|partition| partition.name.as_str()).collect();
            let known = if names.is_empty() {
                "the cluster has none".into()
            } else {
                format!("there are {}", names.join(", "))
            };
            format!("there is no partition {}; {known}", rackem_text::excerpt(name.unwrap_or_default(), 80))
        })
    }
}
