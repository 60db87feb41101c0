//! The Standard Workload Format, version 2.2: comments after `;`, and 18 fields a job, with -1 for unknown.

use std::collections::{BTreeMap, BTreeSet};

use crate::logged::{Logged, NEVER_RAN};
use crate::notes::{Bad, Notes, checked_name, quote};
use crate::{Error, Import};

const FIELDS: usize = 18;

/// A field's number, from 1, and its name.
type Field = (usize, &'static str);

const JOB: Field = (1, "job number");
const SUBMIT: Field = (2, "submit time");
const RUN: Field = (4, "run time");
const ALLOCATED: Field = (5, "allocated processors");
const REQUESTED: Field = (8, "requested processors");
const LIMIT: Field = (9, "requested time");
const STATUS: Field = (11, "status");
const USER: Field = (12, "user");
const GROUP: Field = (13, "group");

pub fn is_job(line: &str) -> bool {
    line.split_whitespace().filter(|field| field.parse::<f64>().is_ok()).count() > FIELDS / 2
}

struct Line<'a>(Vec<&'a str>);

fn bad((number, name): Field, cause: String) -> Bad {
    Bad { column: format!("column {number} ({name})"), cause }
}

impl Line<'_> {
    /// Rounded, since times may have fractions.
    fn number(&self, field: Field) -> Result<Option<u64>, Bad> {
        let text = self.0[field.0 - 1];
        match text.parse::<f64>() {
            Ok(-1.0) => Ok(None),
            Ok(number) if (0.0..1e15).contains(&number) => Ok(Some(number.round() as u64)),
            _ => Err(bad(field, format!("{} is neither -1 nor a number from 0 to 10^15", quote(text)))),
        }
    }

    /// `user7` from 7. Some converters leave real names here.
    fn name(&self, field: Field) -> Result<Option<String>, Bad> {
        let text = self.0[field.0 - 1];
        match text.parse::<f64>().is_ok_and(f64::is_finite) {
            true => Ok(self.number(field)?.map(|number| format!("{}{number}", field.1))),
            false => checked_name(text).map(Some).map_err(|cause| bad(field, cause)),
        }
    }
}

/// A job that was checkpointed has a line for each part, and perhaps one for the whole.
struct Entry {
    job: Logged,
    is_part: bool,
    has_submit: bool,
}

fn entry(line: usize, text: &str, ratio: f64, notes: &mut Notes) -> Result<Option<Entry>, Bad> {
    let fields = Line(text.split_whitespace().collect());
    if fields.0.len() < FIELDS {
        let cause = format!("a job has {FIELDS} fields with spaces between them, and a comment starts with ;");
        return Err(Bad { column: format!("column {}", fields.0.len() + 1), cause });
    } else if fields.0.len() > FIELDS {
        notes.tally(line, "with more than 18 fields, the rest of which are ignored");
    }
    let (submitted, runtime, status) = (fields.number(SUBMIT)?, fields.number(RUN)?, fields.number(STATUS)?);
    let processors = [fields.number(ALLOCATED)?, fields.number(REQUESTED)?].into_iter().flatten().find(|n| *n > 0);
    let job = Logged {
        id: fields.number(JOB)?,
        line,
        submitted: submitted.map_or(i64::MAX, |seconds| seconds as i64),
        account: fields.name(GROUP)?,
        user: fields.name(USER)?,
        // Less a little, or 30 times 0.1 would round up to 4.
        gpus: (processors.unwrap_or(0) as f64 * ratio - 1e-9).ceil().max(1.0) as u32,
        runtime_s: runtime.unwrap_or(0),
        time_limit_s: fields.number(LIMIT)?,
        ..Logged::default()
    };
    let was_cancelled = status == Some(5);
    if runtime.is_none() || (was_cancelled && runtime == Some(0)) {
        notes.tally(line, NEVER_RAN);
    } else if processors.is_none() {
        notes.tally(line, "skipped: no processors");
    } else {
        return Ok(Some(Entry { job, is_part: matches!(status, Some(2..=4)), has_submit: submitted.is_some() }));
    }
    Ok(None)
}

pub fn read(text: &str, import: &Import, notes: &mut Notes) -> Result<Vec<Logged>, Error> {
    let (ratio, mut entries) = (import.gpus_per_processor.unwrap_or(1.0), Vec::new());
    for (line, text) in (1..).zip(text.lines()) {
        let (data, comment) = text.split_once([';', '#']).unwrap_or((text, ""));
        if data.trim().is_empty() {
            compare_sizes(comment, import, notes);
        } else {
            let entry = entry(line, data, ratio, notes);
            notes.take(&mut entries, line, entry)?;
        }
    }

    let wholes: BTreeSet<_> = entries.iter().filter(|entry| !entry.is_part).map(|entry| entry.job.id).collect();
    let (mut jobs, mut first_parts) = (Vec::<Logged>::new(), BTreeMap::<_, usize>::new());
    for Entry { job, is_part, has_submit } in entries {
        if is_part && wholes.contains(&job.id) {
            notes.tally(job.line, "skipped: a part of a job that has a line for the whole");
        } else if let Some(first) = first_parts.get(&job.id).filter(|_| is_part) {
            notes.tally(job.line, "joined to an earlier part of the same job");
            jobs[*first].join(&job);
        } else if !has_submit {
            notes.tally(job.line, "skipped: no submit time");
        } else {
            first_parts.extend(is_part.then_some((job.id, jobs.len())));
            jobs.push(job);
        }
    }
    Ok(jobs)
}

/// A log of CPU cores, replayed at a GPU each, would swamp the cluster.
fn compare_sizes(comment: &str, import: &Import, notes: &mut Notes) {
    let value = comment.split_once(':').filter(|(key, _)| key.trim().eq_ignore_ascii_case("MaxProcs"));
    let processors = value.and_then(|(_, value)| value.split_whitespace().next()?.parse::<u64>().ok());
    if let (Some(processors @ 1..), Some(gpus), None) = (processors, import.cluster_gpus, import.gpus_per_processor)
        && processors != gpus
    {
        notes.warn(format!(
            "its machine had {processors} processors and this cluster has {gpus} GPUs; each processor is taken for a GPU, \
             and --gpus-per-processor {:.6} would scale the jobs to the cluster",
            // Rounded down, so that a job of the whole machine still fits.
            (gpus as f64 / processors as f64 * 1e6).floor() / 1e6
        ));
    }
}
