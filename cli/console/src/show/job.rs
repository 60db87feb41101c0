//! Jobs as tables and as JSON.

use std::io;

use rackem_client::JobRef;
use rackem_client::api::moment::When;
use rackem_client::api::{ArrayTask, Attempt, Failure, Gate, Job, JobSpec, JobState, Moment, Outcome};
use rackem_text::array::Array;
use rackem_text::signal::show_warning;
use rackem_text::{Span, excerpt, printable};
use serde_json::{Value, json};

use super::listing::Table;
use super::{container, line, moment, or_dash, parts, quoted, roles, table, time, word};

pub fn state(job: &Job) -> String {
    word(job.state().as_str_name(), "JOB_STATE_")
}

/// `12`, or `12_3`.
pub fn label(job: &Job) -> JobRef {
    job.array.map_or(job.id.into(), |task| JobRef { id: task.job_id, index: Some(task.index) })
}

fn begin(moment: Moment) -> Option<String> {
    if let When::At(at) = moment.when? { time(Some(at)) } else { None }
}

fn outcome(attempt: &Attempt) -> Option<String> {
    Some(attempt.outcome())
        .filter(|outcome| *outcome != Outcome::Unspecified)
        .map(|known| word(known.as_str_name(), "OUTCOME_"))
}

fn span(duration: Option<prost_types::Duration>) -> Option<Span> {
    duration.and_then(|duration| std::time::Duration::try_from(duration).ok()).map(Span::from)
}

fn seconds(duration: Option<prost_types::Duration>) -> Option<u64> {
    span(duration).map(|span| span.0.div_ceil(1_000))
}

fn signal(spec: &JobSpec) -> Option<String> {
    spec.warning.map(|warning| show_warning(warning.signal, span(warning.lead).unwrap_or_default()))
}

/// What the letters of a file name pattern stand for, as far as the job says.
pub fn pattern_values<'a>(job: &'a Job, name: &'a str) -> rackem_text::pattern::Values<'a> {
    let array = job.array.map(|task| (task.job_id, task.index));
    rackem_text::pattern::Values {
        job: job.id,
        name,
        user: &job.user,
        restarts: job.restarts,
        attempt: job.attempt.max(1),
        array,
        ..Default::default()
    }
}

fn kind(spec: &JobSpec) -> String {
    word(spec.kind().as_str_name(), "JOB_KIND_").replace("unspecified", "tasks")
}

fn notify(spec: &JobSpec) -> Vec<String> {
    spec.notify().map(|occasion| word(occasion.as_str_name(), "NOTIFY_ON_")).collect()
}

fn requeue_on(spec: &JobSpec) -> Vec<String> {
    spec.requeue_on().map(|fault| word(fault.as_str_name(), "REQUEUE_ON_")).collect()
}

/// Such as `rank 3`, or `rank 3 of decode`.
fn task(failure: &Failure) -> Option<String> {
    let role =
        if failure.role.is_empty() { String::new() } else { format!(" of {}", rackem_text::role_label(&failure.role)) };
    Some(format!("rank {}{role}", failure.rank?))
}

fn first_failure(attempt: &Attempt) -> Option<String> {
    attempt.first_failure.as_ref().map(|failure @ Failure { node, message, .. }| match task(failure) {
        Some(task) => format!("{task} on {node}: {message}"),
        None => format!("{node}: {message}"),
    })
}

/// An attempt's outcome with its cause.
pub fn ending(attempt: &Attempt) -> String {
    let cause = first_failure(attempt).or_else(|| attempt.resized.clone()).map(|cause| format!(" ({cause})"));
    or_dash(outcome(attempt)).replace('_', " ") + &cause.unwrap_or_default()
}

/// The last attempt to stop and its first failure, if that was of a task that had written something.
pub fn failure_with_lines(job: &Job) -> Option<(u32, &Failure)> {
    let attempt = job.attempts.iter().rfind(|attempt| attempt.outcome() != Outcome::Unspecified)?;
    // A crash that is put down to a lost node is on record too.
    let has_failed = matches!(attempt.outcome(), Outcome::Failed | Outcome::NodeFailed);
    let failure = attempt.first_failure.as_ref().filter(|_| has_failed)?;
    (failure.rank.is_some() && !failure.last_lines.is_empty()).then_some((attempt.attempt, failure))
}

/// The same for a node that has gone silent. With another failure of a node, the lines may be of a task elsewhere.
fn silence_with_lines(job: &Job) -> Option<(u32, &Failure)> {
    let attempt = job.attempts.iter().rfind(|attempt| attempt.outcome() != Outcome::Unspecified)?;
    let failure = attempt.first_failure.as_ref().filter(|failure| failure.message == rackem_state::Failure::SILENT)?;
    (!failure.last_lines.is_empty()).then_some((attempt.attempt, failure))
}

/// That task's or node's last lines under a heading, indented so that none can pass for rackem's own.
pub fn quote_last_lines(job: &Job) -> Vec<String> {
    let Some((attempt, failure)) = failure_with_lines(job).or_else(|| silence_with_lines(job)) else {
        return Vec::new();
    };
    let writer = task(failure).unwrap_or_else(|| failure.node.clone());
    let heading = format!("The last lines of {} in attempt {attempt}:", printable(&writer));
    [heading].into_iter().chain(failure.last_lines.lines().map(|text| format!("    {}", printable(text)))).collect()
}

pub fn to_json(job: &Job) -> Value {
    let spec = job.spec.clone().unwrap_or_default();
    let notify = notify(&spec);
    let (signal, requeue_on, kind) = (signal(&spec), requeue_on(&spec), kind(&spec));
    let of_gang = json!({
        "min_nodes": spec.nodes, "max_nodes": spec.max_nodes.or(spec.nodes), "resize": roles::resize(&spec),
        "restart": spec.roles.is_empty().then(|| roles::restart(&spec)), "run_on_spares": spec.run_on_spares,
        "roles": Vec::from_iter(spec.roles.iter().map(roles::to_json)),
        "same_block": Vec::from_iter(spec.same_block.iter().map(|group| &group.roles)),
        "segments": parts::segments_json(job), "parts": parts::parts_json(job), "sizes": parts::sizes_json(job),
    });
    let given = |text: String| Some(text).filter(|text| !text.is_empty());
    let spares = job.spares.iter().map(|node| json!({"name": node.name, "block": node.block, "segment": node.segment}));
    let attempts = job.attempts.iter().map(|attempt| {
        let first_failure = attempt.first_failure.as_ref().map(|Failure { node, rank, exit_code, message, last_lines, out_of_memory, role }| {
            let last_lines: Vec<&str> = last_lines.lines().collect();
            json!({
                "node": node, "rank": rank, "exit_code": exit_code, "message": message, "last_lines": last_lines,
                "out_of_memory": out_of_memory, "role": given(role.clone()),
            })
        });
        json!({
            "attempt": attempt.attempt, "outcome": outcome(attempt), "first_failure": first_failure,
            "hostlist": attempt.nodes, "started_at": time(attempt.started_at), "ended_at": time(attempt.ended_at),
            "stopped_at": time(attempt.stopped_at), "lease_s": seconds(attempt.lease), "preempted_by": attempt.preempted_by,
            "resized": attempt.resized, "usage": super::usage::to_json(attempt.usage),
        })
    });
    let mut all = json!({
        "id": job.id, "name": spec.name, "user": job.user, "account": given(spec.account), "state": state(job),
        "attempt": job.attempt, "reason": job.reason, "exit_code": job.exit_code, "held": job.held,
        "stalled": job.stalled_since.is_some(), "stalled_since": time(job.stalled_since),
        "submitted_at": time(job.submitted_at), "started_at": time(job.started_at), "ended_at": time(job.ended_at),
        "partition": given(spec.partition),
        "node_count": parts::node_count(job).or(spec.nodes), "segment": spec.segment, "tasks_per_node": spec.tasks_per_node,
        "priority": spec.priority, "time_limit_s": seconds(spec.time_limit), "gpus_per_node": spec.gpus_per_node,
        "min_runtime_s": seconds(spec.min_runtime), "signal": signal,
        "lease_ends_at": time(job.lease_ends_at), "promised_by": time(job.promised_by),
        "fence_after_s": seconds(spec.fence_after), "held_by": job.held_by,
        "spares_per_segment": spec.spares, "requeue_on": requeue_on, "max_attempts": spec.max_attempts,
        "start_timeout_s": seconds(spec.start_timeout), "stall_timeout_s": seconds(spec.stall_timeout),
        "not_before": time(job.not_before), "kept_nodes": job.kept_nodes, "spares": spares.collect::<Vec<_>>(),
        "command": Some(spec.command).filter(|command| !command.is_empty()),
        "chdir": given(spec.working_dir), "output": given(spec.output),
        "container": spec.container.as_ref().map(container),
        "nodes": parts::nodes_json(job), "attempts": attempts.collect::<Vec<_>>(),
    });
    // The macro takes only so many fields at once.
    all["array"] = json!(job.array.map(|ArrayTask { job_id, index, count, throttle, .. }| {
        json!({"id": job_id, "index": index, "count": count, "throttle": throttle})
    }));
    all["gate"] = json!((job.gate() != Gate::Unspecified).then(|| word(job.gate().as_str_name(), "GATE_")));
    all["begin"] = json!(spec.begin.and_then(begin));
    all["dependency"] = json!(given(spec.dependency));
    all["comment"] = json!(given(spec.comment));
    all["notify"] = json!(notify);
    all["mail_user"] = json!(given(spec.mail_user));
    all["starts_by"] = json!(time(job.starts_by));
    all["reserved_nodes"] = json!(job.reserved_nodes);
    all["kind"] = json!(kind);
    all["goodput"] = super::goodput::to_json(job);
    all["usage"] = super::usage::to_json(job.usage);
    all["restarts"] = json!(job.restarts);
    all["error"] = json!(given(spec.error));
    all["constraint"] = json!(given(spec.constraint));
    all["gpu_type"] = json!(given(spec.gpu_type));
    all["reservation"] = json!(given(spec.reservation));
    all["kill_on_invalid_dep"] = json!(spec.kill_on_invalid_dep);
    all["check_first"] = json!(spec.check_first);
    all["burn_in"] = json!(spec.burn_in);
    all["requeue_on_exit"] = json!(given(spec.requeue_on_exit));
    all["no_requeue_on_exit"] = json!(given(spec.no_requeue_on_exit));
    if let (Value::Object(all), Value::Object(more)) = (&mut all, of_gang) {
        all.extend(more);
    }
    all
}

/// How long the current or last attempt has run, to the second.
fn runtime(job: &Job) -> Option<Span> {
    let ended = job.attempts.last().and_then(|attempt| moment(attempt.ended_at)).unwrap_or_else(jiff::Timestamp::now);
    Some(Span::secs((ended.as_second() - moment(job.started_at)?.as_second()).max(0) as u64))
}

/// Such as `4`, `4+2` with spares, `2-6` while it waits, and `4 (2-6)` once it has nodes.
fn listed_size(job: &Job, spec: &JobSpec) -> String {
    let now = parts::node_count(job);
    // Spares that run the command have ranks, so they are among the nodes that it has.
    let spares: u32 = roles::specs(spec).filter(|own| !own.run_on_spares || now.is_none()).map(roles::spares).sum();
    let spares = if spares > 0 { format!("+{spares}") } else { String::new() };
    match now {
        None => roles::size(spec) + &spares,
        Some(nodes) if spec.max_nodes.is_some() => format!("{nodes}{spares} ({})", roles::size(spec)),
        Some(nodes) => format!("{nodes}{spares}"),
    }
}

/// The state for people, among which a stall must catch the eye.
fn marked_state(job: &Job) -> String {
    state(job) + if job.stalled_since.is_some() { " (STALLED)" } else { "" }
}

/// A listing up to this long has the same column widths throughout.
const ROWS_AT_ONCE: usize = 5_000;

/// The table of `rackem jobs`.
pub struct List {
    table: Table<'static>,
    /// An array's tasks that wait alike share a line.
    is_folded: bool,
    /// The last line's first job and its indexes, while more tasks may join it.
    open: Option<(Job, Vec<u32>)>,
    /// Complete, and not yet printed.
    rows: Vec<Vec<String>>,
}

impl List {
    pub fn new(is_folded: bool) -> List {
        let header = &["ID", "NAME", "USER", "ACCOUNT", "STATE", "NODES", "SEGMENT", "TIME", "WHERE OR WHY"];
        List { table: Table::new(header), is_folded, open: None, rows: Vec::new() }
    }

    pub fn add(&mut self, jobs: Vec<Job>) -> io::Result<()> {
        for job in jobs {
            let index = label(&job).index;
            match &mut self.open {
                Some((first, indexes)) if self.is_folded && wait_alike(first, &job) => indexes.extend(index),
                open => self.rows.extend(open.replace((job, Vec::from_iter(index))).map(list_row)),
            }
        }
        if self.rows.len() >= ROWS_AT_ONCE { self.table.print(self.rows.drain(..)) } else { Ok(()) }
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.table.print(self.rows.into_iter().chain(self.open.map(list_row)))
    }
}

fn wait_alike(a: &Job, b: &Job) -> bool {
    let is_fresh_task = |job: &Job| job.array.is_some() && job.state() == JobState::Pending && job.attempt == 0;
    is_fresh_task(a) && is_fresh_task(b) && (label(a).id, &a.reason, &a.spec) == (label(b).id, &b.reason, &b.spec)
}

fn list_row((job, indexes): (Job, Vec<u32>)) -> Vec<String> {
    let job = &job;
    let id = match job.array.filter(|_| indexes.len() > 1) {
        Some(ArrayTask { job_id, throttle, .. }) => {
            format!("{job_id}_[{}]", excerpt(&Array { indexes, throttle }.to_string(), 40))
        }
        None => label(job).to_string(),
    };
    let spec = job.spec.clone().unwrap_or_default();
    let unenforced = if job.nodes.iter().all(|node| node.isolated) { "" } else { " (isolation: none)" };
    let place = job.reason.clone().unwrap_or_else(|| format!("{}{unenforced}", excerpt(&parts::whereabouts(job), 100)));
    vec![
        id,
        excerpt(&spec.name, 32),
        job.user.clone(),
        or_dash((!spec.account.is_empty()).then(|| excerpt(&spec.account, 40))),
        marked_state(job),
        listed_size(job, &spec),
        or_dash(spec.segment),
        or_dash(runtime(job)),
        excerpt(&place, 160),
    ]
}

pub fn details(job: &Job) -> io::Result<()> {
    let spec = job.spec.clone().unwrap_or_default();
    let segments = spec.segment.map(|size| format!(", in segments of {size}")).unwrap_or_default();
    let options = [
        (spec.spread_segments, "--spread-segments".to_owned()),
        (spec.consolidate_segments, "--consolidate-segments".into()),
        (spec.exclusive_topo, "--exclusive=topo".into()),
        (spec.imex_per_segment, "--imex-per-segment".into()),
        (!spec.nodelist.is_empty(), format!("--nodelist {}", excerpt(&spec.nodelist, 200))),
        (!spec.exclude.is_empty(), format!("--exclude {}", excerpt(&spec.exclude, 200))),
        (!spec.constraint.is_empty(), format!("--constraint {}", quoted(&spec.constraint))),
        (!spec.reservation.is_empty(), format!("--reservation {}", spec.reservation)),
        (spec.burn_in, "--burn-in".into()),
        (!spec.gpu_type.is_empty(), format!("--gpu-type {}", quoted(&spec.gpu_type))),
    ];
    let placement =
        options.into_iter().filter_map(|(given, option)| given.then_some(option)).collect::<Vec<_>>().join(" ");
    let left = if job.spares.is_empty() { "none is left".into() } else { excerpt(&parts::names(&job.spares), 600) };
    let has_idle_spares = roles::specs(&spec).any(|own| own.spares > 0 && !own.run_on_spares);
    let left = (has_idle_spares && job.state() == JobState::Running).then_some(left);
    let spares = match spec.spares {
        _ if !spec.roles.is_empty() => left,
        0 => None,
        each if spec.run_on_spares => Some(format!("{each} for each segment, running the command")),
        each => Some(format!("{each} for each segment{}", left.map(|names| format!(": {names}")).unwrap_or_default())),
    };
    let now = parts::node_count(job).filter(|nodes| spec.max_nodes.is_some() || *nodes < spec.nodes());
    let now = now.map(|nodes| format!("; it {} {nodes}", if job.state().is_finished() { "ended with" } else { "has" }));
    let same_block = Vec::from_iter(spec.same_block.iter().map(|group| group.roles.join(", "))).join("; ");
    let (size, command) = (roles::size(&spec), excerpt(&roles::command(&spec), 2_000));
    let (resize, restart) = (roles::resize(&spec), roles::restarts_in_parts(&spec).then(|| roles::restart(&spec)));
    let notify = notify(&spec);
    let (signal, requeue_on) = (signal(&spec), requeue_on(&spec));
    let array = job.array.map(|task| {
        let throttle = task.throttle.map(|most| format!(", {most} at once")).unwrap_or_default();
        format!("{}, one of {}{throttle}", label(job), rackem_text::count(task.count, "task"))
    });
    let kind = kind(&spec);
    let facts = [
        ("Job", Some(format!("{} ({})", job.id, spec.name))),
        ("Array task", array),
        ("Comment", Some(spec.comment)),
        ("User", Some(job.user.clone())),
        ("State", Some(marked_state(job) + if job.held { " (held)" } else { "" })),
        ("Reason", job.reason.clone()),
        ("Dependency", Some(excerpt(&spec.dependency, 600))),
        ("Exit status", job.exit_code.map(|code| code.to_string())),
        ("Nodes", Some(format!("{size}{segments}{}", now.unwrap_or_default()))),
        ("Resize", resize),
        ("Restart", restart),
        ("Same block", Some(excerpt(&same_block, 600))),
        ("Spares", spares),
        ("Kept nodes", job.kept_nodes.as_ref().map(|nodes| excerpt(nodes, 600))),
        ("Placement", Some(placement)),
        ("Partition", Some(spec.partition)),
        ("Account", Some(spec.account)),
        (
            "Tasks per node",
            spec.tasks_per_node.filter(|_| kind == "tasks" && spec.roles.is_empty()).map(|tasks| tasks.to_string()),
        ),
        ("Kind", Some(kind).filter(|kind| kind != "tasks")),
        ("GPUs per node", spec.gpus_per_node.map(|gpus| gpus.to_string())),
        ("Priority", Some(spec.priority.to_string())),
        ("Time limit", span(spec.time_limit).map(|limit| limit.to_string())),
        ("Min runtime", span(spec.min_runtime).map(|lease| lease.to_string())),
        ("Signal", signal),
        ("Fence after", span(spec.fence_after).map(|after| after.to_string())),
        ("Notify on", Some(notify.join(", "))),
        ("Mail to", Some(spec.mail_user)),
        ("Requeue on", Some(requeue_on.join(", "))),
        ("Requeue on exit", Some(spec.requeue_on_exit)),
        ("No requeue on exit", Some(spec.no_requeue_on_exit)),
        ("Max attempts", spec.max_attempts.map(|attempts| attempts.to_string())),
        ("Start timeout", span(spec.start_timeout).map(|timeout| timeout.to_string())),
        ("Stall timeout", span(spec.stall_timeout).map(|timeout| timeout.to_string())),
        ("Command", Some(command)),
        ("Folder", Some(spec.working_dir)),
        ("Image", spec.container.as_ref().map(|container| container.image.clone())),
        ("Mounts", spec.container.map(|container| excerpt(&container.mounts.join(","), 2_000))),
        ("Output", Some(spec.output)),
        ("Errors", Some(spec.error)),
        ("Submitted", time(job.submitted_at)),
        ("Not before", time(job.not_before)),
        ("Starts by", time(job.starts_by)),
        ("Promised by", time(job.promised_by)),
        ("Started", time(job.started_at)),
        ("Stalled since", time(job.stalled_since)),
        ("Lease ends", time(job.lease_ends_at)),
        ("Ended", time(job.ended_at)),
    ];
    let facts = facts.into_iter().chain(super::usage::facts(job.usage));
    table(&[], facts.filter_map(|(label, fact)| Some(vec![label.into(), fact.filter(|fact| !fact.is_empty())?])))?;
    if let Some(spec) = job.spec.as_ref().filter(|spec| !spec.roles.is_empty()) {
        line("")?;
        roles::print(spec)?;
    }
    if job.attempts.is_empty() {
        return Ok(());
    }

    line("")?;
    parts::print_nodes(job)?;
    parts::print_stops(job)?;
    parts::print_sizes(job)?;
    super::goodput::print(job)?;

    line("")?;
    let attempts = job.attempts.iter().map(|attempt| {
        let successor = attempt.preempted_by.map(|id| format!(" by job {id}"));
        let cause = successor.or_else(|| Some(format!(" {}", attempt.resized.as_ref()?))).unwrap_or_default();
        vec![
            attempt.attempt.to_string(),
            or_dash(outcome(attempt)) + &cause,
            or_dash(span(attempt.lease)),
            or_dash(time(attempt.stopped_at)),
            excerpt(&attempt.nodes, 60),
            or_dash(first_failure(attempt)),
        ]
    });
    table(&["ATTEMPT", "OUTCOME", "LEASE", "STOPPED", "NODES", "FIRST FAILURE"], attempts)?;
    match quote_last_lines(job).join("\n") {
        quote if quote.is_empty() => Ok(()),
        quote => line(format_args!("\n{quote}")),
    }
}
