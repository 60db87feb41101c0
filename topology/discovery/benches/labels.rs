//! Labels 5,000 nodes on a real kube-apiserver, labels them again, and times a sample at Topograph's pace.
//!
//! `NODES` sets another count. `kube-apiserver` and `etcd` must be on `PATH`.

#[path = "../tests/discovery/kubernetes/real.rs"]
mod real;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/discovery/kubernetes/server.rs"]
mod server;

use std::path::Path;
use std::time::Instant;

use futures_util::{StreamExt, stream};
use rackem_discovery::{Instance, Model, Params, engines};
use serde_json::{Value, json};
use server::{NODES, Server};

const TRAYS_PER_RACK: usize = 18;
const SAMPLE: usize = 50;

/// Racks of 18 under three tiers. The first `moved` trays are in another domain.
fn model(nodes: usize, moved: usize) -> Model {
    let instance = |number: usize| {
        let rack = number / TRAYS_PER_RACK;
        Instance {
            node: format!("n{number}"),
            tiers: vec![format!("leaf-{rack}").into(), format!("spine-{}", rack / 16).into(), "core".into()],
            domain: Some(format!("rack-{rack}.{}", u8::from(number < moved))),
            ..Instance::default()
        }
    };
    Model::new((0..nodes).map(instance).collect()).unwrap()
}

/// The seconds that one pass takes from a cold connection. It must change `writes` nodes.
async fn label(server: &Server, params: Value, model: &Model, writes: usize) -> f64 {
    let (_, open) = engines::all().find(|(name, _)| *name == "k8s").unwrap();
    let mut params = server.params(params);
    params["retryDelay"].take();
    let started = Instant::now();
    let engine = open(&Params::trusted(params.as_object().unwrap(), Path::new("/"))).unwrap();
    assert_eq!(engine.publish(model, None).await.unwrap().writes, writes);
    started.elapsed().as_secs_f64()
}

/// How many patches of nodes the server has accepted. Unlike a version, this counts those that changed nothing.
async fn patches(server: &Server) -> usize {
    let metrics = server.call(http::Method::GET, "/metrics", None).await.unwrap();
    let parts = ["apiserver_request_total{", r#"resource="nodes""#, r#"verb="PATCH""#, r#"code="200""#];
    let lines = metrics.lines().filter(|line| parts.iter().all(|part| line.contains(part)));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum()
}

#[tokio::main]
async fn main() {
    let nodes = std::env::var("NODES").map_or(5_000, |count| count.parse().expect("NODES is a number"));
    let real = real::Real::start().await;
    let (server, sample) = (&real.server, SAMPLE.min(nodes));
    let create = |number| server.create(NODES, json!({"metadata": {"name": format!("n{number}")}}));
    stream::iter(0..nodes).for_each_concurrent(32, create).await;

    let first = label(server, json!({}), &model(nodes, 0), nodes).await;
    let second = label(server, json!({}), &model(nodes, 0), 0).await;
    assert_eq!(patches(server).await, nodes, "only the first pass may write");

    // Less the list, which a whole pass makes only once.
    let paced = json!({"concurrency": 1, "qps": 5});
    let list = label(server, paced.clone(), &model(nodes, 0), 0).await;
    let theirs = (label(server, paced, &model(nodes, sample), sample).await - list) * nodes as f64 / sample as f64;

    println!("first pass, {nodes} writes: {first:.2} s ({:.0} nodes a second)", nodes as f64 / first);
    println!("second pass, no writes: {second:.2} s ({:.0} times as fast as the first)", first / second);
    println!(
        "one at a time at 5 a second, from {sample} nodes: {theirs:.0} s ({:.0} times the first pass)",
        theirs / first
    );
}
