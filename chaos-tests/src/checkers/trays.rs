//! What a tray's fault may cost a job, and what a repair may overlap.

use std::collections::BTreeSet;

use super::Findings;
use crate::History;
use crate::history::{Harm, Hook, Micros, Op, Phase, seconds};

/// A gang that has had to leave a rack may be placed anew. Any other has only had its gaps filled.
pub fn ranks(history: &History, findings: &mut Findings) {
    let (attempts, undone) = (history.attempts(), history.undone());
    let racks = |gang: &[String]| {
        let mut racks = Vec::from_iter(gang.iter().map(|node| history.setup.racks.get(node)));
        racks.sort_unstable();
        racks
    };
    for &(job, attempt) in &history.kept {
        let [old, new] = [attempt - 1, attempt].map(|number| attempts.get(&(job, number)).map(|tasks| tasks[0]));
        let Some((old, new)) = old.zip(new).filter(|(old, new)| racks(&old.gang) == racks(&new.gang)) else { continue };
        for (rank, node) in old.gang.iter().enumerate().filter(|(_, node)| new.gang.contains(node) && !undone[new.plan])
        {
            findings.require(new.gang[rank] == *node, || {
                format!(
                    "job {job} went from [{}] to [{}] in attempt {attempt}",
                    old.gang.join(", "),
                    new.gang.join(", ")
                )
            });
        }
    }
}

/// A job fails only once its own tasks have failed in as many attempts as it allows.
pub fn blame(history: &History, findings: &mut Findings) {
    let (attempts, undone, calls) = (history.attempts(), history.undone(), history.calls_by_plan());
    for view in history.jobs.iter().filter(|view| undone.get(view.plan) == Some(&false)) {
        let (plan, job) = (&history.plans[view.plan], view.job);
        let own = || attempts.range((job, 0)..=(job, u32::MAX)).map(|(_, tasks)| tasks);
        let crashes = own().filter(|tasks| tasks.iter().any(|task| task.crashed)).count();
        let failures = own().filter(|tasks| tasks.iter().any(|task| task.exit.is_some_and(|exit| exit != 0))).count();
        if plan.requeue && crashes + failures > 0 {
            // A cancel that finds it stopping after a failure only keeps it from trying again.
            let was_cancelled = calls[view.plan].iter().any(|call| call.op == Op::Cancel);
            let allowed = plan.max_attempts.filter(|_| !was_cancelled).unwrap_or(1) as usize;
            findings.require(view.phase != Phase::Failed || failures >= allowed, || {
                format!("job {job} has failed after {failures} of its {allowed} failures, and {crashes} of its nodes'")
            });
        }
    }
}

/// Until when the node was certainly under repair.
fn out_until(history: &History, hook: &Hook) -> Micros {
    let faults = || history.faults.iter();
    // A restored backup may know nothing of the repair.
    if !hook.left_unwell || faults().any(|fault| fault.harm == Harm::Restores) {
        return hook.ended;
    }
    let reboots = faults().filter(|fault| matches!(&fault.harm, Harm::Reboots(node) if *node == hook.node));
    let resumes = history.resumes.iter().filter(|resume| resume.node == hook.node);
    let spans = reboots.map(|fault| (fault.begin, fault.end)).chain(resumes.map(|resume| (resume.begin, resume.end)));
    spans.filter(|(_, end)| *end >= hook.began).map(|(begin, _)| begin).min().unwrap_or(Micros::MAX).max(hook.ended)
}

pub fn repairs(history: &History, findings: &mut Findings) {
    for hook in &history.hooks {
        let span = hook.began..out_until(history, hook);
        let early = history.tasks.iter().find(|task| task.node == hook.node && span.contains(&task.began));
        findings.require(early.is_none(), || {
            format!("{} began during the repair that began at {}", early.unwrap(), seconds(hook.began))
        });
    }
}

pub fn hooks(history: &History, findings: &mut Findings) {
    let mut orders = BTreeSet::new();
    for Hook { node, order, began, ended, .. } in &history.hooks {
        findings.require(orders.insert((node, order)), || format!("the hook of {node} ran twice for order {order}"));
        let beside =
            history.tasks.iter().find(|task| task.node == *node && task.began < *ended && task.last_seen > *began);
        findings
            .require(beside.is_none(), || format!("the hook ran at {} beside {}", seconds(*began), beside.unwrap()));
    }
}
