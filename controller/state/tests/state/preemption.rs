//! Leases, preemption and claims, and who may change a share.

use std::sync::Arc;

use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

use crate::steps::*;

const LEASE: Span = Span::minutes(10);

fn leased(lease: Span, spec: JobSpec) -> JobSpec {
    JobSpec { account: Some("a".into()), min_runtime: Some(lease), ..spec }
}

fn budgeted(racks: &[u32]) -> Bench {
    let mut bench = Bench::with_racks(racks);
    configure(&mut bench, "[budgets.a]");
    bench
}

fn names(nodes: &[&str]) -> Arc<Vec<NodeName>> {
    Arc::new(nodes.iter().map(|node| name(node)).collect())
}

fn preempt(bench: &Bench, claimant: JobId, nodes: &[&str], victims: &[AttemptId]) -> Command {
    let claimant = Some(bench.job(claimant).next_attempt());
    Command::Preempt(Preempt { claimant, nodes: names(nodes), victims: victims.into(), by: "a test".into() })
}

fn evict(victim: AttemptId) -> Command {
    Command::Preempt(Preempt { claimant: None, nodes: Arc::default(), victims: vec![victim], by: "a test".into() })
}

/// The refusal must leave the state as an empty entry would.
#[track_caller]
fn refuses(bench: &mut Bench, command: Command, cause: &str) {
    let mut untouched = bench.state.clone();
    untouched.apply(untouched.index() + 1, bench.now, []);
    let refusal = bench.apply(command).unwrap_err();
    assert!(refusal.message.contains(cause), "{refusal}");
    assert!(bench.state == untouched, "refusing with {cause:?} changed the state");
}

#[test]
fn a_lease_runs_from_the_commit_to_the_millisecond() {
    let mut bench = budgeted(&[1]);
    let job = bench.submit(leased(LEASE, spec(shape(1, None))));
    let attempt = bench.job(job).next_attempt();
    bench.must(allocation(&bench, job, &["r1t01"], 1));
    bench.wait(Span::days(1));
    refuses(&mut bench, evict(attempt), "within its lease");
    bench.must(Command::Commit(Commit { attempt, master_port: 1, ports: Default::default() }));
    // A lease that has begun is not cut by a lower cap.
    configure(&mut bench, "[policy]\nmax_min_runtime = '1s'\n[budgets.a]");
    bench.wait(Span(LEASE.0 - 1));
    refuses(&mut bench, evict(attempt), "within its lease");
    bench.wait(Span(1));
    bench.must(evict(attempt));
    refuses(&mut bench, evict(attempt), "has moved on");
}

#[test]
fn lease_zero_has_no_protection_and_an_attempt_from_before_the_budgets_has_all() {
    let mut bench = Bench::with_racks(&[2]);
    let old = start(&mut bench, leased(Span::ZERO, spec(shape(1, None))), &["r1t01"], 1);
    configure(&mut bench, "[budgets.a]");
    let job = bench.submit(leased(Span::ZERO, JobSpec { requeue: false, ..spec(shape(1, None)) }));
    let preparing = bench.job(job).next_attempt();
    bench.must(allocation(&bench, job, &["r1t02"], 2));
    bench.must(evict(preparing));
    bench.must(release(preparing, "r1t02", u64::MAX, false));
    assert_eq!(bench.job(job).state, JobState::Pending, "its code never started, so it may yet");
    bench.wait(Span::days(30));
    refuses(&mut bench, evict(old), "within its lease");
}

#[test]
fn nobody_is_evicted_for_a_claim_that_is_wrong() {
    let mut bench = budgeted(&[3, 2]);
    let whole = |lease| leased(lease, spec(shape(1, None)));
    let [one, two, other] = [("r1t01", 1), ("r1t02", 2), ("r2t01", 1)]
        .map(|(node, channel)| start(&mut bench, whole(Span::ZERO), &[node], channel));
    let safe = start(&mut bench, whole(LEASE), &["r1t03"], 3);
    let job = bench.submit(leased(LEASE, spec(shape(2, Some(2)))));
    bench.control_nodes("r2t02", NodeAction::Drain).unwrap();
    let cases: [(&[&str], &[AttemptId], &str); 9] = [
        (&["r1t01", "r1t03"], &[one, safe], "within its lease"),
        (&["r1t01", "r1t02"], &[one], "r1t02: job 5 would not fit"),
        (&["r2t01", "r2t02"], &[other], "r2t02: job 5 would not fit"),
        (&["r1t01", "r2t01"], &[one, other], "split"),
        (&["r1t01", "r1t02"], &[one, two, other], "not on the claimed nodes"),
        (&["r1t01", "r1t02"], &[one, two, two], "named twice"),
        (&["r1t01", "r1t01"], &[one], "distinct"),
        (&["r1t01"], &[one], "distinct"),
        (&["r1t01", "r9t01"], &[one], "no node r9t01"),
    ];
    for (nodes, victims, cause) in cases {
        let command = preempt(&bench, job, nodes, victims);
        refuses(&mut bench, command, cause);
    }
    let right = preempt(&bench, job, &["r1t01", "r1t02"], &[one, two]);
    bench.control(job, JobAction::Hold).unwrap();
    refuses(&mut bench, right.clone(), "not waiting");
    bench.control(job, JobAction::Release).unwrap();

    bench.must(right);
    assert_eq!(bench.job(job).firm_claim().unwrap().nodes, names(&["r1t01", "r1t02"]));
    for victim in [one, two] {
        let stopped = bench.job(victim.job).attempt().unwrap().stopped.clone().unwrap();
        assert_eq!((stopped.outcome, stopped.successor), (Outcome::Preempted, Some(job)));
    }
}

#[test]
fn a_firm_claim_keeps_others_off_and_does_not_wander() {
    let mut bench = budgeted(&[2]);
    let victim = start(&mut bench, leased(Span::ZERO, spec(shape(1, None))), &["r1t01"], 1);
    let three =
        JobSpec { shape: Shape { ask: Ask { gpus: Some(3), ..Ask::default() }, ..shape(1, None) }, ..one_gpu() };
    let [job, rival, small, smaller] = [three.clone(), three, one_gpu(), one_gpu()].map(|spec| bench.submit(spec));
    bench.must(preempt(&bench, job, &["r1t01"], &[victim]));
    for (command, cause) in [
        (preempt(&bench, rival, &["r1t01"], &[]), "would not fit"),
        (preempt(&bench, job, &["r1t02"], &[]), "claimed its nodes already"),
        (allocation(&bench, job, &["r1t02"], 2), "claimed other nodes"),
        (allocation(&bench, job, &["r1t01"], 2), "not free"),
    ] {
        refuses(&mut bench, command, cause);
    }
    bench.must(release(victim, "r1t01", u64::MAX, false));
    let back = allocation(&bench, victim.job, &["r1t01"], 2);
    refuses(&mut bench, back, "another job has claimed it");
    // What the claimant leaves over is anyone's.
    bench.must(allocation(&bench, small, &["r1t01"], 2));
    let more = allocation(&bench, smaller, &["r1t01"], 3);
    refuses(&mut bench, more, "another job has claimed it");
    bench.must(allocation(&bench, job, &["r1t01"], 3));
    assert_eq!((&bench.job(job).claim, bench.state.claimants(&name("r1t01"))), (&None, &[][..]));
}

#[test]
fn a_claim_goes_with_a_cancel_a_hold_or_a_restore() {
    let ways: [fn(&mut Bench, JobId); 4] = [
        |bench, job| drop(bench.control(job, JobAction::Cancel)),
        |bench, job| drop(bench.control(job, JobAction::Hold)),
        |bench, _| _ = bench.must(Command::Restore(Restore { epoch: 2, last_job: JobId(9), skipped_attempts: 1 })),
        |bench, job| {
            bench.must(Command::Reserve(Reserve {
                attempt: bench.job(job).next_attempt(),
                claim: None,
                promised: None,
            }));
        },
    ];
    for way in ways {
        let mut bench = budgeted(&[1]);
        let victim = start(&mut bench, leased(Span::ZERO, one_gpu()), &["r1t01"], 1);
        let job = bench.submit(spec(shape(1, None)));
        bench.must(preempt(&bench, job, &["r1t01"], &[victim]));
        assert_eq!(rebuilt(&bench.state).claimants(&name("r1t01")), [job]);
        way(&mut bench, job);
        assert_eq!((&bench.job(job).claim, bench.state.claimants(&name("r1t01"))), (&None, &[][..]));
    }
}

#[test]
fn a_reservation_keeps_its_first_promise_and_holds_nothing() {
    let mut bench = budgeted(&[2]);
    let [job, other] = [(); 2].map(|()| bench.submit(spec(shape(1, None))));
    let attempt = bench.job(job).next_attempt();
    let reserve = |due, firm| {
        let claim =
            Claim { nodes: names(&["r1t01"]), due, firm, spares: Arc::default(), spares_due: due, whole_node_gpus: 0 };
        Command::Reserve(Reserve { attempt, claim: Some(claim), promised: Some(due) })
    };
    refuses(&mut bench, reserve(Time(5), true), "only a preemption");
    bench.must(reserve(Time(7), false));
    bench.must(reserve(Time(9), false));
    assert_eq!((bench.job(job).promised, bench.job(job).claim.as_ref().unwrap().due), (Some(Time(7)), Time(9)));
    assert!(rebuilt(&bench.state) == bench.state);
    bench.must(allocation(&bench, other, &["r1t01"], 1));
    bench.must(allocation(&bench, job, &["r1t02"], 2));
    assert_eq!((bench.job(job).promised, bench.job(job).attempt().unwrap().promised), (None, Some(Time(7))));
    refuses(&mut bench, reserve(Time(9), false), "not waiting");
}

#[test]
fn a_plain_stop_cannot_preempt() {
    let mut bench = budgeted(&[1]);
    let attempt = start(&mut bench, leased(LEASE, one_gpu()), &["r1t01"], 1);
    let stop = Stop { attempt, outcome: Outcome::Preempted, failure: None, blamed: Vec::new() };
    refuses(&mut bench, Command::Stop(stop), "its own command");
}

#[test]
fn a_preempted_job_is_requeued_however_it_exits_unless_it_was_done() {
    for (requeue, succeeded, expected) in
        [(true, false, JobState::Pending), (false, false, JobState::Failed), (true, true, JobState::Completed)]
    {
        let mut bench = budgeted(&[1]);
        let attempt = start(&mut bench, leased(Span::ZERO, JobSpec { requeue, ..one_gpu() }), &["r1t01"], 1);
        bench.must(evict(attempt));
        let failure =
            (!succeeded).then(|| Failure { exit_code: Some(3), ..Failure::of_node(&name("r1t01"), "exited") });
        let nodes = vec![Freed { node: name("r1t01"), acted_on: u64::MAX, succeeded, launch: Default::default() }];
        bench.must(Command::Release(Release { attempt, nodes, failure, exit_code: None, steps: None }));
        assert_eq!(bench.job(attempt.job).state, expected);
    }
}

#[test]
fn a_manager_changes_shares_that_compete_inside_their_budget_and_no_others() {
    let mut bench = Bench::with_racks(&[1]);
    let tree = "[budgets.a]\nmanagers = ['m']\n[budgets.'a/x']\n[budgets.'a/y']\nshare = 'parent'\nmanagers = ['n']\n\
        [budgets.'a/y/z']\n[budgets.b]";
    configure(&mut bench, tree);
    let set = |user: &str, accounts: &[&str]| {
        let shares = accounts.iter().map(|account| NewShare { account: (*account).into(), share: Share(Some(7_000)) });
        let role = if user == "operator" { Role::Operator } else { Role::User };
        let action = Action::SetShares(SetShares { shares: shares.collect() });
        Command::Call(Call { caller: caller(user, role), request: None, action })
    };
    refuses(&mut bench, set("m", &["a"]), "only an operator, or a manager");
    refuses(&mut bench, set("m", &["a/x", "b"]), "only an operator, or a manager");
    refuses(&mut bench, set("m", &["a/x", "a/w"]), "no budget a/w");
    refuses(&mut bench, set("other", &["a/x"]), "only an operator, or a manager");
    // a/y/z competes with a/x, which is not this manager's.
    refuses(&mut bench, set("n", &["a/y/z"]), "only an operator, or a manager");
    bench.must(set("m", &["a/x", "a/y/z"]));
    bench.must(set("operator", &["b"]));
    let shares: Vec<_> = bench.state.config().budgets.iter().map(|budget| budget.share.to_string()).collect();
    assert_eq!(shares, ["1", "7", "parent", "7", "7"]);
}
