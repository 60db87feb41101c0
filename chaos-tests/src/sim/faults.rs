//! What goes wrong in a simulated run. Each seed has its own mix and rates.

use rand::RngExt;

use super::nodes::Node;
use super::{FAULTY_MS, World};
use crate::Random;
use crate::history::{Fault, Harm};
use crate::workload::{Sickness, TRAYS};

/// Nodes are left alone for this long around a restore. One that is silent through it may share a channel.
const TRUCE_MS: u64 = 10_000;
const LONGEST_MS: u64 = 22_000;

pub struct Faults {
    /// The longest calm between two faults of the controllers, and of the nodes.
    calm_ms: [u64; 2],
    /// The same for troubles, on a cluster that knows of them.
    well_ms: Option<u64>,
    restore_at: Option<u64>,
    active: usize,
}

impl Faults {
    pub fn new(random: &mut Random, feature_level: u32) -> Faults {
        let calm_ms = [
            [2_000, 8_000, 40_000][random.random_range(..3usize)],
            [1_500, 6_000, 30_000][random.random_range(..3usize)],
        ];
        let restore_at =
            (feature_level >= 2 && random.random_ratio(1, 8)).then(|| random.random_range(10_000..FAULTY_MS));
        let well_ms = (feature_level >= 2).then(|| [3_000, 8_000, 60_000][random.random_range(..3usize)]);
        Faults { calm_ms, well_ms, restore_at, active: 0 }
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
        let (kind, linger_ms, length_ms) = match self.random.random_range(0..6) {
            0 | 1 => ("kill", 0, self.random.random_range(300..900)),
            2 | 3 => ("partition", 1_500, self.random.random_range(300..900)),
            4 => ("lost quorum", 1_500, self.length_ms()),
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
        let Some(well_ms) = self.faults.well_ms else { return };
        self.within(1..well_ms, |world| {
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
        let (kind, nodes, change): (_, _, fn(&mut Node, i32)) = match self.random.random_range(0..10) {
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
}

fn cut(node: &mut Node, by: i32) {
    (node.deaf, node.mute) = (node.deaf + by, node.mute + by);
}
