//! Cuts a made-up tray's power.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use rustix::process::Signal;

use rackem_supervisor::processes;

const POLL: Duration = Duration::from_millis(2);
/// For processes that cannot be killed.
const PATIENCE: Duration = Duration::from_secs(10);

/// Ends at once every process that the stopped daemon in `folder` has left, and gives the tray a new boot id.
pub async fn power_off(folder: &Path, stand_ins: &Path) -> anyhow::Result<()> {
    let folder = folder.canonicalize()?;
    let kill_all = async {
        // Supervisors are stopped first, so that none lives to report a task's death.
        while let helpers = helpers_in(&folder)
            && !helpers.is_empty()
        {
            processes::signal(&helpers, Signal::STOP);
            while let children = tasks_of(&helpers)
                && !children.is_empty()
            {
                processes::signal(&children, Signal::KILL);
                tokio::time::sleep(POLL).await;
            }
            processes::signal(&helpers, Signal::KILL);
            tokio::time::sleep(POLL).await;
        }
    };
    anyhow::ensure!(tokio::time::timeout(PATIENCE, kill_all).await.is_ok(), "a process of the tray does not die");
    Ok(super::boot(stand_ins, &format!("boot-{}", rand::random::<u64>()))?)
}

/// The launcher of the daemon in `folder`, and all that it has forked and that has executed nothing.
fn helpers_in(folder: &Path) -> Vec<i32> {
    let is_helper = |pid: &i32| {
        let words = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let words: Vec<&[u8]> = words.split(|b| *b == 0).collect();
        matches!(words[..], [b"rackem", _, path, b""] if Path::new(OsStr::from_bytes(path)).starts_with(folder))
    };
    processes::all().filter(is_helper).collect()
}

fn tasks_of(helpers: &[i32]) -> Vec<i32> {
    let mut children = processes::living_children(helpers);
    children.retain(|pid| !helpers.contains(pid));
    children
}
