//! Short runs of `rackem chaos run`. They are a test binary of their own, so that nothing else loads the host.

use std::process::Command;
use std::sync::Mutex;

use serde_json::Value;

/// Gives the figures of a run with no violation, in which at least the `busy` checkers judged something.
/// A run this short may leave others idle. A failed run's folder is kept.
fn sound_run(words: &str, busy: &str) -> Value {
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock();
    let folder = tempfile::Builder::new().prefix("rackem-chaos-").tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_rackem"));
    let output =
        command.args(["chaos", "run", "--json", "--out"]).arg(folder.path()).args(words.split(' ')).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    let result: Value = serde_json::from_str(&stdout).unwrap_or_default();
    let status = match result["conclusion"].as_str() {
        Some("clean" | "partial") => 0,
        Some("inconclusive") => 3,
        _ => panic!("see {}\n{stdout}{stderr}", folder.keep().display()),
    };
    assert_eq!(output.status.code(), Some(status), "{stderr}");
    let idle = result["judged_nothing"].as_array().unwrap();
    assert!(busy.split(' ').all(|name| !idle.contains(&name.into())), "{stderr}");
    assert_eq!(result["clean"], idle.is_empty());
    assert!(std::fs::read_to_string(folder.path().join("report.html")).unwrap().contains("no violation"));
    result["figures"].clone()
}

#[track_caller]
fn assert_has(figure: &Value, words: &str) {
    words.split(", ").for_each(|word| assert!(figure.as_str().unwrap().contains(word), "{figure} lacks {word}"));
}

#[test]
fn the_promises_hold_behind_proxies() {
    let kinds =
        "kill, pause, restart, partition, loss, delay, reboot, trouble, membership, snapshot, bit-flip, rotate-ca";
    let figures = sound_run(
        &format!("--proxy --seed 1 --for 20s --faults {}", kinds.replace(' ', "")),
        "linearizable P1 P2 P3 P4 P5 P6 P8 P9 P10 P11 P13",
    );
    assert_has(&figures["faults"], kinds);
    assert_has(&figures["logged"], "learners promoted");
    assert!(!figures["preemptions"].as_str().unwrap().starts_with('0'), "{figures}");
}

#[test]
fn the_promises_hold_without_budgets() {
    let figures = sound_run("--proxy --seed 2 --for 5s --faults kill,trouble", "linearizable P1 P2 P3 P4 P6 P8 P10");
    assert_has(&figures["preemptions"], "no budgets");
}

#[test]
fn the_promises_hold_for_roles_and_slices() {
    sound_run("--proxy --seed 9 --for 10s --faults kill,reboot,trouble", "P3 P4 P5 P6 P8 P11 slices roles");
}

#[test]
#[ignore = "needs root, iproute2, e2fsprogs and libfaketime"]
fn the_promises_hold_in_namespaces() {
    let figures =
        sound_run("--seed 1 --for 90s", "linearizable P1 P2 P3 P4 P5 P6 P8 P9 P10 P11 P12 P13 warning repair hook");
    assert_has(&figures["faults"], "power-cut, full-disk, stalled-disk, clock-jump, bit-flip, membership, partition");
    assert_has(&figures["faults"], "outage, bad-tray, bad-check, rotate-ca");
    assert_has(&figures["logged"], "snapshots installed, stops for a full disk, wrong clock, learners promoted");
}

#[test]
fn a_simulation_in_which_a_checker_judged_nothing_is_not_clean() {
    let simulate = |words: String| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rackem"));
        let output = command.args(["chaos", "simulate", "--json"]).args(words.split(' ')).output().unwrap();
        let result: Value = serde_json::from_slice(&output.stdout).unwrap();
        (result, output.status.code(), String::from_utf8_lossy(&output.stderr).into_owned())
    };
    // An even seed has no budgets.
    let (result, status, stderr) = simulate("--seed 2 --count 1".into());
    assert_eq!((&result["clean"], &result["conclusion"], status), (&false.into(), &"partial".into(), Some(0)));
    assert!(stderr.contains("P9") && stderr.contains("judged nothing"), "{stderr}");

    let mut pairs = (0..50).map(|pair| simulate(format!("--seed {} --count 2", pair * 2)));
    let (result, status, stderr) = pairs.find(|(result, ..)| result["clean"] == false).unwrap();
    assert_eq!((&result["conclusion"], status), (&"inconclusive".into(), Some(3)));
    assert!(stderr.contains(result["judged_nothing"][0].as_str().unwrap()), "{stderr}");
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
    let page = include_str!("../../docs/contributor/chaos.md");
    let lines: Vec<_> = page.lines().filter_map(|line| line.strip_prefix("rackem chaos ")).collect();
    assert_eq!(lines.len(), 2);
    for line in lines {
        // They take minutes. The flags before `--help` are still checked.
        let mut command = Command::new(env!("CARGO_BIN_EXE_rackem"));
        let output = command.arg("chaos").args(line.split(' ')).arg("--help").output().unwrap();
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    }
}
