//! Who may get a name or a token, and how much one user may hold.

use std::sync::Arc;

use rackem_state::RefusalKind::{Conflict, Denied, Full, NotFound};
use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

use crate::steps::*;

const HOUR: Span = Span::minutes(60);

type Done = Result<(), RefusalKind>;

fn by(bench: &mut Bench, user: &str, role: Role, action: Action) -> Done {
    bench.wait(Span::secs(1));
    bench.call(caller(user, role), action).map(drop).map_err(|refusal| refusal.kind)
}

fn hash(text: &str) -> Digest {
    Digest::of(text.as_bytes())
}

fn node(text: &str) -> Host {
    Host { kind: HostKind::Node, name: name(text) }
}

fn create(bench: &mut Bench, secret: &str, role: Role, lifetime: Option<Span>, invitation: Option<Invitation>) {
    let create = CreateToken { hash: hash(secret), caller: caller("ada", role), lifetime, invitation };
    by(bench, "operator", Role::Operator, Action::CreateToken(create)).unwrap();
}

fn invite(bench: &mut Bench, secret: &str, kind: HostKind, names: Option<&str>, replace: bool) {
    create(bench, secret, Role::Joiner, Some(HOUR), Some(Invitation { kind, names: names.map(Into::into), replace }));
}

fn enrol(bench: &mut Bench, secret: &str, host: Host, key: &str) -> Done {
    by(
        bench,
        "node",
        Role::Joiner,
        Action::Enrol(Enrol { token: hash(secret), host, key: hash(key), expires_at: Time(0) }),
    )
}

fn revoke(bench: &mut Bench, host: Host) {
    by(bench, "operator", Role::Operator, Action::RevokeCertificates(RevokeCertificates { hosts: vec![host] }))
        .unwrap();
}

#[test]
fn a_join_token_is_good_for_its_kind_its_names_and_its_time() {
    let bench = &mut Bench::with_racks(&[]);
    invite(bench, "t", HostKind::Node, Some("n[1-3]"), false);
    create(bench, "controller", Role::Joiner, Some(HOUR), None);
    create(bench, "person", Role::Operator, None, None);
    assert_eq!(enrol(bench, "t", node("n4"), "k"), Err(Denied));
    assert_eq!(enrol(bench, "t", Host { kind: HostKind::Login, name: name("n1") }, "k"), Err(Denied));
    assert_eq!(["controller", "person", "none"].map(|token| enrol(bench, token, node("n1"), "k")), [Err(Denied); 3]);
    assert_eq!([enrol(bench, "t", node("n1"), "k"), enrol(bench, "t", node("n1"), "k")], [Ok(()); 2]);
    bench.wait(HOUR);
    assert_eq!(enrol(bench, "t", node("n2"), "k2"), Err(Denied));
    assert_eq!(rebuilt(&bench.state), bench.state);
}

#[test]
fn a_name_changes_hands_only_on_purpose() {
    let bench = &mut Bench::with_racks(&[1]);
    invite(bench, "plain", HostKind::Node, None, false);
    invite(bench, "early", HostKind::Node, None, true);
    let works = |bench: &Bench, key| bench.state.check_key(&node("r1t01"), &hash(key)).is_ok();
    assert!(works(bench, "from init"));
    assert_eq!(["plain", "early"].map(|token| enrol(bench, token, node("r1t01"), "a")), [Err(Denied); 2]);
    bench.must(set("r1t01", Liveness::Down));
    assert_eq!(["plain", "early"].map(|token| enrol(bench, token, node("r1t01"), "a")), [Err(Denied), Ok(())]);
    assert_eq!([works(bench, "a"), works(bench, "from init")], [true, false]);
    let renewal = |key| Command::Recertify(Recertify { host: node("r1t01"), key: hash(key), expires_at: Time(1) });
    assert_eq!([bench.apply(renewal("a")).is_ok(), bench.apply(renewal("from init")).is_ok()], [true, false]);

    revoke(bench, node("r1t01"));
    assert!(!works(bench, "a") && bench.apply(renewal("a")).is_err());
    assert_eq!(["plain", "early"].map(|token| enrol(bench, token, node("r1t01"), "b")), [Err(Denied); 2]);
    invite(bench, "late", HostKind::Node, None, true);
    assert_eq!(["a", "b"].map(|key| enrol(bench, "late", node("r1t01"), key)), [Err(Conflict), Ok(())]);
    assert_eq!([works(bench, "a"), works(bench, "b")], [false, true]);
}

#[test]
fn a_login_host_makes_few_tokens_of_no_rank_and_they_end_with_it() {
    let bench = &mut Bench::with_racks(&[]);
    let host = Host { kind: HostKind::Login, name: name("login1") };
    let vouch = |bench: &mut Bench, key, secret: &str| {
        let vouch = Vouch { host: name("login1"), key: hash(key), hash: hash(secret), lifetime: HOUR };
        by(bench, "ada", Role::Operator, Action::Vouch(vouch))
    };
    assert_eq!(vouch(bench, "k", "first"), Err(Denied));
    invite(bench, "t", HostKind::Login, None, false);
    enrol(bench, "t", host.clone(), "k").unwrap();
    assert_eq!([vouch(bench, "other", "first"), vouch(bench, "k", "secret")], [Err(Denied), Err(Conflict)]);
    assert_eq!([vouch(bench, "k", "first"), vouch(bench, "k", "first")], [Ok(()); 2]);
    assert_eq!(bench.state.token(&hash("first")).unwrap().caller, caller("ada", Role::User));

    (0..limits::LOGINS).for_each(|number| vouch(bench, "k", &number.to_string()).unwrap());
    let logins = |bench: &Bench| bench.state.tokens().filter(|token| token.vouched_by.is_some()).count();
    assert_eq!((logins(bench), bench.state.token(&hash("first"))), (limits::LOGINS, None));
    revoke(bench, host);
    assert_eq!((logins(bench), vouch(bench, "k", "last")), (0, Err(Denied)));
}

#[test]
fn an_identity_provider_makes_few_tokens_of_no_rank_and_none_for_root_or_a_disabled_user() {
    let bench = &mut Bench::with_racks(&[]);
    let log_in = |bench: &mut Bench, user: &str, secret: &str, lifetime| {
        let login = OidcLogin { hash: hash(secret), lifetime, subject: "1815".into() };
        by(bench, user, Role::Operator, Action::OidcLogin(login))
    };
    let day = Span::minutes(24 * 60);
    assert_eq!([log_in(bench, "ada", "laptop", day), log_in(bench, "ada", "laptop", day)], [Ok(()); 2]);
    assert_eq!(bench.state.token(&hash("laptop")).unwrap().caller, caller("ada", Role::User));
    assert_eq!(log_in(bench, "bo", "laptop", day), Err(Conflict));

    (0..limits::LOGINS).for_each(|number| log_in(bench, "ada", &number.to_string(), HOUR).unwrap());
    assert_eq!(bench.state.tokens().filter(|token| token.from_oidc).count(), limits::LOGINS);
    assert_eq!(["laptop", "0"].map(|secret| bench.state.token(&hash(secret)).is_some()), [true, false]);

    let disable = SetUserDisabled { user: "bo".into(), disabled: true };
    by(bench, "operator", Role::Operator, Action::SetUserDisabled(disable)).unwrap();
    assert_eq!(["root", "Root", "bo"].map(|user| log_in(bench, user, "new", day)), [Err(Denied); 3]);
}

#[test]
fn users_revoke_only_their_own_tokens_and_a_lasting_operator_stays() {
    let bench = &mut Bench::with_racks(&[]);
    let revoke = |secret| Action::RevokeToken(RevokeToken { hash: hash(secret) });
    create(bench, "user", Role::User, Some(HOUR), None);
    create(bench, "brief", Role::Operator, Some(HOUR), None);
    assert_eq!(by(bench, "other", Role::User, revoke("user")), Err(NotFound));
    assert_eq!(["brief", "user"].map(|secret| by(bench, "ada", Role::User, revoke(secret))), [Err(NotFound), Ok(())]);
    assert_eq!(by(bench, "ada", Role::Operator, revoke("secret")), Err(Conflict));
    let all_of = |user: &str| Action::RevokeTokens(RevokeTokens { user: user.into() });
    assert_eq!(by(bench, "ada", Role::Operator, all_of("operator")), Err(Conflict));

    bench.wait(limits::EXPIRED_TOKENS_KEPT);
    bench.wait(HOUR);
    create(bench, "lasting", Role::Operator, None, None);
    by(bench, "ada", Role::Operator, all_of("operator")).unwrap();
    assert!(bench.state.tokens().map(|token| token.hash).eq([hash("lasting")]));
}

#[test]
fn pending_jobs_are_limited_however_they_come() {
    let bench = &mut Bench::with_racks(&[2]);
    configure(bench, "[limits]\npending_jobs = 2\n[users.barred]\npending_jobs = 0");
    let running = start(bench, one_gpu(), &["r1t01"], 1).job;
    assert_eq!(bench.submit_gated(one_gpu(), "1-3", "").unwrap_err().kind, Full);
    let first = bench.submit_gated(one_gpu(), "1-2", "").unwrap();
    let users = [("owner", Role::User), ("barred", Role::User), ("other", Role::User), ("owner", Role::Operator)];
    assert_eq!(
        users.map(|(user, role)| by(bench, user, role, submit(one_gpu()))),
        [Err(Full), Err(Full), Ok(()), Ok(())]
    );
    bench.control(first, JobAction::Cancel).unwrap();
    assert_eq!(bench.control(first, JobAction::Requeue).unwrap_err().kind, Full);
    bench.control(running, JobAction::Requeue).unwrap();
    assert_eq!((bench.state.holding("owner").pending, rebuilt(&bench.state)), (2, bench.state.clone()));
}

#[test]
fn an_environment_counts_once_until_its_last_job_ends() {
    let bench = &mut Bench::with_racks(&[1]);
    configure(bench, "[limits]\nbytes = '1M'");
    let with = |fill: u8| {
        let (environment, mut spec) = (Arc::<[u8]>::from(vec![fill; 700 << 10]), one_gpu());
        spec.first_step.environment = Digest::of(&environment);
        Action::Submit(Submit { environment, ..submission(spec) })
    };
    assert_eq!([1, 1, 2].map(|fill| by(bench, "owner", Role::User, with(fill))), [Ok(()), Ok(()), Err(Full)]);
    assert_eq!([1, 2].map(|fill| by(bench, "other", Role::User, with(fill))), [Ok(()), Err(Full)]);
    let exclude = Some((0..9_000).map(|number| name(&format!("node-{number}"))).collect());
    assert_eq!(update(bench, Update { exclude, ..patch(JobId(1)) }).unwrap_err().kind, Full);
    bench.control(JobId(1), JobAction::Cancel).unwrap();
    assert_eq!(by(bench, "owner", Role::User, with(2)), Err(Full));
    bench.control(JobId(2), JobAction::Cancel).unwrap();
    assert_eq!(bench.state.holding("owner"), Holding::default());
    assert_eq!((by(bench, "owner", Role::User, with(2)), rebuilt(&bench.state)), (Ok(()), bench.state.clone()));
}

#[test]
fn a_token_gives_each_name_away_once() {
    let bench = &mut Bench::with_racks(&[]);
    let login = |text| Host { kind: HostKind::Login, name: name(text) };
    invite(bench, "trays", HostKind::Node, None, true);
    assert_eq!(["a", "a", "b"].map(|key| enrol(bench, "trays", node("n1"), key)), [Ok(()), Ok(()), Err(Denied)]);
    assert_eq!(enrol(bench, "trays", node("n2"), "b"), Ok(()));

    invite(bench, "any", HostKind::Login, None, true);
    let tries = [("l1", "a"), ("l1", "a"), ("l1", "b"), ("l2", "b")];
    assert_eq!(
        tries.map(|(host, key)| enrol(bench, "any", login(host), key)),
        [Ok(()), Ok(()), Err(Denied), Err(Denied)]
    );
    invite(bench, "named", HostKind::Login, Some("l[1-2]"), true);
    assert_eq!(["l1", "l2"].map(|host| enrol(bench, "named", login(host), "c")), [Ok(()); 2]);
}

#[test]
fn a_controllers_token_is_good_for_one_name_and_one_store() {
    let bench = &mut Bench::with_racks(&[]);
    let bind = |bench: &mut Bench, role, secret, host, id| {
        by(
            bench,
            "ada",
            role,
            Action::BindToken(BindToken { hash: hash(secret), joiner: Joiner { name: name(host), id } }),
        )
    };
    for secret in ["any", "named"] {
        create(bench, secret, Role::Joiner, Some(HOUR), None);
    }
    invite(bench, "node", HostKind::Node, None, false);
    assert_eq!(["node", "secret"].map(|secret| bind(bench, Role::Joiner, secret, "c4", Some(7))), [Err(Denied); 2]);
    assert_eq!(bind(bench, Role::User, "any", "c4", Some(7)), Err(Denied));

    bind(bench, Role::Operator, "named", "c4", None).unwrap();
    assert_eq!(bind(bench, Role::Joiner, "named", "c5", Some(7)), Err(Denied));
    for secret in ["any", "named"] {
        let tries = [("c4", Some(7)), ("c4", Some(7)), ("c4", Some(8)), ("c5", Some(7)), ("c4", None)];
        let results = tries.map(|(host, id)| bind(bench, Role::Joiner, secret, host, id).is_ok());
        assert_eq!(results, [true, true, false, false, false]);
    }
}

#[test]
fn nothing_is_placed_on_a_node_from_the_entry_that_revokes_it() {
    let bench = &mut Bench::with_racks(&[1]);
    let running = start(bench, one_gpu(), &["r1t01"], 1);
    let [preparing, waiting] = [(); 2].map(|()| bench.submit(one_gpu()));
    let attempt = bench.job(preparing).next_attempt();
    bench.must(allocation(bench, preparing, &["r1t01"], 2));
    assert_eq!(bench.state.revoked_member(running), None);

    revoke(bench, node("r1t01"));
    assert!(bench.apply(allocation(bench, waiting, &["r1t01"], 3)).is_err());
    assert!(bench.apply(Command::Commit(Commit { attempt, master_port: 1, ports: Default::default() })).is_err());
    assert_eq!(bench.job(running.job).state, JobState::Running);
    assert_eq!(bench.state.revoked_member(running), Some(&name("r1t01")));
    assert!(rebuilt(&bench.state) == bench.state);

    // Nor does a report that was on its way bring either back.
    revoke(bench, node("r1t02"));
    bench.must(Command::Register(tray("r1t01", "r1")));
    assert!(!bench.node("r1t01").takes_work());
    assert!(bench.apply(Command::Register(tray("r1t02", "r1"))).is_err());
    invite(bench, "again", HostKind::Node, None, true);
    enrol(bench, "again", node("r1t01"), "new").unwrap();
    bench.must(allocation(bench, waiting, &["r1t01"], 3));
    assert_eq!(bench.state.revoked_member(running), None);
}

#[test]
fn a_rotation_admits_no_unknown_key_and_waits_for_hosts_only_for_its_time() {
    use RotationPhase::*;
    let mut bench = Bench::with_racks(&[3]);
    let pin = |host| Command::Recertify(Recertify { host: node(host), key: hash(host), expires_at: Time(u64::MAX) });
    let propose = |generation| Command::ProposeCa(ProposeCa { generation, fingerprint: hash("ca") });
    let advance = |generation, phase| Command::AdvanceRotation(AdvanceRotation { from: CaStage { generation, phase } });
    let rotate = |wait| Action::RotateCa(RotateCa { wait });
    let awaited =
        |bench: &Bench| Vec::from_iter(bench.state.awaited_hosts(bench.now).map(|known| known.host.name.to_string()));
    bench.must(pin("r1t01"));
    bench.must(pin("r1t02"));
    invite(&mut bench, "before", HostKind::Node, None, false);

    assert_eq!(by(&mut bench, "ada", Role::User, rotate(HOUR)), Err(RefusalKind::Denied));
    assert_eq!(by(&mut bench, "operator", Role::Operator, rotate(Span::days(2))), Err(RefusalKind::Invalid));
    by(&mut bench, "operator", Role::Operator, rotate(HOUR)).unwrap();
    assert!(bench.state.token(&hash("before")).is_none());
    assert!(bench.apply(pin("r1t03")).is_err());
    assert!(bench.apply(advance(1, Sharing)).is_err());

    bench.must(propose(2));
    bench.must(propose(3));
    assert!(bench.apply(propose(3)).is_err() && bench.apply(advance(2, Sharing)).is_err());
    bench.must(advance(3, Sharing));
    assert!(bench.apply(propose(4)).is_err());
    by(&mut bench, "operator", Role::Operator, rotate(HOUR)).unwrap();
    invite(&mut bench, "during", HostKind::Node, None, false);
    bench.must(advance(3, Switching));
    assert!(bench.state.token(&hash("during")).is_none());

    let began = bench.now;
    let windows = |bench: &Bench| [0, 10, 1_000].map(|later| bench.state.renewal_window(began + Span(later)).0);
    assert_eq!(windows(&bench), [30, 20, 0]);
    by(&mut bench, "operator", Role::Operator, rotate(Span(30))).unwrap();
    assert_eq!(windows(&bench), [15, 5, 0]);
    by(&mut bench, "operator", Role::Operator, rotate(HOUR)).unwrap();

    assert_eq!(awaited(&bench), ["r1t01", "r1t02"]);
    assert!(bench.apply(Command::ConfirmCa(ConfirmCa { host: node("r1t01"), generation: 2 })).is_err());
    bench.must(Command::ConfirmCa(ConfirmCa { host: node("r1t01"), generation: 3 }));
    assert_eq!(awaited(&bench), ["r1t02"]);
    bench.wait(HOUR);
    assert!(awaited(&bench).is_empty());
    bench.must(advance(3, Renewing));
    bench.must(advance(3, Retiring));
    assert!(bench.state.ca_rotation().is_none());
    assert!(bench.state.is_behind(bench.state.certificate(&node("r1t02")).unwrap()));
}
