//! The options that say where a job may go, and `place`, which tries them with no cluster.

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};
use rackem_client::api::JobSpec;
use rackem_planner::offline::{self, Placement};
use rackem_state::{NodeName, Shape};
use rackem_text::excerpt;
use rackem_topology::hostlist;
use serde_json::json;

use super::topology;
use crate::exit::{Exit, Outcome};
use crate::show;

#[derive(Clone, Copy, ValueEnum)]
enum Exclusive {
    Topo,
}

/// Sorted, and without repeats.
#[derive(Clone, Default)]
pub struct Hosts(BTreeSet<NodeName>);

pub fn hosts(text: &str) -> Result<Hosts, rackem_topology::Error> {
    Ok(Hosts(hostlist::nodes(text)?.into_iter().collect()))
}

impl Hosts {
    pub fn to_hostlist(&self) -> String {
        hostlist::compress(&self.0)
    }
}

#[derive(Args)]
pub struct Where {
    /// The size of the gang [default: 1, or the length of --nodelist]
    #[arg(short = 'N', long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    nodes: Option<u32>,
    /// Each run of this many nodes shares a block; it must divide --nodes
    #[arg(long, value_name = "S")]
    segment: Option<u32>,
    /// No two segments share a block
    #[arg(long)]
    spread_segments: bool,
    /// The segments take the fewest blocks
    #[arg(long)]
    consolidate_segments: bool,
    /// No other job shares the job's blocks
    #[arg(long, value_name = "topo", ignore_case = true)]
    exclusive: Option<Exclusive>,
    /// Nodes that the job must have; or, if there are more than --nodes, those to choose from
    #[arg(short = 'w', long, value_name = "HOSTLIST", value_parser = hosts)]
    nodelist: Option<Hosts>,
    /// Nodes that the job must not have
    #[arg(short = 'x', long, value_name = "HOSTLIST", value_parser = hosts)]
    exclude: Option<Hosts>,
    /// An IMEX channel for each segment, instead of one for the job in each domain
    #[arg(long)]
    imex_per_segment: bool,
}

impl Where {
    pub fn node_count(&self) -> u32 {
        self.nodes.unwrap_or(self.nodelist.as_ref().map_or(1, |hosts| hosts.0.len().max(1) as u32))
    }

    pub fn to_spec(&self, rest: JobSpec) -> JobSpec {
        let written = |hosts: &Option<Hosts>| hosts.as_ref().map(Hosts::to_hostlist).unwrap_or_default();
        JobSpec {
            nodes: Some(self.node_count()),
            segment: self.segment,
            spread_segments: self.spread_segments,
            consolidate_segments: self.consolidate_segments,
            exclusive_topo: self.exclusive.is_some(),
            imex_per_segment: self.imex_per_segment,
            nodelist: written(&self.nodelist),
            exclude: written(&self.exclude),
            ..rest
        }
    }

    fn into_shape(self) -> Shape {
        Shape {
            nodes: self.node_count(),
            segment: self.segment,
            spread: self.spread_segments,
            consolidate: self.consolidate_segments,
            exclusive: self.exclusive.is_some(),
            channel_per_segment: self.imex_per_segment,
            nodelist: self.nodelist.unwrap_or_default().0.into_iter().collect(),
            exclude: self.exclude.unwrap_or_default().0.into_iter().collect(),
            ..Shape::default()
        }
    }
}

#[derive(Args)]
pub struct Place {
    /// A topology.yaml or a topology.conf
    #[arg(long, value_name = "FILE")]
    topology: PathBuf,
    /// Which of the file's topologies [default: its default]
    #[arg(long, value_name = "TOPOLOGY")]
    name: Option<String>,
    /// Nodes that other jobs have
    #[arg(long, value_name = "HOSTLIST", value_parser = hosts)]
    busy: Option<Hosts>,
    /// Nodes that are out of service
    #[arg(long, value_name = "HOSTLIST", value_parser = hosts)]
    down: Option<Hosts>,
    #[command(flatten)]
    options: Where,
    /// Print one JSON document instead of a table
    #[arg(long)]
    json: bool,
}

impl Place {
    pub fn run(self) -> Outcome {
        let mut topologies = topology::read(&self.topology)?;
        let chosen = topology::choose(&topologies, self.name.as_deref())?.name.clone();
        topologies.list.iter_mut().for_each(|topology| topology.default = topology.name == chosen);
        let (Hosts(busy), Hosts(down), mut shape) =
            (self.busy.unwrap_or_default(), self.down.unwrap_or_default(), self.options.into_shape());
        let known = topologies.nodes();
        if known.is_empty() && topologies.blocks().is_none() {
            return Err(Exit::bad_input(format!("{} names no nodes to place a job on", self.topology.display())));
        }
        let strangers =
            hostlist::compress(busy.iter().chain(&down).chain(&shape.exclude).filter(|name| !known.contains(name)));
        let strangers =
            (!strangers.is_empty()).then(|| format!("the topology does not have {}", excerpt(&strangers, 200)));
        rackem_planner::settle_segment(&mut shape).into_iter().chain(strangers).for_each(show::warn);

        let (segment, placement) =
            (shape.segment.unwrap_or(shape.nodes) as usize, offline::place(&topologies, &busy, &down, shape));
        let (outcome, nodes, reason) = match placement {
            Placement::Placed(nodes) => ("placed", nodes, None),
            Placement::Pending(reason) => ("pending", Vec::new(), Some(reason)),
            Placement::Rejected(reason) => ("rejected", Vec::new(), Some(reason)),
        };
        if self.json {
            return Ok(show::json(&json!({"outcome": outcome, "nodes": nodes, "reason": reason}))?);
        }
        if let Some(reason) = reason {
            return Ok(show::line(rackem_text::printable(&format!("{outcome}: {reason}")))?);
        }
        show::line(outcome)?;
        let block = |node: &NodeName| show::or_dash(topologies.blocks().map(|blocks| blocks.name_for(node)));
        let rows = nodes.chunks(segment).enumerate().flat_map(|(number, nodes)| {
            nodes
                .chunk_by(|a, b| block(a) == block(b))
                .map(move |run| vec![number.to_string(), block(&run[0]), hostlist::compress(run)])
        });
        Ok(show::table(&["SEGMENT", "BLOCK", "NODES"], rows)?)
    }
}
