//! `faults.csv`: when each node is down.

use rackem_topology::{NodeName, Topologies};

use crate::notes::{Notes, quote};
use crate::table::Table;
use crate::{Error, Fault, Parsed};

const COLUMNS: [&str; 3] = ["node", "down_s", "up_s"];

/// `file` is the name for messages. Faults of one node that overlap become one.
pub fn read_faults(file: &str, bytes: &[u8], topologies: &Topologies) -> Result<Parsed<Fault>, Error> {
    let mut notes = Notes::new(file);
    let text = notes.decode(bytes)?;
    if text.trim().is_empty() {
        notes.warn("it is empty, so no node fails");
        return notes.finish(Vec::new());
    }
    let nodes = topologies.nodes();
    let table = Table::open(&text, &COLUMNS, &COLUMNS, &mut notes)?;
    let mut rows = table.read(&mut notes, |row, _| {
        let name = row.needed("node", row.text("node"))?;
        let node = name.parse::<NodeName>().ok().filter(|node| nodes.contains(node));
        let node = node.ok_or_else(|| row.bad("node", format!("the topology has no node {}", quote(name))))?;
        let down_s = row.needed("down_s", row.seconds("down_s")?)?;
        let up_s = row.needed("up_s", row.seconds("up_s")?)?;
        if up_s <= down_s {
            return Err(row.bad("up_s", format!("{up_s} is not after down_s, {down_s}")));
        }
        Ok(Some((Fault { node, down_s, up_s }, row.line)))
    })?;

    rows.sort_by(|(a, _), (b, _)| (&a.node, a.down_s).cmp(&(&b.node, b.down_s)));
    let mut faults: Vec<Fault> = Vec::new();
    for (fault, line) in rows {
        match faults.last_mut().filter(|last| last.node == fault.node && last.up_s > fault.down_s) {
            Some(last) => {
                last.up_s = last.up_s.max(fault.up_s);
                notes.tally(line, "joined to an overlapping fault of the same node");
            }
            None => faults.push(fault),
        }
    }
    faults.sort_by_key(|fault| fault.down_s);
    notes.finish(faults)
}
