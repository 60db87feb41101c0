//! The state as a sequence of parts, from which snapshots and the state hash are made.

use std::sync::Arc;

use rackem_topology::Topologies;
use serde::Serialize;
use sha2::{Digest as _, Sha256};

use crate::{
    Booking, Certificate, ChannelUse, Cluster, ConditionList, Config, Digest, Job, JobId, JobSpec, Node, Outage,
    PastRepair, Record, Request, RestartRules, State, Supply, Time, Token, Usage,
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
    #[serde(skip_serializing_if = "crate::is_default")]
    pub ca_rotation: Option<Arc<crate::CaRotation>>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub baselines: Arc<Vec<crate::FigureBaseline>>,
    /// By name.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub unix_groups: Arc<Vec<crate::UnixGroup>>,
    /// By name.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub disabled_users: Arc<Vec<crate::DisabledUser>>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub removed_nodes: Arc<Vec<crate::RemovedNode>>,
    /// Oldest first.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub closures: Arc<Vec<crate::Closure>>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub restart_rules: RestartRules,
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
    Investigation(Arc<crate::Investigation>),
    Supply(Supply),
    Usage(Arc<Usage>),
    Outage(Outage),
    PastRepair(PastRepair),
    Record(Record),
    Mailbox(Arc<crate::Mailbox>),
    NotifyRecord(crate::NotifyRecord),
    Certificate(Certificate),
    ConditionList(ConditionList),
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
            .chain(self.tests.values().cloned().map(Part::Job))
            .chain(self.investigations().cloned().map(Part::Investigation))
            .chain(self.condition_lists.iter().map(Part::ConditionList))
            .chain(self.bookings().cloned().map(Part::Booking))
            .chain((!self.ledger.teams.is_empty()).then_some(Part::Supply(self.ledger.supply)))
            .chain(self.ledger.teams.values().cloned().map(Part::Usage))
            .chain(self.outages().cloned().map(Part::Outage))
            .chain(self.past_repairs().cloned().map(Part::PastRepair))
            .chain(self.records().cloned().map(Part::Record))
            .chain(self.outbox.parts())
            .chain(self.certificates().cloned().map(Part::Certificate))
    }

    /// Puts back one of [`State::parts`], into a state that began as the default.
    pub fn restore(&mut self, part: Part) {
        match part {
            Part::Header(header) => {
                self.header = header;
                self.retally_caps();
            }
            Part::Token(token) => drop(self.tokens.insert(token.hash, token)),
            Part::Request(request) => self.requests.insert(request),
            Part::Node(node) => self.put_node(node),
            Part::ChannelUse(channel_use) => self.channels.note_use(channel_use),
            Part::Job(job) if job.id.is_test() => self.put_test(job.id, Some(job)),
            Part::Job(job) => self.put_job(job),
            Part::Investigation(one) => drop(self.investigations.insert(one.id, one)),
            Part::ConditionList(list) => self.condition_lists.insert(list),
            Part::Booking(booking) => drop(self.bookings.insert(booking.id, booking)),
            Part::Supply(supply) => self.ledger.supply = supply,
            Part::Mailbox(mailbox) => self.outbox.restore(mailbox),
            Part::NotifyRecord(record) => drop(self.outbox.records.insert(record.target, record)),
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
    /// From level 3, what an array's tasks share is taken in once.
    pub fn hash(&self) -> Digest {
        let (mut hasher, mut json) = (Sha256::new(), Vec::new());
        let (is_abridged, mut last_spec) = (self.at_level(3), None);
        for mut part in self.parts() {
            if let Part::Job(job) = &mut part
                && is_abridged
            {
                abridge(job, &mut last_spec);
            }
            json.clear();
            // Parts hold no maps and no floats, which are all that JSON can refuse.
            let _ = serde_json::to_writer(&mut json, &part);
            hasher.update(&json);
        }
        Digest(hasher.finalize().into())
    }
}

/// A specification, and the same without the fields that can be large.
struct Abridged {
    whole: Arc<JobSpec>,
    short: Arc<JobSpec>,
}

/// Shortens the specification of a task if the task before it has the same. No real one has an empty working folder.
fn abridge(job: &mut Arc<Job>, last: &mut Option<Abridged>) {
    if job.task.is_none() {
        return;
    }
    if let Some(last) = last.as_ref().filter(|last| last.whole == job.spec) {
        Arc::make_mut(job).spec = last.short.clone();
        return;
    }
    let mut short = JobSpec::clone(&job.spec);
    (short.shape.nodelist, short.shape.exclude, short.comment) = Default::default();
    (short.shape.roles, short.roles) = Default::default();
    let step = &mut short.first_step;
    (step.command, step.working_dir, step.output, step.error, step.container) = Default::default();
    *last = Some(Abridged { whole: job.spec.clone(), short: Arc::new(short) });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::{Bench, shape, spec};

    #[test]
    fn the_hash_covers_the_command_of_each_task_of_an_array() {
        let mut bench = Bench::with_racks(&[1]);
        bench.submit_gated(spec(shape(1, None)), "1-3", "").unwrap();
        let hash_with = |task: &Job, word: Option<&str>| {
            let (mut state, mut spec) = (bench.state.clone(), JobSpec::clone(&task.spec));
            spec.first_step.command.extend(word.map(String::from));
            state.restore(Part::Job(Arc::new(Job { spec: Arc::new(spec), ..task.clone() })));
            state.hash()
        };
        assert_eq!(bench.state.jobs().count(), 3);
        for task in bench.state.jobs() {
            assert_eq!(hash_with(task, None), bench.state.hash());
            assert_ne!(hash_with(task, Some("more")), bench.state.hash());
        }
    }
}
