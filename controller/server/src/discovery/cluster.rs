//! The replicated state as discovery sees it, for one term of office.

use std::sync::Arc;
use std::time::Duration;

use rackem_discovery::service::{Records, Service, Store};
use rackem_discovery::{Cluster, Error, Member, Nudge, Result, Scheduler, Tray};
use rackem_state::command::{Archive, Redraw};
use rackem_state::{Command, Liveness, Node, Record, State};
use rackem_topology::Topologies;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::controller::Controller;
use crate::leader::Proposer;

/// Between looks at the nodes, so that a busy log does not wake the watch for every entry.
const PAUSE: Duration = Duration::from_millis(100);

struct Leader {
    states: watch::Receiver<Arc<State>>,
    /// Older than the first regeneration, so that no change falls between that and the watch.
    opened: Arc<State>,
    proposer: Arc<Proposer>,
}

/// The office's service, which regenerates until `closed`.
pub fn open(controller: &Controller, proposer: Arc<Proposer>, closed: &CancellationToken) -> Arc<Service> {
    let leader = Arc::new(Leader { states: controller.states.clone(), opened: controller.state(), proposer });
    let service = Service::new(controller.discovery.settings.clone(), Some(leader.clone()), leader, closed.clone());
    let started = service.clone();
    controller.discovery.threads.spawn(async move { started.start() });
    service
}

fn tray(node: &Arc<Node>) -> Tray {
    let inventory = &node.inventory;
    let (instance, region) = (inventory.instance.clone(), inventory.region.clone());
    Tray {
        member: Member { node: node.name.to_string(), instance, region },
        domain: inventory.fabric.as_ref().map(|fabric| fabric.name()),
        block: inventory.block.as_ref().map(ToString::to_string),
        is_down: node.liveness == Liveness::Down,
    }
}

impl Leader {
    fn state(&self) -> Arc<State> {
        self.states.borrow().clone()
    }

    async fn log(&self, command: Command) -> Result<()> {
        let applied = self.proposer.propose(&command).await.map_err(|status| Error::internal(status.message()))?;
        applied.map(drop).map_err(Error::internal)
    }
}

#[tonic::async_trait]
impl Cluster for Leader {
    async fn trays(&self) -> Result<Vec<Tray>> {
        Ok(self.state().nodes().map(tray).collect())
    }

    async fn watch(&self, nudge: Nudge) {
        let (mut states, mut seen) = (self.states.clone(), self.opened.clone());
        loop {
            let state = states.borrow_and_update().clone();
            for name in state.nodes_changed_since(&seen) {
                let news = state.node(&name).and_then(|node| tray(node).news(seen.node(&name).map(tray).as_ref()));
                news.inspect(|news| nudge(news));
                if state.node(&name).is_none() {
                    nudge("a node was removed");
                }
            }
            seen = state;
            tokio::time::sleep(PAUSE).await;
            if states.changed().await.is_err() {
                return;
            }
        }
    }

    fn scheduler(&self) -> Option<&dyn Scheduler> {
        Some(self)
    }
}

#[tonic::async_trait]
impl Scheduler for Leader {
    fn discovered(&self) -> Arc<Topologies> {
        self.state().discovered().clone()
    }

    async fn redraw(&self, discovered: Topologies) -> Result<()> {
        self.log(Command::Redraw(Redraw { discovered })).await
    }
}

#[tonic::async_trait]
impl Store for Leader {
    fn records(&self) -> Records {
        records(&self.state())
    }

    async fn change(&self, put: Records, remove: Vec<String>) -> Result<()> {
        let put = put.into_iter().map(|(key, bytes)| Record { key, bytes }).collect();
        self.log(Command::Archive(Archive { put, remove })).await
    }
}

pub fn records(state: &State) -> Records {
    state.records().map(|record| (record.key.clone(), record.bytes.clone())).collect()
}
