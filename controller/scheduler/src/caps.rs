//! Which jobs a cap on GPUs or a closed partition holds back, and how large it lets the others be.
//!
//! The state keeps the tally. With no caps, each function here costs one test.

use std::borrow::Cow;

use rackem_state::{Cap, Job, Member, Shape};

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
    capacity.state().cap_on(job, gpus, capacity.nodes.most_gpus)
}

/// The jobs of a class have one shape and are under the same caps.
#[inline]
pub(crate) fn holds_back(class: &JobClass, capacity: &Capacity) -> bool {
    capacity.state().has_caps() && class.first_job().is_some_and(|job| cap_on(job, capacity).is_some())
}

fn gpus_of(members: &[Member]) -> u64 {
    members.iter().map(|member| u64::from(member.resources.gpus.count())).sum()
}

/// Whether the job may start on these members.
pub(crate) fn may_have(job: &Job, members: &[Member], capacity: &Capacity) -> bool {
    let state = capacity.state();
    !state.has_caps() || state.cap_on(job, gpus_of(members), capacity.nodes.most_gpus).is_none()
}

/// Whether a running job may have these members too.
pub(crate) fn may_add(job: &Job, members: &[Member], capacity: &Capacity) -> bool {
    let (state, per_node) = (capacity.state(), capacity.nodes.most_gpus);
    !state.has_caps() || state.cap_on(job, job.gpus_under_caps(per_node) + gpus_of(members), per_node).is_none()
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
    let Some(cap) = state.tightest_cap(job, capacity.nodes.most_gpus) else { return Cow::Borrowed(shape) };
    let mut left = cap.room().saturating_sub(least_gpus(shape, capacity));
    Cow::Owned(shape.map_roles(|role| {
        let gpus_per_step = u64::from(role.step()) * gpus_per_node(role, capacity);
        let wanted = u64::from((role.largest() - role.nodes) / role.step());
        let steps = left.checked_div(gpus_per_step).map_or(wanted, |affordable| affordable.min(wanted));
        left -= steps * gpus_per_step;
        Shape { most: (steps > 0).then(|| role.nodes + steps as u32 * role.step()), ..role.clone() }
    }))
}
