//! Group checks on a cluster of real processes.

use serde_json::{Value, json};

use crate::harness::*;

/// `script` is the check, and runs in the cluster's folder. `more` are further keys of its table.
fn with_check(flags: &str, script: &str, more: &str) -> Cluster {
    let mut cluster = Cluster::unstarted("");
    cluster.write("check.sh", &format!("cd {}\n{script}", cluster.path("").display()));
    let run = json!(["sh", cluster.path("check.sh")]);
    cluster.write("config.toml", &format!("[group_checks.ring]\nrun = {run}\ninterval = '0s'\n{more}"));
    cluster.launch(flags, &[]);
    cluster
}

/// Shell text that succeeds in a gang with the tray that the file `bad` names.
const HAS_BAD_TRAY: &str = "{ [ -e bad ] && echo \"$RACKEM_NODES\" | grep -qf bad; }";

fn check(cluster: &Cluster, hostlist: &str) -> (i32, Value) {
    let ran = cluster.rackem(&format!("check {hostlist} --json"));
    (ran.status, serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}")))
}

fn names(job: &Value) -> Vec<&str> {
    job["nodes"].as_array().unwrap().iter().map(|node| node["name"].as_str().unwrap()).collect()
}

#[test]
fn a_slow_tray_is_found_through_a_failover() {
    let script = format!(
        "echo $RACKEM_IMEX_CHANNEL $RACKEM_GPUS $RACKEM_JOB_ID >> ran; {}\n\
         if {HAS_BAD_TRAY}; then echo RACKEM_FIGURE=12.5; else echo RACKEM_FIGURE=800; fi; seq 50",
        wait_for("go")
    );
    let cluster = with_check("--trays 6 --controllers 3", &script, "floor = 700");
    cluster.write("bad", "r1t05");
    let (status, found) = std::thread::scope(|scope| {
        let asked = scope.spawn(|| check(&cluster, "r1t[01-06]"));
        assert!(cluster.lines("ran", 6).lines().all(|line| line.starts_with("1 GPU-")), "{}", cluster.read("ran"));
        assert_eq!(cluster.node("r1t01")["conditions"][0]["kind"], "group-check");
        assert_eq!((&cluster.node("r1t01")["jobs"], cluster.json("jobs --all")), (&json!([]), json!([])));
        let test = cluster.read("ran").split_whitespace().last().unwrap().to_owned();
        for words in ["job ID", "logs ID", "top ID", "signal ID USR1", "exec ID true"] {
            cluster.rackem(&words.replace("ID", &test)).fails(1, "there is no job");
        }
        cluster.kill(&cluster.leader());
        cluster.write("go", "");
        asked.join().unwrap()
    });
    assert_eq!((status, &found["bad"], &found["untested"]), (1, &json!(["r1t05"]), &json!([])), "{found:#}");
    assert_eq!(found["never_passed"], json!([]));
    assert_eq!(
        (&found["failed_tests"][0]["result"], &found["failed_tests"][0]["figure"]),
        (&json!("slow"), &json!(12.5))
    );

    until("its repairs are given up", || {
        cluster.rackem("nodes").ok().contains("kept out until it is resumed").then_some(())
    });
    assert!(cluster.rackem("nodes").ok().contains("record: found bad 4 times"));
    std::fs::remove_file(cluster.path("bad")).unwrap();
    cluster.rackem("node resume r1t05").ok();
    assert_eq!(cluster.reach_node("r1t05", "ready")["record"]["last_result"], "passed");
    assert_eq!(cluster.submit("", "true"), 1);
}

#[test]
fn jobs_get_away_from_a_bad_tray_by_themselves() {
    let script = format!("[ -e broken ] && echo no such library && exit 75; ! {HAS_BAD_TRAY}");
    let cluster = with_check("--trays 6", &script, "[health]\nmax_repairs = 0");
    cluster.write("broken", "");
    let printed = cluster.rackem("check r1t[01-02]").ok();
    assert!(printed.contains("status 75: no such library") && printed.contains("Untested: r1t[01-02]"), "{printed}");
    assert!(printed.contains("No test of ring passed, so the check itself may be broken."), "{printed}");
    std::fs::remove_file(cluster.path("broken")).unwrap();
    cluster.rackem("check r9t01").fails(1, "there is no node r9t01");

    cluster.write("bad", "r1t02");
    let job = cluster.reach(cluster.submit("-N 3", &format!("! {HAS_BAD_TRAY}")), "completed");
    assert_eq!((&job["attempts"][0]["outcome"], names(&job)), (&json!("node_failed"), vec!["r1t01", "r1t04", "r1t03"]));

    cluster.write("bad", "r1t03");
    let job = cluster.reach(cluster.submit("-N 3 --check-first", "echo $RACKEM_NODE >> started"), "completed");
    assert_eq!((&job["attempts"][0]["outcome"], cluster.read("started").lines().count()), (&json!("aborted"), 3));
    assert!(!cluster.read("started").contains("r1t03"));

    cluster.reach(cluster.submit("-N 2", "exit 3"), "failed");
    let record = &cluster.node("r1t01")["record"];
    assert_eq!((&record["crashed_jobs"], &record["convictions"]), (&json!(1), &json!(0)));

    cluster.write("config.toml", "");
    cluster.rackem("config apply config.toml --force").ok();
    cluster.rackem("check r1t01").fails(1, "has no [group_checks.NAME] table");
    cluster.rackem("submit --check-first -- true").fails(1, "--check-first needs a group check");
    cluster.write("config.toml", &blocks("docs/operator/group-checks.md", "toml").concat());
    assert!(cluster.rackem("config apply config.toml").ok().contains("group_checks.allreduce.floor"));
}

/// On the bad tray, it makes the process die in an all-reduce after so many have gone well. The tray itself reports nothing.
const BAD_LINK: &str = r#"import os, runpy, sys
import torch.distributed as dist
left, real = int(sys.argv[1]), dist.all_reduce
def all_reduce(*arguments):
    global left
    left -= 1
    if left < 0 and os.environ["RACKEM_NODE"] == "r1t02":
        os._exit(1)
    return real(*arguments)
dist.all_reduce = all_reduce
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"#;

#[test]
#[ignore = "needs torchrun on PATH"]
fn torchrun_finishes_with_the_right_result_in_spite_of_a_secretly_bad_tray() {
    let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/torchrun");
    let script = format!(
        "export PATH='{}' GLOO_SOCKET_IFNAME=lo\nexec torchrun --nproc-per-node 1 link.py 0 {examples}/allreduce.py",
        std::env::var("PATH").unwrap()
    );
    let cluster = with_check("--trays 4", &script, "[health]\nmax_repairs = 0");
    cluster.write("link.py", BAD_LINK);
    let train = |options: &str, checkpoint: &str| {
        let words = format!("submit {options} --env GLOO_SOCKET_IFNAME=lo -- torchrun link.py 100");
        let mut submit = cluster.command(&words);
        let id = Ran::of(submit.arg(format!("{examples}/train.py")).args([checkpoint, "--steps", "60"])).ok();
        let job = cluster.reach(id.trim().parse().unwrap(), "completed");
        (job, cluster.rackem(&format!("logs {} --rank 0", id.trim())).stdout)
    };
    let result = |logs: &str| logs.lines().find(|line| line.starts_with("finished")).unwrap().to_owned();

    let (job, logs) = train("-N 2 --gpus-per-node 1", "hit.pt");
    assert_eq!((&job["attempts"][0]["outcome"], names(&job)), (&json!("node_failed"), vec!["r1t01", "r1t03"]));
    assert!(logs.contains("resuming after step 20\n"), "{logs}");
    assert_eq!(result(&logs), result(&train("-N 1 --gpus-per-node 2", "calm.pt").1));
    let nodes = cluster.json("nodes");
    let out = nodes.as_array().unwrap().iter().filter(|node| node["state"] != "ready");
    assert_eq!(Vec::from_iter(out.map(|node| &node["name"])), ["r1t02"]);
}
