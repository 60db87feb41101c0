//! `rackem doctor`, on healthy and on broken hosts and clusters.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::Value;

use crate::harness::*;
use crate::probe::{lone_node, write_program};

const NODE: &str = "doctor --dir dev/nodes/r1t01";

/// A line for each check: its status, its name, its message and its fix.
struct Found(String);

impl Found {
    #[track_caller]
    fn of(command: &mut Command) -> Found {
        let ran = Ran::of(command.arg("--json"));
        let report: Value = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}"));
        let checks = report["checks"].as_array().unwrap();
        assert_eq!(ran.status, i32::from(checks.iter().any(|check| check["status"] == "failed")), "{ran:?}");
        let line = |check: &Value| {
            let [status, name, message, fix] = ["status", "check", "message", "fix"].map(|key| check[key].as_str());
            assert_eq!(fix.is_some(), matches!(status, Some("failed" | "warning")), "{check}");
            format!("{} {}: {} | {}\n", status.unwrap(), name.unwrap(), message.unwrap(), fix.unwrap_or_default())
        };
        Found(checks.iter().map(line).collect())
    }

    fn has(&self, start: &str, text: &str) -> bool {
        self.0.lines().any(|line| line.starts_with(start) && line.contains(text))
    }

    #[track_caller]
    fn expect(&self, start: &str, text: &str) -> &Found {
        assert!(self.has(start, text), "no {start:?} with {text:?} in\n{}", self.0);
        self
    }
}

#[track_caller]
fn doctor(cluster: &Cluster, words: &str) -> Found {
    Found::of(&mut cluster.command(words))
}

#[track_caller]
fn until_found(cluster: &Cluster, words: &str, start: &str, text: &str) -> Found {
    until(&format!("{start}: {text}"), || Some(doctor(cluster, words)).filter(|found| found.has(start, text)))
}

#[test]
fn a_trays_driver_and_tools_are_checked_and_nothing_is_changed() {
    let place = lone_node();
    let look = |state: &str| {
        place.write("nvml", state);
        Found::of(place.command(NODE).env("NVML_STATE", place.path("nvml")).env("PATH", place.path("")))
    };
    let status = r#"{"nodes": {"0": {"host": "127.0.0.1"}}}"#;
    write_program(&place, "imex-ctl", &format!("[ $1 = -q ] && echo READY || echo '{status}'"));
    write_program(&place, "own-check", &format!("echo > {}", place.path("dev/ran").display()));
    let (file, check) = ("dev/nodes/r1t01/node.toml", place.path("own-check"));
    place.write(file, &format!("{}[[checks]]\nname = 'own'\nrun = {check:?}\n", place.read(file)));
    let files = || Ran::of(&mut place.shell("find dev -printf '%p %m %s %T@\n'")).ok();
    let before = files();
    look("healthy")
        .expect("ok gpus", "2 GPUs in the NVLink domain a0a1a2a3")
        .expect("ok imex-channels", "127 channels")
        .expect("ok imex-service", "ready")
        .expect("ok temporary", "jobs can reach /tmp")
        .expect("warning isolation", "`unenforced` is set")
        .expect("warning daemon", "rackem node-daemon --dir")
        .expect("warning containers", "no unsquashfs in PATH, so no .sqsh image can be used | install squashfs-tools");
    assert_eq!(files(), before);

    write_program(&place, "imex-ctl", "echo DOWN");
    place.write("params", "ImexChannelCount: 1\n");
    place.write("kernel_log", "3,1,1,-;NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus.\n");
    place.write("mounts", "");
    place.write(file, &place.read(file).replace("[Paths]", "[Paths]\nmounts = 'mounts'"));
    look("healthy")
        .expect("failed imex-service", "DOWN")
        .expect("failed imex-channels", "NVreg_ImexChannelCount")
        .expect("failed kernel-log", "79")
        .expect("warning cgroups", "no cgroup v2");
    place.write(file, &place.read(file).replace("unenforced = true", ""));
    std::fs::remove_file(place.path("fixture.so")).unwrap();
    look("healthy").expect("failed driver", "NVML").expect("failed cgroups", "no cgroup v2");
    place.write(file, "endpionts = 1");
    look("healthy").expect("failed settings", "endpionts");
}

#[test]
fn a_daemons_folder_certificates_and_reach_are_checked() {
    let cluster = Cluster::start("--trays 2", "");
    let healthy = doctor(&cluster, "doctor --dir dev/nodes/r1t01 --dir dev/controllers/c1");
    healthy
        .expect("ok daemon", &format!("process {}", cluster.pid("r1t01")))
        .expect("ok certificate", "r1t01")
        .expect("ok reach", "1 controller")
        .expect("ok clock", "")
        .expect("ok store", "c1")
        .expect("ok serving", "has a leader");
    assert!(!healthy.has("failed", ""), "{}", healthy.0);

    let file = |name: &str| cluster.path("dev/nodes/r1t01").join(name);
    for (name, mode) in [("", 0o755), ("key.pem", 0o644)] {
        std::fs::set_permissions(file(name), PermissionsExt::from_mode(mode)).unwrap();
    }
    let found = doctor(&cluster, NODE);
    let fix = found.expect("failed permissions", "key.pem").0.split_once("| chmod").unwrap().1.lines().next().unwrap();
    Ran::of(&mut cluster.shell(&format!("chmod{fix}"))).ok();
    cluster.kill("c1");
    doctor(&cluster, NODE).expect("ok permissions", "").expect("failed reach", &cluster.address("c1"));

    // Certificates of the cluster's own CA, at the end of their lives.
    let authority = rcgen::KeyPair::from_pem(&cluster.read("dev/controllers/c1/ca.key")).unwrap();
    let authority = rcgen::Issuer::from_ca_cert_pem(&cluster.read("dev/ca.pem"), authority).unwrap();
    let key = rcgen::KeyPair::from_pem(&cluster.read("dev/nodes/r1t01/key.pem")).unwrap();
    let (now, day) = (std::time::SystemTime::now(), std::time::Duration::from_secs(86_400));
    for (end, status, text) in
        [(now + day, "warning certificate", "expires at"), (now - day, "failed certificate", "expired")]
    {
        let mut parameters = rcgen::CertificateParams::default();
        (parameters.not_before, parameters.not_after) = ((end - day * 90).into(), end.into());
        std::fs::write(file("cert.pem"), parameters.signed_by(&key, &authority).unwrap().pem()).unwrap();
        doctor(&cluster, NODE).expect(status, text);
    }
    std::fs::copy(cluster.path("dev/nodes/r1t02/cert.pem"), file("cert.pem")).unwrap();
    doctor(&cluster, NODE).expect("failed certificate", "key.pem does not go with cert.pem");

    let settings = "dev/controllers/c1/controller.toml";
    cluster.write(settings, &(cluster.read(settings) + "\n[notify]\nmail = '/no/such/mail'\n"));
    doctor(&cluster, "doctor --dir dev/controllers/c1").expect("failed mail", "/no/such/mail");

    cluster.rackem("doctor --dir nowhere").fails(2, "cannot read nowhere");
    cluster.rackem("doctor --dir dev").fails(2, "has none of node.toml");
    cluster.rackem("doctor cluster --dir dev").fails(2, "--dir is for");
}

#[test]
fn a_tray_shows_what_keeps_work_off_it() {
    let cluster = Cluster::start("--trays 3", "");
    let fault = |words: &str| drop(cluster.rackem(&format!("dev fault r1t01 {words}")).ok());
    let wait = |start, text| until_found(&cluster, NODE, start, text);
    let healthy = wait("ok imex-peers", "");
    healthy.expect("ok imex-grace", "finite").expect("ok gpu-use", "").expect("", " uvm: ");
    fault("repair useless");

    // A job's own processes are no strays.
    let id = cluster.submit("--nodelist r1t01", &wait_for("go"));
    cluster.reach(id, "running");
    fault("gpu stray-process");
    doctor(&cluster, NODE).expect("ok gpu-use", "");
    cluster.write("go", "");
    wait("failed gpu-use", "GPU 3: the process 1 uses it");
    cluster.rackem("node-daemon --probe --dir dev/nodes/r1t01").fails(1, "GPU 3: the process 1 uses it");

    fault("check fault");
    wait("failed daemon", "");
    fault("clear");
    fault("repair useless");
    fault("imex cut-off");
    wait("failed imex-peers", "not connected to r1t[02-03]");
    cluster.kill("r1t01");
    wait("skipped imex-peers", "only a running daemon");

    let file = "dev/nodes/r1t01/node.toml";
    cluster.write(file, &cluster.read(file).replace("[imex]\n", "[imex]\nmanage = true\n"));
    write_program(&cluster, "dev/trays/r1t01/imex/restart", "echo no such unit; exit 1");
    cluster.restart("r1t01");
    wait("failed imex-list", "cannot restart nvidia-imex: no such unit");
}

#[test]
fn a_daemons_advice_reaches_only_operators_and_keeps_no_work_away() {
    let cluster = Cluster::start("--trays 1", "");
    let (file, text) = ("dev/trays/r1t01/imex/config.cfg", "no finite IMEX_NODE_DISCONNECTED_GRACE_TIME");
    let good = cluster.read(file);
    cluster.write(file, &good.replace("GRACE_TIME=30", "GRACE_TIME=-1"));
    until_found(&cluster, "doctor cluster", "warning advice: r1t01", text).expect("ok nodes", "1 of 1 are ready");
    let of_user = Found::of(cluster.command("doctor cluster").env("RACKEM_CONFIG", cluster.user("ada")));
    assert!(of_user.has("ok nodes", "") && !of_user.has("warning advice", ""), "{}", of_user.0);

    cluster.write(file, &good);
    until("the advice has gone", || (!doctor(&cluster, "doctor cluster").has("warning advice", text)).then_some(()));
}

#[test]
fn a_clusters_troubles_are_named_with_their_fixes() {
    let cluster = Cluster::start("--controllers 3 --racks 2 --trays 2", "node_timeout = '6s', grace = '1s'");
    let wait = |start, text| until_found(&cluster, "doctor cluster", start, text);
    let healthy = wait("ok state-hashes", "c1, c2, c3 agree");
    assert!(healthy.has("ok quorum", "3 of 3 voters") && healthy.has("ok topology", "2 blocks"), "{}", healthy.0);
    let stranger = cluster.client_file("stranger.toml", |config| config.token = "rackem_wrong".into());
    Found::of(cluster.command("doctor cluster").env("RACKEM_CONFIG", stranger)).expect("failed token", "not valid");

    let id = cluster.submit("-N 2 --nodelist r2t[01-02] --no-requeue", &wait_for("never"));
    cluster.reach(id, "running");
    cluster.kill("r2t02");
    cluster.kill("c3");
    cluster.write("topology.conf", "BlockName=a Nodes=r1t01,r2t01,r9t01\nBlockName=b Nodes=r1t02\nBlockSizes=1\n");
    cluster.rackem("topology apply topology.conf").ok();
    wait("warning channels", "r2t02: the end of job 1 attempt 1 is unconfirmed")
        .expect("warning channels", "confirm-dead")
        .expect("failed nodes", "down: r2t02")
        .expect("failed controllers", "rackem cluster add c3 --replace")
        .expect("failed topology", "it reports the NVLink domain")
        .expect("warning topology", "have not joined: r9t01")
        .expect("warning topology", "leaves out r2t02");
    let ran = cluster.rackem("doctor cluster");
    assert!(ran.status == 1 && ran.stdout.contains("  FAILED   nodes ") && ran.stdout.contains("  Fix: "), "{ran:?}");

    cluster.kill("c2");
    wait("failed quorum", "there is no leader, and 1 of 3 voters answer");
}

#[test]
#[ignore = "needs libfaketime"]
fn a_wrong_clock_is_found() {
    let cluster = Cluster::start("--trays 1", "");
    let mut command = cluster.command(NODE);
    command.env("LD_PRELOAD", rackem_chaos::lab::faketime().unwrap()).env("FAKETIME", "+1h");
    Found::of(command.env("FAKETIME_DONT_FAKE_MONOTONIC", "1")).expect("warning clock", "s ahead of the controller");
}

#[test]
fn a_removed_tray_and_a_removed_controller_are_told_so() {
    let cluster = Cluster::start("--controllers 3 --trays 2", "");
    assert!(!doctor(&cluster, NODE).has("failed enrolment", ""));
    cluster.rackem("node remove r1t01").fails(0, "Removed r1t01, and revoked");
    until_found(&cluster, NODE, "failed enrolment", "has been revoked");
    cluster.rackem("submit --nodelist r1t01 -- true").fails(1, "there is no node r1t01");

    cluster.rackem("cluster remove c3").fails(0, "the CA's key");
    let removed = until_found(&cluster, "doctor --dir dev/controllers/c3", "failed store", "removed from the cluster");
    assert!(!removed.0.contains("open port"), "{}", removed.0);
    cluster.rackem("node-daemon --dir nowhere").fails(1, "`rackem enrol`");
}
