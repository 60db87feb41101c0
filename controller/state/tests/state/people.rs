//! Unix groups in budgets, and disabled users.

use rackem_state::RefusalKind::{Conflict, Denied, Full};
use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

fn as_operator(bench: &mut Bench, action: Action) -> Result<(), RefusalKind> {
    bench.call(caller("operator", Role::Operator), action).map(drop).map_err(|refusal| refusal.kind)
}

fn disabling(user: &str, disabled: bool) -> Action {
    Action::SetUserDisabled(SetUserDisabled { user: user.into(), disabled })
}

fn token(user: &str, role: Role) -> Action {
    let hash = Digest::of(user.as_bytes());
    Action::CreateToken(CreateToken { hash, caller: caller(user, role), lifetime: None, invitation: None })
}

fn group(name: &str, members: &[&str]) -> Command {
    let members = members.iter().map(|user| user.to_string()).collect();
    Command::SetUnixGroups(SetUnixGroups { groups: vec![UnixGroup { name: name.into(), members }] })
}

#[test]
fn a_manager_comes_and_goes_with_their_group() {
    let config = Config::parse(b"[budgets.a]\nmanagers = '@leads'\n[budgets.'a/x']").unwrap();
    let mut bench = Bench::founded(Found { config, ..found() });
    let may_set = |bench: &mut Bench| {
        let shares = vec![NewShare { account: "a/x".into(), share: Share(Some(2_000)) }];
        bench.call(caller("ada", Role::User), Action::SetShares(SetShares { shares })).is_ok()
    };
    assert!(!may_set(&mut bench));
    bench.must(group("leads", &["zed", "bo", "ada"]));
    bench.must(group("unnamed", &["ada"]));
    assert!(may_set(&mut bench));
    assert_eq!(bench.state.unix_group("unnamed"), None);

    let huge = "x".repeat(limits::UNIX_GROUP_BYTES);
    assert_eq!(bench.apply(group("leads", &[huge.as_str()])).unwrap_err().kind, Full);
    assert!(may_set(&mut bench));
    bench.must(group("leads", &["bo"]));
    assert!(!may_set(&mut bench));
}

#[test]
fn disabling_holds_waiting_jobs_and_enabling_undoes_only_that() {
    let mut bench = Bench::with_racks(&[1]);
    let [waiting, held, finished] = [(); 3].map(|()| bench.submit(spec(shape(1, None))));
    bench.control(held, JobAction::Hold).unwrap();
    bench.control(finished, JobAction::Cancel).unwrap();
    let before = [waiting, held].map(|id| bench.job(id).clone());

    as_operator(&mut bench, disabling("owner", true)).unwrap();
    assert_eq!(bench.job(waiting).held_by.as_deref(), Some(DISABLING));
    let control = |job, action| Action::ControlJob(ControlJob { job, action });
    assert_eq!(as_operator(&mut bench, control(waiting, JobAction::Release)), Err(Conflict));
    as_operator(&mut bench, control(finished, JobAction::Requeue)).unwrap();
    assert_eq!(bench.state.queue().count(), 0);
    assert_eq!(as_operator(&mut bench, token("owner", Role::User)), Err(Denied));

    as_operator(&mut bench, disabling("owner", false)).unwrap();
    assert_eq!(Vec::from_iter(bench.state.queue().map(|job| job.id)), [waiting, finished]);
    assert_eq!(bench.job(waiting).queue_place(), before[0].queue_place());
    assert_eq!(bench.job(held), &before[1]);
}

#[test]
fn the_cluster_keeps_an_operator_who_is_enabled() {
    let mut bench = Bench::founded(found());
    assert_eq!(bench.call(caller("ada", Role::User), disabling("bo", true)).unwrap_err().kind, Denied);
    assert_eq!(as_operator(&mut bench, disabling("operator", true)), Err(Conflict));
    as_operator(&mut bench, token("grace", Role::Operator)).unwrap();
    as_operator(&mut bench, disabling("grace", true)).unwrap();
    assert_eq!(as_operator(&mut bench, disabling("operator", true)), Err(Conflict));
    assert_eq!(as_operator(&mut bench, Action::RevokeTokens(RevokeTokens { user: "operator".into() })), Err(Conflict));
    as_operator(&mut bench, disabling("grace", false)).unwrap();
    as_operator(&mut bench, disabling("operator", true)).unwrap();
}

#[test]
fn a_disabled_users_job_can_stop_itself_and_change_nothing_else() {
    let mut bench = Bench::with_racks(&[1]);
    let job = bench.submit(spec(shape(1, None)));
    as_operator(&mut bench, disabling("owner", true)).unwrap();
    let update = Action::Update(Update { job, priority: Some(1), ..Update::default() });
    for action in [update, submit(spec(shape(1, None)))] {
        let refusal = bench.call(caller("owner", Role::User), action).unwrap_err();
        assert!(refusal.message.contains("is disabled"), "{refusal}");
    }
    bench.control(job, JobAction::Cancel).unwrap();
}

#[test]
fn disabling_an_operator_revokes_the_join_tokens_that_they_made() {
    let mut bench = Bench::founded(found());
    let hashes = ["operator", "grace"].map(|maker| {
        let (hash, lifetime) = (Digest::of(format!("by {maker}").as_bytes()), Some(Span::minutes(60)));
        let create = CreateToken { hash, caller: caller("controller", Role::Joiner), lifetime, invitation: None };
        bench.call(caller(maker, Role::Operator), Action::CreateToken(create)).unwrap();
        hash
    });
    as_operator(&mut bench, disabling("grace", true)).unwrap();
    assert_eq!(hashes.map(|hash| bench.state.token(&hash).is_some()), [true, false]);
}

#[test]
fn disabling_ignores_letter_case() {
    let mut bench = Bench::with_racks(&[1]);
    let job = bench.submit(spec(shape(1, None)));
    for user in ["Zed", "OWNER", "ada"] {
        as_operator(&mut bench, disabling(user, true)).unwrap();
    }
    assert_eq!(["zed", "Owner", "Ada", "bo"].map(|user| bench.state.is_disabled(user)), [true, true, true, false]);
    assert_eq!(bench.job(job).held_by.as_deref(), Some(DISABLING));
    assert_eq!(as_operator(&mut bench, disabling("Operator", true)), Err(Conflict));

    as_operator(&mut bench, disabling("Owner", false)).unwrap();
    assert_eq!((bench.state.is_disabled("owner"), bench.job(job).held_by.as_deref()), (false, None));
}
