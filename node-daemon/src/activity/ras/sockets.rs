//! Whose a TCP socket is, from `/proc`. Any process on the node can listen on a launch's address.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use rackem_supervisor::folder::entries;

const TABLES: [&str; 2] = ["/proc/net/tcp", "/proc/net/tcp6"];
const LISTEN_STATE: &str = "0A";

#[derive(Debug, PartialEq)]
struct Socket {
    local: SocketAddr,
    remote: SocketAddr,
    is_listening: bool,
    inode: u64,
}

impl Socket {
    fn parse(row: &str) -> Option<Socket> {
        let mut fields = row.split_ascii_whitespace().skip(1);
        Some(Socket {
            local: address(fields.next()?)?,
            remote: address(fields.next()?)?,
            is_listening: fields.next()? == LISTEN_STATE,
            inode: fields.nth(5)?.parse().ok()?,
        })
    }
}

/// The kernel prints an address as 32-bit words in the host's order.
fn address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..host.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(host.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let host = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(short) => IpAddr::from(short),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(&bytes[..]).ok()?),
    };
    Some(SocketAddr::new(host, u16::from_str_radix(port, 16).ok()?))
}

fn table(path: &str) -> impl Iterator<Item = Socket> + use<> {
    let rows = File::open(path).into_iter().flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    rows.filter_map(|row| Socket::parse(&row))
}

/// The kernel lists these first, so a node's many connections are not read.
fn listening(path: &str) -> impl Iterator<Item = Socket> + use<> {
    table(path).take_while(|socket| socket.is_listening)
}

fn held_by(pid: i32) -> BTreeSet<u64> {
    let inode = |link: &Path| link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok();
    let descriptors = entries(Path::new(&format!("/proc/{pid}/fd")));
    descriptors.filter_map(|descriptor| inode(&fs::read_link(descriptor).ok()?)).collect()
}

/// Whether one of these processes has accepted the connection from `client` to `server`.
pub fn has_accepted(pids: &[i32], server: SocketAddr, client: SocketAddr) -> bool {
    let accepted = table(TABLES[0]).find(|socket| (socket.local, socket.remote) == (server, client));
    accepted.is_some_and(|socket| pids.iter().any(|pid| held_by(*pid).contains(&socket.inode)))
}

/// A launch's processes that listen on its address.
#[derive(Debug, Default, PartialEq)]
pub struct Servers {
    pub pids: Vec<i32>,
    /// Where else they listen. One of these is for their peers, and is what RAS calls their `host`.
    pub addresses: BTreeSet<IpAddr>,
}

#[derive(Default)]
pub struct Listeners {
    inodes: BTreeSet<u64>,
    servers: Option<Servers>,
}

impl Listeners {
    /// `None` if nobody listens, or if anything does that is not the launch's.
    pub fn servers(&self) -> Option<&Servers> {
        self.servers.as_ref()
    }

    /// It looks at the launch's `processes` only if the sockets on the address have changed, or a server has exited.
    pub fn update(&mut self, address: SocketAddr, processes: impl FnOnce() -> Vec<i32>) {
        let inodes = listening(TABLES[0]).filter(|socket| socket.local == address).map(|socket| socket.inode);
        let inodes = BTreeSet::from_iter(inodes);
        // A child that it has forked may keep its socket open.
        let has_exited = |pid: &i32| !Path::new(&format!("/proc/{pid}")).exists();
        if inodes == self.inodes && !self.servers.iter().flat_map(|servers| &servers.pids).any(has_exited) {
            return;
        }
        self.inodes = inodes;
        self.servers = if self.inodes.is_empty() { None } else { self.find_among(processes()) };
    }

    fn find_among(&self, processes: Vec<i32>) -> Option<Servers> {
        let (mut pids, mut held) = (Vec::new(), BTreeSet::new());
        for pid in processes {
            let own = held_by(pid);
            // A data loader's workers inherit their parent's sockets, and serve none.
            if own.intersection(&self.inodes).any(|inode| !held.contains(inode)) {
                pids.push(pid);
                held.extend(own);
            }
        }
        if !self.inodes.is_subset(&held) {
            return None;
        }
        let is_other = |socket: &Socket| held.contains(&socket.inode) && !self.inodes.contains(&socket.inode);
        let addresses = TABLES.into_iter().flat_map(listening).filter(is_other).map(|socket| socket.local.ip());
        Some(Servers { pids, addresses: addresses.filter(|address| !address.is_unspecified()).collect() })
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::OwnedFd;
    use std::process::Command;

    use super::*;

    #[test]
    #[cfg(target_endian = "little")]
    fn both_of_the_kernels_tables_are_read() {
        let row = |local, remote| format!("3: {local} {remote} 0A 00000000:00000000 00:00000000 00000000 0 0 77 1");
        let short = Socket::parse(&row("0100007F:6D7C", "00000000:0000")).unwrap();
        assert_eq!((short.local.to_string().as_str(), short.is_listening, short.inode), ("127.0.0.1:28028", true, 77));
        let long = Socket::parse(&row("B80D0120000000000000000001000000:0050", "00000000:0000")).unwrap();
        assert_eq!(long.local.to_string(), "[2001:db8::1]:80");
        assert_eq!(Socket::parse("sl local_address rem_address st"), None);
    }

    #[test]
    fn a_server_that_has_exited_is_none_even_if_its_socket_stays_open() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, mut listeners) = (listener.local_addr().unwrap(), Listeners::default());
        let socket = OwnedFd::from(listener.try_clone().unwrap());
        let mut server = Command::new("sleep").arg("60").stdin(socket).spawn().unwrap();
        listeners.update(address, || vec![server.id() as i32]);
        let was_found = listeners.servers().is_some();
        server.kill().unwrap();
        server.wait().unwrap();
        listeners.update(address, Vec::new);
        assert_eq!((was_found, listeners.servers()), (true, None));
    }

    #[test]
    fn a_socket_counts_only_if_the_launchs_processes_hold_it() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let _for_peers = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, own) = (listener.local_addr().unwrap(), std::process::id() as i32);
        let found = |processes: Vec<i32>| {
            let mut listeners = Listeners::default();
            listeners.update(address, || processes);
            listeners.servers
        };
        assert_eq!(found(vec![own]), Some(Servers { pids: vec![own], addresses: [address.ip()].into() }));
        assert_eq!(found(Vec::new()), None);

        let client = TcpStream::connect(address).unwrap();
        let (_accepted, from) = listener.accept().unwrap();
        assert_eq!(from, client.local_addr().unwrap());
        assert!(has_accepted(&[own], address, from));
        assert!(!has_accepted(&[], address, from));
    }
}
