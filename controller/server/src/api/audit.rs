//! Reading the audit trail.

use prost::Message;
use rackem_proto::api as pb;
use rackem_proto::store::Shelf;
use rackem_proto::store::journal_line::Item;
use tonic::Status;

use super::filter::Filter;
use super::{Context, bad_page_token, page_size, views};
use crate::controller::Reading;
use rackem_store::journal::{Deed, horizon};
use rackem_store::{Line, Position};

const PAGE_ENTRIES: usize = 1_000;
const PAGE_BYTES: usize = 1 << 20;
/// A filter that matches nothing still returns in bounded time.
const PAGE_SCAN: usize = 50_000;

pub async fn list(context: Context, request: pb::ListAuditRequest) -> Result<pb::ListAuditResponse, Status> {
    context.require_operator()?;
    let token = (!request.page_token.is_empty()).then(|| request.page_token.parse::<Position>());
    let token = token.transpose().map_err(bad_page_token)?;
    let Reading { state, stale } = context.read().await?;
    let filter = Filter::new(&state, (&request.user, request.job_id, &request.nodes), (&request.actions, Deed::WORDS))?;
    let (since, until) = (request.since.map(views::time).unwrap_or_default(), request.until.map(views::time));
    let before = token.into_iter().fold(Position::end_of(&state), Position::min);
    let page = move || {
        // Controllers drop old rows at different moments, and must not differ in what they show.
        let shelf = |shelf, is_wanted: bool| {
            let oldest = since.max(horizon(shelf, state.policy(), state.now()));
            let lines = is_wanted.then(|| context.controller.rows.lines_before(shelf, before)).into_iter().flatten();
            lines.take_while(move |line| line.at >= oldest).peekable()
        };
        let (mut changes, mut own) = (shelf(Shelf::Changes, true), shelf(Shelf::OwnJobs, !request.skip_own_jobs));
        let merged = std::iter::from_fn(|| {
            let is_newer = |line: &Line| changes.peek().is_none_or(|other| line.position > other.position);
            own.next_if(is_newer).or_else(|| changes.next())
        });

        let (mut page, mut bytes) = (pb::ListAuditResponse { stale, ..Default::default() }, 0);
        for (scanned, Line { position, at, item }) in (1..).zip(merged) {
            if let Some(Item::Entry(entry)) = item
                && until.is_none_or(|until| at < until)
                && filter.takes_entry(&entry)
            {
                bytes += entry.encoded_len();
                page.entries.push(pb::AuditEntry { id: position.to_string(), at: Some(views::timestamp(at)), ..entry });
            }
            let is_full = page.entries.len() >= page_size(request.page_size, PAGE_ENTRIES) || bytes >= PAGE_BYTES;
            if is_full || scanned >= PAGE_SCAN {
                page.next_page_token = position.to_string();
                break;
            }
        }
        page
    };
    tokio::task::spawn_blocking(page).await.map_err(|error| Status::internal(error.to_string()))
}
