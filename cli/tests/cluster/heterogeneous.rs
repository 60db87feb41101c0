//! Slurm's heterogeneous jobs, ranges of sizes and --no-kill.

use serde_json::json;

use crate::harness::*;
use crate::site::Site;
use crate::slurm::{prints, sbatch, sh, sorted, start};

const PLACE: &str = "echo $1 $SLURM_PROCID/$SLURM_NTASKS $SLURMD_NODENAME ${SLURM_CPUS_PER_TASK-none}";

fn write_script(cluster: &Cluster, text: &str) {
    cluster.write("job.sh", &String::from_iter(text.lines().map(|line| format!("{}\n", line.trim()))));
}

#[test]
fn a_script_runs_steps_on_its_components() {
    let cluster = start("--trays 3");
    cluster.write("place", PLACE);
    write_script(
        &cluster,
        r#"#!/bin/sh
        #SBATCH -J first -w r1t02 -n2 -c2 --gres=gpu:1 -t5 -o out
        #SBATCH hetjob
        #SBATCH -J second -N2 --ntasks-per-node=1 -t 5:00 -o unused --comment=late
        echo $SLURM_HET_SIZE $SLURM_JOB_NODELIST $SLURM_JOB_NUM_NODES $SLURM_NTASKS $SLURM_JOB_NAME_HET_GROUP_1
        scontrol show hostnames=$SLURM_JOB_NODELIST_HET_GROUP_1
        SLURM_JOB_NODELIST=other SLURM_JOB_NUM_NODES=9 srun sh place default | sort
        srun --het-group=1 sh place second | sort
        srun --het-group=0-1 -n1 printenv SLURM_JOB_NUM_NODES
        srun -o a%o.out -n1 sh place a : -o b%o.out --export=ALL,WORD=b sh -c '. ./place; echo $WORD' sh b
        srun --jobid $SLURM_JOB_ID --het-group=1 --overlap -w r1t03 -n1 sh -c 'echo $SLURM_JOB_NODELIST $SLURM_JOB_NAME'
        srun --het-group=2 true; srun -w r1t03 true; srun true : true : true; srun true : --het-group=0 true
        srun -K sleep 600 : sh -c 'exit 3' 2>/dev/null; echo status $?"#,
    );
    assert_eq!(sh(&cluster, "sbatch -QW job.sh 2>&1").ok(), "");
    let expected = "2 r1t02 1 2 second\nr1t01\nr1t03\ndefault 0/2 r1t02 2\ndefault 1/2 r1t02 2\n\
        second 0/2 r1t01 none\nsecond 1/2 r1t03 none\n3\n3\nr1t[01,03] second\n\
        srun: error: --het-group: the job has no component 2; its last is 1\n\
        srun: error: r1t03 is in component 1, not 0; --het-group chooses one\n\
        srun: error: the step has more components than job 1, which has 2\n\
        srun: error: a step can use component 0 only once\nstatus 3\n";
    assert_eq!(cluster.read("out"), expected);
    assert_eq!(cluster.read("a0.out"), "a 0/3 r1t02 2\n");
    assert_eq!(sorted(&cluster.read("b1.out")), ["b", "b", "b 1/3 r1t01 none", "b 2/3 r1t03 none"]);
    let rows = "1+0|1|r1t02|late\n1+1|2|r1t[01,03]|late";
    prints(&cluster, "sacct -XnP -j1 -o jobid,nnodes,nodelist,comment", rows);
    prints(&cluster, "sacct -nP -j1+1 -o jobid | xargs", "1+1 1+1.1 1+1.4");
}

#[test]
fn components_are_listed_apart_and_stopped_together() {
    let cluster = start("--trays 3");
    let id = sbatch(&cluster, "-H -N1 --gres=gpu:1 --mem=1G : -N2 --segment=2 --wrap 'exec sleep 600'");
    prints(&cluster, "squeue -ho '%i %D %b %m'", "1+0 1 gres/gpu:1 1024M\n1+1 2 N/A 1024M");
    prints(&cluster, "scontrol show job 1+1 | head -n 1", "JobId=1 HetJobId=1 HetJobOffset=1 JobName=wrap");
    for refused in ["scancel 1+1", "scontrol release 1+0", "scontrol update JobId=1+1 Comment=x"] {
        sh(&cluster, refused).fails(1, "a job's components start, change and stop together; name job 1");
    }
    sh(&cluster, "squeue -j 1+2").fails(1, "there is no job 1+2");
    sh(&cluster, "scontrol release 1").ok();
    cluster.reach(id, "running");
    prints(&cluster, "srun --jobid 1+1 printenv SLURM_STEP_NUM_NODES", "2\n2");
    sh(&cluster, "srun --jobid 1+2 true").fails(1, "--jobid: the job has no component 2; its last is 1");
    sh(&cluster, "srun --jobid 1+1 --het-group 0 true").fails(1, "give only one");
    sh(&cluster, "squeue -ho %i | xargs scancel").ok();
    cluster.reach(id, "cancelled");

    write_script(&cluster, "#!/bin/sh\n#SBATCH -t5\n#SBATCH hetjob\n#SBATCH -t6");
    sh(&cluster, "sbatch job.sh").fails(1, "line 4: component 1 has --time=6 and component 0 has --time=5");
    prints(&cluster, "sbatch -QH -t7 --gres=gpu:2 job.sh; squeue -ho '%l %b'", "7:00 gres/gpu:2\n7:00 gres/gpu:2");
    sh(&cluster, "sbatch -a 1-2 : --wrap true").fails(1, "a heterogeneous job cannot be an array");
    sh(&cluster, "sbatch : -p none --wrap true").fails(1, "component 1: --partition: invalid partition");
}

#[test]
fn srun_and_salloc_take_components() {
    let cluster = start("--trays 3");
    cluster.write("place", PLACE);
    let ranks = ["a 0/4 r1t03 3", "a 1/4 r1t03 3", "b 2/4 r1t01 none", "b 3/4 r1t02 none"];
    assert_eq!(sorted(&sh(&cluster, "srun -n2 -c3 -w r1t03 sh place a : -N2 sh place b").ok()), ranks);
    assert_eq!(sorted(&sh(&cluster, "salloc -n2 -c3 -w r1t03 : -N2 srun sh place a : sh place b").ok()), ranks);
    let in_an_ordinary_job = "salloc -N3 srun -n2 -c3 -w r1t03 sh place a : -N2 sh place b";
    assert_eq!(sorted(&sh(&cluster, in_an_ordinary_job).ok()), ranks);
    sh(&cluster, "salloc -N1 srun true : true").fails(1, "component 1: the step needs 1 node, and the job has 0");
    sh(&cluster, "srun --het-group=1 true").fails(1, "this srun is in none");
    sh(&cluster, "srun true :").fails(1, "No command given");
}

#[test]
fn srun_stays_within_a_role_that_has_a_command() {
    let cluster = start("--trays 3");
    let first = "[roles.server]\ncommand = ['sleep', '600']\nsidecar = true";
    let second = "[roles.client]\nnodes = 2\ncommand = ['sh', '-c', '[ $RANK = 1 ] || srun sh place x >out']";
    cluster.write("job.toml", &format!("{first}\n{second}"));
    cluster.write("place", PLACE);
    sh(&cluster, "rackem run --file job.toml").ok();
    let nodes = cluster.job(1)["nodes"].clone();
    let line = |rank: usize| format!("x {rank}/2 {} none", nodes[rank + 1]["name"].as_str().unwrap());
    assert_eq!(sorted(&cluster.read("out")), [line(0), line(1)]);
    prints(&cluster, "sacct -nP -o jobid,nnodes", "1+0|1\n1+1|2\n1+1.0|2");

    // A role that rides has its own steps, and its own nodes in an earlier attempt.
    let rider = "[roles.rider]\ncommand = ['sleep', '600']\ngpus_per_node = 0\noutput = '%o.log'";
    cluster.write("job.toml", &format!("{rider}\n[roles.wide]\ncommand = ['sleep', '600']\nnodes = '1-3'"));
    sh(&cluster, "rackem submit --file job.toml").ok();
    cluster.reach(2, "running");
    sh(&cluster, "scontrol requeue 2").ok();
    cluster.reach_attempt(2, 2, "running");
    prints(&cluster, "srun --jobid 2+1 -N1 -o in.%o printenv RACKEM_ROLE; cat in.wide", "wide");
    let rows = "2+0|r1t01\n2+0|r1t01\n2+1|r1t[01-03]\n2+1|r1t[01-03]\n2+1.0|r1t01";
    prints(&cluster, "sacct -DnP -j2 -o jobid,nodelist", rows);
    prints(&cluster, "sacct -XnP -j2+0 -o stdout | xargs basename", "rider.log");
}

#[test]
fn a_range_starts_with_as_many_segments_as_fit() {
    let cluster = start("--trays 5");
    let show = "sh -c 'echo $SLURM_JOB_NUM_NODES $SLURM_NTASKS $SLURM_TASKS_PER_NODE'";
    cluster.write("job.sh", &format!("#!/bin/sh\n{show}\nsrun {show} | uniq -c | xargs"));
    prints(
        &cluster,
        "sbatch -QW -o out -N2-9 --segment=2 --ntasks-per-node=3 job.sh; cat out",
        "4 12 3(x4)\n12 4 12 3(x4)",
    );
    prints(&cluster, "sacct -XnP -j1 -o nnodes", "4");
    prints(&cluster, &format!("salloc -Q -N1-3 --ntasks-per-node=2 {show}"), "3 6 2(x3)");
    cluster.reach(2, "completed");
    prints(&cluster, &format!("srun -N2-4:2 --segment=2 --ntasks-per-node=2 {show} | uniq -c | xargs"), "8 4 8 2(x4)");
    cluster.reach(3, "completed");
    prints(
        &cluster,
        "sbatch -QW -o out -N1 : -N1-3 --ntasks-per-node=2 --wrap 'srun --het-group=1 echo' ; wc -l <out",
        "6",
    );
    prints(&cluster, &format!("salloc -Q -N1-4 -n8 --gpus-per-task=1 {show}"), "2 8 4(x2)");
    sh(&cluster, "srun -N1,2,4 true").fails(0, "the job gets 1, since sizes can only go up by one --segment");
    let id = sbatch(&cluster, "-H -N2-4 --resize=restart --wrap true");
    prints(&cluster, &format!("scontrol show job {id} | grep -o 'NumNodes=[^ ]*'"), "NumNodes=2-4");
    sh(&cluster, "sbatch -N2-4 --resize=live --wrap true").fails(1, "cannot use --resize live");
}

#[test]
fn with_no_kill_a_job_and_a_step_outlive_a_node() {
    let cluster = start("--trays 4");
    sh(&cluster, "scontrol update NodeName=r1t04 State=DRAIN Reason=later").ok();
    cluster.write("task", &format!("echo $SLURMD_NODENAME >>started.$1; {}", wait_for("go")));
    write_script(
        &cluster,
        r#"#!/bin/sh
        #SBATCH -N3 --no-kill -o out -e err
        srun --no-kill --overlap sh task hardy & hardy=$!
        srun --overlap sh task plain; echo plain $?
        wait $hardy; echo hardy $?
        srun printenv SLURMD_NODENAME | sort | xargs"#,
    );
    let id = sbatch(&cluster, "job.sh");
    ["started.hardy", "started.plain"].into_iter().for_each(|name| _ = cluster.lines(name, 3));
    // Otherwise it would be repaired, and take its own place.
    sh(&cluster, "scontrol update NodeName=r1t02 State=DRAIN Reason=suspect").ok();
    cluster.rackem("dev fault r1t02 xid 79").ok();
    assert_eq!(cluster.lines("out", 1), "plain 1\n");
    cluster.write("go", "");
    until("the next step waits", || cluster.read("err").contains("has yet to replace r1t02").then_some(()));
    sh(&cluster, "scancel --full --signal=CONT 1 && scontrol update NodeName=r1t04 State=RESUME").ok();
    assert_eq!(cluster.reach(id, "completed")["attempt"], json!(1));
    let (out, err) = (cluster.read("out"), cluster.read("err"));
    assert_eq!(out, "plain 1\nhardy 0\nr1t01 r1t03 r1t04\n", "{err}");
    assert!(err.contains("r1t02: the job has lost this node; the step's other tasks go on"), "{err}");
    sh(&cluster, "salloc -Q srun -k true").fails(0, "--no-kill is ignored: job 2 has none");
}

#[test]
fn below_level_3_a_range_gets_its_least_and_no_kill_warns() {
    let mut site = Site::install(2, "", "--feature-level 2");
    site.up_with("c3", "--max-feature-level 2", |_| {});
    ["c1", "c2"].into_iter().for_each(|name| site.up(name));
    site.start_trays();
    site.rackem("slurm install bin").ok();
    let ran =
        sh(&site, "sbatch -QW -k -N1-2 -o out --wrap 'srun -k printenv SLURM_JOB_NUM_NODES 2>/dev/null'; cat out");
    ran.fails(0, "--no-kill is ignored until the cluster reaches feature level 3");
    assert_eq!(ran.stdout, "1\n");
    sh(&site, "sbatch -N1 : -N1 --wrap true").fails(1, "a job with roles needs feature level 3");
    sh(&site, "salloc -N2 srun -N1 true : -N1 true").fails(1, "a heterogeneous step needs feature level 3");
    // These controllers would take it, so the refusal is the client's.
    sh(&site, "rackem submit --cpu-bind cores -- true")
        .fails(1, "--cpu-bind needs feature level 3, and the cluster is at 2");
    assert_eq!(sh(&site, "sbatch -H -C ib --wrap true").stderr.matches("--constraint is ignored").count(), 1);
}
