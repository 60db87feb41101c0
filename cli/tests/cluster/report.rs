//! `report` on a cluster that has run some jobs, and `simulate` on its history.

use futures_util::{StreamExt, stream};
use rackem_client::api::{GetReportRequest, ReportGrouping};
use rackem_client::{Code, Submission};
use serde_json::Value;

use crate::harness::*;

const BUDGETS: &str = "debug_nodes = 0, [budgets.nlp], share = 3, [budgets.\"nlp/pretrain\"], [budgets.vision]";

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

#[test]
fn a_report_tells_what_ran_and_what_waited() {
    let cluster = Cluster::start("--racks 2 --trays 2", BUDGETS);
    // One busy tray in each rack strands the other two, while a job waits for a whole rack.
    let first = cluster.submit("-N 2 --segment 1 --nodelist r[1-2]t01 --account nlp/pretrain", &wait_for("go"));
    cluster.reach(first, "running");
    let second = cluster.submit("-N 2 --segment 2 --account vision --min-runtime 0", "sleep 1");
    cluster.submit("--account vision --hold", "true");
    until("trays are stranded", || (number(&cluster.json("report")["summary"]["stranded_trays"]) > 0.5).then_some(()));
    cluster.write("go", "");
    cluster.reach(second, "completed");

    let report = cluster.json("report");
    let (summary, [nlp, vision]) = (&report["summary"], &report["rows"].as_array().unwrap()[..]) else {
        panic!("{report:#}")
    };
    assert_eq!((&nlp["account"], &vision["account"]), (&"nlp/pretrain".into(), &"vision".into()));
    assert!(number(&nlp["charged_gpu_hours"]) > 0.0 && nlp["free_gpu_hours"] == 0, "{report:#}");
    assert!(
        number(&vision["free_gpu_hours"]) >= 8.0 / 3_600.0 - 1e-4 && vision["charged_gpu_hours"] == 0,
        "{report:#}"
    );
    assert!((number(&nlp["budget_gpu_hours"]) - 3.0 * number(&vision["budget_gpu_hours"])).abs() < 1e-3, "{report:#}");
    assert!(vision["jobs"] == 1 && number(&vision["wait_max_s"]) > 0.0, "the held job does not wait: {report:#}");
    assert!((1.0..=50.0).contains(&number(&summary["occupancy_pct"])), "{report:#}");

    assert_eq!(cluster.json("report --account nlp --by size")["rows"][0]["jobs"], 1);
    let by_hour = cluster.json("report --since 1d --by hour");
    assert_eq!(by_hour["rows"].as_array().unwrap().iter().map(|row| number(&row["jobs"])).sum::<f64>(), 2.0);
    let csv = cluster.rackem("report --csv").ok();
    assert!(csv.starts_with("account,charged_gpu_hours,") && csv.lines().count() == 3, "{csv}");

    // A replay ends at the last submit, which this puts at least a second after the first.
    cluster.reach(cluster.submit("--account vision --gpus-per-node 1", "true"), "completed");
    let export =
        blocks("docs/operator/simulation.md", "sh").into_iter().find(|script| script.contains("history.json")).unwrap();
    let replay = Ran::of(&mut cluster.shell(&export)).ok();
    assert!(replay.contains("history.json: 3 jobs; 4 nodes"), "{replay}");
    let replay = cluster.json("simulate last-month --runs runs.csv");
    assert_eq!((&replay["accounts"][1]["account"], &replay["refused"]), (&"vision".into(), &Value::Array(Vec::new())));
    let runs = cluster.read("runs.csv");
    assert!(runs.lines().any(|run| run.starts_with("1,1,0,") && run.split(' ').count() == 2), "{runs}");

    // Nodes out of service are no part of the capacity.
    cluster.rackem("node drain r[1-2]t[01-02]").ok();
    let drained = cluster.json("report")["until"].as_str().unwrap().to_owned();
    let after = until("time has passed", || {
        Some(cluster.rackem(&format!("report --json --since {drained}"))).filter(|ran| ran.status == 0)
    });
    assert!(after.stdout.contains("\"capacity_gpu_hours\":0.0,"), "{after:?}");

    let printed = Ran::of(&mut cluster.shell(&blocks("docs/operator/reports.md", "sh").concat())).ok();
    assert!(printed.contains("stranded") && printed.contains("nlp/pretrain"), "{printed}");
    cluster.rackem("report --account nobody").fails(0, "has the account nobody");
    cluster.rackem("report --until 2020-01-01").fails(0, "no record of that period");
    cluster.rackem("report --since 1h --until 2h").fails(2, "the period is empty");
    cluster.rackem("report --since 365d --by hour").fails(2, "more than 2400 rows");
    let too_fine = GetReportRequest { by: ReportGrouping::Time.into(), cuts: vec![1; 2_401], ..Default::default() };
    let refusal = block_on(async { cluster.client().report(too_fine).await }).unwrap_err();
    assert!(matches!(refusal, rackem_client::Error::Refused { code: Code::InvalidArgument, .. }), "{refusal}");
}

#[test]
fn jobs_that_have_left_the_state_are_counted_once_from_the_history() {
    let cluster = Cluster::start("--trays 1", "");
    cluster.reach(cluster.submit("--account first", "sleep 1"), "completed");
    let between = cluster.json("report")["until"].as_str().unwrap().to_owned();
    let later = rackem_state::limits::FINISHED_JOBS + 10;
    block_on(async {
        let client = cluster.client();
        let come_and_go = |_| async {
            let mut submission = Submission::new(["true"]);
            (submission.held, submission.spec.working_dir) = (true, "/".into());
            client.cancel(client.submit(submission).await.unwrap().job_id).await.unwrap();
        };
        stream::iter(0..later).for_each_concurrent(64, come_and_go).await;
    });
    let jobs = |period: &str| cluster.json(&format!("report {period}"))["summary"]["waits"]["all"]["jobs"].clone();
    assert_eq!(jobs(""), later + 1);
    assert_eq!([jobs(&format!("--until {between}")), jobs(&format!("--since {between}"))], [1, later]);
    assert!(number(&cluster.json("report --account first")["rows"][0]["charged_gpu_hours"]) >= 0.001);
}
