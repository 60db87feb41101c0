//! Jobs stored apart from their specifications, so that an array's is stored once and shared again when it is read.

use std::sync::{Arc, LazyLock};

use anyhow::Context;
use rackem_proto::store as pb;
use rackem_state::{Job, JobSpec};

use super::Wire;

/// Stands in for the real one, which converting a job would copy.
fn empty_spec() -> pb::JobSpec {
    let shape = pb::Shape { ask: Some(pb::Ask::default()), ..Default::default() };
    let first_step = rackem_proto::node::Step { environment: vec![0; 32], ..Default::default() };
    pb::JobSpec { shape: Some(shape), first_step: Some(first_step), ..Default::default() }
}

pub fn job_without_spec(job: &Job) -> pb::Job {
    static EMPTY: LazyLock<Arc<JobSpec>> =
        LazyLock::new(|| Wire::from_wire(empty_spec()).expect("it has every field that is required"));
    let stored: pb::Job = Job { spec: EMPTY.clone(), ..job.clone() }.to_wire();
    pb::Job { spec: None, ..stored }
}

pub fn job_with_spec(stored: pb::Job, spec: Arc<JobSpec>) -> anyhow::Result<Job> {
    let job = Job::from_wire(pb::Job { spec: Some(empty_spec()), ..stored })?;
    Ok(Job { spec, ..job })
}

/// A sequence of jobs, in which one that has no specification has that of the job before it.
#[derive(Default)]
pub struct SpecRuns {
    last: Option<Arc<JobSpec>>,
}

impl SpecRuns {
    pub fn encode(&mut self, job: &Job) -> pb::Job {
        let last = self.last.replace(job.spec.clone());
        if last.as_ref() == Some(&job.spec) { job_without_spec(job) } else { job.to_wire() }
    }

    /// Equal specifications in a row are shared, even if each job has its own copy.
    pub fn decode(&mut self, stored: pb::Job) -> anyhow::Result<Job> {
        if stored.spec.is_none() {
            return job_with_spec(stored, self.last.clone().context("the first job has no specification")?);
        }
        let mut job = Job::from_wire(stored)?;
        match &self.last {
            Some(last) if *last == job.spec => job.spec = last.clone(),
            _ => self.last = Some(job.spec.clone()),
        }
        Ok(job)
    }
}
