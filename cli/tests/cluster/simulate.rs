//! `simulate` as its users meet it: files in, files and messages out. It needs no cluster.

use std::fs;

use serde_json::Value;

use crate::harness::*;

/// A folder with a copy of the shipped workload where the manual expects it.
fn desk() -> Cluster {
    let desk = Cluster::unstarted("");
    fs::create_dir_all(desk.path("examples/workload")).unwrap();
    for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/workload")).unwrap().flatten() {
        fs::copy(file.path(), desk.path("examples/workload").join(file.file_name())).unwrap();
    }
    desk
}

#[test]
fn the_manuals_example_gives_the_same_files_each_time() {
    let (desk, script) = (desk(), blocks("docs/operator/simulation.md", "sh").remove(0));
    let run = || (Ran::of(&mut desk.shell(&script)), desk.read("runs.csv"), desk.read("report.html"));
    let ((first, runs, page), second) = (run(), run());
    assert!(first.stderr.contains("simulated 100%") && !first.stderr.contains("warning"), "{first:?}");
    assert!(runs.starts_with("job,attempt,start_s,stop_s,end_s,outcome,promised_s,nodes\n1,1,0,"), "{runs}");
    assert!(runs.contains(",preempted,") && page.contains("Usage against budget") && page.contains("nlp/pretrain"));
    assert_eq!((first.ok(), runs, page), (second.0.ok(), second.1, second.2));

    let summary = |policy: &str| desk.json(&format!("simulate examples/workload --policy {policy}"))["summary"].take();
    assert_eq!((summary("fifo"), &summary("priority")["preemptions"]), (summary("priority"), &0.into()));
    assert_eq!(summary("leases")["promises"], 0);
    assert_ne!(summary("blind"), summary("budgets"));
}

#[test]
fn several_policies_are_compared_in_one_report() {
    let desk = desk();
    let simulate = |options: &str| desk.rackem(&format!("simulate examples/workload {options}"));
    let json = |policy: &str| desk.json(&format!("simulate examples/workload --policy {policy}"));
    let alone = ["budgets", "priority", "leases", "blind"].map(json);
    assert_eq!(json("all"), serde_json::json!({"policies": alone}));
    assert_eq!(json("fifo,priority"), alone[1]);

    let ran = simulate("--policy Leases,fifo --policy budgets,leases --report compared.html");
    ran.fails(0, " under priority");
    let cells = |label: &str| {
        let row = ran.stdout.lines().find_map(|line| line.strip_prefix(label)?.strip_prefix("  "));
        Vec::from_iter(row.unwrap().split_whitespace().map(String::from))
    };
    let figure = |name| [2, 1, 0].map(|policy| alone[policy]["summary"][name].as_f64().unwrap());
    assert_eq!(cells("FIGURE"), ["leases", "priority", "budgets"]);
    assert_eq!(cells("Occupancy"), figure("occupancy_pct").map(|value| format!("{value:.2}%")));
    assert_eq!(cells("Preemptions"), figure("preemptions").map(|value| value.to_string()));
    let page = desk.read("compared.html");
    assert!(page.contains("<th>leases</th><th>priority</th><th>budgets</th>"), "{page}");
    assert_eq!([page.matches("<svg").count(), page.matches("<h3>priority</h3>").count()], [12, 4]);

    simulate("--policy all --runs runs.csv").fails(2, "--runs writes the attempts of one policy");
    assert!(!desk.path("runs.csv").exists());
    simulate("--policy budgets,best").fails(2, "invalid value 'best'");

    desk.write("some.csv", "id,submit_s,account,gpus,runtime_s\n1,0,vision,4000,5\n2,9,vision,4,5\n");
    let ran = simulate("--jobs some.csv --policy budgets,leases");
    assert_eq!(ran.stderr.matches("job 1 is refused").count(), 1, "{ran:?}");
    assert!(ran.ok().lines().any(|line| line.split_whitespace().eq(["Jobs", "refused", "1", "1"])));
}

#[test]
fn a_slurm_log_is_replayed_under_our_budgets() {
    let desk = desk();
    desk.write(
        "examples/workload/march.log",
        "JobID|User|Account|Submit|Elapsed|AllocTRES\n\
         7|ada|pretrain|2030-03-01T00:00:00|02:00:00|gres/gpu=8\n\
         7.batch||pretrain|2030-03-01T00:00:00|02:00:00|gres/gpu=4\n\
         8|bo|physics|2030-03-01T00:10:00|00:05:00|gres/gpu=4\n\
         9|bo|vision|2030-03-01T01:00:00|00:05:00|gres/gpu=4\n",
    );
    let ran = desk.rackem("simulate examples/workload/march.log --json");
    ran.fails(0, "1 row skipped: job steps (line 3)");
    ran.fails(0, "march.log, line 4: job 8 is refused");
    let replay: Value = serde_json::from_str(&ran.stdout).unwrap();
    assert_eq!(
        (&replay["accounts"][1]["account"], &replay["accounts"][1]["charged_gpu_hours"]),
        (&"nlp/pretrain".into(), &7.2.into())
    );
    assert_eq!(desk.json("simulate examples/workload --jobs examples/workload/march.log --format sacct"), replay);

    // With no budgets, no account is unknown.
    assert_eq!(
        desk.json("simulate examples/workload/march.log --config config.toml")["refused"],
        Value::Array(Vec::new())
    );
    desk.rackem("simulate examples/workload/march.log --format swf").fails(2, "line 1, column 2");
}

#[test]
fn bad_input_and_unwritable_output_are_refused_before_the_run() {
    let desk = desk();
    desk.write("runs.csv", "kept");
    desk.write("bad.csv", "id,submit_s,gpus,runtime_s\n1,0,four,5\n2,0,4,\n");
    desk.write("huge.csv", "id,submit_s,account,gpus,runtime_s\n1,0,vision,4000,5\n");
    let jobs = desk.read("examples/workload/jobs.csv");
    for (arguments, message) in [
        ("nowhere", "cannot read nowhere"),
        ("examples", "none of jobs.csv"),
        ("bad.csv", "name one with --topology"),
        (
            "examples/workload --jobs bad.csv",
            "bad.csv, line 2, column 3 (gpus): \"four\" is not a whole number\nrackem: bad.csv, line 3",
        ),
        ("examples/workload --faults bad.csv", "bad.csv: it has no header"),
        ("examples/workload --gpus-per-processor 2", "counts GPUs itself"),
        ("examples/workload --checkpoint-interval 0s", "write 1s or more"),
        ("examples/workload --load-time 1.5s", "whole seconds"),
        ("examples/workload --goodput runs.csv", "another of this simulation's files"),
        ("examples/workload --report no/such.html", "cannot write no/such.html"),
        ("examples/workload --report examples", "cannot write examples"),
        ("examples/workload --report ./runs.csv", "another of this simulation's files"),
        ("examples/workload --report examples/workload/jobs.csv", "another of this simulation's files"),
    ] {
        let ran = desk.rackem(&format!("simulate {arguments} --runs runs.csv"));
        ran.fails(2, message);
        assert!(!ran.stderr.contains("simulated") && ran.stdout.is_empty(), "{ran:?}");
    }
    desk.rackem("simulate examples/workload --jobs huge.csv --runs runs.csv").fails(2, "would refuse every job");
    assert_eq!((desk.read("runs.csv"), desk.read("examples/workload/jobs.csv")), ("kept".into(), jobs));
    assert!(desk.rackem("simulate examples/workload --runs /dev/stdout").ok().starts_with("job,attempt,"));
}

#[test]
fn segments_restart_alone_on_request() {
    let desk = desk();
    fs::create_dir(desk.path("one")).unwrap();
    desk.write("one/topology.conf", "BlockName=r1 Nodes=n[1-4]\nBlockSizes=4\n");
    desk.write("one/jobs.csv", "id,submit_s,gpus,segment,runtime_s\n1,0,16,2,3000\n2,9000,4,,5\n");
    desk.write("one/faults.csv", "node,down_s,up_s\nn1,2000,2100\n");
    let first_row = |options: &str| {
        desk.rackem(&format!("simulate one --runs runs.csv {options}")).ok();
        desk.read("runs.csv").lines().nth(1).unwrap().to_owned()
    };
    assert_eq!(first_row(""), "1,1,0,2000,2000,node_failed,,n1 n2 n3 n4");
    assert_eq!(first_row("--restart-segments"), "1,1,0,3210,3210,completed,,n1 n2 n3 n4");
}

#[test]
fn goodput_is_given_for_a_job_a_team_and_the_cluster() {
    let desk = desk();
    fs::create_dir(desk.path("one")).unwrap();
    desk.write("one/topology.conf", "BlockName=r1 Nodes=n[1-10]\nBlockSizes=10\n");
    desk.write("one/jobs.csv", "id,submit_s,account,gpus,runtime_s\n1,1000,nlp,36,3600\n2,10000,nlp,4,5\n");
    desk.write("one/faults.csv", "node,down_s,up_s\nn5,2000,9000\n");
    let simulate = "simulate one --checkpoint-interval 5m --load-time 60s";

    // The fault undoes 100 s, and the load takes 60 s.
    let table = desk.rackem(&format!("{simulate} --goodput jobs.csv")).ok();
    let split = "queued 0; starting 0; productive 36; redone 1; recovering 0.60";
    assert!(
        ["95.74% of the GPU time", split, "faults 4.26%", "GOODPUT"].iter().all(|text| table.contains(text)),
        "{table}"
    );
    assert_eq!(desk.read("jobs.csv").lines().nth(1), Some("1,36,0.9574,0,0,36,1,0.6,1.6,0,0,0"));

    let both = desk.json(&format!("{simulate} --policy budgets,requeue"));
    for (replay, ratio) in both["policies"].as_array().unwrap().iter().zip([0.9574, 0.9278]) {
        assert_eq!([&replay["summary"]["goodput"]["ratio"], &replay["accounts"][0]["goodput_ratio"]], [ratio, ratio]);
    }
    desk.rackem("simulate one --policy all --goodput jobs.csv").fails(2, "--goodput writes the jobs of one policy");
}
