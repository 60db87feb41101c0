//! Past events that count against the node until a repair or a reboot: Xids, and failed prologs and epilogs.

use std::path::PathBuf;

use rackem_disk::{Survive, record};
use rackem_proto::node as pb;

use super::board::{Finding, Verdict};
use super::kernel_log::KernelLog;
use super::xid;
use crate::settings::Settings;

pub struct Latches {
    pub now: pb::Latched,
    /// The last one read, until it is taken. It is not held against the node.
    pub contained_error: Option<String>,
    /// The cursor alone is not worth a write: reading those lines again changes nothing.
    saved: pb::Latched,
    file: PathBuf,
    log: KernelLog,
}

impl Latches {
    /// Without a readable file it starts from the beginning of the log.
    pub fn load(file: PathBuf) -> Latches {
        let now: pb::Latched = record::load(&file).unwrap_or_default();
        Latches { saved: now.clone(), now, contained_error: None, file, log: KernelLog::default() }
    }

    pub fn read_log(&mut self, settings: &Settings) -> std::io::Result<()> {
        let pb::Latched { cursor, xids, .. } = &mut self.now;
        let note = |line: &str| {
            xid::note(xids, line, &settings.xids);
            self.contained_error = xid::contained_error(line).or(self.contained_error.take());
        };
        self.log.read(&settings.paths.kernel_log, cursor.get_or_insert_default(), note)
    }

    pub fn forgive(&mut self) {
        self.now = pb::Latched { cursor: self.now.cursor, ..Default::default() };
        self.save();
    }

    pub fn save_changes(&mut self) {
        self.saved.cursor = self.now.cursor;
        if self.saved != self.now {
            self.save();
        }
    }

    fn save(&mut self) {
        self.saved = self.now.clone();
        if let Err(error) = record::save(&self.file, Survive::Crash, &self.now) {
            tracing::error!(%error, "cannot record the node's past troubles");
        }
    }

    pub fn findings(&self, settings: &Settings) -> Vec<Finding> {
        let pb::Latched { xids, prolog_failures, prolog_failure, epilog_failure, .. } = &self.now;
        let mut findings = xid::findings(xids, &settings.xids);
        if *prolog_failures >= settings.health.prolog_failures {
            // Not a fault, or no prolog could ever pass to clear it. The leader backs off from the node.
            findings.push(Verdict::Warning.of("prolog", format_args!("the prolog keeps failing: {prolog_failure}")));
        }
        findings.extend(epilog_failure.iter().map(|failure| Verdict::Unfit.of("epilog", failure)));
        findings
    }
}
