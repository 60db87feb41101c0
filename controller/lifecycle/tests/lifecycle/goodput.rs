//! How a job's reports of its steps split its time, and what preemption and refunds make of them.

use std::ops::RangeInclusive;

use rackem_lifecycle::StepReportKind::{Done, First, Rewind, Saved};
use rackem_lifecycle::{Activity, Planner, StepReport, StepReportKind};
use rackem_state::bench::*;
use rackem_state::command::JobAction;
use rackem_state::*;

use crate::rig::*;

fn say(rig: &mut Rig, node: &str, kind: StepReportKind, step: u64) {
    let reports = rig.step_reports.entry(name(node)).or_default();
    reports.retain(|earlier| earlier.kind != kind);
    reports.push(StepReport { kind, step, at: rig.bench.now });
    rig.settle();
}

/// Each step takes a second.
fn train(rig: &mut Rig, node: &str, steps: RangeInclusive<u64>) {
    for step in steps {
        rig.pass(1);
        say(rig, node, Done, step);
    }
}

/// Loads for 10 s, saves 30 steps later, and does 20 more.
fn train_from(rig: &mut Rig, node: &str, first: u64) {
    rig.pass(10);
    say(rig, node, First, first);
    train(rig, node, first + 1..=first + 30);
    say(rig, node, Saved, first + 30);
    train(rig, node, first + 31..=first + 50);
}

/// In seconds: starting, productive, and for each cause redone and recovering.
fn split(rig: &Rig, job: JobId) -> String {
    let time = rig.bench.job(job).goodput(rig.bench.now).expect("it has reported").time;
    let losses = time
        .losses
        .iter()
        .map(|one| format!(", {:?} {}+{}", one.cause, one.redone.0 / 1_000, one.recovering.0 / 1_000));
    format!("{} {}{}", time.starting.0 / 1_000, time.productive.0 / 1_000, String::from_iter(losses))
}

fn retrying(spec: JobSpec) -> JobSpec {
    JobSpec { retry: Retry { failure: true, timeout: true, stall: true, ..Retry::default() }, ..spec }
}

#[test]
fn redone_time_follows_from_the_checkpoint_until_the_next_attempt_says_where_it_resumes() {
    for (resumed, expected) in [
        (30, "10 80, Failure 20+111"),
        (15, "10 65, Failure 35+111"),
        (0, "10 50, Failure 50+111"),
        (51, "10 100, Failure 0+111"),
    ] {
        let mut rig = Rig::new(&[1]);
        let earlier = rig.gang(1, None);
        let job = rig.submit(retrying(spec(shape(1, None))));
        rig.pass(7);
        rig.finish(earlier);
        train_from(&mut rig, "r1t01", 0);
        rig.bench.control(job, JobAction::Hold).unwrap();
        rig.crash("r1t01");
        rig.pass(100);
        assert_eq!(split(&rig, job), "10 30, Failure 20+101");
        rig.bench.control(job, JobAction::Release).unwrap();
        rig.settle();
        train_from(&mut rig, "r1t01", resumed);
        rig.finish(job);
        assert_eq!(split(&rig, job), expected);

        let (job, silent) = (rig.bench.job(job), rig.bench.job(earlier));
        assert_eq!((job.first_wait(), silent.goodput(rig.bench.now)), (Some(Span::secs(7)), None));
        let splits = job.attempt_splits(rig.bench.now).unwrap();
        let runs = Vec::from_iter(splits.iter().map(|one| (one.time.total(), one.cause)));
        assert_eq!(runs, [(Span::secs(61), Some(LossCause::Failure)), (Span::secs(60), None)]);
    }
}

#[test]
fn each_loss_has_the_cause_that_stopped_the_attempt() {
    type Mishap = fn(&mut Rig, JobId);
    let mishaps: [(Mishap, LossCause); 5] = [
        (|rig, _| rig.sicken("r1t01", true), LossCause::NodeFault),
        (|rig, _| _ = rig.lease("a", 1, 60), LossCause::Preemption),
        (|rig, _| rig.pass(60), LossCause::TimeLimit),
        (|rig, job| _ = rig.bench.control(job, JobAction::Cancel), LossCause::Request),
        (
            |rig, _| _ = rig.activity.insert(name("r1t01"), Activity { gpus_idle: true, ..Activity::default() }),
            LossCause::Stall,
        ),
    ];
    for (mishap, cause) in mishaps {
        let mut rig = Rig::shared(&[1], "");
        let retry = Retry { stall: true, max_attempts: Some(1), ..Retry::default() };
        let job = rig.submit(JobSpec { retry, time_limit: Some(Span::secs(100)), ..leased("b", shape(1, None), 0) });
        train_from(&mut rig, "r1t01", 0);
        mishap(&mut rig, job);
        rig.pass(1);
        assert!(split(&rig, job).starts_with(&format!("10 30, {cause:?} 20+")), "{cause:?}: {}", split(&rig, job));
    }
}

#[test]
fn a_loss_is_unknown_with_no_checkpoint_and_no_later_attempt() {
    let mut rig = Rig::new(&[1]);
    let job = rig.gang(1, None);
    train(&mut rig, "r1t01", 1..=20);
    rig.crash("r1t01");
    assert_eq!(split(&rig, job), "1 19, Failure 0+1");
    assert!(rig.bench.job(job).goodput(rig.bench.now).unwrap().is_loss_unknown);
}

#[test]
fn steps_and_checkpoints_enter_the_log_at_a_bounded_rate() {
    for (kind, entries) in [(Done, 15..=30), (Saved, 120..=121)] {
        let mut rig = Rig::new(&[2]);
        let job = rig.gang(2, None);
        let before = rig.bench.state.index();
        for step in 1..=600 {
            rig.pass(1);
            ["r1t01", "r1t02"].into_iter().for_each(|node| say(&mut rig, node, kind, step));
        }
        rig.pass(60);
        assert!(entries.contains(&(rig.bench.state.index() - before)), "{}", rig.bench.state.index() - before);
        assert_eq!(split(&rig, job), "1 599");
    }
}

fn slow_to_stop_after_three_steps() -> (Rig, JobId) {
    let mut rig = Rig::new(&[1]);
    let job = rig.gang(1, None);
    train(&mut rig, "r1t01", 1..=3);
    rig.stuck.insert(name("r1t01"));
    rig.bench.control(job, JobAction::Cancel).unwrap();
    rig.settle();
    (rig, job)
}

#[test]
fn a_job_that_trains_on_while_it_stops_is_logged_once_and_at_its_end() {
    let (mut rig, job) = slow_to_stop_after_three_steps();
    let logged = |rig: &Rig| rig.bench.job(job).attempt().unwrap().training.as_ref().unwrap().last.step;
    for step in 4..=20 {
        rig.bench.wait(Span(10));
        say(&mut rig, "r1t01", Done, step);
    }
    assert_eq!(logged(&rig), 3);
    rig.stuck.clear();
    rig.settle();
    assert_eq!(logged(&rig), 20);
}

#[test]
fn the_split_outlasts_a_leader_and_then_the_tray_that_reports() {
    let mut rig = Rig::new(&[3]);
    let job = rig.gang(2, None);
    train_from(&mut rig, "r1t01", 0);
    rig.planner = Planner::new(rig.bench.now);
    train(&mut rig, "r1t01", 51..=53);
    rig.silence("r1t01");
    rig.pass(120);
    assert_eq!(rig.outcomes(job), [Outcome::NodeFailed]);
    assert_eq!(split(&rig, job), "10 30, NodeFault 23+120");
}

#[test]
fn a_segments_restart_costs_what_the_steps_show() {
    type Sequel = fn(&mut Rig);
    let goes_on: Sequel = |rig| {
        train(rig, "r1t01", 51..=90);
        say(rig, "r1t03", First, 0);
    };
    let pauses: Sequel = |rig| {
        rig.pass(40);
        say(rig, "r1t01", Done, 51);
    };
    let rewinds: Sequel = |rig| {
        rig.pass(40);
        say(rig, "r1t01", Rewind, 30);
        say(rig, "r1t03", First, 30);
    };
    let starts_again: Sequel = |rig| {
        rig.pass(40);
        say(rig, "r1t03", First, 30);
    };
    for (sequel, expected) in [
        (goes_on, "10 91"),
        (pauses, "10 51, NodeFault 0+40"),
        (rewinds, "10 30, NodeFault 20+41"),
        (starts_again, "10 30, NodeFault 20+41"),
    ] {
        let mut rig = Rig::shared(&[5], "");
        let job = rig.submit(restarting(Restart::Segment, leased("a", shape(4, Some(2)), 60)));
        train_from(&mut rig, "r1t01", 0);
        rig.sicken("r1t04", true);
        assert_eq!(rig.bench.state.ledger(rig.bench.now).total("a").refunded, 8 * 21_000);
        sequel(&mut rig);
        rig.finish(job);
        assert_eq!((rig.bench.job(job).attempts.len(), split(&rig, job).as_str()), (1, expected));
    }
}

#[test]
fn a_change_of_size_is_a_cause_of_its_own() {
    for resize in [Resize::Live, Resize::Restart] {
        let mut rig = Rig::new(&[4]);
        let other = rig.gang(2, None);
        let job = rig.submit(resizing(Some(resize), 4, spec(shape(2, Some(2)))));
        rig.pass_minutes(20);
        train_from(&mut rig, "r1t03", 0);
        rig.pass(1);
        rig.finish(other);
        assert_eq!(rig.size(job), 4);
        rig.pass(40);
        say(&mut rig, "r1t01", First, 30);
        rig.finish(job);
        assert_eq!(split(&rig, job), "1210 30, Resize 20+41");
    }
}

#[test]
fn forgotten_attempts_still_count() {
    let mut rig = Rig::new(&[1]);
    let job = rig.gang(1, None);
    for round in 0..120 {
        rig.pass(1);
        say(&mut rig, "r1t01", First, round * 60);
        rig.pass_minutes(1);
        say(&mut rig, "r1t01", Saved, round * 60 + 60);
        rig.bench.control(job, JobAction::Requeue).unwrap();
        rig.settle();
    }
    assert_eq!(rig.bench.job(job).attempts.len(), limits::ATTEMPTS_KEPT);
    assert_eq!(split(&rig, job), "1 7200, Request 0+119");
    assert_eq!(rig.bench.job(job).first_wait(), Some(Span::ZERO));
}

#[test]
fn a_refund_is_the_work_since_the_checkpoint_within_the_cap() {
    for (kind, minutes_since, refunded) in [(Saved, 5, 5), (Saved, 50, 30), (Done, 5, 30)] {
        let mut rig = Rig::shared(&[2], "");
        rig.lease("a", 2, 480);
        rig.pass_minutes(60);
        say(&mut rig, "r1t01", kind, 100);
        rig.pass_minutes(minutes_since);
        rig.sicken("r1t01", true);
        assert_eq!(rig.bench.state.ledger(rig.bench.now).total("a").refunded / 8 / 60_000, refunded);
    }
}

#[test]
fn of_like_victims_the_one_that_has_just_saved_goes_and_no_report_protects_a_job() {
    let victim = |node: usize, kind: StepReportKind, minutes_since: u64| {
        let mut rig = Rig::shared(&[4], "");
        (0..4).for_each(|_| _ = rig.lease("b", 1, 10));
        rig.pass_minutes(20);
        say(&mut rig, &format!("r1t0{node}"), kind, 100);
        rig.pass_minutes(minutes_since);
        let claimant = rig.lease("a", 1, 60);
        assert_eq!(rig.victims().len(), 1);
        rig.nodes(claimant)
    };
    // No job is there, so all are silent.
    let usual = victim(9, Saved, 1);
    for node in 1..=4 {
        assert_eq!(victim(node, Saved, 1), format!("r1t0{node}"));
        assert_eq!([victim(node, Saved, 3), victim(node, Done, 1)], [usual.as_str(); 2]);
    }
}

#[test]
fn a_checkpoint_that_is_saved_while_the_job_stops_is_logged_at_once() {
    let (mut rig, job) = slow_to_stop_after_three_steps();
    for kind in [Done, Saved] {
        rig.bench.wait(Span(10));
        say(&mut rig, "r1t01", kind, 4);
    }
    let logged = rig.bench.job(job).attempt().unwrap().training.as_ref().unwrap();
    assert_eq!(logged.saved.map(|saved| saved.step), Some(4));
}
