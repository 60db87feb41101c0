//! The log of a cluster whose jobs ask for notifications.

use std::sync::Arc;

use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

use crate::{Log, state_after};

pub fn log() -> Log {
    let call = |action| Command::Call(Call { caller: caller("owner", Role::User), request: None, action });
    let on =
        [Occasion::Begin, Occasion::End, Occasion::Fail, Occasion::Stall, Occasion::TimeLimit50].into_iter().collect();
    let notify = Notify { on, each_task: false, mail_user: "ada@example.org".into() };
    let whole = JobSpec { notify, time_limit: Some(Span::minutes(4)), ..spec(shape(1, None)) };
    let each = JobSpec { notify: Notify { each_task: true, ..whole.notify.clone() }, ..whole.clone() };
    let array = |spec| call(Action::Submit(Submit { array: "1-3".parse().ok(), ..submission(spec) }));
    let cancel = |job| ControlJob { job: JobId(job), action: JobAction::Cancel };

    let mut log = vec![(Time(1_000), vec![Command::Found(found()), Command::Register(tray("r1t01", "r1"))])];
    let node = state_after(&log).node(&name("r1t01")).unwrap().clone();
    let member = Member::new(&node, node.block.clone(), 0, node.inventory.total(), ChannelId(1));
    let attempt = AttemptId { job: JobId(1), number: 1 };
    let commands = [
        array(whole.clone()),
        array(whole),
        array(each),
        Command::Allocate(Allocate { attempt, members: Arc::new(vec![member]), spares: Arc::default() }),
        Command::Commit(Commit { attempt, master_port: 20_000, ports: Vec::new() }),
        Command::MarkStarted(MarkStarted { attempt }),
        Command::Remind(Remind { attempt, occasion: Occasion::TimeLimit50 }),
        Command::Flag(Flag { attempt, reason: Some("idle".into()) }),
        Command::Detain(Detain { jobs: vec![JobId(2)], reason: Arc::new("it broke its nodes".into()) }),
        call(Action::ControlJob(cancel(3))),
        call(Action::ControlArray(cancel(4))),
        call(Action::ControlArray(cancel(7))),
    ];
    log.extend((1..).zip(commands).map(|(minute, command)| (Time(0) + Span::minutes(minute), vec![command])));

    let state = state_after(&log);
    let waiting = &state.mailboxes().next().unwrap().waiting;
    assert_eq!(waiting.len(), 8);
    let mark = MarkNotified { user: "owner".into(), mailed: Some(waiting[2].number), posted: Some(waiting[0].number) };
    log.push((state.now(), vec![Command::MarkNotified(mark)]));
    log
}

#[test]
fn its_commands_and_its_state_are_stored_whole() {
    use rackem_store::codec::{Wire, decode_batch, encode_batch};
    let log = log();
    for (at, commands) in &log {
        assert_eq!(decode_batch(encode_batch(*at, commands)).unwrap(), (*at, commands.clone()));
    }
    for part in state_after(&log).parts() {
        let stored: rackem_proto::store::Part = part.to_wire();
        assert_eq!(Part::from_wire(stored).unwrap(), part);
    }
}
