//! Partitions' limits, caps on GPUs, and a team's longer lease.

use std::sync::Arc;

use rackem_scheduler::{Admission, Application, Rejection};
use rackem_state::bench::*;
use rackem_state::*;

use crate::rig::*;

fn configured(nodes: u32, config: &str) -> Rig {
    let mut rig = Rig::new(&[nodes]);
    rig.configure(&format!("policy.debug_nodes = 0\n{config}"));
    rig
}

fn timed(minutes: u64) -> JobSpec {
    JobSpec { time_limit: Some(Span::minutes(minutes)), ..spec(shape(1, None)) }
}

fn submit_as(rig: &mut Rig, user: &str, spec: JobSpec) -> JobId {
    let job = rig.bench.call(caller(user, Role::User), submit(spec)).unwrap().job.unwrap();
    rig.settle();
    job
}

fn wanted(rig: &Rig, team: &str) -> u64 {
    rig.bench.state.ledger(rig.bench.now).rate(team).wanted
}

#[test]
fn a_job_over_its_users_cap_waits_and_blocks_nobody() {
    let mut rig = configured(4, "limits.gpus = 8");
    let [first, second] = [(); 2].map(|()| rig.gang(2, None));
    assert_eq!((rig.state(first), rig.state(second)), (JobState::Running, JobState::Pending));
    assert!(rig.reason(second).starts_with("at the GPU limit of the user owner"), "{}", rig.reason(second));
    assert!(rig.why(second).reserved_nodes.is_empty());

    let other = submit_as(&mut rig, "bo", spec(shape(2, None)));
    assert_eq!(rig.state(other), JobState::Running);
    rig.finish(first);
    assert_eq!(rig.state(second), JobState::Running);
}

#[test]
fn a_budgets_cap_covers_its_teams_and_they_are_owed_nothing_over_it() {
    let mut rig = configured(4, "[budgets.a]\nmax_gpus = 8\n[budgets.'a/x']\n[budgets.'a/y']\n[budgets.b]");
    let first = rig.lease("a/x", 2, 60);
    rig.lease("b", 2, 0);
    let capped = rig.lease("a/y", 2, 60);
    rig.pass_minutes(2);
    assert!(rig.reason(capped).contains("limit of the budget a,"), "{}", rig.reason(capped));
    assert!(rig.victims().is_empty());
    assert_eq!((rig.bench.job(capped).promised, wanted(&rig, "a/y")), (None, 0));
    assert_eq!(rig.bench.state.ledger(rig.bench.now).total("a/y").owed, 0);

    rig.finish(first);
    assert_eq!((rig.state(capped), wanted(&rig, "a/y")), (JobState::Running, 8));
}

#[test]
fn every_size_of_a_range_keeps_within_the_cap() {
    for resize in [None, Some(Resize::Live), Some(Resize::Restart)] {
        let mut rig = configured(8, "budgets.a.max_gpus = 20");
        let job = rig.submit(resizing(resize, 8, leased("a", shape(2, Some(2)), 60)));
        rig.pass_minutes(3);
        assert_eq!((rig.size(job), rig.bench.job(job).attempts.len()), (4, 1), "{resize:?}");
    }
}

#[test]
fn extras_give_way_to_a_job_under_their_cap_and_only_as_far_as_it_needs() {
    for cap in ["limits.gpus = 24", "budgets.a.max_gpus = 24"] {
        for resize in [Resize::Live, Resize::Restart] {
            let mut rig = configured(12, cap);
            let elastic = rig.submit(resizing(Some(resize), 8, leased("a", shape(2, Some(2)), 60)));
            rig.pass_minutes(3);
            assert_eq!(rig.size(elastic), 6, "{cap}, {resize:?}");

            let too_large = rig.lease("a", 5, 60);
            rig.pass_minutes(1);
            assert_eq!((rig.state(too_large), rig.size(elastic)), (JobState::Pending, 6), "{cap}, {resize:?}");

            let fitting = rig.lease("a", 2, 60);
            rig.pass_minutes(3);
            assert_eq!([rig.state(fitting), rig.state(elastic)], [JobState::Running; 2], "{cap}, {resize:?}");
            assert_eq!(rig.size(elastic), 4, "{cap}, {resize:?}");
        }
    }
}

#[test]
fn a_job_starts_only_once_the_extras_under_its_cap_have_left() {
    let mut rig = configured(8, "limits.gpus = 16");
    let elastic = rig.submit(resizing(Some(Resize::Live), 8, spec(shape(2, Some(2)))));
    rig.pass_minutes(3);
    rig.stuck.extend(rig.bench.job(elastic).attempt().unwrap().extras().map(|extra| extra.node.clone()));
    let job = rig.gang(2, None);
    assert!(rig.reason(job).contains("under its GPU limit to shrink"), "{}", rig.reason(job));
    rig.stuck.clear();
    rig.pass(1);
    assert_eq!((rig.state(job), rig.size(elastic)), (JobState::Running, 2));
}

#[test]
fn no_start_is_estimated_for_a_job_that_would_wait_for_a_cap() {
    let mut rig = configured(4, "limits.gpus = 8");
    rig.gang(2, None);
    let has_start = ["owner", "bo"].map(|user| rig.forecast.estimate(&timed(10), user).starts_by.is_some());
    assert_eq!(has_start, [false, true]);
}

#[test]
fn a_restart_in_place_is_not_held_up_by_a_cap() {
    let mut rig = configured(4, "");
    let job = rig.gang(2, None);
    rig.configure("policy.debug_nodes = 0\nlimits.gpus = 4");
    let node = rig.bench.job(job).attempt().unwrap().members[0].node.to_string();
    rig.sicken(&node, true);
    rig.pass(5);
    assert_eq!((rig.state(job), rig.bench.job(job).attempts.len()), (JobState::Running, 2));
}

#[test]
fn a_restart_in_place_takes_no_new_spare_over_a_cap() {
    for (cap, nodes) in [(12, 3), (8, 2)] {
        let mut rig = configured(6, "");
        let job = rig.submit(spec(shape(2, Some(2)).with_spares(1)));
        rig.configure(&format!("policy.debug_nodes = 0\nlimits.gpus = {cap}"));
        let node = rig.bench.job(job).attempt().unwrap().members[0].node.to_string();
        rig.sicken(&node, true);
        rig.pass(5);
        let attempt = rig.bench.job(job).attempt().unwrap();
        assert_eq!((attempt.number, attempt.with_spares().count()), (2, nodes), "{cap}");
    }
}

#[test]
fn a_closed_partition_takes_and_starts_nothing_and_ends_its_promises() {
    let open = "policy.debug_nodes = 0\n[budgets.a]\n[budgets.b]\n[partitions.p]";
    let mut rig = Rig::new(&[2]);
    rig.configure(open);
    let [running, waiting] = ["a", "b"].map(|team| rig.lease(team, 2, 60));
    rig.pass_minutes(2);
    assert!(rig.bench.job(waiting).promised.is_some());

    rig.configure(&format!("{open}\nclosed = true"));
    assert_eq!((rig.state(running), rig.bench.job(waiting).promised), (JobState::Running, None));
    assert!(rig.admit(timed(1), &[]).unwrap_err().contains("is closed"));
    rig.finish(running);
    assert_eq!((rig.reason(waiting), wanted(&rig, "b")), ("the partition p is closed".to_owned(), 0));
    rig.configure(open);
    assert_eq!(rig.state(waiting), JobState::Running);
}

const LIMITED: &str = "users.ada.gpus = 8\n[partitions.p]\nmax_time = '1h'\n[partitions.private]\nusers = 'bo'\n\
    [partitions.team]\naccounts = 'nlp'\n\
    [[rules]]\nwhen = { user = 'ada', time = '30m-40m' }\naction = 'reject'\nmessage = 'Not so.'";

fn within(partition: &str, spec: JobSpec) -> JobSpec {
    JobSpec { shape: Shape { partition: Some(partition.into()), ..spec.shape.clone() }, ..spec }
}

#[test]
fn what_could_never_run_is_refused() {
    let mut rig = configured(4, LIMITED);
    for (job, expected) in [
        (timed(120), "over the limit of the partition p"),
        (timed(0), "no job without a time limit"),
        (timed(35), "Not so."),
        (spec(shape(3, None)), "the GPU limit of the user ada is 8"),
        (within("private", timed(1)), "ada is not one"),
        (within("team", timed(1)), "only for the accounts nlp"),
    ] {
        let refusal = rig.admit(job, &[]).unwrap_err();
        assert!(refusal.contains(expected), "{refusal}");
    }
    let job = rig.admit(spec(shape(1, None)), &[]).unwrap();
    assert_eq!(rig.bench.job(job).spec.time_limit, Some(Span::minutes(60)));
    rig.admit(within("team", JobSpec { account: Some("nlp/eval".into()), ..timed(1) }), &[]).unwrap();
}

#[test]
fn an_update_meets_the_same_limits() {
    let (rig, old) = (configured(4, LIMITED), within("p", timed(10)));
    let update = |new: JobSpec| {
        let application = Application::Changed { old: &old, owner: "ada", recharges: true, names_lease: false };
        let admitted = Admission::default().admit(&rig.bench.state, &caller("bo", Role::Operator), new, application);
        admitted.err().map(Rejection::into_message).unwrap_or_default()
    };
    assert_eq!(update(within("p", timed(20))), "");
    assert_eq!(update(within("p", timed(35))), "Not so.");
    assert!(update(within("p", timed(120))).contains("over the limit"));
    assert!(update(within("p", spec(shape(1, None)))).contains("without a time limit"));
    assert!(update(within("private", timed(10))).contains("ada is not one"));
}

#[test]
fn a_team_can_have_a_longer_lease() {
    let mut rig = configured(2, "budgets.a.max_min_runtime = '30d'\nbudgets.b.share = 1");
    let leases = ["a", "b"].map(|team| {
        let job = rig.lease(team, 1, 100 * 24 * 60);
        rig.bench.job(job).attempt().unwrap().lease
    });
    assert_eq!(leases, [Some(Span::days(30)), Some(Span::minutes(8 * 60))]);
}

#[test]
fn a_job_is_not_requeued_past_its_partitions_limits_or_the_rules() {
    let rule = "[[rules]]\nwhen.user = 'owner'\naction = 'reject'\nmessage = 'Not so.'";
    for (limit, is_taken) in [
        ("users = 'bo'", false),
        ("accounts = 'a'", false),
        ("max_time = '59m'", false),
        (rule, false),
        ("max_time = '1h'", true),
        ("closed = true", true),
    ] {
        let mut rig = configured(2, "[partitions.p]\ndefault = true");
        let [finished, running] = [(); 2].map(|()| submit_as(&mut rig, "owner", timed(60)));
        rig.finish(finished);
        rig.configure(&format!("[partitions.p]\ndefault = true\n{limit}"));
        for job in [finished, running] {
            let refusal = rig.bench.control(job, command::JobAction::Requeue).err().map(|refusal| refusal.kind);
            assert_eq!(refusal, (!is_taken).then_some(RefusalKind::Denied), "job {job}: {limit}");
        }
    }
}

#[test]
fn a_partition_follows_its_unix_group_even_for_a_job_that_is_requeued_at_each_time_limit() {
    let mut rig = configured(1, "[partitions.p]\nusers = ['bo', '@nlp']");
    let set_members = |rig: &mut Rig, members: &[&str]| {
        let group = UnixGroup { name: "nlp".into(), members: members.iter().map(|user| user.to_string()).collect() };
        rig.bench.must(Command::SetUnixGroups(command::SetUnixGroups { groups: vec![group] }));
    };
    let chained = JobSpec { retry: Retry { timeout: true, ..Retry::default() }, ..timed(2) };
    assert!(rig.admit(chained.clone(), &[]).unwrap_err().contains("ada is not one"));
    set_members(&mut rig, &["ada", "owner"]);
    let job = rig.admit(chained, &[]).unwrap();
    rig.pass_minutes(3);
    assert_eq!((rig.state(job), rig.outcomes(job)), (JobState::Running, vec![Outcome::TimedOut]));

    set_members(&mut rig, &["ada"]);
    rig.pass_minutes(3);
    assert_eq!(rig.state(job), JobState::TimedOut);
    assert!(rig.reason(job).ends_with("no longer took it"), "{}", rig.reason(job));
}

#[test]
fn a_former_member_cannot_go_on_charging_a_team_by_requeues_and_an_operator_can() {
    let mut rig = configured(3, "budgets.a.members = 'owner'");
    let chained = JobSpec { account: Some("a".into()), retry: Retry { timeout: true, ..Retry::default() }, ..timed(2) };
    let [finished, own, operators] =
        ["owner", "owner", "operator"].map(|user| submit_as(&mut rig, user, chained.clone()));
    rig.finish(finished);
    rig.configure("policy.debug_nodes = 0\nbudgets.a.members = 'bo'");
    for job in [finished, own] {
        let refusal = rig.bench.control(job, command::JobAction::Requeue).unwrap_err();
        assert!(refusal.message.ends_with("owner is not one"), "{refusal}");
    }
    rig.pass_minutes(3);
    assert_eq!([own, operators].map(|job| rig.state(job)), [JobState::TimedOut, JobState::Running]);
    assert_eq!(rig.outcomes(operators), [Outcome::TimedOut]);
}

#[test]
fn a_job_that_is_cancelled_as_it_times_out_blames_no_limit() {
    let mut rig = configured(1, "");
    let job = rig.submit(JobSpec { retry: Retry { timeout: true, ..Retry::default() }, ..timed(2) });
    rig.stuck.insert(name("r1t01"));
    rig.pass_minutes(2);
    rig.bench.control(job, command::JobAction::Cancel).unwrap();
    rig.stuck.clear();
    rig.pass(1);
    assert_eq!(rig.state(job), JobState::TimedOut);
    assert!(!rig.reason(job).contains("not requeued"), "{}", rig.reason(job));
}

#[test]
fn a_promise_or_a_claim_counts_the_gpus_of_its_own_partition() {
    let mut bench = Bench::with_racks(&[2]);
    for node in ["c1", "c2"] {
        let mut host = tray(node, "cpus");
        Arc::make_mut(&mut host.inventory).gpus = Default::default();
        bench.must(Command::Register(host));
    }
    let config =
        "limits.gpus = 8\n[budgets.a]\n[partitions.gpu]\nnodes = 'r1t[01-02]'\n[partitions.cpu]\nnodes = 'c[1-2]'";
    let configure = command::Action::Configure(Config::parse(config.as_bytes()).unwrap());
    bench.call(caller("operator", Role::Operator), configure).unwrap();
    let due = bench.now + Span::minutes(60);
    let jobs = [("cpu", "c[1-2]"), ("gpu", "r1t[01-02]")].map(|(partition, hostlist)| {
        let job = bench.submit(within(partition, leased("a", shape(2, None), 60)));
        let (attempt, nodes) = (bench.job(job).next_attempt(), Arc::new(names(hostlist)));
        let claim = Claim { nodes, due, firm: false, spares: Arc::default(), spares_due: due, whole_node_gpus: 0 };
        bench.must(Command::Reserve(command::Reserve { attempt, claim: Some(claim), promised: Some(due) }));
        job
    });
    let counted = |bench: &Bench| jobs.map(|job| bench.job(job).gpus_under_caps());
    assert_eq!((counted(&bench), bench.state.ledger(bench.now).rate("a").wanted), ([0, 8], 8));
    assert_eq!(bench.state.cap_on(bench.job(jobs[1]), 8), None);

    // Both are within the cap, so both keep their promises while they are planned anew.
    for (job, hostlist) in jobs.into_iter().zip(["c[1-2]", "r1t[01-02]"]) {
        let (attempt, nodes) = (bench.job(job).next_attempt(), Arc::new(names(hostlist)));
        bench.must(Command::Reserve(command::Reserve { attempt, claim: None, promised: None }));
        assert_eq!(bench.job(job).promised, Some(due));
        let preempt = command::Preempt { claimant: Some(attempt), nodes, victims: Vec::new(), by: String::new() };
        bench.must(Command::Preempt(preempt));
    }
    assert_eq!(counted(&bench), [0, 8]);
}

#[test]
fn a_job_that_is_shut_out_restarts_after_a_trays_fault_and_not_after_its_own() {
    let on_failure = Retry { failure: true, ..Retry::default() };
    let on_exit = Retry { on_exit: "3".parse().unwrap(), ..Retry::default() };
    for (retry, restart) in [(on_failure, Restart::Gang), (on_exit, Restart::Gang), (on_failure, Restart::Node)] {
        let mut rig = configured(3, "[partitions.p]");
        rig.exit_code = Some(3);
        let job = rig.submit(JobSpec { retry, ..restarting(restart, spec(shape(2, None))) });
        let first_node = |rig: &Rig| rig.bench.job(job).attempt().unwrap().members[0].node.to_string();
        rig.crash(&first_node(&rig));
        rig.pass(5);
        assert_eq!(rig.state(job), JobState::Running, "{retry:?}, {restart:?}");

        rig.configure("policy.debug_nodes = 0\n[partitions.p]\nusers = 'bo'");
        rig.sicken(&first_node(&rig), true);
        // Until then a crash would be blamed on the tray.
        rig.pass_minutes(20);
        assert_eq!(rig.state(job), JobState::Running, "{retry:?}, {restart:?}");

        rig.crash(&first_node(&rig));
        rig.pass(5);
        assert_eq!(rig.state(job), JobState::Failed, "{retry:?}, {restart:?}");
        assert!(rig.reason(job).ends_with("no longer took it"), "{}", rig.reason(job));
    }
}

#[test]
fn a_closure_is_remembered_for_the_jobs_of_its_partition() {
    let open = "[partitions.q]\n[partitions.p]";
    let mut rig = configured(1, open);
    let jobs = ["p", "q"].map(|partition| rig.submit(within(partition, timed(60))));
    let times = [true, true, false, true].map(|closed| {
        rig.configure(&format!("{open}\nclosed = {closed}"));
        let changed_at = rig.bench.now;
        rig.pass_minutes(1);
        changed_at
    });
    let closures = jobs.map(|job| rig.bench.state.closures_for(rig.bench.job(job), rig.bench.now));
    assert_eq!(closures, [vec![times[0]..times[2], times[3]..rig.bench.now], Vec::new()]);
}

#[test]
fn a_team_at_its_cap_leaves_the_promise_to_the_next() {
    let mut rig = configured(18, "budgets.a.max_gpus = 8\nbudgets.b.share = 1");
    for (team, jobs, minutes) in [("a", 3, 60), ("b", 16, 480)] {
        (0..jobs).for_each(|_| _ = rig.lease(team, 1, minutes));
    }
    // Its team has more than it is owed, so it gets a promise only as the first that waits.
    let gang = rig.submit(JobSpec { priority: 1, ..leased("b", shape(2, None), 60) });
    rig.pass_minutes(1);
    assert!(rig.bench.job(gang).promised.is_some(), "{}", rig.reason(gang));
}
