//! A task's variables. From weakest to strongest: defaults, the submitter's, rackem's, those asked
//! for by name, and `RACKEM_*`.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rackem_proto::api::{Environment, JobKind, Variable};

use super::gpus::Gpu;
use super::stage::{Part, Stage};
use super::{elastic, place, slurm};
use crate::Id;
use crate::first_step;
use crate::heartbeat;
use crate::ras;
use crate::temporary;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The port is known only at the commit, and then gives way to a value that is set already.
const PORT_NAMES: [&str; 2] = ["MASTER_PORT", "PET_MASTER_PORT"];
/// Not every task has these, and none must keep those of the task that submitted it.
const OCCASIONAL: [&str; 5] =
    ["RACKEM_IMEX_DEVICE", "RACKEM_STEP", "RACKEM_ARRAY_JOB_ID", "RACKEM_ARRAY_TASK_ID", "RACKEM_ATTEMPT_CONFIG"];

fn identity(cluster_id: &str, node: &str, id: Id) -> impl Iterator<Item = (&'static str, String)> {
    let of_attempt = [
        ("RACKEM_CLUSTER_ID", cluster_id.to_owned()),
        ("RACKEM_NODE", node.to_owned()),
        ("RACKEM_JOB_ID", id.job.to_string()),
        ("RACKEM_ATTEMPT", id.attempt.to_string()),
    ];
    of_attempt.into_iter().chain((id.launch > 0).then(|| (Id::LAUNCH_VARIABLE, id.launch.to_string())))
}

/// The entries by which [`crate::processes::orphans`] knows this launch's processes.
pub fn marks(cluster_id: &str, node: &str, id: Id) -> Vec<String> {
    identity(cluster_id, node, id).map(|(name, value)| format!("{name}={value}")).collect()
}

pub type Layer = BTreeMap<Vec<u8>, Vec<u8>>;

pub fn layer<'a>(entries: impl IntoIterator<Item = (&'a str, String)>) -> Layer {
    entries.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

pub fn given(variables: &[Variable]) -> impl Iterator<Item = (Vec<u8>, Vec<u8>)> {
    variables.iter().map(|variable| (variable.name.clone(), variable.value.clone()))
}

fn listed(layer: Layer) -> Vec<Variable> {
    layer.into_iter().map(|(name, value)| Variable { name, value }).collect()
}

pub fn joined(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

/// A step or a job that was started from a task inherits that one's `TMPDIR`, which is on one node and goes with its attempt.
fn default_temporary(inherited: &mut Layer, own: &Path) {
    let set = inherited.get(temporary::VARIABLE.as_bytes()).filter(|value| !value.is_empty());
    let set = set.map(|value| Path::new(OsStr::from_bytes(value)));
    if set.is_none_or(|path| temporary::is_an_attempts(path) && !path.starts_with(own)) {
        inherited.insert(temporary::VARIABLE.into(), own.as_os_str().as_bytes().into());
    }
}

/// NCCL prints its lines through C's `stdout` and never flushes that, so they show a stall only if it has no buffer.
/// Python removes the buffer on request. Other jobs keep it, since without one the lines of several ranks can mix.
fn may_log_nccl(stage: &Stage, part: &Part, variables: [&Layer; 2]) -> bool {
    const LEVEL: &str = "NCCL_DEBUG";
    let level = variables.into_iter().rev().find_map(|layer| layer.get(LEVEL.as_bytes()));
    let is_detailed = |level: &Vec<u8>| [&b"info"[..], b"trace"].iter().any(|word| level.eq_ignore_ascii_case(word));
    let script = String::from_utf8_lossy(if part.number.is_none() { &stage.environment.script } else { &[] });
    level.is_some_and(is_detailed)
        || script.contains(LEVEL)
        || part.spec.command.iter().any(|word| word.contains(LEVEL))
}

/// For the attempt's own tasks: what is known only at the commit.
pub fn after_commit(stage: &Stage) -> Vec<Variable> {
    let mut known = match stage.environment.slurm {
        true => slurm::times(&stage.launch),
        false => layer(PORT_NAMES.map(|name| (name, stage.master_port.to_string()))),
    };
    known.extend(layer((stage.segment_port != 0).then(|| (place::SEGMENT_PORT, stage.segment_port.to_string()))));
    known.extend(layer(elastic::endpoint(stage).filter(|_| elastic::applies(stage))));
    listed(known)
}

/// The `RACKEM_*` that all of a step's tasks on this node share, or with `None` those of the attempt itself.
fn of_launch(stage: &Stage, step: Option<u32>) -> Layer {
    let (launch, mut all) = (&stage.launch, Layer::new());
    all.extend(place::variables(stage).into_iter().map(|(name, value)| (name.into(), value.into())));
    all.extend(layer(identity(&stage.plan.cluster_id, stage.node(), launch.id.into())));
    let occasional = [
        stage.device.clone(),
        step.map(|number| number.to_string()),
        launch.array.map(|task| task.job_id.to_string()),
        launch.array.map(|task| task.index.to_string()),
        stage.client_file().map(|path| path.display().to_string()),
    ];
    all.extend(layer(OCCASIONAL.into_iter().zip(occasional).filter_map(|(name, value)| Some((name, value?)))));
    all.extend(layer([
        ("RACKEM_NODES", stage.nodes.join(",")),
        ("RACKEM_NODE_RANK", launch.node_rank.to_string()),
        ("RACKEM_BLOCK", launch.block.clone()),
        ("RACKEM_SEGMENT", launch.segment.to_string()),
        ("RACKEM_IMEX_CHANNEL", launch.imex_channel.to_string()),
    ]));
    all
}

/// None is the submitter's, because sshd hands them to other PAM modules, which run as root.
pub fn of_ssh_session(stage: &Stage) -> Vec<Variable> {
    let (mut all, gpus) = (of_launch(stage, None), super::gpus::in_sandbox(stage));
    all.extend(layer([
        ("CUDA_VISIBLE_DEVICES", joined(gpus.iter().map(|gpu| gpu.number))),
        ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned()),
        ("RACKEM_GPUS", joined(gpus.iter().map(|gpu| gpu.uuid))),
    ]));
    all.extend(layer(temporary::path(&stage.plan).map(|path| (temporary::VARIABLE, path.display().to_string()))));
    // So that `srun` starts a step of this job, and not another job.
    let job = Id::from(stage.launch.id).job;
    all.extend(layer(stage.environment.slurm.then(|| (rackem_slurm_variables::JOB_ID, job.to_string()))));
    listed(all)
}

pub struct Variables<'a> {
    stage: &'a Stage,
    part: &'a Part,
    inherited: Layer,
    /// Those that a task's own override, and those that override them.
    under: Layer,
    over: Layer,
    pub umask: u32,
    pub limits: BTreeMap<u32, u64>,
    is_slurm: bool,
    /// Slurm sets none of PyTorch's, and its scripts set their own.
    is_torch: bool,
}

impl<'a> Variables<'a> {
    pub fn new(stage: &'a Stage, part: &'a Part) -> Variables<'a> {
        let (launch, open) = (&stage.launch, &part.open);
        let sources: Vec<&Environment> = stage.environments(part).collect();
        let is_slurm = sources.iter().any(|source| source.slurm);
        let is_torch = !is_slurm || first_step::kind(launch) == JobKind::Unspecified;

        let mut inherited = layer([("PATH", DEFAULT_PATH.to_owned())]);
        if let Some((name, home)) = &stage.run_as.login {
            inherited.extend(layer([("USER", name.clone()), ("LOGNAME", name.clone()), ("HOME", home.clone())]));
        }
        inherited.extend(sources.iter().flat_map(|source| given(&source.inherited)));
        let stale = OCCASIONAL.iter().chain(PORT_NAMES.iter().filter(|_| is_torch));
        stale
            .chain(rackem_slurm_variables::OCCASIONAL.iter().filter(|_| is_slurm))
            .for_each(|name| _ = inherited.remove(name.as_bytes()));
        let is_elastic = part.number.is_none() && elastic::applies(stage);
        // From a shell these are the user's own choice, and from a task with a rendezvous they are that task's.
        if is_elastic || inherited.contains_key(place::RENDEZVOUS.as_bytes()) {
            elastic::NAMES.iter().for_each(|name| _ = inherited.remove(name.as_bytes()));
        }
        inherited.retain(|name, value| !crate::mpi::is_a_ranks(name, value) && !place::is_a_places(name));
        inherited.extend(layer([("PWD", stage.working_dir(&part.spec).to_owned())]));
        if let Some(own) = temporary::path(&stage.plan) {
            default_temporary(&mut inherited, &own);
        }

        if let Some(own) = &stage.plan.ras_address
            && inherited.get(ras::VARIABLE.as_bytes()).is_none_or(|set| ras::is_a_launchs(set))
        {
            inherited.extend(layer([(ras::VARIABLE, own.clone())]));
        }

        let mut over: Layer = sources.iter().flat_map(|source| given(&source.explicit)).collect();
        if launch.stall_timeout_ms > 0 && may_log_nccl(stage, part, [&inherited, &over]) {
            inherited.entry("PYTHONUNBUFFERED".into()).or_insert("1".into());
        }
        let mut under = if is_slurm { slurm::of_node(stage, part) } else { Layer::new() };
        if is_torch {
            under.extend(layer([
                ("MASTER_ADDR", open.master_address.clone()),
                ("WORLD_SIZE", open.tasks.to_string()),
                ("LOCAL_WORLD_SIZE", part.ranks().len().to_string()),
                // torchrun reads each of its flags from PET_<FLAG>.
                ("PET_NNODES", open.nodes.to_string()),
                ("PET_NODE_RANK", open.place.to_string()),
                ("PET_MASTER_ADDR", open.master_address.clone()),
            ]));
            under.extend(layer(
                part.number.iter().flat_map(|_| PORT_NAMES).map(|name| (name, open.master_port.to_string())),
            ));
            for name in ["MASTER_ADDR", "MASTER_PORT"] {
                if let Some(value) = over.get(name.as_bytes()).cloned() {
                    over.entry(format!("PET_{name}").into()).or_insert(value);
                }
            }
        }
        if is_elastic {
            under.extend(layer(elastic::variables(stage)));
            for weaker in [&mut inherited, &mut under] {
                weaker.remove(elastic::NODE_RANK.as_bytes());
            }
        }
        for weaker in [&mut inherited, &mut over] {
            weaker.remove(Id::LAUNCH_VARIABLE.as_bytes());
        }
        over.extend(of_launch(stage, part.number));
        let umask = sources.iter().rev().find_map(|source| source.umask).unwrap_or(0o022);
        let limits = sources.iter().flat_map(|source| source.limits.clone()).collect();
        Variables { stage, part, inherited, under, over, umask, limits, is_slurm, is_torch }
    }

    /// Those that are set for the task, and not merely inherited.
    fn own(&self, rank: u32, local_rank: u32, gpus: &[Gpu]) -> Layer {
        let (stage, mut own) = (self.stage, self.under.clone());
        if self.is_torch {
            let ranks = [("RANK", rank), ("LOCAL_RANK", local_rank), ("PET_NPROC_PER_NODE", gpus.len().max(1) as u32)];
            own.extend(layer(ranks.map(|(name, value)| (name, value.to_string()))));
        }
        // Numbers, since vLLM and DeepSpeed's launcher cannot read UUIDs. Unset, it would mean every GPU.
        own.extend(layer([("CUDA_VISIBLE_DEVICES", joined(gpus.iter().map(|gpu| gpu.number)))]));
        own.extend(layer([("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned())]));
        if self.is_slurm {
            own.extend(slurm::of_task(self.part, rank, local_rank, gpus));
        }
        own.extend(self.over.clone());
        own.extend(layer([("RACKEM_GPUS", joined(gpus.iter().map(|gpu| gpu.uuid)))]));
        // The tasks of later steps share the node's first file.
        let seat = self.part.number.map_or(rank, |_| first_step::seats(&stage.launch).start);
        let heartbeat = heartbeat::path(&stage.plan, seat);
        own.extend(layer(heartbeat.map(|path| ("RACKEM_HEARTBEAT_FILE", path.display().to_string()))));
        let progress = crate::training::path(&stage.plan);
        own.extend(layer(progress.map(|path| (rackem_proto::PROGRESS_VARIABLE, path.display().to_string()))));
        own
    }

    /// The names of those that an image's do not replace.
    pub fn firm(&self, rank: u32, local_rank: u32, gpus: &[Gpu]) -> Vec<Vec<u8>> {
        self.own(rank, local_rank, gpus).into_keys().collect()
    }

    pub fn of_task(&self, rank: u32, local_rank: u32, gpus: &[Gpu]) -> Vec<Variable> {
        let mut all = self.inherited.clone();
        all.extend(self.own(rank, local_rank, gpus));
        listed(all)
    }
}
