//! Label selectors, from a parameter's value to the text that the API server takes.

use rackem_text::excerpt;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::names;
use crate::params::fold;
use crate::{Error, Params, Result};

/// The default selects everything.
#[derive(Debug, Clone, Default)]
pub struct Selector(pub String);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Expression {
    key: String,
    operator: String,
    values: Option<Vec<Value>>,
}

/// YAML and TOML make numbers and flags of values that are not quoted.
fn label_value(value: &Value) -> Result<String> {
    let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
    match !value.is_null() && names::label_value(&text) == text {
        true => Ok(text),
        false => Err(Error::invalid(format!("{} is not a label's value", excerpt(&value.to_string(), 100)))),
    }
}

fn equality((key, value): (&String, &Value)) -> Result<String> {
    names::check_key(key)?;
    Ok(format!("{key}={}", label_value(value)?))
}

fn expression(written: &Value) -> Result<String> {
    let Expression { key, operator, values } = Expression::deserialize(written).map_err(Error::invalid)?;
    names::check_key(&key)?;
    let values = values.iter().flatten().map(label_value).collect::<Result<Vec<_>>>()?;
    match (fold(&operator).as_str(), values.is_empty()) {
        (operator @ ("in" | "notin"), false) => Ok(format!("{key} {operator} ({})", values.join(","))),
        ("exists", true) => Ok(key),
        ("doesnotexist", true) => Ok(format!("!{key}")),
        _ => Err(Error::invalid(format!("{key}: use In or NotIn with values, or Exists or DoesNotExist with none"))),
    }
}

impl Selector {
    /// Everything, if the parameter is missing.
    pub fn from_params(params: &Params, key: &str) -> Result<Selector> {
        Ok(Selector::optional(params, key)?.unwrap_or_default())
    }

    pub fn optional(params: &Params, key: &str) -> Result<Option<Selector>> {
        params.get(key)?.as_ref().map(Selector::parse).transpose().map_err(|error| error.within(key))
    }

    /// A map of labels, or a Kubernetes LabelSelector.
    pub fn parse(written: &Map<String, Value>) -> Result<Selector> {
        let mut terms = Vec::new();
        for (name, value) in written {
            match (fold(name).as_str(), value) {
                ("matchlabels", Value::Object(labels)) => terms.extend(labels.iter().map(equality)),
                ("matchexpressions", Value::Array(expressions)) => terms.extend(expressions.iter().map(expression)),
                ("matchlabels" | "matchexpressions", Value::Null) => {}
                _ => terms.push(equality((name, value))),
            }
        }
        Ok(Selector(terms.into_iter().collect::<Result<Vec<_>>>()?.join(",")))
    }
}
