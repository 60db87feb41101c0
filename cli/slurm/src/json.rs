//! `--json`: the fields that tools read, named and shaped as in version 0.0.44 of Slurm's data parser.

use std::io::{self, Write};

use rackem_client::api::{JobKind, Node, Partition, Reservation};
use rackem_client::slurm::CLUSTER_NAME;
use rackem_topology::hostlist;
use serde_json::{Value, json};

use super::jobs::{Entry, ExitCode};
use super::nodes::{self, total, used};
use super::steps::Step;
use rackem_console::show;
use rackem_console::show::listing::JsonArray;

/// An answer whose one list is printed a page at a time.
pub struct Document {
    /// Until it is printed, with the first page, so that a refusal comes alone.
    head: String,
    list: JsonArray,
}

impl Document {
    pub fn new(list: &str) -> Document {
        let parts = Vec::from_iter(super::FOLLOWS.split('.'));
        let version = json!({"major": parts[0], "minor": parts[1], "micro": parts[2]});
        let meta = json!({
            "plugin": {"data_parser": "data_parser/v0.0.44"},
            "slurm": {"version": version, "release": super::FOLLOWS, "cluster": CLUSTER_NAME},
        });
        let head = format!(r#"{{"meta":{meta},"errors":[],"warnings":[],"{list}":"#);
        Document { head, list: JsonArray::default() }
    }

    pub fn print(&mut self, items: impl IntoIterator<Item = Value>) -> io::Result<()> {
        io::stdout().write_all(std::mem::take(&mut self.head).as_bytes())?;
        self.list.print(items)
    }

    /// Prints the last items, and the end.
    pub fn finish(mut self, items: impl IntoIterator<Item = Value>) -> io::Result<()> {
        self.print(items)?;
        self.list.finish()?;
        show::line("}")
    }
}

/// A number that may be absent.
fn number<T: Into<Value>>(value: Option<T>) -> Value {
    json!({"set": value.is_some(), "infinite": false, "number": value.map_or(0.into(), Into::<Value>::into)})
}

/// A time limit, in minutes.
fn limit(seconds: Option<i64>) -> Value {
    json!({"set": seconds.is_some(), "infinite": seconds.is_none(), "number": (seconds.unwrap_or(0) + 59) / 60})
}

/// Slurm gives zero for a time that is not known.
fn time(seconds: Option<i64>) -> Value {
    number(Some(seconds.unwrap_or(0)))
}

fn exit_code(ExitCode { status, signal }: ExitCode) -> Value {
    let word = match (status, signal) {
        (0, 0) => "SUCCESS",
        (_, 0) => "ERROR",
        _ => "SIGNALED",
    };
    let id = number(Some(signal).filter(|signal| *signal != 0));
    json!({"status": [word], "return_code": number((signal == 0).then_some(status)), "signal": {"id": id}})
}

fn task_id(row: &Entry) -> Value {
    number(row.indexes.first().copied().filter(|_| row.indexes.len() == 1))
}

fn task_list(row: &Entry) -> String {
    if row.indexes.len() > 1 { row.index_list() } else { String::new() }
}

/// For squeue and scontrol.
pub fn job(row: &Entry) -> Value {
    let Entry { job, spec, .. } = row;
    let held = if row.nodes.is_empty() { &[][..] } else { &job.nodes };
    let allocation = held.iter().enumerate().map(|(index, node)| {
        let (cpus, memory) = (json!({"count": node.cpus}), json!({"allocated": node.memory_bytes >> 20}));
        json!({"index": index, "name": node.name, "cpus": cpus, "memory": memory})
    });
    let nodes = json!({"count": held.len(), "list": row.nodes, "allocation": Vec::from_iter(allocation)});
    let fields = [
        ("job_id", json!(job.id)),
        ("name", json!(spec.name)),
        ("user_name", json!(job.user)),
        ("account", json!(spec.account)),
        ("partition", json!(row.partition())),
        ("cluster", json!(CLUSTER_NAME)),
        ("job_state", json!([row.state])),
        ("state_reason", json!(row.reason())),
        ("state_description", json!(job.reason())),
        ("array_job_id", number(Some(job.array.map_or(0, |task| task.job_id)))),
        ("array_task_id", task_id(row)),
        ("array_task_string", json!(task_list(row))),
        ("het_job_id", number(Some(row.component_index().map_or(0, |_| job.id)))),
        ("het_job_offset", number(Some(row.component_index().unwrap_or(0)))),
        ("batch_flag", json!(spec.kind() == JobKind::Batch)),
        ("batch_host", json!(row.first_node().unwrap_or_default())),
        ("nodes", json!(row.nodes)),
        ("scheduled_nodes", json!(row.reserved_nodes.as_deref().unwrap_or_default())),
        ("required_nodes", json!(spec.nodelist)),
        ("excluded_nodes", json!(spec.exclude)),
        ("node_count", number(Some(spec.nodes()))),
        ("cpus", number(Some(row.cpus()))),
        ("memory_per_node", number(row.memory_mib())),
        ("job_resources", if held.is_empty() { Value::Null } else { json!({"cpus": row.cpus(), "nodes": nodes}) }),
        ("tres_req_str", json!(row.tres())),
        ("tres_alloc_str", json!(row.allocated_tres())),
        ("tres_per_node", json!(row.gres().replace("N/A", ""))),
        ("features", json!(spec.constraint)),
        ("resv_name", json!(spec.reservation)),
        ("dependency", json!(spec.dependency)),
        ("priority", number(Some(spec.priority))),
        ("hold", json!(job.held)),
        ("requeue", json!(!spec.no_requeue)),
        ("restart_cnt", json!(job.restarts)),
        ("time_limit", limit(row.limit())),
        ("submit_time", time(row.submitted())),
        ("eligible_time", time(row.eligible())),
        ("start_time", time(row.start)),
        ("end_time", time(row.expected_end())),
        ("exit_code", exit_code(row.exit_code())),
        ("command", json!(spec.command.join(" "))),
        ("comment", json!(spec.comment)),
        ("current_working_directory", json!(spec.working_dir)),
        ("standard_output", json!(row.file(false))),
        ("standard_error", json!(row.file(true))),
    ];
    Value::Object(fields.into_iter().map(|(key, value)| (key.into(), value)).collect())
}

/// For sacct. With no `is_versioned` a state is text, as before Slurm 23.02, since TorchX reads no other.
pub fn accounted_job(row: &Entry, steps: &[Step], is_versioned: bool) -> Value {
    let Entry { job, spec, .. } = row;
    let state = |name: &str| if is_versioned { json!([name]) } else { json!(name) };
    let steps = steps.iter().map(|step| {
        let names = hostlist::expand(&step.nodes).unwrap_or_default();
        let times = json!({"start": time(step.start), "end": time(step.end), "elapsed": step.elapsed()});
        json!({
            "step": {"id": step.id(), "name": step.name},
            "state": state(step.state),
            "exit_code": exit_code(step.exit_code),
            "nodes": {"count": names.len(), "range": step.nodes, "list": names},
            "tasks": {"count": step.tasks},
            "time": super::usage::with_cpu_times(times, step.usage),
        })
    });
    let times = json!({
        "submission": row.submitted().unwrap_or(0),
        "eligible": row.eligible().unwrap_or(0),
        "start": row.start.unwrap_or(0),
        "end": row.end.unwrap_or(0),
        "elapsed": row.elapsed(),
        "limit": limit(row.limit()),
    });
    let array_id = job.array.map_or(0, |task| task.job_id);
    json!({
        "job_id": job.id,
        "name": spec.name,
        "user": job.user,
        "account": spec.account,
        "partition": row.partition(),
        "cluster": CLUSTER_NAME,
        "state": {"current": state(row.state), "reason": row.reason()},
        "array": {"job_id": array_id, "task_id": task_id(row), "task": task_list(row)},
        "het": {"job_id": row.component_index().map_or(0, |_| job.id), "job_offset": number(row.component_index())},
        "nodes": row.node_list(),
        "allocation_nodes": if row.nodes.is_empty() { 0 } else { spec.nodes() },
        "required": {"CPUs": row.cpus(), "memory_per_node": number(row.memory_mib())},
        "constraints": spec.constraint,
        "reservation": {"name": spec.reservation},
        "comment": {"job": spec.comment},
        "time": super::usage::with_cpu_times(times, row.usage()),
        "exit_code": exit_code(row.exit_code()),
        "derived_exit_code": exit_code(row.derived_exit_code()),
        "restart_cnt": job.restarts,
        "working_directory": spec.working_dir,
        "stdout_expanded": row.file(false),
        "stderr_expanded": row.file(true),
        "steps": Vec::from_iter(steps),
    })
}

/// For squeue and scontrol.
pub fn step(step: &Step) -> Value {
    json!({
        "id": step.id(),
        "name": step.name,
        "user_name": step.user,
        "partition": step.partition,
        "state": [step.state],
        "nodes": step.nodes,
        "number_tasks": step.tasks,
        "number_cpus": step.cpus,
        "start_time": time(step.start),
        "run_time": step.elapsed(),
    })
}

pub fn node(node: &Node, partitions: &[String]) -> Value {
    let (total, used) = (total(node), used(node));
    json!({
        "name": node.name,
        "hostname": node.name,
        "address": node.name,
        "state": nodes::state_and_flags(node),
        "partitions": partitions,
        "cpus": total.cpus,
        "effective_cpus": total.cpus,
        "alloc_cpus": used.cpus,
        "alloc_idle_cpus": total.cpus - used.cpus,
        "real_memory": total.memory_bytes >> 20,
        "alloc_memory": used.memory_bytes >> 20,
        "gres": nodes::typed_gres(node, total.gpus),
        "gres_used": nodes::typed_gres(node, used.gpus),
        "tres": nodes::tres(total),
        "tres_used": nodes::tres(used),
        "features": node.features,
        "active_features": node.features,
        "reason": node.reason(),
        "instance_id": node.instance(),
    })
}

pub fn partition(partition: &Partition, nodes: usize, cpus: u64) -> Value {
    let default_time = number(partition.default_time.map(|limit| (limit.seconds + 59) / 60));
    json!({
        "name": partition.name,
        "cluster": CLUSTER_NAME,
        "flags": Vec::from_iter(partition.default.then_some("DEFAULT")),
        "partition": {"state": [crate::nodes::partition_state(partition)]},
        "nodes": {"configured": partition.nodes, "total": nodes},
        "cpus": {"total": cpus},
        "defaults": {"time": default_time},
        "maximums": {"time": limit(partition.max_time.map(|most| most.seconds))},
    })
}

pub fn reservation(reservation: &Reservation, name: &str) -> Value {
    json!({
        "name": name,
        "node_list": reservation.nodes,
        "node_count": hostlist::expand(&reservation.nodes).map_or(0, |names| names.len()),
        "start_time": time(reservation.start.map(|time| time.seconds)),
        "end_time": time(reservation.end.map(|time| time.seconds)),
        "accounts": reservation.account(),
        "users": reservation.users.join(","),
        "flags": Vec::from_iter(crate::nodes::is_maintenance(reservation).then_some("MAINT")),
        "comment": reservation.reason,
    })
}
