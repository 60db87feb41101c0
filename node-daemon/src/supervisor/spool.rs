//! One stream of a task's output, copied from a pipe or a terminal into a file.
//!
//! The file keeps the last `limit` bytes, at their true offsets. Only a reader that is attached can
//! hold the task up; neither a full disk nor the loss of the controllers does.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use rackem_proto::node::Account;
use rustix::fs::{FallocateFlags, Uid, fallocate, fchown};
use tokio::net::unix::pipe;
use tokio::sync::watch;

const CHUNK_BYTES: usize = 64 << 10;
const PUNCH_BYTES: u64 = 1 << 20;
/// How far a task may get ahead of an attached reader.
const LEAD_BYTES: u64 = 128 << 10;
/// More than any pipe holds, unless it has leaked out of the job and is still written to.
const FLUSH_BYTES: usize = 2 << 20;

#[derive(Debug, Clone, Copy, Default)]
pub struct Marks {
    pub size: u64,
    /// What lies before this is gone.
    pub punched: u64,
    /// Bytes that the disk did not take.
    pub lost: u64,
    pub closed: bool,
    /// The attached reader's number, and how far it has got.
    pub reader: Option<(u64, u64)>,
}

pub struct Spool {
    pub rank: u32,
    pub stderr: bool,
    pub marks: watch::Sender<Marks>,
    source: pipe::Receiver,
    file: File,
    limit: u64,
}

/// The end that stays in the supervisor. tokio's pipes serve for a terminal too.
pub fn unblocked(ours: impl Into<OwnedFd>) -> io::Result<OwnedFd> {
    let ours = ours.into();
    rustix::io::ioctl_fionbio(&ours, true)?;
    Ok(ours)
}

/// The end that a task gets. Unless it is the user's, `echo > /dev/stderr` is denied.
pub fn owned(theirs: impl Into<OwnedFd>, owner: Option<&Account>) -> io::Result<OwnedFd> {
    let theirs = theirs.into();
    fchown(&theirs, owner.map(|owner| Uid::from_raw(owner.uid)), None)?;
    Ok(theirs)
}

impl Spool {
    pub fn start(source: OwnedFd, path: &Path, limit: u64, rank: u32, stderr: bool) -> anyhow::Result<Arc<Spool>> {
        let file = File::options().read(true).write(true).create(true).truncate(true).mode(0o600).open(path);
        let file = file.with_context(|| format!("cannot create {}", path.display()))?;
        let source = pipe::Receiver::from_owned_fd_unchecked(unblocked(source)?)?;
        let spool = Arc::new(Spool { rank, stderr, marks: Default::default(), source, file, limit });
        tokio::spawn(spool.clone().copy());
        Ok(spool)
    }

    async fn copy(self: Arc<Self>) {
        let (mut room, mut closing) = (self.marks.subscribe(), self.marks.subscribe());
        let has_room =
            |marks: &Marks| marks.reader.is_none_or(|(_, read)| marks.size < read.saturating_add(LEAD_BYTES));
        let until_end = async {
            while room.wait_for(has_room).await.is_ok()
                && self.source.readable().await.is_ok()
                // A terminal gives an error where a pipe gives its end.
                && self.source.try_io(|| self.take()).map_or_else(|error| error.kind() == io::ErrorKind::WouldBlock, |length| length > 0)
            {
                // A pipe that is never empty must not hold up the supervisor's one thread.
                tokio::task::yield_now().await;
            }
        };
        tokio::select! {
            () = until_end => {}
            () = async { drop(closing.wait_for(|marks| marks.closed).await) } => {}
        }
    }

    fn take(&self) -> io::Result<usize> {
        let mut buffer = [0; CHUNK_BYTES];
        let length = rustix::io::read(&self.source, &mut buffer)?;
        self.marks.send_modify(|marks| {
            match self.file.write_all_at(&buffer[..length], marks.size) {
                Ok(()) => marks.size += length as u64,
                Err(_) => marks.lost += length as u64,
            }
            let excess = marks.size.saturating_sub(self.limit) / PUNCH_BYTES * PUNCH_BYTES;
            if excess > marks.punched {
                let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                let _ = fallocate(&self.file, flags, marks.punched, excess - marks.punched);
                marks.punched = excess;
            }
        });
        Ok(length)
    }

    /// Copies what the source holds now, without waiting for the runtime to notice it.
    pub fn flush(&self) {
        let mut copied = 0;
        while copied < FLUSH_BYTES
            && !self.marks.borrow().closed
            && let Ok(length @ 1..) = self.take()
        {
            copied += length;
        }
    }

    /// Once no process is left.
    pub fn close(&self) {
        self.flush();
        self.marks.send_modify(|marks| marks.closed = true);
    }

    /// At most a chunk.
    pub fn read(&self, from: u64, until: u64) -> io::Result<Vec<u8>> {
        let mut data = vec![0; until.saturating_sub(from).min(CHUNK_BYTES as u64) as usize];
        self.file.read_exact_at(&mut data, from)?;
        Ok(data)
    }
}
