//! No job, node or script takes out more than a few nodes, or fails more than its own work.

use rackem_lifecycle::{Blame, widespread_troubles};
use rackem_state::bench::*;
use rackem_state::command::JobAction;
use rackem_state::*;

use crate::rig::*;

fn refuse(rig: &mut Rig, hostlist: &str, job: Option<JobId>, blame: Blame) {
    rig.refusals.extend(names(hostlist).into_iter().map(|node| ((node, job), blame)));
}

fn out_of_service(rig: &Rig) -> String {
    rackem_topology::hostlist::compress(
        rig.bench.state.nodes().filter(|node| !node.takes_work()).map(|node| &node.name),
    )
}

fn fail_check(rig: &mut Rig, hostlist: &str) {
    let trouble = Trouble { check: "check ib".into(), fatal: true, message: "ib: down".into() };
    rig.troubles.extend(names(hostlist).into_iter().map(|node| (node, vec![trouble.clone()])));
    rig.faulty.extend(names(hostlist));
}

fn cure(rig: &mut Rig, hostlist: &str) {
    for node in names(hostlist) {
        rig.troubles.remove(&node);
        rig.faulty.remove(&node);
    }
}

#[test]
fn a_node_that_has_lost_a_folder_fails_no_job_and_backs_off() {
    let mut rig = Rig::new(&[3]);
    refuse(&mut rig, "r1t01", None, Blame::Job);
    let jobs = [(); 8].map(|()| rig.gang(1, None));
    assert_eq!(out_of_service(&rig), "r1t01");
    jobs.into_iter().for_each(|job| rig.finish(job));
    assert_eq!(jobs.map(|job| (rig.state(job), rig.bench.job(job).strikes.all)), [(JobState::Completed, 0); 8]);
}

#[test]
fn a_rack_that_has_lost_a_folder_fails_no_job() {
    for nodes in [1, 4] {
        let mut rig = Rig::new(&[6, 8]);
        refuse(&mut rig, "r1t[01-06]", None, Blame::Job);
        let job = rig.gang(nodes, None);
        assert_eq!((rig.state(job), rig.blocks(job)), (JobState::Running, format!("r2:{nodes}")));
        assert_eq!(rig.outcomes(job).len(), if nodes == 1 { 2 } else { 1 });
    }
}

#[test]
fn three_bad_nodes_in_a_busy_cluster_fail_one_job_at_most() {
    for blame in [Blame::Job, Blame::Node] {
        let mut rig = Rig::new(&[6]);
        let busy = rig.gang(3, None);
        refuse(&mut rig, "r1t[04-06]", None, blame);
        let jobs = [(); 12].map(|()| rig.gang(1, None));
        rig.pass(1_500);
        rig.finish(busy);
        rig.finished.extend(jobs);
        rig.pass(700);
        let completed = jobs.iter().filter(|job| rig.state(**job) == JobState::Completed).count();
        assert!(completed >= 11, "{blame:?} {completed}");
    }
}

#[test]
fn a_job_that_cannot_start_on_one_node_waits_for_the_repair_of_the_other() {
    let mut rig = Rig::new(&[2]);
    rig.sicken("r1t02", true);
    refuse(&mut rig, "r1t01", None, Blame::Job);
    let job = rig.gang(1, None);
    rig.pass(1);
    rig.repair("r1t02", None);
    assert_eq!((rig.state(job), rig.nodes(job).as_str()), (JobState::Running, "r1t02"));
}

#[test]
fn a_diverted_job_tries_a_mended_node_again() {
    let mut rig = Rig::new(&[2]);
    rig.gang(1, None);
    refuse(&mut rig, "r1t02", None, Blame::Job);
    let job = rig.gang(1, None);
    rig.refusals.clear();
    rig.pass(599);
    assert_eq!(rig.state(job), JobState::Pending);
    rig.pass(2);
    assert_eq!(rig.state(job), JobState::Running);
}

#[test]
fn one_users_refused_jobs_back_off_few_nodes_and_fail_once_others_start() {
    let mut rig = Rig::new(&[12]);
    (1..=20).for_each(|job| refuse(&mut rig, "r1t[01-12]", Some(JobId(job)), Blame::Node));
    let jobs = [(); 20].map(|()| rig.gang(1, None));
    for _ in 0..300 {
        rig.pass(1);
        assert!(rig.bench.state.nodes().filter(|node| !node.takes_work()).count() <= 3);
    }
    let other = rig.gang(1, None);
    rig.pass(1_300);
    assert_eq!((rig.state(other), jobs.map(|job| rig.state(job))), (JobState::Running, [JobState::Failed; 20]));
}

#[test]
fn a_typo_fails_its_job_and_takes_no_node_out() {
    for (racks, nodes, attempts) in [(&[1][..], 1, 1), (&[2], 1, 2), (&[9], 1, 3), (&[9, 9], 1, 3), (&[9], 4, 1)] {
        let mut rig = Rig::new(racks);
        refuse(&mut rig, "r[1-2]t[01-09]", None, Blame::Job);
        let job = rig.gang(nodes, None);
        assert_eq!((rig.state(job), rig.outcomes(job).len()), (JobState::Failed, attempts), "{racks:?}");
        assert_eq!((out_of_service(&rig).as_str(), rig.reason(job).contains("no such folder")), ("", true));
    }
}

#[test]
fn roots_job_fails_at_its_first_refusal() {
    let mut rig = Rig::new(&[4]);
    rig.refusal_words = rackem_text::ROOT_IS_REFUSED;
    refuse(&mut rig, "r1t[01-04]", None, Blame::Job);
    let job = rig.gang(1, None);
    assert_eq!((rig.state(job), rig.outcomes(job).len()), (JobState::Failed, 1));
    assert!(rig.reason(job).contains("may not run as root"), "{}", rig.reason(job));
}

#[test]
fn a_refused_job_does_not_wait_for_the_debug_nodes() {
    for racks in [&[3][..], &[2, 1], &[2, 2]] {
        let mut rig = Rig::shared(racks, "debug_nodes = 2");
        refuse(&mut rig, "r[1-2]t[01-03]", None, Blame::Job);
        let job = rig.lease("a", 1, 0);
        rig.pass(5);
        assert_eq!(rig.state(job), JobState::Failed, "{racks:?}: {}", rig.reason(job));
        assert!(rig.reason(job).contains("no such folder"), "{}", rig.reason(job));
    }
}

#[test]
fn one_sick_tray_fails_no_job_that_the_debug_nodes_can_make_way_for() {
    for trays in [2, 3] {
        for sick in 1..=trays {
            let mut rig = Rig::shared(&[trays], "debug_nodes = 2");
            refuse(&mut rig, &format!("r1t0{sick}"), None, Blame::Job);
            let job = rig.lease("a", 1, 0);
            rig.pass(5);
            assert!(rig.outcomes(job).iter().all(|outcome| *outcome != Outcome::Failed), "{}", rig.reason(job));
            assert_eq!(rig.state(job), JobState::Running, "{sick} of {trays}: {}", rig.reason(job));
        }
    }
}

#[test]
fn a_job_that_every_node_refuses_gets_a_second_chance_and_then_fails() {
    let mut rig = Rig::new(&[6]);
    refuse(&mut rig, "r1t[01-06]", Some(JobId(1)), Blame::Node);
    let job = rig.gang(1, None);
    assert_eq!((rig.state(job), rig.outcomes(job).len(), out_of_service(&rig).as_str()), (JobState::Pending, 3, ""));
    rig.pass(31);
    assert_eq!((rig.state(job), out_of_service(&rig).as_str()), (JobState::Failed, ""));
}

#[test]
fn a_prolog_that_refuses_everyone_fails_no_job() {
    let mut rig = Rig::new(&[6]);
    refuse(&mut rig, "r1t[01-06]", None, Blame::Node);
    let jobs = ["a", "b"].map(|name| rig.submit(JobSpec { name: name.into(), ..spec(shape(1, None)) }));
    rig.pass(900);
    assert!(jobs.iter().all(|job| rig.outcomes(*job).len() < 20));
    rig.refusals.clear();
    rig.pass(1_200);
    assert_eq!(jobs.map(|job| rig.state(job)), [JobState::Running; 2]);
}

/// Its first node fails fatally after so many seconds.
fn lose_a_node(rig: &mut Rig, job: JobId, seconds: u64) {
    rig.pass(seconds);
    let node = rig.bench.job(job).attempt().unwrap().members[0].node.to_string();
    rig.sicken(&node, true);
}

#[test]
fn a_job_that_brings_down_three_nodes_is_held_and_their_repairs_do_not_count() {
    let mut rig = Rig::new(&[8]);
    let job = rig.gang(1, None);
    (0..3).for_each(|_| lose_a_node(&mut rig, job, 5));
    assert_eq!((rig.state(job), rig.outcomes(job).len()), (JobState::Pending, 3));
    assert!(
        rig.reason(job).starts_with("held by the controller: 3 nodes failed soon after it started there (r1t[01-03])")
    );
    ["r1t01", "r1t02", "r1t03"].into_iter().for_each(|node| rig.repair(node, None));
    assert_eq!(out_of_service(&rig), "");
    assert!(rig.bench.state.nodes().all(|node| node.repaired_at.is_empty()));
    rig.bench.control(job, JobAction::Release).unwrap();
    rig.pass(1);
    assert_eq!((rig.state(job), &rig.bench.job(job).hold_reason), (JobState::Running, &None));
}

#[test]
fn a_long_run_or_one_rack_that_fails_at_once_is_not_held() {
    let mut rig = Rig::new(&[8]);
    let job = rig.gang(3, None);
    rig.sicken(&rig.nodes(job), true);
    (0..2).for_each(|_| lose_a_node(&mut rig, job, 601));
    assert_eq!((rig.state(job), rig.outcomes(job).len()), (JobState::Running, 3));
}

#[test]
fn an_array_whose_tasks_bring_down_nodes_is_held_as_a_whole() {
    let mut rig = Rig::new(&[8]);
    let array = rig.bench.submit_gated(JobSpec { requeue: false, ..spec(shape(1, None)) }, "1-9%1", "").unwrap();
    (0..3).for_each(|task| lose_a_node(&mut rig, JobId(array.0 + task), 5));
    let held = rig.bench.state.jobs().filter(|job| job.hold_reason.is_some()).count();
    assert_eq!((held, out_of_service(&rig).as_str()), (6, "r1t[01-03]"));
}

#[test]
fn jobs_that_share_only_a_name_are_held_after_six_nodes() {
    let mut rig = Rig::new(&[8]);
    let once = || JobSpec { requeue: false, ..spec(shape(1, None)) };
    let waiting = rig.submit(spec(shape(9, None)));
    for _ in 0..6 {
        assert_eq!(rig.bench.job(waiting).hold_reason, None);
        let job = rig.submit(once());
        lose_a_node(&mut rig, job, 5);
    }
    assert!(rig.reason(waiting).contains("6 nodes failed soon after jobs of this name"), "{}", rig.reason(waiting));
}

#[test]
fn jobs_of_one_name_are_held_on_a_cluster_of_fewer_than_six_nodes() {
    let mut rig = Rig::new(&[4]);
    let waiting = rig.submit(spec(shape(5, None)));
    for round in 0..6 {
        assert_eq!(rig.bench.job(waiting).hold_reason, None);
        let node = format!("r1t0{}", round % 4 + 1);
        let job = rig.submit(JobSpec { requeue: false, ..spec(Shape { nodelist: names(&node), ..shape(1, None) }) });
        lose_a_node(&mut rig, job, 5);
        rig.pass(1);
        rig.repair(&node, None);
    }
    assert!(rig.reason(waiting).contains("4 nodes failed soon after jobs of this name"), "{}", rig.reason(waiting));
}

#[test]
fn a_crash_beside_a_sign_is_excused_three_times() {
    let mut rig = Rig::new(&[2]);
    let job = rig.gang(2, None);
    rig.signs.insert(name("r1t02"), "Xid 94".into());
    rig.crashing.insert(job);
    rig.pass(300);
    let failed = Outcome::NodeFailed;
    assert_eq!((rig.state(job), rig.outcomes(job)), (JobState::Failed, vec![failed, failed, failed, Outcome::Failed]));
    assert_eq!(out_of_service(&rig), "");
}

#[test]
fn a_fatal_check_stops_a_gang_only_once_others_have_passed_it() {
    let mut rig = Rig::new(&[4, 4]);
    let job = rig.gang(2, None);
    rig.stuck.extend(names("r2t01"));
    fail_check(&mut rig, "r1t01");
    rig.pass(10);
    assert_eq!(rig.outcomes(job), []);
    rig.stuck.clear();
    rig.pass(1);
    assert_eq!(rig.outcomes(job), [Outcome::NodeFailed]);
}

#[test]
fn a_fatal_check_stops_no_gang_while_no_other_node_can_be_asked() {
    let mut rig = Rig::new(&[3]);
    let job = rig.gang(1, None);
    rig.silence("r1t[02-03]");
    fail_check(&mut rig, "r1t01");
    rig.pass(100);
    assert_eq!(rig.outcomes(job), []);
    rig.silent.clear();
    rig.pass(50);
    assert_eq!(rig.outcomes(job), [Outcome::NodeFailed]);
}

#[test]
fn a_fatal_check_that_fails_everywhere_stops_nothing_and_repairs_within_the_limits() {
    let mut rig = Rig::new(&[10, 10]);
    let job = rig.submit(spec(Shape { nodelist: names("r2t[09-10]"), ..shape(2, None) }));
    fail_check(&mut rig, "r[1-2]t[01-10]");
    rig.pass(600);
    assert_eq!(rig.bench.state.nodes().filter(|node| node.repair.is_some()).count(), 1);
    assert_eq!(widespread_troubles(&rig.bench.state), [("check ib".to_owned(), 20)]);
    // The last to notice the end is not taken to be alone.
    cure(&mut rig, "r1t[01-10],r2t[01-09]");
    rig.pass(30);
    cure(&mut rig, "r2t10");
    rig.pass(600);
    assert_eq!((rig.outcomes(job), widespread_troubles(&rig.bench.state)), (vec![], vec![]));
}

#[test]
fn a_job_that_requeues_itself_goes_to_the_back_and_slows_down() {
    let mut rig = Rig::new(&[2]);
    let (first, second) = (rig.gang(1, None), rig.gang(2, None));
    rig.pass(3_600);
    rig.bench.control(first, JobAction::Requeue).unwrap();
    rig.settle();
    assert_eq!([first, second].map(|job| rig.state(job)), [JobState::Pending, JobState::Running]);
    rig.finish(second);
    for _ in 0..60 {
        if rig.state(first) == JobState::Running {
            rig.bench.control(first, JobAction::Requeue).unwrap();
        }
        rig.pass(1);
    }
    assert_eq!(rig.outcomes(first).len(), 6);
    assert!(rig.reason(first).starts_with("backing off for 40s after 5 quick requeues"), "{}", rig.reason(first));
}

#[test]
fn a_second_crash_beside_one_node_moves_the_gang_to_its_spare() {
    let mut rig = Rig::new(&[3]);
    rig.signs.insert(name("r1t01"), "Xid 94".into());
    rig.black_holes.insert(name("r1t01"));
    let job = rig.submit(spec(shape(2, Some(2)).with_spares(1)));
    assert_eq!((rig.state(job), rig.nodes(job).as_str()), (JobState::Running, "r1t[03,02]"));
    assert_eq!(rig.outcomes(job), [Outcome::NodeFailed; 2]);
}

#[test]
fn no_sign_excuses_a_stop_that_no_node_has_asked_for() {
    let mut rig = Rig::new(&[1]);
    let job = rig.gang(1, None);
    rig.signs.insert(name("r1t01"), "Xid 94".into());
    let (attempt, failure) =
        (AttemptId { job, number: 1 }, Some(Failure::of_node(&name("r1t01"), "its command has gone")));
    rig.bench.must(Command::Stop(command::Stop { attempt, outcome: Outcome::Failed, failure, blamed: Vec::new() }));
    rig.settle();
    assert_eq!(rig.outcomes(job), [Outcome::Failed]);
}

#[test]
fn a_node_on_which_every_task_fails_at_once_swallows_only_three_jobs() {
    let mut rig = Rig::new(&[3]);
    let running = [(); 2].map(|()| rig.gang(1, None));
    rig.black_holes.insert(name("r1t03"));
    rig.pass(1);
    let queue = Vec::from_iter((0..20).map(|_| rig.bench.submit(spec(shape(1, None)))));
    rig.pass(35);
    assert!(
        rig.node_reason("r1t03").ends_with("job after job has failed here at once"),
        "{}",
        rig.node_reason("r1t03")
    );
    running.iter().chain(&queue).for_each(|job| rig.finish(*job));
    assert_eq!(queue.iter().filter(|job| rig.state(**job) != JobState::Completed).count(), 3);
}

#[test]
fn a_typo_takes_out_no_node_though_the_users_other_work_does_well() {
    let named = |name: &str| JobSpec { name: name.into(), ..spec(shape(1, None)) };
    for (name, out) in [("trian-2", ""), ("train-2", "r1t02")] {
        let mut rig = Rig::new(&[2]);
        rig.submit(named("train-1"));
        rig.pass(5);
        rig.crashing.extend((2..=4).map(JobId));
        (0..3).for_each(|_| _ = rig.submit(named(name)));
        assert_eq!(out_of_service(&rig), out, "{name}");
    }
}

#[test]
fn a_typo_tries_one_more_node_after_one_that_has_failed_another_job() {
    let mut rig = Rig::new(&[9]);
    refuse(&mut rig, "r1t[01-09]", None, Blame::Job);
    let jobs = [(); 2].map(|()| rig.gang(1, None));
    assert_eq!((jobs.map(|job| rig.outcomes(job).len()), out_of_service(&rig).as_str()), ([3, 4], ""));
}

#[test]
fn one_users_broken_jobs_take_out_no_node() {
    let mut rig = Rig::new(&[3]);
    rig.gang(1, None);
    rig.pass(61);
    rig.crashing.extend((2..=12).map(JobId));
    let jobs = [(); 10].map(|()| rig.gang(1, None));
    assert_eq!((jobs.map(|job| rig.outcomes(job).len()), out_of_service(&rig).as_str()), ([1; 10], ""));
}
