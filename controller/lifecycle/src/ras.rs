//! Puts a tray's name to each rank that NCCL's RAS finds behind or dead.

use std::collections::BTreeSet;
use std::net::IpAddr;

use rackem_state::Member;
use rackem_text::excerpt;
use rackem_topology::hostlist;

use crate::Progress;

/// What a node knows from NCCL's RAS.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Ras {
    /// RAS knows a process only by an address and a process id. These are those of the launch's own.
    pub addresses: Vec<IpAddr>,
    pub pids: Vec<u32>,
    /// Those of `pids` that are still there.
    pub living_pids: Vec<u32>,
    /// From a node that asks.
    pub standstill: Option<Standstill>,
}

/// No rank has launched a collective between the last two answers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Standstill {
    /// The first few.
    pub suspects: Vec<Suspect>,
    pub count: u32,
    /// The others have waited for them for the stall timeout.
    pub overdue: bool,
    /// It has lasted for the stall timeout, whether or not the others are known to wait.
    pub has_lasted: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Suspect {
    pub rank: u32,
    pub host: IpAddr,
    pub pid: u32,
    pub fault: RankFault,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RankFault {
    Dead,
    Unresponsive,
    Behind,
}

/// The first that is a hang, or else the first.
pub(crate) fn standstill<'a>(progress: &[&'a Progress]) -> Option<&'a Standstill> {
    progress.iter().filter_map(|own| own.activity.ras.standstill.as_ref()).min_by_key(|one| !one.is_hang(progress))
}

impl Suspect {
    /// Its node's place among the members. Nodes can share an address, and processes on different nodes an id.
    pub(crate) fn place(&self, progress: &[&Progress]) -> Option<usize> {
        let ras = |place: usize| &progress[place].activity.ras;
        let mut places = Vec::from_iter((0..progress.len()).filter(|place| ras(*place).addresses.contains(&self.host)));
        if places.len() > 1 {
            places.retain(|place| ras(*place).pids.contains(&self.pid));
        }
        (places.len() == 1).then(|| places[0])
    }
}

impl Standstill {
    /// If not, its suspects only explain another sign. A rank that has finished looks dead to RAS, but its process is gone.
    pub(crate) fn is_hang(&self, progress: &[&Progress]) -> bool {
        let is_frozen = |suspect: &Suspect| {
            let is_there = |place: usize| progress[place].activity.ras.living_pids.contains(&suspect.pid);
            suspect.fault != RankFault::Behind && suspect.place(progress).is_some_and(is_there)
        };
        self.overdue || (self.has_lasted && self.suspects.iter().any(is_frozen))
    }

    /// Such as `rank 5 (r1t02) is behind in NCCL's collectives`.
    pub(crate) fn describe(&self, members: &[&Member], progress: &[&Progress]) -> String {
        let faults = [
            (RankFault::Dead, "dead, by NCCL's account"),
            (RankFault::Unresponsive, "not answering NCCL"),
            (RankFault::Behind, "behind in NCCL's collectives"),
        ];
        let mut parts = Vec::new();
        for (fault, words) in faults {
            let suspects = Vec::from_iter(self.suspects.iter().filter(|suspect| suspect.fault == fault));
            let ranks = Vec::from_iter(suspects.iter().map(|suspect| suspect.rank.to_string())).join(", ");
            let nodes = nodes(&suspects, members, progress);
            match suspects.len() {
                0 => {}
                1 => parts.push(format!("rank {ranks} ({nodes}) is {words}")),
                _ => parts.push(format!("ranks {ranks} ({nodes}) are {words}")),
            }
        }
        let unnamed = (self.count as usize).saturating_sub(self.suspects.len());
        parts.extend((unnamed > 0).then(|| format!("so are {unnamed} more")));
        parts.join(", and ")
    }
}

/// With its address for a process that no node has claimed.
fn nodes(suspects: &[&Suspect], members: &[&Member], progress: &[&Progress]) -> String {
    let (mut names, mut addresses) = (BTreeSet::new(), BTreeSet::new());
    for suspect in suspects {
        match suspect.place(progress) {
            Some(place) => names.insert(&members[place].node),
            None => addresses.insert(suspect.host.to_string()),
        };
    }
    let named = (!names.is_empty()).then(|| hostlist::compress(names));
    excerpt(&Vec::from_iter(named.into_iter().chain(addresses)).join(","), 200)
}
