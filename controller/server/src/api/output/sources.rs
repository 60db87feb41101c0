//! Which nodes have an attempt's output.

use std::path::Path;

use rackem_proto::api as pb;
use rackem_state::{Attempt, Job, LaunchNumber, NodeName, Place, RoleId, Time};
use rackem_text::pattern;

use crate::views::roles;

/// What one launch has written on one node.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    pub place: Place,
    pub launch: LaunchNumber,
    pub node: NodeName,
}

/// The tasks whose output is asked for.
pub struct Selection {
    role: Option<RoleId>,
    /// The place of the node that has the one rank.
    node: Option<u32>,
    /// Even those with no task, and those that share a file.
    has_every_node: bool,
}

/// Whether several nodes write to one file, as one name on every node means on a shared file system.
pub fn is_shared(job: &Job, role: RoleId) -> bool {
    let (role, all) = (job.spec.role(role), &job.spec.shape);
    let is_alone = role.step.kind.is_some() || (all.roles.is_none() && all.ranked().largest() == 1);
    !is_alone && role.step.output.as_deref().is_some_and(pattern::is_shared_by_nodes)
}

/// The file that the role's nodes share in this attempt, if they share one.
pub fn shared_path(job: &Job, attempt: u32, role: RoleId) -> Option<String> {
    let own = job.spec.role(role);
    let aborted = job.attempts.iter().filter(|one| one.number < attempt && one.committed_at.is_none());
    let values = pattern::Values {
        job: job.id.0,
        name: &job.spec.name,
        user: &job.user,
        restarts: attempt.saturating_sub(1 + aborted.count() as u32),
        attempt,
        array: job.task.as_deref().map(|task| (task.array.0, task.index)),
        role: own.name.unwrap_or_default(),
        ..Default::default()
    };
    let name = pattern::expand(own.step.output.as_deref().filter(|_| is_shared(job, role))?, &values).ok()?;
    Some(Path::new(&own.step.working_dir).join(name).display().to_string())
}

/// When the launch that has the place now was told to run.
pub fn committed_at(job: &Job, attempt: &Attempt, place: Place) -> Option<Time> {
    attempt.slices.at(job.spec.host_of(place)).map_or(attempt.committed_at, |slice| slice.committed_at)
}

/// Whether an earlier role writes to the same file, which then has this one's output too.
fn follows_another(job: &Job, role: RoleId) -> bool {
    let file = |id| (&job.spec.role(id).step.output, &job.spec.role(id).step.working_dir);
    let is_per_role = file(role).0.as_deref().is_some_and(pattern::names_role);
    is_shared(job, role) && !is_per_role && (0..role.0).any(|earlier| file(RoleId(earlier)) == file(role))
}

impl Selection {
    pub fn of(job: &Job, attempt: &Attempt, request: &pb::ReadOutputRequest) -> Result<Selection, String> {
        let role = (!request.role.is_empty()).then(|| roles::find(&job.spec, &request.role)).transpose()?;
        let Some(rank) = request.rank else {
            return Ok(Selection { role, node: None, has_every_node: request.stall_hook });
        };
        let own = job.spec.role(role.unwrap_or_default());
        let nodes = match job.spec.resize {
            _ if own.step.kind.is_some() => 1,
            Some(_) => own.shape.largest(),
            None => attempt.members_of(own.id).len() as u32,
        };
        let ranks = nodes * own.step.tasks_per_node;
        if rank >= ranks {
            let whose = own.name.map(|name| format!("the role {name} of ")).unwrap_or_default();
            return Err(format!("{whose}job {} has ranks 0 to {}", job.id, ranks.saturating_sub(1)));
        }
        Ok(Selection { role: Some(own.id), node: Some(rank / own.step.tasks_per_node), has_every_node: false })
    }

    fn has(&self, job: &Job, place: Place) -> bool {
        if self.has_every_node {
            return self.role.is_none_or(|role| role == place.role);
        }
        let is_on_node = match self.node {
            _ if job.spec.first_step.kind.is_some() => place == Place::default(),
            Some(node) => node == place.rank,
            None => place.rank == 0 || !is_shared(job, place.role),
        };
        is_on_node && self.role.map_or_else(|| !follows_another(job, place.role), |role| role == place.role)
    }

    /// Those of every launch that has been committed, rank after rank, and for each the oldest first.
    pub fn sources(&self, job: &Job, attempt: &Attempt) -> Vec<Source> {
        let past = attempt.slices.past_launches.iter().flat_map(|past| {
            let Place { role, rank } = past.first;
            (rank..).zip(&past.nodes).map(move |(rank, node)| (Place { role, rank }, past.number, node))
        });
        let current = attempt.placed_members().filter(|(place, _)| committed_at(job, attempt, *place).is_some());
        let all = past.chain(current.map(|(place, member)| (place, member.launch, &member.node)));
        let chosen = all.filter(|(place, ..)| self.has(job, *place));
        let mut sources =
            Vec::from_iter(chosen.map(|(place, launch, node)| Source { place, launch, node: node.clone() }));
        sources.sort_unstable();
        sources.dedup();
        sources
    }
}
