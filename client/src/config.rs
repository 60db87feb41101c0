//! The client file: where the controllers are, whom to trust, and who is asking.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::Error;

/// The contents of a client file.
///
/// ```toml
/// endpoints = ["c1:7400", "c2:7400", "c3:7400"]
/// ca = "ca.pem"
/// token = "rackem_..."
/// ```
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// Any of the controllers, as `host:port`.
    pub endpoints: Vec<String>,
    /// The cluster's CA certificate. In a file, a relative path starts from the file's folder.
    pub ca: PathBuf,
    /// From `rackem login` or `rackem token create`.
    pub token: String,
}

const OF_ATTEMPT: &str = "RACKEM_ATTEMPT_CONFIG";

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// What the attempt's client file has in place of this token of the same attempt. A rotation of the CA replaces it.
pub(crate) fn present_token(token: &str) -> Option<String> {
    let (attempt, _) = token.rsplit_once('.').filter(|_| token.starts_with("rackem_attempt_"))?;
    let present = Config::load(&variable(OF_ATTEMPT)?).ok()?.token;
    let is_same_attempt = present.rsplit_once('.')?.0 == attempt;
    is_same_attempt.then_some(present)
}

impl Config {
    /// A configuration that comes from no file.
    pub fn new(endpoints: Vec<String>, ca: PathBuf, token: String) -> Config {
        Config { endpoints, ca, token }
    }

    /// The file named by `RACKEM_CONFIG`, else `~/.config/rackem/client.toml`, else `/etc/rackem/client.toml`.
    ///
    /// Inside a job on a node that has none of those, the attempt's own.
    pub fn find() -> Result<PathBuf, Error> {
        let usual = Config::of_user().into_iter().chain(["/etc/rackem/client.toml".into()]);
        let found = variable("RACKEM_CONFIG").or_else(|| usual.into_iter().find(|path| path.exists()));
        let is_usable = found.as_ref().is_some_and(|path| std::fs::File::open(path).is_ok());
        variable(OF_ATTEMPT).filter(|_| !is_usable).or(found).ok_or_else(|| {
            if Config::find_endpoints().is_some() {
                return Error::Setup("you are not logged in: run `rackem login`".into());
            }
            Error::Setup(
                "there is no client file: run `rackem login` on a login host, set RACKEM_CONFIG, or write \
                 ~/.config/rackem/client.toml (`rackem dev` starts a local cluster and prints the line to use)"
                    .into(),
            )
        })
    }

    /// Where the user's own client file is, or would be.
    pub fn of_user() -> Option<PathBuf> {
        Some(
            variable("XDG_CONFIG_HOME").or_else(|| Some(variable("HOME")?.join(".config")))?.join("rackem/client.toml"),
        )
    }

    /// The attempt's own client file, if this process is inside that job.
    pub fn of_job(job_id: u64) -> Option<PathBuf> {
        variable(OF_ATTEMPT).filter(|_| variable("RACKEM_JOB_ID") == Some(job_id.to_string().into()))
    }

    /// Reads a client file.
    pub fn load(path: &Path) -> Result<Config, Error> {
        let config: Config =
            rackem_disk::read_settings(path, &[]).map_err(|error| Error::Setup(format!("{error:#}")))?;
        Ok(Config { ca: path.parent().unwrap_or(path).join(config.ca), ..config })
    }
}

impl std::fmt::Debug for Config {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Config").field("endpoints", &self.endpoints).field("ca", &self.ca).finish_non_exhaustive()
    }
}
