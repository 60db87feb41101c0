//! An investigation from its opening to its end, and what it means for the job that waits for it.

use std::sync::Arc;

use super::RefusalKind::{Conflict, Full, Invalid};
use super::launch::last_attempt;
use super::{Change, Refusal};
use crate::command::{BeginSearch, CheckNodes, Conclude, Excuse, InquiryStep, Investigate, Pursue};
use crate::{
    AttemptId, Failure, Investigation, InvestigationId, Job, JobState, Liveness, Member, NodeName, Outcome, Search,
    Trigger, limits,
};

impl Change<'_> {
    pub(super) fn check_nodes(&mut self, CheckNodes { nodes }: CheckNodes) -> Result<InvestigationId, Refusal> {
        nodes.iter().try_for_each(|name| self.known(name).map(drop))?;
        if self.state.config().group_checks.is_empty() {
            return Err(Conflict.because("the cluster's configuration has no [group_checks.NAME] table"));
        }
        let requests = self.state.investigations().filter(|one| one.trigger == Trigger::Request);
        if requests.filter(|one| one.ended_at.is_none()).count() >= limits::CHECK_REQUESTS {
            return Err(Full.because(format!("{} checks are in progress, which is the limit", limits::CHECK_REQUESTS)));
        }
        Ok(self.open_investigation(Trigger::Request, nodes, None))
    }

    pub(super) fn investigate(&mut self, Investigate { trigger, trays, job }: Investigate) -> Result<(), Refusal> {
        let Some(id) = job else {
            self.open_investigation(trigger, trays, None);
            return Ok(());
        };
        let has_crashed = |job: &&Arc<Job>| job.live_attempt().is_some_and(|(_, attempt)| attempt.has_crashed());
        let job = self.state.job(id).filter(has_crashed).filter(|job| job.investigation.is_none());
        let mut job = Job::clone(job.ok_or_else(|| Conflict.because(format!("job {id} has moved on")))?);
        job.investigation = Some(self.open_investigation(trigger, trays, Some(&job)));
        self.save(job);
        Ok(())
    }

    pub(super) fn open_investigation(
        &mut self,
        trigger: Trigger,
        mut trays: Vec<NodeName>,
        job: Option<&Job>,
    ) -> InvestigationId {
        trays.sort_unstable();
        trays.dedup();
        let mut new = Investigation {
            id: InvestigationId(self.state.next_sequence()),
            trigger,
            job: job.map(|job| job.id),
            user: job.map(|job| job.user.clone()),
            trays: trays.clone(),
            kept: Vec::new(),
            searches: Vec::new(),
            steps: 0,
            opened_at: self.state.now(),
            ended_at: None,
        };
        self.keep_for(&mut new, &trays);
        let id = new.id;
        self.state.investigations.insert(id, Arc::new(new));
        id
    }

    /// Keeps those from work that are to be had.
    pub(super) fn keep_for(&mut self, investigation: &mut Investigation, trays: &[NodeName]) {
        for name in trays.iter().filter(|_| investigation.trigger != Trigger::Idle) {
            let node = self.state.node(name).filter(|node| node.record.kept_for.is_none());
            if node.is_some_and(|node| self.state.is_open_to_tests(node, investigation.job)) {
                self.state.edit_node(name, |node| node.record.kept_for = Some(investigation.id));
                investigation.kept.push(name.clone());
            }
        }
    }

    /// Lets go of all but the sorted `trays`.
    fn keep_only(&mut self, investigation: &mut Investigation, trays: &[NodeName]) {
        let (kept, others): (Vec<_>, Vec<_>) =
            investigation.kept.drain(..).partition(|name| trays.binary_search(name).is_ok());
        others.iter().for_each(|name| self.state.edit_node(name, |node| node.record.kept_for = None));
        investigation.kept = kept;
    }

    pub(super) fn pursue(&mut self, Pursue { investigation: id, steps, step }: Pursue) -> Result<(), Refusal> {
        let current = self.state.investigation(id).filter(|one| one.steps == steps && one.ended_at.is_none());
        let mut own = Investigation::clone(current.ok_or_else(|| Conflict.because("the investigation has moved on"))?);
        let is_searching = own.searches.last().is_some_and(|search| search.finding.is_none());
        let is_between_rounds = is_searching && own.running_tests().next().is_none();
        own.steps = steps.saturating_add(1);
        match step {
            InquiryStep::Begin(BeginSearch { check, mut suspects }) if !is_searching => {
                suspects.sort_unstable();
                // Those that an earlier check has found bad are convicted only at the end.
                let mut kept = [own.finding().bad, suspects.clone()].concat();
                kept.sort_unstable();
                self.keep_only(&mut own, &kept);
                self.keep_for(&mut own, &suspects);
                own.searches.push(Search { check, suspects, rounds: Vec::new(), finding: None });
            }
            InquiryStep::Start(round) if is_between_rounds => self.start_round(&mut own, round)?,
            InquiryStep::Score(score) if is_between_rounds => self.score_round(&mut own, score),
            InquiryStep::Find(finding) if is_between_rounds => {
                own.searches.last_mut().into_iter().for_each(|search| search.finding = Some(finding.clone()));
            }
            InquiryStep::Conclude(end) => {
                self.conclude(own, end);
                return Ok(());
            }
            _ => return Err(Invalid.because("the investigation is not ready for this step")),
        }
        self.state.investigations.insert(id, Arc::new(own));
        Ok(())
    }

    fn conclude(&mut self, mut own: Investigation, Conclude { convictions, is_abandoned }: Conclude) {
        own.running_tests().filter_map(|test| test.gang).for_each(|gang| self.stop_test(gang));
        if !is_abandoned {
            self.note_results(&own);
        }
        convictions.iter().for_each(|conviction| self.convict(conviction));
        self.keep_only(&mut own, &[]);

        let job = own.job.and_then(|id| self.state.job(id)).filter(|job| job.investigation == Some(own.id));
        if let Some((job, (id, _))) = job.and_then(|job| Some((job, job.live_attempt()?))) {
            let job = Job { investigation: None, ..Job::clone(job) };
            let culprit =
                convictions.iter().find(|one| one.at_once).map(|one| Failure::of_node(&one.node, &one.message));
            match job.state {
                JobState::Stopping => {
                    let culprit = culprit.or_else(|| self.outright_failure(&own.trays));
                    self.end_after_checks(job, id, culprit)
                }
                _ => self.start_after_checks(job, id),
            }
        }
        own.ended_at = Some(self.state.now());
        self.archive_investigation(own);
    }

    /// Of the first of these trays that is down or has a fatal trouble. No test can convict such a tray.
    fn outright_failure(&self, trays: &[NodeName]) -> Option<Failure> {
        trays.iter().filter_map(|name| self.state.node(name)).find_map(|node| {
            let fatal = node.troubles.iter().find(|found| found.trouble.fatal).map(|found| &*found.trouble.message);
            let down = (node.liveness == Liveness::Down).then_some("it went down during the group checks");
            Some(Failure::of_node(&node.name, fatal.or(down)?))
        })
    }

    /// Only those are kept that a caller or the planner looks back on.
    fn archive_investigation(&mut self, ended: Investigation) {
        match ended.trigger {
            Trigger::Request | Trigger::Crash | Trigger::Record => {
                self.state.investigations.insert(ended.id, Arc::new(ended))
            }
            Trigger::Arrival | Trigger::Idle | Trigger::BeforeStart => self.state.investigations.remove(&ended.id),
        };
        let mut past = Vec::from_iter(self.state.investigations().filter_map(|one| Some((one.ended_at?, one.id))));
        past.sort_unstable();
        for (newer, (at, id)) in past.into_iter().rev().enumerate() {
            if newer >= limits::PAST_INVESTIGATIONS || self.state.now().since(at) > limits::INVESTIGATION_MEMORY {
                self.state.investigations.remove(&id);
            }
        }
    }

    /// The attempt that crashed may now end.
    fn end_after_checks(&mut self, job: Job, attempt: AttemptId, culprit: Option<Failure>) {
        let first = job.attempt().and_then(|own| own.first_failure.as_ref());
        let last_lines = first.map(|first| first.last_lines.clone()).unwrap_or_default();
        self.save(job);
        if let Some(failure) = culprit {
            // It is refused if the crash has been excused meanwhile.
            let _ = self.excuse(Excuse { attempt, failure: Failure { last_lines, ..failure } });
        }
        if let Ok(mut job) = self.job_at(attempt, |own| own.ended_at.is_some()) {
            self.end_attempt(&mut job);
            self.save(job);
        }
    }

    /// Tells the nodes of the attempt that they have been holding, unless one of them is of no more use.
    fn start_after_checks(&mut self, mut job: Job, id: AttemptId) {
        let Some(members) = job.attempt().map(|attempt| attempt.members.clone()) else { return };
        let is_ready = |member: &&Member| {
            self.state.node(&member.node).is_some_and(|node| {
                let has_hold = node.holds.iter().any(|hold| hold.id() == id.launch(member.launch));
                has_hold && node.takes_work() && node.working_holds().all(|hold| !hold.attempt.job.is_test())
            })
        };
        // After a restore, the attempt may have run since the backup.
        let lost = members.iter().find(|member| job.may_have_run() || !is_ready(member));
        if let Some(lost) = lost {
            let conviction = self.state.node(&lost.node).and_then(|node| node.conviction());
            let cause = conviction.map_or("it went out of service during the group checks", |own| &own.message);
            let failure = Failure::of_node(&lost.node, cause);
            self.begin_stop(&mut job, Outcome::Aborted, Some(failure), None);
            return self.save(job);
        }
        let panel = self.state.panel().map(|panel| panel.generation);
        for member in members.iter() {
            self.state.edit_node(&member.node, |node| {
                for hold in node.holds.iter_mut().filter(|hold| hold.id() == id.launch(member.launch)) {
                    (hold.spare, hold.panel) = (false, panel);
                }
            });
        }
        if let Some(attempt) = last_attempt(&mut job) {
            attempt.allocated_at = self.state.now();
        }
        self.save(job);
    }
}
