//! The state as a sequence of parts, from which snapshots and the state hash are made.

use std::sync::Arc;

use rackem_topology::Topologies;
use serde::Serialize;
use sha2::{Digest as _, Sha256};

use crate::{
    Booking, Certificate, ChannelUse, Cluster, Config, Digest, Job, JobId, Node, Outage, PastRepair, Record, Request,
    State, Supply, Time, Token, Usage,
};

/// All that is not a row of some table.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Header {
    pub cluster: Option<Arc<Cluster>>,
    pub index: u64,
    pub now: Time,
    pub last_job: JobId,
    /// Orders events that share a log entry.
    pub sequence: u64,
    pub config: Arc<Config>,
    pub topologies: Arc<Topologies>,
    pub last_booking: u64,
    /// The job ids that each restore passed over.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub skipped_jobs: Vec<Skip>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub discovered: Arc<Topologies>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub panels: Arc<Vec<crate::Panel>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Skip {
    pub after: JobId,
    pub through: JobId,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub enum Part {
    Header(Header),
    Token(Token),
    Request(Request),
    Node(Arc<Node>),
    ChannelUse(ChannelUse),
    Job(Arc<Job>),
    Booking(Arc<Booking>),
    Supply(Supply),
    Usage(Arc<Usage>),
    Outage(Outage),
    PastRepair(PastRepair),
    Record(Record),
    Certificate(Certificate),
}

impl State {
    /// Everything but the indexes, in a fixed order.
    pub fn parts(&self) -> impl Iterator<Item = Part> {
        [Part::Header(self.header.clone())]
            .into_iter()
            .chain(self.tokens().cloned().map(Part::Token))
            .chain(self.requests.iter().cloned().map(Part::Request))
            .chain(self.nodes().cloned().map(Part::Node))
            .chain(self.channels.uses().map(Part::ChannelUse))
            .chain(self.jobs().cloned().map(Part::Job))
            .chain(self.bookings().cloned().map(Part::Booking))
            .chain((!self.ledger.teams.is_empty()).then_some(Part::Supply(self.ledger.supply)))
            .chain(self.ledger.teams.values().cloned().map(Part::Usage))
            .chain(self.outages().cloned().map(Part::Outage))
            .chain(self.past_repairs().cloned().map(Part::PastRepair))
            .chain(self.records().cloned().map(Part::Record))
            .chain(self.certificates().cloned().map(Part::Certificate))
    }

    /// Puts back one of [`State::parts`], into a state that began as the default.
    pub fn restore(&mut self, part: Part) {
        match part {
            Part::Header(header) => self.header = header,
            Part::Token(token) => drop(self.tokens.insert(token.hash, token)),
            Part::Request(request) => self.requests.insert(request),
            Part::Node(node) => self.put_node(node),
            Part::ChannelUse(channel_use) => self.channels.note_use(channel_use),
            Part::Job(job) => self.put_job(job),
            Part::Booking(booking) => drop(self.bookings.insert(booking.id, booking)),
            Part::Supply(supply) => self.ledger.supply = supply,
            Part::Usage(usage) => self.ledger.put(usage),
            Part::Outage(outage) => self.outages.push_back(outage),
            Part::PastRepair(repair) => self.past_repairs.push_back(repair),
            Part::Record(record) => drop(self.records.insert(record.key.clone(), record)),
            Part::Certificate(certificate) => drop(self.certificates.insert(certificate.host.clone(), certificate)),
        }
    }

    /// Equal on replicas at the same log index.
    ///
    /// It is taken over the parts as JSON, which has one spelling where protobuf has many. A field
    /// added later must be skipped while it has its default, so that old states keep their hash.
    pub fn hash(&self) -> Digest {
        let (mut hasher, mut json) = (Sha256::new(), Vec::new());
        for part in self.parts() {
            json.clear();
            // Parts hold no maps and no floats, which are all that JSON can refuse.
            let _ = serde_json::to_writer(&mut json, &part);
            hasher.update(&json);
        }
        Digest(hasher.finalize().into())
    }
}
