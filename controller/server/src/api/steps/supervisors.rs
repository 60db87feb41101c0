//! Reaching one attempt's supervisors, through restarts of their daemons.

use std::sync::Arc;
use std::time::Duration;

use rackem_proto::node::from_supervisor::Message as Answer;
use rackem_proto::node::to_supervisor::Message;
use rackem_state::{AttemptId, Liveness, NodeName};
use tokio::time::sleep;

use crate::controller::Controller;
use crate::leader::Office;
use crate::link::Tunnel;

pub const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// A step has a watcher for each node, so these look by the clock rather than at every log entry.
const LOSS_INTERVAL: Duration = Duration::from_secs(1);

pub struct Supervisors {
    pub controller: Arc<Controller>,
    pub office: Arc<Office>,
    pub id: AttemptId,
}

impl Supervisors {
    /// In rank order, unless the attempt was adopted after a restore.
    pub fn nodes(&self) -> Vec<NodeName> {
        let state = self.controller.state();
        match state.live_job(self.id).and_then(|job| job.attempt()) {
            Some(attempt) => attempt.members.iter().map(|member| member.node.clone()).collect(),
            None => state.adopted(self.id.job).filter(|(id, _)| *id == self.id).map(|(_, node)| node.clone()).collect(),
        }
    }

    /// Whether the node holds the attempt, or after a restore may yet say so, and has not been given up.
    fn has(&self, node: &NodeName) -> bool {
        let state = self.controller.state();
        state
            .node(node)
            .is_some_and(|node| node.liveness != Liveness::Down && (node.unreported || node.hold(self.id).is_some()))
    }

    pub async fn until_down(&self, node: &NodeName) {
        while self.controller.state().node(node).is_some_and(|node| node.liveness != Liveness::Down) {
            sleep(LOSS_INTERVAL).await;
        }
    }

    /// Tries until there is a first answer. `None` if the attempt is no longer there.
    pub async fn call(&self, node: &NodeName, message: &Message) -> Option<(Tunnel, Answer)> {
        let tries = async {
            while self.has(node) {
                if let Some(mut tunnel) = self.office.links.tunnel(node, self.id).await {
                    tunnel.down.send(message.clone()).await;
                    if let Some(answer) = tunnel.up.next().await {
                        return (answer != Answer::Gone(true)).then_some((tunnel, answer));
                    }
                }
                sleep(RETRY_INTERVAL).await;
            }
            None
        };
        tokio::select! {
            answered = tries => answered,
            () = self.until_down(node) => None,
        }
    }

    /// [`Supervisors::call`] to the attempt's first node.
    pub async fn call_first(&self, message: &Message) -> Option<(Tunnel, Answer)> {
        match self.call(self.nodes().first()?, message).await? {
            (_, Answer::Elsewhere(first)) => self.call(&first.parse().ok()?, message).await,
            answered => Some(answered),
        }
    }
}
