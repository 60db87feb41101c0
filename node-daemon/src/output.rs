//! Reads attempts' output for the leader, and removes it when it is old.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rackem_disk::record;
use rackem_proto::api::{OutputChunk, OutputPosition};
use rackem_proto::node::{self as pb, output_part::Part};
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;

use crate::daemon::Host;
use crate::folder::{self, OUTPUT_INDEX};
use crate::reconciler::Id;
use crate::sandbox::account;

const CHUNK_BYTES: usize = 64 << 10;
/// A follower takes this much from one file before it turns to the next.
const TURN_BYTES: u64 = 1 << 20;
const POLL_FASTEST: Duration = Duration::from_millis(10);
const POLL_SLOWEST: Duration = Duration::from_millis(250);

struct Source {
    file: Arc<File>,
    /// Its place in the index.
    slot: usize,
    position: OutputPosition,
}

struct Sink(mpsc::Sender<pb::OutputPart>);

impl Sink {
    async fn send(&self, part: Part) {
        // The caller drops this future if the leader stops listening.
        let _ = self.0.send(pb::OutputPart { part: Some(part) }).await;
    }
}

pub async fn read(
    host: &Host,
    wanted: pb::OutputWanted,
    mut reports: watch::Receiver<Option<pb::Report>>,
    parts: mpsc::Sender<pb::OutputPart>,
) {
    let sink = Sink(parts);
    sink.send(Part::Ticket(wanted.ticket)).await;
    let progress = |report: &Option<pb::Report>| {
        let held = report.iter().flat_map(|report| &report.held).find(|held| held.id == wanted.id);
        held.and_then(|held| held.progress.clone()).filter(|progress| !progress.gone)
    };
    // The index is written as the tasks start. A restarted daemon also waits here until it has heard from the supervisor.
    let starting = |report: &Option<pb::Report>| progress(report).is_some_and(|progress| !progress.started);
    let patience = if wanted.follow { Duration::MAX } else { Duration::from_secs(1) };
    if tokio::time::timeout(patience, reports.wait_for(|report| !starting(report))).await.map(drop).is_err() {
        return sink.send(Part::End(true)).await;
    }
    let path = host.output().join(Id::from(wanted.id).to_string()).join(OUTPUT_INDEX);
    let index = || record::load::<pb::OutputIndex>(&path).map(|index| index.files);
    let mut sources = Vec::new();
    match index() {
        Ok(files) => {
            for (slot, file) in files.into_iter().enumerate() {
                match open(slot, file, &wanted).await {
                    Ok(source) => sources.extend(source),
                    Err(gap) => sink.send(Part::Gap(gap)).await,
                }
            }
        }
        Err(error) if error.is_not_found() => {
            sink.send(Part::Gap("the output has expired or been removed".into())).await
        }
        Err(error) => sink.send(Part::Gap(format!("cannot read the output's index: {error}"))).await,
    }

    let mut pause = POLL_FASTEST;
    loop {
        // Asked before reading, so that the last round sees all that was written.
        let last_round = !wanted.follow || progress(&reports.borrow_and_update()).is_none();
        let ends = if last_round { index().unwrap_or_default() } else { Vec::new() };
        let mut moved = false;
        for source in &mut sources {
            let before = source.position.offset;
            let end =
                if last_round { ends.get(source.slot).and_then(|file| file.end) } else { Some(before + TURN_BYTES) };
            if let Err(error) = source.send(end, &sink).await {
                sink.send(Part::Gap(format!("cannot read the output of rank {}: {error}", source.position.rank))).await;
                return sink.send(Part::End(true)).await;
            }
            moved |= source.position.offset > before;
        }
        if last_round {
            return sink.send(Part::End(true)).await;
        }
        pause = if moved { POLL_FASTEST } else { (pause * 2).min(POLL_SLOWEST) };
        let _ = tokio::time::timeout(pause, reports.changed()).await;
    }
}

async fn open(slot: usize, file: pb::OutputFile, wanted: &pb::OutputWanted) -> Result<Option<Source>, String> {
    let Some(&rank) = file.ranks.iter().find(|rank| wanted.rank.is_none_or(|asked| asked == **rank)) else {
        return Ok(None);
    };
    let resumed = wanted.resume.iter().find(|at| (at.rank, at.stderr) == (rank, file.stderr));
    let mut position =
        OutputPosition { rank, stderr: file.stderr, offset: resumed.map_or(0, |at| at.offset).max(file.start) };
    let (path, end) = (file.path.clone(), file.end);
    let opened = spawn_blocking(move || account::open_as(file.owner.as_ref(), Path::new(&file.path))).await;
    let file =
        opened.unwrap_or_else(|error| Err(error.into())).map_err(|error| format!("cannot read {path}: {error}"))?;
    if wanted.tail_bytes > 0 {
        let length = file.metadata().map_err(|error| format!("cannot read {path}: {error}"))?.len();
        position.offset = position.offset.max(length.min(end.unwrap_or(u64::MAX)).saturating_sub(wanted.tail_bytes));
    }
    Ok(Some(Source { file: Arc::new(file), slot, position }))
}

impl Source {
    /// Sends up to `end`, or up to where the file ends now.
    async fn send(&mut self, mut end: Option<u64>, sink: &Sink) -> std::io::Result<()> {
        loop {
            let (file, from) = (self.file.clone(), self.position.offset);
            let read = move || {
                let limit = file.metadata()?.len().min(end.unwrap_or(u64::MAX));
                // Past the limit on output, the supervisor has punched out the oldest.
                let start = rustix::fs::seek(&file, rustix::fs::SeekFrom::Data(from)).unwrap_or(from);
                let mut data = vec![0; limit.saturating_sub(start).min(CHUNK_BYTES as u64) as usize];
                let length = file.read_at(&mut data, start)?;
                data.truncate(length);
                std::io::Result::Ok((start, limit, data))
            };
            let (start, limit, data) = spawn_blocking(read).await??;
            end = Some(limit);
            if start > from {
                let gap = format!(
                    "{} bytes of rank {}'s output were over the node's limit",
                    start - from,
                    self.position.rank
                );
                sink.send(Part::Gap(gap)).await;
            }
            let position = Some(OutputPosition { offset: start, ..self.position });
            self.position.offset = start + data.len() as u64;
            if data.is_empty() {
                return Ok(());
            }
            sink.send(Part::Chunk(OutputChunk { position, data })).await;
        }
    }
}

/// Removes output once its attempt has been over for the node's `output_retention`.
pub async fn expire(host: Arc<Host>) {
    let retention = Duration::from(host.settings.output_retention);
    loop {
        let host = host.clone();
        let sweep = move || {
            for (id, path) in folder::attempts_in(&host.output()) {
                // The index is replaced as the attempt ends, which touches the folder.
                let age =
                    path.metadata().and_then(|metadata| metadata.modified()).ok().and_then(|time| time.elapsed().ok());
                if age > Some(retention)
                    && !host.attempt(id).0.exists()
                    && let Err(error) = std::fs::remove_dir_all(&path)
                {
                    tracing::warn!(path = %path.display(), %error, "cannot remove old output");
                }
            }
        };
        let _ = spawn_blocking(sweep).await;
        tokio::time::sleep(retention.clamp(Duration::from_secs(1), Duration::from_secs(3_600))).await;
    }
}
