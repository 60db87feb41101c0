//! Every number of the policy, each with its reason. `docs/simulation.md` says how to try others.

use rackem_state::Span;
use serde::Deserialize;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tuning {
    pub cushion: f64,
    pub margin: f64,
    pub lookahead: f64,
    pub lease_weight: f64,
    pub lease_price: f64,
    pub cooling: Span,
    pub restart_cost: Span,
    pub modest_gpus: u64,
    pub peer: f64,
    pub debug_victim_gpus: u64,
    pub reservations: usize,
    pub reserved_share: f64,
    pub needy: f64,
    pub front: usize,
    pub patience: f64,
    pub large_gang: f64,
    pub first_start: f64,
    pub need_power: i32,
    pub size_power: i32,
    pub over_power: i32,
    pub idle_to_fill: f64,
    pub idle_to_postpone: f64,
    pub fills: f64,
    pub turn: f64,
    pub full_wait_nodes: u64,
    pub round_per_node: Span,
    pub longest_round: Span,
    pub rounds_per_review: u64,
    pub x: u64,
    pub needy_large: f64,
    pub large_reserved: f64,
    pub idle_weight: f64,
    pub fill_gpus: u64,
    pub fill_served: f64,
}

impl Default for Tuning {
    fn default() -> Tuning {
        Tuning {
            cushion: 1.15,
            margin: 0.05,
            lookahead: 1.0,
            lease_weight: 1.0,
            lease_price: 8.0,
            cooling: Span::minutes(10),
            restart_cost: Span::secs(150),
            modest_gpus: 144,
            peer: 0.25,
            debug_victim_gpus: 32,
            reservations: 16,
            reserved_share: 0.5,
            needy: 1.0,
            front: 1,
            patience: 0.125,
            large_gang: 0.04,
            first_start: 30.0,
            need_power: 20,
            size_power: 2,
            over_power: 0,
            idle_to_fill: 0.005,
            idle_to_postpone: 0.04,
            fills: 0.33,
            turn: 0.75,
            full_wait_nodes: 256,
            round_per_node: Span(200),
            longest_round: Span::minutes(4),
            rounds_per_review: 5,
            x: 0,
            needy_large: 1.0,
            large_reserved: 0.0,
            idle_weight: 20.0,
            fill_gpus: 72,
            fill_served: 1e9,
        }
    }
}

/// This part of a span.
pub(crate) fn part_of(span: Span, part: f64) -> Span {
    Span((span.0 as f64 * part) as u64)
}
