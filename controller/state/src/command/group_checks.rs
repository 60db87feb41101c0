//! The commands of investigations.

use crate::{Figure, Finding, InvestigationId, JobId, NodeName, TestResult, Trigger};

/// An operator asks for the group checks on these nodes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CheckNodes {
    pub nodes: Vec<NodeName>,
}

/// Opens an investigation.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Investigate {
    pub trigger: Trigger,
    pub trays: Vec<NodeName>,
    /// One whose attempt has crashed and is stopping. It stays so until the investigation has ended.
    pub job: Option<JobId>,
}

/// Takes an investigation a step further.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pursue {
    pub investigation: InvestigationId,
    /// How many it has had before this one.
    pub steps: u32,
    pub step: InquiryStep,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum InquiryStep {
    Begin(BeginSearch),
    Start(StartRound),
    Score(ScoreRound),
    Find(Finding),
    Conclude(Conclude),
}

/// The investigation keeps these trays and those that it has found bad, and lets go of all others.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BeginSearch {
    pub check: String,
    pub suspects: Vec<NodeName>,
}

/// Starts a gang on each group. One whose trays are not free is untested.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StartRound {
    pub groups: Vec<TrayGroup>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TrayGroup {
    pub trays: Vec<NodeName>,
}

/// The tests at these places of the last round had too low a figure. The others' figures are remembered.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ScoreRound {
    pub slow: Vec<u32>,
}

/// Ends the investigation, and lets its job go on. A convicted tray that is out at once excuses the job's crash.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Conclude {
    pub convictions: Vec<Conviction>,
    /// Its tests are stopped, and only the convictions change a tray's record.
    pub is_abandoned: bool,
}

/// Gives the node a warning, which only a repair or a resume ends.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Conviction {
    pub node: NodeName,
    pub message: String,
    /// It takes no new work even before its turn to drain.
    pub at_once: bool,
}

/// Records a test's result, and stops its gang.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EndTest {
    pub gang: JobId,
    pub result: TestResult,
    pub figure: Option<Figure>,
    pub note: String,
}
