//! From Slurm's counts of tasks, CPUs, GPUs and memory to a number of nodes, and what the job takes on each.

use std::collections::BTreeSet;

use rackem_client::api::Resources;
use rackem_text::count;
use rackem_text::quantity::parse_size;

use super::options::Options;
use super::{values, warn};
use rackem_console::exit::{Exit, Outcome};

/// The counts as they were given.
#[derive(Debug, Default)]
pub struct Counts {
    pub nodes: Option<(u32, u32)>,
    pub tasks: Option<u32>,
    pub tasks_per_node: Option<u32>,
    pub tasks_per_gpu: Option<u32>,
    pub cpus_per_task: Option<u32>,
    pub gpus: Option<u32>,
    pub gpus_per_node: Option<u32>,
    pub gpus_per_task: Option<u32>,
    /// Those that the GPU flags name.
    pub gpu_types: BTreeSet<String>,
    pub is_cyclic: Option<bool>,
    /// `--gpu-bind=none`.
    pub shares_gpus: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Size {
    pub nodes: u32,
    /// `None` if nothing was said of tasks.
    pub tasks: Option<u32>,
    /// These three are for each node, and `None` is rackem's default.
    pub gpus: Option<u32>,
    pub cpus: Option<u32>,
    pub memory: Option<u64>,
}

impl Counts {
    pub fn read(options: &Options) -> Outcome<Counts> {
        let mut gpu_types = BTreeSet::new();
        let mut gpus = |names| -> Outcome<Option<u32>> {
            let Some(given) = options.get(names) else { return Ok(None) };
            let asked = given.parse(if given.name() == "gres" { values::gres } else { values::gpus })?;
            gpu_types.extend(asked.types);
            Ok(Some(asked.count))
        };
        let binding = options.get("gpu-bind");
        let shares_gpus =
            binding.is_some_and(|given| given.value.to_lowercase().trim_start_matches("verbose,") == "none");
        binding
            .filter(|_| !shares_gpus)
            .inspect(|given| given.warn("only none has an effect; --gpus-per-task gives each task its own"));
        Ok(Counts {
            nodes: options.parse("nodes", values::node_range)?,
            tasks: options.parse("ntasks", values::positive)?,
            tasks_per_node: options.parse("ntasks-per-node tasks-per-node", values::positive)?,
            tasks_per_gpu: options.parse("ntasks-per-gpu", values::positive)?,
            cpus_per_task: options.parse("cpus-per-task", values::positive)?,
            gpus: gpus("gpus")?,
            gpus_per_node: gpus("gres gpus-per-node")?,
            gpus_per_task: gpus("gpus-per-task")?,
            gpu_types,
            is_cyclic: options.parse("distribution", values::is_cyclic)?,
            shares_gpus,
        })
    }

    /// The tasks, if they follow from the GPUs.
    pub fn tasks_by_gpus(&self, nodes: Option<u32>) -> Option<u32> {
        let in_all = self.gpus.or_else(|| Some(self.gpus_per_node?.saturating_mul(nodes?)));
        let several = || Some(self.tasks_per_gpu?.saturating_mul(in_all?));
        let shared_out = || self.gpus?.checked_div(self.gpus_per_task?);
        several().or_else(shared_out).filter(|tasks| *tasks > 0)
    }

    /// `listed` is the length of `--nodelist`, and `node` the partition's largest.
    pub fn size(&self, options: &Options, listed: u32, node: &Resources) -> Outcome<Size> {
        let is_overcommitted = options.has("overcommit");
        let tasks = self.tasks.or_else(|| self.tasks_by_gpus(None));
        let nodes = self.node_count(tasks, listed, node, is_overcommitted);
        let by_node = self.tasks_per_node.map(|each| each.saturating_mul(nodes));
        let tasks = tasks.or(by_node).or_else(|| self.tasks_by_gpus(Some(nodes)));
        let on_each = tasks.map_or(1, |tasks| tasks.div_ceil(nodes));
        if let Some((tasks, most)) = tasks.zip(self.tasks_per_node).filter(|(_, most)| on_each > *most) {
            let nodes = count(nodes, "node");
            return Err(Exit::bad_input(format!("{tasks} tasks do not fit on {nodes} with --ntasks-per-node={most}")));
        }

        let gpus = [
            self.gpus_per_node,
            self.gpus_per_task.map(|each| each.saturating_mul(on_each)),
            self.gpus.map(|all| all.div_ceil(nodes)),
            self.tasks_per_gpu.map(|each| on_each.div_ceil(each)),
        ];
        let gpus = gpus.into_iter().flatten().max();
        let share = |gpus: Option<u32>| match gpus {
            Some(0) => 1,
            Some(gpus) => (node.cpus.saturating_mul(gpus) / node.gpus.max(1)).max(1),
            None => node.cpus,
        };
        let with_a_cpu = if is_overcommitted { 1 } else { on_each };
        let cpus = [
            self.cpus_per_task.map(|each| each.saturating_mul(with_a_cpu)),
            options.parse("cpus-per-gpu", values::positive)?.map(|each| each.saturating_mul(gpus.unwrap_or(node.gpus))),
            options.parse("mincpus", values::positive)?,
            Some(with_a_cpu).filter(|tasks| *tasks > share(gpus)),
        ];
        let cpus = cpus.into_iter().flatten().max().filter(|cpus| *cpus > 0);

        let memory = options.get("mem mem-per-cpu mem-per-gpu").map(|given| {
            let times = match given.name() {
                "mem-per-cpu" => cpus.unwrap_or(share(gpus)),
                "mem-per-gpu" => gpus.unwrap_or(node.gpus),
                _ => 1,
            };
            given.parse(parse_size).map(|each| each.saturating_mul(times.into()))
        });
        let memory = memory.transpose()?;

        // What no node has is still asked for, so that the cluster refuses it.
        let (gpus, cpus) = match is_exclusive(options)? {
            true if gpus == Some(0) => (gpus, cpus.max(Some(node.cpus))),
            true => (gpus.filter(|gpus| *gpus > node.gpus), cpus.filter(|cpus| *cpus > node.cpus)),
            false => (gpus, cpus),
        };
        let memory = match memory {
            Some(0) => gpus.filter(|gpus| *gpus < node.gpus).map(|_| node.memory_bytes),
            memory => memory,
        };
        Ok(Size { nodes, tasks, gpus, cpus, memory })
    }

    fn node_count(&self, tasks: Option<u32>, listed: u32, node: &Resources, is_overcommitted: bool) -> u32 {
        let gpus_on_one = self.gpus_per_node.unwrap_or(node.gpus);
        let fit = [
            (!is_overcommitted).then(|| node.cpus / self.cpus_per_task.unwrap_or(1)),
            self.gpus_per_task.and_then(|each| gpus_on_one.checked_div(each)),
            self.tasks_per_gpu.map(|each| each.saturating_mul(gpus_on_one)),
        ];
        let fit = self.tasks_per_node.or(fit.into_iter().flatten().min()).unwrap_or(u32::MAX).max(1);
        let needed = tasks.unwrap_or(1).div_ceil(fit).max(self.gpus.unwrap_or(0).div_ceil(gpus_on_one.max(1)));
        let nodes = self.nodes.map_or(needed.max(listed), |(least, most)| needed.clamp(least, most));
        no_more_than(nodes, tasks)
    }
}

/// A node with no task is left out, as in Slurm.
pub fn no_more_than(nodes: u32, tasks: Option<u32>) -> u32 {
    let fewer = tasks.filter(|tasks| *tasks < nodes);
    fewer
        .inspect(|tasks| warn(format_args!("{} cannot run on {nodes} nodes; using {tasks}", count(*tasks, "task"))))
        .unwrap_or(nodes)
}

pub fn is_exclusive(options: &Options) -> Outcome<bool> {
    let kind = |text: &str| match text.to_lowercase().as_str() {
        "" | "exclusive" | "user" | "mcs" => Ok(true),
        "topo" => Ok(false),
        _ => Err("write --exclusive, or --exclusive=topo"),
    };
    options.all("exclusive").iter().try_fold(false, |is_exclusive, given| Ok(given.parse(kind)? || is_exclusive))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options;

    /// Nodes, tasks, and each node's GPUs, CPUs and GiB, on nodes of 4 GPUs, 64 CPUs and 512 GiB.
    fn size(flags: &str) -> String {
        let node = Resources { gpus: 4, cpus: 64, memory_bytes: 512 << 30, bandwidth_mbit: 0 };
        let options = options::of(&format!("sbatch {flags}")).unwrap();
        match Counts::read(&options).and_then(|counts| counts.size(&options, 0, &node)) {
            Ok(Size { nodes, tasks, gpus, cpus, memory }) => {
                let all = [Some(nodes), tasks, gpus, cpus, memory.map(|bytes| (bytes >> 30) as u32)];
                all.map(rackem_console::show::or_dash).join(" ")
            }
            Err(exit) => exit.message,
        }
    }

    #[test]
    fn counts_become_nodes() {
        for (flags, expected) in [
            ("", "1 - - - -"),
            ("-N3-6", "3 - - - -"),
            ("-N2 --ntasks-per-node=4 --gpus-per-node=4 -c8 --mem=100G", "2 8 4 32 100"),
            ("-N2 --exclusive --gres=gpu:2 -c8 --mem=0", "2 - - - -"),
            ("--exclusive --gres=gpu:8", "1 - 8 - -"),
            ("--exclusive --gres=none", "1 - 0 64 -"),
            ("--exclusive=topo --gres=gpu:1 --mem=0", "1 - 1 - 512"),
            ("-n130", "3 130 - - -"),
            ("-n130 -O", "1 130 - - -"),
            ("-N1-8 -n8 -c32", "4 8 - 64 -"),
            ("-n9 --ntasks-per-node=4", "3 9 - - -"),
            ("-n8 --gpus-per-task=1", "2 8 4 - -"),
            ("-G8 --gpus-per-task=2", "2 4 4 - -"),
            ("-G6 --cpus-per-gpu=2 --mem-per-gpu=10G", "2 - 3 6 30"),
            ("-N2 --gpus-per-node=2 --ntasks-per-gpu=3", "2 12 2 - -"),
            ("-n5 --gres=none --mem-per-cpu=2G", "1 5 0 5 10"),
            ("-N4 -n2", "2 2 - - -"),
            ("-N2 -n9 --ntasks-per-node=4", "9 tasks do not fit on 2 nodes with --ntasks-per-node=4"),
            ("-N0", "--nodes: \"0\" is not a number of nodes, such as 4 or 2-8"),
        ] {
            assert_eq!(size(flags), expected, "{flags}");
        }
    }
}
