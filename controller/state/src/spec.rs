//! What a job asks for, and the checks that need no knowledge of the cluster.

use std::borrow::Cow;
use std::sync::Arc;

use rackem_text::quantity::show_size;
use rackem_text::{Span, count};
use serde::Serialize;

use crate::constraints::check_gpu_type;
use crate::{Ask, Config, Constraint, Kind, NodeName, Retry, Step, Time, limits};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct JobSpec {
    pub name: String,
    /// A path such as `nlp/pretrain`.
    pub account: Option<String>,
    pub shape: Shape,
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
    /// The [`crate::Booking::label`] of the one that it is kept to.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub reservation: Option<String>,
    /// It is cancelled once its dependency can never be met.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub kill_on_invalid_dep: bool,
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

/// All that placement looks at.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Shape {
    /// This and `segment` count the spares too, so that they are placed, charged and preempted with the rest.
    pub nodes: u32,
    /// Divides `nodes`.
    pub segment: Option<u32>,
    /// How many of each segment's nodes have no rank. With no segment, how many of all.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub spares: u32,
    pub ask: Ask,
    /// No two segments share a block.
    pub spread: bool,
    /// The segments take the fewest blocks, within one aggregate.
    pub consolidate: bool,
    /// No other job shares its blocks.
    pub exclusive: bool,
    pub channel_per_segment: bool,
    /// `None` is whichever is the default.
    pub partition: Option<String>,
    /// Sorted. Fewer than `nodes` must all be in the gang; as many or more are all that it may have.
    pub nodelist: Vec<NodeName>,
    /// Sorted.
    pub exclude: Vec<NodeName>,
    /// The features that every node must have.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub constraint: Option<Arc<Constraint>>,
    /// Some whole words of every node's GPU type, in lower case.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub gpu_type: Option<String>,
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

impl JobSpec {
    /// Roughly the memory that its parts of no fixed size take.
    pub(crate) fn bytes(&self) -> u64 {
        let names = self.shape.nodelist.iter().chain(&self.shape.exclude).map(NodeName::as_str);
        let constraint = self.shape.constraint.as_ref().map(ToString::to_string);
        let wishes = constraint.as_deref().into_iter().chain(self.shape.gpu_type.as_deref());
        self.first_step.texts().chain(names).chain(wishes).map(|text| text.len() as u64 + 32).sum::<u64>()
            + self.comment.len() as u64
    }

    /// How long an attempt that began now could not be preempted. `None`, with no budgets, is all of it.
    pub fn lease(&self, config: &Config) -> Option<Span> {
        let bounds = self.min_runtime.into_iter().chain(self.time_limit);
        (!config.budgets.is_empty()).then(|| bounds.fold(config.policy.max_min_runtime(), Span::min))
    }

    /// How long after their start the tasks are warned of the time limit. `None` if that would be at the
    /// start, where the signal would kill a program that has yet to handle it.
    pub fn time_limit_warning(&self) -> Option<Span> {
        // With no lead at all, it would race the stop.
        let lead = self.warning?.lead.max(Span::secs(1));
        self.time_limit.filter(|limit| *limit > lead).map(|limit| Span(limit.0 - lead.0))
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
        if !self.requeue && (self.retry != Retry::default() || self.shape.spares > 0) {
            return Err(
                "--no-requeue rules out --requeue-on, --max-attempts and --spares, which restart the job".into()
            );
        }
        self.account.as_deref().map(check_account).transpose()?;
        self.shape.validate()?;
        if self.first_step.container.as_ref().is_some_and(|container| container.image.is_empty()) {
            return Err("the options of a job's container need --container-image".into());
        }
        self.first_step.validate()
    }
}

impl Shape {
    pub fn validate(&self) -> Result<(), String> {
        in_range("--nodes", self.nodes, limits::NODES_PER_JOB)?;
        if let Some(segment) = self.segment.filter(|segment| !self.nodes.is_multiple_of(*segment)) {
            return Err(format!(
                "{} cannot be cut into segments of {segment}: --segment must divide --nodes",
                count(self.nodes, "node")
            ));
        }
        if self.spares > limits::SPARES || self.spares >= self.piece() {
            return Err(format!("--spares can be at most {}, and a segment needs a node with a rank", limits::SPARES));
        }
        if self.nodelist.len().max(self.exclude.len()) > limits::NODES_PER_JOB as usize {
            return Err(format!("--nodelist and --exclude can each name at most {} nodes", limits::NODES_PER_JOB));
        }
        self.gpu_type.as_deref().map(check_gpu_type).transpose()?;
        if self.ask.cpus == Some(0) {
            return Err("--cpus-per-node must be at least 1".into());
        }
        match self.ask.memory.filter(|memory| *memory < limits::MIN_MEMORY) {
            Some(memory) => {
                Err(format!("--mem is {}; the least is {}", show_size(memory), show_size(limits::MIN_MEMORY)))
            }
            None => Ok(()),
        }
    }

    /// The nodes of one segment, or with none of the whole job.
    pub fn piece(&self) -> u32 {
        self.segment.unwrap_or(self.nodes)
    }

    pub fn pieces(&self) -> u32 {
        self.nodes.checked_div(self.piece()).unwrap_or(0)
    }

    /// This shape with so many spares to each segment.
    pub fn with_spares(&self, spares: u32) -> Shape {
        let piece = self.piece().saturating_sub(self.spares).saturating_add(spares);
        let segment = self.segment.map(|_| piece);
        Shape { nodes: self.pieces().saturating_mul(piece), segment, spares, ..self.clone() }
    }

    /// The nodes that have ranks.
    pub fn ranked(&self) -> Cow<'_, Shape> {
        if self.spares == 0 { Cow::Borrowed(self) } else { Cow::Owned(self.with_spares(0)) }
    }

    /// The segment of the node at this place.
    pub fn segment_of(&self, place: usize) -> u32 {
        self.segment.and_then(|size| (place as u32).checked_div(size)).unwrap_or(0)
    }
}
