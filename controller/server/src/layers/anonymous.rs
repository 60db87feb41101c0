//! Bounds the calls that need no token: their number, their rate and their size.
//!
//! Logins through OpenID Connect and hosts' `Reissue` each have limits of their own, and one address can take a quarter
//! of those. A flood from several can hold up that kind of call, and nothing else.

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

const LOGIN_CALLS: [&str; 2] = ["BeginOidcLogin", "FinishOidcLogin"];
/// The header that takes the client's address to the leader.
const SOURCE: &str = "rackem-source";
/// Enough for 100 people to wait for approval, at the usual poll of 5 seconds.
const LOGINS: Kind = Kind {
    name: "logins through OpenID Connect",
    of_all: Quota { per_second: 20, at_once: 32, whose: "all callers" },
    of_one_source: Quota { per_second: 5, at_once: 8, whose: "one address" },
};
/// Enough for 10,000 hosts in 20 seconds, or in 80 if they share an address.
const REISSUES: Kind = Kind {
    name: "hosts' requests for the present CA",
    of_all: Quota { per_second: 500, at_once: 256, whose: "all callers" },
    of_one_source: Quota { per_second: 125, at_once: 64, whose: "one address" },
};
const BURST: Duration = Duration::from_secs(5);
const RETRY_AFTER_MS: u64 = 1_000;
const REQUEST_BYTES: usize = 16 << 10;
const REQUEST_PATIENCE: Duration = Duration::from_secs(2);

pub fn is_login(path: &str) -> bool {
    path.strip_prefix(SCHEDULER).is_some_and(|call| LOGIN_CALLS.contains(&call))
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
struct Kind {
    name: &'static str,
    of_all: Quota,
    of_one_source: Quota,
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

    /// The error names the limit.
    fn take_slot(&self, now: Instant) -> Result<OwnedSemaphorePermit, String> {
        let Quota { per_second, at_once, whose } = self.quota;
        if self.paid_at.saturating_duration_since(now) >= BURST {
            return Err(format!("{per_second} calls a second from {whose}"));
        }
        self.slots.clone().try_acquire_owned().map_err(|_| format!("{at_once} calls at once from {whose}"))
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

pub struct Limits {
    logins: Limiter,
    reissues: Limiter,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits { logins: Limiter::new(LOGINS), reissues: Limiter::new(REISSUES) }
    }
}

struct Limiter {
    kind: Kind,
    meters: Mutex<Meters>,
}

impl Limiter {
    fn new(kind: Kind) -> Limiter {
        let all = Meter::new(kind.of_all, Instant::now());
        Limiter { kind, meters: Mutex::new(Meters { all, by_source: BTreeMap::new() }) }
    }

    /// A refused call costs nothing.
    fn admit(&self, source: &str, now: Instant) -> Result<[OwnedSemaphorePermit; 2], Status> {
        let mut meters = self.meters.lock().expect("a panic stops the process");
        let Meters { all, by_source } = &mut *meters;
        by_source.retain(|_, meter| meter.is_in_use(now));
        let own = by_source.entry(source.to_owned()).or_insert_with(|| Meter::new(self.kind.of_one_source, now));
        let refuse = |limit: String| over(self.kind, &limit);
        let slots = [own.take_slot(now).map_err(refuse)?, all.take_slot(now).map_err(refuse)?];
        own.charge(now);
        all.charge(now);
        Ok(slots)
    }
}

fn over(kind: Kind, limit: &str) -> Status {
    let mut status = Status::resource_exhausted(format!("{} are at their limit of {limit}", kind.name));
    status.metadata_mut().insert(RETRY_AFTER_HEADER, RETRY_AFTER_MS.into());
    status
}

pub async fn serve_login(controller: &Controller, request: Request, next: Next) -> Result<Response, Status> {
    controller.oidc_provider()?;
    serve(&controller.anonymous_limits.logins, request, next).await
}

/// The call itself waits only for a quorum, which has a deadline.
pub async fn serve_reissue(controller: &Controller, mut request: Request, next: Next) -> Result<Response, Status> {
    controller.office()?;
    name_source(&mut request);
    serve(&controller.anonymous_limits.reissues, request, next).await
}

async fn serve(limiter: &Limiter, request: Request, next: Next) -> Result<Response, Status> {
    let source = request.headers().get(SOURCE).and_then(|source| source.to_str().ok()).unwrap_or_default();
    let _slots = limiter.admit(source, Instant::now())?;
    let (parts, body) = request.into_parts();
    let body = tokio::time::timeout(REQUEST_PATIENCE, to_bytes(body, REQUEST_BYTES)).await;
    let body = body.map_err(|_| Status::deadline_exceeded("the request took too long to arrive"))?;
    let body = body.map_err(|_| Status::out_of_range("a request without a token can be at most 16 KiB"))?;
    Ok(next.run(Request::from_parts(parts, Body::from(body))).await)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_address_gets_a_quarter_of_the_burst_the_rate_and_the_open_calls() {
        let (limits, start) = (Limits::default().logins, Instant::now());
        let admit = |source: &str, seconds: u64| limits.admit(source, start + Duration::from_secs(seconds)).ok();
        let admitted = |source: &str, seconds: u64| (0..1_000).filter(|_| admit(source, seconds).is_some()).count();
        let sources = ["a", "b", "c", "d", "e"];
        assert_eq!(sources.map(|source| admitted(source, 0)), [25, 25, 25, 25, 0]);
        assert_eq!(sources.map(|source| admitted(source, 1)), [5, 5, 5, 5, 0]);

        let open = sources.map(|source| Vec::from_iter((0..1_000).map_while(|_| admit(source, 60))));
        assert_eq!(open.each_ref().map(Vec::len), [8, 8, 8, 8, 0]);
        drop(open);
        assert!(admit("f", 120).is_some());
        assert_eq!(limits.meters.lock().unwrap().by_source.len(), 1);
    }

    #[test]
    fn hosts_and_logins_that_flood_from_the_same_addresses_each_get_their_own_rate() {
        let (Limits { logins, reissues }, start) = (Limits::default(), Instant::now());
        let flood = |limiter: &Limiter, second: u64| {
            let now = start + Duration::from_secs(second);
            ["a", "b", "c", "d"].repeat(750).into_iter().filter(|source| limiter.admit(source, now).is_ok()).count()
        };
        assert_eq!([flood(&logins, 0), flood(&reissues, 0)], [100, 2_500]);
        for second in 1..=15 {
            assert_eq!([flood(&reissues, second), flood(&logins, second)], [500, 20]);
        }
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
