//! Follows the tasks' output for lines that tell of steps. It reads on another thread, since a user's file system can hang.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use rackem_proto::node as pb;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;

use super::lines::{self, Said};
use super::tail::Tail;
use crate::output::readers;
use crate::sandbox::account;
use crate::uptime_ms;

const INTERVAL: Duration = Duration::from_secs(1);
/// What is read in one interval. The files that have grown share it.
const READ_BYTES: u64 = 1 << 20;
/// For a file system that hangs.
const FINISH_PATIENCE: Duration = Duration::from_millis(500);

/// It stops reading when it is dropped.
pub struct Follower {
    /// Each with the time at which it was read.
    found: mpsc::UnboundedReceiver<(Said, u64)>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Follower {
    /// `None` if this node has no file to read.
    pub fn start(launch: &pb::Launch, files: &[pb::OutputFile]) -> Option<Follower> {
        let source = |index: pb::OutputFile| Source { tail: Tail::new(index.start), index, file: None };
        let sources = Vec::from_iter(readers::own_files(launch, files).into_iter().map(source));
        if sources.is_empty() {
            return None;
        }
        let ((tell, found), (finish, finished)) = (mpsc::unbounded_channel(), oneshot::channel());
        Some(Follower { found, running: Some((finish, tokio::spawn(follow(sources, tell, finished)))) })
    }

    pub fn take(&mut self) -> Option<(Said, u64)> {
        self.found.try_recv().ok()
    }

    /// Reads once more.
    pub async fn finish(&mut self) {
        if let Some((finish, task)) = self.running.take() {
            drop(finish);
            let _ = timeout(FINISH_PATIENCE, task).await;
        }
    }
}

async fn follow(mut sources: Vec<Source>, tell: mpsc::UnboundedSender<(Said, u64)>, mut finish: oneshot::Receiver<()>) {
    // Tasks that are over so soon have no steps worth timing, and their end must not wait for a thread.
    if timeout(INTERVAL, &mut finish).await.is_ok() {
        return;
    }
    let mut is_last = false;
    while !tell.is_closed() {
        let tell = tell.clone();
        let read = spawn_blocking(move || {
            let at_ms = uptime_ms();
            read_all(&mut sources).into_iter().for_each(|said| _ = tell.send((said, at_ms)));
            sources
        });
        let Ok(returned) = read.await else { return };
        sources = returned;
        if is_last {
            break;
        }
        is_last = timeout(INTERVAL, &mut finish).await.is_ok();
    }
    // Closing a file can hang too.
    spawn_blocking(move || drop(sources));
}

fn read_all(sources: &mut [Source]) -> Vec<Said> {
    let grown = Vec::from_iter(sources.iter_mut().filter_map(|source| source.has_changed().then_some(source)));
    let share = READ_BYTES / grown.len().max(1) as u64;
    grown.into_iter().flat_map(|source| lines::of_output(&source.read(share).unwrap_or_default())).collect()
}

struct Source {
    index: pb::OutputFile,
    file: Option<File>,
    tail: Tail,
}

impl Source {
    /// Opens the file if that has yet to succeed.
    fn has_changed(&mut self) -> bool {
        if self.file.is_none() {
            self.file = account::open_as(self.index.owner.as_ref(), Path::new(&self.index.path)).ok();
        }
        let size = self.file.as_ref().and_then(|file| file.metadata().ok()).map(|metadata| metadata.len());
        size.is_some_and(|size| size != self.tail.offset())
    }

    fn read(&mut self, most: u64) -> io::Result<Vec<u8>> {
        self.file.as_ref().map_or(Ok(Vec::new()), |file| self.tail.read(file, most))
    }
}
