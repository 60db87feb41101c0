//! Checks RSA signatures as a cloud would. The key in `keys/` was made for these tests, and opens nothing.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use serde_json::Value;

pub const KEY: &str = include_str!("keys/key.pem");
/// For [`KEY`], with the subject of an OCI instance.
pub const CERTIFICATE: &str = include_str!("keys/instance.pem");

pub fn public_key() -> Vec<u8> {
    rcgen::KeyPair::from_pem(KEY).unwrap().public_key_raw().into()
}

pub fn is_signed(public_key: &[u8], message: &str, signature: &[u8]) -> bool {
    UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, public_key).verify(message.as_bytes(), signature).is_ok()
}

/// The claims of an RS256 token of [`KEY`] under this id, if it holds now and for an hour at most.
pub fn claims(jwt: &str, key_id: &str) -> Option<Value> {
    let decode = |part| BASE64_URL_SAFE_NO_PAD.decode(part).ok();
    let (signed, signature) = jwt.rsplit_once('.')?;
    let json = |part| serde_json::from_slice::<Value>(&decode(part)?).ok();
    let (header, claims) = signed.split_once('.').and_then(|(header, claims)| json(header).zip(json(claims)))?;
    let (start, end) = (claims["iat"].as_i64()?, claims["exp"].as_i64()?);
    let holds = (start..end).contains(&jiff::Timestamp::now().as_second()) && end - start <= 3_600;
    let is_ours = header["alg"] == "RS256" && header["kid"] == key_id;
    (holds && is_ours && is_signed(&public_key(), signed, &decode(signature)?)).then_some(claims)
}
