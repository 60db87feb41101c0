//! The stored form of the state's parts.

use bytes::Bytes;
use rackem_proto::store as pb;
use rackem_state::*;

use super::{Wire, enums, messages, oneof, wire};

wire!(JobId as u64, |this| this.0, |stored| JobId(stored));
wire!(ListId as u64, |this| this.0, |stored| ListId(stored));
wire!(ChannelId as u32, |this| this.0, |stored| ChannelId(stored));
wire!(RoleId as u32, |this| this.0, |stored| RoleId(stored));
wire!(LaunchNumber as u32, |this| this.0, |stored| LaunchNumber(stored));
wire!(ExitStatuses as String, |this| this.to_string(), |stored| stored.parse()?);
wire!(GpuSet as u64, |this| this.0, |stored| GpuSet(stored));
wire!(Span as u64, |this| this.0, |stored| Span(stored));
wire!(Time as u64, |this| this.0, |stored| Time(stored));
wire!(Fraction as u64, |this| this.0, |stored| Fraction(stored));
wire!(Share as Option<u64>, |this| this.0, |stored| Share(stored));
wire!(Domain as String, |this| this.0.to_string(), |stored| Domain(stored.into()));
wire!(NodeName as String, |this| this.to_string(), |stored| stored.parse()?);
wire!(BlockName as String, |this| this.to_string(), |stored| stored.parse()?);
wire!(Constraint as String, |this| this.to_string(), |stored| stored.parse()?);
wire!(Digest as Bytes, |this| Bytes::copy_from_slice(&this.0), |stored| Digest(stored[..].try_into()?));

wire!(Vec<NodeName> as pb::Kept, |this| pb::Kept { nodes: this.to_wire() }, |stored| Wire::from_wire(stored.nodes)?);

enums! {
    RuleAction { Warn, Reject }
    After { Start, Any, Ok, NotOk }
    Role { User, Operator, Joiner }
    HostKind { Node, Login }
    RotationPhase { Sharing, Switching, Renewing, Retiring, Done }
    Liveness { Alive, Suspect, Down }
    Outcome { Completed, Failed, Cancelled, TimedOut, NodeFailed, Aborted, Requeued, Preempted, Stalled }
    Phase { Draining, Running, Checking, NeedsPerson, Quarantined }
    JobState { Pending, Preparing, Running, Stopping, Completed, Failed, Cancelled, TimedOut }
    LossCause { NodeFault, Preemption, Failure, Stall, TimeLimit, Resize, Request }
    Restart { Gang, Segment, Node }
    Resize { Restart, Live }
    SliceState { Preparing, Starting, Running, Stopping, Waiting, Completed }
}

messages! {
    Cluster { id, epoch, feature_level }
    Policy {
        grace, node_timeout, lost_timeout, start_timeout, node_backoff, history, allow_root, fence_after, window,
        max_min_runtime, max_warning, debug_nodes
    }
    Budget { account, share, managers, members, renamed_from, max_gpus, max_min_runtime }
    Partition { name, nodes, topology, default, default_time, whole_nodes, max_time, accounts, users, closed }
    Range { low, high }
    TimeRange { low, high }
    Condition { segment, nodes, partition, account, user, time }
    Rule { when, action, message }
    Config { policy, partitions, rules, group_checks, budgets, health, access, limits, users }
    UserLimits { user, limits }
    Booking { id, nodes, start, end, account, reason, by, name, users }
    Record { key, bytes }
    Header {
        cluster, index, now, last_job, sequence, config, topologies, last_booking, skipped_jobs, discovered, panels,
        ca_rotation,
        baselines,
        unix_groups, disabled_users, removed_nodes, closures,
        restart_rules
    }
    UnixGroup { name, members }
    DisabledUser { user, by, at }
    Panel { generation, witnesses, permit }
    Seat { node, host, port }
    Exemption { revoked_at }
    Skip { after, through }
    Caller { user, role }
    Token { hash, caller, created_at, expires_at, invitation, vouched_by, from_oidc, joiner, made_by }
    Joiner { name, id }
    Invitation { kind, names, replace }
    Host { kind, name }
    Certificate { host, key, enrolled_at, expires_at, revoked_at, ca_generation }
    CaStage { generation, phase }
    CaRotation { stage, fingerprint, issuing, since, wait }
    Reply { job, booking, investigation }
    RequestKey { key, body }
    Request { id, reply, at, sequence }
    Gpu { uuid, minor }
    Fabric { cluster_uuid, clique }
    Inventory {
        address, block, gpus, cpus, memory, bandwidth, fabric, imex_channels, isolated, instance, region, features,
        gpu_type, cut_off, imex
    }
    ImexSeat { cluster_uuid, clique, address }
    Resources { gpus, cpus, memory, bandwidth }
    AttemptId { job, number }
    Hold {
        attempt, rank, resources, domain, channel, stopped_at, adopted, spare, panel, fenced, role, launch, extra,
        abandoned
    }
    Backoff { until, reason }
    Node {
        name, boot_id, inventory, block, liveness, fault, drain, backoff, strikes, holds, unreported, joined_at,
        out_since, since, troubles, repair, repaired_at, reboot, exemption, recheck, record,
        revoked
    }
    Reboot { order, resumes }
    Trouble { check, fatal, message }
    Diagnosis { trouble, since }
    Repair { cause, fatal, since, phase, phase_since, note, order, only_check, needed_person, acquitted }
    PastRepair { node, cause, from, until, needed_person }
    Outage { node, from, until }
    Closure { partition, from, until }
    RemovedNode { name, block, gpus, joined_at, out_since, removed_at }
    ChannelUse { domain, channel, sequence }
    Ask { gpus, cpus, memory, bandwidth, all_cpus, all_memory }
    Shape {
        nodes, segment, spares, ask, spread, consolidate, exclusive, channel_per_segment, partition, nodelist, exclude,
        constraint, gpu_type, most, rides, roles
    }
    RoleShapes { names, shapes, same_block }
    RoleGroup { roles }
    RoleSpec { step, sidecar, recovery }
    Place { role, rank }
    JobSpec {
        notify,
        check_first,
        burn_in,
        name, account, shape, first_step, time_limit, grace, priority, requeue, fence_after, min_runtime, warning,
        retry, start_timeout, stall_timeout, begin, comment, reservation, kill_on_invalid_dep, roles, recovery, resize
    }
    Warning { signal, lead, script }
    Member { node, block, segment, resources, channel, isolated, role, launch, extra, vacant, ports }
    Failure { node, rank, exit_code, message, last_lines, out_of_memory, role }
    Stopped { outcome, at, by, released, succeeded, successor, pauses, excused, resizes, grows }
    Casualty { node, fatal }
    FalseStarts { attempts, since, nodes, suspects, shape, pause }
    QueuePlace { newest, sequence }
    ResourceUsage { cpu_ms, system_cpu_ms, max_memory, gpu_ms, busy_gpu_ms, idle_gpu_ms, max_gpu_memory, energy_mj }
    NodeUsage { node, launch, usage }
    AttemptUsage { nodes, departed, steps }
    Stall { since, reason }
    Training { began_at, first_step, last, last_at, saved, setbacks }
    Milestone { step, work }
    Loss { cause, redone, recovering }
    TimeSplit { starting, productive, losses }
    ForgottenAttempts { began_at, ended_at, last_cause, has_reported, time }
    Attempt {
        number, members, allocated_at, committed_at, master_port, started, stopped, first_failure, exit_code, ended_at,
        lease, promised, spares, mended, stall, casualties, steps, usage, slices, time_used, training, ca_generation
    }
    Slice {
        first, nodes, extra, state, since, starts, committed_at, stopped, failure, false_starts, losses, losses_since,
        not_before, claim, stopped_for_node, excuses, stop_sequence, outage, skipped_starts, first_crash, sidecars_done,
        outage_excuses
    }
    SliceOutage { cause, is_planned, ended_at }
    PastLaunch { number, first, nodes }
    Size { at, nodes, gpus, gpu_time }
    Ended { at, sequence }
    Job {
        investigation,
        id, user, spec, state, held_by, held_by_operator, cancelled_by, submitted_at, ended, attempts, skipped_attempts,
        claim, promised, kept, strikes, not_before, task, dependency, throttled, ungated_at, environment_bytes,
        false_starts, hold_reason, requeued, has_own_priority, traded, forgotten, forgotten_usage
    }
    ArrayTask { array, index, count, min, max, step, throttle }
    Target { job, whole_array }
    Prerequisite { after, target, array, index }
    Unmet { prerequisite, ending }
    Dependency { open, singleton, any, unmet, list }
    ConditionList { id, user, left }
    Claim { nodes, due, firm, spares, spares_due, whole_node_gpus }
    Meters { used, free, wanted }
    Slot { end, used, free, owed, refunded }
    Usage { account, fraction, rate, open, since, refunded, slots }
    Supply { began, slot_end, open, since, gpus_per_node }
}

messages! {
    defaulted:
    Health {
        drains_per_block, drains_percent, max_repairs, repair_window, repair_timeout, keep_gang, stall_timeout,
        join_drained
    }
    Access { token_lifetime, login_lifetime, certificate_lifetime }
    Limits { calls_per_second, open_calls, pending_jobs, bytes, gpus }
    Since { silence, fault, drain, backoff, moved }
    Retry { failure, timeout, stall, max_attempts, on_exit, never_on_exit }
    Recovery { restart, running_spares }
    Ports { master, segment }
    Slices { list, last_launch, generation, past_launches, sizes, is_finishing, struck_at, skipped_starts }
    Strikes { all, quick }
    RestartRules { refund, quick_failure, quick_requeue, crash_loop, hopeless, first_pause, longest_backoff }
}

oneof!(Part in part {
    Mailbox, NotifyRecord,
    Investigation,
    Header, Token, Request, Node, ChannelUse, Job, Booking, Supply, Usage, Outage, PastRepair, Record, Certificate,
    ConditionList
});
