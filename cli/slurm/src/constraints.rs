//! `--constraint`, and the types in `--gres` and `--gpus`.
//!
//! Scripts come with those of other sites, so a cluster that has nothing to choose by ignores them with a warning.

use std::collections::BTreeSet;

use rackem_text::features::Constraint;
use rackem_text::{excerpt, gpu_type};

use super::options::Options;
use super::warn;
use rackem_console::exit::{Exit, Outcome};

/// Empty if any node will do.
pub fn constraint(options: &Options, cluster_has_features: bool) -> Outcome<String> {
    let Some(given) = options.get("constraint").filter(|given| !given.value.trim().is_empty()) else {
        return Ok(String::new());
    };
    if !cluster_has_features {
        warn(format_args!("{}--constraint is ignored: no node has features to choose by", given.source));
        return Ok(String::new());
    }
    Ok(given.parse(str::parse::<Constraint>)?.to_string())
}

/// The one type that all of `named` mean. Empty if any will do.
pub fn gpu_type(named: &BTreeSet<String>, cluster_has_types: bool) -> Outcome<String> {
    if !cluster_has_types {
        ignore_gpu_types(named, "no node says what type it has");
        return Ok(String::new());
    }
    let parsed: Result<Vec<String>, _> = named.iter().map(|name| gpu_type::parse(name)).collect();
    let parsed = parsed.map_err(Exit::bad_input)?;
    let Some(fullest) = parsed.iter().max_by_key(|name| name.len()) else { return Ok(String::new()) };
    match parsed.iter().find(|name| !gpu_type::matches(name, fullest)) {
        Some(other) => {
            Err(Exit::bad_input(format!("a job has one type of GPU, and this asks for {other} and {fullest}")))
        }
        None => Ok(fullest.clone()),
    }
}

pub fn ignore_gpu_types(named: &BTreeSet<String>, why: &str) {
    for name in named {
        warn(format_args!("the GPU type {} is ignored: {why}", excerpt(name, 60)));
    }
}
