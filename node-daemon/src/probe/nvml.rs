//! Asks NVML, loaded at run time, for the GPUs and their NVLink domain.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings as sys;
use rackem_proto::node::Gpu;

use super::Gpus;

const FABRIC_UNSUPPORTED: u8 = 0;
const FABRIC_COMPLETED: u8 = 3;

pub struct Library(Nvml);

impl Library {
    pub fn load(path: &Path) -> anyhow::Result<Library> {
        let loaded = Nvml::builder().lib_path(path.as_os_str()).init();
        loaded
            .map(Library)
            .with_context(|| format!("the NVIDIA driver is loaded, and NVML ({}) does not work", path.display()))
    }

    pub(super) fn gpus(&self) -> anyhow::Result<Gpus> {
        let mut found = Gpus::default();
        for index in 0..self.0.device_count().context("NVML cannot count the GPUs")? {
            let read = || {
                let device = self.0.device_by_index(index)?;
                anyhow::Ok((Gpu { uuid: device.uuid()?, minor: device.minor_number()? }, self.fabric(&device)?))
            };
            let (gpu, fabric) = read().with_context(|| format!("GPU {index}"))?;
            ensure!(index == 0 || fabric == found.fabric, "GPU {index} and GPU 0 report different NVLink domains");
            found.gpus.push(gpu);
            found.fabric = fabric;
        }
        Ok(found)
    }

    /// In percent, by UUID, for the GPUs that say.
    pub fn utilisation(&self) -> BTreeMap<String, u32> {
        let devices = (0..self.0.device_count().unwrap_or(0)).filter_map(|index| self.0.device_by_index(index).ok());
        devices.filter_map(|device| Some((device.uuid().ok()?, device.utilization_rates().ok()?.gpu))).collect()
    }

    /// `None` is no fault: it is a GPU without multi-node NVLink.
    fn fabric(&self, device: &Device) -> anyhow::Result<Option<(String, u32)>> {
        let Some(info) = self.fabric_info(device)?.filter(|info| info.state != FABRIC_UNSUPPORTED) else {
            return Ok(None);
        };
        ensure!(info.state == FABRIC_COMPLETED, "it has not finished joining the NVLink fabric");
        ensure!(
            info.status == sys::nvmlReturn_enum_NVML_SUCCESS,
            "it failed to join the NVLink fabric (status {})",
            info.status
        );
        let hex = hex::encode(info.clusterUuid);
        let uuid = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
        Ok((info.clusterUuid != [0; 16]).then_some((uuid, info.cliqueId)))
    }

    /// nvml-wrapper has no call for this. Version 3 of the structure is version 2 and one more field.
    #[expect(unsafe_code, reason = "a call into the driver's library")]
    fn fabric_info(&self, device: &Device) -> anyhow::Result<Option<sys::nvmlGpuFabricInfoV_t>> {
        // A driver without the function predates GB200.
        let Ok(call) = &self.0.lib().nvmlDeviceGetGpuFabricInfoV else { return Ok(None) };
        for (version, size) in
            [(2, size_of::<sys::nvmlGpuFabricInfo_v2_t>()), (3, size_of::<sys::nvmlGpuFabricInfo_v3_t>())]
        {
            let mut info = sys::nvmlGpuFabricInfo_v3_t {
                version: size as u32 | version << 24,
                clusterUuid: [0; 16],
                status: 0,
                cliqueId: 0,
                state: 0,
                healthMask: 0,
                healthSummary: 0,
            };
            // SAFETY: the handle is from this library, and `info` is at least as large as its version says.
            match unsafe { call(device.handle(), &mut info) } {
                sys::nvmlReturn_enum_NVML_SUCCESS => return Ok(Some(info)),
                sys::nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED => return Ok(None),
                sys::nvmlReturn_enum_NVML_ERROR_ARGUMENT_VERSION_MISMATCH => {}
                code => bail!("NVML cannot read its fabric state (error {code})"),
            }
        }
        bail!("NVML takes neither version 2 nor version 3 of the fabric information")
    }
}
