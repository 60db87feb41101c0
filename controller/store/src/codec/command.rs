//! The stored form of commands.

use rackem_proto::store as pb;
use rackem_state::command::*;

use super::{Wire, enums, messages, oneof, wire};

enums! {
    JobAction { Cancel, Hold, Release, Requeue, RequeueHeld }
    NodeAction { Drain, DrainNow, Resume, ConfirmDead, Reboot, RebootAndResume, Remove }
    ExemptStep { Grant, Revoke, End }
}

messages! {
    Found { cluster, config, topologies, operator }
    Book { nodes, start, duration, account, reason, name, users }
    Unbook { id }
    Note { action, target, job, detail, done }
    Lead { controller }
    Submit { spec, environment, held, array, dependency, task_dependencies }
    Array { indexes, throttle }
    Update {
        job, whole_array, name, comment, priority, time_limit, min_runtime, partition, account, nodelist, exclude,
        dependency, begin, throttle
    }
    ControlJob { job, action }
    ControlNodes { nodes, action, reason }
    CreateToken { hash, caller, lifetime, invitation }
    BindToken { hash, joiner }
    RevokeTokens { user }
    SetUserDisabled { user, disabled }
    SetUnixGroups { groups }
    Enrol { token, host, key, expires_at }
    Recertify { host, key, expires_at }
    RevokeCertificates { hosts }
    RotateCa { wait }
    ProposeCa { generation, fingerprint }
    AdvanceRotation { from }
    ConfirmCa { host, generation }
    Vouch { host, key, hash, lifetime }
    OidcLogin { hash, lifetime, subject }
    RevokeToken { hash }
    Call { caller, request, action }
    Register { node, boot_id, inventory, fault }
    SetLiveness { node, liveness, last_lines }
    LastLines { attempt, launch, text }
    EndBackoff { node }
    Allocate { attempt, members, spares }
    Commit { attempt, master_port, ports }
    MarkStarted { attempt }
    Stop { attempt, outcome, failure, blamed }
    Freed { node, acted_on, succeeded, launch }
    Release { attempt, nodes, failure, exit_code, steps }
    RecordUsage { attempt, nodes, steps }
    Settle { attempt }
    RaiseLevel { level }
    Restore { epoch, last_job, skipped_attempts }
    Survivor { attempt, resources, channel, interrupted, frozen, launch }
    Adopt { node, boot_id, attempts }
    Dismiss { attempt, nodes }
    NewShare { account, share }
    SetShares { shares }
    Reorder { jobs }
    Reserve { attempt, claim, promised }
    Preempt { claimant, nodes, victims, by }
    Diagnose { node, troubles }
    SetPhase { node, phase, note }
    Keep { attempt, nodes }
    Flag { attempt, reason }
    RecordTraining { attempt, training }
    Wake { job }
    Archive { put, remove }
    Redraw { discovered }
    Appoint { witnesses, permit }
    Retire { generation }
    Exempt { node, step }
    Fence { node }
    Divert { attempt, record }
    BackOff { node, reason, strikes }
    Acquit { nodes, since }
    Detain { jobs, reason }
    Excuse { attempt, failure }
    Recheck { nodes }
    ChangeSlice { attempt, first, launch, step }
    ClaimForSlice { nodes, victims }
    AllocateSlice { members }
    CommitSlice { ports }
    FoundPorts { place, ports }
    StopSlice { outcome, failure, by }
    ResizeGang { attempt, by, grows }
    AddSpares { attempt, spares }
    EndGrowth { attempt }
}

messages! {
    defaulted:
    NewDependency { dependency, as_of }
}

wire!(MarkSliceStarted as pb::MarkSliceStarted, |_this| pb::MarkSliceStarted {}, |_stored| MarkSliceStarted {});
wire!(SettleSlice as pb::SettleSlice, |_this| pb::SettleSlice {}, |_stored| SettleSlice {});

oneof!(Action in action {
    RotateCa,
    CheckNodes,
    SetUserDisabled,
    OidcLogin,
    Submit, ControlJob, ControlNodes, Configure, CreateToken, RevokeToken, ApplyTopologies, Book, Unbook, SetShares,
    ControlArray, Update, RevokeTokens, Enrol, RevokeCertificates, Vouch, Note, BindToken
});
oneof!(Command in command {
    ProposeCa, AdvanceRotation, ConfirmCa,
    Remind, MarkNotified,
    SetUnixGroups,
    Investigate, Pursue, EndTest,
    Found, Call, Register, SetLiveness, EndBackoff, Allocate, Commit, MarkStarted, Stop, Release, Settle, Reorder,
    RecordUsage,
    RaiseLevel, Restore, Adopt, Dismiss, Reserve, Preempt, Diagnose, SetPhase, Keep, Flag, Wake, Archive, Redraw,
    Recertify, Lead, Appoint, Retire, Exempt, Fence, Divert, BackOff, Acquit, Detain, Excuse, Recheck,
    SetRestartRules, ChangeSlice, ResizeGang, AddSpares, EndGrowth, RecordTraining
});
oneof!(SliceStep in slice_step { Claim, Allocate, Commit, MarkStarted, Stop, Settle });
