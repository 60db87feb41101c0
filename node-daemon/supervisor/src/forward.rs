//! The node's end of `rackem port-forward`: one call from the leader, joined to one TCP connection.
//!
//! The socket is made with the rights of the job's user, so a firewall, or a server that asks who calls, sees that
//! user. It goes only to the node's loopback. Each direction waits for its own reader, and for nothing else.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use rackem_proto::api::PortData;
use rackem_proto::node::from_supervisor::Message as Answer;
use rackem_proto::node::to_supervisor::Message;
use rackem_proto::node::{Account, FromSupervisor, ToSupervisor};
use rackem_proto::{PORT_CHUNK_BYTES, PORT_CONNECTIONS};
use rustix::net::sockopt::set_socket_linger;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpSocket, TcpStream, tcp};
use tokio::sync::{Notify, Semaphore};

use crate::frames;
use crate::sandbox::account::act_as;

/// The node's loopback, as one job's user reaches it.
#[derive(Clone)]
pub struct Loopback {
    account: Option<Account>,
    slots: Arc<Semaphore>,
}

impl Loopback {
    pub fn new(account: Option<Account>) -> Loopback {
        Loopback { account, slots: Arc::new(Semaphore::new(PORT_CONNECTIONS)) }
    }

    /// Until both directions have ended, or either side has broken off.
    pub async fn serve(&self, port: u32, mut from_leader: OwnedReadHalf, mut to_leader: OwnedWriteHalf) -> Option<()> {
        let Ok(_slot) = self.slots.try_acquire() else {
            let full = format!("the job is at its limit of {PORT_CONNECTIONS} forwarded connections on a node");
            return say(&mut to_leader, Answer::Refusal(full)).await;
        };
        let connected = tokio::select! {
            connected = self.connect(port) => connected,
            // The leader sends nothing before the answer, so it has hung up.
            _ = from_leader.read_u8() => return None,
        };
        let mut server = match connected {
            Ok(server) => server,
            Err(error) => return say(&mut to_leader, Answer::Refusal(refusal(port, &error))).await,
        };
        say(&mut to_leader, Answer::Done(0)).await?;

        let (output, input) = server.split();
        let input_is_over = Notify::new();
        let down = async {
            pass_input(&mut from_leader, input).await?;
            input_is_over.notify_one();
            // Reading on shows when the caller has gone.
            while frames::receive::<ToSupervisor>(&mut from_leader).await.is_some() {}
            Some(())
        };
        let up = async {
            pass_output(output, &mut to_leader).await?;
            input_is_over.notified().await;
            Some(())
        };
        tokio::select! {
            ended = down => ended,
            ended = up => ended,
        }
    }

    /// A server that listens on `localhost` may have taken either address.
    async fn connect(&self, port: u32) -> io::Result<TcpStream> {
        let port = u16::try_from(port).map_err(io::Error::other)?;
        match self.connect_to(Ipv4Addr::LOCALHOST.into(), port).await {
            Ok(server) => Ok(server),
            Err(error) => self.connect_to(Ipv6Addr::LOCALHOST.into(), port).await.map_err(|_| error),
        }
    }

    async fn connect_to(&self, address: IpAddr, port: u16) -> io::Result<TcpStream> {
        // Linux gives a socket its owner as it is made.
        let make = || if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
        let server = act_as(self.account.as_ref(), make)?.connect((address, port).into()).await?;
        server.set_nodelay(true)?;
        // Until the caller has sent all, closing resets the connection, so that a part is not taken for the whole.
        set_socket_linger(&server, Some(Duration::ZERO))?;
        Ok(server)
    }
}

fn refusal(port: u32, error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::ConnectionRefused => format!("nothing listens on port {port} of its loopback"),
        _ => format!("cannot connect to port {port}: {error}"),
    }
}

async fn say(to_leader: &mut OwnedWriteHalf, answer: Answer) -> Option<()> {
    frames::send(to_leader, &FromSupervisor { message: Some(answer) }).await.ok()
}

/// Until the caller has sent all, or the server takes no more. `None` if the leader has hung up.
async fn pass_input(from_leader: &mut OwnedReadHalf, mut server: tcp::WriteHalf<'_>) -> Option<()> {
    loop {
        let ToSupervisor { message } = frames::receive(from_leader).await?;
        let Some(Message::PortData(PortData { data, end })) = message else { continue };
        // What the server has said before it closed is still passed on.
        if server.write_all(&data).await.is_err() {
            return Some(());
        }
        if end {
            let socket: &TcpStream = server.as_ref();
            let _ = set_socket_linger(socket, None);
            let _ = server.shutdown().await;
            return Some(());
        }
    }
}

/// Until the server has sent all. `None` if it has broken off, or the leader has hung up.
async fn pass_output(mut server: tcp::ReadHalf<'_>, to_leader: &mut OwnedWriteHalf) -> Option<()> {
    let mut buffer = vec![0; PORT_CHUNK_BYTES];
    loop {
        let length = server.read(&mut buffer).await.ok()?;
        let end = length == 0;
        say(to_leader, Answer::PortData(PortData { data: buffer[..length].to_vec(), end })).await?;
        if end {
            return Some(());
        }
    }
}
