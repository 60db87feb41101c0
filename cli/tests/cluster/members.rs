//! Controllers come, go, restart and hand over, while jobs run.

use std::process::Stdio;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use rackem_client::{JobFilter, Submission};
use rustix::process::Signal;

use crate::harness::*;
use crate::site::Site;

const FOUNDERS: [&str; 3] = ["c1", "c2", "c3"];

/// Runs `change` under a job, which must neither stop nor start again.
fn under_a_job(site: &mut Site, change: impl FnOnce(&mut Site)) {
    let id = site.submit("", &format!("echo >> started; {}", wait_for("go")));
    site.reach(id, "running");
    change(site);
    site.write("go", "");
    assert_eq!(site.reach(id, "completed")["attempt"], 1);
    assert_eq!(site.read("started"), "\n");
}

fn compact(site: &Site) {
    until("every log has been compacted", || {
        site.submit("--hold", "true");
        site.json("cluster status")["controllers"]
            .as_array()
            .unwrap()
            .iter()
            .all(|one| !one["purged"].is_null())
            .then_some(())
    });
}

fn copy(site: &Site, from: &str, to: &str) {
    Ran::of(&mut site.shell(&format!("rm -rf {to}; cp -a {from} {to}"))).ok();
}

#[test]
fn a_wiped_controller_waits_and_one_command_brings_it_back_by_snapshot() {
    under_a_job(&mut Site::start(1, ""), |site| {
        compact(site);
        site.down("c2", Signal::KILL);
        std::fs::remove_dir_all(site.path("dev/controllers/c2/store")).unwrap();
        site.up("c2");
        site.logs("c2", "run: rackem cluster add c2 --replace --dir dev/controllers/c2");
        assert_eq!(site.json("cluster status")["controllers"][1]["role"], "unreachable");
        // With its vote, c1 alone would have a quorum.
        site.down("c3", Signal::KILL);
        Ran::of(&mut site.script("submit --retry-for 2s", "true")).fails(3, "outcome is unknown");
        site.up("c3");

        site.runbook("add c2 --replace", "c2").ok();
        site.settle(&FOUNDERS);
        site.logs("c2", "installed a snapshot");
        assert!(site.runbook("add c2 --replace", "c2").stderr.contains("nothing to do"));
    });
}

#[test]
fn a_store_that_is_put_back_never_votes() {
    let mut site = Site::install(0, "", "");
    copy(&site, "dev/controllers/c2/store", "as-founded");
    FOUNDERS.into_iter().for_each(|name| site.up(name));
    site.settle(&FOUNDERS);
    let restart_from = |site: &mut Site, earlier: &str| {
        site.down("c2", Signal::KILL);
        copy(site, earlier, "dev/controllers/c2/store");
        site.up("c2");
    };
    restart_from(&mut site, "as-founded");
    assert_eq!(site.ended("c2"), Some(1));
    site.logs("c2", "its store is an earlier copy");
    site.rackem("controller --dir dev/controllers/c2").fails(1, "takes no part");
    site.rackem("cluster add c2 --replace --dir dev/controllers/c2").ok();
    site.up("c2");
    site.settle(&FOUNDERS);

    // A copy from the same run, as a virtual machine's snapshot is. Only the leader's memory can tell,
    // so an election on the way means another try.
    until("c2 is stopped", || {
        site.rackem("cluster transfer c1").ok();
        site.converge();
        signal(site.pid("c2"), Signal::STOP);
        copy(&site, "dev/controllers/c2/store", "same-run");
        signal(site.pid("c2"), Signal::CONT);
        site.rackem("token create --user ada").ok();
        site.converge();
        restart_from(&mut site, "same-run");
        until("c2 has stopped or caught up", || {
            let all = site.json("cluster status")["controllers"].clone();
            (!is_running(site.pid("c2")) || all[0]["applied"] == all[1]["applied"]).then_some(())
        });
        (!is_running(site.pid("c2"))).then_some(())
    });
    assert!(site.read("dev/logs/c2.log").lines().last().unwrap().contains("rackem cluster add c2 --replace"));
    assert!(!site.read("dev/logs/c1.log").contains("sync command before recovery"));
}

#[test]
fn every_controller_can_be_moved_to_a_new_host() {
    under_a_job(&mut Site::start(1, ""), |site| {
        site.rackem("cluster transfer c1").ok();
        for _ in 0..2 {
            site.runbook("join-token", "c4").ok();
        }
        let status = site.json("cluster status")["controllers"].clone();
        assert_eq!((status.as_array().unwrap().len(), &status[3]["role"]), (4, &"learner".into()));
        site.rackem("cluster backup with-a-learner").ok();
        site.rackem("cluster restore with-a-learner --dir restored").ok();
        assert_eq!(site.read("restored/endpoints").lines().count(), 3);
        site.up("c4");
        site.settle(&["c1", "c2", "c3", "c4"]);
        for _ in 0..2 {
            site.runbook("cluster remove", "c4").ok();
        }
        assert_eq!(site.ended("c1"), Some(1));
        site.logs("c1", "it has been removed");
        site.rackem("cluster recover --dir dev/controllers/c1").fails(1, "recover another controller");

        site.client_file("dev/client.toml", |config| config.endpoints = vec![format!("{}:7400", site.host(4))]);
        for name in ["c2", "c3"] {
            site.rackem(&format!("cluster remove {name}")).ok();
            site.ended(name);
        }
        site.rackem("cluster remove c4").fails(1, "the only voting controller");
        site.settle(&["c4"]);
        // Its `node.toml` names none but the three that are gone.
        site.reach_node("r1t01", "ready");
        until("the tray knows of c4", || site.read("dev/logs/r1t01.log").contains(&site.host(4)).then_some(()));
        site.down("r1t01", Signal::KILL);
        site.up("r1t01");
    });
}

#[test]
fn mistakes_with_members_are_refused() {
    let mut site = Site::start(0, "");
    site.settle(&FOUNDERS);
    site.rackem("cluster add c2 --replace --dir new").fails(1, "is answering");
    site.rackem("cluster add c9 --dir new").fails(1, "needs an address");
    site.rackem(&format!("cluster add c9={} --dir new", site.host(3))).fails(1, "c3 has that address");
    site.rackem("cluster add c9=h:0 --dir new").fails(2, "not a port");
    site.rackem("cluster add c9=h --dir new --token rackem-join1_cut").fails(2, "not a whole token");
    site.rackem("cluster add c9=h --replace --dir dev/controllers/c2").fails(1, "is the folder of c2");
    site.rackem("cluster add c2=h --replace --dir dev/controllers/c2").fails(1, "has joined as c2 at");
    site.rackem("cluster init --dir other --controller c2=h").ok();
    site.rackem("cluster add c2 --replace --dir other/controllers/c2").fails(1, "belongs to another cluster");
    site.rackem("cluster transfer c9").fails(1, "there are c1, c2, c3");
    site.rackem("cluster join-token --ttl 8d").fails(1, "at most 7d");

    let brief = site.rackem("cluster join-token --role controller --ttl 1ms").ok();
    site.rackem(&format!("cluster add c9=h --dir new --token {brief}")).fails(1, "expired");
    let joiner = rackem_client::Client::from_join_token(&site.rackem("cluster join-token").ok()).unwrap();
    let denied = block_on(joiner.jobs(&JobFilter::default())).unwrap_err().to_string();
    assert!(denied.contains("good only for"), "{denied}");
    let for_nodes = site.rackem("cluster join-token").ok();
    site.rackem(&format!("cluster add c9=h --dir new --token {for_nodes}")).fails(1, "as its role says");
    let user = site.user("ada");
    for words in ["remove c2", "transfer", "backup b", "join-token", "add c9=h --dir new"] {
        Ran::of(site.command(&format!("cluster {words}")).env("RACKEM_CONFIG", &user)).fails(1, "only an operator");
    }

    site.rackem("cluster transfer c1").ok();
    site.down("c3", Signal::KILL);
    site.rackem("cluster remove c2").fails(1, "only 1 of 2 voting controllers would answer");
    site.rackem("cluster transfer c3").fails(1, "c3 cannot lead now");
    site.rackem("cluster add c3 --dir new").fails(1, "give --replace");
    site.rackem("cluster recover --dir dev/controllers/c3").fails(1, "the quorum is not lost");
    site.rackem("cluster recover --dir dev/controllers/c2").fails(1, "stop this controller first");
}

#[test]
fn an_interrupted_init_or_add_can_be_run_again() {
    let mut site = Site::install(1, "", "");
    // As a kill just before the last file leaves it.
    for file in ["dev/endpoints", "dev/client.toml"] {
        std::fs::remove_file(site.path(file)).unwrap();
    }
    std::fs::remove_dir_all(site.path("dev/nodes")).unwrap();
    for _ in 0..2 {
        site.rackem(&site.init_command("")).ok();
    }
    site.rackem(&site.init_command("--user other")).fails(2, "too late");
    FOUNDERS.into_iter().for_each(|name| site.up(name));
    site.settle(&FOUNDERS);

    let add = format!("cluster add c4={} --dir dev/controllers/c4", site.host(4));
    // As a kill leaves it while the store is being made.
    std::fs::create_dir_all(site.path("dev/controllers/c4/store.joining")).unwrap();
    std::fs::write(site.path("dev/controllers/c4/store.joining/rows.redb"), [0; 4_096]).unwrap();
    for delay_ms in (0..).step_by(15) {
        let said = std::fs::File::create(site.path("said")).unwrap();
        let mut adding = Running(site.command(&add).stderr(said).spawn().unwrap());
        std::thread::sleep(std::time::Duration::from_millis(delay_ms));
        let _ = adding.0.kill();
        if let Some(status) = adding.0.wait().unwrap().code() {
            assert_eq!(status, 0, "{}", site.read("said"));
            break;
        }
    }
    site.up("c4");
    site.settle(&["c1", "c2", "c3", "c4"]);
}

#[test]
fn a_store_of_feature_level_1_is_raised_by_its_first_leader() {
    let mut site = Site::install(1, "", "--feature-level 2");
    for name in FOUNDERS {
        let path = site.path(&format!("dev/controllers/{name}/store/identity"));
        let mut identity: rackem_proto::store::Identity = rackem_disk::record::load(&path).unwrap();
        identity.found.as_mut().unwrap().cluster.as_mut().unwrap().feature_level = 1;
        rackem_disk::record::save(&path, rackem_disk::Survive::Crash, &identity).unwrap();
        site.up_with(name, "--max-feature-level 2", |_| {});
    }
    site.start_trays();
    site.submit("--hold --fence-after 1m", "true");
    assert_eq!(site.json("cluster status")["feature_level"], 2);
    assert!(site.rackem("events --kind cluster").ok().contains("feature level 2"));
}

#[test]
fn a_rolling_upgrade_loses_no_request_and_raises_the_level_last() {
    let mut site = Site::install(1, "", "--feature-level 2");
    FOUNDERS.into_iter().for_each(|name| site.up_with(name, "--max-feature-level 2", |_| {}));
    site.start_trays();
    let (client, done, accepted) = (site.client(), AtomicBool::new(false), AtomicU64::new(0));
    under_a_job(&mut site, |site| {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                block_on(async {
                    while !done.load(SeqCst) {
                        let mut held = Submission::new(["true"]);
                        held.held = true;
                        assert_eq!(client.submit(held).await.unwrap().job_id, accepted.fetch_add(1, SeqCst) + 2);
                        tokio::time::sleep(std::time::Duration::from_millis(5)).await;
                    }
                });
            });
            let _finish = OnDrop(|| done.store(true, SeqCst));
            for name in FOUNDERS {
                site.rackem(&format!("cluster transfer {name}")).ok();
                Ran::of(&mut site.script("submit --constraint fast", "true")).fails(1, "feature level 3");
                let before = accepted.load(SeqCst);
                assert_eq!(site.down(name, Signal::TERM), Some(0));
                site.up(name);
                until("it is back, and jobs are still accepted", || {
                    let status = site.json("cluster status")["controllers"].clone();
                    let is_back = status.as_array().unwrap().iter().all(|one| one["applied"].is_u64());
                    (is_back && accepted.load(SeqCst) > before + 20).then_some(())
                });
            }
        });
        assert!(FOUNDERS.iter().any(|name| site.read(&format!("dev/logs/{name}.log")).contains("handing over")));
        assert!(site.runbook("cluster transfer", "c1").ok().starts_with("c3\n"));
    });
    until("the level has been raised", || (site.json("cluster status")["feature_level"] == 3).then_some(()));
    assert_eq!(site.submit("--hold --fence-after 1m", "true"), accepted.load(SeqCst) + 2);
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

#[test]
fn followers_find_that_their_leader_has_died_and_a_frozen_one_is_left_to_the_timeouts() {
    const FOUND: &str = "the leader's process has died";
    let mut site = Site::start(0, "");
    let has_found =
        |site: &Site| FOUNDERS.iter().any(|name| site.read(&format!("dev/logs/{name}.log")).contains(FOUND));
    site.settle(&FOUNDERS);
    let frozen = site.leader();
    signal(site.pid(&frozen), Signal::STOP);
    until("another leads", || (site.leader() != frozen).then_some(()));
    signal(site.pid(&frozen), Signal::CONT);
    assert!(!has_found(&site));
    // On a busy host the timeouts may come first.
    until("a follower stands at once", || {
        site.settle(&FOUNDERS);
        let leader = site.leader();
        site.down(&leader, Signal::KILL);
        until("another leads", || (site.leader() != leader).then_some(()));
        site.up(&leader);
        has_found(&site).then_some(())
    });
}

#[test]
fn a_graceful_stop_hands_over_with_no_election_timeout() {
    let mut site = Site::start(0, "");
    site.settle(&FOUNDERS);
    let leader = site.leader();
    assert_eq!(site.down(&leader, Signal::TERM), Some(0));
    let log = site.read(&format!("dev/logs/{leader}.log"));
    let successor =
        log.split("handing over leadership to=\"").nth(1).and_then(|rest| rest.split('"').next()).expect(&log);
    // It had taken over before the old leader exited.
    assert!(
        site.read(&format!("dev/logs/{successor}.log")).contains("Leading") && !log.contains("no handover"),
        "{log}"
    );
}

/// See the fixture for the files that control them.
fn with_faulty_disks() -> Site {
    let mut site = Site::install(1, "", "");
    let (library, flags) = (compile("stalled_disk.c", &site.path("")), site.path(""));
    let preload =
        |command: &mut std::process::Command| _ = command.env("LD_PRELOAD", &library).env("STALLED_DISKS", &flags);
    FOUNDERS.into_iter().for_each(|name| site.up_with(name, "", preload));
    site.start_trays();
    site
}

#[test]
fn a_leader_outlasts_its_followers_slow_disks() {
    let site = with_faulty_disks();
    let stalls = |name: &str| site.read(&format!("dev/logs/{name}.log")).matches("disk has stalled").count();
    // A busy host may cause an election of its own, so there can be several tries.
    let keeps_its_quorum = || {
        let leader = site.leader();
        let followers = FOUNDERS.into_iter().filter(|name| *name != leader);
        let followers = Vec::from_iter(followers.map(|name| (name, site.pid(name).to_string(), stalls(name))));
        followers.iter().for_each(|(_, flag, _)| site.write(flag, ""));
        let mut submit = Running(site.script("submit --hold", "true").stdout(Stdio::null()).spawn().unwrap());
        until("both disks have stalled", || followers.iter().all(|(name, _, old)| stalls(name) > *old).then_some(()));
        let (read, is_waiting) = (site.rackem("jobs"), submit.0.try_wait().unwrap().is_none());
        followers.iter().for_each(|(_, flag, _)| std::fs::remove_file(site.path(flag)).unwrap());
        let is_confirmed = read.status == 0 && !read.stderr.contains("stale");
        assert!(is_waiting || !is_confirmed, "the job was accepted before a majority had it");
        submit.0.wait().unwrap().success() && is_confirmed
    };
    assert!((0..3).any(|_| keeps_its_quorum()));
}

#[test]
fn a_stalled_or_full_disk_moves_leadership() {
    let mut site = with_faulty_disks();
    under_a_job(&mut site, |site| {
        let stalled = site.leader();
        let flags = ["", ".api"].map(|suffix| format!("{}{suffix}", site.pid(&stalled)));
        site.write(&flags[0], "");
        site.submit("--hold", "true");
        site.write(&flags[1], "");
        until("another leads", || (site.leader() != stalled).then_some(()));
        site.submit("--hold", "true");
        flags.iter().for_each(|flag| std::fs::remove_file(site.path(flag)).unwrap());
        site.settle(&FOUNDERS);

        let full = site.leader();
        site.write(&format!("{}.full", site.pid(&full)), "");
        site.submit("--hold", "true");
        assert_eq!(site.ended(&full), Some(1));
        site.logs(&full, "is full");
        site.submit("--hold", "true");
        site.up(&full);
        site.settle(&FOUNDERS);
        assert_eq!(site.json("jobs").as_array().unwrap().len(), 5);
    });
}

#[test]
fn a_local_cluster_starts_again_without_a_controller_that_was_removed() {
    let mut cluster = Cluster::start("--controllers 3 --trays 1", "");
    cluster.rackem("cluster remove c3").ok();
    until("c3 has stopped", || (!is_running(cluster.pid("c3"))).then_some(()));
    cluster.dev = None;
    cluster.launch("--controllers 3 --trays 1", &[]);
    Ran::of(&mut cluster.script("run", "true")).ok();
}

#[test]
fn a_daemon_that_is_too_old_for_the_feature_level_gets_no_work() {
    use rackem_proto::node::*;
    use tokio_stream::StreamExt;

    let mut site = Site::install(1, "", "");
    FOUNDERS.into_iter().for_each(|name| site.up(name));
    let [ca, certificate, key] = ["ca", "cert", "key"].map(|name| site.read(&format!("dev/nodes/r1t01/{name}.pem")));
    let dialer = rackem_proto::dial::Dialer::new(ca.as_bytes()).with_identity(certificate.as_bytes(), key.as_bytes());
    let inventory = Some(Inventory { address: "r1t01".into(), cpus: 1, ..Inventory::default() });
    let report = Report { boot_id: "old".into(), inventory, feature_level: 1, ..Report::default() };
    let node = until("the node has registered", || {
        let leader = format!("{}:7400", site.host(site.leader()[1..].parse().unwrap()));
        let first = FromNode { message: Some(from_node::Message::Report(report.clone())), ..Default::default() };
        block_on(async {
            let mut link = node_link_client::NodeLinkClient::new(dialer.endpoint(&leader).unwrap().connect_lazy());
            let _stream = link.attach(tokio_stream::once(first).chain(tokio_stream::pending())).await.ok()?;
            site.client().nodes().await.unwrap().value.pop()
        })
    });
    assert!(node.reason().contains("its daemon is too old for feature level 3"), "{node:?}");
}

#[test]
fn a_controllers_join_token_is_good_once_and_for_one_name() {
    let site = Site::start(0, "");
    site.settle(&FOUNDERS);
    let token = |options: &str| site.rackem(&format!("cluster join-token --role controller {options}"));
    let add = |token: &str, name: &str, folder: &str| {
        site.rackem(&format!("cluster add {name}={} --dir {folder} --token {token}", site.host(4)))
    };
    token("--nodes c[4-5]").fails(1, "is for one name");
    add(&token("--nodes c4").ok(), "c5", "other").fails(1, "is for c4, and not for c5");

    let any = token("").ok();
    // A founder's id is easily guessed.
    let founder = rackem_client::api::AddControllerRequest { id: 1, name: "c1".into(), ..Default::default() };
    let ask = |request| {
        block_on(async { rackem_client::Client::from_join_token(&any).unwrap().add_controller(request).await })
    };
    assert!(ask(founder.clone()).unwrap_err().to_string().contains("has joined already"));
    assert_eq!(ask(rackem_client::api::AddControllerRequest { only_verify: true, ..founder }).unwrap().ca_key, "");

    for _ in 0..2 {
        add(&any, "c4", "new").ok();
    }
    add(&any, "c5", "other").fails(1, "has been used, for c4");
    add(&any, "c4", "other").fails(1, "has been used, for c4");
    assert!(!site.path("other/ca.key").exists() && site.path("new/ca.key").exists());

    let replacing = token("").ok();
    site.rackem(&format!("cluster add c4 --replace --dir newer --token {replacing}")).ok();
    site.rackem("cluster remove c4").ok();
    add(&any, "c4", "new").fails(1, "not valid for this cluster");
    add(&replacing, "c4", "newer").fails(1, "not valid for this cluster");
}

#[test]
fn making_a_store_does_not_wait_for_every_file_system_of_the_host() {
    let cluster = Cluster::unstarted("");
    cluster.write("sync", "#!/bin/sh\n: > \"$0.ran\"\n");
    Ran::of(&mut cluster.shell("chmod +x sync")).ok();
    Ran::of(cluster.command("cluster init --dir made --controller c1=127.0.0.1").env("PATH", cluster.path(""))).ok();
    assert!(cluster.path("made/controllers/c1/store/log").exists() && !cluster.path("sync.ran").exists());
}
