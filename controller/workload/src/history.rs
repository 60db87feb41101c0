//! The output of `rackem jobs --all --json`: a cluster's own history.

use jiff::Timestamp;
use rackem_state::{Resize, Restart};
use serde_json::{Deserializer, Value};

use crate::logged::{Growth, Logged, NEVER_RAN, NO_GPUS, UNFINISHED};
use crate::notes::{Bad, Notes, checked_name, quote};
use crate::{Error, MAX_SECONDS};

/// One object of the array, and the name to blame it by.
struct Fields<'a> {
    value: &'a Value,
    owner: &'a str,
}

impl<'a> Fields<'a> {
    fn bad(&self, key: &str, cause: impl Into<String>) -> Bad {
        Bad { column: format!("{} ({key})", self.owner), cause: cause.into() }
    }

    fn get<T>(&self, key: &str, what: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>, Bad> {
        let wrong = |value: &Value| {
            self.bad(key, format!("{} is not {what}", quote(&value.as_str().map_or(value.to_string(), String::from))))
        };
        let given = Some(&self.value[key]).filter(|value| !value.is_null());
        given.map(|value| read(value).ok_or_else(|| wrong(value))).transpose()
    }

    fn needed<T>(&self, key: &str, value: Option<T>) -> Result<T, Bad> {
        value.ok_or_else(|| self.bad(key, "it is missing"))
    }

    fn number<T: TryFrom<i64>>(&self, key: &str) -> Result<Option<T>, Bad> {
        self.get(key, "a whole number in its range", |value| {
            let is_whole = |number: &f64| number.fract() == 0.0 && number.abs() < 1e15;
            value.as_i64().or_else(|| Some(value.as_f64().filter(is_whole)? as i64))?.try_into().ok()
        })
    }

    /// In milliseconds.
    fn time(&self, key: &str) -> Result<Option<i64>, Bad> {
        self.get(key, "an RFC 3339 time", |value| value.as_str()?.parse().ok().map(Timestamp::as_millisecond))
    }

    fn name(&self, key: &str) -> Result<Option<String>, Bad> {
        let name = self.get(key, "text", Value::as_str)?.map(str::trim).filter(|name| !name.is_empty());
        name.map(checked_name).transpose().map_err(|cause| self.bad(key, cause))
    }

    fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>, Bad> {
        let words = Vec::from_iter(choices.iter().map(|(word, _)| *word)).join(" or ");
        self.get(key, &words, |value| {
            choices.iter().find(|(word, _)| value.as_str() == Some(*word)).map(|(_, own)| *own)
        })
    }

    fn list(&self, key: &str) -> Result<&'a [Value], Bad> {
        self.needed(key, self.get(key, "a list", |value| value.as_array().map(Vec::as_slice))?)
    }
}

struct Entry {
    job: Logged,
    stretches: Vec<Stretch>,
}

/// A time in which a job ran at one size.
#[derive(Clone, Copy)]
struct Stretch {
    from: i64,
    /// `None` if it is still running.
    until: Option<i64>,
    /// `None` if the job is replayed at one size.
    nodes: Option<u32>,
}

/// The least size and the growth of a job that resizes. One with roles has no range of its own.
fn range(fields: &Fields) -> Result<Option<(u32, Growth)>, Bad> {
    let resize = fields.choice("resize", &[("live", Resize::Live), ("restart", Resize::Restart)])?;
    let (least, most) = (fields.number::<u32>("min_nodes")?, fields.number::<u32>("max_nodes")?);
    Ok(match (resize, least, most) {
        (Some(resize), Some(least), Some(max_nodes)) if (1..max_nodes).contains(&least) => {
            Some((least, Growth { resize, max_nodes }))
        }
        _ => None,
    })
}

/// How many nodes a job had from some time on.
struct Size {
    at: i64,
    nodes: u32,
}

/// Oldest first.
fn sizes(job: &Fields) -> Result<Vec<Size>, Bad> {
    let size = |value| {
        let own = Fields { value, ..*job };
        Ok(Size { at: own.needed("at", own.time("at")?)?, nodes: own.needed("nodes", own.number("nodes")?)? })
    };
    let mut sizes = job.list("sizes")?.iter().map(size).collect::<Result<Vec<_>, Bad>>()?;
    sizes.sort_by_key(|size| size.at);
    Ok(sizes)
}

/// Cuts a whole attempt where its size changed. The oldest size stands for those that the record no longer has.
fn by_size(whole: Stretch, sizes: &[Size]) -> Vec<Stretch> {
    let (earlier, later) = sizes.split_at(sizes.partition_point(|size| size.at <= whole.from));
    let first = earlier.last().or_else(|| later.iter().find(|size| size.nodes > 0));
    let mut last = Stretch { nodes: first.map(|size| size.nodes), ..whole };
    let mut stretches = Vec::new();
    for size in later.iter().take_while(|size| whole.until.is_none_or(|end| size.at < end)) {
        stretches.push(Stretch { until: Some(size.at), ..last });
        (last.from, last.nodes) = (size.at, Some(size.nodes));
    }
    stretches.push(last);
    stretches
}

/// `latest` is kept at the latest time in the file, which stands for when it was written.
fn entry(fields: &Fields, line: usize, latest: &mut i64, notes: &mut Notes) -> Result<Option<Entry>, Bad> {
    let id = fields.needed("id", fields.number::<u64>("id")?)?;
    let fields = Fields { owner: &format!("job {id}"), ..*fields };
    let submitted = fields.needed("submitted_at", fields.time("submitted_at")?)?;
    *latest = submitted.max(*latest);
    let range = range(&fields)?;
    let sizes = if range.is_some() { sizes(&fields)? } else { Vec::new() };
    let (mut starts, mut stretches) = (0, Vec::new());
    for value in fields.list("attempts")? {
        let attempt = Fields { value, ..fields };
        // The grace is no work, and the simulator adds its own.
        let last = if value["stopped_at"].is_null() { "ended_at" } else { "stopped_at" };
        let (Some(start), end) = (attempt.time("started_at")?, attempt.time(last)?) else { continue };
        if end.is_some_and(|end| end < start) {
            return Err(attempt.bad(last, "it is before started_at"));
        }
        stretches.extend(by_size(Stretch { from: start, until: end, nodes: None }, &sizes));
        starts += 1;
    }
    *latest = stretches.iter().map(|stretch| stretch.until.unwrap_or(stretch.from)).fold(*latest, i64::max);
    // A role with no GPUs names its host again.
    let (mut nodes, mut gpus, mut names) = (0, 0, std::collections::BTreeSet::new());
    for value in fields.list("nodes")?.iter().filter(|node| node["extra"] != true) {
        nodes += u32::from(value["name"].as_str().is_none_or(|name| names.insert(name)));
        gpus += Fields { value, ..fields }.list("gpus")?.len();
    }
    if starts == 0 || gpus == 0 {
        notes.tally(line, if starts == 0 { NEVER_RAN } else { NO_GPUS });
        return Ok(None);
    }
    // A segment that waits for nodes is not listed.
    if let Some((least, _)) = range {
        (nodes, gpus) = (least, gpus / nodes as usize * least as usize);
    }
    let restarts = [("gang", None), ("segment", Some(Restart::Segment)), ("node", Some(Restart::Node))];
    let job = Logged {
        id: Some(id),
        line,
        submitted: submitted.div_euclid(1_000),
        account: fields.name("account")?,
        user: fields.name("user")?,
        gpus: gpus as u32,
        nodes,
        segment: fields.number("segment")?,
        runtime_s: 0,
        was_requeued: starts > 1,
        min_runtime_s: fields.number::<u64>("min_runtime_s")?.map(|lease| lease.min(MAX_SECONDS)),
        time_limit_s: fields.number("time_limit_s")?,
        priority: fields.number("priority")?.unwrap_or(0),
        growth: range.map(|(_, growth)| growth),
        restart: fields.choice("restart", &restarts)?.flatten(),
    };
    Ok(Some(Entry { job, stretches }))
}

/// Takes one job at a time, so that each has a line, and a month of them never lies in memory as JSON.
pub fn read(text: &str, notes: &mut Notes) -> Result<Vec<Logged>, Error> {
    let lines_in = |text: &str| text.bytes().filter(|byte| *byte == b'\n').count();
    let (mut rest, mut line, mut is_open) = (text, 1, false);
    let (mut entries, mut latest) = (Vec::new(), i64::MIN);
    for place in 1.. {
        // Between jobs lie commas and an array's brackets. `jq` leaves out both.
        let (between, next) =
            rest.split_at(rest.find(|c: char| !c.is_whitespace() && !"[],".contains(c)).unwrap_or(rest.len()));
        line += lines_in(between);
        is_open = between.rfind(['[', ']']).map_or(is_open, |at| between[at..].starts_with('['));
        let mut values = Deserializer::from_str(next).into_iter::<Value>();
        let Some(value) = values.next() else { break };
        let value = value.map_err(|error| {
            let cause = error.to_string();
            let cause = cause.split(" at line ").next().unwrap_or_default();
            notes.fatal_at(line + error.line().saturating_sub(1), format!("entry {place} is not JSON: {cause}"))
        })?;
        let entry = entry(&Fields { value: &value, owner: &format!("entry {place}") }, line, &mut latest, notes);
        notes.take(&mut entries, line, entry)?;
        line += lines_in(&next[..values.byte_offset()]);
        rest = &next[values.byte_offset()..];
    }
    if is_open {
        return Err(notes.fatal_at(line, "it ends before the closing ], so it has been cut short"));
    }
    let jobs = entries.into_iter().map(|Entry { job, stretches }| {
        if stretches.iter().any(|stretch| stretch.until.is_none()) {
            notes.tally(job.line, UNFINISHED);
        }
        let node_ms = |Stretch { from, until, nodes }: Stretch| {
            u128::from(until.unwrap_or(latest).abs_diff(from)) * u128::from(nodes.unwrap_or(job.nodes))
        };
        let runtime_s = stretches.into_iter().map(node_ms).sum::<u128>().div_ceil(u128::from(job.nodes) * 1_000);
        Logged { runtime_s: runtime_s.try_into().unwrap_or(u64::MAX), ..job }
    });
    Ok(jobs.collect())
}
