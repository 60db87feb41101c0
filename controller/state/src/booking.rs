//! Nodes that an operator has set aside for a time. Users know these as reservations; in the code
//! that word is kept for what the planner promises a waiting gang.

use rackem_text::excerpt;
use serde::Serialize;

use crate::spec::is_within_account;
use crate::{Job, NodeName, State, Time};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Booking {
    pub id: u64,
    /// Sorted.
    pub nodes: Vec<NodeName>,
    pub start: Time,
    pub end: Time,
    /// Only the jobs of this account, and of those below it, may use the nodes.
    pub account: Option<String>,
    pub reason: String,
    pub by: String,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub name: Option<String>,
    /// Sorted. If there are any, only their jobs may use the nodes.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub users: Vec<String>,
}

impl Booking {
    /// Its name, or else its id.
    pub fn label(&self) -> String {
        self.name.clone().unwrap_or_else(|| self.id.to_string())
    }

    /// Whether it is for nobody's jobs.
    pub fn is_maintenance(&self) -> bool {
        self.account.is_none() && self.users.is_empty()
    }

    pub fn names_user(&self, user: &str) -> bool {
        self.users.binary_search_by(|named| named.as_str().cmp(user)).is_ok()
    }

    /// True for any account if it names none.
    pub fn suits_account(&self, account: Option<&str>) -> bool {
        let Some(booked) = &self.account else { return true };
        account.is_some_and(|account| is_within_account(account, booked))
    }

    /// As in Slurm, a job must match both the users and the account, as far as each is given.
    pub fn admits(&self, user: Option<&str>, account: Option<&str>) -> bool {
        let suits_user = self.users.is_empty() || user.is_some_and(|user| self.names_user(user));
        !self.is_maintenance() && suits_user && self.suits_account(account)
    }

    /// Whether the job may stay on its nodes.
    pub fn admits_job(&self, job: &Job) -> bool {
        job.spec.burn_in || self.admits(Some(job.user.as_str()), job.spec.account.as_deref())
    }

    pub fn has(&self, node: &NodeName) -> bool {
        self.nodes.binary_search(node).is_ok()
    }
}

/// Whom a booking with this account and these users is for, in words.
pub fn booked_for(account: Option<&str>, users: &[String]) -> String {
    let named = excerpt(&users.join(","), 100);
    match account {
        None if users.is_empty() => "maintenance".into(),
        None => format!("users {named}"),
        Some(account) if users.is_empty() => account.into(),
        Some(account) => format!("users {named} in {account}"),
    }
}

impl State {
    /// By its name or its id.
    pub fn booking(&self, label: &str) -> Option<&Booking> {
        let is_meant = |booking: &Booking| booking.name.as_deref() == Some(label) || label.parse() == Ok(booking.id);
        self.bookings.values().map(|booking| &**booking).find(|booking| is_meant(booking))
    }
}
