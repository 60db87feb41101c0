//! The job that the options of sbatch, srun or salloc ask for.

use rackem_client::api::{Container, JobKind, JobSpec, Partition};
use rackem_client::{Client, Submission, slurm};
use rackem_topology::hostlist;

use super::options::Options;
use super::size::{Counts, Size};
use super::{constraints, environment, flags, nodes, values};
use rackem_client::options::SUBMIT;
use rackem_client::options::forms::hosts;
use rackem_console::exit::Outcome;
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
    let counts = Counts::read(options)?;
    let mut submission = Submission::new([""; 0]).working_dir(options.text("chdir").unwrap_or(".".into()))?;
    submission.held = options.has("hold");
    submission.spec = spec(options, JobSpec { kind: kind.into(), name: name.into(), ..submission.spec })?;
    for option in SUBMIT.iter().filter(|option| flags::is_rackems_own(option.name)) {
        if let Some(given) = options.get(option.name) {
            given.parse(|text| option.check(text))?;
            submission = submission.option(option.name, &given.value)?;
        }
    }

    let client = super::client(None)?;
    let listing = show::fresh(client.partition_listing().await?);
    let partition = partition(options, &listing.partitions)?;
    let listed = listed_nodes(&client, &submission.spec.nodelist).await?.len() as u32;
    let size = counts.size(options, listed, &partition.largest.unwrap_or_default())?;
    submission.spec = JobSpec {
        partition: partition.name,
        constraint: constraints::constraint(options, listing.has_features)?,
        gpu_type: constraints::gpu_type(&counts.gpu_types, listing.has_gpu_types)?,
        nodes: Some(size.nodes),
        gpus_per_node: size.gpus,
        cpus_per_node: size.cpus,
        memory_bytes: size.memory,
        ..submission.spec
    };
    submission.environment = environment::for_another_job();
    environment::export(options, &mut submission.environment)?;
    environment::tell(&mut submission.environment, environment::of_job(options, &counts, &size)?);

    Ok(Request { client, submission, counts, size })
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
        nodelist: hostlist_in(options, "nodelist nodefile")?,
        exclude: hostlist_in(options, "exclude")?,
        // Its caller would not be there for a second attempt.
        no_requeue: rest.kind() != JobKind::Batch,
        ..rest
    })
}

fn partition(options: &Options, partitions: &[Partition]) -> Outcome<Partition> {
    let default = partitions.iter().find(|partition| partition.default).cloned().unwrap_or_default();
    let Some(given) = options.get("partition").filter(|given| !given.value.is_empty()) else { return Ok(default) };
    if default.name.is_empty() {
        if given.value != slurm::PARTITION {
            given.warn("the cluster has no partitions, so any node will do");
        }
        return Ok(default);
    }
    let named = |name| partitions.iter().find(|partition| partition.name == name);
    let first = given.value.split(',').find_map(named).ok_or_else(|| {
        let names = Vec::from_iter(partitions.iter().map(|partition| partition.name.as_str()));
        given.error(format_args!("invalid partition specified; there are {}", names.join(", ")))
    })?;
    if given.value.contains(',') {
        given.warn(format_args!("a job waits in one partition, so this one is in {}", first.name));
    }
    Ok(first.clone())
}

/// As in Slurm, a value with a `/` in it names a file that holds the list.
pub fn hostlist_in(options: &Options, names: &str) -> Outcome<String> {
    let Some(given) = options.get(names).filter(|given| !given.value.trim().is_empty()) else {
        return Ok(String::new());
    };
    if given.name() != "nodefile" && !given.value.contains('/') {
        return given.parse(hosts);
    }
    given.parse(|path| {
        let bytes = rackem_disk::read_limited(path.as_ref(), 1 << 20).map_err(|error| format!("{error:#}"))?;
        let text = rackem_text::decode(&bytes).map_err(|error| error.0)?;
        hosts(&Vec::from_iter(text.lines().filter_map(|line| line.split('#').next())).join(","))
            .map_err(|error| error.0)
    })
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
pub fn container(options: &Options) -> Option<Container> {
    let text = |name| options.text(name).unwrap_or_default();
    let last_list = |name| text(name).split(',').filter(|item| !item.is_empty()).map(String::from).collect();
    let container = Container {
        image: text("container-image"),
        mounts: last_list("container-mounts"),
        workdir: text("container-workdir"),
        name: text("container-name"),
        keep_variables: options.list("container-env"),
        mount_home: options.is_on("container-mount-home", "no-container-mount-home"),
        remap_root: options.is_on("container-remap-root", "no-container-remap-root"),
        read_only: options.is_on("container-readonly", "container-writable"),
    };
    Some(container).filter(|container| *container != Container::default())
}
