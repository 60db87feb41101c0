//! Goes down one group's jobs in rank order, passing over those that an earlier failure has ruled out.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Bound::{Excluded, Included};
use std::sync::Arc;

use rackem_state::{Job, Span};

use super::class::JobClass;
use super::index::{ClassId, Queue};
use crate::cluster::jobs::Rank;

/// A place in one class.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Cursor {
    rank: Rank,
    pub class: ClassId,
    /// Longer jobs of the class are known to fail.
    longest: Span,
}

/// The longest job of a class, from a rank on, that is worth trying. `None` if none is.
pub(crate) trait Hope: FnMut(ClassId, &JobClass, Rank) -> Option<Span> {}

impl<F: FnMut(ClassId, &JobClass, Rank) -> Option<Span>> Hope for F {}

#[derive(Debug, Default)]
pub(crate) struct Walk(BinaryHeap<Reverse<Cursor>>);

impl Walk {
    pub fn over<'a>(classes: impl Iterator<Item = (ClassId, &'a JobClass)>, hope: &mut impl Hope) -> Walk {
        let cursors = classes.filter_map(|(id, class)| {
            let longest = hope(id, class, class.first).filter(|longest| class.shortest <= *longest)?;
            Some(Reverse(Cursor { rank: class.first, class: id, longest }))
        });
        Walk(cursors.collect())
    }

    /// The class stays out of the walk until it is [resumed](Walk::resume).
    pub fn next(&mut self, queue: &Queue, hope: &mut impl Hope) -> Option<(Cursor, Arc<Job>)> {
        while let Some(Reverse(cursor)) = self.0.pop() {
            let Some(class) = queue.class(cursor.class) else { continue };
            let Some(longest) = hope(cursor.class, class, cursor.rank).map(|own| own.min(cursor.longest)) else {
                continue;
            };
            match class.next_within(Included(cursor.rank), longest) {
                Some((rank, entry)) if rank == cursor.rank => {
                    return Some((Cursor { longest, ..cursor }, entry.job.clone()));
                }
                Some((rank, _)) => self.0.push(Reverse(Cursor { rank, longest, ..cursor })),
                None => {}
            }
        }
        None
    }

    /// Goes on with the class's later jobs that are no longer than `longest`.
    pub fn resume(&mut self, queue: &Queue, cursor: Cursor, longest: Span) {
        let longest = longest.min(cursor.longest);
        let next = queue.class(cursor.class).and_then(|class| class.next_within(Excluded(cursor.rank), longest));
        self.0.extend(next.map(|(rank, _)| Reverse(Cursor { rank, longest, ..cursor })));
    }
}
