//! A point in time, as people and Slurm write it: `--begin`, a reservation's start, and the ends of a period.

use std::time::Duration;

use jiff::civil::{DateTime, Time, time};
use jiff::{Timestamp, ZonedDateTime};

use crate::{Error, Span, excerpt};

/// Slurm's names for times of day.
const HOURS: [(&str, i8); 5] = [("midnight", 0), ("elevenses", 11), ("noon", 12), ("fika", 15), ("teatime", 16)];
/// Slurm's, of which any beginning will do.
const UNITS: [(&str, u64); 5] =
    [("seconds", 1), ("minutes", 60), ("hours", 3_600), ("days", 86_400), ("weeks", 604_800)];

/// Which way a time lies if the text does not say.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tense {
    /// `2h` is two hours from now, and `9:30` is the next such time.
    Future,
    /// `2h` is two hours ago, and `9:30` is today's.
    Past,
}

/// A relative time stays relative, so that a retry is the same request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    After(Span),
    Ago(Span),
    At(Timestamp),
}

impl Moment {
    pub fn resolve(self, now: Timestamp) -> Timestamp {
        match self {
            Moment::After(span) => now.checked_add(Duration::from(span)).unwrap_or(Timestamp::MAX),
            Moment::Ago(span) => now.checked_sub(Duration::from(span)).unwrap_or(Timestamp::MIN),
            Moment::At(at) => at,
        }
    }
}

/// A time with no offset is in the zone of `now`.
pub fn parse(text: &str, tense: Tense, now: &ZonedDateTime) -> Result<Moment, Error> {
    crate::span::refuse_months(text)?;
    let lower = text.trim().to_lowercase();
    let in_zone = || now.time_zone().to_timestamp(local(&lower, tense, now.datetime())?).ok();
    let absolute = || text.trim().parse().ok().or_else(in_zone).map(Moment::At);
    relative(&lower, tense).or_else(absolute).ok_or_else(|| {
        let examples = match tense {
            Tense::Future => "now, +2h, 16:00, tomorrow",
            Tense::Past => "7d, now-12h, 09:00, yesterday",
        };
        Error(format!("{:?} is not a time; write {examples} or such as 2030-01-31T09:00", excerpt(text, 40)))
    })
}

fn relative(text: &str, tense: Tense) -> Option<Moment> {
    let from_now = text.strip_prefix("now").map(str::trim_start);
    let rest = from_now.unwrap_or(text);
    match (tense, rest.split_at_checked(1)) {
        (_, None) if from_now == Some("") => Some(Moment::After(Span::ZERO)),
        (Tense::Future, Some(("+", rest))) => offset(rest).map(Moment::After),
        (Tense::Past, Some(("+", rest))) if from_now.is_some() => offset(rest).map(Moment::After),
        (Tense::Past, Some(("-", rest))) => offset(rest).map(Moment::Ago),
        (Tense::Future, _) => text.parse().ok().map(Moment::After),
        (Tense::Past, _) => text.trim_end_matches("ago").parse().ok().map(Moment::Ago),
    }
}

/// What follows a sign: a duration, or a number of Slurm's units.
fn offset(text: &str) -> Option<Span> {
    let text = text.trim();
    let slurms = || {
        let (count, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let (_, seconds) = UNITS.into_iter().find(|(name, _)| name.starts_with(unit))?;
        Some(Span::secs(u64::from(count.trim().parse::<u32>().ok()?) * seconds))
    };
    text.parse().ok().or_else(slurms).filter(|span| *span <= Span::MAX)
}

fn local(text: &str, tense: Tense, now: DateTime) -> Option<DateTime> {
    let (today, tomorrow) = (now.date(), now.date().tomorrow().ok()?);
    match (text, time_of_day(text)) {
        ("yesterday", _) if tense == Tense::Past => Some(today.yesterday().ok()?.into()),
        ("today", _) => Some(today.into()),
        ("tomorrow", _) => Some(tomorrow.into()),
        (_, Some(time)) if tense == Tense::Future && time <= now.time() => Some(tomorrow.to_datetime(time)),
        (_, Some(time)) => Some(today.to_datetime(time)),
        // Eight digits alone may as well be a number of seconds.
        _ => text.parse().ok().filter(|_| tense == Tense::Past || text.contains('-')),
    }
}

fn time_of_day(text: &str) -> Option<Time> {
    if let Some((_, hour)) = HOURS.iter().find(|(name, _)| *name == text) {
        return Some(time(*hour, 0, 0, 0));
    }
    let half = [("am", 0), ("pm", 12)].into_iter().find_map(|(end, hours)| Some((text.strip_suffix(end)?, hours)));
    let fields = half.map_or(text, |(clock, _)| clock.trim_end()).split(':');
    let (hour, minute, second) = match fields.map(|field| field.parse().ok()).collect::<Option<Vec<i8>>>()?[..] {
        [hour] if half.is_some() => (hour, 0, 0),
        [hour, minute] => (hour, minute, 0),
        [hour, minute, second] => (hour, minute, second),
        _ => return None,
    };
    let hour = half.map_or(Some(hour), |(_, hours)| (1..=12).contains(&hour).then_some(hour % 12 + hours))?;
    Time::new(hour, minute, second, 0).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_relative_local_or_absolute() {
        let zone = jiff::tz::TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = "2030-01-31T12:00Z".parse::<Timestamp>().unwrap().to_zoned_datetime(zone);
        for (text, seconds) in [
            ("NOW", 0),
            ("now+90", 90),
            ("now + 1hour", 3_600),
            ("+2h", 7_200),
            ("2h", 7_200),
            ("now+2weeks", 1_209_600),
        ] {
            assert_eq!(parse(text, Tense::Future, &now), Ok(Moment::After(Span::secs(seconds))), "{text}");
        }
        for (text, expected) in [
            ("16:00", "2030-01-31T15:00Z"),
            ("4:00:30 PM", "2030-01-31T15:00:30Z"),
            ("9:30", "2030-02-01T08:30Z"),
            ("12am", "2030-01-31T23:00Z"),
            ("noon", "2030-02-01T11:00Z"),
            ("midnight", "2030-01-31T23:00Z"),
            ("Tomorrow", "2030-01-31T23:00Z"),
            ("2030-07-01", "2030-06-30T22:00Z"),
            ("2030-02-03T09:00", "2030-02-03T08:00Z"),
            ("2030-02-03T09:00:00-05:00", "2030-02-03T14:00Z"),
        ] {
            assert_eq!(parse(text, Tense::Future, &now), Ok(Moment::At(expected.parse().unwrap())), "{text}");
        }
        for bad in ["", "90", "now-1h", "now+", "25:00", "13pm", "01/02/2030", "2030-02-30", "now+9999weeks", "soon"] {
            assert!(parse(bad, Tense::Future, &now).is_err(), "{bad}");
        }
        for (text, hours_ago) in [
            ("now", 0),
            ("2d", 48),
            ("-2d", 48),
            ("now-48h", 48),
            ("2 days ago", 48),
            ("NOW-7200", 2),
            ("now-1w", 168),
            ("now+1hour", -1),
            ("today", 13),
            ("yesterday", 37),
            ("9:00", 4),
            ("2030-01-29T12:00Z", 48),
            ("2030-01-29 13:00", 48),
        ] {
            let at = parse(text, Tense::Past, &now).unwrap().resolve(now.timestamp());
            assert_eq!(now.timestamp().as_second() - at.as_second(), hours_ago * 3_600, "{text}");
        }
        for text in ["3M", "now-3M", "+1M", "3 M ago"] {
            assert!(parse(text, Tense::Past, &now).unwrap_err().0.contains("minutes or months"), "{text}");
        }
        for bad in ["", "7", "+7d", "01/02/2030", "now-2years", "soon"] {
            assert!(parse(bad, Tense::Past, &now).is_err(), "{bad}");
        }
    }
}
