//! `srun`: a step in a job that has nodes, or else a job of one step.

use rackem_client::slurm::{self, Asked};

use std::time::Duration;

use rackem_client::Client;
use rackem_client::api::{Environment, Job, JobKind, JobState, OpenMode, StepInput, StepShape, StepSpec};
use rackem_text::{Span, pattern};
use rackem_topology::hostlist;

use super::options::{Options, Source};
use super::request::{self, Request};
use super::size::Counts;
use super::{constraints, environment, job_in, values};
use rackem_console::attend;
use rackem_console::exit::{Exit, Outcome, REFUSED};
use rackem_console::show;

/// After `SLURM_`.
const VARIABLES: &str = "KILL_BAD_EXIT=kill-on-bad-exit LABELIO=label UNBUFFEREDIO=unbuffered WAIT OVERLAP EXACT \
    MPI_TYPE=mpi CPU_BIND WORKING_DIR=chdir";
/// These are how a job hands its own options to its steps.
const HANDED_DOWN: &str = "CPUS_PER_TASK DISTRIBUTION GPU_BIND OPEN_MODE EXPORT_ENV=export OVERCOMMIT";

pub async fn run(mut options: Options) -> Outcome {
    let command = std::mem::take(&mut options.words);
    let Some(program) = command.first() else { return Err(Exit::bad_input("No command given to execute")) };
    if command.iter().any(|word| word == ":") {
        return Err(Exit::bad_input("a lone : makes a heterogeneous step, which is not supported"));
    }
    let job = target(&options).await?;
    let is_inside = job.as_ref().is_some_and(|(_, job)| job_in("SLURM_JOB_ID") == Some(job.id));
    options.add_variables("SRUN_", "CPUS_PER_TASK EXPORT_ENV=export INPUT OUTPUT ERROR SEGMENT_SIZE=segment")?;
    options.add_variables("SLURM_", VARIABLES)?;
    options.add_variables("PYXIS_", request::CONTAINER_VARIABLES)?;
    if is_inside || job_in("SLURM_JOB_ID").is_none() {
        options.add_variables("SLURM_", HANDED_DOWN)?;
        add_counts(&mut options)?;
    }
    if job.is_none() {
        options.add_variables("SLURM_", &format!("JOB_NAME NNODES=nodes {}", request::VARIABLES))?;
    }

    let name = program.rsplit('/').next().unwrap_or_default().to_owned();
    let (mut spec, mut attending, files) = step(&options, command)?;
    let masks = options.parse("cpu-bind cpu_bind", values::cpu_masks)?.flatten();
    let (client, job) = match job {
        Some((client, job)) => {
            let counts = Counts::read(&options)?;
            warn_of_other_gpu_types(&counts, &job);
            spec.shape = Some(shape_inside(&options, &counts, &client, &job).await?);
            spec.environment = Some(environment_inside(&options, &counts, is_inside)?);
            attending.time_limit =
                options.parse("time", values::time_limit)?.filter(|limit| *limit > Span::ZERO).map(Into::into);
            options.warn_of_unused(&format!("on a step; job {} has its resources already", job.id));
            (client, job)
        }
        None => {
            let Request { client, submission, counts, size } = request::read(&options, JobKind::Session, &name).await?;
            spec.shape = Some(StepShape {
                nodes: Some(size.nodes),
                tasks: size.tasks,
                gpus_per_task: counts.gpus_per_task,
                ..shape(&options, &counts)
            });
            spec.environment = Some(submission.environment.clone());
            spec.ends_job = true;
            options.warn_of_unused("outside a job");
            let job = attend::session(&client, submission, "srun").await?;
            (client, job)
        }
    };
    let variables = spec.environment.get_or_insert_default();
    variables.inherited.retain(|variable| variable.name != slurm::CPU_BIND_LIST.as_bytes());
    environment::tell(variables, Asked { cpu_masks: masks, ..Asked::default() });
    attending.files = files.map(|(output, error)| attend::Files {
        output,
        error,
        truncate: spec.open_mode() == OpenMode::Truncate
            || (spec.open_mode() == OpenMode::TruncateFirst && job.restarts == 0),
        job: job.clone(),
    });
    super::end_as(attend::run(&client, job.id, job.attempt, spec, attending).await?)
}

/// A step cannot choose its nodes' GPUs, but scripts often repeat the job's type.
fn warn_of_other_gpu_types(counts: &Counts, job: &Job) {
    let own = job.spec.as_ref().map_or("", |spec| &spec.gpu_type);
    let mut others = counts.gpu_types.clone();
    others.retain(|name| !name.eq_ignore_ascii_case(own));
    constraints::ignore_gpu_types(&others, "a step has its job's GPUs");
}

/// The job to run in, if there is one.
async fn target(options: &Options) -> Outcome<Option<(Client, Job)>> {
    let named = options.parse("jobid", str::parse::<rackem_client::JobRef>)?.or(job_in("SLURM_JOB_ID").map(Into::into));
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

/// The job's counts, where the flags leave room for them.
fn add_counts(options: &mut Options) -> Outcome {
    let is_given = |options: &Options, names| options.peek(names).is_some();
    if !is_given(options, "gres gpus gpus-per-node ntasks-per-gpu") {
        options.add_variables("SLURM_", "GPUS_PER_TASK")?;
    }
    if ["gpus", "gpus-per-task"]
        .into_iter()
        .all(|name| options.peek(name).is_some_and(|given| given.source == Source::CommandLine))
    {
        return Ok(());
    }
    if !is_given(options, "nodes nodelist nodefile exclude relative ntasks-per-node tasks-per-node ntasks-per-gpu") {
        options.add_variables("SLURM_", "NTASKS")?;
    }
    if !is_given(options, "ntasks ntasks-per-gpu") {
        options.add_variables("SLURM_", "NTASKS_PER_NODE")?;
    }
    Ok(())
}

/// The patterns of the files that this process writes.
type Patterns = (Option<String>, Option<String>);

/// All that is the same inside a job and outside.
fn step(options: &Options, command: Vec<String>) -> Outcome<(StepSpec, attend::Options, Option<Patterns>)> {
    if let Some(given) = options.get("mpi").filter(|given| given.value != "none") {
        if given.value == "list" {
            show::line("MPI plugin types are...\n\tnone")?;
            return Err(Exit::new(0, ""));
        }
        given.warn("there is no PMI server; NCCL and torch.distributed need none, but MPI_Init may");
    }
    let is_on = |text: &str| if text.is_empty() { Ok(true) } else { values::number(text).map(|number| number > 0) };
    let wait = options.parse("wait", values::number)?.filter(|seconds| *seconds > 0);
    let attending = attend::Options {
        program: "srun",
        label: options.has("label"),
        unbuffered: options.has("unbuffered"),
        quiet: options.has("quiet"),
        wait: wait.map(|seconds| Duration::from_secs(seconds.into())),
        ..Default::default()
    };
    let folder = rackem_client::Submission::new([""]).working_dir(options.text("chdir").unwrap_or(".".into()))?;
    let mut spec = StepSpec {
        command,
        working_dir: folder.spec.working_dir,
        terminal: options.has("pty"),
        input: input(options)?.into(),
        open_mode: options.parse("open-mode", values::open_mode)?.unwrap_or(OpenMode::TruncateFirst).into(),
        kill_on_bad_exit: options.parse("kill-on-bad-exit", is_on)?.unwrap_or(false),
        container: request::container(options),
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
    if !attending.label && output.iter().chain(&error).any(|name| !pattern::is_shared_by_nodes(name)) {
        (spec.output, spec.error) = (output.unwrap_or_default(), error.unwrap_or_default());
        return Ok((spec, attending, None));
    }
    let has_files = output.is_some() || error.is_some();
    let folder = std::path::PathBuf::from(spec.working_dir.replace('%', "%%"));
    let placed = |name: Option<String>| name.map(|name| folder.join(name).display().to_string());
    Ok((spec, attending, has_files.then(|| (placed(output), placed(error)))))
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

fn shape(options: &Options, counts: &Counts) -> StepShape {
    // A shell is for running other steps from.
    let overlap = options.has("overlap pty");
    StepShape {
        tasks_per_node: counts.tasks_per_node,
        cyclic: counts.is_cyclic == Some(true),
        shares_gpus: counts.shares_gpus,
        overlap,
        ..Default::default()
    }
}

async fn shape_inside(options: &Options, counts: &Counts, client: &Client, job: &Job) -> Outcome<StepShape> {
    let mut nodelist = request::plain_hostlist(client, &request::hostlist_in(options, "nodelist nodefile")?).await?;
    let mut exclude = request::plain_hostlist(client, &request::hostlist_in(options, "exclude")?).await?;
    if let Some(given) = options.get("relative") {
        let skipped = given.parse(values::number)? as usize;
        if skipped >= job.nodes.len() || !nodelist.is_empty() || !exclude.is_empty() {
            return Err(given.error(format_args!("it must be under {}, and rules out -w and -x", job.nodes.len())));
        }
        let wanted = counts.nodes.map(|(least, _)| least as usize);
        let names = Vec::from_iter(job.nodes.iter().map(|node| &node.name));
        exclude = hostlist::compress(&names[..skipped]);
        nodelist = hostlist::compress(names[skipped..].iter().take(wanted.unwrap_or(0)));
    }
    let gpus_on_one = job.nodes.first().map_or(0, |node| node.gpus.len() as u32).max(1);
    let nodes = counts.nodes.map(|(least, most)| (job.nodes.len() as u32).clamp(least, most));
    let nodes =
        nodes.or(counts.gpus.filter(|gpus| *gpus > 0 && nodelist.is_empty()).map(|gpus| gpus.div_ceil(gpus_on_one)));
    let spread_over = nodes.unwrap_or(hostlist::expand(&nodelist).map_or(0, |names| names.len() as u32));
    let spread_over = if spread_over == 0 { job.nodes.len() as u32 } else { spread_over }.max(1);
    let tasks = counts.tasks.or_else(|| counts.tasks_by_gpus(Some(spread_over)));
    let nodes = nodes.map(|nodes| super::size::no_more_than(nodes, tasks));

    // Otherwise it takes its nodes whole, and another step waits for them.
    let has_own_cpus = options.get("cpus-per-task").is_some_and(|given| given.source == Source::CommandLine);
    let is_exact = (options.has("exact exclusive") || has_own_cpus) & !options.has("whole");
    let cpus = job.nodes.iter().map(|node| node.cpus).min().unwrap_or(0);
    if let Some(given) = options.get("cpus-per-task").filter(|_| counts.cpus_per_task > Some(cpus)) {
        given.warn(format_args!("the job has only {cpus} on a node"));
    }
    // In any case it may have more tasks than CPUs, and all of the job's memory.
    options.has("overcommit");
    _ = options.peek("mem").filter(|given| given.value == "0").map(|_| options.has("mem"));
    Ok(StepShape {
        nodelist,
        exclude,
        nodes,
        tasks,
        cpus_per_task: is_exact.then(|| counts.cpus_per_task.unwrap_or(1).saturating_mul(cpu_worth(job))),
        gpus_per_node: counts.gpus_per_node.or(counts.gpus.map(|gpus| gpus.div_ceil(nodes.unwrap_or(spread_over)))),
        gpus_per_task: counts.gpus_per_task,
        ..shape(options, counts)
    })
}

/// How many of the job's CPUs stand for one that it asked for. It may have been given more, and a job of
/// 4 tasks must still run 4 steps of one task at a time, as in Slurm.
fn cpu_worth(job: &Job) -> u32 {
    let variable =
        |name: &str| std::env::var(format!("SLURM_{name}")).ok().filter(|_| job_in("SLURM_JOB_ID") == Some(job.id));
    let number = |name| variable(name)?.split(['(', ',']).next()?.parse::<u32>().ok();
    let is_counted = variable("NTASKS").is_some() && variable("JOB_EXCLUSIVE").as_deref() != Some("NODE");
    let asked = number("TASKS_PER_NODE")
        .filter(|_| is_counted)
        .map(|tasks| tasks.saturating_mul(number("CPUS_PER_TASK").unwrap_or(1)));
    asked.and_then(|asked| job.nodes.first()?.cpus.checked_div(asked)).unwrap_or(1).max(1)
}

fn environment_inside(options: &Options, counts: &Counts, is_own_job: bool) -> Outcome<Environment> {
    let mut environment = if is_own_job { environment::own() } else { environment::for_another_job() };
    environment::export(options, &mut environment)?;
    environment::tell(&mut environment, environment::of_tasks(options, counts));
    // A login node's limits are no guide for a tray.
    if is_own_job && job_in("RACKEM_JOB_ID").is_some() {
        environment.limits = environment::limits(options)?;
    }
    // Lightning is told by this name to leave Slurm alone.
    let name = options.text("job-name").or_else(|| std::env::var("SLURM_JOB_NAME").ok().filter(|_| is_own_job));
    environment.explicit.extend(name.as_deref().map(slurm::job_name).unwrap_or_default());
    Ok(environment)
}
