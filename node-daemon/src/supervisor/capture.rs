//! Where tasks' output goes, and the index by which the daemon finds it again.
//!
//! A file that the user names is opened by the task itself. Otherwise the output comes through a
//! pipe into the daemon's folder, of which a chatty job can fill only so much.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Duration;

use anyhow::Context;
use rackem_disk::{Survive, record};
use rackem_proto::node::{Account, Launch, OutputFile, OutputIndex, Plan, Step};
use rackem_text::pattern;
use rustix::fs::{FallocateFlags, Uid, fallocate, fchown};
use tokio::net::unix::pipe;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::last_lines;
use crate::folder::OUTPUT_INDEX;
use crate::sandbox::account;

/// For a pipe that has leaked out of the job, or a file system that hangs.
const FINISH_PATIENCE: Duration = Duration::from_secs(2);
/// A failure is reported without its last lines, rather than later than this.
const LAST_LINES_PATIENCE: Duration = Duration::from_millis(500);
const CHUNK_BYTES: usize = 64 << 10;
const PUNCH_BYTES: u64 = 1 << 20;

pub struct Output {
    folder: PathBuf,
    limit: u64,
    index: OutputIndex,
    streams: Vec<Arc<Stream>>,
    copies: JoinSet<()>,
}

impl Output {
    pub fn new(plan: &Plan) -> Output {
        Output {
            folder: plan.output_folder.clone().into(),
            limit: plan.output_limit,
            index: OutputIndex::default(),
            streams: Vec::new(),
            copies: JoinSet::new(),
        }
    }

    pub fn create_folder(&self) -> anyhow::Result<()> {
        rackem_disk::private_folder(&self.folder)
    }

    /// Sets the command's output. Gives the file that the task must open, if the user named one.
    pub fn connect(
        &mut self,
        command: &mut Command,
        launch: &Launch,
        step: &Step,
        rank: u32,
        owner: Option<&Account>,
    ) -> anyhow::Result<Option<String>> {
        if step.output.is_empty() {
            let stdout = self.pipe(rank, false, owner)?;
            let stderr = if step.separate_stderr { self.pipe(rank, true, owner)? } else { stdout.try_clone()? };
            command.stdout(stdout).stderr(stderr);
            return Ok(None);
        }
        let id = launch.id.unwrap_or_default();
        let values = pattern::Values {
            job: id.job,
            name: &launch.job_name,
            user: &launch.user,
            node: launch.nodes.get(launch.node_rank as usize).map_or("", String::as_str),
            node_rank: launch.node_rank,
            rank,
            restarts: id.attempt.saturating_sub(1),
            ..Default::default()
        };
        let path = Path::new(&step.working_dir).join(pattern::expand(&step.output, &values)?).display().to_string();
        match self.index.files.iter_mut().find(|file| file.path == path) {
            _ if path == "/dev/null" => {}
            Some(shared) => shared.ranks.push(rank),
            None => self.index.files.push(OutputFile {
                ranks: vec![rank],
                path: path.clone(),
                owner: owner.cloned(),
                ..Default::default()
            }),
        }
        command.stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Some(path))
    }

    fn pipe(&mut self, rank: u32, stderr: bool, owner: Option<&Account>) -> anyhow::Result<io::PipeWriter> {
        let path = self.folder.join(format!("0.{rank}.{}", if stderr { "err" } else { "out" }));
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&path);
        let file = file.with_context(|| format!("cannot create {}", path.display()))?;
        let (reader, writer) = io::pipe()?;
        // Or `echo > /dev/stderr` would be denied.
        fchown(&writer, owner.map(|owner| Uid::from_raw(owner.uid)), None)?;
        let sink = Mutex::new(Sink { file, limit: self.limit, size: 0, punched: 0 });
        let stream = Arc::new(Stream { rank, pipe: pipe::Receiver::from_owned_fd(reader.into())?, sink });
        self.copies.spawn(stream.clone().copy());
        self.streams.push(stream);
        self.index.files.push(OutputFile {
            ranks: vec![rank],
            stderr,
            path: path.display().to_string(),
            ..Default::default()
        });
        Ok(writer)
    }

    /// The rank's file had this size before the attempt wrote to it.
    pub fn opened(&mut self, rank: u32, size: u64) {
        self.index.files.iter_mut().filter(|file| file.ranks.contains(&rank)).for_each(|file| file.start = size);
    }

    pub fn last_lines(&self, rank: u32) -> String {
        self.streams.iter().filter(|stream| stream.rank == rank).for_each(|stream| stream.flush());
        let files: Vec<_> = self.index.files.iter().filter(|file| file.ranks.contains(&rank)).cloned().collect();
        let (found, lines) = mpsc::channel();
        let _ = std::thread::Builder::new().spawn(move || found.send(last_lines::read(&files)));
        lines.recv_timeout(LAST_LINES_PATIENCE).unwrap_or_default()
    }

    pub fn save_index(&self) -> io::Result<()> {
        record::save(&self.folder.join(OUTPUT_INDEX), Survive::Crash, &self.index)
    }

    /// Once no process is left: drains the pipes, and notes where this attempt's output ends.
    pub async fn finish(&mut self) {
        let _ = timeout(FINISH_PATIENCE, std::mem::take(&mut self.copies).join_all()).await;
        let mut index = self.index.clone();
        let measure = tokio::task::spawn_blocking(move || {
            for file in &mut index.files {
                let opened = account::open_as(file.owner.as_ref(), Path::new(&file.path));
                file.end = opened.and_then(|opened| opened.metadata()).ok().map(|metadata| metadata.len());
            }
            index
        });
        if let Ok(Ok(index)) = timeout(FINISH_PATIENCE, measure).await {
            self.index = index;
        }
        // Without the ends, readers go to the end of each file.
        let _ = self.save_index();
    }
}

/// One pipe and the file that it is copied to.
struct Stream {
    rank: u32,
    pipe: pipe::Receiver,
    sink: Mutex<Sink>,
}

impl Stream {
    async fn copy(self: Arc<Self>) {
        let mut buffer = vec![0; CHUNK_BYTES];
        while self.pipe.readable().await.is_ok() {
            match self.pipe.try_read(&mut buffer) {
                Ok(length @ 1..) => self.write(&buffer[..length]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                _ => return,
            }
            // A pipe that is never empty must not hold up the supervisor's one thread.
            tokio::task::yield_now().await;
        }
    }

    /// Copies what the pipe holds now, without waiting for the runtime to notice it.
    fn flush(&self) {
        let mut buffer = vec![0; rustix::io::ioctl_fionread(&self.pipe).unwrap_or(0) as usize];
        if let Ok(length) = rustix::io::read(&self.pipe, &mut buffer[..]) {
            self.write(&buffer[..length]);
        }
    }

    fn write(&self, bytes: &[u8]) {
        self.sink.lock().unwrap_or_else(PoisonError::into_inner).write(bytes);
    }
}

/// Keeps the last `limit` bytes, at their true offsets. A full disk loses output and never blocks the task.
struct Sink {
    file: File,
    limit: u64,
    size: u64,
    punched: u64,
}

impl Sink {
    fn write(&mut self, bytes: &[u8]) {
        if self.file.write_all_at(bytes, self.size).is_ok() {
            self.size += bytes.len() as u64;
        }
        let excess = self.size.saturating_sub(self.limit) / PUNCH_BYTES * PUNCH_BYTES;
        if excess > self.punched {
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.file, flags, self.punched, excess - self.punched);
            self.punched = excess;
        }
    }
}
