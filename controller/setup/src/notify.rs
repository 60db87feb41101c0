//! `[notify]` in `controller.toml`: where notifications go.
//!
//! It is not in the cluster's configuration. Every user can read that, and a webhook's URL is a secret. Any operator's
//! token can change it, and the mail program runs beside the CA's key.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::{fmt, fs};

use anyhow::{anyhow, ensure};
use rackem_state::check_mail_addresses;
use serde::{Deserialize, Serialize};

/// In `allowed_domains`.
const ANY_DOMAIN: &str = "*";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NotifySettings {
    /// The program and its first arguments. It gets `-s SUBJECT ADDRESS` after them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mail: Vec<String>,
    /// A user's own address is at this domain, and with none is their bare name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mail_domain: Option<String>,
    /// `--mail-user` may name any address at these.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allowed_domains: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub webhook: Option<SecretUrl>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub webhook_format: Option<WebhookFormat>,
    /// By user name, the member of Slack to mention.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub slack_members: BTreeMap<String, String>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SecretUrl(pub String);

impl fmt::Debug for SecretUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[hidden]")
    }
}

impl SecretUrl {
    /// `None` unless it is an HTTP URL.
    fn host(&self) -> Option<String> {
        let uri: http::Uri = self.0.parse().ok()?;
        uri.host().filter(|_| matches!(uri.scheme_str(), Some("http" | "https"))).map(str::to_lowercase)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WebhookFormat {
    Json,
    Slack,
}

impl NotifySettings {
    pub fn is_empty(&self) -> bool {
        *self == NotifySettings::default()
    }

    pub fn webhook_format(&self) -> WebhookFormat {
        let is_slack = self.webhook.as_ref().and_then(SecretUrl::host).is_some_and(|host| host == "hooks.slack.com");
        self.webhook_format.unwrap_or(if is_slack { WebhookFormat::Slack } else { WebhookFormat::Json })
    }

    /// Why this host cannot run the mail program. That keeps no controller from starting, since jobs matter more.
    pub fn mail_problem(&self) -> Option<String> {
        let path = self.mail.first()?;
        let cause = match fs::metadata(path) {
            Ok(file) if file.is_file() && file.mode() & 0o111 != 0 => return None,
            Ok(_) => "it is not an executable file".to_owned(),
            Err(error) => error.to_string(),
        };
        Some(format!("notify.mail: {path:?} cannot be run: {cause}"))
    }

    /// No message quotes the URL.
    pub fn check(&self) -> anyhow::Result<()> {
        let program = self.mail.first();
        ensure!(program.is_none_or(|path| path.starts_with('/')), "notify.mail: give the program's absolute path");
        ensure!(
            self.webhook.as_ref().is_none_or(|url| url.host().is_some()),
            "notify.webhook: it is not a URL that begins with https:// or http://"
        );
        let allowed = self.allowed_domains.iter().filter(|domain| *domain != ANY_DOMAIN);
        for domain in self.mail_domain.iter().chain(allowed) {
            let is_domain = !domain.contains(['@', ',']) && check_mail_addresses(domain).is_ok();
            ensure!(is_domain, "notify: {domain:?} is not a domain such as example.org");
        }
        let is_member_id =
            |id: &str| !id.is_empty() && id.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit());
        match self.slack_members.iter().find(|(_, id)| !is_member_id(id)) {
            Some((user, id)) => {
                Err(anyhow!("notify.slack_members.{user}: {id:?} is not a member's id such as U012AB3CD"))
            }
            None => Ok(()),
        }
    }

    /// The user's name, at the operator's domain unless it has one of its own.
    pub fn own_address(&self, user: &str) -> String {
        match self.mail_domain.as_ref().filter(|_| !user.contains('@')) {
            Some(domain) => format!("{user}@{domain}"),
            None => user.to_owned(),
        }
    }

    /// Whether the user may have mail sent to all of these addresses, which have commas between them.
    pub fn allows(&self, user: &str, addresses: &str) -> bool {
        let is_allowed = |domain: &str| {
            self.allowed_domains.iter().any(|allowed| allowed == ANY_DOMAIN || allowed.eq_ignore_ascii_case(domain))
        };
        let own = self.own_address(user);
        addresses.split(',').all(|address| {
            let domain = address.split_once('@').map_or("", |(_, domain)| domain);
            address == user || address.eq_ignore_ascii_case(&own) || is_allowed(domain)
        })
    }

    /// Where the mail of the user's job goes. `mail_user` is what the job asks for, which may be empty.
    pub fn recipients(&self, user: &str, mail_user: &str) -> String {
        let is_granted = !mail_user.is_empty() && mail_user != user && self.allows(user, mail_user);
        if is_granted { mail_user.to_owned() } else { self.own_address(user) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(text: &str) -> NotifySettings {
        rackem_text::settings::parse(text.as_bytes(), &["slack_members"]).unwrap()
    }

    #[test]
    fn mail_goes_only_where_the_operator_allows() {
        let lab = settings("mail_domain = 'lab.example'\nallowed_domains = ['lists.example']");
        for (asked, expected) in [
            ("", "ada@lab.example"),
            ("ada", "ada@lab.example"),
            ("bo", "ada@lab.example"),
            ("bo@lab.example", "ada@lab.example"),
            ("nlp@Lists.example,ada@lab.example", "nlp@Lists.example,ada@lab.example"),
            ("nlp@lists.example,x@other.example", "ada@lab.example"),
            ("nlp@evil-lists.example", "ada@lab.example"),
        ] {
            assert_eq!(lab.recipients("ada", asked), expected, "{asked}");
        }
        assert_eq!(settings("").recipients("ada", "x@other.example"), "ada");
        assert_eq!(settings("allowed_domains = ['*']").recipients("ada", "x@other.example"), "x@other.example");
    }

    #[test]
    fn mistakes_are_named_and_the_url_is_never_shown() {
        for (text, expected) in [
            ("mail = ['mail']", "notify.mail: give the program's absolute path"),
            ("webhook = 'hooks.example/SECRET'", "notify.webhook: it is not a URL"),
            ("mail_domain = '@lab.example'", "is not a domain"),
            ("slack_members.ada = '!channel'", "notify.slack_members.ada"),
        ] {
            let said = format!("{:?} {:?}", settings(text).check().unwrap_err(), settings(text));
            assert!(said.contains(expected) && !said.contains("SECRET"), "{said}");
        }
    }

    #[test]
    fn the_mail_program_may_be_one_string_and_is_looked_for() {
        assert_eq!(settings("mail = '/bin/sh'"), settings("mail = ['/bin/sh']"));
        assert_eq!((settings("mail = '/bin/sh'").mail_problem(), settings("").mail_problem()), (None, None));
        assert!(settings("mail = '/no/such/mail'").mail_problem().unwrap().contains("No such file"));
        assert!(settings("mail = '/bin'").mail_problem().unwrap().ends_with("not an executable file"));
    }

    #[test]
    fn slacks_host_implies_its_format() {
        assert_eq!(settings("webhook = 'https://hooks.slack.com/x'").webhook_format(), WebhookFormat::Slack);
        assert_eq!(settings("webhook = 'https://hooks.example/x'").webhook_format(), WebhookFormat::Json);
    }
}
