//! Budgets, leases, preemption and warning signals.

use std::path::Path;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::harness::*;

const BUDGETS: &str = r#"
    [budgets.nlp]
    share = 3
    managers = ["manager"]
    [budgets."nlp/eval"]
    share = 0.5
    members = ["member"]
    [budgets."nlp/pretrain"]
    share = 1.5
    [budgets.vision]"#;

fn time(value: &Value) -> Timestamp {
    value.as_str().unwrap().parse().unwrap()
}

fn budget(cluster: &Cluster, account: &str) -> Value {
    cluster.json(&format!("budgets {account}"))[0].clone()
}

fn by(cluster: &Cluster, user: &Path, words: &str) -> Ran {
    Ran::of(cluster.command(words).env("RACKEM_CONFIG", user))
}

/// Counts its steps. On the warning it saves them and exits with 0, as if it had finished.
const TRAINER: &str = r#"
    step=$(cat saved 2>/dev/null || echo 0)
    trap 'echo $step > saved; exit 0' USR1
    echo $step >> starts
    while [ ! -e done ] && [ -e config.toml ]; do step=$((step + 1)); sleep 0.1; done"#;

#[test]
fn a_job_saves_its_work_is_preempted_after_its_lease_across_a_failover_and_resumes() {
    let cluster = Cluster::start("--controllers 3 --trays 1", BUDGETS);
    let first = cluster.submit("--account vision --min-runtime 8s --signal USR1@2m", TRAINER);
    cluster.lines("starts", 1);
    let running = cluster.reach(first, "running");
    let lease_end = time(&running["lease_ends_at"]);
    assert_eq!(lease_end.duration_since(time(&running["started_at"])).as_secs_f64(), 8.0);
    assert_eq!((&running["min_runtime_s"], &running["signal"]), (&json!(8), &json!("USR1@120")));

    let second = cluster.submit("--account nlp/pretrain --min-runtime 1h", &wait_for("go"));
    cluster.kill(&cluster.leader());
    cluster.reach(second, "running");
    let attempt = cluster.reach(first, "pending")["attempts"][0].clone();
    assert_eq!((&attempt["outcome"], &attempt["preempted_by"]), (&json!("preempted"), &json!(second)));
    assert!(attempt["lease_s"] == 8 && time(&attempt["stopped_at"]) >= lease_end, "{attempt:#}");

    let why = cluster.json(&format!("why {first}"));
    assert_eq!((&why["preempted_by"], &why["standing"][0]["account"]), (&json!(second), &json!("vision")));
    let words = cluster.rackem(&format!("why {first}")).ok();
    assert!(words.contains(&format!("job {second}")) && words.contains("RANK"), "{words}");

    cluster.write("go", "");
    let (starts, saved) = (cluster.lines("starts", 2), cluster.read("saved"));
    assert!(starts == format!("0\n{saved}") && saved != "0\n", "{starts}");
    cluster.write("done", "");
    assert_eq!(cluster.reach(first, "completed")["attempt"], 2);
}

/// Notes each signal and goes on. Its child notes those that reach it too.
const LISTENER: &str = r#"
    listen() { trap "echo $1 USR2 >> heard" USR2; trap "echo $1 TERM >> heard; exit 0" TERM; echo >> ready; }
    idle() { while [ -e config.toml ]; do sleep 0.1; done; }
    (listen child; idle) &
    listen task; idle"#;

fn heard(cluster: &Cluster) -> Vec<String> {
    let mut lines: Vec<_> = cluster.read("heard").lines().map(String::from).collect();
    lines.sort();
    lines
}

#[test]
fn a_warning_is_not_repeated_by_a_restart_and_a_cancel_cuts_it_short() {
    let cluster = Cluster::start("--trays 1", &format!("max_warning = '1h'\n{BUDGETS}"));
    let filler = cluster.submit("--account vision --min-runtime 0 --signal usr2@1h", LISTENER);
    cluster.lines("ready", 2);
    let claimant = cluster.submit("--account nlp/pretrain --time 1h", "true");
    assert_eq!(cluster.lines("heard", 1), "task USR2\n");
    cluster.restart("r1t01");
    cluster.restart("c1");
    // Output comes through the daemon's stream, so the daemon has had its orders again.
    until("the node answers", || cluster.rackem(&format!("logs {filler}")).stderr.is_empty().then_some(()));
    assert_eq!(cluster.job(filler)["state"], "stopping");
    cluster.rackem(&format!("cancel {filler}")).ok();
    cluster.reach(claimant, "completed");
    assert_eq!(heard(&cluster), ["child TERM", "task TERM", "task USR2"]);
}

#[test]
fn a_preempted_task_that_outlasts_its_warning_gets_sigterm() {
    let cluster = Cluster::start("--trays 1", &format!("max_warning = '1s'\n{BUDGETS}"));
    let filler = cluster.submit("--account vision --min-runtime 0 --signal USR2@1h --no-requeue", LISTENER);
    cluster.lines("ready", 2);
    cluster.submit("--account nlp/pretrain --time 1h", "true");
    assert_eq!(cluster.reach(filler, "failed")["attempts"][0]["outcome"], "preempted");
    assert_eq!(heard(&cluster), ["child TERM", "task TERM", "task USR2"]);
}

#[test]
fn every_task_is_warned_once_before_its_time_limit() {
    let cluster = Cluster::start("--trays 2", "");
    let late = cluster.submit("-N 2 --tasks-per-node 2 --gpus-per-node 1 --time 20s --signal SIGUSR2@12", LISTENER);
    // An exit after this warning counts like any other.
    let script = format!("trap 'exit 0' USR1; {}; exit 1", wait_for("never"));
    let prompt = cluster.submit("--gpus-per-node 1 --time 1h --signal 10@3592", &script);
    cluster.reach(prompt, "completed");
    cluster.reach(late, "timed_out");
    assert_eq!(heard(&cluster), ["child TERM", "task TERM", "task USR2"].map(|line| [line; 4]).concat());

    cluster.rackem("submit --signal KILL@5 true").fails(2, "cannot catch SIGKILL");
    cluster.rackem("submit --signal B:USR1@5 true").fails(2, "leave out Slurm's B:");
    cluster.rackem("submit --min-runtime 1h true").fails(0, "nothing is preempted");
    assert_eq!(cluster.json("budgets"), json!([]));
}

#[test]
fn a_manager_sets_shares_inside_their_subtree_only() {
    let cluster = Cluster::start("--trays 1", BUDGETS);
    let [manager, member] = ["manager", "member"].map(|name| cluster.user(name));
    let shares = || Vec::from_iter(cluster.json("budgets").as_array().unwrap().iter().map(|one| one["share"].clone()));
    assert_eq!(shares(), [json!(3), json!(0.5), json!(1.5), json!(1)]);
    for (user, words) in [(&manager, "nlp 9"), (&manager, "nlp/eval 9 vision 9"), (&member, "nlp/eval 9")] {
        by(&cluster, user, &format!("budgets set {words}")).fails(1, "only an operator, or a manager");
    }
    by(&cluster, &manager, "budgets set nlp/evil 9").fails(1, "there is no budget nlp/evil");
    by(&cluster, &manager, "budgets set nlp/eval 1 nlp/eval 2").fails(1, "named twice");
    by(&cluster, &manager, "budgets set nlp/eval -1").fails(2, "is not a share");
    assert_eq!(shares(), [json!(3), json!(0.5), json!(1.5), json!(1)]);

    by(&cluster, &manager, "budgets set nlp/eval 2 nlp/pretrain=parent").ok();
    cluster.rackem("budgets set vision --share 0.125").ok();
    assert_eq!(shares(), [json!(3), json!(2), json!("parent"), json!(0.125)]);
    assert!(cluster.rackem("config apply config.toml").ok().contains("budgets.nlp/eval.share"));
    assert_eq!(shares(), [json!(3), json!(0.5), json!(1.5), json!(1)]);
}

#[test]
fn only_members_charge_a_team_and_a_retry_keeps_its_answer() {
    let cluster = Cluster::start("--trays 1", BUDGETS);
    let [member, other] = ["member", "other"].map(|name| cluster.user(name));
    let submit = |user: &Path, options: &str| by(&cluster, user, &format!("submit --hold {options} true"));
    let job = |ran: Ran| cluster.job(ran.ok().trim().parse().unwrap());
    submit(&other, "-A nlp/eval")
        .fails(1, "only its members may charge nlp/eval (member); other may charge nlp/pretrain");
    submit(&other, "-A nlp").fails(1, "has teams below it");
    submit(&other, "--min-runtime 1h").fails(1, "needs --account");
    submit(&other, "-A vision --time 9h").fails(0, "to the cluster's cap of 8h");
    let filler = submit(&other, "");
    filler.fails(0, "runs at lease 0");
    assert_eq!(job(filler)["min_runtime_s"], 0);
    assert_eq!(job(submit(&member, ""))["account"], "nlp/eval");
    assert!(cluster.rackem("jobs").ok().contains("nlp/eval"));

    let first = submit(&member, "-A nlp/eval --request-id once").ok();
    cluster.write("fewer.toml", "[budgets.vision]");
    cluster.rackem("config apply fewer.toml --force").ok();
    assert_eq!(submit(&member, "-A nlp/eval --request-id once").ok(), first);
    submit(&member, "-A nlp/eval --request-id twice").fails(1, "there is no budget nlp/eval; member may charge vision");
}

#[test]
fn budgets_show_what_was_held_down_the_tree() {
    let cluster = Cluster::start("--trays 2", BUDGETS);
    let jobs =
        ["-A nlp/pretrain --time 1h", "-A vision --min-runtime 0"].map(|options| cluster.submit(options, "sleep 1"));
    let [charged, free] = jobs.map(|id| {
        let job = cluster.reach(id, "completed");
        4.0 * time(&job["ended_at"]).duration_since(time(&job["submitted_at"])).as_secs_f64() / 3_600.0
    });
    let hours = |account, field: &str| budget(&cluster, account)[&format!("{field}_gpu_hours")].as_f64().unwrap();
    // 4 GPUs, for at least the second that each slept.
    let is_held = |hours: f64, at_most: f64| (4.0 / 3_600.0..=at_most + 1e-9).contains(&hours);
    assert!(is_held(hours("nlp/pretrain", "used"), charged) && is_held(hours("vision", "free"), free));
    assert!(is_held(hours("nlp", "owed"), charged));
    assert_eq!(hours("nlp", "used"), hours("nlp/pretrain", "used"));
    assert_eq!([hours("vision", "used"), hours("vision", "owed"), hours("nlp/eval", "used")], [0.0; 3]);
    // Of 8 GPUs for 168 hours.
    let budgets = ["nlp", "nlp/eval", "nlp/pretrain", "vision"].map(|account| hours(account, "budget"));
    assert_eq!(budgets, [1_008.0, 252.0, 756.0, 336.0]);
    let ranks = ["vision", "nlp/eval", "nlp/pretrain", "nlp"].map(|account| budget(&cluster, account)["rank"].clone());
    assert_eq!(ranks, [json!(1), json!(2), json!(3), Value::Null]);

    let table = cluster.rackem("budgets nlp").ok();
    assert!(table.contains("\n  nlp/eval ") && !table.contains("vision"), "{table}");
    cluster.rackem("budgets npl").fails(1, "there is no budget npl");
    let reserve =
        |whom: &str| cluster.rackem(&format!("reservation create --nodes r1t01 --start +9d --duration 1h {whom}"));
    reserve("--account npl").fails(1, "there is no budget npl");
    let for_a_group = reserve("--users ada,@vision");
    assert!(for_a_group.status != 0 && for_a_group.stderr.contains("cannot be for a Unix group"), "{for_a_group:?}");
}

#[test]
fn a_slip_erases_nothing_and_a_rename_keeps_the_usage() {
    let cluster = Cluster::start("--trays 1", "[budgets.a]\n[budgets.b]");
    cluster.reach(cluster.submit("-A a --time 1h", "sleep 1"), "completed");
    let used = || cluster.json("budgets")[0]["used_gpu_hours"].as_f64().unwrap();
    let before = used();
    assert!(before > 0.0);

    cluster.write("empty.toml", "");
    cluster.rackem("config apply empty.toml").fails(1, "removes budgets: a, b");
    cluster.rackem("config apply empty.toml --dry-run").fails(0, "it needs --force, because it removes budgets");
    cluster.write("months.toml", "policy.history = '6M'");
    cluster.rackem("config apply months.toml --force").fails(2, "could mean minutes or months");
    assert_eq!(used(), before);

    cluster.rackem("config apply empty.toml --force").ok();
    assert_eq!(cluster.json("budgets"), json!([]));
    cluster.rackem("config apply config.toml").ok();
    assert_eq!(used(), before);
    cluster.write("renamed.toml", "[budgets.aa]\nrenamed_from = 'a'\n[budgets.b]");
    cluster.rackem("config apply renamed.toml").ok();
    assert_eq!((&cluster.json("budgets")[0]["account"], used()), (&json!("aa"), before));
}
