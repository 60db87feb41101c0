//! Rebooting trays as their jobs finish.

use crate::harness::*;
use crate::probe::write_program;

#[track_caller]
fn says(cluster: &Cluster, node: &str, reason: &str) {
    until(reason, || (cluster.node(node)["reason"] == reason).then_some(()));
}

fn asked(node: &str) -> String {
    format!("dev/trays/{node}/reboots.log")
}

fn come_back(cluster: &Cluster, node: &str) {
    cluster.lines(&asked(node), 1);
    cluster.rackem(&format!("dev restart {node} --power-off")).ok();
}

#[test]
fn a_rack_reboots_as_its_jobs_finish() {
    let cluster = Cluster::start("--trays 3", "");
    let job = cluster.submit("--nodelist r1t01", &wait_for("finish"));
    cluster.reach(job, "running");
    cluster.rackem("node drain r1t03 --reason cable").ok();
    Ran::of(cluster.command("node reboot r1t01").env("RACKEM_CONFIG", cluster.user("ada"))).fails(1, "operator");
    Ran::of(&mut cluster.shell("rackem slurm install bin; bin/scontrol reboot ASAP reason=firmware ALL")).ok();
    says(&cluster, "r1t01", "firmware; reboots once it is idle");
    says(&cluster, "r1t03", "cable; told to reboot, and stays drained");

    // Neither a new daemon nor a new leader runs the program again.
    cluster.lines(&asked("r1t02"), 1);
    cluster.restart("r1t02");
    cluster.restart("c1");
    come_back(&cluster, "r1t03");
    says(&cluster, "r1t03", "cable");
    come_back(&cluster, "r1t02");
    cluster.reach_node("r1t02", "ready");

    assert_eq!(cluster.read(&asked("r1t01")), "");
    cluster.write("finish", "");
    come_back(&cluster, "r1t01");
    cluster.reach_node("r1t01", "ready");
    assert_eq!(cluster.reach(job, "completed")["attempt"], 1);
    assert_eq!(["r1t01", "r1t02", "r1t03"].map(|node| cluster.read(&asked(node))), ["asked\n"; 3]);

    cluster.rackem("node reboot r1t03 --resume").ok();
    cluster.lines(&asked("r1t03"), 2);
    come_back(&cluster, "r1t03");
    cluster.reach_node("r1t03", "ready");
}

#[test]
fn a_reboot_that_fails_says_why_and_can_be_called_off() {
    let cluster = Cluster::start("--trays 1", "");
    write_program(&cluster, "dev/trays/r1t01/reboot", "echo no answer from the BMC; exit 1");
    Ran::of(&mut cluster.shell("rackem slurm install bin; bin/scontrol reboot ASAP")).fails(1, "needs a hostlist");
    Ran::of(&mut cluster.shell("bin/scontrol reboot nextstate=down reason=kernel r1t01")).fails(0, "is ASAP");
    let reason = "kernel; told to reboot, and stays drained; the reboot program failed: no answer from the BMC";
    says(&cluster, "r1t01", reason);
    cluster.rackem("node resume r1t01").ok();
    cluster.reach_node("r1t01", "ready");
}
