//! Starts a container: tells bubblewrap what to mount where, and takes the namespaces that it builds.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, bail, ensure};
use rackem_text::container::{self as text, Mount};
use rustix::fs::OFlags;

use super::image::{Image, open_in};
use super::members::{Namespaces, read_pid};
use super::{Request, tool};
use crate::folder::entries;

/// NVIDIA's images have these two on their paths.
pub const DRIVER_LIBRARIES: &str = "/usr/local/nvidia/lib64";
pub const DRIVER_PROGRAMS: &str = "/usr/local/nvidia/bin";

const LIBRARIES: [&str; 5] = ["libcuda.so", "libcudadebugger.so", "libnvidia-", "libnvcuvid.so", "libnvoptix.so"];
const PROGRAMS: [&str; 4] = ["nvidia-smi", "nvidia-debugdump", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"];
const DEVICES: [&str; 9] = ["null", "zero", "full", "random", "urandom", "tty", "pts", "shm", "mqueue"];
const LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "/dev/.node/dev/ptmx"),
];

pub fn start(request: &Request, image: &Image, working_dir: &str) -> anyhow::Result<Namespaces> {
    let Request { spec, host, folder, .. } = request;
    let mut bwrap = tool::command("bwrap");
    if !rustix::process::geteuid().is_root() {
        bwrap.arg("--unshare-user").args(spec.remap_root.then_some(["--uid", "0", "--gid", "0"]).into_iter().flatten());
    }
    bwrap.arg("--overlay-src").arg(image.root()).arg("--overlay").args([folder.changes(), folder.work()]).arg("/");
    // An image may name a folder that it does not have.
    bwrap.arg("--dir").arg(without_links(&image.root(), Path::new("/").join(working_dir)));
    bwrap.args(["--bind", "/proc", "/proc", "--bind", "/sys", "/sys"]);
    bwrap.args(["--perms", "1777", if spec.read_only { "--tmpfs" } else { "--dir" }, "/tmp"]);
    add_devices(&mut bwrap, &host.devices);
    if let Some(folder) = request.temporary_folder {
        bwrap.args(["--bind-try", folder, folder]);
    }
    add_driver(&mut bwrap, &host.driver_folders);
    add_mounts(&mut bwrap, request, image)?;
    if spec.read_only {
        bwrap.args(["--remount-ro", "/"]);
    }

    // The shell holds the namespaces until its input closes.
    let mut child = tool::spawn(bwrap.args(["/bin/sh", "-c", "echo $$; read line"]).stdin(Stdio::piped()))?;
    let namespaces = read_pid(&mut child).map(Namespaces::of);
    let output = child.wait_with_output()?;
    match namespaces {
        Some(namespaces) => namespaces.context("cannot open the container's namespaces"),
        None => bail!("cannot start the container: {}", with_advice(tool::complaint(&output))),
    }
}

fn with_advice(complaint: String) -> String {
    let advice = [
        ("Exec format error", "the image is for another kind of processor"),
        ("execvp /bin/sh", "the image must have /bin/sh"),
        ("Unknown option", "an operator must install bubblewrap 0.11 or later"),
        ("overlay", "`folder` in node.toml's [containers] must be on a local file system, such as ext4 or XFS"),
        ("namespace", "the node must allow unprivileged user namespaces"),
        ("uid map", "the node must allow unprivileged user namespaces"),
    ];
    match advice.into_iter().find(|(sign, _)| complaint.contains(sign)) {
        Some((_, advice)) => format!("{complaint}; {advice}"),
        None => complaint,
    }
}

/// Not by `--dev`, which would hide the task's terminal and nest a second user namespace.
fn add_devices(bwrap: &mut Command, own: &[String]) {
    bwrap.args(["--tmpfs", "/dev"]);
    for path in DEVICES.iter().map(|name| format!("/dev/{name}")).chain(own.iter().cloned()) {
        bwrap.args(["--dev-bind-try", &path, &path]);
    }
    // The node's ptmx opens only in the mount that it shares with `pts`. The device filter guards the rest.
    bwrap.args(["--dev-bind", "/dev", "/dev/.node/dev", "--chmod", "0111", "/dev/.node"]);
    for (name, target) in LINKS {
        bwrap.args(["--symlink", target, &format!("/dev/{name}")]);
    }
}

/// The driver's libraries must match the kernel's module, so no image has them.
fn add_driver(bwrap: &mut Command, folders: &[String]) {
    let place = |name: &str| match name {
        _ if PROGRAMS.contains(&name) => Some(DRIVER_PROGRAMS),
        _ if name.contains(".so") && LIBRARIES.iter().any(|start| name.starts_with(start)) => Some(DRIVER_LIBRARIES),
        _ => None,
    };
    let mut files = BTreeMap::new();
    for path in folders.iter().flat_map(|folder| entries(Path::new(folder))) {
        let name = path.file_name().and_then(OsStr::to_str).unwrap_or_default();
        if let Some(place) = place(name).filter(|_| path.is_file()) {
            files.entry(Path::new(place).join(name)).or_insert(path);
        }
    }
    if !files.is_empty() {
        bwrap.args(["--tmpfs", DRIVER_LIBRARIES, "--tmpfs", DRIVER_PROGRAMS]);
    }
    for (target, source) in files {
        bwrap.arg("--ro-bind").args([source, target]);
    }
}

fn add_mounts(bwrap: &mut Command, request: &Request, image: &Image) -> anyhow::Result<()> {
    let Request { spec, host, variables, .. } = request;
    let mut mounts =
        host.mounts.iter().chain(&spec.mounts).map(|entry| text::mount(entry)).collect::<Result<Vec<_>, _>>()?;
    if spec.mount_home {
        let [source, target] = [false, spec.remap_root].map(|as_root| variables.home_inside(as_root)?.to_str());
        ensure!(source.is_some(), "--container-mount-home needs the variable HOME to name a folder");
        mounts.insert(0, Mount { source, target, read_only: false, no_devices: false });
    }
    let target = |mount: &Mount| request.on_node(mount.target.or(mount.source).unwrap_or_default());
    // Or a folder would cover what was mounted inside it.
    mounts.sort_by_key(|mount| target(mount).components().count());
    for mount in mounts {
        let target = without_links(&image.root(), target(&mount));
        let Some(source) = mount.source.map(|source| request.on_node(source)) else {
            bwrap.arg("--tmpfs").arg(&target);
            bwrap.args(mount.read_only.then_some(["--remount-ro".as_ref(), target.as_os_str()]).into_iter().flatten());
            continue;
        };
        source.metadata().with_context(|| format!("cannot mount {} in the container", source.display()))?;
        let kind = match mount {
            Mount { read_only: true, .. } => "--ro-bind",
            Mount { no_devices: true, .. } => "--bind",
            _ => "--dev-bind",
        };
        bwrap.arg(kind).args([source, target]);
    }
    Ok(())
}

/// Bubblewrap mounts nothing on a link, and images have many, such as /lib and /var/run.
fn without_links(root: &Path, target: PathBuf) -> PathBuf {
    let resolved = target.ancestors().find_map(|known| {
        let file = open_in(root, known, OFlags::PATH).ok()?;
        let real = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
        let inside = real.strip_prefix(root.canonicalize().ok()?).ok()?;
        Some(Path::new("/").join(inside).join(target.strip_prefix(known).ok()?).components().collect())
    });
    resolved.unwrap_or(target)
}
