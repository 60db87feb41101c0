//! `[oidc]` in `controller.toml`: the OpenID Connect provider through which people log in.
//!
//! It is not in the cluster's configuration, which every user can read and any operator's token can change.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::ensure;
use serde::{Deserialize, Serialize};

const EMAIL: &str = "email";

/// Relative paths start from the controller's folder.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OidcSettings {
    pub issuer: String,
    pub client_id: String,
    /// A public client has none.
    pub client_secret_file: Option<PathBuf>,
    /// Trusted in place of the system's roots.
    pub ca_file: Option<PathBuf>,
    /// What the web page calls the provider.
    pub name: Option<String>,
    /// The claim that gives the Unix user's name. It has no default, since some providers let users edit the usual ones.
    pub user_claim: String,
    /// For the claim `email`: the only domain that may log in.
    pub email_domain: Option<String>,
    /// The provider's groups whose members may log in. Without it, everyone may.
    pub groups: Option<Vec<String>>,
    pub groups_claim: Option<String>,
    /// Asked for beside `openid`.
    pub scopes: Option<Vec<String>>,
}

/// Whether nobody on the network can read or forge what goes to this URL.
pub fn is_protected(url: &str) -> bool {
    let Ok(uri) = url.parse::<http::Uri>() else { return false };
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    match uri.scheme_str() {
        Some("https") => !host.is_empty(),
        Some("http") => host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback()),
        _ => false,
    }
}

impl OidcSettings {
    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(
            is_protected(&self.issuer),
            "oidc.issuer: give a URL that begins with https://, or http:// on loopback"
        );
        ensure!(!self.issuer.contains(['?', '#']), "oidc.issuer: an issuer has no ? or #");
        ensure!(!self.client_id.is_empty(), "oidc.client_id: it is empty");
        ensure!(!self.user_claim.is_empty(), "oidc.user_claim: it is empty");
        match &self.email_domain {
            None => ensure!(self.user_claim != EMAIL, "oidc.email_domain: it is needed with user_claim = \"email\""),
            Some(domain) => {
                ensure!(self.user_claim == EMAIL, "oidc.email_domain: it is only for user_claim = \"email\"");
                let is_domain = !domain.is_empty() && !domain.contains(['@', ',', ' ', '*']);
                ensure!(is_domain, "oidc.email_domain: {domain:?} is not a domain such as example.org");
            }
        }
        match &self.groups {
            None => ensure!(self.groups_claim.is_none(), "oidc.groups_claim: it is only for use with `groups`"),
            Some(groups) => ensure!(!groups.is_empty(), "oidc.groups: name a group, or leave it out to let all log in"),
        }
        Ok(())
    }

    pub fn name(&self) -> String {
        let host = || Some(self.issuer.parse::<http::Uri>().ok()?.host()?.to_owned());
        self.name.clone().or_else(host).unwrap_or_default()
    }

    pub fn groups_claim(&self) -> &str {
        self.groups_claim.as_deref().unwrap_or("groups")
    }

    /// As OAuth's parameter has it.
    pub fn scope(&self) -> String {
        let usual = if self.user_claim == EMAIL { EMAIL } else { "profile" };
        let mut scopes = self.scopes.clone().unwrap_or_else(|| vec![usual.into()]);
        scopes.retain(|scope| scope != "openid");
        scopes.insert(0, "openid".into());
        scopes.join(" ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_is_only_for_loopback() {
        for url in ["https://id.example/a", "http://localhost:1", "http://127.0.0.1:1/a", "http://[::1]:1"] {
            assert!(is_protected(url), "{url}");
        }
        for url in ["http://id.example", "http://127.0.0.1.example", "http://127.0.0.1@id.example", "javascript:1", ""]
        {
            assert!(!is_protected(url), "{url}");
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (keys, expected) in [
            ("user_claim = 'email'", "oidc.email_domain: it is needed"),
            ("user_claim = 'email'\nemail_domain = '@lab.example'", "is not a domain"),
            ("user_claim = 'upn'\nemail_domain = 'lab.example'", "it is only for user_claim"),
            ("user_claim = 'upn'\ngroups = []", "oidc.groups: name a group"),
            ("user_claim = 'upn'\ngroups_claim = 'roles'", "oidc.groups_claim"),
        ] {
            let text = format!("issuer = 'https://id.example'\nclient_id = 'rackem'\n{keys}");
            let said = toml::from_str::<OidcSettings>(&text).unwrap().check().unwrap_err().to_string();
            assert!(said.contains(expected), "{said}");
        }
    }
}
