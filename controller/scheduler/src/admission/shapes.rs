//! What a submission is told: whether it could ever run, and whether its segment is fragile.

use std::collections::BTreeMap;

use rackem_state::{Node, Resources, Shape, State, limits};
use rackem_text::count;
use rackem_text::quantity::{show_bandwidth, show_size};

use crate::cluster::Capacity;
use crate::placement::{Empty, Repaired, Request, Role, about_role};

/// Shapes whose verdicts are kept. One with a list of nodes or of roles is large and rare, and never is.
const VERDICTS: usize = 4_096;

/// What [`check_possible`] and [`fragility`] say of a shape.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Verdict {
    pub possible: Result<(), String>,
    pub fragility: Option<String>,
}

/// Judges shapes at a cost that does not follow the cluster's size: a verdict holds until a node comes, goes or changes.
#[derive(Debug, Default)]
pub struct Admission {
    capacity: Capacity,
    verdicts: BTreeMap<Shape, Verdict>,
}

impl Admission {
    /// Of this state, or of a later one that it has been shown.
    pub fn capacity(&mut self, state: &State) -> &Capacity {
        if state.index() > self.capacity.state().index() {
            let changes = self.capacity.update(state);
            if changes.rearranged || !changes.serviced.is_empty() {
                self.verdicts.clear();
            }
        }
        &self.capacity
    }

    pub fn judge(&mut self, state: &State, shape: &Shape) -> Verdict {
        self.capacity(state);
        if let Some(verdict) = self.verdicts.get(shape) {
            return verdict.clone();
        }
        let verdict =
            Verdict { possible: check_possible(shape, &self.capacity), fragility: fragility(shape, &self.capacity) };
        if self.verdicts.len() >= VERDICTS {
            self.verdicts.clear();
        }
        if shape.nodelist.is_empty() && shape.exclude.is_empty() && shape.roles.is_none() {
            self.verdicts.insert(shape.clone(), verdict.clone());
        }
        verdict
    }
}

/// Drops a segment that means none, as Slurm does, and says which options then do nothing.
pub fn settle_segment(shape: &mut Shape) -> Vec<String> {
    let mut warnings = Vec::new();
    let largest = shape.largest();
    if let Some(asked) = shape.segment.take_if(|segment| !(1..=largest).contains(segment)) {
        warnings.push(format!("--segment {asked} means no segment for a job of {}", count(shape.nodes, "node")));
    }
    let flags = [
        ("--spread-segments", &mut shape.spread),
        ("--consolidate-segments", &mut shape.consolidate),
        ("--imex-per-segment", &mut shape.channel_per_segment),
    ];
    for (name, flag) in flags.into_iter().filter(|(_, flag)| **flag && shape.segment.is_none()) {
        *flag = false;
        warnings.push(format!("{name} does nothing without a segment"));
    }
    warnings
}

/// The shape with its spares. They must be in the block of the nodes that they stand in for, so a job with no
/// segment becomes one.
pub fn add_spares(shape: &Shape, spares: u32, capacity: &Capacity) -> Result<Shape, String> {
    if spares > limits::SPARES {
        return Err(format!("--spares is {spares}; it can be at most {}", limits::SPARES));
    }
    // Placement does not tell spares from the rest, so it could not see to it that each named node gets a rank.
    let (named, all) = (shape.nodelist.len() as u32, shape.with_spares(spares).nodes);
    if spares > 0 && (2..all).contains(&named) && (shape.pieces() > 1 || named > shape.nodes) {
        return Err(format!(
            "with --spares, --nodelist must name at least {all} nodes to choose from, or only ranked nodes of a job with one segment"
        ));
    }
    let blocks = capacity.terrain(shape.partition.as_deref()).ok().filter(|terrain| terrain.has_blocks() && spares > 0);
    let Some(largest) = blocks.map(|terrain| terrain.largest) else { return Ok(shape.with_spares(spares)) };
    if (shape.piece() + spares) as usize > largest {
        let what = if shape.segment.is_some() { "a segment" } else { "a job with no --segment" };
        return Err(format!(
            "{what} must fit in one block with its spares: it would have {} and {}, and the largest block has {largest}",
            count(shape.piece(), "node"),
            count(spares, "spare")
        ));
    }
    Ok(Shape { segment: Some(shape.piece()), ..shape.clone() }.with_spares(spares))
}

/// Refuses, with the reason, a job that could not run even on the empty cluster with every node in service.
pub fn check_possible(shape: &Shape, capacity: &Capacity) -> Result<(), String> {
    let request = Request::of(shape, capacity)?;
    for role in &request.roles {
        check_role(role).map_err(|cause| about_role(shape, role.id, cause))?;
        let Some(group) = shape.block_group(role.id) else { continue };
        if !role.terrain.has_blocks() || group.iter().any(|other| shape.role(*other).partition != role.shape.partition)
        {
            let cause =
                format!("same_block needs one partition that has blocks, and it is in {}", role.terrain.describe());
            return Err(about_role(shape, role.id, cause));
        }
    }
    if shape.roles.is_none() || request.fits(&Repaired) {
        return Ok(());
    }
    let (role, need) = request.misfit(&Repaired);
    Err(format!(
        "the job needs {need}, and even when empty {} has for it only: {}",
        role.terrain.describe(),
        role.tally(role.repaired_cluster())
    ))
}

fn check_role(role: &Role) -> Result<(), String> {
    let (shape, capacity) = (role.shape, role.capacity);
    if role.fits(role.repaired_cluster()) {
        return Ok(());
    }
    let (nodes, terrain) = (shape.nodes as usize, role.terrain);
    let whose = terrain.describe();
    if nodes > terrain.size {
        return Err(format!("the job needs {}, and {whose} has {}", count(nodes, "node"), terrain.size));
    }
    let members = || terrain.units.iter().flat_map(|unit| &unit.nodes).map(|node| &capacity.nodes[*node].total);
    let over = |asked: Option<u64>, amount: fn(&Resources) -> u64, show: &dyn Fn(u64) -> String| {
        let most = members().map(amount).max().unwrap_or(0);
        let asked = asked.filter(|asked| *asked > most)?;
        Some(format!("the job needs {} on each node, and the most that a node has is {}", show(asked), show(most)))
    };
    let ask = &shape.ask;
    let too_large = over(ask.gpus.map(u64::from), |r| r.gpus.count().into(), &|n| count(n, "GPU"))
        .or_else(|| over(ask.cpus.map(u64::from), |r| r.cpus.into(), &|n| count(n, "CPU")))
        .or_else(|| over(ask.memory, |r| r.memory, &|bytes| format!("{} of memory", show_size(bytes))))
        .or_else(|| over(ask.bandwidth, |r| r.bandwidth, &show_bandwidth));
    let note = match shape.segment.unwrap_or(0) as usize {
        size if size > terrain.largest_whole => {
            " (a bounded search found no way to place segments larger than a block)"
        }
        size if size > terrain.largest => {
            " (no block has so many yet; if the racks are complete, `rackem topology apply` lets the segment span them)"
        }
        0 if fits_in_segments_of_one(role) => " (--segment 1 lets it take nodes from any blocks)",
        _ => "",
    };
    let have = role.tally(role.repaired_cluster());
    Err(too_large.unwrap_or(format!(
        "the job needs {}, and even when empty {whose} has for it only: {have}{note}",
        role.describe()
    )))
}

fn fits_in_segments_of_one(role: &Role) -> bool {
    let shape = Shape { segment: Some(1), ..role.shape.clone() };
    role.terrain.has_blocks()
        && Role::new(&shape, role.capacity).is_ok_and(|loose| loose.fits(loose.repaired_cluster()))
}

/// Whether the job could run on these nodes, if they had no other.
pub fn fits_on(shape: &Shape, capacity: &Capacity, is_there: impl Fn(&Node) -> bool) -> bool {
    Request::of(shape, capacity).is_ok_and(|request| request.fits(&Empty(&|node| is_there(&capacity.nodes[node].node))))
}

/// Warns of a segment size that a few trays out of service make hard to place.
pub fn fragility(shape: &Shape, capacity: &Capacity) -> Option<String> {
    shape.placed_roles().find_map(|(id, role)| Some(about_role(shape, id, fragility_of_role(role, capacity)?)))
}

fn fragility_of_role(shape: &Shape, capacity: &Capacity) -> Option<String> {
    let size = shape.segment.filter(|_| shape.spares == 0)? as usize;
    let terrain =
        capacity.terrain(shape.partition.as_deref()).ok().filter(|terrain| (4..=terrain.largest).contains(&size))?;
    let blocks = terrain.units.iter().enumerate().filter(|(unit, _)| Some(*unit) != terrain.loose).map(|(_, unit)| {
        (unit.nodes.len(), unit.nodes.iter().filter(|node| capacity.nodes[**node].in_service).count())
    });
    let blocks: Vec<(usize, usize)> = blocks.collect();
    let segments =
        |size: usize| blocks.iter().fold((0, 0), |(all, now), (trays, up)| (all + trays / size, now + up / size));
    let (all, now) = segments(size);
    let out: usize = blocks.iter().map(|(trays, up)| trays - up).sum();
    let advice = match 1 << (size - 1).ilog2() {
        smaller if segments(smaller).1 * smaller > now * size || smaller + 2 >= size => {
            format!("; --segment {smaller} is safer")
        }
        _ => String::new(),
    };
    // Fragile if each tray that is out costs three or more, and a twentieth of all segments are lost.
    if all > now && (all - now) * size >= 3 * out && (all - now) * 20 >= all {
        return Some(format!(
            "--segment {size} is fragile here: with {} out of service, {now} of {all} such segments are left{advice}",
            count(out, "node")
        ));
    }
    (size == terrain.largest && size >= 8).then(|| format!("--segment {size} is fragile here: it needs every node of a block, and one that is down rules the block out{advice}"))
}
