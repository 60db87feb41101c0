//! What each GPU says of itself, and what that means for the node. Pure.

use std::collections::BTreeMap;

use nvml_wrapper::error::NvmlError;
use rackem_proto::node::{Gpu, GpuLocation, Inventory};

use crate::health::board::{Finding, Verdict};

pub const FABRIC_UNSUPPORTED: u8 = 0;
pub const FABRIC_IN_PROGRESS: u8 = 2;
pub const FABRIC_COMPLETED: u8 = 3;
pub const SUMMARY_UNHEALTHY: u8 = 2;
pub const SUMMARY_LIMITED: u8 = 3;
/// The check that finds a GPU waiting for `nvidia-imex`.
pub(crate) const IMEX_RECOVERY: &str = "imex recovery";

#[derive(Debug, Clone, Default)]
pub struct Fabric {
    pub state: u8,
    pub status: u32,
    pub cluster_uuid: String,
    pub clique: u32,
    /// Fields of two bits, in which 1 is true and 2 is false.
    pub health_mask: u32,
    /// Zero from a driver that gives none.
    pub health_summary: u8,
}

#[derive(Debug, Clone, Default)]
pub struct Reading {
    pub gpu: Gpu,
    /// Such as `NVIDIA GB200`.
    pub product: Option<String>,
    pub fabric: Fabric,
    pub remap_pending: bool,
    pub remap_failed: bool,
    /// What the driver says must be done, as in Xid 154. Zero is nothing.
    pub recovery_action: u64,
    /// As sysfs has it, such as `0008:01:00.0`.
    pub pci_address: Option<String>,
    /// The NUMA node that its memory is, if that is one.
    pub memory_node: Option<u32>,
    pub usage: Usage,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Usage {
    /// Without what the driver keeps for itself.
    pub memory_bytes: u64,
    pub processes: Vec<u32>,
}

/// What a GPU is doing. A figure that it does not give is `None`.
#[derive(Debug, Clone, Copy, Default)]
pub struct Sample {
    pub busy_pct: Option<u32>,
    pub memory_bytes: Option<u64>,
    /// As in [`Reading`].
    pub memory_node: Option<u32>,
    /// Since the driver was loaded.
    pub energy_mj: Option<u64>,
}

/// What a launch needs to know of a GPU.
#[derive(Debug, Clone)]
pub struct GpuState {
    pub location: GpuLocation,
    pub usage: Usage,
}

impl Reading {
    /// Whether it is of a kind that is sold in racks with NVLink between their trays. A zero UUID is usual on the others.
    pub(crate) fn is_for_racks(&self) -> bool {
        let product = self.product.as_deref().unwrap_or_default();
        self.fabric.has_joined() && ["GB200", "GB300"].iter().any(|name| product.contains(name))
    }

    /// The driver logs no Xid for an action that holds when it starts, nor for one that IMEX causes.
    fn judge_recovery(&self) -> Option<(Verdict, &'static str, String)> {
        let (verdict, check, what) = match self.recovery_action {
            0 => return None,
            1 => (Verdict::Fatal, "gpu", "it needs a reset"),
            2 => (Verdict::Fatal, "gpu", "it needs the node to reboot"),
            3 => (Verdict::Unsettled, "gpu", "it needs its peer-to-peer traffic to end"),
            4 => (Verdict::Unfit, "gpu", "it needs a reset once its work has ended"),
            5 => (Verdict::Unsettled, IMEX_RECOVERY, "it shares no memory until its IMEX domain has recovered"),
            other => return Some((Verdict::Warning, "gpu", format!("it asks for the recovery action {other}"))),
        };
        Some((verdict, check, what.into()))
    }
}

/// By UUID. `hosts_bytes` gives what the host's own processes and page cache have on a NUMA node.
pub(crate) fn states(
    readings: &[Result<Reading, NvmlError>],
    numa_node: impl Fn(&str) -> Option<u32>,
    hosts_bytes: impl Fn(u32) -> u64,
) -> BTreeMap<String, GpuState> {
    let mut readings = Vec::from_iter(readings.iter().flatten());
    readings.sort_by_key(|reading| &reading.pci_address);
    let state = |(index, reading): (u32, &Reading)| {
        let location = GpuLocation { index, numa_node: reading.pci_address.as_deref().and_then(&numa_node) };
        // The driver counts every page that is not free.
        let memory_bytes = reading.usage.memory_bytes.saturating_sub(reading.memory_node.map_or(0, &hosts_bytes));
        (reading.gpu.uuid.clone(), GpuState { location, usage: Usage { memory_bytes, ..reading.usage.clone() } })
    };
    (0..).zip(readings).map(state).collect()
}

impl Fabric {
    fn has_joined(&self) -> bool {
        self.state == FABRIC_COMPLETED && self.status == 0
    }

    /// `None` for a GPU without multi-node NVLink.
    fn domain(&self) -> Option<(&str, u32)> {
        let is_zero = self.cluster_uuid.bytes().all(|b| b == b'0' || b == b'-');
        (self.has_joined() && !is_zero).then_some((&self.cluster_uuid, self.clique))
    }

    /// Nothing here is fatal: a switch's hiccup shows on a whole rack, and a job that it breaks fails by itself.
    fn judge(&self) -> Option<(Verdict, String)> {
        let [degraded, route_recovery, route_unhealthy, timeout_recovery] =
            [0, 2, 4, 6].map(|shift| self.health_mask >> shift & 3 == 1);
        let (verdict, what) = match self.state {
            FABRIC_UNSUPPORTED => return None,
            FABRIC_COMPLETED if self.status != 0 => {
                return Some((
                    Verdict::Unsettled,
                    format!("it failed to join the NVLink fabric (status {})", self.status),
                ));
            }
            FABRIC_COMPLETED if route_unhealthy || self.health_summary == SUMMARY_UNHEALTHY => {
                (Verdict::Unsettled, "its NVLink fabric is unhealthy")
            }
            FABRIC_COMPLETED if route_recovery || timeout_recovery => {
                (Verdict::Unsettled, "its NVLink fabric is recovering")
            }
            FABRIC_COMPLETED if degraded || self.health_summary == SUMMARY_LIMITED => {
                (Verdict::Warning, "its NVLink bandwidth is degraded")
            }
            FABRIC_COMPLETED => return None,
            _ => (Verdict::Fault, "it has not finished joining the NVLink fabric"),
        };
        Some((verdict, what.into()))
    }
}

/// What the settings state, else the product that all of the GPUs are. A node with no GPUs has no type.
pub fn gpu_type(readings: &[Result<Reading, NvmlError>], stated: Option<&str>) -> Option<String> {
    let mut products = readings.iter().flatten().map(|reading| reading.product.as_deref());
    let first = products.next()?;
    let common = first.filter(|_| products.all(|product| product == first));
    rackem_text::gpu_type::parse(stated.or(common)?).ok()
}

/// Fills in the inventory's GPUs and domain.
pub fn judge(readings: &[Result<Reading, NvmlError>], inventory: &mut Inventory) -> Vec<Finding> {
    let (mut findings, mut first) = (Vec::new(), None);
    for (index, reading) in readings.iter().enumerate() {
        let mut find =
            |verdict: Verdict, check, what: &str| findings.push(verdict.of(check, format!("GPU {index}: {what}")));
        let reading @ Reading { gpu, fabric, remap_pending, remap_failed, .. } = match reading {
            Ok(reading) => reading,
            Err(error) => {
                match error {
                    NvmlError::GpuLost => find(Verdict::Fatal, "gpu", "it has fallen off the bus"),
                    NvmlError::ResetRequired => find(Verdict::Fatal, "gpu", "it needs a reset"),
                    _ => find(Verdict::Unsettled, "gpu", &format!("NVML cannot read it: {error}")),
                }
                continue;
            }
        };
        inventory.gpus.push(gpu.clone());
        if let Some((verdict, check, what)) = reading.judge_recovery() {
            find(verdict, check, &what);
        }
        if *remap_failed {
            find(Verdict::Unfit, "memory", "it failed to remap a row of its memory");
        } else if *remap_pending {
            find(Verdict::Warning, "memory", "it needs a reset to remap a row of its memory");
        }
        if let Some((verdict, what)) = fabric.judge() {
            find(verdict, "fabric", &what);
        }
        if fabric.has_joined() || fabric.state == FABRIC_UNSUPPORTED {
            let (other, domain) = *first.get_or_insert((index, fabric.domain()));
            if domain != fabric.domain() {
                find(Verdict::Unsettled, "fabric", &format!("it and GPU {other} report different NVLink domains"));
            }
        }
    }
    if let Some((_, Some((uuid, clique)))) = first {
        (inventory.cluster_uuid, inventory.clique) = (Some(uuid.into()), clique);
    }
    findings
}
