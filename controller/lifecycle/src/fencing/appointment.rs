//! Chooses the witnesses, so that the loss of any one block leaves enough of them to fence it.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::command::Appoint;
use rackem_state::{BlockName, Liveness, Node, NodeName, Seat, Span, State, limits};

use crate::Report;

const WITNESSES: usize = 5;
/// With fewer, an outage of the controllers would pause every job if one witness were down too.
const FEWEST: usize = 3;

/// The nodes that could be witnesses.
#[derive(Default)]
pub(super) struct Candidates {
    by_block: BTreeMap<BlockName, BTreeMap<NodeName, Seat>>,
    block_of: BTreeMap<NodeName, BlockName>,
    /// The last choice, until the candidates change.
    chosen: Option<Vec<Seat>>,
}

fn seat(state: &State, node: &Node, report: Option<&Report>) -> Option<Seat> {
    let sitting = state.panel().and_then(|panel| panel.witnesses.iter().find(|seat| seat.node == node.name));
    match (node.liveness, report) {
        (Liveness::Alive, Some(report)) => {
            Some(Seat { node: node.name.clone(), host: node.inventory.address.clone(), port: report.witness.port? })
        }
        // A short silence unseats nobody, nor does a new leader that has yet to hear from it.
        (Liveness::Alive | Liveness::Suspect, _) => sitting.cloned(),
        (Liveness::Down, _) => None,
    }
}

impl Candidates {
    pub fn follow(&mut self, state: &State, reports: &BTreeMap<NodeName, Report>, changed: &BTreeSet<NodeName>) {
        for removed in changed.iter().filter(|name| state.node(name).is_none()) {
            if let Some(block) = self.block_of.remove(removed) {
                self.by_block.entry(block).or_default().remove(removed);
                self.chosen = None;
            }
        }
        for node in changed.iter().filter_map(|name| state.node(name)) {
            let new = seat(state, node, reports.get(&node.name));
            let old =
                self.block_of.get(&node.name).and_then(|block| Some((block, self.by_block[block].get(&node.name)?)));
            if old == new.as_ref().map(|seat| (&node.block, seat)) {
                continue;
            }
            self.chosen = None;
            if let Some(block) = self.block_of.remove(&node.name) {
                self.by_block.entry(block).or_default().remove(&node.name);
            }
            if let Some(seat) = new {
                self.block_of.insert(node.name.clone(), node.block.clone());
                self.by_block.entry(node.block.clone()).or_default().insert(node.name.clone(), seat);
            }
        }
    }

    pub fn appointment(&mut self, state: &State, permit: Span) -> Option<Appoint> {
        if !state.at_level(3) || state.panels().len() >= limits::PANELS {
            return None;
        }
        let sitting = state.panel().map_or(&[][..], |panel| &panel.witnesses);
        let chosen = self.chosen.get_or_insert_with(|| choose(&self.by_block, sitting));
        let witnesses = if chosen.is_empty() { sitting } else { chosen };
        let is_current = state.panel().is_some_and(|panel| panel.witnesses == witnesses && panel.permit == permit);
        (!is_current).then(|| Appoint { witnesses: witnesses.to_vec(), permit })
    }
}

/// One from each block in turn. Among equals, those that sit already stay.
fn choose(by_block: &BTreeMap<BlockName, BTreeMap<NodeName, Seat>>, sitting: &[Seat]) -> Vec<Seat> {
    let is_sitting = |seat: &Seat| sitting.iter().any(|one| one.node == seat.node);
    let mut ranked = Vec::new();
    for (block, seats) in by_block {
        let old = sitting.iter().filter_map(|seat| seats.get(&seat.node));
        let in_turn = old.chain(seats.values().filter(|seat| !is_sitting(seat))).take(WITNESSES);
        ranked.extend(in_turn.enumerate().map(|(turn, seat)| (turn, !is_sitting(seat), block, seat)));
    }
    ranked.sort_by_key(|(turn, is_new, ..)| (*turn, *is_new));
    ranked.truncate(WITNESSES);
    // A block that held a majority could be lost and not be fenced. The last seat is of the fullest block.
    let is_balanced = |size: &usize| (ranked[size - 1].0 + 1) * 2 <= *size;
    let size = (FEWEST..=ranked.len()).rev().find(is_balanced);
    ranked.truncate(size.unwrap_or(WITNESSES));
    let mut seats = Vec::from_iter(ranked.into_iter().map(|(.., seat)| seat.clone()));
    seats.sort_by(|a, b| a.node.cmp(&b.node));
    seats
}
