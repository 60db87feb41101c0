//! The log of a cluster whose trays join drained, are booked for a user, run a burn-in, and are removed.

use std::sync::Arc;

use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

use crate::{Log, state_after};

pub fn log() -> Log {
    let call = |action| Command::Call(Call { caller: caller("operator", Role::Operator), request: None, action });
    let book = Book {
        nodes: vec![name("r1t01"), name("r1t02")],
        start: None,
        duration: Span::days(1),
        account: None,
        reason: String::new(),
        name: None,
        users: vec!["ada".into()],
    };
    let burn_in = JobSpec { burn_in: true, ..spec(Shape { nodelist: vec![name("r1t01")], ..shape(1, None) }) };
    let start = vec![
        Command::Found(found()),
        call(Action::Configure(Config::parse(b"[health]\njoin_drained = true").unwrap())),
        Command::Register(tray("r1t01", "r1")),
        Command::Register(tray("r1t02", "r1")),
        call(Action::Book(book)),
        call(submit(burn_in)),
    ];
    let mut log = vec![(Time(1_000_000), start)];
    let state = state_after(&log);
    let host = state.node(&name("r1t01")).unwrap();
    let resources = host.free().take(&shape(1, None).ask.on(&host.inventory.total())).unwrap();
    let members = Arc::new(vec![Member::new(host, host.block.clone(), 0, resources, ChannelId(1))]);
    let attempt = AttemptId { job: state.last_job(), number: 1 };
    let remove = |node: &str| {
        let nodes = vec![name(node)];
        call(Action::ControlNodes(ControlNodes { nodes, action: NodeAction::Remove, reason: String::new() }))
    };
    let commands = [
        Command::Allocate(Allocate { attempt, members, spares: Arc::default() }),
        remove("r1t01"),
        remove("r1t02"),
        Command::Register(tray("r1t02", "r1")),
    ];
    log.extend((2..).zip(commands).map(|(place, command)| (Time(place * 1_000_000), vec![command])));
    log
}

#[test]
fn the_log_removes_only_the_tray_that_has_no_burn_in() {
    let state = state_after(&log());
    assert_eq!(Vec::from_iter(state.nodes().map(|node| (node.name.as_str(), node.holds.len()))), [("r1t01", 1)]);
}
