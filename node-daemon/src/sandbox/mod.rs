//! An attempt's sandbox: a cgroup with limits, a device filter, a private channel mount, IPC of its own,
//! and the user's identity.
//!
//! The channel is guarded twice. The mount shows the job only its own, at the path where CUDA looks.
//! The filter denies every other, however the job comes by a device node for it.

pub mod account;
pub mod cgroup;
mod filter;
pub mod ipc;
mod mount;

use std::path::{Path, PathBuf};

use anyhow::Context;
use rackem_proto::node as pb;

use self::ipc::SharedMemory;
use crate::portion::Portion;
use crate::probe::Driver;
use crate::settings::{MAX_PROCESSES, Settings};

/// `/dev/nvidia-modeset` and `/dev/nvidiactl` share the GPUs' major, and every job may open them.
const SHARED_GPU_MINORS: [u32; 2] = [254, 255];
/// Libraries start a thread for each of the node's CPUs, however few the job has.
const LEAST_PROCESSES: u64 = 4_096;

pub fn plan(
    settings: &Settings,
    driver: &Driver,
    name: &str,
    launch: &pb::Launch,
    portion: Portion,
) -> anyhow::Result<pb::Sandbox> {
    let guard = |major: Option<u32>, allowed_minors| major.map(|major| pb::GuardedDevices { major, allowed_minors });
    let guarded = [
        guard(driver.imex_major, vec![launch.imex_channel]),
        guard(driver.gpu_major, launch.gpus.iter().map(|gpu| gpu.minor).chain(SHARED_GPU_MINORS).collect()),
        guard(driver.caps_major, Vec::new()),
    ];
    Ok(pb::Sandbox {
        cgroups: Some(cgroup::Parents::find(settings)?.create()?.child(name)),
        guarded: guarded.into_iter().flatten().collect(),
        imex_major: driver.imex_major,
        max_processes: settings.max_processes.unwrap_or_else(|| default_max_processes(portion)),
        private_ipc: settings.private_ipc,
    })
}

/// The job's portion of half of what the kernel allows, which leaves the daemon room to start processes.
/// The floor comes first, so many small jobs together can have more than that half.
fn default_max_processes(portion: Portion) -> u64 {
    let read = |name| std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok();
    let kernels = ["pid_max", "threads-max"].into_iter().filter_map(read).fold(MAX_PROCESSES, u64::min);
    portion.of(kernels / 2).max(LEAST_PROCESSES)
}

/// Makes the cgroups, and moves the calling thread to namespaces that its children will inherit.
/// The paths that are `needed` stay in view.
pub fn build(
    sandbox: &pb::Sandbox,
    launch: &pb::Launch,
    channel_folder: Option<&str>,
    needed: &[PathBuf],
) -> anyhow::Result<Option<SharedMemory>> {
    let cgroups = sandbox.cgroups.as_ref().context("the plan has no cgroups")?;
    cgroup::create(cgroups, launch.cpus, launch.memory_bytes)?;
    cgroup::limit_processes(cgroups, sandbox.max_processes)?;
    filter::attach(Path::new(&cgroups.unified), &sandbox.guarded).context("cannot attach the device filter")?;
    ipc::new_session_keyring();
    let channel = sandbox.imex_major.zip(channel_folder);
    if channel.is_some() || sandbox.private_ipc {
        mount::new_namespace().context("cannot make a mount namespace")?;
    }
    if let Some((major, folder)) = channel {
        mount::private_channel(Path::new(folder), major, launch.imex_channel)?;
    }
    if sandbox.private_ipc { ipc::make_private(launch.memory_bytes, needed) } else { Ok(None) }
}

pub fn channel_path(folder: &Path, channel: u32) -> PathBuf {
    folder.join(format!("channel{channel}"))
}

/// Whether the kernel takes a device filter. None is attached.
pub fn check_filter() -> std::io::Result<()> {
    filter::load(&[pb::GuardedDevices { major: 1, allowed_minors: vec![1] }]).map(drop)
}

/// Builds a sandbox and takes it down again, to find out whether this host can.
pub fn check_enforcement(settings: &Settings) -> anyhow::Result<()> {
    anyhow::ensure!(rustix::process::geteuid().is_root(), "it needs root");
    let launch = pb::Launch { cpus: 1, memory_bytes: 64 << 20, imex_channel: 1, ..Default::default() };
    let name = format!("check-{:016x}", rand::random::<u64>());
    let sandbox = plan(settings, &Driver::read(&settings.paths)?, &name, &launch, Portion::WHOLE)?;
    // The namespaces end with the thread.
    let built = std::thread::scope(|scope| {
        scope.spawn(|| build(&sandbox, &launch, settings.paths.channels.to_str(), &[]).map(drop)).join()
    });
    sandbox.cgroups.as_ref().map(cgroup::kill_and_remove);
    built.map_err(|_| anyhow::anyhow!("the check panicked"))?
}
