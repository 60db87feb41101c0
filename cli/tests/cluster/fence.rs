//! `--fence-after`: a node that is cut off stops its tasks before the next attempt starts.

use rustix::process::Signal;

use crate::harness::*;

/// The first attempt notes its pid and ignores SIGTERM. The second says whether that process is still there.
const SCRIPT: &str = r#"
    if [ $RACKEM_ATTEMPT = 1 ]; then trap '' TERM; echo $$ > first; while [ -e config.toml ]; do sleep 0.1; done
    elif kill -0 $(cat first); then echo overlap > second; else echo alone > second; fi"#;

fn second_attempt(policy: &str, options: &str) -> String {
    let cluster =
        Cluster::start("--trays 2", &format!("node_timeout = '2s', lost_timeout = '2s', grace = '1s', {policy}"));
    let id = cluster.submit(options, SCRIPT);
    cluster.lines("first", 1);
    let daemon = cluster.pid(cluster.reach(id, "running")["nodes"][0]["name"].as_str().unwrap());
    signal(daemon, Signal::STOP);
    let second = cluster.lines("second", 1);
    signal(daemon, Signal::CONT);
    second
}

#[test]
fn fenced_attempts_never_overlap_and_others_may() {
    assert_eq!(second_attempt("", "--fence-after 10s"), "alone\n");
    assert_eq!(second_attempt("fence_after = '10s'", ""), "alone\n");
    assert_eq!(second_attempt("fence_after = '10s'", "--fence-after 0"), "overlap\n");
}

#[test]
fn a_fence_is_renewed_only_by_a_leader_with_a_quorum() {
    let cluster = Cluster::start("--controllers 3 --trays 1", "");
    let script = format!("echo $$ >> pids; {}", wait_for("go"));
    let [fenced, free] = ["--fence-after 8s", ""].map(|fence| {
        let id = cluster.submit(&format!("--gpus-per-node 1 {fence}"), &script);
        cluster.lines("pids", id as usize);
        id
    });
    let pids: Vec<u32> = cluster.read("pids").lines().map(|pid| pid.parse().unwrap()).collect();
    // Its end shows that the fence has been renewed, through a handover and a daemon's restart.
    let clock = cluster.submit("--gpus-per-node 1", "sleep 10");
    cluster.rackem("cluster transfer").ok();
    cluster.restart("r1t01");
    cluster.reach(clock, "completed");
    assert_eq!((&cluster.job(fenced)["attempt"], is_running(pids[0])), (&1.into(), true));

    let leader = cluster.leader();
    let followers = || ["c1", "c2", "c3"].into_iter().filter(|name| *name != leader);
    followers().for_each(|name| cluster.kill(name));
    until("the fence closes", || (!is_running(pids[0])).then_some(()));
    assert!(is_running(pids[1]));
    followers().for_each(|name| cluster.restart(name));
    let message = cluster.reach_attempt(fenced, 2, "running")["attempts"][0]["first_failure"]["message"].clone();
    assert_eq!(message, "fenced: the node heard from no leader for 8s");
    cluster.write("go", "");
    assert_eq!(cluster.reach(free, "completed")["attempt"], 1);
}
