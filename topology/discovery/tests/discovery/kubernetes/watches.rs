//! Scenarios for what nudges and what does not.
//!
//! A stream keeps its order, so a change caused no nudge if the next nudge names a later change.

use std::sync::Arc;
use std::time::Duration;

use rackem_discovery::{Credentials, Nudge};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::stand_in::refusal;
use super::*;

struct Nudges {
    reasons: mpsc::UnboundedReceiver<String>,
    task: JoinHandle<()>,
}

impl Drop for Nudges {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Nudges {
    async fn from<F: Future<Output = ()> + Send + 'static>(watch: impl FnOnce(Nudge) -> F) -> Nudges {
        let (sender, reasons) = mpsc::unbounded_channel();
        let task = tokio::spawn(watch(Arc::new(move |reason| drop(sender.send(reason.to_owned())))));
        let mut nudges = Nudges { reasons, task };
        nudges.expect("started").await;
        nudges
    }

    async fn from_engine(server: &Server, name: &str, extra: Value) -> Nudges {
        let engine = server.engine(name, extra).unwrap();
        Nudges::from(|nudge| async move { engine.watch(nudge).await }).await
    }

    async fn expect(&mut self, ending: &str) {
        let reason = tokio::time::timeout(Duration::from_secs(30), self.reasons.recv()).await.expect(ending).unwrap();
        assert!(reason.ends_with(ending), "{reason}, not {ending}");
    }
}

pub async fn a_provider_watches_its_labels(server: &Server) {
    let (name, open) = rackem_discovery::providers::all().find(|(name, _)| *name == "k8s-node-labels").unwrap();
    let provider = open(&trusted(&server.provider_params(name, json!({}))), &Credentials::default()).unwrap();
    let mut nudges = Nudges::from(|nudge| async move { provider.watch(nudge).await }).await;
    let mut heartbeat = readiness(true);
    heartbeat["conditions"][0]["lastHeartbeatTime"] = "2030-01-01T00:00:00Z".into();
    server.patch(&format!("{NODES}/n1/status"), json!({"status": heartbeat})).await;
    server.label("n1", json!({"unrelated": "yes"})).await;
    server.label("n2", json!({CLIQUE: "new"})).await;
    server.label("n3", json!({"site/leaf": "new"})).await;
    server.set_ready(NODES, "n4", false).await;
    server.patch(&format!("{NODES}/n5"), json!({"metadata": {"annotations": {"topograph.run/instance": "i-9"}}})).await;
    server.delete(&format!("{NODES}/n6")).await;
    server.create(NODES, json!({"metadata": {"name": "n7"}})).await;
    for reason in ["n2 changed", "n3 changed", "n4 changed", "n5 changed", "n6 went", "n7 came"] {
        nudges.expect(reason).await;
    }
}

pub async fn the_labeller_ignores_its_own_writes(server: &Server) {
    let mut labeller = Nudges::from_engine(server, "k8s", json!({})).await;
    let mut nfd = Nudges::from_engine(server, "nfd", json!({"acceleratorDomainSourceLabel": CLIQUE})).await;
    let changed = model(|trays| (trays[0].domain, _) = (None, trays.pop()));
    for model in [&whole(), &changed] {
        server.publish("k8s", json!({}), model).await.unwrap();
    }
    server.label("n2", json!({LEAF: null})).await;
    server.label("n3", json!({DOMAIN: "forged"})).await;
    assert_eq!(server.publish("k8s", json!({}), &changed).await.unwrap().writes, 2);
    server.label("n4", json!({CLIQUE: "new"})).await;
    server.delete(&format!("{NODES}/n5")).await;
    for reason in ["n2 changed", "n3 changed", "n5 went"] {
        labeller.expect(reason).await;
    }
    nfd.expect("n4 changed").await;
}

pub async fn slinky_watches_its_pods(server: &Server) {
    let dynamic = json!({"useDynamicNodes": true});
    let mut nudges = Nudges::from_engine(server, "slinky", dynamic.clone()).await;
    nudges.expect("started").await;
    server.publish("slinky", dynamic, &whole()).await.unwrap();
    server.run_pod("unrelated", "n1", json!({})).await;
    server.patch(&format!("{PODS}/slurmd-n1"), json!({"metadata": {"annotations": {"unrelated": "yes"}}})).await;
    server.set_ready(PODS, "slurmd-n2", false).await;
    nudges.expect("slurmd-n2 changed").await;
    let removal = json!({"metadata": {"annotations": {"topology.slinky.slurm.net/spec": null}}});
    server.patch(&format!("{NODES}/n6"), removal).await;
    nudges.expect("nodes/n6 changed").await;
    server.delete(&format!("{PODS}/slurmd-n3")).await;
    nudges.expect("slurmd-n3 went").await;
}

#[tokio::test]
async fn a_watch_outlasts_failures_and_nudges_after_each_gap() {
    let server = StandIn::with_site().await;
    let mut nudges = Nudges::from_engine(&server, "k8s", json!({"timeout": "2s"})).await;
    let silence = axum::body::Body::from_stream(futures_util::stream::pending::<std::io::Result<String>>());
    let mut list = Some(axum::response::IntoResponse::into_response(silence));
    let mut answers = vec![refusal(410, "too old"), refusal(403, "not yet"), refusal(503, "starting")];
    server.on_call(move |call| if call.contains("watch=true") { answers.pop() } else { list.take() });
    server.expire_watches().await;
    // Each refusal leads to a new list.
    for _ in 0..4 {
        nudges.expect("started").await;
    }
    server.delete(&format!("{NODES}/n1")).await;
    nudges.expect("n1 went").await;
}
