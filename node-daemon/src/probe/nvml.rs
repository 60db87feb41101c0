//! Asks NVML, loaded at run time, for the GPUs, their NVLink domain and their health.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Context;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::{NvmlError, nvml_try};
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings as sys;
use rackem_proto::node::Gpu;

use super::readings::{Fabric, Reading, Sample, Usage};
use super::{Driver, GpuDriver};
use crate::settings::Settings;

/// NVIDIA's driver, if the node has it.
pub struct Nvidia {
    path: PathBuf,
    modprobe: PathBuf,
    /// Where to look for GPUs that have no driver. `None` if the node should have no GPU.
    pci: Option<PathBuf>,
    library: Mutex<Option<Library>>,
}

impl Nvidia {
    pub fn new(settings: &Settings) -> Nvidia {
        let pci = (settings.gpus != Some(0)).then(|| settings.paths.pci.clone());
        Nvidia {
            path: settings.paths.nvml.clone(),
            modprobe: settings.paths.modprobe.clone(),
            pci,
            library: Mutex::new(None),
        }
    }

    fn library(&self) -> MutexGuard<'_, Option<Library>> {
        self.library.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl GpuDriver for Nvidia {
    fn readings(&self, driver: &Driver) -> anyhow::Result<Vec<Result<Reading, NvmlError>>> {
        if driver.gpu_major.is_none() {
            let is_unloaded = self.pci.as_deref().is_some_and(has_gpu_on_pci);
            anyhow::ensure!(!is_unloaded, "the node has NVIDIA GPUs, and their driver is not loaded");
            return Ok(Vec::new());
        }
        // A library that has failed is loaded afresh, in case the driver was.
        let mut kept = self.library();
        let library = kept.take().map_or_else(|| Library::load(&self.path), Ok)?;
        let readings = library.readings()?;
        *kept = readings.iter().all(Result::is_ok).then_some(library);
        Ok(readings)
    }

    fn samples(&self) -> BTreeMap<String, Sample> {
        self.library().as_ref().map(Library::samples).unwrap_or_default()
    }

    fn close(&self) {
        *self.library() = None;
    }

    fn load_module(&self, name: &str) -> anyhow::Result<()> {
        let ran = Command::new(&self.modprobe).arg(name).stdin(Stdio::null()).output();
        let ran = ran.with_context(|| format!("cannot run {}", self.modprobe.display()))?;
        anyhow::ensure!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr).trim());
        Ok(())
    }
}

/// Zero from a driver that predates the field.
fn recovery_action(device: &Device) -> u64 {
    let field = FieldId(sys::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION);
    let samples = device.field_values_for(&[field]).into_iter().flatten().flatten();
    match samples.filter_map(|sample| sample.value.ok()).next() {
        Some(SampleValue::U32(action)) => action.into(),
        Some(SampleValue::U64(action)) => action,
        Some(SampleValue::I64(action)) => action.unsigned_abs(),
        Some(SampleValue::F64(_)) | None => 0,
    }
}

fn pci_address(device: &Device) -> Option<String> {
    let pci = device.pci_info().ok()?;
    Some(format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device))
}

/// What NVML does not tell counts as unused.
fn usage(device: &Device) -> Usage {
    Usage {
        memory_bytes: device.memory_info().map_or(0, |memory| memory.used),
        processes: device.running_compute_processes().into_iter().flatten().map(|process| process.pid).collect(),
    }
}

fn sample(device: &Device) -> Sample {
    Sample {
        busy_pct: device.utilization_rates().ok().map(|rates| rates.gpu),
        memory_bytes: device.memory_info().ok().map(|memory| memory.used),
        memory_node: device.numa_node_id().ok(),
        energy_mj: device.total_energy_consumption().ok(),
    }
}

/// NVIDIA's vendor id, and the class of a GPU that drives no display.
fn has_gpu_on_pci(devices: &Path) -> bool {
    rackem_supervisor::folder::entries(devices).any(|device| {
        let starts =
            |file, prefix| std::fs::read_to_string(device.join(file)).is_ok_and(|text| text.starts_with(prefix));
        starts("vendor", "0x10de") && starts("class", "0x0302")
    })
}

struct Library(Nvml);

impl Library {
    fn load(path: &Path) -> anyhow::Result<Library> {
        let loaded = Nvml::builder().lib_path(path.as_os_str()).init();
        loaded
            .map(Library)
            .with_context(|| format!("the NVIDIA driver is loaded, and NVML ({}) does not work", path.display()))
    }

    fn readings(&self) -> anyhow::Result<Vec<Result<Reading, NvmlError>>> {
        let read = |index| {
            let device = self.0.device_by_index(index)?;
            let gpu = Gpu { uuid: device.uuid()?, minor: device.minor_number()? };
            let (remap_pending, remap_failed) = self.remapping(&device)?;
            Ok(Reading {
                gpu,
                product: device.name().ok(),
                fabric: self.fabric(&device)?,
                remap_pending,
                remap_failed,
                recovery_action: recovery_action(&device),
                pci_address: pci_address(&device),
                memory_node: device.numa_node_id().ok(),
                usage: usage(&device),
            })
        };
        Ok((0..self.0.device_count().context("NVML cannot count the GPUs")?).map(read).collect())
    }

    fn samples(&self) -> BTreeMap<String, Sample> {
        let devices = (0..self.0.device_count().unwrap_or(0)).filter_map(|index| self.0.device_by_index(index).ok());
        devices.filter_map(|device| Some((device.uuid().ok()?, sample(&device)))).collect()
    }

    /// Whether one is pending, and whether one has failed. nvml-wrapper has no call for this.
    #[expect(unsafe_code, reason = "a call into the driver's library")]
    fn remapping(&self, device: &Device) -> Result<(bool, bool), NvmlError> {
        let Ok(call) = &self.0.lib().nvmlDeviceGetRemappedRows else { return Ok((false, false)) };
        let [mut corrected, mut uncorrected, mut pending, mut failed] = [0; 4];
        // SAFETY: the handle is from this library, and the call writes one integer through each pointer.
        match nvml_try(unsafe { call(device.handle(), &mut corrected, &mut uncorrected, &mut pending, &mut failed) }) {
            Err(NvmlError::NotSupported | NvmlError::NoPermission) => Ok((false, false)),
            called => called.map(|()| (pending != 0, failed != 0)),
        }
    }

    /// Nor for this. Version 3 of the structure is version 2 and one more field.
    #[expect(unsafe_code, reason = "a call into the driver's library")]
    fn fabric(&self, device: &Device) -> Result<Fabric, NvmlError> {
        // A driver without the function predates GB200.
        let Ok(call) = &self.0.lib().nvmlDeviceGetGpuFabricInfoV else { return Ok(Fabric::default()) };
        let mut info = sys::nvmlGpuFabricInfo_v3_t {
            version: 0,
            clusterUuid: [0; 16],
            status: 0,
            cliqueId: 0,
            state: 0,
            healthMask: 0,
            healthSummary: 0,
        };
        let mut ask = |version: u32, size: usize| {
            info.version = size as u32 | version << 24;
            // SAFETY: the handle is from this library, and `info` is at least as large as its version says.
            unsafe { call(device.handle(), &mut info) }
        };
        let code = match ask(3, size_of::<sys::nvmlGpuFabricInfo_v3_t>()) {
            sys::nvmlReturn_enum_NVML_ERROR_ARGUMENT_VERSION_MISMATCH => {
                ask(2, size_of::<sys::nvmlGpuFabricInfo_v2_t>())
            }
            code => code,
        };
        if code == sys::nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED {
            return Ok(Fabric::default());
        }
        nvml_try(code)?;
        let hex = hex::encode(info.clusterUuid);
        Ok(Fabric {
            state: info.state,
            status: info.status,
            cluster_uuid: [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"),
            clique: info.cliqueId,
            health_mask: info.healthMask,
            health_summary: info.healthSummary,
        })
    }
}
