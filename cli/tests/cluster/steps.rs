//! Steps, signals, and the jobs that exist for their steps.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

use rackem_client::Submission;
use rackem_client::api::JobKind;
use rustix::process::Signal;

use crate::harness::{BINARY, Cluster, Ran, Running, block_on, is_running, signal, until, wait_for};

fn sorted(text: &str) -> String {
    let mut lines = Vec::from_iter(text.lines());
    lines.sort_unstable();
    lines.join("|")
}

fn running(cluster: &Cluster, options: &str, script: &str) -> u64 {
    let job = cluster.submit(options, script);
    cluster.reach(job, "running");
    job
}

fn pid_in(cluster: &Cluster, file: &str) -> u32 {
    cluster.lines(file, 1).trim().parse().unwrap()
}

#[test]
fn exec_runs_tasks_inside_the_job() {
    let cluster = Cluster::start("--trays 4", "lost_timeout = '2s', node_timeout = '2m'");
    let job = running(&cluster, "-N 3 --env A=job --env B=job", "exec sleep 600");
    let exec = |options: &str, script: &str| Ran::of(&mut cluster.script(&format!("exec {job} {options}"), script));

    assert_eq!(
        exec("--env B=step", "echo $RACKEM_NODE $RACKEM_STEP $A $B; ls config.toml").ok(),
        "r1t01 0 job step\nconfig.toml\n"
    );
    let ranks =
        exec("--node r1t0[2-3] --tasks-per-node 2 --label", "echo $RACKEM_NODE $LOCAL_RANK/$WORLD_SIZE; echo e >&2");
    assert_eq!(sorted(&ranks.stderr), "0: e|1: e|2: e|3: e");
    assert_eq!(sorted(&ranks.ok()), "0: r1t02 0/4|1: r1t02 1/4|2: r1t03 0/4|3: r1t03 1/4");
    exec("--all --output step.%s.%t", "echo $RANK").ok();
    assert_eq!(cluster.read("step.2.1"), "1\n");

    // More than any window holds, to a task that reads it and one that never does.
    let text: String = (0..200_000).map(|number| format!("{number}\n")).collect();
    cluster.write("input", &text);
    let mut copy = cluster.script(&format!("exec {job} --node r1t0[1-2]"), "[ $RANK = 1 ] || cat");
    let copied = Ran::from(copy.stdin(std::fs::File::open(cluster.path("input")).unwrap()).output().unwrap()).ok();
    assert!(copied == text, "{} of {} bytes", copied.len(), text.len());

    let one_fails =
        exec("--all", &format!("[ $RANK = 1 ] && touch failed && exit 3; {}; echo lived", wait_for("failed")));
    one_fails.fails(3, "r1t02: task 1: exited with status 3");
    assert_eq!(one_fails.stdout, "lived\nlived\n");
    exec("--all --kill-on-bad-exit", "[ $RANK = 2 ] && exit 4; exec sleep 600").fails(4, "r1t03: task 2");
    exec("--node r1t04", "true").fails(1, "r1t04 is not one of the job's nodes");
    cluster
        .rackem(&format!("exec {job} -- no-such-program"))
        .fails(127, "r1t01: the program no-such-program is not found");
    cluster.write("r1t02", "a file, where a folder is wanted");
    exec("--all --output %N/out", "touch started").fails(1, "cannot make the folder of the output file");
    assert!(!cluster.path("started").exists());

    exec("", "sleep 600 & echo $! >left").ok();
    assert!(!is_running(pid_in(&cluster, "left")));
    let closed = Ran::of(&mut cluster.shell(&format!("(rackem exec {job} -- yes || echo $? >status) | head -n 1")));
    assert_eq!((closed.ok().as_str(), cluster.read("status").as_str()), ("y\n", "141\n"));

    let start = |name: &str, script: &str| {
        let script = format!("{script}; echo $$ >{name}; while :; do sleep 0.1; done");
        let child = Running(cluster.script(&format!("exec {job}"), &script).spawn().unwrap());
        (child, pid_in(&cluster, name))
    };
    let (mut interrupted, _) = start("one", "trap 'exit 5' INT");
    signal(interrupted.0.id(), Signal::INT);
    assert_eq!(interrupted.0.wait().unwrap().code(), Some(5));
    let (abandoned, task) = start("two", "true");
    signal(abandoned.0.id(), Signal::KILL);
    until("a step whose caller has gone is stopped", || (!is_running(task)).then_some(()));

    let stranger = cluster.user("stranger");
    for words in [format!("exec {job} -- true"), format!("signal {job} KILL")] {
        Ran::of(cluster.command(&words).env("RACKEM_CONFIG", &stranger)).fails(1, "belongs to");
    }
    assert_eq!(cluster.job(job)["state"], "running");
    let held = cluster.submit("--hold", "true");
    cluster.rackem(&format!("exec {held} -- true")).fails(1, "is not running: it is pending");
}

#[test]
fn a_job_has_a_token_for_itself_alone_and_gets_each_signal_once() {
    let cluster = Cluster::start("--trays 3", "");
    let script = format!(
        "trap 'echo $RANK >>signalled' USR1; cp -r ${{RACKEM_ATTEMPT_CONFIG%/*}} own$RANK; echo >ready$RANK; {}",
        wait_for("end")
    );
    let (job, other) = (running(&cluster, "-N 2", &script), running(&cluster, "", "exec sleep 600"));
    (0..2).for_each(|rank| _ = cluster.lines(&format!("ready{rank}"), 1));
    let as_job = |words: &str| Ran::of(cluster.command(words).env("RACKEM_CONFIG", cluster.path("own0/client.toml")));

    // With no client file of the user's on the node.
    let nested = format!("RACKEM_CONFIG=/none {BINARY} exec $RACKEM_JOB_ID --node r1t02 -- printenv RACKEM_NODE");
    assert_eq!(Ran::of(&mut cluster.script(&format!("exec {job}"), &nested)).ok(), "r1t02\n");
    for words in
        ["exec # -- true", "signal # KILL", "cancel #", "update # --name x", "logs #", "submit -- true", "token list"]
    {
        as_job(&words.replace('#', &other.to_string())).fails(1, "good only for that job");
    }
    assert!(!as_job(&format!("job {other} --json")).ok().contains("sleep 600"));

    for _ in 0..2 {
        as_job(&format!("signal {job} usr1 --request-id once")).fails(0, "sent to 2 tasks");
        cluster.lines("signalled", 2);
    }
    cluster.rackem(&format!("signal {job} USR1 --step 9")).fails(1, "no such task");
    cluster.rackem(&format!("signal {job} USR3")).fails(2, "is not a signal");
    cluster.write("end", "");
    cluster.reach(job, "completed");
    assert_eq!(sorted(&cluster.read("signalled")), "0|1");
    as_job("jobs").fails(1, "has ended, and its token with it");
}

#[test]
fn a_step_goes_on_through_the_loss_of_the_leader_a_daemon_and_the_quorum() {
    let cluster = Cluster::start("--trays 2 --controllers 3", "node_timeout = '2m'");
    let job = running(&cluster, "-N 2", "exec sleep 600");
    let script = format!(
        "echo $RANK >>starts; while read line; do echo $line; done; echo eof; {}; seq 100000; echo >>wrote",
        wait_for("alone")
    );
    let mut command = cluster.script(&format!("exec {job} --all --label"), &script);
    let mut exec = Running(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    let (mut input, mut output) = (exec.0.stdin.take().unwrap(), BufReader::new(exec.0.stdout.take().unwrap()));
    let mut expect = |word: &str| {
        let mut text = String::new();
        (0..2).for_each(|_| _ = output.read_line(&mut text).unwrap());
        assert_eq!(sorted(&text), format!("0: {word}|1: {word}"));
    };
    let mut echo = |word: &str| {
        writeln!(input, "{word}").unwrap();
        expect(word);
    };

    echo("first");
    let leader = cluster.leader();
    cluster.kill(&leader);
    echo("failover");
    cluster.kill("r1t01");
    cluster.restart("r1t01");
    echo("restart");
    drop(input);
    expect("eof");
    let second = cluster.leader();
    cluster.kill(&second);
    cluster.write("alone", "");
    // Far more than a pipe holds, with nobody to take it.
    cluster.lines("wrote", 2);
    cluster.restart(&leader);

    let mut rest = String::new();
    output.read_to_string(&mut rest).unwrap();
    for label in ["0: ", "1: "] {
        assert!(rest.lines().filter_map(|line| line.strip_prefix(label)).eq((1..=100_000).map(|n| n.to_string())));
    }
    assert!(exec.0.wait().unwrap().success());
    assert_eq!(sorted(&cluster.read("starts")), "0|1");
}

#[test]
fn a_batch_script_runs_once_and_its_other_nodes_can_still_fail_it() {
    let cluster = Cluster::start("--trays 2", "");
    let script = format!("#!/bin/sh -e\necho $RACKEM_NODE $RACKEM_ATTEMPT $1 >>runs\n{}\n", wait_for("end"));
    let mut batch = Submission::new(["name", "argument"]).nodes(2).working_dir(cluster.path("")).unwrap();
    (batch.spec.kind, batch.environment.script) = (JobKind::Batch.into(), script.into());
    let job = block_on(cluster.client().submit(batch)).unwrap().job_id;
    cluster.lines("runs", 1);

    // A task's parent is its supervisor.
    let lost = Ran::of(&mut cluster.script(&format!("exec {job} --node r1t02"), "kill -9 $PPID; exec sleep 600"));
    lost.fails(1, "r1t02: the job has ended there");
    let again = cluster.reach_attempt(job, 2, "running");
    assert_eq!([&again["attempts"][0]["outcome"], &again["kind"]], ["node_failed", "batch"]);
    assert_eq!(again["restarts"], 1);
    cluster.rackem(&format!("signal {job} CONT")).fails(1, "needs --batch");
    cluster.rackem(&format!("signal {job} CONT --batch")).fails(0, "sent to 1 task");
    cluster.write("end", "");
    cluster.reach(job, "completed");
    assert_eq!(cluster.read("runs"), "r1t01 1 argument\nr1t01 2 argument\n");
}

#[test]
fn the_warning_follows_a_changed_time_limit() {
    let cluster = Cluster::start("--trays 1", "");
    let script = format!("trap 'echo >>warned' USR1; echo >ready; {}", wait_for("never"));
    let job = running(&cluster, "--time 9h --signal USR1@1h", &script);
    cluster.lines("ready", 1);
    cluster.rackem(&format!("update {job} --time 1h1s")).ok();
    cluster.lines("warned", 1);
    assert_eq!(cluster.job(job)["state"], "running");
}

#[test]
fn the_manuals_commands_work() {
    let cluster = Cluster::start("--trays 4", "");
    let seen = Ran::of(&mut cluster.shell(&crate::recipes::block("rackem exec"))).ok();
    assert_eq!(sorted(&seen), "0: r1t01|1: r1t02|2: r1t03|3: r1t04|hello|hello");
}

#[test]
fn a_step_that_ends_with_its_caller_gone_makes_way() {
    let cluster = Cluster::start("--trays 1", "node_timeout = '8s', lost_timeout = '1h'");
    let job = running(&cluster, "", "exec sleep 600");
    cluster.rackem("slurm install bin").ok();
    let srun = |script: &str| crate::slurm::command(&cluster, &format!("exec srun --jobid {job} sh -c '{script}'"));
    let first = Running(srun(&format!("echo >began; {}", wait_for("end"))).spawn().unwrap());
    cluster.lines("began", 1);
    signal(first.0.id(), Signal::KILL);
    cluster.write("end", "");
    let _second = Running(srun("echo >followed").spawn().unwrap());
    cluster.lines("followed", 1);
}

#[test]
fn a_node_whose_tasks_have_gone_has_not_failed_to_answer_a_signal() {
    let cluster = Cluster::start("--trays 2", "");
    let script = "if [ $RACKEM_NODE = r1t02 ]; then trap \"\" TERM; fi; echo >>began; exec sleep 600";
    let job = running(&cluster, "-N 2", script);
    cluster.lines("began", 2);
    cluster.rackem(&format!("cancel {job}")).ok();
    until("r1t01 to be free", || cluster.node("r1t01")["jobs"].as_array().unwrap().is_empty().then_some(()));
    cluster.rackem(&format!("signal {job} KILL")).ok();
}
