//! Backups, restores, and recovery from a lost quorum.

use std::os::unix::fs::PermissionsExt;

use rackem_client::Submission;
use rackem_client::api::JobKind;
use rackem_disk::record;
use rackem_proto::store;
use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;
use crate::site::Site;

const FOUNDERS: [&str; 3] = ["c1", "c2", "c3"];

fn until_told(flag: &str) -> String {
    format!("echo $RACKEM_JOB_ID.$RACKEM_ATTEMPT $RACKEM_IMEX_CHANNEL >> started; {}", wait_for(flag))
}

#[test]
fn a_restore_keeps_what_runs_and_holds_what_may_have_run() {
    let mut site = Site::start(4, "grace = '1s'");
    Ran::of(&mut site.script("run", "echo history")).ok();
    let [survivor, ended] = ["survivor", "ended"].map(|flag| site.submit("", &until_told(flag)));
    let overtaken = site.submit("--hold --env WORD=kept", &format!("echo $WORD; {}", until_told("overtaken")));
    site.rackem("node drain r1t04").ok();
    let waiting = site.submit("--nodelist r1t04", "true");
    site.lines("started", 2);
    [survivor, ended].into_iter().for_each(|id| drop(site.reach(id, "running")));
    site.runbook("cluster backup", "c1").ok();
    assert_eq!(site.path("rackem.backup").metadata().unwrap().permissions().mode() & 0o777, 0o600);

    site.write("ended", "");
    site.reach(ended, "completed");
    site.rackem(&format!("release {overtaken}")).ok();
    let unknown = site.submit("", &until_told("never"));
    let strangers = [overtaken, unknown].map(|id| site.reach(id, "running")["nodes"][0].clone());
    FOUNDERS.into_iter().for_each(|name| _ = site.down(name, Signal::KILL));

    for _ in 0..2 {
        site.runbook("cluster restore", "c1").ok();
    }
    Ran::of(&mut site.shell("mv dev/controllers old; mv restored/controllers dev")).ok();
    FOUNDERS.into_iter().for_each(|name| site.up(name));
    site.settle(&FOUNDERS);
    assert!(site.json("cluster status")["epoch"].as_u64() > Some(1));
    assert_eq!(site.job(1)["state"], "completed");
    for (id, node) in [overtaken, unknown].iter().zip(&strangers) {
        let holds = || Some(site.node(node["name"].as_str().unwrap())).filter(|node| node["jobs"] == json!([id]));
        assert_eq!(until("the node has reported", holds)["imex_channels"], json!([node["imex_channel"]]));
    }
    until("the survivor is no longer held", || (site.job(survivor)["held"] == false).then_some(()));
    for id in [ended, waiting] {
        assert_eq!(site.reach(id, "pending")["held_by"], "the restore");
    }
    site.rackem(&format!("job {unknown}")).fails(1, "not in the restored backup");
    site.rackem(&format!("release {overtaken}")).fails(1, "has not ended");

    // Every tray in service is taken, so this waits for the one that the cancel frees.
    let fresh = site.submit("", "true");
    assert!(fresh > 1_000_000 && site.job(fresh)["attempt"] == 0);
    site.rackem(&format!("cancel {unknown}")).ok();
    assert_eq!(site.reach(fresh, "completed")["nodes"][0]["name"], strangers[1]["name"]);
    site.write("overtaken", "");
    until("the adopted attempt has ended", || (site.rackem(&format!("release {overtaken}")).status == 0).then_some(()));
    assert!(site.reach(overtaken, "completed")["attempt"].as_u64() > Some(1_000));
    assert_eq!(site.rackem(&format!("logs {overtaken}")).ok(), "kept\n");

    site.rackem(&format!("cancel {ended}")).ok();
    site.rackem("node resume r1t04").ok();
    site.runbook("release --restored", "c1").ok();
    site.reach(waiting, "completed");
    site.write("survivor", "");
    assert_eq!(site.reach(survivor, "completed")["attempt"], 1);
    assert_eq!(site.read("started").lines().count(), 5);
    Ran::of(site.command("token list").env("RACKEM_CONFIG", site.path("restored/client.toml"))).ok();

    site.down("c1", Signal::KILL);
    site.rackem("controller --dir old/c1").fails(1, "has been restored or recovered into epoch");
}

#[test]
fn a_job_that_the_backup_does_not_know_goes_on_with_its_steps() {
    let mut site = Site::start(2, "");
    site.runbook("cluster backup", "c1").ok();
    // Its first node is not the first by name, which is the one that a restored leader asks.
    site.write("topology.conf", "BlockName=a Nodes=r1t02\nBlockName=b Nodes=r1t01");
    site.rackem("topology apply topology.conf").ok();
    let step = format!("{BINARY} exec $RACKEM_JOB_ID --all -- sh -c 'echo a; {}; echo b'", wait_for("go"));
    let mut batch = Submission::new(["sh", "-c", &format!("{step} >>out; echo $? >>out")]).nodes(2).segment(1);
    batch.spec.kind = JobKind::Batch.into();
    let job = block_on(site.client().submit(batch.working_dir(site.path("")).unwrap())).unwrap().job_id;
    site.lines("out", 2);
    assert_eq!(site.job(job)["nodes"][0]["name"], "r1t02");

    FOUNDERS.into_iter().for_each(|name| _ = site.down(name, Signal::KILL));
    site.runbook("cluster restore", "c1").ok();
    Ran::of(&mut site.shell("mv dev/controllers old; mv restored/controllers dev")).ok();
    FOUNDERS.into_iter().for_each(|name| site.up(name));
    let all_hold =
        |jobs: serde_json::Value| ["r1t01", "r1t02"].iter().all(|name| site.node(name)["jobs"] == jobs).then_some(());
    until("both nodes have reported", || all_hold(json!([job])));
    site.write("go", "");
    assert_eq!(site.lines("out", 5), "a\na\nb\nb\n0\n");
    until("both nodes are free", || all_hold(json!([])));
}

#[test]
fn a_daemon_that_restarts_during_the_outage_still_brings_back_its_drain() {
    let mut site = Site::start(1, "");
    site.runbook("cluster backup", "c1").ok();
    site.rackem("node drain r1t01 --reason fan").ok();
    until("the tray knows", || site.path("dev/nodes/r1t01/drain").exists().then_some(()));
    FOUNDERS.into_iter().chain(["r1t01"]).for_each(|name| _ = site.down(name, Signal::KILL));

    site.runbook("cluster restore", "c1").ok();
    Ran::of(&mut site.shell("mv dev/controllers old; mv restored/controllers dev")).ok();
    FOUNDERS.into_iter().chain(["r1t01"]).for_each(|name| site.up(name));
    let is_drained = || site.node("r1t01")["reason"].to_string().contains("drained after the backup: fan");
    until("it is drained again", || is_drained().then_some(()));
}

#[test]
fn a_damaged_backup_is_refused_by_record() {
    let cluster = Cluster::start("--trays 1", "");
    cluster.submit("--hold", "true");
    assert!(!cluster.rackem("cluster backup good").stderr.contains("replaced"));
    cluster.rackem("cluster backup good").fails(0, "replaced the earlier file");
    cluster.rackem("cluster backup missing/file").fails(2, "cannot write missing/file");
    let good = std::fs::read(cluster.path("good")).unwrap();
    let mut flipped = good.clone();
    flipped[good.len() / 2] ^= 1;
    for (bytes, cause) in [(&good[..good.len() - 20], "cut short"), (&flipped, "record"), (b"", "cut short")] {
        std::fs::write(cluster.path("bad"), bytes).unwrap();
        cluster.rackem("cluster restore bad --dir restored").fails(2, cause);
        assert!(!cluster.path("restored").exists());
    }
    cluster.rackem("cluster restore good --dir dev").fails(2, "holds a cluster already");
    cluster.rackem("cluster restore good --dir restored --next-job-id 1").fails(2, "has job ids up to 1");
    assert!(cluster.rackem("cluster restore good --dir restored --next-job-id 50").stderr.contains("go on from 50"));
}

#[test]
fn one_survivor_recovers_a_lost_quorum() {
    let mut site = Site::start(1, "");
    let running = site.submit("", &until_told("go"));
    site.reach(running, "running");
    let waiting = site.submit("", "true");
    site.converge();
    FOUNDERS.into_iter().for_each(|name| _ = site.down(name, Signal::KILL));
    std::fs::remove_dir_all(site.path("dev/controllers/c2")).unwrap();

    site.runbook("cluster recover", "c1").ok();
    assert!(site.runbook("cluster recover", "c1").stderr.contains("by itself already"));
    site.up("c1");
    site.settle(&["c1"]);
    site.runbook("add c2=", "c2").ok();
    site.up("c2");
    // One that was only thought lost must not carry on the old epoch.
    site.rackem("controller --dir dev/controllers/c3").fails(1, "rackem cluster add c3=HOST --replace");
    site.rackem(&format!("cluster add c3={} --replace --dir dev/controllers/c3", site.host(3))).ok();
    site.up("c3");
    site.settle(&FOUNDERS);

    site.write("go", "");
    assert_eq!(site.reach(running, "completed")["attempt"], 1);
    site.rackem("release --restored").ok();
    site.reach(waiting, "completed");
}

/// Calls `visit` on the header of the state in a backup, and writes the backup again.
fn visit_header(site: &Site, file: &str, mut visit: impl FnMut(&mut store::Header)) {
    let bytes = std::fs::read(site.path(file)).unwrap();
    let (mut rest, mut written) = (&bytes[..], Vec::new());
    while let Some(mut one) = record::read_next::<store::SnapshotRecord>(&mut rest).unwrap() {
        if let Some(store::snapshot_record::Kind::Part(part)) = &mut one.kind
            && let Some(store::part::Kind::Header(header)) = &mut part.kind
        {
            visit(header);
        }
        written.extend(record::encode(&one));
    }
    std::fs::write(site.path(file), written).unwrap();
}

#[test]
fn a_leader_replaces_the_restart_rules_of_another_release() {
    let mut site = Site::start(0, "");
    site.settle(&FOUNDERS);
    site.runbook("cluster backup", "c1").ok();
    FOUNDERS.into_iter().for_each(|name| _ = site.down(name, Signal::KILL));
    let theirs =
        store::RestartRules { crash_loop: 7, hopeless: 7, first_pause: 7, longest_backoff: 7, ..Default::default() };
    visit_header(&site, "rackem.backup", |header| header.restart_rules = Some(theirs));
    site.runbook("cluster restore", "c1").ok();
    Ran::of(&mut site.shell("mv dev/controllers old; mv restored/controllers dev")).ok();
    FOUNDERS.into_iter().for_each(|name| site.up(name));

    let logs = || FOUNDERS.map(|name| site.read(&format!("dev/logs/{name}.log"))).concat();
    until("the leader has logged its own", || logs().contains("refunds and back-offs have changed").then_some(()));
    site.settle(&FOUNDERS);
    site.rackem("cluster backup later.backup").ok();
    let mut found = Vec::new();
    visit_header(&site, "later.backup", |header| found.push(header.restart_rules));
    assert!(found.len() == 1 && found[0] != Some(theirs), "{found:?}");
}
