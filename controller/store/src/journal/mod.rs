//! The journal: the audit trail and the events, both made from each log entry as it is applied.
//!
//! Every replica makes the same lines and numbers them alike, so a reader can carry on at any of
//! them. Nothing here is state: the lines go to rows, which `apply` never reads.

mod audit;
mod events;
#[cfg(test)]
mod tests;
mod words;

use rackem_proto::store::journal_line::Item;
use rackem_proto::store::{JournalLine, JournalRow, Shelf};
use rackem_state::{Applied, Command, Policy, Span, State, Time};
pub use words::{Deed, Kind};

use crate::raft::Membership;

/// A row for each log entry would be very large at times, and one for each line would slow submissions.
const LINES_PER_ROW: usize = 64;
const CHANGES_KEPT: Span = Span::days(400);
const EVENTS_KEPT: Span = Span::days(7);

/// The time of the oldest line that the shelf must keep.
pub fn horizon(shelf: Shelf, policy: &Policy, now: Time) -> Time {
    let kept = match shelf {
        // No setting shortens this, so nobody can erase what they did by changing one.
        Shelf::Changes | Shelf::Unspecified => CHANGES_KEPT,
        Shelf::OwnJobs => policy.history,
        Shelf::Events => policy.history.min(EVENTS_KEPT),
    };
    Time(now.0.saturating_sub(kept.0))
}

/// Applies a log entry, and gives its rows too. `members` are those before and after, if it changes them.
pub fn apply(
    state: &mut State,
    (index, at, commands): (u64, Time, Vec<Command>),
    members: Option<(&Membership, &Membership)>,
) -> (Applied, Vec<JournalRow>) {
    let (earlier, mut auditor) = (state.clone(), audit::Auditor::default());
    let mut events = events::announced(&commands, members);
    let applied = state.apply_observed(&mut auditor, index, at, commands);
    let Some(cluster) = state.cluster().filter(|_| state.at_level(2)) else { return (applied, Vec::new()) };
    events::between(&earlier, state, &applied.effects, &mut events);

    let mut rows = Vec::<JournalRow>::new();
    let mut shelve = |shelf: Shelf, number, item| {
        let line = JournalLine { number, item: Some(item) };
        match rows.iter_mut().rfind(|row| row.shelf() == shelf).filter(|row| row.lines.len() < LINES_PER_ROW) {
            Some(row) => row.lines.push(line),
            None => rows.push(JournalRow {
                shelf: shelf.into(),
                epoch: cluster.epoch,
                index,
                at: state.now().0,
                lines: vec![line],
            }),
        }
    };
    for (number, entry) in (1..).zip(auditor.entries) {
        let shelf = if entry.owner.as_ref() == Some(&entry.user) { Shelf::OwnJobs } else { Shelf::Changes };
        shelve(shelf, number, Item::Entry(entry));
    }
    (1..).zip(events).for_each(|(number, event)| shelve(Shelf::Events, number, Item::Event(event)));
    (applied, rows)
}
