//! Lists the processes of a running launch, by nothing that a job could forge.

use std::path::{Path, PathBuf};

use rackem_disk::record;
use rackem_proto::node as pb;
use rackem_supervisor::folder::{AttemptFolder, entries};
use rackem_supervisor::processes;
use rackem_supervisor::sandbox::cgroup;

/// Those of its steps too, in the order of their ids.
pub fn of_launch(folder: &AttemptFolder, cgroups: Option<&pb::Cgroups>) -> Vec<i32> {
    let mut pids = match cgroups {
        Some(cgroups) => in_cgroup(PathBuf::from(&cgroups.unified)),
        None => below_supervisor(folder),
    };
    pids.sort_unstable();
    pids
}

fn in_cgroup(top: PathBuf) -> Vec<i32> {
    let (mut pids, mut folders) = (Vec::new(), vec![top]);
    while let Some(folder) = folders.pop() {
        pids.extend(cgroup::processes(&pb::Cgroups { unified: folder.display().to_string(), ..Default::default() }));
        folders.extend(entries(&folder).filter(|entry| entry.is_dir()));
    }
    pids
}

/// Without zombies, and the supervisor's own forks.
fn below_supervisor(folder: &AttemptFolder) -> Vec<i32> {
    let Some(supervisor) = record::load(&folder.supervisor()).ok().filter(processes::lives) else { return Vec::new() };
    let name = |pid: i32| std::fs::read(Path::new("/proc").join(pid.to_string()).join("cmdline")).ok();
    let own = name(supervisor.pid);
    processes::descendants_of(supervisor.pid)
        .into_iter()
        .filter(|pid| name(*pid).is_some_and(|name| !name.is_empty() && Some(&name) != own.as_ref()))
        .collect()
}
