//! How sacct writes times, durations, counts and resources.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use rackem_text::Span;

use crate::notes::{Bad, quote};
use crate::table::Row;

/// The ways in which it says that there is no value.
const NOTHING: [&str; 7] = ["Unknown", "None", "N/A", "UNLIMITED", "Partition_Limit", "INVALID", "(null)"];

fn cell<T>(row: &Row, column: &str, what: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>, Bad> {
    let text = row.text(column).filter(|text| !NOTHING.iter().any(|word| word.eq_ignore_ascii_case(text)));
    text.map(|text| parse(text).ok_or_else(|| row.bad(column, format!("{} is not {what}", quote(text))))).transpose()
}

/// In seconds. A time with no offset is taken for UTC, since only differences matter.
pub fn time(row: &Row, column: &str) -> Result<Option<i64>, Bad> {
    let what = "a time such as 2030-01-31T09:00:00; export with SLURM_TIME_FORMAT unset or %s";
    cell(row, column, what, |text| {
        let local = || TimeZone::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
        let written = || text.parse().ok().or_else(local).filter(|_| text.contains(':')).map(Timestamp::as_second);
        // Fewer digits would be a spreadsheet's count of days.
        text.parse::<u32>().ok().filter(|seconds| *seconds >= 100_000_000).map(i64::from).or_else(written)
    })
}

/// In seconds.
pub fn duration(row: &Row, column: &str) -> Result<Option<u64>, Bad> {
    cell(row, column, "a duration such as 1-02:30:00 or 02:30:00", |text| {
        let is_clock = text.contains(':') && !text.contains(char::is_alphabetic);
        Span::parse_time_limit(text).ok().filter(|_| is_clock).map(|span| span.map_or(0, |span| span.0 / 1_000))
    })
}

/// In seconds.
pub fn minutes(row: &Row, column: &str) -> Result<Option<u64>, Bad> {
    cell(row, column, "a number of minutes", |text| Some(u64::from(plain(text)?) * 60))
}

fn plain(text: &str) -> Option<u32> {
    crate::number::whole(text, 0..=u32::MAX.into()).ok()?.try_into().ok()
}

/// Without `--noconvert`, 1024 is written `1K` and 1536 `1.50K`.
fn abbreviated(text: &str) -> Option<u32> {
    let Some(number) = text.strip_suffix(['K', 'k']) else { return plain(text) };
    number
        .parse::<f64>()
        .ok()
        .filter(|number| (0.0..1e6).contains(number))
        .map(|number| (number * 1024.0).round() as u32)
}

pub fn count(row: &Row, column: &str) -> Result<Option<u32>, Bad> {
    cell(row, column, "a count", abbreviated)
}

/// The GPUs and the nodes in a list such as `cpu=8,gres/gpu:b200=4,gres/gpu=4,node=1`.
pub fn resources(row: &Row, column: &str) -> Result<(u32, Option<u32>), Bad> {
    let found = cell(row, column, "a list of resources such as gres/gpu=8,node=2", |text| {
        let (mut total, mut typed, mut nodes) = (None, 0u32, None);
        for item in text.split(',') {
            let (name, amount) = item.split_once('=')?;
            match name.trim().to_lowercase().as_str() {
                "gres/gpu" => total = Some(abbreviated(amount.trim())?),
                name if name.starts_with("gres/gpu:") => typed = typed.checked_add(abbreviated(amount.trim())?)?,
                "node" => nodes = Some(abbreviated(amount.trim())?),
                _ => {}
            }
        }
        // Where both are given, the types are parts of the total.
        Some((total.unwrap_or(typed), nodes))
    })?;
    Ok(found.unwrap_or_default())
}
