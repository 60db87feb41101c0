//! Two attempts of a job never run at once, and an outage of the controllers pauses nothing.

use rustix::process::Signal;

use crate::harness::*;

const QUICK: &str = "node_timeout = '4s', lost_timeout = '2s', grace = '20s'";
/// Rank 0 notes its attempt again and again, and does so at SIGTERM too, as a checkpoint would be written.
const WRITER: &str = r#"
    write() { [ $RANK = 0 ] && echo $RACKEM_ATTEMPT >> checkpoint; }
    [ $RANK = 0 ] && echo $$ >> pids && trap write TERM
    while [ ! -e go ] && [ -e config.toml ]; do write; sleep 0.1; done; true"#;

fn first_node(cluster: &Cluster, id: u64) -> String {
    cluster.lines("checkpoint", 1);
    cluster.reach(id, "running")["nodes"][0]["name"].as_str().unwrap().to_owned()
}

fn first_pid(cluster: &Cluster) -> u32 {
    cluster.read("pids").lines().next().unwrap().parse().unwrap()
}

/// Waits for so many more writes, each a tenth of a second or more after the last.
fn await_writes(cluster: &Cluster, more: usize) {
    cluster.lines("checkpoint", cluster.read("checkpoint").lines().count() + more);
}

#[test]
fn attempts_never_overlap_when_a_daemon_is_down() {
    for (flags, nodes) in [("", 2), ("--unenforced", 1)] {
        let cluster = Cluster::start(&format!("--racks 2 --trays 2 {flags}"), QUICK);
        let id = cluster.submit(&format!("-N {nodes}"), WRITER);
        let node = first_node(&cluster, id);
        cluster.kill(&node);
        cluster.reach_attempt(id, 2, "running");
        await_writes(&cluster, 10);
        assert!(is_running(first_pid(&cluster)));
        cluster.restart(&node);
        until("the first attempt is killed", || (!is_running(first_pid(&cluster))).then_some(()));
        let writes = cluster.read("checkpoint");
        assert!(writes.lines().is_sorted() && writes.ends_with("2\n"), "{writes}");
    }
}

#[test]
fn a_cancelled_job_has_stopped_writing_although_its_node_is_silent() {
    let cluster = Cluster::start("--trays 2", QUICK);
    let id = cluster.submit("", WRITER);
    let daemon = cluster.pid(&first_node(&cluster, id));
    signal(daemon, Signal::STOP);
    cluster.rackem(&format!("cancel {id}")).ok();
    cluster.reach(id, "cancelled");
    let writes = cluster.read("checkpoint");
    cluster.reach(cluster.submit("", "sleep 1"), "completed");
    signal(daemon, Signal::CONT);
    until("its task is killed", || (!is_running(first_pid(&cluster))).then_some(()));
    assert_eq!(cluster.read("checkpoint"), writes);
}

#[test]
fn a_job_runs_through_an_outage_and_a_daemon_that_is_away_meanwhile_costs_a_pause() {
    let cluster = Cluster::start("--racks 2 --trays 2", QUICK);
    let id = cluster.submit("", WRITER);
    let node = first_node(&cluster, id);
    cluster.kill("c1");
    await_writes(&cluster, 60);
    cluster.kill(&node);
    let mut last = (String::new(), std::time::Instant::now());
    until("the task is frozen", || {
        let writes = cluster.read("checkpoint");
        if writes != last.0 {
            last = (writes, std::time::Instant::now());
        }
        (last.1.elapsed().as_secs() >= 2).then_some(())
    });
    cluster.restart(&node);
    await_writes(&cluster, 10);
    cluster.restart("c1");
    cluster.write("go", "");
    assert_eq!(cluster.reach(id, "completed")["attempt"], 1);
}

#[test]
fn a_node_that_reaches_no_witnesses_runs_on_and_its_job_waits_for_it() {
    let cluster = Cluster::start("--trays 2", QUICK);
    // It listens on its own address, and the two have none in common.
    let settings = cluster.read("dev/nodes/r1t02/node.toml");
    cluster.write("dev/nodes/r1t02/node.toml", &settings.replace("address = \"127.0.0.1\"", "address = \"::1\""));
    cluster.restart("r1t02");
    let has_none = |node| cluster.node(node)["reason"].as_str().is_some_and(|text| text.contains("the witnesses"));
    until("it is exempt", || has_none("r1t01").then_some(()));
    assert!(cluster.rackem("doctor cluster").stdout.contains("cannot reach the witnesses"));
    let id = cluster.submit("--nodelist r1t01", WRITER);
    first_node(&cluster, id);
    cluster.kill("c1");
    await_writes(&cluster, 50);
    cluster.restart("c1");
    cluster.kill("r1t01");
    let waits = |reason: &str| reason.contains("the witnesses could not be reached from there");
    until("the job says why it waits", || cluster.job(id)["reason"].as_str().is_some_and(waits).then_some(()));
    cluster.rackem("node confirm-dead r1t01").ok();
    cluster.reach(id, "pending");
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
