//! Every provider through every engine: each pair must tell the site's two racks apart, and settle.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rackem_discovery::{Member, Tray, engines, providers};
use rackem_topology::{files, hostlist};
use serde_json::{Value, json};

use crate::kubernetes::{FEATURES, NODES, StandIn};
use crate::service::rig::{Rig, Trays};
use crate::site::{Scene, TRAYS, script};
use crate::{cloud, fabric, kubernetes, simulated};

const ENGINES: [&str; 8] = ["graph", "k8s", "kwok", "model", "nfd", "rackem", "slinky", "slurm"];

/// What trays are grouped by.
#[derive(Debug, Clone, Copy, PartialEq)]
enum By {
    Leaf,
    Domain,
}

impl By {
    fn pick<T>(self, leaf: T, domain: T) -> T {
        if self == By::Leaf { leaf } else { domain }
    }
}

fn own_scenes() -> [(&'static str, Scene); 2] {
    let folder = tempfile::tempdir().unwrap();
    let instances = TRAYS.map(|(node, rack)| json!({"node": node, "tiers": [rack, "spine"], "domain": rack}));
    let command = script(folder.path(), "fabric", &format!("echo '{}'", json!({"version": 1, "instances": instances})));
    let scene =
        |provider, has_tiers, _props| Scene { provider, nodes: Value::Null, has_tiers, has_domains: true, _props };
    [
        ("program", scene(json!({"name": "program", "params": {"command": command}}), true, Box::new(folder))),
        ("rackem", scene(json!({"name": "rackem"}), false, Box::new(()))),
    ]
}

fn in_slurms_file(text: &str, by: By) -> Vec<String> {
    let all = files::parse("the output", text.as_bytes(), &mut |_| Err(String::new())).unwrap().topologies;
    match by {
        By::Leaf => all.tree().unwrap().switches.iter().map(|switch| hostlist::compress(&switch.nodes)).collect(),
        By::Domain => all.blocks().unwrap().blocks().iter().map(|block| hostlist::compress(&block.nodes)).collect(),
    }
}

/// `name` and `key` are places in each item, as JSON pointers. An id ends with its tray's name.
fn in_list(items: &Value, name: &str, key: &str) -> Vec<String> {
    let mut groups = BTreeMap::<&str, BTreeSet<&str>>::new();
    for item in items.as_array().unwrap() {
        let [name, key] = [name, key].map(|place| item.pointer(place).and_then(Value::as_str).unwrap_or_default());
        let tray = TRAYS.iter().map(|(tray, _)| *tray).find(|tray| name.ends_with(tray));
        groups.entry(key).or_default().extend(tray.filter(|_| !key.is_empty()));
    }
    groups.into_values().map(hostlist::compress).collect()
}

/// The groups of trays that an engine has published, as hostlists.
async fn published(engine: &str, by: By, answer: &str, server: Option<&StandIn>) -> Vec<String> {
    let label = by.pick("fabric.topograph.run~1tier-0", "accelerator.topograph.run~1domain");
    let by_label = |nodes: &Value| in_list(nodes, "/metadata/name", &format!("/metadata/labels/{label}"));
    let instances = || answer.parse::<Value>().unwrap()["instances"].take();
    match engine {
        "rackem" | "slurm" => in_slurms_file(answer, by),
        "slinky" => in_slurms_file(&server.unwrap().slurm_config().await, by),
        "k8s" => by_label(&server.unwrap().list(NODES).await.into()),
        "kwok" => by_label(&serde_saphyr::from_str::<Value>(answer).unwrap()["items"]),
        "model" => in_list(&instances(), "/node", by.pick("/tiers/0/id", "/domain")),
        "graph" => in_list(&instances(), "/id", by.pick("/network_layers/0", &format!("/labels/{label}"))),
        _ => {
            let attribute = by.pick("fabric-tier-0", "accelerator-domain");
            let key = format!("/spec/features/attributes/topograph.network/elements/{attribute}");
            in_list(
                &server.unwrap().list(FEATURES).await.into(),
                "/metadata/annotations/topograph.run~1node-name",
                &key,
            )
        }
    }
}

async fn try_pair((provider, scene): &(&str, Scene), engine: &str, by: By, rig: &Rig) {
    let own = match engine {
        "slinky" | "slurm" => json!({"plugin": by.pick("topology/tree", "topology/block")}),
        "kwok" => json!({"topologyLabels": true}),
        _ => json!({}),
    };
    let server = if ["k8s", "nfd", "slinky"].contains(&engine) { Some(StandIn::with_site().await) } else { None };
    let params = server.as_ref().map_or(own.clone(), |server| server.engine_params(engine, own));
    let mut body =
        json!({"provider": scene.provider, "engine": {"name": engine, "params": params}, "nodes": scene.nodes});
    if by == By::Domain && !scene.has_domains {
        body["domains"] = json!({"name": "rackem"});
    }
    let pair = format!("{provider} through {engine}, by {by:?}");
    let first = rig.run(&body).await.unwrap_or_else(|error| panic!("{pair}: {error}"));
    let mut groups = published(engine, by, &first.answer, server.as_ref()).await;
    groups.retain(|nodes| !nodes.is_empty());
    groups.sort();
    assert_eq!(groups, ["n[1-3]", "n[4-6]"], "{pair}");
    let second = rig.run(&body).await.unwrap();
    assert_eq!((second.answer, second.writes), (first.answer, 0), "{pair}");
}

#[tokio::test]
async fn every_provider_works_with_every_engine() {
    let theirs = [cloud::scenes().await, fabric::scenes().await, kubernetes::scenes().await, simulated::scenes().await];
    let scenes = Vec::from_iter(theirs.into_iter().flatten().chain(own_scenes()));
    let all = |names: Vec<&'static str>| BTreeSet::from_iter(names.into_iter().chain(["rackem"]));
    assert_eq!(
        BTreeSet::from_iter(scenes.iter().map(|(name, _)| *name)),
        all(providers::all().map(|(name, _)| name).collect())
    );
    assert_eq!(BTreeSet::from(ENGINES), all(engines::all().map(|(name, _)| name).collect()));

    let tray =
        |(node, rack): (&str, &str)| Tray { member: Member::named(node), domain: Some(rack.into()), ..Tray::default() };
    let cluster = Arc::new(Trays(tokio::sync::watch::Sender::new(TRAYS.map(tray).into())));
    for scene in &scenes {
        let rig = Rig::open(tempfile::tempdir().unwrap(), "nodes = 'rackem'", Some(cluster.clone()));
        for (engine, by) in ENGINES.into_iter().flat_map(|engine| [(engine, By::Leaf), (engine, By::Domain)]) {
            // As in Topograph, `graph` shows only the model file's own labels for `test`.
            let has_it = by.pick(scene.1.has_tiers, (scene.0, engine) != ("test", "graph"));
            if has_it {
                try_pair(scene, engine, by, &rig).await;
            }
        }
    }
}
