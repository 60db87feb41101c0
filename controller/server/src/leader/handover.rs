//! Passing leadership on, with no client's call lost: on request, at a graceful stop, and when the disk stalls.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tonic::Status;

use super::members;
use crate::controller::Controller;
use rackem_store::raft::Member;

/// For the calls in progress to finish. New ones wait, and then go to the successor.
const DRAIN: Duration = Duration::from_millis(500);
const SUCCESSION: Duration = Duration::from_secs(2);
const DISK_CHECK: Duration = Duration::from_millis(250);

/// Hands over to the named voter, else to the fittest, and gives its name once it takes calls.
pub async fn hand_over(controller: &Controller, to: Option<&str>) -> Result<String, Status> {
    controller.office()?;
    let term = controller.metrics().current_term;
    let (id, member) = successor(controller, to).await?;
    let _paused = timeout(DRAIN, controller.calls.write()).await;
    controller.office()?;
    tracing::info!(to = member.name, "handing over leadership");
    // There is no way back: openraft takes no more writes in this term, and if the successor fails, the others elect.
    controller.raft.trigger().transfer_leader(id).await.map_err(|error| Status::unavailable(error.to_string()))?;
    controller.resigned.send_replace(Some((term, controller.peers.api_address(&member).to_owned())));
    let taken_over = async {
        while !controller.peers.ask(id, &member).await.is_some_and(|condition| condition.leads) {
            sleep(Duration::from_millis(2)).await;
        }
    };
    let wait = controller.raft.wait(Some(SUCCESSION));
    let elected_instead =
        wait.metrics(|now| now.current_term > term && now.current_leader.is_some_and(|other| other != id), "election");
    tokio::select! {
        () = taken_over => Ok(member.name.clone()),
        _ = elected_instead => Err(Status::unavailable(format!("{} did not take over", member.name))),
    }
}

/// The named voter, else the fittest, if it could lead now.
pub async fn successor(controller: &Controller, to: Option<&str>) -> Result<(u64, Member), Status> {
    let metrics = controller.metrics();
    let named =
        to.map(|name| members::find(&metrics, name).ok_or_else(|| members::unknown(&metrics, name))).transpose()?;
    let needed = metrics.last_log_index.unwrap_or(0).saturating_sub(members::LAG);
    let voters = metrics.membership_config.voter_ids().filter(|id| *id != metrics.id);
    let candidates = voters.filter(|id| named.as_ref().is_none_or(|(named, _)| named == id));
    let asked = candidates.filter_map(|id| {
        let member = metrics.membership_config.get_node(&id)?.clone();
        Some(async move {
            let condition = controller
                .peers
                .ask(id, &member)
                .await
                .filter(|condition| condition.can_lead && condition.last_index >= needed)?;
            Some((condition.last_index, id, member))
        })
    });
    let fittest = futures_util::future::join_all(asked).await.into_iter().flatten().max_by_key(|(last, ..)| *last);
    fittest.map(|(_, id, member)| (id, member)).ok_or_else(|| {
        Status::failed_precondition(match to {
            Some(name) => format!("{name} cannot lead now: it is a learner, is behind, is stopping or does not answer"),
            None => "no other controller can lead now".to_owned(),
        })
    })
}

/// Heartbeats go on while the disk is stalled, so nobody else would replace this leader. It must
/// run on Raft's threads, since the API's may all be waiting for that disk.
pub async fn mind_disk(controller: Arc<Controller>) {
    let mut was_stalled = false;
    loop {
        sleep(DISK_CHECK).await;
        let is_stalled = controller.has_stalled();
        if !std::mem::replace(&mut was_stalled, is_stalled) && is_stalled {
            tracing::warn!("the store's disk has stalled");
        }
        let term = controller.metrics().current_term;
        if is_stalled && controller.resigned.borrow().as_ref().is_none_or(|(resigned, _)| *resigned != term) {
            let _ = hand_over(&controller, None).await;
        }
    }
}
