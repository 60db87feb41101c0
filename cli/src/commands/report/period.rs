//! A report's period as people write it, and where its hours, days, weeks and months begin.

use std::str::FromStr;
use std::time::Duration;

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan, ZonedDateTime};
use rackem_text::Span;

/// The API's limit: 100 days of hours.
const MAX_CUTS: usize = 2_400;

#[derive(Debug, Clone, Copy)]
pub enum Moment {
    Ago(Span),
    At(Timestamp),
    Local(DateTime),
}

impl FromStr for Moment {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Moment, Self::Err> {
        let (text, lower) = (text.trim(), text.trim().to_lowercase());
        let ago = lower.trim_start_matches("now").trim_start().trim_start_matches('-').trim_end_matches("ago");
        let ago = if lower == "now" { Ok(Span::ZERO) } else { ago.parse() };
        let moment =
            ago.map(Moment::Ago).or_else(|_| text.parse().map(Moment::At)).or_else(|_| text.parse().map(Moment::Local));
        moment.map_err(|_| "write how long ago, such as 7d or 12h, or a time such as 2030-01-31 or 2030-01-31T09:00Z")
    }
}

impl Moment {
    /// By this host's clock and time zone.
    pub fn to_wire(self) -> Result<prost_types::Timestamp, String> {
        self.at(Timestamp::now(), &TimeZone::system()).map(super::wire)
    }

    fn at(self, now: Timestamp, zone: &TimeZone) -> Result<Timestamp, String> {
        match self {
            Moment::Ago(span) => now.checked_sub(Duration::from(span)),
            Moment::At(at) => Ok(at),
            Moment::Local(time) => zone.to_timestamp(time),
        }
        .map_err(|error| error.to_string())
    }
}

pub fn resolve(
    since: Option<Moment>,
    until: Option<Moment>,
    now: Timestamp,
    zone: &TimeZone,
) -> Result<(Timestamp, Timestamp), String> {
    let until = until.map_or(Ok(now), |until| until.at(now, zone))?.min(now);
    let since = since.map_or_else(|| Moment::Ago(Span::days(7)).at(until, zone), |since| since.at(now, zone))?;
    if since >= until {
        return Err(format!("the period is empty: it would run from {since:.0} to {until:.0}"));
    }
    Ok((since, until))
}

#[derive(Clone, Copy)]
pub enum Step {
    Hour,
    Day,
    /// From Monday.
    Week,
    Month,
}

impl Step {
    fn next_after(self, time: &ZonedDateTime) -> Result<ZonedDateTime, jiff::Error> {
        let date = match self {
            Step::Hour => {
                return time.checked_add((3_600 - 60 * i32::from(time.minute()) - i32::from(time.second())).seconds());
            }
            Step::Day => time.date().tomorrow(),
            Step::Week => time.date().nth_weekday(1, jiff::civil::Weekday::Monday),
            Step::Month => time.date().last_of_month().tomorrow(),
        };
        date?.to_zoned_datetime(time.time_zone().clone())
    }
}

/// In Unix seconds.
pub fn cuts(since: Timestamp, until: Timestamp, step: Step, zone: &TimeZone) -> Result<Vec<u64>, String> {
    let first = since.max(Timestamp::UNIX_EPOCH).to_zoned_datetime(zone.clone());
    let all =
        std::iter::successors(Some(first), |time| step.next_after(time).ok()).skip(1).map(|time| time.timestamp());
    let cuts: Vec<u64> = all.take_while(|at| *at < until).take(MAX_CUTS + 1).map(|at| at.as_second() as u64).collect();
    if cuts.len() > MAX_CUTS {
        return Err(format!("that would be more than {MAX_CUTS} rows; shorten the period, or group by a longer time"));
    }
    Ok(cuts)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn zone() -> TimeZone {
        TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap()
    }

    fn at(text: &str) -> Timestamp {
        text.parse().unwrap()
    }

    #[test]
    fn a_period_is_relative_absolute_or_local() {
        let now = at("2030-01-31T12:00Z");
        let period = |since: &str, until: &str| resolve(since.parse().ok(), until.parse().ok(), now, &zone());
        for since in ["2d", "-2d", "now-48h", "2 days ago", "2030-01-29T12:00Z", "2030-01-29 13:00"] {
            assert_eq!(period(since, "now"), Ok((at("2030-01-29T12:00Z"), now)), "{since}");
        }
        assert_eq!(period("", "2030-01-10"), Ok((at("2030-01-02T23:00Z"), at("2030-01-09T23:00Z"))));
        assert!(period("1d", "2d").is_err() && period("2031-01-01", "2032-01-01").is_err());
        assert!(["7", "+7d", "01/02/2030", ""].iter().all(|bad| bad.parse::<Moment>().is_err()));
    }

    #[test]
    fn rows_follow_the_local_calendar() {
        let cuts = |since, until, step| {
            let cuts = cuts(at(since), at(until), step, &zone())?;
            Ok::<_, String>(cuts.into_iter().map(|cut| Timestamp::from_second(cut as i64).unwrap()).collect::<Vec<_>>())
        };
        // The clocks go forward on Sunday the 31st.
        let (saturday, midnights) = ("2030-03-30T10:20Z", ["2030-03-30T23:00Z", "2030-03-31T22:00Z"].map(at));
        assert_eq!(cuts(saturday, "2030-04-01T12:00Z", Step::Day).unwrap(), midnights);
        assert_eq!(cuts(saturday, "2030-04-07T12:00Z", Step::Week).unwrap(), midnights[1..]);
        assert_eq!(cuts(saturday, "2030-04-30T12:00Z", Step::Month).unwrap(), midnights[1..]);
        assert_eq!(cuts(saturday, "2030-03-30T12:00Z", Step::Hour).unwrap(), [at("2030-03-30T11:00Z")]);
        assert!(cuts(saturday, "2031-01-01T00:00Z", Step::Hour).is_err());
    }
}
