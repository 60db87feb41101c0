//! Made-up GB200 trays: each node's settings, and stand-ins for what the NVIDIA driver would provide.
//!
//! The device nodes have majors that no driver uses, so opening one gives ENXIO where it is allowed
//! and EPERM where the device filter denies it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;
use rackem_disk::Survive;
use rackem_node_daemon::settings::{self, Settings};
use rackem_server::founding::ClusterFolder;
use rackem_state::NodeName;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

const GPUS: u32 = 4;
const CHANNELS: &str = "dev/nvidia-caps-imex-channels";

pub struct Tray {
    pub name: NodeName,
    pub rack: u32,
    pub block: String,
}

/// Gives the reason why isolation is not enforced, if it is not.
pub fn write(
    cluster: &ClusterFolder,
    trays: &[Tray],
    endpoints: &[String],
    unenforced: bool,
) -> anyhow::Result<Option<String>> {
    let majors = unused_majors()?;
    let write_one = |tray: &Tray, enforce: bool| {
        let (own, stand_ins) =
            (cluster.nodes().join(tray.name.as_str()), cluster.0.join("trays").join(tray.name.as_str()));
        write_stand_ins(&stand_ins, majors, enforce)?;
        rackem_disk::replace(
            &own.join(settings::FILE),
            Survive::Crash,
            node_settings(tray, &stand_ins, endpoints, enforce).as_bytes(),
        )?;
        Settings::load(&own)
    };
    let why_not = match trays.first() {
        _ if unenforced => Some("as asked".to_owned()),
        _ if !rustix::process::geteuid().is_root() => Some("it needs root".to_owned()),
        Some(tray) => write_one(tray, true)
            .and_then(|settings| rackem_node_daemon::check_enforcement(&settings))
            .err()
            .map(|error| format!("{error:#}")),
        None => None,
    };
    trays.iter().try_for_each(|tray| write_one(tray, why_not.is_none()).map(drop))?;
    Ok(why_not)
}

/// For GPUs and for channels, from the ranges that Linux sets aside for local use.
fn unused_majors() -> anyhow::Result<[u32; 2]> {
    let devices = fs::read_to_string("/proc/devices").unwrap_or_default();
    let taken: Vec<u32> = devices.lines().filter_map(|line| line.split_whitespace().next()?.parse().ok()).collect();
    let mut free = (120..=127).chain(60..=63).filter(|major| !taken.contains(major));
    free.next().zip(free.next()).map(Into::into).context("no device major is free")
}

fn write_stand_ins(folder: &Path, [gpu_major, imex_major]: [u32; 2], with_devices: bool) -> anyhow::Result<()> {
    fs::create_dir_all(folder.join(CHANNELS))?;
    fs::write(
        folder.join("devices"),
        format!("Character devices:\n{gpu_major} nvidia\n{imex_major} nvidia-caps-imex-channels\n"),
    )?;
    fs::write(folder.join("params"), "ImexChannelCount: 2048\n")?;
    fs::write(folder.join("boot_id"), fs::read("/proc/sys/kernel/random/boot_id")?)?;
    let gpus = (0..GPUS).map(|minor| (format!("dev/nvidia{minor}"), gpu_major, minor));
    // Many real images create channel 0 on the host. Jobs must not see it.
    let others = [("dev/nvidiactl".to_owned(), gpu_major, 255), (format!("{CHANNELS}/channel0"), imex_major, 0)];
    for (name, major, minor) in gpus.chain(others).filter(|_| with_devices) {
        let path = folder.join(name);
        let _ = fs::remove_file(&path);
        mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), makedev(major, minor))
            .context("cannot make device nodes")?;
        fs::set_permissions(&path, PermissionsExt::from_mode(0o666))?;
    }
    Ok(())
}

fn node_settings(tray: &Tray, stand_ins: &Path, endpoints: &[String], enforce: bool) -> String {
    let path = |name: &str| stand_ins.join(name).display().to_string();
    let table = toml::toml! {
        endpoints = (endpoints.to_vec())
        address = "127.0.0.1"
        block = (tray.block.clone())
        cpus = 144
        memory = "960G"
        bandwidth = 1600
        unenforced = (!enforce)
        run_as_self = true

        [made_up]
        gpus = GPUS
        cluster_uuid = (format!("00000000-0000-4000-8000-{:012}", tray.rack))

        [paths]
        devices = (path("devices"))
        driver_params = (path("params"))
        channels = (path(CHANNELS))
        boot_id = (path("boot_id"))

        [cgroups]
        inside_own = true
    };
    table.to_string()
}
