//! A controller's own ext4 file system, in a file behind a loop device, and the ways to harm it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, ensure};
use rand::RngExt;
use rand::seq::IndexedRandom;
use rustix::fs::{FallocateFlags, fallocate};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

use crate::Random;

const BYTES: u64 = 512 << 20;
const BALLAST: &str = "ballast";

pub async fn run(program: &str, words: &[&str], paths: &[&Path]) -> anyhow::Result<()> {
    let output = Command::new(program)
        .args(words)
        .args(paths)
        .output()
        .await
        .with_context(|| format!("cannot run `{program}`"))?;
    ensure!(output.status.success(), "`{program}` failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

/// Keeps the mounts that follow from the rest of the host, and ends them with this process.
pub fn keep_mounts_private() -> anyhow::Result<()> {
    use rustix::mount::{MountPropagationFlags as Flags, mount_change};
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).context("cannot make a mount namespace")?;
    Ok(mount_change("/", Flags::PRIVATE | Flags::REC)?)
}

/// The place where it is mounted.
pub struct Disk(pub PathBuf);

impl Disk {
    fn image(&self) -> PathBuf {
        self.0.with_extension("img")
    }

    pub async fn format(&self) -> anyhow::Result<()> {
        File::create(self.image())?.set_len(BYTES)?;
        run("mkfs.ext4", &["-q", "-m", "0", "-E", "lazy_itable_init=0"], &[&self.image()]).await?;
        self.mount().await
    }

    async fn mount(&self) -> anyhow::Result<()> {
        // With no commit on a timer, only a flush moves the journal on, and nothing does while the image is copied.
        run("mount", &["-o", "loop,commit=3600"], &[&self.image(), &self.0]).await
    }

    pub async fn unmount(&self) -> anyhow::Result<()> {
        run("umount", &["--lazy"], &[&self.0]).await
    }

    /// Drops all that has not been flushed, by going on with a copy of the image as it is now. Its controller must be dead.
    pub async fn cut_power(&self) -> anyhow::Result<()> {
        let copy = self.0.with_extension("copy");
        run("cp", &["--sparse=always"], &[&self.image(), &copy]).await?;
        self.unmount().await?;
        fs::rename(copy, self.image())?;
        self.mount().await
    }

    pub fn fill(&self) -> anyhow::Result<()> {
        let (ballast, mut size, mut step) = (File::create(self.0.join(BALLAST))?, 0, BYTES);
        while step >= 1_024 {
            match fallocate(&ballast, FallocateFlags::empty(), size, step) {
                Ok(()) => size += step,
                Err(_) => step /= 2,
            }
        }
        Ok(())
    }

    pub fn make_room(&self) -> anyhow::Result<()> {
        Ok(fs::remove_file(self.0.join(BALLAST))?)
    }

    /// Every write hangs until the child's standard input is closed, which the death of this process does too.
    pub async fn freeze(&self) -> anyhow::Result<Child> {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"fsfreeze -f "$0" && { echo; read _; fsfreeze -u "$0"; }"#]).arg(&self.0).process_group(0);
        let mut child = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        child.stdout.as_mut().context("a pipe was asked for")?.read_u8().await.context("`fsfreeze` failed")?;
        Ok(child)
    }
}

/// Flips one bit in a part of the store that holds something, and says where.
pub fn flip_bit(store: &Path, random: &mut Random) -> anyhow::Result<String> {
    fn files(path: PathBuf) -> Vec<PathBuf> {
        match path.read_dir() {
            Ok(entries) => entries.flatten().flat_map(|entry| files(entry.path())).collect(),
            Err(_) => vec![path],
        }
    }
    let mut all: Vec<_> =
        files(store.to_owned()).into_iter().filter_map(|path| Some((fs::read(&path).ok()?, path))).collect();
    all.retain(|(bytes, _)| bytes.iter().any(|byte| *byte != 0));
    // Most files are sled's slabs, and much of those is free space.
    if random.random_bool(0.5) {
        all.retain(|(_, path)| !path.parent().is_some_and(|parent| parent.ends_with("slabs")));
    }
    all.sort_by(|a, b| a.1.cmp(&b.1));
    let (bytes, path) = all.choose(random).context("the store is empty")?;
    let used: Vec<_> = (0..bytes.len()).filter(|at| bytes[*at] != 0).collect();
    let at = *used.choose(random).context("the file is empty")?;
    let file = File::options().write(true).open(path)?;
    file.write_all_at(&[bytes[at] ^ 1 << random.random_range(0..8)], at as u64)?;
    file.sync_all()?;
    Ok(format!("{} at {at}", path.strip_prefix(store)?.display()))
}
