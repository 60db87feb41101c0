//! Instance JSON and KWOK's nodes.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{SITE, answer};

/// Names that are illegal or collide in lower case, and label values that are illegal or look like other types.
pub const AWKWARD: &str = "
switches: {leaf: {}}
blocks:
- nodes: [gpu-1, GPU-1, gpu_1, Solo_2, end_, '010']
  switch: leaf
  labels: {seat: 'row 1/a', a: 'no', b: '1_000', c: '1e3', d: '0o7', e: 'y'}
";

pub async fn kwok(model: &str, params: Value) -> Vec<Value> {
    let text = answer(model, "test", json!({"name": "kwok", "params": params})).await.unwrap();
    let list: Value = serde_saphyr::from_str(&text).unwrap();
    assert_eq!((&list["apiVersion"], &list["kind"]), (&json!("v1"), &json!("List")));
    list["items"].as_array().unwrap().clone()
}

#[tokio::test]
async fn the_graph_is_sorted_by_id_and_labelled_as_topographs_is() {
    let model = "
switches: {top: {switches: [leaf]}}
blocks: [{nodes: [n2]}, {switch: leaf, nodes: [n10], annotations: {accelerator.topology.test/domain: d}}]";
    assert_eq!(
        answer(model, "aws-sim", json!({"name": "graph"})).await.unwrap(),
        concat!(
            r#"{"instances":[{"id":"n10","network_layers":["leaf","top"],"#,
            r#""labels":{"accelerator.topograph.run/domain":"d"}},{"id":"n2","network_layers":[]}]}"#
        )
    );
    let graph: Value = answer(model, "test", json!({"name": "graph"})).await.unwrap().parse().unwrap();
    assert_eq!(graph["instances"][0]["labels"], json!({"topology.kubernetes.io/region": "none"}));
}

#[tokio::test]
async fn a_kwok_node_has_the_models_labels_and_the_given_size() {
    let nodes = kwok(SITE, json!({"cpu": 144, "gpus": "4", "ephemeralStorage": "1Ti", "topologyLabels": true})).await;
    let size =
        json!({"cpu": "144", "memory": "1024Gi", "pods": "110", "ephemeral-storage": "1Ti", "nvidia.com/gpu": "4"});
    let expected = json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": {
            "name": "n1",
            "labels": {
                "kwok.x-k8s.io/node": "fake", "topology.kubernetes.io/region": "north",
                "crusoe.ai/ib.partition.id": "hall", "crusoe.ai/pod.id": "pod-a",
                "fabric.topograph.run/tier-0": "leaf-a", "fabric.topograph.run/tier-1": "spine",
                "accelerator.topograph.run/domain": "rack-a",
            },
            "annotations": {
                "kwok.x-k8s.io/node": "fake", "accelerator.topology.test/domain": "rack-a",
                "topograph.run/instance": "i-n1", "topograph.run/region": "north",
            },
        },
        "spec": {"providerID": "kwok://n1"},
        "status": {"capacity": size, "allocatable": size},
    });
    assert_eq!((nodes.len(), &nodes[0]), (6, &expected));
}

#[tokio::test]
async fn awkward_kwok_names_stay_apart_and_values_stay_text() {
    let nodes = kwok(AWKWARD, json!({})).await;
    let names: BTreeSet<_> = nodes.iter().map(|node| node["metadata"]["name"].as_str().unwrap()).collect();
    assert!(names.len() == 6 && ["gpu-1", "solo-2", "010"].iter().all(|name| names.contains(name)), "{names:?}");
    let labels = nodes[0]["metadata"]["labels"].as_object().unwrap();
    assert!(labels["seat"].as_str().unwrap().starts_with("row-1-a-"));
    // `kubectl` reads YAML 1.1, which has more spellings of numbers and flags than our reader has.
    let text = answer(AWKWARD, "test", json!({"name": "kwok"})).await.unwrap().replace('\'', "\"");
    for value in ["no", "y", "1_000", "1e3", "0o7", "010"] {
        assert!(text.contains(&format!(": \"{value}\"\n")), "{value} in {text}");
    }
}

#[tokio::test]
async fn what_kubernetes_would_refuse_is_refused() {
    for (model, params, cause) in [
        (SITE, json!({"memory": "2 GB"}), "memory must be a Kubernetes quantity"),
        (SITE, json!({"gpu-resource-name": "a/b/c"}), "gpu-resource-name: \"a/b/c\" is not a key"),
        (&SITE.replace("crusoe.ai/pod.id", "a b"), json!({}), "node n1: \"a b\" is not a key"),
    ] {
        let error = answer(model, "test", json!({"name": "kwok", "params": params})).await.unwrap_err();
        assert!(error.status == 400 && error.message.contains(cause), "{error}");
    }
}
