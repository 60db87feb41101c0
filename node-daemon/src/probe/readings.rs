//! What each GPU says of itself, and what that means for the node. Pure.

use nvml_wrapper::error::NvmlError;
use rackem_proto::node::{Gpu, Inventory};

use crate::health::board::{Finding, Verdict};

pub const FABRIC_UNSUPPORTED: u8 = 0;
pub const FABRIC_IN_PROGRESS: u8 = 2;
pub const FABRIC_COMPLETED: u8 = 3;
pub const SUMMARY_UNHEALTHY: u8 = 2;
pub const SUMMARY_LIMITED: u8 = 3;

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
}

impl Fabric {
    fn has_joined(&self) -> bool {
        self.state == FABRIC_COMPLETED && self.status == 0
    }

    /// `None` is no fault: it is a GPU without multi-node NVLink.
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
            FABRIC_COMPLETED if self.domain().is_none() => return None,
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
        let Reading { gpu, fabric, remap_pending, remap_failed, .. } = match reading {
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
