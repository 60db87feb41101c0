//! With no budgets, a priority that a user raises orders only that user's jobs.

use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

use crate::rig::*;

fn submit_as(rig: &mut Rig, user: &str, priority: i32, array: &str) -> JobId {
    let submit = Submit { array: array.parse().ok(), ..submission(JobSpec { priority, ..spec(shape(1, None)) }) };
    let reply = rig.bench.call(caller(user, Role::User), Action::Submit(submit)).unwrap();
    rig.settle();
    reply.job.unwrap()
}

/// Ends the job that runs on the one node, and gives the next.
fn next(rig: &mut Rig) -> u64 {
    let running = |rig: &Rig| rig.bench.state.jobs().find(|job| job.state.has_nodes()).unwrap().id;
    rig.finish(running(rig));
    running(rig).0
}

#[test]
fn a_raised_job_takes_its_owners_first_place_and_nobody_elses() {
    let rig = &mut Rig::new(&[1]);
    for (user, priority) in [("bo", 0), ("bo", 0), ("ada", 0), ("bo", 0), ("ada", 0), ("bo", 0), ("ada", 5)] {
        submit_as(rig, user, priority, "");
    }
    assert_eq!([(); 6].map(|()| next(rig)), [2, 7, 4, 3, 6, 5]);
}

#[test]
fn an_old_job_lends_its_place_once() {
    let rig = &mut Rig::new(&[1]);
    for user in ["bo", "ada", "bo"] {
        submit_as(rig, user, 0, "");
    }
    let first = submit_as(rig, "ada", 5, "");
    assert_eq!(next(rig), first.0);
    let second = submit_as(rig, "ada", 5, "");
    assert_eq!([(); 3].map(|()| next(rig)), [3, second.0, 2]);
}

#[test]
fn many_raised_jobs_go_first_even_when_all_start_at_once() {
    let rig = &mut Rig::new(&[18; 4]);
    let whole = rig.gang(72, None);
    submit_as(rig, "ada", 0, "1-100");
    let raised = submit_as(rig, "ada", 1, "1-70");
    rig.finish(whole);
    let running = Vec::from_iter(rig.bench.state.jobs().filter(|job| job.state.has_nodes()).map(|job| job.id.0));
    assert_eq!(running, Vec::from_iter([2, 3].into_iter().chain(raised.0..raised.0 + 70)));
}
