//! The same scripts under Debian's Slurm and under rackem. Only the differences that the manual gives may appear.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use crate::harness::*;
use crate::slurm;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/fixtures/slurm");

/// What one side has seen, by its case and its name.
type Results = BTreeMap<String, String>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Difference {
    OnlySlurm,
    OnlyRackem,
    Value,
}

/// The names of variables and fields that may differ so. The manual must name each, and each must be seen to differ.
const ALLOWED: [(Difference, &str); 3] =
    [(Difference::OnlySlurm, ""), (Difference::OnlyRackem, ""), (Difference::Value, "")];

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

    let allowed = ALLOWED.iter().flat_map(|(how, names)| names.split_whitespace().map(move |name| (*how, name)));
    let (allowed, mut seen, mut faults) = (BTreeSet::from_iter(allowed), BTreeSet::new(), Vec::new());
    for key in BTreeSet::from_iter(ours.keys().chain(theirs.keys())) {
        let how = match (ours.get(key), theirs.get(key)) {
            (ours, theirs) if ours == theirs => continue,
            (None, _) => Difference::OnlySlurm,
            (_, None) => Difference::OnlyRackem,
            _ => Difference::Value,
        };
        let difference = (how, key.rsplit(' ').next().unwrap());
        seen.insert(difference);
        if !allowed.contains(&difference) {
            faults.push(format!("{key}: rackem has {:?}, and Slurm {:?}", ours.get(key), theirs.get(key)));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert_eq!(Vec::from_iter(allowed.difference(&seen)), [&(Difference::Value, ""); 0], "these no longer differ");
    let (_, differences) = include_str!("../../../docs/slurm.md").split_once("## Differences from Slurm").unwrap();
    for (_, name) in allowed {
        let name = name.trim_start_matches("SLURM_");
        assert!(differences.contains(&format!("{name}`")), "the manual does not explain {name}");
    }
}
