//! The output that a node keeps: how much room it may take, reading it for the leader, and pruning it.
//!
//! Half of the node's total is for running attempts. Each gets a fixed part, to which its supervisor holds it
//! with no help from the daemon. The other half is for attempts that have ended, and the daemon prunes those.
//!
//! A stream that is too long loses its start, which is punched out of its file. The hole is the record of that loss.

mod prune;
mod read;

use std::fs::File;
use std::io;

pub use prune::prune;
use rackem_proto::node as pb;
pub use read::read;
use rustix::fs::{FallocateFlags, SeekFrom, StatVfs, fallocate, seek, statvfs};

use crate::daemon::Host;
use crate::portion::Portion;

/// Holes end on multiples of this, the largest block or page in use. Part of a block would be read back as zeros.
pub const HOLE_BYTES: u64 = 64 << 10;
/// Output leaves a tenth of its disk free, or this much if that is less.
const MAX_RESERVE_BYTES: u64 = 1 << 30;

#[derive(Debug, Clone, Copy)]
pub struct Disk {
    pub size: u64,
    pub free: u64,
}

impl Disk {
    /// Stands for a file system that gives no size.
    const UNKNOWN: Disk = Disk { size: 256 << 30, free: 256 << 30 };

    pub fn new(found: rustix::io::Result<StatVfs>) -> Disk {
        match found {
            Ok(disk) if disk.f_blocks > 0 => Disk {
                size: disk.f_blocks.saturating_mul(disk.f_frsize),
                free: disk.f_bavail.saturating_mul(disk.f_frsize),
            },
            _ => Disk::UNKNOWN,
        }
    }

    fn of_output(host: &Host) -> Disk {
        Disk::new(statvfs(host.output()).or_else(|_| statvfs(&host.folder)))
    }

    fn reserve(self) -> u64 {
        MAX_RESERVE_BYTES.min(self.size / 10)
    }
}

/// For the running attempts together, and as much again for those that have ended.
fn half_of_total(host: &Host, disk: Disk) -> u64 {
    host.settings.output_total.unwrap_or(disk.size / 4) / 2
}

/// For an attempt that has this portion of the node.
pub fn quota(host: &Host, portion: Portion) -> pb::OutputQuota {
    let disk = Disk::of_output(host);
    let most = portion.of(half_of_total(host, disk));
    // Even if every attempt takes its least, half of the reserve stays free.
    pb::OutputQuota { most, least: portion.of(disk.reserve() / 2).min(most), reserve: disk.reserve() }
}

/// Frees all that lies before `end`.
pub fn punch(file: &File, end: u64) -> io::Result<()> {
    Ok(fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, end)?)
}

/// The first offset from `from` on that has not been punched out of a file of this length.
fn first_kept(file: &File, from: u64, length: u64) -> u64 {
    match seek(file, SeekFrom::Data(from)) {
        Ok(offset) => offset,
        Err(rustix::io::Errno::NXIO) => length.max(from),
        Err(_) => from,
    }
}
