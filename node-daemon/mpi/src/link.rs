//! A server's connection to the hub.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};

use anyhow::{Context, anyhow, bail};
use rackem_proto::node::mpi_message::Message;
use rackem_proto::node::{MpiFetch, MpiGather, MpiJoin, MpiMessage, MpiWorld};
use rackem_supervisor::frames;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::{Mutex, mpsc, oneshot};

/// Both ends of a channel.
struct Queue<T>(mpsc::UnboundedSender<T>, Mutex<mpsc::UnboundedReceiver<T>>);

impl<T> Default for Queue<T> {
    fn default() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Queue(sender, receiver.into())
    }
}

impl<T> Queue<T> {
    fn push(&self, item: T) {
        let _ = self.0.send(item);
    }

    async fn pop(&self) -> T {
        self.1.lock().await.recv().await.expect("the queue holds a sender")
    }
}

#[derive(Default)]
pub struct Link {
    outgoing: Queue<Message>,
    /// From other nodes, for what local ranks have published.
    asks: Queue<MpiFetch>,
    gathers: RefCell<BTreeMap<Vec<u8>, VecDeque<oneshot::Sender<MpiGather>>>>,
    fetches: RefCell<BTreeMap<u64, oneshot::Sender<Option<Vec<u8>>>>>,
    last_fetch: Cell<u64>,
    is_lost: Cell<bool>,
}

const LOST: &str = "MPI's hub on the job's first node has gone";

impl Link {
    /// A hub that goes is an error only for those who then need it.
    pub async fn run(&self, world: &MpiWorld, nodes: usize, secret: &[u8]) -> anyhow::Result<()> {
        if nodes == 1 {
            return Ok(());
        }
        let (host, port) = (world.hub_host.as_str(), world.hub_port as u16);
        let connected = TcpStream::connect((host, port)).await;
        let socket =
            connected.with_context(|| format!("MPI cannot reach the job's first node, at {host} port {port}"))?;
        socket.set_nodelay(true)?;
        let (mut reader, mut writer) = socket.into_split();
        let send = async {
            writer.write_all(secret).await?;
            let mut next =
                Message::Join(MpiJoin { world: world.name.clone(), place: world.place, nodes: nodes as u32 });
            loop {
                frames::send(&mut writer, &MpiMessage { message: Some(next) }).await?;
                next = self.outgoing.pop().await;
            }
        };
        let receive = async {
            while let Some(MpiMessage { message: Some(message) }) = frames::receive(&mut reader).await {
                self.take(message);
            }
            Ok(())
        };
        let _: std::io::Result<()> = tokio::select! {
            ended = send => ended,
            ended = receive => ended,
        };
        self.is_lost.set(true);
        self.gathers.take();
        self.fetches.take();
        Ok(())
    }

    fn take(&self, message: Message) {
        match message {
            Message::Gather(whole) => {
                let waiter = self.gathers.borrow_mut().get_mut(&whole.tag).and_then(VecDeque::pop_front);
                let _ = waiter.map(|waiter| waiter.send(whole));
            }
            Message::Ask(ask) => self.asks.push(ask),
            Message::Answer(answer) => {
                _ = self.fetches.borrow_mut().remove(&answer.id).map(|waiter| waiter.send(answer.data))
            }
            Message::Join(_) => {}
        }
    }

    pub async fn gather(&self, part: MpiGather) -> anyhow::Result<Vec<u8>> {
        if self.is_lost.get() {
            bail!(LOST);
        }
        let (waiter, whole) = oneshot::channel();
        self.gathers.borrow_mut().entry(part.tag.clone()).or_default().push_back(waiter);
        self.outgoing.push(Message::Gather(part));
        let MpiGather { data, failure, .. } = whole.await.map_err(|_| anyhow!(LOST))?;
        failure.map_or(Ok(data), |cause| Err(anyhow!(cause)))
    }

    /// What a rank on that node has published.
    pub async fn fetch(&self, place: u32, rank: u32) -> Option<Vec<u8>> {
        if self.is_lost.get() {
            return None;
        }
        let ((waiter, answer), id) = (oneshot::channel(), self.last_fetch.get() + 1);
        self.last_fetch.set(id);
        self.fetches.borrow_mut().insert(id, waiter);
        self.outgoing.push(Message::Ask(MpiFetch { place, id, rank, data: None }));
        answer.await.ok().flatten()
    }

    pub async fn next_ask(&self) -> MpiFetch {
        self.asks.pop().await
    }

    pub fn answer(&self, ask: MpiFetch, data: Option<Vec<u8>>) {
        self.outgoing.push(Message::Answer(MpiFetch { data, ..ask }));
    }
}
