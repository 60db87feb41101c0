//! Where the daemon and its supervisors keep their files.
//!
//! ```text
//! controllers  gpus  repairs
//! boots/BOOT_ID/{position, latched, findings, repair/ID}
//! boots/BOOT_ID/JOB.ATTEMPT/{plan, membership, status, supervisor, socket, steps, log, prolog, epilog, stalls/SINCE}
//! boots/BOOT_ID/JOB.ATTEMPT/{usage, gpu_usage, ssh}
//! output/JOB.ATTEMPT/{index, loss, stall-hook, STEP.RANK.out, STEP.RANK.err}
//! ```
//!
//! A launch other than an attempt's first is `JOB.ATTEMPT.LAUNCH`.
//!
//! A reboot ends every attempt, so what is under `boots` has to survive a crash but not a power cut.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use crate::Id;

pub const OUTPUT_INDEX: &str = "index";
pub const OUTPUT_LOSS: &str = "loss";
pub const OUTPUT_STALL_HOOK: &str = "stall-hook";

/// The entries of a folder that may not exist.
pub fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The entries of a folder that are named after attempts.
pub fn attempts_in(folder: &Path) -> impl Iterator<Item = (Id, PathBuf)> + use<> {
    entries(folder).filter_map(|path| Some((Id::parse(path.file_name()?.to_str()?)?, path)))
}

#[derive(Debug, Clone)]
pub struct AttemptFolder(pub PathBuf);

impl AttemptFolder {
    pub fn plan(&self) -> PathBuf {
        self.0.join("plan")
    }

    /// The latest that the daemon has had, which the supervisor reads at each order.
    pub fn membership(&self) -> PathBuf {
        self.0.join("membership")
    }

    pub fn status(&self) -> PathBuf {
        self.0.join("status")
    }

    pub fn supervisor(&self) -> PathBuf {
        self.0.join("supervisor")
    }

    pub fn usage(&self) -> PathBuf {
        self.0.join("usage")
    }

    pub fn gpu_usage(&self) -> PathBuf {
        self.0.join("gpu_usage")
    }

    pub fn prolog(&self) -> PathBuf {
        self.0.join("prolog")
    }

    pub fn epilog(&self) -> PathBuf {
        self.0.join("epilog")
    }

    /// Holds the record of the stall hook's last run.
    pub fn stalls(&self) -> PathBuf {
        self.0.join("stalls")
    }

    /// The supervisor's standard error.
    pub fn log(&self) -> PathBuf {
        self.0.join("log")
    }

    /// A socket's path can have only 107 bytes, so it is reached through the folder, while that is open.
    fn socket(&self, name: &str) -> io::Result<(File, String)> {
        let folder = File::open(&self.0)?;
        let path = format!("/proc/self/fd/{}/{name}", folder.as_raw_fd());
        Ok((folder, path))
    }

    pub fn listen(&self) -> io::Result<UnixListener> {
        self.socket("socket").and_then(|(_folder, path)| UnixListener::bind(path))
    }

    /// `None` means that the supervisor is dead. Unlike a stored process id, this cannot be fooled by reuse.
    pub fn connect(&self) -> io::Result<Option<tokio::net::UnixStream>> {
        let connected = self.socket("socket").and_then(|(_folder, path)| UnixStream::connect(path));
        unless_dead(connected.and_then(crate::frames::into_async))
    }

    pub fn listen_for_steps(&self) -> io::Result<tokio::net::UnixListener> {
        self.socket("steps").and_then(|(_folder, path)| tokio::net::UnixListener::bind(path))
    }

    pub async fn connect_for_steps(&self) -> io::Result<Option<tokio::net::UnixStream>> {
        self.connect_to("steps").await
    }

    pub fn listen_for_ssh(&self) -> io::Result<tokio::net::UnixListener> {
        self.socket("ssh").and_then(|(_folder, path)| tokio::net::UnixListener::bind(path))
    }

    pub async fn connect_for_ssh(&self) -> io::Result<Option<tokio::net::UnixStream>> {
        self.connect_to("ssh").await
    }

    async fn connect_to(&self, name: &str) -> io::Result<Option<tokio::net::UnixStream>> {
        let connect = async {
            let (_folder, path) = self.socket(name)?;
            tokio::net::UnixStream::connect(path).await
        };
        unless_dead(connect.await)
    }
}

fn unless_dead<T>(connected: io::Result<T>) -> io::Result<Option<T>> {
    use io::ErrorKind::{ConnectionRefused, NotADirectory, NotFound};
    match connected {
        Err(error) if matches!(error.kind(), ConnectionRefused | NotFound | NotADirectory) => Ok(None),
        connected => connected.map(Some),
    }
}
