//! Dependencies on several jobs cost what their distinct conditions do, however many jobs have them.

use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

use crate::steps::*;

fn after_any(ids: impl IntoIterator<Item = u64>) -> String {
    format!("afterany:{}", Vec::from_iter(ids.into_iter().map(|id| id.to_string())).join(":"))
}

fn lists(bench: &Bench) -> Vec<ConditionList> {
    let list = |part| if let Part::ConditionList(list) = part { Some(list) } else { None };
    bench.state.parts().filter_map(list).collect()
}

/// Jobs 1 to 20, and 50 jobs that wait for them all.
fn fan(level: u32) -> Bench {
    let mut bench = rack_at_level(1, level);
    for _ in 0..20 {
        bench.submit(one_gpu());
    }
    for _ in 0..50 {
        bench.submit_gated(one_gpu(), "", &after_any(1..=20)).unwrap();
    }
    bench
}

/// How many jobs that writes.
fn cancel(bench: &mut Bench, job: u64) -> usize {
    let before = bench.state.clone();
    bench.control(JobId(job), JobAction::Cancel).unwrap();
    bench.state.jobs_changed_since(&before).len()
}

#[test]
fn dependents_share_one_list_and_are_written_only_when_it_is_decided() {
    let mut bench = fan(3);
    assert_eq!(lists(&bench).len(), 1);
    assert!((1..20).all(|job| cancel(&mut bench, job) == 1));
    assert_eq!(bench.state.dependency_of(bench.job(JobId(70))).unwrap().to_string(), "afterany:20");
    assert!(rebuilt(&bench.state) == bench.state);
    assert_eq!(cancel(&mut bench, 20), 51);
    assert_eq!((queued(&bench), lists(&bench)), (Vec::from_iter(21..=70), Vec::new()));
}

#[test]
fn jobs_from_before_an_upgrade_come_to_share_theirs() {
    let mut bench = fan(2);
    assert_eq!((cancel(&mut bench, 1), lists(&bench).len()), (51, 0));
    bench.must(Command::RaiseLevel(RaiseLevel { level: 3 }));
    assert_eq!([cancel(&mut bench, 2), cancel(&mut bench, 3)], [51, 1]);
    assert_eq!(lists(&bench).len(), 1);
}

#[test]
fn the_history_keeps_a_cancelled_jobs_conditions_itself() {
    let mut bench = fan(3);
    cancel(&mut bench, 1);
    cancel(&mut bench, 21);
    let Some(Effect::Archive(row)) = bench.effects.last() else { panic!("the job is archived") };
    assert_eq!(row.dependency.as_ref().unwrap().to_string(), after_any(2..=20));
}

#[test]
fn a_cycle_through_a_list_is_refused() {
    let mut bench = fan(3);
    let dependency = Some(bench.dependency("afterok:70"));
    let refusal = update(&mut bench, Update { dependency, ..patch(JobId(7)) }).unwrap_err();
    assert!(refusal.message.contains("would wait for itself"), "{refusal}");
}

#[test]
fn one_users_distinct_conditions_are_limited_while_their_jobs_last() {
    let mut bench = fan(3);
    let size = limits::USER_CONDITIONS - 25;
    // One list, of jobs that are not there, stands for a thousand that would take long to submit.
    let condition = |id| {
        let target = Target { job: JobId(1_000 + id as u64), whole_array: false };
        Prerequisite { after: After::Any, target, array: None, index: None }
    };
    let (id, filler) = (ListId(u64::MAX), bench.submit(one_gpu()));
    let left = Dependency { open: (0..size).map(condition).collect(), ..Dependency::default() };
    bench.state.restore(Part::ConditionList(ConditionList { id, user: "owner".into(), left }));
    let dependency = Some(Dependency { list: Some(id), ..Dependency::default() }.into());
    bench.state.restore(Part::Job(Job { dependency, ..bench.job(filler).clone() }.into()));

    let mut submit = |last| bench.submit_gated(one_gpu(), "", &after_any(1..=last)).map_err(|refusal| refusal.kind);
    assert_eq!(submit(6), Err(RefusalKind::Full));
    let five = submit(5).unwrap();
    assert!(submit(20).is_ok() && submit(1).is_ok() && submit(4).is_err());
    let dependency = Some(bench.dependency(&after_any(1..=4)));
    assert_eq!(update(&mut bench, Update { dependency, ..patch(JobId(21)) }).unwrap_err().kind, RefusalKind::Full);

    cancel(&mut bench, five.0);
    bench.submit_gated(one_gpu(), "", &after_any(1..=4)).unwrap();
    assert_eq!(bench.control(five, JobAction::Requeue).unwrap_err().kind, RefusalKind::Full);
}

#[test]
fn the_work_of_a_command_follows_the_jobs_that_it_may_touch() {
    let mut bench = fan(3);
    let array = bench.submit_gated(one_gpu(), "1-2000", "afterok:21").unwrap();
    let hold = ControlJob { job: array, action: JobAction::Hold };
    let waiting = |job| Action::Update(Update { dependency: Some(bench.dependency("after:1")), ..patch(JobId(job)) });
    let throttle = Action::Update(Update { job: JobId(array.0 + 5), throttle: Some(1), ..Update::default() });
    let actions = [Action::ControlJob(hold.clone()), Action::ControlArray(hold), throttle, waiting(22), waiting(21)];
    assert_eq!(actions.map(|action| bench.state.work_of(&action)), [1, 2_000, 2_000, 1, 1 + 2_070]);
}
