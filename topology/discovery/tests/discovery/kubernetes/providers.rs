//! Scenarios for the providers that read node labels.

use super::*;
use crate::site;

/// Each node's tiers and domain.
async fn places(server: &Server, name: &str, extra: Value) -> Result<Vec<String>> {
    let body =
        json!({"provider": {"name": name, "params": server.provider_params(name, extra)}, "engine": {"name": "model"}});
    let model = Model::from_json(&site::generate(&body, Path::new("/")).await?.answer)?;
    let place = |instance: &Instance| {
        let tiers = instance.tiers.iter().map(|tier| &*tier.id);
        Vec::from_iter([&*instance.node].into_iter().chain(tiers).chain(instance.domain.as_deref())).join(" ")
    };
    Ok(model.instances().iter().map(place).collect())
}

pub async fn labels_give_tiers_and_domains(server: &Server) {
    let read = |extra| places(server, "k8s-node-labels", extra);
    server.label("n2", json!({"site/spine": null})).await;
    server.label("n6", json!({"site/spine": "far"})).await;
    server.set_ready(NODES, "n3", false).await;
    let expected = [
        "n1 leaf-a spine rack-a.1",
        "n2 rack-a.1",
        "n4 spine.leaf-b spine rack-b.1",
        "n5 spine.leaf-b spine rack-b.1",
        "n6 far.leaf-b far rack-b.1",
    ];
    assert_eq!(read(json!({"requireReady": true})).await.unwrap(), expected);
    assert_eq!(read(json!({"nodeSelector": {"site/leaf": "leaf-a"}})).await.unwrap().len(), 3);
    assert_fails(read(json!({"onMissingLabel": "fail"})).await, 502, "node n2 has no label site/spine");
    assert_fails(read(json!({"topologyLabels": ["a", "a"]})).await, 400, "topologyLabels: the key a is used twice");
}

pub async fn crusoe_and_dra_read_their_own_labels(server: &Server) {
    server.label("n2", json!({"crusoe.ai/pod.id": null, CLIQUE: "00000000-0000-0000-0000-000000000000.0"})).await;
    let crusoe = places(server, "crusoe", json!({})).await.unwrap();
    assert_eq!(crusoe[..2], ["n1 pod-a hall crusoe rack-a.1", "n2 cpu-pod cpu-partition crusoe"]);
    assert_fails(places(server, "crusoe", json!({"nodeSelector": {"gpu": true}})).await, 404, "gpu=true");

    assert_eq!(places(server, "dra", json!({})).await.unwrap()[..2], ["n1 rack-a.1", "n2"]);
    let from = |key| places(server, "dra", json!({"accelerator": {"kubernetes_label": {"Key": key}}}));
    assert_eq!(from("site/leaf").await.unwrap()[1], "n2 leaf-a");
    assert_fails(from("absent").await, 502, "no node has an NVLink domain in absent");
}
