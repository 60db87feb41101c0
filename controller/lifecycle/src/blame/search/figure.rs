//! Whether the figure that a check printed is good enough.

use super::Outcome;

/// With fewer, one slow or fast group would decide the median.
const MIN_PEERS: usize = 3;

/// Higher is better. A figure fails below `floor`, and below `share` of the median of `peers` if there are three.
pub fn judge_figure(figure: f64, floor: Option<f64>, peers: &[f64], share: f64) -> Outcome {
    if !figure.is_finite() {
        return Outcome::Untested;
    }
    let is_below_floor = floor.is_some_and(|floor| figure < floor);
    let is_below_peers = median(peers).is_some_and(|median| median > 0.0 && figure < share * median);
    if is_below_floor || is_below_peers { Outcome::Fail } else { Outcome::Pass }
}

fn median(peers: &[f64]) -> Option<f64> {
    let mut sorted = Vec::from_iter(peers.iter().copied().filter(|peer| peer.is_finite()));
    sorted.sort_by(f64::total_cmp);
    let count = sorted.len();
    (count >= MIN_PEERS).then(|| sorted[(count - 1) / 2].midpoint(sorted[count / 2]))
}
