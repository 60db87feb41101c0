//! Dependencies as Slurm writes them, such as `afterok:7:8,singleton`.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use crate::array::JobRef;
use crate::{Error, excerpt};

pub const MAX_CONDITIONS: usize = 1_000;
const CORRESPONDING: &str = "aftercorr";

/// What must have become of another job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum After {
    /// It has started, or has finished without.
    Start,
    Any,
    Ok,
    NotOk,
}

impl After {
    pub const ALL: [After; 4] = [After::Start, After::Any, After::Ok, After::NotOk];

    pub fn word(self) -> &'static str {
        match self {
            After::Start => "after",
            After::Any => "afterany",
            After::Ok => "afterok",
            After::NotOk => "afternotok",
        }
    }
}

/// The default is none.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Dependency {
    pub jobs: Vec<(After, JobRef)>,
    /// `aftercorr`: the task of each of these arrays that has the job's own index must have completed.
    pub corresponding: Vec<JobRef>,
    /// The user's earlier jobs of the same name must have finished.
    pub singleton: bool,
    /// One condition is enough.
    pub any: bool,
}

impl Dependency {
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty() && self.corresponding.is_empty() && !self.singleton
    }

    fn add(&mut self, part: &str) -> Result<(), Error> {
        let fault = |cause: &str| Error(format!("{:?}: {cause}", excerpt(part, 40)));
        let (word, ids) = part.split_once(':').map_or((part, None), |(word, ids)| (word.trim(), Some(ids)));
        let word = word.to_ascii_lowercase();
        let is_corresponding = word == CORRESPONDING;
        let named = After::ALL.into_iter().find(|after| after.word() == word).or(is_corresponding.then_some(After::Ok));
        let (after, ids) = match (named, ids) {
            (Some(after), Some(ids)) if !ids.trim().is_empty() => (after, ids),
            (Some(_), _) => return Err(fault(&format!("it names no job; write such as {word}:12"))),
            (None, None) if word == "singleton" => {
                self.singleton = true;
                return Ok(());
            }
            // Slurm's oldest form.
            (None, None) if word.parse::<JobRef>().is_ok() => (After::Any, part),
            (None, _) => {
                return Err(fault("write afterok:ID, afternotok:ID, afterany:ID, after:ID, aftercorr:ID or singleton"));
            }
        };
        for id in ids.split(':') {
            if id.contains('+') {
                return Err(fault("a delay with + is not supported; --begin sets a time"));
            }
            if self.jobs.len() + self.corresponding.len() == MAX_CONDITIONS {
                return Err(Error(format!("a dependency can name at most {MAX_CONDITIONS} jobs")));
            }
            match is_corresponding {
                true => self.corresponding.push(id.parse()?),
                false => self.jobs.push((after, id.parse()?)),
            }
        }
        Ok(())
    }
}

impl FromStr for Dependency {
    type Err = Error;

    /// An empty text is no dependency, and so is `0`.
    fn from_str(text: &str) -> Result<Dependency, Error> {
        if ["", "0"].contains(&text.trim()) {
            return Ok(Dependency::default());
        }
        let mut dependency = Dependency { any: text.contains('?'), ..Dependency::default() };
        if dependency.any && text.contains(',') {
            return Err(Error("join a dependency's conditions with , for all or with ? for any, not with both".into()));
        }
        text.split([',', '?']).try_for_each(|part| dependency.add(part.trim()))?;
        Ok(dependency)
    }
}

impl fmt::Display for Dependency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.jobs.chunk_by(|a, b| a.0 == b.0);
        let parts =
            runs.map(|run| run.iter().fold(run[0].0.word().to_owned(), |text, (_, job)| format!("{text}:{job}")));
        let parts = parts.chain(self.corresponding.iter().map(|array| format!("{CORRESPONDING}:{array}")));
        let parts = Vec::from_iter(parts.chain(self.singleton.then(|| "singleton".into())));
        f.write_str(&parts.join(if self.any { "?" } else { "," }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dependencies_read_and_print() {
        for (text, printed) in [
            ("afterok:7:8_2,singleton", "afterok:7:8_2,singleton"),
            (" SINGLETON , AfterNotOk:3, afternotok:4_*", "afternotok:3:4,singleton"),
            ("after:1?afterany:2", "after:1?afterany:2"),
            ("aftercorr:3:4,after:1", "after:1,aftercorr:3,aftercorr:4"),
            ("12", "afterany:12"),
            ("0", ""),
        ] {
            let dependency: Dependency = text.parse().unwrap();
            assert_eq!(dependency.to_string(), printed);
            assert_eq!(printed.parse(), Ok(dependency));
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (text, expected) in [
            ("afterok", "names no job"),
            ("afterok:", "names no job"),
            ("afterok:1:x", "\"x\" is not a job's id"),
            ("afterok:1,", "write afterok:ID"),
            ("before:1", "\"before:1\": write afterok:ID"),
            ("singleton:1", "write afterok:ID"),
            ("aftercorr", "names no job"),
            ("after:1+5", "a delay with + is not supported"),
            ("after:1,after:2?after:3", "not with both"),
            (&format!("after{}", ":1".repeat(MAX_CONDITIONS + 1)), "at most 1000 jobs"),
        ] {
            let error = text.parse::<Dependency>().unwrap_err().0;
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
