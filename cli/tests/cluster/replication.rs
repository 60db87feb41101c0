//! No accepted job is lost or doubled, whatever happens to the controllers.

use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use rackem_client::api::{JobAction, NodeState};
use rackem_client::{Client, Code, Error, JobFilter, Submission};
use rustix::process::Signal;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::*;

const CONTROLLERS: [&str; 3] = ["c1", "c2", "c3"];

fn held(name: impl ToString) -> Submission {
    let mut submission = Submission::new(["true"]).name(name.to_string());
    submission.held = true;
    submission
}

async fn names(client: &Client) -> Vec<String> {
    client.jobs(&JobFilter::default()).await.unwrap().value.into_iter().map(|job| job.spec.unwrap().name).collect()
}

/// A proxy that passes on every request, and swallows what comes back while `muted`.
#[derive(Default)]
struct Switch {
    muted: AtomicBool,
    /// Goes up to cut every open connection.
    generation: AtomicUsize,
}

async fn proxy(target: String, switch: Arc<Switch>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (Ok(server), switch) = (TcpStream::connect(&target).await, switch.clone()) else { continue };
            let _ = (client.set_nodelay(true), server.set_nodelay(true));
            tokio::spawn(async move {
                let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
                    (client.into_split(), server.into_split());
                let generation = switch.generation.load(SeqCst);
                let back = async {
                    let mut buffer = [0; 4_096];
                    while let Ok(length @ 1..) = from_server.read(&mut buffer).await {
                        if !switch.muted.load(SeqCst) && to_client.write_all(&buffer[..length]).await.is_err() {
                            return;
                        }
                    }
                };
                let cut = async {
                    while switch.generation.load(SeqCst) == generation {
                        tokio::time::sleep(std::time::Duration::from_millis(2)).await;
                    }
                };
                tokio::select! { _ = tokio::io::copy(&mut from_client, &mut to_server) => {}, () = back => {}, () = cut => {} }
            });
        }
    });
    address
}

#[test]
fn retried_submissions_make_no_duplicates() {
    let cluster = Cluster::start("--controllers 3 --trays 1 --snapshot-every 40", "");
    let submit = async |client: &Client, i: u64| {
        client.with_request_id(format!("key-{i}")).submit(held(i)).await.unwrap().job_id
    };
    block_on(async {
        let (direct, switch, mut config) = (cluster.client(), Arc::new(Switch::default()), cluster.config());
        for endpoint in &mut config.endpoints {
            *endpoint = proxy(endpoint.clone(), switch.clone()).await;
        }
        let lossy = Client::new(config).unwrap().with_patience(std::time::Duration::from_secs(120));
        for i in 1..=200 {
            let drop_reply = i % 10 == 0;
            switch.muted.store(drop_reply, SeqCst);
            // The connection is cut only once the job is known to be committed, with its reply swallowed.
            let fault = async {
                let start = std::time::Instant::now();
                // An election can make the client dial again, which it cannot do while the proxy is muted.
                while drop_reply && direct.job(i).await.is_err() && start.elapsed().as_secs() < 10 {}
                if i == 100 {
                    cluster.kill(&cluster.leader());
                }
                switch.generation.fetch_add(drop_reply.into(), SeqCst);
                switch.muted.store(false, SeqCst);
            };
            assert_eq!(tokio::join!(submit(&lossy, i), fault).0, i);
        }
    });

    CONTROLLERS.into_iter().for_each(|name| cluster.restart(name));
    assert!(cluster.converge().iter().all(|one| one["purged"].as_u64() > Some(40)));
    block_on(async {
        let client = cluster.client();
        for i in 1..=200 {
            assert_eq!(submit(&client, i).await, i);
        }
        assert!(names(&client).await.into_iter().eq((1..=200).map(|i| i.to_string())));
        let other_body = client.with_request_id("key-7").submit(held("other")).await;
        assert!(matches!(other_body, Err(Error::Refused { code: Code::FailedPrecondition, .. })), "{other_body:?}");
    });
}

#[test]
fn a_request_key_outlasts_its_place_in_the_state() {
    /// More than the state holds.
    const NEWER_KEYS: usize = 4_400;
    const CALLERS: usize = 200;
    let cluster = Cluster::start("--controllers 3 --trays 1", "");
    let first = || cluster.submit("--hold --request-id first", "true");
    let id = first();
    cluster.kill("c3");
    block_on(async {
        let client = cluster.client();
        let hold = async |_| {
            for _ in 0..NEWER_KEYS / CALLERS {
                client.control_job(id, JobAction::Hold).await.unwrap();
            }
        };
        futures_util::future::join_all((0..CALLERS).map(&hold)).await;
    });
    assert_eq!(first(), id);
    cluster.restart("c3");
    cluster.converge();
    cluster.rackem("cluster transfer c3").ok();
    assert_eq!(first(), id);
    Ran::of(&mut cluster.script("submit --hold --request-id first", "false")).fails(1, "a different request");
    assert_eq!(cluster.json("jobs").as_array().unwrap().len(), 1);
}

#[test]
fn large_entries_leave_the_log_long_before_their_number_is_due() {
    let cluster = Cluster::start("--trays 1", "");
    block_on(async {
        let client = cluster.client();
        for i in 0..60 {
            client.submit(held(i).env("FILLING", format!("{i}{}", "x".repeat(100_000)))).await.unwrap();
        }
    });
    until("the log has been purged", || (cluster.converge()[0]["purged"].as_u64() > Some(10)).then_some(()));
}

/// sled would run this one, which stands for a stuck NFS mount.
#[test]
fn a_controller_starts_without_syncing_the_whole_host() {
    let cluster = Cluster::start("--trays 1", "");
    let id = cluster.submit("--hold", "true");
    cluster.kill("c1");
    std::fs::create_dir(cluster.path("bin")).unwrap();
    cluster.write("bin/sync", &format!("#!/bin/sh\n: > {}\n", cluster.path("synced").display()));
    std::fs::set_permissions(cluster.path("bin/sync"), PermissionsExt::from_mode(0o755)).unwrap();
    let mut start = cluster.command("controller --dir dev/controllers/c1");
    let _controller = Running(start.env("PATH", cluster.path("bin")).stderr(Stdio::null()).spawn().unwrap());
    assert_eq!(cluster.job(id)["state"], "pending");
    assert!(!cluster.path("synced").exists());
}

#[test]
fn a_leader_with_a_stalled_disk_is_not_shown_beside_its_successor() {
    let mut cluster = Cluster::unstarted("");
    let (library, flags) = (compile("stalled_disk.c", cluster.folder.path()), cluster.path(""));
    cluster.launch("--controllers 3 --trays 1", &[("LD_PRELOAD", &library), ("STALLED_DISKS", &flags)]);
    let stalled = cluster.leader();
    let flag = cluster.pid(&stalled).to_string();
    cluster.write(&flag, "");
    cluster.submit("--hold", "true");
    let status = until("another leads", || {
        Some(cluster.json("cluster status"))
            .filter(|status| status["leader"].as_str().is_some_and(|one| one != stalled))
    });
    std::fs::remove_file(cluster.path(&flag)).unwrap();
    let leaders = status["controllers"].as_array().unwrap().iter().filter(|one| one["role"] == "leader");
    assert!(leaders.map(|one| &one["name"]).eq([&status["leader"]]), "{status}");
}

/// If the restarted leader resumed its term with a short log, it would give out the same log ids again, and
/// acknowledged jobs would vanish.
#[test]
fn a_leader_that_restarts_with_an_unflushed_log_loses_nothing() {
    let mut cluster = Cluster::unstarted("");
    let (library, flags) = (compile("stalled_disk.c", cluster.folder.path()), cluster.path(""));
    cluster.launch("--controllers 3 --trays 1", &[("LD_PRELOAD", &library), ("STALLED_DISKS", &flags)]);
    let leader = cluster.leader();
    let followers = || CONTROLLERS.into_iter().filter(|name| *name != leader);
    let term = || cluster.converge()[0]["term"].as_u64().unwrap();
    let first_term = term();

    cluster.write(&cluster.pid(&leader).to_string(), "");
    let submit = |names: std::ops::RangeInclusive<u64>| {
        block_on(async {
            let client = cluster.client();
            for i in names {
                assert_eq!(client.submit(held(i)).await.unwrap().job_id, i);
            }
        });
    };
    submit(1..=4);
    // The followers sleep through the restart, so that it is over before any election however slow the host.
    followers().for_each(|name| signal(cluster.pid(name), Signal::STOP));
    cluster.restart(&leader);
    let started = || cluster.read(&format!("dev/logs/{leader}.log")).matches("controller started").count();
    until("the old leader is back", || (started() == 2).then_some(()));
    followers().for_each(|name| signal(cluster.pid(name), Signal::CONT));
    submit(5..=9);

    assert!(term() > first_term);
    assert!(block_on(async { names(&cluster.client()).await }).into_iter().eq((1..=9).map(|i| i.to_string())));
}

#[test]
fn a_controller_far_behind_catches_up_by_snapshot_and_can_then_lead() {
    let cluster = Cluster::start("--controllers 3 --trays 1 --snapshot-every 10", "");
    cluster.kill("c3");
    let waiting = cluster.submit("--hold --env WORD=kept", "echo $WORD");
    for _ in 0..8 {
        Ran::of(&mut cluster.script("run", "true")).ok();
    }
    cluster.restart("c3");
    cluster.converge();
    assert!(cluster.read("dev/logs/c3.log").contains("installed a snapshot"));

    // c2 misses an entry, so that only c3 can win once c1 is gone.
    cluster.kill("c2");
    cluster.submit("--hold", "true");
    cluster.kill("c1");
    cluster.restart("c2");
    cluster.leader();
    assert!(cluster.read("dev/logs/c3.log").contains("Leading"));
    cluster.rackem(&format!("release {waiting}")).ok();
    assert_eq!(cluster.rackem(&format!("logs -f {waiting}")).ok(), "kept\n");
    assert_eq!(cluster.json("jobs --all").as_array().unwrap().len(), 10);
}

#[test]
fn a_leader_keeps_its_log_for_a_follower_that_is_taking_a_snapshot() {
    let cluster = Cluster::start("--controllers 3 --trays 1 --snapshot-every 10", "");
    // Each look adds to the log, and gives the entries that the leader keeps behind its snapshot.
    let kept_under_load = || {
        block_on(async {
            let client = cluster.client();
            for i in 0..10 {
                client.submit(held(i)).await.unwrap();
            }
            let all = client.cluster().await.unwrap().value.controllers;
            all.iter().find(|one| one.role == "leader").and_then(|leader| Some(leader.snapshot? - leader.purged?))
        })
    };
    cluster.kill("c3");
    for _ in 0..3 {
        until("the log is purged", || kept_under_load().filter(|kept| *kept <= 20));
    }
    // It will wait for ever to write the snapshot.
    let pipe = cluster.path("dev/controllers/c3/store/snapshot.new");
    let _ = std::fs::remove_file(&pipe);
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();
    cluster.restart("c3");
    until("the log is kept", || kept_under_load().filter(|kept| *kept > 50));
    cluster.kill("c3");
    until("the log is purged again", || kept_under_load().filter(|kept| *kept <= 20));
}

#[test]
fn five_controllers_outlive_two_and_answer_stale_without_three() {
    let cluster = Cluster::start("--controllers 5 --trays 1", "");
    let id = cluster.submit("", &wait_for("go"));
    cluster.reach(id, "running");
    let mut killed = Vec::new();
    for _ in 0..2 {
        killed.push(cluster.leader());
        cluster.kill(killed.last().unwrap());
    }
    let second = cluster.submit("", "true");
    killed.push(cluster.leader());
    cluster.kill(&killed[2]);

    let stale = cluster.rackem(&format!("job {id} --json"));
    assert!(stale.stderr.contains("may be stale") && stale.ok().contains(r#""state":"running""#));
    assert_eq!(cluster.json("cluster status")["leader"], json!(null));
    Ran::of(&mut cluster.script("submit --retry-for 1s --request-id again", "true")).fails(3, "--request-id again");

    cluster.restart(&killed[0]);
    assert_eq!(cluster.submit("--request-id again", "true"), second + 1);
    cluster.write("go", "");
    assert_eq!(cluster.reach(id, "completed")["attempt"], 1);
}

#[test]
fn a_hung_leader_is_passed_by() {
    let cluster = Cluster::start("--controllers 3 --trays 2", "");
    let id = cluster.submit("", &wait_for("go"));
    cluster.reach(id, "running");
    let hung = cluster.pid(&cluster.leader());
    signal(hung, Signal::STOP);
    Ran::of(&mut cluster.script("run", "true")).ok();
    signal(hung, Signal::CONT);
    cluster.write("go", "");
    assert_eq!(cluster.reach(id, "completed")["attempt"], 1);
    cluster.converge();
}

#[test]
fn every_controller_takes_every_kind_of_request() {
    let cluster = Cluster::start("--controllers 3 --trays 1", "");
    for name in CONTROLLERS {
        let file = cluster.client_file(name, |config| config.endpoints = vec![cluster.address(name)]);
        assert_eq!(Ran::of(cluster.script("run", "echo hello").env("RACKEM_CONFIG", &file)).ok(), "hello\n");
        assert!(Ran::of(cluster.command("jobs --all").env("RACKEM_CONFIG", &file)).ok().contains("completed"));
    }
}

#[test]
fn a_damaged_store_stops_only_its_controller_which_can_be_replaced() {
    let cluster = Cluster::start("--controllers 3 --trays 1", "");
    let id = cluster.submit("--hold", "true");
    cluster.converge();
    cluster.kill("c2");
    let start = || cluster.rackem("controller --dir dev/controllers/c2");

    let store = cluster.path("dev/controllers/c2/store");
    for slab in store.join("log/slabs").read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let bytes: Vec<u8> =
            std::fs::read(&slab).unwrap().iter().enumerate().map(|(i, byte)| byte ^ u8::from(i % 61 == 9)).collect();
        std::fs::write(slab, bytes).unwrap();
    }
    start().fails(1, "store is damaged: log");
    cluster.rackem(&format!("release {id}")).ok();
    cluster.reach(id, "completed");

    cluster.rackem("cluster add c2 --dir dev/controllers/c2").fails(1, "give --replace");
    cluster.rackem("cluster add c2 --replace --dir dev/controllers/c2").ok();
    cluster.restart("c2");
    cluster.converge();
}

#[test]
fn a_hung_leader_and_a_dead_tray_at_once() {
    let cluster = Cluster::start("--controllers 3 --racks 2", "node_timeout = '15s', grace = '1s'");
    // Nothing here polls with processes: with 39 daemons on a small host, that is load enough to cause elections.
    let script = "echo $$ >> started; exec sleep 600";
    let jobs = [17, 18, 1].map(|nodes| cluster.submit(&format!("-N {nodes} --segment {nodes}"), script));
    let started = cluster.lines("started", 36);
    let dead = jobs.map(|id| cluster.reach(id, "running"))[2]["nodes"][0]["name"].as_str().unwrap().to_owned();
    let old = cluster.leader();
    signal(cluster.pid(&old), Signal::STOP);
    cluster.kill(&dead);

    let down = block_on(async {
        let client = cluster.client();
        loop {
            let nodes = client.nodes().await.unwrap().value.into_iter();
            let down: Vec<_> = nodes.filter(|node| node.state() == NodeState::Down).map(|node| node.name).collect();
            if !down.is_empty() {
                return down;
            }
            tokio::time::sleep(std::time::Duration::from_millis(250)).await;
        }
    });
    signal(cluster.pid(&old), Signal::CONT);
    assert_eq!(down, [dead]);
    cluster.converge();
    assert!(jobs[..2].iter().all(|id| cluster.reach(*id, "running")["attempt"] == 1));
    assert!(started == cluster.read("started") && started.lines().all(|pid| is_running(pid.parse().unwrap())));
}
