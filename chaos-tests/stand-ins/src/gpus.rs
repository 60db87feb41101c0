//! Made-up GPUs. They are well and idle, unless a file in their `state` folder says otherwise.

use std::collections::BTreeMap;
use std::time::Duration;

use nvml_wrapper::error::NvmlError;
use rackem_proto::node::Gpu;

use futures_util::future::BoxFuture;
use rackem_node_daemon::probe::readings::*;
use rackem_node_daemon::probe::{Driver, GpuDriver, Nvidia};
use rackem_node_daemon::settings::{MadeUp, Settings};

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
/// While it exists, the driver does not answer.
pub const DRIVER: &str = "driver";
/// While it exists, the driver keeps a process of each attempt that ends.
pub const UNKILLABLE: &str = "unkillable";

const POLL: Duration = Duration::from_millis(100);

fn gpu(node: &str, minor: u8) -> Gpu {
    Gpu { uuid: format!("GPU-{node}-{minor}"), minor: minor.into() }
}

/// Made-up GPUs if the node's settings have `[made_up]`, and otherwise NVIDIA's driver.
pub fn driver(node: &str, settings: &Settings) -> Box<dyn GpuDriver> {
    match settings.made_up.clone() {
        Some(settings) => Box::new(MadeUpGpus { node: node.to_owned(), settings }),
        None => Box::new(Nvidia::new(settings)),
    }
}

struct MadeUpGpus {
    node: String,
    settings: MadeUp,
}

impl MadeUpGpus {
    fn state(&self, name: &str) -> Option<String> {
        Some(std::fs::read_to_string(self.settings.state.as_ref()?.join(name)).ok()?.trim().to_owned())
    }

    fn number(&self, name: &str) -> Option<u32> {
        self.state(name)?.parse().ok()
    }
}

impl GpuDriver for MadeUpGpus {
    fn utilisation(&self) -> BTreeMap<String, u32> {
        let (percent, gpus) =
            (self.number(BUSY).unwrap_or(0), if self.state(DRIVER).is_some() { 0 } else { self.settings.gpus });
        (0..gpus).map(|minor| (gpu(&self.node, minor).uuid, percent)).collect()
    }

    fn readings(&self, _: &Driver) -> anyhow::Result<Vec<Result<Reading, NvmlError>>> {
        while self.state(DRIVER).is_some() {
            std::thread::sleep(POLL);
        }
        let (harm, trouble) = (self.state(GPU).unwrap_or_default(), self.state(FABRIC).unwrap_or_default());
        let mut fabric = self.state(CLUSTER).or_else(|| self.settings.cluster_uuid.clone()).map_or_else(
            Fabric::default,
            |cluster_uuid| {
                let clique = self.number(CLIQUE).unwrap_or(1);
                Fabric { state: FABRIC_COMPLETED, cluster_uuid, clique, ..Fabric::default() }
            },
        );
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
                ..Reading::default()
            })
        };
        let mut readings: Vec<Result<Reading, NvmlError>> = (0..self.settings.gpus).map(read).collect();
        if let Some(Ok(mut last)) = readings.pop().filter(|_| harm != "missing") {
            (last.remap_pending, last.remap_failed) = (harm == "remap-pending", harm == "remap-failed");
            last.fabric.clique ^= u32::from(trouble == "split");
            readings.push(if harm == "lost" { Err(NvmlError::GpuLost) } else { Ok(last) });
        }
        Ok(readings)
    }

    fn close(&self) {}

    fn released(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            while self.state(UNKILLABLE).is_some() {
                tokio::time::sleep(POLL).await;
            }
        })
    }
}
