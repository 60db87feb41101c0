//! An attempt's id, as a node knows it.

use rackem_proto::node as pb;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id {
    pub job: u64,
    pub attempt: u32,
}

impl std::fmt::Display for Id {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.job, self.attempt)
    }
}

impl From<Option<pb::AttemptId>> for Id {
    fn from(wire: Option<pb::AttemptId>) -> Id {
        let pb::AttemptId { job, attempt } = wire.unwrap_or_default();
        Id { job, attempt }
    }
}

impl From<Id> for Option<pb::AttemptId> {
    fn from(Id { job, attempt }: Id) -> Self {
        Some(pb::AttemptId { job, attempt })
    }
}
