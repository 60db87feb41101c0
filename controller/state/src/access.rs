//! Who is asking, and the tokens that say so.

use serde::Serialize;

use crate::{Digest, Time};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Role {
    User,
    Operator,
    /// May add a controller, and nothing else.
    Joiner,
}

/// A verified identity. `user` is the Unix user that its jobs run as.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Caller {
    pub user: String,
    pub role: Role,
}

impl Caller {
    pub fn is_operator(&self) -> bool {
        self.role == Role::Operator
    }

    /// Whether it may see and change what belongs to `owner`.
    pub fn acts_for(&self, owner: &str) -> bool {
        self.is_operator() || self.user == owner
    }
}

/// Only the secret's hash is kept.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Token {
    pub hash: Digest,
    pub caller: Caller,
    pub created_at: Time,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub expires_at: Option<Time>,
}

impl Token {
    pub fn has_expired(&self, now: Time) -> bool {
        self.expires_at.is_some_and(|end| end <= now)
    }

    /// What operators call the token with this hash.
    pub fn id_of(hash: &Digest) -> String {
        format!("{hash:.16}")
    }
}
