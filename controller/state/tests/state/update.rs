//! What an update may change, and what follows from it.

use std::sync::Arc;

use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

use crate::steps::*;

const HOUR: Span = Span::minutes(60);

fn limited() -> JobSpec {
    JobSpec { time_limit: Some(HOUR), account: Some("a".into()), ..one_gpu() }
}

fn budgeted() -> Bench {
    let mut bench = Bench::with_racks(&[2]);
    configure(&mut bench, "[budgets.a]\n[budgets.b]");
    bench
}

#[test]
fn a_running_job_gains_no_time_and_no_lease() {
    let mut bench = budgeted();
    let job = bench.submit(limited());
    launch(&mut bench, job);
    let time = |limit| Update { time_limit: Some(limit), ..patch(job) };
    let before = bench.job(job).clone();
    for (refused, words) in [
        (time(Span::days(1)), "only an operator can raise"),
        (time(Span::ZERO), "only an operator can raise"),
        (Update { min_runtime: Some(HOUR), name: Some("new".into()), ..patch(job) }, "its --min-runtime cannot change"),
        (Update { account: Some("b".into()), ..patch(job) }, "its --account cannot change"),
        (Update { name: Some("a\nb".into()), ..patch(job) }, "a control character"),
        (Update { throttle: Some(1), ..patch(job) }, "not an array"),
    ] {
        assert!(update(&mut bench, refused).unwrap_err().message.contains(words), "{words}");
    }
    let refusal = bench.call(caller("other", Role::User), Action::Update(time(Span(1)))).unwrap_err();
    assert_eq!((refusal.kind, bench.job(job)), (RefusalKind::Denied, &before));

    update(&mut bench, time(Span::minutes(5))).unwrap();
    assert_eq!(bench.job(job).spec.time_limit, Some(Span::minutes(5)));
    bench.call(caller("operator", Role::Operator), Action::Update(time(Span::ZERO))).unwrap();
    assert_eq!((bench.job(job).spec.time_limit, bench.job(job).attempt().unwrap().lease), (None, Some(HOUR)));
}

#[test]
fn an_array_changes_in_the_tasks_that_can() {
    let mut bench = budgeted();
    let array = bench.submit_gated(limited(), "0-3", "").unwrap();
    launch(&mut bench, array);
    update(&mut bench, Update { account: Some("b".into()), ..patch(array) }).unwrap();
    update(&mut bench, Update { priority: Some(5), whole_array: false, ..patch(JobId(4)) }).unwrap();
    assert!(bench.state.jobs().map(|job| job.spec.account.as_deref().unwrap()).eq(["a", "b", "b", "b"]));
    assert!(Arc::ptr_eq(&bench.job(JobId(2)).spec, &bench.job(JobId(3)).spec));
    assert_eq!(queued(&bench), [4, 2, 3]);
    assert_eq!(["a", "b"].map(|team| bench.state.ledger(bench.now).rate(team).wanted), [1, 3]);
}

#[test]
fn a_promise_is_kept_unless_the_job_asks_for_something_else() {
    let job = JobId(1);
    for (change, is_kept) in [
        (Update { name: Some("new".into()), priority: Some(1), time_limit: Some(Span(1)), ..patch(job) }, true),
        (Update { time_limit: Some(Span::days(1)), ..patch(job) }, false),
        (Update { account: Some("b".into()), ..patch(job) }, false),
        (Update { exclude: Some(vec![name("r1t01")]), ..patch(job) }, false),
        (Update { begin: Some(Time(u64::MAX)), ..patch(job) }, false),
    ] {
        let mut bench = budgeted();
        let (attempt, nodes) = (AttemptId { job: bench.submit(limited()), number: 1 }, Arc::new(vec![name("r1t01")]));
        bench.must(Command::Reserve(Reserve { attempt, claim: None, promised: Some(bench.now) }));
        bench.must(Command::Preempt(Preempt {
            claimant: Some(attempt),
            nodes,
            victims: Vec::new(),
            by: String::new(),
        }));
        update(&mut bench, change).unwrap();
        assert_eq!([bench.job(job).promised.is_some(), bench.state.claimants(&name("r1t01")) == [job]], [is_kept; 2]);
    }
}

#[test]
fn no_job_is_made_to_wait_for_itself() {
    let mut bench = Bench::with_racks(&[1]);
    let named = |name: &str| JobSpec { name: name.into(), ..one_gpu() };
    for (name, array, dependency) in [
        ("a", "", ""),
        ("b", "0-1", "afterok:1"),
        ("c", "", "after:2"),
        ("c", "", "singleton"),
        ("d", "", ""),
        ("d", "", ""),
    ] {
        bench.submit_gated(named(name), array, dependency).unwrap();
    }
    let mut depend = |job, text| {
        let dependency = Some(bench.dependency(text));
        update(&mut bench, Update { dependency, ..patch(JobId(job)) }).map(drop).map_err(|refusal| refusal.message)
    };
    depend(6, "afterok:7").unwrap();
    for (job, text, culprit) in
        [(1, "after:1", "1"), (1, "afterany:5", "5"), (3, "after:2", "2"), (7, "singleton", "6")]
    {
        assert_eq!(depend(job, text), Err(format!("the job would wait for itself, by way of job {culprit}")));
    }
    depend(4, "").unwrap();
    depend(1, "afterany:5").unwrap();
    assert_eq!(queued(&bench), [4, 7]);
}
