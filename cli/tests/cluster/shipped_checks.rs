//! The group checks in `deploy/checks`, run as ordinary jobs. NVIDIA's programs are stand-ins that follow their sources.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::harness::*;

const CHECKS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/checks");
const COULD_NOT_TEST: i32 = 75;

/// Ranks that are offered MPI are one world, of which only the first prints.
const ALL_REDUCE_PERF: &str = r##"
[ "$*" = "-g 4 -b 4G -e 4G -w 5 -n 20 -c 1 -e 8G" ] || { echo "USAGE: all_reduce_perf"; exit 0; }
if [ -n "$PMI_FD" ]; then rank=$RANK world=$WORLD_SIZE; else rank=0 world=1; fi
if [ $rank = 0 ]; then
    echo "# Using devices"
    for i in $(seq 0 $((4 * world - 1))); do
        printf '#  Rank %2d Group  0 Pid   4242 on       tray device %2d [0008:01:00] NVIDIA GB200\n' $i $((i % 4))
    done
    [ -n "$WRONG" ] && verdict='12 FAILED' || verdict='0 OK'
    printf '# %-20s : %s\n' "Out of bounds values" "$verdict" "Avg bus bandwidth" "712.53 "
fi
[ -z "$WRONG" ] || exit 7
"##;

const DCGMI: &str = r#"
[ "$*" = "diag --run ${LEVEL:-2}" ] && [ -z "$CUDA_VISIBLE_DEVICES" ] || exit 254
[ $RANK = 1 ] || { echo "Successfully ran diagnostic for group."; exit 0; }
cat says
exit $STATUS
"#;

fn install(cluster: &Cluster, name: &str, script: &str) {
    cluster.write(name, &format!("#!/bin/sh{script}"));
    fs::set_permissions(cluster.path(name), PermissionsExt::from_mode(0o755)).unwrap();
}

/// On two trays, with the cluster's folder first on the `PATH`.
fn run(cluster: &Cluster, options: &str, check: &str) -> Ran {
    let script = format!("PATH=$PWD:$PATH; exec '{CHECKS}'/{check}");
    Ran::of(&mut cluster.script(&format!("run -N 2 {options}"), &script))
}

fn figures(printed: &str) -> Vec<f64> {
    printed.lines().filter_map(|line| line.strip_prefix("RACKEM_FIGURE=")?.parse().ok()).collect()
}

#[test]
fn the_nccl_check_gives_the_bus_bandwidth_of_one_world() {
    let cluster = Cluster::start("--trays 2", "");
    install(&cluster, "all_reduce_perf", ALL_REDUCE_PERF);
    let check = "nccl all_reduce_perf -e 8G";
    assert_eq!(figures(&run(&cluster, "", check).ok()), [712.53]);
    let wrong = run(&cluster, "--env WRONG=1", check);
    assert_eq!((wrong.status, figures(&wrong.stdout)), (1, vec![]));
    run(&cluster, "--no-mpi", check).fails(COULD_NOT_TEST, "build it with MPI=1");
    run(&cluster, "", "nccl all_reduce_perf --typo").fails(COULD_NOT_TEST, "printed no result");
    run(&cluster, "", "nccl ./absent").fails(COULD_NOT_TEST, "cannot be loaded");
}

#[test]
fn the_dcgm_check_tells_a_bad_gpu_from_a_diagnostic_that_did_not_run() {
    let cluster = Cluster::start("--trays 2", "");
    install(&cluster, "dcgmi", DCGMI);
    for (status, says, expected) in [
        (0, "Successfully ran diagnostic for group.", 0),
        (226, "Successfully ran diagnostic for group.", 1),
        (205, "Successfully ran diagnostic for group.", 1),
        (226, "Error: the plugins cannot be loaded", COULD_NOT_TEST),
        (235, "Error: unable to establish a connection to the specified host: localhost", COULD_NOT_TEST),
    ] {
        cluster.write("says", &format!("{says}\n"));
        assert_eq!(run(&cluster, &format!("--env STATUS={status}"), "dcgm").status, expected, "{status}: {says}");
    }
    run(&cluster, "--env LEVEL=3 --env STATUS=0", "dcgm 3").ok();
}

/// As a Python's `sitecustomize`, it spoils one number that one tray adds to each sum.
const BAD_TRAY: &str = "
import os
if os.environ['RACKEM_NODE_RANK'] == '1' and 'TORCHELASTIC_RUN_ID' in os.environ:
    import torch.distributed as dist
    sound = dist.all_reduce
    def spoilt(values):
        values[7] += 1
        sound(values)
    dist.all_reduce = spoilt
";

#[test]
#[ignore = "needs PyTorch for CPUs on PATH"]
fn the_pytorch_check_verifies_its_sums() {
    let cluster = Cluster::start("--trays 2", "");
    let on_loopback = "--env GLOO_SOCKET_IFNAME=lo";
    let printed = run(&cluster, on_loopback, "pytorch.py --cpu --mebibytes 1").ok();
    assert!(matches!(figures(&printed)[..], [figure] if figure > 0.0), "{printed}");
    run(&cluster, on_loopback, "pytorch.py").fails(COULD_NOT_TEST, "has no NCCL");

    let altered = format!("{on_loopback} --env PYTHONPATH=.");
    cluster.write("sitecustomize.py", BAD_TRAY);
    run(&cluster, &altered, "pytorch.py --cpu --mebibytes 1").fails(1, "1 of 262144 sums are wrong");
    cluster.write("torch.py", "raise ImportError('libcudart.so is missing')");
    run(&cluster, &altered, "pytorch.py --cpu").fails(COULD_NOT_TEST, "cannot import PyTorch");
}
