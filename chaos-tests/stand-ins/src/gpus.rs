//! Made-up GPUs. They are well and idle, unless a file in their `state` folder says otherwise.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use nvml_wrapper::error::NvmlError;
use rackem_proto::node::Gpu;

use futures_util::future::BoxFuture;
use rackem_node_daemon::probe::readings::*;
use rackem_node_daemon::probe::{Driver, GpuDriver, Nvidia};
use rackem_node_daemon::settings::{MadeUp, Paths, Settings};

use crate::{hardware, imex};

/// Holds a percentage.
pub const BUSY: &str = "busy";
/// Holds the word of a [`Fault::Gpu`](crate::faults::Fault::Gpu).
pub const GPU: &str = "gpu";
/// Holds the word of a [`Fault::Fabric`](crate::faults::Fault::Fabric).
pub const FABRIC: &str = "fabric";
/// Holds a number.
pub const CLIQUE: &str = "clique";
/// Holds a ClusterUUID, in place of the settings'.
pub const CLUSTER: &str = "cluster";
/// Holds the word of a [`Fault::Imex`](crate::faults::Fault::Imex).
pub const IMEX: &str = "imex";
/// While it exists, the driver does not answer.
pub const DRIVER: &str = "driver";
/// While it exists, the driver keeps a process of each attempt that ends.
pub const UNKILLABLE: &str = "unkillable";

/// What each draws, busy or not. It has 1 GiB in use for each percent that it is busy.
const WATTS: u64 = 500;
const POLL: Duration = Duration::from_millis(100);

fn gpu(node: &str, minor: u8) -> Gpu {
    Gpu { uuid: format!("GPU-{node}-{minor}"), minor: minor.into() }
}

/// Made-up GPUs if the node's settings have `[made_up]`, and otherwise NVIDIA's driver.
pub fn driver(node: &str, settings: &Settings) -> Box<dyn GpuDriver> {
    match settings.made_up.clone() {
        Some(made_up) => {
            Box::new(MadeUpGpus { node: node.to_owned(), settings: made_up, paths: settings.paths.clone() })
        }
        None => Box::new(Nvidia::new(settings)),
    }
}

struct MadeUpGpus {
    node: String,
    settings: MadeUp,
    paths: Paths,
}

impl MadeUpGpus {
    fn state(&self, name: &str) -> Option<String> {
        Some(std::fs::read_to_string(self.settings.state.as_ref()?.join(name)).ok()?.trim().to_owned())
    }

    fn number(&self, name: &str) -> Option<u32> {
        self.state(name)?.parse().ok()
    }

    fn cluster_uuid(&self) -> Option<String> {
        self.state(CLUSTER).or_else(|| self.settings.cluster_uuid.clone())
    }

    fn stand_ins(&self) -> Option<PathBuf> {
        Some(self.settings.state.as_ref()?.parent()?.to_owned())
    }
}

impl GpuDriver for MadeUpGpus {
    fn samples(&self) -> BTreeMap<String, Sample> {
        let (percent, gpus) =
            (self.number(BUSY).unwrap_or(0), if self.state(DRIVER).is_some() { 0 } else { self.settings.gpus });
        let sample = Sample {
            busy_pct: Some(percent),
            memory_bytes: Some(u64::from(percent) << 30),
            memory_node: None,
            energy_mj: Some(rackem_supervisor::uptime_ms() * WATTS),
        };
        (0..gpus).map(|minor| (gpu(&self.node, minor).uuid, sample)).collect()
    }

    fn readings(&self, _: &Driver) -> anyhow::Result<Vec<Result<Reading, NvmlError>>> {
        while self.state(DRIVER).is_some() {
            std::thread::sleep(POLL);
        }
        let (harm, trouble) = (self.state(GPU).unwrap_or_default(), self.state(FABRIC).unwrap_or_default());
        let mut fabric = self.cluster_uuid().map_or_else(Fabric::default, |cluster_uuid| {
            let clique = self.number(CLIQUE).unwrap_or(1);
            Fabric { state: FABRIC_COMPLETED, cluster_uuid, clique, ..Fabric::default() }
        });
        match trouble.as_str() {
            "joining" => fabric.state = FABRIC_IN_PROGRESS,
            "failed" => fabric.status = 999,
            "unhealthy" => fabric.health_summary = SUMMARY_UNHEALTHY,
            "degraded" => fabric.health_summary = SUMMARY_LIMITED,
            "zero-uuid" => fabric.cluster_uuid = "00000000-0000-0000-0000-000000000000".into(),
            _ => {}
        }
        let product = || Some("NVIDIA GB200".to_owned());
        let read = |minor| {
            Ok(Reading {
                gpu: gpu(&self.node, minor),
                product: product(),
                fabric: fabric.clone(),
                pci_address: Some(hardware::pci_address(minor)),
                ..Reading::default()
            })
        };
        let mut readings: Vec<Result<Reading, NvmlError>> = (0..self.settings.gpus).map(read).collect();
        if let Some(Ok(mut last)) = readings.pop().filter(|_| harm != "missing") {
            (last.remap_pending, last.remap_failed) = (harm == "remap-pending", harm == "remap-failed");
            last.recovery_action = u64::from(harm == "needs-reset");
            last.usage.processes.extend((harm == "stray-process").then_some(1));
            last.usage.memory_bytes = if harm == "memory-held" { 24 << 30 } else { 0 };
            last.fabric.clique ^= u32::from(trouble == "split");
            readings.push(if harm == "lost" { Err(NvmlError::GpuLost) } else { Ok(last) });
        }
        Ok(readings)
    }

    fn close(&self) {}

    fn load_module(&self, name: &str) -> anyhow::Result<()> {
        let (devices, [.., major]) = (std::fs::read_to_string(&self.paths.devices)?, crate::unused_majors()?);
        let devices = format!("{devices}{major} {name}\n");
        Ok(rackem_disk::replace(&self.paths.devices, rackem_disk::Survive::Crash, devices.as_bytes())?)
    }

    /// A fault may have put a program in the tool's place.
    fn ask_imex(&self, arguments: &[&str]) -> Option<String> {
        let trouble = self.state(IMEX).unwrap_or_default();
        match arguments {
            _ if trouble == "missing" || self.paths.imex_ctl.exists() => None,
            ["-q"] => Some("READY\n".into()),
            _ => imex::status(&self.stand_ins()?, &self.node, &self.cluster_uuid()?, trouble == "cut-off").ok(),
        }
    }

    fn released(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            while self.state(UNKILLABLE).is_some() {
                tokio::time::sleep(POLL).await;
            }
        })
    }
}
