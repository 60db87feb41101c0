//! What may stop one task of a job whose parts need not stop together.

use std::collections::{BTreeMap, BTreeSet};

use super::attempts::Attempt;
use super::containment::FEW;
use super::outages::{Span, heard_by, unheard_since, was_disturbed, was_leaderless};
use super::{Excuse, RESTORED};
use crate::history::{Harm, Micros, Task};
use crate::roles::Slice;

impl<'a> Attempt<'a> {
    /// Each start of each slice, as if it were an attempt. The tasks that are in no slice count as one.
    pub fn starts(&self) -> BTreeMap<(Option<Slice>, u32), Attempt<'a>> {
        let mut starts = BTreeMap::new();
        for task in &self.tasks {
            let slice = self.plan.slice_of(task);
            let empty = || Attempt { nodes: Vec::new(), tasks: Vec::new(), calls: self.calls.clone(), ..*self };
            let start = starts.entry((slice, task.start)).or_insert_with(empty);
            let own = match slice {
                _ if self.plan.role(task.role).rides => std::slice::from_ref(&task.node),
                Some(slice) => &task.gang[slice.ranks(task.gang.len())],
                None => &task.gang[..task.gang.len().min(self.size_of(task.role) as usize)],
            };
            start.add_nodes(own);
            start.tasks.push(task);
        }
        starts
    }

    /// The last start of each slice that had begun by then.
    pub fn latest_starts(&self, by: Micros) -> BTreeMap<Option<Slice>, Attempt<'a>> {
        let begun = self.starts().into_iter().filter(|(_, start)| start.began().is_some_and(|began| began <= by));
        begun.map(|((slice, _), start)| (slice, start)).collect()
    }

    /// What allows the task to be told to stop in the span.
    pub fn cause_of_stop_of(&self, task: &Task, at: Span) -> Option<Excuse> {
        let planned = self.was_preempted(at).then_some("a preemption");
        let gave_way = self.plan.is_extra(task).then_some("an extra that gave way");
        let repair = || self.was_due_for_repair(task, at).then_some("a repair after its lease");
        planned.or_else(|| self.cause_of_sudden_stop_of(task, at)).or(gave_way).or_else(repair)
    }

    /// The same, for the causes that owe the task no warning.
    pub fn cause_of_sudden_stop_of(&self, task: &Task, at: Span) -> Option<Excuse> {
        let span @ (_, to) = self.lead_up(at);
        let can_be_left = self.plan.role(task.role).sidecar || self.plan.is_extra(task);
        if can_be_left && self.has_done_its_work(to) {
            return Some("the end of its job");
        }
        if !self.plan.has_slices() {
            return self.cause_of_sudden_stop(at);
        }
        let starts = self.starts();
        let own = &starts[&(self.plan.slice_of(task), task.start)];
        let gang = starts.iter().find(|((slice, _), _)| slice.is_none()).map(|(_, gang)| gang);
        let of_gang = || gang?.fault_that_stops(span);
        let is_early = || self.started().is_none_or(|started| heard_by(self.history, &self.nodes, started) >= span.0);
        let gave_up = || {
            let mut core = starts.iter().filter(|((slice, _), _)| slice.is_some_and(|slice| !slice.extra));
            core.find_map(|((_, number), start)| self.why_given_up(start, *number, span))
        };
        let failed_to_start = || (self.false_starts_until(to) >= FEW).then_some("a slice that could not start");
        let restored = || {
            let is_upset = own.was_upset_by_restore(at) || gang.is_some_and(|gang| gang.was_upset_by_restore(at));
            let had_not_started = || self.restore_that_stops(at).is_some() && is_early();
            (is_upset || had_not_started()).then_some(RESTORED)
        };
        own.fault_that_stops(at)
            .or_else(|| self.was_cancelled(span).then_some("a cancel"))
            .or_else(of_gang)
            .or_else(|| self.fault_that_stops(at).filter(|_| is_early()).map(|_| "a fault before all had started"))
            .or_else(gave_up)
            .or_else(failed_to_start)
            .or_else(restored)
            .or_else(|| self.fault_that_stops_adopted(at))
    }

    /// The controllers know no slices of an attempt that was placed after their backup, so a fault stops it as a gang.
    fn fault_that_stops_adopted(&self, at: Span) -> Option<Excuse> {
        let (backup, restore) = self.history.backup.zip(self.history.restore())?;
        let mut grants = self.history.grants.iter().filter(|one| (one.job, one.attempt) == (self.job, self.number));
        let is_adopted = grants.any(|grant| grant.first.is_none() && (backup..=restore.begin).contains(&grant.at));
        let is_struck = |start: &Attempt| start.fault_that_stops(at).is_some() || start.was_upset_by_restore(at);
        (is_adopted && restore.begin <= at.0 && self.latest_starts(at.1).values().any(is_struck))
            .then_some("a fault of an attempt that the backup lacks")
    }

    /// Once the lease has ended, a tray with a warning is cleared for its repair. Only its slice is stopped for that.
    pub fn was_due_for_repair(&self, task: &Task, at: Span) -> bool {
        let Some(slice) = self.plan.slice_of(task) else { return false };
        let start = &self.starts()[&(Some(slice), task.start)];
        let (history, (from, to)) = (self.history, self.lead_up(at));
        let is_unwell = |node: &String| {
            history.faults.iter().any(|fault| {
                let is_here = matches!(&fault.harm, Harm::Sickens { node: sick, .. } if sick == node);
                (is_here || fault.harm == Harm::FailsEverywhere) && fault.begin <= to && fault.end >= from
            })
        };
        // An extra has no lease to wait for.
        if slice.extra {
            return start.nodes.iter().any(is_unwell);
        }
        if history.setup.slack == 0 {
            // P9 judges whether the lease had ended.
            let moves = history.moves.iter().filter(|one| (one.job, one.attempt) == (self.job, self.number));
            let mut own = moves.filter(|one| start.nodes.contains(&one.node) && (from..=to).contains(&one.at));
            return own.any(|one| is_unwell(&one.node));
        }
        let Some((began, lease_ms)) = self.began().zip(self.plan.lease_ms()) else { return false };
        // A new leader may move cluster time forward.
        let lease_end = unheard_since(history, &self.nodes, began) + lease_ms * 1_000;
        let has_ended = lease_end <= to || was_leaderless(history, (began, to));
        has_ended && start.nodes.iter().any(is_unwell)
    }

    /// How often a slice was given nodes and began no task on them. A real run does not show that.
    fn false_starts_until(&self, until: Micros) -> usize {
        let grants = self.history.grants.iter().filter(|one| (one.job, one.attempt) == (self.job, self.number));
        let later = grants.filter(|grant| grant.at <= until).count().saturating_sub(1);
        let is_later = |task: &&&Task| task.began <= until && (task.start > 1 || self.plan.is_extra(task));
        let begun = self.tasks.iter().filter(is_later).map(|task| (self.plan.slice_of(task), task.start));
        let refused = self.history.false_starts.iter().filter(|one| (one.job, one.attempt) == (self.job, self.number));
        later.saturating_sub(BTreeSet::from_iter(begun).len()).max(refused.filter(|one| one.at <= until).count())
    }

    /// Why the end of this start of a slice may have taken the whole attempt with it in the span.
    fn why_given_up(&self, start: &Attempt, number: u32, (from, to): Span) -> Option<Excuse> {
        let (began, ended) = start.began().zip(start.last_seen())?;
        let is_news = ended >= from || start.fault_that_stops((from, to)).is_some();
        if began > to || !is_news {
            return None;
        }
        let is_over = |task: &&&Task| task.last_seen <= to;
        let has_crashed = start.tasks.iter().filter(is_over).any(|task| task.crashed) && !start.was_broken((began, to));
        let has_failed = start.tasks.iter().filter(is_over).any(|task| task.has_failed());
        let is_spent = || {
            let failed = self.history.tasks.iter().filter(|task| task.job == self.job && task.last_seen <= to);
            let failed = failed.filter(|task| task.has_failed() || task.crashed);
            let failures = BTreeSet::from_iter(failed.map(|task| (task.attempt, self.plan.slice_of(task), task.start)));
            let false_starts = self.history.false_starts.iter().filter(|one| one.job == self.job).count();
            let is_unseen = was_disturbed(self.history, &self.nodes, (0, to)) && self.history.setup.slack > 0;
            failures.len() + false_starts >= self.plan.max_attempts.unwrap_or(1) as usize || is_unseen
        };
        if has_crashed {
            Some("a crash of another slice")
        } else if has_failed && is_spent() {
            Some("the job's last failure")
        } else {
            (number as usize >= FEW && start.fault_that_stops((began, to)).is_some()).then_some("a slice's third loss")
        }
    }
}
