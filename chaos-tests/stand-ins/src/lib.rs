//! Made-up GB200 trays: a node's settings, and stand-ins for what the NVIDIA driver would provide.
//!
//! The device nodes have majors that no driver uses, so opening one gives ENXIO where it is allowed
//! and EPERM where the device filter denies it.

pub mod faults;
mod gpus;
mod hardware;
pub mod hollow;
pub mod hosts;
mod imex;
pub mod nccl;
mod power;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
pub use gpus::driver;
pub use power::power_off;
use rackem_disk::Survive;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use self::faults::{GPU_STATE, IMEX_CTL, KERNEL_LOG, REBOOT_PROGRAM, REPAIR_HOOK};
use rackem_node_daemon::settings::{self, Settings};

pub const GPUS: u32 = 4;
pub const CPUS: u32 = 144;
pub const MEMORY_GIB: u32 = 960;
pub const BANDWIDTH_GBIT: u32 = 1_600;
/// Another id in this file is a reboot.
pub const BOOT_ID: &str = "boot_id";
const CHANNELS: &str = "dev/nvidia-caps-imex-channels";

pub struct Tray {
    /// The daemon's folder.
    pub folder: PathBuf,
    /// Where the driver's files go.
    pub stand_ins: PathBuf,
    /// Each number is an NVLink domain.
    pub rack: u32,
    pub block: String,
    pub imex_channels: u32,
}

/// Writes every tray's files. Gives the reason why isolation is not enforced, if it is not.
pub fn write(trays: &[Tray], endpoints: &[String], unenforced: bool) -> anyhow::Result<Option<String>> {
    let majors = unused_majors()?;
    hosts::write(trays)?;
    trays.first().map(|tray| hardware::write(&tray.stand_ins.with_file_name(hardware::FOLDER))).transpose()?;
    let write_one = |(place, tray): (usize, &Tray), enforce: bool| {
        write_stand_ins(tray, majors, enforce)?;
        let text = node_settings(tray, place, endpoints, enforce);
        rackem_disk::replace(&tray.folder.join(settings::FILE), Survive::Crash, text.as_bytes())?;
        Settings::load(&tray.folder)
    };
    let why_not = match trays.first() {
        _ if unenforced => Some("as asked".to_owned()),
        _ if !rustix::process::geteuid().is_root() => Some("it needs root".to_owned()),
        Some(tray) => write_one((0, tray), true)
            .and_then(|settings| rackem_node_daemon::check_enforcement(&settings))
            .err()
            .map(|error| format!("{error:#}")),
        None => None,
    };
    trays.iter().enumerate().try_for_each(|tray| write_one(tray, why_not.is_none()).map(drop))?;
    Ok(why_not)
}

/// For GPUs, channels and unified memory, from the ranges that Linux sets aside for local use.
fn unused_majors() -> anyhow::Result<[u32; 3]> {
    let devices = fs::read_to_string("/proc/devices").unwrap_or_default();
    let taken: Vec<u32> = devices.lines().filter_map(|line| line.split_whitespace().next()?.parse().ok()).collect();
    let free = Vec::from_iter((120..=127).chain(60..=63).filter(|major| !taken.contains(major)));
    free.first_chunk().copied().context("no device major is free")
}

fn write_stand_ins(tray: &Tray, [gpu_major, imex_major, _]: [u32; 3], with_devices: bool) -> anyhow::Result<()> {
    let folder = &tray.stand_ins;
    fs::create_dir_all(folder.join(CHANNELS))?;
    // As after a boot, nobody has loaded the module for unified memory yet.
    fs::write(
        folder.join("devices"),
        format!("Character devices:\n{gpu_major} nvidia\n{imex_major} nvidia-caps-imex-channels\n"),
    )?;
    fs::write(folder.join("params"), format!("ImexChannelCount: {}\n", tray.imex_channels))?;
    faults::install(folder)?;
    imex::install(folder)?;
    boot(folder, &fs::read_to_string("/proc/sys/kernel/random/boot_id")?)?;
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

fn boot(stand_ins: &Path, id: &str) -> std::io::Result<()> {
    let log = fs::File::options().create(true).append(true).open(stand_ins.join(KERNEL_LOG))?;
    if fs::read_to_string(stand_ins.join(BOOT_ID)).is_ok_and(|old| old != id) {
        log.set_len(0)?;
    }
    fs::write(stand_ins.join(BOOT_ID), id)
}

fn cluster_uuid(rack: u32) -> String {
    format!("00000000-0000-4000-8000-{rack:012}")
}

fn node_settings(tray: &Tray, place: usize, endpoints: &[String], enforce: bool) -> String {
    let path = |name: &str| tray.stand_ins.join(name).display().to_string();
    let shared = tray.stand_ins.with_file_name(hardware::FOLDER);
    let checks = ["fault", "warning", "fatal"].map(|severity| {
        let run = path(&format!("checks/{severity}"));
        toml::toml! { name = (format!("made-up-{severity}")) run = run severity = severity interval = "1s" }
    });
    // Times are short, so that a fault plays out while someone watches.
    let table = toml::toml! {
        endpoints = (endpoints.to_vec())
        address = "127.0.0.1"
        block = (tray.block.clone())
        gpus = GPUS
        cpus = CPUS
        nvlink_domain = true
        rdma_ports = (hardware::PORTS)
        bandwidth = BANDWIDTH_GBIT
        unenforced = (!enforce)
        run_as_self = true
        checks = (checks.to_vec())

        [health]
        interval = "1s"
        driver_timeout = "5s"
        settle_time = "5s"
        unkillable_fault = "3s"
        unkillable_warning = "1m"
        gpu_release_timeout = "2s"

        [imex]
        interval = "1s"
        timeout = "2s"
        restart = (vec![path(imex::RESTART)])
        address = (tray.folder.file_name().unwrap_or_default().display().to_string())

        [prolog]
        run = (path("prolog"))

        [epilog]
        run = (path("epilog"))

        [stall]
        run = (path("stall"))
        timeout = "10s"

        [repair]
        run = (path(REPAIR_HOOK))

        [reboot]
        run = (path(REBOOT_PROGRAM))

        [made_up]
        gpus = GPUS
        cluster_uuid = (cluster_uuid(tray.rack))
        state = (path(GPU_STATE))
        hosts = (hosts::path(tray).display().to_string())

        [paths]
        devices = (path("devices"))
        driver_params = (path("params"))
        channels = (path(CHANNELS))
        boot_id = (path(BOOT_ID))
        kernel_log = (path(KERNEL_LOG))
        imex_ctl = (path(IMEX_CTL))
        imex_config = (path(imex::CONFIG))
        system = (hardware::system(&shared, place).display().to_string())
        pci = (shared.join("pci").display().to_string())
        infiniband = (path(hardware::INFINIBAND))

        [cgroups]
        inside_own = true

        [containers]
        folder = (path("containers"))
        driver_folders = (vec![path("driver")])
    };
    table.to_string()
}
