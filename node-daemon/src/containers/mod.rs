//! What a node has for containers: `[containers]` in `node.toml`, and an attempt's devices.

mod tidy;

use std::path::{Path, PathBuf};

use anyhow::ensure;
use rackem_proto::node as pb;
use serde::Deserialize;

pub use self::tidy::tidy;
use crate::host::Host;
use rackem_supervisor::sandbox::channel_path;

/// Beside the GPUs' own. Those that a node lacks are left out.
const SHARED_DEVICES: [&str; 6] =
    ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset", "gdrdrv", "infiniband"];

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Containers {
    /// Default: beside the daemon's folder, which users cannot enter.
    pub folder: Option<PathBuf>,
    pub image_retention: rackem_text::Span,
    /// For every container, written as in `--container-mounts`.
    pub mounts: Vec<String>,
    /// Registries that need no TLS, besides those on loopback.
    pub plain_http: Vec<String>,
    pub driver_folders: Vec<String>,
}

impl Default for Containers {
    fn default() -> Containers {
        let debian = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
        Containers {
            folder: None,
            image_retention: rackem_text::Span::days(7),
            mounts: Vec::new(),
            plain_http: Vec::new(),
            driver_folders: vec![debian, "/usr/lib64".into(), "/usr/bin".into()],
        }
    }
}

impl Containers {
    pub fn validate(&self) -> anyhow::Result<()> {
        ensure!(self.folder.as_deref().is_none_or(Path::is_absolute), "`containers.folder` must be absolute");
        for folder in &self.driver_folders {
            ensure!(folder.starts_with('/'), "`containers.driver_folders`: {folder:?} must be absolute");
        }
        for text in &self.mounts {
            let mount =
                rackem_text::container::mount(text).map_err(|error| anyhow::anyhow!("`containers.mounts`: {error}"))?;
            let is_absolute = mount.source.is_none_or(|source| source.starts_with('/'));
            ensure!(is_absolute, "`containers.mounts`: the source of {text:?} must be absolute");
        }
        Ok(())
    }
}

pub fn root(node: &Host) -> PathBuf {
    let mut beside = node.folder.clone().into_os_string();
    beside.push("-containers");
    node.settings.containers.folder.clone().unwrap_or(beside.into())
}

pub fn host(node: &Host, launch: &pb::Launch) -> pb::ContainerHost {
    let (settings, paths) = (&node.settings.containers, &node.settings.paths);
    // On a made-up tray this is not /dev.
    let dev = paths.channels.parent().unwrap_or(Path::new("/dev"));
    let gpus = launch.gpus.iter().map(|gpu| dev.join(format!("nvidia{}", gpu.minor)));
    let own = [channel_path(&paths.channels, launch.imex_channel), paths.heartbeats.clone()];
    let devices = gpus.chain(SHARED_DEVICES.map(|name| dev.join(name))).chain(own);
    pb::ContainerHost {
        folder: root(node).display().to_string(),
        devices: devices.map(|path| path.display().to_string()).collect(),
        driver_folders: if launch.gpus.is_empty() { Vec::new() } else { settings.driver_folders.clone() },
        mounts: settings.mounts.clone(),
        plain_http: settings.plain_http.clone(),
    }
}
