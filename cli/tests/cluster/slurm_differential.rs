//! The same scripts under Debian's Slurm and under rackem. Only the differences that the manual gives may appear.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use crate::harness::*;
use crate::slurm;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/fixtures/slurm");

/// What one side has seen, by its case and its name.
type Results = BTreeMap<String, String>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Difference {
    OnlySlurm,
    OnlyRackem,
    Value,
}

/// What may differ, and how. Each is the end of a key, and must be seen to differ. The manual must name its last word.
const NAMED: [(Difference, &str); 3] = [
    (
        Difference::OnlySlurm,
        "SLURM_CONF | SLURM_WORKING_CLUSTER | SLURM_NODE_ALIASES | SLURM_PRIO_PROCESS | SLURM_JOB_QOS | SLURM_JOB_ACCOUNT | \
         SLURM_SRUN_COMM_PORT | SLURM_STEP_LAUNCHER_PORT | SLURMD_TRES_BIND | SLURM_JOB_CPUS_PER_NODE_PACK_GROUP_0 | \
         SLURM_JOB_NODELIST_PACK_GROUP_1 | \
         100M, step SLURM_DISTRIBUTION | -t5, step SLURM_DISTRIBUTION | --mem 0, step SLURM_DISTRIBUTION | \
         --mem 1G, SLURM_DISTRIBUTION | TRES | NumTasks | CPUs/Task | NtasksPerN:B:S:C | Nice | AccrueTime | AllocNode:Sid | \
         Contiguous | CoreSpec | DelayBoot | LastSchedEval | Licenses | MCS_label | MinTmpDiskNode | Network | \
         OverSubscribe | Power | Reboot | ReqB:S:C:T | Scheduler | SecsPreSuspend | Socks/Node | SuspendTime",
    ),
    (
        Difference::OnlyRackem,
        "SLURM_JOB_START_TIME | SLURM_JOB_END_TIME | SLURM_JOB_EXCLUSIVE | SLURM_TRES_PER_TASK | \
         1G, SLURM_JOB_GPUS | 1G, SLURM_MEM_PER_NODE | CUDA_VISIBLE_DEVICES | ReqTRES | AllocTRES | \
         SystemComment",
    ),
    (
        Difference::Value,
        "SLURM_TOPOLOGY_ADDR | SLURM_TOPOLOGY_ADDR_PATTERN | with room to spare, SLURM_TASKS_PER_NODE | Account | QOS | \
         running, Priority | MinMemory | MinMemoryNode | scontrol, held, NumNodes | TresPerNode | tres-per-node | \
         fails, row 1 AllocCPUS | held, row 1 AllocCPUS | SLURM_JOB_ID_HET_GROUP_1 | sacct, row 2 JobName",
    ),
];

/// More ends of keys whose values may differ, with the words in which the manual says so.
const DESCRIBED: [(&str, &str); 9] = [
    ("while held, row 1 State", "`CANCELLED by"),
    ("while running, row 1 State", "`CANCELLED by"),
    ("kill -9 $$, status", "dies of a signal"),
    ("-s USR1 JOB, grandchild", "not their children"),
    ("-s USR1 JOB.0, grandchild", "not their children"),
    ("-s USR1 --full JOB, grandchild", "not their children"),
    ("srun ./bare", "with no `#!` line"),
    ("status of no program", "program that is not found"),
    ("status of no folder", "folder that is not there"),
];

struct Allowed {
    how: Difference,
    end: &'static str,
    words: String,
}

fn allowed() -> Vec<Allowed> {
    let named = NAMED.iter().flat_map(|(how, ends)| {
        ends.split(" | ").map(|end| {
            let name = end.rsplit(' ').next().unwrap().trim_start_matches("SLURM_");
            Allowed { how: *how, end, words: format!("{name}`") }
        })
    });
    named.chain(DESCRIBED.map(|(end, words)| Allowed { how: Difference::Value, end, words: words.into() })).collect()
}

fn read(folder: &Path) -> Results {
    let mut results = Results::new();
    for file in folder.join("results").read_dir().unwrap().map(Result::unwrap) {
        for line in std::fs::read_to_string(file.path()).unwrap().lines() {
            let (key, value) = line.split_once('=').unwrap_or((line, ""));
            results.insert(format!("{}: {key}", file.file_name().display()), value.into());
        }
    }
    results
}

#[test]
#[ignore = "needs root, and Debian's slurmctld, slurmd, slurm-client, slurmdbd, munge and mariadb-server"]
fn scripts_get_slurms_results() {
    let cluster = slurm::start_with("--trays 3", "[policy]\ngrace = '5s'\n[partitions.batch]");
    let memory = cluster.node("r1t01")["total"]["memory_bytes"].as_u64().unwrap() >> 20;
    let [ours, theirs] = ["rackem", "slurm"].map(|name| cluster.path(name));
    [&ours, &theirs].into_iter().for_each(|folder| std::fs::create_dir(folder).unwrap());
    std::thread::scope(|scope| {
        let mut real = Command::new(format!("{FIXTURES}/beside-slurm"));
        real.args(["144", &memory.to_string(), &format!("{FIXTURES}/cases")]).current_dir(&theirs);
        real.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        scope.spawn(move || Ran::of(&mut real).ok());
        Ran::of(slurm::command(&cluster, &format!("cd rackem; {FIXTURES}/cases")).env_remove("CUDA_VISIBLE_DEVICES"))
            .ok();
    });
    let (ours, theirs) = (read(&ours), read(&theirs));
    let alike = ours.iter().filter(|(key, value)| theirs.get(*key) == Some(value)).count();
    assert!(alike > 800, "only {alike} results are alike");

    let (allowed, mut seen, mut faults) = (allowed(), BTreeSet::new(), Vec::new());
    for key in BTreeSet::from_iter(ours.keys().chain(theirs.keys())) {
        let how = match (ours.get(key), theirs.get(key)) {
            (ours, theirs) if ours == theirs => continue,
            (None, _) => Difference::OnlySlurm,
            (_, None) => Difference::OnlyRackem,
            _ => Difference::Value,
        };
        match allowed.iter().position(|one| one.how == how && key.ends_with(&format!(" {}", one.end))) {
            Some(place) => _ = seen.insert(place),
            None => faults.push(format!("{key}: rackem has {:?}, and Slurm {:?}", ours.get(key), theirs.get(key))),
        }
    }
    let (_, manual) = include_str!("../../../docs/reference/slurm.md").split_once("## Differences from Slurm").unwrap();
    let (manual, _) = manual.split_once("## Flags").unwrap();
    for (place, Allowed { end, words, .. }) in allowed.iter().enumerate() {
        faults.extend((!seen.contains(&place)).then(|| format!("{end} no longer differs")));
        faults.extend((!manual.contains(words)).then(|| format!("the manual does not explain {end}")));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
