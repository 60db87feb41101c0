//! Jobs with a range of sizes.

use rackem_lifecycle::{Blame, Order, ending, orders, slice_ending};
use rackem_state::bench::*;
use rackem_state::command::{Action, Book};
use rackem_state::*;

use crate::rig::*;

fn live(least: u32, most: u32) -> JobSpec {
    resizing(Some(Resize::Live), most, leased("a", shape(least, Some(2)), 60))
}

#[test]
fn a_range_starts_with_as_many_segments_as_fit_and_keeps_them() {
    let mut rig = Rig::shared(&[5, 3], "");
    let job = rig.submit(resizing(None, 16, leased("a", shape(2, Some(2)), 60)));
    let other = rig.lease("b", 3, 60);
    assert_eq!((rig.blocks(job), rig.state(other)), ("r1:4 r2:2".into(), JobState::Pending));
    assert_eq!(rig.bench.state.ledger(rig.bench.now).rate("a").used, 24);
}

#[test]
fn extras_are_free_and_give_way_from_the_highest_rank_down() {
    let mut rig = Rig::shared(&[8], "");
    let job = rig.submit(live(2, 8));
    let rate = rig.bench.state.ledger(rig.bench.now).rate("a");
    assert_eq!((rig.size(job), rate.used, rate.free), (8, 8, 24));
    let other = rig.lease("b", 3, 0);
    assert_eq!((rig.state(other), rig.launches(job)), (JobState::Running, vec![0, 0, 1, 1]));
    rig.finish(other);
    assert_eq!(rig.launches(job), [0, 0, 1, 1, 4, 4, 5, 5]);
    let attempt = rig.bench.job(job).attempt().unwrap();
    assert_eq!((attempt.number, attempt.slices.list[2].starts), (1, 2));
}

#[test]
fn an_extra_has_its_warning_and_without_budgets_gives_way_too() {
    let mut rig = Rig::new(&[4]);
    let warning = Some(Warning { signal: 10, lead: Span::secs(20), script: false });
    let job = rig.submit(JobSpec { warning, account: None, ..live(2, 4) });
    rig.stuck.insert(name("r1t04"));
    let other = rig.gang(2, None);
    let node = rig.bench.node("r1t04");
    let order = orders(&rig.bench.state, node, &node.boot_id).unwrap()[0].1;
    assert_eq!(order, Order::Stop { warning: Some(Span::secs(20)), grace: rig.bench.state.policy().grace });
    rig.stuck.clear();
    rig.pass(1);
    assert_eq!((rig.state(other), rig.size(job)), (JobState::Running, 2));
}

#[test]
fn extras_have_left_when_a_promised_start_is_due() {
    let mut rig = Rig::shared(&[8], "");
    rig.lease("b", 2, 30);
    let job = rig.submit(live(2, 6));
    let gang = rig.lease("c", 6, 60);
    let due = rig.bench.job(gang).claim.as_ref().expect("it has a reservation").due;
    assert_eq!(rig.size(job), 6);
    rig.pass(due.since(rig.bench.now).0 / 1_000 - 1);
    assert_eq!((rig.size(job), rig.state(gang)), (2, JobState::Pending));
    rig.pass(2);
    assert_eq!(rig.state(gang), JobState::Running);
}

#[test]
fn an_extra_that_loses_a_tray_or_crashes_costs_only_itself() {
    let mut rig = Rig::shared(&[7], "");
    let job = rig.submit(live(2, 6));
    rig.sicken("r1t03", true);
    assert_eq!((rig.size(job), rig.launches(job)), (6, vec![0, 0, 3, 3, 2, 2]));
    rig.black_holes.insert(name("r1t06"));
    rig.pass(1);
    assert_eq!((rig.state(job), rig.size(job)), (JobState::Running, 4));
    rig.black_holes.clear();
    rig.pass(10);
    assert_eq!(rig.size(job), 6);
}

#[test]
fn a_job_waits_for_its_extras_to_finish_and_grows_no_more_meanwhile() {
    let mut rig = Rig::shared(&[6], "");
    let other = rig.submit(JobSpec {
        shape: Shape { nodelist: names("r1t[05-06]"), ..shape(2, None) },
        ..leased("b", shape(2, None), 60)
    });
    let job = rig.submit(live(2, 6));
    rig.done_on.extend(names("r1t[01-02]"));
    rig.finish(other);
    assert_eq!((rig.state(job), rig.size(job)), (JobState::Running, 4));
    rig.finish(job);
    assert_eq!(rig.state(job), JobState::Completed);
}

#[test]
fn two_jobs_grow_by_equal_parts() {
    let mut rig = Rig::shared(&[12], "");
    let other = rig.lease("b", 8, 60);
    let jobs = [0; 2].map(|_| rig.submit(live(2, 12)));
    rig.finish(other);
    assert_eq!(jobs.map(|job| rig.size(job)), [6, 6]);
}

#[test]
fn resizing_by_restart_keeps_the_lease_and_the_time_limit() {
    let mut rig = Rig::shared(&[6], "");
    let spec = JobSpec { time_limit: Some(Span::minutes(120)), resize: Some(Resize::Restart), ..live(2, 6) };
    let (began, job) = (rig.bench.now, rig.submit(spec));
    assert_eq!((rig.size(job), rig.bench.state.ledger(rig.bench.now).rate("a").used), (6, 8));
    rig.pass_minutes(10);
    let other = rig.lease("b", 2, 60);
    assert_eq!((rig.state(other), rig.size(job)), (JobState::Running, 4));
    rig.finish(other);
    let attempt = rig.bench.job(job).attempt().unwrap();
    assert_eq!((attempt.number, rig.size(job), attempt.lease_end()), (3, 6, Some(began + Span::minutes(60))));
    let causes = Vec::from_iter(rig.bench.job(job).attempts.iter().map(|attempt| attempt.loss_cause()));
    assert_eq!(causes, [Some(LossCause::Preemption), Some(LossCause::Resize), None]);
    rig.pass_minutes(110);
    assert_eq!(rig.state(job), JobState::TimedOut);
}

#[test]
fn growth_by_restart_must_pay_and_comes_seldom() {
    let by_restart = |least, most| JobSpec { resize: Some(Resize::Restart), ..live(least, most) };
    // Two more nodes would not make up for stopping 60.
    let mut rig = Rig::shared(&[16; 4], "");
    let others = [0; 2].map(|_| rig.lease("b", 2, 60));
    let job = rig.submit(by_restart(2, 64));
    rig.finish(others[0]);
    assert_eq!(rig.size(job), 60);

    let mut rig = Rig::shared(&[6], "");
    let others = [0; 2].map(|_| rig.lease("b", 2, 60));
    let job = rig.submit(by_restart(2, 6));
    others.into_iter().for_each(|other| rig.finish(other));
    assert_eq!(rig.size(job), 4);
    rig.pass_minutes(10);
    assert_eq!(rig.size(job), 6);
}

#[test]
fn a_segment_of_the_core_takes_a_tray_from_its_own_jobs_extras() {
    let mut rig = Rig::shared(&[6], "");
    let job = rig.submit(restarting(Restart::Segment, live(2, 6)));
    rig.sicken("r1t01", true);
    rig.pass(1);
    let attempt = rig.bench.job(job).attempt().unwrap();
    assert_eq!((attempt.number, attempt.gpus(), rig.size(job)), (1, 8, 4));
}

#[test]
fn a_held_job_does_not_stop_in_order_to_grow() {
    let mut rig = Rig::shared(&[6], "");
    let other = rig.lease("b", 4, 60);
    let job = rig.submit(JobSpec { resize: Some(Resize::Restart), ..live(2, 6) });
    rig.bench.control(job, command::JobAction::Hold).unwrap();
    rig.finish(other);
    assert_eq!((rig.state(job), rig.size(job)), (JobState::Running, 2));
}

/// Its core is one segment on `r1t[01-02]`, which waits since `r1t01` has failed. Its extra runs on `r2t[01-02]`.
fn waiting_beside_an_extra() -> (Rig, JobId) {
    let mut rig = Rig::shared(&[2, 2], "");
    let warning = Some(Warning { signal: 10, lead: Span::secs(20), script: false });
    let job = rig.submit(JobSpec { warning, ..restarting(Restart::Segment, live(2, 4)) });
    rig.stuck.insert(name("r2t01"));
    rig.sicken("r1t01", true);
    (rig, job)
}

#[test]
fn a_core_that_takes_the_nodes_of_its_last_extra_goes_on_in_the_same_attempt() {
    let (mut rig, job) = waiting_beside_an_extra();
    rig.stuck.clear();
    rig.pass(2);
    assert_eq!((rig.nodes(job), rig.outcomes(job)), ("r2t[01-02]".into(), vec![]));
}

#[test]
fn a_job_restarts_whole_if_its_core_loses_the_nodes_that_its_last_extra_has_left() {
    let (mut rig, job) = waiting_beside_an_extra();
    rig.sicken("r2t02", true);
    rig.stuck.clear();
    rig.pass(2);
    assert_eq!((rig.state(job), rig.outcomes(job)), (JobState::Pending, vec![Outcome::NodeFailed]));
}

#[test]
fn a_job_restarts_whole_once_its_last_extra_has_given_way_while_its_core_waits() {
    let mut rig = Rig::shared(&[2, 2], "");
    let warning = Some(Warning { signal: 10, lead: Span::secs(20), script: false });
    let spec = restarting(Restart::Segment, resizing(Some(Resize::Live), 3, leased("a", shape(2, None), 60)));
    let job = rig.submit(JobSpec { warning, ..spec });
    let attempt = rig.bench.job(job).attempt().unwrap();
    let [core, extra] = [0, 2].map(|rank| attempt.members[rank].node.to_string());
    rig.submit(leased("c", shape(1, None), 60));
    rig.sicken(&core, true);
    assert_eq!((rig.state(job), rig.size(job)), (JobState::Running, 2));
    rig.stuck.insert(name(&extra));
    let other = rig.lease("b", 1, 60);
    let node = rig.bench.node(&extra);
    let order = orders(&rig.bench.state, node, &node.boot_id).unwrap()[0].1;
    assert_eq!(order, Order::Stop { warning: Some(Span::secs(20)), grace: rig.bench.state.policy().grace });
    rig.stuck.clear();
    rig.pass(2);
    assert_eq!((rig.state(other), rig.state(job)), (JobState::Running, JobState::Pending));
    assert_eq!(rig.outcomes(job), [Outcome::NodeFailed]);
}

#[test]
fn a_nodelist_up_to_the_least_size_is_part_of_the_job_and_a_longer_one_is_all_that_it_has() {
    for resize in [None, Some(Resize::Restart), Some(Resize::Live)] {
        for (nodelist, size) in [("r1t07", 6), ("r1t04,r1t07", 6), ("r1t[04-07]", 4), ("r1t[02-08]", 6)] {
            let mut rig = Rig::shared(&[8], "");
            let (listed, least) = (names(nodelist), shape(2, Some(2)));
            let spec = resizing(resize, 6, leased("a", Shape { nodelist: listed.clone(), ..least }, 60));
            let job = rig.admit(spec, &[]).unwrap();
            let members = &rig.bench.job(job).attempt().unwrap().members;
            let is_as_asked = match listed.len() {
                ..=2 => listed.iter().all(|node| members[..2].iter().any(|member| member.node == *node)),
                _ => members.iter().all(|member| listed.contains(&member.node)),
            };
            assert!(is_as_asked && members.len() == size, "{resize:?} {nodelist}: {}", rig.nodes(job));
        }
    }
}

#[test]
fn a_job_that_shrinks_by_restart_keeps_the_nodes_that_it_has_named() {
    let mut rig = Rig::shared(&[6], "");
    let named = Shape { nodelist: names("r1t[05-06]"), ..shape(2, Some(2)) };
    let job = rig.submit(resizing(Some(Resize::Restart), 6, leased("a", named, 60)));
    let other = rig.lease("b", 4, 60);
    assert_eq!((rig.state(job), rig.state(other)), (JobState::Running, JobState::Running));
    assert_eq!(rig.nodes(job), "r1t[05-06]");
}

#[test]
fn a_range_stays_within_its_reservation() {
    for resize in [None, Some(Resize::Restart), Some(Resize::Live)] {
        for (booked, size) in [("r1t[03-04]", 2), ("r1t[03-05]", 2), ("r1t[03-07]", 4)] {
            let mut rig = Rig::shared(&[8], "");
            let (nodes, account, label) = (names(booked), Some("a".into()), Some("week".to_owned()));
            let (duration, reason) = (Span::days(7), String::new());
            let book = Book {
                users: Vec::new(),
                nodes: nodes.clone(),
                start: None,
                duration,
                account,
                reason,
                name: label.clone(),
            };
            rig.bench.call(caller("operator", Role::Operator), Action::Book(book)).unwrap();
            let job = rig.admit(JobSpec { reservation: label, resize, ..live(2, 8) }, &[]).unwrap();
            let members = &rig.bench.job(job).attempt().unwrap().members;
            let is_inside = members.iter().all(|member| nodes.contains(&member.node));
            assert!(is_inside && members.len() == size, "{resize:?} {booked}: {}", rig.nodes(job));
        }
    }
}

/// The node of each rank, or `-` for a vacant one.
fn ranks(rig: &Rig, job: JobId) -> String {
    let members = rig.bench.job(job).attempt().unwrap().members.iter();
    Vec::from_iter(members.map(|member| if member.vacant { "-" } else { member.node.as_str() })).join(" ")
}

fn on_nodes(nodelist: &str, nodes: u32) -> JobSpec {
    leased("b", Shape { nodelist: names(nodelist), ..shape(nodes, None) }, 60)
}

#[test]
fn a_core_that_loses_a_tray_stops_only_the_extra_whose_tray_it_takes() {
    for (restart, core) in [(Restart::Segment, [4, 4]), (Restart::Node, [4, 0])] {
        let mut rig = Rig::shared(&[4, 4], "");
        let job = rig.submit(restarting(restart, live(2, 8)));
        rig.pass(1);
        rig.sicken("r1t01", true);
        assert_eq!(ranks(&rig, job), "r1t03 r1t02 - - r2t01 r2t02 r2t03 r2t04");
        assert_eq!((&rig.launches(job)[..2], &rig.launches(job)[4..]), (&core[..], &[2, 2, 3, 3][..]));
        let job = rig.bench.job(job);
        let slices = &job.attempt().unwrap().slices;
        assert_eq!(Vec::from_iter(slices.sizes.iter().map(|size| size.nodes)), [8, 6]);
        let cause = slice_ending(job, slices.at(Place { rank: 2, ..Place::default() }).unwrap());
        assert_eq!(cause.unwrap(), "it gave way to its own job, which had lost a node");
    }
}

#[test]
fn a_core_takes_the_highest_extra_in_its_block() {
    let mut rig = Rig::shared(&[8], "");
    let job = rig.submit(restarting(Restart::Segment, live(2, 8)));
    rig.sicken("r1t01", true);
    assert_eq!(rig.launches(job), [4, 4, 1, 1, 2, 2]);
}

#[test]
fn a_core_moves_to_another_block_sooner_than_stop_the_last_extra() {
    let mut rig = Rig::shared(&[4, 4], "");
    let other = rig.submit(on_nodes("r2t[01-04]", 4));
    let job = rig.submit(restarting(Restart::Segment, live(2, 4)));
    rig.finish(other);
    rig.sicken("r1t01", true);
    assert_eq!((ranks(&rig, job), rig.launches(job)), ("r2t01 r2t02 r1t03 r1t04".into(), vec![2, 2, 1, 1]));
}

#[test]
fn a_lower_extra_whose_node_is_named_leaves_a_hole_which_is_filled_first() {
    let mut rig = Rig::shared(&[8], "");
    let job = rig.submit(resizing(Some(Resize::Live), 8, leased("a", shape(2, None), 60)));
    let named = rig.submit(on_nodes("r1t04", 2));
    assert_eq!(
        (rig.nodes(named), ranks(&rig, job)),
        ("r1t[04,08]".into(), "r1t01 r1t02 r1t03 - r1t05 r1t06 r1t07".into())
    );
    let any = rig.lease("b", 1, 60);
    assert_eq!(ranks(&rig, job), "r1t01 r1t02 r1t03 - r1t05 r1t06");
    rig.finish(any);
    assert_eq!(
        (ranks(&rig, job), rig.launches(job)),
        ("r1t01 r1t02 r1t03 r1t07 r1t05 r1t06".into(), vec![0, 0, 1, 7, 3, 4])
    );
}

#[test]
fn a_crash_counts_though_the_only_extra_then_fails_to_prepare() {
    for max_attempts in [None, Some(1)] {
        let mut rig = Rig::shared(&[4], "");
        rig.stuck.insert(name("r1t03"));
        let retry = Retry { failure: max_attempts.is_some(), max_attempts, ..Retry::default() };
        let job = rig.submit(JobSpec { retry, ..restarting(Restart::Segment, live(2, 4)) });
        rig.stuck.insert(name("r1t01"));
        rig.crashes.insert(name("r1t01"), Crash { unix_ms: 0, exit_code: 7 });
        rig.pass(1);
        assert_eq!(rig.state(job), JobState::Running);
        rig.refusals.insert((name("r1t04"), None), Blame::Job);
        rig.pass(1);
        rig.stuck.clear();
        rig.pass(2);
        assert_eq!((rig.state(job), rig.outcomes(job)), (JobState::Failed, vec![Outcome::Failed]));
        assert_eq!(rig.bench.job(job).exit_code(), Some(7));
    }
}

#[test]
fn a_restart_for_another_size_says_why() {
    let mut rig = Rig::shared(&[6], "");
    let job = rig.submit(JobSpec { resize: Some(Resize::Restart), ..live(2, 6) });
    let other = rig.lease("b", 2, 60);
    rig.finish(other);
    let job = rig.bench.job(job);
    let shrunk = format!("preempted for job {other} (owner, b), to go on at a smaller size");
    let endings = Vec::from_iter(job.attempts.iter().filter_map(|attempt| ending(job, attempt)));
    assert_eq!(endings, [shrunk.as_str(), "preempted to grow to 6 nodes"]);
}

#[test]
fn a_job_that_waits_for_extras_is_not_told_that_their_nodes_are_free() {
    let mut rig = Rig::shared(&[4, 4], "");
    rig.submit(live(2, 8));
    rig.stuck.extend(names("r2t[01-04]"));
    let waiting = rig.lease("b", 3, 60);
    let why = rig.why(waiting);
    assert_eq!((rig.state(waiting), why.would_start_with_segment), (JobState::Pending, None));
    assert_eq!(why.free_by_block, [("r1".into(), 0), ("r2".into(), 0)]);
}

#[test]
fn large_jobs_grow_over_several_passes_and_still_by_equal_parts() {
    let mut rig = Rig::shared(&[18; 10], "");
    let other = rig.submit(leased("b", shape(176, Some(2)), 60));
    let jobs = [0; 2].map(|_| rig.submit(live(2, 180)));
    rig.finish(other);
    assert_eq!(jobs.map(|job| rig.size(job)), [90, 90]);

    let mut bench = Bench::with_racks(&[18; 10]);
    bench.submit(JobSpec { account: None, ..live(2, 180) });
    let commands = rackem_lifecycle::Planner::new(bench.now).plan(&bench.state, bench.now);
    assert_eq!(commands.iter().filter(|command| matches!(command, Command::ChangeSlice(_))).count(), 32);
}

#[test]
fn a_range_that_restarts_above_its_least_keeps_its_ranks() {
    for resize in [None, Some(Resize::Restart)] {
        let mut rig = Rig::shared(&[5, 4], "");
        let other = rig.submit(on_nodes("r2t[01-04]", 4));
        let job = rig.submit(JobSpec { resize, ..live(2, 4) });
        rig.finish(other);
        assert_eq!(ranks(&rig, job), "r1t01 r1t02 r1t03 r1t04");
        rig.sicken("r1t03", true);
        assert!(ranks(&rig, job).starts_with("r1t01 r1t02 "), "{resize:?}: {}", ranks(&rig, job));
        assert_eq!((rig.outcomes(job).len(), rig.size(job)), (1, 4));
        if resize.is_none() {
            assert_eq!(ranks(&rig, job), "r1t01 r1t02 r1t05 r1t04");
        }
    }
}

#[test]
fn growth_by_restart_adds_segments_after_the_kept_ones() {
    let mut rig = Rig::shared(&[4, 2], "");
    let other = rig.submit(on_nodes("r1t[01-04]", 4));
    let job = rig.submit(JobSpec { resize: Some(Resize::Restart), ..live(2, 6) });
    rig.finish(other);
    assert_eq!(ranks(&rig, job), "r2t01 r2t02 r1t01 r1t02 r1t03 r1t04");
}

#[test]
fn a_range_with_no_segments_begins_with_a_core_that_can_stay_when_it_shrinks() {
    let mut rig = Rig::shared(&[4, 4], "");
    rig.submit(on_nodes("r1t[01-03]", 3));
    let job = rig.submit(resizing(Some(Resize::Restart), 5, leased("a", shape(2, None), 60)));
    assert_eq!(ranks(&rig, job), "r2t01 r2t02 r2t03 r2t04 r1t04");
    rig.submit(on_nodes("r2t[03-04]", 2));
    assert_eq!(ranks(&rig, job), "r2t01 r2t02");
}

#[test]
fn a_range_with_no_segments_does_not_change_blocks_to_keep_its_size() {
    let mut rig = Rig::shared(&[3, 3], "");
    let job = rig.submit(resizing(None, 3, leased("a", shape(2, None), 60)));
    rig.sicken("r1t03", true);
    assert_eq!(ranks(&rig, job), "r1t01 r1t02");
}

#[test]
fn a_resize_within_the_lease_keeps_nodes_that_a_promised_job_is_to_share() {
    let mut rig = Rig::shared(&[2, 2], "");
    rig.lease("b", 1, 30);
    let part = |gpus, nodes, segment| with_gpus(gpus, shape(nodes, Some(segment))).shape;
    let (began, job) = (rig.bench.now, rig.submit(resizing(Some(Resize::Restart), 3, leased("a", part(1, 2, 1), 60))));
    let gang = rig.submit(leased("c", part(2, 4, 2), 60));
    let due = rig.bench.job(gang).claim.as_ref().expect("it has a reservation").due;
    assert_eq!(rig.size(job), 3);
    rig.pass(due.since(rig.bench.now).0 / 1_000 - 1);
    let lease_end = rig.bench.job(job).attempt().unwrap().lease_end();
    assert_eq!((rig.state(job), rig.size(job), lease_end), (JobState::Running, 2, Some(began + Span::minutes(60))));
    rig.pass(2);
    assert_eq!([job, gang].map(|job| rig.state(job)), [JobState::Running; 2]);
}

#[test]
fn a_resize_keeps_its_nodes_through_a_long_outage_of_the_controllers() {
    let mut rig = Rig::shared(&[4], "");
    let job = rig.submit(JobSpec { resize: Some(Resize::Restart), ..live(2, 4) });
    rig.silence("r1t[01-04]");
    rig.lease("b", 2, 60);
    rig.bench.wait(Span::minutes(10));
    rig.planner = rackem_lifecycle::Planner::new(rig.bench.now);
    rig.settle();
    assert_eq!(rig.state(job), JobState::Stopping);
    rig.silent.clear();
    rig.pass(1);
    let is_on_kept_nodes = rig.bench.job(job).attempt().unwrap().mended;
    assert_eq!((rig.state(job), rig.size(job), is_on_kept_nodes), (JobState::Running, 2, true));
}
