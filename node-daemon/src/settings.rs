//! `node.toml`: where the controllers are, and anything about the node that should not be probed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rackem_text::quantity::{parse_bandwidth, parse_size};
use rackem_text::{Span, features, gpu_type};
use serde::{Deserialize, Deserializer, de};

use crate::containers::Containers;
use crate::health::settings::{self as health, Check, Health, Hook, Imex, XidAction};

pub const FILE: &str = "node.toml";
/// The most process ids that Linux can have.
pub const MAX_PROCESSES: u64 = 4 << 20;
const MAX_CPUS: u32 = 1 << 16;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The controllers, as `host:port`.
    pub endpoints: Vec<String>,
    /// What other nodes' tasks connect to. Default: the node's name.
    pub address: Option<String>,
    /// The UDP port on which it answers other nodes as a witness. Default: 7403, or any other if that is taken.
    pub witness_port: Option<u16>,
    /// Its block's name. Default: the NVLink domain.
    pub block: Option<String>,
    /// Its cloud's id for it, by which topology providers know it.
    pub instance: Option<String>,
    pub region: Option<String>,
    /// What jobs can ask for with `--constraint`.
    pub features: Vec<String>,
    /// Empty states none. Default: the product's name, from NVML.
    pub gpu_type: Option<String>,
    /// With any other number the node takes no work. Default: the most that it has had.
    pub gpus: Option<u32>,
    /// Whether it must be in an NVLink domain to take jobs of several nodes. Default: if it has been, or is a GB200 or GB300.
    pub nvlink_domain: Option<bool>,
    /// With fewer active ones it takes only jobs of one node. Default: the most that it has had.
    pub rdma_ports: Option<u32>,
    pub cpus: Option<std::num::NonZeroU32>,
    #[serde(deserialize_with = "some_size")]
    pub memory: Option<u64>,
    /// Written in Gbit/s, held in Mbit/s.
    #[serde(deserialize_with = "some_bandwidth")]
    pub bandwidth: Option<u64>,
    /// Runs jobs with no sandbox even as root.
    pub unenforced: bool,
    /// Runs as the daemon's own user the jobs of root, and of users whom this host does not know or cannot become.
    pub run_as_self: bool,
    /// Of each task's output in the daemon's folder, the last this many bytes are kept.
    #[serde(deserialize_with = "size")]
    pub output_limit: u64,
    /// For all of the output in the daemon's folder. Default: a quarter of its file system.
    #[serde(deserialize_with = "some_size")]
    pub output_total: Option<u64>,
    pub output_retention: Span,
    /// Of each attempt, with its threads. Default: its portion of half of what the kernel allows.
    pub max_processes: Option<u64>,
    /// Gives each attempt its own `/dev/shm` and IPC namespace.
    pub private_ipc: bool,
    pub paths: Paths,
    pub cgroups: Cgroups,
    pub containers: Containers,
    pub health: Health,
    /// Overrides the built-in table.
    pub xids: BTreeMap<u32, XidAction>,
    pub imex: Imex,
    pub checks: Vec<Check>,
    pub prolog: Option<Hook<60>>,
    pub epilog: Option<Hook<300>>,
    pub stall: Option<Hook<60>>,
    pub repair: Option<Hook<1_200>>,
    pub reboot: Option<Hook<1_200>>,
    /// Not read by the daemon, but by whoever chooses its GPU driver.
    pub made_up: Option<MadeUp>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Paths {
    pub nvml: PathBuf,
    /// Only `rackem doctor gpu` loads it.
    pub cuda: PathBuf,
    pub modprobe: PathBuf,
    pub devices: PathBuf,
    pub driver_params: PathBuf,
    pub channels: PathBuf,
    /// Holds the tasks' heartbeat files, so every user must be able to enter it.
    pub heartbeats: PathBuf,
    /// Holds each attempt's `TMPDIR`, so every user must be able to enter it.
    pub temporary: PathBuf,
    pub boot_id: PathBuf,
    pub mounts: PathBuf,
    pub network: PathBuf,
    pub pci: PathBuf,
    /// Has the CPUs and the NUMA nodes.
    pub system: PathBuf,
    pub infiniband: PathBuf,
    pub kernel_log: PathBuf,
    pub imex_ctl: PathBuf,
    pub imex_config: PathBuf,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cgroups {
    /// Holds the attempts' cgroups, below the root of each hierarchy.
    pub parent: String,
    /// In v1 hierarchies, puts `parent` below the daemon's own cgroup, so that the daemon's limits cover its jobs.
    pub inside_own: bool,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MadeUp {
    pub gpus: u8,
    pub cluster_uuid: Option<String>,
    /// A folder whose files say how busy the GPUs are, and what is wrong with them.
    pub state: Option<PathBuf>,
    /// A hosts file for the tasks, who also get the node's name as their host's.
    pub hosts: Option<PathBuf>,
}

/// What the daemon's command line says of the node.
#[derive(Debug, Clone, Default)]
pub struct Flags {
    /// Beside the file's.
    pub features: Vec<String>,
    /// In place of the file's.
    pub gpu_type: Option<String>,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            endpoints: Vec::new(),
            address: None,
            witness_port: None,
            block: None,
            instance: None,
            region: None,
            features: Vec::new(),
            gpu_type: None,
            gpus: None,
            nvlink_domain: None,
            rdma_ports: None,
            cpus: None,
            memory: None,
            bandwidth: None,
            unenforced: false,
            run_as_self: false,
            output_limit: 256 << 20,
            output_total: None,
            output_retention: Span::days(7),
            max_processes: None,
            private_ipc: true,
            paths: Paths::default(),
            cgroups: Cgroups::default(),
            containers: Containers::default(),
            health: Health::default(),
            xids: BTreeMap::new(),
            imex: Imex::default(),
            checks: Vec::new(),
            prolog: None,
            epilog: None,
            stall: None,
            repair: None,
            reboot: None,
            made_up: None,
        }
    }
}

impl Default for Paths {
    fn default() -> Paths {
        Paths {
            nvml: "libnvidia-ml.so.1".into(),
            cuda: "libcuda.so.1".into(),
            modprobe: "/sbin/modprobe".into(),
            devices: "/proc/devices".into(),
            driver_params: "/proc/driver/nvidia/params".into(),
            channels: "/dev/nvidia-caps-imex-channels".into(),
            heartbeats: "/dev/shm".into(),
            temporary: "/tmp".into(),
            boot_id: "/proc/sys/kernel/random/boot_id".into(),
            mounts: "/proc/self/mounts".into(),
            network: "/sys/class/net".into(),
            pci: "/sys/bus/pci/devices".into(),
            system: "/sys/devices/system".into(),
            infiniband: "/sys/class/infiniband".into(),
            kernel_log: "/dev/kmsg".into(),
            imex_ctl: "/usr/bin/nvidia-imex-ctl".into(),
            imex_config: "/etc/nvidia-imex/config.cfg".into(),
        }
    }
}

impl Paths {
    /// On a made-up tray this is not `/dev`.
    pub fn device_folder(&self) -> &Path {
        self.channels.parent().unwrap_or(Path::new("/dev"))
    }
}

impl Default for Cgroups {
    fn default() -> Cgroups {
        Cgroups { parent: "rackem".into(), inside_own: false }
    }
}

/// A number, quoted or not, perhaps with a unit.
fn quantity<'de, D: Deserializer<'de>>(
    from: D,
    parse: fn(&str) -> Result<u64, rackem_text::Error>,
) -> Result<u64, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a number, or a quoted number with its unit")]
    enum Written {
        Text(String),
        Number(f64),
    }
    let text = match Written::deserialize(from)? {
        Written::Text(text) => text,
        Written::Number(number) => number.to_string(),
    };
    parse(&text).map_err(de::Error::custom)
}

pub(crate) fn size<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    quantity(from, parse_size)
}

fn some_size<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    size(from).map(Some)
}

fn some_bandwidth<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    quantity(from, parse_bandwidth).map(Some)
}

impl Settings {
    pub fn load(folder: &Path) -> anyhow::Result<Settings> {
        let path = folder.join(FILE);
        let is_missing = matches!(path.try_exists(), Ok(false));
        ensure!(!is_missing, "there is no {}; `rackem enrol` makes a node's folder", path.display());
        let mut settings: Settings = rackem_disk::read_settings(&path, &[])?;
        ensure!(!settings.endpoints.is_empty(), "{}: `endpoints` must list the controllers", path.display());
        ensure!(settings.paths.channels.is_absolute(), "{}: `paths.channels` must be absolute", path.display());
        ensure!(settings.paths.heartbeats.is_absolute(), "{}: `paths.heartbeats` must be absolute", path.display());
        ensure!(settings.paths.imex_ctl.is_absolute(), "{}: `paths.imex_ctl` must be absolute", path.display());
        ensure!(settings.paths.temporary.is_absolute(), "{}: `paths.temporary` must be absolute", path.display());
        ensure!(
            settings.max_processes.is_none_or(|most| (1..=MAX_PROCESSES).contains(&most)),
            "{}: `max_processes` must be from 1 to {MAX_PROCESSES}",
            path.display()
        );
        ensure!(
            settings.cpus.is_none_or(|cpus| cpus.get() <= MAX_CPUS),
            "{}: `cpus` must be from 1 to {MAX_CPUS}",
            path.display()
        );
        settings.containers.validate().with_context(|| path.display().to_string())?;
        health::validate(&settings).with_context(|| path.display().to_string())?;
        settings.add(Flags::default()).with_context(|| path.display().to_string())?;
        Ok(settings)
    }

    /// Also checks the features and the GPU type, and puts them in their usual form.
    pub(crate) fn add(&mut self, flags: Flags) -> anyhow::Result<()> {
        self.features = features::settle([self.features.clone(), flags.features].concat())?;
        self.gpu_type = flags.gpu_type.or(self.gpu_type.take());
        if let Some(name) = self.gpu_type.as_mut().filter(|name| !name.is_empty()) {
            *name = gpu_type::parse(name)?;
        }
        Ok(())
    }

    /// Whether jobs get a sandbox. Without root they cannot.
    pub fn enforces(&self) -> bool {
        !self.unenforced && rustix::process::geteuid().is_root()
    }
}
