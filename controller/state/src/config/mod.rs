//! The cluster's configuration, and its TOML form.

mod access;
mod budget;
mod caps;
mod group_check;
mod health;
mod losses;
mod partition;
mod rule;
mod show;
mod time_range;

pub use access::{Access, Allowance, Limits, UserLimits};
pub(crate) use budget::Renames;
pub use budget::{Branch, Budget, Fraction, Share, lineage};
pub use caps::CapScope;
pub use group_check::GroupCheck;
pub use health::Health;
pub use partition::Partition;
use rackem_text::{Error, Span, settings};
pub use rule::{Condition, Range, Rule, RuleAction};
use serde::{Deserialize, Deserializer, Serialize, de};
pub use show::ConfigChange;
pub use time_range::TimeRange;

use crate::{RestartRules, limits};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub policy: Policy,
    /// Without any, one partition holds every node.
    #[serde(deserialize_with = "partition::read")]
    pub partitions: Vec<Partition>,
    pub rules: Vec<Rule>,
    #[serde(deserialize_with = "group_check::read", skip_serializing_if = "crate::is_default")]
    pub group_checks: Vec<GroupCheck>,
    /// Each before those below it. Without any, nothing is preempted.
    #[serde(deserialize_with = "budget::read", skip_serializing_if = "crate::is_default")]
    pub budgets: Vec<Budget>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub health: Health,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub access: Access,
    /// For each user.
    #[serde(deserialize_with = "access::read_limits", skip_serializing_if = "crate::is_default")]
    pub limits: Limits,
    /// Exceptions to `limits`, in the order of their names.
    #[serde(deserialize_with = "access::read_users", skip_serializing_if = "crate::is_default")]
    pub users: Vec<UserLimits>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// Between the stop signal and the kill.
    #[serde(deserialize_with = "Span::unambiguous")]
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
    #[serde(deserialize_with = "Span::unambiguous")]
    pub history: Span,
    pub allow_root: bool,
    /// The default of `--fence-after`. Zero is none.
    #[serde(deserialize_with = "zero_or_a_second_or_more", skip_serializing_if = "crate::is_default")]
    pub fence_after: Span,
    /// This and the next two are `None` at their defaults, which the methods of the same names give.
    #[serde(deserialize_with = "window", skip_serializing_if = "crate::is_default")]
    pub window: Option<Span>,
    #[serde(deserialize_with = "max_min_runtime", skip_serializing_if = "crate::is_default")]
    pub max_min_runtime: Option<Span>,
    #[serde(deserialize_with = "max_warning", skip_serializing_if = "crate::is_default")]
    pub max_warning: Option<Span>,
    /// How many nodes are kept idle for debug jobs. `None` leaves that to the cluster's size.
    #[serde(deserialize_with = "debug_nodes", skip_serializing_if = "crate::is_default")]
    pub debug_nodes: Option<u32>,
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
            fence_after: Span::ZERO,
            window: None,
            max_min_runtime: None,
            max_warning: None,
            debug_nodes: None,
        }
    }
}

fn at_least_a_second<E: de::Error>(span: Span) -> Result<Span, E> {
    if span < Span::secs(1) { Err(E::custom(format!("{span} is below the minimum of 1s"))) } else { Ok(span) }
}

fn a_second_or_more<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Span, D::Error> {
    at_least_a_second(Span::unambiguous(deserializer)?)
}

fn zero_or_a_second_or_more<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Span, D::Error> {
    Span::unambiguous(deserializer).and_then(|span| if span == Span::ZERO { Ok(span) } else { at_least_a_second(span) })
}

fn window<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Span>, D::Error> {
    Ok(Some(a_second_or_more(from)?).filter(|span| *span != Policy::WINDOW))
}

fn max_min_runtime<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Span>, D::Error> {
    Ok(Some(a_second_or_more(from)?).filter(|span| *span != Policy::MAX_MIN_RUNTIME))
}

fn max_warning<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Span>, D::Error> {
    Ok(Some(Span::unambiguous(from)?).filter(|span| *span != Policy::MAX_WARNING))
}

fn debug_nodes<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u32>, D::Error> {
    match settings::number_or_word(from)? {
        toml::Value::String(text) if text.eq_ignore_ascii_case("auto") => Ok(None),
        toml::Value::Integer(count) if (0..=limits::DEBUG_NODES.into()).contains(&count) => Ok(Some(count as u32)),
        _ => Err(de::Error::custom(format!("write a number from 0 to {}, or \"auto\"", limits::DEBUG_NODES))),
    }
}

/// A list that is not empty, or one value that stands for a list of itself.
fn one_or_more<'de, T: de::DeserializeOwned, D: Deserializer<'de>>(from: D) -> Result<Vec<T>, D::Error> {
    let values = match toml::Value::deserialize(from)? {
        toml::Value::Array(values) if values.is_empty() => return Err(de::Error::custom("the list is empty")),
        toml::Value::Array(values) => values,
        one => vec![one],
    };
    values.into_iter().map(|value| T::deserialize(value).map_err(|error| de::Error::custom(error.message()))).collect()
}

/// The names in one entry of a list. No name has a comma or a space, so `"ada,bo"` is two.
fn names_in(entry: &str) -> impl Iterator<Item = String> {
    entry.split(|c: char| c == ',' || c == ';' || c.is_whitespace()).filter(|name| !name.is_empty()).map(String::from)
}

impl Policy {
    const WINDOW: Span = Span::days(7);
    const MAX_MIN_RUNTIME: Span = Span::minutes(8 * 60);
    const MAX_WARNING: Span = Span::minutes(5);

    /// How far back usage counts.
    pub fn window(&self) -> Span {
        self.window.unwrap_or(Policy::WINDOW)
    }

    /// The longest lease.
    pub fn max_min_runtime(&self) -> Span {
        self.max_min_runtime.unwrap_or(Policy::MAX_MIN_RUNTIME)
    }

    /// The longest that `--signal` can put off a preemption.
    pub fn max_warning(&self) -> Span {
        self.max_warning.unwrap_or(Policy::MAX_WARNING)
    }

    /// The back-off after this many failures in a row.
    pub fn backoff(&self, strikes: u32, rules: &RestartRules) -> Span {
        let doubled = self.node_backoff.0.saturating_mul(1 << strikes.saturating_sub(1).min(20));
        Span(doubled).min(rules.longest_backoff.max(self.node_backoff))
    }
}

/// Every user can read the configuration, and any operator's token can change it.
fn with_advice_on_notify(Error(cause): Error) -> Error {
    if !cause.contains("unknown field `notify`") {
        return Error(cause);
    }
    let place = cause.split(": ").next().unwrap_or_default();
    Error(format!("{place}: [notify] goes in each controller's controller.toml, where users cannot read it"))
}

impl Config {
    pub fn parse(toml: &[u8]) -> Result<Config, Error> {
        let tables = ["partitions", "budgets", "users", "group_checks"];
        let config: Config = settings::parse(toml, &tables).map_err(with_advice_on_notify)?;
        config.check_budgets().map_err(Error)?;
        config.check_caps().map_err(Error)?;
        if config.rules.len() > limits::RULES {
            return Err(Error(format!("there can be at most {} rules", limits::RULES)));
        }
        for (number, rule) in (1..).zip(&config.rules) {
            if let Some(name) = rule.when.partition.iter().find(|name| config.partition(Some(name)).is_none()) {
                return Err(Error(format!(
                    "rule {number} is for the partition {name}, which the file does not define"
                )));
            }
        }
        Ok(config)
    }

    /// The partition with this name; with none, the default one, if there are any.
    pub fn partition(&self, name: Option<&str>) -> Option<&Partition> {
        self.partitions.iter().find(|partition| name.map_or(partition.default, |name| partition.name == name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_shown_can_be_applied() {
        let config = Config::parse(b"[policy]\ngrace = '90s'\nallow_root = true\n[health]\nkeep_gang = '0s'").unwrap();
        assert_eq!(Config::parse(config.to_toml().as_bytes()), Ok(config.clone()));
        assert_eq!(Config::parse(b""), Ok(Config::default()));
        let keys: Vec<_> = Config::default().changes_to(&config).into_iter().map(|change| change.key).collect();
        assert_eq!(keys, ["health.keep_gang", "policy.allow_root", "policy.grace"]);
    }

    #[test]
    fn a_users_limits_override_everyones_and_read_back() {
        let text =
            "[limits]\npending_jobs = 5\nbytes = '1.5M'\n[users.Ada-B]\ncalls_per_second = 1\npending_jobs = 100000";
        let config = Config::parse(text.as_bytes()).unwrap();
        let of = |user, role| config.allowance(&crate::bench::caller(user, role));
        let usual = Allowance { calls_per_second: 200, open_calls: 10_000, pending_jobs: 5, bytes: 3 << 19 };
        assert_eq!(of("ada-b", crate::Role::User), Some(usual));
        assert_eq!(
            of("Ada-B", crate::Role::User),
            Some(Allowance { calls_per_second: 1, pending_jobs: 100_000, ..usual })
        );
        assert_eq!(of("Ada-B", crate::Role::Operator), None);
        assert_eq!(Config::parse(config.to_toml().as_bytes()), Ok(config));
    }

    #[test]
    fn partitions_and_rules_read_back() {
        let text = r#"[partitions."Z.1"]
            nodes = ["n[1-2]", "m1"]
            [partitions.a]
            default_time = "1h"
            [[rules]]
            when = { segment = [17, 18], nodes = "65-", partition = "a", account = ["nlp", ""] }
            action = "Reject"
            message = 'Say "16".'
            [[rules]]
            action = "warn"
            message = "Everyone.""#;
        let config = Config::parse(text.as_bytes()).unwrap();
        assert_eq!(config.partition(None).unwrap().nodes.as_deref(), Some("n[1-2],m1"));
        assert_eq!(Config::parse(config.to_toml().as_bytes()), Ok(config));
    }

    #[test]
    fn mistakes_are_named_with_their_line() {
        for (text, expected) in [
            ("[policy]\n\ngarce = '1s'", "line 3 (garce): unknown field"),
            ("[policy]\ngrace = 30", "line 2 (grace): invalid type: integer `30`, expected a quoted duration"),
            ("[policy]\nnode_timeout = '5ms'", "line 2 (node_timeout): 5ms is below the minimum"),
            ("[partitions.a]\nnodes = 'n[2-1]'", "line 2 (nodes): bad hostlist"),
            ("[[rules]]\nwhen = { segments = 1 }", "line 2 (when): unknown field `segments`"),
            ("[[rules]]\nwhen.nodes = ['9-1']", "line 2 (when.nodes): 9-1 is not a number"),
            ("[[rules]]\naction = 'deny'", "line 2 (action): the action is"),
            ("[[rules]]\nwhen.partition = 'x'\naction = 'warn'\nmessage = 'm'", "rule 1 is for the partition x"),
            ("[health]\ndrains_percent = 101", "line 2 (drains_percent): 101 is above the maximum of 100"),
            ("[limits]\nbytes = 1000", "line 2 (bytes): write a quoted size with its unit"),
            ("[users.ada]\ncalls_per_second = 0", "line 2 (calls_per_second): 0 is below the minimum"),
            ("[access]\ncertificate_lifetime = '1s'", "line 2 (certificate_lifetime): 1s is below the minimum"),
            ("[policy]\nhistory = '6M'", "line 2 (history): \"6M\" could mean minutes or months"),
            ("[policy]\nwindow = '1M'", "line 2 (window): \"1M\" could mean"),
            ("[access]\ntoken_lifetime = '3M'", "line 2 (token_lifetime): \"3M\" could mean"),
            ("[access]\ncertificate_lifetime = '3M'", "line 2 (certificate_lifetime): \"3M\" could mean"),
            ("[health]\nrepair_window = '1M'", "line 2 (repair_window): \"1M\" could mean"),
            ("[partitions.a]\ndefault_time = '1M'", "line 2 (default_time): \"1M\" could mean"),
            ("[[rules]]\nwhen.account = 'nlp/'", "line 2 (when.account): an account is a path"),
            ("[notify]\nwebhook = 'x'", "line 1 ([notify]): [notify] goes in each controller's controller.toml"),
            ("[polcy]", "line 1 ([polcy]): unknown field"),
        ] {
            let error = Config::parse(text.as_bytes()).unwrap_err().0;
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn a_list_may_be_typed_as_one_string() {
        let config = |members: &str, partitions: &str, accounts: &str| {
            let text = format!(
                "[partitions.p]\n[partitions.q]\n[budgets.a]\nmembers = {members}\nmanagers = {members}\n[[rules]]\n\
                 when = {{ partition = {partitions}, account = {accounts} }}\naction = 'warn'\nmessage = 'm'"
            );
            Config::parse(text.as_bytes()).unwrap()
        };
        let listed = config("['ada', 'bo']", "['p', 'q']", "['a', 'b', '']");
        assert_eq!(listed.members("a"), ["ada", "bo"]);
        assert_eq!(config("['ada,bo']", "['p,q']", "['a,b', '']"), listed);
        assert_eq!(config("'ada, bo'", "'p q'", "['a, b,', '']"), listed);
    }

    #[test]
    fn back_off_doubles_up_to_a_cap() {
        let seconds =
            [1, 2, 3, 7, u32::MAX].map(|strikes| Policy::default().backoff(strikes, &RestartRules::default()).0 / 1000);
        assert_eq!(seconds, [10, 20, 40, 600, 600]);
    }
}
