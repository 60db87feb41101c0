//! The `[access]`, `[limits]` and `[users]` tables: how long credentials last, and what one user may take.

use std::collections::BTreeMap;

use rackem_text::Span;
use rackem_text::quantity::parse_size;
use serde::{Deserialize, Deserializer, Serialize, de};

use super::{Config, a_second_or_more};
use crate::{Caller, limits};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Access {
    /// The default of `token create --ttl`.
    #[serde(deserialize_with = "a_second_or_more")]
    pub token_lifetime: Span,
    /// Of the tokens that `rackem login` gets.
    #[serde(deserialize_with = "a_second_or_more")]
    pub login_lifetime: Span,
    #[serde(deserialize_with = "certificate_lifetime")]
    pub certificate_lifetime: Span,
}

impl Default for Access {
    fn default() -> Access {
        Access { token_lifetime: Span::days(90), login_lifetime: Span::days(30), certificate_lifetime: Span::days(90) }
    }
}

fn certificate_lifetime<'de, D: Deserializer<'de>>(from: D) -> Result<Span, D::Error> {
    match (Span::unambiguous(from)?, limits::MIN_CERTIFICATE_LIFETIME) {
        (span, least) if span < least => Err(de::Error::custom(format!("{span} is below the minimum of {least}"))),
        (span, _) => Ok(span),
    }
}

/// As written. What is `None` is as in the table above it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    #[serde(deserialize_with = "positive")]
    pub calls_per_second: Option<u32>,
    #[serde(deserialize_with = "positive")]
    pub open_calls: Option<u32>,
    pub pending_jobs: Option<u32>,
    #[serde(deserialize_with = "size")]
    pub bytes: Option<u64>,
    /// The most that the user's jobs hold at once. It holds for operators too.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub gpus: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct UserLimits {
    pub user: String,
    pub limits: Limits,
}

/// The limits that hold for one user.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Allowance {
    pub calls_per_second: u32,
    /// Calls in progress, streams included.
    pub open_calls: u32,
    pub pending_jobs: u32,
    /// See [`crate::Holding::bytes`].
    pub bytes: u64,
}

const DEFAULT: Allowance =
    Allowance { calls_per_second: 200, open_calls: 10_000, pending_jobs: 100_000, bytes: 1 << 30 };

fn positive<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u32>, D::Error> {
    match u32::deserialize(from)? {
        0 => Err(de::Error::custom("0 is below the minimum of 1")),
        number => Ok(Some(number)),
    }
}

fn size<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    // Elsewhere a bare number is MiB, which under this key's name would mislead.
    match toml::Value::deserialize(from)? {
        toml::Value::String(text) if text.contains(char::is_alphabetic) => {
            parse_size(&text).map(Some).map_err(de::Error::custom)
        }
        _ => Err(de::Error::custom("write a quoted size with its unit, such as \"512M\"")),
    }
}

/// Leaves out what is at its default, so that applying what `config show` prints changes nothing.
pub(super) fn read_limits<'de, D: Deserializer<'de>>(from: D) -> Result<Limits, D::Error> {
    let written = Limits::deserialize(from)?;
    Ok(Limits {
        calls_per_second: written.calls_per_second.filter(|own| *own != DEFAULT.calls_per_second),
        open_calls: written.open_calls.filter(|own| *own != DEFAULT.open_calls),
        pending_jobs: written.pending_jobs.filter(|own| *own != DEFAULT.pending_jobs),
        bytes: written.bytes.filter(|own| *own != DEFAULT.bytes),
        gpus: written.gpus,
    })
}

pub(super) fn read_users<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<UserLimits>, D::Error> {
    let tables = BTreeMap::<String, Limits>::deserialize(from)?;
    tables.keys().try_for_each(|user| {
        Caller::check_user(user).map_err(|rule| de::Error::custom(format!("{user:.64?}: {rule}")))
    })?;
    Ok(tables.into_iter().map(|(user, limits)| UserLimits { user, limits }).collect())
}

impl Limits {
    fn over(&self, rest: Allowance) -> Allowance {
        Allowance {
            calls_per_second: self.calls_per_second.unwrap_or(rest.calls_per_second),
            open_calls: self.open_calls.unwrap_or(rest.open_calls),
            pending_jobs: self.pending_jobs.unwrap_or(rest.pending_jobs),
            bytes: self.bytes.unwrap_or(rest.bytes),
        }
    }

    pub(super) fn with_defaults(&self) -> Limits {
        let Allowance { calls_per_second, open_calls, pending_jobs, bytes } = self.over(DEFAULT);
        Limits {
            calls_per_second: Some(calls_per_second),
            open_calls: Some(open_calls),
            pending_jobs: Some(pending_jobs),
            bytes: Some(bytes),
            gpus: self.gpus,
        }
    }
}

impl Config {
    /// `None` for an operator, who must be able to act whatever has been set.
    pub fn allowance(&self, caller: &Caller) -> Option<Allowance> {
        let own = self.users.binary_search_by(|one| one.user.cmp(&caller.user)).map(|place| self.users[place].limits);
        (!caller.is_operator()).then(|| own.unwrap_or_default().over(self.limits.over(DEFAULT)))
    }
}
