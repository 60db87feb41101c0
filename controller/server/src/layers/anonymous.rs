//! Bounds the calls that need no token: their number, their rate and their size.
//!
//! One address can take a quarter of the limits. A flood from several can hold up logins through OpenID Connect, and
//! nothing else.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use http::HeaderValue;
use rackem_proto::RETRY_AFTER_HEADER;
use rackem_setup::pki::{Claims, Holder};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;
use tonic::transport::server::{TcpConnectInfo, TlsConnectInfo};

use super::SCHEDULER;
use crate::controller::Controller;
use crate::ports::https::ClientAddress;

const CALLS: [&str; 2] = ["BeginOidcLogin", "FinishOidcLogin"];
/// The header that takes the client's address to the leader.
const SOURCE: &str = "rackem-source";
/// Enough for 100 people to wait for approval, at the usual poll of 5 seconds.
const OF_ALL: Quota = Quota { per_second: 20, at_once: 32, whose: "all callers" };
const OF_ONE_SOURCE: Quota = Quota { per_second: 5, at_once: 8, whose: "one address" };
const BURST: Duration = Duration::from_secs(5);
const RETRY_AFTER_MS: u64 = 1_000;
const REQUEST_BYTES: usize = 16 << 10;
const REQUEST_PATIENCE: Duration = Duration::from_secs(2);

pub fn is_anonymous(path: &str) -> bool {
    path.strip_prefix(SCHEDULER).is_some_and(|call| CALLS.contains(&call))
}

/// Sets the header from the connection, unless another controller has passed the call on.
pub fn name_source(request: &mut Request) {
    let extensions = request.extensions();
    if Claims::shown(extensions).is_some_and(|claims| matches!(claims.holder, Some(Holder::Controller))) {
        return;
    }
    let of_https = extensions.get::<ClientAddress>().map(|client| client.0);
    let of_grpc = extensions.get::<TlsConnectInfo<TcpConnectInfo>>().and_then(|tls| tls.get_ref().remote_addr());
    let source = match of_https.or(of_grpc.map(|client| client.ip())).map(|address| address.to_canonical()) {
        Some(IpAddr::V4(address)) => address.to_string(),
        // A host can use any address of its /64.
        Some(IpAddr::V6(address)) => Ipv6Addr::from_bits(address.to_bits() & (u128::MAX << 64)).to_string(),
        None => String::new(),
    };
    request.headers_mut().insert(SOURCE, HeaderValue::from_str(&source).expect("an address is ASCII"));
}

#[derive(Clone, Copy)]
struct Quota {
    per_second: u32,
    at_once: usize,
    whose: &'static str,
}

struct Meter {
    quota: Quota,
    slots: Arc<Semaphore>,
    /// When the calls so far will have been paid for.
    paid_at: Instant,
}

impl Meter {
    fn new(quota: Quota, now: Instant) -> Meter {
        Meter { quota, slots: Arc::new(Semaphore::new(quota.at_once)), paid_at: now }
    }

    fn take_slot(&self, now: Instant) -> Result<OwnedSemaphorePermit, Status> {
        let Quota { per_second, at_once, whose } = self.quota;
        if self.paid_at.saturating_duration_since(now) >= BURST {
            return Err(over(format!("{per_second} calls a second from {whose}")));
        }
        self.slots.clone().try_acquire_owned().map_err(|_| over(format!("{at_once} calls at once from {whose}")))
    }

    fn charge(&mut self, now: Instant) {
        self.paid_at = self.paid_at.max(now) + Duration::from_secs(1) / self.quota.per_second;
    }

    fn is_in_use(&self, now: Instant) -> bool {
        self.paid_at > now || self.slots.available_permits() < self.quota.at_once
    }
}

struct Meters {
    all: Meter,
    /// Only an admitted call keeps a meter in use, so the limits of all callers bound this.
    by_source: BTreeMap<String, Meter>,
}

pub struct Limits(Mutex<Meters>);

impl Default for Limits {
    fn default() -> Limits {
        Limits(Mutex::new(Meters { all: Meter::new(OF_ALL, Instant::now()), by_source: BTreeMap::new() }))
    }
}

impl Limits {
    /// A refused call costs nothing.
    fn admit(&self, source: &str, now: Instant) -> Result<[OwnedSemaphorePermit; 2], Status> {
        let mut meters = self.0.lock().expect("a panic stops the process");
        let Meters { all, by_source } = &mut *meters;
        by_source.retain(|_, meter| meter.is_in_use(now));
        let own = by_source.entry(source.to_owned()).or_insert_with(|| Meter::new(OF_ONE_SOURCE, now));
        let slots = [own.take_slot(now)?, all.take_slot(now)?];
        own.charge(now);
        all.charge(now);
        Ok(slots)
    }
}

fn over(limit: String) -> Status {
    let mut status = Status::resource_exhausted(format!("logins through OpenID Connect are at their limit of {limit}"));
    status.metadata_mut().insert(RETRY_AFTER_HEADER, RETRY_AFTER_MS.into());
    status
}

pub async fn serve(controller: &Controller, request: Request, next: Next) -> Result<Response, Status> {
    controller.oidc_provider()?;
    let source = request.headers().get(SOURCE).and_then(|source| source.to_str().ok()).unwrap_or_default();
    let _slots = controller.anonymous_limits.admit(source, Instant::now())?;
    let (parts, body) = request.into_parts();
    let body = tokio::time::timeout(REQUEST_PATIENCE, to_bytes(body, REQUEST_BYTES)).await;
    let body = body.map_err(|_| Status::deadline_exceeded("the request took too long to arrive"))?;
    let body = body.map_err(|_| Status::out_of_range("a login's request can be at most 16 KiB"))?;
    Ok(next.run(Request::from_parts(parts, Body::from(body))).await)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_address_gets_a_quarter_of_the_burst_the_rate_and_the_open_calls() {
        let (limits, start) = (Limits::default(), Instant::now());
        let admit = |source: &str, seconds: u64| limits.admit(source, start + Duration::from_secs(seconds)).ok();
        let admitted = |source: &str, seconds: u64| (0..1_000).filter(|_| admit(source, seconds).is_some()).count();
        let sources = ["a", "b", "c", "d", "e"];
        assert_eq!(sources.map(|source| admitted(source, 0)), [25, 25, 25, 25, 0]);
        assert_eq!(sources.map(|source| admitted(source, 1)), [5, 5, 5, 5, 0]);

        let open = sources.map(|source| Vec::from_iter((0..1_000).map_while(|_| admit(source, 60))));
        assert_eq!(open.each_ref().map(Vec::len), [8, 8, 8, 8, 0]);
        drop(open);
        assert!(admit("f", 120).is_some());
        assert_eq!(limits.0.lock().unwrap().by_source.len(), 1);
    }

    #[test]
    fn a_client_cannot_choose_its_source() {
        for (client, source) in [("::ffff:192.0.2.1", "192.0.2.1"), ("2001:db8:0:1:2:3:4:5", "2001:db8:0:1::")] {
            let mut request = Request::new(Body::empty());
            request.headers_mut().insert(SOURCE, HeaderValue::from_static("made-up"));
            request.extensions_mut().insert(ClientAddress(client.parse().unwrap()));
            name_source(&mut request);
            assert_eq!(request.headers()[SOURCE], source);
        }
    }
}
