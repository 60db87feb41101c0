//! The output that a node keeps: how much room it may take, reading it for the leader, and pruning it.
//!
//! Half of the node's total is for running attempts. Each gets a fixed part, to which its supervisor holds it
//! with no help from the daemon. The other half is for attempts that have ended, and the daemon prunes those.

pub mod last_lines;
mod prune;
mod read;
mod tail;

use std::fs::File;

pub use prune::prune;
use rackem_proto::node as pb;
use rackem_supervisor::output::{Disk, HOLE_BYTES, punch};
pub use read::read;
use rustix::fs::{SeekFrom, seek, statvfs};

use crate::host::Host;
use crate::portion::Portion;

/// Output leaves a tenth of its disk free, or this much if that is less.
const MAX_RESERVE_BYTES: u64 = 1 << 30;

fn disk(host: &Host) -> Disk {
    Disk::new(statvfs(host.output()).or_else(|_| statvfs(&host.folder)))
}

fn reserve(disk: Disk) -> u64 {
    MAX_RESERVE_BYTES.min(disk.size / 10)
}

/// For the running attempts together, and as much again for those that have ended.
fn half_of_total(host: &Host, disk: Disk) -> u64 {
    host.settings.output_total.unwrap_or(disk.size / 4) / 2
}

/// For an attempt that has this portion of the node.
pub fn quota(host: &Host, portion: Portion) -> pb::OutputQuota {
    let disk = disk(host);
    let most = portion.of(half_of_total(host, disk));
    // Even if every attempt takes its least, half of the reserve stays free.
    pb::OutputQuota { most, least: portion.of(reserve(disk) / 2).min(most), reserve: reserve(disk) }
}

/// The first offset from `from` on that has not been punched out of a file of this length.
fn first_kept(file: &File, from: u64, length: u64) -> u64 {
    match seek(file, SeekFrom::Data(from)) {
        Ok(offset) => offset,
        Err(rustix::io::Errno::NXIO) => length.max(from),
        Err(_) => from,
    }
}
