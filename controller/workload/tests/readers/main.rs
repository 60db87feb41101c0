//! Each reader, on small files as their writers and spreadsheets leave them.

mod history;
mod native;
mod sacct;
mod swf;

use rackem_workload::{Arrival, Error, Import, Parsed, read_jobs};

/// With the format left to the contents.
fn read(text: &str) -> Result<Parsed<Arrival>, Error> {
    read_jobs("log", text.as_bytes(), &Import::default())
}

/// Each job's id, submit time, GPUs, runtime and time limit.
fn outline(parsed: &Parsed<Arrival>) -> Vec<(u64, u64, u32, u64, Option<u64>)> {
    parsed.rows.iter().map(|job| (job.id, job.submit_s, job.gpus, job.runtime_s, job.time_limit_s)).collect()
}

#[track_caller]
fn assert_said(messages: &[impl AsRef<str> + std::fmt::Debug], parts: &[&str]) {
    let each_is_said = parts.iter().all(|part| messages.iter().any(|message| message.as_ref().contains(part)));
    assert!(each_is_said && messages.len() == parts.len(), "{messages:#?}");
}

#[track_caller]
fn assert_refused(text: &str, parts: &[&str]) {
    assert_said(&read(text).unwrap_err().0.lines().collect::<Vec<_>>(), parts);
}

#[test]
fn what_is_in_no_format_is_refused() {
    assert_refused("dear diary\n", &["it is not a Standard Workload Format log"]);
    assert!(read_jobs("log", b"\x1f\x8b\x08", &Import::default()).unwrap_err().0.contains("gunzip"));
    assert_eq!(outline(&read("id,submit_s,gpus,runtime_s\n4,9,1,5\n").unwrap()), [(4, 9, 1, 5, None)]);
}
