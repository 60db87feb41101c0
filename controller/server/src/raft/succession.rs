//! Replaces a leader whose process has died, without waiting for Raft's timeouts.
//!
//! Silence may be a busy leader, so Raft waits long. A silent leader whose host refuses connections to its port is
//! gone. Once a majority finds that, the one with the longest log stands as if that leader had handed over to it.
//! A leader that hangs, or whose host has died, is left to the timeouts.

use std::io::ErrorKind;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use openraft::raft::TransferLeaderRequest;
use rackem_peers::Lane;
use rackem_store::raft::Vote;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::controller::Controller;

/// From when a heartbeat is overdue until Raft's own election is under way.
const SILENCE: Range<Duration> = Duration::from_millis(70)..Duration::from_millis(500);
const INTERVAL: Duration = Duration::from_millis(10);
/// For a refusal, and for each voter's answer.
const PATIENCE: Duration = Duration::from_millis(50);

/// The vote of the leader that this controller follows, if that has died.
pub async fn dead_leader(controller: &Controller) -> Option<Vote> {
    let is_silent = || controller.leader_heard.borrow().elapsed() >= SILENCE.start;
    let metrics = is_silent().then(|| controller.metrics())?;
    let id = metrics.current_leader.filter(|id| *id != metrics.id)?;
    let address = controller.peers.link(Lane::Query, id, metrics.membership_config.get_node(&id)?).address;
    let error = timeout(PATIENCE, TcpStream::connect(address)).await.ok()?.err()?;
    (error.kind() == ErrorKind::ConnectionRefused && is_silent()).then_some(metrics.vote)
}

pub async fn watch(controller: Arc<Controller>) {
    loop {
        let silence = controller.leader_heard.borrow().elapsed();
        if SILENCE.contains(&silence)
            && let Some(vote) = dead_leader(&controller).await
            && is_heir(&controller, vote).await
        {
            tracing::info!("the leader's process has died");
            let request = TransferLeaderRequest::new(vote, controller.identity.controller_id, None);
            let _ = controller.raft.handle_transfer_leader(request).await;
        }
        match silence < SILENCE.end {
            true => sleep(SILENCE.start.saturating_sub(silence).max(INTERVAL)).await,
            false => drop(controller.leader_heard.subscribe().changed().await),
        }
    }
}

/// Whether a majority finds this leader dead, and none of those is fitter than this controller.
async fn is_heir(controller: &Controller, leader: Vote) -> bool {
    let (metrics, (_, last)) = (controller.metrics(), controller.log.extent());
    let members = &metrics.membership_config;
    let others = members.voter_ids().filter(|id| *id != metrics.id && Some(*id) != metrics.current_leader);
    let ask = async |id| {
        let condition =
            timeout(PATIENCE, controller.peers.ask_about_leader(id, members.get_node(&id)?)).await.ok()??;
        (condition.dead_leaders_term == Some(leader.leader_id.term)).then_some(condition)
    };
    let agreeing = Vec::from_iter(join_all(others.map(ask)).await.into_iter().flatten());
    let own = (last.map_or(0, |id| id.leader_id.term), last.map_or(0, |id| id.index), metrics.id);
    let is_fittest = agreeing.iter().all(|other| (other.last_term, other.last_index, other.id) < own);
    let is_voter = members.voter_ids().any(|id| id == metrics.id);
    is_voter && controller.can_lead() && is_fittest && 2 * (agreeing.len() + 1) > members.voter_ids().count()
}
