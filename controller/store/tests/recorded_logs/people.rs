//! The log of a cluster whose manager is named by a Unix group, and is disabled and enabled again.

use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

use crate::Log;

pub fn log() -> Log {
    let by = |user: &str, role, action| Command::Call(Call { caller: caller(user, role), request: None, action });
    let disable = |user: &str, disabled| {
        by("operator", Role::Operator, Action::SetUserDisabled(SetUserDisabled { user: user.into(), disabled }))
    };
    let log_in = |user: &str| {
        let login =
            OidcLogin { hash: Digest::of(user.as_bytes()), lifetime: Span::minutes(60), subject: "1815".into() };
        by(user, Role::User, Action::OidcLogin(login))
    };
    let config = Config::parse(b"[budgets.a]\nmanagers = '@leads'\n[budgets.'a/x']").unwrap();
    let groups = vec![UnixGroup { name: "leads".into(), members: vec!["ada".into()] }];
    let shares = vec![NewShare { account: "a/x".into(), share: Share(Some(2_000)) }];
    let commands = [
        Command::Found(Found { config, ..found() }),
        Command::SetUnixGroups(SetUnixGroups { groups }),
        by("ada", Role::User, Action::SetShares(SetShares { shares })),
        by("ada", Role::User, submit(spec(shape(1, None)))),
        by("bo", Role::User, submit(spec(shape(1, None)))),
        disable("operator", true),
        disable("ada", true),
        disable("bo", true),
        disable("ada", false),
        log_in("ada"),
        log_in("bo"),
        log_in("root"),
    ];
    commands.into_iter().map(|command| (Time(1_000_000), vec![command])).collect()
}
