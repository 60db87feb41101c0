//! The real probe code, against a stand-in NVML library and stand-in driver files.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::harness::*;

const DOMAIN: &str = "a0a1a2a3-a4a5-a6a7-a8a9-aaabacadaeaf.32766";
const UUID: &str = "GPU-00000000-0000-0000-0000-00000000000";
const DRIVER: &str = "Character devices:\n195 nvidia\n236 nvidia-caps\n234 nvidia-caps-imex-channels\n";
const SETTINGS: &str = "dev/nodes/r1t01/node.toml";

/// Settings for r1t01 with no made-up GPUs, in a form that an editor on Windows might save.
pub fn use_nvml(cluster: &Cluster, endpoints: &[String]) {
    let library = compile("nvml.c", cluster.folder.path());
    cluster.write("devices", DRIVER);
    cluster.write("params", "ImexChannelCount: 128\n");
    cluster.write("kernel_log", "");
    cluster.write("nvml", "healthy");
    let mut settings = format!(
        "\u{feff}Endpoints = {endpoints:?}\r\nunenforced = true\r\nrun-as-self = true\r\n\r\n[Paths]\r\nnvml = {library:?}\r\n"
    );
    for (key, file) in [("devices", "devices"), ("driver_params", "params"), ("pci", "pci")].into_iter().chain([
        ("kernel_log", "kernel_log"),
        ("imex_ctl", "imex-ctl"),
        ("imex_config", "imex.cfg"),
        ("boot_id", "boot_id"),
        ("system", "system"),
        ("infiniband", "infiniband"),
        ("modprobe", "modprobe"),
    ]) {
        settings += &format!("{key} = {:?}\r\n", cluster.path(file));
    }
    write_program(cluster, "imex-ctl", "echo READY");
    cluster.write("boot_id", "first");
    cluster.write(SETTINGS, &settings);
}

fn configure(cluster: &Cluster, tables: &str) {
    cluster.write(SETTINGS, &(cluster.read(SETTINGS) + tables));
}

pub fn write_program(cluster: &Cluster, name: &str, body: &str) {
    // By another process, since a program cannot run while one of this process's children has it open for writing.
    let mut write = cluster.shell(r#"printf '#!/bin/sh\n%s\n' "$BODY" > "$NAME""#);
    Ran::of(write.env("BODY", body).env("NAME", name)).ok();
    std::fs::set_permissions(cluster.path(name), PermissionsExt::from_mode(0o755)).unwrap();
}

pub fn lone_node() -> Cluster {
    let cluster = Cluster::unstarted("");
    cluster.rackem("cluster init --dir dev --controller c1=127.0.0.1:9 --nodes r1t01").ok();
    use_nvml(&cluster, &["127.0.0.1:9".into()]);
    cluster
}

pub fn with_nvml(cluster: &Cluster, words: &str, state: &str) -> Ran {
    cluster.write("nvml", state);
    Ran::of(cluster.command(words).env("NVML_STATE", cluster.path("nvml")))
}

fn probe(cluster: &Cluster, state: &str) -> Ran {
    with_nvml(cluster, "node-daemon --probe --dir dev/nodes/r1t01", state)
}

/// The fault or else why it is cut off, then each trouble's severity and check.
fn verdict(cluster: &Cluster, state: &str) -> String {
    let ran = probe(cluster, state);
    let found: Value = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}"));
    let word = |value: &Value| value.as_str().unwrap_or("-").to_owned();
    let troubles = found["troubles"].as_array().unwrap().iter();
    let troubles = troubles.map(|one| format!(" | {} {}", word(&one["severity"]), word(&one["check"])));
    let cut_off = found["cut_off"].as_str().map(|why| format!("cut off: {why}"));
    let verdict =
        cut_off.filter(|_| found["fault"].is_null()).unwrap_or(word(&found["fault"])) + &troubles.collect::<String>();
    assert_eq!(ran.status, i32::from(verdict != "-"));
    verdict
}

#[test]
fn the_probe_reads_gpus_and_their_domain() {
    let cluster = lone_node();
    let probe = |state| probe(&cluster, state);
    let found = |state| serde_json::from_str::<Value>(&probe(state).ok()).unwrap();

    let healthy = found("healthy");
    assert_eq!(healthy["gpus"], json!([3, 2].map(|minor| json!({"uuid": format!("{UUID}{minor}"), "minor": minor}))));
    assert_eq!((&healthy["name"], &healthy["imex_channels"]), (&json!("r1t01"), &json!(128)));
    for (fabric, domain) in
        [("healthy", Some(DOMAIN)), ("version-3", Some(DOMAIN)), ("unsupported", None), ("hgx", None)]
    {
        assert_eq!(found(fabric)["nvlink_domain"].as_str(), domain, "{fabric}");
    }

    cluster.write("devices", "Character devices:\n195 nvidia\n236 nvidia-caps\n");
    probe("healthy").fails(1, "no nvidia-caps-imex-channels device");
    std::fs::remove_file(cluster.path("fixture.so")).unwrap();
    probe("healthy").fails(1, "NVML");
    cluster.write("devices", "Character devices:\n1 mem\n");
    assert_eq!(found("healthy")["gpus"], json!([]));
    cluster.write(SETTINGS, &cluster.read(SETTINGS).replace("unenforced", "gpus = 4\nunenforced"));
    probe("healthy").fails(1, "0 of the 4 GPUs");
    std::fs::create_dir_all(cluster.path("pci/gpu")).unwrap();
    cluster.write("pci/gpu/vendor", "0x10de\n");
    cluster.write("pci/gpu/class", "0x030200\n");
    probe("healthy").fails(1, "their driver is not loaded");
}

#[test]
fn the_gpu_type_is_the_products_name_unless_one_is_stated() {
    let cluster = lone_node();
    let gpu_type = |flags: &str, state| {
        let ran = with_nvml(&cluster, &format!("node-daemon --probe --dir dev/nodes/r1t01 {flags}"), state);
        serde_json::from_str::<Value>(&ran.ok()).unwrap()["gpu_type"].take()
    };
    assert_eq!(gpu_type("", "healthy"), "nvidia_gb200");
    assert_eq!([gpu_type("", "mixed"), gpu_type("", "unsupported")], [Value::Null, Value::Null]);
    assert_eq!(gpu_type("--gpu-type B200", "healthy"), "b200");
    let settings = cluster.read(SETTINGS);
    let state = |line: &str| cluster.write(SETTINGS, &settings.replace("unenforced", &format!("{line}\nunenforced")));
    state("gpu_type = ''");
    assert_eq!(gpu_type("", "healthy"), Value::Null);
    state("gpu_type = 'gb200:4'");
    probe(&cluster, "healthy").fails(1, "node.toml: \"gb200:4\" is not a GPU type");
}

#[test]
fn each_thing_that_nvml_says_has_its_severity() {
    let cluster = lone_node();
    for (state, expected) in [
        ("lost", "GPU 1: it has fallen off the bus | fatal gpu"),
        ("reset", "GPU 1: it needs a reset | fatal gpu"),
        ("odd", "GPU 1: NVML cannot read it: an internal driver error occurred"),
        ("remap-pending", "- | warning memory"),
        ("remap-failed", "GPU 0: it failed to remap a row of its memory | warning memory"),
        ("joining", "GPU 0: it has not finished joining the NVLink fabric"),
        ("failed", "GPU 0: it failed to join the NVLink fabric (status 999)"),
        ("split", "GPU 1: it and GPU 0 report different NVLink domains"),
        ("unhealthy", "GPU 0: its NVLink fabric is unhealthy"),
        ("no-route", "GPU 0: its NVLink fabric is unhealthy"),
        ("recovering", "GPU 0: its NVLink fabric is recovering"),
        ("degraded", "- | warning fabric"),
        ("limited", "- | warning fabric"),
        ("hgx-no-route", "GPU 0: its NVLink fabric is unhealthy"),
        ("action-1", "GPU 1: it needs a reset | fatal gpu"),
        ("action-2", "GPU 1: it needs the node to reboot | fatal gpu"),
        ("action-3", "GPU 1: it needs its peer-to-peer traffic to end"),
        ("action-4", "GPU 1: it needs a reset once its work has ended | warning gpu"),
        ("action-5", "GPU 1: it shares no memory until its IMEX domain has recovered"),
        ("action-6", "- | warning gpu"),
    ] {
        assert_eq!(verdict(&cluster, state), expected);
    }
    configure(&cluster, "[health]\ndriver_timeout = '100ms'");
    assert_eq!(verdict(&cluster, "hung"), "the GPU driver does not answer");
}

#[test]
fn the_kernel_log_the_imex_tool_and_scripts_are_read() {
    let cluster = lone_node();
    let verdict = |state| verdict(&cluster, state);
    cluster.write("kernel_log", include_str!("fixtures/kern.log"));
    assert!(verdict("healthy").ends_with("Link 05 (0x00000006 0x00000000) | fatal xid 149 | warning xid 154"));
    configure(&cluster, "[xids]\n31 = 'warning'\n149 = 'ignore'\n154 = 'ignore'\n");
    assert_eq!(verdict("healthy"), "- | warning xid 31");
    std::fs::remove_file(cluster.path("kernel_log")).unwrap();
    assert!(verdict("healthy").starts_with("cannot read the kernel log"));
    cluster.write("kernel_log", "");

    write_program(&cluster, "imex-ctl", "echo a note >&2; [ \"$*\" = -q ] && echo READY");
    assert_eq!(verdict("healthy"), "-");
    write_program(&cluster, "imex-ctl", "echo WAITING_FOR_PEERS");
    assert_eq!(verdict("healthy"), "nvidia-imex is not ready: WAITING_FOR_PEERS");
    assert_eq!(verdict("hgx"), "-");
    std::fs::remove_file(cluster.path("imex-ctl")).unwrap();
    assert!(verdict("healthy").ends_with("imex-ctl; install nvidia-imex"));
    write_program(&cluster, "imex-ctl", "sleep 600");
    configure(&cluster, "[imex]\ntimeout = '100ms'\n");
    assert_eq!(verdict("healthy"), "nvidia-imex is not ready: it did not finish within 100ms");
    configure(&cluster, "check = false\n");

    std::fs::create_dir(cluster.path("ib")).unwrap();
    configure(
        &cluster,
        &format!("[[checks]]\nname = 'ib'\nseverity = 'fatal'\nfailures = 1\nrun = {:?}\n", cluster.path("ib")),
    );
    write_program(&cluster, "ib/1-cards~", "echo a backup; exit 1");
    write_program(&cluster, "ib/2-cards", "echo fine");
    assert_eq!(verdict("healthy"), "-");
    write_program(&cluster, "ib/3-links", "echo a link of $RACKEM_NODE is down; echo more; exit 1");
    assert_eq!(verdict("healthy"), "ib: a link of r1t01 is down | fatal check ib");
    std::fs::remove_dir_all(cluster.path("ib")).unwrap();
    assert!(verdict("healthy").ends_with("No such file or directory (os error 2) | warning check ib"));
}

#[test]
fn a_trays_memory_is_that_of_its_cpus() {
    let cluster = lone_node();
    for (node, cpus, gibibytes) in [(0, "0-71", 478), (1, "72-143", 479), (2, "", 184), (3, "", 0), (10, "", 184)] {
        std::fs::create_dir_all(cluster.path(&format!("system/node/node{node}"))).unwrap();
        cluster.write(&format!("system/node/node{node}/cpulist"), &format!("{cpus}\n"));
        let kibibytes = gibibytes << 20;
        let meminfo = format!("Node {node} MemTotal:       {kibibytes} kB\nNode {node} MemFree:        1 kB\n");
        cluster.write(&format!("system/node/node{node}/meminfo"), &meminfo);
    }
    cluster.write("system/node/has_cpu", "0-1\n");
    let found: Value = serde_json::from_str(&probe(&cluster, "healthy").stdout).unwrap();
    assert_eq!(found["memory_bytes"].as_u64().unwrap() >> 30, 957 * 19 / 20);
}

#[test]
fn a_tray_that_lacks_its_domain_or_a_port_is_cut_off() {
    let cluster = lone_node();
    let settings = cluster.read(SETTINGS);
    let state = |line: &str| cluster.write(SETTINGS, &settings.replace("unenforced", &format!("{line}\nunenforced")));
    assert!(
        verdict(&cluster, "zero-uuid").starts_with("cut off: it reports no NVLink domain, and its GPUs are made for")
    );
    state("nvlink_domain = false");
    assert_eq!(verdict(&cluster, "zero-uuid"), "-");

    let port = |device: &str, state: &str, link: &str| {
        std::fs::create_dir_all(cluster.path(&format!("infiniband/{device}/ports/1"))).unwrap();
        cluster.write(&format!("infiniband/{device}/ports/1/state"), state);
        cluster.write(&format!("infiniband/{device}/ports/1/phys_state"), link);
    };
    port("mlx5_0", "4: ACTIVE\n", "5: LinkUp\n");
    port("mlx5_1", "1: DOWN\n", "2: Polling\n");
    assert_eq!(verdict(&cluster, "healthy"), "-");
    state("rdma_ports = 2");
    let expected = "cut off: only 1 of the 2 RDMA ports that node.toml expects are active; mlx5_1/1 is DOWN";
    assert_eq!(verdict(&cluster, "healthy"), expected);
    port("mlx5_2", "1: DOWN\n", "2: Polling\n");
    assert!(verdict(&cluster, "healthy").ends_with("; 1 of these should be: mlx5_1/1 is DOWN, mlx5_2/1 is DOWN"));
    port("mlx5_1", "2: INIT\n", "5: LinkUp\n");
    assert!(verdict(&cluster, "healthy").ends_with("mlx5_1/1 is INIT"));
    state("");
    assert!(probe(&cluster, "healthy").ok().contains("that have a link are active; mlx5_1/1 is INIT"));
}

#[test]
fn settings_that_fail_jobs_later_are_named() {
    let cluster = lone_node();
    let advice = |limits: &str| {
        let mut probe = cluster.shell(&format!("{limits} \"$0\" node-daemon --probe --dir dev/nodes/r1t01"));
        let found: Value = serde_json::from_str(&Ran::of(probe.env("NVML_STATE", cluster.path("nvml"))).ok()).unwrap();
        found["advice"].to_string()
    };
    // Root could raise the limit again.
    let helpless = if rustix::process::geteuid().is_root() { "setpriv --bounding-set -sys_resource" } else { "" };
    assert!(advice(&format!("ulimit -l 0; {helpless}")).contains("locked memory is limited to 0B"));
    for (value, is_named) in [("-1", true), ("", true), ("30", false)] {
        cluster.write("imex.cfg", &format!("# A comment\r\nIMEX_NODE_DISCONNECTED_GRACE_TIME={value}\r\n"));
        assert_eq!(advice("").contains("no finite IMEX_NODE_DISCONNECTED_GRACE_TIME"), is_named, "{value}");
    }
}

#[test]
fn a_tray_finds_itself_in_the_imex_tools_answer() {
    let cluster = lone_node();
    let entry = |host: &str| json!({"status": "READY", "host": host, "connections": {"0": {"status": "CONNECTED"}}});
    write_program(&cluster, "imex-ctl", r#"if [ "$*" = -q ]; then echo READY; else cat "${0%/*}/status"; fi"#);
    for (hosts, is_found) in [(["240.0.0.1", "127.0.0.1"], true), (["240.0.0.1", "240.0.0.2"], false)] {
        let status = json!({"status": "UP", "nodes": {"0": entry(hosts[0]), "1": entry(hosts[1])}});
        cluster.write("status", &format!("{status:#}"));
        assert_eq!(probe(&cluster, "healthy").ok().contains("IMEX's peers are not checked"), !is_found);
    }
}

#[test]
#[ignore = "needs root"]
fn the_module_and_the_devices_for_unified_memory_are_provided() {
    let cluster = lone_node();
    let cgroups = "[cgroups]\ninside_own = true\n";
    let settings = cluster.read(SETTINGS).replace("unenforced = true", "");
    cluster.write(SETTINGS, &format!("{settings}channels = {:?}\n{cgroups}", cluster.path("channels")));
    write_program(&cluster, "modprobe", "echo \"FATAL: Module $1 not found\" >&2; exit 1");
    assert_eq!(
        verdict(&cluster, "healthy"),
        "CUDA needs the kernel module nvidia-uvm: FATAL: Module nvidia-uvm not found"
    );
    write_program(&cluster, "modprobe", "echo 122 $1 >> \"${0%/*}/devices\"");
    cluster.write("nvidia-uvm", "left by an earlier driver");
    assert_eq!(verdict(&cluster, "healthy"), "-");
    let devices = Ran::of(&mut cluster.shell("stat -c '%A %t:%T' nvidia-uvm nvidia-uvm-tools")).ok();
    assert_eq!(devices, "crw-rw-rw- 7a:0\ncrw-rw-rw- 7a:1\n");
}

#[test]
#[ignore = "needs root"]
fn the_doctor_proves_the_sandbox_on_each_gpu() {
    let mut cluster = Cluster::start("--trays 1", "");
    std::fs::set_permissions(cluster.folder.path(), PermissionsExt::from_mode(0o755)).unwrap();
    let doctor = |cluster: &Cluster, state: &str| with_nvml(cluster, "doctor gpu --dir dev/nodes/r1t01", state);
    let made_up = doctor(&cluster, "").ok();
    for proof in
        ["is denied 3 others", "is denied a file made for another", "on its GPU's NUMA node 1", "policy is bind:"]
    {
        assert!(made_up.contains(proof), "{made_up}");
    }

    cluster.dev = None;
    let (nvml, cuda) = (compile("nvml.c", cluster.folder.path()), compile("cuda.c", &cluster.path("dev/trays/r1t01")));
    let mut settings: toml::Table = cluster.read(SETTINGS).parse().unwrap();
    settings.remove("made_up");
    let paths = settings["paths"].as_table_mut().unwrap();
    paths.extend([("nvml", nvml), ("cuda", cuda)].map(|(key, path)| (key.into(), path.to_str().unwrap().into())));
    cluster.write(SETTINGS, &settings.to_string());
    let real = doctor(&cluster, "rack-1").ok();
    assert_eq!(real.matches("CUDA finds only the job's GPU").count(), 4, "{real}");
    assert_eq!(real.matches("CUDA exports and imports").count(), 4, "{real}");
    cluster.write(
        SETTINGS,
        &settings.to_string().replace("gpus = 4", "gpus = 2").replace("[health]", "[health]\nmax_idle_memory = '1T'"),
    );
    assert!(doctor(&cluster, "zero-uuid").stdout.contains("FAILED   imex-sharing   it reports no NVLink domain"));
    cluster.write(SETTINGS, &settings.to_string());
    cluster.write("dev/trays/r1t01/no-imex", "");
    let broken = doctor(&cluster, "rack-1");
    assert!(broken.status == 1 && broken.stdout.contains("error 801"), "{broken:?}");
}

#[test]
fn health_settings_are_checked_and_the_manual_has_good_ones() {
    let cluster = lone_node();
    let good = cluster.read(SETTINGS);
    for (tables, error) in [
        ("[xids]\n79 = 'deadly'", "expected one of `ignore`, `warning`, `fatal`"),
        ("[xids]\nlost = 'fatal'", "(lost)"),
        ("[health]\ninterval = '0'", "`health.interval` must be from 100ms to 1d"),
        ("[prolog]\nrun = 'prolog.sh'", "`prolog.run` must be the absolute path"),
        ("[repair]\ntimeout = '1m'", "missing field `run`"),
        ("[[checks]]\nname = 'a'\nrun = '/a'\nfailures = 0", "`checks.a.failures` must be from 1 to 100"),
        ("[[checks]]\nname = 'a'\nrun = '/a'\n[[checks]]\nname = 'a'\nrun = '/b'", "two checks are named a"),
    ] {
        cluster.write(SETTINGS, &(good.clone() + tables));
        let ran = probe(&cluster, "healthy");
        assert!(ran.status != 0 && ran.stderr.contains("node.toml") && ran.stderr.contains(error), "{ran:?}");
    }
    let example =
        blocks("docs/reference/node.md", "toml").remove(0).replace("/etc/rackem", cluster.path("").to_str().unwrap());
    cluster.write(SETTINGS, &(good + &example));
    assert!(verdict(&cluster, "healthy").starts_with("storage: cannot run"));
}

#[test]
fn a_probed_node_reports_its_domain_and_keeps_its_block_through_a_fault() {
    let cluster = Cluster::start("--trays 1", "node_backoff = '1s'");
    let version =
        |number: u32| Some(cluster.rackem(&format!("topology history {number}"))).filter(|ran| ran.status == 0);
    until("the made-up domain is discovered", || version(1));
    use_nvml(&cluster, &cluster.config().endpoints);
    std::fs::remove_file(cluster.path("dev/nodes/r1t01/gpus")).unwrap();
    for (node, label) in [(0, "MemTotal"), (2, "FilePages")] {
        std::fs::create_dir_all(cluster.path(&format!("system/node/node{node}"))).unwrap();
        cluster.write(&format!("system/node/node{node}/meminfo"), &format!("Node {node} {label}: {} kB\n", 50 << 20));
    }
    cluster.write("nvml.cached", "");
    cluster.write("system/node/node0/cpulist", "0-1\n");
    cluster.write("system/node/has_cpu", "0\n");
    write_program(&cluster, "repair", "cat \"$NVML_STATE.open\" > \"$NVML_STATE.seen\"; echo no spare part; exit 1");
    configure(
        &cluster,
        &format!(
            "[health]\ninterval = '100ms'\ngpu_release_timeout = '100ms'\n[repair]\nrun = {:?}\n",
            cluster.path("repair")
        ),
    );
    with_nvml(&cluster, "dev restart r1t01", "healthy").ok();
    assert!(until("the probed domain is discovered", || version(2)).ok().contains(DOMAIN));
    assert_eq!(
        Ran::of(&mut cluster.script("run --gpus-per-node 2", "echo $CUDA_VISIBLE_DEVICES $RACKEM_GPUS")).ok(),
        format!("0,1 {UUID}3,{UUID}2\n")
    );
    let says = |text: &str| {
        until(text, || Some(cluster.node("r1t01")).filter(|node| node["reason"].to_string().contains(text)))
    };

    // With no filter CUDA counts every GPU, and their minors are in another order.
    let first = cluster.submit("--gpus-per-node 1", &wait_for("second"));
    cluster.reach(first, "running");
    let second = "srun --gres=gpu:1 sh -c 'echo $CUDA_VISIBLE_DEVICES $SLURM_STEP_GPUS $RACKEM_GPUS'";
    cluster.rackem("slurm install bin").ok();
    assert_eq!(crate::slurm::sh(&cluster, second).ok(), format!("1 1 {UUID}2\n"));
    cluster.write("second", "");
    cluster.reach(first, "completed");

    for (state, cause) in
        [("stray-process", "GPU 1: the process 4242 uses it"), ("memory-held", "GPU 1: 24G of its memory")]
    {
        cluster.write("nvml", state);
        let id = cluster.submit("", "true");
        says(cause);
        cluster.write("nvml", "healthy");
        assert_eq!(cluster.reach(id, "completed")["restarts"], 0);
    }

    let id = cluster.submit("--stall-timeout 1s", &wait_for("go"));
    cluster.write("nvml", "idle");
    until("the job is flagged", || (cluster.job(id)["stalled"] == true).then_some(()));
    cluster.write("nvml", "healthy");
    until("the job is busy", || (cluster.job(id)["stalled"] == false).then_some(()));
    cluster.write("go", "");
    cluster.reach(id, "completed");

    cluster.write("nvml", "joining");
    let node = says("joining");
    assert_eq!((&node["state"], &node["block"]), (&json!("suspect"), &json!("r1")));

    cluster.write("nvml", "missing");
    says("1 of the 2 GPUs that it has had since it booted");
    says("needs a person: the repair hook failed: no spare part");
    assert_eq!(cluster.read("nvml.seen"), "0\n", "NVML is closed for the hook");
    cluster.kill("r1t01");
    assert!(verdict(&cluster, "missing").ends_with("fatal gpu count"));
    cluster.write("boot_id", "second");
    assert_eq!(verdict(&cluster, "missing"), "the node has 1 of the 2 GPUs that it once had | warning gpu count");
    with_nvml(&cluster, "dev restart r1t01", "missing").ok();
    says("once had");
    cluster.rackem("node resume r1t01").ok();
    assert_eq!(cluster.reach_node("r1t01", "ready")["total"]["gpus"], 1);
}
