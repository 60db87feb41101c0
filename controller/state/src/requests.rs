//! Request keys, by which a retried request takes effect once.
//!
//! From feature level 3 the state has only the newest. The store keeps those that it sets aside, and the leader looks
//! there before it logs a call.

use imbl::OrdMap;
use serde::Serialize;

use crate::{Digest, Refusal, RefusalKind, Reply, State, Time, limits};

/// The keys that the state has at the start of a log entry, from feature level 3.
const RECENT_KEYS: usize = 4_096;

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

impl Request {
    pub fn has_expired(&self, now: Time) -> bool {
        now.since(self.at) > limits::REQUEST_WINDOW
    }

    /// What a later request with the same key gets.
    pub fn answer_to(&self, later: &RequestKey) -> Result<Reply, Refusal> {
        if self.id.body == later.body {
            return Ok(self.reply);
        }
        Err(RefusalKind::Conflict.because(match self.reply.job {
            Some(job) => format!("this request id made job {job}, which was a different request"),
            None => "this request id was used for a different request".to_owned(),
        }))
    }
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

    fn expire(&mut self, now: Time, most: usize) {
        for _ in 0..Self::EXPIRE_AT_ONCE {
            let Some((sequence, oldest)) = self.by_age.get_min().cloned() else { return };
            if !oldest.has_expired(now) && self.by_age.len() <= most {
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
        let most = if self.at_level(3) { RECENT_KEYS } else { limits::REQUEST_KEYS };
        self.requests.expire(self.header.now, most);
    }

    /// The keys that `earlier` had and that have left the state before their time, oldest first.
    pub fn requests_set_aside_since<'a>(&self, earlier: &'a State) -> impl Iterator<Item = &'a Request> + use<'a> {
        let (oldest_kept, now) = (self.requests.by_age.get_min().map_or(u64::MAX, |(age, _)| *age), self.now());
        let gone = earlier.at_level(3).then(|| earlier.requests.by_age.range(..oldest_kept));
        gone.into_iter().flatten().map(|(_, request)| request).filter(move |request| !request.has_expired(now))
    }
}
