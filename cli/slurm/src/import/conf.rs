//! The syntax that `slurm.conf` and `gres.conf` share: comments, continued lines, `Key=Value` and `Include`.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, bail, ensure};
use rackem_text::{decode_lossy, excerpt};

use super::setting::{Place, Setting};

/// Of one file with all that it includes.
pub const MAX_BYTES: usize = 16 << 20;
const MAX_FILES: usize = 1_000;
const MAX_DEPTH: usize = 16;

/// The first setting says what the line is about.
pub struct Line {
    pub head: Setting,
    pub rest: Vec<Setting>,
}

#[derive(Default)]
struct Reader {
    lines: Vec<Line>,
    /// The first file's, from which Slurm takes every relative `Include`.
    folder: PathBuf,
    /// What `%c` stands for in an `Include`.
    cluster: String,
    bytes: usize,
    files: usize,
}

pub fn read(path: &Path) -> anyhow::Result<Vec<Line>> {
    let mut reader = Reader { folder: path.parent().unwrap_or(Path::new("")).into(), ..Reader::default() };
    let text = reader.load(path)?;
    reader.add(path, &text, 0)?;
    Ok(reader.lines)
}

impl Reader {
    fn load(&mut self, path: &Path) -> anyhow::Result<String> {
        let bytes = rackem_disk::read_limited(path, MAX_BYTES)?;
        self.bytes += bytes.len();
        self.files += 1;
        ensure!(self.bytes <= MAX_BYTES, "the files together are larger than the limit of {} MiB", MAX_BYTES >> 20);
        ensure!(self.files <= MAX_FILES, "there are more than the limit of {MAX_FILES} files");
        Ok(decode_lossy(&bytes))
    }

    fn add(&mut self, path: &Path, text: &str, depth: usize) -> anyhow::Result<()> {
        let file: Rc<str> = path.display().to_string().into();
        for (line, text) in joined_lines(text) {
            let place = Place { file: file.clone(), line };
            let (first, after) = word(text.trim());
            if first.eq_ignore_ascii_case("include") {
                self.include(after.trim().trim_matches('"'), &place, depth)?;
                continue;
            }
            let mut settings = settings(&text, &place)?.into_iter();
            let Some(head) = settings.next() else { continue };
            if head.name() == "clustername" {
                self.cluster = head.value.to_lowercase();
            }
            self.lines.push(Line { head, rest: settings.collect() });
        }
        Ok(())
    }

    fn include(&mut self, name: &str, place: &Place, depth: usize) -> anyhow::Result<()> {
        ensure!(!name.is_empty(), "{place}: Include names no file");
        ensure!(depth < MAX_DEPTH, "{place}: Include goes more than {MAX_DEPTH} deep; does a file include itself?");
        let name = PathBuf::from(name.replace("%c", &self.cluster));
        // Files that were copied from the site still name each other as /etc/slurm/NAME, so try each tail of the path.
        let parts = Vec::from_iter(name.iter());
        let mut tails = (0..parts.len()).map(|start| self.folder.join(PathBuf::from_iter(&parts[start..])));
        let path = tails.find(|path| path.is_file()).unwrap_or_else(|| self.folder.join(&name));
        let text = self.load(&path).with_context(|| place.to_string())?;
        self.add(&path, &text, depth + 1)
    }
}

/// Each with the number of its first line, and without comments and escapes.
fn joined_lines(text: &str) -> Vec<(usize, String)> {
    let mut lines = Vec::new();
    let mut open: Option<(usize, String)> = None;
    for (index, line) in text.lines().enumerate() {
        let (number, mut joined) = open.take().unwrap_or((index + 1, String::new()));
        if append(line, &mut joined) {
            open = Some((number, joined));
        } else if !joined.trim().is_empty() {
            lines.push((number, joined));
        }
    }
    lines.extend(open);
    lines
}

/// Says whether the line goes on in the next.
fn append(line: &str, joined: &mut String) -> bool {
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match character {
            '#' => break,
            '\\' => {
                let rest = characters.as_str();
                let after_space = rest.trim_start();
                let is_before_comment = after_space.starts_with('#') && after_space.len() < rest.len();
                if after_space.is_empty() || is_before_comment {
                    return true;
                }
                joined.extend(characters.next());
            }
            other => joined.push(other),
        }
    }
    false
}

fn word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).unwrap_or((text, ""))
}

fn settings(text: &str, place: &Place) -> anyhow::Result<Vec<Setting>> {
    let is_key = |key: &str| !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_.+-".contains(c));
    let mut settings = Vec::new();
    let mut rest = text.trim();
    while !rest.is_empty() {
        let Some((key, after)) = rest.split_once('=').filter(|(key, _)| is_key(key.trim_end())) else {
            bail!("{place}: expected Key=Value at {:?}", excerpt(word(rest).0, 40));
        };
        let start = after.trim_start();
        let (value, after) = if let Some(quoted) = start.strip_prefix('"') {
            quoted.split_once('"').with_context(|| format!("{place}: a quotation mark is not closed"))?
        } else if start.len() < after.len() && is_blank_before(key, start) {
            ("", start)
        } else {
            word(start)
        };
        settings.push(Setting { place: place.clone(), key: key.trim_end().to_owned(), value: value.into() });
        rest = after.trim_start();
    }
    Ok(settings)
}

/// `Nodes= State=UP` has no nodes, but the value of `SchedulerParameters= bf_window=60` only begins late.
fn is_blank_before(key: &str, next: &str) -> bool {
    word(next).0.contains('=') && !key.trim_end().to_ascii_lowercase().ends_with("parameters")
}
