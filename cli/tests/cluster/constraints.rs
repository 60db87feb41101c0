//! Jobs that ask for nodes' features and types of GPU.

use rackem_client::Submission;
use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;
use crate::site::Site;
use crate::slurm::{self, sh};

const CONTROLLERS: [&str; 3] = ["c1", "c2", "c3"];

fn prepend_settings(cluster: &Cluster, node: &str, lines: &str) {
    let file = format!("dev/nodes/{node}/node.toml");
    cluster.write(&file, &format!("{lines}\n{}", cluster.read(&file)));
}

/// r1t01 states nothing, r1t02 goes by its settings, and r1t03 by both settings and flags.
fn mixed_site() -> Site {
    let mut site = Site::install(3, "", "");
    prepend_settings(&site, "r1t01", "gpu_type = ''");
    prepend_settings(&site, "r1t02", "features = ['ib']\ngpu_type = 'NVIDIA B200'");
    prepend_settings(&site, "r1t03", "features = ['nvme']\ngpu_type = 'other'");
    CONTROLLERS.into_iter().chain(["r1t01", "r1t02"]).for_each(|name| site.up(name));
    site.up_with("r1t03", "--feature ib --feature nvme --gpu-type nvidia_gb200", |_| {});
    until("every tray has joined", || (site.json("nodes").as_array().unwrap().len() == 3).then_some(()));
    site
}

#[test]
fn a_job_runs_only_on_nodes_with_its_features_and_type_of_gpu() {
    let mut site = mixed_site();
    let stated = |name| json!([site.node(name)["features"], site.node(name)["gpu_type"]]);
    assert_eq!(stated("r1t01"), json!([[], null]));
    assert_eq!(stated("r1t02"), json!([["ib"], "nvidia_b200"]));
    assert_eq!(stated("r1t03"), json!([["ib", "nvme"], "nvidia_gb200"]));

    let run = |options: &str| Ran::of(&mut site.script(&format!("run {options}"), "echo $RACKEM_NODES"));
    for (options, nodes) in [
        ("--constraint ib,nvme", "r1t03"),
        ("-N 2 -C nvme|ib", "r1t02,r1t03"),
        ("--gpu-type GB200", "r1t03"),
        ("--gpu-type b200 -C ib", "r1t02"),
    ] {
        assert_eq!(run(options).ok().lines().next(), Some(nodes), "{options}");
    }
    let job = site.job(4);
    assert_eq!([&job["constraint"], &job["gpu_type"]], ["ib", "b200"]);
    assert!(site.rackem("job 4").ok().contains("--constraint ib --gpu-type b200"));

    run("-C tape").fails(1, "no node has the feature tape; the nodes' features: ib, nvme");
    run("--gpu-type h100").fails(1, "no node has GPUs of type h100; the nodes' GPU types: nvidia_b200, nvidia_gb200");
    run("-N 3 -C ib").fails(1, "the job needs 3 nodes");
    run("-C ib*2").fails(2, "counts are not supported");
    let refusal = |constraint| {
        let submission = Submission::new(["true"]).constraint(constraint).gpu_type("B200");
        block_on(async { site.client().submit(submission).await }).unwrap_err().to_string()
    };
    assert!(refusal("[ib]").contains("--constraint: brackets are not supported"));
    assert!(refusal("nvme").contains("no node has the feature nvme and GPUs of type b200"));
    site.rackem("node-daemon --dir dev/nodes/r1t01 --feature a,b").fails(2, "\"a,b\" is not a feature");

    // A job that waits for a feature takes a node that gains it.
    site.rackem("node drain r1t03").ok();
    let waiting = site.submit("-C nvme", "true");
    site.down("r1t01", Signal::TERM);
    site.up_with("r1t01", "--feature nvme", |_| {});
    assert_eq!(site.reach(waiting, "completed")["nodes"][0]["name"], "r1t01");
    site.converge();
}

#[test]
fn slurms_commands_ask_for_them_and_show_them() {
    let site = mixed_site();
    site.rackem("slurm install bin").ok();
    for (options, node) in [
        ("-C 'ib&nvme'", "r1t03"),
        ("--gres=gpu:B200:2", "r1t02"),
        ("--gpus=gb200:4", "r1t03"),
        ("--gpus-per-node=nvidia_gb200:2 --gpus-per-task=gb200:1", "r1t03"),
    ] {
        let ran = sh(&site, &format!("srun {options} printenv RACKEM_NODE"));
        assert!(!ran.stderr.contains("ignored"), "{ran:?}");
        assert_eq!(ran.ok().trim(), node, "{options}");
    }
    sh(&site, "sbatch -C '[ib|nvme]' --wrap true").fails(1, "--constraint: brackets are not supported");
    sh(&site, "sbatch --gres=gpu:b200:1,gpu:gb200:1 --wrap true").fails(1, "a job has one type of GPU");
    sh(&site, "sbatch --gres=gpu:h100:1 --wrap true").fails(1, "no node has GPUs of type h100");

    let id = sh(&site, "SBATCH_CONSTRAINT=ib,nvme sbatch --parsable --hold --gres=gpu:gb200:2 --wrap true").ok();
    let record = sh(&site, &format!("scontrol show job {id}")).ok();
    assert!(record.contains("Features=ib&nvme") && record.contains("TresPerNode=gres/gpu:gb200:2"), "{record}");
    assert_eq!(sh(&site, "squeue -h -t PD -o %f").ok(), "ib&nvme\n");
    assert_eq!(sh(&site, &format!("sacct -nP -o Constraints -j {id}")).ok(), "ib&nvme\n");
    assert_eq!(sh(&site, "sinfo -hN -o '%N %f %b'").ok(), "r1t01 (null) (null)\nr1t02 ib ib\nr1t03 ib,nvme ib,nvme\n");
    let record = sh(&site, "scontrol show node r1t03").ok();
    assert!(record.contains("AvailableFeatures=ib,nvme") && record.contains("ActiveFeatures=ib,nvme"), "{record}");
}

#[test]
fn slurms_commands_refuse_what_no_node_has() {
    let cluster = slurm::start("--trays 1");
    sh(&cluster, "srun -C a true").fails(1, "the nodes' features: none");
    sh(&cluster, "srun --gres=gpu:h100:1 true").fails(1, "the nodes' GPU types: nvidia_gb200");
    sh(&cluster, "srun -p batch true").fails(1, "invalid partition specified; the cluster has: default");
    sh(&cluster, "srun -p default --gres=gpu:gb200:1 true").ok();
}

#[test]
fn a_node_with_features_joins_a_cluster_of_level_2_and_has_them_from_level_3() {
    let mut site = Site::install(1, "", "--feature-level 2");
    prepend_settings(&site, "r1t01", "features = ['ib']\ngpu_type = 'gb200'");
    site.up_with("c3", "--max-feature-level 2", |_| {});
    ["c1", "c2"].into_iter().for_each(|name| site.up(name));
    site.start_trays();
    assert_eq!(site.node("r1t01")["features"], json!([]));
    Ran::of(&mut site.script("submit -C ib", "true")).fails(1, "needs feature level 3");
    site.rackem("slurm install bin").ok();
    let ran = sh(&site, "srun -n2 -C ib --gres=gpu:gb200:1 true");
    ran.fails(0, "--constraint is ignored until the cluster reaches feature level 3");
    ran.fails(0, "its tasks get no MPI server");
    sh(&site, "sbatch --test-only -C ib --wrap true").fails(0, "--constraint is ignored");
    let in_a_script = "sbatch -QW -C ib -o out --wrap 'unset RACKEM_CONFIG; srun -C ib true'; cat out >&2";
    sh(&site, in_a_script).fails(0, "a step's features and GPU type are ignored");
    let node = "scontrol update NodeName=r1t01";
    sh(&site, &format!("{node} State=DRAIN Reason=idle; scontrol requeuehold 2; {node} State=RESUME")).ok();
    assert_eq!(json!([site.job(2)["state"], site.job(2)["held"]]), json!(["pending", true]));
    for flags in ["-n2 -m plane=1", "-m arbitrary -w r1t01,r1t01"] {
        let ran = sh(&site, &format!("srun {flags} echo ran"));
        ran.fails(0, "is taken as block until the cluster reaches feature level 3");
        assert_eq!(ran.stdout, "ran\nran\n");
    }

    // The leader stays, so the node does not attach again.
    site.rackem("cluster transfer c1").ok();
    Ran::of(&mut site.script("run", "true")).ok();
    site.down("c3", Signal::TERM);
    site.up("c3");
    until("it has its feature", || (site.node("r1t01")["features"] == json!(["ib"])).then_some(()));
    Ran::of(&mut site.script("run -C ib --gpu-type gb200", "true")).ok();
}
