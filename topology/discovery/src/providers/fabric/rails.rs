//! Merges the switches of one level that serve the same children, and gives each child one parent.
//!
//! Equal sets would be too strict, since links die. Any overlap would be too loose, since one stray cable or a storage
//! switch would join two racks. So a switch is compared with a group's largest, and the children then vote.

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Keeps the work linear when one name, such as `ubuntu`, is on every switch.
const MAX_GROUPS_PER_CHILD: usize = 16;

#[derive(Default)]
pub struct Group {
    pub switches: Vec<usize>,
    pub children: Vec<usize>,
}

struct Candidate<'a> {
    /// Its largest switch's children, and their hosts.
    served: &'a [usize],
    hosts: usize,
    group: Group,
}

/// `level` has each switch with its children in order, and `hosts_of` counts the hosts below a child.
pub fn merge(level: &[(usize, Vec<usize>)], hosts_of: impl Fn(usize) -> usize) -> Vec<Group> {
    let weigh = |children: &[usize]| children.iter().map(|child| hosts_of(*child)).sum::<usize>();
    // The candidate that has more than half of `total` among `shares`.
    let majority = |shares: &mut dyn Iterator<Item = (usize, usize)>, total: &dyn Fn(usize) -> usize| {
        let mut sums = BTreeMap::<usize, usize>::new();
        shares.for_each(|(candidate, child)| *sums.entry(candidate).or_default() += hosts_of(child));
        let enough = sums.into_iter().filter(|(candidate, sum)| 2 * sum > total(*candidate));
        enough.max_by_key(|(_, sum)| *sum).map(|(candidate, _)| candidate)
    };
    let mut level: Vec<_> = level.iter().collect();
    level.sort_by_cached_key(|(switch, children)| (Reverse(weigh(children)), *switch));

    let mut candidates = Vec::<Candidate>::new();
    // For each child, how many of each candidate's switches serve it.
    let mut votes = BTreeMap::<usize, BTreeMap<usize, usize>>::new();
    for (switch, served) in level {
        let known = served.iter().filter_map(|child| Some((votes.get(child)?, *child)));
        let mut shares = known.flat_map(|(votes, child)| {
            let is_led = |candidate: &&usize| candidates[**candidate].served.binary_search(&child).is_ok();
            votes.keys().filter(is_led).map(|candidate| (*candidate, child)).collect::<Vec<_>>()
        });
        let chosen = majority(&mut shares, &|candidate| candidates[candidate].hosts).unwrap_or(candidates.len());
        if chosen == candidates.len() {
            candidates.push(Candidate { served, hosts: weigh(served), group: Group::default() });
        }
        candidates[chosen].group.switches.push(*switch);
        for child in served {
            let votes = votes.entry(*child).or_default();
            if votes.len() < MAX_GROUPS_PER_CHILD || votes.contains_key(&chosen) {
                *votes.entry(chosen).or_default() += 1;
            }
        }
    }

    // On a tie, a rack's leaf beats a rail that has lost most links, and else the smaller beats a storage switch.
    let is_mostly_alone = |Candidate { served, hosts, .. }: &Candidate| {
        2 * served.iter().filter(|child| votes[child].len() == 1).map(|child| hosts_of(*child)).sum::<usize>() >= *hosts
    };
    let merits: Vec<_> = candidates.iter().map(|one| (is_mostly_alone(one), Reverse(one.hosts))).collect();
    let mut parents = BTreeMap::new();
    for (child, votes) in &votes {
        let best = votes.iter().max_by_key(|(candidate, count)| (**count, merits[**candidate], Reverse(**candidate)));
        parents.insert(*child, *best.expect("a switch serves it").0);
    }

    // Such a rail still belongs to its rack's group, whose id may be its own.
    let mut homes = Vec::new();
    for (own, Candidate { served, hosts, .. }) in candidates.iter().enumerate() {
        let larger = majority(&mut served.iter().map(|child| (parents[child], *child)), &|_| *hosts);
        homes.push(larger.filter(|larger| *larger < own).map_or(own, |larger| homes[larger]));
    }
    let mut groups: Vec<_> = candidates.into_iter().map(|candidate| candidate.group).collect();
    for (own, home) in homes.iter().enumerate() {
        let switches = std::mem::take(&mut groups[own].switches);
        groups[*home].switches.extend(switches);
    }
    parents.into_iter().for_each(|(child, parent)| groups[homes[parent]].children.push(child));
    groups.retain(|group| !group.children.is_empty());
    groups
}
