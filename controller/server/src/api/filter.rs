//! The filters that the audit trail and the events share.

use std::collections::BTreeSet;

use rackem_proto::api::{AuditEntry, Event};
use rackem_state::{NodeName, State, limits};
use rackem_text::array::JobRef;
use rackem_text::excerpt;
use rackem_topology::hostlist;
use tonic::Status;

use crate::views::topology::hosts;

pub struct Filter {
    user: String,
    job: Option<u64>,
    /// What events call the one task of that array that is asked for.
    task: Option<String>,
    nodes: BTreeSet<NodeName>,
    /// Empty is all, and then words from a later release pass too.
    words: BTreeSet<&'static str>,
}

fn family(word: &str) -> &str {
    word.split('.').next().unwrap_or(word)
}

/// The `known` words that `asked` names, itself or by its family.
fn resolve(asked: &str, known: &[&'static str]) -> Result<Vec<&'static str>, Status> {
    let wanted = asked.trim().to_lowercase().replace('-', "_");
    let those = |test: &dyn Fn(&str) -> bool| Vec::from_iter(known.iter().copied().filter(|word| test(word)));
    let found = those(&|word| word == wanted || family(word) == wanted);
    if !found.is_empty() {
        return Ok(found);
    }
    let mut choices = those(&|word| family(word) == family(&wanted));
    if choices.is_empty() {
        choices = known.iter().copied().map(family).collect();
        choices.dedup();
    }
    Err(Status::invalid_argument(format!("{:?} is not one of {}", excerpt(asked, 80), choices.join(", "))))
}

impl Filter {
    pub fn new(
        state: &State,
        (user, job, nodes): (&str, Option<u64>, &str),
        (asked, known): (&[String], &[&'static str]),
    ) -> Result<Filter, Status> {
        let names = hosts(state, nodes).map_err(Status::invalid_argument)?;
        if names.is_empty() != nodes.is_empty() || names.len() > limits::NODES_PER_JOB as usize {
            return Err(Status::invalid_argument(format!("name from 1 to {} nodes", limits::NODES_PER_JOB)));
        }
        if user.len() > limits::NAME_BYTES {
            return Err(Status::invalid_argument(format!("a user's name has at most {} bytes", limits::NAME_BYTES)));
        }
        let mut words = BTreeSet::new();
        for one in BTreeSet::from_iter(asked) {
            words.extend(resolve(one, known)?);
        }
        Ok(Filter { user: user.into(), job, task: None, nodes: names.into_iter().collect(), words })
    }

    /// For events.
    pub fn of_task(self, index: Option<u32>) -> Result<Filter, Status> {
        match (self.job, index) {
            (_, None) => Ok(self),
            (Some(id), index) => Ok(Filter { task: Some(format!("job {}", JobRef { id, index })), ..self }),
            (None, _) => Err(Status::invalid_argument("a task's index needs its array's id")),
        }
    }

    fn passes(&self, user: &str, word: &str, has_job: impl Fn(u64) -> bool, nodes: &str) -> bool {
        let has_node = || hostlist::nodes(nodes).is_ok_and(|names| names.iter().any(|name| self.nodes.contains(name)));
        (self.user.is_empty() || self.user == user)
            && (self.words.is_empty() || self.words.contains(word))
            && self.job.is_none_or(has_job)
            && (self.nodes.is_empty() || has_node())
    }

    pub fn takes_entry(&self, entry: &AuditEntry) -> bool {
        let ids = entry.job_id.map_or(0..0, |first| first..first.saturating_add(entry.tasks.unwrap_or(1).into()));
        self.passes(&entry.user, &entry.action, |id| ids.contains(&id) || entry.array_id == Some(id), &entry.nodes)
    }

    pub fn takes_event(&self, event: &Event) -> bool {
        self.passes(event.user(), &event.kind, |id| [event.job_id, event.array_id].contains(&Some(id)), &event.nodes)
            && self.task.as_ref().is_none_or(|task| *task == event.target)
    }
}
