//! `events`: what has happened, and what happens next.

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use futures_util::TryStreamExt;
use rackem_client::GAP;
use rackem_client::api::{Event, WatchEventsRequest};
use rackem_text::printable;
use rackem_topology::hostlist;
use serde_json::{Value, json};

use super::audit::{Subject, judged, time};
use crate::Reach;
use crate::commands::sharing::report::period;
use rackem_console::exit::Outcome;
use rackem_console::show;

const DEFAULT_EVENTS: u32 = 100;
const DEFAULT_WHEN_FOLLOWING: u32 = 10;

#[derive(Args)]
pub struct Events {
    /// Go on with new events, through any outage of the controllers
    #[arg(short, long)]
    follow: bool,
    /// Only these kinds, such as node.down, or families, such as job
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    kind: Vec<String>,
    /// Only this user's jobs and reservations
    #[arg(short, long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    user: Option<String>,
    #[command(flatten)]
    subject: Subject,
    /// Begin this long ago, such as 2h, or at a time such as 2030-01-31T09:00Z; local if it has no offset
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, value_parser = period::end)]
    since: Option<jiff::Timestamp>,
    /// Begin with the newest N [default: 100, or 10 with --follow, or all with --since]
    #[arg(short = 'n', long, value_name = "N")]
    last: Option<u32>,
    /// Begin after the event with this cursor, which --json shows
    #[arg(long, value_name = "CURSOR", conflicts_with_all = ["since", "last"], value_parser = NonEmptyStringValueParser::new())]
    after: Option<String>,
    /// Print one JSON document instead of a table; with --follow, one object on each line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reach: Reach,
}

impl Events {
    pub async fn run(self) -> Outcome {
        let Events { follow, kind: kinds, user, subject, since, last, after, json, reach } = self;
        let (since, client) = (time(since), reach.client()?);
        let (job_id, nodes) = subject.resolve(&client).await?;
        let last = last.or(since.is_none().then_some(if follow { DEFAULT_WHEN_FOLLOWING } else { DEFAULT_EVENTS }));
        let (user, after) = (user.unwrap_or_default(), after.unwrap_or_default());
        let request = WatchEventsRequest { user, job_id, task_index: None, nodes, kinds, after, since, last, follow };
        let mut events = client.events(request);

        let (mut objects, mut header) = (Vec::new(), Some(["TIME", "EVENT", "TARGET", "USER", "DETAIL"]));
        while let Some(event) = events.try_next().await.map_err(judged)? {
            let at = show::or_dash(show::time(event.at));
            if event.kind == GAP {
                show::warn(format!("events up to {at} are no longer kept, so some may have been missed"));
            }
            match (json, follow) {
                (true, true) => show::line(object(event))?,
                (true, false) => objects.push(object(event)),
                (false, _) => {
                    header.take().map(row).transpose()?;
                    row([&at, &event.kind, &event.target, event.user.as_deref().unwrap_or("-"), &event.detail])?;
                }
            }
        }
        Ok(if json { show::json(&objects.into()) } else { header.map_or(Ok(()), row) }?)
    }
}

/// The widths are fixed, because rows are printed as they come.
fn row(cells: [&str; 5]) -> std::io::Result<()> {
    let [at, kind, target, user, detail] = cells.map(printable);
    show::line(format!("{at:24}  {kind:19}  {target:14}  {user:10}  {detail}").trim_end())
}

fn object(event: Event) -> Value {
    json!({
        "cursor": event.cursor, "at": show::time(event.at), "kind": event.kind, "target": event.target,
        "detail": event.detail, "user": event.user, "job": event.job_id, "array": event.array_id,
        "attempt": event.attempt, "exit_code": event.exit_code, "nodes": hostlist::expand(&event.nodes).unwrap_or_default(),
    })
}
