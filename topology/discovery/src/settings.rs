//! `discovery.toml`: what the operator has chosen, which is also all that callers of the API may use.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rackem_text::{Span, excerpt};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{Error, Result, engines, providers};

/// The provider of our daemons' reports, and the engine of our scheduler's blocks.
pub const OWN: &str = "rackem";

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub(crate) provider: Option<String>,
    /// A second provider, whose NVLink domains replace the first's.
    pub(crate) domains: Option<String>,
    /// The engines of every regeneration. The first is also a request's default.
    pub(crate) publish: Option<Vec<String>>,
    pub(crate) nodes: Option<NodeSource>,
    /// Node names by instance id.
    pub(crate) instances: BTreeMap<String, String>,
    pub(crate) interval: Span,
    pub(crate) watch: bool,
    /// The quiet that a regeneration waits for, and the longest that it waits.
    pub(crate) delay: Span,
    pub(crate) max_delay: Span,
    pub(crate) retry_delay: Span,
    pub(crate) max_shrink_percent: u8,
    /// A folder of models and dumps that requests may name.
    pub(crate) inputs: Option<PathBuf>,
    pub(crate) providers: BTreeMap<String, Map<String, Value>>,
    pub(crate) engines: BTreeMap<String, Map<String, Value>>,
    /// Where relative paths start.
    #[serde(skip)]
    pub(crate) folder: PathBuf,
}

/// Who says which nodes there are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeSource {
    Provider,
    Kubernetes,
    Slurm,
    Rackem,
}

impl NodeSource {
    /// The engine that can ask it.
    pub fn engine(self) -> Option<&'static str> {
        match self {
            NodeSource::Provider => None,
            NodeSource::Kubernetes => Some("k8s"),
            NodeSource::Slurm => Some("slurm"),
            NodeSource::Rackem => Some(OWN),
        }
    }
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            provider: None,
            domains: None,
            publish: None,
            nodes: None,
            instances: BTreeMap::new(),
            interval: Span::minutes(5),
            watch: true,
            delay: Span::secs(1),
            max_delay: Span::secs(10),
            retry_delay: Span::secs(2),
            max_shrink_percent: 25,
            inputs: None,
            providers: BTreeMap::new(),
            engines: BTreeMap::new(),
            folder: PathBuf::new(),
        }
    }
}

/// The entry of `all` with this name, or an error that lists the names.
pub(crate) fn find<T>(kind: &str, name: &str, all: impl Iterator<Item = (&'static str, T)>) -> Result<T> {
    let mut all = BTreeMap::from_iter(all);
    all.remove(name).ok_or_else(|| {
        let known = Vec::from_iter([OWN].into_iter().chain(all.into_keys())).join(", ");
        Error::invalid(format!("there is no {kind} {:?}; there are {known}", excerpt(name, 80)))
    })
}

impl Settings {
    pub const FILE: &str = "discovery.toml";

    /// From `file`, else from [`Settings::FILE`] in `folder` if that is there, else the defaults.
    pub fn load(file: Option<&Path>, folder: Option<&Path>) -> Result<Settings> {
        let beside = folder.map(|folder| folder.join(Settings::FILE)).filter(|file| file.exists());
        let Some(file) = file.or(beside.as_deref()) else { return Ok(Settings::default()) };
        let settings: Settings =
            rackem_disk::read_settings(file, &["instances", "providers.*", "engines.*"]).map_err(Error::invalid)?;
        let folder = std::path::absolute(file).map_err(Error::invalid)?.with_file_name("");
        settings.checked(folder).map_err(|error| error.within(file.display()))
    }

    fn checked(mut self, folder: PathBuf) -> Result<Settings> {
        let fold = |name: &str| name.trim().to_lowercase();
        let chosen = self.provider.iter_mut().chain(&mut self.domains).chain(self.publish.iter_mut().flatten());
        chosen.for_each(|name| *name = fold(name));
        for tables in [&mut self.providers, &mut self.engines] {
            *tables = std::mem::take(tables).into_iter().map(|(name, params)| (fold(&name), params)).collect();
        }
        for name in self.provider_names().filter(|name| *name != OWN) {
            find("provider", name, providers::all())?;
        }
        for name in self.engine_names().filter(|name| *name != OWN) {
            find("engine", name, engines::all())?;
        }
        let wrong = [
            (self.interval < Span::secs(1), "interval must be at least 1s"),
            (self.max_delay < self.delay, "max_delay cannot be less than delay"),
            (self.retry_delay == Span::ZERO, "retry_delay must be above 0"),
            (self.max_shrink_percent > 100, "max_shrink_percent can be at most 100"),
        ];
        if let Some((_, cause)) = wrong.into_iter().find(|(is_wrong, _)| *is_wrong) {
            return Err(Error::invalid(cause));
        }
        self.inputs = self.inputs.map(|inputs| folder.join(inputs));
        Ok(Settings { folder, ..self })
    }

    /// Those that the operator has named anywhere.
    pub(crate) fn provider_names(&self) -> impl Iterator<Item = &str> {
        self.provider.iter().chain(&self.domains).chain(self.providers.keys()).map(String::as_str)
    }

    pub(crate) fn engine_names(&self) -> impl Iterator<Item = &str> {
        self.publish.iter().flatten().chain(self.engines.keys()).map(String::as_str)
    }
}
