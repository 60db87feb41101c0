//! Dates and durations as Slurm prints them.

pub fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

/// Local time, or as `SLURM_TIME_FORMAT` says.
pub fn date(seconds: Option<i64>, otherwise: &str) -> String {
    let Some(time) = seconds.and_then(|seconds| jiff::Timestamp::from_second(seconds).ok()) else {
        return otherwise.into();
    };
    let time = time.to_zoned_datetime(jiff::tz::TimeZone::system());
    let asked = std::env::var("SLURM_TIME_FORMAT").ok().filter(|format| format.contains('%'));
    (asked.and_then(|format| jiff::fmt::strtime::format(format, &time).ok()))
        .unwrap_or_else(|| time.strftime("%Y-%m-%dT%H:%M:%S").to_string())
}

/// `00:05:00` or `1-00:05:00`, as in sacct and scontrol. `None` is no limit.
pub fn clock(seconds: Option<i64>) -> String {
    let Some(seconds) = seconds.map(|seconds| seconds.max(0)) else { return "UNLIMITED".into() };
    let days = if seconds >= 86_400 { format!("{}-", seconds / 86_400) } else { String::new() };
    format!("{days}{:02}:{:02}:{:02}", seconds / 3_600 % 24, seconds / 60 % 60, seconds % 60)
}

/// `5:00` or `1:05:00`, as in squeue and sinfo.
pub fn short_clock(seconds: Option<i64>) -> String {
    let full = clock(seconds);
    let short = full.strip_prefix("00:").unwrap_or(&full);
    short.strip_prefix('0').unwrap_or(short).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_print_both_ways() {
        for (seconds, short, full) in [
            (0, "0:00", "00:00:00"),
            (605, "10:05", "00:10:05"),
            (3_600, "1:00:00", "01:00:00"),
            (90_000, "1-01:00:00", "1-01:00:00"),
        ] {
            assert_eq!((short_clock(Some(seconds)).as_str(), clock(Some(seconds)).as_str()), (short, full));
        }
    }
}
