//! What Slurm's commands book, record and answer, where no real Slurm can be asked the same.

use std::process::Stdio;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;
use crate::slurm::{command, prints, sbatch, sh, sorted, start, start_with};

#[test]
fn a_small_job_leaves_the_gpus_unless_its_partition_says_otherwise() {
    let cluster = start_with("--trays 1", "[partitions.shared]\n[partitions.whole]\nwhole_nodes = true");
    for (flags, gpus, gibibytes) in
        [("-c1 --mem=1G", 0, 1), ("-p whole -c1 --mem=1G", 4, 1), ("-n1 --gres=gpu:2 --mem-per-cpu=10G", 2, 10)]
    {
        let job = cluster.reach(sbatch(&cluster, &format!("{flags} --wrap true")), "completed");
        let node = &job["nodes"][0];
        assert_eq!(node["gpus"].as_array().unwrap().len(), gpus, "{flags}");
        assert_eq!(node["memory_bytes"], gibibytes as u64 * (1 << 30), "{flags}");
    }
}

#[test]
fn a_job_is_sized_for_the_trays_that_it_can_have() {
    let cluster = start("--trays 3");
    for name in ["r1t02", "r1t03"] {
        let file = format!("dev/nodes/{name}/node.toml");
        cluster.write(&file, &cluster.read(&file).replace("cpus = 144", "cpus = 16\nmemory = '64G'"));
        cluster.restart(name);
        until("it is smaller", || (cluster.node(name)["total"]["cpus"] == 16).then_some(()));
    }
    for (flags, expected) in [
        ("-n32", "r1t01 144 960"),
        ("-n32 -x r1t01", "r1t02 16 64, r1t03 16 64"),
        ("-N3 --exclusive --gres=gpu:1", "r1t01 144 960, r1t02 16 64, r1t03 16 64"),
        ("-w r1t0[1-2] --gres=gpu:1 -c2 --mem=0", "r1t01 2 960, r1t02 2 64"),
    ] {
        let job = cluster.reach(sbatch(&cluster, &format!("{flags} --wrap true")), "completed");
        let share = |node: &Value| {
            format!(
                "{} {} {}",
                node["name"].as_str().unwrap(),
                node["cpus"],
                node["memory_bytes"].as_u64().unwrap() >> 30
            )
        };
        assert_eq!(Vec::from_iter(job["nodes"].as_array().unwrap().iter().map(share)).join(", "), expected, "{flags}");
    }
}

#[test]
fn a_job_keeps_to_its_reservation() {
    let cluster = start("--trays 3");
    let create = |flags: &str| cluster.rackem(&format!("reservation create --duration 1d {flags}"));
    create("--nodes r1t02 --start now --account nlp --name now").ok();
    create("--nodes r1t03 --start +2h --account nlp --name later").ok();
    create("--nodes r1t01 --start +2h --name now").fails(1, "now");
    prints(&cluster, "srun -A nlp --reservation=now printenv SLURMD_NODENAME SLURM_JOB_RESERVATION", "r1t02\nnow");
    let later = sbatch(&cluster, "-A nlp --reservation=later --wrap true");
    prints(&cluster, "squeue -h -R later -o '%i %v %r'", &format!("{later} later BeginTime"));
    prints(&cluster, "scontrol -o show reservation now | grep -o 'Nodes=.* NodeCnt=1'", "Nodes=r1t02 NodeCnt=1");
    for (flags, message) in [
        ("-A nlp --reservation=never", "there is no reservation never"),
        ("--reservation=now", "is for the account nlp"),
        ("-A nlp --reservation=now -N2", "the reservation now has 1"),
        ("-A nlp --reservation=now -w r1t01", "r1t01 is not in the reservation now"),
    ] {
        sh(&cluster, &format!("sbatch {flags} --wrap true")).fails(1, message);
    }
    let waiting = command(&cluster, "srun -A nlp --reservation=later true").stderr(Stdio::piped()).spawn().unwrap();
    until("it is queued", || (cluster.rackem(&format!("job {}", later + 1)).status == 0).then_some(()));
    cluster.rackem("reservation delete later").ok();
    Ran::from(waiting.wait_with_output().unwrap()).fails(1, "its reservation later is over");
    prints(&cluster, "squeue -h -o '%i %r'", &format!("{later} JobHeldAdmin"));
}

#[test]
fn a_job_is_tried_and_not_queued() {
    let cluster = start("--trays 2");
    sh(&cluster, "sbatch --test-only -N2 --wrap true").fails(0, "using 288 processors on nodes r1t[01-02]");
    sh(&cluster, "srun --test-only -N3").fails(1, "the job needs 3 nodes");
    let quiet = sh(&cluster, "sbatch --test-only -M all --mail-type=NONE --wait-all-nodes=1 --tmp=0 --wrap true");
    assert!(quiet.status == 0 && !quiet.stderr.contains("warning"), "{quiet:?}");
    assert_eq!(cluster.json("jobs --all"), json!([]));
}

#[test]
fn limits_are_shown_in_slurms_words() {
    let config = |team_gpus: u32, is_closed: bool| {
        format!(
            "limits.gpus = 6\nbudgets.a.share = 1\nbudgets.b.max_gpus = {team_gpus}\n\
            [partitions.p]\nmax_time = '4h'\n[partitions.q]\nclosed = {is_closed}"
        )
    };
    let cluster = start_with("--trays 2", &config(4, false));
    let running = sbatch(&cluster, &format!("-A a --gres=gpu:4 --wrap '{}'", wait_for("go")));
    cluster.reach(running, "running");
    let waiting =
        ["-A a", "-A b", "-A a -p q"].map(|flags| sbatch(&cluster, &format!("{flags} --gres=gpu:4 --wrap true")));
    sh(&cluster, "sbatch --test-only -A a --gres=gpu:4 --wrap true").fails(0, "its start cannot be foreseen");
    let await_reason = |job: u64, reason: &str| {
        until(reason, || (sh(&cluster, &format!("squeue -h -j {job} -o %r")).ok().trim() == reason).then_some(()));
    };
    await_reason(waiting[0], "QOSMaxGRESPerUser");

    cluster.write("tighter.toml", &config(0, true));
    cluster.rackem("config apply tighter.toml --force").ok();
    await_reason(waiting[1], "AssocGrpGRES");
    await_reason(waiting[2], "PartitionInactive");
    prints(&cluster, "sinfo -h -p p -o '%a %l'; sinfo -h -p q -o '%a %.5a %l'", "up 4:00:00\ninactive inact infinite");
    for (partition, expected) in [("p", "MaxTime=04:00:00"), ("q", "State=INACTIVE")] {
        let shown = sh(&cluster, &format!("scontrol show partition {partition}")).ok();
        assert!(shown.contains(expected), "{shown}");
    }
}

#[test]
fn a_binding_that_is_refused_leaves_no_job() {
    let cluster = start("--trays 1");
    for (flags, gpu) in [("--gres=gpu:2", 3), ("", 5)] {
        sh(&cluster, &format!("srun {flags} --gpu-bind=map_gpu:{gpu} true")).fails(1, &format!("it names GPU {gpu}"));
    }
    cluster.reach(1, "cancelled");
    assert_eq!(cluster.json("jobs --all").as_array().unwrap().len(), 1);
}

#[test]
fn each_task_waits_for_its_counterpart() {
    let cluster = start("--trays 1");
    let script = format!("case $SLURM_ARRAY_TASK_ID in 1) exit 1;; 2) {};; esac", wait_for("go"));
    let first = sbatch(&cluster, &format!("-c1 -a 0-2 --wrap '{script}'"));
    let second = sbatch(&cluster, &format!("-c1 -a 0-2 -d aftercorr:{first} --kill-on-invalid-dep=yes --wrap true"));
    cluster.reach(second, "completed");
    cluster.reach(second + 1, "cancelled");
    assert_eq!(cluster.job(second + 2)["gate"], "dependency");
    cluster.write("go", "");
    cluster.reach(second + 2, "completed");
}

#[test]
fn folders_are_made_and_an_end_is_explained() {
    let cluster = start("--trays 1");
    prints(&cluster, "sbatch -QW -o logs/%j/out --wrap 'echo a'; cat logs/1/out", "a");
    prints(&cluster, "srun -o ranks/%t echo b; srun -o all/out echo c; cat ranks/0 all/out", "b\nc");
    prints(&cluster, "TMPDIR=$PWD/scratch sbatch -QW --wrap mktemp; ls scratch | wc -l", "1");

    for (flags, cause) in
        [("-t 1s", "DUE TO TIME LIMIT"), ("--stall-timeout=1s --requeue-on=stall --max-attempts=1", "DUE TO A STALL")]
    {
        let id = sbatch(&cluster, &format!("{flags} -e why.%j --wrap 'touch $RACKEM_HEARTBEAT_FILE; sleep 600'"));
        let said = cluster.lines(&format!("why.{id}"), 1);
        assert!(said.contains(&format!("*** JOB {id} ON r1t01 CANCELLED AT ")) && said.contains(cause), "{said}");
    }
}

#[test]
fn a_killed_srun_takes_its_tasks_with_it() {
    let cluster = start_with("--trays 1", "[policy]\nlost_timeout = '1h'");
    sh(&cluster, "salloc --no-shell").ok();
    let holding = format!("exec srun --jobid 1 sh -c 'trap \"\" TERM; echo $$ >pid; {}'", wait_for("never"));
    let srun = Running(command(&cluster, &holding).spawn().unwrap());
    let task = cluster.lines("pid", 1).trim().parse().unwrap();
    signal(srun.0.id(), Signal::KILL);
    prints(&cluster, "srun --jobid 1 echo next", "next");
    assert!(!is_running(task));
}

#[test]
#[ignore = "needs root"]
fn memory_is_enforced_on_the_step_and_on_the_job() {
    let cluster = start("--trays 1");
    let hog = "head -c 400M /dev/zero | tail";
    let id = sbatch(&cluster, &format!("--mem=200M --wrap 'srun sh -c \"touch up; {}; {hog}\"'", wait_for("go")));
    until("it runs", || cluster.path("up").exists().then_some(()));
    sh(&cluster, &format!("srun --jobid {id} --overlap --mem=1G true")).fails(1, "the job has 200");
    sh(&cluster, &format!("srun --jobid {id} --overlap --mem=50M sh -c '{hog}'")).fails(137, "out of memory");
    let states = format!("sacct -nP -j {id} -o jobid,state,exitcode");
    prints(&cluster, &states, "1|RUNNING|0:0\n1.batch|RUNNING|0:0\n1.0|RUNNING|0:0\n1.1|OUT_OF_MEMORY|0:125");
    cluster.write("go", "");
    cluster.reach(id, "failed");
    let killed = ["1", "1.batch", "1.0", "1.1"].map(|name| format!("{name}|OUT_OF_MEMORY|0:125"));
    prints(&cluster, &states, &killed.join("\n"));
    assert!(cluster.read("slurm-1.out").contains("DUE TO OUT OF MEMORY"), "{}", cluster.read("slurm-1.out"));

    sh(&cluster, &format!("srun -c1 --mem=50M sh -c '{hog}'")).fails(137, "out of memory");

    // Neither step passes its own limit.
    let step = "srun --overlap --mem=190M sh -c \"(head -c 120M /dev/zero; sleep 600) | tail\" &";
    let job = cluster.reach(sbatch(&cluster, &format!("--mem=200M --wrap '{step} {step} wait'")), "failed");
    assert!(job["reason"].as_str().unwrap().contains("its limit of 200M"), "{job:#}");
}

#[test]
fn steps_have_rows_that_outlast_the_leader() {
    let cluster = start("--trays 2 --controllers 3");
    let script = format!("srun -n1 -N1 false; srun -J long sh -c \"touch up; {}\"", wait_for("go"));
    let id = sbatch(&cluster, &format!("-N2 --wrap '{script}'"));
    until("the second step runs", || cluster.path("up").exists().then_some(()));
    prints(&cluster, "squeue -hs -o '%i %j %N'", "1.1 long r1t[01-02]\n1.batch batch r1t01");
    prints(&cluster, "scontrol -o show step 1.1 | grep -o 'Tasks=.* Name=long'", "Tasks=2 Name=long");
    prints(&cluster, "sacct -nP -j 1.0 -o jobid,state", "1.0|FAILED");
    cluster.write("go", "");
    cluster.reach(id, "completed");
    cluster.kill(&cluster.leader());
    prints(
        &cluster,
        "sacct -nP -o jobid,jobname,nnodes,state,derivedexitcode",
        "1|wrap|2|COMPLETED|1:0\n1.batch|batch|1|COMPLETED|\n1.0|false|1|FAILED|\n1.1|long|2|COMPLETED|",
    );
    prints(
        &cluster,
        "scontrol write batch_script 1; tail -n 1 slurm-1.sh | cut -c-9",
        "batch script for job 1 written to slurm-1.sh\nsrun -n1",
    );
}

#[test]
fn listings_have_json() {
    let cluster = start("--trays 2");
    let read = |line: &str| serde_json::from_str::<Value>(&sh(&cluster, line).ok()).unwrap();
    assert_eq!([&read("squeue --json")["jobs"], &read("scontrol show job --json")["jobs"]], [&json!([]); 2]);
    let id =
        sbatch(&cluster, &format!("-J 'a \"b\"' -t5 --gres=gpu:1 --wrap 'srun true; touch up; {}'", wait_for("go")));
    until("it runs", || cluster.path("up").exists().then_some(()));
    cluster.reach(id, "running");
    for line in ["squeue --json -j 1", "scontrol show job 1 --json"] {
        let job = &read(line)["jobs"][0];
        let facts = json!([job["job_id"], job["name"], job["job_state"], job["nodes"], job["time_limit"]["number"]]);
        assert_eq!(facts, json!([1, "a \"b\"", ["RUNNING"], "r1t01", 5]), "{line}");
    }
    let job = &read("sacct --json")["jobs"][0];
    assert_eq!(json!([job["state"]["current"], job["steps"][1]["step"]["id"]]), json!(["RUNNING", "1.0"]));
    assert_eq!(read("sacct --json=v0.0.44")["jobs"][0]["state"]["current"], json!(["RUNNING"]));
    let node = &read("scontrol show node r1t01 --json")["nodes"][0];
    assert_eq!(json!([node["state"], node["gres_used"]]), json!([["MIXED"], "gpu:nvidia_gb200:1"]));
    assert_eq!(read("sinfo --json -t idle")["sinfo"][0]["nodes"]["nodes"], json!(["r1t02"]));
    assert_eq!(read("scontrol show partition --json")["partitions"][0]["nodes"]["total"], 2);
    let missing = sh(&cluster, "scontrol show job 9 --json");
    assert_eq!((missing.status, missing.stdout.as_str()), (1, ""));
}

#[test]
fn budgets_are_shown_as_accounts() {
    let config = "[budgets.ml]\nshare = 3\nmembers = ['ada', 'bo']\n[budgets.'ml/nlp']\n\
        [budgets.'ml/vision']\nmembers = ['bo']\n[budgets.open]";
    let cluster = start_with("--trays 1", config);
    let says = |script: &str, expected: &str| prints(&cluster, script, expected);
    let padded = sh(&cluster, "sacctmgr -n -s list user ada format=account%256").ok();
    assert_eq!(sorted(&padded).iter().map(|line| line.trim()).collect::<Vec<_>>(), ["open", "ml/nlp"]);
    says("sacctmgr -nP show account format=account,parent", "ml|root\nml/nlp|ml\nml/vision|ml\nopen|root");
    says("sacctmgr -nP show assoc where account=ml/vision format=user,account", "|ml/vision\nbo|ml/vision");
    says("sacctmgr -nP show user ada format=user,defaultaccount; sacctmgr -nP list cluster", "ada|ml/nlp\nrackem");
    says("sshare -UnP -u bo -A ml -o account,user,normshares", "ml/nlp|bo|0.375000\nml/vision|bo|0.375000");
    sh(&cluster, "sacctmgr add user cy").fails(1, "`rackem config apply` changes the budgets");
    sh(&cluster, "squeue -M other").fails(1, "write all or rackem");
}
