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
    let book =
        Book { nodes: names("r3t[01-02]"), start: None, duration: Span::days(1), account: None, reason: String::new() };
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
    let book = Book { nodes: names("r1t[01-02]"), start, duration, account: Some("nlp".into()), reason: String::new() };
    rig.bench.call(caller("operator", Role::Operator), Action::Book(book)).unwrap();
    let timed = |minutes| JobSpec { time_limit: Some(Span::minutes(minutes)), ..spec(shape(1, None)) };
    let jobs = Vec::from_iter((100..600).rev().map(|minutes| rig.bench.submit(timed(minutes))));
    rig.settle();
    let running = Vec::from_iter(jobs.iter().filter(|job| rig.state(**job) == JobState::Running));
    assert_eq!(running, [jobs.last().unwrap()]);
    assert!(rig.reason(jobs[200]).starts_with("the free nodes are booked for the account nlp"));
}
