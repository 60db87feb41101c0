//! A job as a list of roles, each with its own nodes and command. An ordinary job is one role with no name.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Serialize;

use crate::{JobSpec, Shape, Slice, Step, limits};

/// A role's place in its job's list.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct RoleId(pub u32);

impl RoleId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// What a node's fault stops and starts again.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub enum Restart {
    #[default]
    Gang,
    /// With no segment, the role.
    Segment,
    Node,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Recovery {
    pub restart: Restart,
    /// How many nodes at the end of each segment are spares that run the command. They have ranks like the others.
    pub running_spares: u32,
}

/// How a running job changes its size.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Resize {
    /// By a new attempt.
    Restart,
    /// By starting and stopping only the segments concerned.
    Live,
}

/// The part of a role that placement does not read.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct RoleSpec {
    /// `None` in a batch job or an allocation, whose later steps say what runs where.
    pub step: Option<Step>,
    /// The job does not wait for its tasks.
    pub sidecar: bool,
    pub recovery: Recovery,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct RoleShapes {
    /// One for each shape.
    pub names: Vec<String>,
    pub shapes: Vec<Shape>,
    /// Each group lies in one block. No role is in two.
    pub same_block: Vec<RoleGroup>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct RoleGroup {
    pub roles: Vec<RoleId>,
}

/// One role of a job, or the whole of an ordinary one.
#[derive(Debug, Clone, Copy)]
pub struct JobRole<'a> {
    pub id: RoleId,
    pub name: Option<&'a str>,
    pub shape: &'a Shape,
    pub step: &'a Step,
    pub sidecar: bool,
    pub recovery: Recovery,
}

/// One node's place in its job.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Place {
    pub role: RoleId,
    /// Among its role's nodes.
    pub rank: u32,
}

/// A node of a role that rides, and the node of another role on which it does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ride {
    pub rider: Place,
    pub host: Place,
}

impl Shape {
    /// The shape of a job that has these roles, and is otherwise like this one.
    pub fn with_roles(&self, roles: RoleShapes) -> Shape {
        let placed = roles.shapes.iter().filter(|role| !role.rides);
        Shape {
            nodes: placed.fold(0, |sum: u32, role| sum.saturating_add(role.nodes)),
            exclusive: self.exclusive,
            partition: self.partition.clone(),
            nodelist: self.nodelist.clone(),
            exclude: self.exclude.clone(),
            roles: Some(Arc::new(roles)),
            ..Shape::default()
        }
    }

    pub fn all_roles(&self) -> &[Shape] {
        self.roles.as_ref().map_or(std::slice::from_ref(self), |roles| &roles.shapes)
    }

    /// Those that take nodes of their own.
    pub fn placed_roles(&self) -> impl Iterator<Item = (RoleId, &Shape)> + Clone {
        (0..).map(RoleId).zip(self.all_roles()).filter(|(_, role)| !role.rides)
    }

    pub fn role(&self, id: RoleId) -> &Shape {
        self.all_roles().get(id.index()).unwrap_or(self)
    }

    pub fn role_name(&self, id: RoleId) -> Option<&str> {
        self.roles.as_ref()?.names.get(id.index()).map(String::as_str)
    }

    /// This shape with each of its roles changed.
    pub fn map_roles(&self, change: impl FnMut(&Shape) -> Shape) -> Shape {
        let mut shapes = Vec::from_iter(self.all_roles().iter().map(change));
        match &self.roles {
            Some(roles) => {
                self.with_roles(RoleShapes { names: roles.names.clone(), shapes, same_block: roles.same_block.clone() })
            }
            None => shapes.swap_remove(0),
        }
    }

    pub fn same_block(&self) -> &[RoleGroup] {
        self.roles.as_ref().map_or(&[], |roles| &roles.same_block)
    }

    /// The roles that share a block with this one, itself among them, if it is kept to one.
    pub fn block_group(&self, role: RoleId) -> Option<&[RoleId]> {
        self.same_block().iter().map(|group| &group.roles[..]).find(|roles| roles.contains(&role))
    }

    /// At its smallest size, if a whole node has so many.
    pub fn gpus(&self, per_node: u32) -> u64 {
        self.all_roles().iter().map(|role| u64::from(role.ask.gpus.unwrap_or(per_node)) * u64::from(role.nodes)).sum()
    }

    pub fn has_range(&self) -> bool {
        self.all_roles().iter().any(|role| role.most.is_some())
    }

    /// The role of each node of a gang of the smallest size, in rank order.
    pub fn roles_by_rank(&self) -> impl Iterator<Item = RoleId> {
        self.placed_roles().flat_map(|(id, role)| std::iter::repeat_n(id, role.nodes as usize))
    }

    /// The roles on whose nodes this one could ride: those with GPUs, and only those of its block if it is kept to one.
    pub fn hosts_of(&self, rider: RoleId) -> impl Iterator<Item = (RoleId, &Shape)> + Clone {
        let group = self.block_group(rider);
        self.placed_roles()
            .filter(move |(id, role)| role.ask.gpus != Some(0) && group.is_none_or(|all| all.contains(id)))
    }

    /// Where each riding role runs. They take the hosts' nodes in turn, so that none carries more than it must.
    pub fn rides(&self) -> Vec<Ride> {
        let rides_of = |seating: Seating| {
            let ride = |rank| Some(Ride { rider: Place { role: seating.role, rank }, host: seating.host_of(rank)? });
            Vec::from_iter((0..seating.nodes).filter_map(ride))
        };
        self.seatings().flat_map(rides_of).collect()
    }

    /// Those of [`Shape::rides`] whose hosts are in the slice.
    pub(crate) fn rides_on(&self, slice: &Slice) -> Vec<Ride> {
        let mut rides = Vec::new();
        for seating in self.seatings() {
            let ride = |host| Some(Ride { rider: Place { role: seating.role, rank: seating.rider_on(host)? }, host });
            rides.extend(slice.places().filter_map(ride));
        }
        rides.sort_by_key(|ride| ride.rider);
        rides
    }

    /// `None` unless the place is of a role that rides.
    pub(crate) fn host_of(&self, rider: Place) -> Option<Place> {
        self.seating(rider.role)?.host_of(rider.rank)
    }

    fn seatings(&self) -> impl Iterator<Item = Seating> {
        (0..self.all_roles().len() as u32).filter_map(|role| self.seating(RoleId(role)))
    }

    fn seating(&self, role: RoleId) -> Option<Seating> {
        let own = self.all_roles().get(role.index()).filter(|own| own.rides)?;
        let ranks = |host: &Shape| host.nodes.saturating_sub(host.spares.saturating_mul(host.pieces()));
        let hosts = Vec::from_iter(self.hosts_of(role).map(|(id, host)| (id, ranks(host))));
        let seats: u32 = hosts.iter().map(|(_, ranks)| ranks).sum();
        let earlier = self.all_roles()[..role.index()].iter().filter(|other| other.rides);
        let first_seat = earlier.map(|other| other.nodes).sum::<u32>().checked_rem(seats)?;
        Some(Seating { role, nodes: own.nodes, hosts, seats, first_seat })
    }
}

/// How one riding role lies on its hosts. Each of their ranks is a seat, and the seats count role after role.
struct Seating {
    role: RoleId,
    nodes: u32,
    /// Each with the number of its ranks.
    hosts: Vec<(RoleId, u32)>,
    /// At least 1.
    seats: u32,
    /// That of its rank 0. The others follow, and after the last seat comes the first.
    first_seat: u32,
}

impl Seating {
    fn host_of(&self, rank: u32) -> Option<Place> {
        if rank >= self.nodes {
            return None;
        }
        let mut seat = (self.first_seat + rank) % self.seats;
        for &(role, ranks) in &self.hosts {
            if seat < ranks {
                return Some(Place { role, rank: seat });
            }
            seat -= ranks;
        }
        None
    }

    /// The rank that rides there.
    fn rider_on(&self, host: Place) -> Option<u32> {
        let own = self.hosts.iter().position(|&(role, ranks)| role == host.role && host.rank < ranks)?;
        let seat = self.hosts[..own].iter().map(|(_, ranks)| ranks).sum::<u32>() + host.rank;
        Some((seat + self.seats - self.first_seat) % self.seats).filter(|rank| *rank < self.nodes)
    }
}

impl JobSpec {
    pub fn role(&self, id: RoleId) -> JobRole<'_> {
        let own = self.roles.get(id.index());
        JobRole {
            id,
            name: self.shape.role_name(id),
            shape: self.shape.role(id),
            step: own.and_then(|role| role.step.as_ref()).unwrap_or(&self.first_step),
            sidecar: own.is_some_and(|role| role.sidecar),
            recovery: own.map_or(self.recovery, |role| role.recovery),
        }
    }

    pub fn all_roles(&self) -> impl Iterator<Item = JobRole<'_>> {
        (0..self.roles.len().max(1) as u32).map(|id| self.role(RoleId(id)))
    }

    /// Whether each role has a command of its own, and so its own ranks. The roles of a batch job are one world.
    pub fn has_worlds(&self) -> bool {
        !self.roles.is_empty() && self.first_step.kind.is_none()
    }

    /// Whether some of its nodes can stop or start while the others run on.
    pub fn has_slices(&self) -> bool {
        self.resize == Some(Resize::Live) || self.all_roles().any(|role| role.recovery.restart != Restart::Gang)
    }

    /// Whether its nodes are told of each other's comings and goings, and of each role's port.
    pub fn has_membership(&self) -> bool {
        self.has_slices() || self.resize.is_some() || self.has_worlds()
    }

    pub(crate) fn validate_roles(&self) -> Result<(), String> {
        let counts = self.shape.roles.as_ref().map(|roles| [roles.names.len(), roles.shapes.len()]);
        if counts != (!self.roles.is_empty()).then_some([self.roles.len(); 2]) {
            return Err("the job's roles and their shapes differ in number".into());
        }
        if self.roles.len() > limits::ROLES {
            return Err(format!("the job has {} roles, and the limit is {}", self.roles.len(), limits::ROLES));
        }
        let mut names = BTreeSet::new();
        for role in self.all_roles() {
            let checked = self.validate_role(role);
            let Some(name) = role.name else { return checked.and_then(|()| self.validate_resize()) };
            check_role_name(name)?;
            if !names.insert(variable_name(name)) {
                return Err(format!("two roles are named {name}, apart from letter case and - for _"));
            }
            checked.map_err(|cause| format!("role {name}: {cause}"))?;
        }
        if self.all_roles().all(|role| role.sidecar) {
            return Err("every role is a sidecar, so nothing would end the job".into());
        }
        self.validate_role_shapes()?;
        self.validate_resize()
    }

    fn validate_role(&self, role: JobRole) -> Result<(), String> {
        role.shape.validate()?;
        if role.step.container.as_ref().is_some_and(|container| container.image.is_empty()) {
            return Err("the options of a job's container need --container-image".into());
        }
        if role.step.kind != self.first_step.kind || role.step.environment != self.first_step.environment {
            return Err("it is of another kind than its job".into());
        }
        let Recovery { restart, running_spares } = role.recovery;
        if role.step.kind.is_some() && (role.sidecar || role.shape.rides || running_spares > 0) {
            return Err("a batch job or an allocation has no sidecars, and runs nothing on spares".into());
        }
        if running_spares > 0 && (restart != Restart::Node || running_spares >= role.shape.piece()) {
            return Err("--run-on-spares restarts each node by itself, so it rules out another --restart".into());
        }
        // The other nodes of a batch job start no code again.
        if restart != Restart::Gang && !self.requeue && role.step.kind.is_none() {
            return Err("--no-requeue rules out --restart and --run-on-spares, which start the job's code again".into());
        }
        if restart != Restart::Gang && self.resize == Some(Resize::Restart) {
            return Err(
                "--resize restart stops the whole gang; with --restart segment or node, use --resize live".into()
            );
        }
        role.step.validate()
    }

    fn validate_role_shapes(&self) -> Result<(), String> {
        let Some(roles) = &self.shape.roles else { return Ok(()) };
        if self.shape.with_roles(RoleShapes::clone(roles)) != self.shape
            || roles.shapes.iter().any(|one| one.roles.is_some())
        {
            return Err("the job's shape is not the sum of its roles".into());
        }
        let most: u64 = roles.shapes.iter().map(|role| u64::from(role.largest())).sum();
        if most > limits::NODES_PER_JOB.into() {
            return Err(format!("the roles have {most} nodes in all, and the limit is {}", limits::NODES_PER_JOB));
        }
        let mut grouped = BTreeSet::new();
        if !roles
            .same_block
            .iter()
            .flat_map(|group| &group.roles)
            .all(|id| id.index() < roles.shapes.len() && grouped.insert(id))
        {
            return Err("same_block names a role twice, or one that the job does not have".into());
        }
        let has_hosts = |role: JobRole| {
            let hosts: u32 = self.shape.hosts_of(role.id).map(|(_, host)| host.ranked().nodes).sum();
            role.shape.ask.gpus == Some(0) && role.shape.most.is_none() && role.shape.nodes <= hosts
        };
        match self.all_roles().filter(|role| role.shape.rides).all(has_hosts) {
            true => self.shape.validate(),
            false => Err("a role has too few nodes of others to run on".into()),
        }
    }

    fn validate_resize(&self) -> Result<(), String> {
        match self.resize {
            None => Ok(()),
            Some(_) if !self.shape.has_range() => Err("--resize needs a range of sizes, such as --nodes 4-16".into()),
            Some(_) if !self.requeue => {
                Err("--no-requeue rules out --resize, which starts the job's code again".into())
            }
            Some(_) if self.shape.exclusive => {
                Err("--exclusive=topo is for a job of one size, so it rules out --resize".into())
            }
            Some(Resize::Live) if self.first_step.kind.is_some() => {
                Err("a batch job or an allocation cannot use --resize live".into())
            }
            Some(_) => Ok(()),
        }
    }
}

/// As a role's name stands in the names of variables.
pub fn variable_name(role: &str) -> String {
    role.to_ascii_uppercase().replace('-', "_")
}

fn check_role_name(name: &str) -> Result<(), String> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if is_plain && (1..=limits::ROLE_NAME_BYTES).contains(&name.len()) {
        return Ok(());
    }
    let name = rackem_text::excerpt(name, 80);
    Err(format!("a role's name has 1 to {} letters, digits, _ and -, and {name:?} does not", limits::ROLE_NAME_BYTES))
}
