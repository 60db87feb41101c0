//! Sizes of memory and rates of network bandwidth.

use crate::{Error, excerpt};

pub const MIB: u64 = 1 << 20;

/// A decimal such as `1.5`, times `unit`, rounded up; saturates instead of overflowing.
pub(crate) fn scaled(number: &str, unit: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = format!("{whole}{fraction}");
    if digits.is_empty() || digits.len() > 24 || !digits.bytes().all(|b| b.is_ascii_digit()) {
        return None;
    }
    let value = digits.parse::<u128>().ok()?.saturating_mul(unit.into());
    Some(value.div_ceil(10u128.pow(fraction.len() as u32)).try_into().unwrap_or(u64::MAX))
}

/// Reads `512M`, `64GiB` or `1.5T` as bytes. Units are powers of 1024, and a bare number is MiB, as in Slurm.
pub fn parse_size(text: &str) -> Result<u64, Error> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let shift = match unit.to_ascii_lowercase().as_str() {
        "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "" | "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        "t" | "tb" | "tib" => Some(40),
        _ => None,
    };
    shift
        .and_then(|shift| scaled(number.trim(), 1 << shift))
        .filter(|bytes| *bytes <= 1 << 50)
        .ok_or_else(|| Error(format!("{:?} is not a size; write 512M, 64G or 1.5T, up to 1024T", excerpt(text, 40))))
}

/// Prints bytes in the largest unit that loses nothing, rounding down to MiB at worst.
pub fn show_size(bytes: u64) -> String {
    match bytes / MIB {
        0 => format!("{bytes}B"),
        mib if mib % (1 << 20) == 0 => format!("{}T", mib >> 20),
        mib if mib % (1 << 10) == 0 => format!("{}G", mib >> 10),
        mib => format!("{mib}M"),
    }
}

/// Reads a number of Gbit/s, such as `400` or `12.5`, as Mbit/s.
pub fn parse_bandwidth(text: &str) -> Result<u64, Error> {
    scaled(text.trim(), 1_000).filter(|mbit| *mbit <= 1_000_000_000).ok_or_else(|| {
        Error(format!("{:?} is not a bandwidth; write a number of Gbit/s, such as 400 or 12.5", excerpt(text, 40)))
    })
}

/// Prints Mbit/s as Gbit/s.
pub fn show_bandwidth(mbit: u64) -> String {
    let number = format!("{}.{:03}", mbit / 1_000, mbit % 1_000);
    format!("{} Gbit/s", number.trim_end_matches('0').trim_end_matches('.'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for (text, bytes, shown) in
            [("512", 512 * MIB, "512M"), ("64 GiB", 64 << 30, "64G"), ("1.5t", 3 << 39, "1536G"), ("1k", 1024, "1024B")]
        {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
            assert_eq!(show_size(bytes), shown);
        }
        for bad in ["", "G", "-1G", "1X", "1e3", "2000T", "1.2.3G"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn bandwidths() {
        assert_eq!(parse_bandwidth("12.5"), Ok(12_500));
        assert_eq!(show_bandwidth(12_500), "12.5 Gbit/s");
        assert_eq!(show_bandwidth(400_000), "400 Gbit/s");
        assert!(parse_bandwidth("fast").is_err());
    }
}
