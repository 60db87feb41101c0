//! The log of a cluster whose CA is rotated, by a second leader after the first has lost the new key.

use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

use crate::Log;

pub fn log() -> Log {
    let by_operator =
        |action| Command::Call(Call { caller: caller("operator", Role::Operator), request: None, action });
    let joiner = CreateToken {
        hash: Digest::of(b"join"),
        caller: caller("controller", Role::Joiner),
        lifetime: Some(Span::minutes(60)),
        invitation: None,
    };
    let host = Host { kind: HostKind::Node, name: name("r1t01") };
    let propose = |generation: u32| {
        Command::ProposeCa(ProposeCa { generation, fingerprint: Digest::of(&generation.to_be_bytes()) })
    };
    let advance = |generation, phase| Command::AdvanceRotation(AdvanceRotation { from: CaStage { generation, phase } });
    let commands = [
        Command::Found(found()),
        Command::Recertify(Recertify { host: host.clone(), key: Digest::of(b"key"), expires_at: Time(2_000_000) }),
        by_operator(Action::CreateToken(joiner)),
        by_operator(Action::RotateCa(RotateCa { wait: Span::minutes(5) })),
        propose(2),
        propose(3),
        advance(2, RotationPhase::Sharing),
        advance(3, RotationPhase::Sharing),
        advance(3, RotationPhase::Switching),
        Command::ConfirmCa(ConfirmCa { host, generation: 3 }),
        advance(3, RotationPhase::Renewing),
        advance(3, RotationPhase::Retiring),
    ];
    commands.into_iter().map(|command| (Time(1_000_000), vec![command])).collect()
}
