//! Partitions: named sets of nodes, each placed by one topology.

use std::collections::BTreeMap;

use rackem_text::Span;
use rackem_topology::hostlist;
use serde::{Deserialize, Deserializer, Serialize, de};
use toml::Spanned;

use crate::limits;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Partition {
    #[serde(skip_deserializing)]
    pub name: String,
    /// A hostlist; every node if absent.
    #[serde(deserialize_with = "checked_hostlist")]
    pub nodes: Option<String>,
    /// The default topology if absent.
    pub topology: Option<String>,
    /// True of exactly one.
    pub default: bool,
    /// The time limit of a job that gives none.
    #[serde(deserialize_with = "default_time")]
    pub default_time: Option<Span>,
    /// A Slurm job with no GPU flag gets whole nodes, however little it asks for.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub whole_nodes: bool,
    /// The longest time limit, and that of a job that gives none if there is no `default_time`.
    #[serde(deserialize_with = "super::caps::longest", skip_serializing_if = "crate::is_default")]
    pub max_time: Option<Span>,
    /// If there are any, a job must charge one of them, or an account below one.
    #[serde(deserialize_with = "super::caps::account_names", skip_serializing_if = "crate::is_default")]
    pub accounts: Vec<String>,
    /// If there are any, a job must belong to one of them. `@nlp` is the Unix group nlp.
    #[serde(deserialize_with = "super::budget::members", skip_serializing_if = "crate::is_default")]
    pub users: Vec<String>,
    /// It takes no new job and starts none. Those that run go on.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub closed: bool,
}

fn default_time<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Span>, D::Error> {
    Span::unambiguous(from).map(Some)
}

fn checked_hostlist<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    let text = super::one_or_more::<String, D>(from)?.join(",");
    match hostlist::nodes(&text).map_err(de::Error::custom)?.is_empty() {
        true => Err(de::Error::custom("the hostlist names no node")),
        false => Ok(Some(text)),
    }
}

/// In the file's order. Unless one says that it is the default, the first is.
pub(super) fn read<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Partition>, D::Error> {
    let mut tables: Vec<_> = BTreeMap::<Spanned<String>, Partition>::deserialize(from)?.into_iter().collect();
    tables.sort_by_key(|(name, _)| name.span().start);
    let mut partitions: Vec<_> =
        tables.into_iter().map(|(name, table)| Partition { name: name.into_inner(), ..table }).collect();
    if partitions.len() > limits::PARTITIONS {
        return Err(de::Error::custom(format!("there can be at most {} partitions", limits::PARTITIONS)));
    }
    let is_plain = |name: &str| {
        (1..=64).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    if let Some(Partition { name, .. }) = partitions.iter().find(|partition| !is_plain(&partition.name)) {
        return Err(de::Error::custom(format!(
            "{name:?} is not a partition's name: use 1 to 64 letters, digits and any of ._-"
        )));
    }
    let defaults: Vec<_> =
        partitions.iter().filter(|partition| partition.default).map(|partition| partition.name.as_str()).collect();
    if defaults.len() > 1 {
        return Err(de::Error::custom(format!(
            "only one partition can be the default, not {}",
            defaults.join(" and ")
        )));
    }
    if defaults.is_empty()
        && let Some(first) = partitions.first_mut()
    {
        first.default = true;
    }
    Ok(partitions)
}
