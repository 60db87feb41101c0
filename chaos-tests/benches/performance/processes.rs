//! Starting daemons, waiting for them, and reading what they use.

use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process, setpriority_process};
use tempfile::TempDir;
use tokio::process::{Child, Command};

/// The longest wait is for a follower to catch up on 2,000,000 jobs under load.
const PATIENCE: Duration = Duration::from_secs(600);

pub fn scratch() -> Result<TempDir> {
    Ok(tempfile::Builder::new().prefix("rackem-bench").tempdir()?)
}

/// It is killed when it is dropped.
pub struct Daemon {
    child: Child,
    pub pid: u32,
}

impl Daemon {
    pub fn start(command: &mut Command, log: &Path) -> Result<Daemon> {
        let log = fs::File::options().create(true).append(true).open(log)?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).kill_on_drop(true);
        let child = command.spawn().with_context(|| format!("cannot start {:?}", command.as_std().get_program()))?;
        Ok(Daemon { pid: child.id().unwrap_or(0), child })
    }

    /// Real nodes have CPUs of their own, so those of both schedulers give way to the controllers.
    pub fn start_node(command: &mut Command, log: &Path) -> Result<Daemon> {
        let daemon = Daemon::start(command, log)?;
        setpriority_process(Pid::from_raw(daemon.pid as i32), 5)?;
        Ok(daemon)
    }

    pub async fn kill(&mut self) -> Result<()> {
        Ok(self.child.kill().await?)
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_raw(self.pid as i32).context("it has no process")?, signal)?)
    }

    /// The ids of its children.
    pub fn children(&self) -> Result<Vec<String>> {
        let listed = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.pid))?;
        Ok(listed.split_whitespace().map(String::from).collect())
    }

    /// In MB: a line of /proc/PID/status, such as `VmRSS`.
    pub fn memory(&self, field: &str) -> Result<f64> {
        memory(&self.pid.to_string(), field)
    }

    pub fn descriptors(&self) -> Result<usize> {
        Ok(fs::read_dir(format!("/proc/{}/fd", self.pid))?.count())
    }

    /// Seconds, over its living threads.
    pub fn cpu_time(&self) -> Result<f64> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid))?.flatten();
        let own = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
        };
        Ok(threads.filter_map(own).sum::<f64>() / 1e9)
    }
}

pub fn memory(process: &str, field: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.strip_suffix("kB"));
    Ok(line.with_context(|| format!("process {process} has ended"))?.trim().parse::<f64>()? * 1_024.0 / 1e6)
}

/// What the command prints, if it succeeds.
pub async fn output(command: &mut Command) -> Result<String> {
    let program = command.as_std().get_program().to_owned();
    let ran = command.stdin(Stdio::null()).output().await.with_context(|| format!("cannot run {program:?}"))?;
    ensure!(ran.status.success(), "{program:?} failed: {}", String::from_utf8_lossy(&ran.stderr));
    Ok(String::from_utf8(ran.stdout)?)
}

pub async fn until(what: &str, every_ms: u64, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let wait = async {
        while !holds().await? {
            tokio::time::sleep(Duration::from_millis(every_ms)).await;
        }
        Ok(())
    };
    tokio::time::timeout(PATIENCE, wait).await.with_context(|| format!("this never came true: {what}"))?
}
