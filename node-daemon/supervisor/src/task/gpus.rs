//! Which of its job's GPUs a task sees, and the numbers that they go by.

use rackem_text::binding::Ids;

use super::stage::{Part, Stage};

pub struct Gpu<'a> {
    pub uuid: &'a str,
    /// Among the node's.
    pub index: u32,
    /// What CUDA calls it in the task. CUDA counts only the GPUs that it can open.
    pub number: u32,
    numa_node: Option<u32>,
}

pub fn of_job<'a>(stage: &'a Stage, part: &Part) -> Vec<Gpu<'a>> {
    numbered(stage, stage.plan.sandbox.is_some() || part.spec.container.is_some())
}

/// The job's, for a process in its sandbox.
pub fn in_sandbox(stage: &Stage) -> Vec<Gpu<'_>> {
    numbered(stage, true)
}

fn numbered(stage: &Stage, opens_only_these: bool) -> Vec<Gpu<'_>> {
    let locations = stage.plan.locality.as_ref().map_or(&[][..], |locality| &locality.gpus);
    let gpus = stage.launch.gpus.iter().zip(locations).map(|(gpu, location)| {
        let earlier = locations.iter().filter(|other| other.index < location.index).count() as u32;
        let number = if opens_only_these { earlier } else { location.index };
        Gpu { uuid: &gpu.uuid, index: location.index, number, numa_node: location.numa_node }
    });
    gpus.collect()
}

pub fn of_step<'a>(stage: &'a Stage, part: &Part) -> Vec<Gpu<'a>> {
    let is_counted =
        part.spec.shape.as_ref().is_some_and(|shape| shape.gpus_per_node.or(shape.gpus_per_task).is_some());
    let is_given = |place: &u32| part.open.own.as_ref().is_some_and(|own| own.gpus.contains(place));
    let given = (0..).zip(of_job(stage, part)).filter(|(place, _)| !is_counted || is_given(place));
    given.map(|(_, gpu)| gpu).collect()
}

/// `numa_nodes` are those of the task's CPUs.
pub fn of_task<'a>(stage: &'a Stage, part: &Part, local_rank: u32, numa_nodes: &Ids) -> Vec<Gpu<'a>> {
    let mut gpus = of_step(stage, part);
    let Some(shape) = &part.spec.shape else { return gpus };
    if let Some(each) = shape.gpus_per_task.filter(|_| !shape.shares_gpus) {
        gpus = gpus.into_iter().skip(local_rank.saturating_mul(each) as usize).take(each as usize).collect();
    }
    if let Some(mask) = shape.gpu_masks.iter().cycle().nth(local_rank as usize) {
        gpus = (0..64).zip(gpus).filter(|(bit, _)| mask >> bit & 1 == 1).map(|(_, gpu)| gpu).collect();
    }
    let is_near = |gpu: &Gpu| gpu.numa_node.is_some_and(|node| numa_nodes.contains(&node));
    if shape.closest_gpus && gpus.iter().any(is_near) {
        gpus.retain(is_near);
    }
    gpus
}
