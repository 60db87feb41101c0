//! Getting a token through the cluster's OpenID Connect provider, by the device flow.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep};

use crate::api::begin_oidc_login_response::Flow;
use crate::api::finish_oidc_login_request::Grant;
use crate::api::{BeginOidcLoginRequest, FinishOidcLoginRequest, OidcDeviceFlow, OidcProgress};
use crate::calls::rpc;
use crate::connection::Stub;
use crate::{Client, Code, Config, Error};

const FILE: &str = "endpoints.toml";
/// RFC 8628's figure, both for the interval and for each rise of it.
const INTERVAL: Duration = Duration::from_secs(5);
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Endpoints {
    endpoints: Vec<String>,
    ca: PathBuf,
}

impl Config {
    /// `~/.config/rackem/endpoints.toml`, else `/etc/rackem/endpoints.toml`: a client file less its token.
    pub fn find_endpoints() -> Option<PathBuf> {
        let own = Config::of_user().map(|file| file.with_file_name(FILE));
        own.into_iter().chain([Path::new("/etc/rackem").join(FILE)]).find(|path| path.exists())
    }

    /// Reads such a file.
    pub fn load_endpoints(path: &Path, token: String) -> Result<Config, Error> {
        let Endpoints { endpoints, ca } =
            rackem_disk::read_settings(path, &[]).map_err(|error| Error::Setup(format!("{error:#}")))?;
        Ok(Config::new(endpoints, path.parent().unwrap_or(path).join(ca), token))
    }
}

impl Client {
    /// Gives the address at which the user approves a login, and the code to show them. It needs no valid token.
    pub async fn begin_oidc_login(&self) -> Result<OidcDeviceFlow, Error> {
        match self.call(BeginOidcLoginRequest::default(), rpc!(begin_oidc_login)).await?.flow {
            Some(Flow::Device(flow)) => Ok(flow),
            _ => Err(Error::Unavailable("the controller began no device flow".into())),
        }
    }

    /// Waits for that approval, and makes `secret` a token of the user who gave it.
    pub async fn finish_oidc_login(&self, flow: &OidcDeviceFlow, secret: &str) -> Result<(), Error> {
        let grant = Some(Grant::DeviceCode(flow.device_code.clone()));
        let request = FinishOidcLoginRequest { sha256: Sha256::digest(secret).to_vec(), grant };
        let interval = flow.interval.and_then(|span| Duration::try_from(span).ok());
        let mut interval = interval.unwrap_or(INTERVAL).max(SHORTEST_INTERVAL);
        let lifetime = flow.expires_in.and_then(|span| Duration::try_from(span).ok()).unwrap_or_default();
        let start = Instant::now();
        while start.elapsed() < lifetime {
            sleep(interval).await;
            match self.call(request.clone(), rpc!(finish_oidc_login)).await?.progress() {
                OidcProgress::Done => return Ok(()),
                OidcProgress::SlowDown => interval += INTERVAL,
                OidcProgress::Pending | OidcProgress::Unspecified => {}
            }
        }
        Err(Error::Refused { code: Code::PermissionDenied, message: "the login was not approved in time".into() })
    }
}
