//! 4,608 nodes, full, with 10,000 jobs queued.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rackem_client::JobFilter;
use rackem_client::api::JobState;
use rackem_scheduler::Scheduler;
use tokio::time::sleep;

use super::model::{Model, Policy};
use crate::Options;
use crate::cluster::{Cluster, Nodes, STANDING_BY};
use crate::figures::{Series, Target, compare, ms, state};
use crate::jobs::{Extent, Job};
use crate::peers::slurm::{Slurm, THREADS};
use crate::processes::{output, until};

const RACKS: u32 = 256;
const QUEUED: usize = 10_000;
/// A few hundred of them run.
const JOBS: usize = QUEUED + 600;
const RUN: Extent = Extent::Seconds(5);

pub async fn run(options: &Options) -> Result<()> {
    let [mut rate, mut leader, mut follower, mut plain, mut shared] = <[Series; 5]>::default();
    let [mut their_rate, mut their_memory, mut cycle, mut depth] = <[Series; 4]>::default();
    for _ in 0..options.rounds {
        let cluster = Cluster::start(RACKS, Nodes::Hollow, "").await?;
        cluster.submit(Extent::Calls(JOBS), Job::mixed).await?;
        until("the first jobs run", 1_000, async || {
            let jobs = cluster.client().jobs(&JobFilter::default()).await?.value;
            let count = |state| jobs.iter().filter(|job| job.state() == state).count();
            ensure!(count(JobState::Pending) >= QUEUED, "too few jobs are queued");
            Ok(count(JobState::Running) > 0 && count(JobState::Preparing) == 0)
        })
        .await?;
        sleep(STANDING_BY).await;
        let place = cluster.leader().await?.0;
        leader.push(cluster.controllers[place].memory("VmRSS")?);
        follower.push(cluster.controllers[(place + 1) % 3].memory("VmRSS")?);
        rate.push(cluster.submit(RUN, Job::mixed).await?);
        cluster.stop().await?;
        plain.push(ms(plan_from_nothing(Policy::Queue)?));
        shared.push(ms(plan_from_nothing(Policy::Budgets)?));
        if options.alone {
            continue;
        }
        let slurm = Slurm::start(RACKS, Nodes::Hollow).await?;
        output(&mut slurm.command("scontrol update PartitionName=all State=DOWN")).await?;
        slurm.submit(THREADS[0], Extent::Calls(JOBS), Job::mixed).await?;
        output(&mut slurm.command("scontrol update PartitionName=all State=UP")).await?;
        let (took, looked_at) = slurm.backfill_cycle().await?;
        ensure!((QUEUED..JOBS).contains(&slurm.count("PD").await?), "Slurm has not started the first jobs alone");
        cycle.push(ms(took));
        depth.push(looked_at);
        their_memory.push(slurm.controller.memory("VmRSS")?);
        let mut best = 0.0;
        for threads in THREADS {
            best = slurm.submit(threads, RUN, Job::mixed).await?.max(best);
        }
        their_rate.push(best);
        slurm.stop().await?;
    }
    compare("Submissions a second, 4,608 nodes", &rate, "Slurm", &their_rate, Target::AtLeast(30.0));
    compare("Planning from nothing, ms", &plain, "Slurm's backfill cycle", &cycle, Target::AtMost(0.01));
    compare("The same with budgets, ms", &shared, "Slurm's backfill cycle", &cycle, Target::AtMost(0.01));
    if !options.alone {
        state("Jobs that Slurm's cycle looked at", &depth, Target::Unset);
    }
    compare("The leader's memory, MB", &leader, "slurmctld", &their_memory, Target::AtMost(1.5));
    compare("A follower's memory, MB", &follower, "slurmctld", &their_memory, Target::Unset);
    Ok(())
}

/// As a new leader would: every index is built, and every reservation made.
fn plan_from_nothing(policy: Policy) -> Result<Duration> {
    let mut model = Model::new(RACKS, policy)?;
    model.queue(QUEUED)?;
    let (state, now) = (&model.bench.state, model.bench.now);
    let start = Instant::now();
    let forecast = Scheduler::rehearse(state, now);
    let took = start.elapsed();
    ensure!(state.queue().any(|job| forecast.prospect(job).starts_by.is_some()), "nothing is reserved");
    Ok(took)
}
