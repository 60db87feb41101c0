//! Starts jobs in order of priority, then age.
//!
//! The first job that waits for others to end holds back all behind it, so that small jobs cannot
//! starve a gang. A job that waits for nodes to return to service holds back nobody.

use std::collections::BTreeMap;
use std::sync::Arc;

use rackem_state::command::Allocate;
use rackem_state::{ChannelId, Command, Domain, Job, Member, NodeName, Shape, State};

use crate::Capacity;
use crate::capacity::When;
use crate::placement::{fits, place};

/// Bounds one log entry, and the time until the planner next listens.
const NODES_PER_PLAN: usize = 4_096;
const JOBS_PER_PLAN: usize = 512;

/// The jobs that could start if nothing ran, in their order.
pub(crate) struct Line<'a, Jobs> {
    jobs: Jobs,
    could_start: BTreeMap<&'a Shape, bool>,
}

pub(crate) fn line(state: &State) -> Line<'_, impl Iterator<Item = &Arc<Job>>> {
    Line { jobs: state.queue(), could_start: BTreeMap::new() }
}

impl<'a, Jobs: Iterator<Item = &'a Arc<Job>>> Line<'a, Jobs> {
    pub fn next(&mut self, capacity: &Capacity) -> Option<&'a Arc<Job>> {
        self.jobs.find(|job| {
            let shape = &job.spec.shape;
            *self.could_start.entry(shape).or_insert_with(|| fits(shape, capacity, When::Emptied))
        })
    }
}

pub(crate) fn start_jobs(mut state: State, capacity: &mut Capacity) -> Vec<Command> {
    let before = state.clone();
    let mut line = line(&before);
    let (mut commands, mut nodes_given) = (Vec::new(), 0);
    while commands.len() < JOBS_PER_PLAN
        && nodes_given < NODES_PER_PLAN
        && let Some(job) = line.next(capacity.follow(&state))
        && let Some(nodes) = place(&job.spec.shape, capacity)
        && let Ok(members) = equip(&state, &job.spec.shape, &nodes)
    {
        let command = Command::Allocate(Allocate { attempt: job.next_attempt(), members: Arc::new(members) });
        // The real `apply` charges each start, so the next job meets exactly what it will meet in the log.
        if state.apply(state.index(), state.now(), [command.clone()]).results.iter().all(Result::is_ok) {
            commands.push(command);
            nodes_given += nodes.len();
        }
    }
    commands
}

/// Chooses the GPUs on these nodes, and a channel in each of their domains. Fails with a domain that has none free.
pub(crate) fn equip(state: &State, shape: &Shape, names: &[NodeName]) -> Result<Vec<Member>, Domain> {
    let nodes = || names.iter().filter_map(|name| state.node(name));
    let mut limits = BTreeMap::<Domain, u32>::new();
    for node in nodes() {
        let limit = limits.entry(node.domain()).or_insert(u32::MAX);
        *limit = node.inventory.imex_channels.min(*limit);
    }
    let mut channels = BTreeMap::<Domain, ChannelId>::new();
    for (domain, limit) in limits {
        let channel = state.free_channels(&domain, limit).next().ok_or_else(|| domain.clone())?;
        channels.insert(domain, channel);
    }
    let members = nodes().enumerate().filter_map(|(rank, node)| {
        Some(Member {
            node: node.name.clone(),
            block: node.block.clone(),
            segment: shape.segment_of(rank),
            resources: node.free().take(&shape.ask.on(&node.inventory.total()))?,
            channel: *channels.get(&node.domain())?,
            isolated: node.inventory.isolated,
        })
    });
    Ok(members.collect())
}
