//! What reaches the outbox as jobs go through their lives.

use std::sync::Arc;

use rackem_lifecycle::Activity;
use rackem_state::Occasion::{
    Begin, End, Fail, Hold, InvalidDepend, Preempt, Requeue, Stall, TimeLimit, TimeLimit50, TimeLimit80,
};
use rackem_state::bench::*;
use rackem_state::command::{Action, ControlJob, Detain, JobAction, MarkNotified, Remind};
use rackem_state::*;

use crate::rig::*;

const USUAL: &[Occasion] = &[Begin, End, Fail, Requeue, Preempt, Stall, TimeLimit, InvalidDepend];

fn asking(occasions: &[Occasion], spec: JobSpec) -> JobSpec {
    JobSpec { notify: Notify { on: occasions.iter().copied().collect(), ..Notify::default() }, ..spec }
}

fn one_node(occasions: &[Occasion]) -> JobSpec {
    asking(occasions, spec(shape(1, None)))
}

fn waiting(bench: &Bench) -> Vec<Arc<Notification>> {
    bench.state.mailboxes().flat_map(|mailbox| mailbox.waiting.clone()).collect()
}

fn told(bench: &Bench) -> Vec<Occasion> {
    waiting(bench).iter().map(|one| one.occasion).collect()
}

fn has_records(bench: &Bench) -> bool {
    bench.state.parts().any(|part| matches!(part, Part::NotifyRecord(_)))
}

fn through_a_snapshot(bench: &mut Bench) {
    let mut restored = State::default();
    bench.state.parts().for_each(|part| restored.restore(part));
    assert_eq!(restored.hash(), bench.state.hash());
    bench.state = restored;
}

fn cancel_array(bench: &mut Bench, job: JobId) {
    let cancel = Action::ControlArray(ControlJob { job, action: JobAction::Cancel });
    bench.call(caller("owner", Role::User), cancel).unwrap();
}

#[test]
fn a_job_tells_of_each_turn_that_it_asks_for_and_no_other() {
    for (asked, expected) in [(USUAL, &[Begin, Stall, Requeue, Begin, End][..]), (&[End], &[End]), (&[Fail], &[])] {
        let mut rig = Rig::new(&[2]);
        let job = rig.submit(one_node(asked));
        let node = rig.nodes(job);
        rig.activity.insert(name(&node), Activity { gpus_idle: true, ..Activity::default() });
        rig.pass(3);
        rig.sicken(&node, true);
        rig.pass(3);
        rig.finish(job);
        assert_eq!(rig.outcomes(job), [Outcome::NodeFailed, Outcome::Completed]);
        assert_eq!(told(&rig.bench), expected);
    }
}

#[test]
fn a_failure_is_told_once_and_a_cancellation_is_no_failure() {
    for (asked, expected) in [(&[End, Fail][..], &[Fail, End][..]), (&[End], &[End, End]), (&[Fail], &[Fail])] {
        let mut rig = Rig::new(&[1]);
        rig.exit_code = Some(3);
        rig.crashing.insert(JobId(1));
        rig.submit(one_node(asked));
        rig.pass(30);
        let cancelled = rig.submit(one_node(asked));
        rig.bench.control(cancelled, JobAction::Cancel).unwrap();
        rig.settle();
        assert_eq!(told(&rig.bench), expected);
        let first = &waiting(&rig.bench)[0];
        assert_eq!((first.state, first.exit_code, first.attempt), (JobState::Failed, Some(3), Some(1)));
    }
}

#[test]
fn a_preemption_is_told_once() {
    for (asked, expected) in [(&[Preempt, Requeue][..], Preempt), (&[Requeue], Requeue)] {
        let mut rig = Rig::shared(&[1], "");
        let victim = rig.submit(asking(asked, leased("a", shape(1, None), 0)));
        rig.lease("b", 1, 10);
        rig.pass(60);
        assert_eq!(rig.victims(), [victim]);
        assert_eq!(told(&rig.bench), [expected]);
    }
}

#[test]
fn the_controllers_hold_is_a_failure_and_the_owners_is_not() {
    let mut bench = Bench::with_racks(&[1]);
    let [held, detained, silent] = [Fail, Fail, End].map(|occasion| bench.submit(one_node(&[occasion])));
    bench.control(held, JobAction::Hold).unwrap();
    for _ in 0..2 {
        bench.must(Command::Detain(Detain { jobs: vec![detained, silent], reason: Arc::new("it broke r1t01".into()) }));
    }
    let all = waiting(&bench);
    assert_eq!(Vec::from_iter(all.iter().map(|one| (one.job, one.occasion))), [(detained, Hold)]);
    assert_eq!(all[0].reason, "it broke r1t01");
}

#[test]
fn a_reminder_is_logged_only_when_due_and_only_once() {
    let mut rig = Rig::new(&[1]);
    let job = rig.submit(JobSpec { time_limit: Some(Span::secs(100)), ..one_node(&[TimeLimit80, TimeLimit, Fail]) });
    let remind = |occasion| Command::Remind(Remind { attempt: AttemptId { job, number: 1 }, occasion });
    rig.pass(79);
    assert!(rig.bench.apply(remind(TimeLimit80)).is_err() && rig.bench.apply(remind(TimeLimit50)).is_err());
    rig.pass(1);
    rig.bench.must(remind(TimeLimit80));
    through_a_snapshot(&mut rig.bench);
    assert!(rig.bench.apply(remind(TimeLimit80)).is_err());
    rig.pass(60);
    assert_eq!(told(&rig.bench), [TimeLimit80, TimeLimit, Fail]);
    assert!(!has_records(&rig.bench));
}

#[test]
fn an_array_tells_of_its_first_start_and_sums_up_its_end() {
    let mut rig = Rig::new(&[2]);
    rig.exit_code = Some(7);
    rig.crashing.extend([JobId(2), JobId(3)]);
    rig.finished.extend([1, 4, 5].map(JobId));
    let array = rig.bench.submit_gated(one_node(USUAL), "1-6", "").unwrap();
    rig.pass(60);
    assert_eq!(told(&rig.bench), [Begin]);

    // One that failed runs again, and no longer counts as failed.
    through_a_snapshot(&mut rig.bench);
    rig.crashing.remove(&JobId(2));
    rig.bench.control(JobId(2), JobAction::Requeue).unwrap();
    rig.finished.insert(JobId(2));
    rig.pass(60);
    cancel_array(&mut rig.bench, array);
    rig.settle();
    assert_eq!(told(&rig.bench), [Begin, Requeue, Fail]);
    let endings = waiting(&rig.bench)[2].endings.unwrap();
    assert_eq!((endings.completed, endings.failed, endings.cancelled, endings.exit_codes()), (4, 1, 1, 0..=7));
    assert!(!has_records(&rig.bench));
}

#[test]
fn an_array_that_outgrows_the_state_and_ends_as_it_is_made_is_counted_whole() {
    let (mut bench, tasks) = (Bench::with_racks(&[1]), limits::FINISHED_JOBS as u32 + 50);
    let first = bench.submit(spec(shape(1, None)));
    bench.control(first, JobAction::Cancel).unwrap();
    let doomed = JobSpec { kill_on_invalid_dep: true, ..one_node(USUAL) };
    bench.submit_gated(doomed, &format!("1-{tasks}"), "afterok:1").unwrap();
    assert_eq!(told(&bench), [InvalidDepend, End]);
    let all = waiting(&bench);
    assert!(all[0].reason.contains("afterok:1 can never be met"));
    assert_eq!(all[1].endings.unwrap().cancelled, tasks);
}

#[test]
fn a_flood_drops_only_its_own_users_oldest_and_each_receiver_has_its_place() {
    let mut bench = Bench::with_racks(&[1]);
    let other = caller("other", Role::User);
    let job = bench.call(other.clone(), submit(one_node(&[End]))).unwrap().job.unwrap();
    bench.call(other, Action::ControlJob(ControlJob { job, action: JobAction::Cancel })).unwrap();
    let mut each = one_node(&[End]);
    each.notify.each_task = true;
    let array = bench.submit_gated(each, &format!("1-{}", limits::USER_NOTIFICATIONS + 25), "").unwrap();
    cancel_array(&mut bench, array);
    through_a_snapshot(&mut bench);

    let sizes = |bench: &Bench| Vec::from_iter(bench.state.mailboxes().map(|mailbox| mailbox.waiting.len()));
    assert_eq!(sizes(&bench), [1, limits::USER_NOTIFICATIONS]);
    let all = waiting(&bench);
    assert_eq!((all[0].dropped, all[1].dropped, all[1].task.as_ref().unwrap().index), (0, 25, 26));

    let mark = |mailed, posted| Command::MarkNotified(MarkNotified { user: "owner".into(), mailed, posted });
    let last = all.last().unwrap().number;
    bench.must(mark(Some(last), Some(all[10].number)));
    assert_eq!(sizes(&bench), [1, limits::USER_NOTIFICATIONS - 10]);
    assert!(bench.apply(mark(None, Some(u64::MAX))).is_err());
    bench.must(mark(None, Some(last)));
    assert_eq!(sizes(&bench), [1]);
}

#[test]
fn an_address_that_a_mail_program_would_misread_is_refused() {
    let mut bench = Bench::with_racks(&[1]);
    let mut try_with = |address: &str| {
        let mut spec = one_node(&[End]);
        spec.notify.mail_user = address.into();
        bench.call(caller("owner", Role::User), submit(spec))
    };
    assert!(try_with("ada.l+jobs@example.org,bo").is_ok());
    for bad in
        ["-oQ/tmp", "a,-b", "|id", "/tmp/f", "+folder", "a b", "a\nBcc: b", "a@b@c", "a@", "a,", &"a".repeat(255)]
    {
        assert!(try_with(bad).unwrap_err().message.starts_with("--mail-user: "), "{bad}");
    }
}
