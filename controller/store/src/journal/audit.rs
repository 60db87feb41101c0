//! Describes each command that a person asked for. No secret, command line, environment or script is copied.

use rackem_proto::api::{AuditChange, AuditEntry, AuditOutcome};
use rackem_state::command::*;
use rackem_state::{
    Caller, ConfigChange, HostKind, Invitation, Job, JobId, JobSpec, NodeName, Observer, Refusal, Reply, Role, Span,
    State, Time, Token, booked_for, limits,
};
use rackem_text::{count, excerpt};
use rackem_topology::hostlist;

use super::Deed;
use super::events::{moved, outline};
use crate::codec::api::timestamp;

#[derive(Default)]
pub struct Auditor {
    pub entries: Vec<AuditEntry>,
    open: Option<(AuditEntry, Sequel)>,
}

/// What can be said only once the command has taken effect.
enum Sequel {
    Nothing,
    NewJob,
    NewBooking,
    /// Each with the state as it was.
    Config(Box<State>),
    Blocks(Box<State>),
}

impl Observer for Auditor {
    fn before(&mut self, state: &State, command: &Command) {
        let (caller, (entry, sequel)) = match command {
            // A retry is the same request, which has its entry already.
            Command::Call(Call { request: Some(key), .. }) if matches!(state.earlier_answer(key), Some(Ok(_))) => {
                return;
            }
            Command::Call(call) => (&call.caller, describe(state, &call.caller, &call.action)),
            Command::Found(found) if state.cluster().is_none() => {
                let target = format!("cluster {}", found.cluster.id);
                (&found.operator.caller, (entry(Deed::Found, target, token(&found.operator)), Sequel::Nothing))
            }
            // The rest are the leader's own.
            _ => return,
        };
        self.open = Some((AuditEntry { user: caller.user.clone(), role: role(caller).into(), ..entry }, sequel));
    }

    fn after(&mut self, state: &State, result: &Result<Reply, Refusal>) {
        let Some((mut entry, sequel)) = self.open.take() else { return };
        match (result, sequel) {
            (Err(refusal), _) => {
                entry.set_outcome(AuditOutcome::Refused);
                entry.refusal = Some(excerpt(&refusal.message, limits::TEXT_BYTES));
            }
            (Ok(_), Sequel::Nothing) => {}
            (Ok(reply), Sequel::NewJob) => entry = on_job(entry, state, reply.job.unwrap_or_default(), true),
            (Ok(reply), Sequel::NewBooking) => entry.target = format!("reservation {}", reply.booking.unwrap_or(0)),
            (Ok(_), Sequel::Config(earlier)) => {
                let changes = earlier.config().changes_to(state.config()).into_iter();
                entry.changes = changes.map(|ConfigChange { key, old, new }| AuditChange { key, old, new }).collect();
                entry.detail = count(entry.changes.len(), "change");
            }
            (Ok(_), Sequel::Blocks(earlier)) => {
                let nodes = moved(&earlier, state);
                entry.detail += &format!("; {} changed block", count(nodes.len(), "node"));
                entry.nodes = hostlist::compress(&nodes);
            }
        }
        self.entries.push(entry);
    }
}

fn role(caller: &Caller) -> &'static str {
    match caller.role {
        Role::User => "user",
        Role::Operator => "operator",
        Role::Joiner => "joiner",
    }
}

fn entry(deed: Deed, target: impl Into<String>, detail: impl Into<String>) -> AuditEntry {
    let (action, outcome) = (deed.word().into(), AuditOutcome::Done.into());
    AuditEntry { action, target: target.into(), detail: detail.into(), outcome, ..AuditEntry::default() }
}

/// It has no catch-all arm, so that an action cannot be added without its entry.
fn describe(state: &State, caller: &Caller, action: &Action) -> (AuditEntry, Sequel) {
    let earlier = || Box::new(state.clone());
    let plain = |entry| (entry, Sequel::Nothing);
    match action {
        Action::Submit(submit) => {
            let entry = entry(Deed::Submit, "", request(&submit.spec));
            (AuditEntry { owner: Some(caller.user.clone()), ..entry }, Sequel::NewJob)
        }
        Action::ControlJob(control) => plain(control_job(state, control, false)),
        Action::ControlArray(control) => plain(control_job(state, control, true)),
        Action::Update(update) => {
            let changes = updated(update, state.job(update.job).map(|job| state.in_full(job)).as_deref());
            let entry = AuditEntry { changes, ..entry(Deed::Update, "", "") };
            plain(on_job(entry, state, update.job, update.whole_array))
        }
        Action::ControlNodes(control) => plain(control_nodes(control)),
        Action::CheckNodes(CheckNodes { nodes }) => {
            let nodes = hostlist::compress(nodes);
            let entry = entry(Deed::CheckNodes, excerpt(&nodes, limits::NAME_BYTES), "");
            plain(AuditEntry { nodes, ..entry })
        }
        Action::Configure(_) => (entry(Deed::Configure, "configuration", ""), Sequel::Config(earlier())),
        Action::SetShares(set) => {
            let accounts = Vec::from_iter(set.shares.iter().map(|one| one.account.as_str())).join(",");
            (entry(Deed::SetShares, excerpt(&accounts, limits::NAME_BYTES), ""), Sequel::Config(earlier()))
        }
        Action::ApplyTopologies(topologies) => {
            let entry = match topologies.list.is_empty() {
                true => entry(Deed::ResetTopology, "topology", "it follows discovery"),
                false => entry(Deed::ApplyTopology, "topology", outline(topologies)),
            };
            (entry, Sequel::Blocks(earlier()))
        }
        Action::Book(Book { nodes, start, duration, account, users, reason, .. }) => {
            let start = start.unwrap_or(state.now());
            (
                booking(Deed::Book, nodes, (start, *duration), &booked_for(account.as_deref(), users), reason),
                Sequel::NewBooking,
            )
        }
        Action::Unbook(Unbook { id }) => {
            let known = state.bookings().find(|one| one.id == *id).map(|one| {
                booking(
                    Deed::Unbook,
                    &one.nodes,
                    (one.start, one.end.since(one.start)),
                    &booked_for(one.account.as_deref(), &one.users),
                    &one.reason,
                )
            });
            plain(AuditEntry { target: format!("reservation {id}"), ..known.unwrap_or(entry(Deed::Unbook, "", "")) })
        }
        Action::CreateToken(create) => {
            let life = create.lifetime.map(|span| format!(", lasting {span}")).unwrap_or_default();
            let invited = create.invitation.as_ref().map(invitation);
            let target = format!("token {}", Token::id_of(&create.hash));
            plain(entry(Deed::CreateToken, target, holder(&create.caller) + &life + &invited.unwrap_or_default()))
        }
        Action::RevokeToken(RevokeToken { hash }) => {
            let detail = state.token(hash).map(|token| holder(&token.caller)).unwrap_or_default();
            plain(entry(Deed::RevokeToken, format!("token {}", Token::id_of(hash)), detail))
        }
        Action::BindToken(BindToken { hash, joiner }) => {
            let detail = format!("{} controller {}", if joiner.id.is_some() { "used by" } else { "for" }, joiner.name);
            plain(entry(Deed::BindToken, format!("token {}", Token::id_of(hash)), detail))
        }
        Action::RevokeTokens(RevokeTokens { user }) => {
            plain(entry(Deed::RevokeToken, format!("tokens of {}", excerpt(user, limits::NAME_BYTES)), ""))
        }
        Action::SetUserDisabled(SetUserDisabled { user, disabled }) => {
            let deed = if *disabled { Deed::DisableUser } else { Deed::EnableUser };
            plain(entry(deed, format!("user {}", excerpt(user, limits::NAME_BYTES)), ""))
        }
        Action::RotateCa(RotateCa { wait }) => {
            plain(entry(Deed::RotateCa, "cluster".to_owned(), format!("waiting up to {wait} for hosts")))
        }
        Action::Vouch(Vouch { host, hash, lifetime, .. }) => {
            plain(entry(Deed::Login, format!("token {}", Token::id_of(hash)), format!("on {host}, lasting {lifetime}")))
        }
        Action::OidcLogin(OidcLogin { hash, lifetime, subject }) => {
            let detail = format!("through OpenID Connect as {subject:?}, lasting {lifetime}");
            plain(entry(Deed::Login, format!("token {}", Token::id_of(hash)), detail))
        }
        Action::Enrol(Enrol { token, host, key, .. }) => {
            let entry =
                entry(Deed::Enrol, host.to_string(), format!("key {key:.16}, by token {}", Token::id_of(token)));
            plain(AuditEntry { nodes: host.name.to_string(), ..entry })
        }
        Action::RevokeCertificates(RevokeCertificates { hosts }) => {
            let nodes = hostlist::compress(hosts.iter().map(|host| &host.name));
            let entry = entry(Deed::RevokeCertificates, excerpt(&nodes, limits::NAME_BYTES), "");
            plain(AuditEntry { nodes, ..entry })
        }
        Action::Note(Note { action, target, job, detail, done }) => {
            let outcome = if *done { AuditOutcome::Done } else { AuditOutcome::Begun }.into();
            let (action, target, detail) = (action.clone(), target.clone(), detail.clone());
            let entry = AuditEntry { action, target, detail, outcome, ..AuditEntry::default() };
            plain(job.iter().fold(entry, |entry, id| on_job(entry, state, *id, false)))
        }
    }
}

/// Only what listings show to everyone.
pub(super) fn request(spec: &JobSpec) -> String {
    let size = count(spec.shape.nodes, "node");
    match &spec.account {
        Some(account) => format!("{}: {size}, account {account}", spec.name),
        None => format!("{}: {size}", spec.name),
    }
}

fn on_job(entry: AuditEntry, state: &State, id: JobId, whole_array: bool) -> AuditEntry {
    // An array's first task may have left the state before the others.
    let of_array = whole_array.then(|| state.tasks(id).next()).flatten();
    let job = of_array.or_else(|| state.job(id));
    let task = job.and_then(|job| job.task.as_deref());
    AuditEntry {
        target: match (of_array, job) {
            (Some(_), _) => format!("array {id}"),
            (None, Some(job)) => format!("job {}", job.label()),
            (None, None) => format!("job {id}"),
        },
        job_id: Some(id.0),
        tasks: of_array.and(task).map(|task| task.count),
        array_id: task.map(|task| task.array.0),
        owner: job.map(|job| job.user.clone()),
        ..entry
    }
}

fn control_job(state: &State, control: &ControlJob, whole_array: bool) -> AuditEntry {
    let deed = match control.action {
        JobAction::Cancel => Deed::Cancel,
        JobAction::Hold => Deed::Hold,
        JobAction::Release => Deed::Release,
        JobAction::Requeue | JobAction::RequeueHeld => Deed::Requeue,
    };
    let name = state.job(control.job).map(|job| job.spec.name.clone()).unwrap_or_default();
    on_job(entry(deed, "", name), state, control.job, whole_array)
}

/// The old values are the named job's, which for an array is its first task.
fn updated(update: &Update, job: Option<&Job>) -> Vec<AuditChange> {
    fn text(value: &Option<impl ToString>) -> Option<String> {
        value.as_ref().map(ToString::to_string)
    }
    let time = |time: &Option<Time>| text(&time.map(timestamp));
    let Update {
        job: _,
        whole_array: _,
        name,
        comment,
        priority,
        time_limit,
        min_runtime,
        partition,
        account,
        nodelist,
        exclude,
        dependency,
        begin,
        throttle,
    } = update;
    let mut changes = Vec::new();
    let mut add = |key: &str, new: Option<String>, old: &dyn Fn(&Job) -> Option<String>| {
        let kept = |value: Option<String>| Some(excerpt(&value?, limits::TEXT_BYTES)).filter(|text| !text.is_empty());
        if new.is_some() {
            changes.push(AuditChange { key: key.into(), old: kept(job.and_then(old)), new: kept(new) });
        }
    };
    add("name", text(name), &|job| Some(job.spec.name.clone()));
    add("comment", text(comment), &|job| Some(job.spec.comment.clone()));
    add("priority", text(priority), &|job| Some(job.spec.priority.to_string()));
    let limit = time_limit.map(|span| if span == Span::ZERO { String::new() } else { span.to_string() });
    add("time_limit", limit, &|job| text(&job.spec.time_limit));
    add("min_runtime", text(min_runtime), &|job| text(&job.spec.min_runtime));
    add("partition", text(partition), &|job| text(&job.spec.shape.partition));
    add("account", text(account), &|job| text(&job.spec.account));
    add("nodelist", nodelist.as_ref().map(hostlist::compress), &|job| {
        Some(hostlist::compress(&job.spec.shape.nodelist))
    });
    add("exclude", exclude.as_ref().map(hostlist::compress), &|job| Some(hostlist::compress(&job.spec.shape.exclude)));
    let dependency = dependency.as_ref().map(|new| text(&new.dependency).unwrap_or_default());
    add("dependency", dependency, &|job| text(&job.dependency));
    add("begin", time(begin), &|job| time(&job.spec.begin));
    let most = throttle.map(|most| if most == 0 { String::new() } else { most.to_string() });
    add("throttle", most, &|job| text(&job.task.as_ref()?.throttle));
    changes
}

fn control_nodes(ControlNodes { nodes, action, reason }: &ControlNodes) -> AuditEntry {
    let reason = excerpt(reason, limits::TEXT_BYTES);
    let (deed, detail) = match action {
        NodeAction::Drain => (Deed::Drain, reason),
        NodeAction::DrainNow => (Deed::Drain, because("now, stopping jobs".into(), &reason)),
        NodeAction::Resume => (Deed::Resume, String::new()),
        NodeAction::Reboot => (Deed::Reboot, reason),
        NodeAction::RebootAndResume => (Deed::Reboot, because("and then resume".into(), &reason)),
        NodeAction::ConfirmDead => (Deed::ConfirmDead, String::new()),
        NodeAction::Remove => (Deed::RemoveNode, reason),
    };
    let nodes = hostlist::compress(nodes);
    let entry = entry(deed, excerpt(&nodes, limits::NAME_BYTES), detail);
    AuditEntry { nodes, ..entry }
}

fn because(what: String, reason: &str) -> String {
    if reason.is_empty() { what } else { format!("{what}: {}", excerpt(reason, limits::TEXT_BYTES)) }
}

/// What a reservation is, in words. `nodes` is a hostlist.
pub(super) fn terms(nodes: &str, (start, length): (Time, Span), whom: &str, reason: &str) -> String {
    let nodes = excerpt(nodes, limits::NAME_BYTES);
    let (start, whom) = (timestamp(Time(start.0 - start.0 % 1_000)), excerpt(whom, limits::NAME_BYTES));
    because(format!("{nodes} for {whom}, {length} from {start}"), reason)
}

fn booking(deed: Deed, nodes: &[NodeName], when: (Time, Span), whom: &str, reason: &str) -> AuditEntry {
    let nodes = hostlist::compress(nodes);
    let entry = entry(deed, "", terms(&nodes, when, whom, reason));
    AuditEntry { nodes, ..entry }
}

fn holder(caller: &Caller) -> String {
    format!("for {}, as {}", excerpt(&caller.user, limits::NAME_BYTES), role(caller))
}

fn invitation(Invitation { kind, names, replace }: &Invitation) -> String {
    let kind = if *kind == HostKind::Node { "nodes" } else { "login hosts" };
    let names = excerpt(names.as_deref().unwrap_or("of any name"), limits::NAME_BYTES);
    format!(", to {} {kind} {names}", if *replace { "enrol or replace" } else { "enrol" })
}

fn token(create: &CreateToken) -> String {
    format!("with token {} {}", Token::id_of(&create.hash), holder(&create.caller))
}
