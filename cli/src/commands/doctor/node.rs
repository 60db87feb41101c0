//! What a compute node needs of its host: the kernel, the driver, and the container tools.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rackem_node_daemon::checkup::{Checkup, Part, checkup};
use rackem_node_daemon::settings::Settings;
use rackem_supervisor::container::trial::{Obstacle, try_to_start};
use rackem_text::count;

use super::folders::{barrier, check_space};
use super::report::{Report, Status};
use rackem_console::exit::Outcome;

const OLDEST_KERNEL: (u32, u32) = (5, 14);
/// Each with its package, and what does not work without it.
const TOOLS: [(&str, &str, &str); 4] = [
    ("mksquashfs", "squashfs-tools", "no container can be saved"),
    ("unsquashfs", "squashfs-tools", "no .sqsh image can be used"),
    ("skopeo", "skopeo", "no image can be pulled"),
    ("umoci", "umoci", "no image can be pulled"),
];
/// File systems on which an overlay cannot keep its changes, by the number that `statfs` gives.
const UNFIT_FOR_CONTAINERS: [(u32, &str); 6] = [
    (0x6969, "NFS"),
    (0x0bd0_0bd0, "Lustre"),
    (0x4750_4653, "GPFS"),
    (0x00c3_6400, "Ceph"),
    (0x6573_5546, "FUSE"),
    (0x794c_7630, "an overlay"),
];

pub fn check(report: &mut Report, folder: &Path, settings: Settings) -> Outcome {
    let found = checkup(folder, settings.clone(), rackem_stand_ins::driver)?;
    sandbox(report, &found, &settings);
    super::ssh::check(report, folder);
    problems(report, &found, folder.exists());
    driver(report, &found, &settings);
    jobs_folder(report, "heartbeats", &settings.paths.heartbeats, &settings, "mount a tmpfs there");
    jobs_folder(report, "temporary", &settings.paths.temporary, &settings, "create it, or change `paths.temporary`");
    containers(report, &found.containers);
    Ok(())
}

/// One in which every attempt gets a folder of its own.
fn jobs_folder(report: &mut Report, check: &'static str, folder: &Path, settings: &Settings, if_missing: &str) {
    match barrier(folder).filter(|_| !settings.run_as_self) {
        _ if !folder.is_dir() => {
            report.fail(check, format_args!("there is no folder {}", folder.display()), if_missing)
        }
        Some((message, fix)) => report.fail(check, message, fix),
        None => report.ok(check, format_args!("jobs can reach {}", folder.display())),
    }
}

fn version(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}

fn sandbox(report: &mut Report, found: &Checkup, settings: &Settings) {
    let is_root = rustix::process::geteuid().is_root();
    // Only a daemon that enforces refuses work for want of these.
    let status = if settings.unenforced { Status::Warning } else { Status::Failed };
    if settings.unenforced {
        let message = "`unenforced` is set, so a job can use other jobs' GPUs and IMEX channels";
        report.warn("isolation", message, "remove it from node.toml, and run the daemon as root");
    }
    if settings.run_as_self {
        let message = "`run_as_self` is set, so jobs may run as the daemon's user";
        report.warn("isolation", message, "remove it from node.toml; it is for development");
    }
    report.otherwise_ok("isolation", "it is enforced if the daemon runs as root");

    let (release, (major, minor)) = (rustix::system::uname().release().to_string_lossy().into_owned(), OLDEST_KERNEL);
    match version(&release) >= Some(OLDEST_KERNEL) {
        true => report.ok("kernel", format_args!("Linux {release}")),
        false => report.flag(
            status,
            "kernel",
            format_args!("Linux {release} has no cgroup.kill"),
            format_args!("install Linux {major}.{minor} or later"),
        ),
    }
    match &found.cgroups {
        Ok(folder) => {
            report.ok("cgroups", format_args!("jobs go in {folder}, with limits on CPUs, memory and processes"))
        }
        Err(error) => {
            let fix = "boot with systemd.unified_cgroup_hierarchy=1; a container needs to be privileged";
            report.flag(status, "cgroups", error, fix);
        }
    }
    match &found.device_filter {
        Ok(()) => report.ok("device-filter", "the kernel takes the BPF program"),
        Err(_) if !is_root => report.skip("device-filter", "only root can load a BPF program"),
        Err(error) => {
            let fix = "use a kernel with CONFIG_CGROUP_BPF, and leave the daemon CAP_SYS_ADMIN and the bpf system call";
            report.flag(status, "device-filter", format_args!("the kernel refuses the BPF program: {error}"), fix);
        }
    }
}

fn advice(part: Part) -> (&'static str, &'static str) {
    match part {
        Part::Driver => ("driver", "install and load NVIDIA's driver and its libnvidia-ml, until `nvidia-smi` works"),
        Part::Gpus => ("gpus", "see `nvidia-smi -q`; reset the GPUs or reboot, and check `gpus` in node.toml"),
        Part::GpuUse => ("gpu-use", "see `nvidia-smi`, and end the process; for MPS, set `check_gpu_use = false`"),
        Part::ImexList => {
            ("imex-list", "if it lasts, check `restart` under [imex] in node.toml, and see the service's log")
        }
        Part::ImexPeers => ("imex-peers", "see `nvidia-imex-ctl -N` here and on the peers, and compare their lists"),
        Part::Daemon => ("daemon", "mend the cause; the daemon's log may say more"),
        Part::Channels => ("imex-channels", "load a driver that has IMEX channels, with NVreg_ImexChannelCount=2048"),
        Part::ImexService => {
            ("imex-service", "start nvidia-imex on every tray of the rack, and see `nvidia-imex-ctl -N`")
        }
        Part::ImexGrace => ("imex-grace", "set it to a number of seconds, such as 30, and restart nvidia-imex"),
        Part::Domain => ("gpus", "see `Fabric` in `nvidia-smi -q`, and the NVLink partitions on the rack's switches"),
        Part::Rdma => ("rdma", "see `ibstat`; if a port is meant to be unused, set `rdma_ports` in node.toml"),
        Part::Uvm => ("uvm", "start the daemon, or run `nvidia-modprobe -u -c 0`"),
        Part::LockedMemory => {
            ("locked-memory", "start the daemon with LimitMEMLOCK=infinity, as its unit does, or with CAP_SYS_RESOURCE")
        }
        Part::MemoryPolicy => ("memory", "in a container, give the daemon CAP_SYS_NICE"),
        Part::KernelLog => ("kernel-log", "let the daemon read it; Xids are found there"),
        Part::Events => ("kernel-log", "mend the cause, and then `rackem node resume NAME`"),
    }
}

fn problems(report: &mut Report, found: &Checkup, is_enrolled: bool) {
    for problem in &found.problems {
        let (check, fix) = advice(problem.part);
        // A future node may still run another scheduler's jobs.
        let is_warning = problem.is_warning || (problem.part == Part::GpuUse && !is_enrolled);
        report.flag(if is_warning { Status::Warning } else { Status::Failed }, check, &problem.message, fix);
    }
}

/// A line for each check that has found no problem.
fn driver(report: &mut Report, found: &Checkup, settings: &Settings) {
    if found.problems.iter().any(|problem| problem.part == Part::Driver) {
        return;
    }
    report.otherwise_ok("locked-memory", "it is unlimited");
    match found.active_rdma_ports {
        0 => report.otherwise_skip("rdma", "no port is active, and none is expected"),
        ports => report.otherwise_ok("rdma", count(ports, "active port")),
    }
    let inventory = &found.inventory;
    if !found.has_gpus {
        return match settings.gpus {
            None => report.warn("driver", "there is no NVIDIA GPU", "if that is as meant, set `gpus = 0` in node.toml"),
            Some(_) => report.skip("driver", "there is no NVIDIA GPU"),
        };
    }
    match settings.made_up {
        Some(_) => report.skip("driver", "the GPUs are made up"),
        None => report.ok("driver", "it is loaded, and NVML works"),
    }
    let domain = inventory.cluster_uuid.as_ref().map(|uuid| format!("the NVLink domain {uuid}.{}", inventory.clique));
    let gpus = count(inventory.gpus.len(), "GPU");
    report.otherwise_ok("gpus", format_args!("{gpus} in {}", domain.as_deref().unwrap_or("no NVLink domain")));
    report.otherwise_ok("kernel-log", "no Xid that matters has been found in it");
    match settings.health.check_gpu_use {
        true => report.otherwise_ok("gpu-use", "nothing outside a job uses a GPU"),
        false => report.skip("gpu-use", "node.toml turns the check off"),
    }
    match settings.enforces() {
        true => report.otherwise_ok("uvm", "its device is there"),
        false => report.skip("uvm", "jobs that have no sandbox make its device themselves"),
    }
    if domain.is_some() {
        imex(report, found, settings);
    }
}

fn imex(report: &mut Report, found: &Checkup, settings: &Settings) {
    let inventory = &found.inventory;
    report.otherwise_ok("imex-channels", count(inventory.imex_channels.saturating_sub(1), "channel") + " for jobs");
    if !settings.imex.check {
        return report.skip("imex-service", "node.toml turns the checks of nvidia-imex off");
    }
    report.otherwise_ok("imex-service", "nvidia-imex is ready");
    let config = &settings.paths.imex_config;
    match std::fs::File::open(config) {
        Ok(_) => report.otherwise_ok("imex-grace", "the grace time is finite"),
        Err(error) => report.skip("imex-grace", format_args!("cannot read {}: {error}", config.display())),
    }
    for check in ["imex-peers"].into_iter().chain(settings.imex.manage.then_some("imex-list")) {
        match found.has_heard_daemon {
            true => report.otherwise_ok(check, "the daemon has found nothing wrong"),
            false => report.otherwise_skip(check, "only a running daemon can tell"),
        }
    }
}

fn find(program: &str) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0);
    std::env::split_paths(&std::env::var_os("PATH")?).map(|folder| folder.join(program)).find(is_program)
}

/// A node may have no use for containers, so nothing here fails.
fn containers(report: &mut Report, folder: &Path) {
    for (program, package, loss) in TOOLS.into_iter().filter(|(program, ..)| find(program).is_none()) {
        report.warn(
            "containers",
            format_args!("there is no {program} in PATH, so {loss}"),
            format_args!("install {package}"),
        );
    }
    if let Err(Obstacle { error, fix }) = try_to_start() {
        let whose = if rustix::process::geteuid().is_root() { "" } else { " under a daemon of this user" };
        report.warn("containers", format_args!("no container can start{whose}: {error}"), fix);
    }
    let disk = folder.ancestors().find_map(|known| rustix::fs::statfs(known).ok());
    if let Some((_, kind)) = disk.and_then(|disk| UNFIT_FOR_CONTAINERS.iter().find(|(id, _)| *id == disk.f_type as u32))
    {
        let message = format!("no container can start: {} is on {kind}", folder.display());
        report.warn("containers", message, "put `folder` in node.toml's [containers] on a local disk");
    }
    if let Some((message, fix)) = barrier(folder) {
        report.warn("containers", message, fix);
    }
    report.otherwise_ok("containers", "the tools are there, and a trial container could be mounted");
    if folder.exists() {
        check_space(report, "image-space", folder);
    }
}

#[test]
fn kernel_releases_compare_by_number() {
    let releases = ["5.4.0-216-generic", "5.14.0-503.el9.aarch64+64k", "6.8.0-1025-nvidia-64k", "4.19", "odd"];
    assert_eq!(releases.map(|release| version(release) >= Some(OLDEST_KERNEL)), [false, true, true, false, false]);
}
