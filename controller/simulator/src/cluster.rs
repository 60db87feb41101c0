//! The made-up cluster that a workload runs on, and its jobs as a controller would take them.

use rackem_accounting::{Node, Outage, Record, Team};
use rackem_scheduler::{Admission, Application, Rejection};
use rackem_state::bench::{self, Bench};
use rackem_state::command::Found;
use rackem_state::{Ask, Command, Fraction, JobSpec, NodeName, Recovery, Restart, Role, Span, State, Time};
use rackem_workload::{Arrival, GPUS_PER_NODE, Workload};

use crate::Policy;

pub fn time(seconds: u64) -> Time {
    Time(0) + Span::secs(seconds)
}

/// The founded cluster with every node in service, or why it cannot be founded.
pub fn found(workload: &Workload, policy: Policy) -> Result<State, String> {
    let mut config = workload.config.clone();
    if policy != Policy::Budgets {
        config.policy.debug_nodes = Some(0);
    }
    if matches!(policy, Policy::Priority | Policy::Requeue) {
        config.budgets.clear();
    }
    let mut bench = Bench { state: State::default(), now: time(0), effects: Vec::new() };
    let found = Found { config, topologies: workload.topologies.clone(), ..bench::found() };
    let trays = workload.topologies.nodes().into_iter().map(|name| Command::Register(bench::tray(name.as_str(), "")));
    for command in [Command::Found(found)].into_iter().chain(trays) {
        bench.apply(command).map_err(|refusal| refusal.message)?;
    }
    Ok(bench.state)
}

/// Its place among a record's nodes.
pub fn number_of(name: &NodeName, nodes: &[Node]) -> Option<u32> {
    nodes.binary_search_by(|node| node.name.cmp(name)).ok().map(|place| place as u32)
}

/// The record of a run in which no job has come yet. Nodes are in name order.
pub fn blank_record(workload: &Workload, state: &State) -> Record {
    let node = |node: &std::sync::Arc<rackem_state::Node>| Node {
        name: node.name.clone(),
        block: node.block.clone(),
        gpus: GPUS_PER_NODE,
        joined: time(0),
    };
    let nodes: Vec<Node> = state.nodes().map(node).collect();
    let outages = workload.faults.iter().filter_map(|fault| {
        let node = number_of(&fault.node, &nodes)?;
        Some(Outage { node, from: time(fault.down_s), until: time(fault.up_s) })
    });
    let teams = workload.config.budgets.iter().zip(workload.config.tree()).filter(|(_, branch)| branch.is_team);
    let teams = teams.map(|(budget, branch)| Team {
        account: budget.account.clone(),
        fraction: branch.fraction.0 as f64 / Fraction::WHOLE.0 as f64,
    });
    Record {
        end: time(workload.end_s()),
        block_size: state.largest_block(None) as u32,
        outages: outages.collect(),
        teams: teams.collect(),
        caps: state.has_caps().then(|| state.config().clone()),
        nodes,
        jobs: Vec::new(),
        repairs: Vec::new(),
    }
}

/// Takes a workload's jobs as a controller would, by the cluster as it was founded.
pub struct Door {
    founded: State,
    admission: Admission,
}

impl Door {
    /// With the workload's own configuration, since other policies run without its budgets.
    pub fn new(workload: &Workload) -> Result<Door, String> {
        Ok(Door { founded: found(workload, Policy::Budgets)?, admission: Admission::default() })
    }

    pub fn admit(&mut self, arrival: &Arrival, workload: &Workload, policy: Policy) -> Result<JobSpec, String> {
        let is_blind = policy == Policy::Blind && workload.topologies.blocks().is_some();
        let mut spec = JobSpec {
            account: arrival.account.clone(),
            time_limit: arrival.time_limit_s.map(Span::secs),
            min_runtime: arrival.min_runtime_s.map(Span::secs),
            priority: arrival.priority,
            recovery: Recovery { restart: arrival.restart.unwrap_or_default(), ..Recovery::default() },
            resize: arrival.resize,
            ..bench::spec(bench::shape(arrival.nodes(), arrival.segment))
        };
        spec.shape.most = arrival.max_nodes;
        spec.shape.ask = Ask { gpus: Some(arrival.gpus).filter(|gpus| *gpus < GPUS_PER_NODE), ..Ask::default() };
        let caller = bench::caller(&arrival.user, Role::User);
        let admitted = self.admission.admit(&self.founded, &caller, spec, Application::New { spares: &[] });
        let mut spec = admitted.map_err(Rejection::into_message)?.spec;
        // Every policy is judged on the same jobs.
        if is_blind {
            spec.shape.segment = Some(1);
        }
        if policy == Policy::Requeue {
            (spec.recovery.restart, spec.resize) = (Restart::Gang, None);
        }
        Ok(spec)
    }
}
