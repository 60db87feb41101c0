//! `demo`, `dev`, and a cluster made by hand.

use std::process::{Command, Stdio};

use crate::harness::*;

#[test]
fn the_demo_runs_and_cleans_up() {
    let temporary = tempfile::tempdir().unwrap();
    let story = Ran::of(Command::new(BINARY).arg("demo").current_dir("/").env("TMPDIR", temporary.path())).ok();
    assert!(story.contains("Nothing was lost") && story.contains("1 in r1, 1 in r2"), "{story}");
    assert_eq!(temporary.path().read_dir().unwrap().count(), 0);
}

#[test]
fn dev_stops_its_jobs_and_starts_again_with_the_same_state() {
    let flags = "--controllers 3 --trays 2";
    let mut cluster = Cluster::start(flags, "");
    let id = cluster.submit("", &format!("echo $$ >> pids; {}", wait_for("go")));
    let task = cluster.lines("pids", 1).trim().parse().unwrap();
    cluster.rackem("node drain r1t02").ok();
    cluster.restart("c1");
    let (processes, old_port) = (["c1", "c2", "r1t01"].map(|name| cluster.pid(name)), cluster.address("c2"));
    cluster.rackem("dev --dir dev").fails(1, "is in use by process");

    cluster.dev = None;
    until("everything has ended", || processes.into_iter().chain([task]).all(|pid| !is_running(pid)).then_some(()));
    cluster.rackem("dev --dir dev --trays 3").fails(2, "was made with 3 controllers and the trays r1t[01-02]");
    let _squatter = std::net::TcpListener::bind(old_port);
    cluster.launch(flags, &[]);
    assert_eq!(cluster.node("r1t02")["state"], "drained");
    let job = cluster.reach_attempt(id, 2, "running");
    assert_eq!(job["attempts"][0]["first_failure"]["message"], "the node was shut down");
}

#[test]
fn a_cluster_is_made_from_init_and_the_two_daemons() {
    let cluster = Cluster::unstarted("");
    // A loopback address of this test's own, so that the default ports are free on it.
    let host = format!("127.{}.{}.1", rand::random_range(1..255), rand::random_range(1..255));
    cluster.rackem("cluster init --dir dev --controller a=h --controller b=i").fails(2, "1, 3 or 5 controllers");
    cluster.write("config.toml", "policy.allow_root = true");
    cluster.rackem(&format!("cluster init --dir dev --controller c1={host} --nodes n1 --config config.toml")).ok();
    cluster.rackem("cluster init --dir dev --nodes n[1-2]").ok();
    cluster.rackem("dev --dir dev").fails(2, "has its own client.toml");
    let start = |words: &str| {
        let log = std::fs::File::options().create(true).append(true).open(cluster.path("log")).unwrap();
        Running(
            cluster.command(words).args(["--log-format", "json"]).stdout(Stdio::null()).stderr(log).spawn().unwrap(),
        )
    };
    let _controller = start("controller --dir dev/controllers/c1");
    let _nodes = ["n1", "n2"].map(|node| {
        let file = format!("dev/nodes/{node}/node.toml");
        cluster.write(&file, &(cluster.read(&file) + "unenforced = true\nrun_as_self = true\n[made_up]\ngpus = 0\n"));
        start(&format!("node-daemon --dir dev/nodes/{node}"))
    });
    until("both nodes have joined", || (cluster.json("nodes").as_array().unwrap().len() == 2).then_some(()));
    assert_eq!(Ran::of(&mut cluster.script("run -N 2", "echo $MASTER_ADDR")).ok(), "n1\nn1\n");
    let events: Vec<serde_json::Value> =
        cluster.read("log").lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    assert!(events.iter().any(|event| event["message"] == "allocated" && event["job"] == 1 && event["nodes"] == 2));
}
