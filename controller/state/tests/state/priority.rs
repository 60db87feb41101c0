//! Whose priority counts against whom, and trading places in the queue.

use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

use crate::steps::*;

fn submit_as(bench: &mut Bench, user: &str, role: Role, priority: i32) -> JobId {
    bench.call(caller(user, role), submit(JobSpec { priority, ..one_gpu() })).unwrap().job.unwrap()
}

#[test]
fn only_an_operator_raises_a_job_above_other_peoples() {
    let bench = &mut Bench::with_racks(&[1]);
    submit_as(bench, "owner", Role::User, -1);
    submit_as(bench, "other", Role::User, 0);
    let raised = submit_as(bench, "owner", Role::User, 9);
    submit_as(bench, "boss", Role::Operator, 1);
    assert_eq!(queued(bench), [4, 2, 3, 1]);

    let change = |priority| Action::Update(Update { priority: Some(priority), ..patch(raised) });
    bench.call(caller("boss", Role::Operator), change(2)).unwrap();
    update(bench, Update { name: Some("renamed".into()), ..patch(raised) }).unwrap();
    assert_eq!(queued(bench), [3, 4, 2, 1]);
    bench.call(caller("owner", Role::User), change(3)).unwrap();
    assert_eq!(queued(bench), [4, 2, 3, 1]);
}

#[test]
fn only_one_users_queued_jobs_trade_places() {
    let bench = &mut Bench::with_racks(&[1]);
    for user in ["owner", "other", "owner", "owner"] {
        submit_as(bench, user, Role::User, 0);
    }
    bench.control(JobId(4), JobAction::Hold).unwrap();
    let mut reorder = |ids: [u64; 2]| bench.apply(Command::Reorder(Reorder { jobs: ids.map(JobId).into() })).is_ok();
    assert_eq!([[2, 1], [3, 3], [4, 1], [3, 1]].map(&mut reorder), [false, false, false, true]);
    assert_eq!(queued(bench), [3, 2, 1]);
    assert!(rebuilt(&bench.state) == bench.state);
}

#[test]
fn a_queued_jobs_priority_counts_in_full_once_there_are_budgets() {
    let bench = &mut Bench::with_racks(&[1]);
    submit_as(bench, "other", Role::User, 0);
    let raised = submit_as(bench, "owner", Role::User, 9);
    assert_eq!(queued(bench), [1, 2]);
    configure(bench, "[budgets.a]");
    assert_eq!((queued(bench), bench.job(raised).queue_priority()), (vec![2, 1], 9));
    assert!(rebuilt(&bench.state) == bench.state);
}
