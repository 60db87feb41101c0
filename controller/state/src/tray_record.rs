//! What group checks and jobs have shown of one tray.

use serde::Serialize;

use crate::{InvestigationId, JobId, Liveness, Node, Phase, Time, Trouble, limits};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct TrayRecord {
    pub clearance: Clearance,
    /// It takes no work until that has ended.
    pub kept_for: Option<InvestigationId>,
    pub tested_at: Option<Time>,
    pub last_result: Option<TrayResult>,
    pub passed_at: Option<Time>,
    pub passes: u32,
    pub convictions: u32,
    /// One for each job, oldest first.
    pub crashes: Vec<CrashMark>,
}

/// Whether group checks let a tray take work. Only `Clear` does.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub enum Clearance {
    #[default]
    Clear,
    /// It is new or has been repaired, and waits for its test.
    Due,
    /// It has been found bad, and waits for its repair.
    Convicted,
    /// It has been repaired since, and only a pass lets it return.
    Probation,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum TrayResult {
    Passed,
    Bad,
    /// A failure that no tray explains repeats in its block.
    SuspectBlock,
    Untested,
}

/// A job has crashed or stalled on the tray, and nothing explains that.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct CrashMark {
    pub at: Time,
    pub job: JobId,
    pub user: String,
    /// The job failed here first, did not choose the tray, and no job has completed here since.
    pub in_row: bool,
}

impl Clearance {
    /// It has been found bad, and has not passed since.
    pub fn is_barred(self) -> bool {
        matches!(self, Clearance::Convicted | Clearance::Probation)
    }
}

impl TrayRecord {
    pub fn lets_work(&self) -> bool {
        self.clearance == Clearance::Clear && self.kept_for.is_none()
    }

    pub fn recent_crashes(&self, now: Time) -> impl Iterator<Item = &CrashMark> + Clone {
        self.crashes.iter().filter(move |crash| now.since(crash.at) < limits::CRASH_MEMORY)
    }
}

impl Trouble {
    /// The `check` of the one trouble that comes from the controllers, and not from the node.
    pub const CONVICTION: &str = "group checks";

    pub fn is_conviction(&self) -> bool {
        self.check == Trouble::CONVICTION
    }
}

impl Node {
    pub fn conviction(&self) -> Option<&Trouble> {
        self.troubles.iter().map(|found| &found.trouble).find(|trouble| trouble.is_conviction())
    }

    /// Whether a test could run on it once it is empty. A drain does not prevent that, and a repair in progress does.
    pub fn is_testable(&self) -> bool {
        let is_left_alone =
            self.repair.as_ref().is_none_or(|repair| matches!(repair.phase, Phase::NeedsPerson | Phase::Quarantined));
        let is_sound = self.fault.is_none() && self.inventory.cut_off.is_none() && self.reboot.is_none();
        let is_known = self.liveness == Liveness::Alive && !self.unreported && !self.revoked;
        is_known && is_sound && is_left_alone && !self.inventory.gpus.is_empty()
    }
}
