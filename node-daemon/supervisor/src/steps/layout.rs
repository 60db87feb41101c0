//! Chooses a step's nodes among its job's, and gives each its ranks, CPUs and GPUs. Pure.

use std::collections::{BTreeMap, BTreeSet};

use rackem_proto::api::{StepNode, StepShape};
use rackem_proto::node::{Allot, Room, RosterNode};
use rackem_text::{count, excerpt};
use rackem_topology::hostlist;

const TASKS_PER_NODE: u32 = 256;

/// On one node. The GPUs are a set of places.
#[derive(Debug, Clone, Copy, Default)]
pub struct Taken {
    pub cpus: u32,
    pub gpus: u64,
}

impl Taken {
    const ALL: Taken = Taken { cpus: u32::MAX, gpus: u64::MAX };
}

pub struct Seat {
    pub node: StepNode,
    /// What it takes there, unless it overlaps.
    pub part: Taken,
    pub gpus_seen: u32,
    pub overlaps: bool,
}

/// The job's, by place.
pub struct Nodes<'a> {
    pub names: &'a [String],
    pub rooms: &'a [Room],
    pub taken: &'a [Taken],
    /// Each node's place with those of its CPUs that steps have taken, if they have not taken all.
    pub taken_cpus: &'a BTreeSet<(u32, u32)>,
    /// Empty if the job's nodes never change.
    pub roster: &'a [RosterNode],
}

/// A step's nodes by their places, each with its ranks.
type Ranks = Vec<(usize, Vec<u32>)>;

/// What a step that leaves the choice open asks for.
struct Extent {
    allowed: Vec<usize>,
    required: BTreeSet<usize>,
    nodes: u32,
    tasks: u32,
}

fn gpus(shape: &StepShape, tasks: u32) -> Option<u32> {
    shape.gpus_per_task.map(|each| each.saturating_mul(tasks)).or(shape.gpus_per_node)
}

fn too_many_gpus(shape: &StepShape, tasks: u32) -> String {
    let needed = count(gpus(shape, tasks).unwrap_or(0), "GPU");
    format!("the step needs {needed} on a node, which is more than the job has there")
}

/// Spreads the tasks evenly, and numbers them node by node, or round the nodes.
fn deal(shape: &StepShape, places: BTreeSet<usize>, tasks: u32) -> Ranks {
    let (nodes, turn) = (places.len() as u32, if shape.cyclic { shape.plane.unwrap_or(1).max(1) } else { tasks });
    let (mut dealt, mut next) = (Ranks::from_iter(places.into_iter().map(|place| (place, Vec::new()))), 0);
    while next < tasks {
        for (i, (_, ranks)) in (0..).zip(&mut dealt) {
            let due = tasks / nodes + u32::from(i < tasks % nodes);
            let more = turn.min(due - ranks.len() as u32);
            ranks.extend(next..next + more);
            next += more;
        }
    }
    dealt
}

impl Nodes<'_> {
    /// Each component gets nodes of its own, and the next ranks. `None` while any of them must wait.
    pub fn lay_out(&self, ask: &Allot) -> Result<Option<Vec<Seat>>, String> {
        let components = Vec::from_iter(std::iter::once(ask).chain(&ask.later_components));
        let mut seats = Vec::<Seat>::new();
        for (index, component) in components.iter().enumerate() {
            let blame = |cause| if components.len() > 1 { format!("component {index}: {cause}") } else { cause };
            let used = seats.iter().map(|seat| &seat.node.name);
            let wanted_later = components[index + 1..].iter().flat_map(|later| &later.nodelist);
            let left_to_others = used.chain(wanted_later.filter(|name| !component.nodelist.contains(name)));
            let own = Allot {
                nodelist: component.nodelist.clone(),
                exclude: component.exclude.iter().chain(left_to_others).cloned().collect(),
                ..Allot::default()
            };
            let shape = component.shape.clone().unwrap_or_default();
            let Some(found) = self.lay_out_component(&shape, &own).map_err(blame)? else { return Ok(None) };
            let first_rank: u32 = seats.iter().map(|seat| seat.node.ranks.len() as u32).sum();
            for mut seat in found {
                seat.node.component = index as u32;
                seat.node.ranks.iter_mut().for_each(|rank| *rank += first_rank);
                seats.push(seat);
            }
        }
        Ok(Some(seats))
    }

    fn lay_out_component(&self, shape: &StepShape, ask: &Allot) -> Result<Option<Vec<Seat>>, String> {
        let named = self.named(ask)?;
        let beside = |place: usize| match self.roster.get(place) {
            Some(node) if node.absent => Taken::ALL,
            _ if shape.overlap => Taken::default(),
            _ => self.taken[place],
        };
        let ranks = if shape.arbitrary {
            self.as_listed(shape, named)?
        } else {
            let extent = self.measure(shape, ask, named.into_iter().collect())?;
            if self.choose(shape, &extent, &|_| Taken::default()).is_none() {
                return Err(too_many_gpus(shape, extent.tasks.div_ceil(extent.nodes)));
            }
            let Some(chosen) = self.choose(shape, &extent, &beside) else { return Ok(None) };
            deal(shape, chosen, extent.tasks)
        };
        let seat = |(place, ranks): (usize, Vec<u32>)| {
            let part = self.take(shape, place, ranks.len() as u32, beside(place))?;
            let gpus_seen = gpus(shape, ranks.len() as u32).unwrap_or(self.rooms[place].gpus);
            let gpus = Vec::from_iter((0..64).filter(|gpu| part.gpus >> gpu & 1 == 1));
            let cpus = self.choose_cpus(shape, place, ranks.len() as u32, part.cpus, &gpus);
            let (name, joined_ms) = (self.names[place].clone(), self.roster.get(place).map_or(0, |one| one.joined_ms));
            let node = StepNode { name, node_rank: place as u32, ranks, gpus, cpus, component: 0, joined_ms };
            Some(Seat { node, part, gpus_seen, overlaps: shape.overlap })
        };
        Ok(ranks.into_iter().map(seat).collect())
    }

    /// The places that have a node, or wait for one.
    fn places(&self) -> impl Iterator<Item = usize> {
        (0..self.names.len()).filter(|place| !self.roster.get(*place).is_some_and(|node| node.has_left))
    }

    /// The places of the step's list, in its order.
    fn named(&self, ask: &Allot) -> Result<Vec<usize>, String> {
        if ask.nodelist.is_empty() {
            return Ok(Vec::new());
        }
        // A vacant place keeps the name of its last node, which may have another place by now.
        let is_absent = |place: &usize| self.roster.get(*place).is_some_and(|node| node.absent);
        let (absent, present): (Vec<_>, Vec<_>) = self.places().partition(is_absent);
        let mut places = BTreeMap::new();
        for place in present.into_iter().chain(absent) {
            places.entry(&self.names[place]).or_insert(place);
        }
        let excluded = BTreeSet::from_iter(&ask.exclude);
        let find = |name| match places.get(name) {
            Some(_) if excluded.contains(name) => Err(format!("{name} is both asked for and excluded")),
            Some(place) => Ok(*place),
            None => {
                let nodes = excerpt(&hostlist::compress(places.keys()), 200);
                Err(format!("{name} is not one of the job's nodes: {nodes}"))
            }
        };
        ask.nodelist.iter().map(find).collect()
    }

    fn as_listed(&self, shape: &StepShape, named: Vec<usize>) -> Result<Ranks, String> {
        let tasks = shape.tasks.map_or(named.len(), |tasks| tasks as usize).max(1);
        if tasks > named.len() {
            let (tasks, listed) = (count(tasks, "task"), named.len());
            return Err(format!(
                "an arbitrary distribution needs a node for each of its {tasks}, and its list has {listed}"
            ));
        }
        let mut by_place = BTreeMap::<usize, Vec<u32>>::new();
        (0..).zip(&named[..tasks]).for_each(|(rank, place)| by_place.entry(*place).or_default().push(rank));
        for (place, ranks) in &by_place {
            if ranks.len() > TASKS_PER_NODE as usize {
                return Err(format!("a step can have at most {TASKS_PER_NODE} tasks on a node"));
            }
            if self.take(shape, *place, ranks.len() as u32, Taken::default()).is_none() {
                return Err(too_many_gpus(shape, ranks.len() as u32));
            }
        }
        let mut listed = Ranks::from_iter(by_place);
        listed.sort_by_key(|(_, ranks)| ranks[0]);
        Ok(listed)
    }

    fn measure(&self, shape: &StepShape, ask: &Allot, mut required: BTreeSet<usize>) -> Result<Extent, String> {
        let excluded = BTreeSet::from_iter(&ask.exclude);
        let mut allowed = Vec::from_iter(self.places().filter(|place| !excluded.contains(&self.names[*place])));
        if shape.skips_lost {
            let is_lost = |place: usize| self.roster.get(place).is_some_and(|node| node.absent && !node.is_starting);
            allowed.retain(|place| required.contains(place) || !is_lost(*place));
        }
        let needed = shape.tasks.zip(shape.tasks_per_node).map(|(tasks, each)| tasks.div_ceil(each.max(1)));
        let asked = shape.nodes.or((!required.is_empty()).then_some(required.len() as u32)).or(needed);
        let nodes = asked.unwrap_or(allowed.len() as u32).min(shape.tasks.unwrap_or(u32::MAX)).max(1);
        if nodes as usize > allowed.len() {
            return Err(format!("the step needs {}, and the job has {} for it", count(nodes, "node"), allowed.len()));
        }
        if required.len() > nodes as usize {
            allowed = std::mem::take(&mut required).into_iter().collect();
        }
        let tasks = shape.tasks.unwrap_or(nodes.saturating_mul(shape.tasks_per_node.unwrap_or(1))).max(nodes);
        let most = shape.tasks_per_node.unwrap_or(TASKS_PER_NODE).min(TASKS_PER_NODE);
        if tasks.div_ceil(nodes) > most {
            return Err(format!("{tasks} tasks do not fit on {} with at most {most} on each", count(nodes, "node")));
        }
        Ok(Extent { allowed, required, nodes, tasks })
    }

    /// What so many tasks would take there, beside what is taken already.
    fn take(&self, shape: &StepShape, place: usize, tasks: u32, beside: Taken) -> Option<Taken> {
        let (room, wanted) = (self.rooms[place], gpus(shape, tasks).unwrap_or(0));
        let cpus = shape.cpus_per_task.map_or(room.cpus, |each| each.saturating_mul(tasks).min(room.cpus));
        let free = (0..room.gpus.min(64)).filter(|gpu| beside.gpus >> gpu & 1 == 0);
        let part = Taken { cpus, gpus: free.take(wanted as usize).fold(0, |set, gpu| set | 1 << gpu) };
        (beside.cpus.saturating_add(cpus) <= room.cpus && part.gpus.count_ones() == wanted).then_some(part)
    }

    /// Task by task; none if the step takes all. The job's CPUs are in the order of the GPUs that they are near, so a
    /// task's search starts at its GPU's. Tasks with no GPUs of their own are spread.
    fn choose_cpus(&self, shape: &StepShape, place: usize, tasks: u32, cpus: u32, gpus: &[u32]) -> Vec<u32> {
        let (room, node) = (self.rooms[place], place as u32);
        if cpus >= room.cpus {
            return Vec::new();
        }
        let is_taken = |cpu: u32| !shape.overlap && self.taken_cpus.contains(&(node, cpu));
        let (mut free, mut chosen) = (BTreeSet::from_iter((0..room.cpus).filter(|cpu| !is_taken(*cpu))), Vec::new());
        for task in 0..tasks {
            let start = match gpus.get(task as usize * gpus.len() / tasks as usize) {
                Some(gpu) => gpu * room.cpus / room.gpus,
                None => task * room.cpus / tasks,
            };
            let own = free.range(start..).chain(free.range(..start).rev()).take((cpus / tasks) as usize);
            let own = Vec::from_iter(own.copied());
            own.iter().for_each(|cpu| _ = free.remove(cpu));
            chosen.extend(own);
        }
        chosen
    }

    fn choose(&self, shape: &StepShape, extent: &Extent, taken: &dyn Fn(usize) -> Taken) -> Option<BTreeSet<usize>> {
        let Extent { allowed, required, nodes, tasks } = extent;
        let mut fitting = allowed.clone();
        fitting.retain(|place| self.take(shape, *place, tasks.div_ceil(*nodes), taken(*place)).is_some());
        // The least busy first, so that small steps spread.
        fitting.sort_by_key(|place| (!required.contains(place), taken(*place).cpus));
        let chosen = BTreeSet::from_iter(fitting.into_iter().take(*nodes as usize));
        (chosen.len() == *nodes as usize && chosen.is_superset(required)).then_some(chosen)
    }
}
