//! Signs and checks what nodes ask and answer.

use prost::Message;
use rackem_proto::node::{Datagram, datagram::Kind};
use ring::hmac;

/// Far more than any takes.
pub const MAX_BYTES: usize = 1_024;
const SIGNATURE_BYTES: usize = 32;

pub struct Seal(hmac::Key);

impl Seal {
    /// `None` if the leader had no key to give.
    pub fn new(key: &[u8]) -> Option<Seal> {
        (!key.is_empty()).then(|| Seal(hmac::Key::new(hmac::HMAC_SHA256, key)))
    }

    pub fn sign(&self, kind: Kind) -> Vec<u8> {
        let body = Datagram { kind: Some(kind) }.encode_to_vec();
        [hmac::sign(&self.0, &body).as_ref(), &body].concat()
    }

    pub fn open(&self, bytes: &[u8]) -> Option<Kind> {
        let (signature, body) = bytes.split_at_checked(SIGNATURE_BYTES)?;
        hmac::verify(&self.0, body, signature).ok()?;
        Datagram::decode(body).ok()?.kind
    }
}

#[cfg(test)]
mod tests {
    use rackem_proto::node::Question;

    use super::*;

    #[test]
    fn only_what_this_cluster_signed_is_read() {
        let [ours, theirs] = [b"a", b"b"].map(|key| Seal::new(key).unwrap());
        let question = Kind::Question(Question { witness: "n1".into(), nonce: 7, sent_ms: 1, permit_ms: 2 });
        let mut bytes = ours.sign(question.clone());
        assert_eq!((ours.open(&bytes), theirs.open(&bytes), ours.open(&bytes[..9])), (Some(question), None, None));
        *bytes.last_mut().unwrap() ^= 1;
        assert_eq!(ours.open(&bytes), None);
    }
}
