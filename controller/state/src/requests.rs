//! Request keys, by which a retried request takes effect once.

use imbl::OrdMap;
use serde::Serialize;

use crate::{Digest, Reply, State, Time, limits};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct RequestKey {
    /// Of the user and the key that they chose.
    pub key: Digest,
    /// Of what was asked.
    pub body: Digest,
}

impl RequestKey {
    pub fn new(user: &str, key: &str, body: &[u8]) -> RequestKey {
        RequestKey { key: Digest::of(format!("{}:{user}{key}", user.len()).as_bytes()), body: Digest::of(body) }
    }
}

/// A request that took effect. Refused ones are not kept, so that they can be tried again.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Request {
    pub id: RequestKey,
    pub reply: Reply,
    pub at: Time,
    pub sequence: u64,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Requests {
    by_age: OrdMap<u64, Request>,
    by_key: OrdMap<Digest, u64>,
}

impl Requests {
    /// Bounds the work of one log entry after a quiet day.
    const EXPIRE_AT_ONCE: usize = 4_096;

    pub fn get(&self, key: &Digest) -> Option<&Request> {
        self.by_age.get(self.by_key.get(key)?)
    }

    pub fn insert(&mut self, request: Request) {
        self.by_key.insert(request.id.key, request.sequence);
        self.by_age.insert(request.sequence, request);
    }

    pub fn expire(&mut self, now: Time) {
        for _ in 0..Self::EXPIRE_AT_ONCE {
            let Some((sequence, oldest)) = self.by_age.get_min().cloned() else { return };
            if now.since(oldest.at) <= limits::REQUEST_WINDOW && self.by_age.len() <= limits::REQUEST_KEYS {
                return;
            }
            self.by_age.remove(&sequence);
            self.by_key.remove(&oldest.id.key);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Request> {
        self.by_age.values()
    }
}

impl State {
    pub(crate) fn expire_requests(&mut self) {
        self.requests.expire(self.header.now);
    }
}
