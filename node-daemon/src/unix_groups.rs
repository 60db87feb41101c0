//! Tells the leader who is in the Unix groups that it asks a login host about.

use std::time::Duration;

use rackem_proto::node::{AwaitGroupQuestionRequest, ReportGroupsRequest};
use rackem_unix_groups::Directory;
use tokio::time::sleep;
use tonic::{Code, Status};

use crate::certificate::Certificate;

const AFTER_NO_LEADER: Duration = Duration::from_secs(1);
const AFTER_REFUSAL: Duration = Duration::from_secs(10);

/// Never returns.
pub async fn answer_questions(certificate: &Certificate) {
    let mut directory = Directory::default();
    loop {
        match answer_one(certificate, &mut directory).await {
            Ok(()) => {}
            Err(status) if status.code() == Code::Unavailable => sleep(AFTER_NO_LEADER).await,
            // A controller of an earlier release has no groups to ask about.
            Err(status) if status.code() == Code::Unimplemented => sleep(AFTER_REFUSAL).await,
            Err(status) => {
                tracing::warn!("cannot report the Unix groups: {}", status.message());
                sleep(AFTER_REFUSAL).await;
            }
        }
    }
}

async fn answer_one(certificate: &Certificate, directory: &mut Directory) -> Result<(), Status> {
    let asked =
        certificate.ask(|mut leader| async move { leader.await_group_question(AwaitGroupQuestionRequest {}).await });
    let Some(question) = asked.await?.question else { return Ok(()) };
    let found = directory.look_up(&question).await.map_err(|error| Status::internal(error.to_string()))?;
    let report = &ReportGroupsRequest { question: Some(question), found };
    certificate.ask(|mut leader| async move { leader.report_groups(report.clone()).await }).await?;
    Ok(())
}
