//! Where the output of an attempt's own tasks goes, and the index by which the daemon finds it again.
//!
//! A file that the user names is opened by the task itself. Otherwise the output comes through a
//! pipe into the daemon's folder, of which a chatty job can fill only so much.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rackem_disk::{Survive, record};
use rackem_proto::node::{Account, OutputFile, OutputIndex, Plan, TaskSetup};
use tokio::time::timeout;

use super::last_lines;
use super::spool::{self, Spool};
use super::task::Ends;
use crate::folder::OUTPUT_INDEX;
use crate::sandbox::account;

/// For a file system that hangs.
const FINISH_PATIENCE: Duration = Duration::from_secs(2);
/// A failure is reported without its last lines, rather than later than this.
const LAST_LINES_PATIENCE: Duration = Duration::from_millis(500);

pub struct Output {
    folder: PathBuf,
    limit: u64,
    index: OutputIndex,
    streams: Vec<Arc<Spool>>,
}

impl Output {
    pub fn new(plan: &Plan) -> Output {
        Output {
            folder: plan.output_folder.clone().into(),
            limit: plan.output_limit,
            index: OutputIndex::default(),
            streams: Vec::new(),
        }
    }

    pub fn create_folder(&self) -> anyhow::Result<()> {
        rackem_disk::private_folder(&self.folder)
    }

    pub fn connect(&mut self, setup: &TaskSetup, rank: u32, separate_stderr: bool) -> anyhow::Result<Ends> {
        let owner = setup.account.as_ref();
        for (path, stderr) in [(&setup.output, false), (&setup.error, true)] {
            let Some(path) = path.clone().filter(|path| path != "/dev/null") else { continue };
            match self.index.files.iter_mut().find(|file| file.path == path) {
                Some(shared) => shared.ranks.push(rank),
                None => self.note(path, rank, stderr, owner),
            }
        }
        let output = setup.output.is_none().then(|| self.pipe(rank, false, owner)).transpose()?;
        let error = match output.as_ref().filter(|_| setup.error.is_none()) {
            Some(_) if separate_stderr => Some(self.pipe(rank, true, owner)?),
            shared => shared.map(OwnedFd::try_clone).transpose()?,
        };
        Ok(Ends { input: None, output, error })
    }

    fn note(&mut self, path: String, rank: u32, stderr: bool, owner: Option<&Account>) {
        self.index.files.push(OutputFile {
            ranks: vec![rank],
            stderr,
            path,
            owner: owner.cloned(),
            ..Default::default()
        });
    }

    fn pipe(&mut self, rank: u32, stderr: bool, owner: Option<&Account>) -> anyhow::Result<OwnedFd> {
        let path = self.folder.join(format!("0.{rank}.{}", if stderr { "err" } else { "out" }));
        let (reader, writer) = io::pipe()?;
        self.streams.push(Spool::start(reader.into(), &path, self.limit, rank, stderr)?);
        self.note(path.display().to_string(), rank, stderr, None);
        Ok(spool::owned(writer, owner)?)
    }

    /// The rank's output and error files had these sizes before the attempt wrote to them.
    pub fn opened(&mut self, rank: u32, sizes: [u64; 2]) {
        let own = self.index.files.iter_mut().filter(|file| file.ranks.contains(&rank));
        own.for_each(|file| file.start = sizes[usize::from(file.stderr)]);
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
        self.streams.iter().for_each(|stream| stream.close());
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
