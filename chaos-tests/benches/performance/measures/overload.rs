//! Far more submissions than the cluster can take, from callers that never back off.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rackem_client::api::{ControlJobRequest, JobAction, NodeState, SubmitRequest};
use tonic::Code;

use crate::cluster::{Cluster, Nodes};
use crate::figures::{Series, Target, compare, ms, single};
use crate::jobs::{Extent, Job, drive};

const SECONDS: u64 = 20;
const CONNECTIONS: usize = 16;
const CALLERS: usize = 20_000;
/// Arrays, because on one host a caller cannot send single jobs much faster than the cluster takes them.
const TASKS: usize = 50;

pub async fn run() -> Result<()> {
    let cluster = Cluster::start(4, Nodes::Hollow, "").await?;
    cluster.fill().await?;
    cluster.submit(Extent::Calls(1_000), |_| Job::TRIVIAL).await?;
    let ((leader, term), mut stubs) = (cluster.leader().await?, Vec::new());
    for _ in 0..CONNECTIONS {
        stubs.push(cluster.stub(leader).await?);
    }
    let array = Job::TRIVIAL.submission().array(format!("1-{TASKS}"));
    let request = SubmitRequest { spec: Some(array.spec), environment: Some(array.environment), ..Default::default() };
    let (taken, start) = (Cell::new(0.0), Instant::now());
    let flood = drive(CALLERS, Extent::Seconds(SECONDS), async |number: usize| {
        match stubs[number % CONNECTIONS].clone().submit(cluster.authorized(request.clone())?).await {
            Ok(_) => taken.set(taken.get() + 1.0),
            Err(status) => ensure!(status.code() == Code::Unavailable, "an error that is not retryable: {status}"),
        }
        Ok(())
    });
    // On a thread of its own, so that it does not wait behind the flood in this process.
    let watching = tokio::task::spawn_blocking({
        let requests = (2..=1_000).map(|job_id| {
            cluster.authorized(ControlJobRequest { job_id, action: JobAction::Cancel.into(), ..Default::default() })
        });
        let (requests, endpoint) = (requests.collect::<Result<Vec<_>>>()?, cluster.endpoint(leader)?);
        move || cancel(endpoint, requests)
    });
    let (offered, (cancellations, refused)) = (flood.await?, watching.await??);
    let taken = taken.get() / start.elapsed().as_secs_f64();
    let jobs = (taken * start.elapsed().as_secs_f64()) * TASKS as f64;
    let peak = cluster.controllers[leader].memory("VmHWM")?;
    let follower = cluster.controllers[(leader + 1) % 3].memory("VmHWM")?;
    compare("Arrays offered a second", &Series::one(offered), "taken", &Series::one(taken), Target::AtLeast(10.0));
    single("Jobs taken", jobs, Target::Unset);
    compare("The leader's peak memory, MB", &Series::one(peak), "a follower's", &Series::one(follower), Target::Unset);
    crate::figures::state("A cancellation meanwhile, ms", &cancellations, Target::Unset);
    single("Cancellations refused", refused, Target::AtMost(0.0));
    let log = std::fs::read_to_string(cluster.controller_folder(leader).with_extension("log"))?;
    ensure!(cluster.count(NodeState::Ready).await? == cluster.size(), "some nodes are not ready");
    single("Times that a node was suspected", log.matches("liveness=Suspect").count() as f64, Target::AtMost(0.0));
    single("Elections", (cluster.leader().await?.1 - term) as f64, Target::AtMost(0.0));
    cluster.stop().await
}

/// One every 100 ms, each tried once. Gives their times, and how many were refused.
#[tokio::main(flavor = "current_thread")]
async fn cancel(
    endpoint: tonic::transport::Endpoint,
    requests: Vec<tonic::Request<ControlJobRequest>>,
) -> Result<(Series, f64)> {
    let mut stub = rackem_proto::api::scheduler_client::SchedulerClient::new(endpoint.connect().await?);
    let (start, mut times, mut refused) = (Instant::now(), Series::default(), 0.0);
    for request in requests.into_iter().take_while(|_| start.elapsed().as_secs() < SECONDS) {
        tokio::time::sleep(Duration::from_millis(100)).await;
        let began = Instant::now();
        match stub.control_job(request).await {
            Ok(_) => times.push(ms(began.elapsed())),
            Err(_) => refused += 1.0,
        }
    }
    Ok((times, refused))
}
