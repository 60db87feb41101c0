//! Decisions about group checks: which trays to test and when, and each next step of an investigation.
//!
//! All that a search has learnt is in the state, so a new leader carries on where the old one was.

mod controls;
mod figures;
mod steps;
mod triggers;

use rackem_scheduler::{Earmark, Forecast};
use rackem_state::command::Pursue;
use rackem_state::{Command, Node, State, Time};

use self::triggers::Triggers;

/// The state and the time, with what the scheduler has set aside.
#[derive(Clone, Copy)]
struct Scene<'a> {
    state: &'a State,
    forecast: Option<&'a Forecast>,
    now: Time,
}

impl Scene<'_> {
    /// Whether no job has it but as a spare, and no booking or exclusive job keeps others off it.
    fn is_at_rest(&self, node: &Node) -> bool {
        let is_calm = |job: &rackem_state::Job| {
            job.active_attempt()
                .is_some_and(|own| own.started && own.slices.list.iter().all(|one| one.state.is_active()))
        };
        let is_unused =
            node.holds.iter().all(|hold| hold.spare && self.state.holder(hold).is_some_and(|job| is_calm(job)));
        let is_set_aside = || {
            let earmark = self.forecast.and_then(|forecast| forecast.earmark(&node.name));
            earmark.is_some_and(|earmark| !matches!(earmark, Earmark::DebugPool | Earmark::Planned(_)))
        };
        is_unused && node.takes_work() && self.state.is_open_to_tests(node, None) && !is_set_aside()
    }

    fn is_idle(&self, node: &Node) -> bool {
        node.holds.is_empty() && self.is_at_rest(node)
    }
}

#[derive(Default)]
pub(crate) struct Investigations {
    /// The state that the last plan began from, and the same with its commands.
    logged: State,
    seen: State,
    triggers: Triggers,
}

impl Investigations {
    /// Without any group check or investigation, nothing here costs anything.
    pub fn are_in_use(state: &State) -> bool {
        !state.config().group_checks.is_empty() || state.investigations().any(|one| one.ended_at.is_none())
    }

    /// Whether there may be a step to take although no job or node has changed.
    pub fn are_due(&self, state: &State, now: Time) -> bool {
        Investigations::are_in_use(state) && (self.next_wake() <= now || !state.has_investigations_of(&self.logged))
    }

    pub fn next_wake(&self) -> Time {
        self.triggers.next_wake()
    }

    /// `after` is `logged` with the entry's earlier commands, and gets these too.
    pub fn plan(&mut self, logged: &State, after: &mut State, forecast: Option<&Forecast>, now: Time) -> Vec<Command> {
        let mut commands = Vec::new();
        let mut issue = |state: &mut State, command: Command| {
            state.apply(logged.index() + 1, now, [command.clone()]);
            commands.push(command);
        };
        // One that this entry opens has no id for certain yet.
        for id in logged.investigations().filter(|one| one.ended_at.is_none()).map(|one| one.id) {
            let Some(own) = after.investigation(id).cloned() else { continue };
            if let Some(step) = steps::next(Scene { state: after, forecast, now }, &own) {
                issue(after, Command::Pursue(Pursue { investigation: id, steps: own.steps, step }));
            }
        }
        let changed = after.nodes_changed_since(&self.seen);
        for new in self.triggers.find(Scene { state: after, forecast, now }, &changed) {
            issue(after, Command::Investigate(new));
        }
        (self.logged, self.seen) = (logged.clone(), after.clone());
        commands
    }
}
