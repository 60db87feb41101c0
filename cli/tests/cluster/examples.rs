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
fn the_manuals_commands_and_files_work() {
    let cluster = Cluster::start("--racks 2 --controllers 3", "");
    cluster.write("topology.yaml", &blocks("docs/topology.md", "yaml").concat());
    let tables = [blocks("docs/topology.md", "toml"), blocks("docs/operating.md", "toml")].concat();
    // Budgets change the order of the queue, so they come last.
    let (budgets, tables): (Vec<_>, Vec<_>) =
        tables.into_iter().filter(|block| block.starts_with('[')).partition(|block| block.starts_with("[budgets"));
    cluster.write("config.toml", &tables.concat());
    cluster.rackem("topology apply topology.yaml").ok();
    assert!(cluster.rackem("config apply config.toml").ok().contains("+ rules.2.action"));

    let scripts = ["README.md", "docs/placement.md", "docs/operating.md"].map(|page| blocks(page, "sh")).concat();
    let (on_budgets, scripts): (Vec<_>, Vec<_>) = (scripts.into_iter().filter(|script| script.starts_with("rackem")))
        .partition(|script| script.starts_with("rackem budgets"));
    assert_eq!(scripts.len(), 4);
    let printed = Ran::of(&mut cluster.shell(&scripts.concat())).ok();
    assert!(printed.contains("rank 3 in r2 has channel 1") && printed.contains("Starts by"), "{printed}");

    cluster.write("config.toml", &budgets.concat());
    cluster.rackem("config apply config.toml").ok();
    assert!(Ran::of(&mut cluster.shell(&on_budgets.concat())).ok().contains("nlp/eval      0.5"));
}
