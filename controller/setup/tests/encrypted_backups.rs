//! Backups' files and their keys, with no cluster.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use age::secrecy::ExposeSecret;
use rackem_setup::{Backup, BackupFile, BackupWriter, Identities, Recipients};
use tempfile::TempDir;

/// What age encrypts at a time, and the tag that it adds to each.
const CHUNK: usize = 64 << 10;
const TAG: u64 = 16;

struct Key {
    public: String,
    secret: String,
}

#[expect(deprecated, reason = "`age-keygen` makes X25519 keys")]
fn classic() -> Key {
    let key = age::x25519::Identity::generate();
    Key { public: key.to_public().to_string(), secret: key.to_string().expose_secret().to_owned() }
}

fn post_quantum() -> Key {
    let key = age::pq::Identity::generate();
    Key { public: key.to_public().to_string(), secret: key.to_string().expose_secret().to_owned() }
}

fn saved(folder: &TempDir, text: &str) -> [PathBuf; 1] {
    let path = folder.path().join("keys");
    fs::write(&path, text).unwrap();
    [path]
}

fn identities(text: &str) -> anyhow::Result<Identities> {
    Identities::read(&saved(&TempDir::new().unwrap(), text))
}

fn recipients(keys: &[&str]) -> anyhow::Result<Option<Recipients>> {
    let keys: Vec<String> = keys.iter().map(|key| (*key).to_owned()).collect();
    Recipients::read(&keys, &[])
}

fn written(bytes: &[u8], recipients: Option<&Recipients>) -> File {
    let file = tempfile::tempfile().unwrap();
    // As when the leader is lost halfway.
    BackupWriter::begin(&file, recipients).unwrap().write_all(&vec![0; CHUNK + 1]).unwrap();
    let mut writer = BackupWriter::begin(&file, recipients).unwrap();
    writer.write_all(bytes).unwrap();
    writer.finish().unwrap();
    file
}

fn read(file: &File, identities: &Identities) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    BackupFile { file, identities }.records()?.read_to_end(&mut bytes)?;
    Ok(bytes)
}

#[track_caller]
fn refusal<T>(result: anyhow::Result<T>, cause: &str) -> String {
    let Err(error) = result else { panic!("expected {cause:?}") };
    let message = format!("{error:#}");
    assert!(message.contains(cause), "expected {cause:?}: {message}");
    message
}

#[test]
fn each_recipient_can_decrypt_and_nobody_else() {
    for [one, two, other] in [[classic(), classic(), classic()], [post_quantum(), post_quantum(), post_quantum()]] {
        let recipients = recipients(&[one.public.as_str(), two.public.as_str()]).unwrap().unwrap();
        let file = written(b"records", Some(&recipients));
        assert_eq!(read(&file, recipients.throwaway()).unwrap(), b"records");
        for key in [one, two] {
            let both = identities(&format!("{}\n{}", other.secret, key.secret)).unwrap();
            assert_eq!(read(&file, &both).unwrap(), b"records");
        }
        refusal(read(&file, &identities(&other.secret).unwrap()), "not encrypted to any key");
        refusal(read(&file, &Identities::default()), "it is encrypted");
    }
}

#[test]
fn a_cut_or_a_changed_byte_is_noticed_in_every_part() {
    let recipients = recipients(&[classic().public.as_str()]).unwrap().unwrap();
    let file = written(&vec![7; CHUNK + 100], Some(&recipients));
    let end = file.metadata().unwrap().len();
    let last_chunk = end - 100 - TAG;
    let first_chunk = last_chunk - CHUNK as u64 - TAG;
    let flip = |at: u64| {
        let mut byte = [0u8];
        file.read_exact_at(&mut byte, at).unwrap();
        file.write_all_at(&[byte[0] ^ 1], at).unwrap();
    };
    for at in [end - 1, last_chunk, first_chunk + 1, first_chunk, first_chunk - 1, first_chunk - 30, 40, 20] {
        flip(at);
        refusal(read(&file, recipients.throwaway()), "damaged");
        flip(at);
    }
    assert_eq!(read(&file, recipients.throwaway()).unwrap(), vec![7u8; CHUNK + 100]);
    for length in [end - 1, last_chunk, first_chunk + 1, first_chunk, first_chunk - 1, 40] {
        file.set_len(length).unwrap();
        refusal(read(&file, recipients.throwaway()), "cut short");
    }
}

#[test]
fn the_released_versions_backup_opens_plain_and_encrypted() {
    let bytes = fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../store/fixtures/backup-v1-level-2")).unwrap();
    let expected = Backup::check(&bytes[..]).unwrap().state().hash();
    let recipients = recipients(&[classic().public.as_str()]).unwrap().unwrap();
    let (plain, encrypted) = (written(&bytes, None), written(&bytes, Some(&recipients)));
    let (none, key) = (&Identities::default(), recipients.throwaway());
    for (file, identities) in [(&plain, none), (&plain, key), (&encrypted, key)] {
        let records = BackupFile { file, identities }.records().unwrap();
        assert_eq!(Backup::check(records).unwrap().state().hash(), expected);
    }
}

#[test]
fn files_of_keys_are_read_as_editors_save_them() {
    let (key, folder) = (classic(), TempDir::new().unwrap());
    let saved_on_windows = |key: String| format!("\u{feff}# the safe\r\n\r\n  {key} # ada\r\n");
    let list = saved(&folder, &saved_on_windows(key.public.to_uppercase()));
    let file = written(b"records", Recipients::read(&[], &list).unwrap().as_ref());
    assert!(BackupFile { file: &file, identities: &Identities::default() }.is_encrypted().unwrap());
    assert_eq!(read(&file, &identities(&saved_on_windows(key.secret.to_lowercase())).unwrap()).unwrap(), b"records");
}

#[test]
fn a_bad_key_is_refused_by_place_and_is_never_quoted() {
    let (key, folder) = (classic(), TempDir::new().unwrap());
    let (public, secret) = (key.public.as_str(), key.secret.as_str());
    assert!(recipients(&[]).unwrap().is_none());
    refusal(recipients(&[""]), "recipient 1: this is not an age public key");
    refusal(recipients(&[public, &public[..40]]), "recipient 2: this public key is mistyped");
    refusal(recipients(&[public, post_quantum().public.as_str()]), "recipient 2: age does not mix");
    refusal(recipients(&[public; 65]), "the limit is 64");
    refusal(Recipients::read(&[], &saved(&folder, "# nobody\n")), "holds no key");
    refusal(identities(public), "line 1: this is a public key");
    refusal(identities("age-encryption.org/v1\n"), "is itself encrypted");
    for message in [
        refusal(recipients(&[secret]), "recipient 1: this is a secret key"),
        refusal(Recipients::read(&[], &saved(&folder, &format!("#\n{secret}"))), "line 2: this is a secret key"),
        refusal(identities(&secret[..60]), "line 1: this secret key is damaged"),
    ] {
        assert!(!message.to_uppercase().contains(&secret[20..40]), "{message}");
    }
}
