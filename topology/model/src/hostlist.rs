//! Slurm's hostlists, both ways: `r[1-2]t[01-18]` and the names that it stands for.

use std::fmt::Write;

use crate::{Error, NodeName};

/// The most names that one hostlist may stand for.
pub const MAX_NAMES: usize = 1_000_000;
/// The longest name in a hostlist.
pub const MAX_NAME_BYTES: usize = 253;

struct Range {
    low: u64,
    high: u64,
    width: usize,
}

enum Part<'a> {
    Text(&'a str),
    Group(Vec<Range>),
}

impl Part<'_> {
    fn choices(&self) -> u64 {
        match self {
            Part::Text(_) => 1,
            Part::Group(ranges) => ranges.iter().fold(0, |sum, range| sum.saturating_add(range.high - range.low + 1)),
        }
    }

    fn longest(&self) -> usize {
        match self {
            Part::Text(text) => text.len(),
            Part::Group(ranges) => ranges.iter().map(|r| r.width.max(r.high.to_string().len())).max().unwrap_or(0),
        }
    }
}

/// The names in a hostlist, in its order, with any duplicates. The last bracket group varies fastest.
pub fn expand(list: &str) -> Result<Vec<String>, Error> {
    let fail = |cause: String| {
        let shown: String = list.chars().take(60).collect();
        Error(format!("bad hostlist {shown:?}{}: {cause}", if shown.len() < list.len() { "..." } else { "" }))
    };
    let items = parse(list).map_err(fail)?;
    let size = |item: &Vec<Part>| item.iter().fold(1u64, |product, part| product.saturating_mul(part.choices()));
    if items.iter().map(size).fold(0, u64::saturating_add) > MAX_NAMES as u64 {
        return Err(fail(format!("it stands for more than the limit of {MAX_NAMES} names")));
    }
    if items.iter().any(|item| item.iter().map(Part::longest).sum::<usize>() > MAX_NAME_BYTES) {
        return Err(fail(format!("a name is longer than the limit of {MAX_NAME_BYTES} bytes")));
    }
    Ok(items.iter().flat_map(|item| names_of(item)).collect())
}

/// [`expand`], for names that must be nodes'.
pub fn nodes(list: &str) -> Result<Vec<NodeName>, Error> {
    expand(list)?.iter().map(|name| name.parse()).collect()
}

fn names_of(item: &[Part]) -> Vec<String> {
    let mut names = vec![String::new()];
    for part in item {
        match part {
            Part::Text(text) => names.iter_mut().for_each(|name| name.push_str(text)),
            Part::Group(ranges) => {
                let numbers = || ranges.iter().flat_map(|r| (r.low..=r.high).map(|n| (n, r.width)));
                names = names.iter().flat_map(|name| numbers().map(move |(n, w)| format!("{name}{n:0w$}"))).collect();
            }
        }
    }
    names
}

fn parse(list: &str) -> Result<Vec<Vec<Part<'_>>>, String> {
    let separator = |c: char| c == ',' || c.is_whitespace();
    let (mut items, mut item, mut rest) = (Vec::new(), Vec::new(), list);
    loop {
        let (text, after) = rest.split_at(rest.find(|c| separator(c) || c == '[' || c == ']').unwrap_or(rest.len()));
        if !text.is_empty() {
            item.push(Part::Text(text));
        }
        let column = || list[..list.len() - after.len()].chars().count() + 1;
        match after.chars().next() {
            Some(']') => return Err(format!("the ] at column {} closes nothing", column())),
            Some('[') => {
                let (group, after) =
                    after[1..].split_once(']').ok_or_else(|| format!("the [ at column {} is not closed", column()))?;
                item.push(Part::Group(group.split(',').map(range).collect::<Result<_, _>>()?));
                rest = after;
            }
            end => {
                items.extend((!item.is_empty()).then(|| std::mem::take(&mut item)));
                let Some(separator) = end else { return Ok(items) };
                rest = &after[separator.len_utf8()..];
            }
        }
    }
}

fn range(text: &str) -> Result<Range, String> {
    let shown = || text.chars().take(40).collect::<String>();
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    let number = |digits: &str| {
        let plain = digits.bytes().all(|b| b.is_ascii_digit());
        let value = digits.parse::<u64>().ok().filter(|n| plain && *n < u64::MAX);
        value.ok_or_else(|| format!("{:?} is not a number or a range such as 1-18", shown()))
    };
    let range = Range { low: number(low)?, high: number(high)?, width: low.len() };
    if range.low > range.high {
        return Err(format!("the range {} runs backwards", shown()));
    }
    Ok(range)
}

/// A hostlist for these names in this order. Like Slurm, it folds only a name's trailing number.
pub fn compress<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    let mut runs: Vec<(String, Vec<Range>)> = Vec::new();
    for name in names {
        let name = name.as_ref();
        let (prefix, digits) = name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        let Some(n) = digits.parse::<u64>().ok().filter(|n| *n < u64::MAX) else {
            runs.push((name.to_owned(), Vec::new()));
            continue;
        };
        let single = Range { low: n, high: n, width: digits.len() };
        match runs.last_mut().filter(|(last, ranges)| last == prefix && !ranges.is_empty()) {
            Some((_, ranges)) => match ranges.last_mut() {
                Some(last) if last.high + 1 == n && format!("{n:0w$}", w = last.width) == digits => last.high = n,
                _ => ranges.push(single),
            },
            None => runs.push((prefix.to_owned(), vec![single])),
        }
    }
    let show = |(mut text, ranges): (String, Vec<Range>)| {
        let bracket = ranges.len() > 1 || ranges.iter().any(|range| range.high > range.low);
        for (i, Range { low, high, width }) in ranges.into_iter().enumerate() {
            let lead = if i > 0 {
                ","
            } else if bracket {
                "["
            } else {
                ""
            };
            let _ = write!(text, "{lead}{low:0width$}");
            if high > low {
                let _ = write!(text, "-{high:0width$}");
            }
        }
        text + if bracket { "]" } else { "" }
    };
    runs.into_iter().map(show).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn lists_expand() {
        for (list, names) in [
            ("tray[08-10]", "tray08 tray09 tray10"),
            ("tray[9-10],head", "tray9 tray10 head"),
            ("r[1-2]t[1,3]-ib", "r1t1-ib r1t3-ib r2t1-ib r2t3-ib"),
            (" a,,b\r\n\ta ", "a b a"),
            ("", ""),
        ] {
            assert_eq!(expand(list).unwrap().join(" "), names);
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (list, cause) in [
            ("t[5-2]", "runs backwards"),
            ("t[1-2", "column 2 is not closed"),
            ("t1]", "column 3 closes nothing"),
            ("t[1,]", "not a number"),
            ("t[+1]", "not a number"),
            ("t[0-99999][0-99999][0-99999][0-99999][0-99999]", "limit of 1000000 names"),
            (&format!("{}[1-2]", "t".repeat(253)), "longer than"),
        ] {
            assert!(expand(list).unwrap_err().0.contains(cause), "{list}");
        }
    }

    #[test]
    fn neighbours_fold() {
        assert_eq!(compress(["t08", "t09", "t10", "t12", "head", "u1", "t9", "t10"]), "t[08-10,12],head,u1,t[9-10]");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn compression_loses_nothing(names in proptest::collection::vec("[ab]?[0-2]{0,1}[0189]|[ab]", 0..30)) {
            prop_assert_eq!(expand(&compress(&names)).unwrap(), names);
        }
    }
}
