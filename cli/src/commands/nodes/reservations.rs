//! `reservation create`, `list` and `delete`.

use std::time::Duration;

use clap::Subcommand;
use rackem_client::Client;
use rackem_client::api::CreateReservationRequest;
use rackem_client::api::create_reservation_request::Start;
use rackem_client::api::moment::When;
use rackem_state::booked_for;
use rackem_text::{Span, excerpt};
use rackem_topology::hostlist;
use serde_json::json;

use crate::Changing;
use crate::Reading;
use rackem_client::options::forms::hosts;
use rackem_console::exit::{Exit, Outcome, REFUSED};
use rackem_console::show;

#[derive(Subcommand)]
pub enum Reservation {
    /// Book nodes for maintenance, an account or some users, and print the reservation's id
    Create {
        #[arg(long, value_name = "HOSTLIST", value_parser = hosts)]
        nodes: String,
        /// `now`, `+2h`, or a time such as 2030-01-31T09:00:00Z; local if it has no offset
        #[arg(long, value_name = "TIME", value_parser = start)]
        start: Start,
        #[arg(long, value_name = "DURATION")]
        duration: Span,
        /// Only the jobs of this account, and of those below it, may use the nodes
        #[arg(long, value_name = "PATH")]
        account: Option<String>,
        /// Only these users' jobs may use the nodes. With neither this nor --account, nobody's may
        #[arg(long, alias = "user", value_name = "NAME,...", value_delimiter = ',')]
        users: Vec<String>,
        /// By which jobs can ask for it with --reservation, as they can by its id
        #[arg(long)]
        name: Option<String>,
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        /// Print {"id": N} instead of the bare id
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        changing: Changing,
    },
    /// List the reservations that are not over
    List(Reading),
    /// Delete a reservation
    Delete {
        /// Its name or its id
        reservation: String,
        #[command(flatten)]
        changing: Changing,
    },
}

async fn id_of(client: &Client, name: &str) -> Outcome<u64> {
    let all = show::fresh(client.reservations().await?);
    let found = all.iter().find(|one| one.name.as_deref() == Some(name));
    found.map(|one| one.id).ok_or_else(|| Exit::new(REFUSED, format!("there is no reservation {}", excerpt(name, 64))))
}

fn wire(span: Span) -> prost_types::Duration {
    Duration::from(span).try_into().unwrap_or_default()
}

fn start(text: &str) -> Result<Start, rackem_text::Error> {
    Ok(match rackem_client::options::forms::moment(text)?.when {
        Some(When::At(at)) => Start::At(at),
        Some(When::After(after)) => Start::After(after),
        None => Start::After(wire(Span::ZERO)),
    })
}

impl Reservation {
    pub async fn run(self) -> Outcome {
        match self {
            Reservation::Create { nodes, start, duration, account, users, name, reason, json, changing } => {
                let request = CreateReservationRequest {
                    nodes,
                    start: Some(start),
                    duration: Some(wire(duration)),
                    account: account.unwrap_or_default(),
                    users: users.iter().map(|user| user.trim().to_owned()).collect(),
                    name: name.unwrap_or_default(),
                    reason: reason.unwrap_or_default(),
                    ..Default::default()
                };
                let made = changing.client()?.create_reservation(request).await?;
                made.warnings.into_iter().for_each(show::warn);
                Ok(if json { show::json(&json!({"id": made.id})) } else { show::line(made.id) }?)
            }
            Reservation::List(reading) => {
                let all = show::fresh(reading.reach.client()?.reservations().await?).into_iter();
                if reading.json {
                    let objects = all.map(|one| {
                        json!({
                            "id": one.id, "nodes": hostlist::expand(&one.nodes).unwrap_or_default(), "start": show::time(one.start),
                            "end": show::time(one.end), "account": one.account, "reason": one.reason, "created_by": one.created_by,
                            "name": one.name, "users": one.users,
                        })
                    });
                    return Ok(show::json(&objects.collect())?);
                }
                let rows = all.map(|one| {
                    let [start, end] =
                        [one.start, one.end].map(|time| show::or_dash(show::moment(time).map(|at| format!("{at:.0}"))));
                    let whom = booked_for(one.account.as_deref(), &one.users);
                    vec![
                        one.id.to_string(),
                        show::or_dash(one.name),
                        excerpt(&one.nodes, 100),
                        start,
                        end,
                        whom,
                        one.reason,
                    ]
                });
                Ok(show::table(&["ID", "NAME", "NODES", "START", "END", "FOR", "REASON"], rows)?)
            }
            Reservation::Delete { reservation, changing } => {
                let client = changing.client()?;
                let id = match reservation.parse() {
                    Ok(id) => id,
                    Err(_) => id_of(&client, &reservation).await?,
                };
                Ok(client.delete_reservation(id).await?)
            }
        }
    }
}
