//! What the nodes' signs add up to.

use rackem_lifecycle::{Activity, Communicator, RankFault, Ras, StallHook, Standstill, Suspect};
use rackem_state::bench::*;
use rackem_state::*;

use crate::rig::*;

fn see(rig: &mut Rig, nodes: &str, activity: Activity) {
    rig.activity.extend(names(nodes).into_iter().map(|node| (node, activity.clone())));
    rig.settle();
}

fn waiting(size: u32, ranks: &[u32], overdue: bool) -> Activity {
    let open = Communicator { id: "0x1".into(), size, joined: ranks.into(), waiting: ranks.into(), overdue };
    Activity { communicators: vec![open], ..Activity::default() }
}

fn idle() -> Activity {
    Activity { gpus_idle: true, ..Activity::default() }
}

#[test]
fn idle_gpus_flag_a_gang_only_while_all_are() {
    let mut rig = Rig::new(&[2]);
    let job = rig.gang(2, None);
    see(&mut rig, "r1t01", idle());
    assert_eq!(rig.why(job).reason, None);
    see(&mut rig, "r1t02", idle());
    rig.planner = rackem_lifecycle::Planner::new(rig.bench.now);
    rig.pass_minutes(60);
    assert_eq!(
        (rig.state(job), rig.reason(job).as_str()),
        (JobState::Running, "stalled: all of its GPUs have been idle for 10m")
    );
    see(&mut rig, "r1t01", Activity::default());
    assert_eq!(rig.why(job).reason, None);
}

#[test]
fn ranks_that_never_joined_are_named_with_their_nodes_where_those_can_be_told() {
    let mut rig = Rig::new(&[3]);
    let job = rig.submit(with_gpus(2, shape(3, None)));
    see(&mut rig, "r1t01", waiting(6, &[0, 1], false));
    see(&mut rig, "r1t03", waiting(6, &[4], false));
    assert_eq!(rig.why(job).reason, None);
    see(&mut rig, "r1t01", waiting(6, &[0, 1], true));
    assert_eq!(rig.reason(job), "stalled: ranks 2, 3, 5 (r1t[02-03]) never joined NCCL's communicator of 6");
    see(&mut rig, "r1t02", waiting(6, &[3, 5], false));
    assert_eq!(rig.reason(job), "stalled: rank 2 never joined NCCL's communicator of 6");
    see(&mut rig, "r1t02", waiting(6, &[2, 3, 5], false));
    assert_eq!(rig.why(job).reason, None);
}

#[test]
fn an_init_that_has_completed_anywhere_is_no_stall() {
    let mut rig = Rig::new(&[3]);
    let job = rig.gang(3, None);
    see(&mut rig, "r1t01", waiting(3, &[0], true));
    assert_eq!(rig.reason(job), "stalled: ranks 1, 2 (r1t[02-03]) never joined NCCL's communicator of 3");
    let mut complete = waiting(3, &[1], false);
    complete.communicators[0].waiting.clear();
    see(&mut rig, "r1t02", complete);
    assert_eq!(rig.why(job).reason, None);
}

#[test]
fn a_stall_restarts_only_a_job_that_asks_for_it() {
    let mut rig = Rig::new(&[2]);
    let retry = Retry { stall: true, max_attempts: Some(2), ..Retry::default() };
    let job = rig.submit(JobSpec { retry, ..spec(shape(2, None)) });
    see(&mut rig, "r1t02", Activity { silent_ranks: vec![1], ..Activity::default() });
    assert_eq!((rig.state(job), rig.outcomes(job)), (JobState::Failed, vec![Outcome::Stalled; 2]));
    let failure = rig.bench.job(job).attempt().unwrap().first_failure.clone().unwrap();
    assert_eq!(failure.to_string(), "rank 1 on r1t02: no heartbeat for 10m from rank 1 (r1t02)");
}

#[test]
fn ranks_that_stop_together_are_named_together_from_the_first() {
    let mut rig = Rig::new(&[3]);
    let job = rig.gang(3, None);
    see(&mut rig, "r1t03", Activity { fading_ranks: vec![2], ..Activity::default() });
    assert_eq!(rig.why(job).reason, None);
    see(&mut rig, "r1t01", Activity { silent_ranks: vec![0], fading_ranks: vec![0], ..Activity::default() });
    assert_eq!(rig.reason(job), "stalled: no heartbeat for 10m from ranks 0, 2 (r1t[01,03])");
}

/// A node whose one process of NCCL's has this id, on the address that ends in `host`.
fn running_nccl(host: u8, pid: u32) -> Activity {
    let ras =
        Ras { addresses: vec![[192, 0, 2, host].into()], pids: vec![pid], living_pids: vec![pid], standstill: None };
    Activity { ras, ..Activity::default() }
}

#[test]
fn the_ranks_that_ras_suspects_are_placed_by_address_and_then_by_process() {
    let mut rig = Rig::new(&[4]);
    let job = rig.gang(4, None);
    for (node, host, pid) in [("r1t02", 2, 70), ("r1t03", 3, 70), ("r1t04", 3, 71)] {
        see(&mut rig, node, running_nccl(host, pid));
    }
    let asking = |suspects: &[(u32, u8, u32, RankFault)], count, overdue| {
        let suspect = |&(rank, host, pid, fault)| Suspect { rank, host: [192, 0, 2, host].into(), pid, fault };
        let standstill =
            Some(Standstill { suspects: suspects.iter().map(suspect).collect(), count, overdue, has_lasted: overdue });
        Activity { ras: Ras { standstill, ..Ras::default() }, ..Activity::default() }
    };
    let suspects = [(4, 2, 99, RankFault::Dead), (9, 3, 71, RankFault::Behind), (11, 8, 70, RankFault::Behind)];
    see(&mut rig, "r1t01", asking(&suspects, 5, true));
    assert_eq!(
        rig.reason(job),
        "stalled: rank 4 (r1t02) is dead, by NCCL's account, and ranks 9, 11 (r1t04,192.0.2.8) are behind in NCCL's \
         collectives, and so are 2 more; no collective has been launched for 10m"
    );
    // One that is not overdue flags nothing, and explains another sign.
    let early = asking(&suspects[1..2], 1, false);
    see(&mut rig, "r1t01", early.clone());
    assert_eq!(rig.why(job).reason, None);
    see(&mut rig, "r1t01", Activity { silent_ranks: vec![0], ..early });
    assert_eq!(
        rig.reason(job),
        "stalled: rank 9 (r1t04) is behind in NCCL's collectives; no heartbeat for 10m from rank 0 (r1t01)"
    );
}

#[test]
fn a_rank_that_is_there_and_does_not_answer_is_a_sign_and_one_that_has_left_is_none() {
    for (is_there, has_lasted) in [(true, true), (false, true), (true, false)] {
        let mut rig = Rig::new(&[2]);
        let job = rig.gang(2, None);
        let mut silent = running_nccl(2, 70);
        silent.ras.living_pids.retain(|_| is_there);
        see(&mut rig, "r1t02", silent);
        let suspect = Suspect { rank: 1, host: [192, 0, 2, 2].into(), pid: 70, fault: RankFault::Unresponsive };
        let standstill = Some(Standstill { suspects: vec![suspect], count: 1, overdue: false, has_lasted });
        see(&mut rig, "r1t01", Activity { ras: Ras { standstill, ..Ras::default() }, ..Activity::default() });
        let reason = "stalled: rank 1 (r1t02) is not answering NCCL; no collective has been launched for 10m";
        assert_eq!(rig.why(job).reason.map(|_| rig.reason(job)), (is_there && has_lasted).then(|| reason.into()));
    }
}

#[test]
fn a_restart_waits_for_the_stall_hook_of_every_node_but_not_for_ever() {
    for has_answered in [true, false] {
        let mut rig = Rig::new(&[2]);
        let retry = Retry { stall: true, max_attempts: Some(1), ..Retry::default() };
        let job = rig.submit(JobSpec { retry, ..spec(shape(2, None)) });
        let with_hook = |ran_for| Activity { stall_hook: Some(StallHook { ran_for }), ..idle() };
        see(&mut rig, "r1t[01-02]", with_hook(Some(Time(1))));
        let since = rig.bench.job(job).stall().unwrap().since;
        see(&mut rig, "r1t01", with_hook(Some(since)));
        rig.planner = rackem_lifecycle::Planner::new(rig.bench.now);
        rig.pass_minutes(10);
        assert_eq!(rig.state(job), JobState::Running);
        match has_answered {
            true => see(&mut rig, "r1t02", with_hook(Some(since))),
            false => rig.pass_minutes(2),
        }
        assert_eq!(rig.outcomes(job), [Outcome::Stalled]);
    }
}
