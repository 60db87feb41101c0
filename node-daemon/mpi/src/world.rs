//! What PMI and PMIx share on one node: the layout, who has joined, and the exchange with the other nodes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{anyhow, bail};
use rackem_proto::node::{MpiAbort, MpiGather, MpiWorld};
use rackem_text::{Span, excerpt, printable};
use rackem_topology::hostlist;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::link::Link;
use crate::supervisor::Supervisor;

/// A server's error often comes of a rank's failure on another node, which gets this long to be reported first.
const CAUSE_FIRST: Span = Span::secs(1);

pub struct World {
    pub setup: MpiWorld,
    /// The nodes, by place.
    pub names: Vec<String>,
    /// Each rank's place.
    pub places: Vec<u32>,
    /// This node's ranks.
    pub local: Vec<u32>,
    pub supervisor: Supervisor,
    pub link: Link,
    first_call: Notify,
    joined: RefCell<BTreeSet<u32>>,
    /// An exchange has completed, or a rank has finalized. Later ones wait for as long as the program takes.
    is_formed: Cell<bool>,
}

impl World {
    pub fn new(setup: MpiWorld, places: Vec<u32>, supervisor: Supervisor) -> anyhow::Result<World> {
        let names = hostlist::expand(setup.ranks.as_ref().map_or("", |ranks| &ranks.hostlist))?;
        let local = (0..).zip(&places).filter(|(_, place)| **place == setup.place).map(|(rank, _)| rank).collect();
        let (link, first_call, joined, is_formed) = Default::default();
        Ok(World { setup, names, places, local, supervisor, link, first_call, joined, is_formed })
    }

    /// Work whose error ends the step.
    pub fn spawn<F>(self: &Rc<Self>, work: impl FnOnce(Rc<World>) -> F)
    where
        F: Future<Output = anyhow::Result<()>> + 'static,
    {
        let (world, work) = (self.clone(), work(self.clone()));
        tokio::task::spawn_local(async move {
            if let Err(error) = work.await {
                world.fail(error).await;
            }
        });
    }

    /// Never returns, so that the caller keeps its sockets: a rank that lost its server might go on as a world of one.
    pub async fn fail(&self, error: anyhow::Error) -> ! {
        sleep(CAUSE_FIRST.into()).await;
        self.supervisor.abort(MpiAbort { status: 1, message: format!("{error:#}"), rank: None }).await;
        std::future::pending().await
    }

    /// The rank has called `MPI_Abort`.
    pub async fn abort(&self, rank: u32, status: i32, words: &str) {
        let words = excerpt(&printable(words.trim()), 300);
        let words = if words.is_empty() || words == "N/A" { String::new() } else { format!(": {words}") };
        let message = format!("rank {rank} aborted MPI with status {status}{words}");
        self.supervisor.abort(MpiAbort { status: status as u32, message, rank: Some(rank) }).await;
    }

    /// A rank has called.
    pub fn begin(&self) {
        self.first_call.notify_one();
    }

    /// Later, a rank may call again: from its next program, or from a second library in the same one.
    pub fn join(&self, rank: u32) -> anyhow::Result<()> {
        self.begin();
        let is_new = self.joined.borrow_mut().insert(rank);
        if !is_new && !self.is_formed.get() && self.places.len() > 1 {
            bail!(
                "several processes of task {rank} have called MPI_Init, and a task is one rank; give each process a \
                 task, or keep them apart with --no-mpi or srun --mpi=none"
            );
        }
        Ok(())
    }

    pub async fn finalize(&self, rank: u32) {
        self.is_formed.set(true);
        self.supervisor.finalized(rank).await;
    }

    fn patience(&self) -> Duration {
        Duration::from_millis(self.setup.timeout_ms)
    }

    fn not_formed(&self, cause: &str) -> anyhow::Error {
        anyhow!(
            "MPI has not started within {}: {cause}; SLURM_PMIX_TIMEOUT allows more seconds",
            Span(self.setup.timeout_ms)
        )
    }

    /// Nothing here can fail the step until a rank has called, since anyone on the node can make the server start.
    pub async fn form(&self, secret: &[u8]) -> anyhow::Result<()> {
        self.first_call.notified().await;
        self.supervisor.begun().await;
        tokio::try_join!(self.link.run(&self.setup, self.names.len(), secret), self.await_local_ranks()).map(drop)
    }

    async fn await_local_ranks(&self) -> anyhow::Result<()> {
        sleep(self.patience()).await;
        match self.local.iter().find(|rank| !self.joined.borrow().contains(rank)) {
            Some(rank) if !self.is_formed.get() => {
                bail!(self.not_formed(&format!("rank {rank} has not called MPI_Init")))
            }
            _ => Ok(()),
        }
    }

    /// Gives every node's `data`, joined. `places` are those that take part, or empty for all.
    pub async fn gather(&self, tag: Vec<u8>, places: Vec<u32>, data: Vec<u8>) -> anyhow::Result<Vec<u8>> {
        let exchange = async {
            match self.names.len() == 1 || places == [self.setup.place] {
                true => Ok(data),
                false => self.link.gather(MpiGather { tag, places, data, failure: None }).await,
            }
        };
        let gathered = match self.is_formed.get() {
            true => exchange.await,
            false => timeout(self.patience(), exchange)
                .await
                .map_err(|_| self.not_formed("ranks on other nodes have not called MPI_Init"))?,
        };
        self.is_formed.set(true);
        gathered
    }
}
