//! Output: streamed, kept, appended, and followed through failures.

use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::Signal;

use crate::harness::*;

#[test]
fn run_streams_both_outputs_and_passes_arguments_untouched() {
    let cluster = Cluster::start("--trays 2", "");
    let ran = Ran::of(&mut cluster.script("run", "printf 'no newline'; echo trouble > /dev/stderr; exit 3"));
    assert_eq!((ran.status, ran.stdout.as_str()), (3, "no newline"));
    assert!(ran.stderr.contains("trouble\n"));
    assert_eq!(Ran::of(cluster.command("run -- printf %s|").args(["$HOME; *", "", "a\nb"])).ok(), "$HOME; *||a\nb|");

    let mut lines: Vec<_> = Ran::of(&mut cluster.script("run -N 2 --label", "printf r; sleep 0.1; printf $RANK"))
        .ok()
        .lines()
        .map(String::from)
        .collect();
    lines.sort();
    assert_eq!(lines, ["0: r0", "1: r1"]);
}

#[test]
fn interrupting_run_or_closing_its_pipe_cancels_the_job() {
    let cluster = Cluster::start("--trays 1", "");
    let mut run = Running(cluster.script("run", &wait_for("never")).stderr(Stdio::null()).spawn().unwrap());
    until("the job exists", || (cluster.rackem("job 1").status == 0).then_some(()));
    cluster.reach(1, "running");
    signal(run.0.id(), Signal::INT);
    assert_eq!(run.0.wait().unwrap().code(), Some(143));
    assert_eq!(cluster.job(1)["state"], "cancelled");

    let mut run = cluster
        .script("run", "while echo y; do sleep 0.1; done")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    run.stdout.take().unwrap().read_exact(&mut [0; 2]).unwrap();
    Ran::from(run.wait_with_output().unwrap()).fails(141, "job 2 was cancelled: its output was closed");
    cluster.reach(2, "cancelled");

    // Nobody reads this one's output, and it must still hear the interrupt. Under nohup, a hangup is ignored.
    let mut nohup = std::process::Command::new("sh");
    let script = format!("head -c 9000000 /dev/zero; echo > full; {}", wait_for("never"));
    nohup.args(["-c", r#"trap "" HUP; exec "$0" run -- sh -c "$1""#, BINARY, &script]).current_dir(cluster.path(""));
    nohup.env("RACKEM_CONFIG", cluster.path("dev/client.toml")).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut run = Running(nohup.spawn().unwrap());
    cluster.lines("full", 1);
    let status = std::fs::read_to_string(format!("/proc/{}/status", run.0.id())).unwrap();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:")).unwrap();
    assert_eq!(u64::from_str_radix(ignored.trim(), 16).unwrap() & 1, 1);
    signal(run.0.id(), Signal::INT);
    cluster.reach(3, "cancelled");
    run.0.stdout = None;
}

#[test]
fn run_and_exec_tell_of_an_outage() {
    let cluster = Cluster::start("--trays 1", "");
    let start = |words: &str, name: &str| {
        let mut command = cluster.script(words, &format!("echo up >&2; {}", wait_for("never")));
        let said = std::fs::File::create(cluster.path(name)).unwrap();
        let started = Running(command.env("RACKEM_RETRY_FOR", "2s").stderr(said).spawn().unwrap());
        until("it runs", || cluster.read(name).contains("up\n").then_some(()));
        started
    };
    let (mut run, exec) = (start("run", "run.log"), start("exec 1", "exec.log"));
    cluster.kill("c1");
    for name in ["run.log", "exec.log"] {
        until(name, || cluster.read(name).contains("waiting for the controllers").then_some(()));
    }
    signal(exec.0.id(), Signal::KILL);
    signal(run.0.id(), Signal::TERM);
    assert_eq!(run.0.wait().unwrap().code(), Some(3));
    assert!(cluster.read("run.log").ends_with("run `rackem cancel 1`\n"), "{}", cluster.read("run.log"));
}

#[test]
fn logs_are_by_rank_and_by_attempt_wherever_they_are_kept() {
    let cluster = Cluster::start("--trays 2", "");
    for options in ["", "--name a/b --output %x-%j.%t.log"] {
        let id = cluster.submit(&format!("-N 2 {options}"), "echo out $RACKEM_ATTEMPT $RANK; echo err >&2");
        cluster.reach(id, "completed");
        cluster.rackem(&format!("requeue {id}")).ok();
        cluster.reach_attempt(id, 2, "completed");
        let logs = |flags: &str| cluster.rackem(&format!("logs {id} {flags}")).ok().replace("\nerr\n", ";");
        assert_eq!(logs(""), "out 1 0;out 1 1;out 2 0;out 2 1;");
        assert_eq!(logs("--rank 1 -f"), "out 1 1;out 2 1;");
        assert_eq!(logs("--attempt 1 --rank 0"), "out 1 0;");
        cluster.rackem(&format!("logs {id} --rank 2")).fails(1, "has ranks 0 to 1");
        cluster.rackem(&format!("logs {id} --attempt 3")).fails(1, "has no attempt 3");
    }
    assert_eq!(cluster.read("a_b-2.1.log"), "out 1 1\nerr\nout 2 1\nerr\n");
    assert_eq!(
        Ran::of(&mut cluster.script("run -N 2 --tasks-per-node 2 --output shared", "echo x")).ok(),
        "x\n".repeat(4)
    );

    assert_eq!(Ran::of(&mut cluster.script("run -N 2 --output /dev/stdout", "echo x")).ok(), "x\nx\n");
    assert_eq!(Ran::of(&mut cluster.script("run --output /dev/null", "echo x")).ok(), "");

    cluster.kill("r1t02");
    let partial = cluster.rackem("logs 1 --attempt 1");
    assert!(partial.stdout == "out 1 0\nerr\n" && partial.stderr.contains("r1t02 is not answering"), "{partial:?}");
}

#[test]
fn a_shared_file_has_what_other_nodes_print_in_their_grace() {
    let cluster = Cluster::start("--trays 2", "grace = '1m'");
    let lingers = format!("trap '' TERM; echo > ready; {}; echo last", wait_for("go"));
    let script = format!("if [ $RANK = 1 ]; then {lingers}; else {}; echo first; exit 3; fi", wait_for("ready"));
    let printed = std::fs::File::create(cluster.path("printed")).unwrap();
    let mut run = cluster.script("run -N 2 --output shared", &script);
    let mut run = Running(run.stdout(printed).stderr(Stdio::null()).spawn().unwrap());
    cluster.lines("printed", 1);
    let is_free = |name: &&str| cluster.node(name)["jobs"].as_array().unwrap().is_empty();
    until("the first node has stopped", || ["r1t01", "r1t02"].into_iter().find(is_free));
    cluster.write("go", "");
    assert_eq!(run.0.wait().unwrap().code(), Some(3));
    assert_eq!(cluster.read("printed"), "first\nlast\n");
    assert_eq!(cluster.rackem("logs 1").ok(), "first\nlast\n");

    Ran::of(&mut cluster.script("run --output shared", "echo another job")).ok();
    let later = cluster.rackem("logs 1");
    assert!(later.stdout == "first\n" && later.stderr.contains("last output may be missing"), "{later:?}");
}

#[test]
fn following_loses_and_repeats_nothing_across_a_failover_and_a_restart() {
    let cluster = Cluster::start("--controllers 3 --trays 1", "");
    let script = format!("seq 1 3; {}; seq 4 6; {}; seq 7 90000", wait_for("one"), wait_for("two"));
    let printed = std::fs::File::create(cluster.path("printed")).unwrap();
    let mut run = Running(cluster.script("run", &script).stdout(printed).spawn().unwrap());
    cluster.lines("printed", 3);
    cluster.kill(&cluster.leader());
    cluster.write("one", "");
    cluster.lines("printed", 6);
    cluster.restart("r1t01");
    cluster.write("two", "");
    assert!(run.0.wait().unwrap().success());
    assert!(cluster.read("printed").lines().eq((1..=90_000).map(|n| n.to_string())));
}

#[test]
fn a_chatty_job_keeps_only_its_last_output_and_old_output_expires() {
    let cluster = Cluster::start("--trays 1", "");
    let settings = cluster.read("dev/nodes/r1t01/node.toml");
    let restart_with = |line: &str| {
        cluster.write("dev/nodes/r1t01/node.toml", &format!("{line}\n{settings}"));
        cluster.restart("r1t01");
    };
    restart_with("output_limit = '1M'");
    let id = cluster.submit("", "head -c 5242880 /dev/zero; echo end");
    let attempt = &cluster.reach(id, "completed")["attempt"];
    let logs = cluster.rackem(&format!("logs {id} --attempt {attempt}"));
    assert!(logs.stdout.len() == (1 << 20) + 4 && logs.stdout.ends_with("end\n"));
    assert!(logs.stderr.contains("4194304 bytes of rank 0's output were over the node's limit"));

    restart_with("output_retention = '1s'");
    until("the output has expired", || {
        cluster.rackem(&format!("logs {id}")).stderr.contains("has expired").then_some(())
    });
}

fn disk_use(path: &Path) -> u64 {
    let inside = path.read_dir().into_iter().flatten().flatten().map(|entry| disk_use(&entry.path()));
    path.metadata().map_or(0, |found| found.blocks() * 512) + inside.sum::<u64>()
}

#[test]
fn a_nodes_output_stays_within_its_total_and_the_chatty_pay_for_it() {
    let cluster = Cluster::start("--trays 1", "");
    let (settings, output) = ("dev/nodes/r1t01/node.toml", cluster.path("dev/nodes/r1t01/output"));
    cluster.write(settings, &format!("output_total = '8M'\n{}", cluster.read(settings)));
    cluster.restart("r1t01");
    cluster.reach(cluster.submit("", "seq 1000"), "completed");

    // Half of the node has a quarter of the total, for all of its tasks together.
    let script = format!("head -c $((RANK * 6))M /dev/zero; echo end; echo >> written; {}", wait_for("go"));
    let running = cluster.submit("--gpus-per-node 2 --tasks-per-node 3", &script);
    cluster.lines("written", 3);
    let logs = until("all is stored", || {
        Some(cluster.rackem(&format!("logs {running}"))).filter(|logs| logs.stdout.matches("end").count() == 3)
    });
    assert!((1 << 20..=2 << 20).contains(&logs.stdout.len()), "{}", logs.stdout.len());
    let told = [0, 1, 2].map(|rank| logs.stderr.contains(&format!("rank {rank}'s output were over the node's limit")));
    assert_eq!(told, [false, true, true]);
    cluster.write("go", "");

    for _ in 0..3 {
        cluster.reach(cluster.submit("", "head -c 3M /dev/zero; echo end"), "completed");
    }
    until("what has ended takes half of the total", || (disk_use(&output) <= 4 << 20).then_some(()));
    let (quiet, chatty) = (cluster.rackem("logs 1"), cluster.rackem("logs 3"));
    assert_eq!((quiet.stdout.lines().count(), quiet.stderr.as_str()), (1_000, ""));
    assert!(chatty.stdout.ends_with("end\n") && chatty.stderr.contains("over the node's limit"), "{}", chatty.stderr);
}

#[test]
fn output_that_was_cut_short_says_so() {
    let cluster = Cluster::start("--trays 1", "");
    assert_eq!(Ran::of(&mut cluster.script("run --output log", "seq 9")).stderr.matches("missing").count(), 0);
    cluster.write("log", "1\n");
    cluster.rackem("logs 1").fails(0, "has been truncated");
    cluster.write("log", "an earlier job's line\n");
    let ran = Ran::of(&mut cluster.script("run --output log", "echo new > log"));
    assert!(ran.stdout == "new\n" && ran.stderr.contains("has been truncated"), "{ran:?}");

    // What the pipe held dies with the supervisor.
    let id = cluster.submit("--no-requeue", &format!("echo $PPID; {}", wait_for("never")));
    let supervisor = until("it has printed", || cluster.rackem(&format!("logs {id}")).stdout.trim().parse().ok());
    signal(supervisor, Signal::KILL);
    cluster.reach(id, "failed");
    cluster.rackem(&format!("logs {id}")).fails(0, "did not record where the output ends");
}

/// A file system of 8 MiB.
struct SmallDisk(PathBuf);

impl SmallDisk {
    fn mount(path: PathBuf) -> SmallDisk {
        std::fs::create_dir_all(&path).unwrap();
        Ran::of(Command::new("mount").args(["-t", "tmpfs", "-o", "size=8m", "tmpfs"]).arg(&path)).ok();
        SmallDisk(path)
    }

    fn fill(&self) {
        let mut file = std::fs::File::create(self.0.join("filling")).unwrap();
        while file.write_all(&[0; 4_096]).is_ok() {}
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("-l").arg(&self.0).status();
    }
}

#[test]
#[ignore = "needs root"]
fn output_does_not_fill_a_small_disk_and_a_full_one_is_told_of() {
    let cluster = Cluster::start("--trays 1", "");
    let disk = SmallDisk::mount(cluster.path("dev/nodes/r1t01/output"));
    for id in 1..=3 {
        assert_eq!(cluster.reach(cluster.submit("", "seq 3000000"), "completed")["attempt"], 1);
        let logs = cluster.rackem(&format!("logs {id}"));
        assert!(logs.stdout.ends_with("\n3000000\n") && !logs.stdout.contains('\0'));
        assert!(logs.stderr.contains("over the node's limit"), "{}", logs.stderr);
    }
    until("old output is pruned", || (disk_use(&disk.0) <= 1 << 20).then_some(()));

    // Other files take the last block, so not even a word about the loss could be added.
    let id = cluster.submit("", &format!("{}; seq 1000; {}", wait_for("print"), wait_for("end")));
    cluster.reach(id, "running");
    disk.fill();
    cluster.write("print", "");
    let notice = "did not take 3893 bytes of output";
    until("a reader is told", || cluster.rackem(&format!("logs {id}")).stderr.contains(notice).then_some(()));
    cluster.write("end", "");
    cluster.reach(id, "completed");
    cluster.restart("r1t01");
    until("a later one is too", || cluster.rackem(&format!("logs {id}")).stderr.contains(notice).then_some(()));
}

#[test]
#[ignore = "needs root"]
fn a_named_file_on_a_full_disk_is_told_of() {
    let cluster = Cluster::start("--trays 1", "");
    let disk = SmallDisk::mount(cluster.path("small"));
    let notice = "output may be missing from";
    Ran::of(&mut cluster.script("run --output small/job", "seq 3000000; true")).fails(0, notice);
    cluster.rackem("logs 1").fails(0, notice);
    let id = cluster.submit("", &wait_for("never"));
    cluster.reach(id, "running");
    Ran::of(&mut cluster.script(&format!("exec {id} --output small/step"), "seq 9; true")).fails(0, notice);
    cluster.rackem(&format!("cancel {id}")).ok();

    // A spent quota shows only in a write that is refused. So does a disk with no inode left.
    std::fs::remove_file(disk.0.join("job")).unwrap();
    std::fs::set_permissions(&disk.0, PermissionsExt::from_mode(0o777)).unwrap();
    let nobody = cluster.user("nobody");
    let run = || Ran::of(cluster.script("run --output small/log", "echo x").env("RACKEM_CONFIG", &nobody));
    assert!(!run().stderr.contains(notice));
    Ran::of(Command::new("mount").args(["-o", "remount,nr_inodes=3"]).arg(&disk.0)).ok();
    run().fails(0, notice);
}
