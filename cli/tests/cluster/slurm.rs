//! Slurm's commands, in the scripts that people have.

use std::process::Command;

use rackem_client::Submission;

use crate::harness::*;
use crate::terminal::Terminal;

/// A cluster whose folder has the commands in `bin`.
pub fn start(flags: &str) -> Cluster {
    start_with(flags, "[policy]\ngrace = '5s'")
}

pub fn start_with(flags: &str, config: &str) -> Cluster {
    let mut cluster = Cluster::unstarted("");
    cluster.write("config.toml", config);
    cluster.launch(flags, &[]);
    cluster.rackem("slurm install bin").ok();
    cluster
}

pub fn command(cluster: &Cluster, script: &str) -> Command {
    let mut shell = cluster.shell(script);
    // The tests may themselves run in a job.
    let is_of_a_job = |name: &String| {
        ["SLURM", "SBATCH_", "SRUN_", "SQUEUE_", "RACKEM_JOB"].iter().any(|start| name.starts_with(start))
    };
    for (name, _) in std::env::vars().filter(|(name, _)| is_of_a_job(name)) {
        shell.env_remove(name);
    }
    shell.env("PATH", format!("{}:{}", cluster.path("bin").display(), std::env::var("PATH").unwrap())).env("TZ", "UTC");
    shell
}

pub fn sh(cluster: &Cluster, script: &str) -> Ran {
    Ran::of(&mut command(cluster, script))
}

#[track_caller]
pub fn prints(cluster: &Cluster, script: &str, expected: &str) {
    assert_eq!(sh(cluster, script).ok().trim_end(), expected, "{script}");
}

#[track_caller]
pub fn sbatch(cluster: &Cluster, arguments: &str) -> u64 {
    sh(cluster, &format!("sbatch --parsable {arguments}")).ok().trim().parse().unwrap()
}

pub fn sorted(text: &str) -> Vec<&str> {
    let mut lines = Vec::from_iter(text.lines());
    lines.sort_unstable();
    lines
}

#[test]
fn what_needs_no_cluster() {
    let cluster = Cluster::unstarted("");
    Ran::of(cluster.shell(&blocks("docs/researcher/slurm.md", "sh").concat()).env("HOME", cluster.path(""))).ok();
    std::fs::rename(cluster.path(".local/bin"), cluster.path("bin")).unwrap();
    cluster.rackem("slurm install bin").ok();
    cluster.write("sinfo", "someone else's");
    cluster.rackem("slurm install .").fails(1, "sinfo exists; --force replaces it");
    assert!(!cluster.path("sbatch").exists());
    cluster.rackem("slurm install . --force").ok();

    prints(&cluster, "./sinfo -V | cut -d' ' -f1; srun --help | grep -c -e --container-image=", "slurm\n1");
    prints(&cluster, "sbatch --help | grep -o -e '](' -e 'a reservation.s name or id'", "a reservation's name or id");
    prints(&cluster, "SLURM_JOB_NODELIST='b[2,1],a1' scontrol show hostname", "b2\nb1\na1");
    prints(&cluster, "scontrol show hostlist b2,b1,a1; scontrol show hostlistsorted b2,b1,a1", "b[2,1],a1\na1,b[1-2]");
    let piped = sh(&cluster, "scontrol show hostnames 'n[1-99999]' | head -n 1");
    assert_eq!((piped.stdout.as_str(), piped.stderr.as_str()), ("n1\n", ""));

    cluster.write("bad.sh", "#!/bin/sh\n\n#SBATCH --time=soon\n");
    for (script, message) in [
        ("sbatch bad.sh", "sbatch: error: bad.sh, line 3: --time: \"soon\" is not"),
        ("SBATCH_SEGMENT_SIZE=x sbatch --wrap true", "SBATCH_SEGMENT_SIZE: --segment: \"x\" is not"),
        ("sbatch missing.sh", "Unable to open file missing.sh"),
        ("echo ls | sbatch", "must begin with #!"),
        ("sbatch --deadline=noon bad.sh", "--deadline is not supported"),
        ("srun -N1", "srun: error: No command given"),
        ("squeue -o %y", "there is no field %y"),
        ("sacct -o Frob", "Invalid field requested"),
        ("scontrol shutdown", "\"shutdown\" is not supported"),
        ("scontrol reboot", "reboot needs a hostlist"),
        ("scontrol show hostnames 'n[2-1]'", "runs backwards"),
    ] {
        sh(&cluster, script).fails(1, message);
    }
}

#[test]
fn a_batch_script_runs_once_and_starts_steps() {
    let cluster = start("--trays 2");
    let script = r#"#!/bin/sh
        #SBATCH -J script -N 2 --ntasks-per-node=2 --gpus-per-node=2 -c 3  # a comment
        #SBATCH --comment=script -A script --time=0:30 --qos=high -o %x-%j.out -e %x-%j.err
        echo "$1 $SLURM_JOB_NAME $SLURMD_NODENAME $SLURM_NTASKS $SLURM_TASKS_PER_NODE $SLURM_CPUS_ON_NODE $GIVEN"
        srun --mpi=pmix -l sh -c 'echo $SLURMD_NODENAME $SLURM_NODEID $SLURM_LOCALID $SLURM_NTASKS_PER_NODE' | sort
        srun -o task-%t.out printenv SLURM_PROCID
        srun -N1 -n1 -w r1t02 -p other -o one.out printenv SLURMD_NODENAME
        srun -n2 -K sh -c '[ $SLURM_PROCID = 0 ] && exec sleep 600; exit 3' || echo "step $?"
        sbatch -Q -H -J child --wrap 'echo ${SLURM_NTASKS-none}' -o child.out
        exit 7"#;
    cluster.write("job.sh", &String::from_iter(script.lines().map(|line| format!("{}\r\n", line.trim()))));
    let ran =
        sh(&cluster, "SBATCH_JOB_NAME=env SBATCH_ACCOUNT=env sbatch -W -A flag --export=ALL,GIVEN=1 job.sh 'a b'");
    ran.fails(7, "sbatch: warning: job.sh, line 3: --qos is ignored");
    assert_eq!(ran.stdout, "Submitted batch job 1\n");
    let (out, err) = (cluster.read("env-1.out"), cluster.read("env-1.err"));
    let ranks = "0: r1t01 0 0 2\n1: r1t01 0 1 2\n2: r1t02 1 0 2\n3: r1t02 1 1 2\n";
    assert_eq!(out, format!("a b env r1t01 4 2(x2) 6 1\n{ranks}step 3\n"), "{err}");
    assert!(!err.contains("--mpi") && err.contains("--partition has no effect"), "{err}");
    assert_eq!(cluster.read("task-3.out") + &cluster.read("one.out"), "3\nr1t02\n");
    prints(
        &cluster,
        "sacct -Xj1 -nPo jobname,account,comment,timelimit,state,exitcode",
        "env|flag|script|00:01:00|FAILED|7:0",
    );

    prints(&cluster, "scontrol release 2; rackem wait 2; cat child.out", "none");
    cluster.write("slurm-3.out", "stale\n");
    prints(&cluster, "printf '#!/bin/sh\\necho $SLURM_JOB_NAME' | sbatch -QW; cat slurm-3.out", "sbatch");
    prints(
        &cluster,
        "HIDDEN=1 sbatch -QW --export=NONE -a 1,5 --wrap 'srun echo $SLURM_ARRAY_TASK_ID$HIDDEN'; cat slurm-4_*",
        "1\n5",
    );
    sh(&cluster, "sbatch --gres=gpu:8 --exclusive --wrap true").fails(1, "sbatch: error: ");
}

#[test]
fn srun_and_salloc_get_nodes_of_their_own() {
    let cluster = start("--trays 2");
    assert_eq!(
        sorted(&sh(&cluster, "echo in | srun -N2 sh -c 'echo $SLURMD_NODENAME $(cat)'").ok()),
        ["r1t01 in", "r1t02 in"]
    );
    let gpus = sh(&cluster, "srun -n2 --gpus-per-task=1 printenv CUDA_VISIBLE_DEVICES").ok();
    assert!(matches!(sorted(&gpus)[..], [one, other] if one != other && !gpus.contains(',')), "{gpus}");
    sh(&cluster, "srun sh -c 'exit 5'").fails(5, "task 0");
    assert_eq!(cluster.reach(3, "failed")["exit_code"], 5);

    let ran =
        sh(&cluster, "salloc -N2 -n3 sh -c 'echo $SLURM_JOB_NODELIST; srun printenv SLURM_PROCID | sort; exit 4'");
    ran.fails(4, "salloc: Granted job allocation 4");
    assert_eq!(ran.stdout, "r1t[01-02]\n0\n1\n2\n");
    cluster.reach(4, "failed");

    sh(&cluster, "salloc -N2 --no-shell").ok();
    let _holder = Running(
        command(&cluster, "exec srun --jobid 5 sh -c 'echo >>held; exec sleep 600' 2>/dev/null").spawn().unwrap(),
    );
    cluster.lines("held", 2);
    prints(&cluster, "srun --jobid 5 --overlap -r1 -N1 printenv SLURMD_NODENAME", "r1t02");
    // Without --overlap it waits for the first step, which scancel ends.
    prints(&cluster, "srun --jobid 5 -N1 echo next & scancel 5.0; wait $!", "next");
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let mut cpus = (0..1024).filter(|cpu| allowed.is_set(*cpu));
    let (first, last) = (cpus.next().unwrap(), cpus.next_back());
    let (last, show) = (last.unwrap_or(first), "sed -n 's/Cpus_allowed_list:.//p' /proc/self/status");
    prints(
        &cluster,
        &format!("srun --jobid 5 -lN1 -n2 --cpu-bind=map_cpu:{last},{first} {show} | sort"),
        &format!("0: {last}\n1: {first}"),
    );
    sh(&cluster, "srun --jobid 5 --cpu-bind=map_cpu:1023 true").fails(1, "the node has none of the CPUs");
    let mut shell = Terminal::start(&mut command(&cluster, "exec srun --jobid 5 -w r1t02 --pty sh -i"));
    shell.type_in("echo $SLURMD_NODENAME $(stty size) $(srun -w r1t01 printenv SLURMD_NODENAME)\n");
    shell.expect("r1t02 30 100 r1t01");
    shell.type_in("exit 6\n");
    assert_eq!(shell.finish(), Some(6));
    sh(&cluster, "scancel 5").ok();
    cluster.reach(5, "cancelled");
    sh(&cluster, "SLURM_JOB_ID=5 srun true").fails(1, "job 5 is cancelled");
}

#[test]
fn every_view_agrees_on_a_reservation_and_on_the_trays_that_are_set_aside() {
    let cluster = start("--trays 3");
    let says = |script: &str, expected: &str| prints(&cluster, script, expected);
    cluster.rackem("reservation create --nodes r1t03 --start now --duration 1d --reason firmware").ok();
    let running = cluster.submit("-w r1t01 --time 1h", &wait_for("go"));
    cluster.reach(running, "running");
    let gang = cluster.submit("-N 2 --time 1h", "true");

    let (why, job) = (cluster.json(&format!("why {gang}")), cluster.job(gang));
    assert_eq!((&job["starts_by"], job["reserved_nodes"].as_str()), (&why["starts_by"], Some("r1t[01-02]")));
    let start = &why["starts_by"].as_str().unwrap()[..19];
    says(&format!("TZ=UTC squeue --start -hj{gang} -o '%S %Y'"), &format!("{start} r1t[01-02]"));
    says("sinfo -hN -o '%N %t'; sinfo -ho %F", "r1t01 alloc\nr1t02 plnd\nr1t03 maint\n1/0/2/3");
    assert_eq!(cluster.node("r1t02")["set_aside"]["text"], format!("kept for the start of job {gang}"));
    assert_eq!(cluster.node("r1t03")["set_aside"]["kind"], "maintenance");
}

#[test]
fn the_queue_is_listed_and_controlled() {
    let cluster = start("--trays 2");
    let says = |script: &str, expected: &str| prints(&cluster, script, expected);
    let trapping = "trap 'echo script >>signals' USR1; echo >>up; while :; do sleep 0.1; done";
    assert_eq!(sbatch(&cluster, &format!("-J long -t 1-0 -w r1t01 --wrap \"{trapping}\"")), 1);
    assert_eq!(sbatch(&cluster, "-J wide -N2 --wrap true"), 2);
    assert_eq!(sbatch(&cluster, "-J after -d afterok:1 --wrap true"), 3);
    assert_eq!(sbatch(&cluster, "-J later -b now+1hour --wrap true"), 4);
    assert_eq!(sbatch(&cluster, "-J sweep -H -a 0-5%2 --wrap true"), 5);
    cluster.lines("up", 1);
    cluster.reach(1, "running");

    says(
        "scancel '5_[1,3]'; squeue -ho '%i %t %R'",
        "2 PD (Resources)\n3 PD (Dependency)\n4 PD (BeginTime)\n5_[0,2,4-5%2] PD (JobHeldUser)\n1 R r1t01",
    );
    says("squeue -j 1 -h -o %T,%l; squeue --me -hrn sweep -t PD -O jobarrayid: | wc -l", "RUNNING,1-00:00:00\n4");
    says("squeue | head -n 1", "             JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)");
    assert!(sh(&cluster, "squeue --start -hj2 -o '%S %Y'").ok().ends_with(" r1t[01-02]\n"));
    sh(&cluster, "squeue -j 99").fails(1, "Invalid job id specified");
    says(
        "sacct -X -o JobID,State,NodeList --parsable2 -j 1 -j 5 -j 99",
        "JobID|State|NodeList\n1|RUNNING|r1t01\n5_[0,2,4-5%2]|PENDING|None assigned\n5_1|CANCELLED|None assigned\n5_3|CANCELLED|None assigned",
    );
    says("sacct -s CA -o jobid%-4,state%6", "JobI  State \n---- ------ \n5_1  CANCE+ \n5_3  CANCE+");

    says("scontrol update NodeName=r1t02 State=DRAIN Reason='bad fan'; sinfo -h -o %G", "gpu:4");
    says(
        "sinfo",
        "PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST\ndefault*     up   infinite      1  alloc r1t01\ndefault*     up   infinite      1  drain r1t02",
    );
    says(
        "sinfo -ho '%F %C'; sinfo -hN -t drain -O nodelist:; sinfo -hR | grep -c fan",
        "1/0/1/2 144/0/144/288\nr1t02\n1",
    );
    let node = sh(&cluster, "scontrol show node r1t02 -o").ok();
    assert!(
        node.lines().count() == 1 && node.contains(" CPUTot=144 ") && node.contains(" State=IDLE+DRAIN "),
        "{node}"
    );
    says(
        "scontrol update nodename=r1t02 state=resume; scontrol show topology",
        "BlockName=r1 BlockIndex=0 Nodes=r1t[01-02] BlockSize=2",
    );

    let job = sh(&cluster, "scontrol update JobID=1 TimeLimit=+10:00:00 Comment=longer; scontrol show job 1").ok();
    let output = format!("StdOut={}", cluster.path("slurm-1.out").display());
    for fact in ["JobId=1", "JobState=RUNNING", "TimeLimit=1-10:00:00", "NodeList=r1t01", "Comment=longer", &output] {
        assert!(job.split_whitespace().any(|word| word == fact), "{fact}: {job}");
    }
    says("scontrol hold 2; scontrol update job=4 StartTime=now; rackem wait 4; squeue -hj2 -o %r", "JobHeldUser");
    says("scontrol release 5_2; rackem wait 7; scontrol requeuehold 4; squeue -hj4,5 -o %i", "4\n5_[0,4-5%2]");

    sh(&cluster, "scancel -b -s USR1 1").ok();
    assert_eq!(cluster.lines("signals", 1), "script\n");
    sh(&cluster, "scancel").fails(1, "No job identification provided");
    sh(&cluster, "scancel -u ''").fails(1, "--user: it is empty");
    sh(&cluster, "scancel 99 -n long 1 2").fails(1, "there is no job 99");
    cluster.reach(1, "cancelled");
    says("squeue -hj2,3 -o %r", "JobHeldUser\nDependencyNeverSatisfied");
    says("scancel --me -t pending; squeue -h", "");
}

/// S15.
#[test]
fn a_warned_job_saves_and_requeues_itself() {
    let cluster = start("--trays 2");
    // The handler of rank 0 waits for the other, so that both are seen to have had the signal. The shell runs one trap
    // inside another, so a trap of SIGTERM that exited would cut the handler short.
    let task = r#"[ -n "$SLURM_RESTART_COUNT" ] && exec echo "rank $SLURM_PROCID resumes, restart $SLURM_RESTART_COUNT"
        save() {
            echo "rank $SLURM_PROCID saves"; echo $((SLURM_JOB_END_TIME - $(date +%s))) >left-$SLURM_JOB_ID-$SLURM_PROCID
            [ $SLURM_PROCID = 0 ] || return
            until [ -e left-$SLURM_JOB_ID-1 ]; do sleep 0.1; done
            scontrol requeue $SLURM_JOB_ID; echo $? >requeued-$SLURM_JOB_ID
        }
        trap save $1; trap stopped=1 TERM
        until [ -n "$stopped" ]; do sleep 0.1; done; exit 1"#;
    cluster.write("task.sh", task);
    let submit =
        |signal| sbatch(&cluster, &format!("-N2 -G2 --time=1 --signal={signal}@52 --wrap 'srun sh task.sh {signal}'"));
    for id in ["USR1", "USR2"].map(submit) {
        assert_eq!(cluster.reach(id, "completed")["attempts"][0]["outcome"], "requeued");
        let output = cluster.read(&format!("slurm-{id}.out"));
        let said = Vec::from_iter(sorted(&output).into_iter().filter(|line| line.starts_with("rank")));
        assert_eq!(
            said,
            ["rank 0 resumes, restart 1", "rank 0 saves", "rank 1 resumes, restart 1", "rank 1 saves"],
            "{output}"
        );
        for rank in 0..2 {
            let left: u32 = cluster.read(&format!("left-{id}-{rank}")).trim().parse().unwrap();
            assert!((1..=53).contains(&left), "the warning came {left} s before the limit");
        }
        assert_eq!(cluster.read(&format!("requeued-{id}")), "0\n");
        prints(&cluster, &format!("sacct -DXnP -j {id} -o state"), "REQUEUED\nCOMPLETED");
    }
}

/// S4 and S6.
#[test]
fn segments_and_ranks_follow_the_blocks() {
    let mut cluster = Cluster::unstarted("");
    let block = |first: u32| Vec::from_iter((first..=32).step_by(2).map(|number| format!("n{number:02}")));
    let (odd, even) = (block(1), block(2));
    cluster.write(
        "topology.conf",
        &format!("BlockName=even Nodes={}\nBlockName=odd Nodes={}\n", even.join(","), odd.join(",")),
    );
    cluster.launch("--topology topology.conf", &[]);
    cluster.rackem("slurm install bin").ok();
    let script = "#!/bin/sh\n#SBATCH --nodes=32 --segment=16\nscontrol show hostnames >names-$SLURM_JOB_ID\n";
    cluster.write("job.sh", script);
    let blocks_of = |id: u64| {
        let job = cluster.reach(id, "completed");
        let blocks = Vec::from_iter(job["nodes"].as_array().unwrap().iter().map(|node| node["block"].clone()));
        Vec::from_iter(blocks.chunk_by(|a, b| a == b).map(<[_]>::len))
    };

    // Each name is in the place of its rank, and each segment in one block.
    cluster.write(
        "ranks.sh",
        &format!("{script}srun sh -c 'echo $SLURM_PROCID $SLURMD_NODENAME' | sort -n | cut -d' ' -f2\n"),
    );
    let id = sbatch(&cluster, "-N16 --segment=8 --spread-segments ranks.sh");
    assert_eq!(blocks_of(id), [8, 8]);
    let names = cluster.read(&format!("names-{id}"));
    assert_eq!(names, cluster.read(&format!("slurm-{id}.out")));
    let is_odd = Vec::from_iter(names.lines().map(|name| odd.iter().any(|odd| odd == name)));
    assert_eq!(Vec::from_iter(is_odd.chunk_by(|a, b| a == b).map(<[_]>::len)), [8, 8], "{names}");

    let by_sdk = block_on(cluster.client().submit(Submission::new(["true"]).nodes(32).segment(16))).unwrap().job_id;
    for id in [by_sdk, cluster.submit("-N 32 --segment 16", "true")] {
        assert_eq!(blocks_of(id), [16, 16]);
    }
    sh(&cluster, "scontrol update NodeName=n01,n03 State=DRAIN Reason=test").ok();
    let id = sbatch(&cluster, "job.sh");
    let shown = sh(&cluster, &format!("scontrol show job {id}")).ok();
    let why = shown.lines().find(|line| line.contains("SystemComment="));
    assert!(shown.contains("JobState=PENDING") && why.is_some_and(|why| why.contains("14")), "{shown}");
    sh(&cluster, "scontrol update NodeName=n01,n03 State=RESUME").ok();
    assert_eq!(blocks_of(id), [16, 16]);
}

#[test]
fn a_scripts_handlers_can_requeue_it_and_start_steps() {
    let mut cluster = Cluster::unstarted("");
    cluster.write("config.toml", "[policy]\ngrace = '5m'\n[budgets.a]\n[budgets.b]");
    cluster.launch("--trays 2", &[]);
    cluster.rackem("slurm install bin").ok();
    let again = "[ -z \"$SLURM_RESTART_COUNT\" ] || exit 0";

    cluster.write(
        "late.sh",
        &format!("#!/bin/sh\n{again}\ntrap 'scontrol requeue $SLURM_JOB_ID; exit' TERM\necho >ready; sleep 600 & wait"),
    );
    let late = sbatch(&cluster, "-A a late.sh");
    cluster.lines("ready", 1);
    sh(&cluster, &format!("scontrol update JobId={late} TimeLimit=1s")).ok();
    until("it has requeued itself", || (cluster.job(late)["attempt"] == 2).then_some(()));

    // The lead and the grace are longer than a test waits, so the other node must not sit them out.
    cluster.write(
        "save.sh",
        &format!("#!/bin/sh\n{again}\ntrap 'srun echo saved >>saves; exit' USR1\necho >set; sleep 600 & wait"),
    );
    sbatch(&cluster, "-N2 -A a --min-runtime=0 --signal=B:USR1@300 save.sh");
    cluster.lines("set", 1);
    cluster.reach(sbatch(&cluster, "-N2 -A b -t5 --wrap true"), "completed");
    assert_eq!(cluster.read("saves"), "saved\nsaved\n");
}

#[test]
fn a_jobs_request_shapes_its_steps() {
    let cluster = start("--trays 2");
    let output = |flags: &str, script: &str| {
        cluster.write("job.sh", &format!("#!/bin/sh -e\n{script}"));
        sh(&cluster, &format!("sbatch -QW -o out {flags} job.sh; cat out")).ok()
    };
    let visible = "srun printenv CUDA_VISIBLE_DEVICES";
    assert_eq!(sorted(&output("-n2 --gpus-per-task=1", visible)), ["0", "1"]);
    assert_eq!(output("-n2 --gpus-per-task=1 --gpu-bind=none", visible), "0,1\n0,1\n");
    let limits = "ulimit -Sn 300; srun sh -c 'ulimit -n'; srun --propagate=STACK sh -c '[ $(ulimit -n) != 300 ]'";
    assert_eq!(output("", limits), "300\n");

    let hold = format!("srun --exact -n1 sh -c 'echo >>held; {}' &", wait_for("go"));
    let third = "srun --exact -n1 true 2>said & until grep -q waits said; do sleep 0.1; done";
    let farm = format!(
        "touch held said; {hold} {hold} until [ $(wc -l <held) = 2 ]; do sleep 0.1; done; {third}; touch go; wait; cat said"
    );
    assert!(output("-n2", &farm).contains("are taken (steps 0, 1)"));

    sh(&cluster, "sbatch -QW -o job.sh/out --wrap true").fails(1, "did not start: rank 0 on r1t02: cannot ");
    let array =
        sbatch(&cluster, "-a 0-1%1 --wrap '[ $SLURM_ARRAY_TASK_ID = 1 ] || { scancel $SLURM_JOB_ID; sleep 600; }'");
    cluster.reach(array, "cancelled");
    cluster.reach(array + 1, "completed");
}

#[test]
fn listings_are_whole_across_pages() {
    let cluster = start("--trays 1");
    // A page has 1,000 jobs.
    let first = sbatch(&cluster, "-H -J a --array 1-1500 --wrap true");
    let second = sbatch(&cluster, "-H -J b --array 1-700 --wrap true");
    sh(&cluster, &format!("scancel {first}_1200")).ok();
    let waiting = format!("{first}_[1-1199,1201-1500]\n{second}_[1-700]");
    prints(&cluster, "squeue -h -o %i", &waiting);
    prints(&cluster, "squeue -h -r -S -j,-K -o %i | sed -n '1p;$p'", &format!("{second}_700\n{first}_1"));
    prints(&cluster, "sacct -nP -o JobID", &waiting.replace('\n', &format!("\n{first}_1200\n")));
    prints(&cluster, "scontrol -o show job | wc -l", "2");
    prints(&cluster, "rackem jobs | tail -n +2 | cut -d' ' -f1", &waiting);
    let listed = cluster.json("jobs --all");
    assert!(listed.as_array().unwrap().iter().map(|job| job["id"].as_u64().unwrap()).eq(1..=2_200));
    prints(&cluster, "rackem jobs --user nobody --json", "[]");
}
