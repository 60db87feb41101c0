//! Whether the node's IMEX service reaches the peers that it must. Pure.
//!
//! The service calls itself ready with no peer connected, and its domain degraded when an unused slot is empty.
//! It cannot tell a dead peer from one that it cannot reach, so the leader says which are alive.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rackem_proto::node::ImexMember;
use rackem_proto::node::imex_member::Standing;
use serde::Deserialize;

/// What `nvidia-imex-ctl -N -j` prints. Nodes and connections go by their place in the list.
#[derive(Deserialize)]
pub struct Status {
    nodes: BTreeMap<usize, Entry>,
}

#[derive(Deserialize)]
struct Entry {
    host: String,
    #[serde(default)]
    connections: BTreeMap<usize, Connection>,
}

#[derive(Deserialize)]
struct Connection {
    status: String,
}

impl Status {
    /// Each node's place, with its line in the list and what the tool calls it. A name may be shown as its address.
    pub fn names<'a>(&'a self, list: &'a [String]) -> impl Iterator<Item = (usize, [&'a str; 2])> {
        self.nodes
            .iter()
            .map(|(place, entry)| (*place, [list.get(*place).unwrap_or(&entry.host).as_str(), &entry.host]))
    }

    /// The names of those that the node in this place is connected to.
    pub fn connected<'a>(&'a self, own: usize, list: &'a [String]) -> Vec<&'a str> {
        let connection = |place: &usize| self.nodes.get(&own)?.connections.get(place);
        let is_connected = |place: &usize| connection(place).is_some_and(|one| one.status == "CONNECTED");
        self.names(list).filter(|(place, _)| is_connected(place)).flat_map(|(_, names)| names).collect()
    }

    /// How many of the peers of the node in this place say that they are not connected to the address.
    pub fn missed_by(&self, own: usize, address: &str, list: &[String]) -> usize {
        let is_up = |from: usize, to: usize| Some(self.nodes.get(&from)?.connections.get(&to)?.status == "CONNECTED");
        let Some((target, _)) = self.names(list).find(|(_, names)| names.contains(&address)) else { return 0 };
        let peers = self.nodes.keys().filter(|peer| **peer != own && is_up(own, **peer) == Some(true));
        peers.filter(|peer| is_up(**peer, target) == Some(false)).count()
    }
}

/// With more broken links than this, a tray is itself the cause. With fewer, the other ends may give way.
const FEW_LINKS: usize = 2;

#[derive(Debug, PartialEq)]
pub enum Reach<'a> {
    Enough,
    /// It reaches none of its live peers, or is on the smaller side of a split. These are the others.
    Minority(Vec<&'a str>),
    /// It does not reach these, one of which takes gangs. One end of a broken link must give way, and that is this one.
    Outranked(Vec<&'a str>),
}

/// `missed_by` gives how many of the node's connected peers do not reach an address either.
pub fn reach<'a>(
    node: &str,
    clique: u32,
    members: &'a [ImexMember],
    connected: &[&str],
    missed_by: impl Fn(&str) -> usize,
) -> Reach<'a> {
    let names = |members: &[&'a ImexMember]| Vec::from_iter(members.iter().map(|one| one.node.as_str()));
    // Peers that are cut off count, or a rack in which no tray reaches another would find itself well again.
    let is_peer =
        |one: &&ImexMember| one.node != node && one.clique == clique && one.standing() != Standing::Unspecified;
    let (reached, mut missing): (Vec<_>, Vec<_>) =
        members.iter().filter(is_peer).partition(|one| connected.contains(&one.address.as_str()));
    // Of equal sides, that with the first name stays.
    let own_side = (reached.len() + 1, Reverse(names(&reached).into_iter().fold(node, Ord::min)));
    // Of the last two, one whose service reaches a tray that is out of service is not alone. It has a broken link at worst.
    let reaches_any = members.iter().any(|one| one.node != node && connected.contains(&one.address.as_str()));
    if let Some(first) = names(&missing).into_iter().min()
        && !(missing.len() == 1 && reaches_any)
        && (reached.is_empty() || own_side < (missing.len(), Reverse(first)))
    {
        return Reach::Minority(names(&missing));
    }
    let mut outranking = missing.clone();
    outranking.retain(|one| one.standing() == Standing::Serving && missed_by(&one.address) < FEW_LINKS);
    if outranking.len() <= FEW_LINKS {
        outranking.retain(|one| one.node.as_str() < node);
    }
    if outranking.is_empty() {
        return Reach::Enough;
    }
    // Any other peer counts against this node only if nobody else misses it.
    missing.retain(|one| outranking.contains(one) || missed_by(&one.address) == 0);
    Reach::Outranked(names(&missing))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRAYS: &str = "abcdefgh";

    /// Lets the trays judge themselves until they agree, and gives those that are then cut off. The `blind` cannot.
    fn settle(dead: &str, blind: &str, is_linked: impl Fn(char, char) -> bool) -> String {
        let (mut cut_off, living) = (String::new(), || TRAYS.chars().filter(|name| !dead.contains(*name)));
        for _ in 0..6 {
            let standing = |name| match name {
                _ if dead.contains(name) => Standing::Unspecified,
                _ if cut_off.contains(name) => Standing::CutOff,
                _ => Standing::Serving,
            };
            let member = |name: char| ImexMember {
                node: name.into(),
                address: name.into(),
                clique: 1,
                standing: standing(name).into(),
            };
            let members = Vec::from_iter(TRAYS.chars().map(member));
            let is_out = |own: &char| {
                let peers = || living().filter(|other| other != own && is_linked(*own, *other));
                let linked = Vec::from_iter(peers().map(String::from));
                let missed_by =
                    |name: &str| peers().filter(|peer| !name.chars().all(|it| is_linked(*peer, it))).count();
                let linked = Vec::from_iter(linked.iter().map(String::as_str));
                !blind.contains(*own) && reach(&own.to_string(), 1, &members, &linked, missed_by) != Reach::Enough
            };
            let next = String::from_iter(living().filter(is_out));
            if next == cut_off {
                return next;
            }
            cut_off = next;
        }
        panic!("they never agree");
    }

    #[test]
    fn the_trays_that_stay_all_reach_each_other() {
        let sides = |side: &'static str| move |a, b| side.contains(a) == side.contains(b);
        let broken = |one: char, others: &'static str| {
            move |a, b| !((a == one && others.contains(b)) || (b == one && others.contains(a)))
        };
        assert_eq!(settle("abcdefg", "", |_, _| true), "");
        assert_eq!(settle("", "", sides("a")), "a");
        assert_eq!(settle("f", "", sides("ab")), "ab");
        assert_eq!(settle("", "", sides("aceg")), "bdfh");
        assert_eq!(settle("", "", |a, b| a == b), TRAYS);
        assert_eq!(settle("", "", broken('b', "e")), "e");
        assert_eq!(settle("", "", broken('a', "bcde")), "a");
        // One that cannot tell must not cost the rack.
        assert_eq!(settle("", "a", sides("a")), "");
    }

    fn member((name, standing): (&str, Standing)) -> ImexMember {
        ImexMember { node: name.into(), address: name.into(), clique: 1, standing: standing.into() }
    }

    #[test]
    fn a_tray_that_gives_way_names_every_peer_that_it_alone_misses() {
        // The other end of its second broken link may have given way too.
        for last in [Standing::Serving, Standing::CutOff] {
            let standing = |name| (name, if name == "f" { last } else { Standing::Serving });
            let members = ["a", "b", "c", "d", "e", "f"].map(standing).map(member);
            assert_eq!(reach("c", 1, &members, &["b", "d", "e"], |_| 0), Reach::Outranked(vec!["a", "f"]));
            let another_misses_f = |name: &str| usize::from(name == "f");
            assert_eq!(reach("c", 1, &members, &["b", "d", "e"], another_misses_f), Reach::Outranked(vec!["a"]));
        }
    }

    #[test]
    fn a_tray_with_a_fault_shows_which_of_the_last_two_is_cut_off() {
        let members = [("a", Standing::CutOff), ("b", Standing::Unspecified), ("c", Standing::Serving)].map(member);
        assert_eq!(reach("a", 1, &members, &["a"], |_| 0), Reach::Minority(vec!["c"]));
        assert_eq!(reach("c", 1, &members, &["b", "c"], |_| 0), Reach::Enough);
        assert_eq!(reach("c", 1, &members, &["c"], |_| 0), Reach::Minority(vec!["a"]));
    }
}
