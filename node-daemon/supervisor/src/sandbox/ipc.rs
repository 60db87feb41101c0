//! An attempt's own `/dev/shm`, System V objects, POSIX message queues and session keyring.
//!
//! They last as long as some process has them, so even a crash leaves nothing to clean up.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Component, Path, PathBuf};

use anyhow::Context;
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{Mode, OFlags, StatVfsMountFlags, fstatvfs, openat};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind_recursive, unmount};

pub const SHM: &str = "/dev/shm";
/// What the list of mounts gives as the source of an attempt's own.
const SHM_SOURCE: &str = "rackem-attempt";
const QUEUES: &str = "/dev/mqueue";

/// Below `/proc/sys`. A new namespace has the kernel's defaults for these, whatever the site has set.
const SETTINGS: [&str; 13] = [
    "kernel/msgmax",
    "kernel/msgmnb",
    "kernel/msgmni",
    "kernel/sem",
    "kernel/shmall",
    "kernel/shmmax",
    "kernel/shmmni",
    "kernel/shm_rmid_forced",
    "fs/mqueue/msg_default",
    "fs/mqueue/msg_max",
    "fs/mqueue/msgsize_default",
    "fs/mqueue/msgsize_max",
    "fs/mqueue/queues_max",
];

/// The mount on `/dev/shm`.
pub struct SharedMemory(());

impl SharedMemory {
    /// Frees its files before it returns, which the end of the namespace would do only after the next job has started.
    pub fn release(self) {
        let _ = unmount(SHM, UnmountFlags::DETACH);
    }
}

/// Refuses an output file that this process would make in an attempt's own `/dev/shm`, where nobody else can read it.
pub fn check_output_file(path: &Path) -> anyhow::Result<()> {
    let is_private = || {
        let mounts = fs::read("/proc/thread-self/mounts").unwrap_or_default();
        String::from_utf8_lossy(&mounts).lines().any(|line| line.split(' ').take(2).eq([SHM_SOURCE, SHM]))
    };
    let absolute = std::path::absolute(path)?;
    let is_in_shm = || absolute.ancestors().skip(1).find(|folder| folder.exists()) == Some(Path::new(SHM));
    if absolute.starts_with(SHM) && is_in_shm() && is_private() {
        return Err(doomed_output(path));
    }
    Ok(())
}

pub fn doomed_output(path: &Path) -> anyhow::Error {
    anyhow::anyhow!("the output file {} would go with the job's own {SHM}", path.display())
}

/// For the calling thread, which must have a mount namespace of its own, and its later children.
///
/// A folder in the host's `/dev/shm` stays in view if one of the paths that are `needed` lies in it.
pub fn make_private(memory_bytes: u64, needed: &[PathBuf]) -> anyhow::Result<Option<SharedMemory>> {
    new_namespace().context("cannot make an IPC namespace")?;
    if !Path::new(SHM).is_dir() {
        return Ok(None);
    }
    mount_shm(memory_bytes, needed).with_context(|| format!("cannot mount a private {SHM}"))?;
    Ok(Some(SharedMemory(())))
}

fn new_namespace() -> anyhow::Result<()> {
    let paths = SETTINGS.map(|name| Path::new("/proc/sys").join(name));
    let hosts = paths.each_ref().map(|path| fs::read(path).ok());
    unshare(CloneFlags::CLONE_NEWIPC)?;
    for (path, value) in paths.iter().zip(hosts) {
        // In a container they may be read-only.
        let _ = value.map(|value| fs::write(path, value));
    }
    // The host's mount would go on showing the host's queues.
    if Path::new(QUEUES).is_dir() {
        mount("mqueue", QUEUES, "mqueue", MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, None)?;
    }
    Ok(())
}

fn mount_shm(memory_bytes: u64, needed: &[PathBuf]) -> anyhow::Result<()> {
    let hosts = File::open(SHM)?;
    let mut flags = MountFlags::NOSUID | MountFlags::NODEV;
    flags.set(MountFlags::NOEXEC, fstatvfs(&hosts)?.f_flag.contains(StatVfsMountFlags::NOEXEC));
    // Its pages count as the job's memory, so it could not use more.
    let options = std::ffi::CString::new(format!("mode=1777,size={memory_bytes}"))?;
    mount(SHM_SOURCE, SHM, "tmpfs", flags, &*options)?;

    // Only a whole top folder, and never through a link, so that the user gains no right that the host denies.
    let tops = needed.iter().filter_map(|path| match path.strip_prefix(SHM).ok()?.components().next()? {
        Component::Normal(name) => Some(name),
        _ => None,
    });
    for name in tops.collect::<BTreeSet<_>>() {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let folder = match openat(&hosts, name, flags, Mode::empty()) {
            // A bad path is the job's fault, which its task finds.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG | Errno::INVAL) => continue,
            opened => opened?,
        };
        let target = Path::new(SHM).join(name);
        fs::create_dir(&target)?;
        mount_bind_recursive(format!("/proc/thread-self/fd/{}", folder.as_raw_fd()), &target)?;
    }
    Ok(())
}

/// systemd gives a service one session keyring, which all jobs of all users would share.
#[expect(unsafe_code, reason = "neither rustix nor nix has keyctl")]
pub fn new_session_keyring() {
    // SAFETY: the only pointer is null, which asks for a keyring with no name. Where the call is denied, jobs cannot make it either.
    unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, std::ptr::null::<libc::c_char>()) };
}
