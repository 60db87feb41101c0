//! Recording what an attempt has used, and keeping that record small.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::RefusalKind::Conflict;
use super::{Change, Refusal};
use crate::command::RecordUsage;
use crate::{AttemptId, Job, NodeUsage, limits};

impl Change<'_> {
    /// Only a launch that is still held can change, so one that has been added to `departed` never counts again.
    fn is_held(&self, id: AttemptId, one: &NodeUsage) -> bool {
        self.state.node(&one.node).is_some_and(|node| node.hold(id.launch(one.launch)).is_some())
    }

    pub(super) fn record_usage(&mut self, command: RecordUsage) -> Result<(), Refusal> {
        let RecordUsage { attempt: id, mut nodes, steps } = command;
        let moved_on = || Conflict.because(format!("{id} has left these nodes"));
        nodes.retain(|one| self.is_held(id, one));
        let mut job = Job::clone(self.state.job(id.job).filter(|_| !nodes.is_empty()).ok_or_else(moved_on)?);
        let is_last = job.attempt().is_some_and(|attempt| attempt.number == id.number);
        let attempt = job.attempts.iter_mut().find(|attempt| attempt.number == id.number).ok_or_else(moved_on)?;
        let attempt = Arc::make_mut(attempt);

        let usage = Arc::make_mut(attempt.usage.get_or_insert_default());
        let all = std::mem::take(&mut usage.nodes).into_iter().chain(nodes);
        let mut latest = BTreeMap::new();
        latest.extend(all.map(|one| ((one.node.clone(), one.launch), one)));
        usage.nodes = latest.into_values().collect();
        if usage.nodes.len() > attempt.members.len() + limits::PAST_LAUNCHES_KEPT {
            let members = BTreeSet::from_iter(attempt.members.iter().map(|member| (&member.node, member.launch)));
            usage.list_only(|one| members.contains(&(&one.node, one.launch)) || self.is_held(id, one));
        }
        if is_last && steps.is_some() {
            usage.steps = steps;
        }
        self.save(job);
        Ok(())
    }

    /// Before a new attempt: the last one keeps only its total, and the job keeps that of one about to be forgotten.
    pub(super) fn condense_usage(&self, job: &mut Job) {
        let oldest = job.attempts.first().filter(|_| job.attempts.len() >= limits::ATTEMPTS_KEPT);
        if let Some(usage) = oldest.and_then(|attempt| attempt.usage.as_ref()) {
            let earlier = job.forgotten_usage.as_deref().copied().unwrap_or_default();
            job.forgotten_usage = Some(Arc::new(earlier + usage.total()));
        }
        let Some(last) = job.attempts.last_mut().filter(|last| last.usage.is_some()) else { return };
        let id = AttemptId { job: job.id, number: last.number };
        let usage = Arc::make_mut(Arc::make_mut(last).usage.get_or_insert_default());
        usage.steps = None;
        usage.list_only(|one| self.is_held(id, one));
    }
}
