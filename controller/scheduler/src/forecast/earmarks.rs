//! Why a node that looks free is not.

use std::fmt;

use rackem_state::{JobId, NodeName};

use super::record::Forecast;
use crate::cluster::jobs::search_length;
use crate::cluster::{NodeId, Purpose};

/// The most binding first.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Earmark {
    Maintenance {
        booking: u64,
    },
    Account {
        booking: u64,
        account: String,
    },
    Users {
        booking: u64,
    },
    /// An exclusive job has its block.
    Exclusive(JobId),
    DebugPool,
    /// A waiting job has reserved or claimed it.
    Planned(JobId),
}

impl fmt::Display for Earmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Earmark::Maintenance { booking } => write!(f, "booked for maintenance by reservation {booking}"),
            Earmark::Account { booking, account } => {
                write!(f, "booked for the account {account} by reservation {booking}")
            }
            Earmark::Users { booking } => write!(f, "booked for certain users by reservation {booking}"),
            Earmark::Exclusive(job) => write!(f, "in a block that job {job} has to itself"),
            Earmark::DebugPool => f.write_str("kept for debug jobs"),
            Earmark::Planned(job) => write!(f, "kept for the start of job {job}"),
        }
    }
}

impl Forecast {
    /// A booking counts for any node, and the rest only for one that is idle.
    pub fn earmark(&self, node: &NodeName) -> Option<Earmark> {
        self.earmark_of(self.capacity().nodes.id(node)?)
    }

    /// Whether a waiting job is due on the node, idle or not, before a search for bad trays would have ended.
    pub fn is_reserved_soon(&self, node: &NodeName) -> bool {
        let end = self.snapshot.now() + search_length(self.state());
        let mut windows = self.capacity().nodes.id(node).into_iter().flat_map(|id| self.snapshot.timeline.on(id));
        windows.any(|window| window.reservation().is_some() && window.start < end)
    }

    pub(super) fn earmark_of(&self, node: NodeId) -> Option<Earmark> {
        let (info, now) = (&self.capacity().nodes[node], self.snapshot.now());
        let is_idle = info.holds == 0 && !info.is_borrowed && info.in_service;
        let windows = self.snapshot.timeline.on(node).filter_map(|window| match &window.purpose {
            Purpose::Booking(_) if now < window.start || window.end <= now => None,
            Purpose::Booking(booking) => Some(match booking.account.clone() {
                _ if !booking.users.is_empty() => Earmark::Users { booking: booking.id },
                Some(account) => Earmark::Account { booking: booking.id, account },
                None => Earmark::Maintenance { booking: booking.id },
            }),
            _ if !is_idle => None,
            Purpose::Exclusive(job) => Some(Earmark::Exclusive(*job)),
            Purpose::DebugPool => Some(Earmark::DebugPool),
            Purpose::Reservation(reservation) => Some(Earmark::Planned(reservation.job.id)),
        });
        let claimant = self.state().claimants(&info.node.name).first().filter(|_| is_idle);
        windows.chain(claimant.copied().map(Earmark::Planned)).min()
    }
}
