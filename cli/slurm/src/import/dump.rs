//! The syntax of the file that `sacctmgr dump` writes: lines such as `Account - 'nlp':Fairshare=60`.

use std::path::Path;
use std::rc::Rc;

use anyhow::{bail, ensure};
use rackem_text::decode_lossy;

use super::conf::{Line, MAX_BYTES};
use super::setting::{Place, Setting};

const QUOTES: [char; 2] = ['\'', '"'];
const KINDS: [&str; 6] = ["cluster", "machine", "qos", "parent", "account", "user"];

/// A line's head has its kind as the key, and its name as the value.
pub fn read(path: &Path) -> anyhow::Result<Vec<Line>> {
    let text = decode_lossy(&rackem_disk::read_limited(path, MAX_BYTES)?);
    let file: Rc<str> = path.display().to_string().into();
    let mut lines = Vec::new();
    for (index, line) in text.lines().map(str::trim).enumerate() {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let place = Place { file: file.clone(), line: index + 1 };
        let is_kind = |kind: &str| KINDS.iter().any(|known| kind.trim().eq_ignore_ascii_case(known));
        let Some((kind, rest)) = line.split_once('-').filter(|(kind, _)| is_kind(kind)) else {
            bail!("{place}: expected a line such as Account - 'NAME', as `sacctmgr dump CLUSTER file=FILE` writes");
        };
        let Some(fields) = fields(rest.trim()) else { bail!("{place}: a quotation mark is not closed") };
        let setting = |key: &str, value: &str| Setting {
            place: place.clone(),
            key: key.trim().to_owned(),
            value: value.trim().trim_matches(QUOTES).into(),
        };
        let mut rest = Vec::new();
        for &field in fields[1..].iter().filter(|field| !field.trim().is_empty()) {
            let (key, value) = field.split_once('=').unwrap_or((field, ""));
            rest.push(setting(key, value));
        }
        lines.push(Line { head: setting(kind, fields[0]), rest });
    }
    // It would read as a site with no limits.
    ensure!(!lines.is_empty(), "{file} is empty; write it with `sacctmgr dump CLUSTER file=FILE`, as root");
    Ok(lines)
}

/// Splits at colons, but not those in quotes, in a time, or in `gres/gpu:h100=8`. `None` if a quote stays open.
fn fields(text: &str) -> Option<Vec<&str>> {
    let mut fields = Vec::new();
    let (mut field_start, mut word_start) = (0, 0);
    let mut quote = None;
    for (at, character) in text.char_indices() {
        let after = &text[at + character.len_utf8()..];
        if let Some(open) = quote {
            // Slurm does not escape an apostrophe in a description.
            let ends_field = || after.is_empty() || after.trim_start().starts_with([':', '#']);
            if character == open && ends_field() {
                quote = None;
            }
        } else if QUOTES.contains(&character) && at == word_start {
            quote = Some(character);
        } else if character == '#' && text[..at].ends_with(char::is_whitespace) {
            fields.push(&text[field_start..at]);
            return Some(fields);
        } else if character == ':' {
            let is_in_value = text[word_start..at].starts_with("gres/") || after.starts_with(char::is_numeric);
            if !is_in_value {
                fields.push(&text[field_start..at]);
                field_start = at + 1;
            }
            word_start = at + 1;
        } else if character == '=' || character == ',' {
            word_start = at + 1;
        }
    }
    fields.push(&text[field_start..]);
    quote.is_none().then_some(fields)
}
