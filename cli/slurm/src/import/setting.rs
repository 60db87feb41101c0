//! One `Key=Value` of Slurm's with its place, and the list of those that are not carried over as they were.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::rc::Rc;

use rackem_text::excerpt;

pub const NO_COUNTERPART: &str = "rackem has no such setting";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub file: Rc<str>,
    pub line: usize,
}

impl Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

#[derive(Debug, Clone)]
pub struct Setting {
    pub place: Place,
    /// As written.
    pub key: String,
    pub value: Rc<str>,
}

impl Setting {
    /// The key in lower case.
    pub fn name(&self) -> String {
        self.key.to_ascii_lowercase()
    }

    /// Whether the value is one of these, in any letter case.
    pub fn is(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.value.eq_ignore_ascii_case(word))
    }

    pub fn is_unlimited(&self) -> bool {
        self.is(&["unlimited", "infinite", "-1"])
    }

    pub fn flag(&self) -> anyhow::Result<bool> {
        if self.is(&["yes", "true", "up", "1"]) {
            Ok(true)
        } else if self.is(&["no", "false", "down", "0"]) {
            Ok(false)
        } else {
            Err(self.error(format!("{:?} is not YES or NO", excerpt(&self.value, 40))))
        }
    }

    pub fn items(&self) -> impl Iterator<Item = &str> {
        self.value.split(',').map(str::trim).filter(|item| !item.is_empty())
    }

    pub fn error(&self, cause: impl Display) -> anyhow::Error {
        anyhow::anyhow!("{}: {}: {cause}", self.place, excerpt(&self.key, 80))
    }

    /// `None` is no limit. As in Slurm, `2k` is 2,048.
    pub fn limit(&self) -> anyhow::Result<Option<u32>> {
        if self.is_unlimited() {
            return Ok(None);
        }
        let fault = || self.error(format!("{:?} is not a whole number", excerpt(&self.value, 40)));
        let (digits, unit) = self.value.strip_suffix(['k', 'K']).map_or((&*self.value, 1), |digits| (digits, 1_024));
        let count = digits.parse::<u32>().ok().and_then(|count| count.checked_mul(unit));
        count.map(Some).ok_or_else(fault)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    LeftOut,
    /// It is carried over, with something that the operator should know.
    Noted,
}

/// By place and reason. It names keys without their values, since some of those are passwords.
#[derive(Default)]
pub struct LeftOut(BTreeMap<(Place, Fate, &'static str), BTreeSet<String>>);

impl LeftOut {
    pub fn setting(&mut self, setting: &Setting, reason: &'static str) {
        self.add(&setting.place, Fate::LeftOut, &setting.key, reason);
    }

    /// One item of a setting's list.
    pub fn item(&mut self, setting: &Setting, item: &str, reason: &'static str) {
        self.add(&setting.place, Fate::LeftOut, &format!("{}={item}", setting.key), reason);
    }

    pub fn note(&mut self, setting: &Setting, caveat: &'static str) {
        self.add(&setting.place, Fate::Noted, &setting.key, caveat);
    }

    pub fn note_item(&mut self, setting: &Setting, item: &str, caveat: &'static str) {
        self.add(&setting.place, Fate::Noted, &format!("{}={item}", setting.key), caveat);
    }

    pub fn add(&mut self, place: &Place, fate: Fate, what: &str, reason: &'static str) {
        self.0.entry((place.clone(), fate, reason)).or_default().insert(excerpt(what, 80));
    }

    /// Each place, with what is left out or noted there and why.
    pub fn entries(&self) -> impl Iterator<Item = (&Place, Fate, Vec<&str>, &'static str)> {
        self.0
            .iter()
            .map(|((place, fate, reason), what)| (place, *fate, what.iter().map(String::as_str).collect(), *reason))
    }
}

pub fn table<const N: usize>(entries: [(&str, toml::Value); N]) -> toml::Table {
    entries.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

pub fn list<'a>(names: impl IntoIterator<Item = &'a String>) -> toml::Value {
    toml::Value::Array(names.into_iter().cloned().map(toml::Value::String).collect())
}

pub fn number(value: u32) -> toml::Value {
    toml::Value::Integer(value.into())
}
