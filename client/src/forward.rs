//! TCP connections to ports on a running job's nodes, through the leader.

use std::error::Error as _;
use std::io;

use futures_util::{Stream, StreamExt, stream};
use rackem_proto::PORT_CHUNK_BYTES;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tonic::{Request, Status, Streaming};

use crate::api::forward_port_request::Item;
use crate::api::{ForwardPortRequest, ForwardPortResponse, ForwardStart, PortData};
use crate::connection::Stub;
use crate::{Client, Error};

/// Which of a job's nodes [`Client::forward`] leads to. The default is its first.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct ForwardOptions {
    /// Only the nodes of the role with this name count.
    pub role: Option<String>,
    /// The node with this name, in place of that of `rank`.
    pub node: Option<String>,
    /// The node of the task with this rank. In a job with roles it counts within `role`, or else within the first.
    pub rank: u32,
}

/// The way to the loopback of one of a job's nodes. Each connection goes to the attempt that runs at the time.
#[derive(Clone)]
pub struct Forward {
    client: Client,
    start: ForwardStart,
}

/// A connection to a port. Dropping it breaks it off.
pub struct PortConnection {
    sender: mpsc::Sender<PortData>,
    responses: Streaming<ForwardPortResponse>,
}

impl Client {
    /// Reaches ports on one of a job's nodes, with the rights of the job's user. For its owner and operators.
    ///
    /// ```no_run
    /// # async fn example(client: rackem_client::Client) -> Result<(), Box<dyn std::error::Error>> {
    /// let forward = client.forward(12, Default::default());
    /// let listener = tokio::net::TcpListener::bind("127.0.0.1:8888").await?;
    /// let (browser, _) = listener.accept().await?;
    /// forward.connect(8888).await?.carry(browser).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn forward(&self, job_id: u64, options: ForwardOptions) -> Forward {
        let start = ForwardStart {
            job_id,
            port: None,
            role: options.role.unwrap_or_default(),
            node: options.node.unwrap_or_default(),
            rank: options.rank,
            key: hex::encode(rand::random::<[u8; 12]>()),
        };
        Forward { client: self.clone(), start }
    }
}

fn requests(
    start: ForwardStart,
    mut chunks: mpsc::Receiver<PortData>,
) -> impl Stream<Item = ForwardPortRequest> + Send + use<> {
    let data = stream::poll_fn(move |context| chunks.poll_recv(context)).map(Item::Data);
    stream::iter([Item::Start(start)]).chain(data).map(|item| ForwardPortRequest { item: Some(item) })
}

impl Forward {
    /// Refuses a job that is another's, has ended, or lacks the role; or that runs and lacks the node or rank.
    pub async fn check(&self) -> Result<(), Error> {
        self.client.require_level_3(Some("port-forward")).await?;
        self.call(None).await.map(drop)
    }

    /// Connects to this port. It is refused unless the job runs and something listens there.
    pub async fn connect(&self, port: u16) -> Result<PortConnection, Error> {
        self.call(Some(port.into())).await
    }

    async fn call(&self, port: Option<u32>) -> Result<PortConnection, Error> {
        let rpc = |mut stub: Stub, request: Request<ForwardStart>| {
            let (sender, chunks) = mpsc::channel(2);
            let request = request.map(|start| requests(start, chunks));
            async move {
                let answer = stub.forward_port(request).await?;
                Ok::<_, Status>(answer.map(|responses| PortConnection { sender, responses }))
            }
        };
        self.client.call(ForwardStart { port, ..self.start.clone() }, rpc).await
    }
}

impl PortConnection {
    /// Copies between the port and `local`, at the pace of each reader. Either direction may end before the other.
    ///
    /// An error of the kind [`io::ErrorKind::ConnectionAborted`] means that the connection has broken beyond this host,
    /// as it does when the leader changes or the attempt ends.
    pub async fn carry(mut self, local: impl AsyncRead + AsyncWrite) -> io::Result<()> {
        let (reader, writer) = tokio::io::split(local);
        tokio::select! {
            Err(error) = send(reader, &self.sender) => Err(error),
            ended = receive(&mut self.responses, writer) => ended,
        }
    }
}

async fn send(mut local: impl AsyncRead + Unpin, sender: &mpsc::Sender<PortData>) -> io::Result<()> {
    let mut buffer = vec![0; PORT_CHUNK_BYTES];
    loop {
        let length = local.read(&mut buffer).await?;
        let end = length == 0;
        let sent = sender.send(PortData { data: buffer[..length].to_vec(), end }).await;
        // A call that takes no more says why in its responses.
        if end || sent.is_err() {
            return Ok(());
        }
    }
}

/// Until the call ends, which the node lets it do once it has had all that was sent.
async fn receive(responses: &mut Streaming<ForwardPortResponse>, mut local: impl AsyncWrite + Unpin) -> io::Result<()> {
    let broken = |cause: &str| io::Error::new(io::ErrorKind::ConnectionAborted, cause.to_owned());
    // Only a status that the transport made has a source.
    let failed = |status: Status| match status.source() {
        Some(_) => broken("the controller went away; connect again"),
        None => broken(status.message()),
    };
    let mut is_whole = false;
    while let Some(response) = responses.message().await.map_err(failed)? {
        let PortData { data, end } = response.data.unwrap_or_default();
        local.write_all(&data).await?;
        local.flush().await?;
        if end {
            local.shutdown().await?;
            is_whole = true;
        }
    }
    if is_whole { Ok(()) } else { Err(broken("it was cut off on the node")) }
}
