//! An attempt's cgroups.
//!
//! Membership, the device filter and the kill always use the v2 hierarchy. The limits use
//! it too, except on a hybrid host, where those controllers are bound to v1 hierarchies.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, ensure};
use rackem_proto::node::Cgroups;

use crate::Id;

const CPU_PERIOD_MICROS: u64 = 100_000;
const OWN_TASKS: &str = "own";
const SSH_SESSIONS: &str = "ssh";

/// Several daemons and several clusters can share a host.
pub fn name(cluster_id: &str, node: &str, id: Id) -> String {
    format!("job-{id}-{node}-{cluster_id}")
}

pub fn write(folder: impl AsRef<Path>, file: &str, value: impl ToString) -> anyhow::Result<()> {
    let (path, value) = (folder.as_ref().join(file), value.to_string());
    let written = fs::OpenOptions::new().write(true).open(&path).and_then(|mut file| file.write_all(value.as_bytes()));
    written.with_context(|| format!("cannot write {value} to {}", path.display()))
}

/// Lets one kind of error pass.
fn unless(kind: ErrorKind, result: anyhow::Result<()>) -> anyhow::Result<()> {
    result.or_else(|error| {
        if error.downcast_ref::<io::Error>().is_some_and(|io| io.kind() == kind) { Ok(()) } else { Err(error) }
    })
}

pub fn folders(cgroups: &Cgroups) -> impl Iterator<Item = &Path> {
    [&cgroups.unified].into_iter().chain(v1_folders(cgroups)).map(Path::new)
}

/// Each with its folder, if it is bound to a v1 hierarchy.
pub fn controllers(cgroups: &Cgroups) -> [(&'static str, &Option<String>); 4] {
    let Cgroups { memory_v1, pids_v1, cpuset_v1, cpu_v1, .. } = cgroups;
    [("memory", memory_v1), ("pids", pids_v1), ("cpuset", cpuset_v1), ("cpu", cpu_v1)]
}

fn v1_folders(cgroups: &Cgroups) -> impl Iterator<Item = &String> {
    controllers(cgroups).into_iter().filter_map(|(_, folder)| folder.as_ref())
}

/// The cgroups must be new: an old one would keep its device filter, and two filters allow only what both do.
pub fn create(cgroups: &Cgroups, cpus: u32, memory: u64) -> anyhow::Result<()> {
    for folder in folders(cgroups) {
        fs::create_dir(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    }
    ensure!(
        Path::new(&cgroups.unified).join("cgroup.kill").exists(),
        "the kernel has no cgroup.kill, which came in Linux 5.14"
    );
    limit(cgroups, cpus, memory)
}

fn limit_memory(cgroups: &Cgroups, memory: u64) -> anyhow::Result<()> {
    // The swap files exist only where swap is accounted. Without them a job could swap instead of being killed.
    match &cgroups.memory_v1 {
        Some(v1) => {
            write(v1, "memory.limit_in_bytes", memory)?;
            unless(ErrorKind::NotFound, write(v1, "memory.memsw.limit_in_bytes", memory))
        }
        None => {
            write(&cgroups.unified, "memory.max", memory)?;
            unless(ErrorKind::NotFound, write(&cgroups.unified, "memory.swap.max", 0))
        }
    }
}

fn limit(cgroups: &Cgroups, cpus: u32, memory: u64) -> anyhow::Result<()> {
    limit_memory(cgroups, memory)?;
    let quota = u64::from(cpus) * CPU_PERIOD_MICROS;
    match &cgroups.cpu_v1 {
        Some(v1) => {
            write(v1, "cpu.cfs_period_us", CPU_PERIOD_MICROS)?;
            // v1 refuses a quota above an ancestor's, which then is the tighter limit anyway.
            unless(ErrorKind::InvalidInput, write(v1, "cpu.cfs_quota_us", quota))
        }
        None => write(&cgroups.unified, "cpu.max", format!("{quota} {CPU_PERIOD_MICROS}")),
    }
}

/// Keeps the processes to these CPUs, whatever affinity they ask for. They may use the memory of every NUMA node.
pub fn limit_to_cpus(cgroups: &Cgroups, cpus: &str) -> anyhow::Result<()> {
    if let Some(v1) = &cgroups.cpuset_v1 {
        inherit(Path::new(v1), "cpuset.mems")?;
    }
    write(cgroups.cpuset_v1.as_ref().unwrap_or(&cgroups.unified), "cpuset.cpus", cpus)
}

/// A v1 cpuset begins with no CPUs and no memory, and does not follow its parent's.
pub fn inherit(folder: &Path, file: &str) -> anyhow::Result<()> {
    let above = folder.with_file_name(file);
    write(folder, file, fs::read_to_string(&above).with_context(|| format!("cannot read {}", above.display()))?)
}

fn pids_folder(cgroups: &Cgroups) -> &str {
    cgroups.pids_v1.as_ref().unwrap_or(&cgroups.unified)
}

pub fn limit_processes(cgroups: &Cgroups, most: u64) -> anyhow::Result<()> {
    write(pids_folder(cgroups), "pids.max", most)
}

/// Whether the kernel has refused a new process or thread here.
pub fn ran_out_of_processes(cgroups: &Cgroups) -> bool {
    // Steps' cgroups have no such limit of their own, so their refusals count here on every kernel.
    counter(pids_folder(cgroups), "pids.events", "max").is_ok_and(|refusals| refusals > 0)
}

/// A cgroup below the attempt's, by which a step's processes are found. The attempt's limits and filter cover it.
pub fn create_for_step(attempt: &Cgroups, step: u32, memory: Option<u64>) -> anyhow::Result<Cgroups> {
    let below = |parent: &String| format!("{parent}/step-{step}");
    let memory_v1 = attempt.memory_v1.as_ref().filter(|_| memory.is_some()).map(below);
    let own = Cgroups { unified: below(&attempt.unified), memory_v1, ..Cgroups::default() };
    if memory.is_some() && attempt.memory_v1.is_none() {
        hand_down_memory(attempt)?;
    }
    for folder in folders(&own) {
        fs::create_dir(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    }
    memory.map(|bytes| limit_memory(&own, bytes)).transpose()?;
    Ok(own)
}

/// In v2, a cgroup whose children have limits can have no process itself. So its own move down, at the first such step.
fn hand_down_memory(attempt: &Cgroups) -> anyhow::Result<()> {
    const ROUNDS: usize = 100;
    let leaf = Path::new(&attempt.unified).join(OWN_TASKS);
    fs::create_dir_all(&leaf).with_context(|| format!("cannot create {}", leaf.display()))?;
    let mut outcome = Ok(());
    for _ in 0..ROUNDS {
        // One may have ended, and another may be forking.
        processes(attempt).into_iter().for_each(|pid| _ = write(&leaf, "cgroup.procs", pid));
        outcome = write(&attempt.unified, "cgroup.subtree_control", "+memory");
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

/// Where a process of the step goes, or else one of the attempt itself.
pub fn to_join(attempt: &Cgroups, step: Option<&Cgroups>) -> Cgroups {
    let leaf = || Some(format!("{}/{OWN_TASKS}", attempt.unified)).filter(|leaf| Path::new(leaf).exists());
    Cgroups {
        unified: step.map(|step| step.unified.clone()).or_else(leaf).unwrap_or_else(|| attempt.unified.clone()),
        memory_v1: step.and_then(|step| step.memory_v1.clone()).or_else(|| attempt.memory_v1.clone()),
        ..attempt.clone()
    }
}

pub fn processes(cgroups: &Cgroups) -> Vec<i32> {
    let text = fs::read_to_string(Path::new(&cgroups.unified).join("cgroup.procs")).unwrap_or_default();
    text.lines().filter_map(|line| line.parse().ok()).collect()
}

/// Moves the calling process in, which must have one thread.
pub fn join(cgroups: &Cgroups) -> anyhow::Result<()> {
    // A thread that moves itself does not wait for the lock that every `fork` on the host shares.
    v1_folders(cgroups).try_for_each(|folder| write(folder, "tasks", 0))?;
    write(&cgroups.unified, "cgroup.procs", 0)
}

/// Moves an ssh session's first process into a cgroup below the attempt's. The attempt's limits and filter cover it.
pub fn adopt(attempt: &Cgroups, pid: i32) -> anyhow::Result<()> {
    let leaf = Path::new(&attempt.unified).join(SSH_SESSIONS);
    unless(
        ErrorKind::AlreadyExists,
        fs::create_dir(&leaf).with_context(|| format!("cannot create {}", leaf.display())),
    )?;
    write(&leaf, "cgroup.procs", pid)?;
    v1_folders(attempt).try_for_each(|folder| write(folder, "cgroup.procs", pid))
}

/// The processes that [`adopt`] has moved, and all that they have started.
pub fn adopted(attempt: &Cgroups) -> Vec<i32> {
    processes(&Cgroups { unified: format!("{}/{SSH_SESSIONS}", attempt.unified), ..Cgroups::default() })
}

fn counter(folder: &str, file: &str, name: &str) -> io::Result<u64> {
    let text = fs::read_to_string(Path::new(folder).join(file))?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok());
    value.ok_or_else(|| ErrorKind::InvalidData.into())
}

/// How many processes the kernel has killed here for want of memory. In v2 that counts those of the cgroups below.
pub fn memory_kills(cgroups: &Cgroups) -> u64 {
    let kills = match &cgroups.memory_v1 {
        Some(v1) => counter(v1, "memory.oom_control", "oom_kill"),
        None => counter(&cgroups.unified, "memory.events", "oom_kill"),
    };
    kills.unwrap_or(0)
}

/// Whether this cgroup has needed more than its own limit, which is `bytes`.
pub fn has_reached_memory_limit(cgroups: &Cgroups, bytes: u64) -> bool {
    // v1 counts no such event, and its peak can stop short of the limit by a huge page.
    const SLACK: u64 = 2 << 20;
    match &cgroups.memory_v1 {
        Some(v1) => {
            let peak = fs::read_to_string(Path::new(v1).join("memory.max_usage_in_bytes"));
            peak.ok().and_then(|text| text.trim().parse::<u64>().ok()).is_some_and(|peak| peak + SLACK >= bytes)
        }
        None => counter(&cgroups.unified, "memory.events.local", "oom").is_ok_and(|times| times > 0),
    }
}

/// Also those of its steps. A frozen process still dies of the kill.
pub fn freeze(cgroups: &Cgroups, is_frozen: bool) {
    if let Err(error) = unless(ErrorKind::NotFound, write(&cgroups.unified, "cgroup.freeze", u8::from(is_frozen))) {
        tracing::error!("{error:#}");
    }
}

/// Kills every process, and removes the cgroups if none is left. Returns whether none is; call again until so.
pub fn kill_and_remove(cgroups: &Cgroups) -> bool {
    let _ = write(&cgroups.unified, "cgroup.kill", 1);
    let empty = match counter(&cgroups.unified, "cgroup.events", "populated") {
        Ok(populated) => populated == 0,
        Err(error) => error.kind() == ErrorKind::NotFound,
    };
    if empty {
        folders(cgroups).for_each(remove);
    }
    empty
}

/// Steps have cgroups below the attempt's, and a root job may have made more.
fn remove(folder: &Path) {
    if fs::remove_dir(folder).is_err() {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        children.for_each(|child| remove(&child.path()));
        let _ = fs::remove_dir(folder);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn v2_hosts_limit_in_one_place() {
        let root = tempfile::tempdir().unwrap();
        let at = |file: &str| root.path().join(file);
        for file in ["memory.max", "cpu.max", "pids.max"] {
            fs::write(at(file), "").unwrap();
        }
        let job = Cgroups { unified: root.path().display().to_string(), ..Cgroups::default() };
        limit(&job, 36, 1 << 30).unwrap();
        let read = |file| fs::read_to_string(at(file)).unwrap();
        assert_eq!([read("memory.max"), read("cpu.max")], ["1073741824", "3600000 100000"]);
        fs::write(at("memory.events"), "oom 1\noom_kill 1\noom_group_kill 0\n").unwrap();
        assert_eq!(memory_kills(&job), 1);

        fs::write(at("cgroup.subtree_control"), "").unwrap();
        hand_down_memory(&job).unwrap();
        assert_eq!(read("cgroup.subtree_control"), "+memory");
        assert_eq!(to_join(&job, None).unified, format!("{}/own", job.unified));
        for times in [0, 1] {
            fs::write(at("memory.events.local"), format!("oom {times}\noom_kill 1\n")).unwrap();
            assert_eq!(has_reached_memory_limit(&job, 1 << 30), times > 0);
        }

        fs::write(at("cpuset.cpus"), "").unwrap();
        limit_to_cpus(&job, "72-107").unwrap();
        assert!(read("cpuset.cpus") == "72-107" && !at("cpuset.mems").exists());

        limit_processes(&job, 4_096).unwrap();
        assert_eq!(read("pids.max"), "4096");
        for (events, ran_out) in [("max 0\n", false), ("max 3\n", true)] {
            fs::write(at("pids.events"), events).unwrap();
            assert_eq!(ran_out_of_processes(&job), ran_out);
        }
    }
}
