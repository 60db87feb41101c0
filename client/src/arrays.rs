//! Finding the tasks of arrays, and waiting for them.

use std::cmp::Ordering;

use tonic::Code;

use crate::api::Job;
use crate::{Client, Error, JobFilter, JobRef};

impl Client {
    /// The job id of a task such as `12_3`. A plain id is given back, with no call.
    pub async fn job_id(&self, job: JobRef) -> Result<u64, Error> {
        let Some(index) = job.index else { return Ok(job.id) };
        let missing =
            |cause| Error::Refused { code: Code::NotFound, message: format!("there is no job {job}: {cause}") };
        let first = self.job(job.id).await?.value.array.filter(|task| task.job_id == job.id);
        let array = first.ok_or_else(|| missing(format!("job {} is not an array", job.id)))?;
        // Ids follow indexes, so the first guess is right if those are evenly spaced.
        let (mut low, mut high) = (0, array.count);
        let mut place = (index.saturating_sub(array.min) / array.step.max(1)).min(high.saturating_sub(1));
        while low < high {
            let id = job.id + u64::from(place);
            match self.job(id).await?.value.array.map_or(0, |task| task.index).cmp(&index) {
                Ordering::Equal => return Ok(id),
                Ordering::Less => low = place + 1,
                Ordering::Greater => high = place,
            }
            place = low.midpoint(high);
        }
        Err(missing(format!("array {} has no task {index}", job.id)))
    }

    /// Waits until every task of the array has finished, and gives them. An id that is no array's gives that one job.
    pub async fn wait_array(&self, id: u64) -> Result<Vec<Job>, Error> {
        loop {
            let tasks = self.jobs(&JobFilter { all: true, array: Some(id), ..JobFilter::default() }).await?.value;
            // Tasks start in order, so after the last there are few left to wait for.
            let Some(last) = tasks.iter().rfind(|task| !task.state().is_finished()) else { return Ok(tasks) };
            self.wait(last.id).await?;
        }
    }
}
