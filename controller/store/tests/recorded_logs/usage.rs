//! The log of a cluster whose one job has its usage recorded, twice in one attempt, and then starts again.

use std::sync::Arc;

use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

use crate::{Log, state_after};

pub fn log() -> Log {
    let call = |action| Command::Call(Call { caller: caller("operator", Role::Operator), request: None, action });
    let start =
        vec![Command::Found(found()), Command::Register(tray("r1t01", "r1")), call(submit(spec(shape(1, None))))];
    let mut log = vec![(Time(1_000_000), start)];
    let (state, node) = (state_after(&log), name("r1t01"));
    let (job, host) = (state.last_job(), state.node(&node).unwrap());
    let allocate = |number| {
        let resources = host.free().take(&shape(1, None).ask.on(&host.inventory.total())).unwrap();
        let members = Arc::new(vec![Member::new(host, host.block.clone(), 0, resources, ChannelId(1))]);
        Command::Allocate(Allocate { attempt: AttemptId { job, number }, members, spares: Arc::default() })
    };
    let (attempt, launch) = (AttemptId { job, number: 1 }, LaunchNumber(0));
    let record = |ms| {
        let usage = ResourceUsage { cpu_ms: Some(ms), gpu_ms: 4 * ms, energy_mj: Some(9 * ms), ..Default::default() };
        let nodes = vec![NodeUsage { node: node.clone(), launch, usage }];
        Command::RecordUsage(RecordUsage { attempt, nodes, steps: Some([10, 0].into()) })
    };
    let nodes = vec![Freed { node: node.clone(), acted_on: u64::MAX, succeeded: false, launch }];
    let commands = [
        allocate(1),
        Command::Commit(Commit { attempt, master_port: 1, ports: Vec::new() }),
        record(1_000),
        call(Action::ControlJob(ControlJob { job, action: JobAction::Requeue })),
        record(3_000),
        Command::Release(Release { attempt, nodes, failure: None, exit_code: None, steps: None }),
        allocate(2),
    ];
    log.extend((2..).zip(commands).map(|(place, command)| (Time(place * 1_000_000), vec![command])));
    let first = state_after(&log).job(job).unwrap().attempts[0].clone();
    assert_eq!(first.usage.as_ref().unwrap().departed.cpu_ms, Some(3_000));
    log
}

#[test]
fn the_log_has_a_record_of_usage() {
    assert!(crate::replay(&log()).1.contains("RecordUsage"));
}
