//! `exec` and `signal`: reaching into a running job.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use clap::{Args, value_parser};
use rackem_client::api::{
    Container, Environment, Job, JobRole, JobSpec, JobState, SignalJobRequest, SignalTarget, StepInput, StepShape,
    StepSpec, Variable,
};
use rackem_client::{Client, Config, JobRef};

use super::options::{OfContainer, Options};
use crate::Changing;
use crate::Reach;
use rackem_client::options::{self, forms};
use rackem_console::attend;
use rackem_console::exit::{Exit, Outcome, REFUSED, UNKNOWN};
use rackem_console::show::{self, roles};
use rackem_topology::hostlist;

#[derive(Args)]
pub struct Exec {
    /// A job, or a task of an array, such as 12_3
    id: JobRef,
    /// Run on this role's nodes, with its environment [default: the role that has --node, else the first]
    #[arg(long, value_name = "NAME")]
    role: Option<String>,
    /// Run on these of the job's nodes [default: its first]
    #[arg(long, value_name = "HOSTLIST", value_parser = forms::hosts)]
    node: Option<String>,
    /// Run on all of its nodes; if its roles have commands, on all of --role's, or else of the first role's
    #[arg(long, conflicts_with = "node")]
    all: bool,
    /// How many times the command runs on each of them
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    tasks_per_node: u32,
    /// Give the command a terminal; with several tasks, only rank 0
    #[arg(long)]
    pty: bool,
    /// Start each line with its task's rank
    #[arg(short, long, conflicts_with = "pty")]
    label: bool,
    /// The first task to fail stops the rest
    #[arg(short = 'K', long)]
    kill_on_bad_exit: bool,
    /// Leave standard input alone; otherwise every task gets it
    #[arg(short = 'n', long, conflicts_with = "pty")]
    no_input: bool,
    /// Give the tasks no PMIx or PMI server
    #[arg(long)]
    no_mpi: bool,
    /// Bind each task to a part of the step's CPUs, as in Slurm: threads, cores, sockets, ldoms, map_cpu:LIST and the like
    #[arg(long, value_name = "TYPE")]
    cpu_bind: Option<String>,
    /// Bind each task's memory to NUMA nodes, as in Slurm: local, rank, map_mem:LIST or mask_mem:LIST
    #[arg(long, value_name = "TYPE")]
    mem_bind: Option<String>,
    /// An absolute path, inside any container [default: the job's folder]
    #[arg(long, value_name = "DIR")]
    chdir: Option<String>,
    /// Append output to this file on the nodes, with `submit`'s letters and %s for the step
    #[arg(long, value_name = "PATTERN", value_parser = forms::pattern, conflicts_with_all = ["pty", "label"])]
    output: Option<String>,
    /// Set a variable, on top of the job's own environment
    #[arg(long, value_name = "K=V", value_parser = forms::variable)]
    env: Vec<Variable>,
    #[command(flatten)]
    reach: Reach,
    /// The program and its arguments; they never pass through a shell
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
    #[command(flatten)]
    container: Options<OfContainer>,
}

/// Inside the job itself, the attempt's own.
fn client_for(
    job: JobRef,
    usual: impl FnOnce() -> Result<Client, rackem_client::Error>,
) -> Result<Client, rackem_client::Error> {
    if job.index.is_none() && Config::of_job(job.id).is_some() { Client::for_job(job.id) } else { usual() }
}

fn variable(name: impl Into<OsString>, value: impl Into<OsString>) -> Variable {
    Variable { name: name.into().into_vec(), value: value.into().into_vec() }
}

impl Exec {
    /// `None` if the step may have any of the job's nodes.
    fn choose_role<'a>(&self, job: &Job, spec: &'a JobSpec) -> Outcome<Option<&'a JobRole>> {
        if let Some(name) = &self.role {
            return roles::find(spec, name).map(Some);
        }
        if !roles::have_ranks(spec) {
            return Ok(None);
        }
        let named = self.node.as_ref().and_then(|list| hostlist::nodes(list).ok()).unwrap_or_default();
        let has_all = |role: &&JobRole| {
            named.iter().all(|name| job.nodes.iter().any(|node| node.role == role.name && node.name == name.as_str()))
        };
        Ok(spec.roles.iter().find(has_all).or(spec.roles.first()))
    }

    pub async fn run(self) -> Outcome {
        let client = client_for(self.id, || self.reach.client())?;
        let id = client.job_id(self.id).await?;
        let job = client.wait_for(id, |job| job.state() != JobState::Preparing).await?;
        let of_whole = job.spec.clone().unwrap_or_default();
        let role = self.choose_role(&job, &of_whole)?;
        let nodes = job.nodes.iter().filter(|node| !node.lost && role.is_none_or(|role| role.name == node.role));
        let own = Vec::from_iter(nodes.map(|node| &node.name));
        // In a batch job or an allocation, a role is only some of the nodes.
        let (role, part) = if roles::have_ranks(&of_whole) { (role, None) } else { (None, role) };
        if let Some(part) = part.filter(|_| own.is_empty() && self.node.is_none()) {
            return Err(Exit::new(REFUSED, format!("the role {} of job {id} has no node now", part.name)));
        }
        // Otherwise the first node chooses them, since it knows which are lost or have left by then.
        let skips_lost = self.all && part.is_none();
        let nodelist = match self.all {
            _ if skips_lost => String::new(),
            true => hostlist::compress(own),
            false => hostlist::compress(own.first()),
        };
        let terminal = std::env::var_os("TERM").filter(|_| self.pty).map(|name| variable("TERM", name));
        let explicit = terminal.into_iter().chain(self.env);
        // With no image and no name, it is the job's own.
        let of_job = role
            .and_then(|role| role.spec.as_ref())
            .unwrap_or(&of_whole)
            .container
            .as_ref()
            .map(|_| Container::default());
        let mut asked = Container::default();
        options::apply(options::CONTAINER, &self.container.given, &mut asked)?;
        let (mut container, mut chdir) =
            (Some(asked).filter(|asked| *asked != Container::default()).or(of_job), self.chdir);
        if let Some(container) = container.as_mut().filter(|container| container.workdir.is_empty()) {
            container.workdir = chdir.take().unwrap_or_default();
        }
        let spec = StepSpec {
            command: self.command,
            working_dir: chdir.unwrap_or_default(),
            environment: Some(Environment {
                explicit: explicit.collect(),
                no_mpi: self.no_mpi,
                cpu_bind: self.cpu_bind.clone().unwrap_or_default(),
                mem_bind: self.mem_bind.clone().unwrap_or_default(),
                ..Default::default()
            }),
            job_environment: true,
            shape: Some(StepShape {
                nodelist: self.node.unwrap_or(nodelist),
                skips_lost,
                tasks_per_node: Some(self.tasks_per_node),
                overlap: true,
                ..Default::default()
            }),
            output: self.output.unwrap_or_default(),
            input: if self.no_input { StepInput::Unspecified } else { StepInput::All }.into(),
            terminal: self.pty,
            kill_on_bad_exit: self.kill_on_bad_exit,
            container,
            ..Default::default()
        };
        let role = role.map(|role| role.name.clone()).unwrap_or_default();
        let options = attend::Options { program: "rackem", role, label: self.label, ..Default::default() };
        attend::run(&client, id, job.attempt, spec, options).await?.into_outcome()
    }
}

#[derive(Args)]
pub struct Signal {
    /// A job, or a task of an array, such as 12_3
    id: JobRef,
    /// A name such as USR1, or a number
    #[arg(value_name = "SIG", value_parser = rackem_text::signal::parse)]
    signal: u32,
    /// Only this role's tasks and steps
    #[arg(long, value_name = "NAME", conflicts_with_all = ["batch", "full"])]
    role: Option<String>,
    /// Only this step's tasks
    #[arg(long, value_name = "N")]
    step: Option<u32>,
    /// Only the batch script, which otherwise gets none
    #[arg(long, conflicts_with = "step")]
    batch: bool,
    /// The batch script too
    #[arg(long, conflicts_with_all = ["step", "batch"])]
    full: bool,
    #[command(flatten)]
    changing: Changing,
}

impl Signal {
    pub async fn run(self) -> Outcome {
        let client = self.changing.client()?;
        let target = match (self.batch, self.full) {
            (true, _) => SignalTarget::Script,
            (_, true) => SignalTarget::All,
            _ => SignalTarget::Unspecified,
        };
        let job_id = client.job_id(self.id).await?;
        // A controller that knows no roles would signal every task.
        if let Some(name) = &self.role {
            roles::find(&client.job(job_id).await?.value.spec.unwrap_or_default(), name)?;
        }
        let request = SignalJobRequest {
            role: self.role.unwrap_or_default(),
            job_id,
            signal: self.signal,
            target: target.into(),
            step: self.step,
            ..Default::default()
        };
        let answer = client.signal_job(request).await?;
        let sent = format!("sent to {}", rackem_text::count(answer.tasks, "task"));
        match (answer.tasks, answer.unreached.as_str()) {
            (0, "") => Err(Exit::new(
                REFUSED,
                format!("job {} has no such task running; a batch script needs --batch", self.id),
            )),
            (_, "") => {
                show::note(format_args!("rackem: {sent}"));
                Ok(())
            }
            (_, nodes) => Err(Exit::new(UNKNOWN, format!("{sent}, and there was no answer from {nodes}"))),
        }
    }
}
