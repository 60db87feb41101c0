//! The time limits that a rule is for.

use std::fmt;

use rackem_text::{Span, excerpt};
use serde::{Deserialize, Deserializer, Serialize, de};

/// How a job with no time limit compares: above every limit.
const ENDLESS: Span = Span(u64::MAX);

/// Written `"1h"`, `"1h-4h"`, `"-30m"`, `"4h-"` or `"none"`. Both ends are in it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct TimeRange {
    pub low: Span,
    pub high: Span,
}

impl TimeRange {
    pub fn contains(&self, limit: Option<Span>) -> bool {
        (self.low..=self.high).contains(&limit.unwrap_or(ENDLESS))
    }

    fn parse(text: &str) -> Option<TimeRange> {
        if text.eq_ignore_ascii_case("none") {
            return Some(TimeRange { low: ENDLESS, high: ENDLESS });
        }
        let (low, high) = text.split_once('-').unwrap_or((text, text));
        let end = |text: &str, open: Span| match text.trim() {
            "" => Some(open),
            "0" => Some(Span::ZERO),
            // Slurm's `1-12` is a day and a half, so an end with no unit is not guessed at.
            text if !text.ends_with(char::is_alphabetic) => None,
            text => Span::unambiguous(toml::Value::String(text.to_owned())).ok(),
        };
        let range = TimeRange { low: end(low, Span::ZERO)?, high: end(high, ENDLESS)? };
        (!text.is_empty() && range.low <= range.high).then_some(range)
    }
}

impl fmt::Display for TimeRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let TimeRange { low, high } = *self;
        if low == ENDLESS {
            f.write_str("none")
        } else if high == ENDLESS {
            write!(f, "{low}-")
        } else if low == high {
            write!(f, "{low}")
        } else if low == Span::ZERO {
            write!(f, "-{high}")
        } else {
            write!(f, "{low}-{high}")
        }
    }
}

impl<'de> Deserialize<'de> for TimeRange {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<TimeRange, D::Error> {
        let text = String::deserialize(from)?;
        TimeRange::parse(text.trim()).ok_or_else(|| {
            de::Error::custom(format!(
                "{:?} is not a time limit such as \"1h\", a range such as \"1h-4h\" or \"4h-\", or \"none\"",
                excerpt(&text, 40)
            ))
        })
    }
}
