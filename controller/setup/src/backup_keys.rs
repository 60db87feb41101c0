//! The age keys of encrypted backups, as an operator gives them: recipients to encrypt to, and identities to decrypt with.
//!
//! No error quotes a key, since a secret one may have been given by mistake.

use std::path::{Path, PathBuf};

use age::{Identity, Recipient, pq, x25519};
use anyhow::{Context, bail, ensure};

use crate::backup_file::{ARMOR, MAGIC};

/// For one backup, and for one restore.
const MAX_KEYS: usize = 64;
const MAX_FILE_BYTES: usize = 1 << 20;
const POST_QUANTUM_RECIPIENT: &str = "age1pq1";

/// A key as it was written, and where.
struct KeyText {
    place: String,
    text: String,
}

/// One key on each line. `#` begins a comment.
fn read_keys(path: &Path) -> anyhow::Result<Vec<KeyText>> {
    let (bytes, at) = (rackem_disk::read_limited(path, MAX_FILE_BYTES)?, path.display());
    ensure!(
        !bytes.starts_with(MAGIC) && !bytes.starts_with(ARMOR),
        "{at} is itself encrypted; give the keys that `age --decrypt` finds in it"
    );
    let mut keys = Vec::new();
    for (index, line) in rackem_text::decode_lossy(&bytes).lines().enumerate() {
        let text = line.split_once('#').map_or(line, |(key, _)| key).trim();
        if !text.is_empty() {
            keys.push(KeyText { place: format!("{at}, line {}", index + 1), text: text.into() });
        }
    }
    ensure!(!keys.is_empty(), "{at} holds no key");
    Ok(keys)
}

#[expect(deprecated, reason = "`age-keygen` makes X25519 keys")]
fn recipient(text: &str) -> anyhow::Result<Box<dyn Recipient>> {
    let text = text.to_ascii_lowercase();
    if let Ok(key) = text.parse::<x25519::Recipient>() {
        return Ok(Box::new(key));
    }
    if let Ok(key) = text.parse::<pq::Recipient>() {
        return Ok(Box::new(key));
    }
    ensure!(!text.contains("age-secret-key-"), "this is a secret key; give its public key, from `age-keygen -y FILE`");
    ensure!(!text.starts_with("age1"), "this public key is mistyped, or is a plugin's, which rackem cannot use");
    bail!("this is not an age public key, which begins with age1; make one with `age-keygen`")
}

fn identity(text: &str) -> anyhow::Result<Box<dyn Identity>> {
    let text = text.to_ascii_uppercase();
    if let Ok(key) = text.parse::<x25519::Identity>() {
        return Ok(Box::new(key));
    }
    if let Ok(key) = text.parse::<pq::Identity>() {
        return Ok(Box::new(key));
    }
    ensure!(!text.starts_with("AGE1"), "this is a public key; give the file that `age-keygen` wrote");
    ensure!(!text.starts_with("AGE-SECRET-KEY-"), "this secret key is damaged");
    bail!("this is not an age secret key, which begins with AGE-SECRET-KEY-")
}

/// The secret keys with which a backup may be decrypted. A plain backup needs none.
#[derive(Default)]
pub struct Identities(pub(crate) Vec<Box<dyn Identity>>);

impl Identities {
    pub fn read(files: &[PathBuf]) -> anyhow::Result<Identities> {
        let mut identities = Vec::new();
        for file in files {
            for key in read_keys(file)? {
                ensure!(identities.len() < MAX_KEYS, "{}: the limit is {MAX_KEYS} secret keys", key.place);
                identities.push(identity(&key.text).context(key.place)?);
            }
        }
        Ok(Identities(identities))
    }
}

/// The public keys to which one backup is encrypted.
pub struct Recipients {
    pub(crate) keys: Vec<Box<dyn Recipient>>,
    /// The last of `keys` is made for this backup, and its secret is only here. With it the file can be read back and
    /// checked on a host that has none of the operator's secret keys.
    throwaway: Identities,
}

impl Recipients {
    /// `None` if neither a key nor a file is given. An empty key or file is an error, and never means a plain backup.
    pub fn read(given: &[String], files: &[PathBuf]) -> anyhow::Result<Option<Recipients>> {
        let mut texts = Vec::new();
        for (index, text) in given.iter().enumerate() {
            texts.push(KeyText { place: format!("recipient {}", index + 1), text: text.trim().into() });
        }
        for file in files {
            texts.extend(read_keys(file)?);
        }
        ensure!(texts.len() <= MAX_KEYS, "there are {} recipients, and the limit is {MAX_KEYS}", texts.len());
        let is_post_quantum = |key: &KeyText| key.text.to_ascii_lowercase().starts_with(POST_QUANTUM_RECIPIENT);
        let Some(first) = texts.first() else { return Ok(None) };
        let mut keys = Vec::new();
        for key in &texts {
            keys.push(recipient(&key.text).with_context(|| key.place.clone())?);
            ensure!(
                is_post_quantum(key) == is_post_quantum(first),
                "{}: age does not mix post-quantum keys ({POST_QUANTUM_RECIPIENT}...) with others",
                key.place
            );
        }
        let (public, secret) = if is_post_quantum(first) { new_post_quantum_key() } else { new_classic_key() };
        keys.push(public);
        Ok(Some(Recipients { keys, throwaway: Identities(vec![secret]) }))
    }

    /// What decrypts the backups that this value has encrypted, for as long as it lives.
    pub fn throwaway(&self) -> &Identities {
        &self.throwaway
    }
}

#[expect(deprecated, reason = "it must be of the same kind as the operator's keys")]
fn new_classic_key() -> (Box<dyn Recipient>, Box<dyn Identity>) {
    let secret = x25519::Identity::generate();
    (Box::new(secret.to_public()), Box::new(secret))
}

fn new_post_quantum_key() -> (Box<dyn Recipient>, Box<dyn Identity>) {
    let secret = pq::Identity::generate();
    (Box::new(secret.to_public()), Box::new(secret))
}
