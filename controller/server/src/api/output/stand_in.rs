//! Reading a shared output file on another node than its source. The client sees the source's positions throughout, so
//! a read that is resumed repeats nothing, whichever node answers.

use rackem_proto::api::OutputPosition;
use rackem_state::{Attempt, Job, NodeName};
use rackem_text::pattern;

use super::sources::{self, Source};

pub struct StandIn {
    pub node: NodeName,
    pub files: SharedFiles,
}

/// Each node knows a shared file by the first of its own ranks.
pub struct SharedFiles {
    source_rank: u32,
    stand_in_rank: u32,
    /// Otherwise each node has an error file of its own, or none.
    shares_errors: bool,
}

impl StandIn {
    /// A node notes where its part of the file starts while it prepares, so one that was committed after the source
    /// would miss the first lines. One whose slice has stopped would miss the last, unless it is told to read on to the
    /// end of the file.
    pub fn find(
        job: &Job,
        attempt: &Attempt,
        source: &Source,
        reads_on: bool,
        is_alive: impl Fn(&NodeName) -> bool,
    ) -> Option<Self> {
        let began = sources::committed_at(job, attempt, source.place)?;
        let others = attempt.placed_members().filter(|(place, member)| {
            let is_beside = place.role == source.place.role && member.launch == source.launch;
            let saw_the_start = sources::committed_at(job, attempt, *place).is_some_and(|at| at <= began);
            is_beside && saw_the_start && member.node != source.node && is_alive(&member.node)
        });
        let (active, stopped): (Vec<_>, Vec<_>) =
            others.partition(|(place, _)| attempt.slices.is_active_at(job.spec.host_of(*place)));
        let &(place, member) = active.first().or(stopped.first().filter(|_| reads_on))?;
        let step = job.spec.role(place.role).step;
        let files = SharedFiles {
            source_rank: source.place.rank * step.tasks_per_node,
            stand_in_rank: place.rank * step.tasks_per_node,
            shares_errors: step.error.as_deref().is_some_and(pattern::is_shared_by_nodes),
        };
        Some(StandIn { node: member.node.clone(), files })
    }
}

impl SharedFiles {
    /// `None` for a file that only the source has.
    pub fn to_stand_in(&self, at: OutputPosition) -> Option<OutputPosition> {
        self.with_rank(at, self.stand_in_rank)
    }

    /// `None` for a file that only the stand-in has.
    pub fn to_source(&self, at: OutputPosition) -> Option<OutputPosition> {
        self.with_rank(at, self.source_rank)
    }

    fn with_rank(&self, at: OutputPosition, rank: u32) -> Option<OutputPosition> {
        (!at.stderr || self.shares_errors).then_some(OutputPosition { rank, ..at })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_in_shared_files_are_translated_both_ways_and_others_are_dropped() {
        let at = |rank, stderr| OutputPosition { rank, stderr, offset: 70, ..OutputPosition::default() };
        let files = SharedFiles { source_rank: 0, stand_in_rank: 4, shares_errors: false };
        assert_eq!(files.to_source(at(4, false)), Some(at(0, false)));
        assert_eq!(files.to_stand_in(at(0, false)), Some(at(4, false)));
        assert_eq!((files.to_source(at(5, true)), files.to_stand_in(at(0, true))), (None, None));
        assert_eq!(SharedFiles { shares_errors: true, ..files }.to_source(at(4, true)), Some(at(0, true)));
    }
}
