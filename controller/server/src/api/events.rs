//! Streaming the events. A follower has no queue: it is a position in the rows, read as fast as it takes them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use prost::Message;
use rackem_proto::api as pb;
use rackem_proto::store::Shelf;
use rackem_proto::store::journal_line::Item;
use rackem_state::{Caller, Digest, Time};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::filter::Filter;
use super::{Answers, Context, views};
use crate::controller::Controller;
use crate::layers::authenticate;
use rackem_store::journal::Kind;
use rackem_store::{Line, Position};

const FOLLOWERS: usize = 256;
const FOLLOWERS_PER_USER: usize = 32;
const PAGE_BYTES: usize = 128 << 10;
const PAGE_SCAN: usize = 10_000;
/// Between looks at the rows, so that a busy log does not wake every follower for every entry.
const PAUSE: Duration = Duration::from_millis(50);

/// How many streams each user has open.
#[derive(Default)]
pub struct Followers(watch::Sender<BTreeMap<String, usize>>);

struct Seat(watch::Sender<BTreeMap<String, usize>>, String);

impl Followers {
    fn admit(&self, user: &str) -> Result<Seat, Status> {
        let is_admitted = self.0.send_if_modified(|open| {
            let has_room = open.values().sum::<usize>() < FOLLOWERS && open.get(user) < Some(&FOLLOWERS_PER_USER);
            has_room.then(|| *open.entry(user.into()).or_default() += 1).is_some()
        });
        is_admitted.then(|| Seat(self.0.clone(), user.into())).ok_or_else(|| {
            Status::resource_exhausted(format!(
                "a user can follow the events {FOLLOWERS_PER_USER} times at once, and all users {FOLLOWERS} times"
            ))
        })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.send_modify(|open| match open.get_mut(&self.1) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(open.remove(&self.1)),
        });
    }
}

struct Follower {
    controller: Arc<Controller>,
    caller: Caller,
    filter: Filter,
    client: mpsc::Sender<Result<pb::WatchEventsResponse, Status>>,
    token: Digest,
}

pub async fn watch(
    context: Context,
    request: pb::WatchEventsRequest,
) -> Result<Answers<pb::WatchEventsResponse>, Status> {
    // The stream would outlast the pass.
    if request.follow {
        context.refuse_pass()?;
    }
    let token = context.token.ok_or_else(|| Status::permission_denied(authenticate::OF_A_JOB))?;
    let (office, state) = (context.controller.office()?, context.controller.confirmed().await?);
    let filter = Filter::new(&state, (&request.user, request.job_id, &request.nodes), (&request.kinds, Kind::WORDS))?;
    let filter = filter.of_task(request.task_index)?;
    let end = Position::end_of(&state);
    let after = (!request.after.is_empty()).then(|| {
        let cursor = request.after.parse().ok().filter(|cursor| *cursor <= end);
        cursor.ok_or_else(|| Status::invalid_argument("the cursor is not one that this cluster gave out"))
    });
    let (after, seat) = (after.transpose()?, office.followers.admit(&context.caller.user)?);
    let (since, last, follow) = (request.since.map(views::time), request.last, request.follow);

    let (client, stream) = mpsc::channel(1);
    let Context { controller, caller, .. } = context;
    let follower = Arc::new(Follower { controller, caller, filter, client: client.clone(), token });
    let run = async move {
        let _seat = seat;
        let start = follower.blocking(move |own| after.unwrap_or_else(|| own.start(end, since, last))).await?;
        follower.send_from(start, end, follow).await
    };
    tokio::spawn(async move {
        let result = tokio::select! {
            result = run => result,
            () = office.closed.cancelled() => Err(Status::unavailable("the leader changed")),
            () = client.closed() => Ok(()),
        };
        if let Err(status) = result {
            let _ = client.send(Err(status)).await;
        }
    });
    Ok(ReceiverStream::new(stream).boxed())
}

impl Follower {
    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Follower) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let own = self.clone();
        tokio::task::spawn_blocking(move || work(&own)).await.map_err(|error| Status::internal(error.to_string()))
    }

    /// The position of the newest line that is not asked for.
    fn start(&self, end: Position, since: Option<Time>, last: Option<u32>) -> Position {
        let mut wanted = last.map_or(u64::MAX, u64::from);
        for Line { position, at, item } in self.controller.rows.lines_before(Shelf::Events, end) {
            if wanted == 0 || Some(at) < since || self.client.is_closed() {
                return position;
            }
            match item {
                Some(Item::Event(event)) => wanted -= u64::from(self.filter.takes_event(&event)),
                // Only one who asks from a time has missed anything.
                None if since.is_none() => return position,
                _ => {}
            }
        }
        Position::default()
    }

    fn readable(&self, event: pb::Event) -> pb::Event {
        if self.caller.is_operator() {
            event
        } else if self.caller.acts_for(event.user()) {
            views::public::own_event(event)
        } else {
            views::public::event(event)
        }
    }

    /// The next events, the position of the last line looked at, and whether that is all up to `end`.
    fn page(&self, mut cursor: Position, end: Position) -> (Vec<pb::Event>, Position, bool) {
        let (mut events, mut bytes) = (Vec::new(), 0);
        let lines = self.controller.rows.lines_after(Shelf::Events, cursor, end);
        for (scanned, Line { position, at, item }) in (1..).zip(lines) {
            cursor = position;
            let event = match item {
                Some(Item::Event(event)) => self.filter.takes_event(&event).then(|| self.readable(event)),
                Some(Item::Entry(_)) => None,
                None => {
                    let detail = "events up to this time are no longer kept, and some may have been missed".into();
                    Some(pb::Event { kind: rackem_proto::GAP.into(), detail, ..Default::default() })
                }
            };
            if let Some(event) = event {
                bytes += event.encoded_len();
                events.push(pb::Event { cursor: position.to_string(), at: Some(views::timestamp(at)), ..event });
            }
            if bytes >= PAGE_BYTES || scanned >= PAGE_SCAN {
                return (events, cursor, false);
            }
        }
        (events, cursor, true)
    }

    async fn send_from(self: &Arc<Self>, start: Position, mut end: Position, follow: bool) -> Result<(), Status> {
        let (mut states, mut sent) = (self.controller.states.clone(), None);
        loop {
            let (events, cursor, is_all) = self.blocking(move |own| own.page(sent.unwrap_or(start), end)).await?;
            if sent.replace(cursor) != Some(cursor) {
                // A stream may outlast its token.
                authenticate::stored(&self.controller, self.token, false).await?;
                let _ = self.client.send(Ok(pb::WatchEventsResponse { events, cursor: cursor.to_string() })).await;
            }
            if is_all && !follow {
                return Ok(());
            }
            if is_all {
                tokio::time::sleep(PAUSE).await;
                let next = states.wait_for(|state| Position::end_of(state) > end).await;
                end = Position::end_of(&*next.map_err(|_| Status::unavailable("the controller is stopping"))?);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seats_are_bounded_and_come_back() {
        let followers = Followers::default();
        let fill = |user: usize| Vec::from_iter(std::iter::from_fn(|| followers.admit(&user.to_string()).ok()));
        let mut seats = Vec::from_iter((0..20).map(fill));
        assert_eq!((seats[0].len(), seats.iter().flatten().count()), (FOLLOWERS_PER_USER, FOLLOWERS));
        seats[0].pop();
        assert_eq!((fill(1).len(), fill(19).len()), (0, 1));
        seats.clear();
        assert!(followers.0.borrow().is_empty());
    }
}
