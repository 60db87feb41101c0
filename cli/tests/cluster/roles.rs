//! Every RPC and every route, called as every role and as nobody.
//!
//! The tables say who gets past the checks of identity. Whatever a role is told, it is not told another's secrets.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use prost::Message;
use prost::bytes::{Buf, BufMut};
use rackem_proto::api::*;
use rackem_proto::dial::Dialer;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::{Code, Request, Status};

use crate::harness::*;
use crate::web::{link_of, session_of};

/// In job 1's command, environment and output.
const SECRET: &str = "only-the-owners";

/// `job` has the token of job 1, which is `owner`'s. `other-job` has that of another job of the same user.
/// `link` and `session` have the web page's passes for a token of `owner`'s.
const CALLERS: &str = "nobody forger expired revoked user manager owner operator job other-job link session \
    controller-joiner node-joiner login-joiner node login controller";
const PEOPLE: &str = "user manager owner operator";
const READERS: &str = "user manager owner operator job other-job";
const PAGE: &str = "user manager owner operator session";
const PAGE_AND_JOBS: &str = "user manager owner operator job other-job session";
const PAGE_AND_JOINERS: &str = "user manager owner operator session controller-joiner node-joiner login-joiner";
const OWNERS: &str = "owner operator job";
const OPERATOR: &str = "operator";

fn with(message: impl Message) -> Vec<u8> {
    message.encode_to_vec()
}

/// Each RPC, who may call it, and a request that does no harm.
fn rpcs() -> Vec<(String, String, Vec<u8>)> {
    let (job_id, none) = (1, Vec::new);
    let spec = JobSpec {
        command: vec!["true".into()],
        working_dir: "/".into(),
        account: "lab/a".into(),
        ..Default::default()
    };
    let step = StepSpec { command: vec!["true".into()], ..Default::default() };
    let start = StepStart { job_id, key: "key".into(), spec: Some(step), ..Default::default() };
    let shares = vec![NewShare { account: "lab/a".into(), share: "2".into() }];
    let scheduler = [
        ("CheckJob", PEOPLE, with(CheckJobRequest { spec: Some(spec.clone()) })),
        ("GetScript", OWNERS, with(GetScriptRequest { job_id })),
        ("ListSteps", READERS, with(ListStepsRequest { job_id })),
        ("Submit", PEOPLE, with(SubmitRequest { spec: Some(spec), held: true, ..Default::default() })),
        (
            "ControlJob",
            "owner operator job session",
            with(ControlJobRequest { job_id, action: JobAction::Release.into(), ..Default::default() }),
        ),
        ("UpdateJob", OWNERS, with(UpdateJobRequest { job_id, comment: Some("c".into()), ..Default::default() })),
        ("SignalJob", OWNERS, with(SignalJobRequest { job_id, signal: 18, ..Default::default() })),
        ("RunStep", OWNERS, with(RunStepRequest { item: Some(run_step_request::Item::Start(start)) })),
        (
            "ForwardPort",
            "owner operator",
            with(ForwardPortRequest {
                item: Some(forward_port_request::Item::Start(ForwardStart { job_id, ..Default::default() })),
            }),
        ),
        ("ReadOutput", "owner operator session", with(ReadOutputRequest { job_id, ..Default::default() })),
        ("GetJob", PAGE_AND_JOBS, with(GetJobRequest { job_id })),
        ("GetJobUsage", PAGE_AND_JOBS, with(GetJobUsageRequest { job_id })),
        ("WatchJob", READERS, with(WatchJobRequest { job_id })),
        ("GetWhy", PAGE_AND_JOBS, with(GetWhyRequest { job_id })),
        ("ListJobs", READERS, none()),
        ("ListNodes", PAGE_AND_JOBS, none()),
        ("ListPartitions", READERS, none()),
        ("GetCapacity", READERS, none()),
        ("GetTopology", PAGE_AND_JOBS, none()),
        ("ProbeLeader", READERS, none()),
        ("ListJobSummaries", PAGE, none()),
        ("GetReport", PEOPLE, none()),
        ("GetTopologyHistory", PEOPLE, none()),
        ("GetTopologyModel", PEOPLE, none()),
        ("ListBudgets", PAGE, none()),
        ("ListReservations", PAGE, none()),
        ("GetCluster", PAGE_AND_JOBS, none()),
        ("GetConfig", PEOPLE, none()),
        ("WatchEvents", PAGE, none()),
        ("ListAudit", OPERATOR, none()),
        ("GetCaller", PAGE_AND_JOINERS, none()),
        ("GetWebPass", "user manager owner operator link", with(GetWebPassRequest { session: true })),
        ("SetShares", "manager operator", with(SetSharesRequest { shares, ..Default::default() })),
        ("ControlNodes", OPERATOR, none()),
        ("CheckNodes", OPERATOR, none()),
        ("GetNodeCheck", OPERATOR, none()),
        ("ApplyTopology", OPERATOR, with(ApplyTopologyRequest { dry_run: true, ..Default::default() })),
        ("RefreshTopology", OPERATOR, none()),
        ("CreateReservation", OPERATOR, none()),
        ("DeleteReservation", OPERATOR, none()),
        ("RemoveController", OPERATOR, none()),
        ("TransferLeadership", OPERATOR, with(TransferLeadershipRequest { to: "c1".into(), from: String::new() })),
        ("Backup", OPERATOR, none()),
        // A wait that is refused, so that no rotation begins.
        (
            "RotateCa",
            OPERATOR,
            with(RotateCaRequest {
                wait: std::time::Duration::from_secs(1 << 20).try_into().ok(),
                ..Default::default()
            }),
        ),
        ("ApplyConfig", OPERATOR, with(ApplyConfigRequest { dry_run: true, ..Default::default() })),
        ("CreateToken", OPERATOR, none()),
        ("ListTokens", OPERATOR, none()),
        ("RevokeToken", OPERATOR, none()),
        ("SetUserDisabled", OPERATOR, none()),
        ("ListDisabledUsers", OPERATOR, none()),
        ("BeginOidcLogin", CALLERS, none()),
        ("FinishOidcLogin", CALLERS, none()),
        ("ListCertificates", OPERATOR, none()),
        ("RevokeCertificates", OPERATOR, none()),
        ("AddController", "operator controller-joiner", none()),
        ("Enrol", "node-joiner login-joiner", none()),
    ];
    let others = [
        ("rackem.node.v1.NodeLink", "Attach SendOutput Tunnel Ping", "node"),
        ("rackem.node.v1.Hosts", "Renew", "node login"),
        ("rackem.node.v1.Hosts", "Reissue", CALLERS),
        ("rackem.node.v1.Hosts", "Vouch AwaitGroupQuestion ReportGroups", "login"),
        (
            "rackem.peer.v1.Peer",
            "Meet Ask Append Vote PreVote InstallSnapshot TransferLeader ReadClock Describe ShareCa",
            "controller",
        ),
        ("grpc.health.v1.Health", "Check Watch", CALLERS),
        ("grpc.reflection.v1.ServerReflection", "ServerReflectionInfo", PEOPLE),
        ("grpc.reflection.v1alpha.ServerReflection", "ServerReflectionInfo", PEOPLE),
        // It ends the session, so it comes last.
        ("rackem.v1.Scheduler", "EndWebSession", "session"),
    ];
    let others = others.into_iter().flat_map(|(service, names, allowed)| {
        names.split(' ').map(move |name| (format!("/{service}/{name}"), allowed.to_owned(), none()))
    });
    let scheduler =
        scheduler.map(|(name, allowed, request)| (format!("/rackem.v1.Scheduler/{name}"), allowed.to_owned(), request));
    scheduler.into_iter().chain(others).collect()
}

/// Each route as its router names it, a call to it, and who may make that. A call may end in a JSON body.
const ROUTES: &[(&str, &str, &str)] = &[
    ("/healthz", "GET /healthz", CALLERS),
    ("/metrics", "GET /metrics", PEOPLE),
    ("/v1/generate", "POST /v1/generate", OPERATOR),
    ("/v1/topology", "GET /v1/topology?uid=1", PEOPLE),
    ("/v1/lookup", "POST /v1/lookup", PEOPLE),
    ("/", "GET /", CALLERS),
    ("/web/files/{name}", "GET /web/files/none", CALLERS),
    ("/web/oidc/provider", "GET /web/oidc/provider", CALLERS),
    ("/web/oidc/begin", "POST /web/oidc/begin", CALLERS),
    ("/web/oidc/finish", "POST /web/oidc/finish", CALLERS),
    ("/web/v1/session", "GET /web/v1/session", "user manager owner operator link"),
    ("/web/v1/racks", "GET /web/v1/racks", PAGE),
    ("/web/v1/queue", "GET /web/v1/queue", PAGE),
    ("/web/v1/job", "GET /web/v1/job?id=1", PAGE_AND_JOBS),
    ("/web/v1/output", "GET /web/v1/output?id=1", "owner operator session"),
    ("/web/v1/budgets", "GET /web/v1/budgets", PAGE),
    ("/web/v1/controllers", "GET /web/v1/controllers", PAGE_AND_JOBS),
    ("/web/v1/caller", "GET /web/v1/caller", PAGE_AND_JOINERS),
    ("/web/v1/node", "GET /web/v1/node?name=r1t01", PAGE),
    ("/web/v1/events", "GET /web/v1/events", PAGE),
    ("/web/v1/reservations", "GET /web/v1/reservations", PAGE),
    ("/web/v1/history", "GET /web/v1/history", PAGE),
    ("/web/v1/matches", "GET /web/v1/matches?id=1&find=only", "owner operator session"),
    (
        "/web/v1/control-job",
        r#"POST /web/v1/control-job {"request_id":"a","action":"release","id":1}"#,
        "owner operator job session",
    ),
    (
        "/web/v1/control-nodes",
        r#"POST /web/v1/control-nodes {"request_id":"b","action":"resume","nodes":"r1t01"}"#,
        OPERATOR,
    ),
    (
        "/web/v1/set-share",
        r#"POST /web/v1/set-share {"request_id":"c","account":"lab/a","share":"2"}"#,
        "manager operator",
    ),
    // It ends the session, so it comes last.
    ("/web/v1/sign-out", "POST /web/v1/sign-out {}", "session"),
];

/// Every file below the project's `folder`, with its text.
fn sources(folder: &Path) -> Vec<(PathBuf, String)> {
    let entries = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(folder).read_dir().unwrap().flatten();
    let read = |entry: std::fs::DirEntry| match (entry.path().is_dir(), folder.join(entry.file_name())) {
        (true, path) => sources(&path),
        (false, path) => vec![(path, std::fs::read_to_string(entry.path()).unwrap_or_default())],
    };
    entries.flat_map(read).collect()
}

#[test]
fn the_tables_have_every_rpc_and_every_route() {
    let mut declared = BTreeSet::new();
    for (_, text) in sources(Path::new("proto/rackem")) {
        let (mut package, mut service) = ("", "");
        for line in text.lines() {
            match line.trim().split([' ', ';', '(']).collect::<Vec<_>>()[..] {
                ["package", name, ..] => package = name,
                ["service", name, ..] => service = name,
                ["rpc", name, ..] => drop(declared.insert(format!("/{package}.{service}/{name}"))),
                _ => {}
            }
        }
    }
    assert_eq!(
        declared,
        rpcs().into_iter().map(|(path, ..)| path).filter(|path| path.starts_with("/rackem")).collect()
    );

    let served = rackem_discovery::service::PATHS
        .into_iter()
        .chain(rackem_server::web::PATHS)
        .chain(rackem_server::web::oidc::PATHS)
        .chain(rackem_server::metrics::PATHS)
        .chain(["/healthz"]);
    assert_eq!(BTreeSet::from_iter(served), ROUTES.iter().map(|(path, ..)| *path).collect());
    // A route that is added anywhere else is in none of those lists.
    let mut routers = Vec::new();
    for (path, text) in sources(Path::new("controller/server/src")) {
        let count: usize =
            [".route(", ".route_service(", ".nest(", ".fallback("].map(|call| text.matches(call).count()).iter().sum();
        routers.extend(
            (count > 0).then(|| format!("{} {count}", path.strip_prefix("controller/server/src").unwrap().display())),
        );
    }
    routers.sort();
    assert_eq!(
        routers,
        [
            "discovery/alone.rs 2",
            "discovery/routes.rs 1",
            "metrics/mod.rs 1",
            "ports/probe.rs 1",
            "web/mod.rs 1",
            "web/oidc.rs 1"
        ]
    );
}

#[derive(Clone, Copy)]
struct Raw;

impl Codec for Raw {
    type Encode = Vec<u8>;
    type Decode = Vec<u8>;
    type Encoder = Raw;
    type Decoder = Raw;

    fn encoder(&mut self) -> Raw {
        Raw
    }

    fn decoder(&mut self) -> Raw {
        Raw
    }
}

impl Encoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, item: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&item);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Vec<u8>>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining()).to_vec()))
    }
}

/// Whether the call was let in, and its first answer.
async fn call(channel: tonic::transport::Channel, token: &str, path: &str, message: Vec<u8>) -> (bool, String) {
    let mut request = Request::new(tokio_stream::iter([message]));
    if !token.is_empty() {
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    }
    let mut client = tonic::client::Grpc::new(channel);
    client.ready().await.unwrap();
    match async { client.streaming(request, path.parse().unwrap(), Raw).await?.into_inner().message().await }.await {
        Ok(answer) => (true, String::from_utf8_lossy(&answer.unwrap_or_default()).into()),
        // Raft's port drops a connection that has no certificate.
        Err(status) if std::error::Error::source(&status).is_some() => (false, format!("{status:?}")),
        Err(status) => {
            assert_ne!(status.code(), Code::Unimplemented, "{path}");
            (![Code::Unauthenticated, Code::PermissionDenied].contains(&status.code()), status.message().into())
        }
    }
}

/// What the caller shows: a token, or the certificate in a folder.
fn credentials(cluster: &Cluster, caller: &str) -> (String, Dialer) {
    let anonymous = Dialer::new(cluster.read("dev/ca.pem").as_bytes());
    let certified = |folder: &str| {
        let [certificate, key] = ["cert", "key"].map(|file| cluster.read(&format!("{folder}/{file}.pem")));
        (String::new(), anonymous.clone().with_identity(certificate.as_bytes(), key.as_bytes()))
    };
    let create = |flags: &str| cluster.rackem(&format!("token create --user {flags}")).ok().trim().to_owned();
    let token = match caller {
        "controller" => return certified("dev/controllers/c1"),
        "node" | "login" => {
            cluster.enrol(&format!("--role {caller}"), &format!("--name {caller} --dir {caller}")).ok();
            return certified(caller);
        }
        "nobody" => String::new(),
        "forger" => rackem_client::new_secret(),
        "expired" => create("expired --role operator --ttl 1ms"),
        "revoked" => {
            let token = create("revoked --role operator");
            cluster.rackem("token revoke --user revoked").ok();
            token
        }
        "operator" => cluster.config().token,
        "job" | "other-job" => rackem_client::Config::load(&cluster.path(&format!("{caller}.toml"))).unwrap().token,
        "user" | "manager" | "owner" => create(&format!("the-{caller}")),
        "link" => link_of(cluster, &cluster.user("the-owner")),
        "session" => session_of(cluster, &link_of(cluster, &cluster.user("the-owner"))),
        joiner => {
            let whole =
                cluster.rackem(&format!("cluster join-token --role {}", joiner.trim_end_matches("-joiner"))).ok();
            let text = base64::Engine::decode(
                &base64::prelude::BASE64_URL_SAFE_NO_PAD,
                whole.trim().split_once('_').unwrap().1,
            );
            String::from_utf8(text.unwrap()).unwrap().lines().next().unwrap().to_owned()
        }
    };
    (token, anonymous)
}

#[test]
fn each_role_gets_in_where_the_tables_say_and_nowhere_else() {
    let cluster = Cluster::start("--trays 1", "[budgets.lab], managers = ['the-manager'], [budgets.'lab/a']");
    let owner = cluster.user("the-owner");
    for (name, secret) in [("job", SECRET), ("other-job", "")] {
        let script =
            format!("echo {secret}; cp $RACKEM_ATTEMPT_CONFIG {name}.toml; echo >{name}; {}", wait_for("never"));
        let mut submit = cluster.script("submit --gpus-per-node 1 --account lab/a", &script);
        let id = Ran::of(submit.env("RACKEM_CONFIG", &owner).env("PASSWORD", secret)).ok();
        cluster.lines(name, 1);
        cluster.reach(id.trim().parse().unwrap(), "running");
    }
    let peer_port = rackem_setup::settings::Settings::load(&cluster.path("dev/controllers/c1")).unwrap().listen.peer;

    let (mut wrong, mut told) = (Vec::new(), BTreeSet::new());
    for caller in CALLERS.split_whitespace() {
        let (token, dialer) = credentials(&cluster, caller);
        let mut judge = |what: &str, allowed: &str, (got_in, answer): (bool, String)| {
            if got_in != allowed.split_whitespace().any(|one| one == caller) {
                wrong.push(format!("{what} as {caller}: got in: {got_in}: {answer:.200}"));
            }
            told.extend(answer.contains(SECRET).then_some(caller));
        };
        block_on(async {
            let api = dialer.endpoint(&cluster.address("c1")).unwrap().connect_lazy();
            for (path, allowed, request) in rpcs() {
                let peers = || dialer.endpoint(&peer_port.to_string()).unwrap().connect_lazy();
                let channel = if path.starts_with("/rackem.peer") { peers() } else { api.clone() };
                judge(&path, &allowed, call(channel, &token, &path, request).await);
            }
        });
        // The calls above have used the link and ended the session.
        let token = if ["link", "session"].contains(&caller) { credentials(&cluster, caller).0 } else { token };
        let https = cluster.https("c1", &token);
        for (_, request, allowed) in ROUTES {
            let (status, answer) = match request.find(" {") {
                Some(end) => https.call_with_json(&request[..end], &request[end..]),
                None => https.call_as_bearer(request, "{}"),
            };
            judge(request, allowed, (![401, 403].contains(&status), answer));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert_eq!(told, OWNERS.split(' ').chain(["session"]).collect());
}
