//! Makes folders: controllers' for a new cluster, for one that joins and for a new epoch, and those of hosts that enrol.
//!
//! Each builds aside and ends with one rename, so it can be interrupted anywhere and run again.

mod backup_file;
mod backup_keys;
mod enrolling;
mod founding;
mod joining;
mod keyring;
pub mod notify;
pub mod oidc;
pub mod pki;
mod restoring;
pub mod settings;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::str::FromStr;

pub use backup_file::{BackupFile, BackupWriter};
pub use backup_keys::{Identities, Recipients};
pub use enrolling::Enrolling;
pub use founding::{ClusterFolder, Founder, Founding};
pub use joining::Joining;
pub use keyring::Keyring;
use rackem_state::NodeName;
pub use restoring::{Backup, Restored, recover};

use crate::settings::Listen;

const DEFAULT_PORT: u16 = 7400;

/// The name of the controller whose store is in its folder. It reads no more, so the controller may be running.
pub fn check_store(folder: &std::path::Path) -> anyhow::Result<String> {
    Ok(rackem_store::Store::identity(&folder.join(rackem_store::FOLDER))?.name)
}

/// Why the controller of this name can never start from its folder again, as after its removal, and what to do.
pub fn retirement(folder: &std::path::Path, name: &str) -> anyhow::Result<Option<String>> {
    rackem_store::Store::retirement(&folder.join(rackem_store::FOLDER), name)
}

/// Where a controller is reached: clients and nodes at the port, Raft at the next, and HTTPS at the one after.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    host: String,
    port: u16,
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Address, String> {
        let (host, port) =
            match text.rsplit_once(':').filter(|_| text.parse::<IpAddr>().is_err() && !text.ends_with(']')) {
                Some((host, port)) => {
                    let number = port.parse().ok().filter(|port| (1..=u16::MAX - 2).contains(port));
                    (host, number.ok_or_else(|| format!("{port:?} is not a port from 1 to {}", u16::MAX - 2))?)
                }
                None => (text, DEFAULT_PORT),
            };
        let host = host.trim_start_matches('[').trim_end_matches(']');
        if host.parse::<IpAddr>().is_err() && host.parse::<NodeName>().is_err() {
            return Err(format!("{host:?} is not a host name or an IP address"));
        }
        Ok(Address { host: host.into(), port })
    }
}

impl Address {
    /// `host:port`, this many ports up.
    pub fn at(&self, offset: u16) -> String {
        join(&self.host, self.port + offset)
    }

    fn listen(&self) -> Listen {
        let at =
            |offset| SocketAddr::new(self.host.parse().unwrap_or(Ipv4Addr::UNSPECIFIED.into()), self.port + offset);
        Listen { api: at(0), peer: at(1), http: at(2) }
    }

    /// For a member that the cluster knows, whose Raft port need not be the next.
    fn listen_with_peer(&self, peer_address: &str) -> Listen {
        let mut listen = self.listen();
        listen.peer.set_port(peer_address.parse::<Address>().map_or(listen.peer.port(), |peer| peer.port));
        listen
    }
}

fn join(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// At random, so that no record is needed of the ids that have been used. Founders count from 1.
fn new_id() -> u64 {
    rand::random_range(1 << 32..1 << 53)
}

/// Removes what an interrupted run has left.
fn clear(folder: &Path) -> anyhow::Result<()> {
    match std::fs::remove_dir_all(folder) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
            Err(anyhow::Error::from(error).context(format!("cannot remove {}", folder.display())))
        }
        _ => Ok(()),
    }
}

fn rename(from: &Path, to: &Path) -> anyhow::Result<()> {
    let renamed = std::fs::rename(from, to).and_then(|()| rackem_disk::sync_parent(to));
    anyhow::Context::with_context(renamed, || format!("cannot rename {} to {}", from.display(), to.display()))
}
