//! The scheduler's indexes of the state, kept in step with it at a cost that follows what changed.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rackem_state::{Applied, Command, Delta, Job, JobId, State, Time};

use crate::cluster::jobs::{NEVER, TeamId, team_of};
use crate::cluster::{Changes, Owner, Purpose, Running, Snapshot, Timeline, Window};
use crate::fair_share::FairTree;
use crate::placement::{Claimant, Claimants};
use crate::queue::Queue;
use crate::{Tuning, debug_pool, restarts};

/// What has happened since a pass last took the events.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Events {
    pub any: bool,
    /// A job that could not start might now.
    pub opening: bool,
    /// How many nodes have more free.
    pub freed: usize,
    /// What plans were made on has changed: the nodes' arrangement, a booking, or a running job's time limit.
    pub upheaval: bool,
    /// Some node has gone into or out of service.
    pub service: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Cache {
    pub snapshot: Snapshot,
    pub queue: Queue,
    pub running: Running,
    pub claimants: Claimants,
    /// The jobs that keep nodes after a fault, queued or still stopping.
    pub kept: BTreeMap<JobId, Arc<Job>>,
    /// The waiting jobs with `--burn-in`, which are not in `queue`.
    pub burn_ins: BTreeMap<JobId, Arc<Job>>,
    /// The running jobs that have a slice to start, a spare to replace, or a size that can change.
    pub changing: BTreeSet<JobId>,
    pub tree: Arc<FairTree>,
    pub events: Events,
    /// The jobs whose reserved nodes will not be ready in time.
    pub broken: BTreeSet<JobId>,
    /// Jobs over which the scheduler has panicked. It leaves each alone until someone changes what it asks for.
    pub set_aside: imbl::OrdMap<JobId, Arc<rackem_state::JobSpec>>,
    /// The job that is being filed or decided on.
    pub at_hand: Cell<Option<JobId>>,
    /// When it first saw the state. Each leader has a new cache.
    planning_since: Option<Time>,
}

impl Cache {
    pub fn state(&self) -> &State {
        self.snapshot.state()
    }

    pub fn follow(&mut self, state: &State, now: Time, tuning: &Tuning) {
        let changes = self.snapshot.capacity.update(state);
        self.take_in(changes, now, tuning);
    }

    /// Applies commands to its own copy of the state.
    pub fn apply(&mut self, index: u64, now: Time, commands: Vec<Command>, tuning: &Tuning) -> Applied {
        let (applied, changes) = self.snapshot.capacity.apply(index, now, commands);
        self.take_in(changes, now, tuning);
        applied
    }

    fn take_in(&mut self, changes: Changes, now: Time, tuning: &Tuning) {
        self.snapshot.timeline.now = now;
        let delta = &changes.delta;
        if changes.rearranged {
            self.rebuild(delta, tuning);
        } else {
            for (id, was) in &delta.jobs {
                // A group check's gang counts only by its holds. A job may be waiting for one to go.
                if id.is_test() {
                    self.events.opening |= was.is_some();
                    continue;
                }
                let is = self.state().job(*id).cloned();
                let on_nodes = was.as_ref().zip(is.as_ref()).filter(|(_, is)| is.state.has_nodes());
                self.events.upheaval |= on_nodes.is_some_and(|(was, is)| was.spec.time_limit != is.spec.time_limit);
                if self.state().has_caps() {
                    // A job can leave room under a cap without freeing a node, if its nodes are down.
                    let gpus = |job: &Option<Arc<Job>>| job.as_ref().map_or(0, |job| job.gpus_under_caps());
                    self.events.opening |= gpus(&is) < gpus(was);
                }
                self.file_waiting(*id, is.as_ref(), tuning);
                self.file_on_nodes(*id, is.as_ref());
            }
            if delta.is_rebooked {
                self.snapshot.redraw_bookings();
                let unsound = self.snapshot.timeline.reservations().filter(|one| !self.snapshot.is_sound(one));
                self.broken.extend(unsound.map(|one| one.job.id));
            }
        }
        if delta.is_rebooked {
            self.refile_booked_users(tuning);
        }
        for node in &changes.serviced {
            let info = &self.snapshot.capacity.nodes[*node];
            if !info.in_service && !info.is_back_soon() {
                self.broken.extend(self.snapshot.timeline.on(*node).filter_map(|one| Some(one.reservation()?.job.id)));
            }
        }
        let events = &mut self.events;
        events.upheaval |= changes.rearranged || delta.is_rebooked;
        events.service |= changes.rearranged || !changes.serviced.is_empty();
        events.freed += changes.freed;
        events.opening |= changes.freed > 0 || events.service || events.upheaval;
        events.any |= events.opening || !delta.jobs.is_empty();
        self.advance(now, tuning);
    }

    /// The jobs of a user whom a booking names get classes of their own.
    fn refile_booked_users(&mut self, tuning: &Tuning) {
        let state = self.state().clone();
        let users = BTreeSet::from_iter(state.bookings().flat_map(|booking| &booking.users));
        if users.is_empty() {
            return;
        }
        for job in state.queue().filter(|job| users.contains(&job.user)) {
            self.file_waiting(job.id, Some(job), tuning);
        }
    }

    /// Lets leases end and jobs cool.
    pub fn advance(&mut self, now: Time, tuning: &Tuning) {
        self.snapshot.timeline.now = now;
        self.planning_since.get_or_insert(now);
        self.events.any |= self.running.expire(now);
        self.events.any |= self.queue.cool(&self.snapshot.capacity, now, tuning);
    }

    fn rebuild(&mut self, delta: &Delta, tuning: &Tuning) {
        let state = self.state().clone();
        let unfinished = || state.jobs().filter(|job| !job.state.is_finished());
        self.snapshot.timeline = Timeline::new(self.snapshot.capacity.nodes.len(), self.snapshot.now());
        self.snapshot.redraw_bookings();
        (self.running, self.claimants, self.changing) = Default::default();
        if delta.is_reconfigured {
            self.burn_ins.clear();
            (self.tree, self.queue, self.kept) =
                (Arc::new(FairTree::of(state.config())), Queue::default(), BTreeMap::new());
            unfinished().for_each(|job| self.file_waiting(job.id, Some(job), tuning));
        } else {
            delta.jobs.iter().for_each(|(id, _)| self.file_waiting(*id, state.job(*id), tuning));
            self.queue.remeasure(&self.snapshot.capacity);
        }
        let on_nodes = unfinished().filter(|job| job.state.has_nodes() || job.claim.is_some() || job.kept.is_some());
        on_nodes.for_each(|job| self.file_on_nodes(job.id, Some(job)));
    }

    /// The job, unless it is waiting and set aside.
    fn unless_set_aside<'a>(&mut self, id: JobId, job: Option<&'a Arc<Job>>) -> Option<&'a Arc<Job>> {
        let Some(spec) = self.set_aside.get(&id) else { return job };
        match job.filter(|job| job.spec == *spec && !job.state.is_finished()) {
            Some(job) => job.state.has_nodes().then_some(job),
            None => {
                self.set_aside.remove(&id);
                job
            }
        }
    }

    fn file_waiting(&mut self, id: JobId, job: Option<&Arc<Job>>, tuning: &Tuning) {
        self.queue.remove(id);
        self.kept.remove(&id);
        self.burn_ins.remove(&id);
        let Some(job) = self.unless_set_aside(id, job).filter(|job| !job.awaits_checks()) else { return };
        let at_hand = self.at_hand.replace(Some(id));
        if job.kept.is_some() {
            self.kept.insert(id, job.clone());
        } else if job.is_queued() && job.spec.burn_in {
            self.burn_ins.insert(id, job.clone());
        } else if job.is_queued() && job.claim.is_none() {
            self.queue.insert(job, &self.snapshot.capacity, self.snapshot.now(), tuning);
        }
        self.at_hand.set(at_hand);
    }

    fn file_on_nodes(&mut self, id: JobId, job: Option<&Arc<Job>>) {
        let job = self.unless_set_aside(id, job);
        let capacity = &self.snapshot.capacity;
        self.running.update(id, job.map(Arc::as_ref), capacity, debug_pool::size(capacity) > 0);
        match job.and_then(|job| Some((job, job.firm_claim()?))) {
            Some((job, claim)) => {
                // Its victims have been told, so it is not planned anew.
                self.broken.remove(&id);
                self.claimants
                    .insert(id, Claimant { job: job.clone(), nodes: capacity.nodes.ids_of(claim.nodes.iter()) });
            }
            None => _ = self.claimants.remove(&id),
        }
        let is_changing = job.is_some_and(|job| {
            let mut slices = job.active_attempt().into_iter().flat_map(|attempt| &attempt.slices.list);
            let resizes = job.spec.resize.is_some() && job.active_attempt().is_some();
            resizes
                || restarts::lacks_spares(job, self.state())
                || slices.any(|slice| restarts::slices::needs_nodes(slice))
        });
        if is_changing && !self.set_aside.contains_key(&id) {
            self.changing.insert(id);
            self.events.opening = true;
        } else {
            self.changing.remove(&id);
        }
        self.events.opening |= self.snapshot.redraw_job(id, job);
        if self.snapshot.timeline.reservation(id).is_some_and(|own| !self.snapshot.is_sound(own)) {
            self.broken.insert(id);
        }
    }

    /// When a job must let go of the nodes that it keeps.
    pub fn restart_deadline(&self, job: &Job, tuning: &Tuning) -> Option<Time> {
        restarts::deadline(job, self.state(), self.planning_since?, tuning)
    }

    /// Moves the debug pool to the best nodes.
    pub fn draw_pool(&mut self) -> debug_pool::DebugPool {
        let pool = debug_pool::choose(&self.snapshot, &self.running, &[]);
        let timeline = &mut self.snapshot.timeline;
        if timeline.debug_pool() != pool.nodes {
            self.events.opening |= timeline.debug_pool().iter().any(|node| !pool.nodes.contains(node));
            timeline.remove(Owner::DebugPool);
            timeline.put(Window { start: Time(0), end: NEVER, purpose: Purpose::DebugPool, nodes: pool.nodes.clone() });
        }
        pool
    }

    /// For each budget: what its leases have yet to run, with those of its claims and reservations.
    pub fn leased(&self) -> Vec<u64> {
        let (config, now) = (self.state().config(), self.snapshot.now());
        let mut leased = Vec::from_iter((0..config.budgets.len()).map(|team| self.running.leased(TeamId(team), now)));
        let reserved = self.snapshot.timeline.reservations().map(|one| (&one.job, one.team));
        let claimed = self.claimants.values().map(|one| (&one.job, team_of(&one.job, config)));
        for (job, team) in reserved.chain(claimed) {
            let Some((TeamId(team), lease)) = team.zip(job.spec.lease(config)) else { continue };
            let amount = self.snapshot.capacity.gpus_of(&job.spec.shape).saturating_mul(lease.0);
            leased[team] = leased[team].saturating_add(amount);
        }
        leased
    }
}
