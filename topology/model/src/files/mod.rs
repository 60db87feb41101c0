//! Slurm's `topology.yaml` and `topology.conf`.
//!
//! Whatever Slurm accepts with a clear meaning is accepted. Where Slurm passes over a mistake, it is
//! named with its line: as an error if the meaning is in doubt, and otherwise as a warning.

mod build;
mod conf;
mod write;
mod yaml;
mod yaml_tree;

use std::fmt;
use std::rc::Rc;

pub use write::{scalar, to_conf, to_yaml};

use crate::{Error, Topologies};

/// Of a file together with all that it includes.
pub const MAX_BYTES: usize = 32 << 20;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Parsed {
    pub topologies: Topologies,
    pub warnings: Vec<String>,
}

/// Gives the bytes of a file that another includes, by the path as written.
pub type Include<'a> = &'a mut dyn FnMut(&str) -> Result<Vec<u8>, String>;

/// Reads either format; the contents say which it is. `file` is the name for messages.
pub fn parse(file: &str, bytes: &[u8], include: Include) -> Result<Parsed, Error> {
    let start = Place { file: file.into(), line: 0 };
    let text = decode(&start, bytes)?;
    let first = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    let first = first.ok_or_else(|| start.error("it has no topology"))?;
    let (word, rest) = first.split_at(first.find(|c: char| !c.is_ascii_alphanumeric()).unwrap_or(first.len()));
    let is_yaml = word.is_empty() || rest.trim_start().starts_with(':') || rest.starts_with(['_', '-']);

    let mut builder = build::Builder::default();
    if is_yaml { yaml::read(&start, &text, &mut builder) } else { conf::read(&start, &text, include, &mut builder) }?;
    builder.finish(&start)
}

fn decode(place: &Place, bytes: &[u8]) -> Result<String, Error> {
    if bytes.len() > MAX_BYTES {
        return Err(place.error(format!("it is larger than the limit of {} MiB", MAX_BYTES >> 20)));
    }
    // Text pasted from a web page has no-break spaces, and no name can.
    rackem_text::decode(bytes).map(|text| text.replace('\u{a0}', " ")).map_err(|error| place.error(error))
}

/// Line 0 is the file as a whole.
#[derive(Debug, Clone)]
struct Place {
    file: Rc<str>,
    line: usize,
}

impl Place {
    fn at(&self, line: usize) -> Place {
        Place { file: self.file.clone(), line }
    }

    fn error(&self, cause: impl fmt::Display) -> Error {
        Error(format!("{self}: {}", rackem_text::excerpt(&cause.to_string(), 500)))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.line == 0 { f.write_str(&self.file) } else { write!(f, "{}, line {}", self.file, self.line) }
    }
}
