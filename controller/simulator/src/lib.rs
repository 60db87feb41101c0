//! Replays a workload through the controller's own state and scheduler, on a virtual clock.
//!
//! No policy lives here. This crate plays the users and the nodes: it submits jobs, prepares them at
//! once, counts their work, and says when they have gone. `docs/reference/simulation.md` has the rules.

mod cluster;
mod engine;
mod holdings;
mod work;

use rackem_accounting::Record;
use rackem_scheduler::Tuning;
use rackem_workload::Workload;

/// Ours, or a baseline to hold it against.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Policy {
    /// What a controller does with the workload's configuration.
    #[default]
    Budgets,
    /// What it does with no budgets: priority and then age, with backfill.
    Priority,
    /// Budgets and leases, but no reservations and no debug nodes.
    Leases,
    /// The same, with any nodes doing for any job.
    Blind,
    /// As `Priority`, and a fault requeues its job as Slurm does: whole, with no nodes kept, and after a delay.
    Requeue,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Simulation {
    /// Its clock starts at zero.
    pub record: Record,
    /// The jobs that a controller would refuse, by their place in the workload, and why.
    pub refused: Vec<(usize, String)>,
}

/// `progress` is told the seconds done and the seconds in all, about a thousand times.
pub fn simulate(workload: &Workload, policy: Policy, progress: &mut dyn FnMut(u64, u64)) -> Simulation {
    simulate_with(workload, policy, Tuning::default(), progress)
}

/// The same, with other numbers for the policy.
pub fn simulate_with(
    workload: &Workload,
    policy: Policy,
    tuning: Tuning,
    progress: &mut dyn FnMut(u64, u64),
) -> Simulation {
    engine::Engine::new(workload, policy, tuning).run(progress)
}
