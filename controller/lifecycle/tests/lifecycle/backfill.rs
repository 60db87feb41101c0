//! The queue's order, reservations, backfill, bookings, and what `why` says of them.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rackem_lifecycle::pace;
use rackem_state::bench::*;
use rackem_state::command::{Action, Book, NodeAction};
use rackem_state::*;

use crate::rig::*;

#[test]
fn order_is_priority_then_age() {
    let mut rig = Rig::new(&[3]);
    let running = rig.gang(2, None);
    let [old, small] = [3, 1].map(|nodes| rig.gang(nodes, None));
    let urgent = rig.submit(JobSpec { priority: 1, ..spec(shape(3, None)) });
    assert_eq!(
        rig.reason(small),
        format!("the free nodes are kept for the start of job {urgent}, and this job has no time limit")
    );
    for (ends, starts) in [(running, urgent), (urgent, old), (old, small)] {
        assert_eq!(rig.state(starts), JobState::Pending);
        rig.finish(ends);
        assert_eq!(rig.state(starts), JobState::Running);
    }
}

#[test]
fn a_job_that_waits_for_a_repair_blocks_nobody() {
    let mut rig = Rig::new(&[4]);
    rig.bench.control_nodes("r1t04", NodeAction::Drain).unwrap();
    let [whole, small] = [4, 1].map(|nodes| rig.gang(nodes, None));
    assert_eq!(rig.state(small), JobState::Running);
    assert!(rig.reason(whole).ends_with("needs 4 nodes within 1 block; in service: 3 in r1"));
}

fn without_grace(racks: &[u32]) -> Rig {
    let mut rig = Rig::new(racks);
    let config = Config::parse(b"policy.grace = '0s'").unwrap();
    rig.bench.call(caller("operator", Role::Operator), Action::Configure(config)).unwrap();
    rig
}

#[test]
fn a_large_gang_is_not_starved() {
    let mut rig = without_grace(&[18]);
    let start = rig.bench.now;
    (1..=6).for_each(|i| _ = rig.timed(3, i * 10));
    let gang = rig.timed(18, 60);
    let (mut short, mut long) = (Vec::new(), Vec::new());
    for _ in 0..60 {
        assert_eq!(rig.why(gang).starts_by, Some(start + Span::minutes(60)));
        long.push(rig.timed(1, 120));
        short.push(rig.timed(1, 10));
        rig.pass_minutes(1);
    }
    assert_eq!(rig.state(gang), JobState::Running);
    assert!(long.iter().all(|job| rig.bench.job(*job).attempts.is_empty()));
    let backfilled: Vec<_> = short.iter().filter_map(|job| rig.bench.job(*job).attempt()).collect();
    assert!(
        backfilled.len() >= 30 && backfilled.iter().all(|attempt| attempt.ended_at.is_some()),
        "{}",
        backfilled.len()
    );
}

#[test]
fn a_waiting_job_has_a_start_time_that_moves_earlier() {
    let mut rig = without_grace(&[18]);
    let start = rig.bench.now;
    let [running, first, second] = [40, 60, 60].map(|minutes| rig.timed(18, minutes));
    let outlook =
        |rig: &Rig, job| (rig.why(job).starts_by.unwrap().since(start).0 / 60_000, rig.why(job).blocking_jobs);
    assert_eq!([outlook(&rig, first), outlook(&rig, second)], [(40, vec![running]), (100, vec![running, first])]);
    rig.pass_minutes(10);
    rig.finish(running);
    assert_eq!((rig.state(first), outlook(&rig, second)), (JobState::Running, (70, vec![first])));
}

#[test]
fn a_forecast_stays_as_its_pass_left_it() {
    let mut rig = without_grace(&[2]);
    rig.timed(1, 60);
    let [gang, long] = [(2, 60), (1, 600)].map(|(nodes, minutes)| rig.timed(nodes, minutes));
    let (old, waiting) = (rig.forecast.clone(), rig.bench.job(long).clone());
    rig.bench.control(gang, rackem_state::command::JobAction::Cancel).unwrap();
    rig.settle();
    assert!(old.reasons().of(&waiting).contains(&format!("kept for the start of job {gang}")));
    assert_eq!(rig.forecast.reasons().of(&waiting), "about to start");
}

#[test]
fn a_large_cluster_keeps_its_reservations_between_passes() {
    let mut rig = without_grace(&[18; 40]);
    let running = rig.timed(702, 60);
    let [gang, long, short] = [(720, 60), (1, 600), (1, 30)].map(|(nodes, minutes)| rig.timed(nodes, minutes));
    assert_eq!([long, short].map(|job| rig.state(job)), [JobState::Pending, JobState::Running]);
    rig.bench.control(gang, rackem_state::command::JobAction::Cancel).unwrap();
    rig.settle();
    assert_eq!([running, long].map(|job| rig.state(job)), [JobState::Running; 2]);
}

#[test]
fn the_grace_counts_towards_a_jobs_length() {
    let mut rig = Rig::new(&[2]);
    rig.timed(1, 10);
    let gang = rig.timed(2, 10);
    assert_eq!(rig.why(gang).starts_by, Some(rig.bench.now + Span::secs(630)));
    rig.pass(1);
    let with_grace = |grace| JobSpec { time_limit: Some(Span::minutes(10)), grace, ..spec(shape(1, None)) };
    let [late, in_time] = [None, Some(Span::secs(29))].map(|grace| rig.submit(with_grace(grace)));
    assert_eq!([late, in_time].map(|job| rig.state(job)), [JobState::Pending, JobState::Running]);
}

#[test]
fn without_time_limits_only_nodes_that_the_gang_will_not_need_are_given_away() {
    let mut rig = Rig::new(&[18]);
    let running = rig.gang(10, None);
    let gang = rig.gang(12, None);
    let why = rig.why(gang);
    assert_eq!((why.starts_by, why.blocking_jobs, why.free_by_block), (None, vec![running], vec![("r1".into(), 8)]));
    rig.pass(1);
    let [spare, one_too_many] = [6, 1].map(|nodes| rig.gang(nodes, None));
    assert_eq!([spare, one_too_many].map(|job| rig.state(job)), [JobState::Running, JobState::Pending]);
    rig.finish(running);
    assert_eq!(rig.state(gang), JobState::Running);
}

#[test]
fn why_offers_the_largest_segment_that_would_start() {
    let mut rig = Rig::new(&[18, 18, 18]);
    rig.bench.control_nodes("r[2-3]t[01-04]", NodeAction::Drain).unwrap();
    let job = rig.gang(32, Some(16));
    let why = rig.why(job);
    assert!(why.reason.unwrap().ends_with("needs 2 segments of 16 nodes; in service: 18 in r1, 14 in r2, 14 in r3"));
    assert_eq!((why.would_start_with_segment, why.starts_by), (Some(8), None));
    let config = Config::parse(b"rules = [{ when.segment = 8, action = 'reject', message = 'No.' }]").unwrap();
    rig.bench.call(caller("operator", Role::Operator), Action::Configure(config)).unwrap();
    rig.settle();
    assert_eq!(rig.why(job).would_start_with_segment, Some(4));
}

fn book(rig: &mut Rig, nodes: &str, after: u64, minutes: u64, account: Option<&str>) -> Result<Reply, Refusal> {
    let (start, duration) = (Some(rig.bench.now + Span::minutes(after)), Span::minutes(minutes));
    let book = Book {
        users: Vec::new(),
        nodes: names(nodes),
        start,
        duration,
        account: account.map(Into::into),
        reason: String::new(),
        name: None,
    };
    rig.bench.call(caller("operator", Role::Operator), Action::Book(book))
}

#[test]
fn no_job_reaches_into_maintenance() {
    let mut rig = without_grace(&[2]);
    book(&mut rig, "r1t[01-02]", 30, 60, None).unwrap();
    let end = rig.bench.now + Span::minutes(90);
    let [long, short] = [31, 30].map(|minutes| rig.timed(1, minutes));
    assert_eq!((rig.why(long).starts_by, rig.state(short)), (Some(end), JobState::Running));
    assert!(
        rig.reason(long)
            .starts_with("the free nodes are booked for maintenance by reservation 1, and this job's time limit")
    );
    rig.pass_minutes(89);
    assert_eq!(rig.state(long), JobState::Pending);
    rig.pass_minutes(1);
    assert_eq!((rig.state(long), rig.bench.state.bookings().count()), (JobState::Running, 0));
}

#[test]
fn an_accounts_nodes_are_its_own() {
    let mut rig = Rig::new(&[2, 2]);
    book(&mut rig, "r2t[01-02]", 0, 60, Some("nlp")).unwrap();
    assert!(
        book(&mut rig, "r2t02", 59, 60, Some("vision")).is_err()
            && book(&mut rig, "r2t02", 60, 60, Some("vision")).is_ok()
    );
    let mut of =
        |account: &str, nodes| rig.submit(JobSpec { account: Some(account.into()), ..spec(shape(nodes, None)) });
    let jobs = [of("nlp/pretrain", 1), of("nlp2", 2), of("nlp2", 1), of("nlp", 1)];
    assert_eq!([rig.nodes(jobs[0]), rig.nodes(jobs[1])], ["r2t01", "r1t[01-02]"]);
    assert_eq!([rig.state(jobs[2]), rig.state(jobs[3])], [JobState::Pending; 2]);

    // Even there, its jobs may not delay one that is ahead of them and waits for the booking to end.
    let mut rig = Rig::new(&[1]);
    book(&mut rig, "r1t01", 0, 60, Some("nlp")).unwrap();
    rig.gang(1, None);
    let own = |time_limit| JobSpec { account: Some("nlp".into()), time_limit, ..spec(shape(1, None)) };
    let [endless, within] = [None, Some(Span::minutes(59))].map(|limit| rig.submit(own(limit)));
    assert_eq!([rig.state(endless), rig.state(within)], [JobState::Pending, JobState::Running]);
}

#[test]
fn distant_maintenance_does_not_disturb_packing() {
    let mut rig = Rig::new(&[4, 4]);
    let small = |nodelist| JobSpec {
        time_limit: Some(Span::minutes(60)),
        ..with_gpus(1, Shape { nodelist: names(nodelist), ..shape(1, None) })
    };
    rig.submit(small("r2t01"));
    book(&mut rig, "r[1-2]t[01-04]", 9_000, 60, None).unwrap();
    let second = rig.submit(small(""));
    assert_eq!(rig.nodes(second), "r2t01");
}

#[test]
fn a_gang_keeps_its_place_while_a_daemon_restarts() {
    let mut rig = Rig::new(&[3]);
    rig.timed(1, 10);
    let [gang, long] = [(3, 60), (1, 600)].map(|(nodes, minutes)| rig.timed(nodes, minutes));
    rig.silence("r1t03");
    rig.pass(29);
    assert_eq!((rig.count(Liveness::Suspect), rig.state(long), rig.why(gang).starts_by), (1, JobState::Pending, None));
    rig.pass(1);
    assert_eq!((rig.count(Liveness::Down), rig.state(long)), (1, JobState::Running));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
    /// Whatever comes later, and whichever jobs end early, the first in line starts by the time that it was given.
    #[test]
    fn the_first_in_line_keeps_its_start_time(
        jobs in proptest::collection::vec((1..=3u32, 0..=3u32, 1..=4u32, 1..=6u64, 0..6u8), 10..30)
    ) {
        let mut rig = without_grace(&[4, 4, 3]);
        let mut promised = std::collections::BTreeMap::new();
        for (step, (a, b, gpus, minutes, twist)) in (0..).zip(jobs) {
            let shape = Shape { exclusive: twist == 0, ..shape(a * b.max(1), (b > 0).then_some(b)) };
            rig.submit(JobSpec { time_limit: Some(Span::minutes(minutes)), ..with_gpus(gpus, shape) });
            if let Some(first) = rig.bench.state.queue().next().map(|job| job.id) {
                promised.entry(first).or_insert(rig.why(first).starts_by.unwrap());
            }
            match twist {
                1 => rig.finish(JobId(step / 2)),
                2 | 3 => rig.pass_minutes(1),
                _ => {}
            }
        }
        rig.pass_minutes(180);
        for (job, by) in promised {
            prop_assert!(rig.bench.job(job).attempt().unwrap().allocated_at <= by, "job {job}");
        }
    }
}

/// Here one rack's end is too little to have the reservations made anew.
#[test]
fn a_vast_cluster_gives_out_a_freed_rack_at_once_and_hears_from_its_nodes_less_often() {
    let mut rig = Rig::new(&[18; 513]);
    assert_eq!([&Bench::with_racks(&[18]), &rig.bench].map(|bench| pace(&bench.state, None)), [1, 2].map(Span::secs));
    let mut timed = |nodes, hours: u64| {
        rig.bench.submit(JobSpec { time_limit: Some(Span::minutes(hours * 60)), ..spec(shape(nodes, Some(18))) })
    };
    let [_, rack, next] = [(512 * 18, 9), (18, 5), (18, 5)].map(|(nodes, hours)| timed(nodes, hours));
    rig.settle();
    assert_eq!([rack, next].map(|job| rig.state(job)), [JobState::Running, JobState::Pending]);
    rig.finish(rack);
    assert_eq!(rig.state(next), JobState::Running);
}
