//! The replicated state, and the commands that change it.
//!
//! [`State::apply`] is the only way that state changes. It is deterministic and total: it reads no
//! clock and no file, computes on integers, and answers a bad command with a [`Refusal`], never a
//! panic, because a panic would repeat on every replica at every start. It holds no policy: it
//! checks the planner's decisions against the state that they meet.
//!
//! Cloning a [`State`] costs a few pointer copies, so readers and snapshots never hold up the log.

mod access;
mod apply;
mod attempt;
pub mod bench;
mod booking;
mod burn_in;
mod ca_rotation;
mod caps;
mod certificates;
mod channels;
mod claim;
mod closures;
pub mod command;
mod condition_lists;
mod config;
mod constraints;
mod delta;
mod discovery;
mod eligibility;
mod evidence;
mod gates;
mod goodput;
mod health;
mod holdings;
mod ids;
mod investigation;
mod job;
mod ledger;
mod levels;
pub mod limits;
mod node;
mod notifications;
mod outages;
mod panel;
mod parts;
mod people;
mod priority;
mod requests;
mod resources;
mod restarts;
mod roles;
mod shape;
mod slices;
mod spec;
mod state;
mod step;
mod training;
mod tray_record;
mod usage;
mod waits;
mod work;

pub use access::{Caller, Invitation, Joiner, Role, Token};
pub use apply::{Applied, Effect, Observer, Reach, Refusal, RefusalKind, Reply};
pub use attempt::{Attempt, Failure, Member, Outcome, Ports, Stall, Stopped, gpus_of};
pub use booking::{Booking, booked_for};
pub use ca_rotation::{CaRotation, CaStage, RotationPhase};
pub use caps::{Cap, CapTally, GpuCap};
pub use certificates::{Certificate, Host, HostKind};
pub use channels::ChannelUse;
pub use claim::Claim;
pub use closures::Closure;
pub use command::Command;
pub use condition_lists::{ConditionList, ListId};
pub use config::GroupCheck;
pub use config::{
    Access, Allowance, Branch, Budget, Condition, Config, ConfigChange, Fraction, Health, Limits, Partition, Policy,
    Range, Rule, RuleAction, Share, UserLimits, lineage,
};
pub use config::{CapScope, TimeRange};
pub use delta::Delta;
pub use discovery::Record;
pub use evidence::{Casualty, FalseStarts};
pub use gates::{After, ArrayTask, Dependency, Fate, Prerequisite, Target, Unmet};
pub use goodput::{AttemptSplit, ForgottenAttempts, Goodput, TimeSplit};
pub use health::{Diagnosis, PastRepair, Phase, Repair, Trouble};
pub use holdings::Holding;
pub use ids::{AttemptId, ChannelId, Digest, Domain, JobId, LaunchId, LaunchNumber, Time};
pub use investigation::{
    Figure, FigureBaseline, Finding, GroupTest, Investigation, InvestigationId, Round, Search, TestResult, Trigger,
};
pub use job::{CONTROLLER, DEPENDENCY, Ended, Job, JobState, QueuePlace, RESTORE};
pub use ledger::{Ledger, Meters, Slot, Supply, Usage};
pub use levels::{FEATURE_LEVEL, LOWEST_FEATURE_LEVEL};
pub use node::{Backoff, Fabric, Gpu, Hold, ImexSeat, Inventory, Liveness, Node, Reboot, Since};
pub use notifications::{
    Mailbox, Notification, Notify, NotifyRecord, Occasion, Occasions, REMINDERS, TaskEndings, check_mail_addresses,
};
pub use outages::{Outage, RemovedNode};
pub use panel::{Exemption, Panel, Seat};
pub use parts::{Header, Part, Skip};
pub use people::{DISABLING, DisabledUser, UnixGroup};
pub use rackem_text::Span;
pub use rackem_text::features::Constraint;
pub use rackem_text::statuses::ExitStatuses;
pub use rackem_topology::{BlockName, NodeName};
pub use requests::{Request, RequestKey};
pub use resources::{Ask, GpuSet, Need, Resources};
pub use restarts::{RestartRules, Retry, Strikes};
pub use roles::{
    JobRole, Place, Recovery, Resize, Restart, Ride, RoleGroup, RoleId, RoleShapes, RoleSpec, variable_name,
};
pub use shape::Shape;
pub use slices::{PastLaunch, Size, Slice, SliceOutage, SliceState, Slices};
pub use spec::{JobSpec, Warning, is_within_account};
pub use state::{Cluster, State};
pub use step::{Container, Kind, OpenMode, Step};
pub use training::{Loss, LossCause, Milestone, Training};
pub use tray_record::{Clearance, CrashMark, TrayRecord, TrayResult};
pub use usage::{AttemptUsage, NodeUsage, ResourceUsage};

/// For fields added after the first feature level, which the state hash skips while they are unused.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
