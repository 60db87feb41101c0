//! Every number of the policy, each with its reason. `docs/contributor/scores.md` says how to try others.

use rackem_state::Span;
use serde::Deserialize;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tuning {
    /// A team is behind until it has had this many times what it is owed. A team of large gangs gets its time in
    /// lumps, and the gap between two lumps must not leave it short.
    pub cushion: f64,
    /// A team with little waiting counts as having had this much less. It has no work with which to make up for a wait.
    pub light_bonus: f64,
    /// The bonus is whole while the team wants up to this many times its share, and shrinks in proportion above that.
    pub light_demand: f64,
    /// A team preempts another only if that one stands worse by this much, or the two would trade places all day.
    pub margin: f64,
    /// How steeply a team's need grows as it falls behind. It must outweigh a gang's size and wait within a few percent.
    pub need_power: i32,

    /// How many times as dear a victim with a lease is as one at lease 0, which has agreed to stop at any moment.
    pub lease_price: f64,
    /// A victim that has just saved is cheaper by this part, since it loses little. That decides among equals, and seldom
    /// outweighs a team's standing. No report makes a job dearer than a silent one, so a false report buys nothing.
    pub saved_discount: f64,
    /// A job has just saved if a stop would undo at most this much, which is less than the restart costs it anyway.
    pub just_saved: Span,
    /// A job that has failed quickly preempts nobody for this long, since it will likely fail again.
    pub cooling: Span,
    /// What a preemption is taken to cost its victim: the grace, and getting back to work.
    pub restart_cost: Span,
    /// A victim of up to this many GPUs, two NVL72 racks, is never too large to stop for a small job or to fill idle nodes.
    pub modest_gpus: u64,
    /// A job of up to this many GPUs is small. It soon finds another place, so it makes way for debug jobs.
    pub small_gpus: u64,
    /// A small job also makes way, whatever its standing, for a gang with this many times its GPUs. Any job does for one
    /// with the square of that. Nearer in size, the victim would need a reservation of its own.
    pub outweighs: u64,

    /// How many jobs have a reservation at a time, besides the large gangs. Reserved nodes suit only short jobs.
    pub reservations: usize,
    /// A team that has had less than it is owed may reserve this part of its share. With only one reservation, the
    /// small jobs of other teams refill its nodes piece by piece faster than it can gather them.
    pub reserved_share: f64,
    /// A job of one node gets no reservation until it has waited this part of the longest lease. Most find a place sooner.
    pub patience: f64,
    /// A large gang has more than this part of the nodes, and more than a block. So many never come free by luck.
    pub large_gang: f64,
    /// How many times as much the wait of a gang counts if it has never run, since its owner does not yet know that it works.
    pub first_start: f64,
    /// Gangs go out of their turn to fill idle nodes once more than this part of the cluster is idle. Small jobs fill less.
    pub idle_to_fill: f64,
    /// Such a gang must find this part of its nodes idle, or it would stop more work than it adds.
    pub fills: f64,

    /// A gang that loses a node goes before promises for this part of its first lease. Later it would delay them by far
    /// more than it had left.
    pub restart_window: f64,
    /// A gang with more nodes than this waits less in proportion for a replacement, since they all lie idle.
    pub full_wait_nodes: u64,

    /// A job grows by a restart only if it gains within this time what the restart costs. Idle nodes seldom stay so for longer.
    pub growth_horizon: Span,
    /// It does so at most once in this time, since nodes come free one after another.
    pub growth_interval: Span,

    /// Rounds are this much further apart for each node, since they cost more on a larger cluster and have more to gather.
    pub round_per_node: Span,
    /// The longest that a job waits for a search after its prospects have changed.
    pub longest_round: Span,
    /// Jobs end before their leases do, so every so many rounds the reservations of large gangs, and those with idle nodes,
    /// are planned again.
    pub rounds_per_review: u64,
}

impl Default for Tuning {
    fn default() -> Tuning {
        Tuning {
            cushion: 1.15,
            light_bonus: 0.1,
            light_demand: 2.0,
            margin: 0.05,
            need_power: 24,
            lease_price: 8.0,
            saved_discount: 0.02,
            just_saved: Span::minutes(2),
            cooling: Span::minutes(10),
            restart_cost: Span::secs(150),
            modest_gpus: 144,
            small_gpus: 32,
            outweighs: 4,
            reservations: 16,
            reserved_share: 0.5,
            patience: 0.125,
            large_gang: 0.04,
            first_start: 30.0,
            idle_to_fill: 0.015,
            fills: 0.25,
            restart_window: 0.75,
            full_wait_nodes: 256,
            growth_horizon: Span::minutes(60),
            growth_interval: Span::minutes(10),
            round_per_node: Span(200),
            longest_round: Span::minutes(5),
            rounds_per_review: 5,
        }
    }
}

/// This part of a span.
pub(crate) fn part_of(span: Span, part: f64) -> Span {
    Span((span.0 as f64 * part) as u64)
}
