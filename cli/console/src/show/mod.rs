//! Printing. Results go to standard output and all else to standard error, and neither panics on a closed pipe.

mod goodput;
pub mod job;
pub mod listing;
pub mod output;
pub mod parts;
pub mod roles;
pub mod usage;

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use rackem_client::Read;
use rackem_client::api::Container;
use rackem_text::printable;
use serde_json::{Value, json};

pub fn line(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout().lock(), "{text}")
}

/// Much of a message may be someone else's text, so it is made printable.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr().lock(), "{}", printable(&text.to_string()));
}

pub fn warn(warning: String) {
    note(format_args!("rackem: warning: {warning}"));
}

/// Indented for a person, and one line for a program.
pub fn json(value: &Value) -> io::Result<()> {
    if io::stdout().is_terminal() { line(format_args!("{value:#}")) } else { line(value) }
}

/// An empty `header` gives a table without one.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> io::Result<()> {
    listing::Table::new(header).print(rows)
}

/// The value, after a warning if it is stale.
pub fn fresh<T>(read: Read<T>) -> T {
    if read.stale {
        note("rackem: the controllers have no quorum, so this answer may be stale");
    }
    read.value
}

/// `running` from `JOB_STATE_RUNNING`.
pub fn word(constant: &str, prefix: &str) -> String {
    constant.trim_start_matches(prefix).to_lowercase()
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

pub fn moment(time: Option<prost_types::Timestamp>) -> Option<jiff::Timestamp> {
    time.and_then(|time| jiff::Timestamp::new(time.seconds, time.nanos).ok())
}

/// RFC 3339, to the millisecond.
pub fn time(time: Option<prost_types::Timestamp>) -> Option<String> {
    moment(time).map(|moment| format!("{moment:.3}"))
}

pub fn isolation(isolated: bool) -> &'static str {
    if isolated { "enforced" } else { "none" }
}

fn container(container: &Container) -> Value {
    let given = |text: &'_ String| Some(text.clone()).filter(|text| !text.is_empty());
    json!({
        "image": container.image, "mounts": container.mounts, "workdir": given(&container.workdir),
        "name": given(&container.name), "env": container.keep_variables, "mount_home": container.mount_home,
        "remap_root": container.remap_root, "readonly": container.read_only, "save": given(&container.save),
    })
}

/// A word as a shell would need it written.
pub fn quoted(word: &str) -> String {
    let plain = !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_./=:,+@%".contains(c));
    if plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
