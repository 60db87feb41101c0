//! Lengths of time: `90s`, `1h30m`, and Slurm's forms for time limits.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, de};

use crate::quantity::scaled;
use crate::{Error, excerpt};

/// A length of time in whole milliseconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Span(pub u64);

const UNITS: [(&[&str], u64); 5] = [
    (&["d", "day", "days"], 86_400_000),
    (&["h", "hr", "hour", "hours"], 3_600_000),
    (&["m", "min", "minute", "minutes"], 60_000),
    (&["s", "sec", "second", "seconds"], 1_000),
    (&["ms"], 1),
];

impl Span {
    pub const ZERO: Span = Span(0);
    /// The longest span that anyone may ask for: ten years.
    pub const MAX: Span = Span::days(3_650);

    pub const fn secs(n: u64) -> Span {
        Span(n * 1_000)
    }

    pub const fn minutes(n: u64) -> Span {
        Span(n * 60_000)
    }

    pub const fn days(n: u64) -> Span {
        Span(n * 86_400_000)
    }

    /// Reads a job's time limit, in our form or one of Slurm's. `None` means no limit.
    pub fn parse_time_limit(text: &str) -> Result<Option<Span>, Error> {
        let text = text.trim();
        if ["-1", "infinite", "unlimited"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
            return Ok(None);
        }
        let span = if text.contains(|c: char| c.is_ascii_alphabetic()) {
            text.parse()?
        } else {
            slurm_form(text).ok_or_else(|| {
                Error(format!(
                    "{:?} is not a time limit; write 90s, 30m or 8h, or M, M:S, H:M:S, D-H, D-H:M or D-H:M:S",
                    excerpt(text, 40)
                ))
            })?
        };
        Ok(Some(span.within_limit(text)?).filter(|span| span.0 > 0))
    }

    fn within_limit(self, text: &str) -> Result<Span, Error> {
        if self > Span::MAX {
            return Err(Error(format!("{:?} is longer than the limit of {}", excerpt(text, 40), Span::MAX)));
        }
        Ok(self)
    }
}

fn slurm_form(text: &str) -> Option<Span> {
    let number = |digits: &str| digits.bytes().all(|b| b.is_ascii_digit()).then(|| digits.parse::<u32>().ok())?;
    let (days, clock) = match text.split_once('-') {
        Some((days, clock)) => (Some(u64::from(number(days)?)), clock),
        None => (None, text),
    };
    let fields: Vec<u64> = clock.split(':').map(|field| number(field).map(u64::from)).collect::<Option<_>>()?;
    let (hours, minutes, seconds) = match (days, fields.as_slice()) {
        (None, &[m]) => (0, m, 0),
        (None, &[m, s]) => (0, m, s),
        (Some(_), &[h]) => (h, 0, 0),
        (Some(_), &[h, m]) => (h, m, 0),
        (_, &[h, m, s]) => (h, m, s),
        _ => return None,
    };
    Some(Span::secs(((days.unwrap_or(0) * 24 + hours) * 60 + minutes) * 60 + seconds))
}

fn unit_form(mut rest: &str) -> Option<Span> {
    let mut total = None;
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(|c: char| c.is_ascii_alphabetic())?);
        let (unit, after) = after.split_at(after.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(after.len()));
        let (_, millis) = UNITS.iter().find(|(names, _)| names.iter().any(|name| name.eq_ignore_ascii_case(unit)))?;
        total = Some(total.unwrap_or(0u64).saturating_add(scaled(number.trim(), *millis)?));
        rest = after;
    }
    total.map(Span)
}

fn in_any_case(text: &str) -> Result<Span, Error> {
    let text = text.trim();
    let span = if text == "0" { Some(Span::ZERO) } else { unit_form(text) };
    span.ok_or_else(|| Error(format!("{:?} is not a duration; write 90s, 30m, 8h or 7d", excerpt(text, 40))))?
        .within_limit(text)
}

/// Refuses `6M`, which many write for six months. After a larger unit, as in `1H30M`, it can only be minutes.
pub(crate) fn refuse_months(text: &str) -> Result<(), Error> {
    let from_number = text.trim_start_matches(|c: char| !c.is_ascii_digit());
    if from_number.split(|c: char| !c.is_ascii_alphabetic()).find(|unit| !unit.is_empty()) == Some("M") {
        let text = excerpt(text.trim(), 40);
        return Err(Error(format!("{text:?} could mean minutes or months; write minutes as 6m, or days as 180d")));
    }
    Ok(())
}

impl FromStr for Span {
    type Err = Error;

    fn from_str(text: &str) -> Result<Span, Error> {
        let span = in_any_case(text)?;
        refuse_months(text)?;
        Ok(span)
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0 {
            return f.write_str("0s");
        }
        let mut rest = self.0;
        for (names, millis) in UNITS {
            if rest >= millis {
                write!(f, "{}{}", rest / millis, names[0])?;
                rest %= millis;
            }
        }
        Ok(())
    }
}

/// Reads a string with this parser.
struct Text(fn(&str) -> Result<Span, Error>);

impl de::Visitor<'_> for Text {
    type Value = Span;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a quoted duration with its unit, such as \"90s\" or \"8h\"")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Span, E> {
        self.0(text).map_err(E::custom)
    }
}

impl Span {
    /// For a setting that someone could want to be months long. It refuses all that [`FromStr`] does.
    pub fn unambiguous<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Span, D::Error> {
        deserializer.deserialize_str(Text(Span::from_str))
    }
}

/// For a daemon's timeouts and intervals, where `5M` can only be minutes.
impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Span, D::Error> {
        deserializer.deserialize_str(Text(in_any_case))
    }
}

impl From<Span> for Duration {
    fn from(span: Span) -> Duration {
        Duration::from_millis(span.0)
    }
}

impl From<Duration> for Span {
    fn from(duration: Duration) -> Span {
        Span(duration.as_millis().try_into().unwrap_or(u64::MAX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_and_print() {
        for (text, millis, printed) in [
            ("90s", 90_000, "1m30s"),
            ("8H", 28_800_000, "8h"),
            (" 1h 30 min ", 5_400_000, "1h30m"),
            ("1.5h", 5_400_000, "1h30m"),
            ("1H30M", 5_400_000, "1h30m"),
            ("6 MIN", 360_000, "6m"),
            ("250ms", 250, "250ms"),
            ("0", 0, "0s"),
        ] {
            assert_eq!(text.parse(), Ok(Span(millis)), "{text}");
            assert_eq!(Span(millis).to_string(), printed);
            assert_eq!(printed.parse(), Ok(Span(millis)));
        }
        for bad in ["", "30", "s", "-5s", "1h30", "3 weeks", "1,5h", "99999999999999999999999d", "3651d"] {
            assert!(bad.parse::<Span>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_capital_m_is_not_guessed_at() {
        for text in ["6M", " 1.5 M ", "6M2d"] {
            assert!(text.parse::<Span>().unwrap_err().0.contains("minutes or months"), "{text}");
            assert!(Span::parse_time_limit(text).is_err(), "{text}");
        }
        assert_eq!(Span::deserialize(toml::Value::from("5M")), Ok(Span::minutes(5)));
        assert!(Span::unambiguous(toml::Value::from("5M")).is_err());
    }

    #[test]
    fn time_limits_take_slurms_forms() {
        for (text, seconds) in
            [("5", 300), ("5:30", 330), ("1:0:0", 3600), ("2-3", 183_600), ("1-0:30", 88_200), ("0-02:00:01", 7201)]
        {
            assert_eq!(Span::parse_time_limit(text), Ok(Some(Span::secs(seconds))), "{text}");
        }
        for none in ["0", "0:00", "0s", "-1", "UNLIMITED", "infinite"] {
            assert_eq!(Span::parse_time_limit(none), Ok(None), "{none}");
        }
        for bad in ["", "1.5", "1:", ":30", "1:2:3:4", "1-2-3", "+5", "-5", "1-", "9999-0"] {
            assert!(Span::parse_time_limit(bad).is_err(), "{bad}");
        }
    }
}
