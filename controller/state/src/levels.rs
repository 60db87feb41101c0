//! Feature levels: which commands every controller of a cluster is known to understand.
//!
//! protobuf drops unknown fields, so an older replica would apply a newer command wrongly and in
//! silence. The leader therefore logs nothing above the cluster's level, and raises that only once
//! every member supports more.

use crate::command::{Action, JobAction, NodeAction, Release, Stop, Submit};
use crate::{Command, Config, Refusal, RefusalKind, State};

/// The highest level that this release knows.
pub const FEATURE_LEVEL: u32 = 3;
/// The lowest that a cluster can run at. A stored log of level 1 replays, and the first leader raises its level.
pub const LOWEST_FEATURE_LEVEL: u32 = 2;

impl Submit {
    /// What in it came with level 3.
    fn novelty(&self) -> Option<&'static str> {
        let (spec, shape) = (&self.spec, &self.spec.shape);
        let parts = [
            (shape.constraint.is_some(), "--constraint"),
            (shape.gpu_type.is_some(), "--gpu-type"),
            (shape.ask.all_cpus || shape.ask.all_memory, "all of a node's CPUs or memory"),
            (spec.reservation.is_some(), "--reservation"),
            (spec.notify != crate::Notify::default(), "--notify"),
            (spec.kill_on_invalid_dep, "--kill-on-invalid-dep"),
            (spec.check_first, "--check-first"),
            (spec.burn_in, "--burn-in"),
            (spec.first_step.container.as_ref().is_some_and(|one| !one.save.is_empty()), "--container-save"),
            (!spec.roles.is_empty(), "a job with roles"),
            (shape.most.is_some(), "a range of sizes"),
            (spec.has_slices(), "--restart"),
            (!spec.retry.on_exit.is_empty() || !spec.retry.never_on_exit.is_empty(), "a list of exit statuses"),
            (!self.task_dependencies.is_empty(), "aftercorr"),
        ];
        parts.into_iter().find_map(|(is_there, what)| is_there.then_some(what))
    }
}

impl Command {
    /// What in it is newer than the lowest level, and that thing's level.
    fn novelty(&self) -> Option<(&'static str, u32)> {
        let of_config = |config: &Config| {
            if !config.group_checks.is_empty() {
                return Some(("a group check", 3));
            }
            if config.limits_jobs() {
                return Some(("a limit on jobs", 3));
            }
            if config.health.join_drained {
                return Some(("join_drained", 3));
            }
            let renames = config.budgets.iter().any(|one| one.renamed_from.is_some()).then_some(("renamed_from", 3));
            renames.or(config.partitions.iter().any(|one| one.whole_nodes).then_some(("whole_nodes", 3)))
        };
        match self {
            Command::Found(found) => of_config(&found.config),
            Command::Call(call) => match &call.action {
                Action::Submit(submit) => submit.novelty().map(|what| (what, 3)),
                Action::CheckNodes(_) => Some(("a group check", 3)),
                Action::ControlNodes(control) if control.action == NodeAction::Remove => Some(("removing a node", 3)),
                Action::Book(book) if !book.users.is_empty() => Some(("a reservation for users", 3)),
                Action::Book(book) if book.name.is_some() => Some(("a reservation's name", 3)),
                Action::ControlJob(control) | Action::ControlArray(control)
                    if control.action == JobAction::RequeueHeld =>
                {
                    Some(("requeuehold of a finished job", 3))
                }
                Action::Configure(config) => of_config(config),
                Action::OidcLogin(_) => Some(("a login through OpenID Connect", 3)),
                Action::BindToken(_) => Some(("a join token for one controller", 3)),
                Action::RotateCa(_) => Some(("rotating the CA", 3)),
                Action::SetUserDisabled(_) => Some(("disabling a user", 3)),
                Action::ControlJob(_)
                | Action::ControlArray(_)
                | Action::ControlNodes(_)
                | Action::Update(_)
                | Action::Note(_)
                | Action::SetShares(_)
                | Action::CreateToken(_)
                | Action::RevokeToken(_)
                | Action::RevokeTokens(_)
                | Action::Enrol(_)
                | Action::RevokeCertificates(_)
                | Action::Vouch(_)
                | Action::ApplyTopologies(_)
                | Action::Book(_)
                | Action::Unbook(_) => None,
            },
            Command::Adopt(adopt) if adopt.attempts.iter().any(|one| one.frozen) => Some(("a permit", 3)),
            Command::SetLiveness(set) if !set.last_lines.is_empty() => Some(("a node's last lines", 3)),
            Command::Release(release) if release.steps.is_some() => Some(("a record of steps", 3)),
            Command::RecordUsage(_) => Some(("a record of usage", 3)),
            Command::ProposeCa(_) | Command::AdvanceRotation(_) | Command::ConfirmCa(_) => Some(("rotating the CA", 3)),
            Command::Stop(Stop { failure: Some(failure), .. })
            | Command::Release(Release { failure: Some(failure), .. })
                if failure.out_of_memory =>
            {
                Some(("a failure's kind", 3))
            }
            Command::Appoint(_) | Command::Retire(_) | Command::Exempt(_) | Command::Fence(_) => Some(("a witness", 3)),
            Command::Divert(_)
            | Command::BackOff(_)
            | Command::Acquit(_)
            | Command::Detain(_)
            | Command::Excuse(_)
            | Command::Recheck(_) => Some(("a verdict", 3)),
            Command::Investigate(_) | Command::Pursue(_) | Command::EndTest(_) => Some(("a group check", 3)),
            Command::Register(node) if !node.inventory.features.is_empty() => Some(("a node's feature", 3)),
            Command::Register(node) if node.inventory.gpu_type.is_some() => Some(("a GPU type", 3)),
            Command::Register(node) if node.inventory.cut_off.is_some() => Some(("a node that is cut off", 3)),
            Command::Register(node) if node.inventory.imex.is_some() => Some(("a node's IMEX address", 3)),
            Command::SetRestartRules(_) => Some(("changing the numbers for refunds and back-offs", 3)),
            Command::Remind(_) | Command::MarkNotified(_) => Some(("a notification", 3)),
            Command::RecordTraining(_) => Some(("a job's progress", 3)),
            Command::SetUnixGroups(_) => Some(("a Unix group", 3)),
            Command::Reorder(_) => Some(("a user's own priority", 3)),
            Command::ChangeSlice(_) | Command::ResizeGang(_) | Command::AddSpares(_) | Command::EndGrowth(_) => {
                Some(("changing a running gang", 3))
            }
            // Each is named, so that a new command cannot be left without its level.
            Command::RaiseLevel(_)
            | Command::Lead(_)
            | Command::Restore(_)
            | Command::Adopt(_)
            | Command::Dismiss(_)
            | Command::Register(_)
            | Command::Recertify(_)
            | Command::SetLiveness(_)
            | Command::EndBackoff(_)
            | Command::Diagnose(_)
            | Command::SetPhase(_)
            | Command::Archive(_)
            | Command::Redraw(_)
            | Command::Reserve(_)
            | Command::Preempt(_)
            | Command::Allocate(_)
            | Command::Commit(_)
            | Command::MarkStarted(_)
            | Command::Flag(_)
            | Command::Stop(_)
            | Command::Release(_)
            | Command::Settle(_)
            | Command::Keep(_)
            | Command::Wake(_) => None,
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
