//! Who is asking, and the tokens that say so.

use serde::Serialize;

use crate::{Digest, Time};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Role {
    User,
    Operator,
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
}

impl Token {
    /// What operators call the token with this hash.
    pub fn id_of(hash: &Digest) -> String {
        format!("{hash:.16}")
    }
}
