//! `topology.conf`: lines of `Key=value`, in the block dialect or the tree dialect.

use super::build::{At, BlockLine, Builder, SwitchLine};
use super::{Include, MAX_BYTES, Place, decode};
use crate::{Error, Topology};

const MAX_INCLUDE_DEPTH: usize = 16;
const MAX_INCLUDES: usize = 10_000;

#[derive(Default)]
struct Lines {
    sizes: Option<At<String>>,
    blocks: Vec<BlockLine>,
    switches: Vec<SwitchLine>,
    includes: usize,
    bytes: usize,
}

pub fn read(file: &Place, text: &str, include: Include, builder: &mut Builder) -> Result<(), Error> {
    let mut lines = Lines { bytes: text.len(), ..Lines::default() };
    lines.read(file, text, 0, include, builder)?;
    let Lines { sizes, blocks, switches, .. } = lines;
    let layout = match switches.first() {
        Some(switch) if sizes.is_some() || !blocks.is_empty() => {
            return Err(switch.name.0.error(
                "a topology.conf has BlockName lines or SwitchName lines, not both; for both, give topology.yaml a block entry and a tree entry",
            ));
        }
        Some(_) => builder.tree(file, switches)?,
        None => {
            let sizes =
                sizes.iter().flat_map(|(place, list)| list.split(',').map(|size| (place.clone(), size.to_owned())));
            builder.blocks(file, sizes.collect(), blocks)?
        }
    };
    builder.add(file, Topology { name: "default".into(), default: true, layout })
}

/// Without comments, and with continued lines joined. Each has the number of its first line.
fn logical_lines(text: &str) -> Vec<(usize, String)> {
    let (mut lines, mut continued) = (Vec::<(usize, String)>::new(), false);
    for (number, raw) in (1..).zip(text.lines()) {
        let mut escaped = false;
        let comment = raw.find(|c| (c == '#' && !escaped, escaped = c == '\\' && !escaped).0);
        let line = raw[..comment.unwrap_or(raw.len())].trim_end();
        let continues = (line.len() - line.trim_end_matches('\\').len()) % 2 == 1;
        let line = &line[..line.len() - usize::from(continues)];
        match lines.last_mut().filter(|_| continued) {
            Some((_, so_far)) => so_far.push_str(line),
            None => lines.push((number, line.to_owned())),
        }
        continued = continues;
    }
    lines
}

fn unescape(text: &str) -> String {
    let mut escaped = false;
    text.chars().filter(|c| (*c != '\\' || escaped, escaped = *c == '\\' && !escaped).0).collect()
}

/// The line's keys, as written, with their values.
fn pairs(line: &str) -> Result<Vec<(&str, String)>, String> {
    let (mut pairs, mut rest) = (Vec::new(), line.trim());
    while !rest.is_empty() {
        let key = &rest[..rest.find(|c: char| c == '=' || c.is_whitespace()).unwrap_or(rest.len())];
        let after = rest[key.len()..]
            .trim_start()
            .strip_prefix('=')
            .ok_or_else(|| format!("{key:?} is not Key=value"))?
            .trim_start();
        let (value, after) = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"').ok_or_else(|| format!("the quote after {key}= is not closed"))?,
            None => {
                // A space after a comma does not end a list, unless another key follows it.
                let ends = |i: &usize| {
                    !after[..*i].trim_end().ends_with(',')
                        || after[*i..].split_whitespace().next().is_some_and(|word| word.contains('='))
                };
                after.split_at(
                    after.match_indices(char::is_whitespace).map(|(i, _)| i).find(ends).unwrap_or(after.len()),
                )
            }
        };
        if value.is_empty() {
            return Err(format!("{key}= has no value"));
        }
        pairs.push((key, unescape(value)));
        rest = after.trim_start();
    }
    Ok(pairs)
}

impl Lines {
    fn read(
        &mut self,
        file: &Place,
        text: &str,
        depth: usize,
        include: Include,
        builder: &mut Builder,
    ) -> Result<(), Error> {
        for (number, line) in logical_lines(text) {
            let place = file.at(number);
            match line.trim().split_once(char::is_whitespace).filter(|(word, _)| word.eq_ignore_ascii_case("include")) {
                Some((_, path)) => {
                    self.include(&place, &unescape(path.trim().trim_matches('"')), depth, include, builder)?
                }
                None => self.add(&place, pairs(&line).map_err(|cause| place.error(cause))?, builder)?,
            }
        }
        Ok(())
    }

    fn include(
        &mut self,
        place: &Place,
        path: &str,
        depth: usize,
        include: Include,
        builder: &mut Builder,
    ) -> Result<(), Error> {
        self.includes += 1;
        if depth >= MAX_INCLUDE_DEPTH || self.includes > MAX_INCLUDES {
            let limits = format!("{MAX_INCLUDE_DEPTH} deep, or {MAX_INCLUDES} in all");
            return Err(place.error(format!("including {path} makes a loop, or passes the limit of {limits}")));
        }
        let bytes = include(path).map_err(|cause| place.error(cause))?;
        self.bytes += bytes.len();
        if self.bytes > MAX_BYTES {
            return Err(place.error(format!("with {path}, the files pass the limit of {} MiB", MAX_BYTES >> 20)));
        }
        let file = Place { file: path.into(), line: 0 };
        self.read(&file, &decode(&file, &bytes)?, depth + 1, include, builder)
    }

    fn add(&mut self, place: &Place, pairs: Vec<(&str, String)>, builder: &mut Builder) -> Result<(), Error> {
        let Some((leading, name)) = pairs.first() else { return Ok(()) };
        let kind = leading.to_ascii_lowercase();
        let allowed: &[&str] = match kind.as_str() {
            "blockname" => &["Nodes"],
            "switchname" => &["Nodes", "Switches", "LinkSpeed"],
            "blocksizes" => &[],
            "ringname" => {
                return Err(
                    place.error("this is a ring topology, which rackem does not support; it has block, tree and flat")
                );
            }
            _ => {
                return Err(place
                    .error(format!("a line begins with BlockName, BlockSizes, SwitchName or Include, not {leading}")));
            }
        };
        for (i, (key, _)) in pairs.iter().enumerate().skip(1) {
            if !allowed.iter().any(|known| known.eq_ignore_ascii_case(key)) {
                let takes = if allowed.is_empty() { "nothing else".to_owned() } else { allowed.join(", ") };
                return Err(place.error(format!("unknown key {key}; a {leading} line takes {takes}")));
            }
            if pairs[..i].iter().any(|(earlier, _)| earlier.eq_ignore_ascii_case(key)) {
                return Err(place.error(format!("{key} is given twice")));
            }
        }
        let value = |wanted: &str| {
            pairs
                .iter()
                .find(|(key, _)| key.eq_ignore_ascii_case(wanted))
                .map(|(_, value)| (place.clone(), value.clone()))
        };
        let name = (place.clone(), name.clone());
        match kind.as_str() {
            "blockname" => self.blocks.push(BlockLine { name, nodes: value("Nodes") }),
            // LinkSpeed has no effect in Slurm either.
            "switchname" => self.switches.push(SwitchLine { name, nodes: value("Nodes"), switches: value("Switches") }),
            _ => {
                if let Some((earlier, _)) = self.sizes.replace(name) {
                    builder.warn(place, format!("this BlockSizes replaces the one at {earlier}"));
                }
            }
        }
        Ok(())
    }
}
