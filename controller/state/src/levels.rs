//! Feature levels: which commands every controller of a cluster is known to understand.
//!
//! protobuf drops unknown fields, so an older replica would apply a newer command wrongly and in
//! silence. The leader therefore logs nothing above the cluster's level, and raises that only once
//! every member supports more.

use crate::command::{Action, NodeAction, Register};
use crate::{Command, Config, Failure, Health, Outcome, Refusal, RefusalKind, Retry, Role, Span, State};

/// The highest level that this release knows.
pub const FEATURE_LEVEL: u32 = 3;

impl Command {
    /// What in it is newer than level 1, and that thing's level.
    fn novelty(&self) -> Option<(&'static str, u32)> {
        let first = |things: &[(bool, &'static str)]| things.iter().find(|(used, _)| *used).map(|(_, what)| (*what, 2));
        let of_config = |Config { policy, budgets, health, access, limits, users, .. }: &Config| {
            if budgets.iter().any(|one| one.renamed_from.is_some()) {
                return Some(("renamed_from", 3));
            }
            first(&[
                (policy.fence_after != Span::ZERO, "fence_after"),
                (!budgets.is_empty(), "a budget"),
                (policy.window.is_some(), "window"),
                (policy.max_min_runtime.is_some(), "max_min_runtime"),
                (policy.max_warning.is_some(), "max_warning"),
                (policy.debug_nodes.is_some(), "debug_nodes"),
                (*health != Health::default(), "[health]"),
                (*access != Default::default(), "[access]"),
                (*limits != Default::default() || !users.is_empty(), "a limit on users"),
            ])
        };
        let has_lines = |failure: &Option<Failure>| failure.as_ref().is_some_and(|one| !one.last_lines.is_empty());
        match self {
            Command::Found(found) => of_config(&found.config),
            Command::Call(call) => match &call.action {
                Action::Submit(submit) if submit.spec.shape.constraint.is_some() => Some(("--constraint", 3)),
                Action::Submit(submit) if submit.spec.shape.gpu_type.is_some() => Some(("--gpu-type", 3)),
                Action::Submit(submit) => first(&[
                    (submit.spec.fence_after.is_some(), "--fence-after"),
                    (submit.spec.min_runtime.is_some(), "--min-runtime"),
                    (submit.spec.warning.is_some(), "--signal"),
                    (submit.spec.shape.spares > 0, "--spares"),
                    (submit.spec.retry != Retry::default(), "--requeue-on"),
                    (submit.spec.start_timeout.is_some(), "--start-timeout"),
                    (submit.spec.stall_timeout.is_some(), "--stall-timeout"),
                    (submit.array.is_some(), "--array"),
                    (submit.dependency != Default::default(), "--dependency"),
                    (submit.spec.begin.is_some(), "--begin"),
                    (!submit.spec.comment.is_empty(), "--comment"),
                ])
                .or(submit.spec.first_step.novelty().map(|what| (what, 2))),
                Action::ControlArray(_) => Some(("--array", 2)),
                Action::Update(_) => Some(("an update", 2)),
                Action::Note(_) => Some(("the audit trail", 2)),
                Action::SetShares(_) => Some(("a budget", 2)),
                Action::Configure(config) => of_config(config),
                Action::CreateToken(create) => first(&[
                    (create.caller.role == Role::Joiner && create.lifetime.is_some(), "a join token"),
                    (create.lifetime.is_some() || create.invitation.is_some(), "a token that expires"),
                ]),
                Action::RevokeToken(_) => first(&[(!call.caller.is_operator(), "logging out")]),
                Action::RevokeTokens(_) => Some(("revoking a user's tokens", 2)),
                Action::Enrol(_) | Action::RevokeCertificates(_) | Action::Vouch(_) => Some(("enrolment", 2)),
                Action::ControlNodes(control) => {
                    first(&[(matches!(control.action, NodeAction::Reboot | NodeAction::RebootAndResume), "a reboot")])
                }
                Action::BindToken(_) => Some(("a join token for one controller", 3)),
                Action::ControlJob(_) | Action::ApplyTopologies(_) | Action::Book(_) | Action::Unbook(_) => None,
            },
            Command::Adopt(adopt) if adopt.attempts.iter().any(|one| one.frozen) => Some(("a permit", 3)),
            Command::Restore(_) | Command::Adopt(_) | Command::Dismiss(_) => Some(("a restore", 2)),
            Command::Reserve(_) | Command::Preempt(_) => Some(("a preemption", 2)),
            Command::Diagnose(_) | Command::SetPhase(_) => Some(("a repair", 2)),
            Command::Keep(_) | Command::Wake(_) => Some(("a restart", 2)),
            Command::Recertify(_) => Some(("enrolment", 2)),
            Command::Flag(_) => Some(("a stall", 2)),
            Command::Lead(_) => Some(("an event", 2)),
            Command::Appoint(_) | Command::Retire(_) | Command::Exempt(_) | Command::Fence(_) => Some(("a witness", 3)),
            Command::Divert(_)
            | Command::BackOff(_)
            | Command::Acquit(_)
            | Command::Detain(_)
            | Command::Excuse(_)
            | Command::Recheck(_) => Some(("a verdict", 3)),
            Command::Archive(_) | Command::Redraw(_) => Some(("discovery", 2)),
            Command::Register(node) if !node.inventory.features.is_empty() => Some(("a node's feature", 3)),
            Command::Register(node) if node.inventory.gpu_type.is_some() => Some(("a GPU type", 3)),
            Command::Register(Register { inventory, .. }) => {
                first(&[(inventory.instance.is_some() || inventory.region.is_some(), "an instance id")])
            }
            Command::Stop(stop) => {
                first(&[(stop.outcome == Outcome::Stalled, "a stall"), (has_lines(&stop.failure), "output")])
            }
            Command::Release(release) => first(&[(has_lines(&release.failure), "output")]),
            Command::SetRestartRules(_) => Some(("changing the numbers for refunds and back-offs", 3)),
            Command::Reorder(_) => Some(("a user's own priority", 3)),
            Command::RaiseLevel(_)
            | Command::SetLiveness(_)
            | Command::EndBackoff(_)
            | Command::Allocate(_)
            | Command::Commit(_)
            | Command::MarkStarted(_)
            | Command::Settle(_) => None,
        }
    }
}

impl State {
    /// 0 until the cluster has been founded.
    pub fn feature_level(&self) -> u32 {
        self.cluster().map_or(0, |cluster| cluster.feature_level)
    }

    /// Whether the rules of `level` are in force. A log of a lower level must replay as it always did.
    pub fn at_level(&self, level: u32) -> bool {
        self.feature_level() >= level
    }

    /// Whether it repairs nodes, keeps gangs and flags stalls.
    pub fn handles_faults(&self) -> bool {
        self.feature_level() >= 2
    }

    /// Whether it records hosts' keys, and limits what a user holds.
    pub fn guards_access(&self) -> bool {
        self.feature_level() >= 2
    }

    /// Whether its controllers keep the audit trail and the events.
    pub fn keeps_journal(&self) -> bool {
        self.feature_level() >= 2
    }

    /// Refuses a command that some member may not understand. The leader must ask before it logs one.
    pub fn check_level(&self, command: &Command) -> Result<(), Refusal> {
        let level =
            if let Command::Found(found) = command { found.cluster.feature_level } else { self.feature_level() };
        match command.novelty().filter(|(_, needed)| *needed > level) {
            Some((what, needed)) => Err(RefusalKind::Conflict.because(format!(
                "{what} needs feature level {needed}, and the cluster is at {level} until every controller and node supports more"
            ))),
            None => Ok(()),
        }
    }
}
