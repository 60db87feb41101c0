//! Hears of the steps and checkpoints of the tasks' training, from their progress file or else from their output.
//!
//! Tasks only append to a file in memory, so they wait for neither the daemon nor the controllers.

mod lines;
mod output;
mod summary;
mod tail;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use rackem_proto::node as pb;

use self::lines::Said;
use self::output::Follower;
use self::summary::Summary;
use self::tail::Tail;
use crate::output::{HOLE_BYTES, punch};
use crate::uptime_ms;

/// Beside the heartbeat files.
const FILE: &str = "progress";
/// The file is read at most this often, and only this much of its end.
const LOOK_INTERVAL_MS: u64 = 250;
const LOOK_BYTES: u64 = 64 << 10;
/// The leader is told at most this often.
const TELL_INTERVAL_MS: u64 = 2_000;
/// A gang's nodes all say much the same. All but the first and the last tell less often, by this much for each node.
const TELL_SPACING_MS: u64 = 100;

/// `RACKEM_PROGRESS_FILE`.
pub fn path(plan: &pb::Plan) -> Option<PathBuf> {
    Some(Path::new(plan.heartbeat_folder.as_ref()?).join(FILE))
}

pub struct Watch {
    file: File,
    tail: Tail,
    /// What lies before this has been freed.
    punched: u64,
    /// Until the tasks use the file.
    output: Option<Follower>,
    summary: Summary,
    looked_ms: u64,
    told_ms: Option<u64>,
    tell_interval_ms: u64,
}

impl Watch {
    /// Before the tasks start, in a gang of this many nodes.
    pub fn start(plan: &pb::Plan, nodes: usize, output: &[pb::OutputFile]) -> Option<Watch> {
        let launch = plan.launch.as_ref()?;
        let is_at_an_end = launch.node_rank == 0 || launch.node_rank as usize + 1 == nodes;
        let spacing_ms = if is_at_an_end { 0 } else { TELL_SPACING_MS * nodes as u64 };
        Some(Watch {
            file: File::options().read(true).write(true).open(path(plan)?).ok()?,
            tail: Tail::new(0),
            punched: 0,
            output: Follower::start(launch, output),
            summary: Summary::default(),
            looked_ms: uptime_ms(),
            told_ms: None,
            tell_interval_ms: spacing_ms.max(TELL_INTERVAL_MS),
        })
    }

    /// Brings `told` up to date if that is due, or if the leader is to be told of something else anyway.
    pub fn update(&mut self, told: &mut Vec<pb::StepReport>, has_other_news: bool) {
        let now = uptime_ms();
        if has_other_news || now >= self.looked_ms + LOOK_INTERVAL_MS {
            self.look(now);
        }
        if has_other_news || self.told_ms.is_none_or(|last| now >= last + self.tell_interval_ms) {
            let reports = self.summary.reports();
            if reports != *told {
                (*told, self.told_ms) = (reports, Some(now));
            }
        }
    }

    /// Once no task is left. Their last lines may tell of a checkpoint.
    pub async fn read_last_output(&mut self) {
        if let Some(output) = &mut self.output {
            output.finish().await;
        }
    }

    fn look(&mut self, now: u64) {
        let earliest = std::mem::replace(&mut self.looked_ms, now);
        let said = self.read_file().unwrap_or_default();
        if !said.is_empty() {
            if self.output.take().is_some() {
                self.summary = Summary::default();
            }
            // The wall clock can jump, so it only says where between two looks the write was.
            let age = self.file.metadata().and_then(|file| file.modified()).ok().and_then(|at| at.elapsed().ok());
            let at_ms = now.saturating_sub(age.unwrap_or_default().as_millis() as u64).max(earliest);
            said.into_iter().for_each(|said| self.summary.note(said, at_ms));
        }
        while let Some((said, at_ms)) = self.output.as_mut().and_then(Follower::take) {
            self.summary.note(said, at_ms);
        }
    }

    fn read_file(&mut self) -> io::Result<Vec<Said>> {
        let said = lines::of_progress_file(&self.tail.read(&self.file, LOOK_BYTES)?);
        // The file counts towards the job's memory.
        let read = self.tail.offset() / HOLE_BYTES * HOLE_BYTES;
        if std::mem::replace(&mut self.punched, read) < read {
            let _ = punch(&self.file, read);
        }
        Ok(said)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_flood_of_steps_leaves_the_file_and_the_report_small() {
        let folder = tempfile::tempdir().unwrap();
        let heartbeat_folder = Some(folder.path().display().to_string());
        let plan = pb::Plan { launch: Some(pb::Launch::default()), heartbeat_folder, ..Default::default() };
        let mut file = File::create(path(&plan).unwrap()).unwrap();
        let (mut watch, mut told) = (Watch::start(&plan, 1, &[]).unwrap(), Vec::new());
        writeln!(file, "7 checkpoint").unwrap();
        watch.update(&mut told, true);
        file.write_all(String::from_iter((8..=500_000).map(|step| format!("{step}\n"))).as_bytes()).unwrap();
        watch.update(&mut told, true);
        assert_eq!(Vec::from_iter(told.iter().map(|report| report.step)), [7, 7, 500_000]);
        assert!(file.metadata().unwrap().blocks() * 512 <= 2 * HOLE_BYTES);
    }
}
