//! What a job asks for, and the checks that need no knowledge of the cluster.

use rackem_text::Span;
use serde::Serialize;

use crate::{Config, Kind, NodeName, Recovery, Resize, Retry, RoleSpec, Shape, Step, Time, limits};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct JobSpec {
    pub name: String,
    /// A path such as `nlp/pretrain`.
    pub account: Option<String>,
    pub shape: Shape,
    /// If its roles have commands of their own, this has none.
    pub first_step: Step,
    /// Per attempt, from the commit of its start.
    pub time_limit: Option<Span>,
    /// The cluster's grace is the default and the cap.
    pub grace: Option<Span>,
    pub priority: i32,
    /// Whether its code may start a second time.
    pub requeue: bool,
    /// A node stops its tasks once it has not heard from a leader for this long.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub fence_after: Option<Span>,
    /// The lease that it asks for. `None` is its time limit.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub min_runtime: Option<Span>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub warning: Option<Warning>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub retry: Retry,
    /// This and the next are `None` for the cluster's.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub start_timeout: Option<Span>,
    /// Zero is none.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub stall_timeout: Option<Span>,
    /// It joins the queue no sooner.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub begin: Option<Time>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub comment: String,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub notify: crate::Notify,
    /// The [`crate::Booking::label`] of the one that it is kept to.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub reservation: Option<String>,
    /// It is cancelled once its dependency can never be met.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub kill_on_invalid_dep: bool,
    /// Each attempt waits for the group checks on its nodes.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub check_first: bool,
    /// An operator's job for nodes that are drained or booked.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub burn_in: bool,
    /// One for each of the shape's. Empty for an ordinary job.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub roles: Vec<RoleSpec>,
    /// Of a job with no `roles`.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub recovery: Recovery,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub resize: Option<Resize>,
}

/// A signal to every task, this long before a time limit or a preemption stops it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Warning {
    /// Linux's number.
    pub signal: u32,
    pub lead: Span,
    /// To the batch script, in place of its steps' tasks.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub script: bool,
}

pub(crate) fn within(what: &str, bytes: usize, limit: usize) -> Result<(), String> {
    if bytes > limit { Err(format!("{what} has {bytes} bytes, and the limit is {limit}")) } else { Ok(()) }
}

pub(crate) fn in_range(flag: &str, value: u32, limit: u32) -> Result<(), String> {
    if (1..=limit).contains(&value) { Ok(()) } else { Err(format!("{flag} is {value}; it must be from 1 to {limit}")) }
}

pub(crate) fn check_account(path: &str) -> Result<(), String> {
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "._-".contains(c));
    match path.len() <= limits::NAME_BYTES && path.split('/').all(is_name) {
        true => Ok(()),
        false => Err(format!(
            "an account is a path such as nlp/pretrain, of letters, digits and ._-, up to {} bytes",
            limits::NAME_BYTES
        )),
    }
}

/// Whether `account` is `tree` or lies below it.
pub fn is_within_account(account: &str, tree: &str) -> bool {
    account.strip_prefix(tree).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

fn text_bytes(shape: &Shape, step: Option<&Step>) -> u64 {
    let names = shape.nodelist.iter().chain(&shape.exclude).map(NodeName::as_str);
    let constraint = shape.constraint.as_ref().map(ToString::to_string);
    let wishes = constraint.as_deref().into_iter().chain(shape.gpu_type.as_deref());
    step.into_iter().flat_map(Step::texts).chain(names).chain(wishes).map(|text| text.len() as u64 + 32).sum()
}

impl JobSpec {
    /// Roughly the memory that its parts of no fixed size take.
    pub(crate) fn bytes(&self) -> u64 {
        let of_roles = self.roles.iter().zip(self.shape.all_roles());
        let of_roles = of_roles.map(|(role, shape)| limits::ROLE_BYTES + text_bytes(shape, role.step.as_ref()));
        let notes = self.comment.len() + self.notify.mail_user.len();
        text_bytes(&self.shape, Some(&self.first_step)) + notes as u64 + of_roles.sum::<u64>()
    }

    /// How long an attempt that began now could not be preempted. `None`, with no budgets, is all of it.
    pub fn lease(&self, config: &Config) -> Option<Span> {
        if config.budgets.is_empty() {
            return None;
        }
        let asked = self.min_runtime.into_iter().chain(self.time_limit).fold(Span(u64::MAX), Span::min);
        // A budget can only lengthen the cluster's cap, so most jobs need no look at theirs.
        if asked <= config.policy.max_min_runtime() {
            return Some(asked);
        }
        Some(asked.min(config.longest_lease_of(self.account.as_deref())))
    }

    /// How long after their start tasks that have this long `left` are warned of the time limit. `None` if that would
    /// be at the start, where the signal would kill a program that has yet to handle it.
    pub fn time_limit_warning(&self, left: Span) -> Option<Span> {
        // With no lead at all, it would race the stop.
        let lead = self.warning?.lead.max(Span::secs(1));
        (left > lead).then(|| Span(left.0 - lead.0))
    }

    pub fn start_timeout(&self, config: &Config) -> Span {
        self.start_timeout.unwrap_or(config.policy.start_timeout)
    }

    pub fn stall_timeout(&self, config: &Config) -> Span {
        self.stall_timeout.unwrap_or(config.health.stall_timeout)
    }

    pub fn validate(&self) -> Result<(), String> {
        within("the job's name", self.name.len(), limits::NAME_BYTES)?;
        if self.name.contains(char::is_control) {
            return Err("the job's name contains a control character".into());
        }
        within("the comment", self.comment.len(), limits::TEXT_BYTES)?;
        if self.time_limit.max(self.grace).max(self.min_runtime) > Some(Span::MAX) {
            return Err(format!("a time limit, a minimum runtime or a grace can be at most {}", Span::MAX));
        }
        if self.fence_after.is_some_and(|after| !(limits::MIN_FENCE..=Span::MAX).contains(&after)) {
            return Err(format!("--fence-after must be 0, or from {} to {}", limits::MIN_FENCE, Span::MAX));
        }
        if let Some(Warning { signal, lead, script }) = self.warning {
            if script && self.first_step.kind != Some(Kind::Batch) {
                return Err("--signal=B: is for a batch script, and this job has none".into());
            }
            rackem_text::signal::check_warning(signal).map_err(|error| format!("--signal: {error}"))?;
            if lead > Span::MAX {
                return Err(format!("--signal can be at most {} ahead", Span::MAX));
            }
        }
        if self.start_timeout.is_some_and(|span| !(Span::secs(1)..=limits::MAX_START_TIMEOUT).contains(&span)) {
            return Err(format!("--start-timeout must be from 1s to {}", limits::MAX_START_TIMEOUT));
        }
        if self.stall_timeout.is_some_and(|span| span != Span::ZERO && !(Span::secs(1)..=Span::MAX).contains(&span)) {
            return Err(format!("--stall-timeout must be 0, or from 1s to {}", Span::MAX));
        }
        self.retry.max_attempts.map(|most| in_range("--max-attempts", most, limits::MAX_ATTEMPTS)).transpose()?;
        self.retry.validate()?;
        self.notify.validate()?;
        self.validate_burn_in()?;
        let names_statuses = !self.retry.on_exit.is_empty() || !self.retry.never_on_exit.is_empty();
        if !self.requeue && names_statuses {
            return Err(
                "--no-requeue rules out --requeue-on-exit and --no-requeue-on-exit, which restart the job".into()
            );
        }
        if !self.requeue && (self.retry != Retry::default() || self.shape.has_spares()) {
            return Err(
                "--no-requeue rules out --requeue-on, --max-attempts and --spares, which restart the job".into()
            );
        }
        self.account.as_deref().map(check_account).transpose()?;
        self.validate_roles()
    }
}
