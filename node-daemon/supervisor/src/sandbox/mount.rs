//! An attempt's mount namespace, and the mount in which it sees its own IMEX channel and no other.

use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use anyhow::Context;
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change, mount_remount};

/// Affects the calling thread and its later children.
pub fn new_namespace() -> anyhow::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    // Mounts on the host still reach the job, and the job's never reach the host.
    Ok(mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

/// In a namespace of the caller's own.
pub fn private_channel(folder: &Path, major: u32, channel: u32) -> anyhow::Result<()> {
    let make = || {
        // The host's folder is never removed afterwards: that would detach every job's mount from it.
        std::fs::DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        let flags = MountFlags::NOSUID | MountFlags::NOEXEC;
        mount("tmpfs", folder, "tmpfs", flags, c"mode=0755,size=64k")?;
        let path = super::channel_path(folder, channel);
        mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), makedev(major, channel))?;
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o666))?;
        anyhow::Ok(mount_remount(folder, flags | MountFlags::RDONLY, "")?)
    };
    make().with_context(|| format!("cannot mount a private channel on {}", folder.display()))
}
