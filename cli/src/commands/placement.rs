//! The options that say where a job may go, and `place`, which tries them with no cluster.

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};
use rackem_client::api::JobSpec;
use rackem_scheduler::offline::{self, Placement};
use rackem_state::{NodeName, Shape};
use rackem_text::excerpt;
use rackem_topology::{Topologies, hostlist};
use serde_json::json;

use super::topology;
use crate::exit::{Exit, Outcome};
use crate::show;

#[derive(Clone, Copy, ValueEnum)]
enum Exclusive {
    Topo,
}

/// Checks a hostlist, unless it names blocks or switches, which only a topology can.
pub fn hosts(text: &str) -> Result<String, String> {
    match text.contains('{') || !hostlist::nodes(text).map_err(|error| error.0)?.is_empty() {
        true => Ok(text.to_owned()),
        false => Err("the hostlist names no node".into()),
    }
}

/// Scripts pass an empty list when they have nothing to exclude.
fn hosts_or_none(text: &str) -> Result<String, String> {
    if text.trim().is_empty() { Ok(String::new()) } else { hosts(text) }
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
    nodelist: Option<String>,
    /// Nodes that the job must not have
    #[arg(short = 'x', long, value_name = "HOSTLIST", value_parser = hosts_or_none)]
    exclude: Option<String>,
    /// An IMEX channel for each segment, instead of one for the job in each domain
    #[arg(long)]
    imex_per_segment: bool,
}

impl Where {
    pub fn is_one_node(&self) -> bool {
        self.nodes.map_or(self.nodelist.is_none(), |nodes| nodes == 1)
    }

    pub fn to_spec(&self, rest: JobSpec) -> JobSpec {
        JobSpec {
            nodes: self.nodes,
            segment: self.segment,
            spread_segments: self.spread_segments,
            consolidate_segments: self.consolidate_segments,
            exclusive_topo: self.exclusive.is_some(),
            imex_per_segment: self.imex_per_segment,
            nodelist: self.nodelist.clone().unwrap_or_default(),
            exclude: self.exclude.clone().unwrap_or_default(),
            ..rest
        }
    }

    fn into_shape(self, topologies: &Topologies) -> Outcome<Shape> {
        let nodelist = resolve(topologies, self.nodelist)?;
        Ok(Shape {
            nodes: self.nodes.unwrap_or(nodelist.len().max(1) as u32),
            segment: self.segment,
            spread: self.spread_segments,
            consolidate: self.consolidate_segments,
            exclusive: self.exclusive.is_some(),
            channel_per_segment: self.imex_per_segment,
            nodelist: nodelist.into_iter().collect(),
            exclude: resolve(topologies, self.exclude)?.into_iter().collect(),
            ..Shape::default()
        })
    }
}

fn resolve(topologies: &Topologies, list: Option<String>) -> Outcome<BTreeSet<NodeName>> {
    topologies.resolve(&list.unwrap_or_default()).map_err(Exit::bad_input)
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
    #[arg(long, value_name = "HOSTLIST")]
    busy: Option<String>,
    /// Nodes that are out of service
    #[arg(long, value_name = "HOSTLIST")]
    down: Option<String>,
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
        let (busy, down) = (resolve(&topologies, self.busy)?, resolve(&topologies, self.down)?);
        let mut shape = self.options.into_shape(&topologies)?;
        let known = topologies.nodes();
        if known.is_empty() && topologies.blocks().is_none() {
            return Err(Exit::bad_input(format!("{} names no nodes to place a job on", self.topology.display())));
        }
        let strangers =
            hostlist::compress(busy.iter().chain(&down).chain(&shape.exclude).filter(|name| !known.contains(name)));
        let strangers =
            (!strangers.is_empty()).then(|| format!("the topology does not have {}", excerpt(&strangers, 200)));
        rackem_scheduler::settle_segment(&mut shape).into_iter().chain(strangers).for_each(show::warn);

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
