//! `srun`: a step in a job that has nodes, or else a job of one step.

mod groups;
mod inside;

use std::collections::BTreeSet;
use std::time::Duration;

use rackem_client::Client;
use rackem_client::api::{Environment, Job, JobKind, JobState, OpenMode, StepInput, StepShape, StepSpec};
use rackem_client::slurm::{self, Asked, Distribution};
use rackem_text::{Span, pattern};
use rackem_topology::hostlist;

use super::binding::{GpuBinding, TaskBinding};
use super::options::Options;
use super::request::{self, Component, Request};
use super::selection::Reference;
use super::size::Counts;
use super::{components, environment, job_in, values};
use rackem_console::attend;
use rackem_console::exit::{Exit, Outcome, REFUSED};
use rackem_console::show;

/// After `SLURM_`.
const VARIABLES: &str = "KILL_BAD_EXIT=kill-on-bad-exit LABELIO=label UNBUFFEREDIO=unbuffered WAIT OVERLAP EXACT \
    MPI_TYPE=mpi CPU_BIND NO_KILL WORKING_DIR=chdir EXTERNAL_LAUNCHER";
/// As `--mpi=list` prints them. All but `none` give the same servers.
const MPI_TYPES: [&str; 6] = ["none", "pmi2", "pmix", "pmix_v3", "pmix_v4", "pmix_v5"];

pub async fn run(first: Options) -> Outcome {
    if first.peek("mpi").is_some_and(|given| given.value == "list") {
        let (types, versions) = MPI_TYPES.split_at(3);
        let (types, versions) = (types.join("\n\t"), versions.join(","));
        return Ok(show::line(format_args!(
            "MPI plugin types are...\n\t{types}\nspecific pmix plugin versions available: {versions}"
        ))?);
    }
    let mut components = components::split("srun", first)?;
    components::settle_step(&mut components)?;
    if components[0].has("test-only") {
        components.iter_mut().try_for_each(|one| one.add_variables("SLURM_", request::VARIABLES))?;
        return request::read(&components, JobKind::Session, "srun").await?.test().await;
    }
    if components.iter().any(|one| one.words.is_empty()) {
        return Err(Exit::bad_input("No command given to execute"));
    }
    let Launch { client, job, attending, parts } = match target(&components[0]).await? {
        Some((client, job)) => in_job(components, client, job).await?,
        None => in_new_job(components).await?,
    };
    let (mut specs, mut files) = (Vec::new(), Vec::new());
    for (component, Part { spec, patterns, group, .. }) in (0..).zip(parts) {
        let truncate = spec.open_mode() == OpenMode::Truncate
            || (spec.open_mode() == OpenMode::TruncateFirst && job.restarts == 0 && job.parts.is_empty());
        files.extend(patterns.map(|(output, error)| attend::Files {
            component,
            role: groups::name(&job, group),
            output,
            error,
            truncate,
            job: job.clone(),
        }));
        specs.push(spec);
    }
    if let [StepSpec { shape: Some(shape), .. }] = &mut specs[..]
        && (shape.plane.is_some() || shape.arbitrary)
        && !super::is_at_level_3(&client).await?
    {
        super::warn("a plane or arbitrary distribution is taken as block until the cluster reaches feature level 3");
        deal_in_blocks(shape)?;
    }
    let (later_components, no_kill) = (specs.split_off(1), specs[0].no_kill);
    let no_kill = no_kill || later_components.iter().any(|later| later.no_kill);
    let spec = StepSpec { later_components, no_kill, ..specs.remove(0) };
    super::end_as(attend::run(&client, job.id, job.attempt, spec, attend::Options { files, ..attending }).await?)
}

/// A step that is ready to be asked for.
struct Launch {
    client: Client,
    job: Job,
    attending: attend::Options,
    parts: Vec<Part>,
}

/// One component of the step, or all of an ordinary one.
struct Part {
    /// The job's component on which it runs.
    group: usize,
    spec: StepSpec,
    patterns: Option<Patterns>,
    binding: TaskBinding,
    no_mpi: bool,
}

fn add_variables(options: &mut Options, inherits: bool) -> Outcome {
    options.add_variables("SRUN_", "CPUS_PER_TASK EXPORT_ENV=export INPUT OUTPUT ERROR SEGMENT_SIZE=segment")?;
    options.add_variables("SLURM_", VARIABLES)?;
    options.add_component_variables("MEM_BIND")?;
    options.add_variables("PYXIS_", request::CONTAINER_VARIABLES)?;
    if inherits { inside::inherit(options) } else { Ok(()) }
}

async fn in_job(components: Vec<Options>, client: Client, job: Job) -> Outcome<Launch> {
    let is_inside = job_in("SLURM_JOB_ID") == Some(job.id);
    let mut assigned = groups::assign(components, &job)?;
    let is_heterogeneous = assigned.len() > 1;
    for (_, options) in &mut assigned {
        add_variables(options, is_inside || job_in("SLURM_JOB_ID").is_none())?;
    }
    let (first, role) = (&assigned[0].1, groups::role(&job, assigned[0].0));
    let time_limit = first.parse("time", values::time_limit)?.filter(|limit| *limit > Span::ZERO).map(Into::into);
    let attending = attend::Options { time_limit, role, ..attending(first)? };
    let mut parts = Vec::new();
    for (group, options) in &assigned {
        let (mut part, counts) = (Part::read(options, *group, is_heterogeneous)?, Counts::read(options)?);
        let own = slurm::component(&job, *group);
        let mut shape = inside::shape(options, &counts, &client, &own).await?;
        bind_gpus(&mut shape, &counts, &own)?;
        groups::confine(&mut shape, &job, *group)?;
        part.complete(options, &counts, shape, inside::environment(options, &counts, is_inside)?);
        inside::warn_of_job_flags(options, &own);
        parts.push(part);
    }
    Ok(Launch { client, job, attending, parts })
}

async fn in_new_job(mut components: Vec<Options>) -> Outcome<Launch> {
    for options in &mut components {
        if let Some(given) = options.get("het-group") {
            return Err(given.error("it chooses among the components of a job, and this srun is in none"));
        }
        add_variables(options, job_in("SLURM_JOB_ID").is_none())?;
        options.add_variables("SLURM_", &format!("JOB_NAME NNODES=nodes {}", request::VARIABLES))?;
    }
    let attending = attending(&components[0])?;
    let read = components.iter().enumerate().map(|(group, options)| Part::read(options, group, components.len() > 1));
    let mut parts = read.collect::<Outcome<Vec<_>>>()?;
    let name = components[0].words[0].rsplit('/').next().unwrap_or_default();
    let Request { client, submission, components: asked } = request::read(&components, JobKind::Session, name).await?;
    let mut shapes = Vec::new();
    for (options, Component { counts, size, .. }) in components.iter().zip(&asked) {
        shapes.push(StepShape { gpus_per_task: counts.gpus_per_task, ..shape(options, counts) });
        options.warn_of_unused("outside a job");
        // So that a binding that cannot be is refused before any wait.
        if let Some((binding, gpus)) = counts.gpu_binding.as_ref().zip(size.gpus) {
            binding.masks(gpus)?;
        }
    }
    let job = attend::session(&client, submission, "srun").await?;
    for (group, (mut shape, Component { counts, size, environment })) in shapes.into_iter().zip(asked).enumerate() {
        let own = slurm::component(&job, group);
        let nodes = own.nodes.len() as u32;
        // Only a job with as many tasks on each node gets more nodes than its least.
        let at_size = |tasks: u32| if nodes > size.nodes { (tasks / size.nodes).saturating_mul(nodes) } else { tasks };
        (shape.nodes, shape.tasks) = (Some(nodes), size.tasks.map(at_size));
        if let Err(exit) = bind_gpus(&mut shape, &counts, &own).and_then(|()| groups::confine(&mut shape, &job, group))
        {
            client.cancel(job.id).await?;
            return Err(exit);
        }
        parts[group].complete(&components[group], &counts, shape, environment);
    }
    parts[0].spec.ends_job = true;
    Ok(Launch { client, job, attending, parts })
}

impl Part {
    /// All that is the same inside a job and outside.
    fn read(options: &Options, group: usize, is_heterogeneous: bool) -> Outcome<Part> {
        let (spec, patterns) = step(options, is_heterogeneous)?;
        Ok(Part { group, spec, patterns, binding: TaskBinding::read(options)?, no_mpi: !has_mpi(options)? })
    }

    fn complete(&mut self, options: &Options, counts: &Counts, mut shape: StepShape, mut variables: Environment) {
        variables.no_mpi = self.no_mpi;
        variables.inherited.retain(|variable| variable.name != slurm::CPU_BIND_LIST.as_bytes());
        let bound = self.binding.clone().apply(&mut shape, &mut variables, counts.cpus_per_task);
        let asked = Asked { mpi: options.text("mpi"), umask: variables.umask, ..bound };
        environment::tell(&mut variables, asked);
        (self.spec.shape, self.spec.environment) = (Some(shape), Some(variables));
    }
}

/// An external launcher's daemons serve their own ranks.
fn has_mpi(options: &Options) -> Outcome<bool> {
    let has_server = |text: &str| match text.to_lowercase().as_str() {
        "none" => Ok(false),
        name if MPI_TYPES.contains(&name) => Ok(true),
        _ => Err(format!("write list, or one of {}", MPI_TYPES.join(", "))),
    };
    let is_asked_for = options.parse("mpi", has_server)?.unwrap_or(true);
    Ok(!options.has("external-launcher") && is_asked_for)
}

fn bind_gpus(shape: &mut StepShape, counts: &Counts, job: &Job) -> Outcome {
    let Some(binding) = counts.gpu_binding.clone().or(counts.tasks_per_gpu.map(GpuBinding::Single)) else {
        return Ok(());
    };
    if shape.gpus_per_task.is_some_and(|each| binding == GpuBinding::PerTask(each)) {
        return Ok(());
    }
    let by_tasks = shape.gpus_per_task.map(|each| each.saturating_mul(inside::tasks_on_each(shape, counts, job)));
    shape.gpu_masks = binding.masks(by_tasks.or(shape.gpus_per_node).unwrap_or(inside::gpus_on_each(job)))?;
    (shape.shares_gpus, shape.closest_gpus) = (true, binding == GpuBinding::Closest);
    Ok(())
}

/// The job to run in, if there is one.
async fn target(options: &Options) -> Outcome<Option<(Client, Job)>> {
    let given = options.parse("jobid", Reference::parse)?;
    let named = given.map(|given| given.job).or(job_in("SLURM_JOB_ID").map(Into::into));
    let Some(reference) = named.or(job_in("RACKEM_JOB_ID").map(Into::into)) else { return Ok(None) };
    let mut client = super::client(Some(reference.id))?;
    let id = client.job_id(reference).await?;
    if id != reference.id {
        client = super::client(Some(id))?;
    }
    let mut job = show::fresh(client.job(id).await?);
    // A batch script that unsets SLURM_JOB_ID wants a job of its own.
    if named.is_none() && job.spec.as_ref().is_some_and(|spec| spec.kind() != JobKind::Unspecified) {
        return Ok(None);
    }
    if job.state() == JobState::Preparing {
        job = client.wait_for(id, |job| job.state() != JobState::Preparing).await?;
    }
    if !matches!(job.state(), JobState::Running | JobState::Stopping) {
        let hint = if options.has("jobid") { "" } else { "; unset SLURM_JOB_ID to start another" };
        return Err(Exit::new(
            REFUSED,
            format!("job {id} is {}, so no step can run in it{hint}", show::job::state(&job)),
        ));
    }
    Ok(Some((client, job)))
}

/// The patterns of the files that this process writes.
type Patterns = (Option<String>, Option<String>);

fn attending(options: &Options) -> Outcome<attend::Options> {
    let wait = options.parse("wait", values::number)?.filter(|seconds| *seconds > 0);
    Ok(attend::Options {
        program: "srun",
        label: options.has("label"),
        unbuffered: options.has("unbuffered"),
        quiet: options.has("quiet"),
        wait: wait.map(|seconds| Duration::from_secs(seconds.into())),
        ..Default::default()
    })
}

fn step(options: &Options, is_heterogeneous: bool) -> Outcome<(StepSpec, Option<Patterns>)> {
    let is_on = |text: &str| if text.is_empty() { Ok(true) } else { values::number(text).map(|number| number > 0) };
    // As in Slurm, a heterogeneous step appends.
    let usual_mode = if is_heterogeneous { OpenMode::Unspecified } else { OpenMode::TruncateFirst };
    let folder = rackem_client::Submission::new([""]).working_dir(options.text("chdir").unwrap_or(".".into()))?;
    let mut spec = StepSpec {
        command: options.words.clone(),
        no_kill: options.parse("no-kill", values::on_or_off)?.unwrap_or(false),
        working_dir: folder.spec.working_dir,
        terminal: options.has("pty"),
        input: input(options)?.into(),
        open_mode: options.parse("open-mode", values::open_mode)?.unwrap_or(usual_mode).into(),
        kill_on_bad_exit: options.parse("kill-on-bad-exit", is_on)?.unwrap_or(false),
        container: request::container(options)?,
        name: options.text("job-name").unwrap_or_default(),
        ..StepSpec::default()
    };
    let file = |name| {
        options
            .parse(name, values::pattern)
            .map(|pattern| pattern.filter(|name| !["all", "-"].contains(&name.as_str())))
    };
    let (output, error) = (file("output")?, file("error")?);
    let error = error.filter(|error| Some(error) != output.as_ref());
    if spec.terminal && (output.is_some() || error.is_some()) {
        return Err(Exit::bad_input("--pty writes to the terminal, so it rules out --output and --error"));
    }
    // A file that tasks on several nodes share has one writer, or their lines would overwrite each other over NFS.
    if !options.has("label") && output.iter().chain(&error).any(|name| !pattern::is_shared_by_nodes(name)) {
        (spec.output, spec.error) = (output.unwrap_or_default(), error.unwrap_or_default());
        return Ok((spec, None));
    }
    let has_files = output.is_some() || error.is_some();
    let folder = std::path::PathBuf::from(spec.working_dir.replace('%', "%%"));
    let placed = |name: Option<String>| name.map(|name| folder.join(name).display().to_string());
    Ok((spec, has_files.then(|| (placed(output), placed(error)))))
}

fn input(options: &Options) -> Outcome<StepInput> {
    let usual = if options.has("pty") { StepInput::First } else { StepInput::All };
    let chosen = options.parse("input", |text| match text {
        "all" => Ok(usual),
        "none" | "/dev/null" => Ok(StepInput::Unspecified),
        "0" => Ok(StepInput::First),
        _ if text.contains('%') || text.parse::<u32>().is_ok() => {
            Err("write all, none, 0, or the name of one file".into())
        }
        path => {
            let file = std::fs::File::open(path).and_then(|file| Ok(rustix::stdio::dup2_stdin(file)?));
            file.map(|()| usual).map_err(|error| format!("{path}: {error}"))
        }
    });
    Ok(chosen?.unwrap_or(usual))
}

/// How its ranks are dealt, and whether it waits for other steps.
fn shape(options: &Options, counts: &Counts) -> StepShape {
    let plane = if let Some(Distribution::Plane(size)) = counts.distribution { Some(size) } else { None };
    StepShape {
        tasks_per_node: counts.tasks_per_node,
        cyclic: plane.is_some() || counts.distribution == Some(Distribution::Cyclic),
        plane,
        arbitrary: counts.hosts().is_some(),
        nodelist: counts.hosts().map(hostlist::compress).unwrap_or_default(),
        // A shell is for running other steps from.
        overlap: options.has("overlap pty external-launcher"),
        ..Default::default()
    }
}

/// The same tasks on the same nodes, with a block distribution.
fn deal_in_blocks(shape: &mut StepShape) -> Outcome {
    if shape.arbitrary {
        let hosts = hostlist::expand(&shape.nodelist).map_err(Exit::bad_input)?;
        shape.tasks.get_or_insert(hosts.len() as u32);
        shape.nodelist = hostlist::compress(BTreeSet::from_iter(hosts));
    }
    (shape.cyclic, shape.plane, shape.arbitrary) = (false, None, false);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plane_or_a_list_becomes_blocks_of_the_same_tasks_on_the_same_nodes() {
        let in_blocks = |flags: &str| {
            let options = crate::options::of(&format!("srun {flags}")).unwrap();
            let mut shape = shape(&options, &Counts::read(&options).unwrap());
            deal_in_blocks(&mut shape).unwrap();
            shape
        };
        assert_eq!(in_blocks("-m plane=2"), StepShape::default());
        let listed = StepShape { nodelist: "a,b".into(), tasks: Some(3), ..StepShape::default() };
        assert_eq!(in_blocks("-m arbitrary -w b,a,b"), listed);
    }
}
