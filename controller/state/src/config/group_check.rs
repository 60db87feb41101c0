//! The `[group_checks.NAME]` tables: the operator's commands that test trays together.

use std::collections::BTreeMap;
use std::fmt;

use rackem_text::Span;
use serde::{Deserialize, Deserializer, Serialize, de};
use toml::Spanned;

use super::{Config, a_second_or_more, one_or_more, zero_or_a_second_or_more};
use crate::{Figure, Step, limits};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GroupCheck {
    #[serde(skip_deserializing)]
    pub name: String,
    #[serde(deserialize_with = "command")]
    pub run: Vec<String>,
    /// A test that takes longer has failed.
    #[serde(default = "default_timeout", deserialize_with = "timeout")]
    pub timeout: Span,
    #[serde(default, deserialize_with = "user")]
    pub user: Option<String>,
    #[serde(default = "default_tasks", deserialize_with = "tasks")]
    pub tasks_per_node: u32,
    /// A lower figure fails.
    #[serde(default, deserialize_with = "floor")]
    pub floor: Option<Figure>,
    /// So does one below this part of what like groups reach.
    #[serde(default = "default_share", deserialize_with = "share")]
    pub share_of_median: Figure,
    /// An idle tray or a spare is tested again after this long. Zero is never.
    #[serde(default = "default_interval", deserialize_with = "zero_or_a_second_or_more")]
    pub interval: Span,
}

fn default_timeout() -> Span {
    Span::minutes(4)
}

fn default_tasks() -> u32 {
    1
}

fn default_share() -> Figure {
    Figure::new(0.75).unwrap_or_default()
}

fn default_interval() -> Span {
    Span::days(1)
}

fn command<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let value = toml::Value::deserialize(from)?;
    if value.as_str().is_some_and(|text| text.contains(char::is_whitespace)) {
        return Err(de::Error::custom(r#"no shell splits this, so write a list, as in run = ["/bin/echo", "hi"]"#));
    }
    let words: Vec<String> = one_or_more(value).map_err(|error| <D::Error as de::Error>::custom(error.message()))?;
    if words[0].is_empty() || words.iter().any(|word| word.contains('\0')) {
        return Err(de::Error::custom("write a program and its arguments, with no NUL byte"));
    }
    if words.iter().map(|word| word.len() + 1).sum::<usize>() > limits::GROUP_CHECK_BYTES {
        return Err(de::Error::custom(format!("the command can have at most {} bytes", limits::GROUP_CHECK_BYTES)));
    }
    Ok(words)
}

fn timeout<'de, D: Deserializer<'de>>(from: D) -> Result<Span, D::Error> {
    match a_second_or_more(from)? {
        span if span > limits::MAX_TEST_TIME => {
            Err(de::Error::custom(format!("{span} is above the maximum of {}", limits::MAX_TEST_TIME)))
        }
        span => Ok(span),
    }
}

fn is_plain(name: &str, others: &str) -> bool {
    (1..=64).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}

fn user<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    let name = String::deserialize(from)?;
    if is_plain(&name, "._-@$") { Ok(Some(name)) } else { Err(de::Error::custom("this is not a Unix user's name")) }
}

fn tasks<'de, D: Deserializer<'de>>(from: D) -> Result<u32, D::Error> {
    match u32::deserialize(from)? {
        count @ 1..=limits::TASKS_PER_NODE => Ok(count),
        _ => Err(de::Error::custom(format!("write a number from 1 to {}", limits::TASKS_PER_NODE))),
    }
}

fn floor<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Figure>, D::Error> {
    let floor = Figure::new(f64::deserialize(from)?).filter(|floor| floor.value() >= 0.0);
    floor.map(Some).ok_or_else(|| de::Error::custom("write a finite number, 0 or more"))
}

fn share<'de, D: Deserializer<'de>>(from: D) -> Result<Figure, D::Error> {
    let share = Figure::new(f64::deserialize(from)?).filter(|share| (0.0..1.0).contains(&share.value()));
    share.ok_or_else(|| de::Error::custom("write a fraction from 0 to below 1, such as 0.75"))
}

/// Only a table will do. Serde would take the list of a `run` directly under `[group_checks]` for a check's fields.
struct Table(GroupCheck);

impl<'de> Deserialize<'de> for Table {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Table, D::Error> {
        from.deserialize_map(TableVisitor)
    }
}

struct TableVisitor;

impl<'de> de::Visitor<'de> for TableVisitor {
    type Value = Table;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table: the check's name is missing, so write [group_checks.NAME] above its keys")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, keys: A) -> Result<Table, A::Error> {
        GroupCheck::deserialize(de::value::MapAccessDeserializer::new(keys)).map(Table)
    }
}

/// In the order of their names, which is the order in which they run.
pub(super) fn read<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<GroupCheck>, D::Error> {
    let tables = BTreeMap::<Spanned<String>, Table>::deserialize(from)?;
    let checks =
        Vec::from_iter(tables.into_iter().map(|(name, table)| GroupCheck { name: name.into_inner(), ..table.0 }));
    if checks.len() > limits::GROUP_CHECKS {
        return Err(de::Error::custom(format!("there can be at most {} group checks", limits::GROUP_CHECKS)));
    }
    match checks.iter().find(|check| !is_plain(&check.name, "._-")) {
        Some(GroupCheck { name, .. }) => Err(de::Error::custom(format!(
            "{name:?} is not a group check's name: use 1 to 64 letters, digits and any of ._-"
        ))),
        None => Ok(checks),
    }
}

impl GroupCheck {
    /// If it names none.
    pub const USER: &str = "nobody";

    pub(crate) fn step(&self) -> Step {
        Step {
            command: self.run.clone(),
            working_dir: "/".into(),
            environment: crate::Digest::of(b""),
            output: None,
            separate_stderr: false,
            tasks_per_node: self.tasks_per_node,
            kind: None,
            error: None,
            open_mode: None,
            container: None,
        }
    }
}

impl Config {
    pub fn group_check(&self, name: &str) -> Option<&GroupCheck> {
        self.group_checks.iter().find(|check| check.name == name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn group_checks_read_back() {
        let text = "[group_checks.Ring-2]\nrun = '/bin/ring'\nfloor = 700\nuser = 'tester'\n\
                    [group_checks.b]\nrun = ['sh', '-c', 'true']\nshare_of_median = 0.9\ninterval = '0s'";
        let config = Config::parse(text.as_bytes()).unwrap();
        assert_eq!(config.group_check("Ring-2").unwrap().floor, Figure::new(700.0));
        assert_eq!(Config::parse(config.to_toml().as_bytes()), Ok(config));
    }

    #[test]
    fn a_figure_may_be_in_quotes_and_a_listed_program_may_have_a_space() {
        let config = Config::parse(b"[group_checks.a]\nrun = ['/my tools/ring']\nfloor = '600'").unwrap();
        assert_eq!(config.group_check("a").unwrap().floor, Figure::new(600.0));
        assert_eq!(Config::parse(config.to_toml().as_bytes()), Ok(config));
    }

    #[test]
    fn a_check_needs_a_name() {
        for keys in ["run = ['/bin/true']", "run = '/bin/true'", "floor = 1"] {
            let error = Config::parse(format!("[group_checks]\n{keys}").as_bytes()).unwrap_err().0;
            assert!(error.contains("the check's name is missing"), "{error}");
        }
    }

    #[test]
    fn mistakes_in_a_group_check_are_named() {
        for (keys, expected) in [
            ("timeout = '1m'", "missing field `run`"),
            ("run = []", "line 2 (run): the list is empty"),
            ("run = 'a'\ntimeout = '2d'", "line 3 (timeout): 2d is above the maximum"),
            ("run = 'a'\nshare_of_median = 80", "line 3 (share_of_median): write a fraction"),
            ("run = 'a'\nfloor = nan", "line 3 (floor): write a finite number"),
            ("run = 'a'\nfloor = -1", "line 3 (floor): write a finite number, 0 or more"),
            ("run = '/bin/echo hi'", "line 2 (run): no shell splits this"),
            ("run = 'a'\nuser = ''", "line 3 (user): this is not"),
        ] {
            let error = Config::parse(format!("[group_checks.a]\n{keys}").as_bytes()).unwrap_err().0;
            assert!(error.contains(expected), "{error}");
        }
    }
}
