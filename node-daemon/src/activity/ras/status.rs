//! What an answer says of a job's communicators, whichever format it came in. Pure.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;

#[derive(Debug, Default)]
pub struct Status {
    /// Differs between two answers if any count in them does.
    pub fingerprint: u64,
    /// The answer lacks the counts of a communicator in use, which may be moving.
    pub has_unseen: bool,
    /// Only those in use: none that a rank is still setting up, or has aborted or destroyed.
    pub communicators: Vec<Communicator>,
}

#[derive(Debug)]
pub struct Communicator {
    pub id: u64,
    pub size: u32,
    /// How many collectives its furthest rank has launched. The text format does not say.
    pub launched: Option<u64>,
    /// Those whose process RAS knows. The text format has only the odd ones out.
    pub ranks: Vec<Rank>,
}

#[derive(Debug)]
pub struct Rank {
    pub number: u32,
    pub gpu: Gpu,
    pub standing: Standing,
}

/// What a rank is in all of its communicators, each of which numbers it anew.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gpu {
    /// That of the interface on which NCCL bootstraps.
    pub host: IpAddr,
    pub pid: u32,
    pub device: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// Against the other ranks, in some kind of collective. One that is ahead is waiting.
    Counted {
        is_behind: bool,
        is_ahead: bool,
    },
    Unresponsive,
    /// It has been unresponsive for a minute.
    Dead,
}

impl Rank {
    pub fn is_missing(&self) -> bool {
        matches!(self.standing, Standing::Unresponsive | Standing::Dead)
    }
}

impl Status {
    /// In any order, since that of an answer depends on who gives it.
    pub fn add_to_fingerprint(&mut self, part: impl Hash) {
        self.fingerprint = self.fingerprint.wrapping_add(hash(part));
    }
}

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
