//! Jobs that report their steps, and what is shown of their time.

use serde_json::{Value, json};

use crate::browser::Browser;
use crate::harness::*;

#[track_caller]
fn reach_step(cluster: &Cluster, id: u64, step: u64) -> Value {
    until(&format!("job {id} is at step {step}"), || {
        Some(cluster.job(id)["goodput"].take()).filter(|goodput| goodput["step"] == step)
    })
}

/// It saves at step 10 and fails at 20. Its second attempt resumes and completes.
fn fails_once(cluster: &Cluster) -> u64 {
    let script = format!(
        "step() {{ {BINARY} progress --step \"$@\"; }}; step 10 --checkpoint; {}; step 20; [ $RACKEM_ATTEMPT = 2 ]",
        wait_for("go.$RACKEM_ATTEMPT")
    );
    cluster.submit("--max-attempts 2", &script)
}

fn finish_both_attempts(cluster: &Cluster, id: u64) -> Value {
    reach_step(cluster, id, 10);
    cluster.write("go.1", "");
    cluster.reach_attempt(id, 2, "running");
    reach_step(cluster, id, 10);
    cluster.write("go.2", "");
    cluster.reach(id, "completed")["goodput"].take()
}

#[test]
fn a_job_that_fails_once_shows_what_it_has_redone() {
    let cluster = Cluster::start("--trays 1", "");
    let id = fails_once(&cluster);
    let goodput = finish_both_attempts(&cluster, id);
    let [starting, productive, redone, recovering] =
        ["starting_s", "productive_s", "redone_s", "recovering_s"].map(|part| goodput[part].as_f64().unwrap());
    assert!(productive > 0.0 && redone > 0.0, "{goodput:#}");
    let ratio = productive / (starting + productive + redone + recovering);
    assert!((goodput["ratio"].as_f64().unwrap() - ratio).abs() < 1e-9, "{goodput:#}");
    assert_eq!(goodput["losses"], json!([{"cause": "failure", "redone_s": redone, "recovering_s": recovering}]));
    assert_eq!([&goodput["step"], &goodput["checkpoint_step"]], [20, 10]);
    let shown = cluster.rackem(&format!("job {id}")).ok();
    assert!(shown.contains("GOODPUT") && shown.contains("\nfailure "), "{shown}");
    let report = serde_json::from_str::<Value>(&cluster.rackem("report --json").ok()).unwrap();
    let reported = report["summary"]["goodput"]["ratio"].as_f64().unwrap();
    assert!((reported - ratio).abs() < 0.001, "{report:#}");

    let seen = Ran::of(cluster.command(&format!("job {id} --json")).env("RACKEM_CONFIG", cluster.user("ada"))).ok();
    let seen = serde_json::from_str::<Value>(&seen).unwrap()["goodput"].take();
    assert_eq!((&seen["ratio"], &seen["step"]), (&goodput["ratio"], &Value::Null));

    let silent = cluster.reach(cluster.submit("", "true"), "completed")["goodput"].take();
    assert!(
        silent["queued_s"].is_number() && silent["productive_s"].is_null() && silent["ratio"].is_null(),
        "{silent}"
    );
    cluster.rackem("progress --step 1").fails(0, "only inside a job");
    cluster.rackem("progress --step x").fails(2, "--step");
}

#[test]
fn a_report_gives_each_loss_the_cause_that_its_job_does() {
    let cluster = Cluster::start("--trays 1", "");
    // At first the lower step is taken for that of a rank that lags.
    let id = cluster.submit("", "{ echo 20; while sleep 0.2; do echo 10; done; } >> $RACKEM_PROGRESS_FILE");
    reach_step(&cluster, id, 10);
    cluster.rackem("node drain r1t01 --now").ok();
    cluster.reach(id, "pending");
    let reported = until("the wait counts against the tray", || {
        let goodput = cluster.json("report")["summary"]["goodput"].take();
        Some(goodput).filter(|goodput| goodput["lost_to_faults_gpu_hours"].as_f64() > Some(0.0))
    });
    let losses = cluster.job(id)["goodput"]["losses"].take();
    let rewind = losses.as_array().unwrap().iter().find(|loss| loss["cause"] == "failure").unwrap();
    let seconds = rewind["redone_s"].as_f64().unwrap() + rewind["recovering_s"].as_f64().unwrap();
    let hours = reported["lost_to_failures_gpu_hours"].as_f64().unwrap();
    assert!((hours - 4.0 * seconds / 3_600.0).abs() < 1e-4, "{losses:#} {reported:#}");
    assert_eq!(reported["lost_to_other_gpu_hours"], 0.0);
}

#[test]
fn steps_of_a_job_report_too_and_nothing_waits_for_the_controllers() {
    let cluster = Cluster::start("--trays 1", "");
    let report = format!("{BINARY} progress --step 7 --checkpoint 2> told; echo 9 >> $RACKEM_PROGRESS_FILE");
    let id = cluster.submit("", &format!("{}; {report}; echo $? >> told; {}", wait_for("go"), wait_for("never")));
    cluster.reach(id, "running");
    cluster.rackem(&format!("exec {id} -- {BINARY} progress --step 3")).ok();
    let before = reach_step(&cluster, id, 3);

    cluster.kill("c1");
    cluster.write("go", "");
    assert_eq!(cluster.lines("told", 1), "0\n");
    cluster.restart("c1");
    let after = reach_step(&cluster, id, 9);
    assert_eq!((&after["checkpoint_step"], &after["starting_s"]), (&json!(7), &before["starting_s"]));
}

#[test]
fn megatron_and_torchtitan_need_no_change() {
    let cluster = Cluster::start("--trays 2", "");
    // Megatron's last rank logs the steps, and its first the checkpoints.
    let megatron = format!(
        "[ $RANK = 0 ] || echo ' iteration       20/     500 | consumed samples:          640 |'; {}; \
         [ $RANK = 1 ] || echo '  successfully saved checkpoint from iteration      20 to /c'",
        wait_for("go")
    );
    let torchtitan = format!(
        "echo 'step: 20  loss:  7.1  tps: 99' >&2; {}; echo 'Finished saving the checkpoint in 1 seconds.' >&2",
        wait_for("go")
    );
    let jobs = [("", megatron), ("--output log", torchtitan)]
        .map(|(output, script)| cluster.submit(&format!("-N 2 --gpus-per-node 1 {output}"), &script));
    for id in jobs {
        assert_eq!(reach_step(&cluster, id, 20)["checkpoint_step"], Value::Null);
    }
    cluster.write("go", "");
    for id in jobs {
        assert_eq!(cluster.reach(id, "completed")["goodput"]["checkpoint_step"], 20);
    }
}

#[test]
#[ignore = "needs chromedriver, Chromium and certutil"]
fn the_page_shows_a_jobs_goodput() {
    let cluster = Cluster::start("--trays 1", "");
    let id = fails_once(&cluster);
    finish_both_attempts(&cluster, id);
    let browser = Browser::start(&cluster);
    browser.open(&cluster.rackem("web").ok());
    browser.sees(".tray", "");
    browser.open(&format!("{}/#/job/{id}", cluster.https("c1", "").url));
    let shown = browser.sees("#goodput", "Its own failures");
    assert!(shown.contains("Goodput") && shown.contains("step 10"), "{shown}");
    browser.check_console();
}
