//! Checks a node's report, bounds its text, and turns it into the planner's.

use std::sync::Arc;

use prost::Message;
use rackem_lifecycle::{
    Activity, Blame, Communicator, Progress, RankFault, Ras, Repaired, Report, ReportedFailure, Share, StallHook,
    Standstill, Suspect, WitnessReport,
};
use rackem_proto::api::{ListStepsResponse, StepRecord};
use rackem_proto::node as pb;
use rackem_proto::node::failure::Kind;
use rackem_proto::node::nccl_suspect::Fault;
use rackem_state::{
    AttemptId, ChannelId, FEATURE_LEVEL, Fabric, Failure, Gpu, ImexSeat, Inventory, Job, JobId, LaunchId, LaunchNumber,
    NodeName, State, Time, Trouble, limits,
};
use rackem_text::{excerpt, features, gpu_type, printable};
use tonic::Status;

use super::step_reports::{self, NodeClock};

const _: () = assert!(rackem_proto::NODE_FEATURE_LEVEL == FEATURE_LEVEL);

const COMMUNICATORS: usize = 32;
const CHECKS: usize = 32;
const ADVICE: usize = 8;
const RAS_ADDRESSES: usize = 16;
const RAS_PIDS: usize = 64;
const RAS_SUSPECTS: usize = 16;
const MAX_RANKS: u32 = limits::NODES_PER_JOB * limits::GPUS_PER_NODE as u32;

fn text(text: &str) -> String {
    excerpt(&printable(&excerpt(text, limits::TEXT_BYTES)), limits::TEXT_BYTES)
}

fn name(what: &str, name: String) -> Result<String, Status> {
    match (1..=limits::NAME_BYTES).contains(&name.len()) && name.bytes().all(|b| b.is_ascii_graphic()) {
        true => Ok(name),
        false => Err(Status::invalid_argument(format!("{what} must be 1 to {} plain characters", limits::NAME_BYTES))),
    }
}

/// It leaves out what the cluster's feature level cannot log.
fn inventory(mut wire: pb::Inventory, state: &State) -> Result<Inventory, Status> {
    if !state.at_level(3) {
        (wire.features, wire.gpu_type, wire.cut_off, wire.imex_address) = (Vec::new(), None, None, None);
    }
    let invalid = |error: rackem_text::Error| Status::invalid_argument(error.0);
    if wire.gpus.len() > limits::GPUS_PER_NODE {
        return Err(Status::invalid_argument(format!("a node can have at most {} GPUs", limits::GPUS_PER_NODE)));
    }
    let gpus = wire.gpus.into_iter().map(|gpu| Ok(Gpu { uuid: name("a GPU's UUID", gpu.uuid)?, minor: gpu.minor }));
    let cluster_uuid = wire.cluster_uuid.map(|uuid| name("the ClusterUUID", uuid)).transpose()?;
    let block = wire.block.map(|block| block.parse()).transpose();
    let imex_address = wire.imex_address.map(|address| name("the node's IMEX address", address)).transpose()?;
    let imex = cluster_uuid.clone().zip(imex_address);
    Ok(Inventory {
        cut_off: wire.cut_off.as_deref().map(text),
        imex: imex.map(|(cluster_uuid, address)| ImexSeat { cluster_uuid, clique: wire.clique, address }),
        address: name("the node's address", wire.address)?,
        block: block.map_err(|error: rackem_topology::Error| Status::invalid_argument(error.0))?,
        gpus: gpus.collect::<Result<_, Status>>()?,
        cpus: wire.cpus,
        memory: wire.memory_bytes,
        bandwidth: wire.bandwidth_mbit,
        fabric: cluster_uuid.map(|cluster_uuid| Fabric { cluster_uuid, clique: wire.clique }),
        imex_channels: wire.imex_channels,
        isolated: wire.isolated,
        instance: wire.instance.map(|id| name("the instance id", id)).transpose()?,
        region: wire.region.map(|region| name("the region", region)).transpose()?,
        features: features::settle(wire.features).map_err(invalid)?,
        gpu_type: wire.gpu_type.as_deref().map(gpu_type::parse).transpose().map_err(invalid)?,
    })
}

/// The report's inventory, if [`read`] may leave out a part of it. A node sends it only when it changes, so it must be
/// kept and read again until the feature level has risen.
pub fn partly_read(state: &State, wire: &pb::Report) -> Option<pb::Inventory> {
    wire.inventory.as_ref().filter(|_| !state.at_level(FEATURE_LEVEL)).cloned()
}

pub fn advice(wire: &pb::Report) -> Vec<String> {
    wire.advice.iter().take(ADVICE).map(|advice| text(advice)).collect()
}

/// The last lines that fit.
pub(super) fn last_lines(output: &str) -> String {
    let mut room = limits::LAST_LINES_BYTES + 1;
    let lines = output.lines().rev().map(text);
    let mut lines =
        Vec::from_iter(lines.take_while(|line| room.checked_sub(line.len() + 1).map(|left| room = left).is_some()));
    lines.reverse();
    lines.join("\n")
}

fn ras(pb::Ras { addresses, mut pids, mut living_pids, standstill }: pb::Ras) -> Ras {
    pids.truncate(RAS_PIDS);
    living_pids.truncate(RAS_PIDS);
    let suspect = |wire: &pb::NcclSuspect| {
        let fault = match wire.fault() {
            Fault::Dead => RankFault::Dead,
            Fault::Unresponsive => RankFault::Unresponsive,
            Fault::Behind => RankFault::Behind,
            Fault::Unspecified => return None,
        };
        Some(Suspect { rank: wire.rank, host: wire.host.parse().ok()?, pid: wire.pid, fault })
    };
    let standstill = standstill.map(|pb::NcclStandstill { suspects, count, overdue, has_lasted }| Standstill {
        suspects: suspects.iter().take(RAS_SUSPECTS).filter_map(suspect).collect(),
        count,
        overdue,
        has_lasted,
    });
    let addresses = addresses.iter().take(RAS_ADDRESSES).filter_map(|address| address.parse().ok()).collect();
    Ras { addresses, pids, living_pids, standstill: standstill.filter(|read| !read.suspects.is_empty()) }
}

fn activity(wire: pb::Activity, stall_hook: Option<pb::StallHook>) -> Activity {
    let pb::Activity { gpus_idle, mut silent_ranks, mut fading_ranks, communicators, ras: from_ras } = wire;
    fading_ranks.truncate(limits::TASKS_PER_NODE as usize);
    silent_ranks.truncate(limits::TASKS_PER_NODE as usize);
    // The size is whatever a job has printed.
    let plausible = communicators.into_iter().filter(|one| (1..=MAX_RANKS).contains(&one.size)).take(COMMUNICATORS);
    let read =
        |pb::Communicator { id, size, joined, waiting, overdue }| Communicator { id, size, joined, waiting, overdue };
    Activity {
        gpus_idle,
        silent_ranks,
        fading_ranks,
        communicators: plausible.map(read).collect(),
        ras: from_ras.map(ras).unwrap_or_default(),
        stall_hook: stall_hook.map(|hook| StallHook { ran_for: hook.ran_for_ms.map(Time) }),
    }
}

/// The worst first, and otherwise in an order that does not depend on the node's.
fn troubles(wire: Vec<pb::Trouble>) -> Vec<Trouble> {
    let read = |one: pb::Trouble| Trouble {
        fatal: one.severity() == pb::trouble::Severity::Fatal,
        check: text(&one.check),
        message: text(&one.message),
    };
    let mut troubles = Vec::from_iter(wire.into_iter().map(read));
    troubles.sort_by(|a, b| (!a.fatal, &a.check).cmp(&(!b.fatal, &b.check)));
    troubles.truncate(limits::TROUBLES);
    troubles
}

/// As they are stored: one role's, in its part of the job's room. Joined end to end, those of several roles are one list.
fn step_records(mut steps: Vec<StepRecord>, job: Option<&Job>) -> Option<Arc<[u8]>> {
    let roles = job.filter(|job| job.spec.has_worlds()).map_or(1, |job| job.spec.roles.len());
    let mut room = 2 * rackem_proto::STEP_RECORD_BYTES / roles;
    let fits = |step: &&StepRecord| room.checked_sub(step.counted_bytes().max(1)).map(|left| room = left).is_some();
    let kept = steps.iter().rev().take_while(fits).count();
    steps.drain(..steps.len() - kept);
    (kept > 0).then(|| ListStepsResponse { steps, stale: false }.encode_to_vec().into())
}

/// It leaves out what the cluster's feature level cannot log.
fn progress(
    node: &NodeName,
    id: LaunchId,
    state: &State,
    clock: NodeClock,
    pb::Held { progress, share, activity: signs, stall_hook, .. }: pb::Held,
) -> Progress {
    let pb::Progress {
        prepared,
        master_port,
        segment_port,
        started,
        succeeded,
        failure,
        gone,
        sandboxed,
        pulling,
        killed,
        sign,
        frozen,
        step_reports,
        figure,
        steps,
    } = progress.unwrap_or_default();
    let failure = failure.map(|failure| ReportedFailure {
        blame: match failure.kind() {
            Kind::Job => Blame::Job,
            Kind::Stopped => Blame::Stop,
            Kind::Node | Kind::Unspecified => Blame::Node,
        },
        // A supervisor from before feature level 3 can outlive its daemon's upgrade, and has only its words.
        is_fence: failure.fenced || (failure.kind() == Kind::Node && failure.message.starts_with("fenced: ")),
        unix_ms: failure.unix_ms,
        failure: Failure {
            node: node.clone(),
            rank: failure.rank,
            exit_code: failure.exit_code,
            message: text(&failure.message),
            last_lines: last_lines(&failure.output),
            out_of_memory: failure.out_of_memory && state.at_level(3),
            role: state.node(node).and_then(|node| node.hold(id)).map(|hold| hold.role).unwrap_or_default(),
        },
    });
    let share =
        share.map(|pb::Share { gpu_minors, cpus, memory_bytes, bandwidth_mbit, imex_channel, hosts_for }| Share {
            gpu_minors,
            cpus,
            memory: memory_bytes,
            bandwidth: bandwidth_mbit,
            channel: ChannelId(imex_channel),
            hosts_for: hosts_for.and_then(|name| name.parse().ok()),
        });
    let activity = activity(signs.unwrap_or_default(), stall_hook);
    let sign = sign.as_deref().map(text);
    Progress {
        sandboxed,
        pulling,
        prepared,
        master_port,
        segment_port,
        started,
        succeeded,
        failure,
        gone,
        killed,
        frozen,
        sign,
        share,
        figure: figure.and_then(rackem_state::Figure::new),
        activity,
        step_reports: step_reports::read(&step_reports, clock),
        steps: step_records(steps, state.job(id.attempt.job).map(Arc::as_ref)).filter(|_| state.at_level(3)),
    }
}

/// `last` is the stream's report before this one.
pub fn read(
    node: &NodeName,
    state: &State,
    clock: NodeClock,
    wire: pb::Report,
    last: Option<&Report>,
) -> Result<Report, Status> {
    let (epoch, level) = (state.cluster().map_or(0, |cluster| cluster.epoch), state.feature_level());
    if let Some(later) = wire.acted_on.filter(|position| position.epoch > epoch) {
        let cause = format!("this controller is of epoch {epoch}, and the node has been in epoch {}", later.epoch);
        return Err(Status::failed_precondition(cause));
    }
    let inventory = match (wire.inventory, last) {
        (Some(new), _) => Arc::new(inventory(new, state)?),
        (None, Some(last)) => last.inventory.clone(),
        (None, None) => return Err(Status::invalid_argument("the first report must carry the inventory")),
    };
    let held = wire.held.into_iter().filter_map(|held| {
        let id =
            held.id.map(|id| AttemptId { job: JobId(id.job), number: id.attempt }.launch(LaunchNumber(id.launch)))?;
        Some((id, Box::new(progress(node, id, state, clock, held))))
    });
    Ok(Report {
        boot_id: name("the boot id", wire.boot_id)?,
        acted_on: wire.acted_on.filter(|position| position.epoch == epoch).map_or(0, |position| position.index),
        inventory,
        // It would drop in silence what it does not know of a launch, such as a fence.
        fault: wire.fault.as_deref().map(text).or_else(|| {
            (wire.feature_level < level).then(|| format!("its daemon is too old for feature level {level}"))
        }),
        held: held.collect(),
        troubles: troubles(wire.troubles),
        repaired: wire.repaired.map(|done| Repaired { order: done.id, failure: done.failure.as_deref().map(text) }),
        failing_checks: wire.failing_checks.iter().take(CHECKS).map(|check| text(check)).collect(),
        rechecked: wire.rechecked,
        drain: wire.drain.as_deref().map(text),
        witness: WitnessReport { port: wire.witness_port, reaches_panel: wire.reaches_panel },
    })
}
