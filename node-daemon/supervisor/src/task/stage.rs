//! What all of an attempt's tasks on a node share, and the setup that each gets from that and from its step.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use rackem_proto::api::{Environment, OpenMode, StepSpec};
use rackem_proto::node as pb;
use rackem_text::pattern;
use tokio::sync::mpsc;

use super::binding::{self, Binder};
use super::environment::Variables;
use super::spawner::Spawner;
use super::{gpus, slurm};
use crate::client_file;
use crate::container::UserNamespaces;
use crate::gang;
use crate::membership::Membership;
use crate::output::quota::Quota;
use crate::sandbox::account::RunAs;
use crate::sandbox::cgroup;
use crate::sandbox::ipc::{self, SHM};
use crate::supervise::Event;

/// Beside the heartbeat files, where the user can reach them.
const SCRIPT: &str = "script";

pub struct Stage {
    pub plan: pb::Plan,
    pub launch: pb::Launch,
    /// In rank order.
    pub nodes: Vec<String>,
    /// The job's, with the role's on top.
    pub environment: Environment,
    pub run_as: RunAs,
    /// The channel's path.
    pub device: Option<String>,
    pub quota: Arc<Quota>,
    pub events: mpsc::Sender<Event>,
    /// From when the sandbox is built until the attempt stops.
    pub spawner: Option<Spawner>,
    /// From the first container that needs them.
    pub user_namespaces: OnceLock<UserNamespaces>,
    /// From the commit.
    pub master_port: u32,
    /// From the commit, if the segment can start by itself.
    pub segment_port: u32,
    /// From when the sandbox is built, if the job's nodes can change.
    pub membership: Option<Membership>,
}

/// This node's part of a step. The attempt's own tasks have no `number`.
pub struct Part {
    pub number: Option<u32>,
    pub spec: StepSpec,
    /// Without its `spec`.
    pub open: pb::Open,
}

impl Part {
    pub fn ranks(&self) -> &[u32] {
        self.open.own.as_ref().map_or(&[], |own| &own.ranks)
    }
}

impl Stage {
    pub fn node(&self) -> &str {
        self.nodes.get(self.launch.node_rank as usize).map_or("", String::as_str)
    }

    /// Takes in the daemon's latest word on the job's nodes, for later steps.
    pub fn refresh_members(&mut self) {
        let Some(roles) = self.membership.as_mut().and_then(Membership::refresh) else { return };
        let nodes = gang::nodes_among(&self.launch, &roles);
        // A launch that has lost its rank is about to be stopped, and must keep its own name.
        if nodes.get(self.launch.node_rank as usize).is_none_or(|name| name != self.node()) {
            return;
        }
        self.nodes = nodes;
        if let Some(first) = roles.get(gang::leading_role(&self.launch)).filter(|first| first.master_port != 0) {
            (self.launch.master_address, self.master_port) = (first.address.clone(), first.master_port);
        }
        if !self.launch.roles.is_empty() {
            self.launch.roles = roles;
        }
    }

    pub fn owner(&self) -> Option<&pb::Account> {
        self.run_as.account.as_ref()
    }

    pub fn cgroups(&self) -> Option<&pb::Cgroups> {
        self.plan.sandbox.as_ref()?.cgroups.as_ref()
    }

    /// For a process of the step with this cgroup, or else of the attempt itself.
    pub fn cgroups_to_join(&self, step: Option<&pb::Cgroups>) -> Option<pb::Cgroups> {
        Some(cgroup::to_join(self.cgroups()?, step))
    }

    /// The weakest first.
    pub fn environments<'a>(&'a self, part: &'a Part) -> impl Iterator<Item = &'a Environment> {
        part.spec.job_environment.then_some(&self.environment).into_iter().chain(&part.spec.environment)
    }

    fn beside_heartbeats(&self, name: &str) -> Option<PathBuf> {
        Some(Path::new(self.plan.heartbeat_folder.as_ref()?).join(name))
    }

    pub fn client_file(&self) -> Option<PathBuf> {
        self.beside_heartbeats(client_file::FILE).filter(|_| !self.launch.token.is_empty())
    }

    fn script(&self) -> Option<PathBuf> {
        self.beside_heartbeats(SCRIPT).filter(|_| !self.environment.script.is_empty())
    }

    /// The token is in a file because people print their environments into logs.
    pub fn write_files(&self) -> anyhow::Result<()> {
        let client = client_file::text(&self.launch, &self.launch.token);
        let files = [
            (self.client_file(), client.as_bytes(), 0o600),
            (self.client_file().map(|path| path.with_file_name(client_file::CA_FILE)), &self.plan.ca, 0o600),
            (self.script(), &self.environment.script, 0o700),
            (crate::training::path(&self.plan), &[], 0o600),
        ];
        for (path, bytes, mode) in files {
            let Some(path) = path else { continue };
            let write = || {
                let mut file = File::options().write(true).create_new(true).mode(mode).open(&path)?;
                file.write_all(bytes)?;
                fchown(&file, self.owner().map(|owner| owner.uid), self.owner().map(|owner| owner.gid))
            };
            write().with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    pub fn working_dir<'a>(&'a self, spec: &'a StepSpec) -> &'a str {
        let of_job = self.launch.first_step.as_ref().map_or("/", |step| &step.working_dir);
        if spec.working_dir.is_empty() { of_job } else { &spec.working_dir }
    }

    fn file(&self, part: &Part, pattern: &str, rank: u32) -> anyhow::Result<Option<String>> {
        let id = self.launch.id.unwrap_or_default();
        let values = pattern::Values {
            job: id.job,
            name: &self.launch.job_name,
            user: &self.launch.user,
            node: self.node(),
            node_rank: part.open.place,
            rank,
            restarts: self.launch.restarts,
            attempt: id.attempt,
            array: self.launch.array.map(|task| (task.job_id, task.index)),
            step: part.number,
            role: self.launch.roles.get(self.launch.role as usize).map_or("", |role| &role.name),
        };
        let path = Path::new(self.working_dir(&part.spec)).join(pattern::expand(pattern, &values)?);
        Ok((!pattern.is_empty()).then(|| path.display().to_string()))
    }

    /// The output and error files that the part's tasks open.
    pub fn files(&self, part: &Part) -> anyhow::Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for &rank in part.ranks() {
            for pattern in [&part.spec.output, &part.spec.error] {
                files.extend(self.file(part, pattern, rank)?.map(PathBuf::from));
            }
        }
        Ok(files)
    }

    /// Refuses a file that would be made in the attempt's own `/dev/shm`, where nobody else can read it.
    pub fn check_output(&self, part: &Part) -> anyhow::Result<()> {
        let is_private = self.plan.sandbox.as_ref().is_some_and(|sandbox| sandbox.private_ipc);
        match self.files(part)?.iter().find(|path| is_private && path.parent() == Some(Path::new(SHM))) {
            Some(path) => Err(ipc::doomed_output(path)),
            None => Ok(()),
        }
    }

    /// Makes the folders and the user namespaces of the part's container, if it has one. Also gives its working folder
    /// on the node.
    pub fn container(&self, part: &Part) -> anyhow::Result<(Option<pb::TaskContainer>, String)> {
        let (asked, mut folder) = (part.spec.container.as_ref(), self.working_dir(&part.spec).to_owned());
        let container = crate::container::provide(&self.plan, part.number, asked, &mut folder, self.owner())?;
        if container.is_some()
            && self.user_namespaces.get().is_none()
            && let Some(made) = UserNamespaces::for_tasks_of(self.owner())?
        {
            self.user_namespaces.get_or_init(|| made);
        }
        Ok((container, folder))
    }

    /// For a process that is no task.
    pub fn binding(&self) -> Option<pb::TaskBinding> {
        self.plan.locality.as_ref().map(binding::of_job)
    }

    /// A step has the binding that it asks for, and not that of its job's own tasks.
    fn binder<'a>(&'a self, part: &'a Part) -> anyhow::Result<Binder<'a>> {
        let asked = if part.number.is_some() { part.spec.environment.as_ref() } else { Some(&self.environment) };
        Ok(Binder {
            locality: self.plan.locality.as_ref().context("the plan names no CPUs")?,
            places: part.open.own.as_ref().map_or(&[], |own| &own.cpus),
            tasks: part.ranks().len(),
            bound_cpus: part.spec.shape.as_ref().and_then(|shape| shape.bound_cpus),
            cpus: asked.map_or("", |asked| &asked.cpu_bind).parse()?,
            memory: asked.map_or("", |asked| &asked.mem_bind).parse()?,
        })
    }

    /// One for each of the part's ranks. `cgroup` is the step's own.
    pub fn setups(&self, part: &Part, cgroup: Option<&pb::Cgroups>) -> anyhow::Result<Vec<pb::TaskSetup>> {
        let (spec, variables) = (&part.spec, Variables::new(self, part));
        let (container, working_dir) = self.container(part)?;
        let cgroups = self.cgroups_to_join(cgroup);
        let binder = self.binder(part)?;
        let setup = |(local_rank, &rank): (usize, &u32)| {
            let bound = binder.bind(local_rank);
            let (refusal, bound) = (bound.as_ref().err().cloned(), bound.unwrap_or_default());
            let gpus = gpus::of_task(self, part, local_rank as u32, &bound.numa_nodes);
            let warnings = self.plan.warnings.iter().filter(|_| local_rank == 0).chain(&bound.warning);
            let warnings = warnings.map(|warning| format!("rackem: warning: {}: {warning}", self.node()));
            let bindings = binder.describe(&bound, self.node(), rank, local_rank);
            let terminal = spec.terminal && rank == 0;
            let output = self.file(part, &spec.output, rank)?.filter(|_| !terminal);
            Ok(pb::TaskSetup {
                command: spec.command.clone(),
                working_dir: working_dir.clone(),
                variables: variables.of_task(rank, local_rank as u32, &gpus),
                umask: variables.umask,
                limits: variables.limits.clone(),
                account: self.run_as.account.clone(),
                cgroups: cgroups.clone(),
                error: self.file(part, &spec.error, rank)?.filter(|path| !terminal && Some(path) != output.as_ref()),
                output,
                channel_device: self.device.clone().filter(|_| self.plan.sandbox.is_some()),
                truncates: match spec.open_mode() {
                    _ if part.number.is_none() && gang::joins_late(&self.launch) => false,
                    OpenMode::Unspecified => false,
                    OpenMode::Truncate => true,
                    OpenMode::TruncateFirst => self.launch.restarts == 0,
                },
                script: self.script().filter(|_| part.number.is_none()).map(|path| path.display().to_string()),
                terminal,
                searches_folder: spec.environment.as_ref().is_some_and(|environment| environment.slurm),
                saves_container: false,
                binding: Some(bound.to_wire()),
                notices: warnings.chain(bindings).chain(slurm::describe_gpus(self, part, rank, &gpus)).collect(),
                refusal,
                container: container.clone().map(|container| pb::TaskContainer {
                    firm_variables: variables.firm(rank, local_rank as u32, &gpus),
                    ..container
                }),
            })
        };
        part.ranks().iter().enumerate().map(setup).collect()
    }
}
