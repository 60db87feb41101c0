//! `audit`: who changed what.

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, value_parser};
use rackem_client::api::{AuditChange, AuditEntry, ListAuditRequest};
use rackem_client::{Client, JobRef};
use rackem_text::excerpt;
use rackem_topology::hostlist;
use serde_json::{Value, json};

use crate::Reading;
use crate::commands::sharing::report::period;
use rackem_client::options::forms::hosts;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show;

const DEFAULT_ENTRIES: u32 = 100;

#[derive(Args)]
pub struct Audit {
    /// Only what this user did
    #[arg(short, long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    user: Option<String>,
    #[command(flatten)]
    subject: Subject,
    /// Only these actions, such as node.drain, or families, such as token
    #[arg(long, value_name = "ACTION", value_delimiter = ',')]
    action: Vec<String>,
    /// Leave out what people did to their own jobs
    #[arg(long)]
    skip_own_jobs: bool,
    /// How long ago, such as 7d, or a time such as 2030-01-31T09:00Z; local if it has no offset
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, value_parser = period::end)]
    since: Option<jiff::Timestamp>,
    /// Only before this time
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, value_parser = period::end)]
    until: Option<jiff::Timestamp>,
    /// Only the newest N [default: 100, or all with --since]
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    last: Option<u32>,
    /// All that is kept
    #[arg(short, long, conflicts_with = "last")]
    all: bool,
    #[command(flatten)]
    reading: Reading,
}

/// The filters that `events` has too.
#[derive(Args)]
pub struct Subject {
    /// Only what concerns this job or array
    #[arg(long, value_name = "ID")]
    job: Option<JobRef>,
    /// Only what concerns any of these nodes
    #[arg(long, alias = "nodes", value_name = "HOSTLIST", value_parser = hosts)]
    node: Option<String>,
}

impl Subject {
    /// The job's id, and the hostlist.
    pub async fn resolve(self, client: &Client) -> Outcome<(Option<u64>, String)> {
        let job = match self.job {
            Some(job) => Some(client.job_id(job).await?),
            None => None,
        };
        Ok((job, self.node.unwrap_or_default()))
    }
}

pub fn time(at: Option<jiff::Timestamp>) -> Option<prost_types::Timestamp> {
    at.map(|at| prost_types::Timestamp { seconds: at.as_second(), nanos: at.subsec_nanosecond() })
}

/// The controllers know the names of actions and events, so it is they who find a mistake in one.
pub fn judged(error: rackem_client::Error) -> Exit {
    match error {
        rackem_client::Error::Refused { code: rackem_client::Code::InvalidArgument, message } => {
            Exit::bad_input(message)
        }
        other => other.into(),
    }
}

impl Audit {
    pub async fn run(self) -> Outcome {
        let (since, until) = (time(self.since), time(self.until));
        if let Some((since, until)) = show::moment(since).zip(show::moment(until)).filter(|(from, to)| from >= to) {
            return Err(Exit::bad_input(format!("the period is empty: it would run from {since:.0} to {until:.0}")));
        }
        let client = self.reading.reach.client()?;
        let (job_id, nodes) = self.subject.resolve(&client).await?;
        let (user, actions, skip_own_jobs) = (self.user.unwrap_or_default(), self.action, self.skip_own_jobs);
        let request =
            ListAuditRequest { user, job_id, nodes, actions, since, until, skip_own_jobs, ..Default::default() };
        let most = self.last.or((!self.all && since.is_none()).then_some(DEFAULT_ENTRIES));
        let most = most.map_or(usize::MAX, |most| most as usize);
        let mut entries = show::fresh(client.audit(request, most.saturating_add(1)).await.map_err(judged)?);
        if entries.len() > most && self.last.is_none() {
            show::note(format_args!(
                "rackem: these are the newest {most}; --all, --last and --since show earlier ones"
            ));
        }
        entries.truncate(most);
        entries.reverse();
        if self.reading.json {
            return Ok(show::json(&entries.into_iter().map(object).collect())?);
        }
        let header = ["TIME", "USER", "ROLE", "ACTION", "TARGET", "OUTCOME", "DETAIL"];
        Ok(show::table(&header, entries.into_iter().flat_map(rows))?)
    }
}

fn outcome(entry: &AuditEntry) -> String {
    show::word(entry.outcome().as_str_name(), "AUDIT_OUTCOME_")
}

fn object(entry: AuditEntry) -> Value {
    let changes = entry.changes.iter().map(|one| json!({"key": one.key, "old": one.old, "new": one.new}));
    json!({
        "id": entry.id, "at": show::time(entry.at), "user": entry.user, "role": entry.role, "action": entry.action,
        "target": entry.target, "job": entry.job_id, "tasks": entry.tasks, "array": entry.array_id, "owner": entry.owner,
        "nodes": hostlist::expand(&entry.nodes).unwrap_or_default(), "detail": entry.detail,
        "changes": Vec::from_iter(changes), "outcome": outcome(&entry), "refusal": entry.refusal,
    })
}

/// One row, and one more for each further change.
fn rows(entry: AuditEntry) -> Vec<Vec<String>> {
    let change = |AuditChange { key, old, new }: &AuditChange| {
        let [old, new] = [old, new].map(|value| value.as_deref().map_or("(none)".into(), |text| excerpt(text, 100)));
        format!("{key}: {old} -> {new}")
    };
    let details = match &entry.refusal {
        Some(refusal) => vec![refusal.clone()],
        None if entry.changes.is_empty() => vec![entry.detail.clone()],
        None => entry.changes.iter().map(change).collect(),
    };
    let target = match entry.owner.as_ref().filter(|owner| **owner != entry.user) {
        Some(owner) => format!("{} of {owner}", entry.target),
        None => excerpt(&entry.target, 40),
    };
    let (at, outcome) = (show::or_dash(show::moment(entry.at).map(|at| format!("{at:.0}"))), outcome(&entry));
    let mut cells = [at, entry.user, entry.role, entry.action, target, outcome];
    details.into_iter().map(|detail| std::mem::take(&mut cells).into_iter().chain([detail]).collect()).collect()
}
