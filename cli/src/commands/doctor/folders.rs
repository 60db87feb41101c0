//! Who can enter a folder, and how much room it has.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rackem_text::quantity::MIB;
use rustix::fs::{StatVfsMountFlags, statvfs};

use super::report::Report;
use rackem_console::show::quoted;

const LEAST_BYTES: u64 = 128 * MIB;
/// A large disk with this much left is not about to fill.
const PLENTY_BYTES: u64 = 20 << 30;

fn word(path: &Path) -> String {
    quoted(&path.to_string_lossy())
}

/// A daemon's folder holds its key, and decides what it runs.
pub fn check_private(report: &mut Report, folder: &Path) {
    let mode = |path: &Path| path.metadata().map_or(0, |metadata| metadata.mode() & 0o777);
    let (own, fix) = (mode(folder), format!("chmod -R go-rwx {}", word(folder)));
    // Whoever can enter the folder, by the group's bit or the others', has its files' rights of that class.
    let entering = (own & 0o011) * 7;
    let open =
        ["key.pem", "ca.key", "keyring"].into_iter().filter(|name| mode(&folder.join(name)) & entering & 0o066 != 0);
    match Vec::from_iter(open).join(" and ") {
        keys if !keys.is_empty() => report.fail("permissions", format_args!("other users can reach {keys}"), fix),
        _ if own & 0o022 != 0 => report.fail("permissions", "other users can replace its files", fix),
        _ if own & 0o055 != 0 => report.warn("permissions", format_args!("its mode is {own:o}, and not 700"), fix),
        _ => report.ok("permissions", "only its owner can enter it"),
    }
}

/// Of the file system that has the folder, or will have it.
pub fn check_space(report: &mut Report, check: &'static str, folder: &Path) {
    let (there, shown) = (folder.ancestors().find(|path| path.exists()).unwrap_or(folder), folder.display());
    let disk = match statvfs(there) {
        Ok(disk) => disk,
        Err(error) => return report.fail(check, format_args!("{shown}: {error}"), "check the disk and its mount"),
    };
    let [free, size] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize));
    let gib = |bytes: u64| bytes as f64 / f64::from(1 << 30);
    let (message, fix) = (format!("{shown} has {:.1} of {:.1} GiB free", gib(free), gib(size)), "make room there");
    if disk.f_flag.contains(StatVfsMountFlags::RDONLY) {
        report.fail(check, format_args!("{shown} is mounted read-only"), "check the disk, and mount it for writing");
    } else if disk.f_files > 0 && disk.f_favail == 0 {
        report.fail(check, format_args!("{shown} has no inodes left"), "delete some files there");
    } else if free < LEAST_BYTES {
        report.fail(check, message, fix);
    } else if free < PLENTY_BYTES.min(size / 10) {
        report.warn(check, message, fix);
    } else {
        report.ok(check, message);
    }
}

/// The first folder on the way that keeps other users out, with the command that lets them through.
pub fn barrier(folder: &Path) -> Option<(String, String)> {
    let is_closed = |path: &&Path| path.metadata().is_ok_and(|metadata| metadata.mode() & 0o001 == 0);
    let closed = folder.ancestors().filter(is_closed).last()?;
    let message = format!("users cannot reach {}, because {} is closed to them", folder.display(), closed.display());
    Some((message, format!("chmod o+x {}", word(closed))))
}
