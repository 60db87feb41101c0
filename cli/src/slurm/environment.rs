//! The variables that a job or a step is sent: the caller's as `--export` says, and those that tell what was asked for.

use std::collections::BTreeMap;

use rackem_client::api::{Environment, Variable};
use rackem_client::{RESOURCE_LIMITS, Submission};

use super::options::Options;
use super::size::{Counts, Size};

use crate::exit::Outcome;

/// The starts of the names that describe one job, which another must not inherit from it.
const OF_A_JOB: &str = "SLURMD_ SLURM_ARRAY_ SLURM_CPUS_ SLURM_DISTRIBUTION SLURM_EXPORT_ENV SLURM_GPU SLURM_GTIDS \
    SLURM_JOB SLURM_LOCALID SLURM_MEM_PER_ SLURM_NNODES SLURM_NODE SLURM_NPROCS SLURM_NTASKS SLURM_OPEN_MODE \
    SLURM_OVERCOMMIT SLURM_PROCID SLURM_RESTART_COUNT SLURM_STEP SLURM_SUBMIT_ SLURM_TASK SLURM_TOPOLOGY_ SLURM_WCKEY \
    SLURM_CPU_BIND_LIST";
/// In place of the login environment that Slurm would load.
const LOGIN: [&str; 6] = ["PATH", "HOME", "USER", "LOGNAME", "SHELL", "RACKEM_CONFIG"];

/// This process's, for a step of the job that it is in.
pub fn own() -> Environment {
    Environment { slurm: true, ..Submission::new([""]).inherit_environment().environment }
}

/// This process's, less what describes the job that it may be in.
pub fn for_another_job() -> Environment {
    let mut environment = own();
    if std::env::var_os("SLURM_JOB_ID").is_some() {
        let is_of_a_job = |name: &[u8]| OF_A_JOB.split(' ').any(|start| name.starts_with(start.as_bytes()));
        environment.inherited.retain(|variable| !is_of_a_job(&variable.name));
    }
    environment
}

pub fn variable(name: &str, value: impl ToString) -> Variable {
    Variable { name: name.into(), value: value.to_string().into() }
}

/// Sets `SLURM_{name}`, if there is a value.
pub fn set(environment: &mut Environment, name: &str, value: Option<impl ToString>) {
    if let Some(new) = value.map(|value| variable(&format!("SLURM_{name}"), value)) {
        environment.inherited.retain(|variable| variable.name != new.name);
        environment.inherited.push(new);
    }
}

/// Applies `--export`.
pub fn export(options: &Options, environment: &mut Environment) -> Outcome {
    let Some(given) = options.get("export") else { return Ok(()) };
    let items = given.parse(split)?;
    let says = |word: &str| items.iter().any(|item| item.eq_ignore_ascii_case(word));
    if !says("ALL") {
        let login = LOGIN.into_iter().filter(|_| !says("NIL"));
        let kept = Vec::from_iter(items.iter().map(String::as_str).chain(login).map(str::as_bytes));
        environment.inherited.retain(|Variable { name, .. }| name.starts_with(b"SLURM_") || kept.contains(&&name[..]));
        set(environment, "EXPORT_ENV", Some(&given.value));
    }
    let assigned = items.iter().filter_map(|item| item.split_once('='));
    environment.explicit.extend(assigned.map(|(name, value)| variable(name, value)));
    Ok(())
}

/// At the commas, other than those in a quoted value.
fn split(mut text: &str) -> Result<Vec<String>, &'static str> {
    let mut items = Vec::new();
    while !text.is_empty() {
        let (item, rest) = text.split_once(',').unwrap_or((text, ""));
        let quoted = item.split_once('=').and_then(|(name, value)| {
            let quote = value.chars().next().filter(|quote| "'\"".contains(*quote))?;
            let (value, rest) = text[name.len() + 2..].split_once(quote)?;
            Some((format!("{name}={value}"), if rest.is_empty() { rest } else { rest.strip_prefix(',')? }))
        });
        let (item, rest) = quoted.unwrap_or((item.into(), rest));
        if item.starts_with('=') {
            return Err("a variable has no name");
        }
        items.push(item);
        text = rest;
    }
    Ok(items)
}

/// This process's soft resource limits, or those of them that `--propagate` names.
pub fn limits(options: &Options) -> Outcome<BTreeMap<u32, u64>> {
    use rustix::process::Resource::{As, Core, Cpu, Data, Fsize, Nofile, Stack};
    let names = Vec::from_iter(options.list("propagate").iter().map(|name| name.to_uppercase()));
    let is_known = |name: &String| {
        ["ALL", "NONE", "MEMLOCK"].contains(&name.as_str()) || RESOURCE_LIMITS.iter().any(|(known, _)| known == name)
    };
    if let Some((given, name)) = options.get("propagate").zip(names.iter().find(|name| !is_known(name))) {
        return Err(
            given.error(format_args!("{name} is not one of {}", RESOURCE_LIMITS.map(|(name, _)| name).join(", ")))
        );
    }
    let is_named = |name: &str| names.is_empty() || names.iter().any(|one| one == name || one == "ALL");
    let chosen = RESOURCE_LIMITS
        .into_iter()
        .zip([Cpu, Fsize, Data, Stack, Core, Nofile, As])
        .filter(|((name, _), _)| is_named(name));
    Ok(chosen
        .map(|((_, number), resource)| (number, rustix::process::getrlimit(resource).current.unwrap_or(u64::MAX)))
        .collect())
}

/// Those that a job and a step both get, if they were asked for.
pub fn describe_tasks(options: &Options, counts: &Counts, environment: &mut Environment) {
    set(environment, "NTASKS_PER_NODE", counts.tasks_per_node);
    set(environment, "NTASKS_PER_GPU", counts.tasks_per_gpu);
    set(environment, "CPUS_PER_TASK", counts.cpus_per_task);
    set(environment, "GPUS", counts.gpus);
    set(environment, "GPUS_PER_NODE", counts.gpus_per_node.filter(|_| options.has("gpus-per-node")));
    set(environment, "GPUS_PER_TASK", counts.gpus_per_task);
    set(environment, "GPU_BIND", counts.shares_gpus.then_some("none"));
    set(environment, "DISTRIBUTION", counts.is_cyclic.map(|is_cyclic| if is_cyclic { "cyclic" } else { "block" }));
}

pub fn describe_job(options: &Options, counts: &Counts, size: &Size, environment: &mut Environment) -> Outcome {
    describe_tasks(options, counts, environment);
    let (tasks, nodes) = (size.tasks.unwrap_or(size.nodes), size.nodes);
    // The cluster refuses a job of more nodes than this.
    let spread =
        (0..nodes.min(rackem_state::limits::NODES_PER_JOB)).map(|node| tasks / nodes + u32::from(node < tasks % nodes));
    set(environment, "TASKS_PER_NODE", Some(rackem_client::slurm::run_lengths(spread)));
    set(environment, "NTASKS", size.tasks);
    set(environment, "NPROCS", size.tasks);
    set(environment, "SUBMIT_DIR", std::env::current_dir().ok().as_ref().map(|folder| folder.display()));
    set(environment, "SUBMIT_HOST", Some(rustix::system::uname().nodename().to_string_lossy()));
    set(environment, "JOB_SEGMENT_SIZE", options.text("segment"));
    set(environment, "CPUS_PER_GPU", options.text("cpus-per-gpu"));
    set(environment, "WCKEY", options.text("wckey"));
    let is_topo = options.all("exclusive").iter().any(|given| given.value.eq_ignore_ascii_case("topo"));
    let exclusive = if super::size::is_exclusive(options)? {
        "NODE"
    } else if is_topo {
        "TOPO"
    } else {
        "NO"
    };
    set(environment, "JOB_EXCLUSIVE", Some(exclusive));
    set(environment, "OVERCOMMIT", options.has("overcommit").then_some(1));
    if let Some(given) = options.get("mem mem-per-cpu mem-per-gpu") {
        let each = given.name().strip_prefix("mem-per-").unwrap_or("node").to_uppercase();
        set(environment, &format!("MEM_PER_{each}"), Some(given.parse(rackem_text::quantity::parse_size)? >> 20));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slurm::options;

    #[test]
    fn export_chooses_and_sets() {
        for (list, expected) in [
            ("all", "PATH A B SLURM_X"),
            ("ALL,C=1=2,D='x,y',E=", "PATH A B SLURM_X C=1=2 D=x,y E="),
            ("NONE", "PATH SLURM_X SLURM_EXPORT_ENV"),
            ("NIL", "SLURM_X SLURM_EXPORT_ENV"),
            ("B,C=it's", "PATH B SLURM_X SLURM_EXPORT_ENV C=it's"),
        ] {
            let inherited = ["PATH", "A", "B", "SLURM_X"].map(|name| variable(name, "")).into();
            let mut environment = Environment { inherited, ..Environment::default() };
            export(&options::of(&format!("sbatch --export={list}")).unwrap(), &mut environment).unwrap();
            let explicit = environment.explicit.into_iter().map(|one| [one.name, one.value].join(&b'='));
            let all = Vec::from_iter(environment.inherited.into_iter().map(|one| one.name).chain(explicit));
            assert_eq!(String::from_utf8(all.join(&b' ')).unwrap(), expected);
        }
    }
}
