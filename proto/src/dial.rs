//! Opens TLS connections to controllers, for clients, node daemons and other controllers.

use std::error::Error;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

/// The name in every controller's certificate. The cluster's CA gives it to nothing else, so a
/// controller is recognised at any address, behind a proxy or a load balancer too.
pub const CONTROLLER_NAME: &str = "controller.rackem";

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A controller that has not answered by then is raced against the next.
const HEAD_START: Duration = Duration::from_millis(150);
/// Pings find a hung or vanished controller while a call or a stream waits on it.
const PING_INTERVAL: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(2);
/// Far apart, so that streams which nobody is reading cannot stall the others on their connection.
pub const STREAM_WINDOW: u32 = 256 << 10;
pub const CONNECTION_WINDOW: u32 = 1 << 30;

/// Whom to trust, and who we are.
#[derive(Clone)]
pub struct Dialer {
    tls: ClientTlsConfig,
    ping_interval: Duration,
    head_start: Duration,
}

impl Dialer {
    /// Trusts the controllers that the CA in this PEM has certified.
    pub fn new(ca: &[u8]) -> Dialer {
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(ca));
        let tls = tls.domain_name(CONTROLLER_NAME).timeout(CONNECT_TIMEOUT);
        Dialer { tls, ping_interval: PING_INTERVAL, head_start: HEAD_START }
    }

    /// Also shows a certificate of our own.
    pub fn with_identity(self, certificate: &[u8], key: &[u8]) -> Dialer {
        Dialer { tls: self.tls.identity(Identity::from_pem(certificate, key)), ..self }
    }

    /// For a node's control stream, which has heartbeats of its own. Thousands dial at once, so it is slow to race.
    pub fn for_heartbeats(self) -> Dialer {
        Dialer { ping_interval: Duration::from_secs(60), head_start: 5 * HEAD_START, ..self }
    }

    /// Checks `host:port` and the TLS material, without connecting.
    pub fn endpoint(&self, address: &str) -> Result<Endpoint, String> {
        let bad = || format!("{address:?} is not a controller's address; write host:port");
        let endpoint = Endpoint::from_shared(format!("https://{}", bare(address))).map_err(|_| bad())?;
        if endpoint.uri().port().is_none() || endpoint.uri().path() != "/" {
            return Err(bad());
        }
        endpoint
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(self.ping_interval)
            .keep_alive_timeout(PING_TIMEOUT)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .tls_config(self.tls.clone())
            .map_err(|error| format!("the certificates cannot be used: {}", describe(&error)))
    }

    /// Connects to whichever address answers first, preferring the earlier. Gives its place in the list.
    pub async fn any(&self, addresses: &[String]) -> Result<(usize, Channel), String> {
        let mut waiting = addresses.iter().enumerate();
        let mut racing = FuturesUnordered::new();
        let mut errors = Vec::new();
        loop {
            racing.extend(waiting.next().map(|(i, address)| async move {
                let channel = self.endpoint(address)?.connect().await;
                channel.map(|channel| (i, channel)).map_err(|error| format!("{address}: {}", describe(&error)))
            }));
            match tokio::time::timeout(self.head_start, racing.next()).await {
                Ok(Some(Ok(connected))) => return Ok(connected),
                Ok(Some(Err(error))) => errors.push(error),
                Ok(None) => return Err(errors.join("; ")),
                Err(_) => {}
            }
        }
    }
}

/// `host:port`, from that or from a URL.
pub fn bare(address: &str) -> &str {
    address.trim().trim_start_matches("https://").trim_end_matches('/')
}

/// The innermost cause of a transport error, which is the one that says what happened.
pub fn describe(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
