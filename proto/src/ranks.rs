//! Where a step's ranks are, in a few bytes for any regular layout.

use crate::node::{RankMap, RankRun};

impl RankMap {
    /// `places` has each rank's node.
    pub fn new(hostlist: String, places: &[u32]) -> RankMap {
        let mut runs: Vec<RankRun> = Vec::new();
        for together in places[..period(places)].chunk_by(|a, b| a == b) {
            let (first, each) = (together[0], together.len() as u32);
            match runs.last_mut().filter(|run| run.each == each && run.first + run.nodes == first) {
                Some(run) => run.nodes += 1,
                None => runs.push(RankRun { first, nodes: 1, each }),
            }
        }
        RankMap { hostlist, size: places.len() as u32, runs }
    }

    /// Each rank's node.
    pub fn places(&self) -> Vec<u32> {
        let of_run =
            |&RankRun { first, nodes, each }| (first..first + nodes).flat_map(move |node| (0..each).map(move |_| node));
        self.runs.iter().flat_map(of_run).cycle().take(self.size as usize).collect()
    }
}

/// After how many ranks the layout begins again, if it does when it first returns to rank 0's node.
fn period(places: &[u32]) -> usize {
    let back = (1..places.len()).find(|rank| places[*rank] == places[0] && places[rank - 1] != places[0]);
    back.filter(|rank| places.starts_with(&places[*rank..])).unwrap_or(places.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn regular_layouts_are_short_and_all_come_back() {
        for (places, runs) in [
            (&[0, 0, 1, 1, 2, 2][..], 1),
            (&[0, 0, 1, 1, 2], 2),
            (&[0, 1, 2, 0, 1, 2, 0], 1),
            (&[0, 0, 1, 1, 0, 0, 1], 1),
            (&[1, 0, 1], 2),
            (&[0, 1, 0, 0, 2], 3),
            (&[0], 1),
            (&[], 0),
        ] {
            let map = RankMap::new(String::new(), places);
            assert_eq!((&map.places()[..], map.runs.len()), (places, runs));
        }
    }
}
