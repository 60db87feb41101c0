//! The tokens that jobs get. Each names one attempt and is signed with the CA's key, so none is stored.

use rackem_state::{AttemptId, Caller, JobId, Role, State};
use ring::hmac;

use rackem_setup::Keyring;

const PREFIX: &str = "rackem_attempt_";
/// All that such a token may call. The last five are only for its own job.
pub const CALLS: [&str; 17] = [
    "GetJob",
    "GetJobUsage",
    "ListJobs",
    "ListSteps",
    "WatchJob",
    "GetWhy",
    "ListNodes",
    "ListPartitions",
    "GetTopology",
    "GetCapacity",
    "GetCluster",
    "ProbeLeader",
    "GetScript",
    "ControlJob",
    "UpdateJob",
    "SignalJob",
    "RunStep",
];

/// Marks a call that was made with this attempt's token.
#[derive(Debug, Clone, Copy)]
pub struct Scope(pub AttemptId);

/// The key that signs, and during a rotation of the CA another that is accepted. Empty without the CA's key.
#[derive(Default)]
pub struct AttemptTokens(Vec<hmac::Key>);

fn signed(id: AttemptId) -> String {
    format!("{PREFIX}{}.{}", id.job, id.number)
}

/// The attempt that a token claims to be of, and its signature.
fn read(token: &str) -> Option<(AttemptId, &str)> {
    let (job, rest) = token.strip_prefix(PREFIX)?.split_once('.')?;
    let (number, signature) = rest.split_once('.')?;
    Some((AttemptId { job: JobId(job.parse().ok()?), number: number.parse().ok()? }, signature))
}

/// The attempt that a token claims to be of, whoever signed it.
pub fn named(token: &str) -> Option<AttemptId> {
    read(token).map(|(id, _)| id)
}

/// The token with which an attempt began under the CA of this generation. `None` if that CA still signs.
pub fn first_token(keyring: &Keyring, generation: u32, id: AttemptId) -> Option<String> {
    // HMAC begins by hashing a key as long as a CA's, so the hash signs as the key did.
    let key = hmac::Key::new(hmac::HMAC_SHA256, keyring.issuing().earlier_key(generation)?);
    AttemptTokens(vec![key]).issue(id)
}

impl AttemptTokens {
    pub fn of(keyring: &Keyring) -> AttemptTokens {
        let issuing = keyring.issuing();
        let others = keyring.trusted().filter(|other| other.certificate != issuing.certificate);
        let all = [issuing].into_iter().chain(others);
        AttemptTokens(all.map(|authority| hmac::Key::new(hmac::HMAC_SHA256, authority.key().as_bytes())).collect())
    }

    /// The web page's passes are signed with it too. What each kind signs begins with a prefix of its own.
    pub fn key(&self) -> Option<&hmac::Key> {
        self.0.first()
    }

    pub fn accepted(&self) -> &[hmac::Key] {
        &self.0
    }

    /// The same on every controller, with the signing key's first. Without one, nodes find that they have no witnesses.
    pub fn witness_keys(&self) -> impl Iterator<Item = Vec<u8>> {
        self.0.iter().map(|key| hmac::sign(key, b"witnesses").as_ref().to_vec())
    }

    pub fn issue(&self, id: AttemptId) -> Option<String> {
        Some(format!("{}.{}", signed(id), hex::encode(hmac::sign(self.key()?, signed(id).as_bytes()))))
    }

    /// The attempt, if the token is one of these.
    pub fn verify(&self, token: &str) -> Option<AttemptId> {
        let (id, signature) = read(token)?;
        let signature = hex::decode(signature).ok()?;
        self.0.iter().any(|key| hmac::verify(key, signed(id).as_bytes(), &signature).is_ok()).then_some(id)
    }
}

/// Whom the attempt's token stands for, while the attempt lasts. A restored backup may not know the user.
pub fn holder(state: &State, id: AttemptId) -> Option<Caller> {
    let lasts = state.live_job(id).is_some() || state.adopted(id.job).any(|(adopted, _)| *adopted == id);
    lasts.then(|| Caller { user: state.job(id.job).map(|job| job.user.clone()).unwrap_or_default(), role: Role::User })
}

#[cfg(test)]
mod tests {
    use rackem_setup::pki::Authority;

    use super::*;

    #[test]
    fn an_attempts_first_token_is_known_after_two_rotations_and_is_refused() {
        let id = AttemptId { job: JobId(7), number: 1 };
        let first = Keyring::from(Authority::create("test").unwrap());
        let third = first.current().successor(0).unwrap().successor(2).unwrap();
        let third = Keyring::from(Authority::from_wire(third.to_wire()).unwrap());
        let token = AttemptTokens::of(&first).issue(id).unwrap();
        assert_eq!(AttemptTokens::of(&third).verify(&token), None);
        assert_eq!((first_token(&third, 0, id), first_token(&third, 4, id)), (Some(token), None));
    }

    #[test]
    fn a_token_is_good_only_for_its_attempt_and_its_cluster() {
        let [ours, theirs] = [b"a", b"b"].map(|key| AttemptTokens(vec![hmac::Key::new(hmac::HMAC_SHA256, key)]));
        let id = AttemptId { job: JobId(7), number: 1 };
        let token = ours.issue(id).unwrap();
        assert_eq!((ours.verify(&token), theirs.verify(&token)), (Some(id), None));
        for forged in
            [token.replace("_7.1.", "_7.2."), token.replace("_7.1.", "_8.1."), token[..token.len() - 2].into()]
        {
            assert_eq!(ours.verify(&forged), None, "{forged}");
        }
    }
}
