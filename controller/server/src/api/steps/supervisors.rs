//! Reaching one attempt's supervisors, through restarts of their daemons.

use std::sync::Arc;
use std::time::Duration;

use rackem_proto::api::{StepEnd, StepLayout};
use rackem_proto::node::from_supervisor::Message as Answer;
use rackem_proto::node::to_supervisor::Message;
use rackem_proto::node::{Allot, ListSteps, StepKeys, Vacate};
use rackem_state::{AttemptId, Liveness, NodeName};
use tokio::time::sleep;

use super::absence::CALLER_GONE;
use crate::controller::Controller;
use crate::leader::Office;
use crate::link::Tunnel;

pub const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// A step has a watcher for each node, so these look by the clock rather than at every log entry.
const LOSS_INTERVAL: Duration = Duration::from_secs(1);
/// A supervisor hangs up on a message that it does not know, which looks like a daemon that restarts.
const HANG_UPS: u32 = 3;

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

    pub fn is_up(&self, node: &NodeName) -> bool {
        self.controller.state().node(node).is_some_and(|node| node.liveness != Liveness::Down)
    }

    pub async fn until_down(&self, node: &NodeName) {
        while self.is_up(node) {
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

    /// Frees what the step has taken. Gives its layout, if it had begun and not ended.
    pub async fn vacate(&self, key: String, end: StepEnd) -> Option<StepLayout> {
        match self.call_first(&Message::Vacate(Vacate { key, end: Some(end) })).await? {
            (_, Answer::Layout(layout)) => Some(layout),
            _ => None,
        }
    }

    /// Stops the step's tasks, and removes its output.
    pub async fn forget(&self, layout: &StepLayout) {
        let names = layout.nodes.iter().filter_map(|node| node.name.parse().ok());
        let forget = |name| async move { drop(self.call(&name, &Message::Forget(layout.step)).await) };
        futures_util::future::join_all(names.map(forget)).await;
    }

    /// Ends a step whose caller has gone. It is vacated last, so that if this is cut short the next leader finds it.
    pub async fn abandon(&self, key: String) {
        let find = Message::Allot(Allot { key: key.clone(), only_find: true, ..Default::default() });
        if let Some((_, Answer::Layout(layout))) = self.call_first(&find).await {
            self.forget(&layout).await;
        }
        self.vacate(key, StepEnd { status: 1, failure: Some(CALLER_GONE.into()), out_of_memory: false }).await;
    }

    /// `None` if the supervisor keeps hanging up.
    pub async fn list_steps(&self) -> Option<StepKeys> {
        let Some(first) = self.nodes().into_iter().next() else { return Some(StepKeys::default()) };
        let mut hang_ups = 0;
        while self.has(&first) {
            if let Some(mut tunnel) = self.office.links.tunnel(&first, self.id).await {
                tunnel.down.send(Message::ListSteps(ListSteps {})).await;
                match tunnel.up.next().await {
                    Some(Answer::Steps(steps)) => return Some(steps),
                    Some(_) => break,
                    None => hang_ups += 1,
                }
            }
            if hang_ups == HANG_UPS {
                return None;
            }
            sleep(RETRY_INTERVAL).await;
        }
        Some(StepKeys::default())
    }
}
