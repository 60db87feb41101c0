//! The topologies, and the free capacity in them.

use rackem_proto::api as pb;
use rackem_scheduler::Tray;
use rackem_state::command::Action;
use rackem_state::{State, limits};
use rackem_text::excerpt;
use rackem_topology::{Layout, Topologies, files, hostlist};
use tonic::Status;

use super::{Context, off_thread};
use crate::controller::Reading;
use crate::views::topology::reported;

pub async fn get(context: Context, _: pb::GetTopologyRequest) -> Result<pb::GetTopologyResponse, Status> {
    let Reading { state, stale } = context.read().await?;
    let applied = !state.topologies().list.is_empty();
    let yaml = if applied { files::to_yaml(&state.topologies().list) } else { files::to_yaml(&reported(&state).list) };
    Ok(pb::GetTopologyResponse { yaml, applied, stale })
}

pub async fn apply(context: Context, request: pb::ApplyTopologyRequest) -> Result<pb::ApplyTopologyResponse, Status> {
    context.require_operator()?;
    let no_includes =
        &mut |_: &str| Err("the controller cannot follow an Include; `rackem topology apply` does".to_owned());
    let files::Parsed { topologies, mut warnings } = match request.reset {
        true => files::Parsed { topologies: Topologies::default(), warnings: Vec::new() },
        false => files::parse("the topology", &request.file, no_includes)
            .map_err(|error| Status::invalid_argument(error.0))?,
    };
    let state = context.controller.confirmed().await?;
    State::check_layout(state.config(), &topologies).map_err(crate::controller::refused)?;
    let mut note = |names: String, what: &str| {
        warnings.extend((!names.is_empty()).then(|| format!("{what}: {}", excerpt(&names, 300))))
    };
    note(
        hostlist::compress(topologies.nodes().into_iter().filter(|name| state.node(name).is_none())),
        "these nodes have not joined the cluster",
    );
    for topology in topologies.list.iter().filter(|topology| topology.layout != Layout::Flat(())) {
        let named = topology.layout.nodes();
        let left_out = hostlist::compress(state.nodes().map(|node| &node.name).filter(|name| !named.contains(name)));
        note(
            left_out,
            &format!("topology {} leaves out these nodes, which will take only one-node jobs in it", topology.name),
        );
    }
    let changed = **state.topologies() != topologies;
    if !request.dry_run {
        let key = context.key(&request.request_id, "ApplyTopology", &request)?;
        context.controller.call(context.caller.clone(), key, |_| Ok(Action::ApplyTopologies(topologies))).await?;
        tracing::info!(user = context.caller.user, changed, "topology replaced");
    }
    Ok(pb::ApplyTopologyResponse { warnings, changed })
}

pub async fn capacity(context: Context, request: pb::GetCapacityRequest) -> Result<pb::GetCapacityResponse, Status> {
    if request.segment.is_some_and(|size| !(1..=limits::NODES_PER_JOB).contains(&size)) {
        return Err(Status::invalid_argument(format!("a segment has 1 to {} nodes", limits::NODES_PER_JOB)));
    }
    let Reading { state, stale } = context.read().await?;
    let forecast = context.controller.forecast(&state).await?;
    let survey =
        move || forecast.survey(Some(request.partition.as_str()).filter(|name| !name.is_empty()), request.segment);
    let found = off_thread(survey).await?.map_err(Status::failed_precondition)?;
    let tray = |tray| match tray {
        Tray::Free => pb::TrayState::Free,
        Tray::Shared => pb::TrayState::Shared,
        Tray::Busy => pb::TrayState::Busy,
        Tray::SetAside => pb::TrayState::SetAside,
        Tray::OutOfService => pb::TrayState::OutOfService,
    } as i32;
    let blocks = found
        .blocks
        .into_iter()
        .map(|(name, trays)| pb::BlockCapacity { name, trays: trays.into_iter().map(tray).collect() });
    let segments = found.segments.iter().map(|one| pb::SegmentFit {
        segment: one.segment,
        fit: one.fit as u32,
        stranded: one.stranded as u32,
    });
    Ok(pb::GetCapacityResponse { blocks: blocks.collect(), segments: segments.collect(), stale })
}
