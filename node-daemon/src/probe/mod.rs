//! Finds out what the node has, and what its driver says is wrong with that. Any call here may block.

mod count;
mod driver;
pub(crate) mod numa;
mod nvml;
pub(crate) mod rdma;
pub mod readings;
pub(crate) mod uvm;

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Context;
pub use driver::Driver;
use futures_util::future::BoxFuture;
pub use nvml::Nvidia;
use nvml_wrapper::error::NvmlError;
use rackem_proto::node as pb;

use self::count::{Count, Found};
use self::numa::Numa;
use self::readings::{GpuState, Reading};
use crate::health::board::{Finding, Verdict};
use crate::host::Host;
use crate::settings::Settings;

/// The check of the IMEX channels and the sandbox.
pub const SET_UP: &str = "set-up";
pub(crate) const NVLINK_DOMAIN: &str = "nvlink domain";
pub(crate) const MEMORY_POLICY: &str = "memory policy";
pub const LOCKED_MEMORY: &str = "locked memory";

/// What the daemon asks of the GPUs. The first four may block, and are called by one thread at a time.
pub trait GpuDriver: Send + Sync {
    /// One for each GPU.
    fn readings(&self, driver: &Driver) -> anyhow::Result<Vec<Result<Reading, NvmlError>>>;
    /// By UUID, for the GPUs that answer.
    fn samples(&self) -> BTreeMap<String, readings::Sample>;
    /// Lets go of the GPUs until the next reading, so that they can be reset.
    fn close(&self);
    /// Loads another of the driver's kernel modules.
    fn load_module(&self, name: &str) -> anyhow::Result<()>;
    /// What `nvidia-imex-ctl` would print for these arguments, if the program is not to be run.
    fn ask_imex(&self, _arguments: &[&str]) -> Option<String> {
        None
    }
    /// Returns once the driver holds nothing of an attempt whose processes have ended.
    fn released(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

/// Gives the driver of the node that has this name and these settings.
pub type ChooseDriver = fn(&str, &Settings) -> Box<dyn GpuDriver>;

pub struct Probed {
    pub inventory: pb::Inventory,
    /// By UUID.
    pub gpus: BTreeMap<String, GpuState>,
    pub findings: Vec<Finding>,
    /// Whether or not they work.
    pub has_gpus: bool,
}

#[derive(Default)]
pub struct Prober {
    count: Count,
    can_enforce: bool,
    can_bind_memory: bool,
    /// It builds no sandbox, and makes no device.
    only_looks: bool,
    /// The last probe.
    pub began: Option<Instant>,
}

impl Prober {
    pub fn probe(&mut self, host: &Host, may_write: bool) -> Probed {
        self.began = Some(Instant::now());
        let mut inventory = plain(host);
        let (readings, driver) =
            match Driver::read(&host.settings.paths).and_then(|driver| Ok((host.gpus.readings(&driver)?, driver))) {
                Ok(read) => read,
                Err(error) => {
                    let findings = vec![Verdict::Unsettled.of("driver", error)];
                    return Probed { inventory, gpus: BTreeMap::new(), findings, has_gpus: true };
                }
            };
        let mut findings = readings::judge(&readings, &mut inventory);
        // A service that runs only during jobs leaves the domain unrecovered between jobs.
        findings.retain(|finding| host.settings.imex.check || finding.check != readings::IMEX_RECOVERY);
        findings.extend(self.count_parts(host, &readings, &inventory, may_write));
        findings.extend((!readings.is_empty()).then(|| self.provide_uvm(host, &driver)).flatten());
        findings.extend(locked_memory());
        inventory.imex_channels = driver.imex_channels;
        inventory.gpu_type = readings::gpu_type(&readings, host.settings.gpu_type.as_deref());
        let set_up = driver.check_imex(inventory.cluster_uuid.is_some()).and_then(|()| self.enforce(&host.settings));
        findings.extend(set_up.err().map(|error| Verdict::Fault.of(SET_UP, error)));
        findings
            .extend(self.try_memory_policy(&host.settings).err().map(|error| Verdict::Fault.of(MEMORY_POLICY, error)));
        let paths = &host.settings.paths;
        let gpus = readings::states(
            &readings,
            |address| numa::node_of_device(&paths.pci, address),
            |node| numa::hosts_bytes(&paths.system, node),
        );
        Probed { inventory, gpus, findings, has_gpus: !readings.is_empty() }
    }

    fn count_parts(
        &mut self,
        host: &Host,
        readings: &[Result<Reading, NvmlError>],
        inventory: &pb::Inventory,
        may_write: bool,
    ) -> Vec<Finding> {
        let (settings, ports) = (&host.settings, rdma::ports(&host.settings.paths.infiniband));
        let found = Found {
            gpus: readings.len() as u32,
            has_domain: inventory.cluster_uuid.is_some(),
            rdma_ports: ports.iter().filter(|port| port.is_active()).map(|port| port.name.clone()).collect(),
        };
        let most = self.count.note(host, &found, may_write);
        let mut findings = Vec::from_iter(count::judge_gpus(settings, most, found.gpus));
        // Without GPUs, such ports are mostly redundant Ethernet.
        if found.gpus > 0 || settings.rdma_ports.is_some() {
            findings.extend(rdma::judge(&ports, settings.rdma_ports, most.most_rdma_ports, &most.used_rdma_ports));
        }
        if found.gpus > 0 && !found.has_domain {
            let is_for_racks = readings.iter().flatten().any(Reading::is_for_racks);
            findings.extend(count::judge_lack_of_domain(settings, most, is_for_racks));
        }
        findings
    }

    /// Jobs that have no sandbox can provide it themselves.
    fn provide_uvm(&self, host: &Host, driver: &Driver) -> Option<Finding> {
        let devices = host.settings.paths.device_folder();
        if !host.settings.enforces() {
            return None;
        }
        if self.only_looks {
            let message = format!("there is no {} yet; the daemon creates it", devices.join(uvm::MODULE).display());
            return (!uvm::is_there(devices, driver)).then(|| Verdict::Advice.of(uvm::CHECK, message));
        }
        uvm::provide(host, driver).err().map(|error| Verdict::Fault.of(uvm::CHECK, error))
    }

    /// A container's seccomp filter may forbid it, and then every task would fail. A made-up tray does without.
    fn try_memory_policy(&mut self, settings: &Settings) -> anyhow::Result<()> {
        if self.can_bind_memory || settings.made_up.is_some() {
            return Ok(());
        }
        let numa = Numa::read(&settings.paths.system);
        if numa.has_other_nodes {
            // The policy ends with the thread.
            let tried = std::thread::spawn(move || rackem_supervisor::bind_memory(&numa.memory_nodes(), false)).join();
            let tried = tried.map_err(|_| anyhow::anyhow!("the check panicked"))?;
            tried.context("cannot keep jobs' memory out of the GPUs; allow the system call set_mempolicy")?;
        }
        self.can_bind_memory = true;
        Ok(())
    }

    pub fn only_look(&mut self) {
        self.only_looks = true;
    }

    pub fn forget_count(&mut self, host: &Host) {
        self.count.forget(host);
    }

    fn enforce(&mut self, settings: &Settings) -> anyhow::Result<()> {
        if settings.enforces() && !self.can_enforce && !self.only_looks {
            let advice = "cannot enforce isolation (`unenforced = true` in node.toml runs jobs without it)";
            crate::sandbox::check_enforcement(settings).map_err(|error| error.context(advice))?;
            self.can_enforce = true;
        }
        Ok(())
    }
}

/// What tasks inherit, once the limit has been raised as far as it can be.
pub fn locked_memory() -> Option<Finding> {
    let limit = rackem_text::quantity::show_size(rackem_supervisor::raise_locked_memory_limit()?);
    let message = format!("locked memory is limited to {limit}, which is too little for RDMA");
    Some(Verdict::Advice.of(LOCKED_MEMORY, message))
}

/// All that does not depend on the GPU driver.
pub fn plain(host: &Host) -> pb::Inventory {
    let settings = &host.settings;
    let numa = Numa::read(&settings.paths.system);
    // A twentieth of the memory is left to the system.
    let memory = (numa.memory_bytes() / 20 * 19) >> 20 << 20;
    pb::Inventory {
        address: settings.address.clone().unwrap_or_else(|| host.name.clone()),
        block: settings.block.clone(),
        instance: settings.instance.clone(),
        region: settings.region.clone(),
        features: settings.features.clone(),
        cpus: settings.cpus.map_or(numa.allowed_cpus.len() as u32, Into::into),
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
