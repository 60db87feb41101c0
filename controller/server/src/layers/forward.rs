//! Lets any controller take any client's call, by passing it to the leader as it is.
//!
//! A read that finds no leader is answered here and marked stale. A write is never sent twice: only
//! the client knows whether it has a request id.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::HeaderName;
use rackem_proto::LEADER_HEADER;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tonic::Status;
use tower::ServiceExt;

use super::{SCHEDULER, anonymous, authenticate, refuse};
use crate::controller::{Controller, QUORUM_PATIENCE};
use crate::leader::Leadership;

/// Counts hops, so that two controllers that each think the other leads do not pass a call round for ever.
pub const FORWARDED: HeaderName = HeaderName::from_static("rackem-forwarded");
/// One to the leader, and one to the successor that it has just handed over to.
const HOPS: u16 = 2;
/// A leader that hands over answers its calls within this time. One that hangs never does.
const HANDOVER_PATIENCE: Duration = Duration::from_millis(250);
/// These hand over themselves, so a handover cannot wait for them.
const HANDING_OVER: [&str; 2] = ["TransferLeadership", "RemoveController"];
/// A read is held in memory, so that it can be tried again.
const READ_BYTES: usize = 16 << 10;
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// Marks a call for which no leader was found in time.
#[derive(Clone, Copy)]
pub struct GivenUp;

pub async fn layer(State(controller): State<Arc<Controller>>, mut request: Request, next: Next) -> Response {
    let method = request.uri().path().strip_prefix(SCHEDULER).filter(|method| *method != "ProbeLeader");
    let Some(method) = method else { return next.run(request).await };
    let is_read = method.starts_with("Get") || method.starts_with("List");
    let is_login = anonymous::is_login(request.uri().path());
    // A login waits for the identity provider, which a handover must not.
    let delays_handover = !HANDING_OVER.contains(&method) && !is_login;
    if is_login {
        anonymous::name_source(&mut request);
    } else if let Err(status) = authenticate::token(request.headers()) {
        return refuse(status);
    }
    route(&controller, is_read, delays_handover, request, next).await.unwrap_or_else(refuse)
}

async fn route(
    controller: &Controller,
    is_read: bool,
    delays_handover: bool,
    mut request: Request,
    next: Next,
) -> Result<Response, Status> {
    let forwarded = !may_relay(&request);
    let deadline = Instant::now() + QUORUM_PATIENCE;
    let mut leadership = controller.leadership.subscribe();
    loop {
        let serving = controller.calls.read().await;
        let now = leadership.borrow_and_update().clone();
        let _serving = (delays_handover && matches!(now, Leadership::Here(_))).then_some(serving);
        match now {
            Leadership::Here(_) => return Ok(next.run(request).await),
            Leadership::Elsewhere(_) if forwarded => break,
            Leadership::Elsewhere(address) if !is_read => {
                return relay(controller, &address, request, &mut leadership).await;
            }
            Leadership::Elsewhere(address) => {
                let (parts, body) = request.into_parts();
                let body = to_bytes(body, READ_BYTES).await;
                let body = body.map_err(|_| Status::out_of_range("a read's request can be at most 16 KiB"))?;
                let copy = Request::from_parts(parts.clone(), Body::from(body.clone()));
                if let Ok(response) = relay(controller, &address, copy, &mut leadership).await {
                    return Ok(response);
                }
                request = Request::from_parts(parts, Body::from(body));
            }
            Leadership::Unknown => {}
        }
        if Instant::now() >= deadline {
            request.extensions_mut().insert(GivenUp);
            break;
        }
        let _ = timeout_at(deadline.min(Instant::now() + RETRY_INTERVAL), leadership.changed()).await;
    }
    Ok(next.run(request).await)
}

fn hops(request: &Request) -> u16 {
    request.headers().get(FORWARDED).and_then(|hops| hops.to_str().ok()?.parse().ok()).unwrap_or(0)
}

pub fn may_relay(request: &Request) -> bool {
    hops(request) < HOPS
}

pub async fn relay(
    controller: &Controller,
    address: &str,
    mut request: Request,
    leadership: &mut watch::Receiver<Leadership>,
) -> Result<Response, Status> {
    let hops = hops(&request) + 1;
    request.headers_mut().insert(FORWARDED, hops.into());
    request.extensions_mut().clear();
    let call = controller.peers.api_channel(address)?.oneshot(request.map(tonic::body::Body::new));
    let replaced = async {
        let _ = leadership.wait_for(|now| !matches!(now, Leadership::Elsewhere(leader) if leader == address)).await;
        tokio::time::sleep(HANDOVER_PATIENCE).await;
    };
    let mut response = tokio::select! {
        response = call => response.map_err(|error| {
            Status::unavailable(format!("the leader at {address} does not answer: {}", rackem_proto::dial::describe(&error)))
        })?,
        // A leader that hangs is replaced long before its connection fails.
        () = replaced => return Err(Status::unavailable("the leader changed during the call")),
    };
    if let Ok(address) = address.parse() {
        response.headers_mut().entry(LEADER_HEADER).or_insert(address);
    }
    Ok(response.map(Body::new))
}
