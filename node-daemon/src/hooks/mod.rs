//! Runs the operator's programs: checks, prolog, epilog, stall hook and repair hook.

pub mod once;
pub mod stall;

use std::path::Path;

use rackem_proto::api::Variable;
use rackem_proto::node::Script;
use rackem_text::Span;

pub fn describe(path: &Path, timeout: Span, variables: impl IntoIterator<Item = (&'static str, String)>) -> Script {
    let variables = variables.into_iter().map(|(name, value)| Variable { name: name.into(), value: value.into() });
    Script {
        path: path.display().to_string(),
        arguments: Vec::new(),
        variables: variables.collect(),
        timeout_ms: timeout.0,
        transcript: None,
    }
}
