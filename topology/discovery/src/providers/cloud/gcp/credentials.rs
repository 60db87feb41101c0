//! Gets a Google access token: with the credentials given, else as application default credentials do.

use std::path::PathBuf;

use reqwest::Url;
use serde_json::{Value, json};

use crate::providers::cloud::Cloud;
use crate::providers::cloud::environment::{Sources, read_text};
use crate::providers::cloud::keys::Key;
use crate::providers::cloud::listing::url;
use crate::providers::cloud::oauth::{self, Grant};
use crate::web::Web;
use crate::{Credentials, Error, Params, Result};

const READ_COMPUTE: &str = "https://www.googleapis.com/auth/compute.readonly";
const WHOLE_PLATFORM: &str = "https://www.googleapis.com/auth/cloud-platform";

pub struct Chain {
    sources: Sources,
    token_url: Option<Url>,
}

pub enum Account {
    /// These may be a caller's, so no file or URL in them is followed.
    Given(Credentials),
    File(PathBuf, Credentials),
    Instance,
}

impl Account {
    pub fn project(&self) -> Option<&str> {
        match self {
            Account::Given(keys) | Account::File(_, keys) => keys.get("project_id").or(keys.get("quota_project_id")),
            Account::Instance => None,
        }
    }
}

impl Chain {
    pub fn new(params: &Params, credentials: &Credentials) -> Result<Chain> {
        Ok(Chain { sources: Sources::new(Cloud::Gcp, params, credentials)?, token_url: params.url("tokenUrl")? })
    }

    pub fn account(&self) -> Result<Account> {
        if !self.sources.given.is_empty() {
            return Ok(Account::Given(self.sources.given.clone()));
        }
        let usual = ".config/gcloud/application_default_credentials.json";
        let path = self.sources.file("GOOGLE_APPLICATION_CREDENTIALS", usual);
        let Some(path) = path else { return Ok(Account::Instance) };
        // An error in the syntax quotes nothing, unlike one in a type.
        let json = serde_json::from_str::<Value>(&read_text(&path)?);
        let json = json.map_err(|error| Error::invalid(error).within(path.display()))?;
        Ok(Account::File(path, Credentials::new(&json.as_object().cloned().unwrap_or_default())))
    }

    pub async fn own_project(&self) -> Result<String> {
        match self.sources.environment.get("GOOGLE_CLOUD_PROJECT") {
            Some(project) => Ok(project),
            None => self
                .sources
                .metadata
                .text("computeMetadata/v1/project/project-id")
                .await
                .map_err(|error| error.within("the parameter project_id is missing; the instance's project")),
        }
    }

    pub async fn token(&self, web: &Web, account: &Account) -> Result<String> {
        match account {
            Account::Given(keys) => match keys.get("token") {
                Some(token) => Ok(token.trim().into()),
                None => self.grant(web, keys, None).await,
            },
            Account::File(path, keys) => self.of_file(web, keys).await.map_err(|error| error.within(path.display())),
            Account::Instance => {
                let answer =
                    self.sources.metadata.get("computeMetadata/v1/instance/service-accounts/default/token").await;
                let answer =
                    answer.map_err(|error| error.within("no Google credentials were found; the instance's"))?;
                Ok(answer.json::<Grant>()?.access_token)
            }
        }
    }

    async fn of_file(&self, web: &Web, keys: &Credentials) -> Result<String> {
        match keys.get("type") {
            Some("external_account") => self.federate(web, keys).await,
            _ => self.grant(web, keys, url_in(keys, "token_uri")?).await,
        }
    }

    async fn grant(&self, web: &Web, keys: &Credentials, own_url: Option<Url>) -> Result<String> {
        let url = self.token_url.clone().or(own_url).unwrap_or_else(|| url("https://oauth2.googleapis.com/token"));
        match keys.get("type").unwrap_or("service_account") {
            "service_account" => {
                let claims = json!({"iss": keys.need("client_email")?, "scope": READ_COMPUTE, "aud": url.as_str()});
                let jwt = Key::from_pem(keys.need("private_key")?)?.jwt(keys.get("private_key_id"), claims)?;
                let form = [("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"), ("assertion", &jwt)];
                oauth::grant(web, &url, &form).await
            }
            "authorized_user" => {
                let mut form = vec![("grant_type", "refresh_token")];
                for key in ["client_id", "client_secret", "refresh_token"] {
                    form.push((key, keys.need(key)?));
                }
                oauth::grant(web, &url, &form).await
            }
            _ => {
                Err(Error::invalid("the type must be service_account, authorized_user or, in a file, external_account"))
            }
        }
    }

    /// Workload identity federation, from a token that Kubernetes keeps in a file.
    async fn federate(&self, web: &Web, keys: &Credentials) -> Result<String> {
        #[derive(serde::Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Impersonation {
            access_token: String,
        }
        let source: Value = serde_json::from_str(keys.need("credential_source")?).unwrap_or_default();
        let file = source["file"].as_str().filter(|_| source["format"]["type"] != "json");
        let subject = read_text(file.ok_or_else(|| Error::invalid("credential_source must name a file of text"))?)?;
        let mut form = oauth::exchange(&subject, keys.need("subject_token_type")?);
        form.extend([("audience", keys.need("audience")?), ("scope", WHOLE_PLATFORM)]);
        let sts = self.token_url.clone().or(url_in(keys, "token_url")?);
        let token =
            oauth::grant(web, &sts.unwrap_or_else(|| url("https://sts.googleapis.com/v1/token")), &form).await?;
        let Some(url) = url_in(keys, "service_account_impersonation_url")? else { return Ok(token) };
        let body = json!({"scope": [READ_COMPUTE]});
        let granted = web.json::<Impersonation>(|client| Ok(client.post(url.clone()).bearer_auth(&token).json(&body)));
        Ok(granted.await?.access_token)
    }
}

fn url_in(keys: &Credentials, key: &str) -> Result<Option<Url>> {
    keys.get(key).map(Url::parse).transpose().map_err(|error| Error::invalid(error).within(key))
}
