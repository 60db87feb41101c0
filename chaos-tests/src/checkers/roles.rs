//! What the roles and the segments of one attempt share: a block, a channel, a node.

use super::Findings;
use super::attempts::{self, Attempt};
use super::isolation::overlap;
use super::outages::heard_by;
use crate::History;
use crate::history::Task;

pub fn check(history: &History, findings: &mut Findings) {
    for attempt in attempts::all(history).values().filter(|attempt| !attempt.plan.roles.is_empty()) {
        for (place, a) in attempt.tasks.iter().enumerate() {
            for b in attempt.tasks[place + 1..].iter().filter(|b| overlap(a, b)) {
                check_pair(attempt, a, b, findings);
            }
        }
    }
}

fn check_pair(attempt: &Attempt, a: &Task, b: &Task, findings: &mut Findings) {
    let (history, plan) = (attempt.history, attempt.plan);
    // A slice that has been told to stop no longer counts, though it may have yet to hear of that.
    let was_leaving = || {
        let is_leaving = |task: &&Task| {
            attempt.stop_of(task).0 <= heard_by(history, std::slice::from_ref(&task.node), a.began.max(b.began))
        };
        let is_later = [a, b].iter().any(|task| task.start > 1 || plan.is_extra(task));
        (is_later && [a, b].iter().any(is_leaving)).then_some("a slice that was on its way out")
    };
    let share_a_rack = history.setup.racks.get(&a.node) == history.setup.racks.get(&b.node);
    if plan.same_block {
        findings.require_or(share_a_rack, was_leaving, || format!("{a} and {b} must share a block"));
    }
    if share_a_rack {
        let must_share = plan.channel_owner(a) == plan.channel_owner(b);
        findings.require_or(
            (a.channel == b.channel) == must_share,
            || was_leaving().filter(|_| must_share),
            || format!("{a} has channel {}, and {b} has channel {}", a.channel, b.channel),
        );
    }
    let is_one_place = (plan.host_of(a), a.rank) == (plan.host_of(b), b.rank);
    findings.require(is_one_place == (a.node == b.node), || {
        format!("{a} is rank {} of role {}, and {b} is rank {} of role {}", a.rank, a.role, b.rank, b.role)
    });
}

#[cfg(test)]
mod tests {
    use super::super::made_up::MadeUp;
    use super::*;

    #[test]
    fn segments_share_a_block_and_a_channel_as_asked() {
        let job = |nodes| MadeUp::job(2).in_segments(1).ran(1, nodes, 1..60, Some(0));
        let in_one_block = |nodes| job(nodes).with(|history| history.plans[0].same_block = true).violations(check);
        assert_eq!(["a1 a2", "a1 b1"].map(in_one_block), [0, 1]);
        let channels = |(apart, channel)| {
            let asked = job("a1 a2").with(|history| history.plans[0].roles[0].channel_per_segment = apart);
            asked.with(|history| history.tasks[1].channel = channel).violations(check)
        };
        assert_eq!([(false, 0), (false, 1), (true, 0), (true, 1)].map(channels), [0, 1, 1, 0]);
    }
}
