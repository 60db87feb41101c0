//! Rules that warn about or reject submissions, on the controller and so for every client.

use serde::{Deserialize, Deserializer, Serialize, de};

use super::{TimeRange, names_in, one_or_more};
use crate::spec::{check_account, is_within_account};
use crate::{JobSpec, Shape, limits};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// Without it, the rule is for every job.
    #[serde(default)]
    pub when: Condition,
    #[serde(deserialize_with = "action")]
    pub action: RuleAction,
    #[serde(deserialize_with = "message")]
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum RuleAction {
    Warn,
    Reject,
}

/// A job must match every list that is given, by any of its values.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Condition {
    /// 0 is a job with no segment.
    #[serde(deserialize_with = "one_or_more")]
    pub segment: Vec<Range>,
    #[serde(deserialize_with = "one_or_more")]
    pub nodes: Vec<Range>,
    #[serde(deserialize_with = "names")]
    pub partition: Vec<String>,
    /// An account stands for those below it too, and `""` is a job with none.
    #[serde(deserialize_with = "accounts")]
    pub account: Vec<String>,
    #[serde(deserialize_with = "super::caps::user_names", skip_serializing_if = "crate::is_default")]
    pub user: Vec<String>,
    /// The time limit, once the partition's default has been applied.
    #[serde(deserialize_with = "one_or_more", skip_serializing_if = "crate::is_default")]
    pub time: Vec<TimeRange>,
}

/// Written `16`, `"17-18"` or `"65-"`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Range {
    pub low: u32,
    pub high: u32,
}

impl Condition {
    pub fn matches(&self, spec: &JobSpec, user: &str) -> bool {
        fn any<T>(values: &[T], test: impl Fn(&T) -> bool) -> bool {
            values.is_empty() || values.iter().any(test)
        }
        let (account, shape) = (spec.account.as_deref(), spec.shape.ranked());
        let suits = |(_, role): (_, &Shape)| {
            any(&self.segment, |range| (range.low..=range.high).contains(&role.segment.unwrap_or(0)))
                && any(&self.partition, |name| role.partition.as_ref() == Some(name))
        };
        let largest: u32 = shape.placed_roles().map(|(_, role)| role.largest()).sum();
        shape.placed_roles().any(suits)
            && any(&self.user, |listed| listed == user)
            && any(&self.time, |range| range.contains(spec.time_limit))
            && any(&self.nodes, |range| range.low <= largest && shape.nodes <= range.high)
            && any(&self.account, |tree| account.map_or(tree.is_empty(), |account| is_within_account(account, tree)))
    }
}

/// An entry with no name in it stays as it is, since an empty list would match every job.
fn names<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let split = |entry: String| match Vec::from_iter(names_in(&entry)) {
        names if names.is_empty() => vec![entry],
        names => names,
    };
    Ok(one_or_more::<String, D>(from)?.into_iter().flat_map(split).collect())
}

fn accounts<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let accounts = names(from)?;
    for account in accounts.iter().filter(|account| !account.is_empty()) {
        check_account(account).map_err(de::Error::custom)?;
    }
    Ok(accounts)
}

fn action<'de, D: Deserializer<'de>>(from: D) -> Result<RuleAction, D::Error> {
    match String::deserialize(from)?.trim().to_lowercase().as_str() {
        "warn" => Ok(RuleAction::Warn),
        "reject" => Ok(RuleAction::Reject),
        other => Err(de::Error::custom(format!("the action is \"warn\" or \"reject\", not {other:?}"))),
    }
}

fn message<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    let text = String::deserialize(from)?.split_whitespace().collect::<Vec<_>>().join(" ");
    let fits = (1..=limits::TEXT_BYTES).contains(&text.len());
    fits.then_some(text).ok_or_else(|| de::Error::custom(format!("a message has 1 to {} bytes", limits::TEXT_BYTES)))
}

impl<'de> Deserialize<'de> for Range {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Range, D::Error> {
        let text = match toml::Value::deserialize(from)? {
            toml::Value::String(text) => text,
            other => other.to_string(),
        };
        let (low, high) = text.split_once('-').unwrap_or((&text, &text));
        let high = if high.trim().is_empty() { Ok(u32::MAX) } else { high.trim().parse() };
        let range = low.trim().parse().ok().zip(high.ok()).filter(|(low, high)| low <= high);
        let expected =
            || de::Error::custom(format!("{text} is not a number such as 16, or a range such as \"17-18\" or \"65-\""));
        range.map(|(low, high)| Range { low, high }).ok_or_else(expected)
    }
}
