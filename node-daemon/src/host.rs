//! The node that a daemon runs on: its name, its settings, its folders and its health.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::{Context, ensure};
use rackem_proto::node::{Cpu, Keys};
use rackem_supervisor::Id;
use rackem_supervisor::folder::AttemptFolder;
use rackem_supervisor::launcher::Launcher;
use tokio::sync::{Notify, watch};

use crate::health::Health;
use crate::probe::{ChooseDriver, GpuDriver};
use crate::settings::Settings;
use crate::witness::vouching::Witness;

/// What all parts of a daemon share.
pub struct Host {
    pub name: String,
    pub folder: PathBuf,
    pub boot_id: String,
    pub settings: Settings,
    pub health: Health,
    pub gpus: Box<dyn GpuDriver>,
    pub launcher: Launcher,
    /// The probe's latest samples, in percent by UUID. A GPU that could not be sampled is left out.
    pub utilisation: watch::Sender<BTreeMap<String, u32>>,
    /// What the running launches wrote last.
    pub(crate) last_lines: watch::Sender<BTreeMap<Id, String>>,
    pub(crate) meters: crate::usage::Meters,
    /// As a leader last gave them.
    pub(crate) keys: watch::Sender<Keys>,
    /// Told when the node's certificate may be from an earlier CA.
    pub(crate) certificate_doubts: Notify,
    /// Read at the first launch.
    pub(crate) cpus: OnceLock<Vec<Cpu>>,
    attempts: Mutex<BTreeMap<Id, Holding>>,
    witness: Mutex<Witness>,
}

/// What an attempt has of the node.
#[derive(Debug, Default)]
pub(crate) struct Holding {
    pub cpu_slots: Vec<u32>,
    pub has_gpus: bool,
}

pub(crate) fn certified_name(folder: &Path) -> anyhow::Result<String> {
    let path = folder.join("cert.pem");
    let pem = rackem_disk::read_limited(&path, 1 << 20)?;
    let name = x509_parser::pem::parse_x509_pem(&pem).ok().and_then(|(_, pem)| {
        Some(pem.parse_x509().ok()?.subject().iter_common_name().next()?.as_str().ok()?.to_owned())
    });
    name.with_context(|| format!("{} is not a node's certificate", path.display()))
}

impl Host {
    pub fn open(folder: &Path, choose: ChooseDriver) -> anyhow::Result<Host> {
        let settings = Settings::load(folder)?;
        let path = &settings.paths.boot_id;
        let boot_id = String::from_utf8_lossy(&rackem_disk::read_limited(path, 1 << 20)?).trim().to_owned();
        let plain = !boot_id.is_empty() && boot_id.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        ensure!(plain, "{} does not hold a boot id", path.display());

        Ok(Host::new(certified_name(folder)?, folder.canonicalize()?, boot_id, settings, choose))
    }

    pub fn new(name: String, folder: PathBuf, boot_id: String, settings: Settings, choose: ChooseDriver) -> Host {
        Host {
            health: Health::new(&name, &settings, &folder.join("boots").join(&boot_id)),
            gpus: choose(&name, &settings),
            launcher: Launcher::new(folder.clone()),
            utilisation: watch::Sender::default(),
            last_lines: watch::Sender::default(),
            meters: Default::default(),
            keys: watch::Sender::default(),
            certificate_doubts: Notify::new(),
            cpus: OnceLock::new(),
            attempts: Mutex::default(),
            witness: Mutex::new(Witness::new(rackem_supervisor::uptime_ms())),
            name,
            folder,
            boot_id,
            settings,
        }
    }

    pub fn witness(&self) -> MutexGuard<'_, Witness> {
        self.witness.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Those that may have processes.
    pub(crate) fn attempts(&self) -> MutexGuard<'_, BTreeMap<Id, Holding>> {
        self.attempts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn boots(&self) -> PathBuf {
        self.folder.join("boots")
    }

    pub fn this_boot(&self) -> PathBuf {
        self.boots().join(&self.boot_id)
    }

    pub fn attempt(&self, id: Id) -> AttemptFolder {
        AttemptFolder(self.this_boot().join(id.to_string()))
    }

    pub fn output(&self) -> PathBuf {
        self.folder.join("output")
    }
}
