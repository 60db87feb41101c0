//! The trays of a period, with those that have been removed since, and when each was out of service.

use std::collections::HashMap;

use rackem_accounting::{Node, Outage};
use rackem_state::{NodeName, State, Time};

/// One tray's place in the record.
struct Tenure {
    place: u32,
    removed_at: Option<Time>,
}

#[derive(Default)]
pub struct Trays<'a> {
    pub nodes: Vec<Node>,
    pub outages: Vec<Outage>,
    /// The trays that have had each name, oldest first.
    by_name: HashMap<&'a str, Vec<Tenure>>,
}

impl<'a> Trays<'a> {
    pub fn of(state: &'a State, since: Time, now: Time) -> Trays<'a> {
        let mut trays = Trays::default();
        for gone in state.removed_nodes().iter().filter(|gone| gone.removed_at >= since) {
            let node =
                Node { name: gone.name.clone(), block: gone.block.clone(), gpus: gone.gpus, joined: gone.joined_at };
            let place = trays.add(&gone.name, node, Some(gone.removed_at));
            trays.outages.push(Outage { node: place, from: gone.out_since, until: now });
        }
        for own in state.nodes() {
            let gpus = own.inventory.gpus.len() as u32;
            let node = Node { name: own.name.clone(), block: own.block.clone(), gpus, joined: own.joined_at };
            let place = trays.add(&own.name, node, None);
            trays.outages.extend(own.out_since.map(|from| Outage { node: place, from, until: now }));
        }
        for past in state.outages() {
            let place = trays.place(&past.node, past.from);
            trays.outages.extend(place.map(|node| Outage { node, from: past.from, until: past.until }));
        }
        trays
    }

    fn add(&mut self, name: &'a NodeName, node: Node, removed_at: Option<Time>) -> u32 {
        let place = self.nodes.len() as u32;
        self.nodes.push(node);
        self.by_name.entry(name.as_str()).or_default().push(Tenure { place, removed_at });
        place
    }

    /// Of the tray that had the name at this time.
    pub fn place(&self, name: &NodeName, at: Time) -> Option<u32> {
        let mut tenures = self.by_name.get(name.as_str())?.iter();
        tenures.find(|one| one.removed_at.is_none_or(|end| at <= end)).map(|one| one.place)
    }
}

#[cfg(test)]
mod tests {
    use rackem_accounting::{Query, Record};
    use rackem_state::Span;
    use rackem_state::bench::{Bench, name};
    use rackem_state::command::NodeAction;

    use super::*;

    #[test]
    fn a_removed_tray_counts_for_as_long_as_it_served() {
        let mut bench = Bench::with_racks(&[2]);
        let since = bench.now;
        for action in [NodeAction::Drain, NodeAction::Remove] {
            bench.wait(Span::minutes(60));
            bench.control_nodes("r1t01", action).unwrap();
        }
        let end = bench.now + Span::minutes(60);
        let trays = Trays::of(&bench.state, since, end);
        assert_eq!([since, end].map(|at| trays.place(&name("r1t01"), at)), [Some(0), None]);
        let record = Record { end, block_size: 2, nodes: trays.nodes, outages: trays.outages, ..Record::default() };
        // One tray for an hour, and the other for three.
        assert_eq!(Query::new(&record, since, end).summary().capacity_gpu_hours, 16.0);
    }
}
