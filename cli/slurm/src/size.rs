//! From Slurm's counts of tasks, CPUs, GPUs and memory to a number of nodes, and what the job takes on each.

use std::collections::BTreeSet;
use std::mem::discriminant;

use rackem_client::api::{Partition, Resources};
use rackem_client::slurm::{Distribution, Memory};
use rackem_text::count;
use rackem_text::quantity::parse_size;

use super::binding::GpuBinding;
use super::options::{Given, Options};
use super::range::NodeSizes;
use super::{distribution, values, warn};
use rackem_console::exit::{Exit, Outcome};

/// The counts as they were given.
#[derive(Debug, Default)]
pub struct Counts {
    pub nodes: Option<NodeSizes>,
    pub tasks: Option<u32>,
    pub tasks_per_node: Option<u32>,
    pub tasks_per_gpu: Option<u32>,
    pub cpus_per_task: Option<u32>,
    pub gpus: Option<u32>,
    pub gpus_per_node: Option<u32>,
    pub gpus_per_task: Option<u32>,
    /// Those that the GPU flags name.
    pub gpu_types: BTreeSet<String>,
    pub distribution: Option<Distribution>,
    pub gpu_binding: Option<GpuBinding>,
    pub memory: Option<Memory>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Size {
    pub nodes: u32,
    /// `None` if nothing was said of tasks.
    pub tasks: Option<u32>,
    /// These three are for each node, and `None` is rackem's default.
    pub gpus: Option<u32>,
    pub cpus: Option<u32>,
    pub memory: Option<u64>,
    /// Where nodes are unequal: it takes all that its nodes have, and the amounts above are the least that will do.
    pub all_cpus: bool,
    pub all_memory: bool,
}

struct Spread {
    nodes: u32,
    tasks: Option<u32>,
    /// The tasks on the fullest node.
    on_each: u32,
}

/// On one node.
struct Need {
    gpus: Option<u32>,
    /// A flag gives no count of GPUs, and makes no sense without them.
    implies_gpus: bool,
    cpus: u32,
    names_cpus: bool,
    /// Zero is all that there is.
    memory: Option<u64>,
    is_exclusive: bool,
}

/// Each gives a part of a [`Size`], for a job that is laid out for `node`.
impl Need {
    fn is_small(&self, node: &Resources) -> bool {
        let has_few_cpus = self.cpus.saturating_mul(2) < node.cpus;
        let has_little_memory =
            self.memory.is_none_or(|bytes| bytes > 0 && bytes.saturating_mul(2) < node.memory_bytes);
        let names_its_size = self.names_cpus || self.memory.is_some();
        names_its_size && has_few_cpus && has_little_memory && !self.implies_gpus
    }

    fn gpus(&self, node: &Resources, partition: &Partition) -> Option<u32> {
        let Some(gpus) = self.gpus else { return (self.is_small(node) && !partition.whole_nodes).then_some(0) };
        if !self.is_exclusive || gpus == 0 {
            return Some(gpus);
        }
        // Then the count keeps it from the nodes that lack them, or has the cluster refuse it.
        let some_lack_them = partition.sizes.iter().chain([node]).any(|kind| gpus > kind.gpus);
        some_lack_them.then_some(gpus.max(node.gpus))
    }

    fn cpus(&self, gpus: Option<u32>, node: &Resources, partition: &Partition) -> (Option<u32>, bool) {
        let default_will_do = partition.sizes.iter().chain([node]).all(|kind| self.cpus <= default_cpus(gpus, kind));
        let takes_all = self.is_exclusive || (gpus.is_none() && !self.names_cpus);
        if !takes_all {
            return ((self.names_cpus || !default_will_do).then_some(self.cpus), false);
        }
        if gpus.is_none() && default_will_do {
            return (None, false);
        }
        if are_unequal(partition) { (Some(self.cpus), true) } else { (Some(self.cpus.max(node.cpus)), false) }
    }

    fn memory(&self, gpus: Option<u32>, node: &Resources, partition: &Partition) -> (Option<u64>, bool) {
        match (self.memory, gpus) {
            (Some(0), Some(_)) if are_unequal(partition) => (None, true),
            (Some(0), Some(gpus)) if gpus < node.gpus => (Some(node.memory_bytes), false),
            // All of the GPUs bring all of the memory.
            (Some(0), _) => (None, false),
            (named, _) => (named, false),
        }
    }
}

fn are_unequal(partition: &Partition) -> bool {
    partition.sizes.len() > 1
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
        let memory = one_memory_flag(options)?.map(|given| {
            given.parse(parse_size).map(match given.name() {
                "mem-per-cpu" => Memory::PerCpu,
                "mem-per-gpu" => Memory::PerGpu,
                _ => Memory::PerNode,
            })
        });
        Ok(Counts {
            nodes: options.parse("nodes", NodeSizes::parse)?,
            tasks: options.parse("ntasks", values::positive)?,
            tasks_per_node: options.parse("ntasks-per-node tasks-per-node", values::positive)?,
            tasks_per_gpu: options.parse("ntasks-per-gpu", values::positive)?,
            cpus_per_task: options.parse("cpus-per-task", values::positive)?,
            gpus: gpus("gpus")?,
            gpus_per_node: gpus("gres gpus-per-node")?,
            gpus_per_task: gpus("gpus-per-task")?,
            gpu_types,
            distribution: distribution::read(options)?,
            gpu_binding: GpuBinding::read(options)?,
            memory: memory.transpose()?,
        })
    }

    /// The tasks, if they follow from the GPUs.
    pub fn tasks_by_gpus(&self, nodes: Option<u32>) -> Option<u32> {
        let in_all = self.gpus.or_else(|| Some(self.gpus_per_node?.saturating_mul(nodes?)));
        let several = || Some(self.tasks_per_gpu?.saturating_mul(in_all?));
        let shared_out = || self.gpus?.checked_div(self.gpus_per_task?);
        several().or_else(shared_out).filter(|tasks| *tasks > 0)
    }

    /// Each rank's node, if they are listed. A list that is longer than the tasks is cut.
    pub fn hosts(&self) -> Option<&[String]> {
        match &self.distribution {
            Some(Distribution::Arbitrary(hosts)) => {
                Some(&hosts[..self.tasks.map_or(hosts.len(), |tasks| hosts.len().min(tasks as usize))])
            }
            _ => None,
        }
    }

    /// Refuses a list of the ranks' nodes that the other counts contradict.
    pub fn check_hosts(&self) -> Outcome {
        let Some(hosts) = self.hosts() else { return Ok(()) };
        let by_node = distribution::tasks_by_node(hosts);
        let (nodes, fullest) = (by_node.len() as u32, by_node.values().copied().max().unwrap_or(1));
        let cause = match (&self.nodes, self.tasks_per_node) {
            (Some(sizes), _) if !sizes.allows(nodes) => {
                format!("has {}, which --nodes rules out", count(nodes, "node"))
            }
            (_, Some(most)) if fullest > most => {
                format!("puts {fullest} tasks on a node, and --ntasks-per-node is {most}")
            }
            _ => return Ok(()),
        };
        Err(Exit::bad_input(format!("the list of the ranks' nodes, from --nodelist or SLURM_HOSTFILE, {cause}")))
    }

    /// On a node where it has so many CPUs and GPUs. Zero is all that there is.
    pub fn memory_with(&self, cpus: u32, gpus: u32) -> Option<u64> {
        self.memory.map(|memory| match memory {
            Memory::PerNode(bytes) => bytes,
            Memory::PerCpu(bytes) => bytes.saturating_mul(cpus.into()),
            Memory::PerGpu(bytes) => bytes.saturating_mul(gpus.into()),
        })
    }

    /// What the job would take if it were laid out for each of the partition's kinds of node, the largest first and
    /// without repeats. `listed` is the length of `--nodelist`.
    pub fn sizes(&self, options: &Options, listed: u32, partition: &Partition) -> Outcome<Vec<Size>> {
        self.check_hosts()?;
        let largest = [partition.largest.unwrap_or_default()];
        let kinds = if partition.sizes.is_empty() { &largest[..] } else { &partition.sizes };
        let mut sizes = Vec::new();
        for node in kinds {
            let size = self.size(options, listed, node, partition)?;
            if !sizes.contains(&size) {
                sizes.push(size);
            }
        }
        Ok(sizes)
    }

    /// What Slurm would allocate on the fullest node.
    fn need(&self, options: &Options, spread: &Spread, node: &Resources) -> Outcome<Need> {
        let gpus = [
            self.gpus_per_node,
            self.gpus_per_task.map(|each| each.saturating_mul(spread.on_each)),
            self.gpus.map(|all| all.div_ceil(spread.nodes)),
            self.tasks_per_gpu.map(|each| spread.on_each.div_ceil(each)),
        ];
        let gpus = gpus.into_iter().flatten().max();
        let with_a_cpu = if options.has("overcommit") { 1 } else { spread.on_each };
        let cpus = [
            self.cpus_per_task.map(|each| each.saturating_mul(with_a_cpu)),
            options.parse("cpus-per-gpu", values::positive)?.map(|each| each.saturating_mul(gpus.unwrap_or(node.gpus))),
            options.parse("mincpus", values::positive)?,
        ];
        let named_cpus = cpus.into_iter().flatten().max().filter(|cpus| *cpus > 0);
        let cpus = named_cpus.unwrap_or(1).max(with_a_cpu);
        let is_exclusive = is_exclusive(options)?;
        let memory = match is_exclusive {
            true => self.memory_with(cpus.max(node.cpus), gpus.unwrap_or(0).max(node.gpus)),
            false => self.memory_with(cpus, gpus.unwrap_or(node.gpus)),
        };
        let implies_gpus = options.has("cpus-per-gpu mem-per-gpu segment exclusive");
        Ok(Need { gpus, implies_gpus, cpus, names_cpus: named_cpus.is_some(), memory, is_exclusive })
    }

    fn size(&self, options: &Options, listed: u32, node: &Resources, partition: &Partition) -> Outcome<Size> {
        let spread = self.spread(listed, node, options.has("overcommit"))?;
        let need = self.need(options, &spread, node)?;
        let gpus = need.gpus(node, partition);
        let (cpus, all_cpus) = need.cpus(gpus, node, partition);
        let (memory, all_memory) = need.memory(gpus, node, partition);
        Ok(Size { nodes: spread.nodes, tasks: spread.tasks, gpus, cpus, memory, all_cpus, all_memory })
    }

    fn spread(&self, listed: u32, node: &Resources, is_overcommitted: bool) -> Outcome<Spread> {
        let spread = if let Some(hosts) = self.hosts() {
            let counts = distribution::tasks_by_node(hosts);
            let tasks = self.tasks.unwrap_or(hosts.len() as u32);
            Spread { nodes: counts.len() as u32, tasks: Some(tasks), on_each: counts.into_values().max().unwrap_or(1) }
        } else {
            let tasks = self.tasks.or_else(|| self.tasks_by_gpus(None));
            let nodes = self.node_count(tasks, listed, node, is_overcommitted);
            let by_node = self.tasks_per_node.map(|each| each.saturating_mul(nodes));
            let tasks = tasks.or(by_node).or_else(|| self.tasks_by_gpus(Some(nodes)));
            Spread { nodes, tasks, on_each: tasks.map_or(1, |tasks| tasks.div_ceil(nodes)) }
        };
        if let Some((tasks, most)) = spread.tasks.zip(self.tasks_per_node).filter(|(_, most)| spread.on_each > *most) {
            let nodes = count(spread.nodes, "node");
            return Err(Exit::bad_input(format!("{tasks} tasks do not fit on {nodes} with --ntasks-per-node={most}")));
        }
        Ok(spread)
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
        let nodes = self.nodes.as_ref().map_or(needed.max(listed), |sizes| sizes.at_least(needed));
        nodes.min(tasks.unwrap_or(u32::MAX))
    }
}

/// One on the command line replaces a script's, as other flags do.
fn one_memory_flag(options: &Options) -> Outcome<Option<&Given>> {
    let all = options.all("mem mem-per-cpu mem-per-gpu");
    let Some(&last) = all.last() else { return Ok(None) };
    let is_rival =
        |other: &&Given| other.name() != last.name() && discriminant(&other.source) == discriminant(&last.source);
    match all.iter().any(is_rival) {
        true => Err(last.error("--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive")),
        false => Ok(Some(last)),
    }
}

/// The CPUs that a job gets if it names none.
fn default_cpus(gpus: Option<u32>, node: &Resources) -> u32 {
    match gpus {
        Some(0) => 1,
        Some(gpus) => (node.cpus.saturating_mul(gpus) / node.gpus.max(1)).max(1),
        None => node.cpus,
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

    fn node(gpus: u32, cpus: u32, gibibytes: u64) -> Resources {
        Resources { gpus, cpus, memory_bytes: gibibytes << 30, bandwidth_mbit: 0 }
    }

    /// Nodes, tasks, and each node's GPUs, CPUs and GiB. A + stands for all that the node has.
    fn sizes(flags: &str, partition: &Partition) -> String {
        let options = options::of(&format!("sbatch {flags}")).unwrap();
        let text = |Size { nodes, tasks, gpus, cpus, memory, all_cpus, all_memory }| {
            let all = [Some(nodes), tasks, gpus, cpus, memory.map(|bytes| (bytes >> 30) as u32)];
            let marks = [false, false, false, all_cpus, all_memory].map(|is_all| if is_all { "+" } else { "" });
            Vec::from_iter(all.into_iter().zip(marks).map(|(one, mark)| rackem_console::show::or_dash(one) + mark))
                .join(" ")
        };
        match Counts::read(&options).and_then(|counts| counts.sizes(&options, 0, partition)) {
            Ok(sizes) => Vec::from_iter(sizes.into_iter().map(text)).join(", "),
            Err(exit) => exit.message,
        }
    }

    fn size(flags: &str) -> String {
        sizes(flags, &Partition { sizes: vec![node(4, 64, 512)], ..Partition::default() })
    }

    #[test]
    fn a_small_job_gets_no_gpus() {
        for (flags, expected) in [
            ("-n1 -c1 --mem=1G", "1 1 0 1 1"),
            ("--mem=255G", "1 - 0 - 255"),
            ("-n4 --mem-per-cpu=2G", "1 4 0 4 8"),
            ("-c31", "1 - 0 31 -"),
            ("-c32", "1 - - 32 -"),
            ("--mem=256G", "1 - - - 256"),
            ("-c1 --mem=0", "1 - - 1 -"),
            ("-n1", "1 1 - - -"),
            ("-c1 --segment=1", "1 - - 1 -"),
            ("-c1 --exclusive", "1 - - - -"),
            ("--mem-per-gpu=1G", "1 - - - 4"),
        ] {
            assert_eq!(size(flags), expected, "{flags}");
        }
        let whole = Partition { sizes: vec![node(4, 64, 512)], whole_nodes: true, ..Partition::default() };
        assert_eq!(sizes("-c1 --mem=1G", &whole), "1 - - 1 1");
    }

    #[test]
    fn unequal_nodes_each_give_a_size() {
        let partition = Partition { sizes: vec![node(4, 64, 512), node(2, 16, 128)], ..Partition::default() };
        for (flags, expected) in [
            ("-N2", "2 - - - -"),
            ("-n32", "1 32 - 32+ -, 2 32 - - -"),
            ("-G4", "1 - 4 - -, 2 - 2 - -"),
            ("--gres=gpu:1 --mem=0", "1 - 1 - -+"),
            ("--exclusive --gres=none", "1 - 0 1+ -"),
            ("--exclusive --gres=gpu:2", "1 - - - -"),
            ("--exclusive --gres=gpu:3", "1 - 4 1+ -, 1 - 3 1+ -"),
        ] {
            assert_eq!(sizes(flags, &partition), expected, "{flags}");
        }
    }

    #[test]
    fn counts_become_nodes() {
        for (flags, expected) in [
            ("", "1 - - - -"),
            ("-N3-6", "3 - - - -"),
            ("-N2 --ntasks-per-node=4 --gpus-per-node=4 -c8 --mem=100G", "2 8 4 32 100"),
            ("-N2 --exclusive --gres=gpu:2 -c8 --mem=0", "2 - - - -"),
            ("--exclusive --gres=gpu:8", "1 - 8 64 -"),
            ("--exclusive --gres=none", "1 - 0 64 -"),
            ("--exclusive=topo --gres=gpu:1 --mem=0", "1 - 1 - 512"),
            ("-n130", "3 130 - - -"),
            ("-n130 -O", "1 130 - - -"),
            ("-N1-8 -n8 -c32", "4 8 - 64 -"),
            ("-N2,4,8 -n12 --ntasks-per-node=4", "4 12 - - -"),
            ("-N2,4,8 -n20 --gpus-per-task=1", "8 20 3 - -"),
            ("-N2-8:2 -G12", "4 - 3 - -"),
            ("-N1,2,4 -m arbitrary -w a,b", "2 2 - - -"),
            ("-N2,4,8 -n33 --ntasks-per-node=4", "33 tasks do not fit on 8 nodes with --ntasks-per-node=4"),
            ("-n9 --ntasks-per-node=4", "3 9 - - -"),
            ("-n8 --gpus-per-task=1", "2 8 4 - -"),
            ("-G8 --gpus-per-task=2", "2 4 4 - -"),
            ("-G6 --cpus-per-gpu=2 --mem-per-gpu=10G", "2 - 3 6 30"),
            ("-N2 --gpus-per-node=2 --ntasks-per-gpu=3", "2 12 2 - -"),
            ("-n5 --gres=none --mem-per-cpu=2G", "1 5 0 5 10"),
            ("-n1 --gres=gpu:2 --mem-per-cpu=10G", "1 1 2 - 10"),
            ("--exclusive --mem-per-cpu=1G", "1 - - - 64"),
            ("-m arbitrary -w b,a,b,b --gpus-per-task=1", "2 4 3 - -"),
            ("--mem=1G --mem=2G --gres=gpu:1", "1 - 1 - 2"),
            (
                "--mem=1G --mem-per-cpu=2G",
                "--mem-per-cpu: --mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive",
            ),
            ("-m arbitrary -w b,a,c -n2", "2 2 - - -"),
            ("-N4 -n2", "2 2 - - -"),
            ("-N2 -n9 --ntasks-per-node=4", "9 tasks do not fit on 2 nodes with --ntasks-per-node=4"),
            ("-N0", "--nodes: \"0\" is not a number of nodes, such as 4 or 2-8"),
        ] {
            assert_eq!(size(flags), expected, "{flags}");
        }
    }
}
