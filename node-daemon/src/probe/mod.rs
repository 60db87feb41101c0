//! Finds out what the node has, and what its driver says is wrong with that. Any call here may block.

mod count;
mod driver;
mod nvml;
pub mod readings;

use std::collections::BTreeMap;
use std::time::Instant;

pub use driver::Driver;
use futures_util::future::BoxFuture;
pub use nvml::Nvidia;
use nvml_wrapper::error::NvmlError;
use rackem_proto::node as pb;

use self::count::Count;
use self::readings::Reading;
use crate::health::board::{Finding, Verdict};
use crate::host::Host;
use crate::settings::Settings;

/// The check of the IMEX channels and the sandbox.
pub const SET_UP: &str = "set-up";

/// What the daemon asks of the GPUs. The first three may block, and are called by one thread at a time.
pub trait GpuDriver: Send + Sync {
    /// One for each GPU.
    fn readings(&self, driver: &Driver) -> anyhow::Result<Vec<Result<Reading, NvmlError>>>;
    /// In percent, by UUID, for the GPUs that say.
    fn utilisation(&self) -> BTreeMap<String, u32>;
    /// Lets go of the GPUs until the next reading, so that they can be reset.
    fn close(&self);
    /// Returns once the driver holds nothing of an attempt whose processes have ended.
    fn released(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

/// Gives the driver of the node that has this name and these settings.
pub type ChooseDriver = fn(&str, &Settings) -> Box<dyn GpuDriver>;

pub struct Probed {
    pub inventory: pb::Inventory,
    pub findings: Vec<Finding>,
    /// Whether or not they work.
    pub has_gpus: bool,
}

#[derive(Default)]
pub struct Prober {
    count: Count,
    can_enforce: bool,
    /// The last probe.
    pub began: Option<Instant>,
}

impl Prober {
    pub fn probe(&mut self, host: &Host, may_write: bool) -> Probed {
        self.began = Some(Instant::now());
        let mut inventory = plain(host);
        let (readings, driver) = match Driver::read(&host.settings.paths)
            .and_then(|driver| Ok((host.gpus.readings(&driver)?, driver)))
        {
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

    /// Spares the probes from building a sandbox to find out.
    pub fn assume_enforcement(&mut self) {
        self.can_enforce = true;
    }

    pub fn forget_count(&mut self) {
        self.count.forget();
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
    let physical = rackem_supervisor::folder::entries(&settings.paths.network)
        .filter(|interface| interface.join("device").exists());
    physical
        .filter_map(|interface| std::fs::read_to_string(interface.join("speed")).ok()?.trim().parse::<u64>().ok())
        .sum()
}
