//! What is found out about a job that hangs or loses a tray: NCCL's RAS, the stall hook, tails and last lines.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

fn busy_cluster(trays: u32) -> Cluster {
    let cluster = Cluster::start(&format!("--trays {trays}"), "[health], stall_timeout = '1s'");
    (1..=trays).for_each(|tray| drop(cluster.rackem(&format!("dev fault r1t0{tray} busy")).ok()));
    cluster
}

/// Waits until the made-up ranks that meet in this folder have answered so many more times.
fn await_answers(cluster: &Cluster, folder: &str, more: usize) {
    let answers = || cluster.read(&format!("{folder}/answers")).len();
    let before = answers();
    until("RAS is asked", || (answers() >= before + more).then_some(()));
}

#[track_caller]
fn await_reason(cluster: &Cluster, id: u64, text: &str) {
    until(text, || cluster.job(id)["reason"].as_str()?.contains(text).then_some(()));
}

#[test]
fn ras_names_the_rank_and_tray_that_are_behind_or_dead() {
    let cluster = &busy_cluster(3);
    let submit = |folder: &str, release: u32, options: &str| {
        // The task outlives its rank, as a launcher may.
        let script = format!("{BINARY} dev nccl {folder} {release}; exec sleep 600");
        let id = cluster.submit(&format!("-N 3 --tasks-per-node 2 --gpus-per-node 1 {options}"), &script);
        await_answers(cluster, folder, 4);
        id
    };
    std::thread::scope(|scope| {
        for (folder, release) in [("json", 23_007), ("text", 22_707)] {
            scope.spawn(move || {
                let id = submit(folder, release, "");
                cluster.write(&format!("{folder}/stuck.5"), "");
                await_reason(cluster, id, "rank 5 (r1t03) is behind in NCCL's collectives; no collective");
                fs::remove_file(cluster.path(&format!("{folder}/stuck.5"))).unwrap();
                until("the flag clears", || (cluster.job(id)["stalled"] == false).then_some(()));
            });
        }
        scope.spawn(move || {
            let id = submit("frozen", 23_007, "");
            cluster.write("frozen/pause", "");
            await_answers(cluster, "frozen", 4);
            let rank = cluster.read("frozen/rank.5").split(' ').next().unwrap().parse().unwrap();
            signal(rank, Signal::STOP);
            await_reason(cluster, id, "rank 5 (r1t03) is dead, by NCCL's account; no collective");
            signal(rank, Signal::CONT);
        });
        // This release's JSON lacks a comma once a rank is missing.
        let id = submit("dead", 22_807, "--requeue-on stall --max-attempts 1");
        cluster.write("dead/pause", "");
        // Two nodes ask, at most four times in a timeout.
        await_answers(cluster, "dead", 14);
        let job = cluster.job(id);
        assert!(job["state"] == "running" && job["stalled"] == false, "{job:#}");
        signal(cluster.read("dead/rank.3").split(' ').next().unwrap().parse().unwrap(), Signal::KILL);
        // Only what the others launch after an answer has lacked the rank shows that they wait for it.
        await_answers(cluster, "dead", 8);
        fs::remove_file(cluster.path("dead/pause")).unwrap();
        let failure = &cluster.reach(id, "failed")["attempts"][0]["first_failure"];
        assert_eq!([&failure["node"], &failure["rank"]], [&json!("r1t02"), &json!(3)], "{failure}");
        assert!(failure["message"].as_str().unwrap().starts_with("rank 3 (r1t02) is dead"), "{failure}");
    });
}

#[test]
fn each_launch_has_its_own_ras_address_and_no_other_is_asked() {
    let cluster = busy_cluster(2);
    let address = |inherited: &str| {
        let mut run = cluster.script("run -N 2 --gpus-per-node 0", "echo $NCCL_RAS_ADDR");
        BTreeSet::from_iter(Ran::of(run.env("NCCL_RAS_ADDR", inherited)).ok().lines().map(String::from))
    };
    assert_eq!(address("localhost:1"), ["localhost:1".into()].into());
    let own = address("127.128.0.1:28028");
    assert!(own.len() == 2 && own.iter().all(|one| one.starts_with("127.") && one.ends_with(":28028")), "{own:?}");

    let options = "--nodelist r1t01 --gpus-per-node 1";
    cluster.submit(options, "echo $NCCL_RAS_ADDR > address; exec sleep 600");
    let taken = cluster.lines("address", 1);
    cluster
        .submit(&format!("{options} --env NCCL_RAS_ADDR={}", taken.trim()), &format!("exec {BINARY} dev nccl other"));
    until("the other job listens", || cluster.path("other/rank.0").exists().then_some(()));
    cluster.submit(options, &format!("exec {BINARY} dev nccl plain"));
    await_answers(&cluster, "plain", 4);
    assert_eq!(cluster.read("other/answers"), "");
}

#[test]
fn the_stall_hook_runs_once_on_every_node_before_the_restart() {
    let cluster = busy_cluster(2);
    let folder = cluster.path("").display().to_string();
    let hook = format!(
        "#!/bin/sh\ncd {folder}; echo $RACKEM_NODE >> runs; [ $RACKEM_NODE = r1t01 ] || {{ {}; }}
        echo pids $RACKEM_PIDS; kill -0 $(cat pid.*) && echo all alive >&2; exit 3",
        wait_for("go")
    );
    for tray in ["r1t01", "r1t02"] {
        let name = format!("dev/trays/{tray}/stall/dump");
        cluster.write(&name, &hook);
        fs::set_permissions(cluster.path(&name), PermissionsExt::from_mode(0o755)).unwrap();
    }
    let script = "echo $$ > pid.$RANK; [ $RANK = 1 ] || touch $RACKEM_HEARTBEAT_FILE; exec sleep 600";
    let id = cluster.submit("-N 2 --requeue-on stall --max-attempts 1", script);
    cluster.lines("runs", 2);
    until("the first node's is done", || {
        cluster.rackem(&format!("logs {id} --stall-hook")).stdout.contains("r1t01").then_some(())
    });
    cluster.restart("r1t02");
    assert_eq!(cluster.job(id)["state"], "running");
    cluster.write("go", "");
    assert_eq!(cluster.reach(id, "failed")["attempts"][0]["outcome"], "stalled");

    let of_node = |rank: u32| {
        let pid = cluster.read(&format!("pid.{rank}"));
        format!("==> r1t0{} <==\npids {pid}all alive\nrackem: it exited with status 3\n", rank + 1)
    };
    assert_eq!(cluster.rackem(&format!("logs {id} --stall-hook")).ok(), of_node(0) + &of_node(1));
    assert_eq!(cluster.read("runs").lines().count(), 2);
    let mut by_another = cluster.command(&format!("logs {id} --stall-hook"));
    let refused = Ran::of(by_another.env("RACKEM_CONFIG", cluster.user("eve")));
    assert!(refused.status != 0 && refused.stdout.is_empty() && refused.stderr.contains("belongs to"), "{refused:?}");
}

#[test]
fn a_tail_has_each_tasks_last_lines_and_then_all_that_follows() {
    let cluster = Cluster::start("--trays 2", "");
    let script = format!("seq -f $RACKEM_ATTEMPT.$RANK.%g 9000; {}; echo end $RANK; echo done", wait_for("go"));
    let id = cluster.submit("-N 2", &script);
    let tail = |options: &str| cluster.rackem(&format!("logs {id} {options}")).stdout;
    until("all is written", || (tail("--tail 2") == "1.0.8999\n1.0.9000\n1.1.8999\n1.1.9000\n").then_some(()));
    cluster.rackem(&format!("requeue {id}")).ok();
    until("the next attempt has written", || (tail("--tail 1") == "2.0.9000\n2.1.9000\n").then_some(()));
    assert_eq!([tail("--tail 1 --attempt 1 --rank 1"), tail("--tail 0")], ["1.1.9000\n", ""]);

    let followed = fs::File::create(cluster.path("followed")).unwrap();
    let mut follower =
        Running(cluster.command(&format!("logs {id} -f -n 1 --rank 1")).stdout(followed).spawn().unwrap());
    cluster.lines("followed", 1);
    cluster.kill("r1t02");
    cluster.write("go", "");
    cluster.restart("r1t02");
    assert!(follower.0.wait().unwrap().success());
    assert_eq!(cluster.read("followed"), "2.1.9000\nend 1\ndone\n");
}

#[test]
fn a_dead_trays_last_lines_are_readable_and_outlive_the_leader() {
    let cluster = Cluster::start("--trays 3", "node_timeout = '5m'");
    let script = "echo step $RANK; echo loss $RANK; exec sleep 600";
    let id = cluster.submit("--nodelist r1t[01-02] --tasks-per-node 2 --no-requeue", script);
    cluster.reach(id, "running");
    // Only a node's silence shows whether the leader has its lines, and its daemon needs a few seconds to send them.
    let lines =
        "the last lines that r1t02 sent before it went silent:\nrackem: r1t02| 2: step 2\nrackem: r1t02| 2: loss 2\n";
    until("the leader has the lines", || {
        std::thread::sleep(std::time::Duration::from_secs(4));
        cluster.kill("r1t02");
        let has_them = cluster.rackem(&format!("logs {id} --rank 2")).stderr.contains(lines);
        if !has_them {
            cluster.restart("r1t02");
        }
        has_them.then_some(())
    });
    cluster.write("hasty.toml", "policy.node_timeout = '3s'");
    cluster.rackem("config apply hasty.toml").ok();
    let stored = json!(["2: step 2", "2: loss 2", "3: step 3", "3: loss 3"]);
    until("they are stored", || {
        (cluster.job(id)["attempts"][0]["first_failure"]["last_lines"] == stored).then_some(())
    });
    cluster.restart("c1");
    let logs = cluster.rackem(&format!("logs {id} --rank 3 --tail 1"));
    assert!(logs.stderr.ends_with("went silent:\nrackem: r1t02| 3: loss 3\n"), "{logs:?}");
    assert!(cluster.rackem(&format!("job {id}")).ok().contains("The last lines of r1t02 in attempt 1:"));

    let mut by_another = cluster.command(&format!("job {id} --json"));
    let seen = Ran::of(by_another.env("RACKEM_CONFIG", cluster.user("eve"))).ok();
    assert!(seen.contains("r1t02") && !seen.contains("loss 3"), "{seen}");
}
