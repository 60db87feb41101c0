//! Nodes' features and GPU types, and the jobs that ask for them.

use std::sync::Arc;

use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

use crate::steps::*;

fn asking(constraint: &str, gpu_type: Option<&str>) -> Shape {
    Shape { constraint: constraint.parse().ok().map(Arc::new), gpu_type: gpu_type.map(Into::into), ..shape(1, None) }
}

#[test]
fn a_job_gets_and_claims_only_nodes_that_it_accepts() {
    let mut bench = Bench::with_racks(&[1]);
    bench.must(Command::Register(tray_with("r1t02", "r1", &["ib"], "nvidia_gb200")));
    bench.must(Command::Register(tray_with("r1t03", "r1", &["ib", "nvme"], "nvidia_b200")));
    bench.must(Command::Register(tray_with("r1t04", "r1", &["ib", "nvme"], "nvidia_gb200")));
    let job = bench.submit(spec(asking("ib&nvme", Some("gb200"))));
    for node in ["r1t01", "r1t02", "r1t03"] {
        let (claimant, nodes) = (Some(bench.job(job).next_attempt()), Arc::new(vec![name(node)]));
        let claim = Command::Preempt(Preempt { claimant, nodes, victims: Vec::new(), by: "job 1".into() });
        for command in [allocation(&bench, job, &[node], 1), claim] {
            let refusal = bench.apply(command).unwrap_err();
            assert_eq!(refusal.message, format!("{node}: it lacks the features ib&nvme and GPUs of type gb200"));
        }
    }
    bench.must(allocation(&bench, job, &["r1t04"], 1));
}

#[test]
fn constraints_are_put_in_words() {
    assert_eq!(asking("", None).describe_constraints(), None);
    assert_eq!(asking("ib", None).describe_constraints().unwrap(), "the feature ib");
    assert_eq!(asking("", Some("gb200")).describe_constraints().unwrap(), "GPUs of type gb200");
}

#[test]
fn bad_names_are_refused() {
    let mut bench = Bench::with_racks(&[]);
    let refusal = bench.apply(Command::Register(tray_with("n", "r1", &["a b"], "gb200"))).unwrap_err();
    assert!(refusal.message.contains("\"a b\" is not a feature"), "{refusal}");
    let refusal = bench.call(caller("ada", Role::User), submit(spec(asking("", Some("GB200"))))).unwrap_err();
    assert!(refusal.message.contains("must be written gb200"), "{refusal}");
}

#[test]
fn they_need_feature_level_3() {
    let mut found = found();
    found.cluster.feature_level = 2;
    let mut bench = Bench::founded(found);
    let call =
        |shape| Command::Call(Call { caller: caller("ada", Role::User), request: None, action: submit(spec(shape)) });
    let commands = [
        Command::Register(tray_with("n", "r1", &["ib"], "gb200")),
        call(asking("ib", None)),
        call(asking("", Some("gb200"))),
    ];
    for command in commands.clone() {
        assert!(bench.apply(command).unwrap_err().message.contains("needs feature level 3"));
    }
    bench.must(Command::RaiseLevel(RaiseLevel { level: 3 }));
    for command in commands {
        bench.must(command);
    }
}
