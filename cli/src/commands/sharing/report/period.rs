//! A report's period as people write it, and where its hours, days, weeks and months begin.

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ToSpan, ZonedDateTime};
use rackem_text::moment::{self, Tense};

/// The API's limit: 100 days of hours.
const MAX_CUTS: usize = 2_400;

const USUAL_LENGTH: SignedDuration = SignedDuration::from_hours(7 * 24);

/// One end of a period, by this host's clock and time zone.
pub fn end(text: &str) -> Result<Timestamp, rackem_text::Error> {
    let now = ZonedDateTime::now();
    Ok(moment::parse(text, Tense::Past, &now)?.resolve(now.timestamp()))
}

pub fn resolve(
    since: Option<Timestamp>,
    until: Option<Timestamp>,
    now: Timestamp,
) -> Result<(Timestamp, Timestamp), String> {
    let until = until.unwrap_or(now).min(now);
    let since = since.unwrap_or(until.checked_sub(USUAL_LENGTH).unwrap_or(Timestamp::MIN));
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
    fn a_period_is_a_week_and_ends_by_now() {
        let (now, earlier, later) = (at("2030-01-31T12:00Z"), at("2030-01-10T00:00Z"), at("2031-01-01T00:00Z"));
        assert_eq!(resolve(None, Some(earlier), now), Ok((at("2030-01-03T00:00Z"), earlier)));
        assert_eq!(resolve(Some(earlier), Some(later), now), Ok((earlier, now)));
        assert!(resolve(Some(now), Some(earlier), now).is_err() && resolve(Some(later), None, now).is_err());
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
