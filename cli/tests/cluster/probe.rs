//! The real probe code, against a stand-in NVML library and stand-in driver files.

use serde_json::{Value, json};

use crate::harness::*;

const DOMAIN: &str = "a0a1a2a3-a4a5-a6a7-a8a9-aaabacadaeaf.32766";
const DRIVER: &str = "Character devices:\n195 nvidia\n236 nvidia-caps\n234 nvidia-caps-imex-channels\n";

/// Settings for r1t01 with no made-up GPUs, in a form that an editor on Windows might save.
fn use_nvml(cluster: &Cluster, endpoints: &[String]) {
    let library = compile("nvml.c", cluster.folder.path());
    cluster.write("devices", DRIVER);
    cluster.write("params", "ImexChannelCount: 128\n");
    let (devices, params) = (cluster.path("devices"), cluster.path("params"));
    let pci = cluster.path("pci");
    let settings = format!(
        "\u{feff}Endpoints = {endpoints:?}\r\nunenforced = true\r\nrun-as-self = true\r\n\r\n[Paths]\r\n\
         nvml = {library:?}\r\ndevices = {devices:?}\r\ndriver_params = {params:?}\r\npci = {pci:?}"
    );
    cluster.write("dev/nodes/r1t01/node.toml", &settings);
}

#[test]
fn the_probe_reads_gpus_and_their_domain() {
    let cluster = Cluster::unstarted("");
    cluster.rackem("cluster init --dir dev --controller c1=127.0.0.1:9 --nodes r1t01").ok();
    use_nvml(&cluster, &["127.0.0.1:9".into()]);
    let probe =
        |fabric: &str| Ran::of(cluster.command("node-daemon --probe --dir dev/nodes/r1t01").env("FABRIC", fabric));
    let found = |fabric: &str| serde_json::from_str::<Value>(&probe(fabric).ok()).unwrap();

    let healthy = found("healthy");
    assert_eq!(healthy["gpus"], json!([{"uuid": "GPU-1", "minor": 3}, {"uuid": "GPU-2", "minor": 2}]));
    assert_eq!((&healthy["name"], &healthy["imex_channels"]), (&json!("r1t01"), &json!(128)));
    for (fabric, domain) in
        [("healthy", Some(DOMAIN)), ("version-3", Some(DOMAIN)), ("unsupported", None), ("zero-uuid", None)]
    {
        assert_eq!(found(fabric)["nvlink_domain"].as_str(), domain, "{fabric}");
    }
    probe("joining").fails(1, "GPU 0: it has not finished joining");
    probe("failed").fails(1, "failed to join the NVLink fabric (status 999)");
    probe("split").fails(1, "different NVLink domains");

    cluster.write("devices", "Character devices:\n195 nvidia\n236 nvidia-caps\n");
    probe("healthy").fails(1, "no nvidia-caps-imex-channels device");
    std::fs::remove_file(cluster.path("fixture.so")).unwrap();
    probe("healthy").fails(1, "NVML");
    cluster.write("devices", "Character devices:\n1 mem\n");
    assert_eq!(found("healthy")["gpus"], json!([]));
    let settings = cluster.read("dev/nodes/r1t01/node.toml");
    cluster.write("dev/nodes/r1t01/node.toml", &settings.replace("unenforced", "gpus = 4\nunenforced"));
    probe("healthy").fails(1, "0 of the 4 GPUs");
    std::fs::create_dir_all(cluster.path("pci/gpu")).unwrap();
    cluster.write("pci/gpu/vendor", "0x10de\n");
    cluster.write("pci/gpu/class", "0x030200\n");
    probe("healthy").fails(1, "their driver is not loaded");
}

#[test]
fn a_probed_node_joins_the_block_of_its_domain_and_keeps_it_through_a_fault() {
    let cluster = Cluster::start("--trays 1", "");
    use_nvml(&cluster, &cluster.config().endpoints);
    Ran::of(cluster.command("dev restart r1t01").env("FABRIC", "healthy")).ok();
    until("the node is in its new block", || (cluster.node("r1t01")["block"] == DOMAIN).then_some(()));
    assert_eq!(
        Ran::of(&mut cluster.script("run --gpus-per-node 2", "echo $CUDA_VISIBLE_DEVICES")).ok(),
        "GPU-1,GPU-2\n"
    );

    Ran::of(cluster.command("dev restart r1t01").env("FABRIC", "joining")).ok();
    let node = until("the fault shows", || {
        Some(cluster.node("r1t01")).filter(|node| node["reason"].to_string().contains("joining"))
    });
    assert_eq!((&node["state"], &node["block"]), (&json!("suspect"), &json!(DOMAIN)));
}
