//! Opens TLS connections to controllers, for clients, node daemons and other controllers.

use std::error::Error;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio_rustls::rustls::NamedGroup;
use tokio_rustls::rustls::crypto::CryptoProvider;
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

/// The algorithms, the cheapest first.
pub fn provider() -> CryptoProvider {
    #[allow(deprecated, reason = "tonic uses ring too, and the alternative needs more than a C compiler to build")]
    let mut provider = tokio_rustls::rustls::crypto::ring::default_provider();
    provider.kx_groups.sort_by_key(|group| group.name() != NamedGroup::X25519);
    provider
}

/// Makes this process offer X25519 first when it dials, which spares a P-384 key and a round trip.
pub fn prefer_cheap_handshakes() {
    let _ = provider().install_default();
}

/// Why no address could be connected to.
#[derive(Debug)]
pub struct Unreachable {
    pub cause: String,
    /// Every one answered, with a certificate that the CA does not vouch for.
    pub is_untrusted: bool,
}

fn is_bad_certificate(error: &(dyn Error + 'static)) -> bool {
    let mut causes = std::iter::successors(Some(error), |&error| error.source());
    // An `io::Error` leaves what it wraps out of the chain.
    let wrapped = causes.find_map(|cause| cause.downcast_ref::<std::io::Error>()?.get_ref()?.downcast_ref());
    matches!(wrapped, Some(tokio_rustls::rustls::Error::InvalidCertificate(_)))
}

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
    pub async fn any(&self, addresses: &[String]) -> Result<(usize, Channel), Unreachable> {
        let mut waiting = addresses.iter().enumerate();
        let mut racing = FuturesUnordered::new();
        let (mut errors, mut is_untrusted) = (Vec::new(), true);
        loop {
            racing.extend(waiting.next().map(|(i, address)| async move {
                let endpoint = self.endpoint(address).map_err(|cause| Unreachable { cause, is_untrusted: false })?;
                endpoint.connect().await.map(|channel| (i, channel)).map_err(|error| Unreachable {
                    cause: format!("{address}: {}", describe(&error)),
                    is_untrusted: is_bad_certificate(&error),
                })
            }));
            match tokio::time::timeout(self.head_start, racing.next()).await {
                Ok(Some(Ok(connected))) => return Ok(connected),
                Ok(Some(Err(error))) => {
                    is_untrusted &= error.is_untrusted;
                    errors.push(error.cause);
                }
                Ok(None) => return Err(Unreachable { cause: errors.join("; "), is_untrusted }),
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
