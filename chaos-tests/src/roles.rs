//! The roles of a planned job, and which of its tasks stop and start together, as the manual has it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::history::{Plan, Task};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Role {
    /// The least. This and `segment` count the spares that run, and no others.
    pub nodes: u32,
    pub segment: Option<u32>,
    pub most: Option<u32>,
    /// In each segment.
    pub running_spares: u32,
    pub restart: Restart,
    /// It has no GPUs. Each of its ranks runs beside the same rank of the first role.
    pub rides: bool,
    /// Its tasks run until they are stopped.
    pub sidecar: bool,
    pub channel_per_segment: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Restart {
    #[default]
    Gang,
    Segment,
    Node,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Resize {
    Restart,
    Live,
}

/// Some ranks of one role, which stop and start without the rest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slice {
    pub role: u32,
    pub first: u32,
    /// `None` is all that the role has.
    pub nodes: Option<u32>,
    /// The job has grown by it.
    pub extra: bool,
}

impl Slice {
    /// In a role of this size.
    pub fn ranks(self, size: usize) -> Range<usize> {
        let end = self.nodes.map_or(size, |nodes| (self.first + nodes) as usize);
        (self.first as usize).min(size)..end.min(size)
    }
}

pub fn name(role: u32) -> String {
    format!("r{role}")
}

impl Plan {
    /// A plain gang is one role.
    pub fn role(&self, index: u32) -> Role {
        let plain = Role { nodes: self.nodes, segment: self.segment, ..Role::default() };
        self.roles.get(index as usize).copied().unwrap_or(plain)
    }

    pub fn all_roles(&self) -> impl Iterator<Item = (u32, Role)> {
        (0..self.roles.len().max(1) as u32).map(|index| (index, self.role(index)))
    }

    /// One role alone is submitted as the job's own options.
    pub fn has_named_roles(&self) -> bool {
        self.roles.len() > 1
    }

    pub fn has_slices(&self) -> bool {
        self.resize == Some(Resize::Live) || self.roles.iter().any(|role| role.restart != Restart::Gang)
    }

    /// The role on whose nodes the task runs.
    pub fn host_of(&self, task: &Task) -> u32 {
        if self.role(task.role).rides { 0 } else { task.role }
    }

    /// `None` if a fault of the task's node stops the whole job.
    pub fn slice_of(&self, task: &Task) -> Option<Slice> {
        let index = self.host_of(task);
        let role = self.role(index);
        let extra = self.resize == Some(Resize::Live) && task.rank >= role.nodes;
        let nodes = match role.restart {
            _ if extra => Some(role.segment.unwrap_or(1)),
            Restart::Gang => return None,
            Restart::Node => Some(1),
            Restart::Segment => role.segment.or(self.resize.map(|_| role.nodes)),
        };
        Some(Slice { role: index, first: nodes.map_or(0, |nodes| task.rank / nodes * nodes), nodes, extra })
    }

    /// The role and the segment whose own channel the task has. `None` if it has that of the whole job.
    pub fn channel_owner(&self, task: &Task) -> Option<(u32, u32)> {
        let host = self.role(self.host_of(task));
        host.channel_per_segment.then(|| (self.host_of(task), task.rank / host.segment.unwrap_or(u32::MAX)))
    }

    /// The nodes of the task's role that it starts with, as it was told them.
    pub fn starts_with<'a>(&self, task: &'a Task) -> &'a [String] {
        let role = self.role(task.role);
        match self.slice_of(task).filter(|slice| slice.extra || task.start > 1) {
            Some(_) if role.rides => std::slice::from_ref(&task.node),
            Some(slice) => &task.gang[slice.ranks(task.gang.len())],
            None if self.resize == Some(Resize::Live) => &task.gang[..task.gang.len().min(role.nodes as usize)],
            None => &task.gang,
        }
    }

    /// Whether the job has grown by it while it ran.
    pub fn is_extra(&self, task: &Task) -> bool {
        self.slice_of(task).is_some_and(|slice| slice.extra)
    }

    /// The task's status, and after how long. `None` if it waits to be stopped.
    pub fn course_of(&self, task: &Task) -> (u8, Option<u64>) {
        let run_ms = self.run_ms_in(task.attempt) >> task.start.saturating_sub(1).min(63);
        match self.failing_rank {
            _ if self.role(task.role).sidecar => (0, None),
            Some(rank) if (0, rank) != (task.role, task.rank) => (1, None),
            failing => (u8::from(failing.is_some()), Some(run_ms)),
        }
    }

    /// The sizes, with spares, of the runs of nodes that each need one rack.
    pub fn pieces(&self) -> Vec<u32> {
        if self.same_block {
            return vec![self.nodes];
        }
        let of_role = |(_, role): (u32, Role)| {
            let size = role.segment.unwrap_or(role.nodes);
            std::iter::repeat_n(size + self.spares, (role.nodes / size) as usize)
        };
        self.all_roles().filter(|(_, role)| !role.rides).flat_map(of_role).collect()
    }
}
