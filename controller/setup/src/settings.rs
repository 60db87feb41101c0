//! `controller.toml`: what one controller knows that is not replicated.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;

use anyhow::Context;
use rackem_disk::Survive;
pub use rackem_peers::Addresses;
use serde::{Deserialize, Serialize};

use crate::notify::NotifySettings;
use crate::oidc::OidcSettings;

pub const FILE: &str = "controller.toml";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub listen: Listen,
    /// By controller name: where this controller reaches another, if not where the cluster was told.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub addresses: BTreeMap<String, Addresses>,
    #[serde(default, skip_serializing_if = "NotifySettings::is_empty")]
    pub notify: NotifySettings,
    pub oidc: Option<OidcSettings>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listen {
    /// gRPC for clients and node daemons.
    pub api: SocketAddr,
    /// Raft.
    pub peer: SocketAddr,
    /// HTTPS, for `/healthz`, `/metrics` and Topograph's API.
    pub http: SocketAddr,
}

impl Settings {
    pub fn load(folder: &Path) -> anyhow::Result<Settings> {
        let path = folder.join(FILE);
        let settings: Settings = rackem_disk::read_settings(&path, &["addresses", "notify.slack_members"])?;
        settings.notify.check().with_context(|| path.display().to_string())?;
        if let Some(oidc) = &settings.oidc {
            oidc.check().with_context(|| path.display().to_string())?;
        }
        Ok(settings)
    }

    pub fn save(&self, folder: &Path) -> anyhow::Result<()> {
        Ok(rackem_disk::replace(&folder.join(FILE), Survive::PowerCut, toml::to_string(self)?.as_bytes())?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::notify::WebhookFormat;

    #[test]
    fn every_table_is_read_as_people_type_it() {
        let text = "[Listen]\nAPI = '127.0.0.1:1'\npeer = '127.0.0.1:2'\nhttp = '127.0.0.1:3'\n\
            [Notify]\nMail-Domain = 'lab.example'\nwebhook_format = 'Slack'\nSlack-Members.Ada-B = 'U1'\n\
            [OIDC]\nIssuer = 'https://id.example'\nClient-Id = '007'\nuser_claim = 'upn'\ngroups = 'hpc'";
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(FILE), text).unwrap();
        let Settings { notify, oidc, .. } = Settings::load(folder.path()).unwrap();
        assert_eq!(notify.mail_domain.as_deref(), Some("lab.example"));
        assert_eq!(notify.webhook_format, Some(WebhookFormat::Slack));
        assert_eq!(notify.slack_members["Ada-B"], "U1");
        let oidc = oidc.unwrap();
        assert_eq!(oidc.client_id, "007");
        assert_eq!(oidc.groups.unwrap(), ["hpc"]);
    }
}
