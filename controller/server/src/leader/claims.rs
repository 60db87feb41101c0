//! Lets one call at a time use a request key.
//!
//! The state has only the newest keys, so `apply` cannot tell every repeat, and the leader looks in the rows before it
//! logs a call. That look is right only while no other call with the key is on its way through the log. So a call
//! holds its key from before the look until its entry has been applied, or the office has closed.

use std::collections::BTreeSet;

use rackem_state::Digest;
use tokio::sync::watch;

#[derive(Clone, Default)]
pub struct Claims(watch::Sender<BTreeSet<Digest>>);

/// Held until it is dropped.
pub struct Claim {
    claims: Claims,
    key: Digest,
}

impl Claims {
    pub async fn take(&self, key: Digest) -> Claim {
        let mut changes = self.0.subscribe();
        while !self.0.send_if_modified(|held| held.insert(key)) {
            changes.changed().await.expect("this is the sender");
        }
        Claim { claims: self.clone(), key }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.claims.0.send_if_modified(|held| held.remove(&self.key));
    }
}

#[cfg(test)]
mod tests {
    use futures_util::poll;

    use super::*;

    #[tokio::test]
    async fn a_key_waits_only_for_its_own_holder() {
        let (claims, [one, other]) = (Claims::default(), [&b"one"[..], b"other"].map(Digest::of));
        let first = claims.take(one).await;
        let mut second = Box::pin(claims.take(one));
        assert!(poll!(&mut second).is_pending());
        drop(claims.take(other).await);
        assert!(poll!(&mut second).is_pending());
        drop(first);
        second.await;
    }
}
