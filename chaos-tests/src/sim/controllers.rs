//! Replicas of one log, and each leader's planner.

use std::collections::{BTreeMap, VecDeque};

use rackem_lifecycle::Planner;
use rackem_state::command::{Action, Call, Found, Restore};
use rackem_state::{Command, Config, JobId, Part, Refusal, Reply, Role, State, Time, bench};
use rand::RngExt;

use super::nodes::Message;
use super::sessions::Session;
use super::{NODE_TIMEOUT, World, extras, log_reader};
use crate::history::{self, Micros};

const REPLICAS: usize = 3;
/// Cluster time at the start.
const ORIGIN: u64 = 1_800_000_000_000;

type Results = Vec<Result<Reply, Refusal>>;
/// Gets `None` if the outcome is unknown.
type Waiter = Box<dyn FnOnce(&mut World, Option<Results>)>;

#[derive(Default)]
struct Replica {
    state: State,
    /// How much of the log it has applied.
    applied: usize,
    snapshot: (Vec<Part>, usize),
}

/// One leader's term.
pub struct Office {
    replica: usize,
    pub state: State,
    pub planner: Planner,
    /// Cluster time, less the world's.
    pub offset: u64,
    pub sessions: BTreeMap<usize, Session>,
    proposals: VecDeque<(Time, Vec<Command>, Waiter)>,
    is_planning: bool,
    wake: u64,
    pub deposed_at: Option<u64>,
}

pub struct Controllers {
    pub log: Vec<(Time, Vec<Command>)>,
    /// When each entry was committed.
    times: Vec<Micros>,
    replicas: Vec<Replica>,
    pub offices: BTreeMap<usize, Office>,
    term: usize,
    backup: Option<Vec<Part>>,
}

fn rebuild(parts: &[Part]) -> State {
    let mut state = State::default();
    parts.iter().cloned().for_each(|part| state.restore(part));
    state
}

impl Controllers {
    pub fn new(budgets: Option<String>) -> Controllers {
        let policy = format!("[policy]\nnode_timeout = '{NODE_TIMEOUT}'\n{}", crate::workload::POLICY);
        let config = |text: &str| Config::parse(text.as_bytes()).expect("a valid configuration");
        let found = Found { config: config(&policy), ..bench::found() };
        let caller = bench::caller("operator", Role::Operator);
        let whole = config(&(crate::workload::health() + &policy + &budgets.unwrap_or_default()));
        let configure = Command::Call(Call { caller, request: None, action: Action::Configure(whole) });
        Controllers {
            log: vec![(Time(ORIGIN), vec![Command::Found(found), configure])],
            times: vec![0],
            replicas: (0..REPLICAS).map(|_| Replica::default()).collect(),
            offices: BTreeMap::new(),
            term: 0,
            backup: None,
        }
    }

    fn leader(&self) -> Option<&Office> {
        self.offices.get(&self.term).filter(|office| office.deposed_at.is_none())
    }

    pub fn leader_state(&self) -> Option<&State> {
        self.leader().map(|office| &office.state)
    }

    /// The terms whose leaders still take nodes, the deposed among them.
    pub fn terms(&self) -> Vec<usize> {
        self.offices.keys().copied().collect()
    }

    /// Gives the last entry's results.
    fn catch_up(&mut self, replica: usize) -> Results {
        let Replica { state, applied, .. } = &mut self.replicas[replica];
        let entries = &self.log[std::mem::replace(applied, self.log.len())..];
        entries
            .iter()
            .fold(Vec::new(), |_, (at, commands)| state.apply(state.index() + 1, *at, commands.clone()).results)
    }
}

impl World {
    pub(super) fn office(&mut self, term: usize) -> Option<&mut Office> {
        self.controllers.offices.get_mut(&term)
    }

    fn commit(&mut self, at: Time, commands: Vec<Command>) {
        let now = self.micros();
        self.history.grants.extend(commands.iter().filter_map(|command| log_reader::grant(command, now)));
        self.controllers.log.push((at, commands));
        self.controllers.times.push(self.micros());
    }

    /// Notes what the log's entries from `first` on did to running jobs.
    pub(super) fn read_log(&mut self, first: usize) {
        let Controllers { log, times, .. } = &self.controllers;
        let may_preempt = |command: &Command| {
            matches!(command, Command::Preempt(_) | Command::ChangeSlice(_) | Command::ResizeGang(_))
        };
        if self.workload.plans.iter().any(|plan| plan.resize.is_some()) {
            extras::read(log, times, first, &mut self.history);
        }
        if log.iter().flat_map(|(_, commands)| commands).any(|command| log_reader::repair_stop(command).is_some()) {
            self.history.moves.extend(log_reader::moves(log, times, first));
        }
        if log.iter().flat_map(|(_, commands)| commands).any(may_preempt) {
            self.history.preemptions.extend(log_reader::preemptions(log, times, first));
        }
    }

    pub(super) fn elect(&mut self) {
        let replica = self.random.random_range(..REPLICAS);
        self.controllers.catch_up(replica);
        let state = self.controllers.replicas[replica].state.clone();
        // A majority's clocks may be behind, in which case time goes on from the log's, or a little ahead.
        let wall = if self.one_in(4) { 0 } else { ORIGIN + self.now + self.random.random_range(0..2_000) };
        let now = state.now().max(Time(wall));
        let (sessions, proposals) = Default::default();
        let planner = Planner::new(now);
        let offset = now.0 - self.now;
        let office = Office {
            replica,
            state,
            planner,
            offset,
            sessions,
            proposals,
            is_planning: false,
            wake: 0,
            deposed_at: None,
        };
        self.controllers.term += 1;
        self.controllers.offices.insert(self.controllers.term, office);
        self.history.leaders.push((self.micros(), format!("c{}", replica + 1)));
        self.plan(self.controllers.term);
    }

    /// The leader loses its quorum, and goes on talking to nodes for `linger_ms`. Gives its replica.
    pub(super) fn depose(&mut self, linger_ms: u64) -> Option<usize> {
        let (term, now) = (self.controllers.term, self.now);
        let office = self.office(term).filter(|office| office.deposed_at.is_none())?;
        office.deposed_at = Some(now);
        let (replica, proposals) = (office.replica, std::mem::take(&mut office.proposals));
        let committed = self.random.random_range(..=proposals.len());
        for (i, (at, commands, waiter)) in proposals.into_iter().enumerate() {
            if i < committed {
                self.commit(at, commands);
            }
            waiter(self, None);
        }
        self.after(linger_ms, move |world| {
            for (node, session) in
                world.controllers.offices.remove(&term).into_iter().flat_map(|office| office.sessions)
            {
                // A leader that hangs closes nothing.
                if !world.one_in(3) {
                    world.tell(node, (term, session.stream), &session.boot_id, Message::Closed);
                }
            }
        });
        Some(replica)
    }

    pub(super) fn take_snapshot(&mut self, replica: usize) {
        self.controllers.catch_up(replica);
        let Replica { state, applied, snapshot } = &mut self.controllers.replicas[replica];
        *snapshot = (state.parts().collect(), *applied);
    }

    /// From its own snapshot, or from one that a peer sends.
    pub(super) fn restart_replica(&mut self, replica: usize) {
        let from = self.random.random_range(..REPLICAS);
        let (parts, applied) = &self.controllers.replicas[from].snapshot;
        let (state, applied) = (rebuild(parts), *applied);
        (self.controllers.replicas[replica].state, self.controllers.replicas[replica].applied) = (state, applied);
    }

    pub(super) fn compare_replicas(&mut self) {
        for replica in 0..REPLICAS {
            self.controllers.catch_up(replica);
            let state = &self.controllers.replicas[replica].state;
            let (name, epoch) = (format!("c{}", replica + 1), state.cluster().map_or(0, |cluster| cluster.epoch));
            self.history.replicas.push(history::Replica {
                name,
                epoch,
                applied: state.index(),
                hash: state.hash().to_string(),
            });
        }
    }

    pub(super) fn take_backup(&mut self) {
        self.history.backup = Some(self.micros());
        self.controllers.catch_up(0);
        self.controllers.backup = Some(self.controllers.replicas[0].state.parts().collect());
    }

    /// There must be no leader.
    pub(super) fn restore_backup(&mut self) {
        let Some(parts) = self.controllers.backup.take() else { return };
        let state = rebuild(&parts);
        let applied = state.index() as usize;
        self.read_log(applied);
        self.controllers.log.truncate(applied);
        self.controllers.times.truncate(applied);
        let restore = Restore { epoch: 2, last_job: JobId(state.last_job().0 + 1_000), skipped_attempts: 100 };
        self.commit(state.now(), vec![Command::Restore(restore)]);
        self.controllers.replicas.fill_with(|| Replica {
            state: state.clone(),
            applied,
            snapshot: (parts.clone(), applied),
        });
    }

    fn propose(&mut self, commands: Vec<Command>, waiter: Waiter) {
        let (term, now) = (self.controllers.term, self.now);
        let Some(office) = self.office(term).filter(|office| office.deposed_at.is_none()) else {
            return waiter(self, None);
        };
        office.proposals.push_back((Time(office.offset + now), commands, waiter));
        let slow = self.one_in(40);
        self.within(if slow { 100..600 } else { 1..8 }, move |world| {
            let Some(office) = world.office(term) else { return };
            let (replica, Some((at, commands, waiter))) = (office.replica, office.proposals.pop_front()) else {
                return;
            };
            world.commit(at, commands);
            let results = world.controllers.catch_up(replica);
            let state = world.controllers.replicas[replica].state.clone();
            world.office(term).into_iter().for_each(|office| office.state = state.clone());
            (0..world.nodes.len()).for_each(|node| world.send_desired(term, node));
            // A proposer may have stopped waiting.
            let results = Some(results).filter(|_| !world.one_in(50));
            waiter(world, results);
            world.plan(term);
        });
    }

    pub(super) fn propose_call(
        &mut self,
        command: Command,
        waiter: impl FnOnce(&mut World, Option<Result<Reply, Refusal>>) + 'static,
    ) {
        self.propose(vec![command], Box::new(|world, results| waiter(world, results.and_then(|mut all| all.pop()))));
    }

    pub(super) fn plan(&mut self, term: usize) {
        let now = self.now;
        let Some(office) = self.office(term).filter(|office| !office.is_planning && office.deposed_at.is_none()) else {
            return;
        };
        let commands = office.planner.plan(&office.state, Time(office.offset + now));
        assert_eq!(office.planner.take_faults(), [], "the scheduler has a bug");
        if commands.is_empty() {
            let wake = office.planner.next_wake().0.saturating_sub(office.offset).max(now + 1);
            if office.wake <= now || wake < office.wake {
                office.wake = wake;
                self.after(wake - now, move |world| world.plan(term));
            }
            return;
        }
        office.is_planning = true;
        let done = move |world: &mut World, is_known: bool| {
            let Some(office) = world.office(term) else { return };
            office.is_planning = false;
            if !is_known {
                office.planner.doubt();
            }
        };
        // The log may refuse a write, as it does while the leader's lease has lapsed.
        if self.one_in(60) {
            return self.after(50, move |world| {
                done(world, false);
                world.plan(term);
            });
        }
        self.propose(commands, Box::new(move |world, results| done(world, results.is_some())));
    }
}
