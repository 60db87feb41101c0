//! What the log holds. Time and defaults are resolved before a command is logged.

mod blame;
mod ca_rotation;
mod fencing;
mod group_checks;
mod notifications;
mod people;
mod slices;

use std::sync::Arc;

pub use rackem_text::array::Array;
use rackem_topology::Topologies;

pub use self::blame::{Acquit, BackOff, Detain, Divert, Excuse, Recheck};
pub use self::ca_rotation::{AdvanceRotation, ConfirmCa, ProposeCa, RotateCa};
pub use self::fencing::{Appoint, Exempt, ExemptStep, Fence, Retire};
pub use self::group_checks::{
    BeginSearch, CheckNodes, Conclude, Conviction, EndTest, InquiryStep, Investigate, Pursue, ScoreRound, StartRound,
    TrayGroup,
};
pub use self::notifications::{MarkNotified, Remind};
pub use self::people::{SetUnixGroups, SetUserDisabled};
pub use self::slices::{
    AddSpares, AllocateSlice, ChangeSlice, ClaimForSlice, CommitSlice, EndGrowth, FoundPorts, MarkSliceStarted,
    ResizeGang, SettleSlice, SliceStep, StopSlice,
};
use crate::{
    AttemptId, Caller, ChannelId, Claim, Cluster, Config, Dependency, Digest, Failure, Host, Inventory, Invitation,
    JobId, JobSpec, Joiner, LaunchNumber, Liveness, Member, NodeName, Outcome, Phase, Record, RequestKey, Resources,
    RestartRules, Share, Span, Time, Trouble,
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Command {
    Found(Found),
    Call(Call),
    Register(Register),
    SetLiveness(SetLiveness),
    EndBackoff(EndBackoff),
    Allocate(Allocate),
    Commit(Commit),
    MarkStarted(MarkStarted),
    Stop(Stop),
    Release(Release),
    RecordUsage(RecordUsage),
    Settle(Settle),
    RaiseLevel(RaiseLevel),
    Restore(Restore),
    Adopt(Adopt),
    Dismiss(Dismiss),
    Reorder(Reorder),
    Reserve(Reserve),
    Preempt(Preempt),
    Diagnose(Diagnose),
    SetPhase(SetPhase),
    Keep(Keep),
    Flag(Flag),
    RecordTraining(RecordTraining),
    Wake(Wake),
    Archive(Archive),
    Redraw(Redraw),
    Recertify(Recertify),
    ProposeCa(ProposeCa),
    AdvanceRotation(AdvanceRotation),
    ConfirmCa(ConfirmCa),
    SetUnixGroups(SetUnixGroups),
    Lead(Lead),
    Remind(Remind),
    MarkNotified(MarkNotified),
    Appoint(Appoint),
    Retire(Retire),
    Exempt(Exempt),
    Fence(Fence),
    Divert(Divert),
    BackOff(BackOff),
    Acquit(Acquit),
    Detain(Detain),
    Excuse(Excuse),
    Recheck(Recheck),
    Investigate(Investigate),
    Pursue(Pursue),
    EndTest(EndTest),
    SetRestartRules(RestartRules),
    ChangeSlice(ChangeSlice),
    ResizeGang(ResizeGang),
    AddSpares(AddSpares),
    EndGrowth(EndGrowth),
}

/// A cluster's first command.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Found {
    pub cluster: Cluster,
    pub config: Config,
    pub topologies: Topologies,
    pub operator: CreateToken,
}

/// Something that a person asked for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Call {
    pub caller: Caller,
    pub request: Option<RequestKey>,
    pub action: Action,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Action {
    Submit(Submit),
    ControlJob(ControlJob),
    ControlNodes(ControlNodes),
    CheckNodes(CheckNodes),
    Configure(Config),
    CreateToken(CreateToken),
    RevokeToken(RevokeToken),
    ApplyTopologies(Topologies),
    Book(Book),
    Unbook(Unbook),
    SetShares(SetShares),
    /// For each of the array's tasks to which the action applies.
    ControlArray(ControlJob),
    Update(Update),
    RevokeTokens(RevokeTokens),
    SetUserDisabled(SetUserDisabled),
    Enrol(Enrol),
    RevokeCertificates(RevokeCertificates),
    RotateCa(RotateCa),
    Vouch(Vouch),
    OidcLogin(OidcLogin),
    Note(Note),
    BindToken(BindToken),
}

/// Changes nothing. It puts in the log, for the audit trail, what a person does outside the state.
/// Its words are opaque, so a new kind needs no feature level.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Note {
    pub action: String,
    pub target: String,
    pub job: Option<JobId>,
    pub detail: String,
    /// Otherwise it is about to be done.
    pub done: bool,
}

/// Changes all of these budgets' shares, or none.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SetShares {
    pub shares: Vec<NewShare>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NewShare {
    pub account: String,
    pub share: Share,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Book {
    pub nodes: Vec<NodeName>,
    /// `None` is the time of the log entry.
    pub start: Option<Time>,
    pub duration: Span,
    pub account: Option<String>,
    pub reason: String,
    pub name: Option<String>,
    pub users: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Unbook {
    pub id: u64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Submit {
    pub spec: Arc<JobSpec>,
    /// The bytes whose hash the spec holds.
    pub environment: Arc<[u8]>,
    pub held: bool,
    /// Makes a job for each index.
    pub array: Option<Array>,
    pub dependency: NewDependency,
    /// For `aftercorr`: one for each of the array's tasks, in place of `dependency`.
    pub task_dependencies: Vec<NewDependency>,
}

/// A dependency, less what its writer found decided. Only the writer can look in the history.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NewDependency {
    pub dependency: Option<Dependency>,
    /// The [`crate::State::sequence`] at which it looked.
    pub as_of: u64,
}

/// What is `None` stays as it is.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Update {
    pub job: JobId,
    /// If `job` is an array's id: each of its tasks that can take the change.
    pub whole_array: bool,
    pub name: Option<String>,
    pub comment: Option<String>,
    pub priority: Option<i32>,
    /// Zero is none.
    pub time_limit: Option<Span>,
    pub min_runtime: Option<Span>,
    pub partition: Option<String>,
    pub account: Option<String>,
    pub nodelist: Option<Vec<NodeName>>,
    pub exclude: Option<Vec<NodeName>>,
    pub dependency: Option<NewDependency>,
    pub begin: Option<Time>,
    /// Always for the whole array. Zero is none.
    pub throttle: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ControlJob {
    pub job: JobId,
    pub action: JobAction,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JobAction {
    Cancel,
    Hold,
    Release,
    Requeue,
    RequeueHeld,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ControlNodes {
    pub nodes: Vec<NodeName>,
    pub action: NodeAction,
    pub reason: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeAction {
    Drain,
    DrainNow,
    Resume,
    ConfirmDead,
    /// A drain, and a reboot once the node is empty.
    Reboot,
    /// The reboot also ends an earlier drain.
    RebootAndResume,
    /// Forgets a node that has no work, and revokes its certificate.
    Remove,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CreateToken {
    pub hash: Digest,
    pub caller: Caller,
    /// A join token must have one.
    pub lifetime: Option<Span>,
    pub invitation: Option<Invitation>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RevokeToken {
    pub hash: Digest,
}

/// Keeps a controller's join token to one name and, once it is used, to one store.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BindToken {
    pub hash: Digest,
    pub joiner: Joiner,
}

/// All of one user's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RevokeTokens {
    pub user: String,
}

/// Gives a name to a key, on the strength of a join token.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Enrol {
    pub token: Digest,
    pub host: Host,
    pub key: Digest,
    pub expires_at: Time,
}

/// A host's certificate has been renewed, or shown for the first time.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Recertify {
    pub host: Host,
    pub key: Digest,
    pub expires_at: Time,
}

/// Also revokes the tokens that these hosts vouched for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RevokeCertificates {
    pub hosts: Vec<Host>,
}

/// Makes a token for the caller, on the word of the login host with this name and key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Vouch {
    pub host: NodeName,
    pub key: Digest,
    pub hash: Digest,
    pub lifetime: Span,
}

/// Makes a token for the caller, whose ID token the leader has verified.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OidcLogin {
    pub hash: Digest,
    pub lifetime: Span,
    /// The provider's name for the account, for the audit trail.
    pub subject: String,
}

/// A node is new, has rebooted, or has something new to say about itself. It is alive.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Register {
    pub node: NodeName,
    pub boot_id: String,
    pub inventory: Arc<Inventory>,
    pub fault: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SetLiveness {
    pub node: NodeName,
    pub liveness: Liveness,
    /// For a node that is down: these go into the failures that it causes.
    pub last_lines: Vec<LastLines>,
}

/// What a launch last wrote on a node, as far as the leader has heard.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LastLines {
    pub attempt: AttemptId,
    pub launch: LaunchNumber,
    pub text: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EndBackoff {
    pub node: NodeName,
}

/// Gives a gang all of its resources and channels, or none.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Allocate {
    pub attempt: AttemptId,
    /// Role after role, without those that ride.
    pub members: Arc<Vec<Member>>,
    /// Their channels are 0.
    pub spares: Arc<Vec<Member>>,
}

/// Every node has prepared: user code may start.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Commit {
    pub attempt: AttemptId,
    pub master_port: u32,
    /// For a job with roles or slices.
    pub ports: Vec<FoundPorts>,
}

/// Every node has started its tasks.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MarkStarted {
    pub attempt: AttemptId,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stop {
    pub attempt: AttemptId,
    pub outcome: Outcome,
    pub failure: Option<Failure>,
    /// Nodes to back off from. An outcome of `Aborted` with none backs off the job instead. If the job is running, that is
    /// for a slice that cannot start, and the attempt ends as `Requeued`.
    pub blamed: Vec<NodeName>,
}

/// These nodes have no process of a stopped attempt left.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Release {
    pub attempt: AttemptId,
    pub nodes: Vec<Freed>,
    /// The first among them that the stop did not cause.
    pub failure: Option<Failure>,
    /// The first nonzero status among them, whatever its cause.
    pub exit_code: Option<u32>,
    /// See [`crate::Attempt::steps`].
    pub steps: Option<Arc<[u8]>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Freed {
    pub node: NodeName,
    /// The log index that the node had acted on when it looked.
    pub acted_on: u64,
    pub succeeded: bool,
    pub launch: LaunchNumber,
}

/// What an attempt has used on these nodes, as last heard. It must precede the command that ends their holds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RecordUsage {
    pub attempt: AttemptId,
    pub nodes: Vec<crate::NodeUsage>,
    /// Replaces [`crate::AttemptUsage::steps`].
    pub steps: Option<Arc<[u8]>>,
}

/// Ends a stopping attempt without its stragglers, which keep their holds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Settle {
    pub attempt: AttemptId,
}

/// Every controller supports this feature level.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RaiseLevel {
    pub level: u32,
}

/// The state is a backup's, and anything may have happened since it was taken.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Restore {
    pub epoch: u64,
    /// Ids up to this one may have been given out.
    pub last_job: JobId,
    /// Each job may have had this many more attempts.
    pub skipped_attempts: u32,
}

/// All that a node runs, in its first report after a restore.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Adopt {
    pub node: NodeName,
    pub boot_id: String,
    pub attempts: Vec<Survivor>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Survivor {
    pub attempt: AttemptId,
    pub resources: Resources,
    pub channel: ChannelId,
    /// It was stopped, or its node failed it.
    pub interrupted: bool,
    /// Its permit has lapsed, so a leader may have replaced it since the backup.
    pub frozen: bool,
    pub launch: LaunchNumber,
}

/// Tells these nodes to stop an adopted attempt.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Dismiss {
    pub attempt: AttemptId,
    pub nodes: Vec<NodeName>,
}

/// These queued jobs of one user take, in this order, the places in the queue that they have between them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reorder {
    pub jobs: Vec<JobId>,
}

/// Gives a waiting job a reservation, moves it, or with `None` takes away whatever claim it has.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reserve {
    pub attempt: AttemptId,
    pub claim: Option<Claim>,
    /// Only a job's first promise is kept.
    pub promised: Option<Time>,
}

/// Stops attempts whose leases have ended, and gives the claimant a firm claim on the nodes; both or neither.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Preempt {
    /// `None` if the place is needed for debug jobs, a booking or a repair.
    pub claimant: Option<AttemptId>,
    /// In rank order.
    pub nodes: Arc<Vec<NodeName>>,
    pub victims: Vec<AttemptId>,
    /// Who or what needs the place, as the victims are told.
    pub by: String,
}

/// All that the node's checks find now. A fatal trouble stops its attempts and begins a repair.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Diagnose {
    pub node: NodeName,
    pub troubles: Vec<Trouble>,
}

/// Begins a node's repair or takes it a step further.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SetPhase {
    pub node: NodeName,
    /// `None` returns the node to service.
    pub phase: Option<Phase>,
    pub note: String,
}

/// Adds replacements to the nodes that a job keeps. With none, it lets go of them all.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Keep {
    /// The one that it keeps them for.
    pub attempt: AttemptId,
    pub nodes: Vec<NodeName>,
}

/// Says why a running attempt is stalled, or with `None` that it no longer is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Flag {
    pub attempt: AttemptId,
    pub reason: Option<String>,
}

/// Replaces what is known of an attempt's training.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RecordTraining {
    pub attempt: AttemptId,
    pub training: Arc<crate::Training>,
}

/// Queues a job whose `not_before` has come.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Wake {
    pub job: JobId,
}

/// Changes discovery's records.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Archive {
    pub put: Vec<Record>,
    pub remove: Vec<String>,
}

/// Gives nodes the blocks and switches that discovery has found. Running jobs stay as they are.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Redraw {
    pub discovered: Topologies,
}

/// Changes nothing. It puts in the log, for the events, that this controller has taken office.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Lead {
    pub controller: String,
}
