//! Topologies, partitions, rules, reservations and explanations, as users meet them.

use rackem_client::{Error, Submission};
use serde_json::{Value, json};

use crate::harness::*;

fn column(job: &Value, field: &str) -> Vec<String> {
    job["nodes"].as_array().unwrap().iter().map(|node| node[field].to_string().replace('"', "")).collect()
}

#[test]
fn every_client_gets_whole_segments_or_a_reason() {
    let cluster = Cluster::start("--racks 2 --trays 18", "");
    let by_sdk = block_on(async { cluster.client().submit(Submission::new(["true"]).nodes(32).segment(16)).await })
        .unwrap()
        .job_id;
    for id in [by_sdk, cluster.submit("-N 32 --segment 16", "true")] {
        assert_eq!(column(&cluster.reach(id, "completed"), "block"), [["r1"; 16], ["r2"; 16]].concat());
    }

    cluster.rackem("node drain r2t[01-04]").ok();
    let id = cluster.submit("-N 32 --segment 16", "true");
    let why = cluster.json(&format!("why {id}"));
    assert!(why["reason"].as_str().unwrap().ends_with("in service: 18 in r1, 14 in r2"), "{why}");
    assert_eq!(
        [&why["would_start_with_segment"], &why["starts_by"], &why["blocking_jobs"]],
        [&json!(2), &json!(null), &json!([])]
    );
    assert_eq!(cluster.json("capacity --segment 16")["segments"], json!([{"segment": 16, "fit": 1, "stranded": 16}]));
    assert!(cluster.rackem("capacity").ok().contains("[xxxx..............]"));
    cluster.rackem("submit --hold -N 18 --segment 18 -- true").fails(0, "--segment 18 is fragile");
    cluster.rackem("node resume block{r2}").ok();
    cluster.reach(id, "completed");
}

#[test]
fn ranks_follow_the_domains_and_not_the_names() {
    let mut cluster = Cluster::unstarted("");
    cluster.write("topology.conf", "BlockName=odd Nodes=n[1,3,5,7,9,11,13,15]\nInclude even.conf\n");
    cluster.write("even.conf", "BlockName=even Nodes=n[2,4,6,8,10,12,14,16]\n");
    cluster.launch("--topology topology.conf", &[]);
    let ranked = "n1,n3,n5,n7,n9,n11,n13,n15,n2,n4,n6,n8,n10,n12,n14,n16";
    let id = cluster.submit("-N 16 --segment 8", "echo $RACKEM_BLOCK $RACKEM_NODES");
    assert_eq!(column(&cluster.reach(id, "completed"), "name").join(","), ranked);
    assert_eq!(
        cluster.rackem(&format!("logs {id}")).ok(),
        format!("odd {ranked}\n").repeat(8) + &format!("even {ranked}\n").repeat(8)
    );
    assert_eq!(
        cluster.json("place --topology topology.conf -N 16 --segment 8")["nodes"],
        json!(ranked.split(',').collect::<Vec<_>>())
    );
    assert_eq!(cluster.json("topology show"), cluster.json("topology show topology.conf"));
}

#[test]
fn a_new_topology_moves_nodes_and_no_job_and_survives_a_restart() {
    let cluster = Cluster::start("--trays 4 --snapshot-every 10", "");
    let id = cluster.submit("-N 4 --segment 4 --gpus-per-node 1", &wait_for("go"));
    cluster.reach(id, "running");
    let halves = "- topology: halves\n  block:\n    blocks:\n    - {block: a, nodes: 'r1t[01-02]'}\n    - {block: b, nodes: 'r1t[03-05]'}\n";
    cluster.write("topology.yaml", &format!("{halves}- {{topology: any, flat: true}}\n"));
    cluster.write(
        "partitions.toml",
        "[partitions.gpu]\ndefault_time = '1h'\n[partitions.admin]\ntopology = 'any'\nnodes = 'r1t[02-03]'",
    );
    cluster
        .rackem("config apply partitions.toml")
        .fails(1, "partition admin uses the topology any, and none has been applied");
    cluster.rackem("topology apply topology.yaml --dry-run").fails(0, "have not joined the cluster: r1t05");
    assert_eq!(cluster.node("r1t03")["block"], "r1");
    cluster.rackem("topology apply topology.yaml").ok();
    cluster.rackem("config apply partitions.toml").ok();
    cluster.rackem("topology reset").fails(1, "partition admin uses the topology any");
    cluster.restart("c1");

    assert_eq!((&cluster.node("r1t03")["block"], &cluster.job(id)["state"]), (&json!("b"), &json!("running")));
    let spread = cluster
        .reach(cluster.submit("-N 2 --segment 1 --spread-segments --gpus-per-node 1 -x r1t01", "true"), "completed");
    assert_eq!(
        (column(&spread, "name"), &spread["time_limit_s"]),
        (vec!["r1t02".into(), "r1t03".into()], &json!(3_600))
    );
    let flat = cluster.reach(cluster.submit("-N 2 -p admin --gpus-per-node 1", "true"), "completed");
    assert_eq!((column(&flat, "name"), &flat["partition"]), (column(&spread, "name"), &json!("admin")));
    let channels = cluster.submit("-w r1t[01-04] --segment 2 --imex-per-segment --gpus-per-node 1", "true");
    let channels = column(&cluster.reach(channels, "completed"), "imex_channel");
    assert!(channels[0] == channels[1] && channels[1] != channels[2] && channels[2] == channels[3]);

    cluster.write("again.yaml", &cluster.rackem("topology show --format yaml").ok());
    cluster.rackem("topology apply again.yaml").fails(0, "nothing differs");
    cluster.rackem("config apply config.toml --force").ok();
    cluster.rackem("topology reset").ok();
    assert_eq!(cluster.rackem("topology show --format conf").ok(), "BlockName=r1 Nodes=r1t[01-04]\nBlockSizes=4\n");
}

#[test]
fn rules_bind_every_client() {
    let rules = "[[rules]]\nwhen = { segment = [3] }\naction = 'reject'\nmessage = 'Use 2.'\n\
                 [[rules]]\nwhen.nodes = '2-'\nwhen.account = 'nlp'\naction = 'warn'\nmessage = 'Mind the budget.'";
    let cluster = Cluster::start("--trays 3", rules);
    cluster.rackem("submit -N 3 --segment 3 -- true").fails(1, "Use 2.");
    let refusal = block_on(async { cluster.client().submit(Submission::new(["true"]).nodes(3).segment(3)).await });
    assert!(matches!(refusal, Err(Error::Refused { message, .. }) if message == "Use 2."));
    for (options, warned) in
        [("-N 2 --account nlp/eval", true), ("--account nlp", false), ("-N 2 --account nlp2", false), ("-N 2", false)]
    {
        let ran = cluster.rackem(&format!("submit {options} -- true"));
        assert_eq!((ran.status, ran.stderr.contains("warning: Mind the budget.")), (0, warned), "{options}");
    }
    assert_eq!(cluster.job(1)["account"], "nlp/eval");
}

#[test]
fn short_jobs_fill_in_around_a_waiting_gang_and_a_reservation() {
    let cluster = Cluster::start("--trays 2", "");
    let running = cluster.submit("--time 40m", &wait_for("go"));
    let started: jiff::Timestamp = cluster.reach(running, "running")["started_at"].as_str().unwrap().parse().unwrap();
    let [gang, long, short] =
        ["-N 2 --time 1h", "--time 2h", "--time 10m"].map(|options| cluster.submit(options, "true"));
    cluster.reach(short, "completed");
    let why = cluster.json(&format!("why {gang}"));
    let starts_by: jiff::Timestamp = why["starts_by"].as_str().unwrap().parse().unwrap();
    assert_eq!((starts_by.as_second() - started.as_second(), &why["blocking_jobs"]), (40 * 60 + 30, &json!([running])));
    assert!(cluster.rackem(&format!("why {long}")).ok().contains(&format!("kept for the start of job {gang}")));

    let create = "reservation create --nodes r1t[01-02] --start +30m --duration 8h --reason firmware --request-id once";
    cluster.rackem(create).fails(0, &format!("will not be stopped: {running}"));
    assert_eq!(cluster.rackem(create).ok(), "1\n");
    assert_eq!(cluster.json("reservation list")[0]["nodes"], json!(["r1t01", "r1t02"]));
    cluster.rackem("reservation create --nodes r1t01 --start 2001-01-01T00:00Z --duration 1h").fails(1, "over already");
    cluster.rackem("reservation create --nodes r1t01 --start soon --duration 1h").fails(2, "write now, +2h");
    Ran::of(cluster.command("reservation delete 1").env("RACKEM_CONFIG", cluster.user("user-one")))
        .fails(1, "only an operator");
    cluster.write("go", "");
    cluster.reach(running, "completed");
    assert!(cluster.job(gang)["reason"].as_str().unwrap().contains("booked for maintenance by reservation 1"));
    cluster.rackem("reservation delete 1").ok();
    cluster.reach(long, "completed");
}

#[test]
fn place_and_hostlist_need_no_cluster() {
    let folder = Cluster::unstarted("");
    folder.write("t.conf", "BlockName=a Nodes=n[1-4]\nBlockName=b Nodes=n[5-8]\n");
    let outcome = |options: &str| folder.json(&format!("place --topology t.conf {options}"));
    assert_eq!(
        outcome("-N 2 --busy n1 --exclusive=topo"),
        json!({"outcome": "placed", "nodes": ["n5", "n6"], "reason": null})
    );
    assert_eq!(outcome("-N 4 --busy n1 --down n5")["outcome"], "pending");
    assert_eq!([&outcome("-N 9")["outcome"], &outcome("-N 5 --segment 2")["outcome"]], ["rejected"; 2]);
    folder.write("t.conf", "BlockName=a Nodes=n[1-4]\nBlockName=b Nodes=n[4-8]\n");
    folder.rackem("place --topology t.conf").fails(2, "t.conf, line 2: n4 is in block b and also in block a");

    assert_eq!(folder.rackem("hostlist expand r[1-2]t[09-10]").ok(), "r1t09\nr1t10\nr2t09\nr2t10\n");
    assert_eq!(folder.rackem("hostlist compress n3 n1,n2").ok(), "n[3,1-2]\n");
    folder.rackem("hostlist expand n[0-99999999999]").fails(2, "more than the limit");
}
