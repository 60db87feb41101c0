//! Job arrays as Slurm writes them, such as `0-15:2,99%4`, and the names of their tasks, such as `12_3`.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use crate::{Error, excerpt};

pub const MAX_TASKS: usize = 10_000;
pub const MAX_INDEX: u32 = 1_000_000_000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Array {
    /// Sorted and distinct, and at least one.
    pub indexes: Vec<u32>,
    /// How many tasks may run at once.
    pub throttle: Option<u32>,
}

fn number<T: FromStr>(text: &str) -> Option<T> {
    let text = text.trim();
    text.parse().ok().filter(|_| text.bytes().all(|b| b.is_ascii_digit()))
}

/// The first, the last and the step of `3`, `0-15` or `0-15:2`.
fn range(text: &str) -> Result<(u32, u32, usize), Error> {
    let fault = |cause: &str| Error(format!("{:?} {cause}", excerpt(text.trim(), 40)));
    let (span, step) = text.split_once(':').filter(|(span, _)| span.contains('-')).unwrap_or((text, "1"));
    let (first, last) = span.split_once('-').unwrap_or((span, span));
    match (number::<u64>(first), number::<u64>(last), number(step)) {
        (Some(first), Some(last), _) if first > last => Err(fault("runs backwards")),
        (Some(_), Some(last), _) if last > MAX_INDEX.into() => {
            Err(fault(&format!("goes past {MAX_INDEX}, the highest index")))
        }
        (Some(_), Some(_), Some(0)) => Err(fault("has a step of 0")),
        (Some(first), Some(last), Some(step)) => Ok((first as u32, last as u32, step)),
        _ => Err(fault("is not an index or a range; write such as 0-15, 1,3,7 or 0-15:2, and %4 to run 4 at once")),
    }
}

impl FromStr for Array {
    type Err = Error;

    fn from_str(text: &str) -> Result<Array, Error> {
        let text = text.trim();
        let text = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
        let (list, throttle) = text.split_once('%').unwrap_or((text, "0"));
        let throttle = number(throttle)
            .ok_or_else(|| Error(format!("{:?} is not a number of tasks to run at once", excerpt(throttle, 40))))?;
        let (mut indexes, mut named) = (BTreeSet::new(), 0);
        for part in list.split(',') {
            let (first, last, step) = range(part)?;
            // Repeats count, so that the work has a bound.
            named += (last - first) as usize / step + 1;
            if named > MAX_TASKS {
                return Err(Error(format!("an array can have at most {MAX_TASKS} tasks")));
            }
            indexes.extend((first..=last).step_by(step));
        }
        Ok(Array { indexes: Vec::from_iter(indexes), throttle: Some(throttle).filter(|most| *most > 0) })
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&show(&self.indexes))?;
        self.throttle.map_or(Ok(()), |most| write!(f, "%{most}"))
    }
}

/// The distance between sorted indexes, if there are several and it is always the same.
pub fn step(indexes: &[u32]) -> Option<u32> {
    let mut gaps = indexes.windows(2).map(|pair| pair[1].abs_diff(pair[0]));
    gaps.next().filter(|first| gaps.all(|gap| gap == *first))
}

/// Sorted indexes, in short: `0-3,7`, or `0-14:2` if all are evenly spaced.
pub fn show(indexes: &[u32]) -> String {
    if let ([first, _, .., last], Some(step @ 2..)) = (indexes, step(indexes)) {
        return format!("{first}-{last}:{step}");
    }
    let runs = indexes.chunk_by(|a, b| a.abs_diff(*b) == 1).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// A job or an array, `12`, or one task of an array, `12_3`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobRef {
    pub id: u64,
    pub index: Option<u32>,
}

impl From<u64> for JobRef {
    fn from(id: u64) -> JobRef {
        JobRef { id, index: None }
    }
}

impl FromStr for JobRef {
    type Err = Error;

    fn from_str(text: &str) -> Result<JobRef, Error> {
        let parsed = match text.trim().split_once('_') {
            None => number::<u64>(text).map(JobRef::from),
            Some((id, "*")) => number::<u64>(id).map(JobRef::from),
            Some((id, index)) => number(id).zip(number(index)).map(|(id, index)| JobRef { id, index: Some(index) }),
        };
        parsed.ok_or_else(|| {
            Error(format!("{:?} is not a job's id; write such as 12, or 12_3 for an array's task", excerpt(text, 40)))
        })
    }
}

impl fmt::Display for JobRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.id)?;
        self.index.map_or(Ok(()), |index| write!(f, "_{index}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrays_read_and_print() {
        for (text, indexes, printed) in [
            ("0-3", &[0, 1, 2, 3][..], "0-3"),
            ("0-7:2,99%4", &[0, 2, 4, 6, 99], "0,2,4,6,99%4"),
            (" 7, 1-2 ,2%0 ", &[1, 2, 7], "1-2,7"),
            ("[1-10:3%2]", &[1, 4, 7, 10], "1-10:3%2"),
            ("5", &[5], "5"),
            ("0-1000000000:1000000000", &[0, MAX_INDEX], "0,1000000000"),
        ] {
            let array: Array = text.parse().unwrap();
            assert_eq!((&array.indexes[..], array.to_string().as_str()), (indexes, printed));
            assert_eq!(printed.parse(), Ok(array));
        }
        assert_eq!("1-10000".parse::<Array>().unwrap().indexes.len(), MAX_TASKS);
    }

    #[test]
    fn mistakes_are_named() {
        for (text, expected) in [
            ("", "\"\" is not an index"),
            ("1,,2", "\"\" is not an index"),
            ("1,-3", "\"-3\" is not an index"),
            ("4:2", "\"4:2\" is not an index"),
            ("9-3", "runs backwards"),
            ("0-9:0", "a step of 0"),
            ("0-9%x", "\"x\" is not a number of tasks"),
            ("0-10000", "at most 10000 tasks"),
            ("0-1000000000", "at most 10000 tasks"),
            ("5000000000", "the highest index"),
        ] {
            let error = text.parse::<Array>().unwrap_err().0;
            assert!(error.contains(expected), "{text}: {error}");
        }
    }

    #[test]
    fn a_task_is_named_by_its_array_and_index() {
        for (text, printed) in [("12", "12"), ("12_03", "12_3"), (" 12_* ", "12")] {
            assert_eq!(text.parse::<JobRef>().unwrap().to_string(), printed);
        }
        assert!(["", "+1", "12_", "_3", "12_3_4", "12.0", "x"].iter().all(|bad| bad.parse::<JobRef>().is_err()));
    }
}
