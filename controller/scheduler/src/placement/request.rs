//! What a job asks for: a list of roles, each with a shape and a range of sizes. All are placed, or none.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rackem_state::{RoleId, Shape};
use rackem_text::{count, excerpt};

use super::joint;
use super::role::{NodeOffer, Role};
use crate::cluster::{Capacity, NodeId, Unit};

/// The cluster as one job sees it at one time.
pub(crate) trait Outlook {
    /// Every node that is available to the role, or idle.
    fn offers(&self, role: &Role) -> Vec<NodeOffer>;

    /// Whether no other job is in the unit. Asked only for an exclusive role.
    fn is_clear(&self, unit: &Unit) -> bool;

    /// The offers, less those in units that an exclusive role cannot have.
    fn usable_offers(&self, role: &Role) -> Vec<NodeOffer> {
        let mut offers = self.offers(role);
        if role.shape.exclusive {
            let mut units = BTreeSet::from_iter(offers.iter().filter_map(|offer| role.terrain.unit_of(offer.node)));
            units.retain(|unit| self.is_clear(&role.terrain.units[*unit]));
            offers.retain(|offer| role.terrain.unit_of(offer.node).is_some_and(|unit| units.contains(&unit)));
        }
        offers
    }
}

/// Another outlook, with only the nodes that the function picks.
pub(crate) struct Only<'a, O>(pub O, pub &'a dyn Fn(NodeId) -> bool);

impl<O: Outlook> Outlook for Only<'_, O> {
    fn offers(&self, role: &Role) -> Vec<NodeOffer> {
        let mut offers = self.0.offers(role);
        offers.retain(|offer| self.1(offer.node));
        offers
    }

    fn is_clear(&self, unit: &Unit) -> bool {
        self.0.is_clear(unit)
    }
}

/// The cluster with no job on it, and nothing wrong with any node.
pub(crate) struct Repaired;

impl Outlook for Repaired {
    fn offers(&self, role: &Role) -> Vec<NodeOffer> {
        role.repaired_cluster()
    }

    fn is_clear(&self, _: &Unit) -> bool {
        true
    }
}

/// The cluster with no job on it, and only the nodes that the function picks.
pub(crate) struct Empty<'a>(pub &'a dyn Fn(NodeId) -> bool);

impl Outlook for Empty<'_> {
    fn offers(&self, role: &Role) -> Vec<NodeOffer> {
        role.empty_cluster(self.0)
    }

    fn is_clear(&self, _: &Unit) -> bool {
        true
    }
}

/// Another outlook, and nodes that the job has already. Those are sorted.
pub(crate) struct With<'a, O>(pub O, pub &'a [NodeId]);

impl<O: Outlook> Outlook for With<'_, O> {
    fn offers(&self, role: &Role) -> Vec<NodeOffer> {
        let mut offers = self.0.offers(role);
        offers.retain(|offer| self.1.binary_search(&offer.node).is_err());
        let own = self.1.iter().filter(|node| role.need(**node).is_some());
        offers.extend(own.map(|node| NodeOffer::plain(*node, false)));
        offers
    }

    fn is_clear(&self, unit: &Unit) -> bool {
        self.0.is_clear(unit)
    }
}

/// For each role its nodes, in rank order.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Placement(pub Vec<Vec<NodeId>>);

impl Placement {
    /// Role after role.
    pub fn nodes(&self) -> Vec<NodeId> {
        self.0.concat()
    }
}

pub(crate) struct Request<'a> {
    pub shape: &'a Shape,
    pub capacity: &'a Capacity,
    /// Those that take nodes of their own.
    pub roles: Vec<Role<'a>>,
}

/// Nodes for the roles that have been placed so far.
struct Draft<'o> {
    /// For each role.
    offers: &'o [Vec<NodeOffer>],
    placement: Placement,
}

impl Draft<'_> {
    /// The offers to one role, less the nodes of the others.
    fn left_for(&self, role: usize, is_there: impl Fn(NodeId) -> bool) -> Vec<NodeOffer> {
        let others = self.placement.0.iter().enumerate().filter(|(other, _)| *other != role);
        let taken = BTreeSet::from_iter(others.flat_map(|(_, nodes)| nodes));
        self.offers[role].iter().filter(|offer| is_there(offer.node) && !taken.contains(&offer.node)).copied().collect()
    }
}

impl<'a> Request<'a> {
    /// Fails, with the reason, if a role asks for something that its partition does not have.
    pub fn of(shape: &'a Shape, capacity: &'a Capacity) -> Result<Request<'a>, String> {
        let role = |(id, _)| Role::of(shape, id, capacity).map_err(|cause| about_role(shape, id, cause));
        Ok(Request { shape, capacity, roles: shape.placed_roles().map(role).collect::<Result<_, _>>()? })
    }

    /// The fewest nodes with which it can run.
    pub fn size(&self) -> usize {
        self.roles.iter().map(Role::size).sum()
    }

    /// The role that stands for the job where one must: that with the most nodes.
    pub fn main_role(&self) -> &Role<'a> {
        let main = main_role(self.shape).0;
        self.roles.iter().find(|role| role.id == main).unwrap_or(&self.roles[0])
    }

    /// The places of the roles that must share a block, group by group. A role that need not is in none.
    pub(super) fn groups(&self) -> Vec<Vec<usize>> {
        let places =
            |ids: &[RoleId]| Vec::from_iter((0..self.roles.len()).filter(|at| ids.contains(&self.roles[*at].id)));
        let groups = self.shape.same_block().iter().map(|group| places(&group.roles));
        groups.filter(|group| !group.is_empty()).collect()
    }

    fn only_role(&self) -> Option<&Role<'a>> {
        self.roles.first().filter(|_| self.roles.len() == 1 && self.shape.same_block().is_empty())
    }

    pub fn fits(&self, outlook: &impl Outlook) -> bool {
        match self.only_role() {
            Some(only) => only.fits(outlook.usable_offers(only)),
            None => self.place(outlook).is_some(),
        }
    }

    /// Whether it could lie just so, if the nodes were free.
    pub fn can_lie(&self, placement: &Placement) -> bool {
        let plain = |nodes: &[NodeId]| nodes.iter().map(|node| NodeOffer::plain(*node, false)).collect();
        let shares_a_block = |group: &Vec<usize>| {
            let units =
                group.iter().flat_map(|at| placement.0[*at].iter().map(|node| self.roles[*at].terrain.unit_of(*node)));
            BTreeSet::from_iter(units).len() == 1
        };
        self.roles.iter().zip(&placement.0).all(|(role, nodes)| role.fits(plain(nodes)))
            && self.groups().iter().all(shares_a_block)
    }

    /// For a request that does not fit: the role that is in the way, and in words what that needs.
    ///
    /// It is the first that does not fit alone, or else beside those before it.
    pub fn misfit(&self, outlook: &impl Outlook) -> (&Role<'a>, String) {
        let name = |role: &Role| self.shape.role_name(role.id);
        let alone = self.roles.iter().position(|role| !role.fits(outlook.usable_offers(role)));
        let first_ones = |count: usize| Request { roles: self.roles[..count].to_vec(), ..*self };
        let beside =
            || (1..self.roles.len()).find(|count| !first_ones(*count).fits(outlook)).unwrap_or(self.roles.len()) - 1;
        let at = alone.unwrap_or_else(beside);
        let role = &self.roles[at];
        let Some(own) = name(role) else { return (role, role.describe()) };
        let mut need = format!("{} for the role {own}", role.describe());
        let group = self.shape.block_group(role.id).filter(|_| alone.is_none());
        let earlier = self.roles[..if alone.is_some() { 0 } else { at }].iter();
        let (peers, others): (Vec<_>, Vec<_>) =
            earlier.partition(|other| group.is_some_and(|ids| ids.contains(&other.id)));
        let list = |roles: &[&Role]| {
            let nodes = count(roles.iter().map(|one| one.size()).sum::<usize>(), "node");
            format!(
                "the {nodes} of {}",
                excerpt(
                    &Vec::from_iter(roles.iter().filter_map(|one| name(one)).map(rackem_text::role_label)).join(", "),
                    200
                )
            )
        };
        if group.is_some() {
            need += &if peers.is_empty() {
                ", in one block".into()
            } else {
                format!(", in one block with {}", list(&peers))
            };
        }
        if !others.is_empty() {
            need += &format!(", beside {}", list(&others));
        }
        (role, need)
    }

    /// Cuts the nodes of a gang of its smallest size into its roles'.
    pub fn split(&self, mut nodes: &[NodeId]) -> Placement {
        let own = |role: &Role| nodes.split_off(..role.size().min(nodes.len())).unwrap_or_default().to_vec();
        Placement(self.roles.iter().map(own).collect())
    }

    /// Each role at its smallest size.
    pub fn place(&self, outlook: &impl Outlook) -> Option<Placement> {
        match self.only_role() {
            Some(only) => Some(Placement(vec![only.place(outlook.usable_offers(only))?])),
            None => self.place_on(&self.offers(outlook)),
        }
    }

    fn offers(&self, outlook: &impl Outlook) -> Vec<Vec<NodeOffer>> {
        self.roles.iter().map(|role| outlook.usable_offers(role)).collect()
    }

    /// Each role's own best choice mostly leaves room for the others. If it does not, every way is tried.
    fn place_on(&self, offers: &[Vec<NodeOffer>]) -> Option<Placement> {
        if !self.roles.iter().zip(offers).all(|(role, own)| role.fits(own.clone())) {
            return None;
        }
        self.place_in_turn(offers).or_else(|| joint::search(self, offers))
    }

    /// Those that need the most nodes in one block choose first, since they have the least choice.
    fn place_in_turn(&self, offers: &[Vec<NodeOffer>]) -> Option<Placement> {
        let groups = self.groups();
        let lone = (0..self.roles.len()).filter(|at| !groups.iter().any(|group| group.contains(at)));
        let size = |group: &[usize]| group.iter().map(|at| self.roles[*at].size()).sum();
        let mut turns = Vec::from_iter(lone.map(|at| (self.roles[at].piece(), vec![at], false)));
        turns.extend(groups.iter().map(|group| (size(group), group.clone(), true)));
        turns.sort_by_key(|(together, ..)| Reverse(*together));
        let mut draft = Draft { offers, placement: Placement(vec![Vec::new(); self.roles.len()]) };
        for (_, roles, is_group) in turns {
            if is_group {
                self.place_group(&roles, &mut draft)?;
            } else {
                draft.placement.0[roles[0]] = self.roles[roles[0]].place(draft.left_for(roles[0], |_| true))?;
            }
        }
        Some(draft.placement)
    }

    /// In the block where that costs the least, and of those the one with the least to spare.
    fn place_group(&self, group: &[usize], draft: &mut Draft) -> Option<()> {
        let (terrain, size) = (self.roles[group[0]].terrain, group.iter().map(|at| self.roles[*at].size()).sum());
        let mut by_unit = BTreeMap::<usize, BTreeMap<NodeId, u64>>::new();
        for offer in group.iter().flat_map(|at| draft.left_for(*at, |_| true)).filter(|offer| offer.available) {
            let price = offer.price.map_or(0, |price| 1 + price.amount / price.nodes as u64);
            by_unit.entry(terrain.unit_of(offer.node)?).or_default().insert(offer.node, price);
        }
        let cost = |nodes: &BTreeMap<NodeId, u64>| {
            let mut prices = Vec::from_iter(nodes.values().copied());
            prices.sort_unstable();
            (prices.iter().take(size).sum::<u64>(), nodes.len())
        };
        let mut units = Vec::from_iter(by_unit.values().filter(|nodes| nodes.len() >= size));
        units.sort_by_cached_key(|nodes| cost(nodes));
        let mut fits = |nodes: &&BTreeMap<NodeId, u64>| {
            group.iter().for_each(|at| draft.placement.0[*at].clear());
            group.iter().all(|at| {
                let placed = self.roles[*at].place(draft.left_for(*at, |node| nodes.contains_key(&node)));
                placed.map(|own| draft.placement.0[*at] = own).is_some()
            })
        };
        units.iter().any(&mut fits).then_some(())
    }

    /// Each role at its smallest size, and then each in turn as large as the nodes that are left allow.
    pub fn place_largest(&self, outlook: &impl Outlook) -> Option<Placement> {
        if !self.shape.has_range() {
            return self.place(outlook);
        }
        let (offers, groups) = (self.offers(outlook), self.groups());
        let mut draft = Draft { offers: &offers, placement: self.place_on(&offers)? };
        for (at, role) in self.roles.iter().enumerate().filter(|(_, role)| role.shape.most.is_some()) {
            let is_pinned = groups.iter().any(|group| group.contains(&at));
            let home = role.terrain.unit_of(draft.placement.0[at][0]);
            let left = draft.left_for(at, |node| !is_pinned || role.terrain.unit_of(node) == home);
            if let Some(nodes) = role.largest_on(left.clone()).and_then(|larger| larger.place(left)) {
                draft.placement.0[at] = role.with_core_first(role.with_required_first(nodes));
            }
        }
        Some(draft.placement)
    }

    /// Each role keeps its nodes and their ranks, and then each in turn takes as many more as it can.
    pub fn extend(&self, core: &Placement, outlook: &impl Outlook) -> Placement {
        let (offers, groups) = (self.offers(outlook), self.groups());
        let mut draft = Draft { offers: &offers, placement: core.clone() };
        for (at, role) in self.roles.iter().enumerate().filter(|(_, role)| role.shape.most.is_some()) {
            let is_pinned = groups.iter().any(|group| group.contains(&at));
            let (own, home) = (BTreeSet::from_iter(&core.0[at]), role.terrain.unit_of(core.0[at][0]));
            let is_there = |node| !own.contains(&node) && (!is_pinned || role.terrain.unit_of(node) == home);
            let added = role.additions(&core.0[at], draft.left_for(at, is_there));
            draft.placement.0[at].extend(added.unwrap_or_default());
        }
        draft.placement
    }
}

pub(crate) fn main_role(shape: &Shape) -> (RoleId, &Shape) {
    shape.placed_roles().max_by_key(|(id, role)| (role.nodes, Reverse(*id))).unwrap_or((RoleId::default(), shape))
}

/// Says which role a message is about, if the job has roles.
pub(crate) fn about_role(shape: &Shape, role: RoleId, message: String) -> String {
    match shape.role_name(role) {
        Some(name) => format!("role {name}: {message}"),
        None => message,
    }
}

#[cfg(test)]
mod tests {
    use rackem_state::bench::{Bench, shape, spec_of_roles};

    use super::*;

    /// For each role: the blocks of its nodes.
    fn place(racks: &[u32], roles: &[Shape]) -> Option<Vec<String>> {
        let mut capacity = Capacity::default();
        capacity.follow(&Bench::with_racks(racks).state);
        let job = spec_of_roles(&Vec::from_iter(["a", "b", "c"].into_iter().zip(roles.iter().cloned())));
        let placement = Request::of(&job.shape, &capacity).unwrap().place_largest(&Repaired)?;
        assert_eq!(BTreeSet::from_iter(placement.nodes()).len(), placement.nodes().len(), "no node is taken twice");
        let blocks = |nodes: &Vec<NodeId>| {
            let blocks = Vec::from_iter(nodes.iter().map(|node| capacity.nodes[*node].node.block.to_string()));
            Vec::from_iter(blocks.chunk_by(|a, b| a == b).map(|run| format!("{}:{}", run[0], run.len()))).join(" ")
        };
        Some(placement.0.iter().map(blocks).collect())
    }

    #[test]
    fn the_role_with_the_largest_segment_chooses_first() {
        assert_eq!(place(&[10, 2], &[shape(4, Some(2)), shape(8, Some(8))]).unwrap(), ["r1:2 r2:2", "r1:8"]);
    }

    #[test]
    fn all_roles_are_placed_or_none() {
        assert_eq!(place(&[9, 3], &[shape(4, Some(2)), shape(8, Some(8))]), None);
    }

    #[test]
    fn a_role_gives_up_its_best_block_if_the_others_need_it() {
        // Alone, the segment of 5 would take the block that it fills best.
        assert_eq!(place(&[6, 8], &[shape(5, Some(5)), shape(9, Some(3))]).unwrap(), ["r2:5", "r1:6 r2:3"]);
    }

    #[test]
    fn a_role_grows_by_whole_segments_into_what_the_others_leave() {
        let range = Shape { most: Some(32), ..shape(4, Some(4)) };
        assert_eq!(place(&[9, 9], std::slice::from_ref(&range)).unwrap(), ["r1:8 r2:8"]);
        assert_eq!(place(&[9, 9], &[range, shape(6, Some(6))]).unwrap(), ["r2:8", "r1:6"]);
    }
}
