//! The groups of a round as they are put together, and the choice of a tray's company.

use std::collections::VecDeque;

use super::evidence::{BlockId, Evidence, TrayId};

pub struct Lineup<'a> {
    evidence: &'a Evidence,
    is_taken: Vec<bool>,
    pub groups: Vec<Vec<TrayId>>,
}

/// Trays of many blocks. The blocks take turns, so that one block's fault spoils few groups.
pub struct Pool(VecDeque<(BlockId, Vec<TrayId>)>);

impl<'a> Lineup<'a> {
    pub fn new(evidence: &'a Evidence) -> Lineup<'a> {
        Lineup { evidence, is_taken: vec![false; evidence.trays.len()], groups: Vec::new() }
    }

    pub fn is_free(&self, tray: TrayId) -> bool {
        !self.is_taken[tray]
    }

    pub fn add(&mut self, group: Vec<TrayId>) {
        group.iter().for_each(|tray| self.is_taken[*tray] = true);
        self.groups.push(group);
    }

    /// Removes the free candidate that has met `tray` least often. Among equals, the last goes first.
    fn choose(&self, tray: TrayId, candidates: &mut Vec<TrayId>) -> Option<TrayId> {
        while candidates.pop_if(|last| self.is_taken[*last]).is_some() {}
        let free = || (0..candidates.len()).rev().filter(|i| self.is_free(candidates[*i]) && candidates[*i] != tray);
        let meetings = |i: &usize| self.evidence.meetings(tray, candidates[*i]);
        let place = free().find(|i| meetings(i) == 0).or_else(|| free().min_by_key(meetings))?;
        Some(candidates.remove(place))
    }

    /// Puts the tray beside one of the candidates, if both are free. Says whether the tray now has a group.
    pub fn pair(&mut self, tray: TrayId, candidates: &mut Vec<TrayId>) -> bool {
        if self.is_free(tray)
            && let Some(other) = self.choose(tray, candidates)
        {
            self.add(vec![tray, other]);
        }
        !self.is_free(tray)
    }

    /// Pairs the free ones with each other. The first go first, so an odd one is among the last.
    pub fn pair_up(&mut self, trays: &[TrayId]) {
        let mut candidates = Vec::from_iter(trays.iter().rev().copied());
        for tray in trays {
            self.pair(*tray, &mut candidates);
        }
    }

    /// Adds the tray to the latest group.
    pub fn join_last(&mut self, tray: TrayId) {
        if let Some(group) = self.groups.last_mut() {
            group.push(tray);
            self.is_taken[tray] = true;
        }
    }

    /// Of the free trays, those that are chosen.
    pub fn pool(&self, is_chosen: impl Fn(TrayId) -> bool) -> Pool {
        let of_block = |trays: &Vec<TrayId>| {
            Vec::from_iter(trays.iter().rev().copied().filter(|tray| self.is_free(*tray) && is_chosen(*tray)))
        };
        Pool(self.evidence.blocks.iter().map(of_block).enumerate().filter(|(_, trays)| !trays.is_empty()).collect())
    }

    /// Removes a free tray of another block than this one's.
    pub fn choose_across(&self, tray: TrayId, Pool(blocks): &mut Pool) -> Option<TrayId> {
        for _ in 0..blocks.len() {
            let (block, mut candidates) = blocks.pop_front()?;
            if Some(block) == self.evidence.trays[tray].block {
                blocks.push_back((block, candidates));
            } else if let Some(other) = self.choose(tray, &mut candidates) {
                blocks.push_back((block, candidates));
                return Some(other);
            }
        }
        None
    }

    /// As [`Lineup::pair`], with a tray of another block.
    pub fn pair_across(&mut self, tray: TrayId, pool: &mut Pool) -> bool {
        if self.is_free(tray)
            && let Some(other) = self.choose_across(tray, pool)
        {
            self.add(vec![tray, other]);
        }
        !self.is_free(tray)
    }
}
