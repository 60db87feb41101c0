//! Finds AWS keys: those given, else the environment's, a profile's, a web identity's, the container's, the instance's.

use http::header::AUTHORIZATION;
use reqwest::Url;
use serde::Deserialize;

use super::{service_url, xml};
use crate::providers::cloud::Cloud;
use crate::providers::cloud::environment::{Sources, read_profiles, read_text};
use crate::providers::cloud::listing::url;
use crate::web::{Web, sensitive};
use crate::{Credentials, Error, Params, Result};

const ROLES: &str = "latest/meta-data/iam/security-credentials/";
/// Ways in which a profile can get its keys and we cannot.
const UNSUPPORTED: [&str; 4] = ["role_arn", "credential_process", "sso_session", "sso_start_url"];

#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Keys {
    pub access_key_id: String,
    pub secret_access_key: String,
    #[serde(alias = "SessionToken")]
    pub token: Option<String>,
}

impl Keys {
    fn from_credentials(credentials: &Credentials, [id, secret, token]: [&str; 3]) -> Result<Keys> {
        Ok(Keys {
            access_key_id: credentials.need(id)?.trim().into(),
            secret_access_key: credentials.need(secret)?.trim().into(),
            token: credentials.get(token).map(|token| token.trim().into()),
        })
    }
}

pub struct Chain {
    sources: Sources,
    profile: Option<String>,
    sts: Option<Url>,
    container: Url,
}

impl Chain {
    pub fn new(params: &Params, credentials: &Credentials) -> Result<Chain> {
        Ok(Chain {
            sources: Sources::new(Cloud::Aws, params, credentials)?,
            profile: params.guarded("profile")?.filter(|name: &String| !name.is_empty()),
            sts: params.url("stsEndpoint")?,
            container: params.url("containerUrl")?.unwrap_or_else(|| url("http://169.254.170.2")),
        })
    }

    /// The first source that is set up decides. Falling back from one that fails would act as somebody else.
    pub async fn keys(&self, web: &Web, region: &str) -> Result<Keys> {
        let Sources { given, environment, .. } = &self.sources;
        if !given.is_empty() {
            Keys::from_credentials(given, ["accessKeyId", "secretAccessKey", "token"])
        } else if let Some(keys) = self.of_environment() {
            Ok(keys)
        } else if let Some(keys) = self.of_profile()? {
            Ok(keys)
        } else if let Some(file) = environment.get("AWS_WEB_IDENTITY_TOKEN_FILE") {
            self.of_web_identity(web, region, &file).await.map_err(|error| error.within("the web identity"))
        } else if let Some(url) = self.container_url()? {
            self.of_container(url).await.map_err(|error| error.within("the container's credentials"))
        } else if environment.get("AWS_EC2_METADATA_DISABLED").is_some_and(|flag| flag.eq_ignore_ascii_case("true")) {
            Err(Error::invalid("no AWS credentials were found, and AWS_EC2_METADATA_DISABLED is set"))
        } else {
            self.of_instance().await.map_err(|error| error.within("no AWS credentials were found; the instance's role"))
        }
    }

    fn of_environment(&self) -> Option<Keys> {
        let environment =
            Some(&self.sources.environment).filter(|_| self.sources.file.is_none() && self.profile.is_none())?;
        Some(Keys {
            access_key_id: environment.get("AWS_ACCESS_KEY_ID")?,
            secret_access_key: environment.get("AWS_SECRET_ACCESS_KEY")?,
            token: environment.get("AWS_SESSION_TOKEN"),
        })
    }

    fn of_profile(&self) -> Result<Option<Keys>> {
        let chosen = self.profile.clone().or_else(|| self.sources.environment.get("AWS_PROFILE"));
        let name = chosen.as_deref().unwrap_or("default");
        let shared = self.sources.file("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials");
        let mut sections = Vec::new();
        for path in [self.sources.environment.file("AWS_CONFIG_FILE", ".aws/config"), shared].into_iter().flatten() {
            let mut profiles = read_profiles(&path)?;
            sections.extend(profiles.remove(&format!("profile {name}")).or_else(|| profiles.remove(name)));
        }
        if sections.is_empty() && (chosen.is_some() || self.sources.file.is_some()) {
            return Err(Error::invalid(format!("the AWS files have no profile {name}")));
        }
        let profile = Credentials::new(&sections.into_iter().flatten().collect());
        let names = ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"];
        let keys = match UNSUPPORTED.iter().find(|key| profile.get(key).is_some()) {
            Some(key) => Err(Error::invalid(format!("{key} is not supported"))),
            None => profile.get(names[0]).map(|_| Keys::from_credentials(&profile, names)).transpose(),
        };
        keys.map_err(|error| error.within(format!("the AWS profile {name}")))
    }

    async fn of_web_identity(&self, web: &Web, region: &str, file: &str) -> Result<Keys> {
        #[derive(Deserialize)]
        struct Reply {
            #[serde(rename = "AssumeRoleWithWebIdentityResult")]
            result: Assumed,
        }
        #[derive(Deserialize)]
        struct Assumed {
            #[serde(rename = "Credentials")]
            keys: Keys,
        }
        let role =
            self.sources.environment.get("AWS_ROLE_ARN").ok_or_else(|| Error::invalid("AWS_ROLE_ARN is not set"))?;
        let form = [
            ("Action", "AssumeRoleWithWebIdentity".into()),
            ("Version", "2011-06-15".into()),
            ("RoleArn", role),
            (
                "RoleSessionName",
                self.sources.environment.get("AWS_ROLE_SESSION_NAME").unwrap_or_else(|| "rackem".into()),
            ),
            ("WebIdentityToken", read_text(file)?),
        ];
        let url = service_url(self.sts.as_ref(), "sts", region)?;
        Ok(xml::<Reply>(web.answer(|client| Ok(client.post(url.clone()).form(&form))).await?)?.result.keys)
    }

    fn container_url(&self) -> Result<Option<Url>> {
        let get = |form| self.sources.environment.get(&format!("AWS_CONTAINER_CREDENTIALS_{form}_URI"));
        let url = get("RELATIVE").map(|path| self.container.join(&path)).or_else(|| get("FULL").map(|url| url.parse()));
        url.transpose().map_err(|error| Error::invalid(format!("the container's credentials URI: {error}")))
    }

    /// As ECS and EKS Pod Identity give them.
    async fn of_container(&self, url: Url) -> Result<Keys> {
        let token =
            self.sources.environment.get("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE").map(read_text).transpose()?;
        let token = token.or_else(|| self.sources.environment.get("AWS_CONTAINER_AUTHORIZATION_TOKEN"));
        let headers = http::HeaderMap::from_iter(
            token.as_deref().map(sensitive).transpose()?.map(|token| (AUTHORIZATION, token)),
        );
        let answer =
            self.sources.metadata.web.answer(|client| Ok(client.get(url.clone()).headers(headers.clone()))).await?;
        answer.quiet_success()?.json()
    }

    async fn of_instance(&self) -> Result<Keys> {
        let roles = self.sources.metadata.text(ROLES).await?;
        // A role's name may have any of `+=,.@`, but it must stay one segment of the path.
        let role = roles.lines().next().filter(|role| !role.contains('/'));
        let role = role.ok_or_else(|| Error::upstream("the instance has no role"))?;
        self.sources.metadata.get(&format!("{ROLES}{role}")).await?.json()
    }
}
