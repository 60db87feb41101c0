//! Keeps a controller acquainted with its peers, and stops it once it no longer belongs among them.

use std::sync::Arc;
use std::time::Duration;

use crate::controller::Controller;
use rackem_peers::Lane;
use rackem_store::raft::Member;

const INTERVAL: Duration = Duration::from_secs(1);

pub async fn watch(controller: Arc<Controller>) {
    loop {
        let members = controller.metrics().membership_config;
        for (&id, member) in members.nodes().filter(|(id, _)| **id != controller.identity.controller_id) {
            tokio::spawn(tokio::time::timeout(INTERVAL * 2, visit(controller.clone(), id, member.clone())));
        }
        // Followers never call each other, so this is also what has them met and connected before an election.
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn visit(controller: Arc<Controller>, id: u64, member: Member) {
    let (own, link) = (&controller.identity, controller.peers.link(Lane::Log, id, &member));
    let Some(theirs) = controller.peers.ask_address(&member).await else { return };
    if theirs.epoch > own.epoch {
        // Not recorded, so that a restore rehearsed at a wrong address does no lasting harm.
        rackem_store::fatal(format_args!(
            "{} has been restored or recovered into epoch {}, and this store is of epoch {}. {}",
            member.name,
            theirs.epoch,
            own.epoch,
            rackem_store::remedy(&controller.store_folder, &format!("{}=HOST", own.name))
        ));
    }
    if theirs.epoch == own.epoch && theirs.members_index > own.joined_at && !theirs.members.contains(&own.controller_id)
    {
        controller.peers.runs.retire(rackem_store::runs::REMOVED);
    }
    let _ = link.meet().await;
}
