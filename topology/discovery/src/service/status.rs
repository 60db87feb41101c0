//! How the last generations went, for operators and for Prometheus.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use http::{Method, StatusCode, Version};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use rackem_proto::api::DiscoveryStatus;

use super::locked;
use crate::{Instance, Model, Result};

pub const METRICS_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const MISSING_NODES: usize = 1_000;
const WARNINGS: usize = 50;

/// Every value comes from a closed set or is a node's name, so none needs escaping.
type Labels = Vec<(&'static str, String)>;
type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;

/// Who began a generation.
#[derive(Clone, Copy)]
pub enum Origin {
    Service,
    Api,
}

#[derive(Default)]
struct Health {
    last_success: Option<SystemTime>,
    last_try: Option<SystemTime>,
    /// Since when, and why.
    alarm: Option<(SystemTime, String)>,
    warnings: Vec<String>,
}

pub struct Status {
    started: SystemTime,
    /// By [`Origin`]. `None` until it has anything to say.
    health: Mutex<[Option<Health>; 2]>,
    calls: Family<Labels, Histogram>,
    runs: Family<Labels, Histogram>,
    refusals: Family<Labels, Counter>,
    /// The provider and the model of the last good discovery.
    found: Mutex<Option<(String, Arc<Model>)>>,
}

impl Status {
    pub fn new() -> Status {
        Status {
            started: SystemTime::now(),
            health: Mutex::default(),
            calls: Family::new_with_constructor(|| Histogram::new([0.005, 0.025, 0.1, 0.5, 2.5, 10.0])),
            runs: Family::new_with_constructor(|| {
                Histogram::new([1.0, 2.5, 5.0, 7.5, 10.0, 12.5, 15.0, 17.5, 20.0, 25.0, 30.0])
            }),
            refusals: Family::default(),
            found: Mutex::default(),
        }
    }

    /// The service regenerates by itself. Its last version, if it has one, was a success.
    pub fn expect_regenerations(&self, last_success: Option<SystemTime>) {
        locked(&self.health)[Origin::Service as usize] = Some(Health { last_success, ..Health::default() });
    }

    /// `outcome` holds a success's warnings.
    pub fn note_outcome(&self, origin: Origin, began: SystemTime, outcome: Result<Vec<String>>) {
        let mut all = locked(&self.health);
        let health = all[origin as usize].get_or_insert_default();
        health.last_try = Some(began);
        match outcome {
            Ok(mut warnings) => {
                warnings.truncate(WARNINGS);
                warnings
                    .iter()
                    .filter(|new| !health.warnings.contains(new))
                    .for_each(|warning| tracing::warn!(warning));
                health.alarm.take().inspect(|_| tracing::info!("topology discovery works again"));
                (health.last_success, health.warnings) = (Some(SystemTime::now()), warnings);
            }
            Err(error) => {
                tracing::error!(cause = error.message, "topology discovery failed");
                health.alarm = Some((health.alarm.as_ref().map_or(began, |(since, _)| *since), error.message));
            }
        }
    }

    pub fn note_model(&self, provider: &str, model: Arc<Model>) {
        *locked(&self.found) = Some((provider.into(), model));
    }

    pub fn note_run(&self, provider: &str, engine: &str, status: StatusCode, took: Duration) {
        let labels = vec![("provider", provider.into()), ("engine", engine.into()), ("status", status.as_str().into())];
        self.runs.get_or_create(&labels).observe(took.as_secs_f64());
    }

    /// `path` is one of the API's.
    pub fn note_call(&self, method: &Method, path: &str, version: Version, status: StatusCode, took: Duration) {
        let method = if [Method::GET, Method::POST].contains(method) { method.as_str() } else { "other" };
        let labels =
            [("method", method), ("path", path), ("proto", &format!("{version:?}")), ("status", status.as_str())];
        self.calls.get_or_create(&labels.map(|(key, value)| (key, value.into())).into()).observe(took.as_secs_f64());
    }

    pub fn note_refusal(&self, kind: &'static str) {
        self.refusals.get_or_create(&vec![("type", kind.into())]).inc();
    }

    /// Of the service's own regenerations.
    pub fn describe(&self) -> DiscoveryStatus {
        let all = locked(&self.health);
        let Some(health) = &all[Origin::Service as usize] else { return DiscoveryStatus::default() };
        let (alarm_since, alarm) = health.alarm.clone().unzip();
        DiscoveryStatus {
            last_success: health.last_success.map(Into::into),
            last_try: health.last_try.map(Into::into),
            alarm,
            alarm_since: alarm_since.map(Into::into),
            warnings: health.warnings.clone(),
        }
    }

    /// `version` is the default source's last.
    pub fn metrics(&self, version: Option<u64>) -> String {
        let mut registry = Registry::default();
        let mut gauges = |name, help| {
            let family = Gauges::default();
            registry.register(name, help, family.clone());
            move |labels: &[(&'static str, &str)], value: f64| {
                family.get_or_create(&labels.iter().map(|(key, value)| (*key, value.to_string())).collect()).set(value);
            }
        };
        let age =
            gauges("rackem_topology_last_success_age_seconds", "Since the last success, or the start if none is known");
        let alarm = gauges("rackem_topology_alarm", "1 if the last generation failed");
        for (origin, health) in ["service", "api"].into_iter().zip(&*locked(&self.health)) {
            let Some(health) = health else { continue };
            let since = health.last_success.unwrap_or(self.started).elapsed().unwrap_or_default();
            age(&[("origin", origin)], since.as_secs_f64());
            alarm(&[("origin", origin)], health.alarm.is_some().into());
        }
        let number = gauges("rackem_topology_version", "The number of the last good version");
        version.inspect(|version| number(&[("source", crate::site::DEFAULT_SOURCE)], *version as f64));
        let nodes = gauges("rackem_topology_nodes", "Nodes in the last good discovery");
        let missing = gauges("topograph_missing_topology", "1 for a node that has neither a switch nor a domain");
        if let Some((provider, model)) = &*locked(&self.found) {
            let count = |has: fn(&&Instance) -> bool| model.instances().iter().filter(has).count() as f64;
            nodes(&[("with", "anything")], count(|one| one.is_placed()));
            nodes(&[("with", "nothing")], count(|one| !one.is_placed()));
            nodes(&[("with", "switch")], count(|one| one.has_switch()));
            nodes(&[("with", "domain")], count(|one| one.has_domain()));
            let unplaced = model.instances().iter().filter(|one| !one.is_placed()).take(MISSING_NODES);
            unplaced.for_each(|one| missing(&[("provider", provider), ("node", &one.node)], 1.0));
        }
        gauges("topograph_version", "The release")(&[("version", concat!("rackem-", env!("CARGO_PKG_VERSION")))], 1.0);
        registry.register("topograph_http_request_duration_seconds", "Calls to the API", self.calls.clone());
        registry.register("topograph_request_duration_seconds", "Tries at a generation", self.runs.clone());
        registry.register("topograph_validation_error", "Requests refused at once", self.refusals.clone());
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).expect("a String grows as needed");
        text
    }
}
