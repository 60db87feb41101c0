//! Words for the parts of a running job that are not running.

use rackem_state::{Job, Slice, SliceState};
use rackem_text::count;

use super::attempts::describe_failure;

/// Such as `segment 2 of decode`.
pub fn slice_name(job: &Job, slice: &Slice) -> String {
    let role = job.spec.role(slice.first.role);
    let own = match role.shape.ranked().segment {
        Some(size) if size == slice.nodes => format!("segment {}", slice.first.rank / size),
        _ if slice.nodes == 1 => format!("node {}", slice.first.rank),
        _ => return role.name.map_or("the gang".into(), |name| format!("the role {name}")),
    };
    role.name.map(|name| format!("{own} of {}", rackem_text::role_label(name))).unwrap_or(own)
}

/// Why it last stopped, unless it has never.
pub fn slice_ending(job: &Job, slice: &Slice) -> Option<String> {
    let by = slice.stopped.as_ref().and_then(|stopped| stopped.by.as_ref()).map(|by| format!("it gave way to {by}"));
    slice.failure.as_ref().map(|failure| describe_failure(job, failure)).or(by)
}

/// `None` if all of its smallest size is at work.
pub(super) fn reason(job: &Job) -> Option<String> {
    let is_away = |slice: &&std::sync::Arc<Slice>| {
        !slice.extra && !matches!(slice.state, SliceState::Running | SliceState::Completed)
    };
    let mut away = job.attempt()?.slices.list.iter().filter(is_away);
    let first = away.next()?;
    let doing = match first.state {
        SliceState::Stopping => "is stopping",
        SliceState::Waiting if first.not_before.is_some() => "backs off",
        SliceState::Waiting if !first.claim.is_empty() => "waits for others to leave its new nodes",
        SliceState::Waiting => "waits for nodes",
        _ => "is starting again",
    };
    let others = Some(away.count()).filter(|others| *others > 0);
    let others = others.map(|others| format!(" (and {} with it)", count(others, "other"))).unwrap_or_default();
    let cause = slice_ending(job, first).map(|cause| format!("; it stopped for {cause}")).unwrap_or_default();
    Some(format!("{} {doing}{others}{cause}", slice_name(job, first)))
}
