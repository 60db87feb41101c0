//! What the kernel keeps a job from. The stand-in devices have no driver, so opening one gives
//! "No such device" where it is allowed and "Operation not permitted" where the filter denies it.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;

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

fn restart_with(cluster: &Cluster, line: &str) {
    let settings = "dev/nodes/r1t01/node.toml";
    cluster.write(settings, &format!("{line}\n{}", cluster.read(settings)));
    cluster.restart("r1t01");
}

/// A submission from a shell that has no `TMPDIR`.
fn without_tmpdir(cluster: &Cluster, words: &str, script: &str) -> Ran {
    Ran::of(cluster.script(words, script).env_remove("TMPDIR"))
}

#[track_caller]
fn until_removed(tmpdir: &str) {
    let outer = Path::new(tmpdir.trim()).parent().unwrap();
    until("the folder is removed", || (!outer.exists()).then_some(()));
}

#[test]
fn each_attempt_has_a_tmpdir_on_each_node_unless_one_is_set() {
    let cluster = Cluster::start("--trays 2", "");
    cluster.rackem("slurm install bin").ok();
    // A step inherits the script's, which is no good on the other node.
    let script = "echo $TMPDIR; touch $TMPDIR/mark; srun -l sh -c 'echo $(ls $TMPDIR) $TMPDIR' | sort";
    cluster.write("script", &format!("#!/bin/sh\n{script}\n"));
    crate::slurm::sh(&cluster, "unset TMPDIR; sbatch -W -N2 -o log script").ok();
    let log = cluster.read("log");
    let [own, first, second] = log.lines().collect::<Vec<_>>()[..] else { panic!("{log}") };
    let other = second.strip_prefix("1: ").unwrap();
    assert!(first == format!("0: mark {own}") && other != own && other.starts_with("/tmp/rackem-"), "{log}");
    [own, other].into_iter().for_each(until_removed);

    let print = "test -w $TMPDIR && echo $TMPDIR";
    assert_ne!(Ran::of(cluster.script("run", print).env("TMPDIR", own)).ok().trim(), own);
    let chosen = cluster.path("new/scratch");
    assert_eq!(Ran::of(cluster.script("run", print).env("TMPDIR", &chosen)).ok().trim(), chosen.to_str().unwrap());
    assert!(chosen.exists());
}

#[test]
fn a_tmpdir_is_removed_however_its_attempt_ends_and_nothing_else_is() {
    let cluster = Cluster::start("--trays 1", "");
    std::fs::create_dir(cluster.path("kept")).unwrap();
    cluster.write("kept/file", "data");
    // Deeper than a path can be long.
    let awkward =
        "echo $TMPDIR; ln -s $PWD/kept $TMPDIR/link; cd $TMPDIR; mkdir locked; touch locked/file; chmod 0 locked
        mkdir -p $(yes deep/ | head -n 3000 | tr -d '\n')";
    until_removed(&without_tmpdir(&cluster, "run", awkward).ok());
    assert_eq!(cluster.read("kept/file"), "data");

    let start = |name: &str| {
        let script = format!("touch $TMPDIR/file; echo $PPID $TMPDIR > {name}; {}", wait_for("never"));
        without_tmpdir(&cluster, "submit --no-requeue --gpus-per-node 1", &script).ok();
        let line = cluster.lines(name, 1);
        let (supervisor, tmpdir) = line.trim().split_once(' ').unwrap();
        (supervisor.parse().unwrap(), tmpdir.to_owned())
    };
    let [(supervisor, crashed), (_, rebooted)] = ["a", "b"].map(start);
    // As after a power cut that has taken the attempt's plan.
    let forgotten = format!("{}00000000/tmp", &crashed[..crashed.len() - "00000000/tmp".len()]);
    std::fs::create_dir_all(format!("{forgotten}/folder")).unwrap();
    cluster.restart("r1t01");
    until_removed(&forgotten);
    signal(supervisor, Signal::KILL);
    until_removed(&crashed);
    assert!(Path::new(&rebooted).join("file").exists());
    cluster.rackem("dev restart r1t01 --power-off").ok();
    until_removed(&rebooted);
}

/// Unmounted when the test ends, however it ends.
struct Mounted(PathBuf);

impl Mounted {
    fn new(words: &[&str], path: PathBuf) -> Mounted {
        std::fs::create_dir_all(&path).unwrap();
        Ran::of(Command::new("mount").args(words).arg(&path)).ok();
        Mounted(path)
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("-l").arg(&self.0).status();
    }
}

#[test]
#[ignore = "needs root"]
fn a_tmpdir_is_its_users_alone_and_its_removal_enters_no_mount() {
    let cluster = enforced("--trays 1");
    let script = format!("stat -c %U:%a $TMPDIR $TMPDIR/..; echo $TMPDIR; {}", wait_for("go"));
    Ran::of(cluster.script("submit", &script).env_remove("TMPDIR").env("RACKEM_CONFIG", cluster.user("nobody"))).ok();
    let seen =
        until("it has printed", || Some(cluster.rackem("logs 1").stdout).filter(|seen| seen.ends_with("/tmp\n")));
    let tmpdir = seen.strip_prefix("nobody:700\nroot:711\n").unwrap().trim();

    std::fs::create_dir(cluster.path("kept")).unwrap();
    cluster.write("kept/file", "data");
    let bound = Mounted::new(&["--bind", cluster.path("kept").to_str().unwrap()], Path::new(tmpdir).join("bound"));
    cluster.write("go", "");
    until("the daemon gives up", || cluster.read("dev/logs/r1t01.log").contains("is mounted in it").then_some(()));
    assert_eq!(cluster.read("kept/file"), "data");
    drop(bound);
    cluster.restart("r1t01");
    until_removed(tmpdir);
}

#[test]
#[ignore = "needs root"]
fn shared_memory_and_ipc_objects_are_an_attempts_own() {
    let cluster = enforced("--trays 1");
    let name = format!("/dev/shm/{}", cluster.folder.path().file_name().unwrap().display());
    let make = format!("echo $RANK >> {name}; ipcmk -M 1M -S 1 -Q; echo $PPID >> ready; {}", wait_for("never"));
    let id = cluster.submit("--gpus-per-node 1 --tasks-per-node 2 --mem 64M --no-requeue", &make);
    let supervisor = cluster.lines("ready", 2).lines().next().unwrap().parse().unwrap();

    let look = format!("echo $(cat {name} | wc -l) $(ipcs | grep -c ^0x); touch $RACKEM_HEARTBEAT_FILE");
    let seen = |words: &str, script: &str| Ran::of(&mut cluster.script(words, script)).ok();
    let (step, neighbour) = (format!("exec {id}"), "run --gpus-per-node 1");
    assert_eq!([seen(&step, &look), seen(neighbour, &look)], ["2 6\n", "0 0\n"]);
    assert_eq!(seen(&step, "df -m --output=size /dev/shm | tail -n 1 | tr -dc 0-9"), "64");
    // KEYCTL_GET_KEYRING_ID, of the session's.
    let keyring = format!("perl -e 'print syscall({}, 0, -3, 0)'", nix::libc::SYS_keyctl);
    let keyrings = [&step, &step, neighbour].map(|words| seen(words, &keyring));
    assert!(keyrings[0] == keyrings[1] && keyrings[0] != keyrings[2], "{keyrings:?}");
    assert!(!Path::new(&name).exists());
    let open_queue = |flags: i32| {
        format!("perl -e '$name = q(queue); print syscall({}, $name, {flags}, 0600, 0) >= 0'", nix::libc::SYS_mq_open)
    };
    seen(&step, &open_queue(nix::libc::O_CREAT));
    assert_eq!([&step, neighbour].map(|words| seen(words, &open_queue(0))), ["1", ""]);

    let namespace = seen(&step, "readlink /proc/self/ns/ipc");
    assert_ne!(Path::new(namespace.trim()), std::fs::read_link("/proc/self/ns/ipc").unwrap());
    signal(supervisor, Signal::KILL);
    cluster.reach(id, "failed");
    assert_eq!(seen("run", &look), "0 0\n");

    restart_with(&cluster, "private_ipc = false");
    seen("run", &format!("touch {name}"));
    std::fs::remove_file(name).unwrap();
}

#[test]
#[ignore = "needs root"]
fn a_job_sees_its_folder_in_the_hosts_shared_memory_and_mounts_that_come_later() {
    let cluster = enforced("--trays 1");
    let [own, other] = [(); 2].map(|()| tempfile::tempdir_in("/dev/shm").unwrap());
    let script = format!("echo mine > note; test ! -e {}; echo $?", other.path().display());
    let words = format!("run --chdir {} --output log", own.path().display());
    assert_eq!(Ran::of(&mut cluster.script(&words, &script)).ok(), "0\n");
    assert_eq!(std::fs::read_to_string(own.path().join("note")).unwrap(), "mine\n");
    cluster.rackem("run --output /dev/shm/log -- true").fails(1, "would go with the job's own /dev/shm");
    // `srun` writes this file itself, from inside the job.
    cluster.rackem("slurm install bin").ok();
    crate::slurm::sh(&cluster, "sbatch -W -o said --wrap 'srun -o /dev/shm/log true'").fails(1, "");
    assert!(cluster.read("said").contains("would go with the job's own /dev/shm"), "{}", cluster.read("said"));

    // As systemd leaves every mount.
    let _shared = Mounted::new(&["-t", "tmpfs", "--make-shared", "tmpfs"], cluster.path("auto"));
    let id = cluster.submit("", &wait_for("auto/later/file"));
    cluster.reach(id, "running");
    cluster
        .rackem(&format!("exec {id} --output /dev/shm/log -- true"))
        .fails(1, "would go with the job's own /dev/shm");
    let _later = Mounted::new(&["-t", "tmpfs", "tmpfs"], cluster.path("auto/later"));
    cluster.write("auto/later/file", "");
    cluster.reach(id, "completed");
}

#[test]
#[ignore = "needs root"]
fn a_job_fails_at_its_limit_of_processes() {
    let cluster = enforced("--trays 1");
    let own = "for root in /pids /unified ''; do
        cat /sys/fs/cgroup$root$(grep -m1 -e :pids: -e ^0:: /proc/self/cgroup | cut -d: -f3)/pids.max && break; done";
    let default: u64 = Ran::of(&mut cluster.script("run", own)).ok().trim().parse().unwrap();
    let kernels: u64 = std::fs::read_to_string("/proc/sys/kernel/pid_max").unwrap().trim().parse().unwrap();
    assert!((4_096..=kernels / 2).contains(&default), "{default}");

    restart_with(&cluster, "max_processes = 20");
    let fork = |count: u32| format!("for n in $(seq {count}); do sleep 600 & done");
    Ran::of(&mut cluster.script("run", &fork(10))).ok();
    Ran::of(&mut cluster.script("run", &fork(30))).fails(1, "too many processes: its limit is 20");
    let id = cluster.submit("", "exec sleep 600");
    cluster.reach(id, "running");
    Ran::of(&mut cluster.script(&format!("exec {id}"), &fork(30)));
    assert!(cluster.reach(id, "failed")["reason"].as_str().unwrap().contains("too many processes"));
    assert_eq!(cluster.node("r1t01")["state"], "ready");
}
