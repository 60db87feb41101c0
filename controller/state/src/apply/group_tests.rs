//! The gangs of group checks: their start, their results, and their figures.

use std::collections::BTreeMap;
use std::sync::Arc;

use rackem_text::excerpt;

use super::RefusalKind::Conflict;
use super::{Change, Refusal};
use crate::attempt::placed;
use crate::command::{Allocate, EndTest, ScoreRound, StartRound, TrayGroup};
use crate::{
    AttemptId, Caller, Config, Figure, FigureBaseline, GroupCheck, GroupTest, Investigation, Job, JobId, JobSpec,
    Member, NodeName, Outcome, Role, Round, Shape, Span, TestResult, Trigger, limits,
};

fn spec_of(check: &GroupCheck, nodes: usize) -> JobSpec {
    JobSpec {
        name: check.name.clone(),
        first_step: check.step(),
        time_limit: Some(check.timeout),
        // It has nothing to save, and a job may be waiting.
        grace: Some(Span::ZERO),
        stall_timeout: Some(Span::ZERO),
        requeue: false,
        shape: Shape { nodes: nodes as u32, ..Shape::default() },
        account: None,
        priority: 0,
        fence_after: None,
        min_runtime: None,
        warning: None,
        retry: Default::default(),
        start_timeout: None,
        begin: None,
        comment: String::new(),
        reservation: None,
        kill_on_invalid_dep: false,
        check_first: false,
        burn_in: false,
        notify: Default::default(),
        roles: Vec::new(),
        recovery: Default::default(),
        resize: None,
    }
}

impl Change<'_> {
    pub(super) fn start_round(&mut self, own: &mut Investigation, round: StartRound) -> Result<(), Refusal> {
        let check = own.searches.last().and_then(|search| self.state.config().group_check(&search.check));
        let check = check.cloned().ok_or_else(|| Conflict.because("the group check has been removed"))?;
        let mut tests = Vec::new();
        for TrayGroup { trays } in round.groups {
            self.keep_for(own, &trays);
            let gang = self.members_of_test(own, &trays).map(|members| self.start_test(own, &check, members));
            let blocks = || trays.iter().filter_map(|name| self.state.node(name)).map(|node| &node.block);
            tests.push(GroupTest {
                spans_blocks: blocks().any(|block| Some(block) != blocks().next()),
                gang,
                result: gang.is_none().then_some(TestResult::Untested),
                figure: None,
                note: if gang.is_none() { "a node or an IMEX channel was not free".into() } else { String::new() },
                trays,
            });
        }
        if let Some(search) = own.searches.last_mut() {
            search.rounds.push(Round { tests, is_scored: false });
        }
        Ok(())
    }

    /// Each has all of its node, even if that is a job's spare. `None` unless all are free, and have channels.
    fn members_of_test(&self, own: &Investigation, trays: &[NodeName]) -> Option<Vec<Member>> {
        let keeper = Some(own.id).filter(|_| own.trigger != Trigger::Idle);
        let nodes: Vec<_> = trays.iter().map(|name| self.state.node(name)).collect::<Option<_>>()?;
        let limit = nodes.iter().map(|node| node.inventory.imex_channels).min()?;
        let (mut channels, mut members) = (BTreeMap::new(), Vec::new());
        for node in nodes {
            let is_free = node.record.kept_for == keeper && node.working_holds().next().is_none();
            if !is_free || !self.state.is_open_to_tests(node, own.job) {
                return None;
            }
            let channel = channels
                .entry(node.domain())
                .or_insert_with_key(|domain| self.state.free_channels(domain, limit).next());
            members.push(Member::new(node, node.block.clone(), 0, node.inventory.total(), (*channel)?));
        }
        Some(members)
    }

    fn start_test(&mut self, own: &Investigation, check: &GroupCheck, members: Vec<Member>) -> JobId {
        let id = JobId(JobId::FIRST_TEST.0 + self.state.next_sequence());
        // A restored backup gives out ids again, and the epoch keeps those gangs apart on the nodes.
        let attempt = AttemptId { job: id, number: self.state.cluster().map_or(1, |cluster| cluster.epoch as u32) };
        let user = Caller { user: check.user.as_deref().unwrap_or(GroupCheck::USER).into(), role: Role::User };
        let job =
            Job { id, investigation: Some(own.id), ..self.new_job(&user, Arc::new(spec_of(check, members.len()))) };
        self.take_holds(attempt, placed(&members), false);
        // The scheduler counts an extra's node as free, and stops the extra when it needs that.
        for member in members.iter().filter(|_| own.trigger == Trigger::Idle) {
            self.state.edit_node(&member.node, |node| {
                node.holds.iter_mut().filter(|hold| hold.attempt == attempt).for_each(|hold| hold.extra = true);
            });
        }
        let allocation = Allocate { attempt, members: Arc::new(members), spares: Arc::default() };
        self.begin_attempt(job, allocation, Default::default());
        id
    }

    pub(super) fn end_test(&mut self, EndTest { gang, result, figure, note }: EndTest) -> Result<(), Refusal> {
        let job = self.state.job(gang).filter(|job| gang.is_test() && job.active_attempt().is_some()).cloned();
        let job = job.ok_or_else(|| Conflict.because("the test has been stopped"))?;
        self.note_test_result(&job, result, figure, &note);
        self.stop_test(gang);
        Ok(())
    }

    pub(super) fn stop_test(&mut self, gang: JobId) {
        if let Some(mut job) =
            self.state.job(gang).filter(|job| job.active_attempt().is_some()).map(|job| Job::clone(job))
        {
            self.begin_stop(&mut job, Outcome::Cancelled, None, None);
            self.save(job);
        }
    }

    /// Writes a test's gang, which leaves the state with its one attempt. Whatever else stops it leaves it untested.
    pub(super) fn save_test(&mut self, job: Job) {
        if job.active_attempt().is_none() {
            let failure = job.attempt().and_then(|attempt| attempt.first_failure.as_ref());
            let note = failure.map_or_else(|| "it was stopped".into(), ToString::to_string);
            self.note_test_result(&job, TestResult::Untested, None, &note);
        }
        self.state.put_test(job.id, job.state.has_nodes().then(|| Arc::new(job)));
    }

    /// Unless it has one.
    fn note_test_result(&mut self, gang: &Job, result: TestResult, figure: Option<Figure>, note: &str) {
        let is_own = |test: &GroupTest| test.gang == Some(gang.id);
        let own = gang.investigation.and_then(|id| self.state.investigations.get_mut(&id));
        let Some(own) = own.filter(|own| own.running_tests().any(is_own)) else { return };
        let round = Arc::make_mut(own).searches.last_mut().and_then(|search| search.rounds.last_mut());
        if let Some(test) = round.and_then(|round| round.tests.iter_mut().find(|test| is_own(test))) {
            (test.result, test.figure, test.note) = (Some(result), figure, excerpt(note, limits::TEST_NOTE_BYTES));
        }
    }

    pub(super) fn score_round(&mut self, own: &mut Investigation, ScoreRound { slow }: ScoreRound) {
        let Some(search) = own.searches.last_mut() else { return };
        let Some(round) = search.rounds.last_mut() else { return };
        round.is_scored = true;
        for place in slow {
            round.tests.get_mut(place as usize).into_iter().for_each(|test| test.result = Some(TestResult::Slow));
        }
        for test in round.tests.iter().filter(|test| test.result == Some(TestResult::Passed)) {
            test.figure.into_iter().for_each(|figure| self.remember_figure(&search.check, test, figure));
        }
    }

    /// The baseline that has gone unused for the longest is forgotten first.
    fn remember_figure(&mut self, check: &str, test: &GroupTest, figure: Figure) {
        let all = Arc::make_mut(&mut self.state.header.baselines);
        let mut baseline = match all.iter().position(|known| known.is_for(check, test)) {
            Some(place) => all.remove(place),
            None => {
                let (trays, spans_blocks) = (test.trays.len() as u32, test.spans_blocks);
                FigureBaseline { check: check.into(), trays, spans_blocks, figures: Vec::new() }
            }
        };
        baseline.figures.push(figure);
        baseline.figures.drain(..baseline.figures.len().saturating_sub(limits::FIGURES_KEPT));
        all.push(baseline);
        all.drain(..all.len().saturating_sub(limits::BASELINES));
    }

    /// Another command's figures are nothing to compare with.
    pub(super) fn forget_stale_figures(&mut self, earlier: &Config) {
        let config = self.state.config().clone();
        let step = |config: &Config, name: &str| config.group_check(name).map(GroupCheck::step);
        Arc::make_mut(&mut self.state.header.baselines)
            .retain(|one| step(earlier, &one.check) == step(&config, &one.check));
    }
}
