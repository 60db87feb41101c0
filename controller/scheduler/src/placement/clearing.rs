//! The least that it costs to get any number of one block's nodes, where some must be cleared of jobs.

/// What must be paid for a node. Nodes of one lot are cleared together, as a victim's are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Price {
    pub lot: usize,
    /// For the whole lot.
    pub amount: u64,
    /// How many nodes the lot has, in all blocks.
    pub nodes: usize,
}

/// A lot that has been bought, and the purchase before it.
#[derive(Debug, Clone, Copy)]
struct Purchase {
    lot: usize,
    earlier: Option<usize>,
}

/// A knapsack over the block's lots.
#[derive(Debug)]
pub struct Clearing {
    /// The nodes that cost nothing.
    free: usize,
    /// For each number of further nodes: the least price, and its last purchase.
    best: Vec<(u64, Option<usize>)>,
    purchases: Vec<Purchase>,
}

impl Clearing {
    /// `prices` has one for each node, and at most `most` nodes are wanted. A lot that reaches into other blocks is
    /// charged in part, as far as the job can use `elsewhere` nodes there.
    pub fn of(prices: impl Iterator<Item = Option<Price>>, most: usize, elsewhere: usize) -> Clearing {
        let mut prices = Vec::from_iter(prices);
        prices.sort_unstable();
        let free = prices.partition_point(Option::is_none);
        let wanted = most.min(prices.len()).saturating_sub(free);
        let mut clearing = Clearing { free, best: vec![(u64::MAX, None); wanted + 1], purchases: Vec::new() };
        clearing.best[0].0 = 0;
        for same_lot in prices[free..].chunk_by(|a, b| a == b) {
            let (Some(Price { lot, amount, nodes }), here) = (same_lot[0], same_lot.len()) else { continue };
            let of_use = nodes.min(here + elsewhere).max(here);
            clearing.offer(lot, here, amount * here as u64 / of_use as u64);
        }
        clearing
    }

    fn offer(&mut self, lot: usize, nodes: usize, price: u64) {
        for count in (1..self.best.len()).rev() {
            let (before, earlier) = self.best[count.saturating_sub(nodes)];
            if before.saturating_add(price) < self.best[count].0 {
                self.best[count] = (before + price, Some(self.purchases.len()));
                self.purchases.push(Purchase { lot, earlier });
            }
        }
    }

    fn best_for(&self, take: usize) -> (u64, Option<usize>) {
        self.best[take.saturating_sub(self.free).min(self.best.len() - 1)]
    }

    pub fn price(&self, take: usize) -> u64 {
        self.best_for(take).0
    }

    /// The lots to buy for so many nodes, sorted.
    pub fn lots(&self, take: usize) -> Vec<usize> {
        let purchases = std::iter::successors(self.best_for(take).1, |place| self.purchases[*place].earlier);
        let mut lots = Vec::from_iter(purchases.map(|place| self.purchases[place].lot));
        lots.sort_unstable();
        lots
    }
}
