//! A job's usage as clients see it: the totals in the state, brought up to date by the leader's samples.

use std::collections::BTreeMap;

use prost::Message;
use rackem_proto::api as pb;
use rackem_proto::node::StepUsages;
use rackem_state::{Attempt, Job, Member, ResourceUsage};

use super::parts::role_name;
use crate::usage::Live;
use crate::usage::totals::stored;

fn shown(usage: ResourceUsage) -> pb::Usage {
    let whole = |thousandths: u64| thousandths as f64 / 1e3;
    let is_sampled = usage.gpu_ms > 0;
    pb::Usage {
        cpu_s: usage.cpu_ms.map(whole),
        system_cpu_s: usage.system_cpu_ms.map(whole),
        max_memory_bytes: usage.max_memory,
        summed_memory_bytes: None,
        gpu_s: is_sampled.then_some(whole(usage.gpu_ms)),
        idle_gpu_s: is_sampled.then_some(whole(usage.idle_gpu_ms)),
        gpu_busy_pct: is_sampled.then(|| (1e3 * usage.busy_gpu_ms as f64 / usage.gpu_ms as f64).round() / 10.0),
        max_gpu_memory_bytes: usage.max_gpu_memory,
        energy_j: usage.energy_mj.map(whole),
    }
}

/// One for each of the job's attempts. `live` is of the last.
pub fn of_attempts(job: &Job, live: &Live) -> Vec<ResourceUsage> {
    let logged = |attempt: &Attempt| attempt.usage.as_ref().map(|usage| usage.total()).unwrap_or_default();
    let mut totals = Vec::from_iter(job.attempts.iter().map(|attempt| logged(attempt)));
    let Some(last) = totals.last_mut().filter(|_| !live.seats.is_empty()) else { return totals };
    *last = live.seats.values().fold(ResourceUsage::default(), |all, seat| all + stored(seat.usage));
    if let Some(usage) = job.attempt().and_then(|attempt| attempt.usage.as_ref()) {
        let unheard = usage.nodes.iter().filter(|one| !live.seats.contains_key(&(one.node.clone(), one.launch)));
        *last = unheard.fold(*last + usage.departed, |all, one| all + one.usage);
    }
    totals
}

fn total(job: &Job, attempts: &[ResourceUsage]) -> pb::Usage {
    shown(attempts.iter().fold(job.forgotten_usage.as_deref().copied().unwrap_or_default(), |all, one| all + *one))
}

fn logged_steps(job: &Job) -> StepUsages {
    let bytes = job.attempt().and_then(|attempt| attempt.usage.as_ref()?.steps.as_deref());
    bytes.and_then(|bytes| StepUsages::decode(bytes).ok()).unwrap_or_default()
}

pub fn fill_job(view: &mut pb::Job, job: &Job, live: &Live) {
    let attempts = of_attempts(job, live);
    view.usage = Some(total(job, &attempts));
    view.script_usage = live.steps.script.or_else(|| logged_steps(job).script);
    for (attempt, usage) in view.attempts.iter_mut().zip(attempts) {
        attempt.usage = Some(shown(usage));
    }
}

/// For the steps that run, and those that were cut short. The others' records have theirs.
pub fn fill_steps(records: &mut [pb::StepRecord], job: &Job, live: &Live) {
    let (logged, mut known) = (logged_steps(job), BTreeMap::new());
    known.extend(logged.steps.iter().chain(&live.steps.steps).map(|one| ((one.role.as_str(), one.step), one.usage)));
    for record in records {
        let sampled = known.get(&(record.role.as_str(), record.step)).copied().flatten();
        record.usage = record
            .usage
            .or(sampled)
            .map(|usage| pb::Usage { summed_memory_bytes: usage.summed_memory_bytes, ..shown(stored(usage)) });
    }
}

/// Without its history.
pub fn by_node(job: &Job, live: &Live) -> pb::GetJobUsageResponse {
    let logged = job.attempt().and_then(|attempt| attempt.usage.as_ref());
    let of_member = |member: &Member| {
        let heard = live.seats.get(&(member.node.clone(), member.launch));
        let usage = heard.map(|seat| stored(seat.usage)).or_else(|| logged?.of_launch(&member.node, member.launch));
        pb::NodeUsage {
            name: member.node.to_string(),
            role: role_name(job, member.role),
            usage: Some(shown(usage.unwrap_or_default())),
            now: heard.and_then(|seat| seat.now),
        }
    };
    let members = job.attempt().into_iter().flat_map(|attempt| attempt.members.iter());
    pb::GetJobUsageResponse {
        usage: Some(total(job, &of_attempts(job, live))),
        now: pb::CurrentUsage::of_all(live.seats.values().filter_map(|seat| seat.now)),
        nodes: members.filter(|member| !(member.vacant && member.extra)).map(of_member).collect(),
        ..Default::default()
    }
}
