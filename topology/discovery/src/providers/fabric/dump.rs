//! Reads what `ibnetdiscover` prints: a record for each device, or with `-p` a line for each port.

use std::collections::BTreeSet;

use rackem_text::{excerpt, printable};

use super::cables::Fabric;

/// One end of a cable.
enum Device<'a> {
    Switch { id: String, description: &'a str },
    Card { description: &'a str },
    Router,
}

impl<'a> Device<'a> {
    /// `kind` is a line's first word, or the letter before an id.
    fn new(kind: &str, guid: &str, description: &'a str) -> Option<Device<'a>> {
        match kind.to_ascii_lowercase().as_str() {
            "s" | "sw" => {
                let is_hex = guid.bytes().all(|byte| byte.is_ascii_hexdigit());
                Some(Device::Switch {
                    id: format!("S-{}", if is_hex { guid.to_lowercase() } else { guid.into() }),
                    description,
                })
            }
            "h" | "ca" => Some(Device::Card { description }),
            "r" | "rt" => Some(Device::Router),
            _ => None,
        }
    }

    /// From a record's first line or one of its ports: `... "S-<guid>"... # ... "<description>" ...`
    fn from_record(line: &'a str) -> Option<Device<'a>> {
        let (id, rest) = line.split_once('"')?.1.split_once('"')?;
        let (kind, guid) = id.split_once('-')?;
        Device::new(kind, guid, between(rest, '"').unwrap_or_default())
    }

    /// From `CA 7 1 0x<guid> 4x NDR - SW 2 9 0x<guid> ( '<description>' - '<description>' )`, or a port with no cable.
    fn from_port(line: &'a str) -> Option<(Device<'a>, Option<Device<'a>>)> {
        let end = |text: &str, description| {
            let mut words = text.split_whitespace();
            let (kind, guid) = (words.next()?, words.nth(2)?);
            Device::new(kind, guid.strip_prefix("0x").or(guid.strip_prefix("0X"))?, description)
        };
        let (ends, descriptions) = (line.split_once('\'')?.0, between(line, '\'')?);
        let Some((near, far)) = ends.split_once('-') else { return Some((end(ends, descriptions)?, None)) };
        let is_separator = |text: &&str| text.trim() == "-";
        let separator = descriptions.split('\'').find(is_separator)?;
        let (first, second) = descriptions.split_once(&format!("'{separator}'"))?;
        Some((end(near, first)?, Some(end(far, second)?)))
    }
}

/// What lies between the first and the last `quote`.
fn between(text: &str, quote: char) -> Option<&str> {
    Some(text.split_once(quote)?.1.rsplit_once(quote)?.0)
}

fn add(fabric: &mut Fabric, near: &Device, far: Option<&Device>) {
    for (device, peer) in [(Some(near), far), (far, Some(near))] {
        let Some(Device::Switch { id, description }) = device else { continue };
        // A managed switch describes itself as `MF0;<name>:<model>/U1`.
        let name = description.split_once(';').and_then(|(_, rest)| rest.split(':').next());
        fabric.switch(id).names.extend(name.into_iter().chain([*description]).map(Into::into));
        match peer {
            Some(Device::Switch { id: peer, .. }) => fabric.link(id, peer),
            // Other cards are aggregation nodes, or still have their maker's description.
            Some(Device::Card { description }) => {
                if let [host, _card] = description.split_whitespace().collect::<Vec<_>>()[..] {
                    fabric.attach(id, host);
                }
            }
            _ => {}
        }
    }
}

/// Passes over lines of other kinds, since warnings and progress are often mixed in.
pub fn parse(text: &str) -> Result<Fabric, String> {
    let (mut fabric, mut record) = (Fabric::default(), None);
    let (mut recorded_switches, mut has_cards) = (BTreeSet::new(), false);
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        let wrong = |what: &str| format!("line {number}: {:?} is not {what}", excerpt(line, 80));
        let mut words = line.split_whitespace();
        let (first, is_numbered) = (words.next().unwrap_or_default(), words.next().is_some_and(is_number));
        let is_header = words.next().is_none_or(|word| !is_number(word));
        let port = first.strip_prefix('[').and_then(|rest| rest.split(']').next());
        if port.is_some_and(is_number) {
            let far = Device::from_record(line).ok_or_else(|| wrong("a whole port line"))?;
            add(&mut fabric, record.as_ref().ok_or_else(|| wrong("below a Switch or Ca line"))?, Some(&far));
        } else if is_numbered && ["switch", "sw", "ca", "rt"].contains(&&*first.to_ascii_lowercase()) {
            let ends =
                if is_header { Device::from_record(line).map(|near| (near, None)) } else { Device::from_port(line) };
            let (near, far) = ends.ok_or_else(|| wrong("a whole device or port line"))?;
            add(&mut fabric, &near, far.as_ref());
            match &near {
                Device::Switch { id, .. } => recorded_switches.extend(is_header.then(|| id.clone())),
                _ => has_cards = true,
            }
            record = is_header.then_some(near);
        }
    }
    if fabric.switches().next().is_none() {
        let first = text.lines().map(str::trim).find(|line| !line.is_empty()).unwrap_or_default();
        return Err(match has_cards {
            true => "the dump has no switch: its card's link is down, or leads straight to another card".into(),
            false => {
                format!("this is not the output of ibnetdiscover: it begins \"{}\"", excerpt(&printable(first), 120))
            }
        });
    }
    // The cards come last, and repeat what the switches have said.
    let missing = fabric.switches().find(|(id, _)| !recorded_switches.contains(*id));
    if let Some((id, _)) = missing.filter(|_| !has_cards && !recorded_switches.is_empty()) {
        return Err(format!("the dump is cut short: it has no record of switch {}", excerpt(&printable(id), 80)));
    }
    if fabric.switches().all(|(_, switch)| switch.hosts.is_empty()) {
        return Err(
            "no card in the dump names its host, as in \"node01 mlx5_0\"; the service rdma-ndd sets that".into()
        );
    }
    Ok(fabric)
}

fn is_number(word: &str) -> bool {
    word.parse::<u32>().is_ok()
}
