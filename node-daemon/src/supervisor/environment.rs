//! A task's variables. From weakest to strongest: defaults, the submitter's, rackem's, those asked
//! for by name, and `RACKEM_*`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Context;
use prost::Message;
use rackem_proto::api::{Environment, Variable};
use rackem_proto::node::{Launch, Step};

use crate::reconciler::Id;
use crate::sandbox::account::RunAs;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The port is known only at the commit, and then gives way to a value that is set already.
const PORT_NAMES: [&str; 2] = ["MASTER_PORT", "PET_MASTER_PORT"];

fn identity(cluster_id: &str, node: &str, id: Id) -> [(&'static str, String); 4] {
    [
        ("RACKEM_CLUSTER_ID", cluster_id.to_owned()),
        ("RACKEM_NODE", node.to_owned()),
        ("RACKEM_JOB_ID", id.job.to_string()),
        ("RACKEM_ATTEMPT", id.attempt.to_string()),
    ]
}

/// The entries that together only this attempt's processes have in their environment.
pub fn marks(cluster_id: &str, node: &str, id: Id) -> Vec<String> {
    identity(cluster_id, node, id).map(|(name, value)| format!("{name}={value}")).into()
}

pub fn after_commit(master_port: u32) -> Vec<Variable> {
    PORT_NAMES.map(|name| Variable { name: name.into(), value: master_port.to_string().into() }).into()
}

type Layer = BTreeMap<Vec<u8>, Vec<u8>>;

fn layer<'a>(entries: impl IntoIterator<Item = (&'a str, String)>) -> Layer {
    entries.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

pub struct Variables {
    /// Those that a task's rank overrides, and those that override it.
    under: Layer,
    over: Layer,
    pub umask: u32,
}

impl Variables {
    pub fn new(
        cluster_id: &str,
        launch: &Launch,
        step: &Step,
        run_as: &RunAs,
        device: Option<&str>,
    ) -> anyhow::Result<Variables> {
        let Environment { inherited, explicit, umask, .. } = Environment::decode(&step.environment[..])?;
        let given = |variables: Vec<Variable>| variables.into_iter().map(|variable| (variable.name, variable.value));
        let node = launch.nodes.get(launch.node_rank as usize).context("the launch does not list this node")?;
        let (nodes, node_rank) = (launch.nodes.len() as u32, launch.node_rank.to_string());

        let mut under = layer([("PATH", DEFAULT_PATH.to_owned())]);
        if let Some((name, home)) = &run_as.login {
            under.extend(layer([("USER", name.clone()), ("LOGNAME", name.clone()), ("HOME", home.clone())]));
        }
        under.extend(given(inherited));
        // A job submitted from inside another must not keep that one's.
        for name in PORT_NAMES.iter().chain(&["RACKEM_IMEX_DEVICE"]) {
            under.remove(name.as_bytes());
        }
        under.extend(layer([
            ("PWD", step.working_dir.clone()),
            // UUIDs, because indexes shift under a device filter and between boots.
            ("CUDA_VISIBLE_DEVICES", launch.gpus.iter().map(|gpu| gpu.uuid.as_str()).collect::<Vec<_>>().join(",")),
            ("MASTER_ADDR", launch.master_address.clone()),
            ("WORLD_SIZE", (nodes * step.tasks_per_node).to_string()),
            ("LOCAL_WORLD_SIZE", step.tasks_per_node.to_string()),
            // torchrun reads each of its flags from PET_<FLAG>.
            ("PET_NNODES", nodes.to_string()),
            ("PET_NODE_RANK", node_rank.clone()),
            ("PET_NPROC_PER_NODE", launch.gpus.len().max(1).to_string()),
            ("PET_MASTER_ADDR", launch.master_address.clone()),
        ]));

        let mut over: Layer = given(explicit).collect();
        for name in ["MASTER_ADDR", "MASTER_PORT"] {
            if let Some(value) = over.get(name.as_bytes()).cloned() {
                over.entry(format!("PET_{name}").into()).or_insert(value);
            }
        }
        over.extend(layer(identity(cluster_id, node, launch.id.into())));
        over.extend(layer(device.map(|path| ("RACKEM_IMEX_DEVICE", path.to_owned()))));
        over.extend(layer([
            ("RACKEM_NODES", launch.nodes.join(",")),
            ("RACKEM_NODE_RANK", node_rank),
            ("RACKEM_BLOCK", launch.block.clone()),
            ("RACKEM_SEGMENT", launch.segment.to_string()),
            ("RACKEM_IMEX_CHANNEL", launch.imex_channel.to_string()),
        ]));
        Ok(Variables { under, over, umask: umask.unwrap_or(0o022) })
    }

    pub fn of_task(&self, rank: u32, local_rank: u32, heartbeat: Option<PathBuf>) -> Vec<Variable> {
        let mut all = self.under.clone();
        all.extend(layer([("RANK", rank.to_string()), ("LOCAL_RANK", local_rank.to_string())]));
        all.extend(self.over.clone());
        all.extend(layer(heartbeat.map(|path| ("RACKEM_HEARTBEAT_FILE", path.display().to_string()))));
        all.into_iter().map(|(name, value)| Variable { name, value }).collect()
    }
}
