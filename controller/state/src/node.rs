//! Nodes, and what attempts hold on them.

use std::sync::Arc;

use serde::Serialize;

use crate::{
    AttemptId, BlockName, ChannelId, Diagnosis, Domain, Exemption, GpuSet, LaunchId, LaunchNumber, NodeName, Place,
    Repair, Resources, RoleId, State, Time,
};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Node {
    pub name: NodeName,
    /// A new one means that every process on the node has ended.
    pub boot_id: String,
    pub inventory: Arc<Inventory>,
    pub block: BlockName,
    pub liveness: Liveness,
    /// Why the node itself says that it can take no work.
    pub fault: Option<String>,
    /// An operator's reason for keeping new work away.
    pub drain: Option<String>,
    pub backoff: Option<Backoff>,
    /// Failures to prepare, in a row.
    pub strikes: u32,
    pub holds: Vec<Hold>,
    /// It has not said what it runs since a restore, so `holds` may lack something.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub unreported: bool,
    /// Zero if it joined before feature level 2.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub joined_at: Time,
    /// When it stopped being healthy.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub out_since: Option<Time>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub since: Since,
    /// What its checks say now.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub troubles: Vec<Diagnosis>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub repair: Option<Repair>,
    /// When its hook was told to run, since it was last resumed. Oldest first.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub repaired_at: Vec<Time>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub reboot: Option<Reboot>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub exemption: Option<Exemption>,
    /// The log index at which it was last asked to run its checks, for a second opinion on another node.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub recheck: Option<u64>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub record: crate::TrayRecord,
    /// Its certificate is revoked, so it takes no work.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub revoked: bool,
}

/// An operator's order to reboot once the node is empty. It comes with a drain, and stands until the boot id changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Reboot {
    /// Tells the node's orders apart.
    pub order: u64,
    /// The drain ends with it.
    pub resumes: bool,
}

/// When each of a node's conditions began, from feature level 2 on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Since {
    pub silence: Option<Time>,
    pub fault: Option<Time>,
    pub drain: Option<Time>,
    pub backoff: Option<Time>,
    /// Its NVLink domain or its block last changed.
    pub moved: Option<Time>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Liveness {
    Alive,
    /// Silent, but not yet for `node_timeout`. Its jobs go on and it gets no new ones.
    Suspect,
    Down,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Backoff {
    pub until: Time,
    pub reason: String,
}

/// An attempt's share of a node. It ends only when the node confirms that the processes are gone,
/// reboots, or is confirmed dead, so it can outlive its attempt and its job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Hold {
    pub attempt: AttemptId,
    /// The node's place among the members of its role.
    pub rank: u32,
    pub resources: Resources,
    /// Where the channel was allocated; the node may have moved since.
    pub domain: Domain,
    pub channel: ChannelId,
    /// The log index of the stop.
    pub stopped_at: Option<u64>,
    /// The node reported it after a restore, and no job has a record of it.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub adopted: bool,
    /// Nothing runs, and the node is not told. It has no channel, and ends with the stop. The node is a spare, or is
    /// kept for a segment that is to start again. One of an attempt that waits for group checks has its channel.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub spare: bool,
    /// The generation of the first panel under which its tasks hold a permit. `None` if they run without one.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub panel: Option<u64>,
    /// The permit has lapsed and will never be renewed, so its tasks are frozen until they are killed.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub fenced: bool,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub role: RoleId,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub launch: LaunchNumber,
    /// See [`crate::Member::extra`].
    #[serde(skip_serializing_if = "crate::is_default")]
    pub extra: bool,
    /// Its attempt runs on, and has given up waiting for it to end.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub abandoned: bool,
}

impl Hold {
    /// Of the first rank, with nothing special about it.
    pub fn new(id: LaunchId, resources: Resources, domain: Domain, channel: ChannelId) -> Hold {
        Hold {
            attempt: id.attempt,
            rank: 0,
            resources,
            domain,
            channel,
            stopped_at: None,
            adopted: false,
            spare: false,
            panel: None,
            fenced: false,
            role: RoleId::default(),
            launch: id.number,
            extra: false,
            abandoned: false,
        }
    }

    pub fn id(&self) -> LaunchId {
        self.attempt.launch(self.launch)
    }

    pub fn place(&self) -> Place {
        Place { role: self.role, rank: self.rank }
    }
}

/// What a node says that it has.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Inventory {
    /// What other nodes' tasks connect to.
    pub address: String,
    /// The operator's name for its block.
    pub block: Option<BlockName>,
    pub gpus: Vec<Gpu>,
    pub cpus: u32,
    pub memory: u64,
    pub bandwidth: u64,
    pub fabric: Option<Fabric>,
    /// Its channel ids are below this.
    pub imex_channels: u32,
    pub isolated: bool,
    /// Its cloud's id for it.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub instance: Option<String>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub region: Option<String>,
    /// Sorted.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub features: Vec<String>,
    /// Such as `nvidia_gb200`.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub gpu_type: Option<String>,
    /// Why it takes only jobs of one node.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub cut_off: Option<String>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub imex: Option<ImexSeat>,
}

/// A node's place in an IMEX domain. Unlike the rest of an inventory it follows the reports of a node that has a fault,
/// whose service may be down only because the domain does not list it yet.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct ImexSeat {
    pub cluster_uuid: String,
    pub clique: u32,
    /// How the domain's list names it.
    pub address: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Gpu {
    pub uuid: String,
    pub minor: u32,
}

/// An NVLink domain. The clique alone is not unique: unrelated racks report the same one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Fabric {
    pub cluster_uuid: String,
    pub clique: u32,
}

impl Fabric {
    pub fn name(&self) -> String {
        format!("{}.{}", self.cluster_uuid, self.clique)
    }
}

impl Inventory {
    pub fn total(&self) -> Resources {
        Resources {
            gpus: GpuSet::first(self.gpus.len()),
            cpus: self.cpus,
            memory: self.memory,
            bandwidth: self.bandwidth,
        }
    }

    /// The applied topology's word, else discovery's, else the node's own setting, else its NVLink domain. A node with
    /// none is a block by itself.
    pub(crate) fn block_of(&self, node: &NodeName, state: &State) -> BlockName {
        let discovered = state.discovered().blocks().filter(|blocks| blocks.place_of(node).is_some());
        if let Some(blocks) = state.topologies().blocks().or(discovered) {
            return blocks.name_for(node);
        }
        let reported = || self.fabric.as_ref()?.name().parse().ok();
        self.block.clone().or_else(reported).unwrap_or_else(|| node.into())
    }
}

impl Node {
    pub fn free(&self) -> Resources {
        self.holds.iter().fold(self.inventory.total(), |free, hold| free.without(&hold.resources))
    }

    /// What is free, with what the attempt keeps here without using it.
    pub fn free_for(&self, attempt: AttemptId) -> Resources {
        let others = self.holds.iter().filter(|hold| !hold.spare || hold.attempt != attempt);
        others.fold(self.inventory.total(), |free, hold| free.without(&hold.resources))
    }

    /// One that the node is told of.
    pub fn hold(&self, id: LaunchId) -> Option<&Hold> {
        self.working_holds().find(|hold| hold.id() == id)
    }

    /// There are several if a role rides on the node.
    pub fn holds_of(&self, attempt: AttemptId) -> impl Iterator<Item = &Hold> {
        self.holds.iter().filter(move |hold| hold.attempt == attempt)
    }

    /// The holds that the node is told of.
    pub fn working_holds(&self) -> impl Iterator<Item = &Hold> {
        self.holds.iter().filter(|hold| !hold.spare)
    }

    pub fn takes_work(&self) -> bool {
        self.liveness == Liveness::Alive && self.is_fit()
    }

    /// Whether it takes work as long as it answers.
    pub fn is_fit(&self) -> bool {
        !self.is_set_aside() && !self.unreported && !self.revoked && self.record.lets_work()
    }

    fn is_set_aside(&self) -> bool {
        self.fault.is_some() || self.drain.is_some() || self.backoff.is_some() || self.repair.is_some()
    }

    /// Whether its GPUs count as there to be had. A short silence does not change that.
    pub fn is_healthy(&self) -> bool {
        self.liveness != Liveness::Down && !self.is_set_aside() && !self.revoked && !self.record.clearance.is_barred()
    }

    /// Whether that is its domain. This is asked for every hold, and builds no text.
    pub(crate) fn is_in(&self, domain: &Domain) -> bool {
        match &self.inventory.fabric {
            Some(fabric) => *domain.0 == fabric.cluster_uuid,
            None => domain.0.strip_prefix("block ") == Some(self.block.as_str()),
        }
    }

    pub fn domain(&self) -> Domain {
        Domain(match &self.inventory.fabric {
            Some(fabric) => fabric.cluster_uuid.as_str().into(),
            None => format!("block {}", self.block).into(),
        })
    }
}
