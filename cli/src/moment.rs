//! A time to come, as people and Slurm write it: `--begin`, and a reservation's `--start`.

use std::time::Duration;

use jiff::civil::{DateTime, Time, time};
use jiff::{Timestamp, ZonedDateTime};
use rackem_client::api::Moment;
use rackem_client::api::moment::When;
use rackem_text::{Span, excerpt};

/// Slurm's names for times of day.
const HOURS: [(&str, i8); 5] = [("midnight", 0), ("elevenses", 11), ("noon", 12), ("fika", 15), ("teatime", 16)];

/// A relative time stays relative, so that a retry is the same request.
pub fn parse(text: &str) -> Result<Moment, String> {
    read(text, &ZonedDateTime::now()).map(|when| Moment { when: Some(when) })
}

fn read(text: &str, now: &ZonedDateTime) -> Result<When, String> {
    let lower = text.trim().to_lowercase();
    if let Some(after) = relative(&lower) {
        return Ok(When::After(Duration::from(after).try_into().unwrap_or_default()));
    }
    let at = text.trim().parse::<Timestamp>().ok();
    let at = at.or_else(|| now.time_zone().to_timestamp(local(&lower, now.datetime())?).ok()).ok_or_else(|| {
        format!("{:?} is not a time; write now, +2h, 16:00, tomorrow or such as 2030-01-31T09:00", excerpt(text, 40))
    })?;
    Ok(When::At(prost_types::Timestamp { seconds: at.as_second(), nanos: at.subsec_nanosecond() }))
}

fn relative(text: &str) -> Option<Span> {
    let rest = text.strip_prefix("now").unwrap_or(text).trim_start();
    let Some(length) = rest.strip_prefix('+').map(str::trim) else {
        return if text == "now" { Some(Span::ZERO) } else { text.parse().ok() };
    };
    let weeks = || length.trim_end_matches('s').strip_suffix("week")?.trim().parse::<u16>().ok();
    let seconds = || length.parse::<u32>().ok().map(|seconds| Span::secs(seconds.into()));
    let span = length.parse().ok().or_else(seconds).or_else(|| weeks().map(|weeks| Span::days(7 * u64::from(weeks))));
    span.filter(|span| *span <= Span::MAX)
}

fn local(text: &str, now: DateTime) -> Option<DateTime> {
    let (today, tomorrow) = (now.date(), now.date().tomorrow().ok()?);
    match (text, time_of_day(text)) {
        ("today", _) => Some(today.into()),
        ("tomorrow", _) => Some(tomorrow.into()),
        (_, Some(time)) => Some(if time > now.time() { today } else { tomorrow }.to_datetime(time)),
        _ => text.parse().ok().filter(|_| text.contains('-')),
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
            assert_eq!(read(text, &now), Ok(When::After(prost_types::Duration { seconds, nanos: 0 })), "{text}");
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
            let seconds = expected.parse::<Timestamp>().unwrap().as_second();
            assert_eq!(read(text, &now), Ok(When::At(prost_types::Timestamp { seconds, nanos: 0 })), "{text}");
        }
        for bad in ["", "90", "now-1h", "now+", "25:00", "13pm", "01/02/2030", "2030-02-30", "now+9999weeks", "soon"] {
            assert!(read(bad, &now).is_err(), "{bad}");
        }
    }
}
