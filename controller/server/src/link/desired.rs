//! What a node should hold, as it is sent.

use rackem_lifecycle::{Order, RepairOrder, ending, repair_order};
use rackem_proto::node as pb;
use rackem_proto::node::wanted::Goal;
use rackem_setup::Keyring;
use rackem_slurm_variables as slurm;
use rackem_state::{
    Digest, Hold, Host, HostKind, Job, Kind, LaunchId, Member, Node, Outcome, Place, RotationPhase, Seat, Span, State,
    Time,
};

use rackem_store::codec::Wire;

use super::gangs::Gangs;
use crate::auth::attempt_tokens::{self, AttemptTokens};
use crate::auth::hosts;
use crate::views;

pub fn wire_id(id: LaunchId) -> Option<pb::AttemptId> {
    Some(pb::AttemptId { job: id.attempt.job.0, attempt: id.attempt.number, launch: id.number.0 })
}

/// How much of the job's time limit is left when the hold's tasks start.
fn time_left(job: &Job, hold: &Hold) -> Option<Span> {
    let (limit, attempt) = (job.spec.time_limit?, job.attempt_numbered(hold.attempt.number)?);
    let whole = Span(limit.0.saturating_sub(attempt.time_used.0).max(1));
    Some(attempt.deadline(limit).zip(job.commit_of(hold)).map_or(whole, |(end, start)| end.since(start)))
}

fn warn_after(job: &Job, hold: &Hold) -> Span {
    time_left(job, hold).and_then(|left| job.spec.time_limit_warning(left)).unwrap_or_default()
}

pub fn wanted(state: &State, node: &Node, id: LaunchId, order: Order) -> pb::Wanted {
    let plain = |goal: Goal| pb::Wanted { id: wire_id(id), goal: goal.into(), ..pb::Wanted::default() };
    match order {
        Order::Prepare => plain(Goal::Prepare),
        Order::Run { master_port, segment_port } => {
            let warn_after_ms = state.job(id.attempt.job).zip(node.hold(id)).map(|(job, hold)| warn_after(job, hold).0);
            let stalled_since_ms = state.job(id.attempt.job).and_then(|job| job.stall()).map(|stall| stall.since.0);
            pb::Wanted { master_port, segment_port, warn_after_ms, stalled_since_ms, ..plain(Goal::Run) }
        }
        Order::Stop { warning, grace } => {
            let announcement = announcement(state, node, id).unwrap_or_default();
            pb::Wanted { warning_ms: warning.map(|lead| lead.0), grace_ms: grace.0, announcement, ..plain(Goal::Stop) }
        }
    }
}

/// Why a batch script is stopped. It begins as Slurm's does, which people and their tools search logs for.
fn announcement(state: &State, node: &Node, id: LaunchId) -> Option<String> {
    let id = node.hold(id).filter(|hold| hold.place() == Place::default())?.attempt;
    let job = state.job(id.job).filter(|job| job.spec.first_step.kind == Some(Kind::Batch))?;
    let job = views::readable(job, views::Reader::Owner);
    let attempt = job.attempt_numbered(id.number)?;
    let (stopped, failure) = (attempt.stopped.as_ref()?, attempt.first_failure.as_ref());
    let cause = match stopped.outcome {
        Outcome::Failed if failure.is_some_and(|failure| failure.out_of_memory) => " DUE TO OUT OF MEMORY",
        // The script has ended by itself.
        Outcome::Failed if failure.is_some_and(|failure| failure.rank.is_some()) => return None,
        Outcome::Completed | Outcome::Aborted => return None,
        Outcome::Cancelled => "",
        Outcome::Failed => " DUE TO TASK FAILURE",
        Outcome::TimedOut => " DUE TO TIME LIMIT",
        Outcome::NodeFailed => " DUE TO NODE FAILURE",
        Outcome::Requeued => " DUE TO JOB REQUEUE",
        Outcome::Preempted => " DUE TO PREEMPTION",
        Outcome::Stalled => " DUE TO A STALL",
    };
    let (at, why) = (prost_types::Timestamp { nanos: 0, ..views::timestamp(stopped.at) }, ending(&job, attempt)?);
    Some(format!("rackem: error: *** JOB {} ON {} CANCELLED AT {at}{cause} *** {why}", job.id, node.name))
}

pub fn repair(node: &Node) -> Option<pb::RepairOrder> {
    repair_order(node).map(|RepairOrder { number, only_check, cause }| pb::RepairOrder {
        id: number,
        only_check,
        cause,
    })
}

pub fn panel(state: &State, node: &Node, signer: &AttemptTokens) -> Option<pb::Panel> {
    let (panel, mut keys) = (state.panel()?, signer.witness_keys());
    let is_changing = state.ca_stage().phase == RotationPhase::Renewing;
    let seat = |seat: &Seat| pb::Seat { node: seat.node.to_string(), host: seat.host.clone(), port: seat.port };
    Some(pb::Panel {
        witnesses: panel.witnesses.iter().map(seat).collect(),
        permit_ms: panel.permit.0,
        key: keys.next().unwrap_or_default(),
        previous_key: keys.next().filter(|_| is_changing).unwrap_or_default(),
        exempt: node.exemption.is_some_and(|exemption| exemption.revoked_at.is_none()),
    })
}

pub fn keys(state: &State, node: &Node, keyring: &Keyring, now: Time) -> pb::Keys {
    let signer = AttemptTokens::of(keyring);
    let token = |hold: &Hold| Some(pb::LaunchToken { id: wire_id(hold.id()), token: signer.issue(hold.attempt)? });
    pb::Keys {
        ca: keyring.issuing().certificate.clone(),
        // An adopted attempt is there on the node's own word, which must not get it another job's token.
        tokens: node.working_holds().filter(|hold| !hold.adopted).filter_map(token).collect(),
        is_behind: hosts::is_behind(state, &Host { kind: HostKind::Node, name: node.name.clone() }),
        renew_within_ms: state.renewal_window(now).0,
    }
}

pub fn first_token(state: &State, hold: &Hold, keyring: &Keyring) -> Option<String> {
    let attempt = state.job(hold.attempt.job)?.attempt_numbered(hold.attempt.number)?;
    attempt_tokens::first_token(keyring, attempt.ca_generation, hold.attempt)
}

/// The launch without its environment and its tokens, and the environment's hash.
pub fn launch(state: &State, node: &Node, hold: &Hold, gangs: &Gangs) -> Option<(pb::Launch, Digest)> {
    let job = state.job(hold.attempt.job).filter(|_| !hold.adopted)?;
    let (attempt, role) = (job.attempt_numbered(hold.attempt.number)?, job.spec.role(hold.role));
    let (members, member) = (job.world(attempt, hold.role), attempt.member_at(hold.place())?);
    let before = if job.spec.has_worlds() { 0 } else { attempt.range_of(hold.role).start as u32 };
    let (step, node_rank, roster) = (role.step, before + hold.rank, gangs.roster(state, job, hold.attempt, attempt));
    let (is_first, own) = (node_rank == 0, attempt.members_of(hold.role));
    let segment_nodes = role.shape.ranked().segment.unwrap_or(own.len() as u32);
    let segment_rank = hold.rank.checked_rem(segment_nodes)?;
    let address = |member: &Member| Some(state.node(&member.node)?.inventory.address.clone());
    let room = |member: &Member| pb::Room { cpus: member.resources.cpus, gpus: member.resources.gpus.count() };
    let gpus = hold.resources.gpus.iter().filter_map(|i| node.inventory.gpus.get(i as usize));
    let launch = pb::Launch {
        id: wire_id(hold.id()),
        job_name: job.spec.name.clone(),
        user: job.user.clone(),
        // Only an operator can name a group check's user.
        allow_root: state.policy().allow_root || job.id.is_test(),
        group_check: job.id.is_test().then(|| pb::GroupCheck {
            has_default_user: state.config().group_check(&job.spec.name).is_some_and(|check| check.user.is_none()),
        }),
        nodes: Vec::new(),
        hostlist: if job.spec.has_worlds() { &roster.roles.get(hold.role.index())?.hostlist } else { &roster.hostlist }
            .clone(),
        node_rank,
        role: hold.role.0,
        roles: if job.spec.roles.is_empty() { Vec::new() } else { roster.roles.clone() },
        segment_attempt: job.slice_of(hold).map_or(1, |slice| slice.starts + 1),
        segment_address: address(own.get((hold.rank - segment_rank) as usize)?)?,
        segment_rank,
        segment_nodes,
        finds_segment_port: segment_rank == 0 && job.spec.has_slices() && step.kind.is_none(),
        is_spare: segment_rank + role.recovery.running_spares >= segment_nodes,
        has_slices: job.spec.has_slices(),
        has_membership: job.spec.has_membership(),
        least_nodes: role.shape.most.map_or(0, |_| role.shape.nodes),
        most_nodes: role.shape.most.unwrap_or(0),
        is_elastic: role.recovery.restart == rackem_state::Restart::Node
            || (role.shape.most.is_some() && job.spec.resize == Some(rackem_state::Resize::Live)),
        address: node.inventory.address.clone(),
        block: member.block.to_string(),
        segment: member.segment,
        master_address: address(members.first()?)?,
        gpus: gpus.map(|gpu| pb::Gpu { uuid: gpu.uuid.clone(), minor: gpu.minor }).collect(),
        cpus: hold.resources.cpus,
        memory_bytes: hold.resources.memory,
        bandwidth_mbit: hold.resources.bandwidth,
        imex_channel: hold.channel.0,
        fence_after_ms: job.spec.fence_after.unwrap_or_default().0,
        permit_ms: hold.panel.and(state.panel()).map_or(0, |panel| panel.permit.0),
        feature_level: state.feature_level(),
        grace_ms: job.grace(state.policy()).0,
        warning_signal: job.spec.warning.map_or(0, |warning| warning.signal),
        warn_after_ms: warn_after(job, hold).0,
        start_timeout_ms: job.spec.start_timeout(state.config()).0,
        stall_timeout_ms: job.spec.stall_timeout(state.config()).0,
        first_step: Some(pb::Step { environment: Vec::new(), ..step.to_wire() }),
        warns_script: job.spec.warning.is_some_and(|warning| warning.script),
        array: views::array_task(job),
        restarts: job.restarts(),
        time_limit_ms: time_left(job, hold).unwrap_or_default().0,
        token: String::new(),
        first_token: None,
        controllers: Vec::new(),
        rooms: if is_first { members.iter().map(room).collect() } else { Vec::new() },
        slurm_variables: match is_first && step.kind == Some(Kind::Batch) {
            true => slurm::job_variables(&views::job(job, None, views::Reader::Stranger)),
            false => Vec::new(),
        },
    };
    Some((launch, step.environment))
}
