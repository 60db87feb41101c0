//! Runs the operator's programs: checks, prolog, epilog and repair hook.

pub mod once;
pub mod script;

use std::path::Path;

use rackem_proto::api::Variable;
use rackem_proto::node::{Script, ScriptOutcome};
use rackem_text::Span;

pub fn describe(path: &Path, timeout: Span, variables: impl IntoIterator<Item = (&'static str, String)>) -> Script {
    let variables = variables.into_iter().map(|(name, value)| Variable { name: name.into(), value: value.into() });
    Script {
        path: path.display().to_string(),
        arguments: Vec::new(),
        variables: variables.collect(),
        timeout_ms: timeout.0,
    }
}

/// For a script that did not get to give a status.
fn undecided(message: impl std::fmt::Display) -> ScriptOutcome {
    ScriptOutcome { status: None, message: format!("{message:#}") }
}
