//! Shows that the checkers can fail: builds a copy of the source with `seeded-bugs.toml` applied,
//! switches on one bug at a time, and expects the named checker to object.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use serde::Deserialize;
use serde_json::Value;

const SWITCH: &str = "RACKEM_SEEDED_BUG";
const SIMULATED_SEEDS: u64 = 2_000;
/// Real processes are not deterministic, so one short run may miss.
const REAL_RUNS: u64 = 4;

static BINARY: LazyLock<PathBuf> = LazyLock::new(build);

#[derive(Deserialize)]
struct Bugs {
    bug: Vec<Bug>,
}

#[derive(Deserialize)]
struct Bug {
    name: String,
    caught_by: String,
    faults: Option<String>,
    #[serde(default)]
    first_seed: u64,
    edit: Vec<Edit>,
}

#[derive(Deserialize)]
struct Edit {
    file: PathBuf,
    find: String,
    with: String,
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn bugs() -> Vec<Bug> {
    toml::from_str::<Bugs>(include_str!("../seeded-bugs.toml")).unwrap().bug
}

/// The text of each file that some bug is in.
fn edited() -> BTreeMap<PathBuf, String> {
    let mut files = BTreeMap::new();
    for Bug { name, edit, .. } in bugs() {
        for Edit { file, find, with } in edit {
            let text = files.entry(file.clone()).or_insert_with(|| fs::read_to_string(root().join(&file)).unwrap());
            assert_eq!(text.matches(&find).count(), 1, "{name}: {} must have {find:?} once", file.display());
            let is_on = format!("std::env::var({SWITCH:?}).is_ok_and(|bug| bug == {name:?})");
            *text = text.replace(&find, &with.replace("SEEDED", &is_on));
        }
    }
    files
}

#[test]
fn every_bug_still_fits_the_source_and_every_checker_has_one() {
    assert!(edited().values().all(|text| text.contains(SWITCH)));
    for checker in rackem_chaos::checkers::CHECKERS {
        assert!(bugs().iter().any(|bug| bug.caught_by == checker.name), "no bug is for {}", checker.name);
    }
}

/// Writes only what differs, so that cargo builds only that.
fn copy(relative: &Path, to: &Path, edited: &BTreeMap<PathBuf, String>) {
    let (source, copy_path) = (root().join(relative), to.join(relative));
    if source.is_dir() {
        fs::create_dir_all(&copy_path).unwrap();
        source.read_dir().unwrap().for_each(|entry| copy(&relative.join(entry.unwrap().file_name()), to, edited));
    } else {
        let bytes = edited.get(relative).map_or_else(|| fs::read(source).unwrap(), |text| text.clone().into());
        if fs::read(&copy_path).ok().as_ref() != Some(&bytes) {
            fs::write(copy_path, bytes).unwrap();
        }
    }
}

/// Brings in what cargo has built of other people's crates, which would take minutes to build again.
fn borrow(from: &Path, to: &Path) {
    let name = from.file_name().unwrap().to_string_lossy();
    if name.trim_start_matches("lib").starts_with("rackem") {
        return;
    }
    if from.is_dir() {
        fs::create_dir_all(to).unwrap();
        from.read_dir().unwrap().flatten().for_each(|entry| borrow(&entry.path(), &to.join(entry.file_name())));
    } else if from.parent().unwrap().ends_with("deps") {
        // Whatever is missing gets built.
        let _ = fs::hard_link(from, to);
    } else {
        // Cargo rewrites these in place, which through a link would spoil the original.
        let _ = fs::copy(from, to).and_then(|_| fs::File::open(to)?.set_modified(from.metadata()?.modified()?));
    }
}

fn build() -> PathBuf {
    let (folder, edited) = (Path::new(env!("CARGO_TARGET_TMPDIR")).join("seeded-bugs"), edited());
    let manifest: toml::Table = fs::read_to_string(root().join("Cargo.toml")).unwrap().parse().unwrap();
    let members = manifest["workspace"]["members"].as_array().unwrap().iter().map(|member| member.as_str().unwrap());
    members.chain(["Cargo.toml", "Cargo.lock"]).for_each(|part| copy(part.as_ref(), &folder, &edited));
    let (ours, theirs) = (Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("debug"), folder.join("target/debug"));
    if !theirs.exists() && ours.exists() {
        [".fingerprint", "build", "deps"].iter().for_each(|part| borrow(&ours.join(part), &theirs.join(part)));
    }
    let mut cargo = Command::new(env!("CARGO"));
    // With a test among the targets, dependencies get the features that they have under `cargo test`.
    cargo.args(["build", "--quiet", "--locked", "--bin", "rackem", "--test", "seeded_bugs", "--target-dir", "target"]);
    // What cargo tells a test about its package would have ring, and all that uses it, built again.
    let is_about_package = |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| is_about_package(&name.to_string_lossy())) {
        cargo.env_remove(name);
    }
    cargo.env("CARGO_INCREMENTAL", "0").current_dir(&folder);
    assert!(cargo.status().unwrap().success());
    folder.join("target/debug/rackem")
}

fn chaos(bug: &str, words: &str) -> Value {
    let folder = tempfile::tempdir().unwrap();
    // A simulation gets the time that real processes leave.
    let output = Command::new("nice")
        .args(["-n", if words.starts_with("simulate") { "19" } else { "0" }])
        .arg(&*BINARY)
        .arg("chaos")
        .args(words.split(' '))
        .arg("--json")
        .env(SWITCH, bug)
        .current_dir(&folder)
        .output()
        .unwrap();
    serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("{bug}: {}", String::from_utf8_lossy(&output.stderr)))
}

fn objection(result: &Value, checker: &str) -> Option<String> {
    let found = result["checkers"].as_array().unwrap().iter().find(|one| one["name"] == checker).unwrap();
    found["violations"][0].as_str().map(String::from)
}

fn catch(Bug { name, caught_by, faults, first_seed, .. }: &Bug) -> Option<String> {
    if let Some(faults) = faults {
        let run = |seed| chaos(name, &format!("run --faults {faults} --for 6s --seed {seed}"));
        return (0..REAL_RUNS).find_map(|seed| objection(&run(seed), caught_by));
    }
    let (mut seed, end) = (*first_seed, first_seed + SIMULATED_SEEDS);
    while seed < end {
        let result = chaos(name, &format!("simulate --seed {seed} --count {}", end - seed));
        // The printed command must find the same by itself.
        let replay = result["figures"]["replay"].as_str()?.strip_prefix("rackem chaos ").unwrap();
        let again = chaos(name, replay);
        assert_eq!(again["conclusion"], "violated", "{name}: `{replay}` does not fail");
        seed = replay.split(' ').nth(2).unwrap().parse::<u64>().unwrap() + 1;
        if let Some(objection) = objection(&again, caught_by) {
            return Some(format!("seed {}: {objection}", seed - 1));
        }
    }
    None
}

fn assert_caught(is_real: bool) {
    let bugs = Vec::from_iter(bugs().into_iter().filter(|bug| bug.faults.is_some() == is_real));
    let (untried, missed) = (Mutex::new(bugs.iter()), Mutex::new(Vec::new()));
    let next = || untried.lock().unwrap().next();
    let try_the_rest = || {
        while let Some(bug) = next() {
            match catch(bug) {
                Some(objection) => println!("{}: {}: {objection}", bug.name, bug.caught_by),
                None => missed.lock().unwrap().push(bug.name.as_str()),
            }
        }
    };
    // Two at a time, since a run of real processes mostly waits.
    std::thread::scope(|scope| {
        scope.spawn(try_the_rest);
        try_the_rest();
    });
    assert_eq!(missed.into_inner().unwrap(), [""; 0]);
}

#[test]
#[ignore = "needs cargo"]
fn seeded_source_with_no_bug_on_is_clean() {
    assert_eq!(chaos("none", "simulate --count 20")["conclusion"], "clean");
}

#[test]
#[ignore = "needs cargo"]
fn seeded_bugs_are_caught_in_the_simulation() {
    assert_caught(false);
}

#[test]
#[ignore = "needs root, libfaketime and cargo"]
fn seeded_bugs_are_caught_in_real_processes() {
    assert_caught(true);
}
