//! How many GPUs the node should have: as many as `node.toml` says, or else the most that it has had.

use rackem_disk::{Survive, record};
use rackem_proto::node::GpuCount;

use crate::health::board::{Finding, Verdict};
use crate::host::Host;

const FILE: &str = "gpus";

#[derive(Default)]
pub struct Count {
    /// `None` until the file has been read.
    known: Option<GpuCount>,
}

impl Count {
    pub fn forget(&mut self) {
        self.known = Some(GpuCount::default());
    }

    pub fn judge(&mut self, host: &Host, found: u32, may_write: bool) -> Option<Finding> {
        let (path, configured) = (host.folder.join(FILE), host.settings.gpus);
        let old = self.known.take().unwrap_or_else(|| record::load(&path).unwrap_or_default());
        let this_boot = if old.boot_id == host.boot_id { old.most_this_boot.max(found) } else { found };
        let new = GpuCount { most: old.most.max(found), boot_id: host.boot_id.clone(), most_this_boot: this_boot };
        let survive = if configured.is_none() && new.most > 0 { Survive::PowerCut } else { Survive::Crash };
        if may_write
            && new != old
            && let Err(error) = record::save(&path, survive, &new)
        {
            tracing::error!(%error, "cannot record the number of GPUs");
        }
        let most = self.known.insert(new).most;
        let (verdict, expected, why) = match configured {
            Some(expected) if found == expected => return None,
            // Only a GPU that has gone since the boot can be a job's. A typing mistake must stop none.
            _ if found < this_boot => (Verdict::Fatal, this_boot, "it has had since it booted"),
            Some(expected) if found < expected => (Verdict::Unfit, expected, "node.toml expects"),
            Some(expected) => (Verdict::Fault, expected, "node.toml expects"),
            None if found < most => (Verdict::Unfit, most, "it once had"),
            None => return None,
        };
        Some(verdict.of("gpu count", format_args!("the node has {found} of the {expected} GPUs that {why}")))
    }
}
