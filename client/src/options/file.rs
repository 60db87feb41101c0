//! Job files: TOML whose keys are the long options of `rackem submit`, and `command`.

use std::fmt;
use std::path::Path;

use serde::de::{self, DeserializeSeed, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use toml::Value;

use super::{Given, JobOption, find};
use crate::{Error, Submission};

const COMMAND: &str = "command";
const ENV: &str = "env";

/// What a job file says, checked, but not yet a [`Submission`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct JobFile {
    /// Empty if the file has none.
    pub command: Vec<String>,
    /// Its options.
    pub given: Given,
}

impl JobFile {
    /// A mistake is refused with its line.
    pub fn read(path: &Path) -> Result<JobFile, Error> {
        rackem_disk::read_settings(path, &[ENV]).map_err(|error| Error::Setup(format!("{error:#}")))
    }

    /// Each of these replaces the file's option of that name. Variables are replaced one by one.
    pub fn override_with(&mut self, given: Given) {
        for (name, values) in given {
            let own = self.given.entry(name).or_default();
            if name != ENV {
                own.clear();
            }
            own.extend(values);
        }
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

fn variable(name: &str, value: &Value) -> Result<String, String> {
    if name.contains('=') {
        return Err(format!("the name of the variable {name:?} has an ="));
    }
    if name == COMMAND || find(name).is_some() {
        return Err(format!(
            "{name} is an option, so move it above [env]; for a variable, write env = [\"{name}=...\"]"
        ));
    }
    Ok(format!("{name}={}", word(value).map_err(|cause| format!("{name}: {cause}"))?))
}

fn words(option: &JobOption<Submission>, value: &Value) -> Result<Vec<String>, String> {
    match value {
        Value::Table(variables) if option.name == ENV => {
            variables.iter().map(|(name, value)| variable(name, value)).collect()
        }
        // A shell would have done this.
        Value::String(path) if matches!(option.value_name, Some("DIR" | "PATTERN")) && path.starts_with('~') => {
            let rest = Path::new(path).strip_prefix("~").map_err(|_| "only your own home can be written with ~")?;
            let home = std::env::home_dir().ok_or("your home folder is not known")?;
            Ok(vec![home.join(rest).display().to_string()])
        }
        Value::Array(items) if option.is_list => items.iter().map(word).collect(),
        Value::Array(items) if option.value_name == Some("HOSTLIST") => {
            Ok(vec![items.iter().map(word).collect::<Result<Vec<_>, _>>()?.join(",")])
        }
        Value::Float(gigabits) if option.name == "bandwidth" => Ok(vec![gigabits.to_string()]),
        one => Ok(vec![word(one)?]),
    }
}

/// Reads one key's value into the file. The parser adds the line to an error that is made here.
struct Entry<'a>(&'a mut JobFile, String);

impl Entry<'_> {
    fn take(self, value: &Value) -> Result<(), String> {
        let Entry(file, key) = self;
        if key == COMMAND {
            let items =
                value.as_array().ok_or(r#"write a list, such as ["torchrun", "train.py"]; no shell splits it"#)?;
            // A number would lose its form: 1e-4 is not 0.0001 to every program.
            let items: Option<_> = items.iter().map(|item| item.as_str().map(String::from)).collect();
            file.command = items.ok_or("put every word of the command in quotes")?;
            return Ok(());
        }
        let option = find(&key).ok_or("a job has no such option; see `rackem submit --help`")?;
        let values = words(option, value)?;
        values.iter().try_for_each(|text| option.check(text))?;
        file.given.insert(option.name, values);
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Entry<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        self.take(&Value::deserialize(from)?).map_err(de::Error::custom)
    }
}

impl<'de> Visitor<'de> for JobFile {
    type Value = JobFile;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a job's options")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<JobFile, A::Error> {
        while let Some(key) = entries.next_key()? {
            entries.next_value_seed(Entry(&mut self, key))?;
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for JobFile {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<JobFile, D::Error> {
        from.deserialize_map(JobFile::default())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::api::RequeueOn;

    fn read(text: &str) -> Result<JobFile, String> {
        rackem_text::settings::parse(text.as_bytes(), &[ENV]).map_err(|error| error.0)
    }

    #[test]
    fn a_file_gives_what_the_methods_give_and_flags_override_it() {
        let text = "\u{feff}command = ['train', '--lr', '1e-4']\r\nNodes = 4\r\ntime = '8h'\r\nchdir = '/work'\r\n\
            requeue-on = ['stall', 'failure']\r\nexclude = ['a1', 'b[1-2]']\r\nhold = true\r\ncontainer_mounts = []\r\n\
            [env]\r\nMixed_Case = 1\r\nB = 'file'\r\n";
        let mut file = read(text).unwrap();
        file.override_with(Given::from([("requeue-on", vec!["timeout".into()]), ("env", vec!["B=flag".into()])]));
        let expected = Submission::new(["train", "--lr", "1e-4"]).nodes(4).tasks_per_node(1).held(true);
        let expected = expected.time_limit(Duration::from_secs(8 * 3_600)).requeue_on([RequeueOn::Timeout]);
        let expected = expected.exclude("a1,b[1-2]").env("Mixed_Case", "1").env("B", "file").env("B", "flag");
        assert_eq!(Submission::from_file(file).unwrap(), expected.working_dir("/work").unwrap());
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (text, expected) in [
            ("nodes = 2\nsegmnet = 2", "line 2 (segmnet): a job has no such option"),
            ("\nnodes = 0", "line 2 (nodes): \"0\" is not a whole number from 1"),
            ("nodes = [1, 2]", "line 1 (nodes): this takes one value"),
            ("hold = 'yes'", "line 1 (hold): \"yes\" is not true or false"),
            ("command = 'python train.py'", "line 1 (command): write a list"),
            ("command = ['sleep', 5]", "line 1 (command): put every word"),
            ("env = { PY = 3.10 }", "line 1 (env): PY: put a number that has a point"),
            ("[env]\nA = 1\nnodes = 2", "line 1 ([env]): nodes is an option, so move it above"),
            ("chdir = '~ada/x'", "line 1 (chdir): only your own home"),
            ("env = ['A']", "line 1 (env): write NAME=VALUE"),
            ("time = '8h'\nTIME = '1h'", "line 2 (TIME): this key is given twice"),
        ] {
            let error = read(text).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
