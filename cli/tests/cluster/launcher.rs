//! Supervisors and tasks are forked, and must be as clean as if they had been executed.

use std::fs;

use rustix::process::Signal;

use crate::harness::*;

fn children(pid: u32) -> Vec<u32> {
    let listed = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    listed.split_whitespace().map(|child| child.parse().unwrap()).collect()
}

fn child_named(parent: u32, name: &str) -> u32 {
    let has_name = |pid: &u32| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|own| own.trim() == name);
    until(&format!("{parent} has a child named {name}"), || children(parent).into_iter().find(has_name))
}

#[test]
fn a_task_inherits_no_file_and_no_signal_setting() {
    let cluster = Cluster::start("--trays 1", "");
    cluster.kill("r1t01");
    let careless = "trap '' HUP USR1; exec 9</dev/null; exec $0 node-daemon --dir dev/nodes/r1t01 2>daemon.log";
    let mut daemon = cluster.shell(careless).spawn().unwrap();
    let id = cluster.submit("--gpus-per-node 1", "sleep 600");
    cluster.reach(id, "running");
    for start in ["run --gpus-per-node 1".to_owned(), format!("exec {id}")] {
        // The last is the listing itself.
        assert_eq!(cluster.rackem(&format!("{start} -- ls /proc/self/fd")).ok(), "0\n1\n2\n3\n");
        let status = cluster.rackem(&format!("{start} -- cat /proc/self/status")).ok();
        for field in ["SigBlk:\t", "SigIgn:\t"] {
            let mask = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
            // glibc keeps 32 and 33 for itself.
            assert_eq!(u64::from_str_radix(mask, 16).unwrap() & 0x7fff_ffff, 0, "{field}{mask}");
        }
    }
    drop(cluster);
    daemon.wait().unwrap();
}

#[test]
fn jobs_outlive_the_launcher_and_their_spawner() {
    let cluster = Cluster::start("--trays 1", "");
    let id = cluster.submit("--gpus-per-node 1", &wait_for("done"));
    cluster.reach(id, "running");
    let launcher = child_named(cluster.pid("r1t01"), "rackem-launcher");
    let supervisor = child_named(launcher, &format!("job {id}.1"));
    let spawner = child_named(supervisor, "rackem-spawner");

    signal(launcher, Signal::KILL);
    until("the launcher has died", || (!is_running(launcher)).then_some(()));
    assert_eq!(cluster.rackem("run --gpus-per-node 1 -- echo next").ok(), "next\n");
    signal(spawner, Signal::TERM);
    assert_eq!(cluster.rackem(&format!("exec {id} -- echo step")).ok(), "step\n");

    signal(spawner, Signal::KILL);
    until("the spawner has been reaped", || (!children(supervisor).contains(&spawner)).then_some(()));
    cluster.rackem(&format!("exec {id} -- true")).fails(1, "can start no more tasks");
    cluster.write("done", "");
    assert_eq!(cluster.reach(id, "completed")["attempt"], 1);
}

#[test]
fn a_script_that_loses_its_spawner_starts_again() {
    let cluster = crate::slurm::start("--trays 2");
    let script = format!("sbatch --parsable -w r1t01,r1t02 -N 1 --wrap '{}; srun true'", wait_for("go"));
    let id: u64 = crate::slurm::sh(&cluster, &script).ok().trim().parse().unwrap();
    let node = cluster.reach(id, "running")["nodes"][0]["name"].as_str().unwrap().to_owned();
    let supervisor = child_named(child_named(cluster.pid(&node), "rackem-launcher"), &format!("job {id}.1"));
    let spawner = child_named(supervisor, "rackem-spawner");
    signal(spawner, Signal::KILL);
    until("the spawner has been reaped", || (!children(supervisor).contains(&spawner)).then_some(()));
    cluster.write("go", "");
    assert_eq!(cluster.reach(id, "completed")["attempt"], 2);
}
