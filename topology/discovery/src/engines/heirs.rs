//! Says which of today's blocks is which of yesterday's, so that names stay put.

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// A block, or anything else that is a named group of nodes.
pub struct Group<'a> {
    /// What the provider calls it, if that is known: a domain, or a switch's id.
    pub key: Option<&'a str>,
    pub nodes: Vec<&'a str>,
}

/// For each of `new`, its place in `old`. No place is given twice.
///
/// An equal key counts first, then the nodes in common: a rack whose domain gets a new id is still that rack.
pub fn heirs(old: &[Group], new: &[Group]) -> Vec<Option<usize>> {
    let (mut homes, mut keyed) = (BTreeMap::new(), BTreeMap::<&str, Vec<usize>>::new());
    for (place, group) in old.iter().enumerate() {
        homes.extend(group.nodes.iter().map(|node| (*node, place)));
        group.key.into_iter().for_each(|key| keyed.entry(key).or_default().push(place));
    }
    let mut claims = Vec::new();
    for (heir, group) in new.iter().enumerate() {
        let same_key = group.key.and_then(|key| keyed.get(key)).into_iter().flatten();
        let mut ties: BTreeMap<usize, (bool, usize)> = same_key.map(|place| (*place, (true, 0))).collect();
        group.nodes.iter().filter_map(|node| homes.get(node)).for_each(|place| ties.entry(*place).or_default().1 += 1);
        claims.extend(ties.into_iter().map(|(place, strength)| (Reverse(strength), place, heir)));
    }
    claims.sort_unstable();
    let (mut places, mut taken) = (vec![None; new.len()], vec![false; old.len()]);
    for (_, place, heir) in claims {
        if places[heir].is_none() && !std::mem::replace(&mut taken[place], true) {
            places[heir] = Some(place);
        }
    }
    places
}

#[cfg(test)]
mod tests {
    use super::*;

    fn groups<'a>(written: &[(&'a str, &'a str)]) -> Vec<Group<'a>> {
        let group = |(key, nodes): &(&'a str, &'a str)| Group { key: Some(key), nodes: nodes.split(' ').collect() };
        written.iter().map(group).collect()
    }

    #[test]
    fn a_key_outranks_nodes_and_nodes_follow_a_new_key() {
        let old = groups(&[("a", "1 2 3"), ("b", "4 5 6"), ("c", "7")]);
        let new = groups(&[("x", "1 2"), ("y", "4"), ("z", "5 6"), ("a", "3"), ("c", "8"), ("w", "9")]);
        assert_eq!(heirs(&old, &new), [None, None, Some(1), Some(0), Some(2), None]);
    }
}
