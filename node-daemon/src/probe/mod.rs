//! Finds out what the node has, and what its driver says is wrong with that. Any call here may block.

mod count;
mod driver;
pub mod made_up;
mod nvml;
mod readings;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

pub use driver::Driver;
use nvml_wrapper::error::NvmlError;
use rackem_proto::node as pb;

use self::count::Count;
use self::readings::Reading;
use crate::daemon::Host;
use crate::health::board::{Finding, Verdict};
use crate::settings::Settings;

/// The check of the IMEX channels and the sandbox.
pub const SET_UP: &str = "set-up";

pub struct Probed {
    pub inventory: pb::Inventory,
    pub findings: Vec<Finding>,
    /// Whether or not they work.
    pub has_gpus: bool,
}

#[derive(Default)]
pub struct Prober {
    nvml: Option<nvml::Library>,
    count: Count,
    can_enforce: bool,
    /// The last probe.
    pub began: Option<Instant>,
}

impl Prober {
    pub fn probe(&mut self, host: &Host, may_write: bool) -> Probed {
        self.began = Some(Instant::now());
        let mut inventory = plain(host);
        let (driver, readings) = match self.read(host) {
            Ok(read) => read,
            Err(error) => {
                return Probed { inventory, findings: vec![Verdict::Unsettled.of("driver", error)], has_gpus: true };
            }
        };
        let mut findings = readings::judge(&readings, &mut inventory);
        findings.extend(self.count.judge(host, readings.len() as u32, may_write));
        inventory.imex_channels = driver.imex_channels;
        inventory.gpu_type = readings::gpu_type(&readings, host.settings.gpu_type.as_deref());
        let set_up = driver.check_imex(inventory.cluster_uuid.is_some()).and_then(|()| self.enforce(&host.settings));
        findings.extend(set_up.err().map(|error| Verdict::Fault.of(SET_UP, error)));
        Probed { inventory, findings, has_gpus: !readings.is_empty() }
    }

    /// In percent, by UUID.
    pub fn utilisation(&self, host: &Host) -> BTreeMap<String, u32> {
        let made_up = host.settings.made_up.as_ref().map(|made_up| made_up.utilisation(&host.name));
        made_up.or_else(|| self.nvml.as_ref().map(nvml::Library::utilisation)).unwrap_or_default()
    }

    pub fn close(&mut self) {
        self.nvml = None;
    }

    /// Spares the probes from building a sandbox to find out.
    pub fn assume_enforcement(&mut self) {
        self.can_enforce = true;
    }

    pub fn forget_count(&mut self) {
        self.count.forget();
    }

    fn read(&mut self, host: &Host) -> anyhow::Result<(Driver, Vec<Result<Reading, NvmlError>>)> {
        let settings = &host.settings;
        let driver = Driver::read(&settings.paths)?;
        let readings = match &settings.made_up {
            Some(made_up) => made_up.readings(&host.name),
            None if driver.gpu_major.is_none() => {
                let unloaded = settings.gpus != Some(0) && has_gpu_on_pci(&settings.paths.pci);
                anyhow::ensure!(!unloaded, "the node has NVIDIA GPUs, and their driver is not loaded");
                Vec::new()
            }
            None => {
                // A library that has failed is loaded afresh, in case the driver was.
                let library = self.nvml.take().map_or_else(|| nvml::Library::load(&settings.paths.nvml), Ok)?;
                let readings = library.readings()?;
                self.nvml = readings.iter().all(Result::is_ok).then_some(library);
                readings
            }
        };
        Ok((driver, readings))
    }

    fn enforce(&mut self, settings: &Settings) -> anyhow::Result<()> {
        if settings.enforces() && !self.can_enforce {
            let advice = "cannot enforce isolation (`unenforced = true` in node.toml runs jobs without it)";
            crate::sandbox::check_enforcement(settings).map_err(|error| error.context(advice))?;
            self.can_enforce = true;
        }
        Ok(())
    }
}

/// NVIDIA's vendor id, and the class of a GPU that drives no display.
fn has_gpu_on_pci(devices: &Path) -> bool {
    crate::folder::entries(devices).any(|device| {
        let starts =
            |file, prefix| std::fs::read_to_string(device.join(file)).is_ok_and(|text| text.starts_with(prefix));
        starts("vendor", "0x10de") && starts("class", "0x0302")
    })
}

/// All that does not depend on the GPU driver.
pub fn plain(host: &Host) -> pb::Inventory {
    let settings = &host.settings;
    let system = rustix::system::sysinfo();
    // A twentieth of the memory is left to the system.
    let memory = (u128::from(system.totalram) * u128::from(system.mem_unit) / 20 * 19) as u64 >> 20 << 20;
    let cpus = || rustix::thread::sched_getaffinity(None).map_or(1, |allowed| allowed.count());
    pb::Inventory {
        address: settings.address.clone().unwrap_or_else(|| host.name.clone()),
        block: settings.block.clone(),
        instance: settings.instance.clone(),
        region: settings.region.clone(),
        features: settings.features.clone(),
        cpus: settings.cpus.map_or_else(cpus, Into::into),
        memory_bytes: settings.memory.unwrap_or(memory),
        bandwidth_mbit: settings.bandwidth.unwrap_or_else(|| bandwidth(settings)),
        isolated: settings.enforces(),
        ..pb::Inventory::default()
    }
}

/// The sum of the physical interfaces' speeds.
fn bandwidth(settings: &Settings) -> u64 {
    let physical =
        crate::folder::entries(&settings.paths.network).filter(|interface| interface.join("device").exists());
    physical
        .filter_map(|interface| std::fs::read_to_string(interface.join("speed")).ok()?.trim().parse::<u64>().ok())
        .sum()
}
