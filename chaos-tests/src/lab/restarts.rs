//! The attempts that, by the last listing of the jobs, must have begun on nodes that their gangs had kept.

use rackem_client::api::{Attempt, Job, Outcome};

use super::clients::view;
use super::preemptions::times;
use crate::History;
use crate::history::Op;
use crate::workload::KEEP_GANG_MS;

/// With budgets, a gang past its lease may have to let go at once. So does one that is held.
pub fn kept(jobs: &[Job], history: &History) -> Vec<(u64, u32)> {
    let was_held = |job: &Job| history.calls.iter().any(|call| (call.plan, call.op) == (view(job).plan, Op::Hold));
    let is_prompt = |pair: &&[Attempt]| {
        let gap = times(&pair[0])[1].zip(times(&pair[1])[0]).map(|(stopped, started)| started - stopped);
        pair[0].outcome() == Outcome::NodeFailed && gap.is_some_and(|gap| gap < KEEP_GANG_MS as i64 * 1_000)
    };
    let jobs = jobs.iter().filter(|job| !history.setup.has_budgets && !was_held(job));
    jobs.flat_map(|job| job.attempts.windows(2).filter(is_prompt).map(|pair| (job.id, pair[1].attempt))).collect()
}
