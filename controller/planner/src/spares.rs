//! Which of a gang's nodes are its spares.

use rackem_state::{ChannelId, Job, Member};

use crate::books::Books;
use crate::placement::{Outlook, Request};
use crate::start::member;

impl Books {
    /// The members and the spares, from a gang of the job's next shape.
    pub fn with_spares(&self, job: &Job, gang: Vec<Member>) -> [Vec<Member>; 2] {
        let shape = &job.spec.shape;
        if shape.spares == 0 {
            return [gang, Vec::new()];
        }
        let (members, mut spares) = match job.kept {
            Some(_) => (gang.clone(), self.spares_left(job, &gang).unwrap_or_default()),
            None => gang.chunks(shape.piece() as usize).fold(
                (Vec::new(), Vec::new()),
                |(mut members, mut spares), piece| {
                    let mut piece = piece.to_vec();
                    piece.sort_by_key(|member| shape.nodelist.binary_search(&member.node).is_err());
                    spares.extend(piece.split_off(piece.len().saturating_sub(shape.spares as usize)));
                    members.extend(piece);
                    (members, spares)
                },
            ),
        };
        spares.iter_mut().for_each(|spare| spare.channel = ChannelId(0));
        [members, spares]
    }

    /// For a kept gang: the kept nodes that it has no rank for, and then free ones that nobody is waiting for.
    fn spares_left(&self, job: &Job, members: &[Member]) -> Option<Vec<Member>> {
        let (capacity, shape) = (&self.capacity, job.next_shape());
        let (request, seeker) = (Request::new(&shape, capacity).ok()?, self.seeker(job, false));
        let (ranked, present) = (
            capacity.places_of(members.iter().map(|one| &one.node)),
            self.timeline.present(&request, &seeker, |_| true),
        );
        let mut pool = self.kept_nodes(job, &request, &seeker);
        pool.retain(|node| request.need(*node).is_some_and(|need| capacity.spots[*node].node.free().covers(need)));
        let free = present
            .nodes()
            .filter(|node| present.look(*node).available && request.suits(*node) && !pool.contains(node));
        pool.extend(Vec::from_iter(free));
        pool.retain(|node| !ranked.contains(node));
        let mut spares = Vec::new();
        for (segment, piece) in (0..).zip(ranked.chunks(shape.piece() as usize)) {
            let unit_of = |node: usize| request.terrain.unit_of[node].filter(|_| shape.segment.is_some());
            let beside =
                pool.extract_if(.., |node| unit_of(*node) == unit_of(piece[0])).take(job.spec.shape.spares as usize);
            spares
                .extend(beside.filter_map(|node| {
                    member(&request, node, capacity.spots[node].node.free(), segment, ChannelId(0))
                }));
        }
        Some(spares)
    }
}
