//! `scontrol show`.

use std::collections::BTreeSet;
use std::io::Write;

use rackem_client::api::{JobKind, Node, NodeState, Resources};
use rackem_text::printable;
use rackem_topology::{Layout, NodeName, Topologies, hostlist};

use super::choose;
use crate::jobs::{Entry, Folder, or_null};
use crate::nodes::{self, Site, total, used};
use crate::options::Options;
use crate::selection;
use crate::selection::Selection;
use crate::times::{clock, date};
use crate::{FOLLOWS, client, request, squeue};
use rackem_console::exit::{Exit, Outcome};

/// Lines, of which the first names it.
type Record = Vec<String>;

pub async fn run(options: &Options, words: &[String]) -> Outcome {
    // `job=7` is `job 7`.
    let first = words.first().map(|word| word.splitn(2, '=').map(String::from));
    let words = Vec::from_iter(first.into_iter().flatten().chain(words.iter().skip(1).cloned()));
    let kinds = "jobs jobid nodes nodename partitions partitionname hostnames hostlist hostlistsorted topology config";
    let (kind, words) = (choose(words.first(), kinds)?, &words[1..]);
    let name = Some(words.join(",")).filter(|_| !words.is_empty());
    let records = match kind {
        "jobs" | "jobid" => return jobs(options, name).await,
        "nodes" | "nodename" => node_records(name).await?,
        "partitions" | "partitionname" => partition_records(name).await?,
        "topology" => return print(topology(words).await?),
        "config" => return print(config()),
        _ => return print(hosts(kind, name)?),
    };
    match records.is_empty() {
        true => print(vec![format!("No {kind} in the system")]),
        false => print_records(options, records),
    }
}

fn print_records(options: &Options, records: Vec<Record>) -> Outcome {
    let lines = |record: Record| match options.has("oneliner") {
        true => vec![record.join(" ")],
        false => (record.into_iter().enumerate())
            .map(|(place, line)| if place == 0 { line } else { format!("   {line}") })
            .chain([String::new()])
            .collect(),
    };
    print(records.into_iter().flat_map(lines).collect())
}

fn print(lines: Vec<String>) -> Outcome {
    Ok(std::io::stdout().write_all(String::from_iter(lines.iter().map(|line| printable(line) + "\n")).as_bytes())?)
}

fn hosts(kind: &str, list: Option<String>) -> Outcome<Vec<String>> {
    let own = || ["SLURM_JOB_NODELIST", "SLURM_NODELIST"].into_iter().find_map(|name| std::env::var(name).ok());
    let mut list = list.or_else(own).ok_or_else(|| Exit::bad_input("host list is empty"))?;
    if list.starts_with('/') {
        list = rackem_text::decode_lossy(&rackem_disk::read_limited(list.as_ref(), rackem_topology::files::MAX_BYTES)?);
    }
    let mut names = hostlist::expand(&list).map_err(Exit::bad_input)?;
    if kind == "hostlistsorted" {
        names.sort_by_cached_key(|name| {
            let (prefix, digits) = name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
            (prefix.parse::<NodeName>().ok(), prefix.to_owned(), digits.len(), digits.to_owned())
        });
    }
    Ok(if kind == "hostnames" { names } else { vec![hostlist::compress(names)] })
}

fn config() -> Vec<String> {
    let facts = [
        ("ClusterName", rackem_client::slurm::CLUSTER_NAME.to_owned()),
        ("MaxArraySize", rackem_text::array::MAX_TASKS.to_string()),
        ("SLURM_VERSION", FOLLOWS.to_owned()),
    ];
    facts.map(|(key, value)| format!("{key:<23} = {value}")).into()
}

async fn jobs(options: &Options, ids: Option<String>) -> Outcome {
    let named = selection::references(ids.as_deref().unwrap_or_default())?;
    let (mut folder, mut printed) = (Folder::default(), 0);
    let mut print_rows = |mut rows: Vec<Entry>| {
        squeue::estimate(&mut rows);
        printed += rows.len();
        print_records(options, rows.iter().map(|row| job(row, options.has("details"))).collect())
    };
    if ids.is_none() || !named.is_empty() {
        Selection::default().each_page(&client(None)?, &named, None, async |rows| print_rows(folder.add(rows))).await?;
    }
    print_rows(folder.finish())?;
    match ids {
        _ if printed > 0 => Ok(()),
        Some(ids) => Err(Exit::bad_input(format!("Invalid job id specified: there is no job {ids}"))),
        None => print(vec!["No jobs in the system".into()]),
    }
}

fn job(row: &Entry, has_details: bool) -> Record {
    let Entry { job, spec, .. } = row;
    let array = job.array.map(|task| {
        let throttle = task.throttle.map(|most| format!("ArrayTaskThrottle={most} ")).unwrap_or_default();
        format!("ArrayJobId={} ArrayTaskId={} {throttle}", task.job_id, row.index_list())
    });
    let uid = nix::unistd::User::from_name(&job.user).ok().flatten().map(|user| format!("({})", user.uid));
    let (requeues, is_batch) = (u8::from(!spec.no_requeue), u8::from(spec.kind() == JobKind::Batch));
    let when = |time| date(time, "Unknown");
    let mut lines = vec![
        format!("JobId={} {}JobName={}", job.id, array.unwrap_or_default(), spec.name),
        format!("UserId={}{}", job.user, uid.unwrap_or_default()),
        format!("Priority={} Account={} QOS=(null)", spec.priority, or_null(&spec.account)),
        format!("JobState={} Reason={} Dependency={}", row.state, row.reason(), or_null(&spec.dependency)),
        format!("Requeue={requeues} Restarts={} BatchFlag={is_batch} ExitCode={}", job.restarts, row.exit_code()),
        format!("RunTime={} TimeLimit={} TimeMin=N/A", clock(Some(row.elapsed())), clock(row.limit())),
        format!("SubmitTime={} EligibleTime={}", when(row.submitted()), when(row.eligible())),
        format!("StartTime={} EndTime={} Deadline=N/A", when(row.start), when(row.expected_end())),
        format!("Partition={}", row.partition()),
        format!("ReqNodeList={} ExcNodeList={}", or_null(&spec.nodelist), or_null(&spec.exclude)),
        format!("NodeList={}", or_null(&row.nodes)),
    ];
    lines.extend(row.reserved_nodes.as_ref().map(|nodes| format!("SchedNodeList={nodes}")));
    lines.extend(row.first_node().map(|node| format!("BatchHost={node}")));
    lines.push(format!("NumNodes={} NumCPUs={}", spec.nodes(), row.cpus()));
    lines.extend([format!("ReqTRES={}", row.tres()), format!("AllocTRES={}", or_null(&row.allocated_tres()))]);
    lines.extend(job.nodes.iter().filter(|_| has_details && !row.nodes.is_empty()).map(|node| {
        let gpus = Vec::from_iter(node.gpus.iter().map(u32::to_string));
        format!("  Nodes={} Mem={} GRES=gpu:{}(IDX:{})", node.name, node.memory_bytes >> 20, gpus.len(), gpus.join(","))
    }));
    lines.push(format!("MinCPUsNode={} MinMemoryNode={}", row.cpus_per_node(), row.memory()));
    lines.extend(spec.segment.map(|size| format!("SegmentSize={size}")));
    lines.extend(spec.exclusive_topo.then(|| "Exclusive=TOPO".into()));
    lines.push(format!("Command={}", or_null(&spec.command.join(" "))));
    let optional = [
        ("Features", spec.constraint.clone()),
        ("WorkDir", spec.working_dir.clone()),
        ("Comment", spec.comment.clone()),
        ("SystemComment", job.reason().into()),
        ("StdErr", row.file(true)),
        ("StdOut", row.file(false)),
        ("TresPerNode", row.gres().replace("N/A", "")),
    ];
    lines.extend(
        optional.into_iter().filter(|(_, value)| !value.is_empty()).map(|(key, value)| format!("{key}={value}")),
    );
    lines
}

fn tres(Resources { gpus, cpus, memory_bytes, .. }: Resources) -> String {
    let parts = [("cpu", cpus.into(), ""), ("mem", memory_bytes >> 20, "M"), ("gres/gpu", gpus.into(), "")];
    let parts = parts.into_iter().filter(|(_, amount, _)| *amount > 0);
    Vec::from_iter(parts.map(|(name, amount, unit)| format!("{name}={amount}{unit}"))).join(",")
}

async fn node_records(list: Option<String>) -> Outcome<Vec<Record>> {
    let client = client(None)?;
    let site = Site::read(&client).await?;
    let place_of = |name: &String| {
        let place = site.nodes.iter().position(|node| node.name == *name);
        place.ok_or_else(|| Exit::bad_input(format!("Node {name} not found")))
    };
    let places: Vec<usize> = match list {
        Some(list) => request::listed_nodes(&client, &list).await?.iter().map(place_of).collect::<Outcome<_>>()?,
        None => (0..site.nodes.len()).collect(),
    };
    let topologies = nodes::topologies(&client).await?;
    let record = |place: usize| {
        let partitions = site.partitions.iter().filter(|(_, members)| members.binary_search(&place).is_ok());
        let name = site.nodes[place].name.parse().ok();
        let blocks = topologies.list.iter().filter_map(|topology| match &topology.layout {
            Layout::Blocks(all) => {
                Some(format!("{}:{}", topology.name, all.blocks()[all.place_of(name.as_ref()?)?].name))
            }
            _ => None,
        });
        node(&site.nodes[place], partitions.map(|(one, _)| one.name.clone()).collect(), blocks.collect())
    };
    Ok(places.into_iter().map(record).collect())
}

fn node(node: &Node, partitions: Vec<String>, blocks: Vec<String>) -> Record {
    let (total, used, name) = (total(node), used(node), &node.name);
    let base = if node.state() == NodeState::Down { "down" } else { nodes::occupancy(node).0 };
    let flag = match nodes::state(node).0 {
        "draining" | "drained" => "+DRAIN",
        "fail" => "+FAIL",
        "maint" => "+MAINTENANCE+RESERVED",
        "reserved" => "+RESERVED",
        "planned" => "+PLANNED",
        "blocked" => "+BLOCKED",
        _ => "",
    };
    let mut lines = vec![
        format!("NodeName={name}"),
        format!("CPUAlloc={} CPUEfctv={1} CPUTot={1}", used.cpus, total.cpus),
        format!("AvailableFeatures={}", nodes::features(node)),
        format!("ActiveFeatures={}", nodes::features(node)),
        format!("Gres={}", nodes::gres(total.gpus)),
        format!("NodeAddr={name} NodeHostName={name}"),
        format!("RealMemory={} AllocMem={}", total.memory_bytes >> 20, used.memory_bytes >> 20),
        format!("State={}{flag}{}", base.to_uppercase(), if nodes::is_silent(node) { "+NOT_RESPONDING" } else { "" }),
        format!("Partitions={}", partitions.join(",")),
        format!("CfgTRES={}", tres(total)),
        format!("AllocTRES={}", tres(used)),
    ];
    lines.extend((!blocks.is_empty()).then(|| format!("Topology={}", blocks.join(","))));
    lines.extend(node.instance.as_ref().map(|id| format!("InstanceId={id}")));
    lines.extend(node.reason.as_ref().map(|reason| format!("Reason={reason}")));
    lines
}

async fn partition_records(name: Option<String>) -> Outcome<Vec<Record>> {
    let Site { nodes, mut partitions } = Site::read(&client(None)?).await?;
    partitions.retain(|(partition, _)| name.as_ref().is_none_or(|name| partition.name == *name));
    if let Some(name) = name.filter(|_| partitions.is_empty()) {
        return Err(Exit::bad_input(format!("Partition {name} not found")));
    }
    let records = partitions.into_iter().map(|(partition, members)| {
        let cpus: u64 = members.iter().map(|place| u64::from(total(&nodes[*place]).cpus)).sum();
        let default_time = partition.default_time.map_or("NONE".into(), |limit| clock(Some(limit.seconds)));
        vec![
            format!("PartitionName={}", partition.name),
            format!("Default={}", if partition.default { "YES" } else { "NO" }),
            format!("DefaultTime={default_time} MaxNodes=UNLIMITED MaxTime=UNLIMITED"),
            format!("Nodes={}", or_null(&partition.nodes)),
            format!("State=UP TotalCPUs={cpus} TotalNodes={}", members.len()),
        ]
    });
    Ok(records.collect())
}

async fn topology(words: &[String]) -> Outcome<Vec<String>> {
    let (mut name, mut unit, mut among) = (None, None, None);
    for word in words {
        match word.split_once('=') {
            None => name = Some(word.as_str()),
            Some((key, value)) => match choose(Some(&key.into()), "node unit block switch")? {
                "node" => among = Some(hostlist::nodes(value).map_err(Exit::bad_input)?),
                _ => unit = Some(value),
            },
        }
    }
    let topologies = nodes::topologies(&client(None)?).await?;
    let chosen = rackem_console::named::topology(&topologies, name)?;
    let mut lines = Vec::new();
    let mut add = |name: &str, nodes: BTreeSet<&NodeName>, before: String, after: String| {
        if unit.is_none_or(|unit| unit == name) && among.iter().flatten().all(|node| nodes.contains(node)) {
            let nodes = if nodes.is_empty() { String::new() } else { format!(" Nodes={}", hostlist::compress(nodes)) };
            lines.push(format!("{before}{nodes}{after}"));
        }
    };
    match &chosen.layout {
        Layout::Blocks(all) => {
            let (blocks, mut index) = (all.blocks(), 0);
            for width in all.widths() {
                // Slurm leaves out a run that is the same as one of the level below.
                for run in blocks.chunks(width).filter(|run| run.len() > width / 2) {
                    let name = hostlist::compress(run.iter().map(|block| &block.name));
                    let key = if width == 1 { "BlockName" } else { "AggregatedBlock" };
                    let nodes = run.iter().flat_map(|block| &block.nodes).collect();
                    add(
                        &name,
                        nodes,
                        format!("{key}={name} BlockIndex={index}"),
                        format!(" BlockSize={}", width * all.base()),
                    );
                    index += 1;
                }
            }
        }
        Layout::Tree(tree) => {
            let alone = Topologies { list: vec![chosen.clone()] };
            for (switch, level) in tree.switches.iter().zip(tree.levels()) {
                let nodes = alone.resolve(&format!("switch{{{}}}", switch.name)).map_err(anyhow::Error::from)?;
                let below = (!switch.switches.is_empty())
                    .then(|| format!(" Switches={}", hostlist::compress(&switch.switches)));
                let before = format!("SwitchName={} Level={} LinkSpeed=1", switch.name, level.unwrap_or(0));
                add(switch.name.as_str(), nodes.iter().collect(), before, below.unwrap_or_default());
            }
        }
        Layout::Flat(()) => {}
    }
    match lines.is_empty() && (unit.is_some() || among.is_some()) {
        true => Err(Exit::bad_input(format!("the topology {} has no such block or switch", chosen.name))),
        false => Ok(lines),
    }
}
