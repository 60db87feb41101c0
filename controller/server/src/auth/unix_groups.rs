//! Keeps the state's Unix groups in step with the directory.
//!
//! The login hosts have the users' accounts, so the leader asks them, and logs what has changed. A cluster with no
//! login host asks the leader's own. Trays are never asked, since a node speaks only for itself.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rackem_proto::node::{GroupQuestion, ReportGroupsRequest};
use rackem_state::command::SetUnixGroups;
use rackem_state::{Command, Host, HostKind, NodeName, Role, State};
use rackem_unix_groups::Directory;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};
use tonic::Status;

use super::group_findings;
use crate::controller::{Controller, refused};

/// A host is asked the same question again after this long.
const ROUND: Duration = Duration::from_secs(30);
/// What a host has found counts for this long, if it does not report again.
const REPORT_LIFETIME: Duration = Duration::from_secs(90);
/// How long a host waits for a question, and a caller for an answer. Both are within a host's own timeout.
const PATIENCE: Duration = Duration::from_secs(2);

/// Whose directory is read.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    LoginHost(NodeName),
    Leader,
}

impl Source {
    fn is_trusted(&self, state: &State) -> bool {
        match self {
            Source::LoginHost(name) => {
                let host = Host { kind: HostKind::Login, name: name.clone() };
                state.certificate(&host).is_none_or(|own| own.revoked_at.is_none())
            }
            Source::Leader => {
                !state.certificates().any(|one| one.host.kind == HostKind::Login && one.revoked_at.is_none())
            }
        }
    }
}

struct Reported {
    report: ReportGroupsRequest,
    at: Instant,
}

struct Answered {
    question: GroupQuestion,
    at: Instant,
}

#[derive(Default)]
pub struct Lookups {
    /// Wakes those who wait for a question.
    wanted: watch::Sender<()>,
    answered: watch::Sender<BTreeMap<Source, Answered>>,
    /// Locked until the members that follow from them are logged, so that an older list never replaces a newer.
    reports: Mutex<BTreeMap<Source, Reported>>,
}

/// `None` if there is no group to look up.
fn question(state: &State) -> Option<GroupQuestion> {
    let groups = state.config().unix_groups();
    if groups.is_empty() || !state.at_level(3) {
        return None;
    }
    let people = state.tokens().filter(|token| token.caller.role != Role::Joiner);
    let users = BTreeSet::from_iter(people.map(|token| token.caller.user.as_str()));
    Some(GroupQuestion {
        groups: groups.into_iter().map(String::from).collect(),
        users: users.into_iter().map(String::from).collect(),
    })
}

fn covers(answered: &GroupQuestion, wanted: &GroupQuestion) -> bool {
    let includes = |all: &[String], some: &[String]| some.iter().all(|name| all.binary_search(name).is_ok());
    includes(&answered.groups, &wanted.groups) && includes(&answered.users, &wanted.users)
}

fn due_question(controller: &Controller, source: &Source) -> Option<GroupQuestion> {
    controller.office().ok()?;
    let state = controller.state();
    let wanted = question(&state)?;
    if !source.is_trusted(&state) {
        return None;
    }
    let is_fresh = |last: &Answered| last.at.elapsed() < ROUND && covers(&last.question, &wanted);
    let is_answered = controller.group_lookups.answered.borrow().get(source).is_some_and(is_fresh);
    (!is_answered).then_some(wanted)
}

/// Waits a short while for something that this source should look up.
pub async fn await_question(controller: &Controller, source: &Source) -> Option<GroupQuestion> {
    let mut wanted = controller.group_lookups.wanted.subscribe();
    if let Some(question) = due_question(controller, source) {
        return Some(question);
    }
    tokio::select! {
        _ = timeout(PATIENCE, wanted.changed()) => due_question(controller, source),
        () = controller.stopping.cancelled() => None,
    }
}

/// Logs the groups whose members have changed.
pub async fn record(controller: &Controller, source: Source, report: ReportGroupsRequest) -> Result<(), Status> {
    let question = report.question.clone().unwrap_or_default();
    let mut reports = controller.group_lookups.reports.lock().await;
    let (office, state) = (controller.office()?, controller.state());
    reports.insert(source.clone(), Reported { report, at: Instant::now() });
    reports.retain(|source, one| one.at.elapsed() < REPORT_LIFETIME && source.is_trusted(&state));
    let current = Vec::from_iter(reports.values().map(|one| &one.report));
    let mut groups = group_findings::merge(&current, |name| {
        state.unix_group(name).map(|group| group.members.as_slice()).unwrap_or_default()
    });
    let named = state.config().unix_groups();
    groups.retain(|new| named.contains(new.name.as_str()) && state.unix_group(&new.name) != Some(new));
    if !groups.is_empty() {
        let changed = groups.len();
        let command = Command::SetUnixGroups(SetUnixGroups { groups });
        state.check_level(&command).map_err(refused)?;
        office.proposer.propose(&command).await?.map_err(refused)?;
        tracing::info!(?source, changed, "Unix groups changed");
    }
    let answered = Answered { question, at: Instant::now() };
    controller.group_lookups.answered.send_modify(|all| drop(all.insert(source, answered)));
    Ok(())
}

/// After a new token or configuration: waits a short while for its groups, so that the caller's next command finds them.
pub async fn catch_up(controller: &Controller) {
    let Some(wanted) = question(&controller.state()) else { return };
    let mut answered = controller.group_lookups.answered.subscribe();
    controller.group_lookups.wanted.send_replace(());
    let is_answered = |all: &BTreeMap<Source, Answered>| all.values().any(|one| covers(&one.question, &wanted));
    let _ = timeout(PATIENCE, answered.wait_for(is_answered)).await;
}

/// Answers from this host's directory, while it leads a cluster that has no login host.
pub async fn follow_own_directory(controller: Arc<Controller>) {
    let mut directory = Directory::default();
    while !controller.stopping.is_cancelled() {
        let Some(question) = await_question(&controller, &Source::Leader).await else { continue };
        let recorded = match directory.look_up(&question).await {
            Ok(report) => record(&controller, Source::Leader, report).await,
            Err(error) => Err(Status::internal(error.to_string())),
        };
        if let Err(status) = recorded {
            tracing::warn!("cannot update the Unix groups: {}", status.message());
            sleep(PATIENCE * 5).await;
        }
    }
}
