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
use rackem_proto::node::{Account, OutputFile, OutputIndex, OutputLoss, Plan, TaskSetup};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;

use super::last_lines;
use super::named_files::{NamedFiles, Watch};
use super::quota::Quota;
use super::readers;
use super::spool::{self, Spool};
use crate::folder::{OUTPUT_INDEX, OUTPUT_LOSS};
use crate::sandbox::account;
use crate::task::Ends;

/// For a file system that hangs.
const FINISH_PATIENCE: Duration = Duration::from_secs(2);
/// A failure is reported without its last lines, rather than later than this.
const LAST_LINES_PATIENCE: Duration = Duration::from_millis(500);

pub struct Output {
    folder: PathBuf,
    index: OutputIndex,
    streams: Vec<Arc<Spool>>,
    /// Whether this node watches the files of standard output, and those of standard error.
    watches: [bool; 2],
    /// Until the tasks start.
    named: NamedFiles,
    watch: Option<Arc<Watch>>,
    /// What the file `loss` says.
    recorded: OutputLoss,
    has_begun: bool,
    announcement: Option<JoinHandle<io::Result<()>>>,
}

impl Output {
    pub fn new(plan: &Plan) -> Output {
        let launch = plan.launch.as_ref();
        Output {
            folder: plan.output_folder.clone().into(),
            index: OutputIndex {
                files: Vec::new(),
                user: launch.map(|launch| launch.user.clone()).unwrap_or_default(),
            },
            streams: Vec::new(),
            watches: [false, true].map(|stderr| launch.is_some_and(|launch| readers::reads_stream(launch, stderr))),
            named: NamedFiles::default(),
            watch: None,
            recorded: OutputLoss::default(),
            has_begun: false,
            announcement: None,
        }
    }

    pub fn files(&self) -> &[OutputFile] {
        &self.index.files
    }

    pub fn create_folder(&self) -> anyhow::Result<()> {
        rackem_disk::private_folder(&self.folder)
    }

    pub fn connect(
        &mut self,
        setup: &TaskSetup,
        quota: &Arc<Quota>,
        rank: u32,
        separate_stderr: bool,
    ) -> anyhow::Result<Ends> {
        let owner = setup.account.as_ref();
        for (path, stderr) in [(&setup.output, false), (&setup.error, true)] {
            let Some(path) = path.clone().filter(|path| path != "/dev/null") else { continue };
            if self.watches[usize::from(stderr)] {
                self.named.add_file(Path::new(&path), owner);
            }
            match self.index.files.iter_mut().find(|file| file.path == path) {
                Some(shared) => shared.ranks.push(rank),
                None => self.note(path, rank, stderr, owner),
            }
        }
        let output = setup.output.is_none().then(|| self.pipe(quota, rank, false, owner)).transpose()?;
        let error = match output.as_ref().filter(|_| setup.error.is_none()) {
            Some(_) if separate_stderr => Some(self.pipe(quota, rank, true, owner)?),
            shared => shared.map(OwnedFd::try_clone).transpose()?,
        };
        Ok(Ends { output, error, ..Ends::default() })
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

    fn pipe(
        &mut self,
        quota: &Arc<Quota>,
        rank: u32,
        stderr: bool,
        owner: Option<&Account>,
    ) -> anyhow::Result<OwnedFd> {
        let path = self.folder.join(format!("0.{rank}.{}", if stderr { "err" } else { "out" }));
        let (reader, writer) = io::pipe()?;
        self.streams.push(Spool::start(reader.into(), &path, quota, rank, stderr)?);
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

    /// Of a group check, whose output is in the daemon's own folder.
    pub fn figure(&self) -> Option<f64> {
        self.streams.iter().for_each(|stream| stream.flush());
        super::figure::read(&self.index.files)
    }

    /// As the tasks start.
    pub fn begin(&mut self) -> io::Result<()> {
        self.has_begun = true;
        self.watch = std::mem::take(&mut self.named).watch();
        std::fs::write(self.folder.join(OUTPUT_LOSS), record::encode(&self.recorded))?;
        record::save(&self.folder.join(OUTPUT_INDEX), Survive::Crash, &self.index)
    }

    /// Adds a line to the first task's standard error, once. An empty one is none.
    pub fn announce(&mut self, line: &str) {
        let file = self.index.files.iter().max_by_key(|file| file.stderr).cloned();
        let Some(file) = file.filter(|_| self.has_begun && !line.is_empty() && self.announcement.is_none()) else {
            return;
        };
        let line = format!("{line}\n");
        let spool = self
            .streams
            .iter()
            .find(|stream| stream.stderr == file.stderr && Path::new(&file.path).starts_with(&self.folder));
        self.announcement = Some(match spool {
            Some(spool) => tokio::spawn(std::future::ready(spool.add(line.as_bytes()))),
            None => {
                spawn_blocking(move || account::append_as(file.owner.as_ref(), file.path.as_ref(), line.as_bytes()))
            }
        });
    }

    fn loss(&self) -> OutputLoss {
        let refused = self.streams.iter().find_map(|stream| stream.refusal.get()).map(|error| {
            let bytes: u64 = self.streams.iter().map(|stream| stream.marks.borrow().lost).sum();
            format!("the node's disk did not take {bytes} bytes of output: {error}")
        });
        OutputLoss {
            notices: refused.into_iter().chain(self.watch.as_ref().and_then(|watch| watch.notice())).collect(),
        }
    }

    /// Leaves word for readers of any output that has been lost. If the disk refuses that too, the next call tries again.
    pub fn record_loss(&mut self) {
        let loss = self.loss();
        if loss != self.recorded && record::overwrite(&self.folder.join(OUTPUT_LOSS), &loss).is_ok() {
            self.recorded = loss;
        }
    }

    /// Once no process is left: drains the pipes, and notes where this attempt's output ends.
    pub async fn finish(&mut self) {
        if let Some(written) = self.announcement.take() {
            let _ = timeout(FINISH_PATIENCE, written).await;
        }
        self.streams.iter().for_each(|stream| stream.close());
        let mut index = self.index.clone();
        let are_all_spools = index.files.len() == self.streams.len();
        let measure = move || {
            for file in &mut index.files {
                let opened = account::open_as(file.owner.as_ref(), Path::new(&file.path));
                file.end = opened.and_then(|opened| opened.metadata()).ok().map(|metadata| metadata.len());
            }
            index
        };
        if are_all_spools {
            self.index = measure();
        } else if let Ok(Ok(index)) = timeout(FINISH_PATIENCE, spawn_blocking(measure)).await {
            self.index = index;
        }
        if let Some(watch) = &self.watch {
            watch.conclude().await;
        }
        self.record_loss();
        // Without the ends, readers go to the end of each file and say that output may be missing.
        if self.recorded == self.loss() {
            let path = self.folder.join(OUTPUT_INDEX);
            let _ = record::save(&path, Survive::Crash, &self.index).or_else(|_| record::overwrite(&path, &self.index));
        }
    }
}
