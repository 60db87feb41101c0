//! Tasks' output, on its way from their pipes into the node's files.
//!
//! A stream that is too long loses its start, which is punched out of its file. The hole is the record of that loss.

pub(crate) mod capture;
mod figure;
pub mod last_lines;
pub(crate) mod named_files;
pub(crate) mod quota;
pub mod readers;
pub(crate) mod spool;

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::Context;
use rustix::fs::{FallocateFlags, StatVfs, fallocate};

/// Holes end on multiples of this, the largest block or page in use. Part of a block would be read back as zeros.
pub const HOLE_BYTES: u64 = 64 << 10;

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
}

/// Makes the folder of an output file that a user has named, if it is missing.
pub fn make_folder(file: &Path) -> anyhow::Result<()> {
    crate::sandbox::ipc::check_output_file(file)?;
    let Some(folder) = file.parent() else { return Ok(()) };
    std::fs::create_dir_all(folder)
        .with_context(|| format!("cannot make the folder of the output file {}", file.display()))
}

/// Frees all that lies before `end`.
pub fn punch(file: &File, end: u64) -> io::Result<()> {
    Ok(fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, end)?)
}
