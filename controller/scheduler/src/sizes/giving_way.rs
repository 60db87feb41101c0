//! Which extras must leave, and how a start disturbs the fewest.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::{AttemptId, Hold, Job, Place, Resize, Span, State, Time};

use crate::caps;
use crate::cluster::jobs::longest_extra_notice;
use crate::cluster::{Candidate, NodeId, Purpose, Snapshot, Unit, Window};
use crate::placement::{FreeNow, NodeOffer, Only, Outlook, Placement, Price, Request, Role};

/// What must leave now, and when more may have to.
#[derive(Debug, Default)]
pub(crate) struct Yields {
    /// The places whose nodes are needed, and in words by whom.
    pub places: BTreeMap<(AttemptId, Place), String>,
    pub next: Option<Time>,
}

fn extras(node: NodeId, snapshot: &Snapshot) -> impl Iterator<Item = (&Hold, &Job)> {
    let holds = snapshot.capacity.nodes[node].node.holds.iter().filter(|hold| hold.extra && hold.stopped_at.is_none());
    holds.filter_map(|hold| Some((hold, &**snapshot.state().holder(hold)?)))
}

fn for_whom(window: &Window, state: &State) -> String {
    match &window.purpose {
        Purpose::Booking(booking) => format!("reservation {}", booking.id),
        Purpose::DebugPool => "debug jobs".into(),
        Purpose::Reservation(_) | Purpose::Exclusive(_) => {
            window.job().and_then(|id| state.job(id)).map(|job| job.as_claimant()).unwrap_or_default()
        }
    }
}

/// An extra leaves a node that is claimed or drained, and has left one that is set aside by the time that is needed.
pub(crate) fn yields(snapshot: &Snapshot) -> Yields {
    let (state, now, mut yields) = (snapshot.state(), snapshot.now(), Yields::default());
    for id in snapshot.capacity.borrowed() {
        let info = &snapshot.capacity.nodes[id];
        if info.in_service && !info.is_claimed && snapshot.timeline.on(id).next().is_none() {
            continue;
        }
        for (hold, job) in extras(id, snapshot) {
            let (node, notice) = (&info.node, job.notice(state.policy()));
            let candidate = Candidate::owned_like(job, notice);
            let windows = snapshot.timeline.on(id).filter(|window| now < snapshot.timeline.end_of(window));
            let leaves_at =
                |window| Some((Time(Window::closes_for(window, &candidate)?.0.saturating_sub(notice.0)), window));
            let first = windows.filter_map(leaves_at).min_by_key(|(time, _)| *time);
            let claimant = state.claimants(&node.name).iter().find_map(|id| state.job(*id));
            let by = match (claimant, first) {
                (Some(claimant), _) if claimant.id == job.id => "its own job, which had lost a node".into(),
                (Some(claimant), _) => claimant.as_claimant(),
                _ if node.repair.is_some() => format!("the repair of {}", node.name),
                _ if node.drain.is_some() => format!("the drain of {}", node.name),
                (None, Some((time, window))) if time <= now => for_whom(window, state),
                (None, later) => {
                    yields.next = yields.next.into_iter().chain(later.map(|(time, _)| time)).min();
                    continue;
                }
            };
            yields.places.insert((hold.attempt, hold.place()), by);
        }
    }
    yields
}

impl Yields {
    /// Adds the extras that must leave for the claimant to start within its caps.
    pub fn make_room_under_caps(&mut self, claimant: &Job, snapshot: &Snapshot) {
        for cap in caps::filled_by_extras(claimant, &snapshot.capacity) {
            let all = snapshot.capacity.borrowed().flat_map(|node| extras(node, snapshot));
            let mut staying = Vec::from_iter(all.filter(|(hold, job)| {
                !job.id.is_test() && cap.scope.covers(job) && !self.places.contains_key(&(hold.attempt, hold.place()))
            }));
            // The last goes first: the top of the newest job that can shrink without a restart.
            staying.sort_by_key(|(hold, job)| (job.spec.resize == Some(Resize::Live), hold.attempt, hold.place()));
            let mut left = cap.room().saturating_sub(caps::least_gpus(&claimant.spec.shape, &snapshot.capacity));
            let mut is_full = false;
            for (hold, _) in staying {
                let gpus = u64::from(hold.resources.gpus.count());
                is_full |= gpus > left;
                if !is_full {
                    left -= gpus;
                } else if gpus > 0 {
                    self.places.insert((hold.attempt, hold.place()), claimant.as_claimant());
                }
            }
        }
    }
}

/// What it costs to clear the node. A lower extra costs more, since it leaves a hole, and a restart stops all of a job.
fn price(node: NodeId, snapshot: &Snapshot) -> Option<Price> {
    let (hold, job) = extras(node, snapshot).next()?;
    let attempt = job.attempt()?;
    let (members, amount) = match job.spec.resize? {
        Resize::Live => {
            let slice = job.slice_of(hold)?;
            (attempt.members_in(slice), attempt.members_of(hold.role).len().saturating_sub(slice.first.rank as usize))
        }
        Resize::Restart => (&attempt.members[..], attempt.members.len()),
    };
    let lot = snapshot.capacity.nodes.id(&members.first()?.node)?.index();
    Some(Price { lot, amount: amount as u64, nodes: members.len() })
}

/// Another outlook, with a price on each node that an extra must leave.
struct Priced<'a, O>(O, &'a BTreeMap<NodeId, Price>);

impl<O: Outlook> Outlook for Priced<'_, O> {
    fn offers(&self, role: &Role) -> Vec<NodeOffer> {
        let priced = |offer: NodeOffer| match self.1.get(&offer.node) {
            Some(price) => NodeOffer { idle: true, preference: price.amount, price: Some(*price), ..offer },
            None => NodeOffer { idle: false, ..offer },
        };
        self.0.offers(role).into_iter().filter(|offer| offer.available).map(priced).collect()
    }

    fn is_clear(&self, unit: &Unit) -> bool {
        self.0.is_clear(unit)
    }
}

/// Nodes for a job that fits only where extras are. It gets only those that `is_open` picks.
pub(crate) fn over_extras(
    request: &Request,
    candidate: &Candidate,
    snapshot: &Snapshot,
    is_open: &dyn Fn(NodeId) -> bool,
) -> Option<Placement> {
    // It begins only once they have left.
    let length = Span(candidate.length.0.saturating_add(longest_extra_notice(snapshot.state()).0));
    on_highest_extras(request, &Candidate { length, ..*candidate }, snapshot, is_open)
}

/// Goes no further down the extras than it must, and stops as few of them as it can.
pub(crate) fn on_highest_extras(
    request: &Request,
    candidate: &Candidate,
    snapshot: &Snapshot,
    is_open: &dyn Fn(NodeId) -> bool,
) -> Option<Placement> {
    let prices =
        BTreeMap::from_iter(snapshot.capacity.borrowed().filter_map(|node| Some((node, price(node, snapshot)?))));
    let is_cheap = |node, most: u64| is_open(node) && prices.get(&node).is_none_or(|price| price.amount <= most);
    let fits = |most: u64| request.fits(&Only(FreeNow::new(snapshot, candidate), &|node| is_cheap(node, most)));
    // Extras that are leaving already cost nothing.
    let limits = Vec::from_iter(BTreeSet::from_iter(prices.values().map(|price| price.amount).chain([0])));
    limits.last().filter(|most| fits(**most))?;
    let least = *limits.get(limits.partition_point(|most| !fits(*most)))?;
    request.place(&Priced(Only(FreeNow::new(snapshot, candidate), &|node| is_cheap(node, least)), &prices))
}
