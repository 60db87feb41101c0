//! What one job uses.

use rackem_proto::api as pb;
use tonic::Status;

use super::{Context, jobs, views};
use crate::controller::Reading;
use crate::usage;

pub async fn get(context: Context, request: pb::GetJobUsageRequest) -> Result<pb::GetJobUsageResponse, Status> {
    let (Reading { state, stale }, job) = jobs::read_job(&context, request.job_id).await?;
    let history = context.controller.office().map(|office| office.usage.history(job.id)).unwrap_or_default();
    let live = usage::live(&context.controller, &state, &job);
    Ok(pb::GetJobUsageResponse { history, stale, ..views::usage::by_node(&job, &live) })
}
