//! Runs each scenario on a stand-in of its own, and all in turn on one real API server, which is slow to start.

use http::Method;
use serde_json::{Value, json};

use super::real::Real;
use super::server::USERS;
use super::*;
use crate::simulated::listings::{AWKWARD, kwok};

macro_rules! scenarios {
    ($($module:ident::$name:ident,)*) => {
        $(
            #[tokio::test]
            async fn $name() {
                $module::$name(&*StandIn::with_site().await).await;
            }
        )*

        async fn run_all(server: &Server) {
            $(
                println!("scenario {}", stringify!($name));
                install_site(server).await;
                Box::pin($module::$name(server)).await;
                clear(server).await;
            )*
        }
    };
}

scenarios! {
    providers::labels_give_tiers_and_domains,
    providers::crusoe_and_dra_read_their_own_labels,
    engines::labels_follow_the_model,
    engines::label_keys_can_be_chosen,
    engines::nodes_are_matched_by_name_or_id,
    engines::ids_and_regions_can_come_from_any_label_or_annotation,
    engines::nfd_objects_follow_the_model,
    engines::an_empty_result_changes_nothing,
    slinky::the_config_map_has_slurms_names,
    slinky::pods_are_named_as_slinky_names_them,
    slinky::blocks_outlast_their_pods,
    slinky::dynamic_nodes_carry_their_places,
    watches::a_provider_watches_its_labels,
    watches::the_labeller_ignores_its_own_writes,
    watches::slinky_watches_its_pods,
}

async fn clear(server: &Server) {
    for collection in [PODS, CONFIG_MAPS, FEATURES, GROUPS, NODES] {
        server.delete(collection).await;
    }
}

/// Gives each user the permissions in its rows of the manual's table, and no others.
async fn grant_documented_permissions(server: &Server) {
    let manual = include_str!("../../../../../docs/reference/discovery.md").split("## Permissions").nth(1).unwrap();
    let words =
        |cell: &str| Vec::from_iter(cell.split(',').map(|word| word.trim().trim_matches(['`', '"']).to_owned()));
    let rows = manual.split("\n## ").next().unwrap().lines().filter(|line| line.starts_with('|')).skip(2);
    for (number, row) in rows.enumerate() {
        let [_, users, groups, resources, verbs, ..] = &Vec::from_iter(row.split('|').map(words))[..] else { panic!() };
        assert!(users.iter().all(|user| USERS.contains(&user.as_str())), "{row}");
        let (api, name) = ("/apis/rbac.authorization.k8s.io/v1", format!("row-{number}"));
        let rule = json!({"apiGroups": groups, "resources": resources, "verbs": verbs});
        server.create(&format!("{api}/clusterroles"), json!({"metadata": {"name": name}, "rules": [rule]})).await;
        let subjects = Vec::from_iter(users.iter().map(|user| json!({"kind": "User", "name": user})));
        let binding =
            json!({"metadata": {"name": name}, "subjects": subjects, "roleRef": {"kind": "ClusterRole", "name": name}});
        // Only nodes are outside the engine's namespace.
        let bindings = match (&*resources[0], &*users[0]) {
            ("nodes", _) => "clusterrolebindings",
            (_, "nfd") => "namespaces/nfd/rolebindings",
            _ => "namespaces/slurm/rolebindings",
        };
        server.create(&format!("{api}/{bindings}"), binding).await;
    }
}

/// NFD's kinds, with no schema.
async fn define_nfd(real: &mut Real) {
    for (kind, collection) in [("NodeFeature", FEATURES), ("NodeFeatureGroup", GROUPS)] {
        let plural = collection.rsplit('/').next().unwrap();
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let definition = json!({
            "metadata": {"name": format!("{plural}.nfd.k8s-sigs.io")},
            "spec": {
                "group": "nfd.k8s-sigs.io", "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1alpha1", "served": true, "storage": true, "schema": schema}],
            },
        });
        real.server.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition).await;
        real.wait_for(collection).await;
    }
}

/// With no kubelet the call cannot succeed, but it gets past the server's checks.
async fn exec_is_permitted(server: &Server) {
    install_site(server).await;
    server.run_pod("slurmctld", "n1", json!({"app.kubernetes.io/component": "controller"})).await;
    let topologies = json!({"topologies": {"t": {"plugin": "topology/tree", "partition": "batch"}}});
    assert_fails(server.publish("slinky", topologies, &whole()).await, 502, "no preferred addresses");
}

async fn expressions_select(server: &Server) {
    let expressions = json!([
        {"key": "site/leaf", "operator": "NotIn", "values": ["leaf-a", "other"]},
        {"key": CLIQUE, "operator": "Exists"},
        {"key": "absent", "operator": "DoesNotExist"},
    ]);
    server.publish("k8s", json!({"nodeSelector": {"matchExpressions": expressions}}), &whole()).await.unwrap();
    assert_eq!(server.column("labels", DOMAIN).await, "- - - b b b");
}

#[tokio::test]
#[ignore = "needs kube-apiserver and etcd"]
async fn a_real_api_server_agrees() {
    let mut real = Real::start().await;
    for namespace in ["slurm", "nfd"] {
        real.server.create("/api/v1/namespaces", json!({"metadata": {"name": namespace}})).await;
    }
    grant_documented_permissions(&real.server).await;
    define_nfd(&mut real).await;
    let server = &real.server;
    run_all(server).await;
    exec_is_permitted(server).await;
    assert_fails(server.publish("k8s", json!({"context": "providers"}), &whole()).await, 502, "cannot patch resource");
    expressions_select(server).await;
    for node in kwok(AWKWARD, json!({"gpus": 4})).await {
        let created: Value = server.call(Method::POST, NODES, Some(&node)).await.unwrap().parse().unwrap();
        assert_eq!(created["status"]["allocatable"]["nvidia.com/gpu"], "4");
    }
}
