//! Replays one workload and prints its summary as JSON, without building the server.
//!
//! `cargo run --release -p rackem-simulator --example experiment -- DIR [RUNS.csv] [NAME=VALUE...]`
//!
//! DIR holds `topology.yaml`, `config.toml`, `jobs.csv` and `faults.csv`. Each NAME is a field of the scheduler's
//! `Tuning`.

use std::path::Path;

use anyhow::{Context, Result};
use rackem_accounting::{Query, write_runs};
use rackem_simulator::{Policy, simulate_with};
use rackem_state::Config;
use rackem_workload::{Workload, read_faults, read_jobs_csv};

fn read(folder: &Path) -> Result<Workload> {
    let bytes = |name: &str| std::fs::read(folder.join(name)).with_context(|| format!("cannot read {name}"));
    let no_includes = &mut |_: &str| Err("an experiment's topology is one file".to_owned());
    let topologies = rackem_topology::files::parse("topology.yaml", &bytes("topology.yaml")?, no_includes)?.topologies;
    Ok(Workload {
        config: Config::parse(&bytes("config.toml")?).map_err(anyhow::Error::msg)?,
        jobs: read_jobs_csv("jobs.csv", &bytes("jobs.csv")?)?.rows,
        faults: read_faults("faults.csv", &bytes("faults.csv")?, &topologies)?.rows,
        topologies,
        ..Workload::default()
    })
}

fn main() -> Result<()> {
    let (settings, paths): (Vec<String>, Vec<String>) = std::env::args().skip(1).partition(|word| word.contains('='));
    let folder = paths.first().context("usage: experiment DIR [RUNS.csv] [NAME=VALUE...]")?;
    let tuning = toml::from_str(&settings.join("\n")).context("a NAME=VALUE is a line of TOML")?;
    let workload = read(Path::new(folder)).with_context(|| folder.clone())?;
    let record = simulate_with(&workload, Policy::Budgets, tuning, &mut |_, _| {}).record;
    if let Some(path) = paths.get(1) {
        let mut runs = Vec::new();
        write_runs(&record, &mut runs)?;
        std::fs::write(path, runs).with_context(|| format!("cannot write {path}"))?;
    }
    println!("{}", serde_json::to_string(&Query::after_warm_up(&record).summary())?);
    Ok(())
}
