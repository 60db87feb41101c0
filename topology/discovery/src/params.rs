//! A provider's or an engine's parameters, and who chose each.
//!
//! Whatever reaches outside the process (a file, a program, a URL) must be read with the method for its kind. Those
//! refuse a value that a caller of the API chose, so no provider or engine needs a check of its own.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rackem_text::{Span, excerpt};
use reqwest::Url;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result};

/// `blockSizes`, `BlockSizes` and `block_sizes` are one key.
pub(crate) fn fold(key: &str) -> String {
    key.chars().filter(|c| !['_', '-'].contains(c)).flat_map(char::to_lowercase).collect()
}

#[derive(Debug, Clone)]
struct Param {
    /// As written.
    key: String,
    value: Value,
    was_read: Arc<AtomicBool>,
    /// It is a request's, and not the settings'.
    is_override: bool,
    /// Where the operator's relative paths start. `None` for a caller's value.
    folder: Option<PathBuf>,
}

#[derive(Debug, Clone, Default)]
pub struct Params {
    all: BTreeMap<String, Param>,
    /// The folder whose files callers may name as inputs.
    inputs: Option<PathBuf>,
}

impl Params {
    /// The operator's, with paths that start from `folder`.
    pub fn trusted(values: &Map<String, Value>, folder: &Path) -> Params {
        let mut params = Params::default().with_trusted(values, folder);
        params.all.values_mut().for_each(|param| param.is_override = false);
        params
    }

    /// With a caller's values on top. One that repeats the operator's stays the operator's.
    pub fn with_callers(mut self, values: &Map<String, Value>, inputs: Option<&Path>) -> Params {
        self.add(values, None);
        Params { inputs: inputs.map(Into::into), ..self }
    }

    /// With more of the operator's values on top.
    pub fn with_trusted(mut self, values: &Map<String, Value>, folder: &Path) -> Params {
        self.add(values, Some(folder));
        self
    }

    fn add(&mut self, values: &Map<String, Value>, folder: Option<&Path>) {
        for (key, value) in values.iter().filter(|(_, value)| !value.is_null()) {
            let is_override = self.all.get(&fold(key)).is_none_or(|known| known.value != *value);
            if is_override || folder.is_some() {
                let (key, value, folder) = (key.clone(), value.clone(), folder.map(Into::into));
                self.all.insert(fold(&key), Param { key, value, folder, was_read: Arc::default(), is_override });
            }
        }
    }

    /// Whether a request has changed any that has been read.
    pub(crate) fn are_overridden(&self) -> bool {
        self.all.values().any(|param| param.is_override && param.was_read.load(Ordering::Relaxed))
    }

    /// The keys that nothing has asked for.
    pub(crate) fn unread(&self) -> impl Iterator<Item = &str> {
        self.all.values().filter(|param| !param.was_read.load(Ordering::Relaxed)).map(|param| param.key.as_str())
    }

    /// A value, without counting it as read.
    pub(crate) fn peek(&self, key: &str) -> Option<&Value> {
        self.all.get(&fold(key)).map(|param| &param.value)
    }

    /// All of them, as JSON with one spelling.
    pub(crate) fn to_json(&self) -> Value {
        let mut json = Value::from_iter(self.all.values().map(|param| (param.key.clone(), param.value.clone())));
        json.sort_all_objects();
        if self.all.is_empty() { Value::Null } else { json }
    }

    /// A value that is only data.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let read = |param: &Param| {
            param.was_read.store(true, Ordering::Relaxed);
            // Templates and environment variables give numbers and flags as text.
            let unquoted = || serde_json::from_str(param.value.as_str()?).ok();
            T::deserialize(&param.value).or_else(|error| unquoted().ok_or(error))
        };
        let wrong = |error: serde_json::Error| Error::invalid(format!("{key}: {}", excerpt(&error.to_string(), 300)));
        self.all.get(&fold(key)).map(read).transpose().map_err(wrong)
    }

    /// Text that is only data. Empty is as good as missing.
    pub fn text(&self, key: &str) -> Result<Option<String>> {
        Ok(self.get::<String>(key)?.filter(|text| !text.is_empty()))
    }

    /// The values of a table inside a parameter, whose keys are as forgiving. All are only data.
    pub fn nested(values: &Map<String, Value>) -> Params {
        Params::default().with_callers(values, None)
    }

    /// A parameter that is such a table.
    pub fn table(&self, key: &str) -> Result<Params> {
        Ok(Params::nested(&self.get(key)?.unwrap_or_default()))
    }

    /// A duration such as `30s`.
    pub fn duration(&self, key: &str) -> Result<Option<std::time::Duration>> {
        Ok(self.get::<Span>(key)?.map(Into::into))
    }

    /// The value that `read` finds, or an error that names the key: `params.need("apiUrl", Params::url)`.
    pub fn need<T>(&self, key: &str, read: impl FnOnce(&Params, &str) -> Result<Option<T>>) -> Result<T> {
        read(self, key)?.ok_or_else(|| Error::invalid(format!("the parameter {key} is missing")))
    }

    /// A value that only the operator may choose, such as a namespace to write in or a switch that runs a program.
    pub fn guarded<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.folder(key)?;
        self.get(key)
    }

    fn folder(&self, key: &str) -> Result<Option<&Path>> {
        match self.all.get(&fold(key)) {
            // These choose nothing, and clients that serialise a whole struct send them.
            Some(Param { folder: None, value, .. }) if *value != "" && *value != false => {
                Err(Error::forbidden(format!("a request cannot choose {key}; only the service's settings can")))
            }
            param => Ok(param.and_then(|param| param.folder.as_deref())),
        }
    }

    /// A file to write, or one with secrets.
    pub fn path(&self, key: &str) -> Result<Option<PathBuf>> {
        Ok(self.folder(key)?.zip(self.text(key)?).map(|(folder, path)| folder.join(path)))
    }

    /// A model or a dump to read. Topograph looks these up by their last part, and so do we if the path leads nowhere.
    pub fn input(&self, key: &str) -> Result<Option<PathBuf>> {
        let Some(written) = self.text(key)? else { return Ok(None) };
        let last_part =
            |folder: &Path| Some(folder.join(Path::new(&written).file_name()?)).filter(|path| path.is_file());
        match (self.folder(key), &self.inputs) {
            (Ok(folder), _) => Ok(folder.map(|folder| match folder.join(&written) {
                whole if whole.exists() => whole,
                whole => last_part(folder).unwrap_or(whole),
            })),
            (Err(refusal), None) => Err(refusal),
            (Err(_), Some(inputs)) => last_part(inputs).map(Some).ok_or_else(|| {
                Error::invalid(format!("{key}: the service's inputs have no file {:?}", excerpt(&written, 80)))
            }),
        }
    }

    /// An `http` or `https` address.
    pub fn url(&self, key: &str) -> Result<Option<Url>> {
        self.folder(key)?;
        let parse = |text: String| {
            let url = Url::parse(text.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
            let plain = url.filter(|url| url.username().is_empty() && url.password().is_none());
            plain.ok_or_else(|| Error::invalid(format!("{key} must be an http or https URL with no password in it")))
        };
        self.text(key)?.map(parse).transpose()
    }

    /// A program and its arguments: a list, or one word. It never passes through a shell.
    pub fn program(&self, key: &str) -> Result<Option<Vec<String>>> {
        let Some(folder) = self.folder(key)? else { return Ok(None) };
        let mut words = match self.get::<String>(key) {
            Ok(word) => Vec::from_iter(word),
            Err(_) => self.get(key)?.unwrap_or_default(),
        };
        let program = words.first_mut().filter(|program| !program.is_empty());
        let program = program.ok_or_else(|| Error::invalid(format!("{key} names no program")))?;
        if program.contains('/') {
            *program = folder.join(&*program).display().to_string();
        }
        Ok(Some(words))
    }
}

/// Secrets by name. They cannot be printed or serialised.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Credentials(BTreeMap<String, String>);

impl Credentials {
    pub fn new(values: &Map<String, Value>) -> Credentials {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
        let given = values.iter().filter(|(_, value)| !value.is_null() && **value != "");
        Credentials(given.map(|(key, value)| (fold(key), text(value))).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(&fold(key)).map(String::as_str)
    }

    pub fn need(&self, key: &str) -> Result<&str> {
        self.get(key).ok_or_else(|| Error::invalid(format!("the credentials have no {key}")))
    }

    /// `text` less any secret that a service has echoed.
    pub fn scrub(&self, text: &str) -> String {
        let secrets = self.0.iter().filter(|(key, secret)| is_secret(key) && !secret.trim().is_empty());
        secrets.fold(text.to_owned(), |text, (_, secret)| text.replace(secret.trim(), "[hidden]"))
    }

    /// The parts that say whose they are, such as a user's name.
    pub(crate) fn account(&self) -> Vec<&str> {
        self.0.iter().filter(|(key, _)| !is_secret(key)).map(|(_, value)| value.as_str()).collect()
    }

    /// A YAML or JSON map.
    pub(crate) fn load(path: &Path) -> Result<Credentials> {
        let bytes = rackem_disk::read_limited(path, 1 << 20).map_err(Error::invalid)?;
        let text = rackem_text::decode(&bytes).map_err(|error| Error::invalid(error).within(path.display()))?;
        // The parser's own message would quote the line.
        let values: BTreeMap<String, Option<String>> = serde_saphyr::from_str(&text).map_err(|error| {
            let line = error.location().map(|place| format!(", line {}", place.line())).unwrap_or_default();
            Error::invalid(format!("{}{line}: credentials are a YAML map of names to text", path.display()))
        })?;
        Ok(Credentials::new(&values.into_iter().map(|(key, value)| (key, value.into())).collect()))
    }
}

fn is_secret(key: &str) -> bool {
    ["secret", "token", "pass", "privatekey"].iter().any(|part| key.contains(part))
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
