//! What `scontrol show` prints of each thing.

use std::cell::RefCell;
use std::collections::BTreeMap;

use nix::unistd::{Group, User};
use rackem_client::api::{JobKind, Node, Partition, Reservation};
use rackem_topology::hostlist;

use crate::jobs::{Entry, or_null};
use crate::nodes::{self, total, tres, used};
use crate::steps::Step;
use crate::times::{clock, date, now};

/// Lines, of which the first names it.
pub type Record = Vec<String>;

/// Each user is looked up once, since the directory may be remote and the jobs many.
fn owner(name: &str) -> String {
    thread_local!(static KNOWN: RefCell<BTreeMap<String, String>> = RefCell::default());
    let look_up = || {
        let account = User::from_name(name).ok().flatten();
        let uid = account.as_ref().map(|user| format!("({})", user.uid)).unwrap_or_default();
        let group = account.and_then(|user| Group::from_gid(user.gid).ok().flatten());
        let group = group.map_or("(null)".into(), |group| format!("{}({})", group.name, group.gid));
        format!("UserId={name}{uid} GroupId={group}")
    };
    KNOWN.with_borrow_mut(|known| known.entry(name.into()).or_insert_with(look_up).clone())
}

pub fn job(row: &Entry, has_details: bool) -> Record {
    let Entry { job, spec, .. } = row;
    let array = job.array.map(|task| {
        let throttle = task.throttle.map(|most| format!("ArrayTaskThrottle={most} ")).unwrap_or_default();
        format!("ArrayJobId={} ArrayTaskId={} {throttle}", task.job_id, row.index_list())
    });
    let component = row.component_index().map(|index| format!("HetJobId={} HetJobOffset={index} ", job.id));
    let is_batch = spec.kind() == JobKind::Batch;
    let (requeues, batch_flag) = (u8::from(!spec.no_requeue), u8::from(is_batch));
    let when = |time| date(time, "Unknown");
    let mut lines = vec![
        format!("JobId={} {}JobName={}", job.id, array.or(component).unwrap_or_default(), spec.name),
        owner(&job.user),
        format!("Priority={} Account={} QOS=(null)", spec.priority, or_null(&spec.account)),
        format!("JobState={} Reason={} Dependency={}", row.state, row.reason(), or_null(&spec.dependency)),
        format!("Requeue={requeues} Restarts={} BatchFlag={batch_flag} ExitCode={}", job.restarts, row.exit_code()),
        format!("RunTime={} TimeLimit={} TimeMin=N/A", clock(Some(row.elapsed())), clock(row.limit())),
        format!("SubmitTime={} EligibleTime={}", when(row.submitted()), when(row.eligible())),
        format!("StartTime={} EndTime={} Deadline=N/A", when(row.start), when(row.expected_end())),
        format!("Partition={}", row.partition()),
        format!("ReqNodeList={} ExcNodeList={}", or_null(&spec.nodelist), or_null(&spec.exclude)),
        format!("NodeList={}", row.nodes),
    ];
    lines.extend(row.reserved_nodes.as_ref().map(|nodes| format!("SchedNodeList={nodes}")));
    lines.extend(row.first_node().map(|node| format!("BatchHost={node}")));
    let most = spec.max_nodes.filter(|_| row.nodes.is_empty()).map(|most| format!("-{most}"));
    lines.push(format!("NumNodes={}{} NumCPUs={}", spec.nodes(), most.unwrap_or_default(), row.cpus()));
    lines.extend([format!("ReqTRES={}", row.tres()), format!("AllocTRES={}", or_null(&row.allocated_tres()))]);
    lines.extend(job.nodes.iter().filter(|_| has_details && !row.nodes.is_empty()).map(|node| {
        let gpus = Vec::from_iter(node.gpus.iter().map(u32::to_string));
        format!("  Nodes={} Mem={} GRES=gpu:{}(IDX:{})", node.name, node.memory_bytes >> 20, gpus.len(), gpus.join(","))
    }));
    lines.push(format!("MinCPUsNode={} MinMemoryNode={}", row.cpus_per_node(), row.memory()));
    lines.push(format!("Features={}", or_null(&spec.constraint)));
    lines.extend(spec.segment.map(|size| format!("SegmentSize={size}")));
    lines.extend(spec.exclusive_topo.then(|| "Exclusive=TOPO".into()));
    // A script from standard input or from --wrap has one of these for its name.
    let command =
        Some(spec.command.join(" ")).filter(|words| !is_batch || !["sbatch", "wrap"].contains(&words.as_str()));
    lines.push(format!("Command={}", or_null(&command.unwrap_or_default())));
    let optional = [
        ("Reservation", spec.reservation.clone()),
        ("WorkDir", spec.working_dir.clone()),
        ("Comment", spec.comment.clone()),
        ("SystemComment", job.reason().into()),
        ("StdErr", row.file(true)),
        ("StdIn", if is_batch { "/dev/null" } else { "" }.into()),
        ("StdOut", row.file(false)),
        ("TresPerNode", row.gres().replace("N/A", "")),
    ];
    lines.extend(
        optional.into_iter().filter(|(_, value)| !value.is_empty()).map(|(key, value)| format!("{key}={value}")),
    );
    lines.extend(crate::mail::record(spec, &job.user));
    lines
}

pub fn step(step: &Step) -> Record {
    vec![
        format!("StepId={} UserId={} StartTime={}", step.id(), step.user, date(step.start, "Unknown")),
        format!("State={} Partition={} NodeList={}", step.state, step.partition, step.nodes),
        format!("Nodes={} CPUs={} Tasks={} Name={}", step.node_count(), step.cpus, step.tasks, step.name),
        format!("TRES={}", step.tres()),
    ]
}

pub fn node(node: &Node, partitions: &[String], blocks: Vec<String>) -> Record {
    let (total, used, name) = (total(node), used(node), &node.name);
    let mut lines = vec![
        format!("NodeName={name}"),
        format!("CPUAlloc={} CPUEfctv={1} CPUTot={1}", used.cpus, total.cpus),
        format!("AvailableFeatures={}", nodes::features(node)),
        format!("ActiveFeatures={}", nodes::features(node)),
        format!("Gres={}", nodes::gres(total.gpus)),
        format!("NodeAddr={name} NodeHostName={name}"),
        format!("RealMemory={} AllocMem={}", total.memory_bytes >> 20, used.memory_bytes >> 20),
        format!("State={}", nodes::state_and_flags(node).join("+")),
        format!("Partitions={}", partitions.join(",")),
        format!("CfgTRES={}", tres(total)),
        format!("AllocTRES={}", tres(used)),
    ];
    lines.extend((!blocks.is_empty()).then(|| format!("Topology={}", blocks.join(","))));
    lines.extend(node.instance.as_ref().map(|id| format!("InstanceId={id}")));
    lines.extend(node.reason.as_ref().map(|reason| format!("Reason={reason}")));
    lines
}

pub fn partition(partition: &Partition, nodes: usize, cpus: u64) -> Record {
    let default_time = partition.default_time.map_or("NONE".into(), |limit| clock(Some(limit.seconds)));
    let max_time = clock(partition.max_time.map(|limit| limit.seconds));
    vec![
        format!("PartitionName={}", partition.name),
        format!("Default={}", if partition.default { "YES" } else { "NO" }),
        format!("DefaultTime={default_time} MaxNodes=UNLIMITED MaxTime={max_time}"),
        format!("Nodes={}", or_null(&partition.nodes)),
        format!("State={} TotalCPUs={cpus} TotalNodes={nodes}", nodes::partition_state(partition)),
    ]
}

pub fn reservation(reservation: &Reservation, name: &str) -> Record {
    let [start, end] = [reservation.start, reservation.end].map(|time| time.map(|time| time.seconds));
    let (duration, is_active) = (clock(end.zip(start).map(|(end, start)| end - start)), start <= Some(now()));
    let (start, end) = (date(start, "Unknown"), date(end, "Unknown"));
    let count = hostlist::expand(&reservation.nodes).map_or(0, |names| names.len());
    let flags = if nodes::is_maintenance(reservation) { "MAINT,SPEC_NODES" } else { "SPEC_NODES" };
    let state = if is_active { "ACTIVE" } else { "INACTIVE" };
    vec![
        format!("ReservationName={name} StartTime={start} EndTime={end} Duration={duration}"),
        format!("Nodes={} NodeCnt={count} Flags={flags}", reservation.nodes),
        format!(
            "Users={} Accounts={} State={state}",
            or_null(&reservation.users.join(",")),
            or_null(reservation.account())
        ),
    ]
}
