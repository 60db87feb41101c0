//! A record's attempts as CSV.

use std::io::{self, Write};

use rackem_state::Time;

use crate::{Record, Run};

/// A row for each attempt, and a `waiting` row for each promise that is still open. Times are whole seconds.
pub fn write_runs(record: &Record, out: &mut dyn Write) -> io::Result<()> {
    let seconds = |time: Time| time.0 / 1_000;
    writeln!(out, "job,attempt,start_s,stop_s,end_s,outcome,promised_s,nodes")?;
    for job in &record.jobs {
        for Run { attempt, start, stop, end, outcome, promised, nodes, .. } in &job.runs {
            let [start, stop, end] = [*start, *stop, *end].map(seconds);
            let promised = promised.map(|time| seconds(time).to_string()).unwrap_or_default();
            // No node's name needs quoting.
            let names: Vec<&str> = nodes.iter().map(|node| record.nodes[*node as usize].name.as_str()).collect();
            let (outcome, names) = (outcome.name(), names.join(" "));
            writeln!(out, "{},{attempt},{start},{stop},{end},{outcome},{promised},{names}", job.id)?;
        }
        if let Some(promised) = job.promised {
            let attempt = job.runs.last().map_or(0, |run| run.attempt) + 1;
            writeln!(out, "{},{attempt},,,,waiting,{},", job.id, seconds(promised))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Job, Node, Outcome};

    #[test]
    fn attempts_and_open_promises_each_get_a_row() {
        let node =
            |name: &str| Node { name: name.parse().unwrap(), block: "r1".parse().unwrap(), gpus: 4, joined: Time(0) };
        let run = Run {
            attempt: 1,
            start: Time(5_000),
            stop: Time(65_000),
            end: Time(95_000),
            outcome: Outcome::Preempted,
            nodes: vec![1, 0],
            ..Run::default()
        };
        let job = Job { id: 7, runs: vec![run], promised: Some(Time(900_000)), ..Job::default() };
        let record = Record { nodes: vec![node("a"), node("b")], jobs: vec![job, Job::default()], ..Record::default() };
        let mut out = Vec::new();
        write_runs(&record, &mut out).unwrap();
        let rows: Vec<&str> = str::from_utf8(&out).unwrap().lines().skip(1).collect();
        assert_eq!(rows, ["7,1,5,65,95,preempted,,b a", "7,2,,,,waiting,900,"]);
    }
}
