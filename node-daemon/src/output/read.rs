//! Reads attempts' output for the leader, and says what is missing from it.

use std::fs::{File, Metadata};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use rackem_disk::record;
use rackem_proto::api::{OutputChunk, OutputPosition};
use rackem_proto::node::{self as pb, output_part::Part};
use rustix::fs::{StatVfsMountFlags, statvfs};
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;

use super::{Disk, first_kept, tail};
use crate::host::Host;
use rackem_supervisor::Id;
use rackem_supervisor::folder::{OUTPUT_INDEX, OUTPUT_LOSS, OUTPUT_STALL_HOOK};
use rackem_supervisor::sandbox::account;

const CHUNK_BYTES: usize = 64 << 10;
/// A follower takes this much from one file before it turns to the next.
const TURN_BYTES: u64 = 1 << 20;
/// A read of this much from the node's own disk costs less than handing it to another thread.
const BRIEF_BYTES: u64 = 4 << 10;
const POLL_FASTEST: Duration = Duration::from_millis(10);
const POLL_SLOWEST: Duration = Duration::from_millis(250);

struct Source {
    file: Arc<File>,
    /// Its place in the index.
    slot: usize,
    /// The supervisor writes it, and not the task.
    is_spool: bool,
    /// Where the attempt's part begins.
    start: u64,
    position: OutputPosition,
}

struct Sink(mpsc::Sender<pb::OutputPart>);

impl Sink {
    async fn send(&self, part: Part) {
        // The caller drops this future if the leader stops listening.
        let _ = self.0.send(pb::OutputPart { part: Some(part) }).await;
    }

    async fn gap(&self, notice: impl Into<String>) {
        self.send(Part::Gap(notice.into())).await;
    }
}

pub async fn read(
    host: &Host,
    wanted: pb::OutputWanted,
    reports: watch::Receiver<Option<pb::Report>>,
    parts: mpsc::Sender<pb::OutputPart>,
) {
    let sink = Sink(parts);
    sink.send(Part::Ticket(wanted.ticket)).await;
    let folder = host.output().join(Id::from(wanted.id).to_string());
    if wanted.stall_hook {
        send_stall_hook(&host.name, &folder, &wanted, &sink).await;
    } else {
        send_all(&folder, &wanted, reports, &sink).await;
    }
    sink.send(Part::End(true)).await;
}

/// Under the node's name.
async fn send_stall_hook(node: &str, folder: &Path, wanted: &pb::OutputWanted, sink: &Sink) {
    let path = folder.join(OUTPUT_STALL_HOOK);
    let text = match on_disk(false, move || std::fs::read(path)).await {
        Ok(printed) => [format!("==> {node} <==\n").into_bytes(), printed].concat(),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return,
        Err(error) => return sink.gap(format!("cannot read what the stall hook printed: {error}")).await,
    };
    let mut position = OutputPosition { rank: wanted.rank(), ..Default::default() };
    position.offset = wanted.resume.first().map_or(0, |at| at.offset);
    for data in text.get(position.offset as usize..).unwrap_or_default().chunks(CHUNK_BYTES) {
        sink.send(Part::Chunk(OutputChunk { position: Some(position), data: data.into() })).await;
        position.offset += data.len() as u64;
    }
}

async fn send_all(
    folder: &Path,
    wanted: &pb::OutputWanted,
    mut reports: watch::Receiver<Option<pb::Report>>,
    sink: &Sink,
) {
    let progress = |report: &Option<pb::Report>| {
        let held = report.iter().flat_map(|report| &report.held).find(|held| held.id == wanted.id);
        held.and_then(|held| held.progress.clone()).filter(|progress| !progress.gone)
    };
    // The index is written as the tasks start. A restarted daemon also waits here until it has heard from the supervisor.
    let starting = |report: &Option<pb::Report>| progress(report).is_some_and(|progress| !progress.started);
    let patience = if wanted.follow { Duration::MAX } else { Duration::from_secs(1) };
    let has_started = tokio::time::timeout(patience, reports.wait_for(|report| !starting(report))).await.is_ok();
    let index = || record::load::<pb::OutputIndex>(&folder.join(OUTPUT_INDEX)).map(|index| index.files);
    let files = match index() {
        Ok(files) => files,
        Err(error) if error.is_not_found() && !has_started => return,
        Err(error) if error.is_not_found() => return sink.gap("the output has expired or been removed").await,
        Err(error) => return sink.gap(format!("cannot read the output's index: {error}")).await,
    };
    let mut sources = Vec::new();
    for (slot, file) in files.into_iter().enumerate() {
        match open(slot, file, folder, wanted).await {
            Ok(source) => sources.extend(source),
            Err(gap) => sink.gap(gap).await,
        }
    }

    // A reader that resumes must not take a new tail of a file of which it has had nothing yet.
    for source in sources.iter().filter(|_| wanted.tail_lines.is_some()) {
        sink.send(Part::Chunk(OutputChunk { position: Some(source.position), data: Vec::new() })).await;
    }

    let (mut pause, mut told) = (POLL_FASTEST, Vec::new());
    loop {
        // Asked before reading, so that the last round sees all that was written.
        let is_over = progress(&reports.borrow_and_update()).is_none();
        let last_round = is_over || !wanted.follow;
        let files = if last_round { index().unwrap_or_default() } else { Vec::new() };
        let recorded_end = |source: &Source| files.get(source.slot).and_then(|file| file.end);
        let mut moved = false;
        for source in &mut sources {
            let before = source.position.offset;
            let extent = match (recorded_end(source), wanted.shared_end.filter(|_| !source.is_spool)) {
                (Some(end), Some(shared)) => Extent::Shared(end, shared),
                (Some(end), None) => Extent::To(end),
                (None, _) if last_round => Extent::All,
                (None, _) => Extent::Turn,
            };
            if let Err(error) = source.send(extent, sink).await {
                return sink.gap(format!("cannot read the output of rank {}: {error}", source.position.rank)).await;
            }
            moved |= source.position.offset > before;
        }
        // A count that grows is told at its start and at its end.
        if told.is_empty() || last_round {
            let loss = record::load::<pb::OutputLoss>(&folder.join(OUTPUT_LOSS)).unwrap_or_default();
            for notice in loss.notices.iter().filter(|notice| !told.contains(*notice)) {
                sink.gap(notice).await;
            }
            told = loss.notices;
        }
        if last_round {
            // Only a record shows that output is whole, since a disk that fails may take no word of it either.
            if is_over && sources.iter().any(|source| recorded_end(source).is_none()) {
                sink.gap("the node did not record where the output ends, so some may be missing").await;
            } else if !is_over && told.is_empty() && takes_no_writes(folder) {
                sink.gap("the node's disk is full or read-only, so output may be missing").await;
            }
            return;
        }
        pause = if moved { POLL_FASTEST } else { (pause * 2).min(POLL_SLOWEST) };
        let _ = tokio::time::timeout(pause, reports.changed()).await;
    }
}

/// Unless it `is_brief`, on another thread: a file that the user has named may be on a file system that hangs.
async fn on_disk<T: Send + 'static>(
    is_brief: bool,
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> std::io::Result<T> {
    if is_brief { work() } else { spawn_blocking(work).await? }
}

fn takes_no_writes(folder: &Path) -> bool {
    let found = statvfs(folder);
    found.as_ref().is_ok_and(|disk| disk.f_flag.contains(StatVfsMountFlags::RDONLY)) || Disk::new(found).free == 0
}

async fn open(
    slot: usize,
    file: pb::OutputFile,
    folder: &Path,
    wanted: &pb::OutputWanted,
) -> Result<Option<Source>, String> {
    let Some(&rank) = file.ranks.iter().find(|rank| wanted.rank.is_none_or(|asked| asked == **rank)) else {
        return Ok(None);
    };
    let resumed = wanted.resume.iter().find(|at| (at.rank, at.stderr) == (rank, file.stderr));
    let mut position = OutputPosition {
        rank,
        stderr: file.stderr,
        offset: resumed.map_or(file.start, |at| at.offset),
        launch: Default::default(),
        role: Default::default(),
    };
    // A reader is before the start only if it has been told that the attempt truncated the file.
    let start = if position.offset < file.start { 0 } else { file.start };
    let (path, end) = (file.path.clone(), file.end);
    let is_spool = Path::new(&path).starts_with(folder);
    let opened = on_disk(is_spool, move || account::open_as(file.owner.as_ref(), Path::new(&file.path))).await;
    let file = opened.map_err(|error| format!("cannot read {path}: {error}"))?;
    if wanted.tail_bytes > 0 {
        let metadata = file.metadata().map_err(|error| format!("cannot read {path}: {error}"))?;
        let length = metadata.len();
        let end = end.filter(|_| !wanted.shared_end.is_some_and(|shared| is_untouched_since(&metadata, shared)));
        position.offset = position.offset.max(length.min(end.unwrap_or(u64::MAX)).saturating_sub(wanted.tail_bytes));
    }
    let mut source = Source { file: Arc::new(file), slot, is_spool, start, position };
    if let Some(lines) = wanted.tail_lines.filter(|_| resumed.is_none()) {
        let skipped = source.skip_to_tail(lines, end, wanted.shared_end).await;
        skipped.map_err(|error| format!("cannot read {path}: {error}"))?;
    }
    Ok(Some(source))
}

/// How much of a file to send.
#[derive(Clone, Copy)]
enum Extent {
    Turn,
    /// As much as it has now.
    All,
    /// Up to where the attempt's part is known to end.
    To(u64),
    /// Up to where it ended when this node stopped, and on to the end if the rest is from the attempt's other nodes.
    Shared(u64, pb::SharedOutputEnd),
}

fn is_untouched_since(file: &Metadata, end: pb::SharedOutputEnd) -> bool {
    file.modified().is_ok_and(|at| at <= UNIX_EPOCH + Duration::from_millis(end.unix_ms))
}

impl Source {
    /// `end` is where the attempt's part is known to end.
    async fn skip_to_tail(
        &mut self,
        lines: u64,
        end: Option<u64>,
        shared: Option<pb::SharedOutputEnd>,
    ) -> std::io::Result<()> {
        let (file, start, is_spool) = (self.file.clone(), self.start, self.is_spool);
        let find = move || {
            let metadata = file.metadata()?;
            let end = end.filter(|_| !shared.is_some_and(|shared| is_untouched_since(&metadata, shared)));
            let end = metadata.len().min(end.unwrap_or(u64::MAX));
            // The attempt has truncated the file, and has gone on from the beginning.
            let start = if end < start { 0 } else { start };
            let kept = if is_spool { first_kept(&file, start, end).min(end) } else { start };
            let offset = tail::start(&file, kept..end, lines)?;
            // If the lines reach back to a hole, the reader is told of it.
            Ok((start, if offset == kept && lines > 0 { start } else { offset }))
        };
        (self.start, self.position.offset) = on_disk(false, find).await?;
        Ok(())
    }

    async fn send(&mut self, extent: Extent, sink: &Sink) -> std::io::Result<()> {
        let (file, rank) = (self.file.clone(), self.position.rank);
        let metadata = on_disk(self.is_spool, move || file.metadata()).await?;
        let length = metadata.len();
        let recorded = match extent {
            Extent::Turn | Extent::All => length,
            Extent::Shared(end, shared) if is_untouched_since(&metadata, shared) => end.max(length),
            Extent::To(end) | Extent::Shared(end, _) => end,
        };
        if length < self.position.offset || length < recorded || recorded < self.start {
            sink.gap(format!("the file with rank {rank}'s output has been truncated, so some is missing")).await;
        }
        // The attempt itself has truncated it, and has gone on from the beginning.
        if !self.is_spool && recorded <= length && (length < self.position.offset || recorded < self.start) {
            (self.start, self.position.offset) = (0, 0);
        }
        let (end, mut sent) = (recorded.min(length), 0);
        while self.position.offset < end && !(matches!(extent, Extent::Turn) && sent >= TURN_BYTES) {
            let (file, from, is_spool) = (self.file.clone(), self.position.offset, self.is_spool);
            let is_brief = is_spool && end - from <= BRIEF_BYTES;
            let (start, data) = on_disk(is_brief, move || read_chunk(&file, from, end, is_spool)).await?;
            if start > from {
                sink.gap(format!("{} bytes of rank {rank}'s output were over the node's limit", start - from)).await;
            }
            let position = Some(OutputPosition { offset: start, ..self.position });
            self.position.offset = start + data.len() as u64;
            sent += data.len() as u64;
            if data.is_empty() {
                break;
            }
            sink.send(Part::Chunk(OutputChunk { position, data })).await;
        }
        if matches!(extent, Extent::Shared(_, shared) if !shared.has_successor) && recorded < length {
            sink.gap("the file has been written to since, so the other nodes' last output may be missing").await;
        }
        Ok(())
    }
}

/// The first chunk that is left between these offsets, and where it starts.
fn read_chunk(file: &File, from: u64, end: u64, is_spool: bool) -> std::io::Result<(u64, Vec<u8>)> {
    let skip_hole = |from| if is_spool { first_kept(file, from, end).min(end) } else { from };
    let mut start = skip_hole(from);
    loop {
        let mut data = vec![0; (end - start).min(CHUNK_BYTES as u64) as usize];
        let length = file.read_at(&mut data, start)?;
        data.truncate(length);
        // If the hole has grown meanwhile, these are zeros.
        let kept = skip_hole(start);
        if kept == start {
            return Ok((start, data));
        }
        start = kept;
    }
}
