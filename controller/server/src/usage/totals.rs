//! Puts totals in the log, in entries that the planner is writing anyway: when a node is released, falls silent or
//! has rebooted.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use rackem_proto::SAMPLED_STEPS;
use rackem_proto::api::Usage;
use rackem_state::command::RecordUsage;
use rackem_state::{AttemptId, Command, Liveness, NodeUsage, ResourceUsage, State};

use super::{Samples, Seat, steps_of};

pub fn stored(usage: Usage) -> ResourceUsage {
    let thousandths = |value: f64| (value * 1e3).round() as u64;
    ResourceUsage {
        cpu_ms: usage.cpu_s.map(thousandths),
        system_cpu_ms: usage.system_cpu_s.map(thousandths),
        max_memory: usage.max_memory_bytes,
        gpu_ms: thousandths(usage.gpu_s()),
        busy_gpu_ms: thousandths(usage.busy_gpu_s()),
        idle_gpu_ms: thousandths(usage.idle_gpu_s()),
        max_gpu_memory: usage.max_gpu_memory_bytes,
        energy_mj: usage.energy_j.map(thousandths),
    }
}

/// The launches that these commands end, or after which the leader may hear no more of them.
fn leaving(state: &State, plan: &[Command]) -> BTreeMap<AttemptId, BTreeSet<Seat>> {
    let mut leaving = BTreeMap::<AttemptId, BTreeSet<Seat>>::new();
    for command in plan {
        let lost = match command {
            Command::Release(release) => {
                let seats = release.nodes.iter().map(|freed| (freed.node.clone(), freed.launch));
                leaving.entry(release.attempt).or_default().extend(seats);
                None
            }
            Command::SetLiveness(set) if set.liveness != Liveness::Alive => state.node(&set.node),
            Command::Register(new) => state.node(&new.node).filter(|known| known.boot_id != new.boot_id),
            _ => None,
        };
        let Some(node) = lost else { continue };
        for hold in node.working_holds() {
            leaving.entry(hold.attempt).or_default().insert((node.name.clone(), hold.launch));
        }
    }
    leaving
}

/// The plan, after the records that must precede it.
pub fn ahead_of(samples: &Samples, state: &State, plan: Vec<Command>) -> Vec<Command> {
    if !state.at_level(3) {
        return plan;
    }
    let record = |(attempt, seats): (AttemptId, BTreeSet<Seat>)| {
        let (job, heard) = (state.job(attempt.job)?, samples.seats(attempt)?);
        let of_seat =
            |seat: Seat| Some(NodeUsage { usage: stored(heard.get(&seat)?.usage), node: seat.0, launch: seat.1 });
        let nodes = Vec::from_iter(seats.into_iter().filter_map(of_seat));
        let mut steps = steps_of(&heard);
        steps.steps.truncate(SAMPLED_STEPS);
        // Once the attempt has ended only its stragglers are remembered, and their share must not replace the whole.
        let logged = job.attempt_numbered(attempt.number).and_then(|attempt| attempt.usage.as_ref()?.steps.as_ref());
        let may_replace = state.live_job(attempt).is_some() || logged.is_none();
        let steps = Some(steps.encode_to_vec()).filter(|bytes| may_replace && !bytes.is_empty()).map(Into::into);
        (!nodes.is_empty()).then_some(Command::RecordUsage(RecordUsage { attempt, nodes, steps }))
    };
    leaving(state, &plan).into_iter().filter_map(record).chain(plan).collect()
}
