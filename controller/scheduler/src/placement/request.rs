//! What a job asks for: a list of roles, each with a shape and a range of sizes. All are placed, or none.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use rackem_state::Shape;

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
    pub roles: Vec<Role<'a>>,
}

impl<'a> Request<'a> {
    /// An ordinary job has one role, of one size.
    pub fn of(shape: &'a Shape, capacity: &'a Capacity) -> Result<Request<'a>, String> {
        Ok(Request { roles: vec![Role::new(shape, capacity)?] })
    }

    /// The fewest nodes with which it can run.
    pub fn size(&self) -> usize {
        self.roles.iter().map(Role::size).sum()
    }

    pub fn fits(&self, outlook: &impl Outlook) -> bool {
        match &self.roles[..] {
            [only] => only.fits(outlook.usable_offers(only)),
            _ => self.place(outlook).is_some(),
        }
    }

    /// Each role at its smallest size. Those with the largest segments choose first, since they have the least choice.
    pub fn place(&self, outlook: &impl Outlook) -> Option<Placement> {
        let mut in_turn = Vec::from_iter(0..self.roles.len());
        in_turn.sort_by_key(|role| Reverse(self.roles[*role].shape.piece()));
        let mut placement = Placement(vec![Vec::new(); self.roles.len()]);
        for role in in_turn {
            placement.0[role] = self.roles[role].place(self.left_for(role, &placement, outlook))?;
        }
        Some(placement)
    }

    /// The same, and then each role in turn as large as the nodes that are left allow.
    pub fn place_largest(&self, outlook: &impl Outlook) -> Option<Placement> {
        let mut placement = self.place(outlook)?;
        for (place, role) in self.roles.iter().enumerate() {
            if let Some(nodes) = role.larger().find_map(|role| role.place(self.left_for(place, &placement, outlook))) {
                placement.0[place] = nodes;
            }
        }
        Some(placement)
    }

    /// The offers to one role, less the nodes of the others.
    fn left_for(&self, role: usize, placement: &Placement, outlook: &impl Outlook) -> Vec<NodeOffer> {
        let others = placement.0.iter().enumerate().filter(|(other, _)| *other != role);
        let taken = BTreeSet::from_iter(others.flat_map(|(_, nodes)| nodes));
        let mut offers = outlook.usable_offers(&self.roles[role]);
        if !taken.is_empty() {
            offers.retain(|offer| !taken.contains(&offer.node));
        }
        offers
    }
}

#[cfg(test)]
mod tests {
    use rackem_state::bench::{Bench, shape};

    use super::*;

    struct Empty;

    impl Outlook for Empty {
        fn offers(&self, role: &Role) -> Vec<NodeOffer> {
            role.repaired_cluster()
        }

        fn is_clear(&self, _: &Unit) -> bool {
            true
        }
    }

    /// For each role, given with the most nodes that it can use: the blocks of its nodes.
    fn place(racks: &[u32], roles: &[(Shape, usize)]) -> Option<Vec<String>> {
        let mut capacity = Capacity::default();
        capacity.follow(&Bench::with_racks(racks).state);
        let mut request = Request { roles: Vec::new() };
        for (shape, most) in roles {
            request.roles.push(Role::new(shape, &capacity).unwrap());
            request.roles.last_mut().unwrap().most = *most;
        }
        let placement = request.place_largest(&Empty)?;
        assert_eq!(BTreeSet::from_iter(placement.nodes()).len(), placement.nodes().len(), "no node is taken twice");
        let blocks = |nodes: &Vec<NodeId>| {
            let blocks = Vec::from_iter(nodes.iter().map(|node| capacity.nodes[*node].node.block.to_string()));
            Vec::from_iter(blocks.chunk_by(|a, b| a == b).map(|run| format!("{}:{}", run[0], run.len()))).join(" ")
        };
        Some(placement.0.iter().map(blocks).collect())
    }

    #[test]
    fn the_role_with_the_largest_segment_chooses_first() {
        let roles = [(shape(4, Some(2)), 4), (shape(8, Some(8)), 8)];
        assert_eq!(place(&[10, 2], &roles).unwrap(), ["r1:2 r2:2", "r1:8"]);
    }

    #[test]
    fn all_roles_are_placed_or_none() {
        assert_eq!(place(&[9, 3], &[(shape(4, Some(2)), 4), (shape(8, Some(8)), 8)]), None);
    }

    #[test]
    fn a_role_grows_by_whole_segments_into_what_the_others_leave() {
        assert_eq!(place(&[9, 9], &[(shape(4, Some(4)), 32)]).unwrap(), ["r1:8 r2:8"]);
        let roles = [(shape(4, Some(4)), 32), (shape(6, Some(6)), 6)];
        assert_eq!(place(&[9, 9], &roles).unwrap(), ["r2:8", "r1:6"]);
    }
}
