//! What the forecast says of nodes that are set aside, and that its readers agree.

use rackem_scheduler::{Earmark, Tray};
use rackem_state::bench::*;
use rackem_state::command::{Action, Book};
use rackem_state::*;

use crate::rig::*;

fn earmarks(rig: &Rig) -> Vec<Option<Earmark>> {
    rig.bench.state.nodes().map(|node| rig.forecast.earmark(&node.name)).collect()
}

#[test]
fn trays_that_are_reserved_kept_for_debug_jobs_or_under_maintenance_are_not_free() {
    let mut rig = Rig::shared(&[4, 2, 2], "debug_nodes = 2");
    let book = Book {
        users: Vec::new(),
        nodes: names("r3t[01-02]"),
        start: None,
        duration: Span::days(1),
        account: None,
        reason: String::new(),
        name: None,
    };
    rig.bench.call(caller("operator", Role::Operator), Action::Book(book)).unwrap();
    rig.submit(leased("a", Shape { nodelist: names("r1t01"), ..shape(1, None) }, 60));
    let gang = rig.lease("b", 4, 60);

    let (planned, maintenance) = (Earmark::Planned(gang), Earmark::Maintenance { booking: 1 });
    let expected = [None].into_iter().chain([planned.clone(), planned.clone(), planned].map(Some));
    let expected = expected.chain([Earmark::DebugPool, Earmark::DebugPool, maintenance.clone(), maintenance].map(Some));
    assert_eq!(earmarks(&rig), Vec::from_iter(expected));
    let survey = rig.forecast.survey(None, Some(1)).unwrap();
    assert!(survey.blocks.iter().flat_map(|(_, trays)| trays).skip(1).all(|tray| *tray == Tray::SetAside));
    assert_eq!(survey.segments[0].fit, 0);
}

#[test]
fn a_listing_gives_the_start_that_why_gives() {
    for budgets in ["", "[budgets.a]"] {
        let mut rig = Rig::new(&[4]);
        rig.configure(budgets);
        let timed = |nodes| JobSpec { time_limit: Some(Span::minutes(60)), ..leased("a", shape(nodes, None), 60) };
        let [_, gang] = [1, 4].map(|nodes| rig.submit(timed(nodes)));
        let (why, prospect) = (rig.why(gang), rig.forecast.prospect(rig.bench.job(gang)));
        assert_eq!(why.starts_by, Some(rig.bench.now + Span::minutes(60) + Span::secs(30)));
        assert_eq!((prospect.starts_by, prospect.reserved_nodes), (why.starts_by, names("r1t[01-04]")));
    }
}

/// Each is shorter than the one before, and only the last ends before the booking.
#[test]
fn the_one_short_enough_job_is_found_among_many_limits() {
    let mut rig = Rig::new(&[2]);
    let (start, duration) = (Some(rig.bench.now + Span::minutes(101)), Span::days(1));
    let book = Book {
        users: Vec::new(),
        nodes: names("r1t[01-02]"),
        start,
        duration,
        account: Some("nlp".into()),
        reason: String::new(),
        name: None,
    };
    rig.bench.call(caller("operator", Role::Operator), Action::Book(book)).unwrap();
    let timed = |minutes| JobSpec { time_limit: Some(Span::minutes(minutes)), ..spec(shape(1, None)) };
    let jobs = Vec::from_iter((100..600).rev().map(|minutes| rig.bench.submit(timed(minutes))));
    rig.settle();
    let running = Vec::from_iter(jobs.iter().filter(|job| rig.state(**job) == JobState::Running));
    assert_eq!(running, [jobs.last().unwrap()]);
    assert!(rig.reason(jobs[200]).starts_with("the free nodes are booked for the account nlp"));
}

#[test]
fn a_job_whose_lease_began_a_moment_late_is_still_in_the_way() {
    let mut rig = Rig::shared(&[2], "");
    rig.stuck.insert(name("r1t01"));
    let slow = rig.lease("c", 1, 60);
    let gang = rig.lease("a", 2, 120);
    rig.pass(3);
    rig.stuck.clear();
    rig.settle();
    let (why, lease_and_grace) = (rig.why(gang), Span::secs(3_630));
    assert_eq!((why.starts_by, why.blocking_jobs), (Some(rig.bench.now + lease_and_grace), vec![slow]));
}

#[test]
fn a_reservation_names_what_it_waits_for() {
    let mut rig = Rig::shared(&[2], "");
    let book = Book {
        users: Vec::new(),
        nodes: names("r1t[01-02]"),
        start: None,
        duration: Span::days(1),
        account: None,
        reason: String::new(),
        name: None,
    };
    rig.bench.call(caller("operator", Role::Operator), Action::Book(book)).unwrap();
    let [first, second] = ["a", "b"].map(|team| rig.lease(team, 2, 60));
    assert_eq!(rig.reason(first), "it has a promised start on 2 nodes, and waits for the end of reservation 1");
    assert_eq!(
        rig.reason(second),
        format!("it has a promised start on 2 nodes, and waits for job {first}, which has them first")
    );
}

#[test]
fn a_gang_that_waits_for_a_replacement_has_only_its_healthy_nodes_reserved() {
    let mut rig = Rig::new(&[3]);
    let gang = rig.gang(3, None);
    rig.sicken("r1t02", true);
    assert_eq!(rig.why(gang).reserved_nodes, names("r1t[01,03]"));
}

#[test]
fn the_reason_says_whether_the_team_is_behind() {
    let mut rig = Rig::shared(&[1], "");
    rig.lease("a", 1, 480);
    rig.pass_minutes(300);
    let [ahead, behind] = ["a", "b"].map(|team| rig.lease(team, 1, 60));
    assert!(rig.reason(ahead).ends_with("; a is number 3 of 3 teams in line"), "{}", rig.reason(ahead));
    assert!(rig.reason(behind).contains("; b is behind on what it is owed, and is number "), "{}", rig.reason(behind));
}

/// Three rounds of 4 minutes take the hour's job past the start of the booking.
#[test]
fn an_estimate_leaves_room_for_the_checks_that_come_first() {
    let mut rig = Rig::new(&[2]);
    rig.configure("[group_checks.ring]\nrun = 'ring'");
    let (start, duration) = (rig.bench.now + Span::minutes(70), Span::days(1));
    let nodes = names("r1t[01-02]");
    let book = Book {
        users: Vec::new(),
        nodes,
        start: Some(start),
        duration,
        account: None,
        reason: String::new(),
        name: None,
    };
    rig.bench.call(caller("operator", Role::Operator), Action::Book(book)).unwrap();
    rig.settle();
    let [plain, checked] = [false, true].map(|check_first| {
        let spec = JobSpec { check_first, time_limit: Some(Span::minutes(60)), ..spec(shape(2, None)) };
        rig.forecast.estimate(&spec, "owner").starts_by.unwrap()
    });
    assert!(plain < start && checked >= start + duration, "{plain:?} {checked:?}");
}
