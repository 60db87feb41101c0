//! Topograph's API as its clients use it, and what a caller may not choose.

use http::HeaderMap;
use rackem_discovery::service::{Access, token};
use serde_json::{Value, json};

use super::rig::{PROGRAM, Rig, racks};
use crate::kubernetes::{FEATURES, StandIn};

fn test(params: Value) -> Value {
    json!({"provider": {"name": "test", "params": params}, "engine": {"name": "slurm"}})
}

#[track_caller]
fn assert_answer((status, text): (u16, String), expected: u16, part: &str) {
    assert!(status == expected && text.contains(part), "expected {expected} and {part:?}: {status} {text}");
}

#[tokio::test]
async fn a_request_is_accepted_polled_and_looked_up() {
    let (rig, body) = (Rig::new(""), test(Value::Null));
    assert_answer(rig.post("/v1/lookup", &body).await, 404, "not found\n");
    // FNV-1a 64 of the request's compact form, worked out apart from this code.
    assert_eq!(rig.post("/v1/generate", &body).await, (202, "c084c78a61a266a9".into()));
    assert_eq!(rig.post("/v1/lookup", &body).await, (202, "request ID c084c78a61a266a9 has been created\n".into()));
    assert_answer(rig.result("c084c78a61a266a9").await, 200, "SwitchName=S1 Switches=S[2-3]\n");
    assert_answer(rig.post("/v1/lookup", &body).await, 200, "SwitchName=S1");
    assert_eq!(rig.get("/v1/topology?uid=123").await, (404, "request ID 123 not found\n".into()));
    let (_, metrics) = rig.get("/metrics").await;
    for line in [
        "topograph_request_duration_seconds_count{provider=\"test\",engine=\"slurm\",status=\"200\"} 1",
        "_count{method=\"POST\",path=\"/v1/generate\",proto=\"HTTP/1.1\",status=\"202\"} 1",
        "rackem_topology_last_success_age_seconds{origin=\"api\"}",
    ] {
        assert!(metrics.contains(line), "{metrics}");
    }
}

#[tokio::test]
async fn mistakes_get_topographs_statuses() {
    let rig = Rig::new("");
    assert_answer(rig.get("/v1/generate").await, 405, "only POST");
    assert_answer(rig.post("/v1/topology", &json!({})).await, 405, "only GET");
    assert_answer(rig.get("/v1/topology").await, 400, "uid");
    assert_answer(rig.call_as(Access::Generate, "POST /v1/generate", "{\n\"nodes\": 7}").await, 400, "line 2");
    assert_answer(rig.call_as(Access::Generate, "POST /v1/generate", "").await, 400, "names no provider");
    assert_answer(rig.call_as(Access::Generate, "POST /v1/generate", vec![b' '; 33 << 20]).await, 413, "32 MiB");
    assert_answer(rig.call_as(Access::Read, "POST /v1/generate", "").await, 403, "only read");
    assert_answer(
        rig.generate(json!({"provider": {"name": "x"}, "engine": {"name": "slurm"}})).await,
        400,
        "there are",
    );
    let forced = |key: &str| test(json!({key: 418, "errorMessage": "forced"}));
    assert_answer(rig.post("/v1/generate", &forced("generateResponseCode")).await, 418, "forced");
    assert_answer(rig.generate(forced("topologyResponseCode")).await, 418, "forced");
    // A mistake in a parameter is the request's result.
    let body = json!({"provider": {"name": "test"}, "engine": {"name": "slurm", "params": {"plugin": "ring"}}});
    let (status, id) = rig.post("/v1/generate", &body).await;
    assert_eq!(status, 202);
    assert_answer(rig.result(&id).await, 400, "plugin");
}

#[tokio::test]
async fn repeats_merge_but_other_nodes_and_credentials_do_not() {
    let rig = Rig::new(&format!("nodes = 'provider'\n{PROGRAM}"));
    rig.write("model.json", racks("ab"));
    let body = |node: &str, token: &str| {
        let provider = json!({"name": "program", "creds": {"token": token}});
        json!({"provider": provider, "engine": {"name": "slurm"}, "nodes": [{"instances": {node: node}}]})
    };
    let mut ids = Vec::new();
    for (node, token) in [("a1", "one"), ("a1", "one"), ("a1", "one"), ("b1", "one"), ("a1", "two")] {
        ids.push(rig.post("/v1/generate", &body(node, token)).await.1);
    }
    ids.dedup();
    for (id, node) in ids.iter().zip(["a1", "b1", "a1"]) {
        assert_answer(rig.result(id).await, 200, &format!("Nodes={node}\n"));
    }
    assert_eq!((ids.len(), rig.read("runs").lines().count()), (3, 3));
    assert!(rig.read("runs").contains(r#"{"version":1,"nodes":[{"node":"b1","instance":"b1","region":null}]}"#));
    let bare = json!({"provider": {"name": "program"}, "engine": {"name": "slurm"}});
    assert_answer(rig.post("/v1/lookup", &bare).await, 200, "Nodes=a1\n");
}

#[tokio::test]
async fn a_passing_failure_is_tried_five_times_and_raises_the_alarm() {
    let rig = Rig::new(&format!("nodes = 'provider'\n{PROGRAM}"));
    let body = json!({"provider": {"name": "program"}, "engine": {"name": "graph"}});
    assert_answer(rig.generate(body).await, 502, "model.json");
    assert_eq!(rig.read("runs").lines().count(), 5);
    assert_answer(rig.get("/metrics").await, 200, "rackem_topology_alarm{origin=\"api\"} 1");
}

#[tokio::test]
async fn waiting_requests_are_bounded() {
    let rig = Rig::new("delay = '1h'\nmax_delay = '1h'");
    for number in 0..100 {
        assert_eq!(rig.post("/v1/generate", &test(json!({"n": number}))).await.0, 202);
    }
    assert_answer(rig.post("/v1/generate", &test(json!({"n": 100}))).await, 429, "100 requests");
    assert_eq!(rig.post("/v1/generate", &test(json!({"n": 7}))).await.0, 202);
}

#[tokio::test]
async fn a_caller_chooses_no_file_program_or_url() {
    let settings = "inputs = 'models'\nnodes = 'provider'\n[providers.test]\n[providers.netq]\napiUrl = 'http://127.0.0.1:1'\n\
                    [engines.slurm]\ntopologyConfigPath = 'topology.conf'\n";
    let rig = Rig::new(&format!("{settings}{PROGRAM}"));
    std::fs::create_dir(rig.folder.path().join("models")).unwrap();
    for name in ["models/site.yaml", "private.yaml"] {
        rig.write(name, "switches: {s: {switches: [l]}}\nblocks: [{switch: l, nodes: [n1]}]");
    }
    let private = rig.folder.path().join("private.yaml");
    let body = |provider: &str, own: Value, engine: &str, engines: Value| json!({"provider": {"name": provider, "params": own}, "engine": {"name": engine, "params": engines}});
    let none = || Value::Null;
    for (body, cause) in [
        (body("test", json!({"credentialsPath": private}), "graph", none()), "credentialsPath"),
        (body("test", none(), "slurm", json!({"topology_config_path": "other.conf"})), "topologyConfigPath"),
        (
            body("test", json!({"topologyResponseCode": "x"}), "graph", json!({"topologyConfigPath": "x"})),
            "cannot choose",
        ),
        (body("test", none(), "slurm", json!({"reconfigure": true})), "reconfigure"),
        (body("test", none(), "slurm", json!({"scontrol": "true"})), "scontrol"),
        (body("program", json!({"command": "true"}), "graph", none()), "command"),
        (body("netq", json!({"apiUrl": "http://127.0.0.1:2"}), "graph", none()), "apiUrl"),
        (body("infiniband-bm", none(), "graph", none()), "add [providers.infiniband-bm]"),
        (body("aws-sim", none(), "slurm", json!({"topologyConfigPath": "topology.conf"})), "can only give an answer"),
        (body("test", none(), "k8s", none()), "add [engines.k8s]"),
        (
            json!({"provider": {"name": "test"}, "domains": {"name": "aws"}, "engine": {"name": "graph"}}),
            "[providers.aws]",
        ),
    ] {
        assert_answer(rig.post("/v1/generate", &body).await, 403, cause);
    }
    for name in [json!(private), json!("../private.yaml")] {
        assert_answer(
            rig.generate(body("test", json!({"modelFileName": name}), "graph", none())).await,
            400,
            "no file",
        );
    }
    let trial = body("aws-sim", json!({"modelFileName": "site.yaml"}), "slurm", none());
    assert_answer(rig.generate(trial).await, 200, "SwitchName=l Nodes=n1\n");
    assert_eq!(rig.read("topology.conf"), "");
    let same_path = json!({"topologyConfigPath": "topology.conf", "reconfigure": false});
    let allowed = body("test", json!({"modelFileName": "tests/site.yaml"}), "slurm", same_path);
    assert_eq!(rig.generate(allowed).await, (200, "OK\n".into()));
    assert!(rig.read("topology.conf").contains("SwitchName=l Nodes=n1\n"));
}

#[tokio::test]
async fn what_the_service_publishes_no_variation_replaces() {
    let server = StandIn::with_site().await;
    let kubeconfig = &server.params(json!({}))["kubeconfig"];
    let engines =
        format!("[engines.slurm]\ntopologyConfigPath = 'topology.conf'\n[engines.k8s]\nkubeconfig = {kubeconfig}\n");
    let rig =
        Rig::new(&format!("provider = 'program'\nnodes = 'provider'\npublish = ['slurm', 'k8s']\n{engines}{PROGRAM}"));
    rig.write("model.json", racks("n"));
    assert_eq!(rig.generate(json!({"Provider": {"Params": {"unused": 1}}})).await, (200, "OK\n".into()));
    let (published, some) = (rig.read("topology.conf"), json!([{"instances": {"n1": "n1"}}]));
    for (body, part) in [
        (json!({"nodes": some}), "Nodes=n1\n"),
        (json!({"provider": {"params": {"trimTiers": 1}}}), "SwitchName=leaf-n"),
        (json!({"engine": {"params": {"plugin": "topology/block"}}}), "BlockSizes=4"),
        (json!({"PROVIDER": {"NAME": "test"}}), "SwitchName=S1"),
    ] {
        assert_answer(rig.generate(body).await, 200, part);
    }
    assert_answer(rig.generate(json!({"engine": {"name": "k8s"}, "nodes": some})).await, 403, "publishes there itself");
    assert_eq!(rig.read("topology.conf"), published);
    assert_answer(rig.get("/metrics").await, 200, "rackem_topology_nodes{with=\"domain\"} 4");
}

#[tokio::test]
async fn a_file_is_guarded_whatever_the_parameters() {
    let rig = Rig::new(&format!("nodes = 'provider'\n[engines.graph]\ntopologyConfigPath = 'graph.json'\n{PROGRAM}"));
    let body =
        |trim| json!({"provider": {"name": "program", "params": {"trimTiers": trim}}, "engine": {"name": "graph"}});
    rig.write("model.json", racks("abc"));
    assert_eq!(rig.generate(body(0)).await.0, 200);
    rig.write("model.json", racks("a"));
    assert_answer(rig.generate(body(1)).await, 502, "down from 12");
}

#[tokio::test]
async fn a_request_for_some_nodes_leaves_the_others_as_they_are() {
    let (server, rig) = (StandIn::with_site().await, Rig::new(PROGRAM));
    rig.write("model.json", racks("n"));
    for nodes in [Value::Null, json!([{"instances": {"n1": "n1"}}])] {
        for name in ["k8s", "nfd"] {
            let engine = json!({"name": name, "params": server.engine_params(name, json!({}))});
            let body = json!({"provider": {"name": "program"}, "engine": engine, "nodes": nodes, "engin": 1});
            assert!(rig.run(&body).await.unwrap().warnings.contains(&"a request has no key engin".into()));
        }
        assert_eq!(server.column("labels", "accelerator.topograph.run/domain").await, "n n n n - -");
        assert_eq!(server.list(FEATURES).await.len(), 4);
    }
}

#[tokio::test]
async fn a_secret_is_in_no_answer_and_no_record() {
    let echo = "[providers.program]\ncredentialsPath = 'secrets.yaml'\ncommand = ['sh', '-c', 'cat $0/model.json || { echo bad 0071 hunter2 >&2; exit 1; }', 'FOLDER']";
    let rig = Rig::new(&format!("nodes = 'provider'\n{echo}"));
    let body = |creds: Value| json!({"provider": {"name": "program", "creds": creds}, "engine": {"name": "slurm"}});
    rig.write("secrets.yaml", "user: ada\r\nPassword: 0071\r\n");
    assert_answer(rig.generate(body(Value::Null)).await, 502, "bad [hidden] hunter2");
    assert_answer(rig.generate(body(json!({"token": "hunter2"}))).await, 502, "bad 0071 [hidden]");
    assert_eq!(rig.generate(body(json!("hunter2"))).await, (400, "the request: creds must be an object\n".into()));
    rig.write("secrets.yaml", "user: ada\npassword: [hunter2");
    let (status, text) = rig.generate(body(Value::Null)).await;
    assert!(status == 400 && text.contains("secrets.yaml, line 2") && !text.contains("hunter2"), "{text}");

    rig.write("model.json", racks("a"));
    assert_eq!(rig.generate(body(json!({"token": "hunter2"}))).await.0, 200);
    let records =
        Vec::from_iter(rig.folder.path().join("history").read_dir().unwrap().map(|entry| entry.unwrap().path()));
    assert_eq!(records.len(), 2);
    assert!(records.iter().all(|path| !String::from_utf8_lossy(&std::fs::read(path).unwrap()).contains("hunter2")));
}

#[test]
fn a_token_comes_as_a_bearer_or_as_either_half_of_basic() {
    let read = |value: &str| token(&HeaderMap::from_iter([(http::header::AUTHORIZATION, value.parse().unwrap())])).ok();
    // any:T, T: and T
    for value in ["Bearer T", "bearer  T", "Basic YW55OlQ=", "BASIC VDo=", "Basic VA=="] {
        assert_eq!(read(value).as_deref(), Some("T"), "{value}");
    }
    assert_eq!([read("Digest T"), read("Basic !"), token(&HeaderMap::new()).ok()], [None, None, None]);
}
