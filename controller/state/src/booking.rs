//! Nodes that an operator has set aside for a time. Users know these as reservations; in the code
//! that word is kept for what the planner promises a waiting gang.

use serde::Serialize;

use crate::spec::is_within_account;
use crate::{NodeName, State, Time};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Booking {
    pub id: u64,
    /// Sorted.
    pub nodes: Vec<NodeName>,
    pub start: Time,
    pub end: Time,
    /// Whose jobs may use the nodes. Without one it is for maintenance, and nobody's may.
    pub account: Option<String>,
    pub reason: String,
    pub by: String,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub name: Option<String>,
}

impl Booking {
    /// Its name, or else its id.
    pub fn label(&self) -> String {
        self.name.clone().unwrap_or_else(|| self.id.to_string())
    }

    pub fn admits(&self, account: Option<&str>) -> bool {
        account.zip(self.account.as_deref()).is_some_and(|(account, booked)| is_within_account(account, booked))
    }

    pub fn has(&self, node: &NodeName) -> bool {
        self.nodes.binary_search(node).is_ok()
    }
}

impl State {
    /// By its name or its id.
    pub fn booking(&self, label: &str) -> Option<&Booking> {
        let is_meant = |booking: &Booking| booking.name.as_deref() == Some(label) || label.parse() == Ok(booking.id);
        self.bookings.values().map(|booking| &**booking).find(|booking| is_meant(booking))
    }
}
