//! Arrays, dependencies, `--begin` and `update`, as users meet them.

use serde_json::{Value, json};

use crate::harness::*;

fn states(cluster: &Cluster, array: u64) -> Vec<Value> {
    let tasks = cluster.json(&format!("jobs --all --array {array}"));
    tasks.as_array().unwrap().iter().map(|task| task["state"].clone()).collect()
}

#[test]
fn gates_hold_through_a_leader_kill() {
    let cluster = Cluster::start("--trays 2 --controllers 3", "");
    // Two tasks at once would meet in the folder, and the one with index 4 fails.
    let task = format!(
        "mkdir alone || exit 9; {}; rmdir alone; echo $RACKEM_JOB_ID of $RACKEM_ARRAY_JOB_ID; exit $((RACKEM_ARRAY_TASK_ID == 4 ? 7 : 0))",
        wait_for("go")
    );
    let submit_array =
        || cluster.submit("--array 1,2,4,8%1 --gpus-per-node 1 --output out-%A_%a --request-id sweep", &task);
    let array = submit_array();
    let [ok, any, one] =
        ["afterok:1", "afterany:1", "afterok:1_2"].map(|text| cluster.submit(&format!("-d {text}"), "true"));
    let later = cluster.submit("--begin tomorrow --comment report", "true");
    cluster.reach(array, "running");

    let leader = cluster.leader();
    cluster.kill(&leader);
    assert_eq!(submit_array(), array);
    assert_eq!(states(&cluster, array), ["running", "pending", "pending", "pending"]);
    let last = cluster.json("job 1_8");
    assert_eq!((&last["id"], &last["gate"]), (&json!(4), &json!("throttle")));
    assert_eq!(last["array"], json!({"id": 1, "index": 8, "count": 4, "throttle": 1}));
    let listing = cluster.rackem("jobs").ok();
    assert!(listing.contains("\n1_1 ") && listing.contains("\n1_[2,4,8%1] "), "{listing}");
    assert_eq!(cluster.json(&format!("why {any}"))["blocking_jobs"], json!([1]));
    cluster.rackem("wait 1 --timeout 0").fails(3, "has not finished");

    cluster.write("go", "");
    cluster.rackem("wait 1").fails(7, "1 of 4 tasks did not complete");
    assert_eq!(states(&cluster, array), ["completed", "completed", "failed", "completed"]);
    assert_eq!(cluster.rackem("logs 1_4").ok(), "3 of 1\n");
    assert_eq!(cluster.read("out-1_8"), "4 of 1\n");
    for id in ["1_1".to_owned(), any.to_string(), one.to_string()] {
        cluster.rackem(&format!("wait {id}")).ok();
    }
    let stuck = cluster.job(ok);
    assert_eq!((&stuck["gate"], &stuck["dependency"]), (&json!("dependency_never_met"), &json!("afterok:1")));
    assert!(stuck["reason"].as_str().unwrap().contains("can never be met"), "{stuck}");
    let waiting = cluster.job(later);
    assert!(waiting["not_before"].is_string() && waiting["not_before"] == waiting["begin"], "{waiting}");
    assert_eq!(waiting["comment"], "report");

    cluster.restart(&leader);
    cluster.rackem(&format!("update {ok} --dependency afternotok:1_4")).ok();
    cluster.rackem(&format!("update {later} --begin +1s")).ok();
    [ok, later].into_iter().for_each(|id| _ = cluster.reach(id, "completed"));
    cluster.converge();
}

#[test]
fn updates_are_checked_as_submissions_are() {
    let config = "[partitions.all]\nnodes = 'r1t[01-02]'\ndefault = true\n[partitions.one]\nnodes = 'r1t01'\n\
        [[rules]]\nwhen.account = 'closed'\naction = 'reject'\nmessage = 'That account is closed.'";
    let cluster = Cluster::start("--trays 2", config);
    let wide = cluster.submit("-N 2 --hold", "true");
    let running = cluster.submit("--time 1h", &wait_for("never"));
    cluster.reach(running, "running");
    for (words, status, message) in [
        ("update 1", 2, "--name"),
        ("update 1 --partition one", 1, "the job needs 2 nodes"),
        ("update 1 --exclude r1t02", 1, "the job needs 2 nodes"),
        ("update 1 --account closed", 1, "That account is closed."),
        ("update 1 --dependency afterok:1", 1, "would wait for itself"),
        ("update 2 --begin noon", 1, "job 2 is running, so its --begin cannot change"),
        ("update 9 --priority 1", 1, "there is no job 9"),
        ("cancel 1_0", 1, "job 1 is not an array"),
        ("submit --dependency afterok:9 true", 1, "--dependency: there is no job 9"),
        ("update 1 --dependency aftercorr:2", 1, "aftercorr can be given only when a job is submitted"),
        ("submit --array 0-10000 true", 2, "at most 10000 tasks"),
        ("submit --begin 2999-01-01 true", 1, "--begin can be at most"),
        ("run --array 0-1 true", 2, "submit --array"),
    ] {
        cluster.rackem(words).fails(status, message);
    }
    let stranger = cluster.user("stranger");
    Ran::of(cluster.command("update 1 --name mine").env("RACKEM_CONFIG", stranger)).fails(1, "belongs to");

    cluster.rackem("update 1 --name wide --priority -3 --time 5 --nodelist r1t[01-02]").ok();
    let job = cluster.job(wide);
    assert_eq!(json!([job["name"], job["priority"], job["time_limit_s"]]), json!(["wide", -3, 300]));
    cluster.rackem("update 2 --time 1s").ok();
    cluster.reach(running, "timed_out");
    cluster.rackem("submit --dependency afterok:2 true").fails(0, "can never be met, because job 2 timed out");

    assert!(cluster.rackem("report").ok().lines().any(|line| line.split_whitespace().take(3).eq(["all", "jobs", "1"])));

    let mut recent = rackem_client::JobFilter::default();
    let ended = block_on(cluster.client().job(running)).unwrap().value.ended_at.unwrap();
    let ended = std::time::SystemTime::try_from(ended).unwrap();
    for (millis, expected) in [(0, &[1, 2, 3][..]), (1, &[1, 3])] {
        (recent.all, recent.ended_after) = (true, Some(ended + std::time::Duration::from_millis(millis)));
        let jobs = block_on(cluster.client().jobs(&recent)).unwrap().value;
        assert_eq!(Vec::from_iter(jobs.iter().map(|job| job.id)), expected);
    }

    Ran::of(&mut cluster.shell(&blocks("docs/researcher/arrays.md", "sh").concat())).ok();
    let jobs = cluster.json("jobs --all");
    assert_eq!(jobs.as_array().unwrap().iter().filter(|job| job["state"] == "completed").count(), 5, "{jobs:#}");

    cluster.write("config.toml", &format!("{config}\n[budgets.a]\n[budgets.b]"));
    cluster.rackem("config apply config.toml").ok();
    let free = cluster.submit("--hold", "true");
    for (options, status, message) in [
        ("--min-runtime 1h", 1, "--min-runtime needs --account"),
        ("--account c", 1, "there is no budget c"),
        ("--account a", 0, "stays at lease 0"),
        ("--min-runtime 7d", 0, "is cut to the cluster's cap"),
    ] {
        cluster.rackem(&format!("update {free} {options}")).fails(status, message);
    }
    assert_eq!(cluster.job(free)["account"], "a");
}

#[test]
fn a_dependency_on_several_jobs_shows_what_is_left() {
    let cluster = Cluster::start("--trays 1", "");
    cluster.submit("--hold --array 1-3", "true");
    let [job, twin] = [(); 2].map(|()| cluster.submit("--dependency afterany:1_1:1_2:1_3", "true"));
    cluster.rackem("cancel 1_2").ok();
    cluster.rackem(&format!("cancel {twin}")).ok();
    assert_eq!(cluster.job(job)["dependency"], "afterany:1_1:1_3");
    let listed = cluster.json("jobs --all");
    assert_eq!([&listed[3]["dependency"], &listed[4]["dependency"]], ["afterany:1_1:1_3"; 2]);
    assert!(cluster.rackem(&format!("why {job}")).ok().contains("for job 1_1 to finish, and job 1_3 to finish"));
    cluster.rackem("cancel 1").ok();
    cluster.reach(job, "completed");
}
