//! Turns a provider's text into names that Slurm takes and comments that stay on their line.

use std::collections::BTreeSet;

const MAX_NAME_BYTES: usize = 63;
/// Slurm reads a name's trailing digits as one integer.
const MAX_DIGITS: usize = 18;

/// Not `:`, which parts the names in a dynamic node's path.
fn is_allowed(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-+@/".contains(c)
}

/// `name` if Slurm takes it, and else a likeness.
pub fn legal(name: &str) -> String {
    let digits = name.bytes().rev().take_while(u8::is_ascii_digit).count();
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_');
    let is_legal = starts_well && name.len() <= MAX_NAME_BYTES && digits <= MAX_DIGITS && name.chars().all(is_allowed);
    if is_legal { name.into() } else { likeness(name, name) }
}

/// A legal name that starts as `name` does, and ends with a hash of `id`.
pub fn likeness(name: &str, id: &str) -> String {
    let start = name.trim_start_matches(|c: char| !c.is_ascii_alphanumeric()).chars().take(44);
    let start: String = start.map(|c| if is_allowed(c) { c } else { '_' }).collect();
    format!("{start}_{:08x}", crate::hash(id) as u32)
}

/// Takes `name`, or `name` with the first free number after it.
pub fn distinct(name: String, taken: &mut BTreeSet<String>) -> String {
    let mut names = std::iter::once(name.clone()).chain((2..).map(|number| format!("{name}-{number}")));
    names.find(|name| taken.insert(name.clone())).expect("the numbers do not end")
}

/// Plain ASCII, since YAML ends a line at some other characters. Different texts stay different.
pub fn comment(text: &str) -> String {
    let is_plain = text.trim() == text && text.chars().all(|c| matches!(c, ' '..='~') && !['"', '\\'].contains(&c));
    if is_plain { text.into() } else { format!("\"{}\"", text.escape_default()) }
}

/// A name's trailing number, and what comes before it.
pub fn numbered(name: &str) -> (&str, Option<u64>) {
    let (prefix, digits) = name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
    (prefix, digits.parse().ok())
}
