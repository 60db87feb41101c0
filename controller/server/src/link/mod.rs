//! The leader's end of the node daemons' streams.

mod desired;
mod domains;
mod gangs;
mod last_lines;
mod report;
mod session;
mod step_reports;
mod tunnel;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use rackem_lifecycle::{Report, Testimony};
use rackem_proto::node::{OutputWanted, output_part::Part, to_node};
use rackem_state::{Attempt, Job, JobState, LaunchId, Liveness, Member, NodeName, Place, SliceState, State, Time};
pub use session::LinkService;
use tokio::sync::{Notify, mpsc, oneshot};
pub use tunnel::Tunnel;

use crate::controller::Controller;
use crate::leader::Office;

/// All that a node has said since the planner last looked. Later news replaces earlier, so the
/// planner's backlog is bounded by the number of nodes.
pub struct News {
    pub heard: Time,
    pub report: Option<Report>,
    pub testimony: Option<Testimony>,
    pub attached: bool,
}

/// One node's open stream.
struct Session {
    boot_id: String,
    feature_level: u32,
    heard: Mutex<Time>,
    /// From the last report. No decision depends on it, so it stays out of the log.
    advice: Mutex<Vec<String>>,
    state_changed: Notify,
    replaced: Notify,
    /// Asks the node to open a call.
    invitations: mpsc::Sender<Box<to_node::Message>>,
}

#[derive(Default)]
struct Tables {
    sessions: BTreeMap<NodeName, Arc<Session>>,
    news: BTreeMap<NodeName, News>,
    /// The launches whose tasks had all succeeded, in each node's last report.
    succeeded: BTreeMap<NodeName, BTreeSet<LaunchId>>,
    domains: domains::Domains,
    tickets: BTreeMap<u64, (NodeName, mpsc::Sender<Part>)>,
    tunnels: BTreeMap<u64, (NodeName, oneshot::Sender<Tunnel>)>,
}

#[derive(Default)]
pub struct Links {
    tables: Mutex<Tables>,
    urgent: Notify,
    gangs: gangs::Gangs,
    pub last_lines: last_lines::KeptLines,
}

impl Links {
    fn tables(&self) -> MutexGuard<'_, Tables> {
        self.tables.lock().expect("a panic stops the process")
    }

    pub fn take_news(&self) -> BTreeMap<NodeName, News> {
        std::mem::take(&mut self.tables().news)
    }

    pub fn attached(&self) -> usize {
        self.tables().sessions.len()
    }

    /// Empty for a node that is not attached.
    pub fn advice(&self, node: &NodeName) -> Vec<String> {
        let session = self.tables().sessions.get(node).cloned();
        session.map(|session| session.advice.lock().expect("a panic stops the process").clone()).unwrap_or_default()
    }

    /// The highest feature level that the daemon of every node that is not down is known to support.
    pub fn feature_level(&self, state: &State) -> u32 {
        let (tables, up) = (self.tables(), state.nodes().filter(|node| node.liveness != Liveness::Down));
        up.map(|node| tables.sessions.get(&node.name).map_or(0, |session| session.feature_level))
            .min()
            .unwrap_or(u32::MAX)
    }

    /// The names of a running job's roles whose tasks have all succeeded.
    pub fn completed_roles(&self, job: &Job) -> Vec<String> {
        let running = job.live_attempt().filter(|_| job.state == JobState::Running && job.spec.has_worlds());
        let Some((id, attempt)) = running else { return Vec::new() };
        let tables = self.tables();
        let is_done = |(rank, member): (u32, &Member)| {
            let slice = attempt.slices.at(job.spec.host_of(Place { role: member.role, rank }));
            match slice.map(|slice| slice.state) {
                Some(SliceState::Completed) => true,
                _ if member.vacant => member.extra,
                _ => tables.succeeded.get(&member.node).is_some_and(|all| all.contains(&id.launch(member.launch))),
            }
        };
        let completed = job.spec.all_roles().filter(|role| (0..).zip(attempt.members_of(role.id)).all(is_done));
        completed.filter_map(|role| role.name).map(Into::into).collect()
    }

    /// Waits for news that is more than a heartbeat.
    pub async fn urgent_news(&self) {
        self.urgent.notified().await;
    }

    /// Passes on a session's news, unless a later session has replaced it. Gives whether it did.
    fn post(&self, node: &NodeName, session: &Arc<Session>, mut news: News) -> bool {
        let mut tables = self.tables();
        if !tables.sessions.get(node).is_some_and(|current| Arc::ptr_eq(current, session)) {
            return false;
        }
        if !news.attached {
            tables.sessions.remove(node);
        }
        if news.report.is_some() || !news.attached {
            self.urgent.notify_one();
        }
        if let Some(report) = &news.report {
            let succeeded = report.held.iter().filter(|(_, progress)| progress.succeeded).map(|(id, _)| *id);
            tables.succeeded.insert(node.clone(), succeeded.collect());
        }
        news.report = news.report.or_else(|| tables.news.remove(node)?.report);
        tables.news.insert(node.clone(), news);
        true
    }

    /// Asks a node for output, which begins with the ticket. `None` if the node is not attached.
    pub async fn want_output(&self, node: &NodeName, wanted: OutputWanted) -> Option<mpsc::Receiver<Part>> {
        let (parts, receiver) = mpsc::channel(2);
        let ticket = rand::random();
        let session = {
            let mut tables = self.tables();
            let session = tables.sessions.get(node)?.clone();
            tables.tickets.retain(|_, (_, parts)| !parts.is_closed());
            tables.tickets.insert(ticket, (node.clone(), parts));
            session
        };
        session
            .invitations
            .send(to_node::Message::OutputWanted(OutputWanted { ticket, ..wanted }).into())
            .await
            .ok()?;
        Some(receiver)
    }

    fn redeem(&self, node: &NodeName, ticket: u64) -> Option<mpsc::Sender<Part>> {
        let mut tables = self.tables();
        tables.tickets.get(&ticket).filter(|(asked, _)| asked == node)?;
        tables.tickets.remove(&ticket).map(|(_, parts)| parts)
    }
}

/// Each node of a gang up to this size hears at once of a change to another's slice.
const SMALL_GANG: usize = 16;

/// The members whose orders may differ, now that their job has changed.
fn concerned<'a>(old: Option<&Job>, new: &'a Job) -> Vec<&'a Member> {
    let Some((_, is)) = new.live_attempt() else { return Vec::new() };
    if old.is_some_and(|old| differs_only_in_records(old, new)) {
        return Vec::new();
    }
    let whole = |attempt: &Attempt| {
        let stalled_since = attempt.stall.as_ref().map(|stall| stall.since);
        (attempt.number, attempt.committed_at, attempt.stopped.is_some(), stalled_since)
    };
    let is_as_before = |old: &&Job| Arc::ptr_eq(&old.spec, &new.spec) && old.cancelled_by == new.cancelled_by;
    let was = old.filter(is_as_before).and_then(Job::attempt).filter(|was| whole(was) == whole(is));
    let Some(was) = was.filter(|_| new.spec.has_slices() && is.members.len() > SMALL_GANG) else {
        return is.members.iter().collect();
    };
    let changed = is
        .slices
        .list
        .iter()
        .filter(|slice| was.slices.at(slice.first).is_none_or(|old| !std::ptr::eq(old, &***slice)));
    changed.flat_map(|slice| is.members_in(slice)).collect()
}

/// Whether all that has changed is the last attempt's training or usage, on which no order depends.
fn differs_only_in_records(old: &Job, new: &Job) -> bool {
    let Some((was, is)) = old.attempts.last().zip(new.attempts.last()) else { return false };
    if was.training == is.training && was.usage == is.usage {
        return false;
    }
    // What both share is compared by its address.
    let mut patched = old.clone();
    patched.attempts.pop();
    patched.attempts.push(Arc::new(Attempt {
        training: is.training.clone(),
        usage: is.usage.clone(),
        ..Attempt::clone(was)
    }));
    patched == *new
}

/// Wakes the sessions whose part of the state has changed.
pub async fn dispatch(controller: Arc<Controller>, office: Arc<Office>) {
    let mut states = controller.states.clone();
    let mut seen = Arc::<State>::default();
    loop {
        let state = states.borrow_and_update().clone();
        let mut nodes: BTreeSet<NodeName> = state.nodes_changed_since(&seen).into_iter().collect();
        let peers = office.links.tables().domains.update(&seen, &state, &nodes);
        nodes.extend(peers);
        if state.panel() != State::panel(&seen) {
            nodes.extend(state.nodes().map(|node| node.name.clone()));
        }
        for job in state.gangs_changed_since(&seen).into_iter().filter_map(|id| state.job(id)) {
            nodes.extend(
                concerned(seen.job(job.id).map(Arc::as_ref), job).into_iter().map(|member| member.node.clone()),
            );
        }
        {
            let tables = office.links.tables();
            nodes
                .iter()
                .filter_map(|node| tables.sessions.get(node))
                .for_each(|session| session.state_changed.notify_one());
        }
        seen = state;
        if states.changed().await.is_err() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use rackem_state::bench::Bench;
    use rackem_state::command::{JobAction, RecordTraining};
    use rackem_state::{Command, Training};

    use super::*;
    use crate::usage::tests::start_on;

    #[test]
    fn a_record_of_steps_wakes_no_node_unless_more_has_changed() {
        let mut bench = Bench::with_racks(&[2]);
        let attempt = start_on(&mut bench, &["r1t01", "r1t02"]);
        let old = bench.job(attempt.job).clone();
        let training = Arc::new(Training::begin(1, bench.now));
        bench.must(Command::RecordTraining(RecordTraining { attempt, training }));
        assert_eq!(concerned(Some(&old), bench.job(attempt.job)).len(), 0);
        bench.control(attempt.job, JobAction::Cancel).unwrap();
        assert_eq!(concerned(Some(&old), bench.job(attempt.job)).len(), 2);
    }
}
