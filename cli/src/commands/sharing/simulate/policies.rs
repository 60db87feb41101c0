//! The names that `--policy` takes, and the schedulers that they mean.

use clap::ValueEnum;
use rackem_simulator::Policy;

#[derive(Clone, Copy, ValueEnum)]
pub enum PolicyName {
    /// What a controller does
    #[value(aliases = ["full", "default"])]
    Budgets,
    /// Priority with backfill: no fair share and no preemption
    #[value(aliases = ["backfill", "priority-backfill", "fifo"])]
    Priority,
    /// Fair share and leases, with no promised starts and no idle debug nodes
    #[value(alias = "leases-only")]
    Leases,
    /// As `leases`, but blind to topology: any nodes will do
    #[value(alias = "topology-blind")]
    Blind,
    /// Each of those four
    All,
    /// As `priority`, and a fault requeues its job as Slurm does: whole, with no nodes kept, and after 120 s
    #[value(alias = "slurm")]
    Requeue,
}

impl PolicyName {
    fn policies(self) -> &'static [Policy] {
        match self {
            PolicyName::Budgets => &[Policy::Budgets],
            PolicyName::Priority => &[Policy::Priority],
            PolicyName::Leases => &[Policy::Leases],
            PolicyName::Blind => &[Policy::Blind],
            PolicyName::Requeue => &[Policy::Requeue],
            PolicyName::All => &[Policy::Budgets, Policy::Priority, Policy::Leases, Policy::Blind],
        }
    }
}

/// Each once, in the order in which they were named.
pub fn chosen(names: &[PolicyName]) -> Vec<Policy> {
    let mut chosen = Vec::new();
    for policy in names.iter().flat_map(|name| name.policies()) {
        if !chosen.contains(policy) {
            chosen.push(*policy);
        }
    }
    chosen
}

pub fn name(policy: Policy) -> &'static str {
    match policy {
        Policy::Budgets => "budgets",
        Policy::Priority => "priority",
        Policy::Leases => "leases",
        Policy::Blind => "blind",
        Policy::Requeue => "requeue",
    }
}
