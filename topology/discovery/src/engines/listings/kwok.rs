//! A list of Nodes for KWOK, which pretends to be their kubelets.

use std::collections::BTreeMap;

use regex::Regex;
use serde_json::{Value, json};

use crate::kubernetes::names::{self, INSTANCE_ANNOTATION, Labels, NO_REGION, REGION_ANNOTATION};
use crate::{Error, Instance, Model, Params, Result};

const FAKE: (&str, &str) = ("kwok.x-k8s.io/node", "fake");
const RESOURCES: [(&str, &str); 4] =
    [("cpu", "96"), ("memory", "1024Gi"), ("pods", "110"), ("ephemeral-storage", "10Gi")];

/// What every node has.
pub struct Shape {
    capacity: Labels,
    has_topology_labels: bool,
}

impl Shape {
    pub fn from_params(params: &Params) -> Result<Shape> {
        let quantity =
            Regex::new(r"^([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$").expect("it is valid");
        let mut capacity = Labels::new();
        for (key, default) in RESOURCES {
            let amount = match params.get(key)? {
                None => default.into(),
                Some(Value::String(text)) => text,
                Some(other) => other.to_string(),
            };
            if !quantity.is_match(&amount) {
                return Err(Error::invalid(format!("{key} must be a Kubernetes quantity, such as {default}")));
            }
            capacity.insert(key.into(), amount);
        }
        let gpu = names::label_key(params, "gpu-resource-name")?.unwrap_or_else(|| "nvidia.com/gpu".into());
        capacity.extend(params.get::<u32>("gpus")?.filter(|gpus| *gpus > 0).map(|gpus| (gpu, gpus.to_string())));
        Ok(Shape { capacity, has_topology_labels: params.get("topologyLabels")?.unwrap_or(false) })
    }

    pub fn list(&self, model: &Model) -> Result<String> {
        let plain = |host: &str| host.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
        let mut claims = BTreeMap::<String, usize>::new();
        model.instances().iter().for_each(|instance| *claims.entry(plain(&instance.node)).or_default() += 1);
        let mut items = BTreeMap::new();
        for instance in model.instances() {
            let (host, name) = (&instance.node, plain(&instance.node));
            let is_free = names::is_name(&name) && (name == *host || claims[&name] == 1);
            let name = if is_free { name } else { names::stand_in(host) };
            items.insert(host, self.node(&name, instance).map_err(|error| error.within(format!("node {host}")))?);
        }
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": Vec::from_iter(items.into_values()) });
        serde_saphyr::to_string(&list).map_err(Error::internal)
    }

    fn node(&self, name: &str, instance: &Instance) -> Result<Value> {
        instance.labels.keys().chain(instance.annotations.keys()).try_for_each(|key| names::check_key(key))?;
        let legal = instance.labels.iter().map(|(key, value)| (key.clone(), names::label_value(value)));
        let (mut labels, mut annotations) = (Labels::from_iter(legal), instance.annotations.clone());
        labels.insert(FAKE.0.into(), FAKE.1.into());
        if self.has_topology_labels {
            labels.extend(names::topology_labels(instance));
        }
        let region = instance.region.as_deref().unwrap_or(NO_REGION);
        let own = [FAKE, (INSTANCE_ANNOTATION, &instance.id), (REGION_ANNOTATION, region)];
        annotations.extend(own.map(|(key, value)| (key.into(), value.into())));
        Ok(json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": { "name": name, "labels": labels, "annotations": annotations },
            "spec": { "providerID": format!("kwok://{name}") },
            "status": { "capacity": self.capacity, "allocatable": self.capacity },
        }))
    }
}
