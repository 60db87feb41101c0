//! Short runs of `rackem chaos run`. They are a test binary of their own, so that nothing else loads the host.

use std::process::Command;
use std::sync::Mutex;

use serde_json::Value;

/// Gives the run's figures. A failed run's folder is kept.
fn clean_run(words: &str) -> Value {
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock();
    let folder = tempfile::Builder::new().prefix("rackem-chaos-").tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_rackem"));
    let output =
        command.args(["chaos", "run", "--json", "--out"]).arg(folder.path()).args(words.split(' ')).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "see {}\n{stdout}{stderr}", folder.keep().display());
    assert!(std::fs::read_to_string(folder.path().join("report.html")).unwrap().contains("No violation"));
    serde_json::from_str::<Value>(&stdout).unwrap()["figures"].clone()
}

#[track_caller]
fn assert_has(figure: &Value, words: &str) {
    words.split(", ").for_each(|word| assert!(figure.as_str().unwrap().contains(word), "{figure} lacks {word}"));
}

#[test]
fn the_promises_hold_behind_proxies() {
    let kinds = "kill, pause, restart, partition, loss, delay, reboot, trouble, membership, snapshot, bit-flip";
    let figures = clean_run(&format!("--proxy --seed 1 --for 20s --faults {}", kinds.replace(' ', "")));
    assert_has(&figures["faults"], kinds);
    assert_has(&figures["logged"], "learners promoted");
    assert!(!figures["preemptions"].as_str().unwrap().starts_with('0'), "{figures}");
}

#[test]
fn the_promises_hold_without_budgets() {
    assert_has(&clean_run("--proxy --seed 2 --for 5s --faults kill,trouble")["preemptions"], "no budgets");
}

#[test]
#[ignore = "needs root, iproute2, e2fsprogs and libfaketime"]
fn the_promises_hold_in_namespaces() {
    let figures = clean_run("--seed 1 --for 90s");
    assert_has(&figures["faults"], "power-cut, full-disk, stalled-disk, clock-jump, bit-flip, membership, partition");
    assert_has(&figures["logged"], "snapshots installed, stops for a full disk, wrong clock, learners promoted");
}

#[test]
fn bad_choices_are_refused() {
    for (words, cause) in [
        ("--proxy --faults power-cut", "needs root"),
        ("--faults fire", "bit-flip"),
        ("--for 2d", "at most 1d"),
        ("--out /", "not an empty"),
    ] {
        let output =
            Command::new(env!("CARGO_BIN_EXE_rackem")).args(["chaos", "run"]).args(words.split(' ')).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && stderr.contains(cause), "{words}: {stderr}");
    }
}

#[test]
fn the_manuals_commands_parse() {
    let page = include_str!("../../docs/chaos.md");
    let lines: Vec<_> = page.lines().filter_map(|line| line.strip_prefix("rackem chaos ")).collect();
    assert_eq!(lines.len(), 2);
    for line in lines {
        // They take minutes. The flags before `--help` are still checked.
        let mut command = Command::new(env!("CARGO_BIN_EXE_rackem"));
        let output = command.arg("chaos").args(line.split(' ')).arg("--help").output().unwrap();
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    }
}
