//! Arrays, throttles, dependencies and begin times.

use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

use crate::steps::*;

fn submit(bench: &mut Bench, array: &str, dependency: &str) -> JobId {
    bench.submit_gated(one_gpu(), array, dependency).unwrap()
}

fn run(bench: &mut Bench, job: u64, outcome: Outcome) {
    launch(bench, JobId(job));
    conclude(bench, JobId(job), outcome);
}

/// What is left of it, or why it can never be met.
fn dependency(bench: &Bench, job: JobId) -> String {
    let left = bench.state.dependency_of(bench.job(job));
    left.map_or("met".into(), |left| left.hopeless().map_or(left.to_string(), |unmet| unmet.to_string()))
}

#[test]
fn a_throttle_lets_tasks_through_in_order() {
    let mut bench = Bench::with_racks(&[2]);
    let array = submit(&mut bench, "10-50:10%2", "");
    let last = ArrayTask { array, index: 50, count: 5, min: 10, max: 50, step: 10, throttle: Some(2) };
    assert_eq!((bench.job(JobId(5)).task.as_deref(), queued(&bench)), (Some(&last), vec![1, 2]));
    assert!(bench.apply(allocation(&bench, JobId(3), &["r1t01"], 1)).is_err());

    // A task keeps its place while it returns to the queue, and gives it up when it is held or has finished.
    run(&mut bench, 1, Outcome::NodeFailed);
    assert_eq!(queued(&bench), [1, 2]);
    bench.control(JobId(2), JobAction::Hold).unwrap();
    bench.control(JobId(2), JobAction::Release).unwrap();
    assert_eq!(queued(&bench), [1, 3]);
    run(&mut bench, 1, Outcome::Completed);
    bench.control(JobId(1), JobAction::Requeue).unwrap();
    assert_eq!(queued(&bench), [2, 3]);

    launch(&mut bench, JobId(3));
    for (throttle, expected) in [(1, vec![]), (4, vec![2, 4, 1]), (0, vec![2, 4, 5, 1]), (2, vec![1])] {
        update(&mut bench, Update { throttle: Some(throttle), ..patch(array) }).unwrap();
        assert_eq!(queued(&bench), expected);
    }
    let stranger = Action::ControlArray(ControlJob { job: array, action: JobAction::Cancel });
    assert_eq!(bench.call(caller("other", Role::User), stranger).unwrap_err().kind, RefusalKind::Denied);
    control_array(&mut bench, array, JobAction::Cancel).unwrap();
    conclude(&mut bench, JobId(3), Outcome::Cancelled);
    assert!(bench.state.jobs().all(|job| job.state == JobState::Cancelled));
    assert!(control_array(&mut bench, array, JobAction::Hold).unwrap_err().message.contains("already finished"));
}

#[test]
fn each_kind_of_dependency_follows_its_target() {
    for (outcome, ok, not_ok) in [
        (Outcome::Completed, "met", "its dependency afternotok:1 can never be met, because job 1 completed"),
        (Outcome::Failed, "its dependency afterok:1 can never be met, because job 1 failed", "met"),
        (Outcome::TimedOut, "its dependency afterok:1 can never be met, because job 1 timed out", "met"),
    ] {
        let mut bench = Bench::with_racks(&[1]);
        let (target, kinds) = (bench.submit(one_gpu()), ["after:1", "afterany:1", "afterok:1", "afternotok:1"]);
        let early = kinds.map(|kind| submit(&mut bench, "", kind));
        // An attempt that a node's fault ends is not the job's end.
        run(&mut bench, 1, Outcome::NodeFailed);
        assert_eq!(queued(&bench), [1, 2]);
        run(&mut bench, 1, outcome);
        let late = kinds.map(|kind| submit(&mut bench, "", kind));
        // Nothing that the target does afterwards changes a verdict.
        bench.control(target, JobAction::Requeue).unwrap();
        run(&mut bench, 1, if outcome == Outcome::Completed { Outcome::Failed } else { Outcome::Completed });
        for jobs in [early, late] {
            assert_eq!(jobs.map(|job| dependency(&bench, job)), ["met", "met", ok, not_ok]);
        }
    }
}

#[test]
fn an_array_is_judged_as_a_whole() {
    let mut bench = Bench::with_racks(&[1]);
    submit(&mut bench, "0-2", "");
    let jobs =
        ["afterok:1", "afternotok:1", "afterok:1_1?afterok:1_2", "after:1"].map(|text| submit(&mut bench, "", text));
    run(&mut bench, 1, Outcome::Completed);
    run(&mut bench, 2, Outcome::Failed);
    let never = "its dependency afterok:1 can never be met, because a task of array 1 did not complete";
    assert_eq!(jobs.map(|job| dependency(&bench, job)), [never, "afterany:1", "afterok:1_2", "after:1"]);
    run(&mut bench, 3, Outcome::Completed);
    assert_eq!(jobs.map(|job| dependency(&bench, job)), [never, "met", "met", "met"]);
}

#[test]
fn singletons_take_turns_by_user_and_name() {
    let mut bench = Bench::with_racks(&[1]);
    let [first, second, third] = [(); 3].map(|()| submit(&mut bench, "", "singleton"));
    let others = Submit { dependency: bench.dependency("singleton"), ..submission(one_gpu()) };
    bench.call(caller("other", Role::User), Action::Submit(others)).unwrap();
    assert_eq!(queued(&bench), [1, 4]);
    launch(&mut bench, first);
    assert_eq!(bench.state.namesake_ahead(bench.job(third)).unwrap().id, first);
    conclude(&mut bench, first, Outcome::Failed);
    assert_eq!(queued(&bench), [2, 4]);
    update(&mut bench, Update { name: Some("another".into()), ..patch(second) }).unwrap();
    assert_eq!(queued(&bench), [2, 3, 4]);
}

#[test]
fn a_begin_time_outlasts_a_requeue() {
    let mut bench = Bench::with_racks(&[1]);
    let begin = bench.now + Span::secs(60);
    let job = bench.submit(JobSpec { begin: Some(begin), ..one_gpu() });
    for action in [JobAction::Requeue, JobAction::Cancel, JobAction::Requeue] {
        bench.control(job, action).unwrap();
        assert!(queued(&bench).is_empty() && bench.apply(Command::Wake(Wake { job })).is_err());
    }
    bench.wait(Span::secs(60));
    bench.must(Command::Wake(Wake { job }));
    assert_eq!((queued(&bench), bench.job(job).eligible_at()), (vec![1], begin));
    for (begin, expected) in [(begin + Span(1), vec![]), (begin, vec![1])] {
        update(&mut bench, Update { begin: Some(begin), ..patch(job) }).unwrap();
        assert_eq!(queued(&bench), expected);
    }
}

#[test]
fn verdicts_outlive_the_jobs_that_they_are_about() {
    let mut bench = Bench::with_racks(&[1]);
    let first = submit(&mut bench, "1-10000%5", "");
    let second = submit(&mut bench, "1-10000%3", "afternotok:1,afterany:1_1");
    let too_many = format!("after:{}", Vec::from_iter((2..13).map(|id| id.to_string())).join(":"));
    assert!(bench.submit_gated(one_gpu(), "1-10000", &too_many).unwrap_err().message.contains("at most 100000"));
    let written_before = ["afterok:1", "afterok:1_1"].map(|text| bench.dependency(text));

    control_array(&mut bench, first, JobAction::Cancel).unwrap();
    assert!(bench.state.job(first).is_none());
    assert_eq!(queued(&bench), [0, 1, 2].map(|place| second.0 + place));
    assert!(rebuilt(&bench.state) == bench.state);
    for dependency in written_before {
        let late = Action::Submit(Submit { dependency, ..submission(one_gpu()) });
        assert!(bench.call(caller("owner", Role::User), late).unwrap_err().message.contains("try again"));
    }
}

#[test]
fn a_restore_holds_tasks_and_keeps_their_gates() {
    let mut bench = Bench::with_racks(&[1]);
    let (array, dependent) = (submit(&mut bench, "1-3%1", ""), submit(&mut bench, "", "afterany:1"));
    bench.must(Command::Restore(Restore { epoch: 2, last_job: JobId(1_000), skipped_attempts: 10 }));
    assert!(queued(&bench).is_empty());
    control_array(&mut bench, array, JobAction::Release).unwrap();
    bench.control(dependent, JobAction::Release).unwrap();
    assert_eq!(queued(&bench), [1]);
}
