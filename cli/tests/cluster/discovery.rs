//! Topology discovery on a live cluster, and by itself.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::harness::{Cluster, Ran, Running, blocks, until, wait_for, without_usage};
use crate::https::Https;

const DOMAIN: &str = "00000000-0000-4000-8000-00000000000";

fn reach_block(cluster: &Cluster, node: &str, block: &str) {
    until(&format!("{node} is in {block}"), || (cluster.node(node)["block"] == block).then_some(()));
}

#[test]
fn a_tray_with_a_new_clique_changes_block_across_a_leader_kill() {
    let cluster = Cluster::start("--controllers 3 --racks 2 --trays 3", "");
    cluster.rackem("topology refresh").ok();
    let jobs = ["-N 2 --nodelist r1t[01-02]", "-N 3 --segment 3"].map(|shape| cluster.submit(shape, &wait_for("go")));
    let before = jobs.map(|id| cluster.reach(id, "running"));

    // The report finds no leader, and then one that has never run a discovery.
    let leader = cluster.leader();
    cluster.kill(&leader);
    cluster.rackem("dev fault r1t03 clique 2").ok();
    reach_block(&cluster, "r1t03", "r1.2");
    let moved =
        json!({"change": "domain", "nodes": ["r1t03"], "from": format!("{DOMAIN}1.1"), "to": format!("{DOMAIN}1.2")});
    assert_eq!(cluster.json("topology diff")["changes"], json!([moved]));
    let conf =
        "BlockName=r1 Nodes=r1t[01-02]\nBlockName=r1.2 Nodes=r1t03\nBlockName=r2 Nodes=r2t[01-03]\nBlockSizes=3\n";
    assert_eq!(cluster.rackem("topology show --format conf").ok(), conf);

    // The leader dies once it has the report, perhaps before it has acted on it.
    cluster.restart(&leader);
    cluster.rackem("dev fault r1t03 clique 1").ok();
    cluster.rackem("dev fault r1t03 rack 2").ok();
    until("the report is in", || (cluster.node("r1t03")["nvlink_domain"] == format!("{DOMAIN}2.1")).then_some(()));
    let leader = cluster.leader();
    cluster.kill(&leader);
    reach_block(&cluster, "r1t03", "r2");
    assert_eq!(jobs.map(|id| without_usage(cluster.job(id))), before.map(without_usage));

    cluster.write("go", "");
    let wide = cluster.reach(cluster.submit("-N 4 --segment 4", "true"), "completed");
    assert!(wide["nodes"].as_array().unwrap().iter().all(|node| node["block"] == "r2"), "{wide}");
    assert_eq!(jobs.map(|id| cluster.reach(id, "completed")["attempt"].clone()), [1, 1]);
    cluster.restart(&leader);
    cluster.converge();
}

#[test]
fn any_controller_serves_topographs_api() {
    let cluster = Cluster::start("--controllers 3 --trays 2", "");
    let (operator, user) = (cluster.config().token, cluster.rackem("token create --user ada").ok());
    let body = r#"{"engine": {"name": "slurm", "params": {"plugin": "topology/block"}}}"#;
    let expected = format!("# block001={DOMAIN}1.1\nBlockName=block001 Nodes=r1t[01-02]\nBlockSizes=2\n");
    for name in ["c1", "c2", "c3"] {
        assert_eq!(cluster.https(name, &operator).generate(body), (200, expected.clone()));
        for (token, status) in [("", 401), ("rackem_wrong", 401), (&user, 403)] {
            assert_eq!(cluster.https(name, token).generate(body).0, status, "{name} {token}");
        }
        assert_eq!(cluster.https(name, "").call("GET /metrics", "").0, 401);
    }
    let metrics = || cluster.https(&cluster.leader(), &user).call("GET /metrics", "").1;
    until("it has the age", || metrics().contains("last_success_age_seconds{origin=\"service\"}").then_some(()));
    let chosen = r#"{"engine": {"name": "slurm", "params": {"topologyConfigPath": "/tmp/x"}}}"#;
    assert_eq!(cluster.https("c1", &operator).generate(chosen).0, 403);
    Ran::of(cluster.command("topology refresh").env("RACKEM_CONFIG", cluster.user("bob"))).fails(1, "only an operator");
    // The same provider from outside, with another engine.
    assert!(cluster.rackem("topology generate --provider rackem --engine kwok").ok().contains("name: r1t02"));
}

/// Racks 1 and 3 share a spine, and the instances have ids that only `node.toml` ties to the trays.
fn fabric(racks: &[u32]) -> Value {
    let tray = |rack: u32, n| json!({"id": format!("i-{rack}{n}"), "tiers": [format!("leaf{rack}"), format!("spine{}", rack % 2)]});
    json!({"version": 1, "instances": Vec::from_iter(racks.iter().flat_map(|rack| [1, 2].map(|n| tray(*rack, n))))})
}

#[test]
fn a_providers_switches_steer_placement_and_a_shrunken_fabric_does_not() {
    let mut cluster = Cluster::unstarted("");
    cluster.write("fabric.json", &fabric(&[1, 2, 3]).to_string());
    let command = json!(["cat", cluster.path("fabric.json")]);
    cluster.write(
        "discovery.toml",
        &format!("provider = 'program'\ndomains = 'rackem'\n[providers.program]\ncommand = {command}"),
    );
    cluster.launch("--racks 3 --trays 2 --discovery discovery.toml", &[]);
    for (rack, n) in (1..=3).flat_map(|rack| [(rack, 1), (rack, 2)]) {
        let (node, file) = (format!("r{rack}t0{n}"), format!("dev/nodes/r{rack}t0{n}/node.toml"));
        cluster.write(&file, &format!("instance = 'i-{rack}{n}'\n{}", cluster.read(&file)));
        cluster.restart(&node);
    }
    let leaves = || cluster.rackem("topology show --name switches --format conf").stdout.matches("t[01-02]").count();
    until("every tray is below its leaf", || (leaves() == 3).then_some(()));
    let near = || Ran::of(&mut cluster.script("run -N 4 --segment 2", "[ $RANK != 0 ] || echo $RACKEM_NODES")).ok();
    assert_eq!(near(), "r1t01,r1t02,r3t01,r3t02\n");

    cluster.write("fabric.json", &fabric(&[2]).to_string());
    cluster.rackem("topology refresh").fails(1, "a switch for 2 nodes, down from 6");
    assert!(cluster.rackem("topology history").ok().contains("ALARM since"));
    assert!(cluster.rackem("doctor cluster").stdout.contains("FAILED   discovery"));
    assert_eq!(leaves(), 3);
    cluster.rackem("topology refresh --accept-shrink").fails(0, "4 nodes with other switches");
    assert_eq!((leaves(), &cluster.json("topology history")["alarm"]), (1, &Value::Null));
    cluster.rackem("topology diff 1 999").fails(1, "there is no version 999");
}

/// A service in the folder `service`, and its URL.
fn serve(place: &Cluster, flags: &str) -> (Running, String) {
    let mut command = place.command(&format!("topology serve --dir service --listen 127.0.0.1:0 {flags}"));
    let mut service = Running(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    let url = BufReader::new(service.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    (service, url)
}

#[test]
fn the_service_runs_with_no_controller_as_the_manual_says() {
    let place = Cluster::unstarted("");
    let page = |language| {
        blocks("docs/operator/discovery.md", language).into_iter().find(|block| block.contains("site")).unwrap()
    };
    place.write("site.yaml", &page("yaml"));
    place.write("request.json", &page("json"));
    let expected = place.rackem("topology generate --request request.json").ok();
    assert!(expected.contains("BlockName=block002 Nodes=r2t[01-18]\n"), "{expected}");

    place.write("discovery.toml", "inputs = '.'\ndelay = '1ms'");
    let (_service, url) = serve(&place, "--config discovery.toml");
    let client = |file: &str| Https {
        url: url.clone(),
        ca: place.path("service/ca.pem"),
        token: place.read(file).trim().into(),
    };
    assert_eq!(client("service/token").generate(&page("json")), (200, expected));
    assert_eq!(client("service/read-token").generate(&page("json")).0, 403);
    assert_eq!(client("service/read-token").call("POST /v1/lookup", &page("json")).0, 200);
    assert_eq!([client("none").call("GET /metrics", "").0, client("none").call("GET /healthz", "").0], [401, 200]);
    assert_eq!(place.json("topology history --dir service")["versions"][0]["changes"], "36 nodes added");
    place.rackem("topology generate --request request.json --dir service").fails(1, "in use");
    place.rackem("topology generate --provider test --engine slum").fails(2, "there is no engine \"slum\"");
}

#[test]
fn the_service_takes_an_operators_own_certificate_and_tokens() {
    let place = Cluster::unstarted("");
    let rcgen::CertifiedKey { cert, signing_key } = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let (writer, reader) = ("the-token-that-writes", "the-token-that-reads");
    for (name, text) in [("cert", &*cert.pem()), ("key", &signing_key.serialize_pem()), ("r", reader), ("short", "x")] {
        place.write(name, text);
    }
    place.write("w", &format!("\u{feff}{writer}\r\n"));
    for (flags, cause) in [("--token-file short", "at least 16"), ("--cert key --key key", "key and key")] {
        place.rackem(&format!("topology serve --dir other --listen 127.0.0.1:0 {flags}")).fails(1, cause);
    }
    let (_service, url) = serve(&place, "--cert cert --key key --token-file w --read-token-file r");
    let post = |token: &str| {
        let client = Https { url: url.clone(), ca: place.path("cert"), token: token.into() };
        client.call("POST /v1/generate", r#"{"provider": {"name": "test"}, "engine": {"name": "graph"}}"#).0
    };
    assert_eq!([writer, reader, "another"].map(post), [202, 403, 401]);
    assert!(!place.path("service/token").exists() && !place.path("service/ca.pem").exists());
}

#[test]
#[ignore = "needs curl"]
fn the_manuals_calls_work_with_curl() {
    let place = Cluster::unstarted("");
    let (_service, url) = serve(&place, "--host topology.example");
    let port = url.rsplit(':').next().unwrap();
    let curl = format!("curl() {{ command curl --noproxy '*' --resolve topology.example:{port}:127.0.0.1 \"$@\"; }}");
    let page = blocks("docs/operator/discovery.md", "sh").remove(1).replace("/var/lib/rackem/topology", "service");
    let script = format!("{curl}\n{}", page.replace("localhost:49021", &format!("topology.example:{port}")));
    assert!(Ran::of(&mut place.shell(&script)).ok().contains("SwitchName=S2 Nodes=Node[201-202,205]\n"));
}

#[test]
fn generate_keeps_a_history_in_a_folder() {
    let place = Cluster::unstarted("");
    place.write(
        "discovery.toml",
        "provider = 'program'\nnodes = 'provider'\nproviders.program.command = ['cat', 'fabric.json']",
    );
    let generate = |racks: &[u32], flags: &str| {
        place.write("fabric.json", &fabric(racks).to_string());
        Ran::of(&mut place.shell(&format!("echo {{}} | rackem topology generate --request - --engine slurm {flags}")))
    };
    assert!(generate(&[1, 2, 3], "--dir .").ok().contains("SwitchName=leaf3 Nodes=i-[31-32]\n"));
    generate(&[1], "--dir .").fails(1, "down from 6");
    generate(&[], "--config discovery.toml").fails(1, "no switch and no NVLink domain");
    generate(&[1], "--dir . --accept-shrink").ok();
    assert!(place.rackem("topology diff --dir .").ok().contains("removed  i-[21-22]  leaf2 < spine0  -"));
    assert_eq!(place.json("topology history 1 --dir .")["instances"].as_array().unwrap().len(), 6);
}

#[test]
fn a_daemon_asks_its_cloud_who_it_is() {
    let metadata = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", metadata.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut call in metadata.incoming().flatten() {
            let lines = BufReader::new(&call).lines().map_while(Result::ok);
            let head = String::from_iter(lines.take_while(|line| !line.is_empty()));
            let body = if head.contains("/instance/zone") { "projects/1/zones/west-b" } else { "4711" };
            write!(call, "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{body}").unwrap();
        }
    });
    let mut cluster = Cluster::unstarted("");
    cluster.launch("--trays 1", &[("RACKEM_CLOUD", "gcp".as_ref()), ("RACKEM_METADATA_URL", url.as_ref())]);
    let node = cluster.node("r1t01");
    assert_eq!([&node["instance"], &node["region"]], ["4711", "west-b"]);
}
