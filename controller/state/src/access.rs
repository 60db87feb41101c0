//! Who is asking, and the tokens that say so.

use serde::Serialize;

use crate::{Digest, HostKind, NodeName, Time, limits};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Role {
    User,
    Operator,
    /// May enrol the hosts of its token's invitation or, with none, add a controller.
    Joiner,
}

/// A verified identity. `user` is the Unix user that its jobs run as.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Caller {
    pub user: String,
    pub role: Role,
}

impl Caller {
    /// Fails with the rule that the name breaks.
    pub fn check_user(user: &str) -> Result<(), String> {
        let allowed = |c: char| !c.is_control() && !c.is_whitespace() && !"/:,".contains(c);
        match (1..=limits::NAME_BYTES).contains(&user.len()) && user.chars().all(allowed) {
            true => Ok(()),
            false => Err(format!("a user's name has 1 to {} bytes, without spaces or any of /:,", limits::NAME_BYTES)),
        }
    }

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
    #[serde(skip_serializing_if = "crate::is_default")]
    pub invitation: Option<Invitation>,
    /// The login host that vouched for its user.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub vouched_by: Option<NodeName>,
    /// Its user logged in through OpenID Connect.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub from_oidc: bool,
    /// The only controller that a controller's join token admits.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub joiner: Option<Joiner>,
    /// The operator who made a join token. It is revoked if they are disabled.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub made_by: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Joiner {
    pub name: NodeName,
    /// The random id of its new store, by which its retries are known. `None` until the token is used.
    pub id: Option<u64>,
}

/// The hosts that a join token may enrol.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Invitation {
    pub kind: HostKind,
    /// A hostlist. `None` is any name.
    pub names: Option<String>,
    /// It may give a name that is taken to a new key.
    pub replace: bool,
}

impl Token {
    /// One that no login made, and that invites nobody.
    pub(crate) fn plain(hash: Digest, caller: Caller, created_at: Time, expires_at: Option<Time>) -> Token {
        Token {
            hash,
            caller,
            created_at,
            expires_at,
            invitation: None,
            vouched_by: None,
            from_oidc: false,
            joiner: None,
            made_by: None,
        }
    }

    pub fn has_expired(&self, now: Time) -> bool {
        self.expires_at.is_some_and(|end| end <= now)
    }

    /// What operators call the token with this hash.
    pub fn id_of(hash: &Digest) -> String {
        format!("{hash:.16}")
    }
}
