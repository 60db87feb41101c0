//! The CPU time and the peak memory of one set of processes: a launch, a step or a script.

use rackem_proto::api::Usage;
use rackem_proto::node::Cgroups;

use super::kernel::{self, CpuTime, Exited};

/// Each source can miss something, so a figure is the highest that any has given.
#[derive(Default)]
pub struct Meter {
    exited: CpuTime,
    cpu: CpuTime,
    max_memory: u64,
    max_cache: u64,
    max_cache_and_kernel: u64,
    /// The peak of the largest process that has ended, which includes the files that it had mapped.
    max_resident: u64,
    /// The cgroup's peak less the page cache, if it has given one. What is resident beyond that is mapped files.
    ceiling: Option<u64>,
    /// For a step or a script, its launch's peak. Resident sizes can pass that, by shared pages and mapped files.
    launch_peak: Option<u64>,
}

impl Meter {
    fn raise_cpu(&mut self, seen: CpuTime) {
        self.cpu = CpuTime { total: self.cpu.total.max(seen.total), system: self.cpu.system.max(seen.system) };
    }

    pub fn keep_within(&mut self, launch: &Meter) {
        self.launch_peak = Some(launch.peak_memory());
    }

    pub fn count_exited(&mut self, child: &Exited) {
        self.exited = self.exited + child.cpu;
        self.raise_cpu(self.exited);
        self.max_resident = self.max_resident.max(child.resident_bytes);
    }

    /// Gives the memory in use, if the cgroup counts that.
    pub fn read_cgroup(&mut self, cgroups: &Cgroups) -> Option<u64> {
        self.raise_cpu(kernel::cgroup_cpu(cgroups)?);
        let memory = kernel::cgroup_memory(cgroups)?;
        // The kernel's peak sees between samples, but includes the page cache, with which any reader fills its limit.
        self.max_cache = self.max_cache.max(memory.cache);
        self.max_cache_and_kernel = self.max_cache_and_kernel.max(memory.cache + memory.kernel);
        self.ceiling = self.ceiling.max(memory.peak.map(|peak| peak.saturating_sub(self.max_cache)));
        let peak = memory.peak.unwrap_or(0).saturating_sub(self.max_cache_and_kernel);
        self.max_memory = self.max_memory.max(memory.used).max(peak);
        Some(memory.used)
    }

    /// Gives the memory in use. The processes are listed, parents first, only if the cgroup does not say enough.
    pub fn sample(&mut self, cgroups: Option<&Cgroups>, processes: impl FnOnce() -> Vec<i32>) -> u64 {
        if let Some(memory) = cgroups.and_then(|cgroups| self.read_cgroup(cgroups)) {
            return memory;
        }
        let living = kernel::living(processes());
        self.raise_cpu(self.exited + living.cpu);
        self.max_memory = self.max_memory.max(living.resident_bytes);
        living.resident_bytes
    }

    /// The kernel's memory may have grown after the job's peak, and then too much was taken off. A process that has
    /// ended makes up for that.
    fn peak_memory(&self) -> u64 {
        let peak = self.max_memory.max(self.max_resident.min(self.ceiling.unwrap_or(u64::MAX)));
        peak.min(self.launch_peak.unwrap_or(u64::MAX))
    }

    pub fn usage(&self) -> Usage {
        Usage {
            cpu_s: Some(self.cpu.total.as_secs_f64()),
            system_cpu_s: Some(self.cpu.system.min(self.cpu.total).as_secs_f64()),
            max_memory_bytes: Some(self.peak_memory()),
            ..Usage::default()
        }
    }

    /// As one node's part of a step.
    pub fn step_usage(&self) -> Usage {
        Usage { summed_memory_bytes: Some(self.peak_memory()), ..self.usage() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of a cgroup that has emptied, with 500 of page cache and 300 of the kernel's, and whose largest process had this.
    fn peak_after(is_v1: bool, peak: Option<u64>, max_resident: u64) -> u64 {
        let folder = tempfile::tempdir().unwrap();
        let write = |file: &str, text: &str| std::fs::write(folder.path().join(file), text).unwrap();
        let unified = folder.path().display().to_string();
        let cgroups = Cgroups { memory_v1: is_v1.then(|| unified.clone()), unified, ..Cgroups::default() };
        write("cpu.stat", "usage_usec 0\nsystem_usec 0\n");
        if is_v1 {
            write("memory.stat", "total_cache 500\ntotal_rss 0\ntotal_shmem 0\n");
            write("memory.kmem.max_usage_in_bytes", "300\n");
        } else {
            write("memory.stat", "anon 0\nfile 500\nshmem 0\nslab_reclaimable 300\n");
        }
        if let Some(peak) = peak {
            write(if is_v1 { "memory.max_usage_in_bytes" } else { "memory.peak" }, &peak.to_string());
        }
        let mut meter = Meter { max_resident, ..Meter::default() };
        meter.read_cgroup(&cgroups);
        meter.usage().max_memory_bytes()
    }

    #[test]
    fn the_peak_leaves_out_slab_and_mapped_files_but_not_a_short_process() {
        for is_v1 in [true, false] {
            assert_eq!(peak_after(is_v1, Some(810), 5), 10);
            assert_eq!(peak_after(is_v1, Some(810), 200), 200);
            assert_eq!(peak_after(is_v1, Some(810), 9_000), 310);
            assert_eq!(peak_after(is_v1, None, 9_000), 9_000);
        }
    }

    #[test]
    fn a_steps_peak_stays_within_its_launchs() {
        let mut step = Meter { max_memory: 130, max_resident: 138, ..Meter::default() };
        for (max_memory, expected) in [(128, 128), (500, 138)] {
            step.keep_within(&Meter { max_memory, ..Meter::default() });
            let Usage { max_memory_bytes, summed_memory_bytes, .. } = step.step_usage();
            assert_eq!([max_memory_bytes, summed_memory_bytes], [Some(expected); 2]);
        }
    }

    #[test]
    fn the_peak_of_either_kind_of_cgroup_leaves_out_the_page_cache() {
        let v1 =
            ("rss 1\ntotal_cache 520\ntotal_rss 100\ntotal_rss_huge 7\ntotal_shmem 20\n", "memory.max_usage_in_bytes");
        let v2 = ("anon 100\nfile 520\nshmem 20\nanon_thp 7\n", "memory.peak");
        for (is_v1, (stat, peak)) in [(true, v1), (false, v2)] {
            let folder = tempfile::tempdir().unwrap();
            let write = |file: &str, text: &str| std::fs::write(folder.path().join(file), text).unwrap();
            let unified = folder.path().display().to_string();
            let cgroups = Cgroups { memory_v1: is_v1.then(|| unified.clone()), unified, ..Cgroups::default() };
            let mut meter = Meter::default();
            write("cpu.stat", "usage_usec 2500000\nuser_usec 2000000\nsystem_usec 500000\n");
            write("memory.stat", stat);
            assert_eq!(meter.sample(Some(&cgroups), || unreachable!("the cgroup says all")), 120);
            assert_eq!(meter.usage().max_memory_bytes, Some(120));

            write(peak, "800\n");
            meter.read_cgroup(&cgroups);
            folder.close().unwrap();
            assert_eq!(meter.read_cgroup(&cgroups), None);
            let Usage { cpu_s, system_cpu_s, max_memory_bytes, .. } = meter.usage();
            assert_eq!((cpu_s, system_cpu_s, max_memory_bytes), (Some(2.5), Some(0.5), Some(300)));
        }
    }
}
