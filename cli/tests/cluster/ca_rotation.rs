//! Rotating the CA.

use std::path::Path;
use std::time::UNIX_EPOCH;

use rackem_client::Submission;
use rackem_client::api::JobKind;
use rackem_proto::dial::Dialer;
use rackem_proto::node::hosts_client::HostsClient;
use rackem_proto::node::node_link_client::NodeLinkClient;
use rackem_proto::node::{PingRequest, ReissueRequest};
use rackem_proto::peer::AskRequest;
use rackem_proto::peer::peer_client::PeerClient;
use rackem_setup::pki::{Authority, Credentials};
use rustix::process::Signal;
use serde_json::Value;
use tonic::Code;

use crate::harness::*;
use crate::site::Site;
use crate::web::{link_of, session_of};

const FOUNDERS: [&str; 3] = ["c1", "c2", "c3"];

fn await_ca(cluster: &Cluster, what: &str, is_so: impl Fn(&Value) -> bool) -> Value {
    // The command fails while restored controllers have yet to switch to the CA that the client trusts.
    until(what, || serde_json::from_str::<Value>(&cluster.rackem("cluster ca --json").stdout).ok().filter(&is_so))
}

/// Whether c1's Raft port answers a caller with the certificate in this folder.
fn is_a_peer(site: &Site, folder: &str) -> bool {
    let dialer = Credentials::load(&site.path(folder)).unwrap().dialer();
    block_on(async {
        let channel = dialer.endpoint(&format!("{}:7401", site.host(1))).unwrap().connect_lazy();
        PeerClient::new(channel).ask(AskRequest::default()).await.is_ok()
    })
}

fn restore(site: &mut Site, backup: &str) {
    // A restore takes its epoch from the clock, so two must not share a second.
    let second = || UNIX_EPOCH.elapsed().unwrap().as_secs();
    let began = second();
    until("the next second", || (second() > began).then_some(()));
    FOUNDERS.into_iter().for_each(|name| _ = site.down(name, Signal::KILL));
    site.rackem(&format!("cluster restore {backup}.backup --dir {backup}")).ok();
    Ran::of(&mut site.shell(&format!("rm -r dev/controllers; mv {backup}/controllers dev"))).ok();
    FOUNDERS.into_iter().for_each(|name| site.up(name));
}

#[test]
fn a_rotation_stops_no_job_survives_a_failover_and_leaves_the_old_key_useless() {
    let mut site = Site::start(2, "node_timeout = '5m'");
    let step = |script: &str| format!("{BINARY} exec $RACKEM_JOB_ID -- sh -c '{script}' >>out; echo $? >>out");
    let script = format!(
        "{}; {}; cp $(dirname $RACKEM_ATTEMPT_CONFIG)/ca.pem job.pem",
        step(&format!("echo a; {}; echo b", wait_for("go"))),
        step("echo c")
    );
    let mut batch = Submission::new(["sh", "-c", &script]);
    batch.spec.kind = JobKind::Batch.into();
    let job = block_on(site.client().submit(batch.working_dir(site.path("")).unwrap())).unwrap().job_id;
    site.lines("out", 1);
    let (busy, idle) =
        if site.job(job)["nodes"][0]["name"] == "r1t01" { ("r1t01", "r1t02") } else { ("r1t02", "r1t01") };
    site.rackem("cluster backup before.backup").ok();
    let join_token = site.rackem("cluster join-token").ok();
    site.down(idle, Signal::TERM);
    site.down("c3", Signal::KILL);
    Ran::of(&mut site.shell("cp -r dev/controllers/c3 stolen; cp dev/ca.pem old.pem")).ok();
    assert!(is_a_peer(&site, "stolen"));
    let first = site.json("cluster ca")["sha256"].clone();

    // It waits for the controller that is down, and outlives both its command and its leader.
    let command = Running(site.command("cluster rotate-ca").spawn().unwrap());
    await_ca(&site, "only c3 is awaited", |ca| ca["rotation"] == "sharing" && ca["waiting_for"] == "c3");
    drop(command);
    assert!(site.rackem("cluster status").ok().contains("step 1 of 4"));
    assert!(site.rackem("doctor cluster").stdout.contains("its rotation is unfinished"));
    site.rackem("cluster backup during.backup").ok();
    site.rackem("cluster remove c3").ok();
    await_ca(&site, "only the stopped tray is awaited", |ca| ca["rotation"] == "renewing" && ca["waiting_for"] == idle);
    let leader = site.leader();
    site.down(&leader, Signal::KILL);
    site.up(&leader);
    let thief = Authority::load(&site.path("stolen")).unwrap().node(&"r9t01".parse().unwrap()).unwrap();
    let ended = site.json("cluster rotate-ca --wait 0s");
    assert!(ended["sha256"] != first && ended["rotation"].is_null() && ended["behind"] == idle, "{ended}");
    let ca = site.read("dev/ca.pem");
    assert_ne!(ca, site.read("old.pem"));

    site.write("go", "");
    assert_eq!(site.reach(job, "completed")["attempt"], 1);
    assert_eq!((site.read("out"), site.read("job.pem")), ("a\nb\n0\nc\n0\n".to_owned(), ca.clone()));

    assert!(!is_a_peer(&site, "stolen") && is_a_peer(&site, "dev/controllers/c2"));
    Ran::of(site.command("enrol --name r9t02 --dir late").env("RACKEM_JOIN_TOKEN", join_token)).fails(1, "not valid");
    let leader = format!("{}:7400", site.host(site.leader()[1..].parse().unwrap()));
    let refusal = block_on(async {
        let channel = Dialer::new(ca.as_bytes()).endpoint(&leader).unwrap().connect_lazy();
        HostsClient::new(channel).reissue(ReissueRequest { certificate: thief.certificate }).await.unwrap_err()
    });
    assert_eq!(refusal.code(), Code::PermissionDenied, "{refusal:?}");
    let refusal = block_on(async {
        let channel = Dialer::new(ca.as_bytes()).endpoint(&leader).unwrap().connect_lazy();
        HostsClient::new(channel).reissue(ReissueRequest { certificate: vec![0; 17 << 10] }).await.unwrap_err()
    });
    assert!(refusal.message().contains("at most 16 KiB"), "{refusal:?}");

    site.up(idle);
    await_ca(&site, "the tray has caught up", |ca| ca["behind"].is_null());
    assert_eq!(site.read(&format!("dev/nodes/{idle}/ca.pem")), ca);
    site.rackem(&format!("cluster add c3={} --replace --dir dev/controllers/c3", site.host(3))).ok();
    site.up("c3");
    site.settle(&FOUNDERS);
    site.rackem("cluster backup after.backup").ok();

    for backup in ["after", "during"] {
        restore(&mut site, backup);
        let is_done = |ca: &Value| ca["rotation"].is_null() && ca["behind"].is_null();
        assert_eq!(await_ca(&site, "the rotation is finished", is_done)["sha256"], ended["sha256"]);
        site.rackem(&format!("run --nodelist {idle} -- true")).ok();
    }
    // An earlier backup has the old CA, which nobody trusts until told to.
    restore(&mut site, "before");
    for folder in ["dev".to_owned(), format!("dev/nodes/{busy}"), format!("dev/nodes/{idle}")] {
        std::fs::copy(site.path("before/ca.pem"), site.path(&format!("{folder}/ca.pem"))).unwrap();
    }
    site.rackem(&format!("run --nodelist {idle} -- true")).ok();
    assert_eq!(site.json("cluster ca")["sha256"], first);
}

#[test]
fn a_controller_that_lacks_the_key_holds_a_rotation_up_until_it_is_given_the_leaders() {
    let mut site = Site::start(1, "");
    let leader = site.leader();
    let follower = FOUNDERS.into_iter().find(|name| *name != leader).unwrap();
    let key = |name: &str| format!("dev/controllers/{name}/ca.key");
    site.down(follower, Signal::TERM);
    std::fs::remove_file(site.path(&key(follower))).unwrap();
    site.up(follower);
    site.settle(&FOUNDERS);

    let mut command = Running(site.command("cluster rotate-ca").spawn().unwrap());
    await_ca(&site, "the follower is awaited", |ca| ca["rotation"] == "sharing" && ca["waiting_for"] == follower);
    assert!(site.rackem("doctor cluster").stdout.contains("may lack `ca.key`"));
    std::fs::copy(site.path(&key(&leader)), site.path(&key(follower))).unwrap();
    assert!(until("the rotation ends", || command.0.try_wait().unwrap()).success());
}

#[test]
fn a_node_moves_its_link_to_its_new_certificate_before_the_old_ca_is_retired() {
    let cluster = Cluster::start("--trays 1", "");
    // Its daemon never runs, so the rotation waits for it.
    cluster.enrol("--role login", "--name login1 --dir login").ok();
    let attachments = || cluster.read("dev/logs/r1t01.log").matches("attached leader").count();
    let before = attachments();
    let _command = Running(cluster.command("cluster rotate-ca").spawn().unwrap());
    until("the tray has moved", || (attachments() > before).then_some(()));
    await_ca(&cluster, "the tray has renewed", |ca| ca["rotation"] == "renewing" && ca["waiting_for"] == "login1");
    cluster.rackem("cluster rotate-ca --wait 0s").ok();
    cluster.rackem("run -- true").ok();
    assert_eq!(attachments(), before + 1, "{}", cluster.read("dev/logs/r1t01.log"));
}

#[test]
fn ten_rotations_end_what_the_old_keys_signed_and_clients_follow() {
    let cluster = Cluster::start("--trays 1", "");
    cluster.enrol("--role login", "--name login1 --dir login").ok();
    let _daemon = cluster.login_daemon("login");
    let log_in = || Ran::of(&mut cluster.at_home("home", cluster.command("login"))).ok();
    log_in();
    cluster.submit("", &format!("cp $RACKEM_ATTEMPT_CONFIG job.toml; echo >started; {}", wait_for("never")));
    cluster.lines("started", 1);
    let job_token = rackem_client::Config::load(&cluster.path("job.toml")).unwrap().token;
    let of_job = cluster.client_file("of-job.toml", |config| config.token = job_token);
    let pass = session_of(&cluster, &link_of(&cluster, &cluster.path("dev/client.toml")));
    cluster.write("old.pem", &cluster.read("dev/ca.pem"));
    let old_client = cluster.client_file("old.toml", |config| config.ca = cluster.path("old.pem"));
    let with = |file: &Path, words: &str| Ran::of(cluster.command(words).env("RACKEM_CONFIG", file));
    with(&of_job, "nodes").ok();
    assert_eq!(cluster.https("c1", &pass).call_as_bearer("GET /web/v1/racks", "").0, 200);

    let tray = Credentials::load(&cluster.path("dev/nodes/r1t01")).unwrap();
    block_on(async {
        let mut link = NodeLinkClient::new(tray.dialer().endpoint(&cluster.address("c1")).unwrap().connect_lazy());
        link.ping(PingRequest {}).await.unwrap();
        assert!(cluster.json("cluster rotate-ca")["behind"].is_null());
        // Neither the connection that was open nor a new one.
        for _ in 0..2 {
            link.ping(PingRequest {}).await.unwrap_err();
        }
    });
    let refused = with(&of_job, "nodes --retry-for 0s");
    assert!(refused.status != 0 && refused.stderr.contains("before the CA was rotated"), "{refused:?}");
    let of_no_job = cluster.client_file("of-no-job.toml", |config| config.token = "rackem_attempt_99.1.00".into());
    assert!(with(&of_no_job, "nodes --retry-for 0s").stderr.contains("before the CA was rotated"));
    assert_eq!(cluster.https("c1", &pass).call_as_bearer("GET /web/v1/racks", "").0, 401);
    log_in();
    assert_eq!(cluster.read("home/.config/rackem/login-ca.pem"), cluster.read("dev/ca.pem"));
    // Each rotation would wait for its next call.
    cluster.rackem("certificate revoke login1").ok();

    for rotations in 2..=10 {
        assert!(cluster.json("cluster rotate-ca")["behind"].is_null());
        // The longest that a client can stay away.
        if rotations == 4 {
            assert!(with(&old_client, "doctor cluster").stdout.contains("still trusts an earlier one"));
            with(&old_client, "cluster ca --save").ok();
            assert_eq!(cluster.read("old.pem"), cluster.read("dev/ca.pem"));
        }
    }
    with(&old_client, "nodes").fails(2, "`ca` is not this cluster's");
    assert_eq!(cluster.read("dev/controllers/c1/cert.pem").matches("BEGIN CERTIFICATE").count(), 5);
    assert_eq!((&cluster.job(1)["state"], &cluster.job(1)["attempt"]), (&"running".into(), &1.into()));
    assert_eq!(cluster.json("audit").to_string().matches("cluster.rotate_ca").count(), 10);
}

#[test]
fn a_node_that_restarts_after_a_rotation_joins_the_others_mpi_world() {
    let cluster = Cluster::start("--trays 2", "");
    let script = format!(
        "echo >>starts; if [ $RANK.$RACKEM_SEGMENT_ATTEMPT = 1.1 ]; then {}; exit 1; fi; {}",
        wait_for("fail"),
        wait_for("never")
    );
    let id = cluster.submit("-N 2 --tasks-per-node 1 --restart node --requeue-on failure", &script);
    cluster.lines("starts", 2);
    cluster.rackem("cluster rotate-ca").ok();
    cluster.write("fail", "");
    cluster.lines("starts", 3);
    let printed = cluster.rackem(&format!("exec {id} --all -- printenv PMIX_NAMESPACE")).ok();
    let worlds = Vec::from_iter(printed.lines());
    assert!(worlds.len() == 2 && worlds[0] == worlds[1], "{printed}");
    assert_eq!(cluster.job(id)["attempt"], 1);
}

#[test]
fn a_link_of_the_old_key_gives_no_session_that_outlasts_the_rotation() {
    let cluster = Cluster::start("--trays 1", "");
    // Its daemon never runs, so the rotation waits for it.
    cluster.enrol("--role login", "--name login1 --dir login").ok();
    let new_link = || link_of(&cluster, &cluster.path("dev/client.toml"));
    let old_link = new_link();
    let command = Running(cluster.command("cluster rotate-ca").spawn().unwrap());
    await_ca(&cluster, "the new CA signs", |ca| ca["rotation"] == "renewing");
    drop(command);
    let passes = [old_link, new_link()].map(|link| session_of(&cluster, &link));
    let status = |pass: &String| cluster.https("c1", pass).call_as_bearer("GET /web/v1/racks", "").0;
    assert_eq!(passes.each_ref().map(status), [200, 200]);
    cluster.rackem("cluster rotate-ca --wait 0s").ok();
    assert_eq!(passes.each_ref().map(status), [401, 200]);
}
