//! With no root: a TCP proxy on loopback in front of each controller's ports.
//!
//! Only controllers listen, so all traffic passes through one. It finds out who is calling from the
//! owner of the socket. A cut holds bytes back, and a loss costs a retransmission or the connection.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;

use super::{Host, PORT, Weather};
use crate::lab::locked;

const RETRANSMISSION: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Proxies {
    /// Two bytes of the address, at random, so that runs do not meet.
    network: [u8; 2],
    pids: Arc<Mutex<BTreeMap<Host, u32>>>,
    weather: Weather,
}

impl Proxies {
    pub async fn create(hosts: impl Iterator<Item = Host>, weather: &Weather) -> anyhow::Result<Proxies> {
        let network = [rand::random_range(1..255), rand::random()];
        let proxies = Proxies { network, pids: Arc::default(), weather: weather.clone() };
        for (host, port) in hosts.flat_map(|host| [(host, PORT), (host, PORT + 1)]) {
            let front = (proxies.front(host), port);
            let listener = TcpListener::bind(front).await.with_context(|| format!("cannot listen on {front:?}"))?;
            let proxies = proxies.clone();
            tokio::spawn(async move {
                loop {
                    match listener.accept().await {
                        Ok((socket, caller)) => drop(tokio::spawn(proxies.clone().relay(socket, caller, host, port))),
                        Err(_) => sleep(RETRANSMISSION).await,
                    }
                }
            });
        }
        Ok(proxies)
    }

    pub fn front(&self, host: Host) -> Ipv4Addr {
        Ipv4Addr::new(127, self.network[0], self.network[1], host as u8)
    }

    pub fn back(&self, host: Host) -> Ipv4Addr {
        self.front(host + 100)
    }

    pub fn started(&self, host: Host, pid: u32) {
        locked(&self.pids).insert(host, pid);
    }

    async fn relay(self, near: TcpStream, caller: SocketAddr, to: Host, port: u16) -> std::io::Result<()> {
        let far = TcpStream::connect((self.back(to), port)).await?;
        let (pids, front) = (locked(&self.pids).clone(), self.front(to));
        let from = tokio::task::spawn_blocking(move || owner(caller.port(), (front, port), &pids)).await?.unwrap_or(0);
        near.set_nodelay(true).and(far.set_nodelay(true))?;
        let ((from_near, to_near), (from_far, to_far)) = (near.into_split(), far.into_split());
        tokio::select! {
            ended = self.pump(from_near, to_far, from, to) => ended,
            ended = self.pump(from_far, to_near, to, from) => ended,
        }
    }

    async fn pump(
        &self,
        mut input: OwnedReadHalf,
        mut output: OwnedWriteHalf,
        from: Host,
        to: Host,
    ) -> std::io::Result<()> {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let length = input.read(&mut buffer).await?;
            while self.weather.between(from, to).cut {
                sleep(Duration::from_millis(10)).await;
            }
            let conditions = self.weather.between(from, to);
            let is_lost = rand::random_ratio(conditions.loss_percent, 100);
            if length == 0 || (is_lost && rand::random_ratio(1, 10)) {
                return Ok(());
            }
            let wait = conditions.delay + if is_lost { RETRANSMISSION } else { Duration::ZERO };
            if !wait.is_zero() {
                sleep(wait).await;
            }
            output.write_all(&buffer[..length]).await?;
        }
    }
}

/// The host whose process has the socket from this local port to `remote`.
fn owner(port: u16, (address, remote_port): (Ipv4Addr, u16), pids: &BTreeMap<Host, u32>) -> Option<Host> {
    let ends = format!(":{port:04X} {:08X}:{remote_port:04X} 01 ", u32::from_ne_bytes(address.octets()));
    let table = std::fs::read_to_string("/proc/self/net/tcp").ok()?;
    let socket = format!("socket:[{}]", table.lines().find(|line| line.contains(&ends))?.split_whitespace().nth(9)?);
    let has_it = |pid: u32| {
        let mut descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        descriptors.any(|one| one.path().read_link().is_ok_and(|target| target.as_os_str() == socket.as_str()))
    };
    pids.iter().find(|(_, pid)| has_it(**pid)).map(|(host, _)| *host)
}
