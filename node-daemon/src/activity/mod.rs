//! Watches a running attempt for signs that it has stalled.
//!
//! A flag can kill a job, so whatever is in doubt counts as progress. Nothing is stored: a daemon
//! that restarts reads the output again, and every wait begins anew.

mod communicators;
mod follow;
mod idle;
mod nccl;
mod ras;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rackem_disk::record;
use rackem_proto::node as pb;
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinSet, spawn_blocking};

use self::idle::Idleness;
use crate::attempt::Orders;
use crate::daemon::Event;
use crate::host::Host;
use crate::reconciler::Goal;
use rackem_supervisor::Id;
use rackem_supervisor::folder::OUTPUT_INDEX;
use rackem_supervisor::heartbeat::Pulses;
use rackem_supervisor::output::readers;

const TICK_FASTEST: Duration = Duration::from_millis(50);
const TICK_SLOWEST: Duration = Duration::from_secs(1);

/// Tells the daemon of each change, until the attempt is told to stop.
pub async fn watch(
    host: Arc<Host>,
    launch: pb::Launch,
    mut orders: watch::Receiver<Orders>,
    events: mpsc::Sender<Event>,
) {
    let mut told = pb::Activity::default();
    tokio::select! {
        () = observe(&host, &launch, &mut told, &events) => {}
        _ = orders.wait_for(|orders| matches!(orders.goal, Goal::Stop(_))) => {}
    }
    if told != pb::Activity::default() {
        let _ = events.send(Event::Activity(launch.id.into(), pb::Activity::default())).await;
    }
}

async fn observe(host: &Host, launch: &pb::Launch, told: &mut pb::Activity, events: &mpsc::Sender<Event>) {
    let id = Id::from(launch.id);
    let timeout = Duration::from_millis(launch.stall_timeout_ms);
    let tick = (timeout / 4).clamp(TICK_FASTEST, TICK_SLOWEST);
    // The supervisor writes the index as it starts the tasks.
    let files = loop {
        match record::load::<pb::OutputIndex>(&host.output().join(id.to_string()).join(OUTPUT_INDEX)) {
            Ok(index) => break readers::own_files(launch, &index.files),
            Err(_) => tokio::time::sleep(tick).await,
        }
    };
    let communicators = follow::start(files, &host.name, timeout, tick);
    let plan: pb::Plan = record::load(&host.attempt(id).plan()).unwrap_or_default();
    let mut pulses = Pulses::new(&plan);
    // The set ends its task as it is dropped.
    let (mut asking, (found, from_ras)) = (JoinSet::new(), watch::channel(pb::Ras::default()));
    asking.spawn(ras::watch(plan, host.attempt(id), timeout, found));
    let (mut samples, mut idleness) = (host.utilisation.subscribe(), Idleness::default());
    loop {
        if let Ok(Ok(())) = tokio::time::timeout(tick, samples.changed()).await {
            let samples = samples.borrow_and_update();
            idleness.sampled(launch.gpus.iter().map(|gpu| samples.get(&gpu.uuid).copied()), Instant::now());
        }
        let Ok((looked, silent_ranks)) = spawn_blocking(move || {
            let silent = pulses.silent(timeout, Instant::now());
            (pulses, silent)
        })
        .await
        else {
            return;
        };
        pulses = looked;
        let activity = pb::Activity {
            gpus_idle: idleness.has_lasted(timeout, Instant::now()),
            silent_ranks,
            fading_ranks: pulses.fading(timeout, Instant::now()),
            communicators: communicators.borrow().clone(),
            ras: Some(from_ras.borrow().clone()).filter(|known| *known != pb::Ras::default()),
        };
        if activity != *told {
            let _ = events.send(Event::Activity(id, activity.clone())).await;
            *told = activity;
        }
    }
}
