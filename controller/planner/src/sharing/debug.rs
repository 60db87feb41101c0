//! Starts debug jobs ahead of all others, and refills their lane.

use rackem_state::Shape;

use super::Sharing;
use super::victims::Field;
use crate::lane::{self, DEBUG_LEASE, DEBUG_NODES, SMALL};
use crate::placement::Request;
use crate::tenants::Tenant;
use crate::timeline::Seeker;

impl Sharing<'_, '_> {
    pub(super) fn serve_debug_jobs(&mut self) {
        let mut is_used = false;
        for job in self.pass.books.debug_jobs(self.pass.lane_size) {
            if self.pass.is_full() {
                return;
            }
            is_used |= self.pass.start(&job, true) || {
                let is_due = self.is_round || self.pace.tried_debug.insert(job.id);
                let eviction = is_due.then(|| self.search(&self.small_fry(), &job, true)).flatten();
                self.claim(&job, eviction) && (self.pass.draw_lane(), true).1
            };
        }
        if is_used {
            self.moved();
        }
        if is_used || self.is_round || self.news.service || !self.pass.commands.is_empty() {
            while self.refill() {}
        }
    }

    /// Small jobs past their leases, whatever their standing.
    fn small_fry(&self) -> Field {
        let books = &*self.pass.books;
        // One that only fits by using the lane would be back on it at once.
        let is_roomy =
            books.capacity.in_service >= SMALL + self.pass.lane_size && books.state().config().partitions.is_empty();
        let leaves_room =
            |tenant: &Tenant| is_roomy || books.state().job(tenant.id.job).is_some_and(|job| !books.crowds_lane(job));
        books.field(
            |_| true,
            |tenant| (tenant.nodes.len() <= SMALL && leaves_room(tenant)).then(|| self.order.price(tenant)),
        )
    }

    /// Makes one more pair of the lane whole.
    fn refill(&mut self) -> bool {
        let books = &*self.pass.books;
        let lane = lane::choose(books, self.pass.lane_size, &[]);
        let shape = Shape { nodes: DEBUG_NODES.min(self.pass.lane_size - lane.sound.len()) as u32, ..Shape::default() };
        let Some(request) = Request::new(&shape, &books.capacity).ok().filter(|_| shape.nodes > 0) else {
            return false;
        };
        let seeker = Seeker { may_use_lane: true, ..Seeker::anyone(DEBUG_LEASE) };
        let eviction = self.small_fry().search(books, &request, &seeker, &lane.sound);
        let Some(eviction) = eviction.filter(|eviction| !eviction.victims.is_empty()) else { return false };
        let has_evicted = self.pass.preempt(Err("debug jobs".into()), &[], &eviction.victims);
        self.pass.draw_lane();
        has_evicted && lane::choose(self.pass.books, self.pass.lane_size, &[]).sound.len() > lane.sound.len()
    }
}
