//! The log of a job that reports its training, is refunded by its checkpoint, and has more attempts than it keeps.

use std::sync::Arc;

use rackem_lifecycle::{Planner, Progress, Report};
use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

use crate::Log;

fn report(state: &State, node: &Node) -> Report {
    let progress = |hold: &Hold| {
        let started = state.job(hold.attempt.job).is_some_and(|job| job.commit_of(hold).is_some());
        let gone = hold.stopped_at.is_some();
        (hold.id(), Box::new(Progress { prepared: true, started, killed: gone, gone, ..Progress::default() }))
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
    let (mut state, mut log, mut now) = (State::default(), Log::new(), Time(1_000_000));
    let mut planner = Planner::new(now);
    // Logs these, and then all that the planner makes of them.
    let mut run = |state: &mut State, now: Time, mut commands: Vec<Command>| {
        while !commands.is_empty() {
            let results = state.apply(log.len() as u64 + 1, now, commands.clone()).results;
            assert!(results.iter().all(Result::is_ok), "{results:?}");
            log.push((now, commands));
            state.nodes().for_each(|node| planner.heard(&node.name, now, Some(report(state, node))));
            commands = planner.plan(state, now);
        }
    };
    let call = |action| Command::Call(Call { caller: caller("operator", Role::Operator), request: None, action });
    let found = Command::Found(Found { config: Config::parse(b"[budgets.a]").unwrap(), ..found() });
    let submission = call(submit(JobSpec { account: Some("a".into()), ..spec(shape(1, None)) }));
    run(&mut state, now, vec![found, Command::Register(tray("r1t01", "r1")), submission]);

    let job = state.last_job();
    for number in 1..=limits::ATTEMPTS_KEPT as u32 + 2 {
        let (attempt, first_step) = (AttemptId { job, number }, u64::from(number) * 60);
        let after = |steps| Milestone { step: first_step + steps, work: Span::secs(steps) };
        let training = Arc::new(Training {
            last: after(90),
            last_at: now + Span::secs(100),
            saved: Some(after(60)),
            setbacks: vec![Loss::recovering(LossCause::Failure, Span::secs(5))],
            ..Training::begin(first_step, now + Span::secs(5))
        });
        now = now + Span::minutes(2);
        let stop = match number {
            1 => Command::Stop(Stop { attempt, outcome: Outcome::NodeFailed, failure: None, blamed: Vec::new() }),
            _ => call(Action::ControlJob(ControlJob { job, action: JobAction::Requeue })),
        };
        run(&mut state, now, vec![Command::RecordTraining(RecordTraining { attempt, training }), stop]);
    }
    assert_eq!(state.ledger(now).total("a").refunded, 4 * 50_000);
    assert!(state.job(job).unwrap().forgotten.is_some());
    log
}

#[test]
fn training_and_forgotten_attempts_are_stored_whole() {
    use rackem_store::codec::{decode_batch, encode_batch, job_with_spec, job_without_spec};
    let mut state = State::default();
    for (index, (at, commands)) in (1..).zip(log()) {
        assert_eq!(decode_batch(encode_batch(at, &commands)).unwrap().1, commands);
        state.apply(index, at, commands);
    }
    let job = state.job(state.last_job()).unwrap();
    assert_eq!(job_with_spec(job_without_spec(job), job.spec.clone()).unwrap(), **job);
}
