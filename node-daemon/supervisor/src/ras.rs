//! The address on which a launch's NCCL processes answer for their job.
//!
//! By default all jobs on a node would share one, and any of them might answer. Each launch gets a loopback address
//! of its own instead, so no port has to be searched for or held.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::Range;

pub const VARIABLE: &str = "NCCL_RAS_ADDR";
/// NCCL's default.
const PORT: u16 = 28_028;
pub const HOSTS: Range<u32> = Ipv4Addr::new(127, 128, 0, 1).to_bits()..Ipv4Addr::new(127, 255, 255, 255).to_bits();

/// `host` is one of [`HOSTS`].
pub fn address(host: u32) -> SocketAddrV4 {
    SocketAddrV4::new(host.into(), PORT)
}

/// A step or a job that was started from a task inherits that one's address, which is no choice of the user's.
pub(crate) fn is_a_launchs(value: &[u8]) -> bool {
    let parsed = String::from_utf8_lossy(value).parse::<SocketAddrV4>();
    parsed.is_ok_and(|address| address.port() == PORT && HOSTS.contains(&address.ip().to_bits()))
}
