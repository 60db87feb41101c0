//! One pass over the queue. Each decision goes through the real `apply`, so the next one meets
//! exactly what it will meet in the log.

use std::collections::BTreeSet;
use std::sync::Arc;

use rackem_state::command::{Allocate, Preempt, Reserve};
use rackem_state::{Command, Job, JobId, Member, State, Time};

use crate::books::Books;
use crate::lane;
use crate::placement::Request;
use crate::start::{equip, start_now};
use crate::timeline::{Owner, Seeker, longest_notice};

/// Bound one log entry, and the time until the planner next listens.
const NODES_PER_PLAN: usize = 4_096;
const COMMANDS_PER_PLAN: usize = 512;

pub(crate) struct Pass<'a> {
    pub books: &'a mut Books,
    pub now: Time,
    pub commands: Vec<Command>,
    /// How many nodes the debug lane is to have.
    pub lane_size: usize,
    state: &'a mut State,
    nodes_given: usize,
    lane_drawn: u64,
}

impl<'a> Pass<'a> {
    pub fn new(books: &'a mut Books, state: &'a mut State, now: Time, lane_size: usize) -> Pass<'a> {
        Pass { books, now, commands: Vec::new(), lane_size, state, nodes_given: 0, lane_drawn: 0 }
    }

    pub fn is_full(&self) -> bool {
        self.commands.len() >= COMMANDS_PER_PLAN || self.nodes_given >= NODES_PER_PLAN
    }

    /// Returns whether it took effect.
    pub fn issue(&mut self, command: Command) -> bool {
        let results = self.state.apply(self.state.index(), self.now, [command.clone()]).results;
        let took_effect = results.iter().all(Result::is_ok);
        if took_effect {
            if let Command::Allocate(Allocate { attempt, .. }) = &command {
                self.books.reservations.remove(&attempt.job);
            }
            self.commands.push(command);
            self.books.follow(self.state, self.now);
        }
        took_effect
    }

    /// `gang` is of the job's next shape.
    pub fn allocate(&mut self, job: &Job, gang: Vec<Member>) -> bool {
        self.nodes_given += gang.len();
        let [members, spares] = self.books.with_spares(job, gang).map(Arc::new);
        self.issue(Command::Allocate(Allocate { attempt: job.next_attempt(), members, spares }))
    }

    pub fn draw_lane(&mut self) {
        self.lane_drawn = self.books.drawings;
        let lane = lane::choose(self.books, self.lane_size, &[]).nodes;
        self.books.openings += u64::from(self.books.timeline.lane.iter().any(|node| !lane.contains(node)));
        self.books.timeline.lane = lane;
    }

    /// A new reservation may need the lane's nodes.
    pub fn check_lane(&mut self) {
        if self.lane_drawn != self.books.drawings {
            self.draw_lane();
        }
    }

    /// Starts the job if it fits on free nodes and delays nobody.
    pub fn start(&mut self, job: &Job, is_debug: bool) -> bool {
        let Some(members) = self.books.gang(job, is_debug, self.lane_size) else { return false };
        let lane = Vec::from_iter(self.books.timeline.lane.iter().map(|node| self.books.capacity.name_of(*node)));
        let is_on_lane = members.iter().any(|member| lane.contains(&&member.node));
        let started = self.allocate(job, members);
        if is_on_lane {
            self.draw_lane();
        }
        started
    }

    /// Stops the victims. With a claimant, the nodes are its own from then on.
    pub fn preempt(&mut self, claimant: Result<&Job, String>, nodes: &[usize], victims: &[JobId]) -> bool {
        if claimant.as_ref().is_ok_and(|job| self.books.short_of_channels(&job.next_shape(), nodes, victims).is_some())
        {
            return false;
        }
        let victims = victims.iter().filter_map(|job| Some(self.books.tenants.get(*job)?.id)).collect();
        self.nodes_given += nodes.len();
        let (claimant, nodes, by) = match claimant {
            Ok(job) => {
                let account = job.spec.account.as_ref().map(|account| format!(", {account}")).unwrap_or_default();
                (Some(job.next_attempt()), self.books.names(nodes), format!("job {} ({}{account})", job.id, job.user))
            }
            Err(purpose) => (None, Arc::default(), purpose),
        };
        self.issue(Command::Preempt(Preempt { claimant, nodes, victims, by }))
    }

    pub fn drop_claim(&mut self, job: &Job) -> bool {
        self.issue(Command::Reserve(Reserve { attempt: job.next_attempt(), claim: None, promised: None }))
    }

    /// Starts the jobs whose victims have left. Gives those whose claims can no longer be met,
    /// but for kept gangs, which only lose the claim.
    pub fn start_claimants(&mut self) -> Vec<Arc<Job>> {
        let firm: Vec<_> = self.books.claimants().filter(|(_, claim)| claim.firm).map(|(job, _)| job.clone()).collect();
        let mut broken = Vec::new();
        for job in firm {
            match self.claimed_gang(&job) {
                Ok(None) => {}
                Ok(Some(members)) => broken.extend((!self.allocate(&job, members)).then_some(job)),
                Err(()) => broken.push(job),
            }
        }
        broken.retain(|job| job.kept.is_none() || (self.drop_claim(job), false).1);
        broken
    }

    fn claimed_gang(&self, job: &Job) -> Result<Option<Vec<Member>>, ()> {
        let Books { capacity, timeline, .. } = &*self.books;
        let shape = job.next_shape();
        let (request, [nodes, _]) = (Request::new(&shape, capacity).map_err(drop)?, self.books.claimed(job.id));
        let (state, seeker, mut is_ready) = (capacity.state(), Seeker::of(job, capacity.state()), true);
        for node in nodes {
            let (spot, need) =
                (&capacity.spots[*node], request.need(*node).filter(|_| request.suits(*node)).ok_or(())?);
            let is_free = spot.node.free().covers(need);
            // A node that is only silent will soon have answered or be down.
            if !spot.node.is_healthy() || (!is_free && !state.has_room(&spot.node, job.id, need, |_| false)) {
                return Err(());
            }
            for window in timeline.conflicts(*node, &seeker, self.now) {
                match window.owner {
                    Owner::Exclusive(other) if self.books.is_leaving(other) => is_ready = false,
                    Owner::Exclusive(_) => return Err(()),
                    _ => {}
                }
            }
            is_ready &= is_free && spot.in_service;
        }
        if job.spec.shape.exclusive {
            let units = BTreeSet::from_iter(nodes.iter().filter_map(|node| request.terrain.unit_of[*node]));
            let others = units
                .iter()
                .flat_map(|unit| &request.terrain.units[*unit].all_nodes)
                .map(|node| &capacity.spots[*node].node);
            for hold in others.filter(|node| node.liveness != rackem_state::Liveness::Down).flat_map(|node| &node.holds)
            {
                hold.stopped_at.and(state.live_job(hold.attempt)).ok_or(())?;
                is_ready = false;
            }
        }
        let Some(members) = is_ready.then(|| equip(&request, nodes, |spot| spot.node.free())) else { return Ok(None) };
        // Others may have had its channels first, on their way out.
        let may_wait = job
            .claim
            .as_ref()
            .is_some_and(|claim| self.now < claim.due + longest_notice(state.policy()) + state.policy().start_timeout);
        members.map(Some).or(if may_wait { Ok(None) } else { Err(()) })
    }
}

impl Books {
    /// The job's gang, if it could start now.
    pub fn gang(&self, job: &Job, is_debug: bool, lane_size: usize) -> Option<Vec<Member>> {
        let request = Request::new(job.shape(), &self.capacity).ok()?;
        let seeker = self.seeker(job, is_debug);
        start_now(self, &self.timeline, &request, &seeker).ok().or_else(|| {
            // The lane may be in the way only because of where it lies.
            let can_move = self.capacity.open.len() >= job.spec.shape.nodes as usize + self.timeline.lane.len();
            let seeker = Seeker {
                may_use_lane: true,
                ..Some(seeker).filter(|seeker| can_move && !seeker.may_use_lane && !self.timeline.lane.is_empty())?
            };
            let members = start_now(self, &self.timeline, &request, &seeker).ok()?;
            let mut taken: Vec<_> = members.iter().filter_map(|member| self.capacity.place_of(&member.node)).collect();
            taken.sort_unstable();
            (lane::choose(self, lane_size, &taken).worth >= lane::choose(self, lane_size, &[]).worth).then_some(members)
        })
    }

    pub fn seeker<'a>(&self, job: &'a Job, is_debug: bool) -> Seeker<'a> {
        Seeker { may_use_lane: is_debug || self.needs_lane(job), ..Seeker::of(job, self.state()) }
    }
}
