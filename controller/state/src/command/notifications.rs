//! The leader's commands on notifications.

use crate::{AttemptId, Occasion};

/// The attempt has used so much of its time limit, and its owner is to be told.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Remind {
    pub attempt: AttemptId,
    pub occasion: Occasion,
}

/// The user's notifications up to these numbers have been sent, or given up on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MarkNotified {
    pub user: String,
    /// For the mail program.
    pub mailed: Option<u64>,
    /// For the webhook.
    pub posted: Option<u64>,
}
