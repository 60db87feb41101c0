//! Operators' bookings of nodes.

use std::collections::BTreeSet;

use rackem_proto::api as pb;
use rackem_state::command::{Action, Book, Unbook};
use rackem_state::{Booking, Span, State, Time, is_within_account};
use rackem_text::excerpt;
use rackem_topology::hostlist;
use tonic::Status;

use super::{Context, views};
use crate::controller::Reading;

pub async fn create(
    context: Context,
    request: pb::CreateReservationRequest,
) -> Result<pb::CreateReservationResponse, Status> {
    context.require_operator()?;
    let key = context.key(&request.request_id, "CreateReservation", &request)?;
    let span = |what, duration| crate::views::description::span(what, duration).map_err(Status::invalid_argument);
    let now = context.controller.office()?.clock.now();
    let start = match request.start {
        Some(pb::create_reservation_request::Start::At(at)) => Some(views::time(at)),
        Some(pb::create_reservation_request::Start::After(after)) => {
            span("the start", Some(after))?.map(|after| now + after)
        }
        None => None,
    };
    let duration = span("the duration", request.duration)?.unwrap_or_default();
    if duration > Span::MAX || start > Some(now + Span::MAX) {
        return Err(Status::invalid_argument(format!(
            "a reservation can last, and can lie ahead, at most {}",
            Span::MAX
        )));
    }
    let book = Book {
        nodes: crate::views::topology::hosts(&context.controller.state(), &request.nodes)
            .map_err(Status::invalid_argument)?,
        start,
        duration,
        account: Some(request.account).filter(|account| !account.is_empty()),
        reason: request.reason,
        name: Some(request.name).filter(|name| !name.is_empty()),
        users: request.users,
    };
    let decide = |state: &State| {
        super::nodes::check_known(state, &book.nodes)?;
        check_holders(state, &book).map(|()| Action::Book(book.clone()))
    };
    let reply = context.controller.call(context.caller.clone(), key, decide).await?;
    let id = reply.booking.ok_or_else(|| Status::internal("no reservation was made"))?;
    tracing::info!(id, user = context.caller.user, "reservation created");
    let state = context.controller.state();
    let warnings = state.bookings().find(|booking| booking.id == id).and_then(|booking| overlap(&state, booking, now));
    Ok(pb::CreateReservationResponse { id, warnings: warnings.into_iter().collect() })
}

/// Refuses users and accounts that no job can have.
fn check_holders(state: &State, book: &Book) -> Result<(), Status> {
    if let Some(group) = book.users.iter().find(|user| user.starts_with('@')) {
        return Err(Status::invalid_argument(format!(
            "a reservation cannot be for a Unix group, as {} is; list its users, or give --account",
            excerpt(group, 80)
        )));
    }
    let budgets = &state.config().budgets;
    let is_unknown =
        |account: &&str| !budgets.is_empty() && !budgets.iter().any(|one| is_within_account(&one.account, account));
    match book.account.as_deref().filter(is_unknown) {
        Some(account) => Err(Status::not_found(format!("there is no budget {}", excerpt(account, 80)))),
        None => Ok(()),
    }
}

/// A booking stops no job, so the operator is told of those that may still be there.
fn overlap(state: &State, booking: &Booking, now: Time) -> Option<String> {
    let held = booking.nodes.iter().filter_map(|name| state.node(name)).flat_map(|node| &node.holds);
    let jobs =
        held.filter(|hold| !hold.attempt.job.is_test()).filter_map(|hold| state.job(hold.attempt.job)).filter(|job| {
            let began = job.attempt().and_then(|attempt| attempt.committed_at).unwrap_or(now);
            let ends_before =
                job.spec.time_limit.is_some_and(|limit| began + limit + job.grace(state.policy()) <= booking.start);
            job.state.has_nodes() && !ends_before && !booking.admits_job(job)
        });
    let ids: Vec<String> = jobs.map(|job| job.id).collect::<BTreeSet<_>>().iter().map(ToString::to_string).collect();
    let fate = match state.config().budgets.is_empty() {
        true => "will not be stopped",
        false => "will be preempted only once their leases have ended",
    };
    let ids = excerpt(&ids.join(", "), 300);
    (!ids.is_empty()).then(|| format!("these jobs may still be running when it begins, and {fate}: {ids}"))
}

pub async fn list(context: Context, _: pb::ListReservationsRequest) -> Result<pb::ListReservationsResponse, Status> {
    let Reading { state, stale } = context.read().await?;
    let now = context.controller.now();
    let reservations = state.bookings().filter(|booking| booking.end > now).map(|booking| pb::Reservation {
        id: booking.id,
        nodes: hostlist::compress(&booking.nodes),
        start: Some(views::timestamp(booking.start)),
        end: Some(views::timestamp(booking.end)),
        account: booking.account.clone(),
        reason: booking.reason.clone(),
        created_by: booking.by.clone(),
        name: booking.name.clone(),
        users: booking.users.clone(),
    });
    Ok(pb::ListReservationsResponse { reservations: reservations.collect(), stale })
}

pub async fn delete(
    context: Context,
    request: pb::DeleteReservationRequest,
) -> Result<pb::DeleteReservationResponse, Status> {
    context.require_operator()?;
    let key = context.key(&request.request_id, "DeleteReservation", &request)?;
    context.controller.call(context.caller.clone(), key, |_| Ok(Action::Unbook(Unbook { id: request.id }))).await?;
    tracing::info!(id = request.id, user = context.caller.user, "reservation deleted");
    Ok(pb::DeleteReservationResponse {})
}
