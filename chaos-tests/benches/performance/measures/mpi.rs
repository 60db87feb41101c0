//! From `srun` until every rank has left `MPI_Init`, with Debian's Open MPI and a rank on each node.

use std::path::Path;

use anyhow::Result;
use rackem_client::JobFilter;
use tokio::process::Command;

use super::launches::run_once;
use crate::Options;
use crate::cluster::{Cluster, Nodes};
use crate::figures::{Series, Target, compare};
use crate::jobs::TRAYS;
use crate::peers::slurm::Slurm;
use crate::processes::{output, scratch, until};

const RACKS: u32 = 4;
/// Ranks, and launches in each round.
const RUNS: [(usize, usize); 2] = [(18, 5), (72, 2)];
/// A rank prints its time only if it is in the whole world.
const PROGRAM: &str = r#"
    #include <mpi.h>
    #include <stdio.h>
    #include <stdlib.h>
    #include <time.h>
    int main(int argc, char **argv) {
        int size;
        struct timespec now;
        MPI_Init(&argc, &argv);
        clock_gettime(CLOCK_REALTIME, &now);
        MPI_Comm_size(MPI_COMM_WORLD, &size);
        if (size == atoi(argv[1])) printf("%ld.%09ld\n", now.tv_sec, now.tv_nsec);
        return MPI_Finalize();
    }"#;
const ON_LOOPBACK: [(&str, &str); 3] =
    [("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "self,tcp"), ("OMPI_MCA_btl_tcp_if_include", "lo")];

async fn launch(mut srun: Command, program: &Path, ranks: usize) -> Result<f64> {
    srun.args(["--mpi=pmix", &format!("-N{ranks}")]).arg(program).arg(ranks.to_string()).envs(ON_LOOPBACK);
    run_once(srun, ranks).await
}

async fn rackem(program: &Path, all: &mut [Series; 2]) -> Result<()> {
    let cluster = Cluster::start(RACKS, Nodes::Real, "").await?;
    let links = cluster.folder.0.join("bin");
    output(cluster.command().args(["slurm", "install"]).arg(&links)).await?;
    let is_empty = async || Ok(cluster.client().jobs(&JobFilter::default()).await?.value.is_empty());
    for ((ranks, count), times) in RUNS.into_iter().zip(all) {
        for _ in 0..count {
            let mut srun = Command::new(links.join("srun"));
            cluster.enter(&mut srun);
            times.push(launch(srun, program, ranks).await?);
            until("the job has ended", 100, is_empty).await?;
        }
    }
    cluster.stop().await
}

async fn slurm(program: &Path, all: &mut [Series; 2]) -> Result<()> {
    let slurm = Slurm::start(RACKS, Nodes::Real).await?;
    for ((ranks, count), times) in RUNS.into_iter().zip(all) {
        for _ in 0..count {
            times.push(launch(slurm.command("srun"), program, ranks).await?);
            slurm.until_idle(RACKS * TRAYS).await?;
        }
    }
    slurm.stop().await
}

pub async fn run(options: &Options) -> Result<()> {
    let folder = scratch()?;
    std::fs::write(folder.path().join("start.c"), PROGRAM)?;
    output(Command::new("mpicc").args(["-O2", "-o", "start", "start.c"]).current_dir(&folder)).await?;
    let (program, [mut ours, mut theirs]) = (folder.path().join("start"), <[[Series; 2]; 2]>::default());
    for _ in 0..options.rounds {
        rackem(&program, &mut ours).await?;
        if !options.alone {
            slurm(&program, &mut theirs).await?;
        }
    }
    for (((ranks, _), ours), theirs) in RUNS.iter().zip(&ours).zip(&theirs) {
        compare(&format!("`srun` to the end of `MPI_Init`, {ranks} ranks, ms"), ours, "Slurm", theirs, Target::Unset);
    }
    Ok(())
}
