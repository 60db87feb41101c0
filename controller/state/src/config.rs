//! The cluster's configuration, and its TOML form.

use rackem_text::{Error, Span, settings};
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::limits;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub policy: Policy,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// Between the stop signal and the kill.
    pub grace: Span,
    /// A node that is silent for this long is down.
    #[serde(deserialize_with = "a_second_or_more")]
    pub node_timeout: Span,
    /// Replaces `node_timeout` when most nodes fall silent at once, and delays the requeue of a
    /// gang with no reachable node.
    #[serde(deserialize_with = "a_second_or_more")]
    pub lost_timeout: Span,
    /// From allocation until every task has started.
    #[serde(deserialize_with = "a_second_or_more")]
    pub start_timeout: Span,
    /// A node that fails to prepare gets no work for this long, doubled for each failure in a row.
    #[serde(deserialize_with = "a_second_or_more")]
    pub node_backoff: Span,
    /// How long finished jobs stay in the history.
    pub history: Span,
    pub allow_root: bool,
}

impl Default for Policy {
    fn default() -> Policy {
        Policy {
            grace: Span::secs(30),
            node_timeout: Span::secs(30),
            lost_timeout: Span::minutes(5),
            start_timeout: Span::minutes(5),
            node_backoff: Span::secs(10),
            history: Span::days(90),
            allow_root: false,
        }
    }
}

fn a_second_or_more<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Span, D::Error> {
    match Span::deserialize(deserializer)? {
        span if span < Span::secs(1) => Err(de::Error::custom(format!("{span} is below the minimum of 1s"))),
        span => Ok(span),
    }
}

impl Policy {
    /// The back-off after this many failures in a row.
    pub fn backoff(&self, strikes: u32) -> Span {
        let doubled = self.node_backoff.0.saturating_mul(1 << strikes.saturating_sub(1).min(20));
        Span(doubled).min(limits::MAX_BACKOFF.max(self.node_backoff))
    }
}

/// One key that differs between two configurations, with its TOML values.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConfigChange {
    pub key: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

impl Config {
    pub fn parse(toml: &[u8]) -> Result<Config, Error> {
        settings::parse(toml, &[])
    }

    /// Table, key and TOML value of every setting.
    fn entries(&self) -> Vec<(String, &'static str, String)> {
        let Policy { grace, node_timeout, lost_timeout, start_timeout, node_backoff, history, allow_root } =
            &self.policy;
        let quoted = |span: &Span| format!("\"{span}\"");
        let policy = [
            ("grace", quoted(grace)),
            ("node_timeout", quoted(node_timeout)),
            ("lost_timeout", quoted(lost_timeout)),
            ("start_timeout", quoted(start_timeout)),
            ("node_backoff", quoted(node_backoff)),
            ("history", quoted(history)),
            ("allow_root", allow_root.to_string()),
        ];
        policy.map(|(key, value)| ("policy".to_owned(), key, value)).into()
    }

    /// Every key, defaults included, in a form that [`Config::parse`] reads back.
    pub fn to_toml(&self) -> String {
        let entries = self.entries();
        let tables = entries.chunk_by(|a, b| a.0 == b.0).map(|table| {
            let lines: String = table.iter().map(|(_, key, value)| format!("{key} = {value}\n")).collect();
            format!("[{}]\n{lines}", table[0].0)
        });
        tables.collect::<Vec<_>>().join("\n")
    }

    pub fn changes_to(&self, new: &Config) -> Vec<ConfigChange> {
        let mut changes = std::collections::BTreeMap::<String, [Option<String>; 2]>::new();
        for (side, config) in [self, new].into_iter().enumerate() {
            for (table, key, value) in config.entries() {
                changes.entry(format!("{table}.{key}")).or_default()[side] = Some(value);
            }
        }
        let changed = changes.into_iter().filter(|(_, [old, new])| old != new);
        changed.map(|(key, [old, new])| ConfigChange { key, old, new }).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_shown_can_be_applied() {
        let config = Config::parse(b"[policy]\ngrace = '90s'\nallow_root = true").unwrap();
        assert_eq!(Config::parse(config.to_toml().as_bytes()), Ok(config.clone()));
        assert_eq!(Config::parse(b""), Ok(Config::default()));
        let keys: Vec<_> = Config::default().changes_to(&config).into_iter().map(|change| change.key).collect();
        assert_eq!(keys, ["policy.allow_root", "policy.grace"]);
    }

    #[test]
    fn mistakes_are_named_with_their_line() {
        for (text, expected) in [
            ("[policy]\n\ngarce = '1s'", "line 3 (garce): unknown field"),
            ("[policy]\ngrace = 30", "line 2 (grace): invalid type: integer `30`, expected a quoted duration"),
            ("[policy]\nnode_timeout = '5ms'", "line 2 (node_timeout): 5ms is below the minimum"),
            ("[polcy]", "line 1 ([polcy]): unknown field"),
        ] {
            let error = Config::parse(text.as_bytes()).unwrap_err().0;
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn back_off_doubles_up_to_a_cap() {
        let seconds = [1, 2, 3, 7, u32::MAX].map(|strikes| Policy::default().backoff(strikes).0 / 1000);
        assert_eq!(seconds, [10, 20, 40, 600, 600]);
    }
}
