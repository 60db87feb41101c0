//! Engines that list the instances: Topograph's instance JSON, KWOK nodes, and the model itself.

mod kwok;

use async_trait::async_trait;
use serde::Serialize;

use super::output::Output;
use super::{Engine, Open, Published};
use crate::kubernetes::names::{self, Labels, MODEL_DOMAIN};
use crate::{Instance, Model, Params, Result};

pub const ALL: &[(&str, Open)] = &[
    ("graph", |params| listing(params, Form::Graph)),
    ("kwok", |params| listing(params, Form::Kwok(kwok::Shape::from_params(params)?))),
    ("model", |params| listing(params, Form::Model)),
];

enum Form {
    Graph,
    Kwok(kwok::Shape),
    Model,
}

struct Listing {
    form: Form,
    output: Output,
}

fn listing(params: &Params, form: Form) -> Result<Box<dyn Engine>> {
    Ok(Box::new(Listing { form, output: Output::from_params(params)? }))
}

#[async_trait]
impl Engine for Listing {
    fn has_target(&self) -> bool {
        self.output.is_file()
    }

    async fn publish(&self, model: &Model, _remembered: Option<&str>) -> Result<Published> {
        self.output.deliver(match &self.form {
            Form::Graph => graph(model),
            Form::Kwok(shape) => shape.list(model)?,
            Form::Model => model.to_json() + "\n",
        })
    }
}

#[derive(Serialize)]
struct Record<'a> {
    id: &'a str,
    network_layers: Vec<&'a str>,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    labels: Labels,
}

fn record(instance: &Instance) -> Record<'_> {
    let mut labels = instance.labels.clone();
    // Topograph's `test` provider shows a model file's labels alone.
    if instance.annotations.get(MODEL_DOMAIN) != instance.domain.as_ref() {
        labels.extend(names::domains(instance).map(|(key, value)| (key, value.into())));
    }
    Record { id: &instance.id, network_layers: instance.tiers.iter().map(|tier| &*tier.id).collect(), labels }
}

fn graph(model: &Model) -> String {
    let mut records: Vec<_> = model.instances().iter().map(record).collect();
    records.sort_by_key(|record| record.id);
    serde_json::json!({ "instances": records }).to_string()
}
