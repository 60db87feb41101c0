//! The output of Slurm's `sacct --parsable2` or `--parsable`, with whichever columns it was asked for.

mod cells;

use std::collections::BTreeMap;

use rackem_text::count;

use crate::logged::{Logged, NEVER_RAN, NO_GPUS, UNFINISHED};
use crate::notes::{Bad, Notes, quote};
use crate::table::{Row, Table, same_name};
use crate::{Error, GPUS_PER_NODE};

pub const COLUMNS: [&str; 19] = [
    "JobID",
    "JobIDRaw",
    "Cluster",
    "User",
    "Account",
    "State",
    "Submit",
    "Eligible",
    "Start",
    "End",
    "Elapsed",
    "ElapsedRaw",
    "Timelimit",
    "TimelimitRaw",
    "AllocTRES",
    "ReqTRES",
    "NNodes",
    "AllocNodes",
    "SegmentSize",
];
/// Users choose what these hold, and sacct does not escape a `|` in them.
const FREE_TEXT: [&str; 8] =
    ["JobName", "Comment", "AdminComment", "SystemComment", "Constraints", "Extra", "SubmitLine", "WorkDir"];
const EXPORT: &str = "export it with sacct --allusers --allocations --duplicates --parsable2 \
    --format=JobID,JobIDRaw,User,Account,State,Submit,Start,Elapsed,Timelimit,NNodes,AllocTRES";

#[derive(PartialEq)]
enum Entry {
    Skipped(&'static str),
    Attempt(Box<Attempt>),
}

#[derive(PartialEq)]
struct Attempt {
    /// The cluster, the id as written, and the user: ids wrap round.
    of: [String; 3],
    /// Tells a requeue from the same attempt in two exports.
    began: (i64, Option<i64>),
    is_running: bool,
    job: Logged,
}

pub fn read(text: &str, notes: &mut Notes) -> Result<Vec<Logged>, Error> {
    let table =
        Table::find(text, &COLUMNS).ok_or_else(|| notes.fatal(format!("it has no header with | in it; {EXPORT}")))?;
    let has_any = |names: &[&str]| names.iter().any(|name| table.has(name));
    for (is_there, what) in [
        (has_any(&["JobID", "JobIDRaw"]), "JobID"),
        (has_any(&["Submit", "Eligible"]), "Submit"),
        (has_any(&["Elapsed", "ElapsedRaw"]) || (table.has("Start") && table.has("End")), "Elapsed, nor Start and End"),
        (has_any(&["AllocTRES", "ReqTRES", "NNodes", "AllocNodes"]), "AllocTRES or NNodes"),
    ] {
        if !is_there {
            return Err(notes.fatal_at(table.line, format!("the header has no {what}; {EXPORT}")));
        }
    }
    if !has_any(&["AllocTRES", "ReqTRES"]) {
        notes.warn(format!("it has no AllocTRES, so each job is given {GPUS_PER_NODE} GPUs on each of its nodes"));
    }

    let keep = |entry: Entry, line: usize, notes: &mut Notes| match entry {
        Entry::Skipped(why) => {
            notes.tally(line, why);
            None
        }
        Entry::Attempt(attempt) => Some(*attempt),
    };
    let mut attempts = Vec::new();
    if table.delimiter == b'|' {
        for row in table.plain_rows() {
            let attempt = aligned(&row).map(|entry| keep(entry, row.line, notes));
            notes.take(&mut attempts, row.line, attempt)?;
        }
    } else {
        attempts = table.read(notes, |row, notes| Ok(keep(entry(row)?, row.line, notes)))?;
    }
    Ok(join(attempts, notes))
}

/// A row with too many cells has a `|` in some free text. Each such column is tried, and only one reading may make sense.
fn aligned(row: &Row) -> Result<Entry, Bad> {
    let (headings, cells) = (&row.table.headings, row.cells.len());
    let misfit = |what: &str| Bad {
        column: format!("column {}", cells.min(headings.len()) + 1),
        cause: format!("the row has {} and the header {}{what}", count(cells, "cell"), headings.len()),
    };
    let Some(extra) = cells.checked_sub(headings.len()) else { return Err(misfit("")) };
    if extra == 0 {
        return entry(row);
    }
    let free = (0..headings.len()).filter(|place| FREE_TEXT.iter().any(|name| same_name(name, &headings[*place])));
    let without = |place: usize| Row { cells: [&row.cells[..place], &row.cells[place + extra..]].concat(), ..*row };
    let mut readings: Vec<Entry> = free.filter_map(|place| entry(&without(place)).ok()).collect();
    readings.dedup();
    let only = readings.pop().filter(|_| readings.is_empty());
    only.ok_or_else(|| misfit("; if a name or a comment has a | in it, export the jobs without that column"))
}

fn entry(row: &Row) -> Result<Entry, Bad> {
    let first_of = |names: [&'static str; 2]| if row.table.has(names[0]) { names[0] } else { names[1] };
    let id_column = first_of(["JobID", "JobIDRaw"]);
    let id = row.needed(id_column, row.text(id_column))?;
    if !id.starts_with(|c: char| c.is_ascii_digit()) {
        return Err(row.bad(id_column, format!("{} is not a job id", quote(id))));
    } else if id.contains('.') {
        return Ok(Entry::Skipped("skipped: job steps"));
    }

    let (start, end) = (cells::time(row, "Start")?, cells::time(row, "End")?);
    // The simulator has no dependencies and no holds, so a job arrives when it could first have started.
    let submitted = cells::time(row, "Submit")?.max(cells::time(row, "Eligible")?);
    let submitted = submitted.ok_or_else(|| row.bad(first_of(["Submit", "Eligible"]), "it has no time"))?;
    let runtime_s = match (row.seconds("ElapsedRaw")?, cells::duration(row, "Elapsed")?, start, end) {
        (Some(seconds), ..) | (_, Some(seconds), ..) => seconds,
        (.., Some(start), Some(end)) => (end - start).try_into().map_err(|_| row.bad("End", "it is before Start"))?,
        (.., Some(_), None) => return Ok(Entry::Skipped("skipped: no Elapsed, and no End yet")),
        (.., None, _) => 0,
    };
    let state = row.text("State").unwrap_or_default().to_uppercase();
    let has_no_start = row.table.has("Start") && start.is_none();
    if has_no_start || (runtime_s == 0 && !["COMPLETED", "FAILED"].contains(&state.as_str())) {
        return Ok(Entry::Skipped(NEVER_RAN));
    }

    let tres = if row.text("AllocTRES").is_some() { "AllocTRES" } else { "ReqTRES" };
    let (gpus, nodes) = cells::resources(row, tres)?;
    let nodes = nodes.or(cells::count(row, first_of(["NNodes", "AllocNodes"]))?).unwrap_or(0);
    let counts_gpus = row.table.has("AllocTRES") || row.table.has("ReqTRES");
    let gpus = if counts_gpus { gpus } else { nodes.saturating_mul(GPUS_PER_NODE) };
    if gpus == 0 {
        return Ok(Entry::Skipped(NO_GPUS));
    }
    let job = Logged {
        id: row.text("JobIDRaw").unwrap_or(id).parse().ok().filter(|id| *id <= u32::MAX.into()),
        line: row.line,
        submitted,
        account: row.name("Account")?,
        user: row.name("User")?,
        gpus,
        nodes,
        segment: cells::count(row, "SegmentSize")?,
        runtime_s,
        time_limit_s: cells::minutes(row, "TimelimitRaw")?.or(cells::duration(row, "Timelimit")?),
        ..Logged::default()
    };
    let of = [row.text("Cluster"), Some(id), row.text("User")].map(|part| part.unwrap_or_default().to_owned());
    let is_running = state == "RUNNING" || (row.table.has("End") && end.is_none());
    Ok(Entry::Attempt(Box::new(Attempt { of, began: (submitted, start), is_running, job })))
}

/// With `--duplicates`, a job has a row for each time that it was requeued.
fn join(attempts: Vec<Attempt>, notes: &mut Notes) -> Vec<Logged> {
    let mut distinct: BTreeMap<_, (Logged, bool)> = BTreeMap::new();
    for Attempt { of, began, is_running, job } in attempts {
        let key = (of, began);
        let seen = distinct.get(&key).map(|(seen, _)| seen.runtime_s);
        if seen.is_some() {
            notes.tally(job.line, "skipped: listed twice");
        }
        // Of two exports, the later has seen more of it.
        if seen <= Some(job.runtime_s) {
            distinct.insert(key, (job, is_running));
        }
    }
    let mut in_order: Vec<_> = distinct.into_iter().collect();
    in_order.sort_by_key(|(_, (job, _))| job.line);
    let (mut jobs, mut places) = (Vec::<Logged>::new(), BTreeMap::new());
    for ((of, _), (job, is_running)) in in_order {
        if is_running {
            notes.tally(job.line, UNFINISHED);
        }
        let place = *places.entry(of).or_insert(jobs.len());
        if let Some(first) = jobs.get_mut(place) {
            notes.tally(job.line, "joined to another attempt of the same job");
            first.join(&job);
        } else {
            jobs.push(job);
        }
    }
    jobs
}
