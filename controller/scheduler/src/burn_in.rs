//! Finds nodes for an operator's `--burn-in` job. It takes only nodes that the queue cannot have, so it needs no turn.

use rackem_state::{Job, Member};
use rackem_text::count;

use crate::caps;
use crate::cluster::{Candidate, NodeId, Purpose, Snapshot, Unit, Window};
use crate::placement::{Claimants, NodeOffer, Outlook, Request, Role, Size, assemble};

/// These nodes, which are empty.
struct Offered(Vec<NodeId>);

impl Outlook for Offered {
    fn offers(&self, role: &Role) -> Vec<NodeOffer> {
        let suited = self.0.iter().filter(|node| role.need(**node).is_some());
        suited.map(|node| NodeOffer::plain(*node, true)).collect()
    }

    /// No burn-in job is exclusive.
    fn is_clear(&self, _: &Unit) -> bool {
        true
    }
}

fn is_booking(window: &Window) -> bool {
    matches!(window.purpose, Purpose::Booking(_))
}

/// Those of its `--nodelist` that it could have now.
fn usable_nodes(job: &Job, snapshot: &Snapshot) -> Vec<NodeId> {
    let (timeline, now) = (&snapshot.timeline, snapshot.now());
    let candidate = Candidate { may_use_pool: true, ..Candidate::of(job, snapshot.state()) };
    let mut nodes = snapshot.capacity.nodes.ids_of(&job.spec.shape.nodelist);
    nodes.retain(|id| {
        let info = &snapshot.capacity.nodes[*id];
        let is_empty = info.node.holds.is_empty() && !info.is_claimed;
        let is_booked = timeline.on(*id).any(|window| is_booking(window) && window.start <= now && now < window.end);
        // A waiting job may have been promised the node for when the booking is over.
        let delays_nobody = timeline.conflicts(*id, &candidate, now).all(is_booking);
        is_empty && info.node.takes_burn_in() && (info.node.drain.is_some() || (is_booked && delays_nobody))
    });
    nodes
}

/// Its gang, if it can start now.
pub(crate) fn find(job: &Job, snapshot: &Snapshot, claimants: &Claimants) -> Option<Vec<Member>> {
    let nodes = usable_nodes(job, snapshot);
    let is_capped = caps::cap_on(job, &snapshot.capacity).is_some() || caps::waits_for_extras(job, &snapshot.capacity);
    if nodes.len() < job.spec.shape.nodes as usize || is_capped {
        return None;
    }
    let request = Request::of(job.shape(), &snapshot.capacity).ok()?;
    assemble(&request, Offered(nodes), claimants, Size::Smallest).ok()
}

/// Why it waits.
pub(crate) fn reason(job: &Job, snapshot: &Snapshot) -> String {
    if let Err(reason) = Request::of(job.shape(), &snapshot.capacity) {
        return reason;
    }
    if caps::waits_for_extras(job, &snapshot.capacity) {
        return "other jobs' extras fill its GPU limit, and do not give way to --burn-in".into();
    }
    let (needed, usable) = (count(job.spec.shape.nodes, "node"), usable_nodes(job, snapshot).len());
    format!(
        "--burn-in needs {needed} of its --nodelist to be sound, empty, due for no other job, and drained or in a reservation; now: {usable}"
    )
}
