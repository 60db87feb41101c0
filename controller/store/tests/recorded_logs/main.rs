//! Commands and `apply` are frozen for each feature level. These logs, a file for each, must replay to
//! the answers and the states that they had when they were recorded.
//!
//! `RACKEM_WRITE_FIXTURE=1` writes the current level's log or hashes, if missing. A released one is never written again.

mod ca_rotation;
mod caps;
mod changing_gangs;
mod group_checks;
mod last_lines;
mod notifications;
mod people;
mod training;
mod tray_life;
mod usage;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use rackem_disk::record;
use rackem_state::bench::{caller, name, shape, spec, submission, submit, tray_with};
use rackem_state::command::*;
use rackem_state::*;
use rackem_store::codec::{decode_batch, encode_batch};

type Log = Vec<(Time, Vec<Command>)>;

const CHECKPOINT: usize = 25;
/// What each level adds.
const COMMANDS: [&str; FEATURE_LEVEL as usize] = [
    "Found Register SetLiveness EndBackoff Allocate Commit MarkStarted Stop Release Settle RaiseLevel Submit \
     ControlJob ControlNodes Configure CreateToken RevokeToken ApplyTopologies Book Unbook",
    "Restore Adopt Dismiss Reserve Preempt SetShares Diagnose SetPhase Keep Flag Wake Archive Redraw ControlArray Update \
     RevokeTokens Enrol Recertify RevokeCertificates Vouch Note Lead",
    "BindToken Reorder Appoint Retire Exempt Fence Divert BackOff Acquit Detain Excuse Recheck SetRestartRules \
     ChangeSlice ResizeGang AddSpares EndGrowth RecordTraining Remind MarkNotified \
     SetUserDisabled SetUnixGroups \
     OidcLogin \
     RotateCa ProposeCa AdvanceRotation ConfirmCa \
     CheckNodes Investigate Pursue EndTest RecordUsage",
];

fn fixture(level: u32, extension: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("fixtures/log-level-{level}.{extension}"))
}

/// Gives a line for each checkpoint, and the kinds of command that took effect.
fn replay(log: &[(Time, Vec<Command>)]) -> (String, BTreeSet<String>) {
    let (mut state, mut answers, mut lines, mut kinds) =
        (State::default(), String::new(), String::new(), BTreeSet::new());
    for (index, (at, commands)) in (1..).zip(log) {
        for (command, result) in commands.iter().zip(state.apply(index as u64, *at, commands.clone()).results) {
            let text =
                if let Command::Call(call) = command { format!("{:?}", call.action) } else { format!("{command:?}") };
            kinds.extend(text.split('(').next().filter(|_| result.is_ok()).map(String::from));
            // A refusal's words are free to change.
            answers += &format!(
                "{:?}",
                result.map(|reply| (reply.job.map(|job| job.0), reply.booking)).map_err(|refusal| refusal.kind)
            );
        }
        if index % CHECKPOINT == 0 || index == log.len() {
            lines += &format!("{index} {} {:.16}\n", state.hash(), Digest::of(answers.as_bytes()));
        }
    }
    (lines, kinds)
}

fn expected_kinds(level: u32) -> BTreeSet<String> {
    COMMANDS[..level as usize].iter().flat_map(|kinds| kinds.split_whitespace()).map(String::from).collect()
}

/// What the simulation never does.
fn operators_commands() -> Vec<Command> {
    let call = |action| Command::Call(Call { caller: caller("operator", Role::Operator), request: None, action });
    let nodes =
        |action| Action::ControlNodes(ControlNodes { nodes: vec![name("r1t01")], action, reason: "a fan".into() });
    let token = |secret: &[u8], role, lifetime| {
        Action::CreateToken(CreateToken {
            hash: Digest::of(secret),
            caller: caller("ada", role),
            lifetime,
            invitation: None,
        })
    };
    let topology =
        rackem_topology::files::parse("t", b"BlockName=a Nodes=r1t[01-04]\nBlockName=b Nodes=r2t[01-04]", &mut |_| {
            Err(String::new())
        });
    let topologies = topology.unwrap().topologies;
    let fence = "fence_after = '1m'";
    let config = format!(
        "[policy]\n{fence}\n[partitions.p]\nnodes = 'r1t[01-04]'\n[[rules]]\nwhen.segment = 3\naction = 'warn'\nmessage = 'm'"
    );
    let book = Book {
        users: Vec::new(),
        nodes: vec![name("r2t01")],
        start: None,
        duration: Span::days(1),
        account: Some("nlp".into()),
        reason: "a run".into(),
        name: None,
    };
    let mut actions = vec![
        nodes(NodeAction::DrainNow),
        nodes(NodeAction::Resume),
        token(b"one", Role::User, None),
        Action::RevokeToken(RevokeToken { hash: Digest::of(b"one") }),
        Action::ApplyTopologies(topologies.clone()),
        Action::Configure(Config::parse(config.as_bytes()).unwrap()),
        Action::Book(book.clone()),
        Action::Book(book),
        Action::Unbook(Unbook { id: 1 }),
        Action::ControlJob(ControlJob { job: JobId(1), action: JobAction::Requeue }),
        submit(spec(shape(0, None))),
    ];
    actions.push(token(b"two", Role::Joiner, Some(Span::minutes(5))));
    let records = ["a", "b"].map(|key| Record { key: key.into(), bytes: key.as_bytes().into() });
    let discovery = [
        Command::Archive(Archive { put: records.into(), remove: Vec::new() }),
        Command::Archive(Archive { put: Vec::new(), remove: vec!["a".into()] }),
        Command::Redraw(Redraw { discovered: topologies }),
    ];
    discovery.into_iter().chain(actions.into_iter().map(call)).collect()
}

/// Nor does it enrol a host, reboot one, limit a user, or keep a journal.
fn access_commands(now: Time) -> Vec<Command> {
    let by = |role, action| Command::Call(Call { caller: caller("ada", role), request: None, action });
    let (host, key) = (Host { kind: HostKind::Login, name: name("login1") }, Digest::of(b"key"));
    let (token, lifetime) = (Digest::of(b"join"), Span::days(1));
    let invitation = Some(Invitation { kind: host.kind, names: Some("login[1-2]".into()), replace: true });
    let join = CreateToken { hash: token, caller: caller("login", Role::Joiner), lifetime: Some(lifetime), invitation };
    let vouch =
        |secret| by(Role::User, Action::Vouch(Vouch { host: name("login1"), key, hash: Digest::of(secret), lifetime }));
    let limits = b"[access]\nlogin_lifetime = '1d'\n[limits]\nbytes = '1M'\n[users.ada]\npending_jobs = 0";
    let reboot = |node, action| ControlNodes { nodes: vec![name(node)], action, reason: "firmware".into() };
    vec![
        Command::Lead(Lead { controller: "c1".into() }),
        by(Role::Operator, Action::Note(Note { action: "cluster.backup".into(), ..Note::default() })),
        by(Role::Operator, Action::ControlNodes(reboot("r1t01", NodeAction::Reboot))),
        by(Role::Operator, Action::ControlNodes(reboot("r1t02", NodeAction::RebootAndResume))),
        by(Role::Operator, Action::CreateToken(join)),
        by(Role::Joiner, Action::Enrol(Enrol { token, host: host.clone(), key, expires_at: now })),
        Command::Recertify(Recertify { host: host.clone(), key, expires_at: now + lifetime }),
        vouch(b"first".as_slice()),
        by(Role::Operator, Action::RevokeTokens(RevokeTokens { user: "ada".into() })),
        vouch(b"second"),
        by(Role::Operator, Action::RevokeCertificates(RevokeCertificates { hosts: vec![host] })),
        vouch(b"third"),
        by(Role::Operator, Action::Configure(Config::parse(limits).unwrap())),
        by(Role::User, submit(spec(shape(1, None)))),
    ]
}

/// Nor does it submit such jobs as these. `first` is the id that the first will get.
fn users_commands(first: JobId, now: Time) -> Vec<Command> {
    let mut batch = JobSpec { comment: "a sweep".into(), begin: Some(now), ..spec(shape(1, None)) };
    batch.warning = Some(Warning { signal: 10, lead: Span::secs(5), script: true });
    let container = Container { image: "/a.sqsh".into(), mounts: vec!["/a:/b".into()], ..Container::default() };
    batch.first_step = Step {
        kind: Some(Kind::Batch),
        error: Some("%A_%a.err".into()),
        open_mode: Some(OpenMode::TruncateFirst),
        container: Some(Arc::new(container)),
        ..batch.first_step
    };
    let on = |after, whole_array, singleton| {
        let open = vec![Prerequisite { after, target: Target { job: first, whole_array }, array: None, index: None }];
        NewDependency {
            dependency: Some(Dependency { open, singleton, any: singleton, ..Dependency::default() }),
            as_of: 0,
        }
    };
    let dependent = |dependency| Action::Submit(Submit { dependency, ..submission(spec(shape(1, None))) });
    let array = Update { job: first, whole_array: true, ..Update::default() };
    let everything = Update {
        job: JobId(first.0 + 3),
        name: Some("renamed".into()),
        comment: Some(String::new()),
        priority: Some(-2),
        time_limit: Some(Span::days(1)),
        min_runtime: Some(Span::ZERO),
        partition: Some("p".into()),
        account: Some("nlp".into()),
        nodelist: Some(Vec::new()),
        exclude: Some(vec![name("r1t01")]),
        dependency: Some(on(After::Any, false, false)),
        begin: Some(now + Span::days(1)),
        ..Update::default()
    };
    let control = |action| ControlJob { job: first, action };
    let actions = [
        Action::Submit(Submit { array: "1-9:2%2".parse().ok(), ..submission(batch) }),
        dependent(on(After::Ok, true, false)),
        dependent(on(After::NotOk, true, false)),
        dependent(on(After::Start, true, true)),
        Action::Update(Update { dependency: Some(on(After::Ok, false, false)), ..array.clone() }),
        Action::Update(Update { throttle: Some(1), ..array }),
        Action::Update(everything),
        Action::ControlArray(control(JobAction::Hold)),
        Action::ControlJob(control(JobAction::Cancel)),
        Action::ControlArray(control(JobAction::Release)),
    ];
    actions.map(|action| Command::Call(Call { caller: caller("ada", Role::User), request: None, action })).into()
}

/// Nor does it add a controller, rename a budget, revoke a node, raise its own priority, or wait for two jobs.
/// `first` is the id that its first job will get.
fn guarded_commands(first: JobId) -> Vec<Command> {
    let by = |role, action| Command::Call(Call { caller: caller("bo", role), request: None, action });
    let configure = |toml: &str| by(Role::Operator, Action::Configure(Config::parse(toml.as_bytes()).unwrap()));
    let (hash, lifetime) = (Digest::of(b"controller"), Some(Span::days(1)));
    let token = CreateToken { hash, caller: caller("controller", Role::Joiner), lifetime, invitation: None };
    let bind = |id| Action::BindToken(BindToken { hash, joiner: Joiner { name: name("c4"), id } });
    let job = JobSpec { account: Some("old".into()), ..spec(shape(1, None)) };
    let second = JobId(first.0 + 1);
    let condition =
        |job| Prerequisite { after: After::Any, target: Target { job, whole_array: false }, array: None, index: None };
    let dependency = Some(Dependency { open: [first, second].map(condition).into(), ..Dependency::default() });
    let dependent = Submit { dependency: NewDependency { dependency, as_of: 0 }, ..submission(job.clone()) };
    let tray = Host { kind: HostKind::Node, name: name("r1t03") };
    vec![
        by(Role::Operator, Action::CreateToken(token)),
        by(Role::Operator, bind(None)),
        by(Role::Joiner, bind(Some(7))),
        by(Role::Joiner, bind(Some(8))),
        configure(""),
        by(Role::User, submit(job.clone())),
        by(Role::User, submit(JobSpec { priority: 1, ..job })),
        Command::Reorder(Reorder { jobs: vec![second, first] }),
        by(Role::User, Action::Submit(dependent.clone())),
        by(Role::User, Action::Submit(dependent)),
        by(Role::User, Action::ControlJob(ControlJob { job: first, action: JobAction::Cancel })),
        configure("[budgets.old]"),
        configure("budgets.new.renamed_from = 'old'"),
        by(Role::Operator, Action::RevokeCertificates(RevokeCertificates { hosts: vec![tray] })),
    ]
}

/// Nor does it ask for features, or change the numbers for back-offs. `first` is the id that its job will get.
fn choosy_commands(first: JobId) -> Vec<Command> {
    let by = |role, action| Command::Call(Call { caller: caller("cy", role), request: None, action });
    let constraint = Some(Arc::new("ib&(nvme|ssd)".parse().unwrap()));
    let choosy = spec(Shape { constraint, gpu_type: Some("gb200".into()), ..shape(1, None) });
    let trays =
        [tray_with("r9t01", "r9", &["ib"], "nvidia_gb200"), tray_with("r9t02", "r9", &["ib", "ssd"], "nvidia_gb200")];
    let attempt = AttemptId { job: first, number: 1 };
    let allocate = |tray: &Register| {
        let (node, resources) = (tray.node.clone(), tray.inventory.total());
        let member = Member {
            block: (&node).into(),
            node,
            segment: 0,
            resources,
            channel: ChannelId(1),
            isolated: true,
            role: Default::default(),
            launch: Default::default(),
            extra: Default::default(),
            vacant: Default::default(),
            ports: Default::default(),
        };
        Command::Allocate(Allocate { attempt, members: Arc::new(vec![member]), spares: Arc::default() })
    };
    let rules = RestartRules { refund: Span::minutes(5), longest_backoff: Span::secs(15), ..RestartRules::default() };
    let mut commands = vec![by(Role::Operator, Action::Configure(Config::default())), by(Role::User, submit(choosy))];
    commands.extend(trays.clone().map(Command::Register));
    // After a restore, a node takes no work until it has said what it runs.
    let adopt = |tray: Register| Adopt { node: tray.node, boot_id: tray.boot_id, attempts: Vec::new() };
    commands.extend(trays.clone().map(adopt).map(Command::Adopt));
    commands.extend(trays.iter().map(allocate));
    commands.push(Command::SetRestartRules(rules));
    commands.push(Command::BackOff(BackOff { node: name("r9t01"), reason: "it fails every job".into(), strikes: 5 }));
    let mut cut_off = tray_with("r9t03", "r9", &[], "nvidia_gb200");
    let inventory = Arc::make_mut(&mut cut_off.inventory);
    inventory.cut_off = Some("its nvidia-imex is not connected to r9t01".into());
    inventory.imex =
        Some(rackem_state::ImexSeat { cluster_uuid: "a0a1".into(), clique: 7, address: "192.0.2.3".into() });
    commands.push(Command::Register(cut_off));
    commands
}

/// Nor does it keep a job to a reservation, pair two arrays' tasks, or record steps. `first` is the id that its first
/// job will get, and the job before that has been allocated r9t02.
fn slurm_commands(first: JobId, booking: u64) -> Vec<Command> {
    let by = |role, action| Command::Call(Call { caller: caller("di", role), request: None, action });
    let (nodes, account) = (vec![name("r9t01")], Some("nlp".to_owned()));
    let book = Book {
        users: Vec::new(),
        nodes,
        start: None,
        duration: Span::days(1),
        account,
        reason: String::new(),
        name: Some("run".into()),
    };
    let mut reserved =
        JobSpec { account: book.account.clone(), reservation: book.name.clone(), ..spec(shape(1, None)) };
    (reserved.shape.ask.all_cpus, reserved.shape.ask.all_memory) = (true, true);
    let array = |spec| Submit { array: "0-1".parse().ok(), ..submission(spec) };
    let after = |task| {
        let target = Target { job: JobId(first.0 + task), whole_array: false };
        let open = vec![Prerequisite { after: After::Ok, target, array: None, index: None }];
        NewDependency { dependency: Some(Dependency { open, ..Dependency::default() }), as_of: 0 }
    };
    let paired = array(JobSpec { kill_on_invalid_dep: true, ..spec(shape(1, None)) });
    let attempt = AttemptId { job: JobId(first.0 - 1), number: 1 };
    let failure = Some(Failure { out_of_memory: true, ..Failure::of_node(&name("r9t02"), "out of memory") });
    let nodes = vec![Freed { node: name("r9t02"), acted_on: u64::MAX, succeeded: false, launch: Default::default() }];
    vec![
        by(Role::Operator, Action::Configure(Config::parse(b"partitions.p.whole_nodes = true").unwrap())),
        by(Role::Operator, Action::Book(book)),
        by(Role::User, Action::Submit(array(reserved))),
        by(Role::User, Action::Submit(Submit { task_dependencies: [0, 1].map(after).into(), ..paired })),
        by(Role::User, Action::ControlJob(ControlJob { job: first, action: JobAction::Cancel })),
        by(Role::Operator, Action::Unbook(Unbook { id: booking })),
        Command::Stop(Stop { attempt, outcome: Outcome::Failed, failure, blamed: Vec::new() }),
        Command::Release(Release { attempt, nodes, failure: None, exit_code: Some(137), steps: Some([10, 0].into()) }),
        by(Role::Operator, Action::Configure(Config::parse(caps::CONFIG.as_bytes()).unwrap())),
    ]
}

fn state_after(log: &Log) -> State {
    let mut state = State::default();
    (1..).zip(log).for_each(|(index, (at, commands))| _ = state.apply(index, *at, commands.clone()));
    state
}

/// The id that the next job after this log gets.
fn next_job(log: &Log) -> JobId {
    JobId(state_after(log).last_job().0 + 1)
}

/// What few runs have.
fn verdicts() -> Vec<Command> {
    let exempt = |step| Command::Exempt(Exempt { node: name("r2t02"), step });
    vec![
        exempt(ExemptStep::Grant),
        exempt(ExemptStep::Revoke),
        exempt(ExemptStep::End),
        exempt(ExemptStep::Grant),
        Command::BackOff(BackOff { node: name("r2t03"), reason: "a job started elsewhere".into(), strikes: 0 }),
        Command::Recheck(Recheck { nodes: vec![name("r2t02"), name("r2t03")] }),
    ]
}

fn excuse_the_last_crash(log: &mut Log) {
    for (_, commands) in log.iter_mut().rev() {
        let crashed = commands.iter().find_map(|command| match command {
            Command::Stop(stop) if stop.outcome == Outcome::Failed => Some(stop.attempt),
            _ => None,
        });
        if let Some(attempt) = crashed {
            commands.push(Command::Excuse(Excuse { attempt, failure: Failure::of_node(&name("r1t01"), "Xid 94") }));
            return;
        }
    }
}

fn simulated_log(seed: u64) -> Option<Log> {
    let mut log = rackem_chaos::sim::run(seed).log;
    let at = log.last()?.0;
    log.extend(operators_commands().into_iter().map(|command| (at, vec![command])));
    // It begins one level below.
    let Command::Found(found) = &mut log[0].1[0] else { return None };
    found.cluster.feature_level -= 1;
    log[0].1.insert(1, Command::RaiseLevel(RaiseLevel { level: FEATURE_LEVEL }));
    let rest = [users_commands(next_job(&log), at), access_commands(at)].concat();
    log.extend(rest.into_iter().map(|command| (at, vec![command])));
    log.extend(guarded_commands(next_job(&log)).into_iter().map(|command| (at, vec![command])));
    log.extend(verdicts().into_iter().map(|command| (at, vec![command])));
    let choosy = next_job(&log);
    log.extend(choosy_commands(choosy).into_iter().map(|command| (at, vec![command])));
    assert_eq!(state_after(&log).job(choosy).unwrap().attempt().unwrap().members[0].node, name("r9t02"));
    excuse_the_last_crash(&mut log);
    let first = next_job(&log);
    let booking = state_after(&log).bookings().map(|booking| booking.id).max().unwrap_or(0) + 1;
    log.extend(slurm_commands(first, booking).into_iter().map(|command| (at, vec![command])));
    let state = state_after(&log);
    assert!(state.job(JobId(first.0 + 1)).unwrap().held_by.is_some());
    assert!(state.job(JobId(first.0 + 2)).is_none_or(|job| job.state == JobState::Cancelled));
    assert_eq!(state.job(JobId(first.0 + 3)).unwrap().state, JobState::Pending);
    // Simulated tasks never stall.
    for (_, commands) in &mut log {
        let started = commands
            .iter()
            .find_map(|one| if let Command::MarkStarted(mark) = one { Some(mark.attempt) } else { None });
        commands.extend(started.map(|attempt| Command::Flag(Flag { attempt, reason: Some("idle".into()) })));
    }
    Some(log)
}

/// Few runs have every kind of command, so the file has as many clusters' logs as it takes.
fn record_log() {
    let (mut entries, mut missing) = (Log::new(), expected_kinds(FEATURE_LEVEL));
    // It has no kind of command of its own, so the search below would leave it out.
    entries.extend(tray_life::log());
    // Odd seeds have budgets.
    let mut logs = [changing_gangs::log(), notifications::log(), training::log(), group_checks::log(), usage::log()]
        .into_iter()
        .chain([people::log()])
        .chain([ca_rotation::log()])
        .chain((1..100).step_by(2).filter_map(simulated_log));
    while !missing.is_empty()
        && let Some(log) = logs.next()
    {
        let kinds = replay(&log).1;
        if !missing.is_disjoint(&kinds) {
            missing = &missing - &kinds;
            entries.extend(log);
        }
    }
    let records = entries.iter().flat_map(|(at, commands)| record::encode(&encode_batch(*at, commands)));
    fs::write(fixture(FEATURE_LEVEL, "records"), records.collect::<Vec<_>>()).unwrap();
}

#[test]
fn recorded_logs_replay_as_they_did() {
    for level in 1..=FEATURE_LEVEL {
        let is_due = |extension| {
            level == FEATURE_LEVEL
                && std::env::var_os("RACKEM_WRITE_FIXTURE").is_some()
                && !fixture(level, extension).exists()
        };
        if is_due("records") {
            record_log();
        }
        let bytes = fs::read(fixture(level, "records")).unwrap();
        let mut rest = &bytes[..];
        let batches = std::iter::from_fn(|| record::read_next::<Bytes>(&mut rest).unwrap());
        let entries: Log = batches.map(|batch| decode_batch(batch).unwrap()).collect();
        let (mut hashes, mut kinds) = (String::new(), BTreeSet::new());
        for (lines, more) in
            entries.chunk_by(|_, (_, next)| !matches!(next.first(), Some(Command::Found(_)))).map(replay)
        {
            hashes += &lines;
            kinds.extend(more);
        }
        if is_due("hashes") {
            fs::write(fixture(level, "hashes"), &hashes).unwrap();
        }
        assert_eq!(kinds, expected_kinds(level));
        assert_eq!(hashes, fs::read_to_string(fixture(level, "hashes")).unwrap(), "level {level}");
    }
}
