//! The log of a cluster with group checks: one tray is bad, and every test prints a figure.

use rackem_lifecycle::{Blame, Planner, Progress, Report, ReportedFailure};
use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;
use rackem_store::codec::{decode_batch, encode_batch};

use crate::Log;

fn report(state: &State, node: &Node, bad: &NodeName) -> Report {
    let progress = |hold: &Hold| {
        let started = state.job(hold.attempt.job).is_some_and(|job| job.commit_of(hold).is_some());
        let failure = Failure::of_node(&node.name, "exited with 1");
        let failure = ReportedFailure { blame: Blame::Job, is_fence: false, unix_ms: 0, failure };
        let (failure, gone) = (Some(failure).filter(|_| started && node.name == *bad), hold.stopped_at.is_some());
        let (succeeded, figure) = (started && failure.is_none(), Figure::new(812.5));
        (
            hold.id(),
            Box::new(Progress { prepared: true, started, succeeded, failure, figure, gone, ..Progress::default() }),
        )
    };
    Report {
        drain: None,
        boot_id: node.boot_id.clone(),
        acted_on: state.index(),
        inventory: node.inventory.clone(),
        fault: None,
        held: node.working_holds().map(progress).collect(),
        troubles: Vec::new(),
        repaired: None,
        failing_checks: Vec::new(),
        rechecked: 0,
        witness: Default::default(),
    }
}

pub fn log() -> Log {
    let call = |action| Command::Call(Call { caller: caller("operator", Role::Operator), request: None, action });
    let trays = (1..=8).map(|slot| Command::Register(tray(&format!("r1t{slot:02}"), "r1")));
    let config = Config::parse(b"[group_checks.ring]\nrun = 'ring'\nfloor = 700").unwrap();
    let scenes = [
        (
            "r1t01",
            [Command::Found(found())].into_iter().chain(trays).chain([call(Action::Configure(config))]).collect(),
        ),
        ("r1t01", vec![call(submit(spec(shape(4, None))))]),
        ("r1t02", vec![call(submit(JobSpec { check_first: true, ..spec(shape(4, None)) }))]),
        ("r1t02", vec![call(Action::CheckNodes(CheckNodes { nodes: vec![name("r1t07"), name("r1t08")] }))]),
    ];
    let (mut state, mut log, now) = (State::default(), Log::new(), Time(1_000_000));
    let mut planner = Planner::new(now);
    for (bad, mut commands) in scenes {
        while !commands.is_empty() {
            let results = state.apply(log.len() as u64 + 1, now, commands.clone()).results;
            assert!(results.iter().all(Result::is_ok), "{results:?}");
            log.push((now, commands));
            state.nodes().for_each(|node| planner.heard(&node.name, now, Some(report(&state, node, &name(bad)))));
            commands = planner.plan(&state, now);
        }
    }
    assert_eq!(state.jobs().filter(|job| job.state == JobState::Completed && job.attempts.len() == 2).count(), 2);
    log
}

#[test]
fn every_command_and_every_state_of_an_investigation_is_stored_whole() {
    use rackem_store::codec::Wire;

    let (log, mut state) = (log(), State::default());
    for (index, (at, commands)) in (1..).zip(&log) {
        assert_eq!(decode_batch(encode_batch(*at, commands)).unwrap().1, *commands);
        state.apply(index, *at, commands.clone());
        for part in state.parts() {
            let stored: rackem_proto::store::Part = part.to_wire();
            assert_eq!(Part::from_wire(stored).unwrap(), part);
        }
    }
    let kinds = crate::replay(&log).1;
    assert!(["CheckNodes", "Investigate", "Pursue", "EndTest"].iter().all(|kind| kinds.contains(*kind)), "{kinds:?}");
}
