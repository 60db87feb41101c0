//! Follows an attempt's output files for NCCL's lines, on a thread of its own, because a user's file system can hang.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rackem_proto::node as pb;
use rustix::fs::{SeekFrom, seek};
use tokio::sync::watch;

use super::communicators::Communicators;
use super::nccl::{Process, Scanner};
use rackem_supervisor::sandbox::account;

const CHUNK_BYTES: usize = 64 << 10;
/// The thread works for this share of the time at most.
const DUTY: u32 = 20;

/// The thread ends once the receiver is dropped.
pub fn start(
    files: Vec<pb::OutputFile>,
    node: &str,
    timeout: Duration,
    tick: Duration,
) -> watch::Receiver<Vec<pb::Communicator>> {
    let (found, receiver) = watch::channel(Vec::new());
    if files.is_empty() {
        return receiver;
    }
    let mut follower = Follower::new(files, node);
    let follow = move || {
        while !found.is_closed() {
            let began = Instant::now();
            follower.read(began + tick / DUTY);
            found.send_replace(follower.report(timeout));
            // A file system that hung for an hour must not cost twenty.
            std::thread::sleep((began.elapsed() * DUTY).clamp(tick, tick * DUTY));
        }
    };
    if let Err(error) = std::thread::Builder::new().name("follow-output".into()).spawn(follow) {
        tracing::warn!(%error, "cannot follow a job's output for NCCL's lines");
    }
    receiver
}

struct Source {
    index: pb::OutputFile,
    file: Option<File>,
    offset: u64,
    scanner: Scanner,
    /// When it was last read to its end.
    level_at: Instant,
}

struct Follower {
    sources: Vec<Source>,
    /// The source to read next.
    turn: usize,
    buffer: Vec<u8>,
    communicators: Communicators,
    /// What processes here call their host. A stand-in tray's tasks have the node's name.
    here: [String; 2],
}

impl Follower {
    fn new(files: Vec<pb::OutputFile>, node: &str) -> Follower {
        let source = |index: pb::OutputFile| Source {
            offset: index.start,
            index,
            file: None,
            scanner: Scanner::default(),
            level_at: Instant::now(),
        };
        let sources = files.into_iter().map(source).collect();
        let uname = rustix::system::uname();
        // NCCL cuts the name at the first dot.
        let here = [uname.nodename().to_str().unwrap_or_default(), node].map(|name| name.split('.').take(1).collect());
        Follower { sources, turn: 0, buffer: vec![0; CHUNK_BYTES], communicators: Communicators::default(), here }
    }

    /// Takes a chunk from each source in turn, until all are at their ends or the time is up.
    fn read(&mut self, deadline: Instant) {
        let mut level = 0;
        while level < self.sources.len() {
            let has_more = self.read_chunk(self.turn).unwrap_or_else(|_| {
                self.sources[self.turn].file = None;
                self.skip(self.turn, self.sources[self.turn].offset);
                false
            });
            level = if has_more { 0 } else { level + 1 };
            self.turn = (self.turn + 1) % self.sources.len();
            if Instant::now() >= deadline {
                return;
            }
        }
    }

    fn read_chunk(&mut self, slot: usize) -> io::Result<bool> {
        let (source, asked_at) = (&mut self.sources[slot], Instant::now());
        let file = match &mut source.file {
            Some(file) => file,
            none => none.insert(account::open_as(source.index.owner.as_ref(), Path::new(&source.index.path))?),
        };
        let size = file.metadata()?.len();
        // The user may have truncated the file, and the supervisor punches out what is over the node's limit.
        let from = if size < source.offset { 0 } else { source.offset };
        let from = if from < size { seek(&*file, SeekFrom::Data(from)).unwrap_or(from) } else { from };
        let length = file.read_at(&mut self.buffer, from)?;
        if from != source.offset {
            self.skip(slot, from);
        }
        let (source, now) = (&mut self.sources[slot], Instant::now());
        source.offset += length as u64;
        source
            .scanner
            .scan(&self.buffer[..length])
            .into_iter()
            .for_each(|line| self.communicators.note(line, slot, now));
        let has_more = length > 0 && source.offset < size;
        if !has_more {
            source.level_at = asked_at;
        }
        Ok(has_more)
    }

    /// What has gone unread may have ended any of the source's waits.
    fn skip(&mut self, slot: usize, to: u64) {
        (self.sources[slot].offset, self.sources[slot].scanner) = (to, Scanner::default());
        self.communicators.excuse(|waiter| waiter.source == slot);
    }

    fn report(&mut self, timeout: Duration) -> Vec<pb::Communicator> {
        let has_died =
            |Process { host, pid }: &Process| self.here.contains(host) && !Path::new(&format!("/proc/{pid}")).exists();
        self.communicators.excuse(|waiter| waiter.process.as_ref().is_some_and(has_died));
        self.communicators.report(timeout, |slot| self.sources[slot].level_at)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use rustix::fs::{FallocateFlags, fallocate};

    use super::*;

    fn line(process: &str, id: &str, stage: &str) -> String {
        format!("{process}:1 [0] NCCL INFO comm 0x1 rank 0 nranks 2 commId {id} - Init {stage}\n")
    }

    /// A file that an earlier attempt has written this to, and its follower.
    fn follow(earlier: &str) -> (tempfile::NamedTempFile, Follower) {
        let mut file = tempfile::Builder::new().append(true).tempfile().unwrap();
        file.write_all(earlier.as_bytes()).unwrap();
        let (path, start) = (file.path().display().to_string(), earlier.len() as u64);
        (file, Follower::new(vec![pb::OutputFile { path, start, ..Default::default() }], "r1t01"))
    }

    fn overdue(follower: &mut Follower) -> Vec<String> {
        // The second pass is after the lines' time.
        (0..2).for_each(|_| follower.read(Instant::now() + Duration::from_secs(3_600)));
        follower.report(Duration::from_nanos(1)).into_iter().filter(|one| one.overdue).map(|one| one.id).collect()
    }

    #[test]
    fn only_this_attempts_lines_count() {
        let (mut file, mut follower) = follow(&line("far:7", "0xa", "START"));
        write!(file, "{}", line("far:8", "0xb", "START")).unwrap();
        assert_eq!(overdue(&mut follower), ["0xb"]);
        write!(file, "{}{}", "x".repeat(3 * CHUNK_BYTES), line(" far:8", "0xb", "COMPLETE")).unwrap();
        assert_eq!(overdue(&mut follower), [""; 0]);
    }

    #[test]
    fn a_wait_counts_only_as_far_as_the_output_has_been_read() {
        let (mut file, mut follower) = follow("");
        write!(file, "{}{}", line("far:8", "0xa", "START"), "x".repeat(3 * CHUNK_BYTES)).unwrap();
        (0..2).for_each(|_| follower.read(Instant::now()));
        let report = follower.report(Duration::from_nanos(1));
        assert_eq!((&report[0].waiting[..], report[0].overdue), (&[0][..], false));
        assert_eq!(overdue(&mut follower), ["0xa"]);
    }

    #[test]
    fn output_that_was_lost_unread_ends_a_wait() {
        let punch = |file: &File| fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, 1 << 20);
        for truncated in [true, false] {
            let (mut file, mut follower) = follow("");
            write!(file, "{}", line("far:8", "0xa", "START")).unwrap();
            assert_eq!(overdue(&mut follower), ["0xa"]);
            write!(file, "{}{}", line("far:8", "0xa", "COMPLETE"), "\n".repeat(1 << 20)).unwrap();
            match truncated {
                true => file.as_file().set_len(0).unwrap(),
                false => punch(file.as_file()).unwrap(),
            }
            assert_eq!(overdue(&mut follower), [""; 0]);
        }
    }

    #[test]
    fn a_process_that_has_died_here_is_not_waiting() {
        let uname = rustix::system::uname();
        let here = uname.nodename().to_str().unwrap().split('.').next().unwrap();
        let (mut file, mut follower) = follow("");
        let [living, dead] = [std::process::id(), u32::MAX].map(|pid| format!("{here}:{pid}"));
        write!(file, "{}{}", line(&living, "0xa", "START"), line(&dead, "0xb", "START")).unwrap();
        assert_eq!(overdue(&mut follower), ["0xa"]);
    }
}
