//! Group checks find the trays that pass their own checks and break gangs, and take out no others.

use std::collections::{BTreeMap, BTreeSet};

use rackem_lifecycle::{Blame, Planner, Progress, ReportedFailure};
use rackem_state::bench::*;
use rackem_state::command::{Action, CheckNodes, ControlJob, JobAction, NodeAction, Register, Update};
use rackem_state::*;
use rackem_topology::hostlist::compress;

use crate::rig::*;

/// What the made-up trays do not admit to.
#[derive(Default)]
pub struct Secrets {
    /// Every gang with one of these crashes, and on its first node.
    bad: BTreeSet<NodeName>,
    /// So does every gang with two of these.
    on_dead_switch: BTreeSet<NodeName>,
    /// Of every test, in place of what the trays would make of it.
    status: Option<u32>,
    /// No test ends by itself.
    hangs: bool,
    /// Nor does one of this check.
    hangs_in: Option<&'static str>,
    /// What tests print there.
    figures: BTreeMap<NodeName, f64>,
}

impl Secrets {
    pub fn shape(&self, job: &Job, hold: &Hold, node: &NodeName, mut progress: Progress) -> Progress {
        let is_test = job.id.is_test();
        let hangs = self.hangs || self.hangs_in == Some(job.spec.name.as_str());
        if !progress.started || (is_test && hangs) {
            return progress;
        }
        let members = || job.attempt_numbered(hold.attempt.number).into_iter().flat_map(|own| own.members.iter());
        let is_broken = members().any(|member| self.bad.contains(&member.node))
            || members().filter(|member| self.on_dead_switch.contains(&member.node)).count() > 1;
        let status = self.status.filter(|_| is_test).or((is_broken && (is_test || hold.rank == 0)).then_some(1));
        let failure = |status| Failure { exit_code: Some(status), ..Failure::of_node(node, "it exited") };
        let reported = |failure| ReportedFailure { blame: Blame::Job, is_fence: false, unix_ms: 0, failure };
        if is_test {
            (progress.failure, progress.succeeded) = (None, status.is_none());
            progress.figure = self.figures.get(node).copied().and_then(Figure::new);
        }
        progress.failure = status.map(failure).map(reported).or(progress.failure);
        progress
    }
}

const RING: &str = "[group_checks.ring]\nrun = 'ring'\n";

/// With a check that leaves idle trays alone.
fn cluster(racks: &[u32], bad: &str) -> Rig {
    let mut rig = Rig::new(racks);
    rig.configure(&format!("{RING}interval = '0s'"));
    rig.secrets.bad.extend(names(bad));
    rig
}

fn ask(rig: &mut Rig, hostlist: &str) -> InvestigationId {
    let action = Action::CheckNodes(CheckNodes { nodes: names(hostlist) });
    let id = rig.bench.call(caller("operator", Role::Operator), action).unwrap().investigation.unwrap();
    rig.settle();
    id
}

/// The tests of that round have yet to start.
fn ask_until_round(rig: &mut Rig, trays: &str, round: usize) -> InvestigationId {
    let action = Action::CheckNodes(CheckNodes { nodes: names(trays) });
    let id = rig.bench.call(caller("operator", Role::Operator), action).unwrap().investigation.unwrap();
    while rig.bench.state.investigation(id).unwrap().rounds() < round {
        for node in rig.bench.state.nodes() {
            rig.planner.heard(&node.name, rig.bench.now, Some(rig.report(node)));
        }
        let commands = rig.planner.plan(&rig.bench.state, rig.bench.now);
        assert!(!commands.is_empty());
        rig.bench.state.apply(rig.bench.state.index() + 1, rig.bench.now, commands);
    }
    id
}

/// The bad trays and the untested ones.
fn found(rig: &Rig, id: InvestigationId) -> [String; 2] {
    let own = rig.bench.state.investigation(id).unwrap();
    assert!(own.ended_at.is_some(), "{own:#?}");
    [own.finding().bad, own.finding().untested].map(compress)
}

fn check(rig: &mut Rig, hostlist: &str) -> [String; 2] {
    let id = ask(rig, hostlist);
    found(rig, id)
}

fn out(rig: &Rig) -> String {
    compress(rig.bench.state.nodes().filter(|node| !node.takes_work()).map(|node| &node.name))
}

fn under_test(rig: &Rig) -> String {
    let has_test = |node: &&std::sync::Arc<Node>| node.holds.iter().any(|hold| hold.attempt.job.is_test());
    compress(rig.bench.state.nodes().filter(has_test).map(|node| &node.name))
}

fn submit_as(rig: &mut Rig, user: &str, spec: JobSpec) -> JobId {
    let job = rig.bench.call(caller(user, Role::User), submit(spec)).unwrap().job.unwrap();
    rig.settle();
    job
}

#[test]
fn a_bad_tray_is_convicted_and_returns_only_once_it_passes() {
    let mut rig = cluster(&[8, 8], "r2t05");
    let id = ask(&mut rig, "r[1-2]t[01-08]");
    assert_eq!(found(&rig, id), ["r2t05", ""]);
    assert!(rig.bench.state.investigation(id).unwrap().rounds() <= 3);
    assert_eq!((rig.bench.state.last_job(), rig.bench.state.jobs().count()), (JobId(0), 0));
    rig.pass(3);
    assert!(out(&rig) == "r2t05" && rig.node_reason("r2t05").contains("fails the group check ring"));

    rig.repair("r2t05", None);
    rig.pass(8);
    assert_eq!((out(&rig).as_str(), rig.bench.node("r2t05").record.convictions), ("r2t05", 2));
    rig.secrets.status = Some(75);
    rig.repair("r2t05", None);
    rig.pass(8);
    assert_eq!((out(&rig).as_str(), rig.bench.node("r2t05").record.clearance), ("r2t05", Clearance::Probation));
    rig.secrets = Secrets::default();
    rig.pass_minutes(12);
    assert_eq!(out(&rig), "");
}

#[test]
fn without_a_repair_a_convicted_tray_waits_for_a_person() {
    let mut rig = cluster(&[6], "r1t02");
    check(&mut rig, "r1t[01-06]");
    rig.pass(2);
    rig.repair("r1t02", Some("there is no hook"));
    assert!(rig.node_reason("r1t02").contains("needs a person: there is no hook"));
    rig.secrets.bad.clear();
    rig.bench.control_nodes("r1t02", NodeAction::Resume).unwrap();
    rig.repair("r1t02", None);
    rig.pass(3);
    assert_eq!((out(&rig).as_str(), rig.bench.node("r1t02").record.passes), ("", 1));
}

#[test]
fn a_check_that_cannot_run_or_fails_everywhere_convicts_nobody() {
    for status in [75, 1] {
        let mut rig = cluster(&[4, 4], "r1t01");
        rig.secrets.status = Some(status);
        assert_eq!(check(&mut rig, "r1t[01-04]"), ["", "r1t[01-04]"]);
        rig.pass(1);
        assert_eq!(out(&rig), "");
    }
}

#[test]
fn a_check_that_breaks_during_a_search_convicts_no_good_tray() {
    for (racks, trays) in [(&[8][..], "r1t[01-08]"), (&[4], "r1t[01-04]"), (&[4, 4], "r[1-2]t[01-04]")] {
        let mut rig = cluster(racks, "r1t01");
        let id = ask_until_round(&mut rig, trays, 3);
        rig.secrets.status = Some(1);
        rig.settle();
        assert_eq!(found(&rig, id)[0], "", "{trays}");
    }
}

#[test]
fn a_check_that_begins_to_work_during_a_search_convicts_nobody() {
    let mut rig = cluster(&[3], "");
    rig.secrets.status = Some(1);
    let id = ask_until_round(&mut rig, "r1t[01-03]", 4);
    rig.secrets.status = None;
    rig.settle();
    assert_eq!(found(&rig, id), ["", ""]);
}

#[test]
fn a_dead_switch_is_laid_on_its_block_and_on_no_tray() {
    for size in 3..=6 {
        let mut rig = cluster(&[size, 1], "");
        rig.secrets.on_dead_switch.extend(names("r1t[01-06]"));
        let id = ask(&mut rig, &format!("r1t[01-0{size}],r2t01"));
        assert_eq!(found(&rig, id)[0], "", "in a block of {size}");
        let blamed = rig.bench.state.investigation(id).unwrap().finding().suspect_blocks;
        assert_eq!(blamed, [rig.bench.node("r1t01").block.clone()], "in a block of {size}");
    }
}

#[test]
fn a_repair_waits_for_the_verdict_on_its_tray() {
    let mut rig = cluster(&[4, 4], "");
    rig.secrets.hangs = true;
    ask(&mut rig, "r[1-2]t[01-04]");
    rig.sicken("r1t02", true);
    rig.pass(5);
    let phase = |rig: &Rig| rig.bench.node("r1t02").repair.as_ref().map(|repair| repair.phase);
    assert_eq!(phase(&rig), Some(Phase::Draining));
    assert!(rig.node_reason("r1t02").contains("its repair waits for its group checks to end"));
    rig.secrets.hangs = false;
    rig.pass(2);
    assert_eq!(phase(&rig), Some(Phase::Running));
}

#[test]
fn a_check_that_fails_on_many_trays_takes_out_a_few() {
    let mut rig = cluster(&[18, 18], "r[1-2]t[01-04]");
    assert_eq!(check(&mut rig, "r[1-2]t[01-18]")[0], "r1t[01-04],r2t[01-04]");
    rig.pass(2);
    assert!((3..=5).contains(&names(&out(&rig)).len()), "{}", out(&rig));
    assert_eq!(rig.bench.state.nodes().filter(|node| node.repair.is_some()).count(), 2);
}

#[test]
fn a_busy_tray_is_left_alone_and_a_hang_is_a_failure() {
    let mut rig = cluster(&[4], "");
    let job = rig.gang(1, None);
    rig.secrets.hangs = true;
    let id = ask(&mut rig, "r1t[01-04]");
    assert_eq!(under_test(&rig), "r1t[02-04]");
    rig.pass(240);
    rig.secrets.hangs = false;
    rig.settle();
    let first = &rig.bench.state.investigation(id).unwrap().searches[0].rounds[0].tests[0];
    assert_eq!((first.result, first.note.as_str()), (Some(TestResult::Failed), "it did not end within 4m"));
    assert_eq!((found(&rig, id), rig.state(job)), (["", "r1t01"].map(String::from), JobState::Running));
}

#[test]
fn a_new_leader_carries_on_from_a_snapshot() {
    let mut rig = cluster(&[8], "r1t03");
    rig.secrets.hangs = true;
    let [first, second] = [(); 2].map(|()| ask(&mut rig, "r1t[01-08]"));
    let mut restored = State::default();
    rig.bench.state.parts().for_each(|part| restored.restore(part));
    assert_eq!(restored.hash(), rig.bench.state.hash());
    (rig.bench.state, rig.planner, rig.secrets.hangs) = (restored, Planner::new(rig.bench.now), false);
    rig.settle();
    assert_eq!(found(&rig, first), ["r1t03", ""]);
    assert!(rig.bench.state.investigation(second).unwrap().ended_at.is_some());
}

#[test]
fn a_slow_tray_is_found_by_the_floor_or_by_its_peers() {
    for (keys, expected) in [("share_of_median = 0\nfloor = 60", "r3t02"), ("", "r3t02"), ("share_of_median = 0.4", "")]
    {
        let mut rig = Rig::new(&[8; 4]);
        rig.configure(&format!("{RING}{keys}"));
        rig.secrets.figures.extend(names("r[1-4]t[01-08]").into_iter().map(|node| (node, 100.0)));
        rig.secrets.figures.insert(name("r3t02"), 50.0);
        assert_eq!(check(&mut rig, "r[1-4]t[01-08]"), [expected, ""], "{keys}");
    }
}

#[test]
fn a_fleet_that_has_slowed_down_as_a_whole_has_no_bad_tray() {
    let set = |rig: &mut Rig, hostlist, figure| {
        rig.secrets.figures.extend(names(hostlist).into_iter().map(|node| (node, figure)));
    };
    for size in 3..=7 {
        for asked in 1..=size {
            for (slow, expected) in [("r[1-2]t[01-07]", ""), ("r1t01", "r1t01")] {
                let mut rig = cluster(&[size; 2], "");
                set(&mut rig, "r[1-2]t[01-07]", 100.0);
                // Only pairs have a median.
                (0..4).for_each(|_| _ = check(&mut rig, "r1t[01-02]"));
                set(&mut rig, slow, 50.0);
                let [bad, _] = check(&mut rig, &format!("r1t[01-0{asked}]"));
                let is_seen = expected.is_empty() || asked == 2;
                assert!(bad == expected || (bad.is_empty() && !is_seen), "{bad:?}: {asked} of {size}, {slow} slow");
            }
        }
    }
}

#[test]
fn new_trays_are_tested_before_they_take_work() {
    let mut rig = cluster(&[], "r1t02");
    let job = rig.gang(3, None);
    let trays = names("r1t[01-04]").into_iter().map(|node| tray(node.as_str(), "r1"));
    trays.for_each(|tray: Register| _ = rig.bench.must(Command::Register(tray)));
    rig.settle();
    assert_eq!(rig.state(job), JobState::Pending);
    rig.pass(2);
    assert_eq!((rig.nodes(job).as_str(), rig.outcomes(job)), ("r1t[01,03-04]", vec![]));
}

#[test]
fn a_gang_that_crashes_restarts_without_the_bad_tray_and_pays_for_no_test() {
    let mut rig = Rig::new(&[6]);
    rig.configure(&format!("[policy]\ndebug_nodes = 0\n[budgets.a]\n{RING}interval = '0s'"));
    rig.secrets = Secrets { bad: names("r1t03").into_iter().collect(), hangs: true, ..Secrets::default() };
    let job = rig.lease("a", 4, 60);
    let other = rig.lease("a", 6, 60);
    rig.pass_minutes(2);
    assert!(rig.state(job) == JobState::Stopping && rig.reason(job).contains("its nodes are being checked"));
    assert_eq!(rig.bench.state.ledger(rig.bench.now).total("a").used, 0);
    rig.secrets.hangs = false;
    rig.settle();
    assert_eq!((rig.outcomes(job), rig.nodes(job).as_str()), (vec![Outcome::NodeFailed], "r1t[01-02,05,04]"));
    assert_eq!((rig.state(job), rig.state(other), out(&rig).as_str()), (JobState::Running, JobState::Pending, "r1t03"));
}

#[test]
fn a_job_that_retries_is_tested_at_its_second_crash() {
    let mut rig = cluster(&[5], "r1t02");
    let retry = Retry { failure: true, ..Retry::default() };
    let job = rig.submit(JobSpec { retry, ..spec(shape(4, None)) });
    assert_eq!((rig.outcomes(job), rig.state(job)), (vec![Outcome::Failed, Outcome::NodeFailed], JobState::Running));
}

#[test]
fn one_users_crashes_order_a_few_tests_and_convict_nobody() {
    let mut rig = cluster(&[4], "");
    for _ in 0..10 {
        rig.crashing.insert(JobId(rig.bench.state.last_job().0 + 1));
        let job = rig.gang(4, None);
        rig.pass(1);
        assert_eq!(rig.state(job), JobState::Failed);
    }
    let count = |trigger| rig.bench.state.investigations().filter(|one| one.trigger == trigger).count();
    assert_eq!((count(Trigger::Crash), out(&rig).as_str()), (3, ""));
    assert!(count(Trigger::Record) <= 2);
    assert_eq!(rig.bench.node("r1t01").record.crashes.len(), 10);
}

#[test]
fn gangs_that_crash_together_order_no_more_tests() {
    let mut rig = cluster(&[12], "");
    for _ in 0..6 {
        let job = rig.bench.submit(spec(shape(2, None)));
        rig.crashing.insert(job);
    }
    rig.pass(2);
    assert_eq!(rig.bench.state.investigations().filter(|one| one.trigger == Trigger::Crash).count(), 3);
}

#[test]
fn a_test_is_no_job_to_its_user() {
    let mut rig = cluster(&[4], "");
    rig.secrets.hangs = true;
    ask(&mut rig, "r1t[01-04]");
    let job = rig.bench.node("r1t01").holds[0].attempt.job;
    let user = caller(&rig.bench.state.job(job).unwrap().user, Role::User);
    let operator = caller("operator", Role::Operator);
    let control = |action| Action::ControlJob(ControlJob { job, action });
    assert!(rig.bench.state.reach(&user, &Update { job, ..Update::default() }).is_err());
    assert!(rig.bench.call(user, control(JobAction::Cancel)).is_err());
    assert!(rig.bench.call(operator.clone(), control(JobAction::Hold)).is_err());
    assert!(rig.bench.call(operator, control(JobAction::Cancel)).is_ok());
}

#[test]
fn a_job_that_is_cancelled_does_not_wait_for_its_checks() {
    for check_first in [false, true] {
        let mut rig = cluster(&[4], "r1t02");
        rig.secrets.hangs = true;
        let job = rig.submit(JobSpec { check_first, ..spec(shape(4, None)) });
        assert!(rig.bench.job(job).awaits_checks());
        rig.bench.control(job, JobAction::Cancel).unwrap();
        rig.settle();
        assert!(rig.state(job).is_finished());
        assert_eq!(under_test(&rig).is_empty(), check_first);
    }
}

#[test]
fn the_crashes_of_jobs_that_cannot_restart_add_up_to_a_test() {
    let mut rig = cluster(&[6], "r1t02");
    for (user, expected) in [("ada", ""), ("bo", ""), ("ada", "r1t02")] {
        let job = submit_as(&mut rig, user, JobSpec { requeue: false, ..spec(shape(2, None)) });
        assert_eq!((rig.state(job), out(&rig).as_str()), (JobState::Failed, expected));
    }
}

#[test]
fn a_lemon_that_passes_its_tests_is_taken_out_on_the_word_of_several_users() {
    for (users, convictions) in [(["ada", "bo", "cy"], 1), (["ada", "bo", "ada"], 0)] {
        let mut rig = cluster(&[4], "");
        for user in users.repeat(2) {
            let [doomed, sound] = [(); 2].map(|()| submit_as(&mut rig, user, spec(shape(1, None))));
            assert_eq!(rig.nodes(doomed), "r1t01");
            rig.pass_minutes(1);
            rig.finish(sound);
            rig.crash("r1t01");
        }
        assert_eq!(rig.bench.node("r1t01").record.convictions, convictions);
        assert!(rig.bench.node("r1t01").record.passes > 0);
    }
}

#[test]
fn a_job_that_checks_first_never_starts_on_the_bad_tray() {
    let mut rig = cluster(&[5], "r1t02");
    rig.secrets.hangs = true;
    let job = rig.submit(JobSpec { check_first: true, start_timeout: Some(Span::secs(5)), ..spec(shape(4, None)) });
    rig.pass(10);
    assert_eq!((rig.state(job), under_test(&rig).as_str()), (JobState::Preparing, "r1t[01-04]"));
    assert!(rig.bench.node("r1t01").working_holds().all(|hold| hold.attempt.job != job));
    rig.secrets.hangs = false;
    rig.settle();
    assert_eq!((rig.outcomes(job), rig.nodes(job).as_str()), (vec![Outcome::Aborted], "r1t[01,03-05]"));
    assert_eq!((rig.state(job), rig.bench.job(job).restarts()), (JobState::Running, 0));
}

#[test]
fn a_test_in_an_idle_gap_gives_way_at_once_and_is_not_repeated_soon() {
    let mut rig = Rig::new(&[4]);
    rig.configure(RING);
    rig.secrets.hangs = true;
    rig.pass(80);
    assert_eq!((under_test(&rig).as_str(), out(&rig).as_str()), ("r1t[01-04]", ""));
    assert!(rig.node_reason("r1t01").contains("gives way to any job"));
    let job = rig.gang(2, None);
    assert_eq!((rig.state(job), under_test(&rig).as_str()), (JobState::Running, ""));
    rig.secrets.hangs = false;
    rig.finish(job);
    for (minutes, passes) in [(10, 1), (23 * 60, 1), (60, 2)] {
        rig.pass_minutes(minutes);
        assert!(rig.bench.state.nodes().all(|node| node.record.passes == passes));
    }
}

#[test]
fn a_bad_spare_is_replaced_before_it_is_needed() {
    let mut rig = Rig::new(&[5]);
    rig.configure(RING);
    let job = rig.admit(spec(shape(2, None)), &[1]).unwrap();
    let spare = |rig: &Rig| compress(rig.bench.job(job).attempt().unwrap().spares.iter().map(|spare| &spare.node));
    let first = spare(&rig);
    rig.secrets.bad.insert(name(&first));
    rig.pass(90);
    assert!(out(&rig) == first && !spare(&rig).is_empty() && spare(&rig) != first, "{} {}", out(&rig), spare(&rig));
    assert_eq!(rig.outcomes(job), []);
}

#[test]
fn a_spare_under_test_takes_over_at_once() {
    for restart in [Restart::Gang, Restart::Segment] {
        let mut rig = Rig::new(&[3, 3]);
        rig.configure(RING);
        let job = rig.admit(restarting(restart, spec(shape(4, Some(2)))), &[1]).unwrap();
        rig.secrets.hangs = true;
        rig.pass(80);
        assert_eq!(under_test(&rig), "r1t03");
        rig.sicken("r1t01", true);
        assert!(rig.state(job) == JobState::Running && rig.nodes(job).starts_with("r1t[03,02]"), "{}", rig.nodes(job));
        assert!(rig.bench.node("r1t03").working_holds().any(|hold| hold.attempt.job == job));
    }
}

/// The first check finds `r1t02`, and the second never ends.
fn with_two_checks() -> Rig {
    let mut rig = Rig::new(&[4]);
    rig.configure(&format!("{RING}[group_checks.tree]\nrun = 'tree'"));
    rig.secrets = Secrets { bad: names("r1t02").into_iter().collect(), hangs_in: Some("tree"), ..Secrets::default() };
    rig
}

#[test]
fn a_tray_that_one_check_has_found_bad_takes_no_work_during_the_next() {
    let mut rig = with_two_checks();
    ask(&mut rig, "r1t[01-04]");
    assert_eq!((under_test(&rig).as_str(), out(&rig).as_str()), ("r1t[01,03-04]", "r1t[01-04]"));
}

#[test]
fn a_job_that_ends_an_idle_gap_does_not_undo_what_was_found_in_it() {
    let mut rig = with_two_checks();
    rig.pass(80);
    assert_eq!(under_test(&rig), "r1t[01,03-04]");
    let job = rig.gang(4, None);
    assert_eq!((out(&rig).as_str(), rig.state(job)), ("r1t02", JobState::Pending));
}

/// Five trays, and a job on four of them whose two segments restart alone after a crash.
fn with_two_segments() -> (Rig, JobId) {
    let mut rig = cluster(&[5], "");
    let retry = Retry { failure: true, ..Retry::default() };
    let job = rig.submit(JobSpec { retry, ..restarting(Restart::Segment, spec(shape(4, Some(2)))) });
    (rig, job)
}

#[test]
fn a_job_whose_segment_keeps_crashing_restarts_without_the_bad_tray() {
    let (mut rig, job) = with_two_segments();
    rig.secrets.bad.insert(name("r1t02"));
    rig.pass(2);
    assert_eq!((rig.outcomes(job), rig.state(job)), (vec![Outcome::NodeFailed], JobState::Running));
    assert_eq!((out(&rig).as_str(), rig.bench.job(job).strikes.all), ("r1t02", 1));
    assert!(!names(&rig.nodes(job)).contains(&name("r1t02")));
}

#[test]
fn only_a_segments_second_unexplained_crash_within_a_day_stops_its_job() {
    for (loses_tray, minutes_apart, tests) in [(false, 1, 1), (false, 25 * 60, 0), (true, 1, 0)] {
        let (mut rig, job) = with_two_segments();
        if loses_tray {
            rig.sicken("r1t04", true);
        }
        rig.crash("r1t01");
        rig.pass_minutes(minutes_apart);
        assert_eq!(rig.outcomes(job), []);
        rig.crash("r1t01");
        rig.pass(2);
        assert_eq!(rig.bench.state.investigations().filter(|one| one.trigger == Trigger::Crash).count(), tests);
        assert_eq!((rig.outcomes(job), rig.state(job)), (vec![Outcome::Failed; tests], JobState::Running));
    }
}

#[test]
fn a_job_that_checks_first_is_planned_with_its_checks_and_costs_no_gang_its_place() {
    let mut rig = Rig::new(&[4]);
    rig.configure(&format!("[policy]\ngrace = '0s'\n{RING}interval = '0s'"));
    rig.secrets.hangs = true;
    let checking =
        |minutes| JobSpec { check_first: true, time_limit: Some(Span::minutes(minutes)), ..spec(shape(1, None)) };
    let first = rig.submit(checking(10));
    assert!(rig.bench.job(first).awaits_checks());
    // Checks are planned to take 12 minutes, so the gang is due in 22.
    rig.timed(4, 60);
    let jobs = [rig.timed(1, 300), rig.submit(checking(16)), rig.timed(1, 20)];
    assert_eq!(jobs.map(|job| rig.state(job)), [JobState::Pending, JobState::Pending, JobState::Running]);
}

#[test]
fn a_search_borrows_no_tray_on_which_a_job_is_due_soon() {
    for (minutes, expected) in [(5, ["", "r1t06"]), (60, ["r1t06", ""])] {
        let mut rig = cluster(&[6], "r1t06");
        for (hostlist, nodes) in [("r1t01", 1), ("r1t[01-05]", 5)] {
            let shape = Shape { nodelist: names(hostlist), ..shape(nodes, None) };
            rig.submit(JobSpec { time_limit: Some(Span::minutes(minutes)), ..spec(shape) });
        }
        assert_eq!(check(&mut rig, "r1t06"), expected);
    }
}

#[test]
fn a_tray_with_a_bad_record_is_tested_even_if_the_next_job_has_reserved_it() {
    let mut rig = cluster(&[6], "r1t02");
    let pair = Shape { nodelist: names("r1t[01-02]"), ..shape(2, None) };
    let jobs = [(); 4].map(|()| rig.bench.submit(JobSpec { requeue: false, ..spec(pair.clone()) }));
    rig.pass(2);
    assert_eq!((jobs.map(|job| rig.bench.job(job).attempts.len()), out(&rig).as_str()), ([1, 1, 1, 0], "r1t02"));
}

#[test]
fn a_tray_that_fails_outright_during_the_tests_explains_the_crash() {
    for goes_down in [false, true] {
        let mut rig = cluster(&[5], "");
        rig.secrets.hangs = true;
        let job = rig.gang(4, None);
        rig.crashing.insert(job);
        rig.pass(2);
        rig.crashing.clear();
        assert!(rig.bench.job(job).awaits_checks());
        match goes_down {
            true => rig.silence("r1t03"),
            false => rig.sicken("r1t03", true),
        }
        rig.pass(60);
        rig.secrets.hangs = false;
        rig.pass_minutes(6);
        assert_eq!((rig.outcomes(job), rig.state(job)), (vec![Outcome::NodeFailed], JobState::Running));
        assert_eq!(rig.bench.job(job).attempts[0].first_failure.as_ref().unwrap().node, name("r1t03"));
    }
}

#[test]
fn the_wait_for_a_replacement_begins_when_the_tests_end() {
    let mut rig = Rig::new(&[4]);
    rig.configure(&format!("{RING}interval = '0s'\ntimeout = '1h'"));
    rig.secrets.bad.insert(name("r1t02"));
    rig.secrets.hangs = true;
    let [gang, other] = [4, 1].map(|nodes| rig.gang(nodes, None));
    rig.pass_minutes(20);
    rig.secrets.hangs = false;
    rig.settle();
    rig.pass_minutes(9);
    assert_eq!((rig.outcomes(gang), rig.state(other)), (vec![Outcome::NodeFailed], JobState::Pending));
    rig.pass_minutes(2);
    assert_eq!(rig.state(other), JobState::Running);
}
