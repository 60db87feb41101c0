//! Trays that work alone and not with others, and the list of an IMEX domain's nodes.

use crate::harness::*;

fn fault(cluster: &Cluster, words: &str) {
    cluster.rackem(&format!("dev fault {words}")).ok();
}

#[track_caller]
fn says(cluster: &Cluster, node: &str, text: &str) {
    until(&format!("{node}: {text}"), || cluster.node(node)["reason"].as_str()?.contains(text).then_some(()));
}

fn gang(cluster: &Cluster, options: &str) -> String {
    Ran::of(&mut cluster.script(&format!("run {options}"), "[ $RANK != 0 ] || echo $RACKEM_NODES")).ok()
}

fn sinfo(cluster: &Cluster, options: &str) -> String {
    cluster.rackem("slurm install bin").ok();
    crate::slurm::sh(cluster, &format!("sinfo -h {options}")).ok()
}

/// Restarts the trays' daemons with other settings.
fn reconfigure(cluster: &Cluster, nodes: &[&str], change: impl Fn(String) -> String) {
    for node in nodes {
        let file = format!("dev/nodes/{node}/node.toml");
        cluster.write(&file, &change(cluster.read(&file)));
        cluster.restart(node);
    }
}

#[test]
fn a_tray_that_is_cut_off_takes_only_jobs_of_one_node() {
    let cluster = Cluster::start("--trays 4", "");
    reconfigure(&cluster, &["r1t01"], |text| text.replace(r#"settle_time = "5s""#, r#"settle_time = "1h""#));
    // Its peers need no dead tray, and the tray's own service calls itself ready.
    cluster.rackem("dev kill r1t04 --power-off").ok();
    for (trouble, cause) in [
        ("imex cut-off", "no multi-node work: its nvidia-imex is not connected to r1t[02-03]"),
        ("infiniband", "only 3 of the 4 RDMA ports that node.toml expects are active; mlx5_3/1 is DOWN"),
    ] {
        fault(&cluster, &format!("r1t01 {trouble}"));
        says(&cluster, "r1t01", cause);
        assert!(cluster.node("r1t01")["reason"].as_str().unwrap().ends_with(cause));
        assert_eq!(gang(&cluster, "-N 2"), "r1t02,r1t03\n");
        let whole = cluster.submit("-N 3", "true");
        assert_eq!(gang(&cluster, "--nodelist r1t01"), "r1t01\n");
        assert_eq!(cluster.job(whole)["state"], "pending");
        fault(&cluster, "r1t01 clear");
        cluster.reach(whole, "completed");
    }
    // One that stays so is repaired.
    fault(&cluster, "r1t02 infiniband");
    assert!(cluster.lines("dev/trays/r1t02/repairs.log", 1).contains("RDMA ports"));
    assert_eq!(gang(&cluster, "-N 3"), "r1t01,r1t02,r1t03\n");
}

#[test]
fn a_cable_that_died_while_the_daemon_was_down_is_repaired_beside_an_unused_link() {
    let cluster = Cluster::start("--trays 1", "");
    let port = |number: u32, state: &str, link: &str| {
        let folder = format!("ports/mlx5_{number}/ports/1");
        std::fs::create_dir_all(cluster.path(&folder)).unwrap();
        cluster.write(&format!("{folder}/state"), state);
        cluster.write(&format!("{folder}/phys_state"), link);
    };
    (0..4).for_each(|number| port(number, "4: ACTIVE", "5: LinkUp"));
    port(3, "1: DOWN", "2: Polling");
    port(4, "2: INIT", "5: LinkUp");
    let [old, new] = ["dev/trays/r1t01/infiniband", "ports"].map(|name| cluster.path(name).display().to_string());
    reconfigure(&cluster, &["r1t01"], |text| {
        text.replace(&old, &new).replace(r#"settle_time = "5s""#, r#"settle_time = "100ms""#)
    });
    assert!(cluster.lines("dev/trays/r1t01/repairs.log", 1).contains("only 3 of the 4 RDMA ports"));
}

#[test]
fn of_two_trays_that_miss_each_other_neither_is_repaired() {
    let cluster = Cluster::start("--trays 2", "");
    reconfigure(&cluster, &["r1t01", "r1t02"], |text| {
        text.replace(r#"settle_time = "5s""#, r#"settle_time = "100ms""#)
    });
    fault(&cluster, "r1t01 imex cut-off");
    says(&cluster, "r1t01", "not connected to r1t02, and either of the two may be at fault");
    says(&cluster, "r1t02", "not connected to r1t01, and either of the two may be at fault");
    // Two more checks, by which a warning would have come.
    std::thread::sleep(std::time::Duration::from_secs(2));
    for node in ["r1t01", "r1t02"] {
        assert_eq!(cluster.node(node)["state"], "ready");
        assert_eq!(cluster.read(&format!("dev/trays/{node}/repairs.log")), "");
    }
}

#[test]
fn a_rack_that_has_lost_its_domain_gets_no_segment() {
    let cluster = Cluster::start("--racks 2 --trays 2", "");
    cluster.write("topology.conf", "BlockName=r1 Nodes=r1t[01-02]\nBlockName=r2 Nodes=r2t[01-02]");
    cluster.rackem("topology apply topology.conf").ok();
    for node in ["r1t01", "r1t02"] {
        fault(&cluster, &format!("{node} fabric zero-uuid"));
        says(&cluster, node, "no multi-node work: it reports no NVLink domain");
    }
    let both = cluster.submit("-N 4 --segment 2", "true");
    assert_eq!(gang(&cluster, "-N 2 --segment 2"), "r2t01,r2t02\n");
    assert_eq!(cluster.job(both)["state"], "pending");
    let cause = "no multi-node work on r1t[01-02] (r1t01: it reports no NVLink domain";
    until("`why` gives the cause", || cluster.rackem(&format!("why {both}")).ok().contains(cause).then_some(()));
    assert_eq!(sinfo(&cluster, "-R -o %N"), "r1t[01-02]\n");
    let fit = |size: usize| cluster.json("capacity")["segments"][size - 1]["fit"].as_u64();
    until("lone trays count as segments of 1", || ([fit(1), fit(2)] == [Some(4), Some(1)]).then_some(()));
    ["r1t01", "r1t02"].iter().for_each(|node| fault(&cluster, &format!("{node} clear")));
    cluster.reach(both, "completed");
}

#[test]
fn the_list_of_a_domains_nodes_is_kept_and_no_job_meets_a_restart() {
    let cluster = Cluster::start("--racks 2 --trays 2", "");
    let all = ["r1t01", "r1t02", "r2t01", "r2t02"];
    // Or its repair would put it back.
    fault(&cluster, "r2t02 repair useless");
    reconfigure(&cluster, &all, |text| text.replace("[imex]\n", "[imex]\nmanage = true\n"));
    let loaded = |node: &str| cluster.read(&format!("dev/trays/{node}/imex/loaded"));
    let has = |node: &str, list: &str| until(&format!("{node} has {list:?}"), || (loaded(node) == list).then_some(()));
    all[..2].iter().for_each(|node| has(node, "r1t01\nr1t02\n"));
    all[2..].iter().for_each(|node| has(node, "r2t01\nr2t02\n"));

    let id = cluster.submit("--nodelist r1t01", &wait_for("go"));
    cluster.reach(id, "running");
    // A tray of the second rack is put into the first. Its service is down until it is listed there.
    fault(&cluster, "r2t02 imex down");
    fault(&cluster, "r2t02 rack 1");
    let grown = "r1t01\nr1t02\nr2t02\n";
    ["r1t02", "r2t02"].iter().for_each(|node| has(node, grown));
    has("r2t01", "r2t01\n");
    says(&cluster, "r1t01", "nvidia-imex restarts once its jobs have ended");
    assert_eq!(loaded("r1t01"), "r1t01\nr1t02\n");
    assert_eq!(sinfo(&cluster, "-n r1t01 -o %t"), "drng\n");
    cluster.write("go", "");
    has("r1t01", grown);
    assert_eq!(cluster.reach(id, "completed")["attempt"], 1);
    assert_eq!(gang(&cluster, "-N 2 --nodelist r1t[01-02]"), "r1t01,r1t02\n");
}
