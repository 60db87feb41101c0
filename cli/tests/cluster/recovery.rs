//! Daemons, supervisors and whole trays that die under running jobs.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

const QUICK: &str = "node_timeout = '5s', grace = '1s'";

#[test]
fn a_restarted_daemon_adopts_its_job() {
    let cluster = Cluster::start("--trays 1", "");
    let id = cluster.submit("", &format!("echo $$ >> starts; {}", wait_for("go")));
    let task = cluster.lines("starts", 1);
    cluster.reach(id, "running");
    cluster.kill("r1t01");
    cluster.reach_node("r1t01", "suspect");
    cluster.restart("r1t01");
    assert_eq!(cluster.reach_node("r1t01", "ready")["jobs"], json!([id]));
    assert!(is_running(task.trim().parse().unwrap()));
    cluster.write("go", "");
    assert_eq!(cluster.reach(id, "completed")["attempt"], 1);
    assert_eq!(cluster.read("starts"), task);
}

/// Ends the task while its daemon is away, and waits until it has.
fn finish_unseen(cluster: &Cluster) {
    let task = cluster.lines("starts", 1).trim().parse().unwrap();
    cluster.write("go", "");
    until("the task has ended", || (!is_running(task)).then_some(()));
}

#[test]
fn an_exit_while_the_daemon_is_down_is_reported() {
    let cluster = Cluster::start("--trays 1", "");
    let id = cluster.submit("", &format!("echo $$ >> starts; {}; exit 7", wait_for("go")));
    cluster.reach(id, "running");
    cluster.kill("r1t01");
    finish_unseen(&cluster);
    cluster.restart("r1t01");
    assert_eq!(cluster.reach(id, "failed")["exit_code"], 7);
    assert_eq!(cluster.read("starts").lines().count(), 1);
}

#[test]
fn a_success_that_arrives_after_the_node_was_given_up_completes_the_job() {
    let cluster = Cluster::start("--trays 2", "node_timeout = '12s', lost_timeout = '1s'");
    let id = cluster.submit("--nodelist r1t01", &format!("echo $$ >> starts; {}", wait_for("go")));
    cluster.lines("starts", 1);
    cluster.reach(id, "running");
    cluster.kill("r1t01");
    // Before its permit lapses.
    finish_unseen(&cluster);
    cluster.reach(id, "pending");
    cluster.restart("r1t01");
    cluster.reach(id, "completed");
    assert_eq!(cluster.read("starts").lines().count(), 1);
}

#[test]
fn a_lost_node_requeues_its_gang_and_quarantines_its_channel() {
    let cluster = Cluster::start("--trays 3", QUICK);
    let script = format!("echo $$ > pid.$RACKEM_JOB_ID.$RACKEM_ATTEMPT.$RANK; {}", wait_for("never"));
    let [requeued, failed] =
        ["", "--no-requeue"].map(|flag| cluster.submit(&format!("-N 2 --gpus-per-node 2 {flag}"), &script));
    let before = cluster.reach(requeued, "running");
    cluster.reach(failed, "running");
    let stranded = cluster.lines("pid.1.1.1", 1).trim().parse().unwrap();
    cluster.rackem("node confirm-dead r1t02").fails(1, "is answering");
    cluster.kill("r1t02");

    let after = cluster.reach_attempt(requeued, 2, "running");
    assert_eq!(
        (&after["attempts"][0]["outcome"], &after["attempts"][1]["hostlist"]),
        (&json!("node_failed"), &json!("r1t[01,03]"))
    );
    assert_ne!(after["nodes"][0]["imex_channel"], before["nodes"][0]["imex_channel"]);
    assert_eq!(cluster.reach(failed, "failed")["reason"], "r1t02: the node stopped answering");
    let node = cluster.node("r1t02");
    assert_eq!((&node["state"], &node["imex_channels"]), (&json!("down"), &json!([1, 2])));

    cluster.rackem("node confirm-dead r1t02").ok();
    assert_eq!(cluster.node("r1t02")["jobs"], json!([]));
    // The operator was wrong. What the node still runs is killed as it comes back.
    assert!(is_running(stranded));
    cluster.restart("r1t02");
    until("the stray task is killed", || (!is_running(stranded)).then_some(()));
}

#[test]
fn a_killed_supervisor_or_a_reboot_requeues_the_job() {
    for mode in ["", "--unenforced"] {
        let cluster = Cluster::start(&format!("--trays 1 {mode}"), "");
        let id = cluster.submit("", &format!("echo $PPID $$ > pids.$RACKEM_ATTEMPT; {}", wait_for("never")));
        let pids = |attempt: u32| -> Vec<u32> {
            cluster.reach_attempt(id, attempt, "running");
            cluster.lines(&format!("pids.{attempt}"), 1).split_whitespace().map(|pid| pid.parse().unwrap()).collect()
        };
        let first = pids(1);
        signal(first[0], Signal::KILL);
        let second = pids(2);
        cluster.write("dev/trays/r1t01/boot_id", "another-boot\n");
        cluster.restart("r1t01");
        pids(3);
        assert!(!is_running(first[1]) && !is_running(second[1]));
        let attempts = &cluster.job(id)["attempts"];
        let causes = [0, 1].map(|i| attempts[i]["first_failure"]["message"].as_str().unwrap());
        assert_eq!(causes, ["the attempt lost its supervisor", "the node rebooted"]);
    }
}

#[test]
fn a_hung_supervisor_does_not_keep_a_cancelled_job_alive() {
    let cluster = Cluster::start("--trays 1", QUICK);
    let id = cluster.submit("", &format!("echo $PPID $$ > pids; {}", wait_for("never")));
    let pids: Vec<u32> = cluster.lines("pids", 1).split_whitespace().map(|pid| pid.parse().unwrap()).collect();
    signal(pids[0], Signal::STOP);
    cluster.rackem(&format!("cancel {id}")).ok();
    cluster.reach(id, "cancelled");
    assert!(!is_running(pids[1]));
    assert_eq!(cluster.node("r1t01")["jobs"], json!([]));
}
