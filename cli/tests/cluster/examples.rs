//! The shipped examples, run as their comments say.

use crate::harness::*;

#[path = "../../../client/examples/gang.rs"]
#[expect(dead_code, reason = "its `main` reads the environment, which a test must not set")]
mod gang;

#[test]
fn the_sdk_example_runs() {
    let cluster = Cluster::start("--racks 2 --trays 2", "");
    assert_eq!(block_on(gang::run(cluster.client())), Ok(0));
    assert_eq!(cluster.rackem("logs 1 --rank 3").ok(), "rank 3: segment 1, block r2, channel 1\n");
}

#[test]
#[ignore = "needs torchrun on PATH"]
fn torchrun_finds_its_peers_with_no_flags() {
    let cluster = Cluster::start("--trays 4", "");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/torchrun/allreduce.py");
    let printed = Ran::of(cluster.command("run -N 4 --env GLOO_SOCKET_IFNAME=lo -- torchrun").arg(script)).ok();
    assert!(printed.contains("the sum over 16 ranks is 136\n"), "{printed}");
}

#[test]
#[ignore = "needs torchrun on PATH"]
fn torchrun_survives_a_dead_tray_with_the_same_result() {
    let cluster = Cluster::start("--trays 3", "node_timeout = '6s'");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/torchrun/train.py");
    let train = |options: &str, arguments: &str| {
        let words = format!("submit {options} --env GLOO_SOCKET_IFNAME=lo -- torchrun");
        let id = Ran::of(cluster.command(&words).arg(script).args(arguments.split(' '))).ok();
        id.trim().parse::<u64>().unwrap()
    };
    let logs = |id: u64| cluster.rackem(&format!("logs {id} --rank 0")).stdout;
    let result = |id| {
        cluster.reach(id, "completed");
        logs(id).lines().find(|line| line.starts_with("finished")).unwrap().to_owned()
    };
    let undisturbed = train("-N 1 --gpus-per-node 2", "calm.pt --steps 60");
    // It pauses between two checkpoints, so that the tray dies with work unsaved.
    let id = train("-N 2 --gpus-per-node 1 --spares 1", "hit.pt --steps 60 --pause-at 25");
    until("the job has paused", || logs(id).contains("pausing").then_some(()));
    let before = cluster.job(id);
    cluster.rackem(&format!("dev kill {} --power-off", before["nodes"][1]["name"].as_str().unwrap())).ok();

    assert_eq!(result(id), result(undisturbed));
    assert!(logs(id).contains("resuming after step 20\n"), "{}", logs(id));
    let after = cluster.job(id);
    assert_eq!(after["attempts"][0]["outcome"], "node_failed");
    assert_eq!(after["nodes"][1]["name"], before["spares"][0]["name"]);
}

#[test]
fn the_operators_tutorial_works() {
    let page = "docs/operator/README.md";
    let start = blocks(page, "text").remove(0);
    let flags = start.trim().strip_prefix("rackem dev ").unwrap();
    // The defaults of `rackem dev`, which the harness would lower.
    let cluster = Cluster::start(&format!("--racks 2 --controllers 3 {flags}"), "");
    let printed = Ran::of(&mut cluster.shell(&blocks(page, "sh").concat())).ok();
    for shown in ["follower", "vision", "noisy fan", "reservation.create"] {
        assert!(printed.contains(shown), "{shown}: {printed}");
    }
    cluster.reach(1, "completed");
    cluster.reach_node("r1t02", "ready");
    assert!(cluster.path("rackem.backup").exists());
}

fn changes_trays(script: &str) -> bool {
    script.contains("--burn-in") || script.contains("node remove")
}

#[test]
fn the_manual_burns_in_and_removes_trays() {
    let cluster = Cluster::start("--trays 7", "");
    cluster.write("soak.sh", "echo soaked $RACKEM_NODE");
    cluster.rackem("node drain r1t[01-04]").ok();
    let script =
        String::from_iter(blocks("docs/operator/nodes.md", "sh").into_iter().filter(|block| changes_trays(block)));
    assert_eq!(Ran::of(&mut cluster.shell(&script)).ok().matches("soaked r1t0").count(), 4);
    assert_eq!(cluster.node("r1t04")["state"], "ready");
    let listing = cluster.rackem("nodes --json").ok();
    assert!(listing.contains("r1t06") && !listing.contains("r1t07"), "{listing}");
}

#[test]
fn the_manuals_commands_and_files_work() {
    let cluster = Cluster::start("--racks 2 --controllers 3", "");
    cluster.write("topology.yaml", &blocks("docs/operator/topology.md", "yaml").concat());
    let tables = [blocks("docs/operator/topology.md", "toml"), blocks("docs/operator/teams.md", "toml")].concat();
    // Budgets change the order of the queue, so they come last.
    let (budgets, tables): (Vec<_>, Vec<_>) =
        tables.into_iter().filter(|block| block.starts_with('[')).partition(|block| block.starts_with("[budgets"));
    cluster.write("config.toml", &tables.concat());
    cluster.rackem("topology apply topology.yaml").ok();
    assert!(cluster.rackem("config apply config.toml").ok().contains("+ rules.2.action"));

    let scripts = ["README.md", "docs/researcher/placement.md", "docs/operator/nodes.md", "docs/operator/teams.md"]
        .map(|page| blocks(page, "sh"))
        .concat();
    let scripts = scripts.into_iter().filter(|script| script.starts_with("rackem") && !changes_trays(script));
    let (on_budgets, scripts): (Vec<_>, Vec<_>) = scripts.partition(|script| script.starts_with("rackem budgets"));
    assert_eq!(scripts.len(), 3);
    let printed = Ran::of(&mut cluster.shell(&scripts.concat())).ok();
    assert!(printed.contains("rank 3 in r2 has channel 1") && printed.contains("Starts by"), "{printed}");

    let resilient = Ran::of(&mut cluster.shell(&blocks("docs/researcher/failures.md", "sh").concat())).ok();
    assert_eq!(cluster.job(resilient.trim().parse().unwrap())["requeue_on"], serde_json::json!(["failure", "stall"]));

    cluster.write("config.toml", &budgets.concat());
    cluster.rackem("config apply config.toml --force").ok();
    assert!(Ran::of(&mut cluster.shell(&on_budgets.concat())).ok().contains("nlp/eval      0.5"));
}

#[test]
fn the_researchers_tutorial_works() {
    let cluster = Cluster::start("--trays 4", "");
    cluster.write("train.py", include_str!("../../../examples/torchrun/train.py"));
    cluster.write(
        "torchrun",
        "#!/bin/sh -e\ntest -f $1\necho $1 $2 on node $PET_NODE_RANK of $PET_NNODES\nexec sleep 600\n",
    );
    Ran::of(&mut cluster.shell("chmod +x torchrun")).ok();
    let follow = |block: &str| Ran::of(&mut cluster.shell(&format!("PATH=$PWD:$PATH\n{block}"))).ok();
    let tutorial = blocks("docs/researcher/README.md", "sh");
    let [first, train, watch, why, output, cancel] = &tutorial[..] else { panic!("{tutorial:?}") };

    assert!(follow(first).contains("rank 1 runs on r1t0"));
    assert_eq!(follow(train), "2\n");
    cluster.reach(2, "running");
    assert!(follow(watch).contains("running"));
    assert!(follow(why).contains("waiting for resources"));
    until("the last node has printed", || follow(output).contains("train.py model.pt on node 3 of 4").then_some(()));
    follow(cancel);
    cluster.reach(2, "cancelled");
    cluster.reach(3, "cancelled");
}
