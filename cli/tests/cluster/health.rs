//! Trays that fall sick, are repaired and return. The cases of one test share a cluster, a tray each.

use std::path::Path;

use serde_json::{Value, json};

use crate::harness::*;
use crate::probe::write_program;

const POLICY: &str =
    "grace = '1s', node_backoff = '1s', [health], drains_per_block = 18, drains_percent = 100, max_repairs = 2";

struct Tray<'a> {
    cluster: &'a Cluster,
    name: String,
}

fn on_trays(cases: &[fn(Tray)]) {
    let cluster = &Cluster::start(&format!("--trays {}", cases.len()), POLICY);
    std::thread::scope(|scope| {
        for (slot, case) in (1..).zip(cases) {
            scope.spawn(move || case(Tray { cluster, name: format!("r1t{slot:02}") }));
        }
    });
}

impl Tray<'_> {
    fn fault(&self, words: &str) {
        self.cluster.rackem(&format!("dev fault {} {words}", self.name)).ok();
    }

    /// Among its stand-ins.
    fn file(&self, name: &str) -> String {
        format!("dev/trays/{}/{name}", self.name)
    }

    fn submit(&self, script: &str) -> u64 {
        self.cluster.submit(&format!("--nodelist {}", self.name), script)
    }

    #[track_caller]
    fn until(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        until(&format!("{}: {what}", self.name), || {
            // Several cases poll at once.
            std::thread::sleep(std::time::Duration::from_millis(150));
            Some(self.cluster.node(&self.name)).filter(&holds)
        })
    }

    #[track_caller]
    fn says(&self, text: &str) -> Value {
        self.until(text, |node| node["reason"].as_str().is_some_and(|reason| reason.contains(text)))
    }

    #[track_caller]
    fn is_well(&self) {
        self.until("it is well", |node| node["state"] == "ready" && node["reason"].is_null());
    }

    fn repairs(&self) -> usize {
        self.cluster.read(&self.file("repairs.log")).lines().count()
    }

    #[track_caller]
    fn is_well_after(&self, repairs: usize) {
        self.cluster.lines(&self.file("repairs.log"), repairs);
        self.is_well();
        assert_eq!(self.repairs(), repairs);
    }

    /// Returns once the new daemon's reports count.
    fn restart(&self) {
        self.cluster.kill(&self.name);
        self.says("not answering");
        self.cluster.restart(&self.name);
        self.until("it answers", |node| !node["reason"].to_string().contains("not answering"));
    }

    fn resume(&self) {
        self.cluster.rackem(&format!("node resume {}", self.name)).ok();
    }

    /// A script among its stand-ins, which runs in the cluster's folder.
    fn program(&self, name: &str, body: &str) {
        write_program(self.cluster, &self.file(name), &format!("cd {:?}\n{body}", self.cluster.path("")));
    }
}

/// The task crashes before any periodic check could see why.
fn crash_of(tray: &Tray, fault: &str, cause: &str) {
    let script =
        format!("[ $RACKEM_ATTEMPT = 2 ] || {{ {BINARY} dev fault {} {fault} --dir dev; exit 1; }}", tray.name);
    let id = tray.submit(&script);
    tray.is_well_after(1);
    let first = &tray.cluster.reach(id, "completed")["attempts"][0];
    assert_eq!(first["outcome"], "node_failed");
    assert!(first["first_failure"]["message"].as_str().unwrap().contains(cause), "{first}");
    assert!(tray.cluster.read(&tray.file("repairs.log")).contains(cause));
}

fn a_fatal_xid_stops_a_running_job(tray: Tray) {
    let id = tray.submit(&format!("[ $RACKEM_ATTEMPT = 2 ] || {{ {}; }}", wait_for("never")));
    tray.cluster.reach(id, "running");
    tray.fault("xid 13");
    tray.fault("xid 79");
    tray.is_well_after(1);
    let failure = &tray.cluster.reach(id, "completed")["attempts"][0]["first_failure"];
    assert_eq!(failure["message"], "Xid 79 on PCI:0008:01:00: a made-up error");
}

fn a_warning_waits_for_the_job(tray: Tray) {
    let id = tray.submit(&wait_for("finish"));
    tray.cluster.reach(id, "running");
    tray.fault("xid 109");
    tray.says("draining for repair");
    // The log no longer has the line, so only the daemon's record does.
    tray.cluster.write(&tray.file("kmsg"), "");
    tray.restart();
    assert_eq!((&tray.says("Xid 109")["jobs"], tray.repairs()), (&json!([id]), 0));
    tray.cluster.write("finish", "");
    tray.is_well_after(1);
    assert_eq!(tray.cluster.reach(id, "completed")["attempt"], 1);
}

fn a_failing_hook_needs_a_person(tray: Tray) {
    tray.fault("repair fails");
    tray.fault("xid");
    tray.says("needs a person: the repair hook failed: a made-up failure");
    tray.resume();
    tray.is_well_after(1);
    // The line is still in the log, and has been forgiven.
    tray.restart();
    tray.cluster.reach(tray.submit("true"), "completed");
    tray.is_well_after(1);
}

fn a_repeat_offender_stays_out(tray: Tray) {
    for (repairs, fault) in [(1, "check fatal"), (2, "gpu remap-pending")] {
        tray.fault(fault);
        tray.is_well_after(repairs);
    }
    tray.fault("gpu missing");
    tray.says("kept out until it is resumed");
    tray.fault("clear");
    tray.until("its trouble has gone", |node| !node["reason"].to_string().contains("fatal"));
    tray.says("kept out until it is resumed");
    tray.resume();
    tray.is_well_after(2);
}

fn a_reboot_is_waited_for(tray: Tray) {
    tray.fault("repair reboots");
    tray.fault("fabric degraded");
    tray.says("waiting for the reboot");
    tray.restart();
    tray.says("waiting for the reboot");
    tray.cluster.rackem(&format!("dev restart {} --power-off", tray.name)).ok();
    tray.is_well_after(1);
}

fn a_hook_outlives_the_daemon(tray: Tray) {
    let log = tray.file("repairs.log");
    tray.program("repair", &format!("printf %s \"$RACKEM_TROUBLES\" >> {log}; {}", wait_for("mended")));
    tray.fault("xid 48 ECC");
    assert_eq!(tray.cluster.lines(&log, 1), "fatal\txid 48\tXid 48 on PCI:0008:01:00: ECC\n");
    tray.restart();
    tray.cluster.write("mended", "");
    tray.is_well_after(1);
}

fn a_service_that_stays_down_is_repaired(tray: Tray) {
    tray.fault("imex");
    tray.says("nvidia-imex is not ready: UNAVAILABLE");
    tray.is_well_after(1);
}

#[test]
fn sick_trays_are_repaired_and_their_jobs_are_not_blamed() {
    on_trays(&[
        |tray| crash_of(&tray, "xid 119", "Xid 119"),
        |tray| crash_of(&tray, "gpu lost", "GPU 3: it has fallen off the bus"),
        a_fatal_xid_stops_a_running_job,
        a_warning_waits_for_the_job,
        a_failing_hook_needs_a_person,
        a_repeat_offender_stays_out,
        a_reboot_is_waited_for,
        a_hook_outlives_the_daemon,
        a_service_that_stays_down_is_repaired,
    ]);
}

fn the_prolog_and_the_epilog_enclose_the_job(tray: Tray) {
    tray.program("prolog/note", "echo prolog $RACKEM_JOB_ID $RACKEM_JOB_USER $RACKEM_GPU_MINORS >> order");
    tray.program("epilog/note", &format!("echo epilog $RACKEM_SUCCEEDED $RACKEM_GPUS >> order; {}", wait_for("tidy")));
    let id = tray.submit("echo task >> order");
    tray.cluster.lines("order", 3);
    tray.restart();
    assert_eq!(tray.cluster.node(&tray.name)["jobs"], json!([id]));
    tray.cluster.write("tidy", "");
    let user = tray.cluster.reach(id, "completed")["user"].as_str().unwrap().to_owned();
    let gpus = [0, 1, 2, 3].map(|minor| format!("GPU-{}-{minor}", tray.name)).join(",");
    assert_eq!(tray.cluster.read("order"), format!("prolog {id} {user} 0,1,2,3\ntask\nepilog 1 {gpus}\n"));
}

fn a_prolog_that_keeps_failing_is_repaired(tray: Tray) {
    tray.fault("prolog");
    let id = tray.submit("echo $RACKEM_ATTEMPT >> began");
    tray.cluster.lines(&tray.file("repairs.log"), 1);
    assert_eq!(tray.cluster.lines("began", 1), "4\n");
    let first = &tray.cluster.reach(id, "completed")["attempts"][0];
    assert_eq!(first["outcome"], "aborted");
    assert_eq!(first["first_failure"]["message"], "the prolog failed: a made-up failure");
}

fn a_failing_epilog_costs_only_the_node(tray: Tray) {
    tray.fault("epilog");
    tray.fault("repair fails");
    let id = tray.submit("true");
    tray.says(&format!("the epilog of job {id} failed: a made-up failure"));
    assert_eq!(tray.cluster.reach(id, "completed")["attempt"], 1);
    tray.says("needs a person");
}

/// S14: one child ignores SIGTERM and detaches, and `hold` makes something outlive SIGKILL until `release`.
fn leftovers(tray: &Tray, hold: impl FnOnce(u32), release: impl FnOnce()) {
    let (name, forever) = (&tray.name, wait_for("never"));
    let id = tray.submit(&format!(
        "setsid sh -c 'trap \"\" TERM; echo $$ > deaf.{name}; {forever}' & sleep 600 & echo $! > stuck.{name}; wait"
    ));
    let [deaf, stuck] =
        ["deaf", "stuck"].map(|kind| tray.cluster.lines(&format!("{kind}.{name}"), 1).trim().parse().unwrap());
    hold(stuck);
    tray.cluster.rackem(&format!("cancel {id}")).ok();
    let node = tray.says(&format!("a process of job {id} has outlived SIGKILL"));
    assert_eq!((&node["state"], &node["jobs"], is_running(deaf)), (&json!("suspect"), &json!([id]), false));
    release();
    tray.is_well();
    tray.cluster.reach(id, "cancelled");
    assert_eq!((is_running(stuck), tray.repairs()), (false, 0));
}

fn a_lasting_leftover_is_a_warning(tray: Tray) {
    let settings = format!("dev/nodes/{}/node.toml", tray.name);
    tray.cluster.write(&settings, &tray.cluster.read(&settings).replace("\"1m\"", "\"4s\""));
    tray.restart();
    tray.fault("unkillable");
    let id = tray.submit("true");
    tray.says(&format!("warning: a process of job {id} has outlived SIGKILL"));
    tray.fault("clear");
    tray.is_well();
}

#[test]
fn scripts_enclose_a_job_and_a_leftover_withholds_its_tray() {
    on_trays(&[
        the_prolog_and_the_epilog_enclose_the_job,
        a_prolog_that_keeps_failing_is_repaired,
        a_failing_epilog_costs_only_the_node,
        |tray| leftovers(&tray, |_| tray.fault("unkillable"), || tray.fault("clear")),
        a_lasting_leftover_is_a_warning,
    ]);
}

#[test]
fn a_tray_outside_its_racks_domain_gets_no_gang() {
    let cluster = &Cluster::start("--trays 3", POLICY);
    // Without a file, discovery would give it a block of its own.
    cluster.write("topology.conf", "BlockName=r1 Nodes=r1t[01-03]");
    cluster.rackem("topology apply topology.conf").ok();
    let tray = Tray { cluster, name: "r1t01".into() };
    tray.fault("clique 7");
    tray.says("no multi-node work: it reports the NVLink domain 00000000-0000-4000-8000-000000000001.7");
    assert_eq!(Ran::of(&mut cluster.script("run -N 2", "[ $RANK = 1 ] || echo $RACKEM_NODES")).ok(), "r1t02,r1t03\n");
    tray.fault("fabric zero-uuid");
    tray.says("no multi-node work: it reports no NVLink domain");
    let whole = cluster.submit("-N 3", "true");
    cluster.reach(tray.submit("true"), "completed");
    assert_eq!(cluster.job(whole)["state"], "pending");
    tray.fault("clear");
    cluster.reach(whole, "completed");
}

/// A cgroup in which not even SIGKILL takes effect.
struct Freezer(std::path::PathBuf);

impl Drop for Freezer {
    fn drop(&mut self) {
        let _ = std::fs::write(self.0.join("freezer.state"), "THAWED");
        let members = std::fs::read_to_string(self.0.join("cgroup.procs")).unwrap_or_default();
        members.lines().for_each(|pid| _ = std::fs::write(self.0.with_file_name("cgroup.procs"), pid));
        until("the freezer is empty", || std::fs::remove_dir(&self.0).ok());
    }
}

#[test]
#[ignore = "needs root and the cgroup v1 freezer"]
fn a_process_that_the_kernel_cannot_kill_withholds_its_tray() {
    on_trays(&[|tray| {
        let folder = Path::new("/sys/fs/cgroup/freezer").join(format!("rackem-test-{}", std::process::id()));
        std::fs::create_dir(&folder).unwrap();
        let freezer = Freezer(folder.clone());
        let freeze = |pid: u32| {
            std::fs::write(folder.join("cgroup.procs"), pid.to_string()).unwrap();
            std::fs::write(folder.join("freezer.state"), "FROZEN").unwrap();
            until("it is frozen", || (std::fs::read(folder.join("freezer.state")).ok()? == b"FROZEN\n").then_some(()));
        };
        leftovers(&tray, freeze, || drop(freezer));
    }]);
}
