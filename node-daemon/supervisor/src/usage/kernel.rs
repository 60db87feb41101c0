//! The kernel's counts of CPU time and memory: for a cgroup, for living processes, and for a child that has ended.

use std::fs;
use std::ops::Add;
use std::path::Path;
use std::time::Duration;

use rackem_proto::node::Cgroups;
use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions, WaitStatus, getsid, waitpid};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct CpuTime {
    pub total: Duration,
    /// The kernel's part.
    pub system: Duration,
}

impl Add for CpuTime {
    type Output = CpuTime;

    fn add(self, other: CpuTime) -> CpuTime {
        CpuTime { total: self.total + other.total, system: self.system + other.system }
    }
}

/// A child, with the descendants that it has waited for.
pub struct Exited {
    pub pid: i32,
    pub status: WaitStatus,
    pub session: Option<i32>,
    pub cpu: CpuTime,
    /// The peak of the largest of them.
    pub resident_bytes: u64,
}

/// Collects one child, if any has ended. It is looked at first, since its session cannot be asked for afterwards.
#[expect(unsafe_code, reason = "no wrapper of waitid gives the child's rusage")]
pub fn reap() -> Result<Option<Exited>, Errno> {
    let options = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: all zeros is a value of both structures, and the call writes nothing but them.
    let (result, pid, used) = unsafe {
        let (mut info, mut used) = (std::mem::zeroed::<libc::siginfo_t>(), std::mem::zeroed::<libc::rusage>());
        let result = libc::syscall(libc::SYS_waitid, libc::P_ALL, 0, &raw mut info, options, &raw mut used);
        (result, info.si_pid(), used)
    };
    if result < 0 {
        return Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::INVAL));
    }
    let Some(child) = Pid::from_raw(pid) else { return Ok(None) };
    let session = getsid(Some(child)).ok().map(Pid::as_raw_pid);
    let time = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1_000);
    let cpu = CpuTime { total: time(used.ru_utime) + time(used.ru_stime), system: time(used.ru_stime) };
    let resident_bytes = used.ru_maxrss as u64 * 1_024;
    let reaped = waitpid(Some(child), WaitOptions::NOHANG)?;
    Ok(reaped.map(|(_, status)| Exited { pid, status, session, cpu, resident_bytes }))
}

#[derive(Default)]
pub struct Living {
    /// With that of the children which they have waited for.
    pub cpu: CpuTime,
    pub resident_bytes: u64,
}

/// Parents must come first, or a child that is collected meanwhile counts twice.
pub fn living(pids: impl IntoIterator<Item = i32>) -> Living {
    let time = |ticks: u64| Duration::from_millis(ticks * 1_000 / rustix::param::clock_ticks_per_second());
    let mut all = Living::default();
    for stat in pids.into_iter().filter_map(|pid| fs::read(format!("/proc/{pid}/stat")).ok()) {
        let text = String::from_utf8_lossy(&stat);
        let fields = Vec::from_iter(text.rsplit_once(") ").unwrap_or_default().1.split(' '));
        // By its number in proc(5). The first two come before the bracket.
        let field = |number: usize| fields.get(number - 3).and_then(|text| text.parse().ok()).unwrap_or(0u64);
        let (user, system) = (field(14) + field(16), field(15) + field(17));
        all.cpu = all.cpu + CpuTime { total: time(user + system), system: time(system) };
        all.resident_bytes += field(24) * rustix::param::page_size() as u64;
    }
    all
}

fn read(folder: &str, file: &str) -> Option<String> {
    fs::read_to_string(Path::new(folder).join(file)).ok()
}

fn value(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

/// Every v2 cgroup counts it, even on a hybrid host. It includes the cgroups below, and those that have been removed.
pub fn cgroup_cpu(cgroups: &Cgroups) -> Option<CpuTime> {
    let stat = read(&cgroups.unified, "cpu.stat")?;
    let time = |name| value(&stat, name).map(Duration::from_micros);
    Some(CpuTime { total: time("usage_usec")?, system: time("system_usec")? })
}

pub struct CgroupMemory {
    /// Anonymous and shared memory, which the kernel cannot drop.
    pub used: u64,
    pub cache: u64,
    /// The kernel's own, such as its cache of file names: in v2 the reclaimable slab, and in v1 the peak of it all.
    pub kernel: u64,
    /// Of all together. v2 has had it since Linux 5.19.
    pub peak: Option<u64>,
}

/// `None` if the cgroup has no memory controller.
pub fn cgroup_memory(cgroups: &Cgroups) -> Option<CgroupMemory> {
    let (folder, names, peak) = match &cgroups.memory_v1 {
        Some(v1) => (v1, ["total_rss", "total_shmem", "total_cache"], "memory.max_usage_in_bytes"),
        None => (&cgroups.unified, ["anon", "shmem", "file"], "memory.peak"),
    };
    let stat = read(folder, "memory.stat")?;
    let [anonymous, shared, files] = names.map(|name| value(&stat, name));
    let number = |file: &str| read(folder, file).and_then(|text| text.trim().parse::<u64>().ok());
    let kernel = match cgroups.memory_v1 {
        Some(_) => number("memory.kmem.max_usage_in_bytes"),
        None => value(&stat, "slab_reclaimable"),
    };
    let (kernel, peak) = (kernel.unwrap_or(0), number(peak));
    Some(CgroupMemory { used: anonymous? + shared?, cache: files?.saturating_sub(shared?), kernel, peak })
}
