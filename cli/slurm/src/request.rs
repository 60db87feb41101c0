//! The job that the options of sbatch, srun or salloc ask for.

use rackem_client::api::{Container, JobKind, JobSpec, Partition};
use rackem_client::{Client, Submission};
use rackem_topology::hostlist;

use super::constraints::Constraints;
use super::jobs::partition_name;
use super::options::Options;
use super::size::{self, Counts, Size};
use super::{distribution, environment, flags, nodes, times, values};
use rackem_client::options::SUBMIT;
use rackem_client::options::forms::hosts;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show;

/// The variables that stand for options, after `SBATCH_` or `SALLOC_`.
pub const VARIABLES: &str = "ACCOUNT PARTITION TIMELIMIT=time SIGNAL WCKEY QOS RESERVATION CONSTRAINT NETWORK EXCLUSIVE \
    GRES GPUS GPUS_PER_NODE GPUS_PER_TASK CPUS_PER_GPU MEM_PER_NODE=mem MEM_PER_CPU MEM_PER_GPU OVERCOMMIT \
    SEGMENT_SIZE=segment SPREAD_SEGMENTS CONSOLIDATE_SEGMENTS REQ_SWITCH=switches CLUSTERS";
/// After `PYXIS_`.
pub const CONTAINER_VARIABLES: &str = "CONTAINER_IMAGE CONTAINER_MOUNTS CONTAINER_WORKDIR CONTAINER_NAME CONTAINER_ENV \
    CONTAINER_MOUNT_HOME CONTAINER_REMAP_ROOT CONTAINER_WRITABLE CONTAINER_READONLY CONTAINER_SAVE CONTAINER_ENTRYPOINT";

pub struct Request {
    pub client: Client,
    pub submission: Submission,
    pub counts: Counts,
    pub size: Size,
}

pub async fn read(options: &Options, kind: JobKind, name: &str) -> Outcome<Request> {
    super::names_the_cluster(options)?;
    let counts = Counts::read(options)?;
    let constraints = Constraints::read(options, &counts.gpu_types)?;
    let mut submission = Submission::new([""; 0]).working_dir(options.text("chdir").unwrap_or(".".into()))?;
    submission.held = options.has("hold");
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

    let client = super::client(None)?;
    let partition = partition(options, &show::fresh(client.partitions().await?))?;
    submission.spec.partition.clone_from(&partition.name);
    let listed = listed_nodes(&client, &submission.spec.nodelist).await?.len() as u32;
    let sizes = counts.sizes(options, listed, &partition)?;
    let size = first_that_fits(&client, &submission, sizes, is_under_one_switch(options)?).await?;
    size::no_more_than(counts.nodes.map_or(listed, |(least, _)| least), size.tasks);
    submission = sized(submission, &size, is_under_one_switch(options)?);
    submission.environment = environment::for_another_job();
    environment::export(options, &mut submission.environment)?;
    environment::add_launcher_defaults(&mut submission.environment);
    environment::tell(&mut submission.environment, environment::of_job(options, &counts, &size, &partition)?);

    Ok(Request { client, submission, counts, size })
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
    let networks = options.get("network");
    let is_per_segment = |network: &str| network == "unique-channel-per-segment";
    if let Some(given) = networks.filter(|given| !given.value.split(',').all(is_per_segment)) {
        given.warn("only unique-channel-per-segment has an effect");
    }
    Ok(JobSpec {
        name: options.text("job-name").unwrap_or(rest.name.clone()),
        account: options.text("account").unwrap_or_default(),
        comment: options.text("comment").unwrap_or_default(),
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
