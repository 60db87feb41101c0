//! docs/operator/ssh.md, on a tray that the install guide has set up, with a real sshd, pam_systemd and logind.

use std::process::Stdio;

use serde_json::Value;

use super::docker::block_with;
use super::hosts::*;
use crate::harness::*;

const TRAY: &str = "r1t01";
const OPTIONS: &str = "-o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";
/// In `sudo`, which the guide names as the admins.
const ADMIN: &str = "user1";
/// The stand-in channels have no driver, so the kernel says this only of one that may be opened.
const OPENED: &str = "No such device or address";

/// From the login node. The script has no single quote.
fn ssh(hosts: &Hosts, user: &str, script: &str) -> Ran {
    Ran::of(&mut hosts.shell(user, "login1", &format!("ssh {OPTIONS} {TRAY} '{script}'")))
}

fn roots_cgroups(hosts: &Hosts) -> String {
    hosts.run(OPERATOR, "admin", &format!("ssh root@{TRAY} cat /proc/self/cgroup"))
}

/// The status and the message of `doctor`'s check.
fn doctor(hosts: &Hosts) -> String {
    let report: Value = Ran::of(&mut hosts.shell("root", TRAY, "rackem doctor host --json")).stdout.parse().unwrap();
    let check = report["checks"].as_array().unwrap().iter().find(|check| check["check"] == "ssh").unwrap();
    format!("{}: {}", check["status"].as_str().unwrap(), check["message"].as_str().unwrap())
}

fn operate(hosts: &Hosts, script: &str) -> Ran {
    Ran::of(&mut hosts.shell(OPERATOR, "admin", &format!("PATH=~/.local/bin:$PATH\n{script}")))
}

/// Gives the id of a job of ada's that has begun to run the script.
fn start_job(hosts: &Hosts, gpus: u32, script: &str) -> String {
    let script = format!(
        "echo begun; {script}; touch began.$RACKEM_JOB_ID; until [ -e end.$RACKEM_JOB_ID ]; do sleep 0.2; done"
    );
    // The supervisor writes the output file as ada, which closes its part of /proc to an sshd without CAP_SYS_PTRACE.
    let options = format!("--account nlp --nodelist {TRAY} --gpus-per-node {gpus} --time 15m --output ssh-%j.out");
    let job = hosts.run("ada", "login1", &format!("rackem submit {options} -- sh -c '{script}'")).trim().to_owned();
    let has_begun = || Ran::of(&mut hosts.shell("ada", "login1", &format!("test -e began.{job}"))).status == 0;
    until("the job runs", || has_begun().then_some(()));
    job
}

pub fn sessions_are_confined_to_jobs(hosts: &Hosts) {
    for user in ["ada", ADMIN] {
        hosts.run(
            user,
            "login1",
            "mkdir -m 700 .ssh; ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519; cp .ssh/*.pub .ssh/authorized_keys",
        );
    }
    let set_up = format!(
        "gpasswd -a {ADMIN} sudo; mknod -m 666 /dev/other-channel c 121 2047
         systemctl unmask systemd-logind; systemctl start systemd-logind"
    );
    hosts.run("root", TRAY, &set_up);
    assert_eq!(doctor(hosts), "ok: it is confined to jobs, except for root, @sudo");
    ssh(hosts, "ada", "true").fails(255, "ada has no running job on this node");

    ranks_get_the_grace_and_idle_sessions_do_not(hosts);

    let older = start_job(hosts, 1, "trap \"\" TERM");
    let record = "echo shared >/dev/shm/mark; readlink /proc/self/ns/ipc >ipc; echo $RACKEM_GPUS >gpus";
    let newer = start_job(hosts, 2, record);
    the_whole_session_is_in_the_sandbox(hosts, &newer);
    admins_are_in_no_job(hosts);

    hosts.run("root", TRAY, "systemctl stop rackem-node");
    let meanwhile = ssh(hosts, "ada", "echo $RACKEM_JOB_ID");
    hosts.run("root", TRAY, "systemctl start rackem-node");
    assert_eq!(meanwhile.ok().trim(), newer);

    the_session_ends_with_the_job(hosts, &newer);
    assert_eq!(ssh(hosts, "ada", "echo $RACKEM_JOB_ID").ok().trim(), older);

    // It ignores SIGTERM, so it is stopping until its file appears.
    hosts.run("ada", "login1", &format!("rackem cancel {older}"));
    until("the stop reaches the tray", || (ssh(hosts, "ada", "true").status != 0).then_some(()));
    ssh(hosts, "ada", "true").fails(255, &format!("job {older} is stopping"));
    hosts.write_in_home("ada", &format!("end.{older}"));
}

/// On a batch job's second node, where the job has no task. The grace is longer than any wait here.
fn ranks_get_the_grace_and_idle_sessions_do_not(hosts: &Hosts) {
    let long_grace = "sed '/^debug_nodes/a grace = \"5m\"' cluster/config.toml >grace.toml";
    operate(hosts, &format!("{long_grace}; rackem config apply grace.toml")).ok();
    let ada = |script: &str| Ran::of(&mut hosts.shell("ada", "login1", script));
    let await_file = |name: &str| until(name, || (ada(&format!("test -e {name}")).status == 0).then_some(()));
    let submit = format!(
        r#"cat >rank <<'END'
exec >/dev/null 2>&1
trap 'touch rank-told; until [ -e rank-may-save ]; do sleep 0.2; done; touch rank-saved; exit' TERM
uname -n >rank-node; touch rank-runs
while :; do sleep 0.2; done
END
        cat >launcher <<'END'
#!/bin/sh
ssh {OPTIONS} $(rackem hostlist expand "$SLURM_JOB_NODELIST" | grep -vx $(uname -n)) sh rank
END
        sbatch --parsable -A nlp -N 2 -t 15 launcher"#
    );
    let job = ada(&submit).ok().trim().to_owned();
    await_file("rank-runs");
    let node = ada("cat rank-node").ok().trim().to_owned();
    let in_background = |words: &str| ada(&format!("ssh {OPTIONS} -f {words} >/dev/null 2>&1")).ok();
    in_background(&format!("-tt {node} 'exec env PROMPT_COMMAND=\"touch prompted\" bash --norc -i'"));
    in_background(&format!("-N -M -S tunnel {node}"));
    await_file("prompted");
    let has_tunnel = || ada(&format!("ssh -S tunnel -O check {node}")).status == 0;

    ada(&format!("rackem cancel {job}")).ok();
    await_file("rank-told");
    assert!(has_tunnel());
    hosts.write_in_home("ada", "rank-may-save");
    await_file("rank-saved");
    until("the tunnel closes", || (!has_tunnel()).then_some(()));
    operate(hosts, "rackem config apply cluster/config.toml").ok();
}

fn the_whole_session_is_in_the_sandbox(hosts: &Hosts, job: &str) {
    let is_inside = |cgroups: &str| cgroups.contains(&format!("0::/rackem/job-{job}.1-"));
    hosts.run("ada", "login1", "echo 'cat /proc/self/cgroup >rc-cgroup' >.ssh/rc");
    // logind has made it a session, and so has had it in a cgroup of its own.
    let view = "echo $RACKEM_JOB_ID $CUDA_VISIBLE_DEVICES ${XDG_SESSION_ID:+logind}; cat /dev/shm/mark
                readlink /proc/self/ns/ipc | diff - ipc; echo $RACKEM_GPUS | diff - gpus; grep NoNewPrivs /proc/self/status";
    assert_eq!(ssh(hosts, "ada", view).ok(), format!("{job} 0,1 logind\nshared\nNoNewPrivs:\t1\n"));
    // Where VS Code's server puts its sockets.
    let sockets = ssh(hosts, "ada", "cd ${XDG_RUNTIME_DIR:-$TMPDIR} && touch socket && pwd").ok();
    assert!(sockets.starts_with("/tmp/rackem-"), "{sockets}");
    ssh(hosts, "ada", "cat $RACKEM_IMEX_DEVICE").fails(1, OPENED);
    ssh(hosts, "ada", "cat /dev/other-channel").fails(1, "Operation not permitted");
    assert_ne!(ssh(hosts, "ada", "systemd-run --user true").status, 0);

    hosts.run(
        "ada",
        "login1",
        &format!("rm .ssh/rc; sftp {OPTIONS} -b - {TRAY} <<<'get /proc/self/cgroup sftp-cgroup'"),
    );
    // The shell's parent is the process that forwards ports.
    for file in ["/proc/self/cgroup", "/proc/$PPID/cgroup", "rc-cgroup", "sftp-cgroup"] {
        let cgroups = ssh(hosts, "ada", &format!("cat {file}")).ok();
        assert!(is_inside(&cgroups), "{file}: {cgroups}");
        let mut of_v1 = cgroups.lines().filter(|line| line.contains(":memory:") || line.contains(":cpuset:"));
        assert!(of_v1.all(|line| line.contains("/rackem/job-")), "{file}: {cgroups}");
    }
}

fn admins_are_in_no_job(hosts: &Hosts) {
    assert!(roots_cgroups(hosts).contains("0::/user.slice/"));
    ssh(hosts, ADMIN, "cat /dev/other-channel").fails(1, OPENED);
}

fn the_session_ends_with_the_job(hosts: &Hosts, job: &str) {
    let script = format!("ssh {OPTIONS} {TRAY} 'setsid -f sleep 7001; sleep 7001'");
    let mut command = hosts.shell("ada", "login1", &script);
    let mut session = Running(command.stdin(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    let sleepers = || Ran::of(&mut hosts.shell("root", TRAY, "pgrep -cfx 'sleep 7001'")).stdout;
    until("the session runs", || (sleepers() == "2\n").then_some(()));
    hosts.write_in_home("ada", &format!("end.{job}"));
    hosts.run("ada", "login1", &format!("rackem wait --timeout 2m {job}"));
    assert_eq!(until("the connection closes", || session.0.try_wait().unwrap()).code(), Some(255));
    until("nothing is left", || (sleepers() == "0\n").then_some(()));
}

/// Follows [`sessions_are_confined_to_jobs`], and leaves the tray without rackem.
pub fn nobody_is_locked_out_for_good(hosts: &Hosts) {
    let root = |script: &str| Ran::of(&mut hosts.shell("root", TRAY, script));
    let pam_file = || root("cat /etc/pam.d/sshd").ok();
    let enabled = pam_file();
    root("rackem ssh enable --admins @sudo").ok();
    root("rackem ssh enable --admins @sudoo").fails(1, "does not know the admin @sudoo");
    root("SUDO_USER=ada rackem ssh enable --admins @sudo").fails(1, "would lock you out");
    assert_eq!(pam_file(), enabled);

    root("echo 'UsePAM no' >/etc/ssh/sshd_config.d/test.conf").ok();
    assert!(doctor(hosts).starts_with("failed: sshd does not use PAM"));
    root("rm /etc/ssh/sshd_config.d/test.conf; mv /usr/lib/rackem /usr/lib/rackem.away").ok();
    assert!(doctor(hosts).starts_with("failed: there is no /usr/lib/rackem/pam_rackem.so"));
    admins_are_in_no_job(hosts);
    assert_eq!(ssh(hosts, "ada", "true").status, 255);
    root("mv /usr/lib/rackem.away /usr/lib/rackem").ok();

    // As an upgrade of sshd may.
    root("sed -i '/^# BEGIN rackem/,/^# END rackem/d' /etc/pam.d/sshd").ok();
    assert!(doctor(hosts).starts_with("failed: rackem's lines have gone from /etc/pam.d/sshd"));
    let advice = format!("{TRAY}: ssh's confinement is broken: rackem's lines have gone");
    let is_advised = || operate(hosts, "rackem doctor cluster").stdout.contains(&advice);
    until("the leader hears of it", || is_advised().then_some(()));
    let nodes: Value = operate(hosts, "rackem nodes --json").ok().parse().unwrap();
    assert!(nodes.as_array().unwrap().iter().any(|node| node["name"] == TRAY && node["state"] == "ready"), "{nodes}");
    root("rackem ssh enable --admins @sudo").ok();
    assert_eq!(pam_file(), enabled);

    root(&block_with("docs/operator/ssh.md", "ssh disable")).ok();
    assert!(doctor(hosts).starts_with("warning: a user who logs in with ssh is outside any sandbox"));
    ssh(hosts, "ada", "cat /dev/other-channel").fails(1, OPENED);
    let stock = pam_file();

    root(&block_with("docs/operator/ssh.md", "ssh enable")).ok();
    ssh(hosts, "ada", "true").fails(255, "ada has no running job on this node");
    root("dpkg --remove rackem-slurm rackem").ok();
    assert_eq!(pam_file(), stock);
    ssh(hosts, "ada", "true").ok();
}
