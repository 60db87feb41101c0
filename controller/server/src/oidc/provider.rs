//! The steps of the device flow and of the code flow.
//!
//! The crate's client polls in a loop of its own, while here each poll may reach another controller. So the requests to
//! the token endpoint are made here.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use openidconnect::core::{
    CoreAuthDisplay, CoreClaimName, CoreClaimType, CoreClientAuthMethod, CoreDeviceAuthorizationResponse,
    CoreGrantType, CoreJsonWebKey, CoreJsonWebKeySet, CoreJweContentEncryptionAlgorithm, CoreJweKeyManagementAlgorithm,
    CoreResponseMode, CoreResponseType, CoreSubjectIdentifierType,
};
use openidconnect::url::form_urlencoded::byte_serialize;
use openidconnect::{
    AdditionalProviderMetadata, CsrfToken, DeviceAuthorizationUrl, DiscoveryError, IssuerUrl, Nonce, PkceCodeChallenge,
    PkceCodeVerifier, ProviderMetadata,
};
use rackem_discovery::innermost;
use rackem_proto::api as pb;
use rackem_setup::oidc::OidcSettings;
use rackem_state::Digest;
use reqwest::Url;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::failure::Failure;
use super::identity::{self, Identity};
use super::transport::{Transport, require_protected};

/// For all the requests of one step. A client waits 8 seconds for a controller.
const PATIENCE: Duration = Duration::from_secs(5);
const METADATA_KEPT: Duration = Duration::from_secs(300);
const DEVICE_GRANT: &str = "urn:ietf:params:oauth:grant-type:device_code";

#[derive(Debug, Clone, Serialize, Deserialize)]
struct DeviceMetadata {
    device_authorization_endpoint: Option<DeviceAuthorizationUrl>,
}

impl AdditionalProviderMetadata for DeviceMetadata {}

type Metadata = ProviderMetadata<
    DeviceMetadata,
    CoreAuthDisplay,
    CoreClientAuthMethod,
    CoreClaimName,
    CoreClaimType,
    CoreGrantType,
    CoreJweContentEncryptionAlgorithm,
    CoreJweKeyManagementAlgorithm,
    CoreJsonWebKey,
    CoreResponseMode,
    CoreResponseType,
    CoreSubjectIdentifierType,
>;

struct Discovered {
    at: Instant,
    transport: Transport,
    metadata: Metadata,
}

#[derive(Deserialize)]
struct TokenAnswer {
    id_token: String,
}

#[derive(Deserialize)]
struct ErrorAnswer {
    error: String,
}

pub enum Poll {
    Pending,
    SlowDown,
    Approved(Identity),
}

/// Nothing is read or fetched until someone logs in, so a broken provider keeps no controller from starting.
pub struct Provider {
    settings: OidcSettings,
    folder: PathBuf,
    discovered: Mutex<Option<Arc<Discovered>>>,
}

async fn in_time<T>(step: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let late = |_| Failure::Unreachable(format!("it took over {} seconds", PATIENCE.as_secs()));
    tokio::time::timeout(PATIENCE, step).await.map_err(late)?
}

fn from_discovery(error: DiscoveryError<Failure>) -> Failure {
    match error {
        DiscoveryError::Request(failure) => failure,
        other => Failure::Unusable(innermost(&other)),
    }
}

/// Only the browser that holds the verifier can use the ID token, even if the provider ignores PKCE.
fn nonce_for(challenge: &PkceCodeChallenge) -> Nonce {
    Nonce::new(Digest::of(challenge.as_str().as_bytes()).to_string())
}

impl Provider {
    /// `folder` is the controller's.
    pub fn new(settings: OidcSettings, folder: &Path) -> Provider {
        Provider { settings, folder: folder.to_owned(), discovered: Mutex::default() }
    }

    pub fn name(&self) -> String {
        self.settings.name()
    }

    /// Whether the secret can be read, and the provider gives its metadata and keys.
    pub async fn check(&self) -> Result<(), Failure> {
        self.client_secret()?;
        in_time(self.discover()).await.map(drop)
    }

    pub async fn begin_device_flow(&self) -> Result<pb::OidcDeviceFlow, Failure> {
        let answer = in_time(self.authorize_device()).await?;
        let url = match answer.verification_uri_complete() {
            Some(with_code) => with_code.secret().clone(),
            None => answer.verification_uri().to_string(),
        };
        require_protected(&url)?;
        Ok(pb::OidcDeviceFlow {
            url,
            user_code: answer.user_code().secret().clone(),
            device_code: answer.device_code().secret().clone(),
            interval: answer.interval().try_into().ok(),
            expires_in: answer.expires_in().try_into().ok(),
        })
    }

    pub async fn poll(&self, device_code: &str) -> Result<Poll, Failure> {
        let grant = [("grant_type", DEVICE_GRANT), ("device_code", device_code)];
        match in_time(self.redeem(&grant, None)).await {
            Ok(identity) => Ok(Poll::Approved(identity)),
            Err(Failure::Refused(code)) if code == "authorization_pending" => Ok(Poll::Pending),
            Err(Failure::Refused(code)) if code == "slow_down" => Ok(Poll::SlowDown),
            // As RFC 8628 asks.
            Err(Failure::Unreachable(cause)) => {
                tracing::warn!(cause, "the identity provider does not answer a poll");
                Ok(Poll::SlowDown)
            }
            Err(failure) => Err(failure),
        }
    }

    /// The provider refuses a `redirect_uri` that the operator has not registered with it.
    pub async fn begin_code_flow(&self, redirect_uri: &str) -> Result<pb::OidcCodeFlow, Failure> {
        let mut url = in_time(self.discover()).await?.metadata.authorization_endpoint().url().clone();
        require_protected(url.as_str())?;
        let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
        let state = CsrfToken::new_random().secret().clone();
        url.query_pairs_mut()
            .append_pair("response_type", "code")
            .append_pair("client_id", &self.settings.client_id)
            .append_pair("redirect_uri", redirect_uri)
            .append_pair("scope", &self.settings.scope())
            .append_pair("state", &state)
            .append_pair("nonce", nonce_for(&challenge).secret())
            .append_pair("code_challenge", challenge.as_str())
            .append_pair("code_challenge_method", "S256");
        Ok(pb::OidcCodeFlow { url: url.into(), state, code_verifier: verifier.secret().clone() })
    }

    pub async fn redeem_code(&self, code: &pb::OidcCode) -> Result<Identity, Failure> {
        // The crate panics at any other length.
        if !(43..=128).contains(&code.code_verifier.len()) {
            return Err(Failure::Denied("a code verifier has 43 to 128 bytes".into()));
        }
        let challenge =
            PkceCodeChallenge::from_code_verifier_sha256(&PkceCodeVerifier::new(code.code_verifier.clone()));
        let grant = [
            ("grant_type", "authorization_code"),
            ("code", code.code.as_str()),
            ("code_verifier", code.code_verifier.as_str()),
            ("redirect_uri", code.redirect_uri.as_str()),
        ];
        in_time(self.redeem(&grant, Some(nonce_for(&challenge)))).await
    }

    async fn discover(&self) -> Result<Arc<Discovered>, Failure> {
        let mut kept = self.discovered.lock().await;
        if let Some(fresh) = kept.as_ref().filter(|known| known.at.elapsed() < METADATA_KEPT) {
            return Ok(fresh.clone());
        }
        let issuer = IssuerUrl::new(self.settings.issuer.clone());
        let issuer = issuer.map_err(|error| Failure::Unusable(format!("oidc.issuer: {error}")))?;
        let ca_file = self.settings.ca_file.as_ref().map(|file| self.folder.join(file));
        let transport = Transport::new(ca_file.as_deref())?;
        let metadata = Metadata::discover_async(issuer, &transport).await.map_err(from_discovery)?;
        let found = Arc::new(Discovered { at: Instant::now(), transport, metadata });
        *kept = Some(found.clone());
        Ok(found)
    }

    async fn authorize_device(&self) -> Result<CoreDeviceAuthorizationResponse, Failure> {
        let known = self.discover().await?;
        let endpoint = known.metadata.additional_metadata().device_authorization_endpoint.as_ref();
        let endpoint = endpoint.ok_or_else(|| Failure::Unusable("it does not offer the device flow".into()))?;
        let scope = self.settings.scope();
        self.post(&known, endpoint.url(), &[("scope", scope.as_str())]).await
    }

    async fn redeem(&self, grant: &[(&str, &str)], nonce: Option<Nonce>) -> Result<Identity, Failure> {
        let known = self.discover().await?;
        let endpoint = known.metadata.token_endpoint();
        let endpoint = endpoint.ok_or_else(|| Failure::Unusable("it has no token endpoint".into()))?;
        let TokenAnswer { id_token } = self.post(&known, endpoint.url(), grant).await?;
        // Fetched for each ID token, so that a new key works at once and a withdrawn one never does.
        let keys = CoreJsonWebKeySet::fetch_async(known.metadata.jwks_uri(), &known.transport).await;
        let identity = identity::verify(&self.settings, keys.map_err(from_discovery)?, &id_token, nonce.as_ref());
        identity.map_err(|error| Failure::Denied(format!("{error:#}")))
    }

    /// Read for each request, so that a new secret needs no restart.
    fn client_secret(&self) -> Result<Option<String>, Failure> {
        let Some(file) = &self.settings.client_secret_file else { return Ok(None) };
        let bytes = rackem_disk::read_limited(&self.folder.join(file), 1 << 20);
        let bytes = bytes.map_err(|error| Failure::Unusable(format!("oidc.client_secret_file: {error:#}")))?;
        Ok(Some(String::from_utf8_lossy(&bytes).trim().to_owned()))
    }

    /// Posts a form as the client.
    async fn post<T: DeserializeOwned>(
        &self,
        known: &Discovered,
        url: &Url,
        fields: &[(&str, &str)],
    ) -> Result<T, Failure> {
        let (id, secret) = (self.settings.client_id.as_str(), self.client_secret()?);
        let methods = known.metadata.token_endpoint_auth_methods_supported();
        let takes_basic = methods.is_none_or(|methods| methods.contains(&CoreClientAuthMethod::ClientSecretBasic));
        let mut form = vec![("client_id", id)];
        form.extend_from_slice(fields);
        let mut request = known.transport.post(url);
        match secret.as_deref() {
            Some(secret) if takes_basic => request = request.basic_auth(form_encoded(id), Some(form_encoded(secret))),
            Some(secret) => form.push(("client_secret", secret)),
            None => {}
        }
        let answer = known.transport.send(request.form(&form).build()).await?;
        // The parser's message may quote a token.
        let unexpected =
            |_| Failure::Unusable(format!("{url} answered {}, without the JSON expected", answer.status()));
        if answer.status().is_success() {
            return serde_json::from_slice(answer.body()).map_err(unexpected);
        }
        let ErrorAnswer { error } = serde_json::from_slice(answer.body()).map_err(unexpected)?;
        Err(Failure::Refused(error))
    }
}

/// As RFC 6749 wants both halves of a Basic header.
fn form_encoded(text: &str) -> String {
    byte_serialize(text.as_bytes()).collect()
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use serde_json::json;

    use super::*;

    async fn failure_of(listener: &TcpListener) -> String {
        let issuer = format!("http://{}", listener.local_addr().unwrap());
        let settings = json!({"issuer": issuer, "client_id": "rackem", "user_claim": "unix_name"});
        let provider = Provider::new(serde_json::from_value(settings).unwrap(), Path::new(""));
        provider.check().await.unwrap_err().to_string()
    }

    #[tokio::test]
    async fn a_silent_provider_is_given_up() {
        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        assert_eq!(failure_of(&silent).await, "the identity provider does not answer: it took over 5 seconds");
    }

    #[tokio::test]
    async fn an_endless_answer_is_cut_off() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let serving = listener.try_clone().unwrap();
        std::thread::spawn(move || {
            let (mut stream, _) = serving.accept().unwrap();
            BufReader::new(&stream).lines().map(Result::unwrap).find(String::is_empty).unwrap();
            stream.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n").unwrap();
            while stream.write_all(&[b' '; 4_096]).is_ok() {}
        });
        let failure = failure_of(&listener).await;
        assert!(failure.ends_with("the answer is over 1 MiB"), "{failure}");
    }
}
