//! Serves the teams in order of their standing, and then the jobs at lease 0.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::{Job, Span};

use super::Sharing;
use super::victims::{Eviction, Field};
use crate::backlog::{Line, NO_TEAM};
use crate::sieve::{Failures, Room};
use crate::tenants::Tenant;
use crate::timeline::Rank;

/// What a preemption is taken to cost its victim: the grace, and getting back to work.
const RESTART: Span = Span::secs(150);
/// A victim of up to this many GPUs, two NVL72 racks, is never too large.
const MODEST: u64 = 144;

/// Whose expired jobs a line may preempt, besides guests.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Reach {
    teams: Vec<usize>,
    /// Those of its own team up to this priority.
    own: Option<(usize, i32)>,
    /// In GPUs. Zero is nobody.
    largest: u64,
}

/// What a team could preempt.
struct Prey {
    teams: Vec<usize>,
    /// Sorted, as are the sizes. Lines with the same victims then have the same reach, and share a search.
    own_priorities: Vec<i32>,
    sizes: Vec<u64>,
}

impl Sharing<'_, '_> {
    /// Goes down the teams, and from the top again after each start.
    pub(super) fn serve_teams(&mut self) {
        let books = &*self.pass.books;
        if self.is_round || self.pace.cannot_start.0 != books.openings {
            self.pace.cannot_start = (books.openings, Failures::new(books));
        }
        if self.is_round || self.pace.cannot_evict.0 != books.backlog.renumberings {
            self.pace.cannot_evict = (books.backlog.renumberings, BTreeMap::new());
        }
        let (mut room, mut done, mut fields) = (Room::of(books), BTreeSet::new(), BTreeMap::new());
        while !self.pass.is_full()
            && (self.is_round || !room.is_empty() || !self.pass.books.backlog.fresh.is_empty())
            && let Some(&team) = self.order.teams.iter().find(|team| !done.contains(*team))
        {
            if self.serve_team(team, &room, &mut fields) {
                self.moved();
                room.shrink(self.pass.books);
                fields.clear();
            } else {
                done.insert(team);
            }
        }
    }

    /// Goes down the team's lines until one starts, preempts or reserves, and returns whether one did.
    fn serve_team(&mut self, team: usize, room: &Room, fields: &mut BTreeMap<Reach, Field>) -> bool {
        let backlog = &self.pass.books.backlog;
        let has_fresh = backlog.fresh.values().any(|own| *own == team);
        let hopeful = backlog.lines((false, team)).iter().enumerate().filter_map(|(place, line)| {
            let may_evict =
                team != NO_TEAM && (self.is_round || (has_fresh && backlog.fresh.contains_key(&line.first.job)));
            let may_start = room.admits(line) && !self.pace.cannot_start.1.has(line);
            (may_start || may_evict).then_some((line.first, place, may_start, may_evict))
        });
        let mut hopeful: Vec<_> = hopeful.collect();
        hopeful.sort_unstable();
        let mut prey = None;
        for (_, place, may_start, may_evict) in hopeful {
            let line = &self.pass.books.backlog.lines((false, team))[place];
            if let Some(head) =
                (may_start && !self.pace.cannot_start.1.has(line)).then(|| self.pass.books.head_of(line)).flatten()
            {
                if self.promise_to_first(team, Some(Rank::of(&head.job))) || self.pass.start(&head.job, false) {
                    return true;
                }
                self.pace.cannot_start.1.add(&head);
            }
            if may_evict {
                let prey = prey.get_or_insert_with(|| self.prey(team));
                if self.evict_for(team, place, prey, fields) {
                    return true;
                }
            }
        }
        (self.is_round || has_fresh) && self.promise_to_first(team, None)
    }

    fn evict_for(&mut self, team: usize, place: usize, prey: &Prey, fields: &mut BTreeMap<Reach, Field>) -> bool {
        let line = &self.pass.books.backlog.lines((false, team))[place];
        // It may still claim nodes that are being left, or it would lose its place in line.
        if line.is_cooling {
            return !self.pass.books.capacity.vacating.is_empty()
                && self.evict_within(Reach::default(), team, place, fields);
        }
        let reach = self.reach(team, line, prey);
        // Guests go first, and among them alone a search is much quicker.
        let guests = Reach { largest: MODEST, ..Reach::default() };
        (reach != guests && line.all_gpus <= MODEST && self.evict_within(guests, team, place, fields))
            || self.evict_within(reach, team, place, fields)
    }

    fn evict_within(&mut self, reach: Reach, team: usize, place: usize, fields: &mut BTreeMap<Reach, Field>) -> bool {
        let books = &*self.pass.books;
        let line = &books.backlog.lines((false, team))[place];
        if self.pace.cannot_evict.1.get(&reach).is_some_and(|failures| failures.has(line))
            || fields.get(&reach).is_some_and(|field| !field.room.admits(line))
        {
            return false;
        }
        let Some(head) = books.head_of(line) else { return false };
        let eviction = (reach.teams.is_empty() && reach.largest > 0)
            .then(|| self.swap_with_a_guest(&head.job))
            .flatten()
            .or_else(|| {
                let field = fields.entry(reach.clone()).or_insert_with(|| self.field_within(&reach));
                field.room.admits(line).then(|| self.search(field, &head.job, false))?
            });
        let has_claimed = self.claim(&head.job, eviction);
        if !has_claimed {
            self.pace.cannot_evict.1.entry(reach).or_insert_with(|| Failures::new(self.pass.books)).add(&head);
        }
        has_claimed
    }

    /// Most preemptions are for small jobs, which can hardly do better than the place of a guest of their own size.
    fn swap_with_a_guest(&self, job: &Job) -> Option<Eviction> {
        let books = Some(&*self.pass.books).filter(|_| job.spec.shape.nodes <= 2)?;
        let (size, seeker) = ((books.capacity.gpus_of(job), job.spec.shape.nodes as usize), books.seeker(job, false));
        let mut guests = books.tenants.guests.iter().rev().filter_map(|job| books.tenants.get(*job));
        let is_open = |node: &usize| !books.timeline.is_barred(*node, &seeker, self.pass.now, |_| true);
        let guest = guests.find(|guest| (guest.gpus, guest.nodes.len()) == size && guest.nodes.iter().all(is_open))?;
        self.search(&Field::new(books, [(guest, 1)].into_iter()), job, false)
    }

    fn prey(&self, team: usize) -> Prey {
        let (books, tenants) = (&*self.pass.books, &self.pass.books.tenants);
        let with_expired = tenants.expired.iter().filter(|(_, jobs)| !jobs.is_empty()).map(|(other, _)| *other);
        let teams: Vec<usize> = with_expired.filter(|other| self.order.outranks(books, team, *other)).collect();
        let own = tenants.expired.get(&team).into_iter().flatten();
        let mut own_priorities: Vec<i32> = own.filter_map(|job| Some(tenants.get(*job)?.rank.priority.0)).collect();
        own_priorities.sort_unstable();
        let large = tenants.largest_expired().take_while(|tenant| tenant.gpus > MODEST);
        let sizes = large.filter(|tenant| tenant.is_guest || tenant.team == team || teams.contains(&tenant.team));
        let mut sizes: Vec<u64> = sizes.map(|tenant| tenant.gpus).collect();
        sizes.reverse();
        Prey { teams, own_priorities, sizes }
    }

    fn reach(&self, team: usize, line: &Line, prey: &Prey) -> Reach {
        // A small job stops a much larger one only once its own wait has cost as much.
        let (gpus, waited) = (line.all_gpus.max(1), self.pass.now.since(line.since));
        let largest = gpus * 2 + gpus.saturating_mul(waited.0) / RESTART.0;
        let lower = prey.own_priorities.partition_point(|priority| *priority < line.first.priority.0);
        Reach {
            teams: prey.teams.clone(),
            own: prey.own_priorities[..lower].last().map(|priority| (team, *priority)),
            largest: prey.sizes.iter().copied().rfind(|size| *size <= largest).unwrap_or(MODEST),
        }
    }

    fn field_within(&self, reach: &Reach) -> Field {
        let is_lower = |tenant: &Tenant| {
            reach.own.is_some_and(|(team, most)| tenant.team == team && tenant.rank.priority.0 <= most)
        };
        let gives_way = |tenant: &Tenant| tenant.is_guest || reach.teams.contains(&tenant.team) || is_lower(tenant);
        self.pass.books.field(
            |team| reach.teams.contains(&team) || reach.own.is_some_and(|(own, _)| own == team),
            |tenant| (tenant.gpus.max(1) <= reach.largest && gives_way(tenant)).then(|| self.order.price(tenant)),
        )
    }

    /// The teams take turns, whatever their standing.
    pub(super) fn serve_guests(&mut self) {
        let (mut room, mut done) = (Room::of(self.pass.books), BTreeSet::new());
        while !self.pass.is_full() && !room.is_empty() {
            let (books, failures) = (&*self.pass.books, &self.pace.cannot_start.1);
            let teams = books.backlog.groups.range((true, 0)..).map(|((_, team), _)| *team);
            let next =
                teams.filter(|team| !done.contains(team)).min_by_key(|team| (*team <= self.pace.last_guest, *team));
            let Some(team) = next else { return };
            match books.head(books.backlog.lines((true, team)), |line| room.admits(line) && !failures.has(line)) {
                None => drop(done.insert(team)),
                Some(head) if self.pass.start(&head.job, false) => {
                    self.pace.last_guest = team;
                    room.shrink(self.pass.books);
                }
                Some(head) => self.pace.cannot_start.1.add(&head),
            }
        }
    }
}
