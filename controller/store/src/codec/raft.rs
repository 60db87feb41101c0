//! The stored and sent form of openraft's types. Ours, so that openraft can change its own.

use std::collections::BTreeMap;

use openraft::EntryPayload;
use rackem_proto::store as pb;

use super::{Wire, required, wire};
use crate::raft::{Entry, LeaderId, LogId, Member, Membership, Proposal, SnapshotMeta, StoredMembership, Vote};

wire!(
    LogId as pb::LogId,
    |this| pb::LogId { term: this.leader_id.term, leader: this.leader_id.node_id, index: this.index },
    |stored| LogId::new(LeaderId { term: stored.term, node_id: stored.leader }, stored.index)
);
required!(LogId as pb::LogId);

wire!(
    Vote as pb::Vote,
    |this| pb::Vote { term: this.leader_id.term, leader: this.leader_id.node_id, committed: this.committed },
    |stored| Vote { leader_id: LeaderId { term: stored.term, node_id: stored.leader }, committed: stored.committed }
);
required!(Vote as pb::Vote);

wire!(
    Membership as pb::Membership,
    |this| pb::Membership {
        configs: this.get_joint_config().iter().map(|ids| pb::Voters { ids: ids.iter().copied().collect() }).collect(),
        controllers: this
            .nodes()
            .map(|(&id, member)| {
                let Member { name, peer_address, api_address } = member.clone();
                pb::Controller { id, name, peer_address, api_address }
            })
            .collect(),
    },
    |stored| {
        let members = stored.controllers.into_iter().map(|pb::Controller { id, name, peer_address, api_address }| {
            (id, Member { name, peer_address, api_address })
        });
        match stored.configs.is_empty() {
            true => Membership::default(),
            false => Membership::new(
                stored.configs.into_iter().map(|voters| voters.ids.into_iter().collect()).collect(),
                members.collect::<BTreeMap<_, _>>(),
            )?,
        }
    }
);
required!(Membership as pb::Membership);

wire!(
    Entry as pb::Entry,
    |this| pb::Entry {
        id: this.log_id.to_wire(),
        payload: match &this.payload {
            EntryPayload::Blank => None,
            EntryPayload::Normal(proposal) => Some(pb::entry::Payload::Batch(proposal.0.clone())),
            EntryPayload::Membership(membership) => Some(pb::entry::Payload::Membership(membership.to_wire())),
        },
    },
    |stored| Entry {
        log_id: Wire::from_wire(stored.id)?,
        payload: match stored.payload {
            None => EntryPayload::Blank,
            Some(pb::entry::Payload::Batch(bytes)) => EntryPayload::Normal(Proposal(bytes)),
            Some(pb::entry::Payload::Membership(membership)) => EntryPayload::Membership(Wire::from_wire(membership)?),
        },
    }
);

wire!(
    SnapshotMeta as pb::SnapshotMeta,
    |this| pb::SnapshotMeta {
        last: this.last_log_id.to_wire(),
        membership_id: this.last_membership.log_id().to_wire(),
        membership: this.last_membership.membership().to_wire(),
    },
    |stored| SnapshotMeta {
        last_log_id: Wire::from_wire(stored.last)?,
        last_membership: StoredMembership::new(
            Wire::from_wire(stored.membership_id)?,
            Wire::from_wire(stored.membership)?
        ),
    }
);
