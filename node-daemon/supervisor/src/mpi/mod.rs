//! The supervisor's part in MPI's start-up: it holds the sockets, and starts a server only once a rank calls on one.
//!
//! The servers and the hub are the crate `rackem-mpi`. They run as the job's user, in its cgroups.

mod hub;
mod offer;
mod variables;

use std::io;
use std::os::fd::{AsFd, OwnedFd};

pub(crate) use hub::Hub;
pub(crate) use offer::{BadTimeout, Membership, Offer, Sockets};
use rackem_proto::node as pb;
use sha2::{Digest, Sha256};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::task::AbortHandle;
pub use variables::SERVER_NAME;
pub(crate) use variables::{PMI_FD, is_a_ranks};

use crate::frames;

/// The hidden subcommand under which the binary must call `rackem_mpi::serve`.
pub const COMMAND: &str = "serve-mpi";

/// The hub's port lies this far above `MASTER_PORT`, among those that Linux gives out by itself.
pub(crate) const HUB_PORT_OFFSET: u32 = 13_000;

/// The same on all of the attempt's nodes, even those that start after a rotation of the CA, and known nowhere else.
fn derive(launch: &pb::Launch, purpose: &str) -> Vec<u8> {
    let token = launch.first_token.as_ref().unwrap_or(&launch.token);
    Sha256::digest(format!("{purpose} {token}")).to_vec()
}

/// Ends with this.
struct Background(AbortHandle);

impl Background {
    fn spawn(work: impl Future<Output: Send> + Send + 'static) -> Background {
        Background(tokio::spawn(work).abort_handle())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// A copy of any socket, a listener too, by which to wait until it can be read.
fn watched(socket: impl AsFd) -> io::Result<UnixStream> {
    frames::into_async(socket.as_fd().try_clone_to_owned()?.into())
}

/// A server or a hub ends when `line` closes.
async fn hand_over(line: &mut UnixStream, setup: &pb::MpiSetup, sockets: Vec<OwnedFd>) -> io::Result<()> {
    frames::send(line, setup).await?;
    for socket in sockets {
        line.async_io(Interest::WRITABLE, || frames::send_file(&*line, Some(socket.as_fd()))).await?;
    }
    Ok(())
}
