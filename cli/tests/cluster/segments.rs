//! Segments that restart alone.

use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;

use rackem_client::Submission;
use rackem_proto::api::{OpenMode, Restart};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

pub const QUICK: &str = "node_timeout = '4s', lost_timeout = '2s', grace = '1s'";
/// Each task notes its start, for [`starts`].
pub const NOTE: &str =
    "echo $RACKEM_NODE_RANK $RACKEM_SEGMENT_ATTEMPT $$ $RACKEM_NODE $RACKEM_ATTEMPT $RACKEM_MEMBERS_FILE >> starts";

#[derive(Debug, Clone, PartialEq)]
pub struct Start {
    pub rank: u32,
    pub segment_attempt: u32,
    pub pid: u32,
    pub node: String,
    pub attempt: u32,
    pub members_file: String,
}

impl Start {
    pub fn members(&self) -> Value {
        serde_json::from_slice(&std::fs::read(&self.members_file).unwrap()).unwrap()
    }

    /// Waits until its members file has the nodes of these tasks.
    #[track_caller]
    pub fn learns_of(&self, tasks: &[&Start]) {
        let names = Vec::from_iter(tasks.iter().map(|task| task.node.as_str()));
        until(&format!("rank {} learns of {names:?}", self.rank), || {
            let members = self.members();
            members["nodes"].as_array().unwrap().iter().map(|node| &node["name"]).eq(&names).then_some(())
        });
    }
}

/// The `count` starts that follow the first `earlier`, by rank.
#[track_caller]
pub fn starts(cluster: &Cluster, earlier: usize, count: usize) -> Vec<Start> {
    let parse = |line: &str| {
        let words = Vec::from_iter(line.split(' '));
        let number = |place: usize| words[place].parse().unwrap();
        Start {
            rank: number(0),
            segment_attempt: number(1),
            pid: number(2),
            node: words[3].into(),
            attempt: number(4),
            members_file: words.get(5).copied().unwrap_or_default().into(),
        }
    };
    let mut found =
        Vec::from_iter(cluster.lines("starts", earlier + count).lines().skip(earlier).take(count).map(parse));
    found.sort_by_key(|start| start.rank);
    found
}

/// Notes the start, runs `more`, and waits for the file `go`.
pub fn noting(more: &str) -> String {
    format!("{NOTE}\n{more}\n{}", wait_for("go"))
}

/// Lets the job complete, and checks how many tasks it has started in all.
#[track_caller]
pub fn finish(cluster: &Cluster, id: u64, count: usize) {
    cluster.write("go", "");
    cluster.reach(id, "completed");
    assert_eq!(cluster.read("starts").lines().count(), count, "{}", cluster.read("starts"));
}

fn two_segments(options: &str, more: &str) -> (Cluster, u64, Vec<Start>) {
    let cluster = Cluster::start("--racks 2 --trays 3", QUICK);
    let id = cluster.submit(&format!("-N 4 --segment 2 --restart segment {options}"), &noting(more));
    cluster.reach(id, "running");
    let first = starts(&cluster, 0, 4);
    (cluster, id, first)
}

/// Waits for the second segment to start again, checks that the first runs on, and gives the new tasks.
#[track_caller]
fn second_restarts(cluster: &Cluster, first: &[Start]) -> Vec<Start> {
    let again = starts(cluster, 4, 2);
    let places = Vec::from_iter(again.iter().map(|start| (start.rank, start.segment_attempt, start.attempt)));
    assert_eq!(places, [(2, 2, 1), (3, 2, 1)]);
    assert!(first[..2].iter().all(|start| is_running(start.pid)) && !is_running(first[2].pid));
    first[0].learns_of(&[&first[0], &first[1], &again[0], &again[1]]);
    again
}

#[test]
fn a_fatal_xid_restarts_only_its_segment() {
    let segment = "echo $RACKEM_SEGMENT.$RACKEM_SEGMENT_ATTEMPT $RACKEM_SEGMENT_ADDR:$RACKEM_SEGMENT_PORT \
                   $RACKEM_SEGMENT_RANK/$RACKEM_SEGMENT_NODES ${PMI_SIZE-alone}";
    let (cluster, id, first) = two_segments("--output out", segment);
    cluster.rackem(&format!("dev fault {} xid 79", first[3].node)).ok();
    let again = second_restarts(&cluster, &first);

    let nodes = cluster.rackem(&format!("exec {id} -- printenv RACKEM_NODE")).ok();
    assert_eq!(nodes, format!("{}\n", first[0].node));
    let moved = cluster.rackem(&format!("exec {id} --node {} -- printenv RACKEM_NODE_RANK", again[1].node)).ok();
    assert_eq!(moved, "3\n");
    finish(&cluster, id, 6);

    let out = cluster.read("out");
    let mut lines = Vec::from_iter(out.lines().map(|line| Vec::from_iter(line.split(' '))));
    lines.sort();
    assert_eq!(Vec::from_iter(lines.iter().map(|words| words[0])), ["0.1", "0.1", "1.1", "1.1", "1.2", "1.2"]);
    for pair in lines.chunks(2) {
        assert!(pair[0][1] == pair[1][1] && !pair[0][1].ends_with(':'), "{out}");
        assert_eq!([&pair[0][2..], &pair[1][2..]], [["0/2", "alone"], ["1/2", "alone"]]);
    }
    assert_ne!(lines[0][1], lines[2][1]);
}

#[test]
fn a_killed_tray_restarts_only_its_segment_and_a_new_daemon_keeps_the_members_file() {
    let (cluster, id, first) = two_segments("", "");
    let mode = std::fs::metadata(&first[0].members_file).unwrap().permissions().mode();
    assert_eq!(mode & 0o222, 0);
    let generation = first[0].members()["generation"].as_u64().unwrap();
    cluster.restart(&first[0].node);
    cluster.rackem(&format!("dev kill {} --power-off", first[3].node)).ok();
    assert_ne!(second_restarts(&cluster, &first)[1].node, first[3].node);
    assert!(first[0].members()["generation"].as_u64().unwrap() > generation);
    finish(&cluster, id, 6);
}

#[test]
fn a_tray_that_is_cut_off_is_frozen_before_its_rank_runs_elsewhere() {
    let writer =
        "while [ $RANK = 3 -a ! -e go -a -e config.toml ]; do echo $RACKEM_SEGMENT_ATTEMPT >> writes; sleep 0.1; done";
    let (cluster, id, first) = two_segments("", writer);
    let daemon = cluster.pid(&first[3].node);
    signal(daemon, Signal::STOP);
    second_restarts(&cluster, &first);
    until("the new task writes", || (cluster.read("writes").matches('2').count() >= 5).then_some(()));
    assert!(is_running(first[3].pid));
    signal(daemon, Signal::CONT);
    until("the old task is killed", || (!is_running(first[3].pid)).then_some(()));
    assert!(cluster.read("writes").lines().is_sorted(), "{}", cluster.read("writes"));
    finish(&cluster, id, 6);
}

#[test]
fn a_restart_goes_on_under_a_new_leader() {
    // The segment is stopping for as long as the test likes.
    let cluster = Cluster::start("--racks 2 --trays 3 --controllers 3", "grace = '2m'");
    let linger = format!("trap 'echo >> stopping; {}; exit' TERM", wait_for("leave"));
    let id = cluster.submit("-N 4 --segment 2 --restart segment", &format!("{linger}\n{}", noting("")));
    cluster.reach(id, "running");
    let first = starts(&cluster, 0, 4);
    cluster.rackem(&format!("dev fault {} xid 79", first[3].node)).ok();
    cluster.lines("stopping", 1);
    cluster.kill(&cluster.leader());
    cluster.write("leave", "");
    second_restarts(&cluster, &first);
    finish(&cluster, id, 6);
}

#[test]
fn the_rendezvous_leads_to_the_new_first_node() {
    let cluster = Cluster::start("--trays 3", QUICK);
    let note = "echo $MASTER_ADDR:$MASTER_PORT $RACKEM_RENDEZVOUS > addresses.$RANK.$RACKEM_SEGMENT_ATTEMPT";
    let id = cluster.submit("-N 2 --restart node", &noting(note));
    let address = |task: &str, place: usize| {
        cluster.lines(&format!("addresses.{task}"), 1).split_whitespace().nth(place).unwrap().to_owned()
    };
    let call = || {
        let mut caller = std::net::TcpStream::connect(address("1.1", 1)).unwrap();
        caller.set_read_timeout(Some(std::time::Duration::from_secs(120))).unwrap();
        caller.write_all(b"?").unwrap();
        caller
    };
    // The test serves in the place of the first node's task.
    let answer = |task: &str| {
        let server = std::net::TcpListener::bind(address(task, 0)).unwrap();
        server.set_nonblocking(true).unwrap();
        let (mut served, _) = until("the call arrives", || server.accept().ok());
        served.read_exact(&mut [0]).unwrap();
        served.write_all(task.as_bytes()).unwrap();
        served
    };
    let (mut early, mut heard) = (call(), [0; 3]);
    let _never_closed = answer("0.1");
    early.read_exact(&mut heard).unwrap();
    assert_eq!(&heard, b"0.1");
    cluster.reach(id, "running");
    let first = starts(&cluster, 0, 2);
    let step = |node: &str| cluster.rackem(&format!("exec {id} --node {node} -- printenv RACKEM_NODE")).ok();
    assert_eq!(step(&first[1].node).trim(), first[1].node);

    cluster.rackem(&format!("dev kill {} --power-off", first[0].node)).ok();
    let mut waiting = call();
    assert_eq!(early.read(&mut heard).unwrap(), 0);
    answer("0.2");
    waiting.read_exact(&mut heard).unwrap();
    assert_eq!(&heard, b"0.2");
    assert!(is_running(first[1].pid));
    starts(&cluster, 2, 1);
    // The new first node numbers the steps, and the other remembers the old one's.
    assert_eq!(step(&first[1].node).trim(), first[1].node);
    finish(&cluster, id, 3);
}

#[test]
fn a_used_spare_is_refilled() {
    let cluster = Cluster::start("--trays 4", QUICK);
    let id = cluster.submit("-N 2 --segment 2 --spares 1 --restart node", &noting(""));
    let spare = cluster.reach(id, "running")["spares"][0]["name"].clone();
    let first = starts(&cluster, 0, 2);
    cluster.rackem(&format!("dev kill {} --power-off", first[1].node)).ok();
    let again = starts(&cluster, 2, 1).remove(0);
    assert_eq!((again.rank, json!(again.node)), (1, spare.clone()));
    let next = until("the spare is refilled", || {
        Some(cluster.job(id)["spares"][0]["name"].clone()).filter(|name| name.is_string() && *name != spare)
    });
    assert!(first.iter().all(|start| next != start.node) && is_running(first[0].pid));
    finish(&cluster, id, 3);
}

#[test]
fn spares_run_the_command_on_request() {
    let cluster = Cluster::start("--trays 4", QUICK);
    let note = "echo $RANK/$WORLD_SIZE ${RACKEM_SPARE-no} $PET_RDZV_BACKEND >> spares";
    let id = cluster.submit("-N 2 --segment 2 --spares 1 --run-on-spares", &noting(note));
    let seen = cluster.lines("spares", 3);
    let mut seen = Vec::from_iter(seen.lines());
    seen.sort_unstable();
    assert_eq!(seen, ["0/3 no c10d", "1/3 no c10d", "2/3 1 c10d"]);
    cluster.reach(id, "running");
    let first = starts(&cluster, 0, 3);
    cluster.rackem(&format!("dev fault {} xid 79", first[1].node)).ok();
    assert_eq!(starts(&cluster, 3, 1)[0].rank, 1);
    assert!(is_running(first[0].pid) && is_running(first[2].pid));
    finish(&cluster, id, 4);
}

#[test]
fn exit_statuses_decide_what_starts_again() {
    let cluster = Cluster::start("--trays 2", QUICK);
    let exits = |status: u32| {
        let once = format!(
            "[ $RANK.$RACKEM_ATTEMPT.$RACKEM_SEGMENT_ATTEMPT != 1.1.1 ] || {{ {}; exit {status}; }}",
            wait_for("crash")
        );
        noting(&once)
    };
    let id = cluster.submit("-N 2 --restart node --requeue-on-exit 3,10-12", &exits(11));
    cluster.reach(id, "running");
    let first = starts(&cluster, 0, 2);
    cluster.write("crash", "");
    let again = starts(&cluster, 2, 1).remove(0);
    assert_eq!((again.rank, again.segment_attempt, again.attempt), (1, 2, 1));
    assert!(is_running(first[0].pid));
    finish(&cluster, id, 3);

    for (options, status, state, attempt) in [
        ("--requeue-on-exit 3", 3, "completed", 2),
        ("--requeue-on-exit 3", 4, "failed", 1),
        ("--requeue-on-exit 3 --restart node", 4, "failed", 1),
        ("--requeue-on failure --no-requeue-on-exit 5", 5, "failed", 1),
        ("--requeue-on failure --no-requeue-on-exit 5 --restart node", 5, "failed", 1),
    ] {
        let id = cluster.submit(&format!("-N 2 {options}"), &exits(status));
        assert_eq!(cluster.reach(id, state)["attempt"], attempt, "{options}");
    }
}

#[test]
fn a_node_that_starts_again_does_not_truncate_the_output() {
    let cluster = Cluster::start("--trays 3", QUICK);
    cluster.write("out", "an earlier job's\n");
    let script = format!("echo start $RACKEM_SEGMENT_ATTEMPT\n{}", noting(""));
    let mut job = Submission::new(["sh", "-c", &script]).nodes(2).restart(Restart::Node);
    (job.spec.output, job.spec.open_mode) = ("out".into(), OpenMode::Truncate.into());
    let job = job.working_dir(cluster.path("")).unwrap();
    let id = block_on(async { cluster.client().submit(job).await }).unwrap().job_id;
    cluster.reach(id, "running");
    cluster.rackem(&format!("dev fault {} xid 79", starts(&cluster, 0, 2)[1].node)).ok();
    starts(&cluster, 2, 1);
    finish(&cluster, id, 3);
    assert_eq!(cluster.read("out"), "start 1\nstart 1\nstart 2\n");
}

#[test]
fn a_first_node_that_starts_again_repeats_no_step_and_no_shared_output() {
    let cluster = Cluster::start("--trays 3", "grace = '2m'");
    let linger = format!("[ $RANK = 0 ] || trap '{}; echo late; exit' TERM", wait_for("leave"));
    let script = format!("exec 2>/dev/null; {linger}\necho $RANK.$RACKEM_SEGMENT_ATTEMPT\n{}", noting(""));
    let id = cluster.submit("-N 2 --restart node --output out", &script);
    cluster.reach(id, "running");
    let first = starts(&cluster, 0, 2);
    let step = format!("echo $$ >> stepped; [ $(wc -l < stepped) != 1 ] || {}", wait_for("never"));
    let mut exec = cluster.script(&format!("exec {id} --node {}", first[1].node), &step);
    let mut exec = Running(exec.stderr(std::fs::File::create(cluster.path("err")).unwrap()).spawn().unwrap());
    let task: u32 = cluster.lines("stepped", 1).trim().parse().unwrap();
    cluster.rackem(&format!("node drain {} --now", first[0].node)).ok();
    let again = starts(&cluster, 2, 1).remove(0);

    // The step's caller asks again, and the new first node has no record of it.
    cluster.restart("c1");
    let status = until("exec ends", || exec.0.try_wait().unwrap());
    assert_eq!((status.code(), cluster.read("stepped")), (Some(1), format!("{task}\n")));
    until("the step's task is stopped", || (!is_running(task)).then_some(()));
    assert!(cluster.read("err").contains("the job's first node has restarted"), "{}", cluster.read("err"));

    cluster.rackem(&format!("cancel {id}")).ok();
    until("the first node has stopped", || (cluster.node(&again.node)["jobs"] == json!([])).then_some(()));
    cluster.write("leave", "");
    cluster.reach(id, "cancelled");
    let logs = cluster.rackem(&format!("logs {id}"));
    logs.fails(0, "what other nodes wrote while the first one was restarting is only in the output file");
    let mut lines = Vec::from_iter(logs.stdout.lines());
    lines.sort_unstable();
    assert_eq!(lines, ["0.1", "0.2", "1.1", "late"]);
}

#[test]
fn a_new_leader_stops_a_former_first_nodes_step_that_has_no_caller() {
    let cluster = Cluster::start("--trays 3", QUICK);
    let id = cluster.submit("-N 2 --restart node", &noting(""));
    cluster.reach(id, "running");
    let first = starts(&cluster, 0, 2);
    let step = format!("echo $$ >> stepped; {}", wait_for("never"));
    let exec = Running(cluster.script(&format!("exec {id} --node {}", first[1].node), &step).spawn().unwrap());
    let task: u32 = cluster.lines("stepped", 1).trim().parse().unwrap();
    cluster.rackem(&format!("node drain {} --now", first[0].node)).ok();
    starts(&cluster, 2, 1);
    assert!(is_running(task));

    signal(exec.0.id(), Signal::STOP);
    cluster.restart("c1");
    until("the step's task is stopped", || (!is_running(task)).then_some(()));
    signal(exec.0.id(), Signal::CONT);
    assert!(is_running(first[1].pid));
}

#[test]
fn without_the_first_node_exec_says_that_it_waits_and_logs_reads_a_shared_file_elsewhere() {
    let cluster = Cluster::start("--trays 3", "node_timeout = '8s', lost_timeout = '2s', grace = '1s'");
    let options = "-N 2 --spares 1 --run-on-spares --output sp-%j.log";
    let id = cluster.submit(options, &format!("echo $RANK\n{}", noting("")));
    cluster.reach(id, "running");
    let first = starts(&cluster, 0, 3).remove(0).node;
    cluster.kill(&first);
    let errors = std::fs::File::create(cluster.path("err")).unwrap();
    let _exec = Running(cluster.command(&format!("exec {id} -n -- true")).stderr(errors).spawn().unwrap());
    let waits = format!("the step waits: {first}, which starts the job's steps, is not answering");
    until("exec says that it waits", || cluster.read("err").contains(&waits).then_some(()));

    let logs = cluster.rackem(&format!("logs {id}"));
    logs.fails(0, &format!("sp-{id}.log is read on r1t"));
    let mut lines = Vec::from_iter(logs.stdout.lines());
    lines.sort_unstable();
    assert_eq!(lines, ["0", "1", "2"]);
    cluster.rackem(&format!("logs {id} --rank 0")).fails(1, &format!("/sp-{id}.log"));
}

#[test]
fn following_a_shared_file_through_the_loss_of_the_first_node_prints_it_once() {
    let cluster = Cluster::start("--trays 2", "node_timeout = '4s', lost_timeout = '2s', grace = '1s'");
    let id = cluster.submit("-N 2 --no-requeue --output shared.log", &format!("echo $RANK\n{}", noting("")));
    cluster.reach(id, "running");
    cluster.kill(&starts(&cluster, 0, 2).remove(0).node);
    let logs = cluster.rackem(&format!("logs -f {id}"));
    let mut lines = Vec::from_iter(logs.stdout.lines().filter(|line| line.parse::<u32>().is_ok()));
    lines.sort_unstable();
    assert_eq!(lines, ["0", "1"], "{}", logs.stderr);
}

#[test]
fn a_shared_file_is_read_whole_on_another_node_though_one_has_stopped_early() {
    let cluster = Cluster::start("--trays 3", QUICK);
    let script = format!("{NOTE}\n{}\necho late $RANK\necho >> printed\n{}", wait_for("go"), wait_for("never"));
    let id = cluster.submit("-N 3 --restart node --output shared.log", &script);
    let first = starts(&cluster, 0, 3);
    cluster.reach(id, "running");
    cluster.rackem(&format!("node drain {} --now", first[1].node)).ok();
    until("rank 1 is stopped", || (!is_running(first[1].pid)).then_some(()));
    cluster.write("go", "");
    cluster.lines("printed", 2);
    cluster.kill(&first[0].node);
    let logs = cluster.rackem(&format!("logs {id}"));
    logs.fails(0, &format!("shared.log is read on {}", first[2].node));
    assert!(logs.stdout.contains("late 0") && logs.stdout.contains("late 2"), "{}", logs.stdout);

    // Once the job has ended, the node that stopped early reads on to the end of the file.
    cluster.rackem(&format!("cancel {id}")).ok();
    cluster.reach(id, "cancelled");
    cluster.kill(&first[2].node);
    until("the file is read on the last node", || {
        let logs = cluster.rackem(&format!("logs {id}"));
        (logs.stdout.contains("late 0") && logs.stdout.contains("late 2")).then_some(())
    });
}

/// A role on a tray of its own, and one that rides there.
fn with_rider(cluster: &Cluster, keys: &str, script: &str) -> u64 {
    let command = json!(["sh", "-c", script]);
    let file = format!(
        "env = ['A=job', 'B=job']\n[roles.main]\n{keys}\ncommand = {command}\n\
         [roles.side-car]\ngpus_per_node = 0\nenv = ['B=role']\ncommand = {command}\n"
    );
    cluster.write("job.toml", &file);
    cluster.rackem("submit --file job.toml").ok().trim().parse().unwrap()
}

#[test]
fn two_launches_on_one_node_have_nothing_in_common_but_the_channel() {
    let note = "echo $RACKEM_NODE $RACKEM_IMEX_CHANNEL $A $RACKEM_ROLE_SIDE_CAR_NODES $RACKEM_ROLE_MAIN_ADDR \
                $B $MASTER_PORT $TMPDIR $RACKEM_HEARTBEAT_FILE > $RACKEM_ROLE";
    for flags in ["", "--unenforced"] {
        let cluster = Cluster::start(&format!("--trays 1 {flags}"), QUICK);
        let id = with_rider(&cluster, "", &noting(note));
        let lines = ["main", "side-car"].map(|role| cluster.lines(role, 1));
        let [main, rider] = [0, 1].map(|role| Vec::from_iter(lines[role].split_whitespace()));
        assert_eq!(main[..5], rider[..5]);
        assert_eq!([main[2], main[3], main[5], rider[5]], ["job", "r1t01", "job", "role"]);
        assert!((6..9).all(|place| main[place] != rider[place]), "{lines:?}");
        finish(&cluster, id, 2);
    }
}

#[test]
fn a_job_that_a_task_submits_inherits_nothing_of_its_place() {
    let cluster = Cluster::start("--trays 2", QUICK);
    let (config, inner) = (cluster.path("dev/client.toml"), "env > inner; echo >> done");
    let submit = format!("RACKEM_CONFIG={} {BINARY} submit -- sh -c '{inner}'", config.display());
    with_rider(&cluster, "restart = 'node'", &format!("[ $RACKEM_ROLE = side-car ] || {{ env > outer; {submit}; }}"));
    cluster.lines("done", 1);
    let (outer, inner) = (cluster.read("outer"), cluster.read("inner"));
    let names = "RACKEM_ROLE= RACKEM_ROLE_SIDE_CAR_RENDEZVOUS RACKEM_RENDEZVOUS RACKEM_MEMBERS_FILE RACKEM_SEGMENT_PORT \
                 PET_RDZV_BACKEND PET_RDZV_ENDPOINT PET_MAX_RESTARTS";
    for name in names.split(' ') {
        let has = |text: &str| text.lines().any(|line| line.starts_with(name));
        assert!(has(&outer) && !has(&inner), "{name}");
    }
}

#[test]
#[ignore = "needs root, busybox and mksquashfs"]
fn a_container_reads_the_members_file_and_cannot_change_it() {
    let cluster = Cluster::start("--trays 2", QUICK);
    let image = "mkdir -p tree/bin; cp $(command -v busybox) tree/bin; for name in sh grep sleep chmod rm; do \
                 ln -s busybox tree/bin/$name; done; mksquashfs tree image.sqsh -all-root -quiet -no-progress";
    Ran::of(&mut cluster.shell(image)).ok();
    let script = r#"f=$RACKEM_MEMBERS_FILE; [ $RANK = 0 ] || exit 0
        until grep -q 'r1t01.*r1t02\|r1t02.*r1t01' $f; do sleep 0.1; done
        chmod u+w $f || (echo >> $f) || rm -f $f || echo kept"#;
    let mut run = cluster.script("run -N 1-2 --resize live --container-image ./image.sqsh", script);
    let printed = Ran::of(run.env("RACKEM_CONFIG", cluster.user("nobody"))).ok();
    assert!(printed.contains("kept\n"), "{printed}");
}
