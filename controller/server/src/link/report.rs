//! Checks a node's report, bounds its text, and turns it into the planner's.

use std::sync::Arc;

use rackem_planner::{Blame, Progress, Report, ReportedFailure, Share};
use rackem_proto::node as pb;
use rackem_proto::node::failure::Kind;
use rackem_state::{AttemptId, ChannelId, Fabric, Failure, Gpu, Inventory, JobId, NodeName, State, limits};
use rackem_text::{excerpt, printable};
use tonic::Status;

const _: () = assert!(rackem_proto::NODE_FEATURE_LEVEL == rackem_state::FEATURE_LEVEL);

fn text(text: &str) -> String {
    printable(&excerpt(text, limits::TEXT_BYTES))
}

fn name(what: &str, name: String) -> Result<String, Status> {
    match (1..=limits::NAME_BYTES).contains(&name.len()) && name.bytes().all(|b| b.is_ascii_graphic()) {
        true => Ok(name),
        false => Err(Status::invalid_argument(format!("{what} must be 1 to {} plain characters", limits::NAME_BYTES))),
    }
}

fn inventory(wire: pb::Inventory) -> Result<Inventory, Status> {
    if wire.gpus.len() > limits::GPUS_PER_NODE {
        return Err(Status::invalid_argument(format!("a node can have at most {} GPUs", limits::GPUS_PER_NODE)));
    }
    let gpus = wire.gpus.into_iter().map(|gpu| Ok(Gpu { uuid: name("a GPU's UUID", gpu.uuid)?, minor: gpu.minor }));
    let cluster_uuid = wire.cluster_uuid.map(|uuid| name("the ClusterUUID", uuid)).transpose()?;
    let block = wire.block.map(|block| block.parse()).transpose();
    Ok(Inventory {
        address: name("the node's address", wire.address)?,
        block: block.map_err(|error: rackem_topology::Error| Status::invalid_argument(error.0))?,
        gpus: gpus.collect::<Result<_, Status>>()?,
        cpus: wire.cpus,
        memory: wire.memory_bytes,
        bandwidth: wire.bandwidth_mbit,
        fabric: cluster_uuid.map(|cluster_uuid| Fabric { cluster_uuid, clique: wire.clique }),
        imex_channels: wire.imex_channels,
        isolated: wire.isolated,
    })
}

fn progress(node: &NodeName, wire: pb::Progress, share: Option<pb::Share>) -> Progress {
    let pb::Progress { prepared, master_port, started, succeeded, failure, gone, sandboxed } = wire;
    let failure = failure.map(|failure| ReportedFailure {
        blame: match failure.kind() {
            Kind::Job => Blame::Job,
            Kind::Stopped => Blame::Stop,
            Kind::Node | Kind::Unspecified => Blame::Node,
        },
        unix_ms: failure.unix_ms,
        failure: Failure {
            node: node.clone(),
            rank: failure.rank,
            exit_code: failure.exit_code,
            message: text(&failure.message),
        },
    });
    let share = share.map(|pb::Share { gpu_minors, cpus, memory_bytes, bandwidth_mbit, imex_channel }| Share {
        gpu_minors,
        cpus,
        memory: memory_bytes,
        bandwidth: bandwidth_mbit,
        channel: ChannelId(imex_channel),
    });
    Progress { sandboxed, prepared, master_port, started, succeeded, failure, gone, share }
}

/// `last` is the stream's report before this one.
pub fn read(node: &NodeName, state: &State, wire: pb::Report, last: Option<&Report>) -> Result<Report, Status> {
    let (epoch, level) = (state.cluster().map_or(0, |cluster| cluster.epoch), state.feature_level());
    if let Some(later) = wire.acted_on.filter(|position| position.epoch > epoch) {
        let cause = format!("this controller is of epoch {epoch}, and the node has been in epoch {}", later.epoch);
        return Err(Status::failed_precondition(cause));
    }
    let inventory = match (wire.inventory, last) {
        (Some(new), _) => Arc::new(inventory(new)?),
        (None, Some(last)) => last.inventory.clone(),
        (None, None) => return Err(Status::invalid_argument("the first report must carry the inventory")),
    };
    let held = wire.held.into_iter().filter_map(|held| {
        let id = held.id.map(|id| AttemptId { job: JobId(id.job), number: id.attempt })?;
        Some((id, progress(node, held.progress.unwrap_or_default(), held.share)))
    });
    Ok(Report {
        boot_id: name("the boot id", wire.boot_id)?,
        acted_on: wire.acted_on.filter(|position| position.epoch == epoch).map_or(0, |position| position.index),
        inventory,
        // It would drop in silence what it does not know of a launch, such as a fence.
        fault: (wire.fault.as_deref().map(text)).or_else(|| {
            (wire.feature_level.max(1) < level).then(|| format!("its daemon is too old for feature level {level}"))
        }),
        held: held.collect(),
    })
}
