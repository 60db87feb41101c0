//! The kinds of fault, and the lanes in which they are drawn.
//!
//! Lanes run at the same time, so their faults overlap: one for the controllers' processes and
//! disks, one for the network, one for bad jobs, trays and checks, one for rotating the CA, and two for each rack,
//! of which one is for troubles.
//! Within a lane, a fault ends before the next.

mod controllers;
mod health;
mod menaces;
mod network;
mod nodes;
mod rotation;

use std::time::Duration;

use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;

pub use self::controllers::{Members, mend};
pub use self::health::{hooks, wrap_hook};
pub use self::rotation::{Identity, check_rotation};
use super::network::Host;
use super::site::NODE_HOSTS;
use super::{Lab, locked};
use crate::Random;
use crate::history::{Fault, Harm};
use crate::workload::{RACKS, TRAYS};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Kill,
    Pause,
    Restart,
    Outage,
    Partition,
    Loss,
    Delay,
    Reboot,
    Trouble,
    BadJob,
    BadTray,
    BadCheck,
    Membership,
    Snapshot,
    BitFlip,
    PowerCut,
    FullDisk,
    StalledDisk,
    ClockJump,
    RotateCa,
}

impl Kind {
    pub const ALL: [(Kind, &str); 20] = [
        (Kind::Kill, "kill"),
        (Kind::Pause, "pause"),
        (Kind::Restart, "restart"),
        (Kind::Outage, "outage"),
        (Kind::Partition, "partition"),
        (Kind::Loss, "loss"),
        (Kind::Delay, "delay"),
        (Kind::Reboot, "reboot"),
        (Kind::Trouble, "trouble"),
        (Kind::BadJob, "bad-job"),
        (Kind::BadTray, "bad-tray"),
        (Kind::BadCheck, "bad-check"),
        (Kind::Membership, "membership"),
        (Kind::Snapshot, "snapshot"),
        (Kind::BitFlip, "bit-flip"),
        (Kind::PowerCut, "power-cut"),
        (Kind::FullDisk, "full-disk"),
        (Kind::StalledDisk, "stalled-disk"),
        (Kind::ClockJump, "clock-jump"),
        (Kind::RotateCa, "rotate-ca"),
    ];

    pub fn name(self) -> &'static str {
        Kind::ALL.iter().find(|(kind, _)| *kind == self).map_or("", |(_, name)| name)
    }

    pub fn needs_disks(self) -> bool {
        matches!(self, Kind::PowerCut | Kind::FullDisk | Kind::StalledDisk)
    }

    fn runs_in(self, lane: Lane) -> bool {
        match self {
            Kind::Kill | Kind::Pause => matches!(lane, Lane::Controllers | Lane::Rack(_)),
            Kind::Trouble => matches!(lane, Lane::Health(_)),
            Kind::BadJob | Kind::BadTray | Kind::BadCheck => lane == Lane::Menaces,
            Kind::Partition | Kind::Loss | Kind::Delay => lane == Lane::Network,
            Kind::RotateCa => lane == Lane::Ca,
            Kind::Reboot => matches!(lane, Lane::Rack(_)),
            _ => lane == Lane::Controllers,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Lane {
    Controllers,
    Network,
    Menaces,
    Rack(usize),
    Health(usize),
    Ca,
}

/// One fault in the making.
struct Draw<'a> {
    lab: &'a Lab,
    kind: Kind,
    random: &'a mut Random,
    /// How many of this kind the lane has had.
    round: usize,
}

impl Draw<'_> {
    fn between(&mut self, from_ms: u64, to_ms: u64) -> Duration {
        Duration::from_millis(self.random.random_range(from_ms..to_ms))
    }

    fn tray(&mut self, rack: usize) -> Host {
        NODE_HOSTS.start() + rack * TRAYS as usize + self.random.random_range(..TRAYS as usize)
    }

    /// For a fault of nodes: mostly well within `node_timeout`, and sometimes past it.
    fn silence(&mut self) -> Duration {
        // The first rack to be cut off stays so for long, so that a short run has one.
        let is_first = (self.kind, self.round) == (Kind::Partition, 1);
        if !is_first && !self.random.random_ratio(1, 12) {
            return self.between(100, 1_500);
        }
        let length = self.between(10_000, 14_000);
        // Each new leader restarts the nodes' clocks, so with no truce no node would ever be declared down.
        if is_first || self.random.random_ratio(2, 3) {
            *locked(&self.lab.truce_until) = self.lab.now() + length.as_micros() as u64;
        }
        length
    }

    async fn await_truce(&self) {
        while self.lab.now() < *locked(&self.lab.truce_until) {
            sleep(Duration::from_millis(50)).await;
        }
    }

    /// Records the fault, which lasts as long as `body` runs.
    async fn inject<T>(&self, target: String, harm: Harm, body: impl Future<Output = T>) -> T {
        let fault = Fault { kind: self.kind.name().into(), target, harm, begin: self.lab.now(), end: self.lab.now() };
        let place = {
            let faults = &mut locked(&self.lab.history).faults;
            faults.push(fault);
            faults.len() - 1
        };
        let outcome = body.await;
        locked(&self.lab.history).faults[place].end = self.lab.now();
        outcome
    }
}

/// Returns once every kind has had its turn, `goes_on` is false and the last fault has ended; or
/// once one could not be injected or mended.
pub async fn run(lab: &Lab, kinds: &[Kind], seed: u64, goes_on: impl Fn() -> bool) {
    let mut seeds = Random::seed_from_u64(seed);
    let lanes = [Lane::Controllers, Lane::Network, Lane::Menaces]
        .into_iter()
        .chain([Lane::Rack, Lane::Health].into_iter().flat_map(|lane| (0..RACKS as usize).map(lane)))
        .chain([Lane::Ca]);
    let lanes = lanes.map(|lane| run_lane(lab, lane, kinds, Random::from_rng(&mut seeds), &goes_on));
    futures_util::future::join_all(lanes).await;
}

async fn run_lane(lab: &Lab, lane: Lane, kinds: &[Kind], mut random: Random, goes_on: &impl Fn() -> bool) {
    let mut deck: Vec<_> = kinds.iter().copied().filter(|kind| kind.runs_in(lane)).collect();
    let longest_calm_ms = match lane {
        Lane::Controllers => 1_500,
        // A tray that misses more than four rotations needs an operator.
        Lane::Ca => 12_000,
        _ => 3_500,
    };
    let is_due = |round| (round == 0 || goes_on()) && locked(&lab.history).troubles.is_empty();
    for round in (0..).take_while(|round| is_due(*round)) {
        deck.shuffle(&mut random);
        if deck.is_empty() {
            return;
        }
        for &kind in &deck {
            let mut draw = Draw { lab, kind, random: &mut random, round };
            sleep(draw.between(300, longest_calm_ms)).await;
            if matches!(lane, Lane::Controllers | Lane::Network) {
                draw.await_truce().await;
            }
            if !is_due(round) {
                return;
            }
            let outcome = match lane {
                Lane::Controllers => controllers::harm(draw).await,
                Lane::Network => network::harm(draw).await,
                Lane::Menaces => menaces::harm(draw).await,
                Lane::Rack(rack) => nodes::harm(draw, rack).await,
                Lane::Health(rack) => health::harm(draw, rack).await,
                Lane::Ca => rotation::harm(draw).await,
            };
            locked(&lab.history).troubles.extend(outcome.err().map(|error| format!("{}: {error:#}", kind.name())));
        }
    }
}
