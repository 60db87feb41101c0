//! The lines that single log entries make.

use rackem_proto::api::{AuditEntry, AuditOutcome, Event};
use rackem_state::bench::{caller, found, shape, spec, submission, submit, tray};
use rackem_state::command::*;
use rackem_state::{Config, JobId, RequestKey, Role, limits};

use super::*;

fn call(action: Action) -> Command {
    Command::Call(Call { caller: caller("ada", Role::Operator), request: None, action })
}

fn log(state: &mut State, commands: Vec<Command>) -> (Vec<AuditEntry>, Vec<Event>) {
    let (entry, mut entries, mut events) = ((state.index() + 1, Time(1_000), commands), Vec::new(), Vec::new());
    for item in apply(state, entry, None).1.into_iter().flat_map(|row| row.lines).filter_map(|line| line.item) {
        match item {
            Item::Entry(entry) => entries.push(entry),
            Item::Event(event) => events.push(event),
        }
    }
    (entries, events)
}

fn founded() -> State {
    let mut state = State::default();
    log(&mut state, vec![Command::Found(found()), Command::Register(tray("r1t01", "r1"))]);
    state
}

#[test]
fn each_configuration_of_one_entry_is_compared_with_the_one_before() {
    let configure = |grace| Action::Configure(Config::parse(format!("policy.grace = '{grace}'").as_bytes()).unwrap());
    let (entries, events) = log(&mut founded(), ["1s", "2s"].map(configure).map(call).into());
    let changes = entries.iter().flat_map(|entry| &entry.changes).map(|one| (one.old(), one.new()));
    assert_eq!(Vec::from_iter(changes), [("\"30s\"", "\"1s\""), ("\"1s\"", "\"2s\"")]);
    assert_eq!(Vec::from_iter(events.iter().map(|event| event.detail.as_str())), ["policy.grace"]);
}

#[test]
fn a_retry_has_no_entry_even_beside_its_first_try() {
    let keyed = |body: &[u8]| {
        let request = Some(RequestKey::new("ada", "key", body));
        Command::Call(Call { caller: caller("ada", Role::User), request, action: submit(spec(shape(1, None))) })
    };
    let (entries, events) = log(&mut founded(), vec![keyed(b"a"), keyed(b"a"), keyed(b"b")]);
    let outcomes = Vec::from_iter(entries.iter().map(|entry| (entry.outcome(), entry.job_id)));
    assert_eq!((outcomes, events.len()), (vec![(AuditOutcome::Done, Some(1)), (AuditOutcome::Refused, None)], 1));
}

#[test]
fn tasks_that_leave_the_state_as_they_finish_have_their_events() {
    let (mut state, tasks) = (founded(), limits::FINISHED_JOBS + 10);
    let array = Submit { array: format!("1-{tasks}").parse().ok(), ..submission(spec(shape(1, None))) };
    let (entries, events) = log(&mut state, vec![call(Action::Submit(array))]);
    assert_eq!((entries.len(), entries[0].tasks, events.len()), (1, Some(tasks as u32), tasks));
    let cancel = ControlJob { job: JobId(1), action: JobAction::Cancel };
    let (_, events) = log(&mut state, vec![call(Action::ControlArray(cancel))]);
    assert!(state.job(JobId(1)).is_none() && events.iter().all(|event| event.kind == "job.cancelled"));
    assert!(events.iter().map(Event::job_id).eq(1..=tasks as u64));
}

/// An older controller could not read the rows in a snapshot.
#[test]
fn there_are_no_rows_below_feature_level_2() {
    let (mut state, mut first) = (State::default(), found());
    first.cluster.feature_level = 1;
    let lines = log(&mut state, vec![Command::Found(first), call(submit(spec(shape(1, None))))]);
    assert_eq!((lines, state.last_job()), (Default::default(), JobId(1)));
    let (_, events) = log(&mut state, vec![Command::RaiseLevel(RaiseLevel { level: 2 })]);
    assert_eq!(events[0].kind, "cluster.upgraded");
}

#[test]
fn the_manual_has_every_word() {
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/events.md")).unwrap();
    let missing = Deed::WORDS.iter().chain(Kind::WORDS).filter(|word| !page.contains(&format!("`{word}`")));
    assert_eq!(Vec::from_iter(missing), [&""; 0]);
}
