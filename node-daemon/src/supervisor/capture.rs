//! Where tasks' output goes, and the index by which the daemon finds it again.
//!
//! A file that the user names is opened by the task itself. Otherwise the output comes through a
//! pipe into the daemon's folder, of which a chatty job can fill only so much.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Context;
use rackem_disk::{Survive, record};
use rackem_proto::node::{Account, Launch, OutputFile, OutputIndex, Plan, Step};
use rackem_text::pattern;
use rustix::fs::{FallocateFlags, Uid, fallocate, fchown};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::folder::OUTPUT_INDEX;
use crate::sandbox::account;

/// For a pipe that has leaked out of the job, or a file system that hangs.
const FINISH_PATIENCE: Duration = Duration::from_secs(2);
const PUNCH_BYTES: u64 = 1 << 20;

pub struct Output {
    folder: PathBuf,
    limit: u64,
    index: OutputIndex,
    copies: JoinSet<()>,
}

impl Output {
    pub fn new(plan: &Plan) -> Output {
        Output {
            folder: plan.output_folder.clone().into(),
            limit: plan.output_limit,
            index: OutputIndex::default(),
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
        self.copies.spawn(copy(pipe::Receiver::from_owned_fd(reader.into())?, file, self.limit));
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

/// Keeps the last `limit` bytes, at their true offsets. A full disk loses output and never blocks the task.
async fn copy(mut pipe: pipe::Receiver, file: File, limit: u64) {
    let (mut buffer, mut size, mut punched) = (vec![0; 64 << 10], 0u64, 0);
    while let Ok(length @ 1..) = pipe.read(&mut buffer).await {
        if file.write_all_at(&buffer[..length], size).is_ok() {
            size += length as u64;
        }
        let excess = size.saturating_sub(limit) / PUNCH_BYTES * PUNCH_BYTES;
        if excess > punched {
            let _ = fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, punched, excess - punched);
            punched = excess;
        }
    }
}
