//! GPU types as Slurm writes them, and which of them a job's `--gpu-type` means.

use crate::{Error, excerpt};

pub const TYPE_BYTES: usize = 128;
const BETWEEN_WORDS: [char; 2] = ['_', '-'];

/// `nvidia_gb200` from `NVIDIA GB200`.
pub fn parse(text: &str) -> Result<String, Error> {
    let name = text.trim().to_ascii_lowercase().replace(' ', "_");
    // Slurm's flags put these two between a type and its count, and between types.
    let is_plain = name.chars().all(|c| c.is_ascii_graphic() && c != ':' && c != ',');
    if is_plain && (1..=TYPE_BYTES).contains(&name.len()) {
        return Ok(name);
    }
    let text = excerpt(text, 80);
    Err(Error(format!(
        "{text:?} is not a GPU type such as gb200: write 1 to {TYPE_BYTES} ASCII characters, with no : or ,"
    )))
}

/// Whether `asked` is a run of whole words of `actual`, so that `b200` does not mean `nvidia_gb200`. Both are parsed.
pub fn matches(asked: &str, actual: &str) -> bool {
    let later_words = actual.match_indices(BETWEEN_WORDS).map(|(at, _)| &actual[at + 1..]);
    let mut remainders = [actual].into_iter().chain(later_words).filter_map(|words| words.strip_prefix(asked));
    remainders.any(|rest| rest.is_empty() || rest.starts_with(BETWEEN_WORDS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_is_matched_by_whole_words() {
        let means = |asked, product| matches(&parse(asked).unwrap(), &parse(product).unwrap());
        assert_eq!(parse("NVIDIA GB200").unwrap(), "nvidia_gb200");
        assert!(means("GB200", "NVIDIA GB200") && means("nvidia_gb200", "NVIDIA GB200"));
        assert!(means("h100_80gb", "NVIDIA H100 80GB HBM3") && means("a100", "NVIDIA A100-SXM4-80GB"));
        assert!(!means("b200", "NVIDIA GB200") && !means("a10", "NVIDIA A100-SXM4-80GB"));
    }

    #[test]
    fn what_is_no_type_is_refused() {
        for bad in ["", "gb200:4", "a,b", "é", "a\nb", &"a".repeat(129)] {
            assert!(parse(bad).unwrap_err().0.contains("is not a GPU type"), "{bad}");
        }
    }
}
