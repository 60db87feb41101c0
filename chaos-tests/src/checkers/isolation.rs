//! P3, P6 and P7: what tasks of different attempts, or of different slices, had at the same time.

use std::collections::BTreeSet;

use super::Findings;
use super::outages::was_silenced;
use crate::History;
use crate::history::Task;
use crate::workload::TRAY;

pub(super) fn overlap(a: &Task, b: &Task) -> bool {
    a.began < b.last_seen && b.began < a.last_seen
}

/// Visits each task as it begins, with the other tasks in its rack that are still alive.
fn each_start<'a>(history: &'a History, mut visit: impl FnMut(&'a Task, &[&'a Task])) {
    let (mut tasks, mut alive): (Vec<_>, Vec<&Task>) = (history.tasks.iter().collect(), Vec::new());
    tasks.sort_by_key(|task| task.began);
    let rack = |task: &Task| history.setup.racks.get(&task.node);
    for task in tasks {
        alive.retain(|other| other.last_seen > task.began);
        let is_neighbour = |other: &&Task| rack(other) == rack(task);
        visit(task, &alive.iter().copied().filter(is_neighbour).collect::<Vec<_>>());
        alive.push(task);
    }
}

/// The tasks of one attempt may share a channel, unless their segments are to have one each.
fn clashes_in_channel(history: &History, a: &Task, b: &Task) -> bool {
    let owner = |task: &Task| (task.job, task.attempt, history.plans[task.plan].channel_owner(task));
    a.channel == b.channel && owner(a) != owner(b)
}

/// What `task` and these have twice, or too much of, on its node.
fn contention<'a>(history: &History, task: &'a Task, others: impl Iterator<Item = &'a Task>) -> Option<String> {
    let others: Vec<_> = others.filter(|other| other.node == task.node).collect();
    if let Some(other) = others.iter().find(|other| other.gpus.iter().any(|gpu| task.gpus.contains(gpu))) {
        return Some(format!("{task} shares a GPU with {other}"));
    }
    // A rider's part is out of its host's.
    let is_host = |one: &&&Task| !history.plans[one.plan].role(one.role).rides;
    let total = |i: usize| {
        others.iter().chain([&task]).filter(is_host).map(|one| history.plans[one.plan].share[i]).sum::<u32>()
    };
    let over = (0..TRAY.len()).find(|i| total(*i) > TRAY[*i])?;
    Some(format!("{task} takes its node past its {}", ["CPUs", "memory", "bandwidth"][over]))
}

fn was_stopping(other: &Task, task: &Task) -> bool {
    other.warned.is_some_and(|warned| warned <= task.began)
}

pub fn allocation(history: &History, findings: &mut Findings) {
    each_start(history, |task, others| {
        let plan = &history.plans[task.plan];
        let (role, size) = (plan.role(task.role), task.gang.len() as u32);
        // Another slice may be waiting. Its ranks then have their last nodes' names, which may have other ranks by now.
        let own = plan.starts_with(task);
        let is_whole = (role.nodes..=role.most.unwrap_or(role.nodes)).contains(&size)
            && BTreeSet::from_iter(own).len() == own.len()
            && size.is_multiple_of(role.segment.unwrap_or(1))
            && task.gpus.len() == if role.rides { 0 } else { plan.gpus as usize }
            && task.gang.get(task.rank as usize) == Some(&task.node);
        findings.require(is_whole, || format!("{task} did not get {} nodes with {} GPUs", role.nodes, plan.gpus));
        let clash = contention(history, task, others.iter().copied().filter(|other| !was_stopping(other, task)));
        findings.require(clash.is_none(), || clash.unwrap_or_default());
    });
}

pub fn channels(history: &History, findings: &mut Findings) {
    each_start(history, |task, others| {
        let sharer = others.iter().find(|other| clashes_in_channel(history, other, task));
        findings.require(sharer.is_none() && task.channel != 0, || match sharer {
            Some(other) => format!("{task} shares channel {} with {other}", task.channel),
            None => format!("{task} has channel 0"),
        });
        match task.trespassed {
            Some(trespassed) => findings.require(!trespassed, || format!("{task} could open another channel")),
            None => findings.excuse("no sandbox to try"),
        }
    });
}

/// The cases of the other two in which the earlier holder was on its way out, or out of reach.
pub fn reuse(history: &History, findings: &mut Findings) {
    each_start(history, |task, others| {
        let is_leftover =
            |other: &&Task| was_stopping(other, task) || was_silenced(history, &other.node, (other.began, task.began));
        let leftovers: Vec<_> = others.iter().copied().filter(is_leftover).collect();
        if !leftovers.is_empty() {
            let sharer = leftovers.iter().find(|other| clashes_in_channel(history, other, task));
            let clash = sharer.map(|other| format!("{task} got channel {} from {other}", task.channel));
            let is_here = leftovers.iter().any(|other| other.node == task.node);
            let clash = clash.or_else(|| contention(history, task, others.iter().copied()).filter(|_| is_here));
            findings.require(clash.is_none(), || clash.unwrap_or_default());
        }
    });
}

#[cfg(test)]
mod tests {
    use super::super::made_up::MadeUp;
    use super::*;
    use crate::history::SECOND;

    #[test]
    fn the_nodes_that_start_together_are_distinct() {
        let job = |nodes| MadeUp::job(4).in_segments(2).ran(1, nodes, 1..60, Some(0));
        assert_eq!(["a1 a2 b1 b2", "a1 a2 a1 a3"].map(|nodes| job(nodes).violations(allocation)), [0, 4]);
        let restarted = |nodes| job("a1 a2 a3 a4").stopped(0..4, 20).slice_ran(nodes, 0..2, 2, 22..60);
        assert_eq!(["a3 a2 a3 a4", "a2 a2 a3 a4"].map(|nodes| restarted(nodes).violations(allocation)), [0, 2]);
    }

    #[test]
    fn a_segment_does_not_get_the_channel_of_one_that_is_still_stopping() {
        let with_channel = |channel| {
            let job = MadeUp::job(2).in_segments(1).ran(1, "a1 a2", 1..60, Some(0)).stopped(0..1, 20).stopped(1..2, 25);
            let made_up = job.slice_ran("a3 a2", 0..1, 2, 22..60).with(|history| {
                history.plans[0].roles[0].channel_per_segment = true;
                history.tasks[1].warned = Some(21 * SECOND);
                history.tasks.iter_mut().zip([1, 2, channel]).for_each(|(task, channel)| task.channel = channel);
            });
            [channels, reuse].map(|check| made_up.violations(check))
        };
        assert_eq!([1, 2].map(with_channel), [[0, 0], [1, 1]]);
    }
}
