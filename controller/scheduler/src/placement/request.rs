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
