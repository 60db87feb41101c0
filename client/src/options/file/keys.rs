//! One key of a job file, and its value as the words of a command line.

use std::path::Path;

use serde::Deserialize;
use toml::de::{DeTable, DeValue, ValueDeserializer};
use toml::{Spanned, Value};

use crate::Submission;
use crate::options::{JobOption, find};

pub const COMMAND: &str = "command";
pub const ENV: &str = "env";
pub const ROLES: &str = "roles";
pub const SAME_BLOCK: &str = "same_block";
pub const SIDECAR: &str = "sidecar";

pub struct Mistake {
    /// In the file's text.
    pub offset: usize,
    pub cause: String,
}

#[derive(Clone, Copy)]
pub struct Key<'a> {
    pub name: &'a str,
    pub offset: usize,
    pub value: &'a Spanned<DeValue<'a>>,
}

impl<'a> Key<'a> {
    /// In the file's order.
    pub fn all_in(table: &'a DeTable<'a>) -> Vec<Key<'a>> {
        let keys = table.iter().map(|(key, value)| Key { name: key.get_ref(), offset: key.span().start, value });
        let mut keys = Vec::from_iter(keys);
        keys.sort_by_key(|key| key.offset);
        keys
    }

    /// `None` unless its value is a table.
    pub fn inner(self) -> Option<Vec<Key<'a>>> {
        self.value.get_ref().as_table().map(Key::all_in)
    }

    pub fn mistake(self, cause: impl Into<String>) -> Mistake {
        Mistake { offset: self.offset, cause: cause.into() }
    }

    fn plain(self) -> Result<Value, Mistake> {
        Value::deserialize(ValueDeserializer::from(self.value.clone())).map_err(|error| self.mistake(error.message()))
    }

    pub fn word(self) -> Result<String, Mistake> {
        word(&self.plain()?).map_err(|cause| self.mistake(cause))
    }

    pub fn command(self) -> Result<Vec<String>, Mistake> {
        let Value::Array(items) = self.plain()? else {
            return Err(self.mistake(r#"write a list, such as ["torchrun", "train.py"]; no shell splits it"#));
        };
        // A number would lose its form: 1e-4 is not 0.0001 to every program.
        let items: Option<_> = items.iter().map(|item| item.as_str().map(String::from)).collect();
        items.ok_or_else(|| self.mistake("put every word of the command in quotes"))
    }

    /// Each has been checked.
    pub fn values(self, option: &JobOption<Submission>) -> Result<Vec<String>, Mistake> {
        let values = match self.inner().filter(|_| option.name == ENV) {
            Some(variables) => variables.into_iter().map(Key::variable).collect::<Result<_, _>>()?,
            None => words(option, &self.plain()?).map_err(|cause| self.mistake(cause))?,
        };
        values.iter().try_for_each(|text| option.check(text)).map_err(|cause| self.mistake(cause))?;
        Ok(values)
    }

    fn variable(self) -> Result<String, Mistake> {
        let name = self.name;
        if name.contains('=') {
            return Err(self.mistake(format!("the name of the variable {name:?} has an =")));
        }
        if [COMMAND, SAME_BLOCK, SIDECAR].contains(&name) || find(name).is_some() {
            return Err(self.mistake(format!(
                "{name} is an option, so move it above the table of variables; for a variable, write env = [\"{name}=...\"]"
            )));
        }
        let value = self.word().map_err(|Mistake { cause, .. }| self.mistake(format!("{name}: {cause}")))?;
        Ok(format!("{name}={value}"))
    }
}

/// As it would be written after the option on a command line.
fn word(value: &Value) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        // It has lost its form already: 3.10 is not 3.1 to every program.
        Value::Float(_) => Err("put a number that has a point or an exponent in quotes".into()),
        Value::Array(_) | Value::Table(_) => Err("this takes one value".into()),
        plain => Ok(plain.to_string()),
    }
}

fn words(option: &JobOption<Submission>, value: &Value) -> Result<Vec<String>, String> {
    match value {
        // A shell would have done this.
        Value::String(path) if matches!(option.value_name, Some("DIR" | "PATTERN")) && path.starts_with('~') => {
            let rest = Path::new(path).strip_prefix("~").map_err(|_| "only your own home can be written with ~")?;
            let home = std::env::home_dir().ok_or("your home folder is not known")?;
            Ok(vec![home.join(rest).display().to_string()])
        }
        Value::Array(items) if option.is_list => items.iter().map(word).collect(),
        Value::Array(items) if matches!(option.value_name, Some("HOSTLIST" | "STATUSES")) => {
            Ok(vec![items.iter().map(word).collect::<Result<Vec<_>, _>>()?.join(",")])
        }
        Value::Array(_) if option.name == "nodes" => {
            Err(r#"this takes one value; write a range as nodes = "2-4""#.into())
        }
        Value::Float(gigabits) if option.name == "bandwidth" => Ok(vec![gigabits.to_string()]),
        one => Ok(vec![word(one)?]),
    }
}
