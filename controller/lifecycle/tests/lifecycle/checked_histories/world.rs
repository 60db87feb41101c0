//! What is true of the trays and the check, and the loop that takes their reports to the planner.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rackem_lifecycle::{Blame, Planner, Progress, Report, ReportedFailure};
use rackem_state::*;

use super::judge;
use crate::rig::Rig;

pub const TEAMS: [&str; 3] = ["a", "b", "c"];

/// What the check does in a test that starts now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Check {
    Works,
    CannotRun,
    FailsEverywhere,
    HangsEverywhere,
}

struct TestRun {
    /// `None` if it hangs.
    ends_at: Option<Time>,
    status: u32,
}

pub struct World {
    pub rig: Rig,
    pub has_budgets: bool,
    /// Every test and every gang with one of these fails.
    pub bad: BTreeSet<NodeName>,
    pub check: Check,
    /// In seconds.
    pub longest_test: u32,
    /// Of the trays that have rebooted.
    pub boot_ids: BTreeMap<NodeName, String>,
    /// When each tray was last bad, silent, rebooted, sick or emptied by an operator.
    pub harmed_at: BTreeMap<NodeName, Time>,
    tests: BTreeMap<JobId, TestRun>,
    /// The last report that this planner has had from each tray.
    sent: BTreeMap<NodeName, Report>,
    dice: TestRng,
    narrates: bool,
}

impl World {
    pub fn new(seed: u64, narrates: bool) -> World {
        let mut dice = TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4));
        let racks: &[u32] = [&[6, 5, 4][..], &[8], &[6, 6], &[7, 2, 1]][dice.next_u32() as usize % 4];
        let mut world = World {
            rig: Rig::new(racks),
            has_budgets: dice.next_u32().is_multiple_of(2),
            bad: BTreeSet::new(),
            check: Check::Works,
            longest_test: [0, 10, 40][dice.next_u32() as usize % 3],
            boot_ids: BTreeMap::new(),
            harmed_at: BTreeMap::new(),
            tests: BTreeMap::new(),
            sent: BTreeMap::new(),
            dice,
            narrates,
        };
        let mut config = String::new();
        if world.has_budgets {
            config += "[policy]\nmax_min_runtime = '5m'\n[budgets.a]\n[budgets.b]\n[budgets.c]\n";
        }
        for name in world.pick(&[&["ring"][..], &["ring"], &["ring", "tree"]]) {
            let interval = world.pick(&["0s", "3m", "1d"]);
            config += &format!("[group_checks.{name}]\nrun = 'check'\ntimeout = '1m'\ninterval = '{interval}'\n");
        }
        world.rig.configure(&config);
        world.fail_over();
        // It takes more than three to reach the limit on the trays that are out at once.
        for _ in 0..world.pick(&[0, 1, 1, 1, 2, 2, 2, 6]) {
            let tray = world.any_tray();
            world.bad.insert(tray);
        }
        world.tell(format_args!("racks of {racks:?}, of which {:?} are bad\n{config}", world.bad));
        world
    }

    pub fn state(&self) -> &State {
        &self.rig.bench.state
    }

    pub fn now(&self) -> Time {
        self.rig.bench.now
    }

    pub fn below(&mut self, end: u32) -> u32 {
        self.dice.next_u32() % end
    }

    pub fn one_in(&mut self, odds: u32) -> bool {
        self.below(odds) == 0
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u32) as usize].clone()
    }

    pub fn trays(&self) -> Vec<NodeName> {
        self.state().nodes().map(|node| node.name.clone()).collect()
    }

    pub fn any_tray(&mut self) -> NodeName {
        self.pick(&self.trays())
    }

    pub fn tell(&self, text: std::fmt::Arguments) {
        if self.narrates {
            println!("{} {text}", self.now().0 / 1_000);
        }
    }

    pub fn fail_over(&mut self) {
        self.rig.planner = Planner::new(self.now());
        self.sent.clear();
    }

    /// A test's result is settled as it starts.
    fn start_tests(&mut self) {
        let state = self.state().clone();
        let holds = state.nodes().flat_map(|node| &node.holds).filter(|hold| hold.attempt.job.is_test());
        for job in holds.filter_map(|hold| state.holder(hold)) {
            let attempt = job.attempt().expect("a test has an attempt");
            if attempt.committed_at.is_none() || self.tests.contains_key(&job.id) {
                continue;
            }
            let is_broken = |tray| self.bad.contains(tray) || self.rig.silent.contains(tray);
            let status = match self.check {
                Check::Works => u32::from(attempt.members.iter().any(|member| is_broken(&member.node))),
                Check::CannotRun => 75,
                Check::FailsEverywhere | Check::HangsEverywhere => 1,
            };
            let takes = Span::secs(self.below(self.longest_test + 1).into());
            let ends_at = (self.check != Check::HangsEverywhere).then(|| self.now() + takes);
            self.tests.insert(job.id, TestRun { ends_at, status });
        }
    }

    /// The status with which the tasks of a started launch have exited, where the secrets decide that.
    fn status(&self, node: &Node, hold: &Hold) -> Option<u32> {
        if let Some(test) = self.tests.get(&hold.attempt.job) {
            return test.ends_at.filter(|end| *end <= self.now()).map(|_| test.status);
        }
        let job = self.state().job(hold.attempt.job)?;
        let members = &job.attempt_numbered(hold.attempt.number)?.members;
        // In a plain gang it is not the bad tray that shows the crash.
        let crashes = match job.spec.has_slices() {
            true => self.bad.contains(&node.name),
            false => hold.rank == 0 && members.iter().any(|member| self.bad.contains(&member.node)),
        };
        let has_run_a_while = self.now().since(job.commit_of(hold)?) >= Span::secs(job.id.0 % 3 * 10);
        (crashes && has_run_a_while).then_some(1)
    }

    fn report(&self, node: &Node) -> Report {
        // The rig knows no job for a test that has left the state.
        let mut known = node.clone();
        known.holds.retain(|hold| self.state().job(hold.attempt.job).is_some());
        let mut report = self.rig.report(&known);
        if let Some(boot_id) = self.boot_ids.get(&node.name).filter(|id| **id != node.boot_id) {
            return Report { boot_id: boot_id.clone(), held: Default::default(), ..report };
        }
        for hold in node.working_holds() {
            let ended = || Progress { gone: true, killed: true, ..Progress::default() };
            let mut progress = report.held.get(&hold.id()).map_or_else(ended, |own| Progress::clone(own));
            let status =
                self.status(node, hold).filter(|_| progress.started && !self.rig.finished.contains(&hold.attempt.job));
            if hold.attempt.job.is_test() {
                progress.succeeded = status == Some(0);
            }
            if status.is_some_and(|status| status != 0) {
                let failure = Failure { exit_code: status, ..Failure::of_node(&node.name, "it exited") };
                progress.failure = Some(ReportedFailure { blame: Blame::Job, is_fence: false, unix_ms: 0, failure });
            }
            report.held.insert(hold.id(), progress.into());
        }
        report
    }

    pub fn plan(&mut self) -> Vec<Command> {
        self.start_tests();
        let (state, now) = (self.state().clone(), self.now());
        for tray in self.bad.iter().chain(&self.rig.silent).chain(self.rig.troubles.keys()) {
            self.harmed_at.insert(tray.clone(), now);
        }
        for node in state.nodes() {
            if self.rig.silent.contains(&node.name) {
                continue;
            }
            // As a daemon does, so that the planner must remember for itself what is left to do.
            let news = Some(self.report(node)).filter(|report| self.sent.get(&node.name) != Some(report));
            self.sent.extend(news.clone().map(|report| (node.name.clone(), report)));
            self.rig.planner.heard(&node.name, now, news);
            self.rig.planner.testify(&node.name, rackem_lifecycle::Testimony::new(now, Span::MAX, now));
        }
        let commands = self.rig.planner.plan(&state, now);
        assert_eq!(self.rig.planner.take_faults(), [], "the scheduler was refused or has panicked");
        if let Some(forecast) = self.rig.planner.take_forecast() {
            self.rig.forecast = forecast;
        }
        commands
    }

    /// Gives the commands that were refused.
    pub fn log(&mut self, commands: Vec<Command>) -> Vec<(Command, Refusal)> {
        commands.iter().for_each(|command| self.tell(format_args!("    {command:?}")));
        let (before, now) = (self.state().clone(), self.now());
        let applied = self.rig.bench.state.apply(before.index() + 1, now, commands.clone());
        judge::an_entry(self, &before);
        commands
            .into_iter()
            .zip(applied.results)
            .filter_map(|(command, result)| Some((command, result.err()?)))
            .collect()
    }

    /// For a plan that nothing has overtaken. Only the loss of a tray in the same entry may make a decision stale.
    pub fn log_fresh(&mut self, commands: Vec<Command>) {
        let is_loss = |one: &Command| match one {
            Command::SetLiveness(_) | Command::Register(_) | Command::Diagnose(_) => true,
            Command::Preempt(eviction) => eviction.claimant.is_none(),
            _ => false,
        };
        let (has_loss, before) = (commands.iter().any(is_loss), self.rig.bench.clone());
        for (command, refusal) in self.log(commands) {
            let was_sound = before.clone().apply(command.clone()).is_ok();
            assert!(has_loss && was_sound, "the planner was refused: {command:?} {refusal:?}");
        }
    }

    /// Plans until nothing is left to do.
    pub fn settle(&mut self) {
        for _ in 0..1_000 {
            let commands = self.plan();
            if commands.is_empty() {
                return judge::charges(self);
            }
            self.log_fresh(commands);
        }
        panic!("the planner never rests: {:?}", self.plan());
    }

    pub fn pass(&mut self, seconds: u32) {
        self.rig.bench.wait(Span::secs(seconds.into()));
        self.settle();
    }
}
