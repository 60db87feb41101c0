//! P4, P5 and fences: how a job's own tasks stand to each other.

use std::collections::{BTreeMap, BTreeSet};

use super::Findings;
use super::isolation::overlap;
use crate::History;
use crate::history::{Answer, Op, Phase, Task, seconds};

pub fn launch(history: &History, findings: &mut Findings) {
    let (attempts, undone) = (history.attempts(), history.undone());
    for task in &history.tasks {
        findings.require(task.unprepared.is_empty(), || {
            format!("{task} began before {} had prepared", task.unprepared.join(", "))
        });
    }
    for (&(job, attempt), tasks) in &attempts {
        let ranks: BTreeSet<_> = tasks.iter().map(|task| task.rank).collect();
        findings
            .require(ranks.len() == tasks.len(), || format!("a task of job {job} began twice in attempt {attempt}"));
        let is_first = attempts.range((job, 0)..(job, attempt)).next().is_none();
        let may_repeat = history.plans[tasks[0].plan].requeue || undone[tasks[0].plan];
        findings.require(is_first || may_repeat, || format!("job {job} ran again, in spite of --no-requeue"));
    }
    let tasks_of = |job, attempt| attempts.get(&(job, attempt)).map_or(&[][..], Vec::as_slice);
    for call in &history.calls {
        let Answer::Seen(view) = call.answer else { continue };
        if view.phase == Phase::Running {
            let (tasks, slack) = (tasks_of(view.job, view.attempt), history.setup.slack);
            let by = call.end + slack;
            // A task that is killed at once may not have had the time to say that it began.
            let could_be_killed = || {
                tasks.iter().any(|task| task.warned.unwrap_or(task.last_seen) <= by)
                    || history
                        .calls
                        .iter()
                        .any(|other| (other.plan, other.op) == (call.plan, Op::Cancel) && other.begin <= by)
                    || super::survival::was_rebooted(history, tasks[0], tasks[0].began, by)
                    || super::survival::was_broken(history, tasks[0], tasks[0].began, by)
            };
            let is_short = tasks.len() < history.plans[call.plan].nodes as usize && !tasks.is_empty();
            let is_early = tasks.iter().any(|task| task.began > by) || (is_short && !could_be_killed());
            findings.require(!is_early, || {
                format!("job {} was shown running at {}, before all its tasks were", view.job, seconds(call.end))
            });
        }
    }
    for view in history.jobs.iter().filter(|view| view.phase == Phase::Completed) {
        let succeeded = tasks_of(view.job, view.attempt).iter().filter(|task| task.exit == Some(0)).count();
        let nodes = history.plans.get(view.plan).map_or(0, |plan| plan.nodes);
        findings.require(succeeded == nodes as usize, || {
            format!("job {} is shown completed, and {succeeded} of its {nodes} tasks succeeded", view.job)
        });
    }
}

pub fn segments(history: &History, findings: &mut Findings) {
    for task in &history.tasks {
        let Some(segment) = history.plans[task.plan].segment else { continue };
        let racks =
            |nodes: &[String]| nodes.iter().map(|node| history.setup.racks.get(node)).collect::<BTreeSet<_>>().len();
        let is_whole = task.gang.chunks(segment as usize).all(|nodes| racks(nodes) == 1);
        findings.require(is_whole, || format!("{task} has segments of {segment} on {}", task.gang.join(", ")));
    }
}

pub fn fences(history: &History, findings: &mut Findings) {
    let (mut jobs, undone) = (BTreeMap::<u64, Vec<&Task>>::new(), history.undone());
    // A restore leaves it to the operator to say when a held job may run again.
    for task in history.tasks.iter().filter(|task| history.plans[task.plan].fence_ms.is_some() && !undone[task.plan]) {
        jobs.entry(task.job).or_default().push(task);
    }
    for tasks in jobs.values() {
        for (old, new) in
            tasks.iter().flat_map(|old| tasks.iter().filter(|new| new.attempt > old.attempt).map(move |new| (old, new)))
        {
            findings
                .require(!overlap(old, new) && old.began < new.began, || format!("{old} was still there for {new}"));
        }
    }
}
