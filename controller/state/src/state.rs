//! The state's tables, their indexes, and the queries on them.
//!
//! Jobs and nodes are written only through `put_job` and `put_node`, which keep the indexes true.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use imbl::ordmap::DiffItem;
use imbl::{OrdMap, OrdSet, Vector};
use rackem_topology::{Blocks, Layout, Topologies, hostlist};
use serde::Serialize;

use crate::channels::Channels;
use crate::condition_lists::ConditionLists;
use crate::holdings::Holdings;
use crate::requests::Requests;
use crate::waits::Waits;
use crate::{
    AttemptId, BlockName, Booking, Certificate, ChannelId, Config, Delta, Digest, Domain, Header, Hold, Holding, Host,
    Job, JobId, Ledger, Node, NodeName, Outage, PastRepair, Policy, QueuePlace, Record, RestartRules, RoleId, Time,
    Token,
};

/// Of an NVL72. A tray reports its NVLink domain, but not how many others belong to it.
const TRAYS_PER_RACK: usize = 18;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Cluster {
    pub id: String,
    /// Outranks the log index when nodes compare messages.
    pub epoch: u64,
    pub feature_level: u32,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct State {
    pub(crate) header: Header,
    pub(crate) tokens: OrdMap<Digest, Token>,
    pub(crate) certificates: OrdMap<Host, Certificate>,
    pub(crate) requests: Requests,
    pub(crate) channels: Channels,
    pub(crate) bookings: OrdMap<u64, Arc<Booking>>,
    pub(crate) ledger: Ledger,
    pub(crate) outbox: crate::notifications::Outbox,
    pub(crate) outages: Vector<Outage>,
    pub(crate) past_repairs: Vector<PastRepair>,
    pub(crate) records: OrdMap<String, Record>,
    pub(crate) condition_lists: ConditionLists,
    nodes: OrdMap<NodeName, Arc<Node>>,
    /// Unfinished jobs, and those that finished last.
    jobs: OrdMap<JobId, Arc<Job>>,
    /// The gangs of group checks. Only [`State::job`] finds them, by their ids.
    pub(crate) tests: OrdMap<JobId, Arc<Job>>,
    pub(crate) investigations: OrdMap<crate::InvestigationId, Arc<crate::Investigation>>,

    blocks: OrdMap<BlockName, OrdSet<NodeName>>,
    queue: OrdSet<QueueKey>,
    pub(crate) finished: OrdMap<u64, JobId>,
    /// The number of jobs that use each stored environment.
    blobs: OrdMap<Digest, u32>,
    adopted: OrdMap<JobId, OrdSet<(AttemptId, NodeName)>>,
    /// Over the unfinished jobs.
    pub(crate) spec_bytes: u64,
    holdings: Holdings,
    pub(crate) caps: Option<crate::caps::CapTally>,
    pub(crate) firm_claims: OrdMap<NodeName, Vec<JobId>>,
    /// For the claims of jobs with roles.
    pub(crate) claimed_roles: OrdMap<(JobId, NodeName), RoleId>,
    healthy_gpus: u64,
    /// Only those that still hold something.
    pub(crate) revoked_nodes: OrdSet<NodeName>,
    pub(crate) waits: Waits,
    /// Only during [`State::apply_noting`].
    pub(crate) noted: Option<Delta>,
}

impl State {
    /// `None` until the cluster has been founded.
    pub fn cluster(&self) -> Option<&Cluster> {
        self.header.cluster.as_deref()
    }

    /// The last log index applied.
    pub fn index(&self) -> u64 {
        self.header.index
    }

    /// The time of the last log entry.
    pub fn now(&self) -> Time {
        self.header.now
    }

    /// Grows with every job that finishes, among other events.
    pub fn sequence(&self) -> u64 {
        self.header.sequence
    }

    /// The highest job id given out.
    pub fn last_job(&self) -> JobId {
        self.header.last_job
    }

    /// Whether a restore passed over this id, so that its job, if there was one, is unknown.
    pub fn was_skipped(&self, id: JobId) -> bool {
        self.header.skipped_jobs.iter().any(|skip| skip.after < id && id <= skip.through)
    }

    pub fn config(&self) -> &Arc<Config> {
        &self.header.config
    }

    pub fn policy(&self) -> &Policy {
        &self.header.config.policy
    }

    pub fn restart_rules(&self) -> &RestartRules {
        &self.header.restart_rules
    }

    /// Empty until an operator applies some. Until then, blocks are as discovered.
    pub fn topologies(&self) -> &Arc<Topologies> {
        &self.header.topologies
    }

    /// What a partition's jobs are placed by, unless that is the reported blocks.
    pub fn layout(&self, partition: Option<&str>) -> Option<&Layout> {
        let name = self.config().partition(partition).and_then(|partition| partition.topology.as_deref());
        self.topologies().get(name).map(|topology| &topology.layout)
    }

    fn listed_blocks(&self, partition: Option<&str>) -> Option<&Blocks> {
        if let Layout::Blocks(blocks) = self.layout(partition)? { Some(blocks) } else { None }
    }

    /// The node's block, for the jobs of this partition.
    pub fn block_in(&self, partition: Option<&str>, node: &Node) -> BlockName {
        self.listed_blocks(partition).map_or_else(|| node.block.clone(), |blocks| blocks.name_for(&node.name))
    }

    /// The nodes that the partition names. `None` is every node.
    fn members_of(&self, partition: Option<&str>) -> Option<BTreeSet<NodeName>> {
        let list = self.config().partition(partition)?.nodes.as_deref()?;
        hostlist::nodes(list).ok().map(BTreeSet::from_iter)
    }

    /// The most GPUs that one node of the partition has.
    pub(crate) fn most_gpus_in(&self, partition: Option<&str>) -> u64 {
        let gpus = |node: &Arc<Node>| node.inventory.gpus.len() as u64;
        let most = match self.members_of(partition) {
            Some(members) => members.iter().filter_map(|name| self.node(name)).map(gpus).max(),
            None => self.nodes().map(gpus).max(),
        };
        most.unwrap_or(0)
    }

    /// The largest segment that is never split, for the jobs of this partition.
    ///
    /// Unless a file lists the blocks, trays that have yet to register may make one larger than any is now.
    pub fn largest_whole_segment(&self, partition: Option<&str>) -> usize {
        let (largest, members) = (self.largest_block(partition), self.members_of(partition));
        let have_all_registered = members.as_ref().is_some_and(|all| all.iter().all(|name| self.node(name).is_some()));
        if have_all_registered || self.listed_blocks(partition).is_some() {
            return largest;
        }
        let is_member = |node: &&NodeName| members.as_ref().is_none_or(|members| members.contains(*node));
        let discovered = self.discovered().blocks().into_iter().flat_map(Blocks::blocks);
        let discovered = discovered.map(|block| block.nodes.iter().filter(is_member).count()).max().unwrap_or(0);
        let has_nvlink = self.nodes().any(|node| node.inventory.fabric.is_some() && is_member(&&node.name));
        largest.max(discovered).max(if has_nvlink { TRAYS_PER_RACK } else { 0 })
    }

    /// How many nodes the partition's largest block is known to have.
    pub fn largest_block(&self, partition: Option<&str>) -> usize {
        let members = self.members_of(partition);
        let is_member = |node: &&NodeName| members.as_ref().is_none_or(|members| members.contains(*node));
        if let Some(blocks) = self.listed_blocks(partition) {
            return blocks.blocks().iter().map(|block| block.nodes.iter().filter(is_member).count()).max().unwrap_or(0);
        }
        let largest = self.blocks.values().map(|nodes| nodes.iter().filter(is_member).count()).max().unwrap_or(0);
        // A tray that leaves its rack must not let a whole rack's segment be split.
        let has_whole_block = |_: &&Blocks| self.blocks.values().all(|nodes| nodes.len() <= largest);
        self.discovered().blocks().filter(has_whole_block).map_or(0, Blocks::base).max(largest)
    }

    /// Those that are not over, oldest first.
    pub fn bookings(&self) -> impl Iterator<Item = &Arc<Booking>> {
        // Mostly there are none, and even an empty walk allocates.
        (!self.bookings.is_empty()).then(|| self.bookings.values()).into_iter().flatten()
    }

    pub fn token(&self, hash: &Digest) -> Option<&Token> {
        self.tokens.get(hash)
    }

    pub fn tokens(&self) -> impl Iterator<Item = &Token> {
        self.tokens.values()
    }

    /// What the user's unfinished jobs take.
    pub fn holding(&self, user: &str) -> Holding {
        self.holdings.of(user)
    }

    pub fn node(&self, name: &NodeName) -> Option<&Arc<Node>> {
        self.nodes.get(name)
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn healthy_gpus(&self) -> u64 {
        self.healthy_gpus
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.nodes.values()
    }

    pub fn nodes_after(&self, name: Option<NodeName>) -> impl Iterator<Item = &Arc<Node>> {
        self.nodes.range((name.map_or(Unbounded, Excluded), Unbounded)).map(|(_, node)| node)
    }

    /// Each block with its nodes.
    pub fn blocks(&self) -> impl Iterator<Item = (&BlockName, impl ExactSizeIterator<Item = &NodeName>)> {
        self.blocks.iter().map(|(name, nodes)| (name, nodes.iter()))
    }

    pub fn job(&self, id: JobId) -> Option<&Arc<Job>> {
        if id.is_test() { self.tests.get(&id) } else { self.jobs.get(&id) }
    }

    /// The attempt's job, if this is still its live attempt.
    pub fn live_job(&self, id: AttemptId) -> Option<&Arc<Job>> {
        self.job(id.job).filter(|job| job.live_attempt().is_some_and(|(live, _)| live == id))
    }

    /// The hold's job, unless the hold has outlived what it was for. Such a one may stay for ever.
    pub fn holder(&self, hold: &Hold) -> Option<&Arc<Job>> {
        self.live_job(hold.attempt).filter(|_| !hold.abandoned && !hold.adopted)
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Arc<Job>> {
        self.jobs.values()
    }

    pub fn jobs_after(&self, id: JobId) -> impl Iterator<Item = &Arc<Job>> {
        self.jobs.range((Excluded(id), Unbounded)).map(|(_, job)| job)
    }

    /// Those that the state still has, in the order that they finished.
    pub fn finished_jobs(&self) -> impl DoubleEndedIterator<Item = &Arc<Job>> {
        self.finished.values().filter_map(|id| self.job(*id))
    }

    /// How many are unfinished.
    pub fn live_jobs(&self) -> usize {
        self.jobs.len().saturating_sub(self.finished.len())
    }

    /// Pending jobs that are not held, gated or backing off, by priority and then place.
    pub fn queue(&self) -> impl Iterator<Item = &Arc<Job>> {
        self.queue.iter().filter_map(|(.., id)| self.job(*id))
    }

    /// The job's adopted attempts, each once for every node that holds it.
    pub fn adopted(&self, job: JobId) -> impl Iterator<Item = &(AttemptId, NodeName)> {
        self.adopted.get(&job).into_iter().flatten()
    }

    /// Those of all jobs.
    pub fn all_adopted(&self) -> impl Iterator<Item = &(AttemptId, NodeName)> {
        // Mostly there are none, and even an empty walk allocates.
        (!self.adopted.is_empty()).then(|| self.adopted.values().flatten()).into_iter().flatten()
    }

    /// The domain's free channel ids below `limit`, the longest unused first.
    pub fn free_channels(&self, domain: &Domain, limit: u32) -> impl Iterator<Item = ChannelId> {
        self.channels.free(domain, limit)
    }

    pub fn uses_blob(&self, hash: &Digest) -> bool {
        self.blobs.contains_key(hash)
    }

    /// How many stored environments the jobs use.
    pub fn blob_count(&self) -> usize {
        self.blobs.len()
    }

    /// The jobs that differ from `earlier`'s, at a cost that follows their number.
    pub fn jobs_changed_since(&self, earlier: &State) -> Vec<JobId> {
        changed_keys(&earlier.jobs, &self.jobs)
    }

    /// Those, and then the gangs of group checks that differ.
    pub fn gangs_changed_since(&self, earlier: &State) -> Vec<JobId> {
        let mut changed = self.jobs_changed_since(earlier);
        if !self.tests.is_empty() || !earlier.tests.is_empty() {
            changed.extend(changed_keys(&earlier.tests, &self.tests));
        }
        changed
    }

    /// The nodes that differ from `earlier`'s, at a cost that follows their number.
    pub fn nodes_changed_since(&self, earlier: &State) -> Vec<NodeName> {
        changed_keys(&earlier.nodes, &self.nodes)
    }

    pub(crate) fn next_sequence(&mut self) -> u64 {
        self.header.sequence += 1;
        self.header.sequence
    }

    pub(crate) fn put_job(&mut self, job: Arc<Job>) {
        let old = self.jobs.insert(job.id, job.clone());
        if let Some(delta) = &mut self.noted {
            delta.jobs.push((job.id, old.clone()));
        }
        self.waits.follow(job.id, old.as_deref(), Some(&job));
        self.condition_lists.follow(old.as_deref(), Some(&job));
        self.holdings.follow(old.as_deref(), Some(&job));
        if let Some(caps) = &mut self.caps {
            caps.follow(old.as_deref(), Some(&job), &self.header.config);
        }
        match old {
            Some(old) => self.unindex_job(&old),
            None => *self.blobs.entry(job.spec.first_step.environment).or_default() += 1,
        }
        if job.is_queued() {
            self.queue.insert(queue_key(&job));
        }
        for name in job.claimed_nodes() {
            let claimants = self.firm_claims.entry(name.clone()).or_default();
            if let Err(place) = claimants.binary_search(&job.id) {
                claimants.insert(place, job.id);
            }
        }
        for (name, role) in job.claimed_roles() {
            self.claimed_roles.insert((job.id, name.clone()), role);
        }
        match job.ended {
            Some(ended) => drop(self.finished.insert(ended.sequence, job.id)),
            None => self.spec_bytes += job.bytes(),
        }
    }

    /// `None` removes it.
    pub(crate) fn put_test(&mut self, id: JobId, gang: Option<Arc<Job>>) {
        let old = match gang {
            Some(gang) => self.tests.insert(id, gang),
            None => self.tests.remove(&id),
        };
        if let Some(delta) = &mut self.noted {
            delta.jobs.push((id, old));
        }
    }

    pub(crate) fn remove_job(&mut self, id: JobId) {
        let Some(job) = self.jobs.remove(&id) else { return };
        if let Some(delta) = &mut self.noted {
            delta.jobs.push((id, Some(job.clone())));
        }
        self.waits.follow(id, Some(&job), None);
        self.condition_lists.follow(Some(&job), None);
        self.holdings.follow(Some(&job), None);
        if let Some(caps) = &mut self.caps {
            caps.follow(Some(&job), None, &self.header.config);
        }
        self.unindex_job(&job);
        let hash = job.spec.first_step.environment;
        match self.blobs.get_mut(&hash) {
            Some(users) if *users > 1 => *users -= 1,
            _ => drop(self.blobs.remove(&hash)),
        }
    }

    fn unindex_job(&mut self, job: &Job) {
        if job.is_queued() {
            self.queue.remove(&queue_key(job));
        }
        for name in job.claimed_nodes() {
            match self.firm_claims.get_mut(name) {
                Some(claimants) if claimants[..] != [job.id] => claimants.retain(|id| *id != job.id),
                _ => drop(self.firm_claims.remove(name)),
            }
        }
        for name in job.claimed_roles().into_keys() {
            self.claimed_roles.remove(&(job.id, name.clone()));
        }
        match job.ended {
            Some(ended) => drop(self.finished.remove(&ended.sequence)),
            None => self.spec_bytes = self.spec_bytes.saturating_sub(job.bytes()),
        }
    }

    pub(crate) fn put_node(&mut self, node: Arc<Node>) {
        let old = self.nodes.insert(node.name.clone(), node.clone());
        if let Some(delta) = &mut self.noted {
            delta.nodes.push(node.clone());
        }
        for hold in old.iter().flat_map(|old| &old.holds).filter(|hold| hold.adopted) {
            let Some(places) = self.adopted.get_mut(&hold.attempt.job) else { continue };
            places.remove(&(hold.attempt, node.name.clone()));
            if places.is_empty() {
                self.adopted.remove(&hold.attempt.job);
            }
        }
        for hold in node.holds.iter().filter(|hold| hold.adopted) {
            self.adopted.entry(hold.attempt.job).or_default().insert((hold.attempt, node.name.clone()));
        }
        let healthy = |node: &Node| if node.is_healthy() { node.inventory.gpus.len() as u64 } else { 0 };
        self.healthy_gpus = (self.healthy_gpus + healthy(&node)).saturating_sub(old.as_deref().map_or(0, healthy));
        if node.revoked && !node.holds.is_empty() {
            self.revoked_nodes.insert(node.name.clone());
        } else if old.as_ref().is_some_and(|old| old.revoked) {
            self.revoked_nodes.remove(&node.name);
        }
        self.channels.follow(old.as_deref(), &node);
        if let Some(old) = old {
            if old.block == node.block {
                return;
            }
            match self.blocks.get_mut(&old.block) {
                Some(members) if members.len() > 1 => drop(members.remove(&old.name)),
                _ => drop(self.blocks.remove(&old.block)),
            }
        }
        self.blocks.entry(node.block.clone()).or_default().insert(node.name.clone());
    }

    /// The node must hold nothing.
    pub(crate) fn remove_node(&mut self, name: &NodeName) {
        // One that is down and empty counts in no index but that of the blocks.
        self.edit_node(name, |node| node.liveness = crate::Liveness::Down);
        let Some(node) = self.nodes.remove(name) else { return };
        self.note_removal(&node);
        match self.blocks.get_mut(&node.block) {
            Some(members) if members.len() > 1 => drop(members.remove(name)),
            _ => drop(self.blocks.remove(&node.block)),
        }
    }

    pub(crate) fn edit_node(&mut self, name: &NodeName, edit: impl FnOnce(&mut Node)) {
        if let Some(mut node) = self.node(name).cloned() {
            edit(Arc::make_mut(&mut node));
            self.note_service(Arc::make_mut(&mut node));
            self.put_node(node);
        }
    }
}

/// A job's priority, place and id.
type QueueKey = (Reverse<i32>, QueuePlace, JobId);

fn queue_key(job: &Job) -> QueueKey {
    (Reverse(job.queue_priority()), job.queue_place(), job.id)
}

fn changed_keys<K: Ord + Clone, V: PartialEq>(old: &OrdMap<K, V>, new: &OrdMap<K, V>) -> Vec<K> {
    let keys = old.diff(new).map(|item| match item {
        DiffItem::Add(key, _) | DiffItem::Remove(key, _) | DiffItem::Update { new: (key, _), .. } => key.clone(),
    });
    keys.collect()
}
