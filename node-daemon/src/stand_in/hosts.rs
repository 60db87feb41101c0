//! Gives made-up trays host names that resolve, since launchers find their master by name.

use std::fmt::Write;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};
use rustix::process::{getegid, geteuid};

use super::Tray;

const HOSTS: &str = "/etc/hosts";

/// All trays share it.
pub fn path(tray: &Tray) -> PathBuf {
    tray.stand_ins.with_file_name(".hosts")
}

/// Each tray has a loopback address of its own, so that the address gives its name back.
pub fn write(trays: &[Tray]) -> anyhow::Result<()> {
    let Some(first) = trays.first() else { return Ok(()) };
    let mut text = String::new();
    for (place, name) in trays.iter().filter_map(|tray| tray.folder.file_name()).enumerate() {
        writeln!(text, "127.1.{}.{} {}", place / 250, place % 250 + 1, name.display())?;
    }
    fs::create_dir_all(&first.stand_ins)?;
    fs::write(path(first), text + &fs::read_to_string(HOSTS).unwrap_or_default())?;
    Ok(fs::set_permissions(path(first), PermissionsExt::from_mode(0o644))?)
}

/// For a task's process, which must have one thread. Without root it takes a user namespace.
pub fn pose_as(name: &str, hosts: &str) -> anyhow::Result<()> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    if uid != 0 {
        // There the namespace is made, and then cannot be given its user.
        let restricted = fs::read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns").unwrap_or_default();
        anyhow::ensure!(!restricted.starts_with(b"1"), "user namespaces are restricted");
        unshare(CloneFlags::CLONE_NEWUSER)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
        fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
    }
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWUTS)?;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    mount_bind(hosts, HOSTS)?;
    Ok(rustix::system::sethostname(name.as_bytes())?)
}
