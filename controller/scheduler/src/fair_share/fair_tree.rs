//! Slurm's Fair Tree: ranks the teams by how little of its share each level of the tree has used.

use std::cmp::Reverse;

use rackem_state::{Branch, Config, Share};

/// The budgets' shape and shares. Budgets are known by their place in the configuration.
#[derive(Debug, Clone, Default)]
pub(crate) struct FairTree {
    pub branches: Vec<Branch>,
    shares: Vec<Share>,
    /// For each budget, and last for the root: those that compete within it.
    rivals: Vec<Vec<usize>>,
}

/// Slurm's level fair share, as a fixed-point number: the part of the shares over the part of the usage.
type Merit = u128;

impl FairTree {
    pub fn of(config: &Config) -> FairTree {
        let (branches, shares) = (config.tree(), Vec::from_iter(config.budgets.iter().map(|budget| budget.share)));
        let mut rivals = vec![Vec::new(); branches.len() + 1];
        for (place, branch) in branches.iter().enumerate() {
            if branch.is_team || shares[place].0.is_some() {
                rivals[branch.parent.unwrap_or(branches.len())].push(place);
            }
        }
        FairTree { branches, shares, rivals }
    }

    /// The budget, then each within which it competes.
    pub fn path(&self, place: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(place), |place| self.branches[*place].parent)
    }

    /// Adds a team's usage to it and to all above it.
    pub fn charge(&self, usage: &mut [u64], team: usize, amount: u64) {
        self.path(team).for_each(|place| usage[place] = usage[place].saturating_add(amount));
    }

    /// The teams, the most deserving first, each with the number of those that are strictly ahead of it.
    pub fn rank(&self, usage: &[u64]) -> Vec<(usize, usize)> {
        let mut ranked = Vec::with_capacity(usage.len());
        self.descend(&[self.branches.len()], usage, false, &mut ranked);
        ranked
    }

    /// Ranks what lies below budgets that are tied. With `tied`, the first is also tied with the team before it.
    fn descend(&self, parents: &[usize], usage: &[u64], mut tied: bool, ranked: &mut Vec<(usize, usize)>) {
        let mut pool: Vec<(Reverse<Merit>, bool, usize)> = Vec::new();
        for rivals in parents.iter().filter_map(|parent| self.rivals.get(*parent)) {
            let all_shares: u128 = rivals.iter().filter_map(|place| self.shares[*place].0).map(u128::from).sum();
            let all_usage: u128 = rivals.iter().map(|place| u128::from(usage[*place])).sum();
            pool.extend(rivals.iter().map(|place| {
                let merit = match (self.shares[*place].0, u128::from(usage[*place])) {
                    (Some(0), _) => 0,
                    (None, _) | (_, 0) => Merit::MAX,
                    (Some(share), used) => {
                        1 + (u128::from(share) * all_usage).saturating_mul(1 << 24) / (all_shares * used)
                    }
                };
                (Reverse(merit), !self.branches[*place].is_team, *place)
            }));
        }
        pool.sort_unstable();
        for equals in pool.chunk_by(|a, b| a.0 == b.0) {
            let (teams, groups) = equals.split_at(equals.partition_point(|(_, is_group, _)| !is_group));
            for (_, _, team) in teams {
                let ahead = ranked.last().filter(|_| tied).map_or(ranked.len(), |(_, ahead)| *ahead);
                ranked.push((*team, ahead));
                tied = true;
            }
            if !groups.is_empty() {
                self.descend(&Vec::from_iter(groups.iter().map(|(_, _, place)| *place)), usage, tied, ranked);
            }
            tied = false;
        }
    }

    /// Whether the other team has used more of its share by this margin, compared just below where their paths part.
    pub fn outranks(&self, team: usize, other: usize, usage: &[u64], margin: f64) -> bool {
        let parent = |place: usize| self.branches[place].parent;
        let pair =
            self.path(team).find_map(|own| Some((own, self.path(other).find(|its| parent(*its) == parent(own))?)));
        let Some((own, its)) = pair.filter(|(own, its)| own != its) else { return false };
        match (self.shares[own].0, self.shares[its].0) {
            (Some(1..), Some(0)) => true,
            (Some(own_share), Some(its_share)) => {
                usage[its] as f64 * own_share as f64 > usage[own] as f64 * its_share as f64 * (1.0 + margin)
            }
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The figures of Slurm's regression test 24.4: path, share, and for a user the usage and the rank out of 21.
    /// Slurm gives d2 the rank 5. Its merit is exactly that of d3 and da3, so with no rounding it shares their 7.
    const VECTOR: &str = "u1 10 0 21, u2 10 10 14, E 10, E/e1 10 0 21, E/e2 10 0 21, F 20, F/f1 10 0 21, F/f2 20 0 21,
        B 60, B/BB 35, B/BB/bb1 1 0 16, B/BA 25, B/BA/ba1 1 25 15,
        A 40, A/AA 30, A/AA/aa1 1 20 13, A/AB 10, A/AB/ab2 1 0 12, A/AB/ab1 1 25 11,
        D 50, D/d1 parent 20 10, D/d3 50 25 7, D/d2 40 20 7,
        D/DA parent, D/DA/da1 parent 10 10, D/DA/da2 30 10 8, D/DA/da3 50 25 7,
        G 8, G/g1 10 10 4, G/GA 10, G/GA/ga1 20 4 4, G/GA/ga2 20 6 2, C 0, C/c1 0 30 1";

    fn tree_of(text: &str) -> (Config, FairTree, Vec<u64>) {
        let rows = || text.split(',').map(|row| Vec::from_iter(row.split_whitespace()));
        let toml: String = rows().map(|row| format!("[budgets.'{}']\nshare = '{}'\n", row[0], row[1])).collect();
        let config = Config::parse(toml.as_bytes()).unwrap();
        let (tree, mut usage) = (FairTree::of(&config), vec![0; config.budgets.len()]);
        for row in rows().filter(|row| row.len() > 2) {
            tree.charge(&mut usage, config.place_of_budget(row[0]).unwrap(), row[2].parse().unwrap());
        }
        (config, tree, usage)
    }

    #[test]
    fn ranks_are_slurms() {
        let (config, tree, usage) = tree_of(VECTOR);
        let ranked = tree.rank(&usage);
        assert_eq!(ranked.len(), 21);
        for (team, ahead) in ranked {
            let account = &config.budgets[team].account;
            let row = VECTOR.split(',').find(|row| row.split_whitespace().next() == Some(account)).unwrap();
            assert_eq!(row.split_whitespace().last().unwrap(), (21 - ahead).to_string(), "{account}");
        }
    }

    #[test]
    fn teams_are_compared_where_their_paths_part() {
        let (config, tree, usage) = tree_of("a 1, a/x 1 0, a/y 1 200, b 1 190, c 1 191, zero 0 0, none 0 0");
        let outranks = |team, other| {
            let [team, other] = [team, other].map(|account| config.place_of_budget(account).unwrap());
            tree.outranks(team, other, &usage, 0.05)
        };
        assert!(outranks("a/x", "a/y") && outranks("b", "a/x") && outranks("a/y", "zero"));
        assert!(!outranks("a/x", "b") && !outranks("c", "a/y") && !outranks("zero", "none") && !outranks("b", "b"));
    }

    #[test]
    fn the_largest_figures_keep_their_order() {
        let year = 400_000u64 * 365 * 86_400_000;
        let (_, tree, usage) = tree_of(&format!("a 1000000000 {year}, b 1000000000 {}, c 0.001 {year}", year / 2));
        assert_eq!(tree.rank(&usage), [(1, 0), (0, 1), (2, 2)]);
    }
}
