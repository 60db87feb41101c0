//! A supervisor outlives upgrades of the daemon, so the files of every released format must keep their meaning.
//!
//! `RACKEM_WRITE_FIXTURE=1` writes the current version's fixtures; released ones are never rewritten.

use std::path::Path;

use rackem_disk::{Survive, record};
use rackem_proto::node::*;

fn check<M: prost::Message + Default + PartialEq + std::fmt::Debug>(name: &str, expected: M) {
    let folder = |version| Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("fixtures/store-v{version}"));
    if std::env::var_os("RACKEM_WRITE_FIXTURE").is_some() {
        std::fs::create_dir_all(folder(record::FORMAT_VERSION)).unwrap();
        record::save(&folder(record::FORMAT_VERSION).join(name), Survive::Crash, &expected).unwrap();
    }
    for version in 1..=record::FORMAT_VERSION {
        assert_eq!(record::load::<M>(&folder(version).join(name)).unwrap(), expected);
    }
}

#[test]
fn stored_fixtures_keep_their_meaning() {
    check("position", NodeMark { cluster_id: "c".into(), position: Some(Position { epoch: 1, index: 9 }) });
    check("controllers", Controllers { addresses: vec!["c4:7400".into()] });

    let id = Some(AttemptId { job: 7, attempt: 2, launch: 0 });
    let launch = Some(Launch { id, nodes: vec!["a".into(), "b".into()], node_rank: 1, ..Default::default() });
    let cgroups = Some(Cgroups {
        unified: "/u".into(),
        memory_v1: Some("/m".into()),
        cpu_v1: Some("/c".into()),
        pids_v1: None,
        cpuset_v1: None,
    });
    let sandbox = Some(Sandbox { cgroups, ..Default::default() });
    check("plan", Plan { launch, sandbox, cluster_id: "c".into(), ..Default::default() });

    let kind = failure::Kind::Job.into();
    let failure = Some(Failure {
        kind,
        rank: Some(3),
        exit_code: Some(7),
        message: "exited".into(),
        unix_ms: 5,
        ..Failure::default()
    });
    let progress = Progress {
        killed: false,
        frozen: false,
        sign: None,
        prepared: true,
        master_port: 20_000,
        started: true,
        succeeded: false,
        failure,
        gone: true,
        sandboxed: true,
        pulling: false,
        step_reports: Vec::new(),
        steps: Vec::new(),
        segment_port: 0,
        figure: None,
    };
    check("status", Status { progress: Some(progress), tasks: vec![Process { pid: 41, start_ticks: 99 }] });

    let owner = Some(Account { name: "u".into(), uid: 1_000, gid: 100, groups: vec![4] });
    let file =
        OutputFile { step: 0, ranks: vec![2, 3], stderr: true, path: "/o".into(), owner, start: 5, end: Some(8) };
    check("index", OutputIndex { files: vec![file], ..Default::default() });
}

#[test]
fn stored_health_keeps_its_meaning() {
    check("gpus", GpuCount { most: 4, boot_id: "b".into(), most_this_boot: 3, ..Default::default() });
    let latched = Latched {
        cursor: Some(LogCursor { inode: 5, offset: 6, sequence: 7 }),
        xids: vec!["NVRM: Xid (PCI:0008:01:00): 79, gone".into()],
        prolog_failures: 2,
        prolog_failure: "p".into(),
        epilog_failure: Some("e".into()),
    };
    check("latched", latched);
    let order = Some(RepairOrder { id: 9, only_check: true, cause: "c".into() });
    let taken = vec![RepairRecord { order, boot_id: "b".into(), finished: true, failure: Some("f".into()) }];
    check("repairs", Repairs { taken });
    let variables = vec![rackem_proto::api::Variable { name: "A".into(), value: "b".into() }];
    let script =
        Some(Script { path: "/e".into(), arguments: vec!["-q".into()], variables, timeout_ms: 8, transcript: None });
    check("epilog", ScriptRun { script, outcome: Some(ScriptOutcome { status: Some(1), message: "m".into() }) });
}
