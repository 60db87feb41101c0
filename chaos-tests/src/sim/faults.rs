//! What goes wrong in a simulated run. Each seed has its own mix and rates.

use rand::RngExt;
use rand::seq::IteratorRandom;

use super::nodes::{Flaw, Node};
use super::{FAULTY_MS, NODE_TIMEOUT, World};
use crate::Random;
use crate::history::{Fault, Harm};
use crate::workload::{Sickness, TRAYS};

/// Nodes are left alone for this long around a restore. One that is silent through it may share a channel.
const TRUCE_MS: u64 = 10_000;
const LONGEST_MS: u64 = 22_000;

/// A cause whose blame could spread. A seed has one at most.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Menace {
    HarmfulJobs,
    BadTray(Flaw),
    BrokenCheck,
}

pub struct Faults {
    /// The longest calm between two faults of the controllers, and of the nodes.
    calm_ms: [u64; 2],
    /// The same for troubles, on a cluster that knows of them.
    well_ms: u64,
    restore_at: Option<u64>,
    menace: Option<Menace>,
    active: usize,
}

impl Faults {
    pub fn new(random: &mut Random) -> Faults {
        let calm_ms = [
            [2_000, 8_000, 40_000][random.random_range(..3usize)],
            [1_500, 6_000, 30_000][random.random_range(..3usize)],
        ];
        let restore_at = random.random_ratio(1, 8).then(|| random.random_range(10_000..FAULTY_MS));
        let well_ms = [3_000, 8_000, 60_000][random.random_range(..3usize)];
        let menace = match random.random_range(0..8) {
            0 => Some(Menace::HarmfulJobs),
            1 => Some(Menace::BadTray(Flaw::LostFolder)),
            2 => Some(Menace::BadTray(Flaw::RefusingProlog)),
            3 => Some(Menace::BrokenCheck),
            _ => None,
        };
        Faults { calm_ms, well_ms, restore_at, menace, active: 0 }
    }

    pub fn has_harmful_jobs(&self) -> bool {
        self.menace == Some(Menace::HarmfulJobs)
    }

    pub fn are_drawn(&self, now: u64) -> bool {
        now < FAULTY_MS
    }

    pub fn are_active(&self) -> bool {
        self.active > 0
    }

    pub fn will_restore(&self) -> bool {
        self.restore_at.is_some()
    }

    fn clashes_with_restore(&self, begin: u64, length_ms: u64) -> bool {
        self.restore_at.is_some_and(|at| begin + length_ms >= at && begin <= at + TRUCE_MS)
    }
}

impl World {
    pub(super) fn begin_faults(&mut self) {
        self.within(0..self.faults.calm_ms[0], World::harm_controllers);
        self.within(0..self.faults.calm_ms[1], World::harm_nodes);
        self.await_trouble();
        match self.faults.menace {
            Some(Menace::BadTray(flaw)) => self.within(0..10_000, move |world| world.spoil_a_tray(flaw)),
            Some(Menace::BrokenCheck) => self.within(3_000..20_000, World::break_the_check),
            Some(Menace::HarmfulJobs) | None => {}
        }
        if let Some(at) = self.faults.restore_at {
            self.within(0..at - self.now, World::take_backup);
            self.after(at - self.now, |world| {
                world.depose(0);
                world.restore_backup();
                let length_ms = world.random.random_range(200..3_000);
                world.inject("restore", "all".into(), Harm::Restores, length_ms, |world| {
                    // By now every answer from before the restore has arrived.
                    world.workload.doubt_everything();
                    world.elect();
                });
            });
        }
    }

    fn inject(
        &mut self,
        kind: &str,
        target: String,
        harm: Harm,
        length_ms: u64,
        heal: impl FnOnce(&mut World) + 'static,
    ) {
        let (begin, end) = (self.micros(), self.micros() + length_ms * 1_000);
        self.history.faults.push(Fault { kind: kind.into(), target, harm, begin, end });
        self.faults.active += 1;
        self.after(length_ms, |world| {
            world.faults.active -= 1;
            heal(world);
        });
    }

    fn spoil_a_tray(&mut self, flaw: Flaw) {
        let (n, length_ms) = (self.random.random_range(..self.nodes.len()), FAULTY_MS - self.now);
        let name = self.nodes[n].name.to_string();
        let kind = match flaw {
            Flaw::LostFolder => "lost folder",
            Flaw::RefusingProlog => "refusing prolog",
        };
        self.nodes[n].health.flaw = Some(flaw);
        let heal = move |world: &mut World| world.nodes[n].health.flaw = None;
        self.inject(kind, name.clone(), Harm::Sickens { node: name, fatal: false }, length_ms, heal);
    }

    fn break_the_check(&mut self) {
        // Some outlast the wait for other nodes' answers.
        let length_ms = self.random.random_range(6_000..3 * LONGEST_MS);
        self.set_check(true);
        self.inject("fatal check", "all".into(), Harm::FailsEverywhere, length_ms, |world| world.set_check(false));
    }

    fn length_ms(&mut self) -> u64 {
        if self.one_in(3) { self.random.random_range(6_000..LONGEST_MS) } else { self.random.random_range(100..2_500) }
    }

    fn harm_controllers(&mut self) {
        if !self.faults.are_drawn(self.now) {
            return;
        }
        self.within(1..self.faults.calm_ms[0], World::harm_controllers);
        let replica = self.random.random_range(..3usize);
        self.take_snapshot(replica);
        let (kind, linger_ms, length_ms) = match self.random.random_range(0..13) {
            0..4 => ("kill", 0, self.random.random_range(300..900)),
            4..8 => ("partition", 1_500, self.random.random_range(300..900)),
            8 | 9 => ("lost quorum", 1_500, self.length_ms()),
            10 => ("outage", 0, self.random.random_range(NODE_TIMEOUT.0..LONGEST_MS)),
            _ => ("handover", 0, 5),
        };
        if self.faults.clashes_with_restore(self.now, length_ms) {
            return;
        }
        let Some(leader) = self.depose(linger_ms) else { return };
        self.inject(kind, format!("c{}", leader + 1), Harm::None, length_ms, move |world| {
            if kind == "kill" {
                world.restart_replica(leader);
                if world.one_in(4) {
                    world.compare_replicas();
                }
            }
            world.elect();
        });
    }

    /// If the node's daemon is away, the fault that took it brings it back.
    pub(super) fn reboot(&mut self, n: usize, length_ms: u64) {
        let (name, had_daemon) = (self.nodes[n].name.to_string(), self.nodes[n].has_daemon());
        self.power_off(n);
        self.inject("reboot", name.clone(), Harm::Reboots(name), length_ms, move |world| {
            if had_daemon {
                world.start_daemon(n);
            }
        });
    }

    fn await_trouble(&mut self) {
        self.within(1..self.faults.well_ms, |world| {
            if !world.faults.are_drawn(world.now) {
                return;
            }
            let (n, sickness) = (world.random.random_range(..world.nodes.len()), Sickness::draw(&mut world.random));
            // Its repair may reboot the node.
            if !world.nodes[n].health.is_sick() && !world.faults.clashes_with_restore(world.now, TRUCE_MS) {
                world.sicken(n, sickness);
            }
            world.await_trouble();
        });
    }

    fn harm_nodes(&mut self) {
        if !self.faults.are_drawn(self.now) {
            return;
        }
        self.within(1..self.faults.calm_ms[1], World::harm_nodes);
        let (n, length_ms) = (self.random.random_range(..self.nodes.len()), self.length_ms());
        if self.faults.clashes_with_restore(self.now, length_ms) {
            return;
        }
        let (name, rack) = (self.nodes[n].name.to_string(), n - n % TRAYS as usize);
        let restart = move |world: &mut World| world.start_daemon(n);
        let (kind, nodes, change): (_, _, fn(&mut Node, i32)) = match self.random.random_range(0..13) {
            10 | 11 => {
                return self
                    .cut_some("cut from the controllers", length_ms, Harm::Silences, |node, by| node.leaderless += by);
            }
            12 => {
                return self
                    .cut_some("cut from the witnesses", length_ms, Harm::Secludes, |node, by| node.secluded += by);
            }
            0..4 if !self.nodes[n].has_daemon() => return,
            0 | 1 => {
                self.kill_daemon(n);
                return self.inject("kill", name.clone(), Harm::Silences(vec![name]), length_ms, restart);
            }
            2 | 3 => return self.reboot(n, length_ms),
            4 => ("one-way partition", n..n + 1, |node, by| node.deaf += by),
            5 => ("one-way partition", n..n + 1, |node, by| node.mute += by),
            6 => ("loss", n..n + 1, |node, by| node.lossy += by),
            7 | 8 => ("partition", n..n + 1, cut),
            _ => ("partition", if self.one_in(3) { 0..self.nodes.len() } else { rack..rack + TRAYS as usize }, cut),
        };
        self.nodes[nodes.clone()].iter_mut().for_each(|node| change(node, 1));
        let names: Vec<_> = self.nodes[nodes.clone()].iter().map(|node| node.name.to_string()).collect();
        let heal = move |world: &mut World| world.nodes[nodes].iter_mut().for_each(|node| change(node, -1));
        self.inject(kind, names.join(" "), Harm::Silences(names), length_ms, heal);
    }

    /// Any nodes but all, so that they may or may not include a majority of the witnesses.
    fn cut_some(&mut self, kind: &str, length_ms: u64, harm: fn(Vec<String>) -> Harm, change: fn(&mut Node, i32)) {
        let count = self.random.random_range(1..self.nodes.len());
        let chosen = (0..self.nodes.len()).sample(&mut self.random, count);
        chosen.iter().for_each(|n| change(&mut self.nodes[*n], 1));
        let names = Vec::from_iter(chosen.iter().map(|n| self.nodes[*n].name.to_string()));
        let heal = move |world: &mut World| chosen.iter().for_each(|n| change(&mut world.nodes[*n], -1));
        self.inject(kind, names.join(" "), harm(names), length_ms, heal);
    }
}

fn cut(node: &mut Node, by: i32) {
    (node.deaf, node.mute) = (node.deaf + by, node.mute + by);
}
