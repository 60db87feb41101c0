//! RSA keys in PEM, and what is signed with them.

use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use serde_json::{Value, json};

use crate::{Error, Result};

/// Short, since a JWT is exchanged at once.
const JWT_LIFE_SECONDS: u64 = 300;

/// The bytes of each block with this `label`. Settings files fold lines or write `\n`, so line ends do not matter.
pub fn pem_blocks(text: &str, label: &str) -> Vec<Vec<u8>> {
    let text = text.replace(r"\n", "\n");
    let parts: Vec<&str> = text.split("-----").collect();
    let blocks = parts.windows(2).filter(|pair| pair[0].starts_with("BEGIN ") && pair[0].ends_with(label));
    blocks.filter_map(|pair| BASE64_STANDARD.decode(String::from_iter(pair[1].split_whitespace())).ok()).collect()
}

pub struct Key(RsaKeyPair);

impl Key {
    pub fn from_pem(pem: &str) -> Result<Key> {
        let der = pem_blocks(pem, "PRIVATE KEY").into_iter().next().unwrap_or_default();
        let pair = RsaKeyPair::from_pkcs8(&der).or_else(|_| RsaKeyPair::from_der(&der));
        pair.map(Key)
            .map_err(|_| Error::invalid("the private key is not an unencrypted RSA key of 2048 to 4096 bits in PEM"))
    }

    /// PKCS #1 v1.5 over SHA-256.
    pub fn sign(&self, message: &str) -> Result<Vec<u8>> {
        let mut signature = vec![0; self.0.public().modulus_len()];
        let signed =
            self.0.sign(&RSA_PKCS1_SHA256, &ring::rand::SystemRandom::new(), message.as_bytes(), &mut signature);
        signed.map(|()| signature).map_err(|_| Error::invalid("the private key is damaged"))
    }

    /// An RS256 token with these claims, and the times at which it starts and ends.
    pub fn jwt(&self, key_id: Option<&str>, mut claims: Value) -> Result<String> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        claims["iat"] = now.into();
        claims["exp"] = (now + JWT_LIFE_SECONDS).into();
        let mut header = json!({"alg": "RS256", "typ": "JWT"});
        if let Some(id) = key_id {
            header["kid"] = id.into();
        }
        let signed = [header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        Ok(format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(self.sign(&signed)?)))
    }
}
