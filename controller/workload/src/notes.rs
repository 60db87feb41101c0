//! What a reader has to say about one file: its bad rows, and warnings counted by kind.

use std::collections::BTreeMap;
use std::fmt::Display;

use rackem_state::limits::NAME_BYTES;
use rackem_text::{count, excerpt, printable};
use unicode_normalization::UnicodeNormalization;

use crate::{Arrival, Error, MAX_BYTES, MAX_ROWS, Parsed};

/// More than this many bad rows are only counted.
const ERRORS_SHOWN: usize = 20;

/// What is wrong with one row.
#[derive(Debug)]
pub struct Bad {
    /// Such as `column 5 (gpus)`.
    pub column: String,
    pub cause: String,
}

/// A value from a file, fit for a message.
pub fn quote(value: &str) -> String {
    format!("{:?}", excerpt(value, 40))
}

/// An account's name or a user's.
pub fn checked_name(name: &str) -> Result<String, String> {
    match name {
        _ if name.len() > NAME_BYTES => Err(format!("it is longer than {NAME_BYTES} bytes")),
        _ if name.contains(char::is_control) => Err("it has a control character".into()),
        _ => Ok(name.into()),
    }
}

struct Tally {
    what: &'static str,
    rows: usize,
    first_line: usize,
}

pub struct Notes<'a> {
    file: &'a str,
    errors: Vec<String>,
    bad_rows: usize,
    warnings: Vec<String>,
    tallies: Vec<Tally>,
}

impl<'a> Notes<'a> {
    pub fn new(file: &'a str) -> Notes<'a> {
        Notes { file, errors: Vec::new(), bad_rows: 0, warnings: Vec::new(), tallies: Vec::new() }
    }

    pub fn decode(&self, bytes: &[u8]) -> Result<String, Error> {
        if bytes.len() > MAX_BYTES {
            return Err(self.fatal(format!("it is larger than the limit of {} MiB", MAX_BYTES >> 20)));
        }
        if bytes.starts_with(b"\x1f\x8b") {
            return Err(self.fatal("it is compressed; unpack it with gunzip"));
        }
        rackem_text::decode(bytes).map_err(|error| self.fatal(error))
    }

    /// A fault of the file as a whole.
    pub fn fatal(&self, cause: impl Display) -> Error {
        Error(printable(&format!("{}: {cause}", self.file)))
    }

    pub fn fatal_at(&self, line: usize, cause: impl Display) -> Error {
        Error(printable(&format!("{}, line {line}: {cause}", self.file)))
    }

    pub fn warn(&mut self, text: impl Display) {
        self.warnings.push(self.fatal(text).0);
    }

    /// One more row of a kind. `what` follows the count: `3 rows skipped: job steps`.
    pub fn tally(&mut self, line: usize, what: &'static str) {
        match self.tallies.iter_mut().find(|tally| tally.what == what) {
            Some(tally) => tally.rows += 1,
            None => self.tallies.push(Tally { what, rows: 1, first_line: line }),
        }
    }

    /// Refuses a file as soon as it has given too many rows.
    fn check_count(&self, line: usize, rows: usize) -> Result<(), Error> {
        if rows + self.bad_rows > MAX_ROWS {
            return Err(self.fatal_at(line, format!("there are more than {MAX_ROWS} rows; replay a shorter period")));
        }
        Ok(())
    }

    pub fn bad(&mut self, line: usize, Bad { column, cause }: Bad) {
        self.bad_rows += 1;
        if self.errors.len() < ERRORS_SHOWN {
            self.errors.push(printable(&format!("{}, line {line}, {column}: {cause}", self.file)));
        }
    }

    /// Keeps a good row or notes a bad one. It fails only once there are too many rows.
    pub fn take<T>(&mut self, rows: &mut Vec<T>, line: usize, row: Result<Option<T>, Bad>) -> Result<(), Error> {
        match row {
            Ok(row) => rows.extend(row),
            Err(bad) => self.bad(line, bad),
        }
        self.check_count(line, rows.len())
    }

    pub fn finish<T>(mut self, rows: Vec<T>) -> Result<Parsed<T>, Error> {
        if self.bad_rows > self.errors.len() {
            self.errors.push(format!("and {}", count(self.bad_rows - self.errors.len(), "more bad row")));
        }
        if !self.errors.is_empty() {
            return Err(Error(self.errors.join("\n")));
        }
        for Tally { what, rows, first_line } in std::mem::take(&mut self.tallies) {
            let first = if rows == 1 { "line" } else { "the first is line" };
            self.warn(format!("{} {what} ({first} {first_line})", count(rows, "row")));
        }
        Ok(Parsed { rows, warnings: self.warnings })
    }

    /// Names are taken as they are, as a controller takes them, but a slip of the hand splits one's jobs in two.
    fn warn_of_lookalikes<'n>(&mut self, kind: &str, names: impl Iterator<Item = (&'n str, usize)>) {
        let mut first = BTreeMap::new();
        for (name, line) in names {
            let key = name.nfkc().collect::<String>().trim_matches(|c: char| !c.is_alphanumeric()).to_lowercase();
            let other = *first.entry(key).or_insert(name);
            if other != name {
                return self.warn(format!(
                    "{} (line {line}) and {} are taken for two {kind}",
                    quote(name),
                    quote(other)
                ));
            }
        }
    }

    /// As [`Notes::finish`], for a file that is of no use without rows.
    pub fn finish_jobs(mut self, rows: Vec<Arrival>) -> Result<Parsed<Arrival>, Error> {
        self.warn_of_lookalikes("users", rows.iter().map(|job| (job.user.as_str(), job.line)));
        self.warn_of_lookalikes("accounts", rows.iter().filter_map(|job| Some((job.account.as_deref()?, job.line))));
        let none = self.fatal("it has no job to replay");
        let parsed = self.finish(rows)?;
        if parsed.rows.is_empty() {
            return Err(Error([vec![none.0], parsed.warnings].concat().join("\n")));
        }
        Ok(parsed)
    }
}
