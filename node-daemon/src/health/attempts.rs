//! The node's health around one attempt: the checks and the prolog before it, the checks and the
//! epilog after it, and processes that will not die.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use rackem_disk::record;
use rackem_proto::node as pb;
use rackem_text::{Span, printable};
use tokio::time::{Instant, sleep, timeout};

use super::board::{Condition, Source, Verdict};
use super::{check_imex, condition, latch, look_at_gpus, occupancy, read_log};
use crate::hooks::{self, once};
use crate::host::Host;
use rackem_supervisor::script;
use rackem_supervisor::{Id, gang};

/// The most that a slow driver adds to a launch or a stop.
const LOOK_PATIENCE: Duration = Duration::from_secs(1);
/// Between looks at GPUs that are still in use.
const VACANCY_POLL: Duration = Duration::from_millis(200);

/// The controller may not have heard yet of what the node knows.
pub fn ensure_fit(host: &Host, launch: &pb::Launch) -> anyhow::Result<()> {
    read_log(host);
    let Condition { fault, cut_off, .. } = condition(host);
    // Below that level the leader does not know, and would send the gang again and again.
    let cut_off = cut_off.filter(|_| gang::first(launch, 2).len() > 1 && launch.feature_level >= 3);
    fault.or(cut_off).map_or(Ok(()), |why| Err(anyhow::anyhow!(why)))
}

/// Gives the last user of the launch's GPUs some time to let go of them, and then takes the node out of service.
pub async fn await_gpus(host: &Arc<Host>, launch: &pb::Launch, is_stopped: impl Fn() -> bool) -> anyhow::Result<()> {
    let (board, settings) = (&host.health.board, &host.settings.health);
    let occupied = || occupancy::among(&launch.gpus, &board.borrow(), settings);
    let deadline = Instant::now() + Duration::from(settings.gpu_release_timeout);
    while !occupied().is_empty() && !is_stopped() {
        look(host).await;
        let still = occupied();
        if !still.is_empty() && Instant::now() >= deadline {
            board.send_if_modified(|board| {
                board.occupied.extend(still);
                occupancy::review(board, settings, rackem_supervisor::uptime_ms())
            });
        } else if !still.is_empty() {
            sleep(VACANCY_POLL).await;
        }
        ensure_fit(host, launch)?;
    }
    Ok(())
}

/// Asks the driver afresh.
pub async fn look(host: &Arc<Host>) {
    let _ = timeout(LOOK_PATIENCE, look_at_gpus(host)).await;
    read_log(host);
}

/// Not the cluster's id, with which the script would be taken for one of the job's processes.
pub(crate) fn variables(host: &Host, launch: &pb::Launch) -> Vec<(&'static str, String)> {
    let id = Id::from(launch.id);
    let gpus = |field: fn(&pb::Gpu) -> String| launch.gpus.iter().map(field).collect::<Vec<_>>().join(",");
    vec![
        ("RACKEM_NODE", host.name.clone()),
        ("RACKEM_JOB_ID", id.job.to_string()),
        ("RACKEM_ATTEMPT", id.attempt.to_string()),
        (Id::LAUNCH_VARIABLE, id.launch.to_string()),
        ("RACKEM_ROLE", launch.roles.get(launch.role as usize).map(|role| role.name.clone()).unwrap_or_default()),
        ("RACKEM_JOB_NAME", printable(&launch.job_name)),
        ("RACKEM_JOB_USER", printable(&launch.user)),
        ("RACKEM_NODES", gang::nodes(launch).join(",")),
        ("RACKEM_NODE_RANK", launch.node_rank.to_string()),
        ("RACKEM_GPUS", gpus(|gpu| gpu.uuid.clone())),
        ("RACKEM_GPU_MINORS", gpus(|gpu| gpu.minor.to_string())),
        ("RACKEM_IMEX_CHANNEL", launch.imex_channel.to_string()),
    ]
}

pub async fn prolog(host: &Host, launch: &pb::Launch) -> anyhow::Result<()> {
    let Some(hook) = host.settings.prolog.as_ref().filter(|hook| !script::is_empty(&hook.run)) else { return Ok(()) };
    let script = hooks::describe(&hook.run, hook.timeout, variables(host, launch));
    let pb::ScriptOutcome { status, message } =
        once::run(&host.launcher, &host.attempt(launch.id.into()).prolog(), script).await;
    latch(host, |latches| match status {
        Some(0) => (latches.now.prolog_failures, latches.now.prolog_failure) = Default::default(),
        _ => {
            latches.now.prolog_failures = latches.now.prolog_failures.saturating_add(1);
            latches.now.prolog_failure = message.clone();
        }
    });
    anyhow::ensure!(status == Some(0), "the prolog failed: {message}");
    Ok(())
}

/// All that comes between the end of an attempt's processes and saying so. Gives what may have crashed them.
pub async fn conclude(host: &Arc<Host>, id: Id, succeeded: bool, began_ms: u64) -> Option<String> {
    if succeeded {
        read_log(host);
        epilog(host, id, succeeded).await;
        return None;
    }
    // A task usually crashes before the next probe would see why. Only a gang needs IMEX.
    let launch = record::load::<pb::Plan>(&host.attempt(id).plan()).ok().and_then(|plan| plan.launch);
    let (spans_nodes, own) = (launch.is_some_and(|launch| gang::first(&launch, 2).len() > 1), host.clone());
    // A check that is running is about to post.
    let is_due = spans_nodes && host.health.imex.try_lock().is_ok();
    let imex = is_due.then(|| tokio::spawn(async move { check_imex(&own).await }));
    let _ = tokio::join!(look(host), timeout(LOOK_PATIENCE, OptionFuture::from(imex)));
    let sign = host.health.board.borrow().sign(began_ms, rackem_supervisor::uptime_ms(), spans_nodes);
    epilog(host, id, succeeded).await;
    sign
}

async fn epilog(host: &Host, id: Id, succeeded: bool) {
    let folder = host.attempt(id);
    // An earlier daemon may have died while it ran.
    once::wait(&folder.prolog()).await;
    hooks::stall::wait(host, id).await;
    let Some(hook) = host.settings.epilog.as_ref().filter(|hook| !script::is_empty(&hook.run)) else { return };
    // With no plan, the attempt never came as far as its prolog.
    let Some(launch) = record::load::<pb::Plan>(&folder.plan()).ok().and_then(|plan| plan.launch) else { return };
    let variables = variables(host, &launch).into_iter().chain([("RACKEM_SUCCEEDED", u8::from(succeeded).to_string())]);
    let outcome =
        once::run(&host.launcher, &folder.epilog(), hooks::describe(&hook.run, hook.timeout, variables)).await;
    if outcome.status != Some(0) {
        let failure = format!("the epilog of job {} failed: {}", id.job, outcome.message);
        latch(host, |latches| latches.now.epilog_failure = Some(failure));
    }
}

/// Runs `until_gone`, and withholds the node for as long as that goes on well after `killed`.
pub async fn watch_leftovers(host: &Host, id: Id, killed: impl Future, until_gone: impl Future<Output = ()>) {
    let (health, source) = (&host.settings.health, Source::Leftover(id));
    let complain = async {
        killed.await;
        let rest = Span(health.unkillable_warning.0.saturating_sub(health.unkillable_fault.0));
        for (wait, verdict) in [(health.unkillable_fault, Verdict::Fault), (rest, Verdict::Unfit)] {
            sleep(wait.into()).await;
            let message = format!("a process of job {} has outlived SIGKILL", id.job);
            host.health.post(source, [verdict.of("unkillable", message)]);
        }
        std::future::pending().await
    };
    tokio::select! {
        () = until_gone => {}
        () = complain => {}
    }
    host.health.post(source, []);
}
