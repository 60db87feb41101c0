//! Joins a request to the settings: which providers and engines it uses, whether its sender may, and what they find.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use http::StatusCode;
use serde_json::{Map, Value, json};

use crate::engines::blocks::OwnBlocks;
use crate::engines::{self, Engine};
use crate::identity::{Directory, join};
use crate::providers::daemons::Daemons;
use crate::providers::{self, Provider};
use crate::request::Choice;
use crate::settings::{NodeSource, OWN, find};
use crate::{Cluster, Credentials, Error, Instance, Member, Model, Nudge, Params, Request, Result, Settings};

/// The source that the settings describe.
pub const DEFAULT_SOURCE: &str = "default";
/// With no parameters of the operator's, these only answer with text. So anyone may use them.
const HARMLESS_ENGINES: [&str; 5] = [OWN, "slurm", "graph", "kwok", "model"];

/// What every job of one service shares.
pub struct Site {
    pub settings: Settings,
    pub cluster: Option<Arc<dyn Cluster>>,
}

/// Who made a request.
#[derive(Clone, Copy)]
pub enum Sender<'a> {
    /// May name anything. Its relative paths start from this folder.
    Operator(&'a Path),
    Caller,
}

/// A provider or an engine, ready for use.
pub struct Part<T: ?Sized> {
    pub name: String,
    pub params: Params,
    pub inner: Box<T>,
}

pub struct Job {
    pub provider: Part<dyn Provider>,
    domains: Option<Part<dyn Provider>>,
    pub engines: Vec<Part<dyn Engine>>,
    /// The engine that the settings name for the node set.
    roster: Option<Box<dyn Engine>>,
    /// The request's own node set.
    pub nodes: Vec<Member>,
    /// Jobs with one source share one history.
    pub source: String,
    trim: usize,
    credentials: Vec<Credentials>,
}

pub fn fingerprint(json: &Value) -> String {
    format!("{:x}", crate::hash(&json.to_string()))
}

impl Site {
    pub fn is_controller(&self) -> bool {
        self.cluster.as_ref().is_some_and(|cluster| cluster.scheduler().is_some())
    }

    /// The provider of the service's own regenerations, if it makes any.
    pub fn own_provider(&self) -> Option<&str> {
        self.settings.provider.as_deref().or(self.is_controller().then_some(OWN))
    }

    fn own_engines(&self) -> Vec<&str> {
        match &self.settings.publish {
            Some(names) => names.iter().map(String::as_str).collect(),
            None => Vec::from_iter(self.is_controller().then_some(OWN)),
        }
    }

    /// The names that a request gives or leaves to the settings: the provider's and the engine's.
    pub fn names<'a>(&'a self, request: &'a Request) -> Result<[&'a str; 2]> {
        let missing = |kind| Error::invalid(format!("the request names no {kind}, and the settings have none"));
        let provider = request.provider.name.as_deref().or(self.own_provider()).ok_or_else(|| missing("provider"))?;
        let engine = request.engine.name.as_deref().or(self.own_engines().first().copied());
        let engine = engine.ok_or_else(|| missing("engine"))?;
        for name in [provider].into_iter().chain(request.domains.name.as_deref()).filter(|name| *name != OWN) {
            find("provider", name, providers::all())?;
        }
        if engine != OWN {
            find("engine", engine, engines::all())?;
        }
        Ok([provider, engine])
    }

    /// The job of the service's own regenerations.
    pub fn own_job(&self) -> Result<Job> {
        let provider = self.own_provider().ok_or_else(|| Error::invalid("the settings name no provider"))?;
        self.open(provider, &self.own_engines(), &Request::default(), Sender::Operator(&self.settings.folder))
    }

    pub fn job(&self, request: &Request, sender: Sender) -> Result<Job> {
        let [provider, engine] = self.names(request)?;
        self.open(provider, &[engine], request, sender)
    }

    fn open(&self, provider: &str, engines: &[&str], request: &Request, sender: Sender) -> Result<Job> {
        let is_own_provider = Some(provider) == self.own_provider();
        let own_domains = self.settings.domains.as_deref().filter(|_| is_own_provider);
        let domains = request.domains.name.as_deref().or(own_domains);
        let is_trial = matches!(sender, Sender::Caller)
            && ![provider].into_iter().chain(domains).all(|name| self.has_provider(name));
        let mut credentials = Vec::new();
        let provider = self.provider(provider, &request.provider, sender, &mut credentials);
        let domains = domains.map(|name| self.provider(name, &request.domains, sender, &mut credentials)).transpose();

        let is_own = |part: &Part<dyn Provider>| {
            part.params.to_json() == self.params(&self.settings.providers, &part.name, &Map::new(), sender).to_json()
        };
        let has_credentials = !(request.provider.credentials.is_empty() && request.domains.credentials.is_empty());
        let is_default = matches!((&provider, &domains), (Ok(provider), Ok(domains))
            if is_own_provider && is_own(provider) && domains.iter().all(is_own)
                && domains.as_ref().map(|part| part.name.as_str()) == own_domains)
            && request.nodes.is_empty()
            && !has_credentials;
        let engines = engines.iter().map(|name| match is_trial {
            true => self.trial_engine(name, &request.engine.params),
            false => self.engine(name, &request.engine.params, sender, is_default),
        });
        let engines = engines.collect::<Result<Vec<_>>>();
        // A refusal is given at once and a mistake only later, so the one must not hide behind the other.
        let errors = [provider.as_ref().err(), domains.as_ref().err(), engines.as_ref().err()].into_iter().flatten();
        if let Some(error) = errors.min_by_key(|error| error.status != StatusCode::FORBIDDEN) {
            return Err(scrub(&credentials, error.clone()));
        }
        let (provider, domains, engines) = (provider?, domains?, engines?);

        // The default source has one node set, whichever engine a request names.
        let by_own_engine = self.own_engines().first().copied().filter(|_| is_default && !provider.inner.lists_nodes());
        let roster = self.settings.nodes.map_or(by_own_engine, |source| source.engine());
        let roster = roster.map(|name| self.roster(name)).transpose()?;
        let describe = |part: &Part<dyn Provider>| json!([part.name, part.params.to_json()]);
        let source = match is_default {
            true => DEFAULT_SOURCE.into(),
            false => fingerprint(&json!([
                describe(&provider),
                domains.as_ref().map(describe),
                request.provider.credentials.account(),
                // Each engine has its own node set.
                request.nodes.is_empty().then(|| Vec::from_iter(engines.iter().map(|part| &part.name))),
            ])),
        };
        let trim = provider.params.get("trimTiers")?.unwrap_or(0);
        Ok(Job { provider, domains, engines, roster, nodes: request.nodes.clone(), source, trim, credentials })
    }

    /// The settings' parameters for `name`, with the request's on top.
    pub fn params(
        &self,
        tables: &BTreeMap<String, Map<String, Value>>,
        name: &str,
        given: &Map<String, Value>,
        sender: Sender,
    ) -> Params {
        let params = Params::trusted(tables.get(name).unwrap_or(&Map::new()), &self.settings.folder);
        match sender {
            Sender::Operator(folder) => params.with_trusted(given, folder),
            Sender::Caller => params.with_callers(given, self.settings.inputs.as_deref()),
        }
    }

    fn has_provider(&self, name: &str) -> bool {
        (name == OWN && self.is_controller()) || self.settings.provider_names().any(|known| known == name)
    }

    fn cluster(&self) -> Result<Arc<dyn Cluster>> {
        let missing = || Error::invalid("there is no cluster to ask; set RACKEM_CONFIG to its client file");
        self.cluster.clone().ok_or_else(missing)
    }

    fn provider(
        &self,
        name: &str,
        choice: &Choice,
        sender: Sender,
        used: &mut Vec<Credentials>,
    ) -> Result<Part<dyn Provider>> {
        // A simulated provider reads only the inputs that the operator has laid out.
        permit("provider", name, sender, name == "test" || name.ends_with("-sim") || self.has_provider(name))?;
        let params = self.params(&self.settings.providers, name, &choice.params, sender);
        let mut open = || -> Result<Box<dyn Provider>> {
            let credentials = match params.path("credentialsPath")? {
                Some(path) if choice.credentials.is_empty() => Credentials::load(&path)?,
                _ => choice.credentials.clone(),
            };
            used.push(credentials.clone());
            match name {
                OWN => Ok(Box::new(Daemons(self.cluster()?))),
                _ => find("provider", name, providers::all())?(&params, &credentials),
            }
        };
        let inner = open().map_err(|error| error.within(format_args!("provider {name}")))?;
        Ok(Part { name: name.into(), params, inner })
    }

    fn engine(&self, name: &str, given: &Map<String, Value>, sender: Sender, steers: bool) -> Result<Part<dyn Engine>> {
        let is_known = HARMLESS_ENGINES.contains(&name) || self.settings.engine_names().any(|known| known == name);
        permit("engine", name, sender, is_known)?;
        self.open_engine(name, self.params(&self.settings.engines, name, given, sender), steers)
    }

    /// For a provider that the settings do not name. A trial with made-up nodes must not replace a site's real files.
    fn trial_engine(&self, name: &str, given: &Map<String, Value>) -> Result<Part<dyn Engine>> {
        let engine = match HARMLESS_ENGINES.contains(&name) {
            true => self.open_engine(name, Params::nested(given), false),
            false => Err(Error::forbidden(format!("a request cannot choose the engine {name}"))),
        };
        engine.map_err(|error| match error.status {
            StatusCode::FORBIDDEN => error.within("a provider that is not in the settings can only give an answer"),
            _ => error,
        })
    }

    fn open_engine(&self, name: &str, params: Params, steers: bool) -> Result<Part<dyn Engine>> {
        let inner = match name {
            OWN => {
                let cluster = self.cluster.clone().filter(|_| self.is_controller());
                Box::new(OwnBlocks { cluster, steers: steers && self.own_engines().contains(&OWN) })
            }
            _ => find("engine", name, engines::all())?(&params)
                .map_err(|error| error.within(format_args!("engine {name}")))?,
        };
        Ok(Part { name: name.into(), params, inner })
    }

    fn roster(&self, name: &str) -> Result<Box<dyn Engine>> {
        match name {
            OWN if self.settings.nodes.is_some() => {
                Ok(Box::new(OwnBlocks { cluster: Some(self.cluster()?), steers: false }))
            }
            _ => Ok(self.engine(name, &Map::new(), Sender::Operator(&self.settings.folder), false)?.inner),
        }
    }
}

fn permit(kind: &str, name: &str, sender: Sender, is_open: bool) -> Result<()> {
    match sender {
        Sender::Caller if !is_open => {
            Err(Error::forbidden(format!("the {kind} {name} is not in the service's settings; add [{kind}s.{name}]")))
        }
        _ => Ok(()),
    }
}

fn scrub(credentials: &[Credentials], error: Error) -> Error {
    Error { message: credentials.iter().fold(error.message, |message, secrets| secrets.scrub(&message)), ..error }
}

impl Job {
    /// Empty if the provider is to give all that it has.
    async fn members(&self, settings: &Settings, last: &Model) -> Result<Vec<Member>> {
        if !self.nodes.is_empty() {
            return Ok(self.nodes.clone());
        }
        let by_engine = self.engines.first().filter(|_| settings.nodes.is_none() && !self.provider.inner.lists_nodes());
        let listed = match self.roster.as_ref().or(by_engine.map(|part| &part.inner)) {
            // The operator's own map spares asking the nodes for their ids.
            Some(roster) => roster.nodes(self.provider.inner.cloud().filter(|_| settings.instances.is_empty())).await,
            None => Ok(None),
        };
        let ids: BTreeMap<&String, &String> = settings.instances.iter().map(|(id, node)| (node, id)).collect();
        let mut members = match listed.map_err(|error| error.within("listing the nodes"))? {
            Some(members) if members.is_empty() => return Err(Error::upstream("the scheduler has no nodes")),
            Some(members) => members,
            None if settings.nodes.is_some_and(|source| source != NodeSource::Provider) => {
                return Err(Error::invalid("the scheduler that `nodes` names cannot be asked from here"));
            }
            None => ids.keys().map(|node| Member::named(*node)).collect(),
        };
        // A node that is down cannot say who it is, and is still in its rack.
        let known = last.instances().iter().filter(|_| self.provider.inner.cloud().is_some());
        let known: BTreeMap<&String, &Instance> = known.map(|instance| (&instance.node, instance)).collect();
        for member in &mut members {
            if let Some(instance) = known.get(&member.node).filter(|_| member.instance.is_none()) {
                *member = Member::of(instance);
            }
            member.instance = ids.get(&member.node).map(|id| id.to_string()).or(member.instance.take());
        }
        Ok(members)
    }

    /// Asks the providers. `last` is the last good version. No secret is in an error.
    pub async fn discover(&self, settings: &Settings, last: &Model) -> Result<Model> {
        let ask = async |part: &Part<dyn Provider>, members: &[Member]| {
            let found = part.inner.discover(members).await;
            found.map_err(|error| scrub(&self.credentials, error.within(format_args!("provider {}", part.name))))
        };
        let members = self.members(settings, last).await?;
        let mut instances = join(&ask(&self.provider, &members).await?, &members);
        for instance in &mut instances {
            instance.tiers.retain(|tier| !tier.id.is_empty());
            instance.tiers.truncate(instance.tiers.len().saturating_sub(self.trim));
        }
        if let Some(domains) = &self.domains {
            let members = Vec::from_iter(instances.iter().map(Member::of));
            let found = ask(domains, &members).await?;
            let directory = Directory::new(&found, &members);
            for (instance, member) in instances.iter_mut().zip(&members) {
                let theirs = directory.find(member).map(|theirs| (theirs.domain.clone(), theirs.sub_domain.clone()));
                (instance.domain, instance.sub_domain) = theirs.unwrap_or_default();
            }
        }
        if self.provider.inner.drops_unknown() {
            instances.retain(Instance::is_placed);
        }
        Model::new(instances).map_err(|error| scrub(&self.credentials, error))
    }

    /// One for each parameter that nothing has read.
    pub fn warnings(&self) -> Vec<String> {
        let providers =
            [&self.provider].into_iter().chain(&self.domains).map(|part| ("provider", &part.name, &part.params));
        let parts = providers.chain(self.engines.iter().map(|part| ("engine", &part.name, &part.params)));
        let unread = parts.flat_map(|(kind, name, params)| params.unread().map(move |key| (kind, name, key)));
        unread.map(|(kind, name, key)| format!("{kind} {name} does not use the parameter {key}")).collect()
    }

    /// Calls `nudge` for every change that its parts can see, until it is dropped.
    pub async fn watch(&self, nudge: Nudge) {
        let providers = [&self.provider].into_iter().chain(&self.domains).map(|part| part.inner.watch(nudge.clone()));
        let engines = self.engines.iter().map(|part| &part.inner).chain(&self.roster);
        futures_util::future::join_all(providers.chain(engines.map(|engine| engine.watch(nudge.clone())))).await;
    }
}
