//! Loopback ports that stay a local cluster's own while its controllers are killed and restarted.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};

use anyhow::Context;

/// Below the ports that Linux gives to outgoing connections, and below those that jobs get as MASTER_PORT.
const RANGE: std::ops::Range<u16> = 10_000..20_000;

/// Other local clusters keep off a port while the abstract socket named after it is open.
#[derive(Default)]
pub struct Ports(Vec<UnixDatagram>);

impl Ports {
    /// The `wanted` address if it is free, else another.
    pub fn reserve(&mut self, wanted: Option<SocketAddr>) -> anyhow::Result<SocketAddr> {
        let others =
            std::iter::repeat_with(|| SocketAddr::from((Ipv4Addr::LOCALHOST, rand::random_range(RANGE)))).take(1_000);
        let claim = |address: SocketAddr| {
            let name = net::SocketAddr::from_abstract_name(format!("rackem-port-{}", address.port())).ok()?;
            let claim = UnixDatagram::bind_addr(&name).ok()?;
            TcpListener::bind(address).ok().map(|_| (address, claim))
        };
        let (address, claim) = wanted.into_iter().chain(others).find_map(claim).context("no loopback port is free")?;
        self.0.push(claim);
        Ok(address)
    }
}
