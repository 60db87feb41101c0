//! A tray from its arrival to its removal: joining drained, burn-in, users' reservations, and drains after a restore.

use rackem_lifecycle::Report;
use rackem_state::bench::*;
use rackem_state::command::{Action, Book, NodeAction, Restore};
use rackem_state::*;

use crate::rig::*;

fn as_operator(rig: &mut Rig, action: Action) -> Reply {
    let reply = rig.bench.call(caller("operator", Role::Operator), action).unwrap();
    rig.settle();
    reply
}

fn book(rig: &mut Rig, nodes: &str, users: &[&str]) {
    let book = Book {
        nodes: names(nodes),
        start: None,
        duration: Span::days(1),
        account: None,
        reason: String::new(),
        name: Some("demo".into()),
        users: users.iter().map(|user| user.to_string()).collect(),
    };
    as_operator(rig, Action::Book(book));
}

fn burn_in(nodes: &str) -> JobSpec {
    let nodelist = names(nodes);
    let size = shape(nodelist.len() as u32, None);
    JobSpec { burn_in: true, ..spec(Shape { nodelist, ..size }) }
}

#[test]
fn a_tray_joins_drained_and_runs_only_a_burn_in() {
    let mut rig = Rig::new(&[1]);
    as_operator(&mut rig, Action::Configure(Config::parse(b"[health]\njoin_drained = true").unwrap()));
    rig.bench.must(Command::Register(tray("r1t02", "r1")));
    assert!(rig.bench.node("r1t01").drain.is_none() && rig.bench.node("r1t02").drain.is_some());
    let ordinary = rig.gang(2, None);

    let refusal = rig.bench.call(caller("ada", Role::User), submit(burn_in("r1t02"))).unwrap_err();
    assert_eq!(refusal.kind, RefusalKind::Denied);
    let job = as_operator(&mut rig, submit(burn_in("r1t02"))).job.unwrap();
    assert_eq!((rig.state(job), rig.nodes(job)), (JobState::Running, "r1t02".to_owned()));
    rig.finish(job);
    assert_eq!((rig.state(job), rig.state(ordinary)), (JobState::Completed, JobState::Pending));

    rig.bench.control_nodes("r1t02", NodeAction::Resume).unwrap();
    rig.pass(1);
    assert_eq!(rig.state(ordinary), JobState::Running);
}

#[test]
fn a_burn_in_takes_trays_under_maintenance_and_none_in_service() {
    let mut rig = Rig::new(&[2]);
    let job = as_operator(&mut rig, submit(burn_in("r1t[01-02]"))).job.unwrap();
    assert!(rig.reason(job).ends_with("drained or in a reservation; now: 0"), "{}", rig.reason(job));
    book(&mut rig, "r1t[01-02]", &[]);
    assert_eq!(rig.state(job), JobState::Running);
}

#[test]
fn a_reservation_is_for_its_users_even_behind_like_jobs_of_others() {
    let mut rig = Rig::new(&[1]);
    let [first, other] = [(); 2].map(|()| rig.timed(1, 10));
    let alike = JobSpec::clone(&rig.bench.job(other).spec);
    let own = rig.bench.call(caller("ada", Role::User), submit(alike)).unwrap().job.unwrap();
    rig.settle();
    book(&mut rig, "r1t01", &["bob", "ada"]);
    rig.finish(first);
    rig.pass(1);
    assert_eq!((rig.state(other), rig.state(own)), (JobState::Pending, JobState::Running));
}

#[test]
fn a_user_whom_a_reservation_does_not_name_cannot_ask_for_it() {
    let mut rig = Rig::new(&[1]);
    book(&mut rig, "r1t01", &["bob"]);
    let refusal = rig.admit(JobSpec { reservation: Some("demo".into()), ..spec(shape(1, None)) }, &[]).unwrap_err();
    assert_eq!(refusal, "the reservation demo is for bob, and not for ada");
}

#[test]
fn a_tray_is_removed_once_it_has_no_work_and_its_daemon_does_not_bring_it_back() {
    let mut rig = Rig::new(&[3]);
    let job = rig.gang(3, None);
    let refusal = rig.bench.control_nodes("r1t01", NodeAction::Remove).unwrap_err();
    assert!(refusal.message.starts_with(&format!("r1t01 still has job {job}; drain it")), "{refusal}");
    rig.bench.control_nodes("r1t01", NodeAction::Drain).unwrap();
    let refusal = rig.bench.control_nodes("r1t01", NodeAction::Remove).unwrap_err();
    assert!(refusal.message.ends_with("; wait until it is drained"), "{refusal}");
    rig.bench.control_nodes("r1t01", NodeAction::Resume).unwrap();
    rig.finish(job);
    book(&mut rig, "r1t[01-02]", &["ada"]);
    let (report, gpus) = (rig.report(rig.bench.node("r1t01")), rig.bench.state.healthy_gpus());

    rig.bench.control_nodes("r1t01", NodeAction::Remove).unwrap();
    rig.planner.heard(&name("r1t01"), rig.bench.now, Some(report));
    rig.pass(1);
    let state = &rig.bench.state;
    assert_eq!((state.node_count(), state.healthy_gpus()), (2, gpus / 3 * 2));
    assert_eq!(state.blocks().map(|(_, nodes)| nodes.len()).sum::<usize>(), 2);
    assert_eq!(state.booking("demo").unwrap().nodes, names("r1t02"));
    assert!(state.panel().iter().flat_map(|panel| &panel.witnesses).all(|seat| seat.node != name("r1t01")));
    assert!(rig.bench.apply(Command::Register(tray("r1t01", "r1"))).is_err());

    let next = rig.gang(1, None);
    assert_eq!(rig.nodes(next), "r1t03");
    rig.bench.control_nodes("r1t02", NodeAction::Remove).unwrap();
    assert_eq!(rig.bench.state.bookings().count(), 0);
}

#[test]
fn a_job_with_a_range_runs_on_what_a_removal_leaves_of_its_nodelist() {
    for (removed, left) in [("r1t01", "r1t[02-04]"), ("r1t[01-02]", "r1t[03-04]")] {
        let mut rig = Rig::new(&[6]);
        rig.bench.control_nodes("r1t[01-04]", NodeAction::Drain).unwrap();
        let job = rig.submit(resizing(None, 4, spec(Shape { nodelist: names("r1t[01-04]"), ..shape(2, None) })));
        rig.bench.control_nodes(removed, NodeAction::Remove).unwrap();
        rig.bench.control_nodes(left, NodeAction::Resume).unwrap();
        rig.pass(1);
        assert_eq!((rig.state(job), rig.nodes(job)), (JobState::Running, left.to_owned()));
    }
}

#[test]
fn a_tray_brings_back_the_drain_that_a_restore_has_lost() {
    let mut rig = Rig::new(&[2]);
    let last_job = rig.bench.state.last_job();
    rig.bench.must(Command::Restore(Restore { epoch: 2, last_job, skipped_attempts: 0 }));
    for (node, drain) in [("r1t01", Some("fan".to_owned())), ("r1t02", None)] {
        let report = Report { drain, ..rig.report(rig.bench.node(node)) };
        rig.planner.heard(&name(node), rig.bench.now, Some(report));
    }
    for command in rig.planner.plan(&rig.bench.state, rig.bench.now) {
        rig.bench.must(command);
    }
    assert_eq!(rig.bench.node("r1t01").drain.as_deref(), Some("drained after the backup: fan"));
    assert!(rig.bench.node("r1t02").takes_work());
}

#[test]
fn a_burn_in_waits_for_a_cap_and_a_closed_partition() {
    let closed = "[partitions.p]\ndefault = true\nclosed = true";
    for (limit, reason) in [("limits.gpus = 0", "GPU limit"), (closed, "closed")] {
        let mut rig = Rig::new(&[1]);
        rig.configure(limit);
        rig.bench.control_nodes("r1t01", NodeAction::Drain).unwrap();
        let job = as_operator(&mut rig, submit(burn_in("r1t01"))).job.unwrap();
        assert_eq!(rig.state(job), JobState::Pending, "{limit}");
        assert!(rig.reason(job).contains(reason), "{}", rig.reason(job));
        rig.configure("[partitions.p]\ndefault = true");
        assert_eq!(rig.state(job), JobState::Running, "{limit}");
    }
}

#[test]
fn a_burn_in_says_that_extras_fill_its_cap() {
    let mut rig = Rig::new(&[6]);
    rig.configure("policy.debug_nodes = 0\nlimits.gpus = 16");
    rig.bench.control_nodes("r1t06", NodeAction::Drain).unwrap();
    as_operator(&mut rig, submit(resizing(Some(Resize::Live), 4, spec(shape(2, Some(2))))));
    rig.pass_minutes(3);
    let job = as_operator(&mut rig, submit(burn_in("r1t06"))).job.unwrap();
    assert!(rig.reason(job).contains("extras fill its GPU limit"), "{}", rig.reason(job));
}

#[test]
fn only_an_operator_requeues_a_burn_in() {
    let mut rig = Rig::new(&[1]);
    rig.bench.control_nodes("r1t01", NodeAction::Drain).unwrap();
    let job = as_operator(&mut rig, submit(burn_in("r1t01"))).job.unwrap();
    rig.finish(job);
    let requeue = || Action::ControlJob(command::ControlJob { job, action: command::JobAction::Requeue });
    let refusal = rig.bench.call(caller("operator", Role::User), requeue()).unwrap_err();
    assert!(refusal.message.ends_with("only an operator can requeue it"), "{refusal}");
    rig.bench.call(caller("operator", Role::Operator), requeue()).unwrap();
}
