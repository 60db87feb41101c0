//! What the kernel keeps a job from. The stand-in devices have no driver, so opening one gives
//! "No such device" where it is allowed and "Operation not permitted" where the filter denies it.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use crate::harness::*;

fn enforced(flags: &str) -> Cluster {
    let cluster = Cluster::start(flags, "");
    assert_eq!(cluster.node("r1t01")["isolation"], "enforced", "{}", cluster.read("dev.log"));
    cluster
}

#[test]
fn the_unenforced_mode_says_so() {
    let cluster = Cluster::start("--trays 1 --unenforced", "");
    assert!(cluster.read("dev.log").contains("Isolation is not enforced"));
    assert!(cluster.read("dev/logs/r1t01.log").contains("isolation is not enforced"));
    assert_eq!(cluster.node("r1t01")["isolation"], "none");
    assert_eq!(cluster.reach(cluster.submit("", "true"), "completed")["nodes"][0]["isolation"], "none");
    assert!(cluster.rackem("jobs --all").ok().contains("isolation: none"));
}

#[test]
#[ignore = "needs root"]
fn a_job_opens_only_its_own_channel_and_gpus() {
    let cluster = enforced("--trays 1");
    // The first job leaves a device node for its channel where the second can reach it.
    cluster.submit(
        "--gpus-per-node 1",
        &format!("cp -a $RACKEM_IMEX_DEVICE stolen; echo $$ > pid; {}", wait_for("never")),
    );
    let neighbour = cluster.lines("pid", 1);
    let script = format!(
        r#"try() {{ case $( (: <> $1) 2>&1) in *"No such device"*) echo allowed;; *"not permitted"*) echo denied;; *) echo other;; esac; }}
        folder=$(dirname $RACKEM_IMEX_DEVICE); ls $folder
        for path in $RACKEM_IMEX_DEVICE stolen /proc/{}/root$folder/channel1 /proc/{}/root$folder/channel0; do try $path; done
        for name in 0 1 2 3 ctl; do try dev/trays/r1t01/dev/nvidia$name; done"#,
        neighbour.trim(),
        cluster.pid("r1t01")
    );
    let seen = Ran::of(cluster.script("run --gpus-per-node 2", &script).env("LC_ALL", "C")).ok().replace('\n', " ");
    assert_eq!(seen, "channel2 allowed denied denied denied denied allowed allowed denied allowed ");
    assert_eq!(cluster.path("dev/trays/r1t01/dev/nvidia-caps-imex-channels").read_dir().unwrap().count(), 1);
}

#[test]
#[ignore = "needs root"]
fn a_step_is_in_its_jobs_sandbox_as_its_user() {
    let cluster = enforced("--trays 1");
    let nobody = cluster.user("nobody");
    cluster.submit("--gpus-per-node 1", "cp -a $RACKEM_IMEX_DEVICE stolen; echo >ready; exec sleep 600");
    cluster.lines("ready", 1);
    let job =
        Ran::of(cluster.script("submit --gpus-per-node 1 --mem 64M", "exec sleep 600").env("RACKEM_CONFIG", &nobody));
    let job = cluster.reach(job.ok().trim().parse().unwrap(), "running")["id"].as_u64().unwrap();
    let exec = |script: &str| Ran::of(&mut cluster.script(&format!("exec {job} --env LC_ALL=C"), script));

    let script = r#"id -un; hostname; ls $(dirname $RACKEM_IMEX_DEVICE); grep -c "^0::.*/job-2.1-.*/step-0" /proc/self/cgroup
        stat -c %U:%a $RACKEM_ATTEMPT_CONFIG; cat /dev/stdin; echo own >/dev/stdout
        for path in $RACKEM_IMEX_DEVICE stolen dev/trays/r1t01/dev/nvidia[01]; do (: <>$path) 2>&1 | sed 's/.*: //'; done"#;
    let (allowed, denied) = ("No such device or address", "Operation not permitted");
    let expected = format!("nobody r1t01 channel2 1 nobody:600 own {allowed} {denied} {denied} {allowed} ");
    assert_eq!(exec(script).ok().replace('\n', " "), expected);
    // A session of its own does not save what a step leaves behind.
    let left = exec("setsid sleep 600 & echo $!").ok();
    assert!(!is_running(left.trim().parse().unwrap()));
    exec("head -c 200M /dev/zero | tail >/dev/null");
    assert!(cluster.reach(job, "failed")["reason"].as_str().unwrap().contains("out of memory"));
}

#[test]
#[ignore = "needs root"]
fn a_job_is_killed_for_passing_its_memory() {
    let cluster = enforced("--trays 1");
    let hog = "head -c 200M /dev/zero | tail > /dev/null";
    Ran::of(&mut cluster.script("run --mem 1G", hog)).ok();
    // The shell outlives the process that is killed, and would go on.
    let ran = Ran::of(&mut cluster.script("run --mem 64M", &format!("{hog}; {}", wait_for("never"))));
    ran.fails(137, "out of memory: killed for passing its limit of 64M");
    assert_eq!(cluster.node("r1t01")["state"], "ready");
}

#[test]
#[ignore = "needs root"]
fn a_job_has_its_cpu_quota_and_leaves_no_cgroup() {
    let cluster = enforced("--trays 1");
    let id =
        cluster.submit("--cpus-per-node 1", &format!("cat /proc/self/cgroup > t; mv t cgroups; {}", wait_for("go")));
    let paths = cluster.lines("cgroups", 1);
    let roots = ["", "/unified", "/cpu", "/memory"].map(|root| format!("/sys/fs/cgroup{root}"));
    let own = paths.lines().filter_map(|line| line.splitn(3, ':').nth(2)).filter(|path| path.contains("/job-1.1-"));
    let folders: Vec<_> = own
        .flat_map(|path| roots.iter().map(move |root| format!("{root}{path}")))
        .filter(|folder| std::fs::exists(folder).unwrap())
        .collect();
    let mut files =
        folders.iter().flat_map(|folder| ["cpu.max", "cpu.cfs_quota_us"].map(|file| format!("{folder}/{file}")));
    let quota = files.find_map(|file| std::fs::read_to_string(file).ok()).unwrap();
    assert_eq!(quota.split_whitespace().next(), Some("100000"));
    cluster.write("go", "");
    cluster.reach(id, "completed");
    assert!(folders.iter().all(|folder| !std::fs::exists(folder).unwrap()));
}

#[test]
#[ignore = "needs root"]
fn a_job_has_its_submitters_rights_and_no_more() {
    let cluster = enforced("--trays 1");
    let nobody = cluster.user("nobody");
    let run = |words: &str, script: &str| Ran::of(cluster.script(words, script).env("RACKEM_CONFIG", &nobody));
    let expected = Ran::of(Command::new("id").arg("nobody")).ok();
    assert_eq!(
        run("run", "id; grep NoNewPrivs /proc/self/status; echo > /dev/stderr").ok(),
        expected + "NoNewPrivs:\t1\n"
    );
    // The last is the folder that `ls` itself has open.
    assert_eq!(run("run", "ls /proc/self/fd").ok(), "0\n1\n2\n3\n");
    run("run --chdir dev/secrets", "true").fails(1, "Permission denied");
    run("run --output config.toml", "true").fails(1, "Permission denied");

    std::fs::create_dir(cluster.path("open")).unwrap();
    std::fs::set_permissions(cluster.path("open"), PermissionsExt::from_mode(0o777)).unwrap();
    assert_eq!(run("run --output open/log", "echo mine").ok(), "mine\n");
    assert_ne!(cluster.path("open/log").metadata().unwrap().uid(), 0);
    std::fs::remove_file(cluster.path("open/log")).unwrap();
    std::os::unix::fs::symlink(cluster.path("dev/secrets/operator.token"), cluster.path("open/log")).unwrap();
    Ran::of(cluster.command("logs 5").env("RACKEM_CONFIG", &nobody)).fails(1, "Permission denied");
    for daemons_own in ["/proc/self/fd/2", "/proc/self/environ"] {
        std::fs::remove_file(cluster.path("open/log")).unwrap();
        std::os::unix::fs::symlink(daemons_own, cluster.path("open/log")).unwrap();
        Ran::of(cluster.command("logs 5").env("RACKEM_CONFIG", &nobody)).fails(1, "cannot read");
    }
}

#[test]
#[ignore = "needs root"]
fn a_real_node_refuses_root_unknown_users_and_work_that_it_cannot_enforce() {
    let cluster = enforced("--trays 1");
    let settings = cluster.read("dev/nodes/r1t01/node.toml").replace("run_as_self = true", "");
    cluster.write("dev/nodes/r1t01/node.toml", &settings);
    cluster.restart("r1t01");
    cluster.rackem("run -- true").fails(1, "jobs may not run as root");
    Ran::of(cluster.command("run -- true").env("RACKEM_CONFIG", cluster.user("no-such-user")))
        .fails(1, "does not exist on this node");
    cluster.write("root.toml", "[policy]\nallow_root = true");
    cluster.rackem("config apply root.toml").ok();
    assert_eq!(cluster.rackem("run -- id -u").ok(), "0\n");

    cluster.write("dev/nodes/r1t01/node.toml", &settings.replace("[paths]", "[paths]\nmounts = '/dev/null'"));
    cluster.restart("r1t01");
    let node = until("the fault shows", || {
        Some(cluster.node("r1t01")).filter(|node| node["reason"].to_string().contains("cannot enforce"))
    });
    assert_eq!(node["state"], "suspect");
}
