//! Turns a Clos network into a strict forest: finds the leaves, then each level above them.
//!
//! Each level is the switches next to the one below, which `rails` merges into groups. A group has the least id of its
//! switches, so hosts and links that come or go do not rename it.

use std::collections::{BTreeMap, BTreeSet};

use rackem_topology::Tree;

use super::cables::{Fabric, Switch, SwitchSelector};
use super::rails;
use crate::{Instance, Tier};

/// In finding the leaves, one of the scheduler's nodes counts as this many other hosts.
const NODE_WEIGHT: usize = 4;

/// Switches in the order of their ids, and each one's peers by their places in it.
struct Graph<'a> {
    switches: Vec<(&'a str, &'a Switch)>,
    peers: Vec<Vec<usize>>,
}

/// A host, or a group of switches.
#[derive(Clone, Default)]
struct Vertex {
    /// The group's first switch, whose id it has.
    switch: usize,
    hosts: usize,
    parent: Option<usize>,
    /// It is above the spines and joins nothing, so as a root it would only be the way to idle switches.
    is_idle: bool,
}

impl<'a> Graph<'a> {
    fn new(fabric: &'a Fabric, selector: &SwitchSelector) -> Graph<'a> {
        let switches: Vec<_> = fabric.switches().filter(|(id, switch)| selector.keeps(id, switch)).collect();
        let place = |peer: &String| switches.binary_search_by_key(&peer.as_str(), |(id, _)| id).ok();
        let peers = switches.iter().map(|(_, switch)| switch.peers.iter().filter_map(place).collect()).collect();
        Graph { switches, peers }
    }

    /// The switches with hosts, less the spines among them.
    ///
    /// Those with the most hosts for their links come first. A later one is a spine if it joins two of them, or has
    /// under half the hosts of its one.
    fn leaves(&self, nodes: &BTreeSet<String>) -> Vec<usize> {
        let hosts = |switch: usize| &self.switches[switch].1.hosts;
        let mut order: Vec<_> = (0..self.switches.len()).filter(|switch| !hosts(*switch).is_empty()).collect();
        order.retain(|switch| !self.switches[*switch].1.is_above);
        order.sort_by_cached_key(|switch| {
            let weight: usize =
                hosts(*switch).iter().map(|host| if nodes.contains(host) { NODE_WEIGHT } else { 1 }).sum();
            std::cmp::Reverse((weight << 16) / self.peers[*switch].len().max(1))
        });
        let mut leaves = BTreeSet::new();
        for switch in order {
            let below: Vec<usize> = self.peers[switch].iter().copied().filter(|peer| leaves.contains(peer)).collect();
            if below.len() < 2 && below.iter().all(|leaf| 2 * hosts(switch).len() >= hosts(*leaf).len()) {
                leaves.insert(switch);
            }
        }
        leaves.into_iter().collect()
    }

    /// For each switch, one that stands for all that it can reach. The switches of a group count as linked.
    fn islands(&self, group_of: &[Option<usize>], vertices: &[Vertex]) -> Vec<Option<usize>> {
        let mut peers = self.peers.clone();
        for (switch, group) in group_of.iter().enumerate() {
            let Some(first) = group.map(|group| vertices[group].switch) else { continue };
            peers[switch].push(first);
            peers[first].push(switch);
        }
        let mut islands = vec![None; peers.len()];
        for start in 0..peers.len() {
            let mut waiting = vec![start];
            while let Some(switch) = waiting.pop() {
                islands[switch].get_or_insert(start);
                waiting.append(&mut peers[switch]);
            }
        }
        islands
    }

    /// Adds the groups to `vertices`, level by level from the leaves, and gives each switch's group.
    fn climb(&self, leaves: Vec<(usize, Vec<usize>)>, vertices: &mut Vec<Vertex>) -> Vec<Option<usize>> {
        let (mut level, mut group_of) = (leaves, vec![None; self.switches.len()]);
        let mut seen: BTreeSet<usize> = level.iter().map(|(switch, _)| *switch).collect();
        // One level is left for a root that joins roots.
        for height in 0..Tree::MAX_LEVELS - 1 {
            // A leaf whose hosts are all down looks like a switch above the spines, but leads nowhere.
            let leads_on = |switch: usize| self.peers[switch].iter().any(|peer| !seen.contains(peer));
            level.retain(|(switch, children)| height < 2 || children.len() > 1 || leads_on(*switch));
            for rails::Group { switches, children } in rails::merge(&level, |child| vertices[child].hosts) {
                let (group, hosts) = (vertices.len(), children.iter().map(|child| vertices[*child].hosts).sum());
                children.iter().for_each(|child| vertices[*child].parent = Some(group));
                switches.iter().for_each(|switch| group_of[*switch] = Some(group));
                let switch = switches.into_iter().min().expect("a group has a switch");
                vertices.push(Vertex { switch, hosts, parent: None, is_idle: height >= 2 && children.len() == 1 });
            }
            let peers = level.iter().flat_map(|(switch, _)| &self.peers[*switch]);
            let above = peers.filter(|peer| seen.insert(**peer)).map(|switch| {
                let children: BTreeSet<_> = self.peers[*switch].iter().filter_map(|peer| group_of[*peer]).collect();
                (*switch, Vec::from_iter(children))
            });
            level = above.collect();
        }
        group_of
    }
}

/// Every host on a selected switch. All of them decide the levels, and not only the scheduler's `nodes`.
pub fn place_hosts(fabric: &Fabric, selector: &SwitchSelector, nodes: &BTreeSet<String>) -> Vec<Instance> {
    let graph = Graph::new(fabric, selector);
    let counted = |(id, switch): &(&str, &Switch)| selector.counts_hosts(id, switch);
    let hosts_on = |switch: usize| Some(&graph.switches[switch]).filter(|one| counted(one)).map(|(_, one)| &one.hosts);
    let mut links = BTreeMap::<&String, Vec<usize>>::new();
    for switch in 0..graph.switches.len() {
        hosts_on(switch).into_iter().flatten().for_each(|host| links.entry(host).or_default().push(switch));
    }
    let hosts: Vec<&String> = links.keys().copied().collect();
    let served = |leaf| hosts_on(leaf).into_iter().flatten().filter_map(|host| hosts.binary_search(&host).ok());
    let leaves = graph.leaves(nodes).into_iter().map(|leaf| (leaf, served(leaf).collect())).collect();
    let mut vertices = vec![Vertex { hosts: 1, ..Vertex::default() }; hosts.len()];
    let group_of = graph.climb(leaves, &mut vertices);

    let path = |(host, links): (&Vertex, &Vec<usize>)| {
        // A host that is on no leaf hangs from its spine.
        let lowest = host.parent.or_else(|| links.iter().find_map(|switch| group_of[*switch]));
        let mut groups: Vec<_> =
            std::iter::successors(lowest.map(|group| &vertices[group]), |group| Some(&vertices[group.parent?]))
                .collect();
        while groups.pop_if(|root| root.is_idle).is_some() {}
        groups.into_iter().map(|group| group.switch).collect()
    };
    let paths: Vec<Vec<usize>> = vertices.iter().zip(links.values()).map(path).collect();

    // Slurm runs no job across two roots, so those that can reach each other get one above them.
    let (islands, mut roots) = (graph.islands(&group_of, &vertices), BTreeMap::<_, BTreeSet<usize>>::new());
    for root in paths.iter().filter_map(|path| path.last()) {
        roots.entry(islands[*root]).or_default().insert(*root);
    }
    let instance = |(host, path): (&String, Vec<usize>)| {
        let roots = &roots[&islands[*path.last()?]];
        let top = roots.first().filter(|_| roots.len() > 1).map(|first| format!("{}-fabric", graph.switches[*first].0));
        let switches = path.into_iter().map(|switch| graph.switches[switch]);
        let tiers = switches.map(|(id, switch)| Tier { id: id.into(), name: switch.shown.clone() });
        Some(Instance { id: host.clone(), tiers: tiers.chain(top.map(Tier::from)).collect(), ..Instance::default() })
    };
    hosts.into_iter().zip(paths).filter_map(instance).collect()
}
