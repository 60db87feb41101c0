//! Reaching one attempt's supervisors, through restarts of their daemons.

use std::sync::Arc;
use std::time::Duration;

use rackem_proto::api::{StepEnd, StepLayout, Usage};
use rackem_proto::node::from_supervisor::Message as Answer;
use rackem_proto::node::to_supervisor::Message;
use rackem_proto::node::{Allot, ListParts, ListSteps, StepKeys, Vacate};
use rackem_state::{AttemptId, Hold, LaunchId, Liveness, NodeName, RoleId};
use tokio::time::sleep;

use super::absence::CALLER_GONE;
use crate::controller::Controller;
use crate::leader::Office;
use crate::link::Tunnel;

pub const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// A step has a watcher for each node, so these look by the clock rather than at every log entry.
pub const LOSS_INTERVAL: Duration = Duration::from_secs(1);
/// A supervisor hangs up on a message that it does not know, which looks like a daemon that restarts.
const HANG_UPS: u32 = 3;

pub enum NoAnswer {
    /// The attempt is no longer on the node.
    Gone,
    /// Its supervisor keeps hanging up, so it does not know the message.
    Unknown,
}

pub struct Supervisors {
    pub controller: Arc<Controller>,
    pub office: Arc<Office>,
    pub id: AttemptId,
    /// If each role has its own command, only this one's.
    pub role: RoleId,
}

impl Supervisors {
    /// One for each role that has its own command, or else one for the whole attempt.
    pub fn of_each_role(controller: &Arc<Controller>, office: &Arc<Office>, id: AttemptId) -> Vec<Supervisors> {
        let state = controller.state();
        let roles = state.live_job(id).filter(|job| job.spec.has_worlds()).map_or(1, |job| job.spec.roles.len() as u32);
        let of_role = |role| Supervisors { controller: controller.clone(), office: office.clone(), id, role };
        (0..roles).map(RoleId).map(of_role).collect()
    }

    /// Those that it still has. In rank order, unless the attempt was adopted after a restore.
    pub fn nodes(&self) -> Vec<NodeName> {
        let state = self.controller.state();
        match state.live_job(self.id).and_then(|job| Some(job.world(job.attempt()?, self.role))) {
            Some(members) => members.iter().filter(|member| !member.vacant).map(|member| member.node.clone()).collect(),
            None => state.adopted(self.id.job).filter(|(id, _)| *id == self.id).map(|(_, node)| node.clone()).collect(),
        }
    }

    /// What the node holds of the attempt, or after a restore may yet say that it does, unless it has been given up.
    fn launch_on(&self, node: &NodeName) -> Option<LaunchId> {
        let state = self.controller.state();
        let node = state.node(node).filter(|node| node.liveness != Liveness::Down)?;
        let has_worlds = state.live_job(self.id).is_some_and(|job| job.spec.has_worlds());
        let is_own = |hold: &&Hold| !hold.spare && !hold.abandoned && (!has_worlds || hold.role == self.role);
        node.holds_of(self.id).find(is_own).map(Hold::id).or(node.unreported.then(|| self.id.first_launch()))
    }

    pub fn is_up(&self, node: &NodeName) -> bool {
        self.controller.state().node(node).is_some_and(|node| node.liveness != Liveness::Down)
    }

    /// Gives the first node, once the leader does not hear it.
    pub async fn until_first_is_silent(&self) -> NodeName {
        loop {
            sleep(LOSS_INTERVAL).await;
            let is_silent = |name: &NodeName| {
                self.controller.state().node(name).is_some_and(|node| node.liveness != Liveness::Alive)
            };
            if let Some(first) = self.nodes().into_iter().next().filter(is_silent) {
                return first;
            }
        }
    }

    pub async fn until_down(&self, node: &NodeName) {
        while self.is_up(node) {
            sleep(LOSS_INTERVAL).await;
        }
    }

    /// Tries until there is a first answer. `None` if the attempt is no longer there.
    pub async fn call(&self, node: &NodeName, message: &Message) -> Option<(Tunnel, Answer)> {
        let tries = async {
            // The message is not for a later launch on the same node.
            let launch = self.launch_on(node)?;
            while self.launch_on(node) == Some(launch) {
                if let Some(mut tunnel) = self.office.links.tunnel(node, launch).await {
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
    pub async fn vacate(&self, key: String, end: StepEnd, usage: Option<Usage>) -> Option<StepLayout> {
        match self.call_first(&Message::Vacate(Vacate { key, end: Some(end), usage })).await? {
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

    /// [`Supervisors::forget`] by key, on every node, for steps whose layouts were lost with the first node.
    pub async fn forget_where(&self, is_chosen: impl Fn(&str) -> bool) {
        let is_chosen = &is_chosen;
        let on_node = |node: NodeName| async move {
            let Some((_, Answer::Parts(parts))) = self.call(&node, &Message::ListParts(ListParts {})).await else {
                return;
            };
            for (step, key) in parts.keys {
                if is_chosen(&key) {
                    self.call(&node, &Message::Forget(step)).await;
                }
            }
        };
        futures_util::future::join_all(self.nodes().into_iter().map(on_node)).await;
    }

    /// Ends a step whose caller has gone. It is vacated last, so that if this is cut short the next leader finds it.
    pub async fn abandon(&self, key: String) {
        let find = Message::Allot(Allot { key: key.clone(), only_find: true, ..Default::default() });
        if let Some((_, Answer::Layout(layout))) = self.call_first(&find).await {
            self.forget(&layout).await;
        }
        self.vacate(key, StepEnd { status: 1, failure: Some(CALLER_GONE.into()), out_of_memory: false }, None).await;
    }

    /// `None` if the supervisor keeps hanging up.
    pub async fn list_steps(&self) -> Option<StepKeys> {
        let Some(first) = self.nodes().into_iter().next() else { return Some(StepKeys::default()) };
        match self.call_if_known(&first, &Message::ListSteps(ListSteps {})).await {
            Ok((_, Answer::Steps(steps))) => Some(steps),
            Ok(_) | Err(NoAnswer::Gone) => Some(StepKeys::default()),
            Err(NoAnswer::Unknown) => None,
        }
    }

    /// Tries until there is a first answer, for a message that a supervisor of an earlier release does not know.
    pub async fn call_if_known(&self, node: &NodeName, message: &Message) -> Result<(Tunnel, Answer), NoAnswer> {
        let mut hang_ups = 0;
        while let Some(launch) = self.launch_on(node) {
            if let Some(mut tunnel) = self.office.links.tunnel(node, launch).await {
                tunnel.down.send(message.clone()).await;
                match tunnel.up.next().await {
                    Some(Answer::Gone(_)) => break,
                    Some(answer) => return Ok((tunnel, answer)),
                    None => hang_ups += 1,
                }
            }
            if hang_ups == HANG_UPS {
                return Err(NoAnswer::Unknown);
            }
            sleep(RETRY_INTERVAL).await;
        }
        Err(NoAnswer::Gone)
    }
}
