//! Containers, from images that are built here out of busybox, and from a registry on loopback.

mod driver;
mod hosts;
mod pulls;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::harness::*;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/fixtures/containers");

/// As `enroot import` leaves an image: with its variables, its working folder, and links and modes that get in the way.
const MAKE_IMAGE: &str = r#"
    mkdir -p tree/bin tree/etc tree/dev tree/var tree/run tree/locked; cp "$(command -v busybox)" tree/bin
    for name in $(busybox --list); do [ $name = busybox ] || ln -s busybox tree/bin/$name; done
    ln -s /run tree/var/run; ln -s /run/nowhere tree/etc/resolv.conf; touch tree/locked/file; chmod 555 tree/locked
    [ $(id -u) != 0 ] || mknod tree/dev/console c 5 1
    printf 'PATH=/bin\nFROM=image\nKEPT=image\nRACKEM_NODE=image\nPYTORCH_VERSION=2\n' > tree/etc/environment
    echo 'cd "/workspace" && unset OLDPWD || exit 1' > tree/etc/rc
    mksquashfs tree image.sqsh -all-root -quiet -no-progress; chmod 644 image.sqsh
    mkdir -m 777 shared tools; : > unpacked; chmod 666 unpacked
    for tool in unsquashfs umoci; do
        printf '#!/bin/sh\necho %s >> %s/unpacked\nwhile [ -e %s/slow ]; do sleep 0.1; done\nexec %s "$@"\n' \
            $tool "$PWD" "$PWD" "$(command -v $tool)" > tools/$tool; chmod 755 tools/$tool
    done"#;

fn with_image() -> Cluster {
    let cluster = Cluster::unstarted("");
    Ran::of(&mut cluster.shell(MAKE_IMAGE)).ok();
    cluster
}

/// The path of a program that runs another as Ubuntu would, where only root can use a user namespace that it makes.
fn restricted(cluster: &Cluster) -> String {
    let build = "[ -e tools/restricted ] || cc \"$FIXTURES/restricted.c\" -o tools/restricted";
    Ran::of(cluster.shell(build).env("FIXTURES", FIXTURES)).ok();
    cluster.path("tools/restricted").display().to_string()
}

/// On a [`restricted`] host. The nodes' tools note each unpacking in the file `unpacked`, and wait while the file
/// `slow` exists.
fn start(flags: &str) -> Cluster {
    let mut cluster = with_image();
    let path = format!("{}:{}", cluster.path("tools").display(), std::env::var("PATH").unwrap());
    cluster.launch_by(&[restricted(&cluster), BINARY.into()], flags, &[("PATH", Path::new(&path))]);
    cluster
}

fn inside(cluster: &Cluster, options: &str, script: &str) -> Command {
    cluster.script(&format!("run --container-image ./image.sqsh {options}"), script)
}

#[test]
#[ignore = "needs root, squashfs-tools and busybox-static"]
fn a_container_reports_its_progress() {
    let cluster = start("--trays 1");
    let mut run = inside(&cluster, "--container-readonly", "echo 5 checkpoint >> $RACKEM_PROGRESS_FILE");
    Ran::of(run.env("RACKEM_CONFIG", cluster.user("nobody"))).ok();
    assert_eq!(cluster.job(1)["goodput"]["checkpoint_step"], 5);
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<&str> = text.lines().collect();
    lines.sort_unstable();
    lines
}

fn until_no_container_is_left(cluster: &Cluster) {
    let is_empty = |name: &str| cluster.path("dev/trays/r1t01/containers").join(name).read_dir().unwrap().count() == 0;
    until("the containers are removed", || (is_empty("attempts") && is_empty("trash")).then_some(()));
}

#[test]
fn bad_options_are_refused_before_any_node_is_asked() {
    let cluster = Cluster::start("--trays 1", "");
    let many = vec!["/a"; 257].join(",");
    let cases = [
        ("--container-image Ubuntu", 2, "has a bad name"),
        ("--container-image ./a --container-mounts /a:/b,/a:b", 2, "\"/a:b\" has a target that is not an absolute"),
        ("--container-image ./a --container-name ../a", 2, "no /"),
        ("--container-image ./a --container-env A=1", 1, "takes the names of variables"),
        (&format!("--container-image ./a --container-mounts {many}"), 1, "257 entries, and the limit is 256"),
        ("--container-mounts /a", 1, "need --container-image"),
    ];
    for (options, status, message) in cases {
        cluster.rackem(&format!("submit {options} -- true")).fails(status, message);
    }
    let id =
        cluster.submit("--hold --container-image ./a --container-mounts /a:/b:ro,,/c, --container-readonly", "true");
    let shown = json!({
        "image": "./a", "mounts": ["/a:/b:ro", "/c"], "workdir": null, "name": null, "env": [],
        "mount_home": false, "remap_root": false, "readonly": true, "save": null,
    });
    assert_eq!(cluster.job(id)["container"], shown);
}

#[test]
#[ignore = "needs root, squashfs-tools and busybox-static"]
fn a_gang_runs_in_a_squashfs_image() {
    let cluster = start("--trays 2");
    let run = |options: &str, script: &str| Ran::of(&mut inside(&cluster, options, script));

    // A node's tasks share one container, and each node has its own.
    let script = "touch /seen.$LOCAL_RANK; until [ -e /seen.0 -a -e /seen.1 ]; do sleep 0.1; done
                  echo $RACKEM_NODE $FROM $KEPT $OWN $(pwd) $PWD";
    let mut gang = inside(&cluster, "-N 2 --tasks-per-node 2 --container-env KEPT", script);
    let seen = Ran::of(gang.envs(["FROM", "KEPT", "OWN"].map(|name| (name, "job")))).ok();
    let line = |node| format!("r1t0{node} image job job /workspace /workspace");
    assert_eq!(sorted(&seen), [1, 1, 2, 2].map(line));
    assert_eq!(run("-N 2", "ls /seen.* 2>/dev/null | wc -l").ok(), "0\n0\n");
    assert_eq!(cluster.read("unpacked"), "unsquashfs\n".repeat(2));

    let mounts = "--container-mounts ./shared:/var/run/a/b,tmpfs:/var/run,./tools:/t:ro --container-workdir /run/a/b";
    run(mounts, "echo mine > note; touch /t/x").fails(1, "Read-only file system");
    assert_eq!(cluster.read("shared/note"), "mine\n");
    run("--container-readonly", "touch /tmp/x && touch /x").fails(1, "/x: Read-only file system");
    run("--container-mounts ./absent:/a", "true").fails(1, "absent in the container: No such file");
    run("--container-workdir /absent", "true").fails(1, "cannot enter /absent in the container");
    cluster.rackem("run --container-image ./image.sqsh -- bash").fails(127, "the program bash is not found");
    cluster.rackem("run --container-image ./config.toml -- true").fails(1, "it is not a squashfs file");

    assert_eq!(run("", "exit 7").status, 7);
    assert_eq!(run("", "kill -USR1 $$").status, 138);
    let script = "trap 'echo stopped >> /s/log; exit' TERM; echo started > /s/log; while :; do sleep 0.1; done";
    let id = cluster.submit("--container-image ./image.sqsh --container-mounts ./shared:/s", script);
    cluster.lines("shared/log", 1);
    cluster.rackem(&format!("cancel {id}")).ok();
    cluster.reach(id, "cancelled");
    assert_eq!(cluster.read("shared/log"), "started\nstopped\n");

    // One node has the image, the other cannot get it, and neither starts a rank or takes the blame.
    fs::copy(cluster.path("image.sqsh"), cluster.path("other.sqsh")).unwrap();
    cluster.rackem("run --nodelist r1t01 --container-image other.sqsh -- true").ok();
    cluster.write("slow", "");
    let both = |image: &str| {
        let options = format!("run -N 2 --container-image {image} --container-mounts ./shared:/s");
        Ran::of(&mut cluster.script(&options, "touch /s/started"))
    };
    let id = cluster.submit("-N 2 --container-image other.sqsh --container-mounts ./shared:/s", "touch /s/started");
    cluster.lines("unpacked", 4);
    cluster.rackem(&format!("cancel {id}")).ok();
    cluster.reach(id, "cancelled");
    fs::remove_file(cluster.path("slow")).unwrap();
    both("./absent.sqsh").fails(1, "absent.sqsh: No such file");
    assert!(!cluster.path("shared/started").exists());
    both("other.sqsh").ok();
    assert_eq!(cluster.read("unpacked").lines().count(), 5);
    until_no_container_is_left(&cluster);
}

#[test]
#[ignore = "needs root, squashfs-tools and busybox-static"]
fn a_container_has_only_its_jobs_devices_and_its_users_rights() {
    let cluster = start("--trays 1");
    assert_eq!(cluster.node("r1t01")["isolation"], "enforced");
    let nobody = cluster.user("nobody");
    let run = |options: &str, script: &str| {
        Ran::of(inside(&cluster, options, script).env("RACKEM_CONFIG", &nobody).env("HOME", cluster.path("shared")))
    };

    // The neighbour leaves a device node for its channel where the container can mount it.
    let script = format!("cp -a $RACKEM_IMEX_DEVICE shared/stolen; echo > shared/ready; {}", wait_for("never"));
    cluster.submit("--gpus-per-node 1", &script);
    cluster.lines("shared/ready", 1);
    let script = r#"try() { case $( (: <> $1) 2>&1) in *"o such device"*) echo allowed;; *"not permitted"*) echo denied;; *) echo other;; esac; }
        cd $(dirname $RACKEM_IMEX_DEVICE)/..; ls . nvidia-caps-imex-channels/*
        for path in $RACKEM_IMEX_DEVICE /s/stolen nvidia1 /all/nvidia0 /all/nvidia3; do try $path; done
        grep -c "^0::.*/job-$RACKEM_JOB_ID.1-" /proc/self/cgroup; touch $RACKEM_HEARTBEAT_FILE; : <> /dev/ptmx"#;
    let options = "--gpus-per-node 2 --container-mounts shared:/s,dev/trays/r1t01/dev:/all";
    for seen in [run(options, script), Ran::of(&mut inside(&cluster, options, script))] {
        let seen = seen.ok().split_whitespace().collect::<Vec<_>>().join(" ");
        let (channel, rest) = seen.split_once(' ').unwrap();
        assert!(["2", "3"].map(|id| format!("nvidia-caps-imex-channels/channel{id}")).contains(&channel.into()));
        let devices = ".: nvidia-caps-imex-channels nvidia-uvm nvidia-uvm-tools nvidia1 nvidia2 nvidiactl";
        assert_eq!(rest, format!("{devices} allowed denied allowed denied denied 1"));
    }

    let script = "id -un; grep CapEff /proc/self/status; ls $HOME; ls /proc/self/fd; echo > /bin/new";
    let seen = run("--gpus-per-node 1", script).ok();
    assert_eq!(seen, "nobody\nCapEff:\t0000000000000000\n0\n1\n2\n3\n");
    let options = "--gpus-per-node 1 --container-remap-root --container-mount-home --container-mounts .:/all";
    let ran = run(options, "id -un; echo $HOME; rm -r /locked; touch ~/made; cat /all/dev/secrets/operator.token");
    ran.fails(1, "Permission denied");
    assert_eq!(ran.stdout, "root\n/root\n");
    assert_ne!(std::os::unix::fs::MetadataExt::uid(&cluster.path("shared/made").metadata().unwrap()), 0);

    // Although it is unpacked already.
    fs::set_permissions(cluster.path("image.sqsh"), PermissionsExt::from_mode(0o600)).unwrap();
    run("--gpus-per-node 1", "true").fails(1, "image.sqsh: Permission denied");
    until_no_container_is_left(&cluster);
}

#[test]
#[ignore = "needs root, squashfs-tools and busybox-static"]
fn a_folder_in_the_hosts_shared_memory_can_be_mounted() {
    let (cluster, staged) = (start("--trays 1"), tempfile::tempdir_in("/dev/shm").unwrap());
    fs::write(staged.path().join("data"), "staged\n").unwrap();
    let options = format!("--container-mounts {}:/staged", staged.path().display());
    assert_eq!(Ran::of(&mut inside(&cluster, &options, "cat /staged/data")).ok(), "staged\n");
}

#[test]
#[ignore = "needs root, squashfs-tools and busybox-static"]
fn an_images_working_folder_may_be_a_link_to_a_mount() {
    let cluster = start("--trays 1");
    let link = "ln -s /data tree/workspace; mksquashfs tree image.sqsh -noappend -all-root -quiet -no-progress";
    Ran::of(&mut cluster.shell(link)).ok();
    assert_eq!(Ran::of(&mut inside(&cluster, "--container-mounts shared:/data", "pwd -P")).ok(), "/data\n");
    Ran::of(&mut inside(&cluster, "", "true")).fails(1, "cannot enter /workspace in the container");
}

#[test]
#[ignore = "needs root, squashfs-tools and busybox-static"]
fn steps_enter_their_jobs_container_and_named_ones() {
    let cluster = start("--trays 2");
    let nobody = cluster.user("nobody");
    let run = |words: &str, script: &str| Ran::of(cluster.script(words, script).env("RACKEM_CONFIG", &nobody));
    let script = format!("echo $RACKEM_NODE > /mark; echo >> shared/ready; {}", wait_for("never"));
    let options = "--container-image image.sqsh --container-mounts .:/job --container-workdir /job";
    run(&format!("submit -N 2 {options}"), &script).ok();
    cluster.lines("shared/ready", 2);
    assert_eq!(sorted(&run("exec 1 --all", "echo $(cat /mark) $PWD").ok()), ["r1t01 /job", "r1t02 /job"]);
    assert!(run("exec 1 --pty --chdir /bin", "echo $PWD $(tty)").ok().starts_with("/bin /dev/pts/"));

    // Containers of one attempt share its /dev/shm and its TMPDIR, unless a mount covers that.
    let apart = |options: &str, script: &str| {
        let mut step = cluster.script(&format!("exec 1 --container-image image.sqsh {options}"), script);
        Ran::of(step.env("RACKEM_CONFIG", &nobody).env_remove("TMPDIR")).ok()
    };
    apart("", "echo a > /dev/shm/note; echo b > $TMPDIR/note");
    assert_eq!(apart("--container-readonly", "cat /dev/shm/note $TMPDIR/note"), "a\nb\n");
    assert_eq!(apart("--container-mounts tmpfs:/tmp", "echo ${TMPDIR-unset}"), "unset\n");

    // With no name, it is the step's alone, and goes with it.
    assert_eq!(run("exec 1 --container-image image.sqsh", "ls /mark 2>/dev/null; touch /mark").ok(), "");
    let containers = || cluster.path("dev/trays/r1t01/containers/attempts/1.1").read_dir().unwrap().count();
    until("the step's container is removed", || (containers() == 1).then_some(()));

    run("exec 1 --container-name n", "true").fails(1, "no container named n on this node");
    run("exec 1 --container-name n --container-image image.sqsh", "echo kept > /note").ok();
    run("exec 1 --container-name n:exec", "true").fails(1, "no container named n is running");
    let again = "exec 1 --container-name n --container-mounts shared:/s,tmpfs:/live";
    assert_eq!(run(again, "cat /note /s/ready").ok(), "kept\n\n\n");

    // The step that started it ends while a second keeps it running, and a third joins.
    let hold = |words: &str, flag: &str| {
        let script = format!("echo {flag} >> /live/log; echo >> /s/ready; until [ -e /s/{flag} ]; do sleep 0.1; done");
        Running(cluster.script(words, &script).env("RACKEM_CONFIG", &nobody).stderr(Stdio::null()).spawn().unwrap())
    };
    let mut first = hold(again, "first");
    cluster.lines("shared/ready", 3);
    let _second = hold("exec 1 --container-name n", "second");
    cluster.lines("shared/ready", 4);
    cluster.write("shared/first", "");
    assert!(first.0.wait().unwrap().success());
    let third = run("exec 1 --container-name n:exec --container-readonly", "cat /live/log");
    assert!(third.stderr.contains("--container-readonly has no effect"), "{third:?}");
    assert_eq!(third.ok(), "first\nsecond\n");

    // Only one of the nodes has it, so no task starts on either.
    run("exec 1 --all --container-name n", "touch /s/started").fails(1, "no container named n on this node");
    assert!(!cluster.path("shared/started").exists());
    assert_eq!(cluster.read("unpacked").lines().count(), 2);
    cluster.rackem("cancel 1").ok();
    until_no_container_is_left(&cluster);
}

/// A container that is made once and then started with mounts, as in MLPerf; and a head and a worker in the
/// background, whose named containers later steps enter, as in NeMo-RL.
const LAUNCHER: &str = r#"#!/bin/bash
#SBATCH --nodes=2 --output=log
set -e
nodes=($(scontrol show hostnames))
srun --ntasks=2 --container-image=./image.sqsh --container-name=bench sh -c 'hostname > /made-on'
srun -l --mpi=pmix --ntasks-per-node=2 --container-name=bench --container-mounts=$PWD/shared:/results, \
    sh -c 'echo $(cat /made-on) $RANK/$WORLD_SIZE $LOCAL_RANK $MASTER_ADDR > /results/rank$SLURM_PROCID'

common="--no-container-mount-home --container-image=$PWD/image.sqsh --container-mounts=$PWD:$PWD --container-workdir=$PWD"
serve='echo $$ > /pid; touch shared/up.$SLURMD_NODENAME; until [ -e shared/ended ]; do sleep 0.1; done'
srun $common --container-name=head -N1 -n1 -w ${nodes[0]} -o head.log sh -c "$serve; echo head is done" &
srun $common --container-name=worker --exact -N1 -n1 -w ${nodes[1]} sh -c "$serve" &
until srun --overlap -N1 -n1 -w ${nodes[1]} test -e shared/up.${nodes[0]} -a -e shared/up.${nodes[1]}; do sleep 0.1; done
srun --overlap --container-name=head --container-workdir=$PWD -N1 -n1 -w ${nodes[0]} --jobid $SLURM_JOB_ID \
    sh -c 'kill -0 $(cat /pid) && grep -c r1t02 /etc/hosts > shared/ended'
wait
"#;

#[test]
#[ignore = "needs root, squashfs-tools and busybox-static"]
fn launchers_that_were_written_for_pyxis_run() {
    let cluster = start("--trays 2");
    cluster.rackem("slurm install bin").ok();
    let slurm = |script: &str| crate::slurm::sh(&cluster, script);
    cluster.write("launcher", LAUNCHER);
    slurm("sbatch launcher").ok();
    assert_eq!(cluster.rackem("wait 1").status, 0, "{}", cluster.read("log"));
    let ranks = [0, 1, 2, 3].map(|rank| cluster.read(&format!("shared/rank{rank}"))).concat();
    assert_eq!(ranks, "r1t01 0/4 0 r1t01\nr1t01 1/4 1 r1t01\nr1t02 2/4 0 r1t01\nr1t02 3/4 1 r1t01\n");
    assert_eq!([cluster.read("head.log"), cluster.read("shared/ended")], ["head is done\n", "1\n"]);
    assert_eq!(cluster.read("unpacked").lines().count(), 2);

    // A script in a container, and a step outside any job.
    slurm("sbatch --container-image=./image.sqsh -o inside --wrap 'echo $FROM $SLURM_JOB_ID'").ok();
    cluster.reach(2, "completed");
    assert_eq!(cluster.read("inside"), "image 2\n");
    assert_eq!(slurm("srun -N2 --container-image=./image.sqsh sh -c 'echo $FROM'").ok(), "image\nimage\n");
    slurm("srun --container-image=./absent.sqsh true").fails(1, "absent.sqsh: No such file");
}

#[test]
#[ignore = "needs root, squashfs-tools and busybox-static"]
fn a_container_is_saved_with_its_changes() {
    let cluster = start("--trays 2");
    cluster.rackem("slurm install bin").ok();
    let slurm = |script: &str| crate::slurm::sh(&cluster, script);
    let change = "echo $RACKEM_NODE >/made; rm /bin/wc";
    slurm(&format!("srun -N2 --container-image=./image.sqsh --container-save=new/a.sqsh sh -c '{change}'")).ok();
    let look = "sh -c 'cat /made; echo $FROM; ls /bin/wc || echo gone'";
    assert_eq!(slurm(&format!("srun --container-image=./new/a.sqsh {look}")).ok(), "r1t01\nimage\ngone\n");
    Ran::of(&mut inside(&cluster, "--container-save b.sqsh", change)).ok();
    assert!(slurm(&format!("srun --container-image=./b.sqsh {look}")).ok().ends_with("\nimage\ngone\n"));

    let nobody = format!("RACKEM_CONFIG={}", cluster.user("nobody").display());
    slurm(&format!("{nobody} srun --container-image=./image.sqsh --container-save=shared/n.sqsh touch /mine")).ok();
    let listed = slurm("unsquashfs -l shared/n.sqsh").ok();
    let is_the_attempts_tmpdir = |path: &str| path.contains("/rackem-") && path.ends_with("/tmp");
    assert!(listed.contains("/mine\n") && !listed.lines().any(is_the_attempts_tmpdir), "{listed}");

    assert_eq!(slurm("srun --container-image=./image.sqsh --container-save=c.sqsh false").status, 1);
    assert!(!cluster.path("c.sqsh").exists());
    slurm("srun --container-image=./image.sqsh --container-save=/dev/null/d true")
        .fails(1, "cannot save the container");

    let home =
        |variable| slurm(&format!("HOME=/h {variable} srun --container-image=./image.sqsh sh -c 'echo $HOME'")).ok();
    assert_eq!(["", "ENROOT_REMAP_ROOT=y", "ENROOT_REMAP_ROOT=n"].map(home), ["/h\n", "/root\n", "/h\n"]);
}

#[test]
#[ignore = "needs root, squashfs-tools and busybox-static"]
fn a_file_that_its_owner_cannot_read_is_saved() {
    let cluster = start("--trays 1");
    let nobody = cluster.user("nobody");
    let mut save = inside(&cluster, "--container-save shared/a.sqsh", "echo kept > /etc/shadow; chmod 0 /etc/shadow");
    Ran::of(save.env("RACKEM_CONFIG", &nobody)).ok();
    let mut look = cluster.script("run --container-image shared/a.sqsh", "stat -c %a /etc/shadow; cat /etc/shadow");
    assert_eq!(Ran::of(&mut look).ok(), "0\nkept\n");
}

#[test]
#[ignore = "needs root, skopeo, umoci, docker-registry and busybox-static"]
fn a_gang_runs_in_an_image_from_a_registry() {
    let cluster = start("--trays 2");
    // The password is `secret`.
    cluster.write("passwords", "reader:$2b$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW\n");
    let settings = "version: 0.1\nstorage: {filesystem: {rootdirectory: registry}}\nhttp: {addr: '127.0.0.1:0'}\n\
                    auth: {htpasswd: {realm: test, path: passwords}}\n";
    cluster.write("registry.yml", settings);
    let (mut serve, log) = (Command::new("docker-registry"), fs::File::create(cluster.path("registry.log")).unwrap());
    serve.args(["serve", "registry.yml"]).current_dir(cluster.path("")).stdout(log.try_clone().unwrap()).stderr(log);
    let server = Running(serve.spawn().unwrap());
    let registry = until("the registry listens", || {
        Some(cluster.read("registry.log").split_once("listening on ")?.1.split_once('"')?.0.to_owned())
    });
    let push = |version: u32| {
        let script = format!(
            "rm -rf oci; umoci init --layout oci; umoci new --image oci:x; tar -C tree -cf layer.tar .
            umoci raw add-layer --image oci:x layer.tar
            umoci config --image oci:x --config.env PATH=/bin --config.env VERSION={version} --config.workingdir /app
            skopeo copy -q --dest-tls-verify=false --dest-creds reader:secret --format v2s2 --digestfile digest \
                oci:oci:x docker://{registry}/team/tiny:v1"
        );
        Ran::of(&mut cluster.shell(&script)).ok();
        cluster.read("digest")
    };
    let nobody = cluster.user("nobody");
    let run = |options: &str, image: &str| {
        let mut run =
            cluster.script(&format!("run {options} --container-image {registry}{image}"), "echo $VERSION $PWD");
        Ran::of(run.env("RACKEM_CONFIG", &nobody).env("ENROOT_CONFIG_PATH", cluster.path("shared")))
    };

    let first = push(1);
    run("", "#team/tiny:v1").fails(1, "unauthorized");
    cluster.write("shared/.credentials", "machine 127.0.0.1 login reader password secret\r\n");
    assert_eq!(run("-N 2 --tasks-per-node 2", "#team/tiny:v1").ok(), "1 /app\n".repeat(4));
    assert_eq!(run("-N 2", "/team/tiny:v1").ok(), "1 /app\n".repeat(2));
    assert_eq!(cluster.read("unpacked"), "umoci\n".repeat(2));
    let missing = run("-N 2", "#team/tiny:v2");
    missing.fails(1, "manifest unknown");
    assert_eq!(missing.stdout, "");

    push(2);
    assert_eq!(run("", "#team/tiny:v1").ok(), "2 /app\n");
    drop(server);
    assert_eq!(run("", &format!("#team/tiny@{first}")).ok(), "1 /app\n");
    assert_eq!(cluster.node("r1t01")["state"], "ready");
}
