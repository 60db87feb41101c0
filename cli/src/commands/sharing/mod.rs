//! How teams share the cluster: what they are owed, what they have used, and what a policy would do.

pub mod budgets;
pub mod report;
pub mod simulate;
pub mod standings;
