//! Backups that are encrypted with age, and their restores.

use std::fs;
use std::path::Path;

use age::secrecy::ExposeSecret;

use crate::harness::*;

/// Writes the secret key to a file of this name, and gives the public key.
fn new_key(cluster: &Cluster, name: &str) -> String {
    let key = age::pq::Identity::generate();
    cluster.write(name, key.to_string().expose_secret());
    key.to_public().to_string()
}

/// Whether this file, or any below this folder, has the CA's key in the clear.
fn reveals_a_key(path: &Path) -> bool {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().any(|entry| reveals_a_key(&entry.unwrap().path()));
    }
    String::from_utf8_lossy(&fs::read(path).unwrap()).contains("PRIVATE KEY")
}

#[test]
fn an_encrypted_backup_is_restored_only_whole_and_with_its_key() {
    let cluster = Cluster::start("--trays 1", "");
    cluster.submit("--hold", "true");
    let [ada, bo, cy, _] = ["ada", "bo", "cy", "other"].map(|name| new_key(&cluster, name));
    cluster.write("recipients", &cy);
    cluster.rackem("cluster backup keyless.age").fails(2, "needs --encrypt-to");
    assert!(!cluster.path("keyless.age").exists());
    fs::create_dir(cluster.path("safe")).unwrap();
    let keys = format!("--encrypt-to {ada} --encrypt-to {bo} --recipients-file recipients");
    cluster.rackem(&format!("cluster backup safe/good {keys}")).ok();
    let good = fs::read(cluster.path("safe/good")).unwrap();
    cluster.rackem("cluster backup safe/good --encrypt-to ada").fails(2, "not an age public key");
    assert_eq!(fs::read(cluster.path("safe/good")).unwrap(), good);
    assert_eq!(fs::read_dir(cluster.path("safe")).unwrap().count(), 1);
    assert!(!reveals_a_key(&cluster.path("safe")));

    let mut flipped = good.clone();
    flipped[good.len() - 50] ^= 1;
    fs::write(cluster.path("flipped"), flipped).unwrap();
    fs::write(cluster.path("cut"), &good[..good.len() - 1]).unwrap();
    for (words, cause) in [
        ("safe/good", "it is encrypted"),
        ("safe/good --identity missing", "cannot read missing"),
        ("safe/good --identity other", "not encrypted to any key"),
        ("flipped --identity ada", "damaged or cut short"),
        ("cut --identity ada", "damaged or cut short"),
    ] {
        cluster.rackem(&format!("cluster restore {words} --dir restored")).fails(2, cause);
        assert!(!cluster.path("restored").exists());
    }

    let restore = |words: &str| cluster.rackem(&format!("cluster restore safe/good --dir restored {words}"));
    restore("--identity ada --next-job-id 1").fails(2, "has job ids up to 1");
    assert!(!reveals_a_key(&cluster.path("restored")));
    restore("--identity other --identity bo").fails(0, "1 unfinished job");
    assert!(reveals_a_key(&cluster.path("restored")));
    restore("--identity cy").fails(0, "restored into restored already");
}

#[test]
#[ignore = "needs age"]
fn the_runbooks_encrypted_backup_is_one_that_the_age_program_reads() {
    let cluster = Cluster::start("--trays 1", "");
    cluster.submit("--hold", "true");
    let run = |script: &str| Ran::of(&mut cluster.shell(script));
    run(&blocks("docs/operator/runbook.md", "bash").concat()).fails(0, "1 unfinished job");

    run("age --decrypt --identity backup.key --output plain rackem.backup.age").ok();
    run("rackem cluster restore plain --dir restored").fails(0, "already");
    run("age --recipients-file backup.pub --output theirs plain").ok();
    run("rackem cluster restore theirs --identity backup.key --dir restored").fails(0, "already");
    run("age --armor --recipients-file backup.pub --output armored plain").ok();
    run("rackem cluster restore armored --identity backup.key --dir restored").fails(2, "armor");
}
