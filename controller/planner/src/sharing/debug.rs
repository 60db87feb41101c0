//! Starts debug jobs ahead of all others, and refills their lane.

use rackem_state::Shape;

use super::Sharing;
use super::victims::Field;
use crate::lane::{self, DEBUG_LEASE, DEBUG_NODES};
use crate::placement::Request;
use crate::timeline::Seeker;

/// The largest job, in nodes, that makes way for debug jobs.
const SMALL: usize = 8;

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
        let (books, lane_size) = (&*self.pass.books, self.pass.lane_size);
        books.field(
            |_| true,
            |tenant| {
                // One that only fits by using the lane would be back on it at once.
                (tenant.nodes.len() <= SMALL && tenant.nodes.len() + lane_size <= books.capacity.in_service)
                    .then(|| self.price(tenant))
            },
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
