//! Which jobs a cap on GPUs or a closed partition holds back, and how large it lets the others be.
//!
//! Extras hold back no job. A job that needs their part of a cap claims its nodes, and starts once they have left.
//!
//! The state keeps the tally. With no caps, each function here costs one test.

use std::borrow::Cow;

use rackem_state::{Cap, GpuCap, Job, Member, Shape, gpus_of};

use crate::cluster::Capacity;
use crate::queue::JobClass;

/// A whole node counts as the largest of its partition, since the nodes have yet to be chosen.
fn gpus_per_node(role: &Shape, capacity: &Capacity) -> u64 {
    let whole = || capacity.terrain(role.partition.as_deref()).map_or(0, |terrain| terrain.most_gpus);
    role.ask.gpus.unwrap_or_else(whole).into()
}

/// The GPUs of the job's least size, with its spares.
pub(crate) fn least_gpus(shape: &Shape, capacity: &Capacity) -> u64 {
    shape.placed_roles().map(|(_, role)| u64::from(role.nodes) * gpus_per_node(role, capacity)).sum()
}

/// What keeps a queued job from starting. Nothing keeps one from restarting in place, and only a closed partition
/// stops one whose victims have been told to leave.
#[inline]
pub(crate) fn cap_on<'a>(job: &'a Job, capacity: &'a Capacity) -> Option<Cap<'a>> {
    if !capacity.state().has_caps() || job.kept.is_some() {
        return None;
    }
    let gpus = if job.firm_claim().is_some() { 0 } else { least_gpus(&job.spec.shape, capacity) };
    capacity.state().cap_on(job, gpus)
}

/// The jobs of a class have one shape and are under the same caps.
#[inline]
pub(crate) fn holds_back(class: &JobClass, capacity: &Capacity) -> bool {
    capacity.state().has_caps() && class.first_job().is_some_and(|job| cap_on(job, capacity).is_some())
}

/// The caps under which other jobs' extras must leave before this job starts.
#[inline]
pub(crate) fn filled_by_extras<'a>(job: &'a Job, capacity: &Capacity) -> Vec<GpuCap<'a>> {
    if !capacity.state().has_caps() || job.kept.is_some() {
        return Vec::new();
    }
    let needs = least_gpus(&job.spec.shape, capacity);
    let mut caps = capacity.state().gpu_caps_on(job);
    caps.retain(|cap| cap.extras > 0 && needs > cap.unused());
    caps
}

pub(crate) fn waits_for_extras(job: &Job, capacity: &Capacity) -> bool {
    !filled_by_extras(job, capacity).is_empty()
}

/// The most GPUs that the job may have while all other jobs keep theirs. `None` if it is under no cap.
fn unused(job: &Job, capacity: &Capacity) -> Option<u64> {
    capacity.state().gpu_caps_on(job).iter().map(GpuCap::unused).min()
}

fn allows(job: &Job, gpus: u64, capacity: &Capacity) -> bool {
    capacity.state().config().closed_partition(&job.spec.shape).is_none()
        && unused(job, capacity).is_none_or(|most| gpus <= most)
}

/// Whether the job may start on these members.
pub(crate) fn may_have(job: &Job, members: &[Member], capacity: &Capacity) -> bool {
    !capacity.state().has_caps() || allows(job, gpus_of(members.iter()), capacity)
}

/// Whether a running job may have these members too.
pub(crate) fn may_add(job: &Job, members: &[Member], capacity: &Capacity) -> bool {
    !capacity.state().has_caps() || allows(job, job.gpus_under_caps() + gpus_of(members.iter()), capacity)
}

/// The job's shape, with its ranges cut to what its caps leave. The roles take that in turn, as they do nodes.
pub(crate) fn largest_shape<'a>(job: &'a Job, capacity: &Capacity) -> Cow<'a, Shape> {
    let (state, shape) = (capacity.state(), job.shape());
    if !state.has_caps() || !shape.has_range() {
        return Cow::Borrowed(shape);
    }
    if state.config().closed_partition(shape).is_some() {
        return Cow::Owned(shape.map_roles(|role| Shape { most: None, ..role.clone() }));
    }
    let Some(most) = unused(job, capacity) else { return Cow::Borrowed(shape) };
    let mut left = most.saturating_sub(least_gpus(shape, capacity));
    Cow::Owned(shape.map_roles(|role| {
        let gpus_per_step = u64::from(role.step()) * gpus_per_node(role, capacity);
        let wanted = u64::from((role.largest() - role.nodes) / role.step());
        let steps = left.checked_div(gpus_per_step).map_or(wanted, |affordable| affordable.min(wanted));
        left -= steps * gpus_per_step;
        Shape { most: (steps > 0).then(|| role.nodes + steps as u32 * role.step()), ..role.clone() }
    }))
}
