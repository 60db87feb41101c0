//! What the nodes' signs add up to.

use rackem_lifecycle::{Activity, Communicator};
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
