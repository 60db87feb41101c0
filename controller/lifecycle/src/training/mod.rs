//! Follows the steps that jobs report, and decides when the log is told.
//!
//! The leader's memory has the latest. A new leader goes on from what was logged, and from the nodes' next reports.

mod steps;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rackem_state::command::RecordTraining;
use rackem_state::{Attempt, AttemptId, Command, Hold, Job, JobId, NodeName, Span, Time, Training};

use self::steps::{Circumstances, Disruption};
pub use self::steps::{StepReport, StepReportKind};
use crate::Progress;
use crate::gangs::View;

/// The least time between two records of a running attempt.
const SHORTEST_INTERVAL: Span = Span::secs(5);
/// Steps wait a quarter of the time that the attempt has trained, and no longer than this.
const LONGEST_INTERVAL: Span = Span::minutes(1);
/// With very many attempts that report, the intervals are this long for each. That bounds the cluster's records to 50 a
/// second for checkpoints, and 10 for steps.
const CHECKPOINT_SPACING: Span = Span(20);
const STEP_SPACING: Span = Span(100);

/// An attempt that has reported lately.
struct Followed {
    training: Training,
    logged_at: Option<Time>,
    wake: Time,
    is_logged_since_stop: bool,
    /// A node has sent its last report since the last record.
    has_last_report: bool,
}

#[derive(Default)]
pub(crate) struct Recorder {
    followed: BTreeMap<AttemptId, Followed>,
    wakes: BTreeSet<(Time, AttemptId)>,
}

impl Recorder {
    pub fn next_wake(&self) -> Option<Time> {
        self.wakes.first().map(|(time, _)| *time)
    }

    pub fn plan(&mut self, view: View, changed_jobs: &[JobId], changed_nodes: &BTreeSet<NodeName>) -> Vec<Command> {
        if !view.state.at_level(3) {
            return Vec::new();
        }
        let mut due = BTreeSet::from_iter(self.wakes.iter().take_while(|(at, _)| *at <= view.now).map(|(_, id)| *id));
        for &job in changed_jobs {
            let own = self.followed.range(AttemptId { job, number: 0 }..=AttemptId { job, number: u32::MAX });
            due.extend(own.map(|(id, _)| *id));
        }
        let mut news: BTreeMap<AttemptId, Vec<(&Hold, &Progress)>> = BTreeMap::new();
        for node in changed_nodes.iter().filter_map(|name| view.state.node(name)) {
            for hold in node.working_holds() {
                let progress = view.progress(&node.name, hold.id()).filter(|own| !own.step_reports.is_empty());
                if let Some(progress) = progress.filter(|_| view.state.holder(hold).is_some()) {
                    news.entry(hold.attempt).or_default().push((hold, progress));
                }
            }
        }
        for (id, reports) in news {
            if let Some(job) = view.state.job(id.job) {
                self.hear(job, id, &reports, view.now);
                due.insert(id);
            }
        }
        due.into_iter().filter_map(|id| self.record_if_due(view, id)).collect()
    }

    fn hear(&mut self, job: &Job, id: AttemptId, news: &[(&Hold, &Progress)], now: Time) {
        let Some(attempt) = job.attempt_numbered(id.number) else { return };
        let mut reports = Vec::new();
        for (hold, own) in news {
            let Some(launched_at) = job.commit_of(hold) else { continue };
            // The node's clock is known only roughly.
            let timed =
                own.step_reports.iter().map(|report| StepReport { at: report.at.min(now).max(launched_at), ..*report });
            reports.extend(timed.map(|report| (report, launched_at)));
        }
        reports.sort_by_key(|(report, _)| report.at);
        let Some((first, _)) = reports.first() else { return };
        let followed = self.followed.entry(id).or_insert_with(|| Followed {
            training: attempt.training.as_deref().cloned().unwrap_or_else(|| Training::begin(first.step, first.at)),
            logged_at: None,
            wake: now,
            is_logged_since_stop: false,
            has_last_report: false,
        });
        followed.has_last_report |= news.iter().any(|(_, own)| own.gone);
        let disruption = Disruption::latest(attempt);
        for (report, launched_at) in reports {
            steps::note(&mut followed.training, report, Circumstances { launched_at, disruption });
        }
    }

    /// Also forgets an attempt of which the log has known all for a whole interval.
    fn record_if_due(&mut self, view: View, id: AttemptId) -> Option<Command> {
        let crowd = self.followed.len() as u64;
        let mut followed = self.followed.remove(&id)?;
        self.wakes.remove(&(followed.wake, id));
        let attempt = view.state.job(id.job)?.attempt_numbered(id.number).filter(|one| one.committed_at.is_some())?;
        let is_news = attempt.training.as_deref() != Some(&followed.training);
        let due_at = followed.logged_at.map_or(view.now, |at| at + interval(attempt, &followed.training, crowd));
        // A job may train on for all of its grace period, so only what may be its last word skips the interval.
        let has_saved = attempt.training.as_ref().and_then(|logged| logged.saved) != followed.training.saved;
        let may_be_last = !followed.is_logged_since_stop || has_saved || followed.has_last_report;
        let is_urgent = attempt.ended_at.is_some() || (attempt.stopped.is_some() && is_news && may_be_last);
        let is_due = due_at <= view.now || is_urgent;
        if is_due && !is_news {
            return None;
        }
        let record = is_due.then(|| RecordTraining { attempt: id, training: Arc::new(followed.training.clone()) });
        if is_due {
            followed.logged_at = Some(view.now);
            followed.is_logged_since_stop = attempt.stopped.is_some();
            followed.has_last_report = false;
        }
        // A record that has not reached the state by then is made again.
        followed.wake = if is_due { view.now + SHORTEST_INTERVAL } else { due_at };
        self.wakes.insert((followed.wake, id));
        self.followed.insert(id, followed);
        record.map(Command::RecordTraining)
    }
}

/// How long after the attempt's last record the next may come, while this many attempts report.
fn interval(attempt: &Attempt, training: &Training, crowd: u64) -> Span {
    // Preemption and refunds go by the checkpoint.
    if attempt.training.as_ref().is_none_or(|logged| logged.saved != training.saved) {
        return SHORTEST_INTERVAL.max(Span(CHECKPOINT_SPACING.0 * crowd));
    }
    let trained = training.last_at.since(training.began_at);
    Span(trained.0 / 4).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL).max(Span(STEP_SPACING.0 * crowd))
}
