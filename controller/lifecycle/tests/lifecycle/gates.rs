//! Gated jobs under the planner: their reasons, their starts, and plans that follow an update.

use rackem_state::bench::*;
use rackem_state::command::{Action, JobAction, Update};
use rackem_state::*;

use crate::rig::Rig;

fn limited(nodes: u32, seconds: u64) -> JobSpec {
    JobSpec { time_limit: Some(Span::secs(seconds)), ..spec(shape(nodes, None)) }
}

#[test]
fn a_gated_job_says_what_it_waits_for_and_starts_when_that_has_come() {
    let mut rig = Rig::new(&[8]);
    let later = rig.submit(JobSpec { begin: Some(rig.bench.now + Span::secs(5)), ..limited(1, 100) });
    let [array, both, next, _] = [("0-1%1", ""), ("", "afterok:1,afterany:2"), ("", "singleton"), ("", "afterok:4")]
        .map(|(array, dependency)| rig.bench.submit_gated(limited(1, 100), array, dependency).unwrap());
    rig.pass(4);
    for (job, reason) in [
        (later, "waiting for its --begin time"),
        (JobId(3), "waiting for its turn: the array runs at most 1 task at once"),
        (both, "waiting on its dependency: for array 2 to finish, and job 1 to complete"),
        (next, "waiting on its dependency: for job 2_0 to finish (singleton)"),
    ] {
        assert_eq!(rig.why(job).reason.unwrap(), reason);
    }
    assert_eq!(rig.why(both).blocking_jobs, [later, array]);

    rig.finished.insert(array);
    rig.pass(1);
    assert_eq!([later, JobId(3)].map(|job| rig.bench.job(job).state), [JobState::Running; 2]);
    rig.bench.control(later, JobAction::Cancel).unwrap();
    rig.settle();
    assert!(rig.why(both).reason.unwrap().contains("afterok:1 can never be met, because job 1 was cancelled"));
    assert!(rig.why(JobId(6)).reason.unwrap().ends_with("job 4 has a dependency that can never be met"));
}

#[test]
fn reservations_follow_a_changed_time_limit() {
    // Enough nodes for reservations to be kept from one pass to the next.
    let mut rig = Rig::new(&[600]);
    let [running, wide, filler] =
        [(599, 100), (600, 100), (1, 500)].map(|(nodes, limit)| rig.submit(limited(nodes, limit)));
    assert_eq!([wide, filler].map(|job| rig.bench.job(job).state), [JobState::Pending; 2]);
    let limit = |rig: &mut Rig, job, seconds| {
        let update = Update { job, time_limit: Some(Span::secs(seconds)), ..Update::default() };
        rig.bench.call(caller("operator", Role::Operator), Action::Update(update)).unwrap();
        rig.settle();
    };
    limit(&mut rig, running, 1_000);
    assert_eq!(rig.bench.job(filler).state, JobState::Running);
    limit(&mut rig, filler, 2);
    rig.pass(2);
    assert_eq!(rig.bench.job(filler).state, JobState::TimedOut);
}
