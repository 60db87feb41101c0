//! Mistakes get a message that names the cause, and harm nothing.

use std::os::unix::fs::PermissionsExt;

use rackem_client::{Code, Error, Submission};
use rackem_proto::api::SubmitRequest;
use rackem_proto::api::scheduler_client::SchedulerClient;
use rackem_proto::dial::Dialer;
use serde_json::json;

use crate::harness::*;

#[test]
fn impossible_jobs_are_refused_at_submit() {
    let cluster = Cluster::start("--racks 2 --trays 3", "");
    for (options, status, message) in [
        ("-N 10 --segment 4", 1, "10 nodes cannot be cut into segments of 4"),
        ("-N 7", 1, "needs 7 nodes, and the cluster has 6"),
        (
            "-N 6 --segment 2",
            1,
            "3 segments of 2 nodes, and even when empty the cluster has for it only: 3 in r1, 3 in r2",
        ),
        ("-N 4000000000", 1, "it must be from 1 to 10000"),
        ("--gpus-per-node 5", 1, "needs 5 GPUs on each node"),
        ("--cpus-per-node 145", 1, "needs 145 CPUs on each node"),
        ("--mem 2T", 1, "needs 2T of memory on each node"),
        ("--bandwidth 1600.5", 1, "needs 1600.5 Gbit/s on each node"),
        ("--mem 1k", 1, "the least is 16M"),
        ("--tasks-per-node 257", 1, "from 1 to 256"),
        ("-N 0", 2, "--nodes"),
        ("--time soon", 2, "is not a duration"),
        ("--mem lots", 2, "is not a size"),
        ("--env NOVALUE", 2, "NAME=VALUE"),
        ("--output %q", 2, "has %q"),
    ] {
        cluster.rackem(&format!("submit {options} -- true")).fails(status, message);
    }
    assert_eq!(cluster.json("jobs --all"), json!([]));
    cluster.rackem("submit -N 2 --segment 3 --grace 1h --hold -- true").fails(0, "--segment 3 means no segment");
}

#[test]
fn a_missing_program_or_folder_fails_the_job_and_spares_the_node() {
    let cluster = Cluster::start("--trays 2", "");
    for (name, text) in [("crlf", "#!/bin/sh\r\necho\r\n"), ("orphan", "#!/no/such/python\n")] {
        cluster.write(name, text);
        std::fs::set_permissions(cluster.path(name), PermissionsExt::from_mode(0o755)).unwrap();
    }
    cluster.write("r1t02", "a file, where a folder is wanted");
    rustix::fs::mkfifoat(rustix::fs::CWD, cluster.path("pipe"), rustix::fs::Mode::RWXU).unwrap();
    for (words, status, message) in [
        ("-- no-such-program", 127, "the program no-such-program is not found"),
        ("-- ./dev.log", 126, "is not an executable file"),
        ("-- ./crlf", 127, "ends in CRLF"),
        ("-- ./orphan", 127, "the interpreter /no/such/python"),
        ("--output pipe -- true", 1, "cannot open the output file"),
        ("--chdir missing -- true", 1, "cannot enter the working folder"),
        ("--output %N/log -- touch ran", 1, "on r1t02: cannot make the folder of the output file"),
    ] {
        cluster.rackem(&format!("run -N 2 {words}")).fails(status, message);
    }
    assert!(!cluster.path("ran").exists());
    for job in cluster.json("jobs --all").as_array().unwrap() {
        assert_eq!([&job["state"], &job["attempt"], &job["started_at"]], [&json!("failed"), &json!(1), &json!(null)]);
    }
    assert!(cluster.json("nodes").as_array().unwrap().iter().all(|node| node["state"] == "ready"));
}

#[test]
fn oversized_requests_are_refused_and_the_largest_allowed_runs() {
    let cluster = Cluster::start("--controllers 3 --trays 1", "");
    let with_environment = |count: usize| {
        (0..count).fold(Submission::new(["true"]), |job, i| job.env(format!("V{i}"), "x".repeat(100_000)))
    };
    block_on(async {
        let client = cluster.client();
        for (submission, expected) in [
            (with_environment(11), "the limit is 1048576"),
            (with_environment(30), "the limit is 2097152"),
            (Submission::new(["true"]).env("V", "x".repeat(200_000)), "the variable V is longer"),
            (Submission::new(["true".into(), "x".repeat(200_000)]), "argument 1 has 200000 bytes"),
            (Submission::new(["true"]).name("x".repeat(257)), "the job's name has 257 bytes"),
            (Submission::new(["true"]).name("\x1b[2J"), "control character"),
        ] {
            let refusal = client.submit(submission).await.unwrap_err();
            assert!(matches!(&refusal, Error::Refused { message, .. } if message.contains(expected)), "{refusal}");
        }
        // A client that does not check for itself, through the leader and through followers.
        for address in cluster.config().endpoints {
            let channel = Dialer::new(cluster.read("dev/ca.pem").as_bytes()).endpoint(&address).unwrap().connect_lazy();
            let code = loop {
                let mut request =
                    tonic::Request::new(SubmitRequest { request_id: "x".repeat(8 << 20), ..Default::default() });
                request
                    .metadata_mut()
                    .insert("authorization", format!("Bearer {}", cluster.config().token).parse().unwrap());
                match SchedulerClient::new(channel.clone()).submit(request).await.unwrap_err().code() {
                    Code::Unavailable => {}
                    code => break code,
                }
            };
            assert_eq!(code, Code::OutOfRange);
        }
        let id = client.submit(with_environment(10)).await.unwrap().job_id;
        assert_eq!((id, client.wait(id).await.unwrap().exit_code), (1, Some(0)));
    });
}

#[test]
fn a_configuration_is_replaced_whole_or_not_at_all() {
    let cluster = Cluster::start("--trays 1", "grace = '5s'");
    cluster.write("new.toml", "\u{feff}[Policy]\r\n\r\nNode-Timeout = \"1m\"\r\n");
    let difference = "- policy.grace = \"5s\"\n+ policy.grace = \"30s\"\n- policy.node_timeout = \"30s\"\n+ policy.node_timeout = \"1m\"\n";
    assert_eq!(cluster.rackem("config apply new.toml --dry-run").ok(), difference);
    cluster.write("bad.toml", "[policy]\ngrace = '1s'\nnode_timout = '1m'\n");
    cluster.rackem("config apply bad.toml").fails(2, "bad.toml: line 3 (node_timout): unknown field");
    cluster.write("slurm.conf", "ClusterName=lab");
    cluster.rackem("config apply slurm.conf").fails(2, "`rackem import slurm`");
    cluster.rackem("config apply /dev/zero").fails(2, "larger than the limit of 1 MiB");
    assert_eq!(cluster.json("config show")["policy"]["grace"], "5s");

    assert_eq!(cluster.rackem("config apply new.toml").ok(), difference);
    cluster.write("shown.toml", &cluster.rackem("config show").ok());
    assert_eq!(cluster.json("config apply shown.toml"), json!([]));
}
