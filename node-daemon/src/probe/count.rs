//! What the node should have: what `node.toml` says, or else the most that it has had.

use std::collections::BTreeSet;

use rackem_disk::{Survive, record};
use rackem_proto::node::GpuCount;

use crate::health::board::{Finding, Verdict};
use crate::host::Host;
use crate::settings::Settings;

const FILE: &str = "gpus";

#[derive(Default)]
pub struct Count {
    /// `None` until the file has been read.
    known: Option<GpuCount>,
}

pub struct Found {
    pub gpus: u32,
    pub has_domain: bool,
    /// The active ones.
    pub rdma_ports: Vec<String>,
}

impl Count {
    /// Where `node.toml` states a number of ports, the names still tell which ports it means.
    pub fn forget(&mut self, host: &Host) {
        let used = self.take_known(host).used_rdma_ports;
        let used_rdma_ports = if host.settings.rdma_ports.is_some() { used } else { Vec::new() };
        self.known = Some(GpuCount { used_rdma_ports, ..GpuCount::default() });
    }

    fn take_known(&mut self, host: &Host) -> GpuCount {
        self.known.take().unwrap_or_else(|| record::load(&host.folder.join(FILE)).unwrap_or_default())
    }

    /// Gives the most that the node has had, now included.
    pub fn note(&mut self, host: &Host, found: &Found, may_write: bool) -> &GpuCount {
        let (path, settings) = (host.folder.join(FILE), &host.settings);
        let old = self.take_known(host);
        let used_ports = BTreeSet::from_iter(old.used_rdma_ports.iter().chain(&found.rdma_ports));
        let new = GpuCount {
            most: old.most.max(found.gpus),
            boot_id: host.boot_id.clone(),
            most_this_boot: if old.boot_id == host.boot_id { old.most_this_boot.max(found.gpus) } else { found.gpus },
            had_domain: old.had_domain || found.has_domain,
            most_rdma_ports: old.most_rdma_ports.max(found.rdma_ports.len() as u32),
            used_rdma_ports: used_ports.into_iter().cloned().collect(),
        };
        let is_relied_on = (settings.gpus.is_none() && new.most > 0)
            || (settings.nvlink_domain.is_none() && new.had_domain)
            || new.most_rdma_ports > 0;
        let survive = if is_relied_on { Survive::PowerCut } else { Survive::Crash };
        if may_write
            && new != old
            && let Err(error) = record::save(&path, survive, &new)
        {
            tracing::error!(%error, "cannot record the number of GPUs");
        }
        self.known.insert(new)
    }
}

pub fn judge_gpus(settings: &Settings, most: &GpuCount, found: u32) -> Option<Finding> {
    let (verdict, expected, why) = match settings.gpus {
        Some(expected) if found == expected => return None,
        // Only a GPU that has gone since the boot can be a job's. A typing mistake must stop none.
        _ if found < most.most_this_boot => (Verdict::Fatal, most.most_this_boot, "it has had since it booted"),
        Some(expected) if found < expected => (Verdict::Unfit, expected, "node.toml expects"),
        Some(expected) => (Verdict::Fault, expected, "node.toml expects"),
        None if found < most.most => (Verdict::Unfit, most.most, "it once had"),
        None => return None,
    };
    Some(verdict.of("gpu count", format_args!("the node has {found} of the {expected} GPUs that {why}")))
}

/// For a node that has GPUs and no NVLink domain. NCCL would do without NVLink between such nodes, and say nothing.
/// The cause is in the rack's switches, so no repair of the node follows.
pub fn judge_lack_of_domain(settings: &Settings, most: &GpuCount, is_for_racks: bool) -> Option<Finding> {
    let why = match settings.nvlink_domain {
        Some(true) => "node.toml expects one",
        None if most.had_domain => "it once had one",
        None if is_for_racks => "its GPUs are made for one (`nvlink_domain = false` in node.toml accepts that)",
        Some(false) | None => return None,
    };
    Some(Verdict::Standalone.of(super::NVLINK_DOMAIN, format_args!("it reports no NVLink domain, and {why}")))
}
