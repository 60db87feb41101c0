//! Reads every TOML file of ours, so that all forgive the same things and name their errors alike.

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use crate::forgiving::Forgiving;
use crate::{Error, decode, excerpt};

/// The largest settings file.
pub const MAX_BYTES: usize = 1 << 20;

/// A file's text, which says where a mistake is.
pub struct Source<'a>(&'a str);

impl Source<'_> {
    /// Such as `line 3 (time)`, for the offset at which a span begins.
    pub fn place(&self, offset: usize) -> String {
        let line = self.0.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        let source = excerpt(self.0.lines().nth(line).unwrap_or_default().trim(), 80);
        // A client file's lines hold its token, so only the key is quoted.
        let key = source.split('=').next().unwrap_or_default().trim();
        let quote = if source.contains('=') || source.starts_with('[') { format!(" ({key})") } else { String::new() };
        format!("line {}{quote}", line + 1)
    }

    pub fn error(&self, offset: usize, message: &str) -> Error {
        Error(format!("{}: {}", self.place(offset), excerpt(message, 400)))
    }

    /// For a line such as `nodes = 2-4`, which TOML takes for a bad date.
    fn advice_on_range(&self, offset: usize) -> Option<String> {
        let start = self.0.get(..offset)?.rfind('\n').map_or(0, |end| end + 1);
        let (key, value) = self.0[start..].split(['\n', '#']).next()?.split_once('=')?;
        let (least, most) = value.trim().split_once('-')?;
        let (least, most): (u32, u32) = (least.parse().ok()?, most.parse().ok()?);
        Some(format!("put a range in quotes, as in {} = \"{least}-{most}\"", key.trim()))
    }

    fn toml_error(&self, error: toml::de::Error) -> Error {
        match error.span().filter(|span| *span != (0..0)) {
            Some(span) => self.error(span.start, error.message()),
            None => Error(excerpt(error.message(), 400)),
        }
    }
}

/// Parses TOML whose keys may be in any letter case, with `-` for `_`. A number or a boolean may be in quotes, and one
/// value stands for a list of itself.
///
/// The keys directly inside the tables in `named`, such as `users` or `notify.slack_members`, are names that people
/// chose, and stay as written.
/// With `TABLE.*`, all that is below the table does.
pub fn parse<T: DeserializeOwned>(bytes: &[u8], named: &[&str]) -> Result<T, Error> {
    parse_with(bytes, named, |root, source| {
        T::deserialize(Forgiving(Deserializer::from(root))).map_err(|error| source.toml_error(error))
    })
}

/// [`parse`], for a reader that checks one key against another and must still name the line.
pub fn parse_with<T>(
    bytes: &[u8],
    named: &[&str],
    read: impl FnOnce(Spanned<DeTable<'_>>, &Source) -> Result<T, Error>,
) -> Result<T, Error> {
    if bytes.len() > MAX_BYTES {
        return Err(Error("the file is larger than the limit of 1 MiB".into()));
    }
    let mut text = decode(bytes)?;
    // Text pasted from a web page has no-break spaces. Inside a string of a valid file they are left alone.
    if text.contains('\u{a0}') && DeTable::parse(&text).is_err() {
        text = text.replace('\u{a0}', " ");
    }
    let source = Source(&text);
    let mut root = DeTable::parse(&text).map_err(|error| {
        let advised =
            error.span().and_then(|span| Some(source.error(span.start, &source.advice_on_range(span.start)?)));
        advised.unwrap_or_else(|| source.toml_error(error))
    })?;
    fold_keys(root.get_mut(), named, false).map_err(|offset| source.error(offset, "this key is given twice"))?;
    read(root, &source)
}

/// For a key that takes a whole number or a word such as `auto`, so that no type says what a quoted number is.
pub fn number_or_word<'de, D: serde::Deserializer<'de>>(from: D) -> Result<toml::Value, D::Error> {
    let value = <toml::Value as serde::Deserialize>::deserialize(from)?;
    let number = value.as_str().and_then(|text| text.trim().parse::<i64>().ok());
    Ok(number.map_or(value, toml::Value::Integer))
}

/// Fails with the offset of a key that folds onto an earlier one. The parser bounds the depth.
fn fold_keys(table: &mut DeTable<'_>, named: &[&str], keep: bool) -> Result<(), usize> {
    for (key, mut value) in std::mem::take(table) {
        let span = key.span();
        let name = if keep { key.get_ref().to_string() } else { key.get_ref().to_lowercase().replace('-', "_") };
        let below = Vec::from_iter(named.iter().filter_map(|path| path.strip_prefix(name.as_str())?.strip_prefix('.')));
        if !below.contains(&"*") {
            fold_value(value.get_mut(), &below, named.contains(&name.as_str()))?;
        }
        if let Some(other) = table.insert(Spanned::new(span.clone(), name.into()), value) {
            return Err(span.start.max(other.span().start));
        }
    }
    Ok(())
}

fn fold_value(value: &mut DeValue<'_>, named: &[&str], keep: bool) -> Result<(), usize> {
    match value {
        DeValue::Table(table) => fold_keys(table, named, keep),
        DeValue::Array(items) => items.iter_mut().try_for_each(|item| fold_value(item.get_mut(), &[], false)),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde::Deserialize;

    use super::*;

    #[derive(Debug, Default, PartialEq, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Sample {
        node_count: u32,
        teams: BTreeMap<String, Sample>,
    }

    fn read(text: &str) -> Result<Sample, String> {
        parse(text.as_bytes(), &["teams"]).map_err(|error| error.0)
    }

    #[test]
    fn keys_fold_and_names_do_not() {
        let sample = read("\u{feff}\r\nNode-Count =\u{a0}2\r\n[TEAMS.Vision-A]\r\nNODE_COUNT = 3").unwrap();
        assert_eq!((sample.node_count, sample.teams["Vision-A"].node_count), (2, 3));
    }

    #[test]
    fn errors_name_the_line() {
        assert!(read("\nnode_cuont = 2").unwrap_err().starts_with("line 2 (node_cuont): unknown field"));
        assert!(read("node_count = 2\n\nNODE_COUNT = 3").unwrap_err().starts_with("line 3 (NODE_COUNT): this key"));
        assert!(read("\n\nnode_count = ").unwrap_err().starts_with("line 3"));
    }

    #[test]
    fn limits_are_refused() {
        assert!(read(&"#".repeat(MAX_BYTES + 1)).unwrap_err().contains("1 MiB"));
        assert!(read(&format!("a = {}", "[".repeat(100_000))).is_err());
        assert!(read(&format!("{} = 1", vec!["a"; 100_000].join("."))).is_err());
    }
}
