//! The nodes that a job asks for.

use std::borrow::Cow;
use std::sync::Arc;

use rackem_text::count;
use rackem_text::quantity::show_size;
use serde::Serialize;

use crate::constraints::check_gpu_type;
use crate::spec::in_range;
use crate::{Ask, Constraint, NodeName, RoleShapes, limits};

/// All that placement looks at, for a job or for one of its roles.
///
/// For a job with `roles`, `nodes` is the sum of those that are placed. Its `exclusive`, `partition`, `nodelist` and
/// `exclude` hold for every role, and the rest is unused.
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
    /// Sorted. See [`Shape::adds_to_nodelist`].
    pub nodelist: Vec<NodeName>,
    /// Sorted.
    pub exclude: Vec<NodeName>,
    /// The features that every node must have.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub constraint: Option<Arc<Constraint>>,
    /// Some whole words of every node's GPU type, in lower case.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub gpu_type: Option<String>,
    /// The most nodes that it can use, if that is more than `nodes`. `segment` divides it.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub most: Option<u32>,
    /// It is a role that is not placed: it runs on other roles' nodes, on a part of what they have.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub rides: bool,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub roles: Option<Arc<RoleShapes>>,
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
        if let Some(most) = self.most {
            self.validate_range(most)?;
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

    fn validate_range(&self, most: u32) -> Result<(), String> {
        in_range("--max-nodes", most, limits::NODES_PER_JOB)?;
        if most <= self.nodes {
            return Err(format!("the range {}-{most} of --nodes must go from fewer nodes to more", self.nodes));
        }
        if !most.is_multiple_of(self.step()) {
            return Err(format!("--segment {} must divide both ends of --nodes {}-{most}", self.step(), self.nodes));
        }
        if self.spares > 0 {
            return Err("--spares is for a job of one size, and --nodes gives a range".into());
        }
        Ok(())
    }

    /// The most nodes that it can have.
    pub fn largest(&self) -> u32 {
        self.most.unwrap_or(self.nodes)
    }

    /// Whether it has every node of its list, and others beside them. Otherwise the list is all that it may have.
    pub fn adds_to_nodelist(&self) -> bool {
        self.nodelist.len() <= self.nodes as usize && self.nodelist.len() < self.largest() as usize
    }

    /// Its size changes by this many nodes.
    pub fn step(&self) -> u32 {
        self.segment.unwrap_or(1).max(1)
    }

    /// Whether it can run on this many nodes.
    pub fn has_size(&self, nodes: usize) -> bool {
        (self.nodes as usize..=self.largest() as usize).contains(&nodes) && nodes.is_multiple_of(self.step() as usize)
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
        if self.has_spares() { Cow::Owned(self.map_roles(|role| role.with_spares(0))) } else { Cow::Borrowed(self) }
    }

    pub fn has_spares(&self) -> bool {
        self.all_roles().iter().any(|role| role.spares > 0)
    }

    /// The segment of the node at this place.
    pub fn segment_of(&self, place: usize) -> u32 {
        self.segment.and_then(|size| (place as u32).checked_div(size)).unwrap_or(0)
    }
}
