//! The job that the options of sbatch, srun or salloc ask for.

use rackem_client::api::{Container, Environment, JobKind, JobRole, JobSpec, Partition, Restart, Variable};
use rackem_client::slurm::{self, Asked};
use rackem_client::{Client, Submission};
use rackem_topology::hostlist;

use super::constraints::Constraints;
use super::jobs::partition_name;
use super::options::Options;
use super::size::{self, Counts, Size};
use super::{distribution, environment, flags, nodes, range, times, values};
use rackem_client::options::SUBMIT;
use rackem_client::options::forms::hosts;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show;

/// The variables that stand for options, after `SBATCH_` or `SALLOC_`.
pub const VARIABLES: &str = "ACCOUNT PARTITION TIMELIMIT=time SIGNAL WCKEY QOS RESERVATION CONSTRAINT NETWORK EXCLUSIVE \
    GRES GPUS GPUS_PER_NODE GPUS_PER_TASK CPUS_PER_GPU MEM_PER_NODE=mem MEM_PER_CPU MEM_PER_GPU OVERCOMMIT \
    SEGMENT_SIZE=segment SPREAD_SEGMENTS CONSOLIDATE_SEGMENTS REQ_SWITCH=switches CLUSTERS NO_KILL";
/// After `PYXIS_`.
pub const CONTAINER_VARIABLES: &str = "CONTAINER_IMAGE CONTAINER_MOUNTS CONTAINER_WORKDIR CONTAINER_NAME CONTAINER_ENV \
    CONTAINER_MOUNT_HOME CONTAINER_REMAP_ROOT CONTAINER_WRITABLE CONTAINER_READONLY CONTAINER_SAVE CONTAINER_ENTRYPOINT";

pub struct Request {
    pub client: Client,
    pub submission: Submission,
    /// One for an ordinary job.
    pub components: Vec<Component>,
}

pub struct Component {
    pub counts: Counts,
    /// Its least.
    pub size: Size,
    /// In which the names with no suffix describe this component.
    pub environment: Environment,
}

/// One component, as if it were the job.
struct Alone {
    spec: JobSpec,
    component: Component,
    /// What it asks for, without a suffix.
    variables: Vec<Variable>,
}

/// `components` has the options of each, with those of the whole job in all.
pub async fn read(components: &[Options], kind: JobKind, name: &str) -> Outcome<Request> {
    let (mut client, mut all) = (None, Vec::new());
    for (index, options) in components.iter().enumerate() {
        let blame = |mut exit: Exit| {
            if components.len() > 1 {
                exit.message.insert_str(0, &format!("component {index}: "));
            }
            exit
        };
        all.push(read_alone(options, kind, name, &mut client).await.map_err(blame)?);
    }
    let client = client.map_or_else(|| super::client(None), Ok)?;
    let mut submission = Submission::new([""; 0]);
    submission.held = components[0].has("hold");
    submission.spec = all[0].spec.clone();
    if all.len() > 1 {
        submission.spec = with_roles(all.iter().map(|one| one.spec.clone()).collect());
        let of_each = (0..).zip(&all).flat_map(|(index, one)| slurm::for_component(index, one.variables.clone()));
        let of_each = Vec::from_iter(of_each);
        all.iter_mut().for_each(|one| one.component.environment.inherited.extend(of_each.clone()));
    }
    submission.environment = all[0].component.environment.clone();
    Ok(Request { client, submission, components: all.into_iter().map(|one| one.component).collect() })
}

/// A role has whatever its job has and it leaves out, so the job keeps nothing that describes nodes.
fn with_roles(mut specs: Vec<JobSpec>) -> JobSpec {
    use std::mem::take;
    let role = |(index, spec): (usize, &mut JobSpec)| {
        let own = JobSpec {
            nodes: take(&mut spec.nodes),
            max_nodes: take(&mut spec.max_nodes),
            segment: take(&mut spec.segment),
            spread_segments: take(&mut spec.spread_segments),
            consolidate_segments: take(&mut spec.consolidate_segments),
            imex_per_segment: take(&mut spec.imex_per_segment),
            nodelist: take(&mut spec.nodelist),
            exclude: take(&mut spec.exclude),
            constraint: take(&mut spec.constraint),
            gpu_type: take(&mut spec.gpu_type),
            gpus_per_node: take(&mut spec.gpus_per_node),
            cpus_per_node: take(&mut spec.cpus_per_node),
            memory_bytes: take(&mut spec.memory_bytes),
            all_cpus: take(&mut spec.all_cpus),
            all_memory: take(&mut spec.all_memory),
            bandwidth_mbit: take(&mut spec.bandwidth_mbit),
            spares: take(&mut spec.spares),
            restart: take(&mut spec.restart),
            // Every role names one, and the job's gives its default time limit.
            partition: spec.partition.clone(),
            ..JobSpec::default()
        };
        JobRole { name: index.to_string(), spec: Some(own), ..JobRole::default() }
    };
    let roles = specs.iter_mut().enumerate().map(role).collect();
    let exclusive_topo = specs.iter().any(|spec| spec.exclusive_topo);
    JobSpec { roles, exclusive_topo, ..specs.swap_remove(0) }
}

/// It makes the client only once the options have been read, so that their mistakes need no cluster.
async fn read_alone(options: &Options, kind: JobKind, name: &str, client: &mut Option<Client>) -> Outcome<Alone> {
    super::names_the_cluster(options)?;
    let counts = Counts::read(options)?;
    let constraints = Constraints::read(options, &counts.gpu_types)?;
    let mut submission = Submission::new([""; 0]).working_dir(options.text("chdir").unwrap_or(".".into()))?;
    submission.held = options.has("hold");
    let no_kill = options.parse("no-kill", values::on_or_off)?.unwrap_or(false);
    submission.spec = JobSpec {
        kind: kind.into(),
        name: name.into(),
        constraint: constraints.features.map(|features| features.to_string()).unwrap_or_default(),
        gpu_type: constraints.gpu_type.unwrap_or_default(),
        nodelist: match counts.hosts() {
            Some(hosts) => hostlist::compress(distribution::tasks_by_node(hosts).keys()),
            None => hostlist_in(options, "nodelist nodefile")?,
        },
        ..submission.spec
    };
    submission.spec = spec(options, submission.spec)?;
    for option in SUBMIT.iter().filter(|option| flags::is_rackems_own(option.name)) {
        if let Some(given) = options.get(option.name) {
            given.parse(|text| option.check(text))?;
            submission = submission.option(option.name, &given.value)?;
        }
    }

    let client = match client {
        Some(client) => &*client,
        None => client.insert(super::client(None)?),
    };
    let partition = partition(options, &show::fresh(client.partitions().await?))?;
    submission.spec.partition.clone_from(&partition.name);
    let listed = listed_nodes(client, &submission.spec.nodelist).await?.len() as u32;
    let sizes = counts.sizes(options, listed, &partition)?;
    let size = first_that_fits(client, &submission, sizes, is_under_one_switch(options)?).await?;
    size::no_more_than(counts.nodes.as_ref().map_or(listed, |sizes| sizes.least), size.tasks);
    submission = sized(submission, &size, is_under_one_switch(options)?);
    let mut spec = submission.spec;
    let most = range::most_nodes(options, &counts, &spec, listed)?;
    let is_at_level_3 = (most.is_some() || no_kill) && super::is_at_level_3(client).await?;
    spec.max_nodes = most.filter(|_| is_at_level_3);
    if no_kill && !is_at_level_3 {
        super::warn(
            "--no-kill is ignored until the cluster reaches feature level 3: a node's fault stops the whole gang",
        );
    } else if no_kill && spec.restart() == Restart::Unspecified {
        spec.set_restart(Restart::Node);
    } else if let Some(given) = options.get("restart").filter(|_| no_kill && spec.restart() == Restart::Gang) {
        return Err(given.error("gang rules out --no-kill"));
    }

    let asked = || environment::of_job(options, &counts, &size, &partition);
    let mut environment = environment::for_another_job();
    environment::export(options, &mut environment)?;
    environment::add_launcher_defaults(&mut environment);
    environment::tell(&mut environment, asked()?);
    let of_component = Asked { submit_dir: None, submit_host: None, wckey: None, ..asked()? };
    let variables = [of_component.variables(), slurm::job_name(&spec.name)].concat();
    Ok(Alone { spec, variables, component: Component { counts, size, environment } })
}

impl Request {
    /// For `--test-only`.
    pub async fn test(&self) -> Outcome {
        let answer = show::fresh(self.client.check(&self.submission).await?);
        answer.warnings.iter().for_each(super::warn);
        let partition = partition_name(&self.submission.spec.partition);
        super::note(match answer.starts_at {
            Some(time) => {
                let (time, cpus, nodes) = (times::date(Some(time.seconds), ""), answer.cpus, answer.nodes);
                format!("Job 0 to start at {time} using {cpus} processors on nodes {nodes} in partition {partition}")
            }
            None => format!("Job 0 would be accepted in partition {partition}, but its start cannot be foreseen"),
        });
        Ok(())
    }
}

fn sized(mut submission: Submission, size: &Size, is_one_segment: bool) -> Submission {
    submission.spec = JobSpec {
        nodes: Some(size.nodes),
        segment: submission.spec.segment.or(is_one_segment.then_some(size.nodes)),
        gpus_per_node: size.gpus,
        cpus_per_node: size.cpus,
        memory_bytes: size.memory,
        all_cpus: size.all_cpus,
        all_memory: size.all_memory,
        ..submission.spec
    };
    submission
}

/// If none does, it gives the first, so that the cluster says what is wrong with that.
async fn first_that_fits(
    client: &Client,
    submission: &Submission,
    mut sizes: Vec<Size>,
    is_one_segment: bool,
) -> Outcome<Size> {
    if sizes.len() == 1 {
        return Ok(sizes.swap_remove(0));
    }
    for size in &sizes {
        let mut trial = sized(submission.clone(), size, is_one_segment);
        // The caller has yet to fill in the command.
        trial.spec.set_kind(JobKind::Allocation);
        match client.check(&trial).await {
            Ok(_) => return Ok(size.clone()),
            Err(rackem_client::Error::Refused { .. }) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(sizes.swap_remove(0))
}

/// `--switches=1`, perhaps with a time to wait, which a segment does not need.
fn is_under_one_switch(options: &Options) -> Outcome<bool> {
    let Some(given) = options.get("switches") else { return Ok(false) };
    match given.value.split('@').next() {
        Some("1") if !options.has("segment") => Ok(true),
        _ => Err(given.error(
            "only --switches=1 is kept, and only with no --segment; use --segment to say what must be close together",
        )),
    }
}

/// All that needs no word with the cluster.
fn spec(options: &Options, rest: JobSpec) -> Outcome<JobSpec> {
    let nice = options.parse("nice", |text| if text.is_empty() { Ok(100) } else { values::signed(text) })?;
    let notify = super::mail::occasions(options);
    let networks = options.get("network");
    let is_per_segment = |network: &str| network == "unique-channel-per-segment";
    if let Some(given) = networks.filter(|given| !given.value.split(',').all(is_per_segment)) {
        given.warn("only unique-channel-per-segment has an effect");
    }
    Ok(JobSpec {
        name: options.text("job-name").unwrap_or(rest.name.clone()),
        account: options.text("account").unwrap_or_default(),
        comment: options.text("comment").unwrap_or_default(),
        mail_user: super::mail::address(options, !notify.is_empty() || options.has("notify")),
        notify,
        dependency: options.text("dependency").unwrap_or_default(),
        begin: options.parse("begin", rackem_client::options::forms::moment)?,
        priority: options.parse("priority", values::signed)?.unwrap_or(0).saturating_sub(nice.unwrap_or(0)),
        time_limit: options.parse("time", values::time_limit)?.and_then(values::wire),
        warning: options.parse("signal", values::warning)?,
        segment: options.parse("segment", values::number)?,
        spread_segments: options.has("spread-segments"),
        consolidate_segments: options.has("consolidate-segments"),
        exclusive_topo: options.all("exclusive").iter().any(|given| given.value.eq_ignore_ascii_case("topo")),
        imex_per_segment: networks.is_some_and(|given| given.value.split(',').any(is_per_segment)),
        reservation: options.text("reservation").unwrap_or_default(),
        kill_on_invalid_dep: options.parse("kill-on-invalid-dep", values::yes_or_no)?.unwrap_or(false),
        exclude: hostlist_in(options, "exclude")?,
        // Its caller would not be there for a second attempt.
        no_requeue: rest.kind() != JobKind::Batch,
        ..rest
    })
}

fn partition(options: &Options, partitions: &[Partition]) -> Outcome<Partition> {
    let default = partitions.iter().find(|partition| partition.default).cloned().unwrap_or_default();
    let Some(given) = options.get("partition").filter(|given| !given.value.is_empty()) else { return Ok(default) };
    let named = |name| partitions.iter().find(|partition| partition_name(&partition.name) == name);
    let first = given.value.split(',').find_map(named).ok_or_else(|| {
        let names = Vec::from_iter(partitions.iter().map(|partition| partition_name(&partition.name)));
        given.error(format_args!("invalid partition specified; the cluster has: {}", names.join(", ")))
    })?;
    if given.value.contains(',') {
        given.warn(format_args!("a job waits in one partition, so this one is in {}", partition_name(&first.name)));
    }
    Ok(first.clone())
}

/// The value may name a file that holds the list.
pub fn hostlist_in(options: &Options, names: &str) -> Outcome<String> {
    let Some(given) = options.get(names).filter(|given| !given.value.trim().is_empty()) else {
        return Ok(String::new());
    };
    match distribution::names_a_file(given) {
        true => given.parse(|path| hosts(&distribution::list_in(path)?).map_err(|error| error.0)),
        false => given.parse(hosts),
    }
}

/// Each once. The list may name blocks and switches.
pub async fn listed_nodes(client: &Client, list: &str) -> Outcome<Vec<String>> {
    let topologies = if list.contains('{') { nodes::topologies(client).await? } else { Default::default() };
    let nodes = topologies.resolve(list).map_err(anyhow::Error::from)?;
    Ok(nodes.iter().map(ToString::to_string).collect())
}

/// [`listed_nodes`], as a plain hostlist.
pub async fn plain_hostlist(client: &Client, list: &str) -> Outcome<String> {
    listed_nodes(client, list).await.map(hostlist::compress)
}

/// `None` if none of Pyxis's flags asks for anything.
pub fn container(options: &Options) -> Outcome<Option<Container>> {
    let text = |name| options.text(name).unwrap_or_default();
    let last_list = |name| text(name).split(',').filter(|item| !item.is_empty()).map(String::from).collect();
    let is_named = options.has("container-image container-name");
    let is_on = |flag: &str, variable: &str| match (options.get(&format!("{flag} no-{flag}")), std::env::var(variable))
    {
        (Some(given), _) => Ok(given.name() == flag),
        (None, Ok(value)) if is_named && !value.is_empty() => {
            values::yes_or_no(&value).map_err(|cause| Exit::bad_input(format!("{variable}: {cause}")))
        }
        _ => Ok(false),
    };
    let save = options.parse("container-save", |text| match std::path::absolute(text) {
        Ok(path) if path.is_dir() => Err("that is a folder; name a file".into()),
        other => other.map_err(|error| error.to_string()),
    })?;
    let container = Container {
        save: save.map(|path| path.display().to_string()).unwrap_or_default(),
        image: text("container-image"),
        mounts: last_list("container-mounts"),
        workdir: text("container-workdir"),
        name: text("container-name"),
        keep_variables: options.list("container-env"),
        mount_home: is_on("container-mount-home", "ENROOT_MOUNT_HOME")?,
        remap_root: is_on("container-remap-root", "ENROOT_REMAP_ROOT")?,
        read_only: options.is_on("container-readonly", "container-writable"),
    };
    Ok(Some(container).filter(|container| *container != Container::default()))
}
