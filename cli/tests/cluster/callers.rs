//! Sessions and steps whose callers go away, or stay through an outage.

use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;

use crate::harness::*;
use crate::slurm;

/// Long enough for a caller to find a new leader on a busy host.
const LOST_TIMEOUT: Duration = Duration::from_secs(6);

fn start(flags: &str) -> Cluster {
    let policy = format!("lost_timeout = '{}s', node_timeout = '2m', grace = '1s'", LOST_TIMEOUT.as_secs());
    let cluster = Cluster::start(flags, &policy);
    cluster.rackem("slurm install bin").ok();
    cluster
}

/// `command`, with a script that writes its pid to the file `name` and then waits for the file `end`.
fn call(cluster: &Cluster, command: &str, name: &str) -> Running {
    let line = format!("exec {command} sh -c 'echo $$ >{name}; {}' 2>{name}.log", wait_for("end"));
    Running(slurm::command(cluster, &line).spawn().unwrap())
}

fn task(cluster: &Cluster, name: &str) -> u32 {
    cluster.lines(name, 1).trim().parse().unwrap()
}

fn shepherds(caller: &Running) -> Vec<u32> {
    let read = |path: std::path::PathBuf| std::fs::read_to_string(path).unwrap_or_default();
    let threads = std::fs::read_dir(format!("/proc/{}/task", caller.0.id())).unwrap();
    let children = String::from_iter(threads.map(|thread| read(thread.unwrap().path().join("children"))));
    let is_shepherd = |pid: &&str| read(format!("/proc/{pid}/cmdline").into()).contains("rackem-shepherd");
    children.split_whitespace().filter(is_shepherd).map(|pid| pid.parse().unwrap()).collect()
}

/// Waits until the cluster has the job.
fn queued(cluster: &Cluster, id: u64) {
    until("the job is in the queue", || (cluster.rackem(&format!("job {id}")).status == 0).then_some(()));
}

/// Reading the job itself would count as waiting for it.
fn ends(cluster: &Cluster, id: u64) -> serde_json::Value {
    until("the job has ended", || {
        cluster.json("jobs").as_array().unwrap().iter().all(|job| job["id"] != id).then_some(())
    });
    cluster.job(id)
}

#[test]
fn what_a_killed_caller_leaves_ends_under_the_next_leader_and_daemon() {
    let cluster = start("--trays 3 --controllers 3");
    let salloc = call(&cluster, "salloc --exclusive", "salloc");
    task(&cluster, "salloc");
    let srun = call(&cluster, "srun --exclusive", "srun");
    let of_srun = task(&cluster, "srun");
    // It must outlast its steps, since a job's end stops them.
    cluster.reach(cluster.submit("", &wait_for("job-end")), "running");
    let step = call(&cluster, "srun --jobid 3", "step");
    let exec = call(&cluster, &format!("{BINARY} exec 3 --"), "exec");
    let mut staying = call(&cluster, &format!("{BINARY} exec 3 --"), "staying");
    let [of_step, of_exec, of_staying] = ["step", "exec", "staying"].map(|name| task(&cluster, name));
    let pending = call(&cluster, "salloc -N3 --exclusive", "pending");
    queued(&cluster, 4);

    // Stopped first, so that the old leader cannot act on their going, however slow this test is.
    let leader = cluster.leader();
    signal(cluster.pid(&leader), Signal::STOP);
    for caller in [salloc, srun, step, exec, pending] {
        // As when its host is lost: no shepherd lives to tell.
        shepherds(&caller).into_iter().for_each(|pid| signal(pid, Signal::KILL));
        signal(caller.0.id(), Signal::KILL);
    }
    cluster.kill(&leader);
    ["r1t01", "r1t02", "r1t03"].into_iter().for_each(|name| cluster.restart(name));

    for id in [1, 2] {
        let job = ends(&cluster, id);
        assert!(job["state"] == "failed" && job["reason"].as_str().unwrap().contains("has gone"), "{job:#}");
    }
    assert_eq!(ends(&cluster, 4)["reason"], "cancelled by the session timeout");
    until("their tasks are stopped", || (![of_srun, of_step, of_exec].into_iter().any(is_running)).then_some(()));
    // It would wait for the step that had taken the node.
    assert_eq!(slurm::sh(&cluster, "srun --jobid 3 echo next").ok(), "next\n");

    assert!(is_running(of_staying));
    cluster.write("end", "");
    assert!(staying.0.wait().unwrap().success(), "{}", cluster.read("staying.log"));
    cluster.write("job-end", "");
    cluster.reach(3, "completed");
}

#[test]
fn a_session_that_starts_after_its_caller_was_killed_gives_its_nodes_back() {
    let cluster = start("--trays 1");
    let ahead = cluster.submit("", &wait_for("never"));
    cluster.reach(ahead, "running");
    let pending = call(&cluster, "srun --exclusive", "pending");
    queued(&cluster, 2);
    signal(pending.0.id(), Signal::KILL);
    cluster.rackem(&format!("cancel {ahead}")).ok();
    // These reads keep it in the queue, and do not keep it running.
    let job = cluster.reach(2, "failed");
    assert!(job["reason"].as_str().unwrap().contains("the command that asked for it has gone"), "{job:#}");
}

#[test]
fn an_outage_ends_no_session_whose_caller_is_alive() {
    let cluster = start("--trays 1");
    let mut running = call(&cluster, "srun --exclusive", "running");
    let of_running = task(&cluster, "running");
    let mut pending = call(&cluster, "salloc --exclusive", "pending");
    queued(&cluster, 2);

    // The new leader hangs before it has heard from anyone, for longer than callers may be away.
    [&running, &pending].into_iter().for_each(|caller| signal(caller.0.id(), Signal::STOP));
    cluster.restart("c1");
    cluster.leader();
    signal(cluster.pid("c1"), Signal::STOP);
    std::thread::sleep(LOST_TIMEOUT + Duration::from_secs(2));
    [&running, &pending].into_iter().for_each(|caller| signal(caller.0.id(), Signal::CONT));
    signal(cluster.pid("c1"), Signal::CONT);

    // Once a session with no caller has been ended, these two have been judged as well.
    let killed = call(&cluster, "salloc --exclusive", "killed");
    queued(&cluster, 3);
    signal(killed.0.id(), Signal::KILL);
    assert_eq!(ends(&cluster, 3)["state"], "cancelled");
    assert!(is_running(of_running));
    cluster.write("end", "");
    assert!(running.0.wait().unwrap().success() && pending.0.wait().unwrap().success());
    assert_eq!([1, 2].map(|id| ends(&cluster, id)["state"].clone()), ["completed", "completed"]);
}

#[test]
fn a_caller_whose_output_is_blocked_keeps_its_step_under_new_leaders() {
    const LINES: u32 = 1_000_000;
    let cluster = start("--trays 1 --controllers 3");
    let line = format!("exec srun sh -c 'echo $$ >blocked; seq {LINES}; {}' 2>blocked.log", wait_for("end"));
    let mut srun = Running(slurm::command(&cluster, &line).stdout(Stdio::piped()).spawn().unwrap());
    let of_srun = task(&cluster, "blocked");
    // Once a session with no caller has been ended, this leader has judged the blocked one as well.
    let outlast = |id| {
        let killed = call(&cluster, "salloc --exclusive", "killed");
        queued(&cluster, id);
        signal(killed.0.id(), Signal::KILL);
        assert_eq!(ends(&cluster, id)["state"], "cancelled");
        assert!(is_running(of_srun), "{}", cluster.job(1)["reason"]);
    };
    let printed = srun.0.stdout.take().unwrap();
    until("the pipe is filling", || (rustix::io::ioctl_fionread(&printed).unwrap() > 0).then_some(()));

    // A leader that hands over keeps its connections open, and one that dies does not.
    let first = cluster.leader();
    let next = if first == "c1" { "c2" } else { "c1" };
    cluster.rackem(&format!("cluster transfer {next}")).ok();
    outlast(2);
    cluster.kill(&cluster.leader());
    outlast(3);

    cluster.write("end", "");
    assert!(std::io::read_to_string(printed).unwrap().lines().eq((1..=LINES).map(|n| n.to_string())));
    assert!(srun.0.wait().unwrap().success(), "{}", cluster.read("blocked.log"));
}
