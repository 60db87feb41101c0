//! TLS, tokens, and what one user can do to another.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rackem_proto::api::ListJobsRequest;
use rackem_proto::api::scheduler_client::SchedulerClient;
use rackem_proto::dial::Dialer;
use rackem_proto::node::node_link_client::NodeLinkClient;
use rackem_proto::peer::ReadClockRequest;
use rackem_proto::peer::peer_client::PeerClient;
use tonic::{Code, Request};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::{ServerReflectionRequest, server_reflection_request::MessageRequest};

use crate::harness::*;

#[test]
fn only_health_is_open_and_a_certificate_is_good_only_for_its_role() {
    let cluster = Cluster::start("--trays 1", "");
    let anonymous = Dialer::new(cluster.read("dev/ca.pem").as_bytes());
    let [certificate, key] = ["cert", "key"].map(|file| cluster.read(&format!("dev/nodes/r1t01/{file}.pem")));
    let node = anonymous.clone().with_identity(certificate.as_bytes(), key.as_bytes());
    let peer_port =
        rackem_setup::settings::Settings::load(&cluster.path("dev/controllers/c1")).unwrap().listen.peer.to_string();
    let bearer = format!("Bearer {}", cluster.config().token);
    block_on(async {
        let dial = |dialer: &Dialer, address: &str| dialer.endpoint(address).unwrap().connect_lazy();
        let api = dial(&anonymous, &cluster.address("c1"));
        let health = HealthClient::new(api.clone()).check(HealthCheckRequest::default()).await.unwrap();
        assert_eq!(health.get_ref().status(), ServingStatus::Serving);

        for channel in [api.clone(), dial(&node, &cluster.address("c1"))] {
            let refusal = SchedulerClient::new(channel).list_jobs(ListJobsRequest::default()).await.unwrap_err();
            assert_eq!(refusal.code(), Code::Unauthenticated);
        }
        let mut attach = Request::new(tokio_stream::empty());
        attach.metadata_mut().insert("authorization", bearer.parse().unwrap());
        assert_eq!(NodeLinkClient::new(api.clone()).attach(attach).await.unwrap_err().code(), Code::Unauthenticated);
        let as_peer =
            async |dialer| PeerClient::new(dial(dialer, &peer_port)).read_clock(ReadClockRequest {}).await.unwrap_err();
        assert_eq!(as_peer(&node).await.code(), Code::PermissionDenied);
        assert!(
            std::error::Error::source(&as_peer(&anonymous).await).is_some(),
            "TLS lets nobody in without a certificate"
        );

        let reflect = async |authorization: &str| {
            let message_request = Some(MessageRequest::FileContainingSymbol("rackem.v1.Scheduler".into()));
            let mut request =
                Request::new(tokio_stream::iter([ServerReflectionRequest { host: String::new(), message_request }]));
            request.metadata_mut().insert("authorization", authorization.parse().unwrap());
            ServerReflectionClient::new(api.clone()).server_reflection_info(request).await?.into_inner().message().await
        };
        assert_eq!(reflect("Bearer wrong").await.unwrap_err().code(), Code::Unauthenticated);
        assert!(format!("{:?}", reflect(&bearer).await.unwrap().unwrap()).contains("FileDescriptorResponse"));
    });
}

#[test]
fn healthz_answers_over_https() {
    let cluster = Cluster::start("--controllers 3 --trays 1", "");
    let get = || cluster.https("c1", "").call("HEAD /healthz", "").0;
    until("c1 is healthy", || (get() == 200).then_some(()));
    assert_eq!(cluster.https("c1", "").call("GET /healthz", ""), (200, "OK\n".into()));
    ["c2", "c3"].into_iter().for_each(|name| cluster.kill(name));
    until("c1 is not healthy", || (get() == 503).then_some(()));
    assert_eq!(cluster.https("c1", "").call("GET /healthz", "").1, "no leader\n");
}

#[test]
fn users_see_the_queue_and_nothing_more_of_each_other() {
    let cluster = Cluster::start("--trays 1", "");
    let [owner, other] = ["user-one", "user-two"].map(|name| cluster.user(name));
    let by = |file: &Path, words: &str| Ran::of(cluster.command(words).env("RACKEM_CONFIG", file));
    assert_eq!(by(&owner, "run -- echo private").ok(), "private\n");

    assert!(by(&owner, "job 1 --json").ok().contains("private"));
    for listing in ["job 1 --json", "jobs --all --json"] {
        let seen = by(&other, listing).ok();
        assert!(seen.contains("user-one") && !seen.contains("private"));
    }
    assert_eq!(by(&other, "jobs --all --json --user user-two").ok(), "[]\n");
    for words in ["logs 1", "cancel 1", "hold 1", "release 1", "requeue 1"] {
        by(&other, words).fails(1, "job 1 belongs to user-one");
    }
    for words in [
        "node drain r1t01",
        "config apply config.toml --dry-run",
        "token create --user x",
        "token list",
        "token revoke x",
    ] {
        by(&other, words).fails(1, "only an operator");
    }
    assert_eq!(cluster.rackem("logs 1").ok(), "private\n");

    for token in cluster.json("token list").as_array().unwrap() {
        let revoked = cluster.rackem(&format!("token revoke {}", token["id"].as_str().unwrap()));
        if token["role"] == "operator" { revoked.fails(1, "last operator's token") } else { drop(revoked.ok()) }
    }
    by(&owner, "jobs").fails(1, "the token is not valid");
}

#[test]
fn another_clusters_ca_is_named_as_the_trouble() {
    let cluster = Cluster::start("--trays 1", "");
    cluster.rackem("cluster init --dir other --controller c1=127.0.0.1:9").ok();
    let file = cluster.client_file("wrong.toml", |config| config.ca = cluster.path("other/ca.pem"));
    Ran::of(cluster.command("jobs").env("RACKEM_CONFIG", file)).fails(2, "`ca` is not this cluster's");
}

#[test]
fn secrets_are_readable_only_by_their_owner() {
    fn check(path: &Path, token: &str, found: &mut usize) {
        if path.is_dir() {
            return path.read_dir().unwrap().for_each(|entry| check(&entry.unwrap().path(), token, found));
        }
        let text = if path.is_file() {
            String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
        } else {
            String::new()
        };
        if text.contains("PRIVATE KEY") || text.contains(token) {
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{}", path.display());
            *found += 1;
        }
    }
    let cluster = Cluster::start("--trays 1", "");
    let mut found = 0;
    check(&cluster.path("dev"), &cluster.config().token, &mut found);
    // The keys of the CA, the controller and the node; the token, and the client file.
    assert_eq!(found, 6);
    for folder in ["dev/controllers/c1", "dev/nodes/r1t01", "dev/logs"] {
        assert_eq!(cluster.path(folder).metadata().unwrap().permissions().mode() & 0o077, 0);
    }
}
