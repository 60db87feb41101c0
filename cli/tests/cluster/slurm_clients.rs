//! Launchers that were written for Slurm, unmodified.

use crate::harness::*;
use crate::slurm::{command, start};

/// What the script prints, and then the files that match `logs`.
#[track_caller]
fn run(script: &str, logs: &str) -> String {
    let cluster = start("--trays 2");
    // Lightning would take a port from the job's id, which every test's cluster has alike.
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    // The system's own python may come first on PATH.
    let tools = "PATH=$(dirname \"$(command -v torchrun)\"):$PATH";
    let mut shell =
        command(&cluster, &format!("{tools}; status=0; timeout 240 {script} || status=$?; cat {logs}; exit $status"));
    shell.env("EXAMPLES", concat!(env!("CARGO_MANIFEST_DIR"), "/../examples")).env("GLOO_SOCKET_IFNAME", "lo");
    Ran::of(shell.env("PORT", &port).env("MASTER_PORT", &port)).ok()
}

#[test]
#[ignore = "needs torchrun on PATH, and submitit beside it"]
fn submitit_runs_a_function_an_array_and_a_requeue() {
    let printed = run("python \"$EXAMPLES/slurm/sweep.py\"", "submitit-logs/1_0_log.*");
    assert!(printed.starts_with("SlurmJob: 0@r1t01 1@r1t02\nsquares: 0 1 4 9\nresumed after 1 restart\n"), "{printed}");
    assert!(printed.contains("this job is timed-out") && printed.contains("Requeued job 1"), "{printed}");
}

#[test]
#[ignore = "needs torchrun on PATH, and lightning-fabric beside it"]
fn fabric_trains_on_two_nodes() {
    let printed = run("sbatch --wait \"$EXAMPLES/slurm/fabric.sbatch\" \"$EXAMPLES/slurm/fit.py\"", "fabric-1.out");
    assert!(printed.contains("SLURMEnvironment: 4 ranks learnt 1.500\n"), "{printed}");
}

#[test]
#[ignore = "needs torchrun on PATH"]
fn torchrun_finds_its_master_with_scontrol() {
    let script = "sbatch --wait \"$EXAMPLES/slurm/torchrun.sbatch\" \"$EXAMPLES/torchrun/allreduce.py\"";
    let printed = run(script, "allreduce-1.out");
    assert!(printed.contains("the master is r1t01\n") && printed.contains("the sum over 4 ranks is 10\n"), "{printed}");
}
