//! Which trays of a kept gang may lose their ranks as it restarts.

use std::collections::BTreeSet;

use super::attempts::{self, Attempt};
use super::containment::FEW;
use super::outages::{unheard_since, was_harmed};
use super::{Excuse, Findings};
use crate::History;
use crate::history::Plan;
use crate::roles::Role;

/// A kept gang's attempt, and the one before it.
struct Restart<'a> {
    old: &'a Attempt<'a>,
    new: &'a Attempt<'a>,
    /// The nodes of the roles with GPUs, one role after another, each as far as its least size goes.
    before: Vec<String>,
    after: Vec<String>,
}

pub fn check(history: &History, findings: &mut Findings) {
    let attempts = attempts::all(history);
    for placed in history.placements.iter().filter(|placed| placed.kept) {
        let [old, new] = [placed.attempt - 1, placed.attempt].map(|number| attempts.get(&(placed.job, number)));
        let Some(restart) = old.zip(new).and_then(|(old, new)| Restart::of(old, new)) else {
            findings.excuse("no record of the attempt before");
            continue;
        };
        let Restart { new, before, after, .. } = &restart;
        for segment in restart.segments() {
            findings.require_or(
                restart.is_in_order(&segment),
                || restart.excuse().or_else(|| restart.came_back(&segment)),
                || format!("{new} has [{}] after [{}]", after.join(", "), before.join(", ")),
            );
        }
    }
}

fn placed_roles(plan: &Plan) -> impl Iterator<Item = (u32, Role)> {
    plan.all_roles().filter(|(_, role)| !role.rides)
}

/// The role's nodes as the controllers last had them.
fn recorded_nodes(attempt: &Attempt, role: u32) -> Option<Vec<String>> {
    let mut placements = attempt.history.placements.iter();
    placements.find(|one| (one.job, one.attempt) == (attempt.job, attempt.number))?.roles.get(role as usize).cloned()
}

/// Those with which the role began.
fn first_nodes(attempt: &Attempt, role: u32) -> Option<Vec<String>> {
    if attempt.plan.roles.is_empty() {
        return Some(attempt.nodes.clone());
    }
    let first = attempt.tasks.iter().find(|task| (task.role, task.start) == (role, 1) && !attempt.plan.is_extra(task));
    first.map(|task| attempt.plan.starts_with(task).to_vec()).or_else(|| recorded_nodes(attempt, role))
}

/// Those with which it ended. A slice may have been given nodes on which no task began.
fn last_nodes(attempt: &Attempt, role: u32) -> Option<Vec<String>> {
    let mut nodes = first_nodes(attempt, role)?;
    if !attempt.plan.has_slices() {
        return Some(nodes);
    }
    for task in attempt.tasks.iter().filter(|task| task.role == role) {
        nodes.get_mut(task.rank as usize).into_iter().for_each(|node| node.clone_from(&task.node));
    }
    recorded_nodes(attempt, role).or(Some(nodes))
}

impl<'a> Restart<'a> {
    fn of(old: &'a Attempt<'a>, new: &'a Attempt<'a>) -> Option<Restart<'a>> {
        let mut restart = Restart { old, new, before: Vec::new(), after: Vec::new() };
        for (index, role) in placed_roles(old.plan) {
            let (before, after, least) = (last_nodes(old, index)?, first_nodes(new, index)?, role.nodes as usize);
            restart.before.extend_from_slice(before.get(..least)?);
            restart.after.extend_from_slice(after.get(..least)?);
        }
        Some(restart)
    }

    fn rack(&self, node: &String) -> Option<&'a String> {
        self.old.history.setup.racks.get(node)
    }

    /// The ranks of each. A role with no segment has one for its part in each rack.
    fn segments(&self) -> Vec<Vec<usize>> {
        let of_role = |(index, role): (u32, Role)| {
            (0..role.nodes).map(move |rank| (index, rank / role.segment.unwrap_or(role.nodes)))
        };
        let (segments, nodes) = (Vec::from_iter(placed_roles(self.old.plan).flat_map(of_role)), &self.before);
        let together =
            |a: &usize, b: &usize| segments[*a] == segments[*b] && self.rack(&nodes[*a]) == self.rack(&nodes[*b]);
        Vec::from_iter(0..nodes.len()).chunk_by(together).map(<[usize]>::to_vec).collect()
    }

    fn has_left(&self, rank: usize) -> bool {
        !self.after.contains(&self.before[rank])
    }

    /// Whether the tray of this rank has left, and a fault between the two starts may have put it out of service.
    fn is_lost(&self, rank: usize) -> bool {
        let (history, node) = (self.old.history, &self.before[rank..=rank]);
        let from = self.old.began().map_or(0, |began| unheard_since(history, node, began));
        let to = self.new.began().or_else(|| self.new.sightings().map(|(call, _)| call.end).min());
        let to = to.unwrap_or(history.ended);
        // A tray on which job after job fails backs off, even if those jobs were all at fault.
        let failed = history.tasks.iter().filter(|task| task.node == node[0] && task.last_seen <= to);
        let failed = BTreeSet::from_iter(failed.filter(|task| task.has_failed() || task.crashed).map(|task| task.job));
        self.has_left(rank) && (was_harmed(history, node, (from, to)) || failed.len() >= FEW)
    }

    /// A segment moves only for a failed tray, and its survivors may then fill others' gaps.
    /// In one that stays, so does the rank of each tray that is still in the gang.
    fn is_in_order(&self, segment: &[usize]) -> bool {
        let (old, new) = (&self.before, &self.after);
        if segment.iter().all(|rank| self.rack(&old[*rank]) != self.rack(&new[*rank])) {
            segment.iter().any(|rank| self.is_lost(*rank))
        } else {
            segment.iter().all(|rank| old[*rank] == new[*rank] || self.has_left(*rank))
        }
    }

    /// A slice lets go of a tray that fails, which may then fill any gap of the next attempt.
    fn came_back(&self, segment: &[usize]) -> Option<Excuse> {
        let (began, ended) = self.old.began().zip(self.old.last_seen()).filter(|_| self.old.plan.has_slices())?;
        let is_ranked_anew = |rank: &usize| self.before[*rank] != self.after[*rank] && !self.has_left(*rank);
        let was_harmed = |rank: &usize| was_harmed(self.old.history, &self.before[*rank..=*rank], (began, ended));
        let ranks = Vec::from_iter(segment.iter().copied().filter(is_ranked_anew));
        (!ranks.is_empty() && ranks.iter().all(was_harmed)).then_some("a tray that left and came back")
    }

    /// A gang may be placed anew only if no spare, free tray or other rack would have filled its gaps.
    /// Its new nodes show that one would have, but for these cases.
    fn excuse(&self) -> Option<Excuse> {
        let racks = |nodes: &[String]| {
            let mut racks = Vec::from_iter(nodes.iter().map(|node| self.rack(node)));
            racks.sort_unstable();
            racks
        };
        let (old, new) = (racks(&self.before), racks(&self.after));
        let broken = self.segments().iter().filter(|ranks| ranks.iter().any(|rank| self.is_lost(*rank))).count();
        let may_have_been_stuck = match self.old.plan.segment {
            // One role may have needed the trays of another, or have taken it along to another rack.
            _ if placed_roles(self.old.plan).count() > 1 => true,
            // Segments are mended one at a time, and one may have needed the survivors of the next.
            Some(_) => broken > 1,
            // A gap is filled only from the gang's own racks.
            None => BTreeSet::from_iter(&old) != BTreeSet::from_iter(&new),
        };
        (old != new && broken > 0 && may_have_been_stuck).then_some("placed anew")
    }
}

#[cfg(test)]
mod tests {
    use super::super::made_up::{MadeUp, reboots};
    use super::*;

    /// Two segments of two trays, of which `a1` reboots.
    fn restarted_on(nodes: &str) -> MadeUp {
        let made_up = MadeUp::job(4).with(|history| history.plans[0].segment = Some(2));
        made_up.ran(1, "a1 a2 b1 b2", 1..20, None).fault(reboots("a1"), 20..50).ran(2, nodes, 22..30, Some(0))
    }

    #[test]
    fn trays_that_stay_keep_their_ranks_whether_or_not_a_segment_moves() {
        for (nodes, violations) in
            [("a3 a2 b1 b2", 0), ("b3 b4 b1 b2", 0), ("a2 a3 b1 b2", 1), ("b1 b2 b3 b4", 1), ("b3 b4 b2 b1", 1)]
        {
            let findings = restarted_on(nodes).findings(check);
            assert_eq!((findings.judged, findings.violations.len()), (2, violations), "{nodes}");
        }
    }

    #[test]
    fn a_segment_moves_only_for_a_fault_of_its_own_trays() {
        let moved = |rebooted| {
            let made_up = MadeUp::job(2).ran(1, "a1 a2", 1..20, None).fault(reboots(rebooted), 20..50);
            made_up.ran(2, "b1 b2", 22..30, Some(0)).violations(check)
        };
        assert_eq!([moved("a1"), moved("a3")], [0, 1]);
    }

    #[test]
    fn a_job_with_slices_hands_on_the_ranks_that_it_had_last() {
        let restarted = |nodes| {
            let first = MadeUp::job(2).in_segments(1).ran(1, "a1 a2", 1..30, None).stopped(0..1, 10);
            first.slice_ran("a3 a2", 0..1, 2, 12..30).ran(2, nodes, 32..40, Some(0))
        };
        assert_eq!(["a3 a2", "a1 a3"].map(|nodes| restarted(nodes).violations(check)), [0, 1]);
        let rebooted = |node| restarted("a1 a3").fault(reboots(node), 20..21).violations(check);
        assert_eq!(["a3", "a2"].map(rebooted), [0, 1]);
    }

    #[test]
    fn each_role_keeps_its_trays() {
        let restarted = |nodes: [&str; 2]| {
            let made_up = MadeUp::job(2).placed(1, "a1 a2").placed(2, &nodes.join(" ")).with(|history| {
                history.plans[0].roles = vec![Role { nodes: 1, ..Role::default() }; 2];
                for placement in &mut history.placements {
                    placement.roles = placement.nodes.iter().map(|node| vec![node.clone()]).collect();
                }
            });
            made_up.fault(reboots("a1"), 2..9).violations(check)
        };
        assert_eq!([["a3", "a2"], ["a2", "a3"]].map(restarted), [0, 1]);
    }

    #[test]
    fn an_attempt_that_started_no_task_still_hands_on_its_ranks() {
        let aborted = MadeUp::job(2).placed(1, "a1 a2").fault(reboots("a1"), 2..9);
        assert_eq!(aborted.ran(2, "a2 a3", 5..9, Some(0)).violations(check), 1);
    }
}
