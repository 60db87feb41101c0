//! `demo`: gangs on a local cluster, through a leader kill. It checks all that it claims, and fails if any of it is untrue.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures_util::TryStreamExt;
use rackem_client::api::{Job, JobState};
use rackem_client::{Client, JobFilter, Output, OutputOptions, Submission};
use rackem_topology::hostlist;

use crate::commands::cluster::status_table;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show::{self, line, or_dash};
use rackem_console::signals::StopSignals;
use rackem_local::{LocalCluster, Wishes, crash};

/// Says where it is, and then blocks on a named pipe until the demo opens that.
const TASK: &str = r#"echo "rank $RANK on $RACKEM_NODE has channel $RACKEM_IMEX_CHANNEL"; : < finish"#;
const PATIENCE: Duration = Duration::from_secs(120);

pub async fn run() -> Outcome {
    let (mut stop, start) = (StopSignals::listen()?, Instant::now());
    let folder = tempfile::Builder::new().prefix("rackem-demo-").tempdir()?;
    line("Starting 3 controllers and 2 racks of 18 trays, each a process, with made-up GPUs.")?;
    let mut cluster = LocalCluster::prepare(folder.path(), &Wishes::default()).await?;
    cluster.say_how_it_isolates();
    let story = async {
        let client = cluster.start(None).await?;
        let told = tokio::time::timeout(PATIENCE, tell(&client, &cluster.folder)).await;
        told.context("the demo did not finish in time")?.map_err(|error| match error.downcast::<std::io::Error>() {
            Ok(io) => Exit::from(io),
            Err(other) => other.into(),
        })
    };
    let outcome = tokio::select! {
        outcome = story => outcome,
        () = stop.next() => Err(Exit::new(130, "interrupted")),
    };
    cluster.stop().await;
    folder.close()?;
    outcome?;
    Ok(line(format_args!(
        "\nCleaned up after {:.1} s. `rackem dev` starts a cluster like this one to keep.",
        start.elapsed().as_secs_f64()
    ))?)
}

async fn tell(client: &Client, folder: &Path) -> anyhow::Result<()> {
    let finish = folder.join("finish");
    rustix::fs::mkfifoat(rustix::fs::CWD, &finish, rustix::fs::Mode::RWXU)?;
    let gang = |name: &str| anyhow::Ok(Submission::new(["sh", "-c", TASK]).name(name).working_dir(folder)?);

    line("\nSubmitting five gangs. Each starts whole or not at all.\n")?;
    let mut ids = Vec::new();
    for submission in [
        gang("pretrain")?.nodes(32).segment(16),
        gang("finetune")?.nodes(2).segment(2),
        gang("eval-a")?.gpus_per_node(2),
        gang("eval-b")?.gpus_per_node(2),
    ] {
        ids.push(client.submit(submission).await?.job_id);
    }
    for id in &ids {
        let job = client.wait_for(*id, |job| job.state() == JobState::Running).await?;
        ensure!(job.state() == JobState::Running, "job {id} did not start: {}", job.reason());
    }
    // Last, so that it cannot take the nodes of a job whose launch has to be tried again.
    ids.push(client.submit(gang("ablation")?.nodes(16).segment(8)).await?.job_id);
    let before = show_cluster(client).await?;

    let leader = client.cluster().await?.value.leader.context("there is no leader")?;
    line(format_args!("\nKilling the leader, {leader}, with SIGKILL, and submitting another gang at once."))?;
    let killed = Instant::now();
    crash(folder, &leader, false).await?;
    ids.push(client.submit(gang("after")?.nodes(4).segment(4)).await?.job_id);
    let failover = killed.elapsed();
    let successor = or_dash(client.cluster().await?.value.leader);
    line(format_args!("{successor} took over, and accepted it {} ms after the kill.\n", failover.as_millis()))?;
    let after = show_cluster(client).await?;
    let essence = |job: &Job| (job.id, job.state(), job.attempt, job.nodes.clone());
    ensure!(
        after.len() == ids.len() && before.iter().zip(&after).all(|(a, b)| essence(a) == essence(b)),
        "the failover changed a job"
    );
    line(format_args!(
        "\nNothing was lost: all {} jobs are there, and the running ones kept their nodes and channels.",
        ids.len()
    ))?;

    line(format_args!("\nRestarting {leader}, and letting the jobs finish."))?;
    crash(folder, &leader, true).await?;
    let _open = std::fs::File::options().read(true).write(true).open(finish)?;
    let mut tasks = 0;
    for id in &ids {
        tasks += check_finished(client, *id).await?;
    }
    line(format_args!(
        "All {} jobs completed on their first attempt, and each of their {tasks} tasks started once.\n",
        ids.len()
    ))?;
    loop {
        let status = client.cluster().await?.value;
        let distinct = |field: fn(&rackem_client::api::Controller) -> String| {
            status.controllers.iter().map(field).collect::<BTreeSet<_>>().len()
        };
        if distinct(|one| or_dash(one.applied)) == 1 {
            status_table(&status)?;
            ensure!(distinct(|one| one.state_hash().to_owned()) == 1, "the controllers' states differ");
            return Ok(line("\nAll three controllers have the same state.")?);
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

async fn show_cluster(client: &Client) -> anyhow::Result<Vec<Job>> {
    let jobs = client.jobs(&JobFilter::default()).await?.value;
    crate::commands::nodes::listing::racks(&client.nodes().await?.value)?;
    line("")?;
    let rows = jobs.iter().map(|job| {
        let spec = job.spec.clone().unwrap_or_default();
        let blocks = job.nodes.chunk_by(|a, b| a.block == b.block);
        let channels: Vec<String> =
            blocks.map(|nodes| format!("{} in {}", nodes[0].imex_channel, nodes[0].block)).collect();
        let place = job.reason.clone().unwrap_or_else(|| hostlist::compress(job.nodes.iter().map(|node| &node.name)));
        vec![
            job.id.to_string(),
            spec.name,
            show::job::state(job),
            or_dash(spec.nodes),
            or_dash(spec.segment),
            channels.join(", "),
            place,
        ]
    });
    show::table(&["JOB", "NAME", "STATE", "NODES", "SEGMENT", "IMEX CHANNEL", "WHERE OR WHY"], rows)?;
    Ok(jobs)
}

/// Holds what the tasks themselves printed against the controller's account. Gives their number.
async fn check_finished(client: &Client, id: u64) -> anyhow::Result<usize> {
    let job = client.wait(id).await?;
    ensure!(
        (job.state(), job.attempt) == (JobState::Completed, 1),
        "job {id} did not complete on its first attempt: {}",
        job.reason()
    );
    let pieces: Vec<Output> = client.output(id, OutputOptions::default()).try_collect().await?;
    let printed =
        pieces.into_iter().flat_map(|piece| if let Output::Data { bytes, .. } = piece { bytes } else { Vec::new() });
    let expected = job
        .nodes
        .iter()
        .enumerate()
        .map(|(rank, node)| format!("rank {rank} on {} has channel {}\n", node.name, node.imex_channel));
    ensure!(
        printed.eq(expected.collect::<String>().bytes()),
        "the tasks of job {id} did not each start once where they were placed"
    );
    Ok(job.nodes.len())
}
