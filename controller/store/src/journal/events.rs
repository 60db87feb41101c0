//! Finds what happened in a log entry, by comparing the states on its two sides.
//!
//! Every user may read every event. A detail may quote a job's failure only where `api::views::public` cuts it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rackem_lifecycle::{ending, slice_name};
use rackem_proto::api::{Event, NodeState};
use rackem_state::{
    Attempt, Booking, Command, Effect, Job, JobState, Liveness, Node, NodeName, Phase, SliceState, State, limits,
};
use rackem_text::{count, excerpt};
use rackem_topology::{Layout, Topologies, hostlist};

use super::Kind;
use super::audit::{request, terms};
use crate::codec::api::node_state;
use crate::raft::{Member, Membership};

fn event(kind: Kind, target: impl Into<String>, detail: impl Into<String>) -> Event {
    Event { kind: kind.word().into(), target: target.into(), detail: detail.into(), ..Event::default() }
}

/// What the entry says of the controllers, who are not in the state.
pub fn announced(commands: &[Command], members: Option<(&Membership, &Membership)>) -> Vec<Event> {
    let mut events = Vec::from_iter(commands.iter().filter_map(|command| match command {
        Command::Lead(lead) => Some(event(Kind::LeaderElected, &lead.controller, "")),
        _ => None,
    }));
    let Some((old, new)) = members else { return events };
    let mut add = |kind, member: &Member| events.push(event(kind, &member.name, &member.api_address));
    old.nodes().filter(|(id, _)| new.get_node(id).is_none()).for_each(|(_, gone)| add(Kind::ControllerRemoved, gone));
    for (id, member) in new.nodes() {
        let votes = |members: &Membership| members.voter_ids().any(|voter| voter == *id);
        if old.get_node(id).is_none() {
            add(Kind::ControllerAdded, member);
        }
        if votes(new) && !votes(old) {
            add(Kind::ControllerVoting, member);
        }
    }
    events
}

/// Adds the events that lead from `old` to `new`, at a cost that follows what has changed.
pub fn between(old: &State, new: &State, effects: &[Effect], events: &mut Vec<Event>) {
    of_cluster(old, new, events);
    of_bookings(old, new, events);
    for name in new.nodes_changed_since(old) {
        match new.node(&name) {
            Some(node) => of_node(old.node(&name).map(Arc::as_ref), node, events),
            None => {
                events.push(Event { nodes: name.to_string(), ..event(Kind::NodeRemoved, name.as_str(), String::new()) })
            }
        }
    }
    let mut jobs = BTreeMap::new();
    // A job may finish and leave the state in one entry.
    for effect in effects {
        if let Effect::Archive(job) = effect {
            jobs.insert(job.id, job);
        }
    }
    jobs.extend(new.jobs_changed_since(old).into_iter().filter_map(|id| Some((id, new.job(id)?))));
    jobs.into_iter().for_each(|(id, job)| of_job(old.job(id).map(Arc::as_ref), job, events));
}

fn of_cluster(old: &State, new: &State, events: &mut Vec<Event>) {
    let Some((was, is)) = old.cluster().zip(new.cluster()) else { return };
    if was.epoch != is.epoch {
        let detail =
            format!("epoch {} begins from log index {}; whatever came after that is undone", is.epoch, old.index());
        events.push(event(Kind::ClusterRestored, "cluster", detail));
    }
    if was.feature_level != is.feature_level {
        events.push(event(Kind::ClusterUpgraded, "cluster", format!("feature level {}", is.feature_level)));
    }
    if old.config() != new.config() {
        let keys = Vec::from_iter(old.config().changes_to(new.config()).into_iter().map(|change| change.key));
        events.push(event(Kind::ConfigChanged, "configuration", excerpt(&keys.join(", "), limits::TEXT_BYTES)));
    }
    let mut topology = |kind, detail: String| {
        events.push(Event { nodes: hostlist::compress(moved(old, new)), ..event(kind, "topology", detail) });
    };
    match old.topologies() != new.topologies() {
        true if new.topologies().list.is_empty() => topology(Kind::TopologyReset, "it follows discovery".into()),
        true => topology(Kind::TopologyApplied, outline(new.topologies())),
        false => {}
    }
    if old.discovered() != new.discovered() {
        topology(Kind::TopologyDiscovered, outline(new.discovered()));
    }
}

pub(super) fn outline(topologies: &Topologies) -> String {
    let each = topologies.list.iter().map(|topology| {
        let (name, nodes) = (&topology.name, count(topology.layout.nodes().len(), "node"));
        match &topology.layout {
            Layout::Blocks(blocks) => format!("{name}: {nodes} in {}", count(blocks.blocks().len(), "block")),
            Layout::Tree(_) => format!("{name}: {nodes} in a tree"),
            Layout::Flat(()) => format!("{name}: flat"),
        }
    });
    excerpt(&Vec::from_iter(each).join("; "), limits::TEXT_BYTES)
}

/// The nodes that are in another block than they were.
pub(super) fn moved(old: &State, new: &State) -> Vec<NodeName> {
    let has_moved = |name: &NodeName| old.node(name).zip(new.node(name)).is_some_and(|(a, b)| a.block != b.block);
    new.nodes_changed_since(old).into_iter().filter(has_moved).collect()
}

fn of_bookings(old: &State, new: &State, events: &mut Vec<Event>) {
    let ids = |state| State::bookings(state).map(|booking| booking.id);
    if ids(old).eq(ids(new)) {
        return;
    }
    let (before, now) = (BTreeSet::from_iter(ids(old)), BTreeSet::from_iter(ids(new)));
    let mut add = |kind, Booking { id, nodes, start, end, account, users, reason, by, .. }: &Booking| {
        let nodes = hostlist::compress(nodes);
        let event = event(
            kind,
            format!("reservation {id}"),
            terms(&nodes, (*start, end.since(*start)), &rackem_state::booked_for(account.as_deref(), users), reason),
        );
        events.push(Event { user: Some(by.clone()), nodes, ..event });
    };
    for gone in old.bookings().filter(|booking| !now.contains(&booking.id)) {
        add(if gone.end <= new.now() { Kind::ReservationEnded } else { Kind::ReservationDeleted }, gone);
    }
    new.bookings().filter(|booking| !before.contains(&booking.id)).for_each(|made| add(Kind::ReservationCreated, made));
}

fn of_node(old: Option<&Node>, new: &Node, events: &mut Vec<Event>) {
    let mut add = |kind, detail: String| {
        events.push(Event { nodes: new.name.to_string(), ..event(kind, new.name.as_str(), detail) });
    };
    match old {
        None => add(Kind::NodeJoined, format!("block {}, {}", new.block, count(new.inventory.gpus.len(), "GPU"))),
        Some(old) => {
            if old.boot_id != new.boot_id {
                add(Kind::NodeRebooted, String::new());
            }
            if old.block != new.block {
                add(Kind::NodeMoved, format!("from block {} to {}", old.block, new.block));
            }
        }
    }
    for trouble in new.troubles.iter().map(|found| &found.trouble) {
        let known = old.iter().flat_map(|old| &old.troubles).map(|found| &found.trouble);
        if !known.into_iter().any(|known| (&known.check, known.fatal) == (&trouble.check, trouble.fatal)) {
            add(Kind::NodeTrouble, format!("{}: {}", if trouble.fatal { "fatal" } else { "warning" }, trouble.message));
        }
    }
    let phase = |node: &Node| node.repair.as_ref().map(|repair| repair.phase);
    if old.and_then(phase) != phase(new) {
        let step = new.repair.as_ref().map(|repair| match repair.phase {
            Phase::Draining => format!("draining, after {}", repair.cause),
            Phase::Running => "being repaired".into(),
            Phase::Checking => "checking itself".into(),
            Phase::NeedsPerson => format!("needs a person: {}", repair.note),
            Phase::Quarantined => format!("quarantined: {}", repair.note),
        });
        add(Kind::NodeRepair, step.unwrap_or_else(|| "over".into()));
    }
    if old.map(node_state) != Some(node_state(new)) {
        let kind = match node_state(new) {
            NodeState::Ready => Kind::NodeReady,
            NodeState::Suspect | NodeState::Unspecified => Kind::NodeSuspect,
            NodeState::Down => Kind::NodeDown,
            NodeState::Draining => Kind::NodeDraining,
            NodeState::Drained => Kind::NodeDrained,
        };
        let causes = [
            (new.liveness != Liveness::Alive).then_some("not answering"),
            new.unreported.then_some("has not said what it runs since the restore"),
            new.drain.as_deref(),
            new.repair.as_ref().map(|repair| repair.cause.as_str()).or(new.fault.as_deref()),
            new.backoff.as_ref().map(|backoff| backoff.reason.as_str()),
            (!new.record.lets_work() && new.repair.is_none()).then_some("kept from work by group checks"),
        ];
        add(kind, Vec::from_iter(causes.into_iter().flatten()).join("; "));
    }
}

fn of_job(old: Option<&Job>, new: &Job, events: &mut Vec<Event>) {
    let mut add = |kind, attempt: Option<&Attempt>, detail: String| {
        events.push(Event {
            user: Some(new.user.clone()),
            job_id: Some(new.id.0),
            array_id: new.task.as_ref().map(|task| task.array.0),
            attempt: attempt.map(|attempt| attempt.number),
            exit_code: new.exit_code().filter(|_| kind != Kind::JobSubmitted),
            nodes: attempt.map(nodes).unwrap_or_default(),
            ..event(kind, format!("job {}", new.label()), detail)
        });
    };
    match old {
        None => add(Kind::JobSubmitted, None, request(&new.spec)),
        Some(old) if old.spec != new.spec => add(Kind::JobUpdated, None, request(&new.spec)),
        Some(_) => {}
    }
    match (old.and_then(|old| old.held_by.as_ref()), &new.held_by) {
        (None, Some(holder)) => add(Kind::JobHeld, None, format!("by {holder}")),
        (Some(_), None) if !new.state.is_finished() => add(Kind::JobReleased, None, String::new()),
        _ => {}
    }

    let (was, number) =
        (old.map_or(JobState::Pending, |old| old.state), |job: &Job| job.attempt().map(|one| one.number));
    // One entry can end an attempt and allocate the next.
    let is_next = old.and_then(number) != number(new);
    let why = |attempt: Option<&Attempt>| attempt.and_then(|attempt| ending(new, attempt)).unwrap_or_default();
    if was != JobState::Pending && (is_next || new.state == JobState::Pending) {
        let last = old.and_then(number).and_then(|number| new.attempt_numbered(number)).filter(|_| !was.is_finished());
        add(Kind::JobRequeued, last, why(last));
    }
    // A job that ends while it waits has no attempt to speak of.
    let attempt = new.attempt().filter(|_| is_next || was != JobState::Pending || new.state == JobState::Completed);
    if was != new.state || is_next {
        let place =
            || attempt.map(|one| format!("attempt {} on {}", one.number, excerpt(&nodes(one), limits::NAME_BYTES)));
        match new.state {
            JobState::Pending => {}
            JobState::Preparing => add(Kind::JobPreparing, attempt, place().unwrap_or_default()),
            JobState::Running => add(Kind::JobRunning, attempt, place().unwrap_or_default()),
            JobState::Stopping => add(Kind::JobStopping, attempt, why(attempt)),
            JobState::Completed => add(Kind::JobCompleted, attempt, String::new()),
            JobState::Failed => add(Kind::JobFailed, attempt, why(attempt)),
            JobState::TimedOut => add(Kind::JobTimedOut, attempt, why(attempt)),
            JobState::Cancelled => {
                add(Kind::JobCancelled, attempt, new.cancelled_by.iter().map(|user| format!("by {user}")).collect());
            }
        }
    }
    match (old.and_then(Job::stall), new.stall()) {
        (None, Some(stall)) => add(Kind::JobStalled, attempt, stall.reason.clone()),
        (Some(_), None) if new.state == JobState::Running && !is_next => {
            add(Kind::JobUnstalled, attempt, String::new())
        }
        _ => {}
    }
    of_slices(old.filter(|_| !is_next), new, events);
}

/// The detail quotes no failure. The job's own record has that.
fn of_slices(old: Option<&Job>, new: &Job, events: &mut Vec<Event>) {
    let (Some(attempt), was) = (new.attempt(), old.and_then(Job::attempt)) else { return };
    for slice in &attempt.slices.list {
        let before = was.and_then(|was| was.slices.at(slice.first)).map(|before| before.state);
        let was_active = before.map_or(!slice.extra, SliceState::is_active);
        let (kind, place) = match slice.state {
            SliceState::Running if before != Some(SliceState::Running) => (Kind::JobPartRunning, attempt),
            SliceState::Running => continue,
            state
                if was_active && (!state.is_active() || before.is_none_or(|before| before == SliceState::Running)) =>
            {
                (Kind::JobPartStopped, was.unwrap_or(attempt))
            }
            _ => continue,
        };
        let nodes = hostlist::compress(place.members_in(slice).iter().map(|member| &member.node));
        let detail = format!("{} on {}", slice_name(new, slice), excerpt(&nodes, limits::NAME_BYTES));
        events.push(Event {
            user: Some(new.user.clone()),
            job_id: Some(new.id.0),
            array_id: new.task.as_ref().map(|task| task.array.0),
            attempt: Some(attempt.number),
            nodes,
            ..event(kind, format!("job {}", new.label()), detail)
        });
    }
}

fn nodes(attempt: &Attempt) -> String {
    hostlist::compress(attempt.members.iter().map(|member| &member.node))
}
