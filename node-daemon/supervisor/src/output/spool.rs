//! One stream of a task's output, copied from a pipe or a terminal into a file.
//!
//! The file keeps as many of the last bytes as the quota allows, at their true offsets. Only a reader that is
//! attached can hold the task up; neither a full disk nor the loss of the controllers does.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use rackem_proto::node::Account;
use rustix::fs::{Uid, fchown};
use tokio::net::unix::pipe;
use tokio::sync::watch;

use super::quota::{Holder, Quota};
use crate::output::{self, HOLE_BYTES};

const CHUNK_BYTES: usize = 64 << 10;
const PUNCH_BYTES: u64 = 1 << 20;
/// How far a task may get ahead of an attached reader.
const LEAD_BYTES: u64 = 128 << 10;
/// More than any pipe holds, unless it has leaked out of the job and is still written to.
const FLUSH_BYTES: usize = 2 << 20;
/// How often older output makes way for one write that finds the disk full.
const RETRIES: u32 = 2;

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
    /// Why the first bytes were lost.
    pub refusal: OnceLock<io::Error>,
    source: pipe::Receiver,
    file: File,
    quota: Arc<Quota>,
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
    pub fn start(
        source: OwnedFd,
        path: &Path,
        quota: &Arc<Quota>,
        rank: u32,
        stderr: bool,
    ) -> anyhow::Result<Arc<Spool>> {
        let file = File::options().read(true).write(true).create(true).truncate(true).mode(0o600).open(path);
        let file = file.with_context(|| format!("cannot create {}", path.display()))?;
        let source = pipe::Receiver::from_owned_fd_unchecked(unblocked(source)?)?;
        let (marks, refusal) = Default::default();
        let spool = Arc::new(Spool { rank, stderr, marks, refusal, source, file, quota: quota.clone() });
        quota.admit(Arc::<Spool>::downgrade(&spool));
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
        let mut rest = &buffer[..length];
        if length > 0
            && let Err(error) = self.append(&mut rest)
        {
            self.marks.send_modify(|marks| marks.lost += rest.len() as u64);
            let _ = self.refusal.set(error);
        }
        let size = self.marks.borrow().size;
        self.punch(size.saturating_sub(self.quota.stream_limit) / PUNCH_BYTES * PUNCH_BYTES);
        Ok(length)
    }

    /// Adds words of the supervisor's own, after all that the task has written.
    pub fn add(&self, mut bytes: &[u8]) -> io::Result<()> {
        self.flush();
        self.append(&mut bytes)
    }

    /// Leaves in `rest` what it could not write.
    fn append(&self, rest: &mut &[u8]) -> io::Result<()> {
        self.quota.make_room(&self.file, rest.len() as u64)?;
        let mut retries = 0;
        while !rest.is_empty() {
            let size = self.marks.borrow().size;
            match self.file.write_at(rest, size) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => {
                    *rest = &rest[written..];
                    self.marks.send_modify(|marks| marks.size += written as u64);
                    self.quota.charge(written as u64);
                }
                // The last output is worth more than the first.
                Err(error) => {
                    let is_full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
                    if !is_full || retries == RETRIES || !self.quota.drop_oldest(CHUNK_BYTES as u64) {
                        return Err(error);
                    }
                    retries += 1;
                }
            }
        }
        Ok(())
    }

    /// Drops what lies before `end`. Returns whether that freed anything.
    fn punch(&self, end: u64) -> bool {
        let freed = end.saturating_sub(self.marks.borrow().punched);
        if freed == 0 || output::punch(&self.file, end).is_err() {
            return false;
        }
        self.marks.send_modify(|marks| marks.punched = end);
        self.quota.refund(freed);
        true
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

impl Holder for Spool {
    fn spare_bytes(&self) -> u64 {
        let marks = *self.marks.borrow();
        let sent = marks.reader.map_or(marks.size, |(_, read)| read.min(marks.size));
        // Its last lines stay, wherever a block ends.
        let end = sent.min(marks.size.saturating_sub(HOLE_BYTES));
        (end / HOLE_BYTES * HOLE_BYTES).saturating_sub(marks.punched)
    }

    fn drop_oldest(&self, bytes: u64) -> bool {
        let (spare, punched) = (self.spare_bytes(), self.marks.borrow().punched);
        // A hole costs more than a write, so a long stream gets few and large ones.
        let wanted = bytes.max(PUNCH_BYTES.min(spare / 8)).next_multiple_of(HOLE_BYTES);
        self.punch(punched + wanted.min(spare))
    }
}

/// A step's file has no name, so it goes with its spool.
impl Drop for Spool {
    fn drop(&mut self) {
        let marks = *self.marks.borrow();
        self.quota.refund(marks.size - marks.punched);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{PipeWriter, Write};

    use rackem_proto::node::{OutputQuota, Plan};

    use super::*;

    const MIB: u64 = 1 << 20;

    fn quota(limits: OutputQuota) -> Arc<Quota> {
        Quota::new(&Plan { output_limit: u64::MAX, output_quota: Some(limits), ..Default::default() })
    }

    struct Task(Arc<Spool>, PipeWriter);

    impl Task {
        fn new(path: &Path, quota: &Arc<Quota>) -> Task {
            let (reader, writer) = io::pipe().unwrap();
            Task(Spool::start(reader.into(), path, quota, 0, false).unwrap(), writer)
        }

        fn print(&mut self, bytes: u64) {
            for _ in 0..bytes / 4_096 {
                self.1.write_all(&[b'x'; 4_096]).unwrap();
                self.0.flush();
            }
        }

        fn kept(&self) -> u64 {
            let marks = *self.0.marks.borrow();
            marks.size - marks.punched
        }
    }

    #[tokio::test]
    async fn the_longest_stream_makes_way_unless_its_reader_is_behind() {
        let (folder, quota) = (tempfile::tempdir().unwrap(), quota(OutputQuota { most: MIB, least: MIB, reserve: 0 }));
        let [mut quiet, mut chatty] = ["a", "b"].map(|name| Task::new(&folder.path().join(name), &quota));
        quiet.print(MIB / 4);
        chatty.print(4 * MIB);
        assert_eq!(quiet.kept(), MIB / 4);
        assert!((MIB / 2..=MIB / 4 * 3).contains(&chatty.kept()), "{}", chatty.kept());

        chatty.0.marks.send_modify(|marks| marks.reader = Some((1, marks.punched)));
        let before = chatty.kept();
        chatty.print(MIB);
        assert_eq!((chatty.kept(), chatty.0.marks.borrow().lost), (before + MIB, 0));
    }

    #[tokio::test]
    async fn on_a_disk_with_only_its_reserve_left_the_least_is_kept() {
        let folder = tempfile::tempdir().unwrap();
        let quota = quota(OutputQuota { most: 8 * MIB, least: MIB / 2, reserve: u64::MAX });
        let mut task = Task::new(&folder.path().join("a"), &quota);
        task.print(2 * MIB);
        assert_eq!((task.kept(), task.0.marks.borrow().lost), (MIB / 2, 0));
    }

    #[tokio::test]
    async fn what_the_disk_refuses_is_counted() {
        let mut task = Task::new(Path::new("/dev/full"), &quota(OutputQuota { most: MIB, least: MIB, reserve: 0 }));
        task.print(MIB);
        assert_eq!((task.kept(), task.0.marks.borrow().lost), (0, MIB));
        assert_eq!(task.0.refusal.get().unwrap().kind(), io::ErrorKind::StorageFull);
    }
}
