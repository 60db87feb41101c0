//! Slurm's hostlists, both ways: `r[1-2]t[01-18]` and the names that it stands for.

use std::fmt::Write;

use crate::{Error, NodeName};

/// The most names that one hostlist may stand for.
pub const MAX_NAMES: usize = 1_000_000;
/// The longest name in a hostlist.
pub const MAX_NAME_BYTES: usize = 253;

#[derive(Clone, Copy, PartialEq)]
struct Range {
    low: u64,
    high: u64,
    width: usize,
}

#[derive(PartialEq)]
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
    first(list, MAX_NAMES)
}

/// The first `count` names of [`expand`], with no work for the others.
pub fn first(list: &str, count: usize) -> Result<Vec<String>, Error> {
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
    Ok(items.iter().flat_map(|item| names_of(item, count)).take(count).collect())
}

/// [`expand`], for names that must be nodes'.
pub fn nodes(list: &str) -> Result<Vec<NodeName>, Error> {
    expand(list)?.iter().map(|name| name.parse()).collect()
}

fn names_of(item: &[Part], most: usize) -> Vec<String> {
    let mut names = vec![String::new()];
    for part in item {
        match part {
            Part::Text(text) => names.iter_mut().for_each(|name| name.push_str(text)),
            Part::Group(ranges) => {
                let numbers = || ranges.iter().flat_map(|r| (r.low..=r.high).map(|n| (n, r.width)));
                let longer = names.iter().flat_map(|name| numbers().map(move |(n, w)| format!("{name}{n:0w$}")));
                names = longer.take(most).collect();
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

/// The number that these digits are, as a range of its own.
fn single(digits: &str) -> Option<Range> {
    let number = digits.parse::<u64>().ok().filter(|number| *number < u64::MAX)?;
    Some(Range { low: number, high: number, width: digits.len() })
}

/// Adds one number to a group.
fn push(ranges: &mut Vec<Range>, one: Range) {
    let digits = one.low.checked_ilog10().unwrap_or(0) as usize + 1;
    match ranges.last_mut() {
        Some(last) if last.high + 1 == one.low && last.width.max(digits) == one.width => last.high = one.low,
        _ => ranges.push(one),
    }
}

fn write_group(text: &mut String, ranges: &[Range]) {
    let has_brackets = ranges.len() > 1 || ranges.iter().any(|range| range.high > range.low);
    text.extend(has_brackets.then_some('['));
    for (place, Range { low, high, width }) in ranges.iter().enumerate() {
        text.extend((place > 0).then_some(','));
        let _ = write!(text, "{low:0width$}");
        if high > low {
            let _ = write!(text, "-{high:0width$}");
        }
    }
    text.extend(has_brackets.then_some(']'));
}

/// A hostlist for these names in this order. Like Slurm, it folds only a name's trailing number.
pub fn compress<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    let mut runs: Vec<(String, Vec<Range>)> = Vec::new();
    for name in names {
        let name = name.as_ref();
        let (prefix, digits) = name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        let Some(one) = single(digits) else {
            runs.push((name.to_owned(), Vec::new()));
            continue;
        };
        match runs.last_mut().filter(|(last, ranges)| last == prefix && !ranges.is_empty()) {
            Some((_, ranges)) => push(ranges, one),
            None => runs.push((prefix.to_owned(), vec![one])),
        }
    }
    runs.iter_mut().for_each(|(text, ranges)| write_group(text, ranges));
    Vec::from_iter(runs.into_iter().map(|(text, _)| text)).join(",")
}

/// [`compress`] for programs: it folds every number, so that any count of whole racks is as short as `r[1-9]t[01-18]`.
pub fn fold<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut items = Vec::from_iter(names.into_iter().map(parts_of));
    // From the end, since the last group varies fastest.
    for from_end in 1..=items.iter().map(Vec::len).max().unwrap_or(0) {
        items.dedup_by(|next, last| absorb(last, next, from_end));
    }
    let mut text = String::new();
    for (place, item) in items.iter().enumerate() {
        text.extend((place > 0).then_some(','));
        for part in item {
            match part {
                Part::Text(plain) => text.push_str(plain),
                Part::Group(ranges) => write_group(&mut text, ranges),
            }
        }
    }
    text
}

fn parts_of(name: &str) -> Vec<Part<'_>> {
    let (mut parts, mut rest) = (Vec::new(), name);
    while let Some(first) = rest.chars().next() {
        let end = rest.find(|c: char| c.is_ascii_digit() != first.is_ascii_digit()).unwrap_or(rest.len());
        let (run, after) = rest.split_at(end);
        parts.push(single(run).map_or(Part::Text(run), |one| Part::Group(vec![one])));
        rest = after;
    }
    parts
}

/// Adds `next` to `last`, if they differ only in that one number.
fn absorb(last: &mut [Part], next: &[Part], from_end: usize) -> bool {
    let Some(at) = last.len().checked_sub(from_end).filter(|_| last.len() == next.len()) else { return false };
    let is_rest_equal = last[..at] == next[..at] && last[at + 1..] == next[at + 1..];
    let (true, Part::Group(ranges), Part::Group(more)) = (is_rest_equal, &mut last[at], &next[at]) else {
        return false;
    };
    more.iter().for_each(|one| push(ranges, *one));
    true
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

    #[test]
    fn racks_fold_whatever_their_number() {
        for list in ["r[001-555]t[01-18]", "r[1-3,7,5]t[01-16]-ib,r6t[01-02,04]-ib,head", "gpu-[1-2]-[8-10]"] {
            assert_eq!(fold(expand(list).unwrap().iter().map(String::as_str)), list);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn compression_loses_nothing(names in proptest::collection::vec("[ab]?[0-2]{0,1}[0189]|[ab]", 0..30)) {
            prop_assert_eq!(expand(&compress(&names)).unwrap(), names);
        }

        #[test]
        fn nor_does_folding(names in proptest::collection::vec("r?0?[12](t[01]?[09])?x?", 0..30), count in 0..4usize) {
            let list = fold(names.iter().map(String::as_str));
            prop_assert_eq!(first(&list, count).unwrap(), &names[..count.min(names.len())]);
            prop_assert_eq!(expand(&list).unwrap(), names);
        }
    }
}
