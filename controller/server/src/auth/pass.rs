//! Passes: short-lived stand-ins for a token, good only for what the web page does.
//!
//! A pass names its token by hash and is signed with the CA's key. So none is stored, any controller knows it,
//! and it ends when its token does. The end of one pass alone is logged under a request key, which every controller
//! remembers for longer than a pass lasts.

use rackem_state::{Digest, RequestKey, Span, Time};
use ring::hmac;
use tonic::Status;

/// All that the page's routes call. `ControlJob`, `ControlNodes`, `ReadOutput` and `WatchEvents` can do more than the
/// page asks of them, and refuse a pass the rest.
const CALLS: [&str; 16] = [
    "ControlJob",
    "ControlNodes",
    "EndWebSession",
    "GetCaller",
    "GetCluster",
    "GetJob",
    "GetJobUsage",
    "GetTopology",
    "GetWhy",
    "ListBudgets",
    "ListJobSummaries",
    "ListNodes",
    "ListReservations",
    "ReadOutput",
    "SetShares",
    "WatchEvents",
];

const OWNS_TOKEN: &str = ".own";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// It goes in an address, and is good only for getting one session.
    Link,
    /// It stays in the browser's tab.
    Session,
}

impl Purpose {
    fn prefix(self) -> &'static str {
        match self {
            Purpose::Link => "rackem_link_",
            Purpose::Session => "rackem_session_",
        }
    }

    pub fn lifetime(self) -> Span {
        match self {
            // Enough to get past the browser's warning about the certificate.
            Purpose::Link => Span::minutes(2),
            Purpose::Session => Span::minutes(12 * 60),
        }
    }

    /// `None` if the secret does not claim to be a pass.
    pub fn of(secret: &str) -> Option<Purpose> {
        [Purpose::Link, Purpose::Session].into_iter().find(|purpose| secret.starts_with(purpose.prefix()))
    }

    pub fn allows(self, call: &str) -> bool {
        match self {
            Purpose::Link => call == "GetWebPass",
            Purpose::Session => CALLS.contains(&call),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pass {
    pub purpose: Purpose,
    pub token: Digest,
    pub expires_at: Time,
    /// The page's login made the token for this session alone, so signing out revokes it.
    pub owns_token: bool,
}

fn invalid() -> Status {
    Status::unauthenticated("the pass is not valid for this cluster")
}

impl Pass {
    pub fn new(purpose: Purpose, token: Digest, now: Time) -> Pass {
        Pass { purpose, token, expires_at: now + purpose.lifetime(), owns_token: false }
    }

    fn claims(&self) -> String {
        let mark = if self.owns_token { OWNS_TOKEN } else { "" };
        format!("{}{}.{}{mark}", self.purpose.prefix(), self.token, self.expires_at.0)
    }

    /// The key under which its end is logged. `user` is its token's.
    pub fn end_key(&self, user: &str, body: &[u8]) -> RequestKey {
        RequestKey::new(user, &self.claims(), body)
    }

    pub fn sign(&self, key: &hmac::Key) -> String {
        let claims = self.claims();
        format!("{claims}.{}", hex::encode(hmac::sign(key, claims.as_bytes())))
    }

    pub fn verify<'a>(secret: &str, keys: impl IntoIterator<Item = &'a hmac::Key>, now: Time) -> Result<Pass, Status> {
        match keys.into_iter().find_map(|key| Pass::read(secret, key)) {
            Some(pass) if now < pass.expires_at => Ok(pass),
            Some(_) => Err(Status::unauthenticated("the pass has expired; run `rackem web` for a new address")),
            None => Err(invalid()),
        }
    }

    /// The one of these keys that signed it.
    pub fn signer<'a>(secret: &str, keys: &'a [hmac::Key]) -> Result<&'a hmac::Key, Status> {
        keys.iter().find(|key| Pass::read(secret, key).is_some()).ok_or_else(invalid)
    }

    fn read(secret: &str, key: &hmac::Key) -> Option<Pass> {
        let (claims, signature) = secret.rsplit_once('.')?;
        hmac::verify(key, claims.as_bytes(), &hex::decode(signature).ok()?).ok()?;
        let purpose = Purpose::of(claims)?;
        let owns_token = claims.ends_with(OWNS_TOKEN);
        let claims = claims.trim_end_matches(OWNS_TOKEN);
        let (token, expires_at) = claims.strip_prefix(purpose.prefix())?.split_once('.')?;
        let token = Digest(hex::decode(token).ok()?.try_into().ok()?);
        Some(Pass { purpose, token, expires_at: Time(expires_at.parse().ok()?), owns_token })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_a_session_is_remembered_until_its_pass_expires() {
        assert!(Purpose::Session.lifetime() < rackem_state::limits::REQUEST_WINDOW);
    }

    #[test]
    fn a_pass_is_good_only_as_it_was_signed_and_only_for_its_time() {
        let [ours, theirs] = [b"a", b"b"].map(|key| hmac::Key::new(hmac::HMAC_SHA256, key));
        let link = Pass::new(Purpose::Link, Digest::of(b"token"), Time(1_000));
        let secret = link.sign(&ours);
        let refusal = |secret: &str, key, now| Pass::verify(secret, key, Time(now)).unwrap_err().message().to_owned();

        assert_eq!(Pass::verify(&secret, Some(&ours), Time(120_999)).unwrap(), link);
        assert!(refusal(&secret, Some(&ours), 121_000).contains("has expired"));
        assert!(refusal(&secret, Some(&theirs), 1_000).contains("not valid"));
        assert!(refusal(&secret, None, 1_000).contains("not valid"));
        let owner = Pass { owns_token: true, ..link };
        assert_eq!(Pass::verify(&owner.sign(&ours), Some(&ours), Time(1_000)).unwrap(), owner);
        for altered in [
            secret.replace(".121000.", ".121000.own."),
            secret.replace("_link_", "_session_"),
            secret.replace(".121000.", ".921000."),
            secret.replace(&link.token.to_string(), &Digest::of(b"other").to_string()),
            secret[..secret.len() - 2].to_owned(),
        ] {
            assert!(refusal(&altered, Some(&ours), 1_000).contains("not valid"), "{altered}");
        }
    }
}
