//! Durations, sizes and TOML as people write them. Pure: no files and no clock.

pub mod array;
pub mod binding;
pub mod container;
pub mod dependency;
pub mod features;
mod forgiving;
pub mod gpu_type;
pub mod moment;
pub mod pattern;
pub mod quantity;
pub mod settings;
pub mod signal;
mod span;
pub mod statuses;

pub use span::Span;

/// Why a node refuses root's job. The controller knows by these words that every other node would too.
pub const ROOT_IS_REFUSED: &str = "jobs may not run as root; `allow_root` in the cluster's configuration permits it";

/// Text that does not mean what was expected. The message names the cause and the place.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

/// Decodes a text file however an editor saved it: UTF-8 or UTF-16, with or without a byte order
/// mark, with any line ending.
pub fn decode(bytes: &[u8]) -> Result<String, Error> {
    match decode_with_marks(bytes) {
        (text, false) => Ok(text),
        (text, true) => {
            let line =
                1 + text.chars().take_while(|c| *c != char::REPLACEMENT_CHARACTER).filter(|c| *c == '\n').count();
            Err(Error(format!("line {line}: the text is not UTF-8; save the file as UTF-8")))
        }
    }
}

/// [`decode`], for text in which a stray byte does no harm.
pub fn decode_lossy(bytes: &[u8]) -> String {
    decode_with_marks(bytes).0
}

/// Also says whether any bytes had to be replaced.
fn decode_with_marks(bytes: &[u8]) -> (String, bool) {
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(bytes);
    (text.replace("\r\n", "\n").replace('\r', "\n"), has_errors)
}

/// `1 node`, `2 nodes`.
pub fn count(n: impl TryInto<u64>, noun: &str) -> String {
    match n.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        n => format!("{n} {noun}s"),
    }
}

/// A role's name for a sentence: `decode`, or `role 0` for one that would read as a number.
pub fn role_label(name: &str) -> String {
    if name.starts_with(|first: char| first.is_ascii_digit()) { format!("role {name}") } else { name.into() }
}

/// Someone else's text on one line, with nothing that a terminal would obey.
pub fn printable(text: &str) -> String {
    text.chars().flat_map(|c| if c.is_control() { c.escape_default().collect() } else { vec![c] }).collect()
}

/// At most `limit` bytes of `text`, for quoting it in a message.
pub fn excerpt(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    let end = (0..=limit.saturating_sub(3)).rev().find(|i| text.is_char_boundary(*i)).unwrap_or(0);
    format!("{}...", &text[..end])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn saved_forms_decode_alike() {
        let utf16: Vec<u8> = "\u{feff}a\r\né\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in ["a\né\n".as_bytes(), "\u{feff}a\r\né\r\n".as_bytes(), "a\ré\r".as_bytes(), &utf16] {
            assert_eq!(decode(bytes).unwrap(), "a\né\n");
        }
        assert!(decode(b"a\n\xe9\n").unwrap_err().0.starts_with("line 2:"));
        assert_eq!(decode_lossy(b"\xef\xbb\xbfa\r\n\xe9"), "a\n\u{fffd}");
    }

    #[test]
    fn foreign_text_is_tamed() {
        assert_eq!(printable("a\x1b[2J\nb é"), "a\\u{1b}[2J\\nb é");
        assert_eq!(excerpt("ééééé", 8), "éé...");
    }
}
