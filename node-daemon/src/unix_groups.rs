//! Tells the leader who is in the Unix groups that it asks a login host about.

use std::time::Duration;

use rackem_proto::node::AwaitGroupQuestionRequest;
use rackem_unix_groups::Directory;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tonic::{Code, Response, Status};

use crate::certificate::Certificate;

/// The leader answers within 2 s, with a question or without one.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const AFTER_NO_LEADER: Duration = Duration::from_secs(1);
const AFTER_REFUSAL: Duration = Duration::from_secs(10);

/// Never returns. It is always calling, so it is also what finds that the CA has been rotated, and tells `doubts`.
pub async fn answer_questions(certificate: &Certificate, doubts: &Notify) {
    let mut directory = Directory::default();
    loop {
        match answer_one_leader(certificate, doubts, &mut directory).await {
            Ok(()) => {}
            Err(status) if status.code() == Code::Unavailable => {
                doubts.notify_one();
                sleep(AFTER_NO_LEADER).await;
            }
            // A controller of an earlier release has no groups to ask about.
            Err(status) if status.code() == Code::Unimplemented => sleep(AFTER_REFUSAL).await,
            Err(status) => {
                tracing::warn!("cannot report the Unix groups: {}", status.message());
                sleep(AFTER_REFUSAL).await;
            }
        }
    }
}

/// Keeps one connection, until that fails or the certificate changes.
async fn answer_one_leader(
    certificate: &Certificate,
    doubts: &Notify,
    directory: &mut Directory,
) -> Result<(), Status> {
    let dialer = certificate.dialer.subscribe();
    let found = certificate.ask(|mut leader| async move {
        let first = leader.await_group_question(AwaitGroupQuestionRequest {}).await?;
        Ok(Response::new((leader, first.into_inner())))
    });
    let (mut leader, mut asked) = found.await?;
    loop {
        if asked.is_behind {
            doubts.notify_one();
        }
        if let Some(question) = asked.question {
            let report = directory.look_up(&question).await.map_err(|error| Status::internal(error.to_string()))?;
            answer_to(leader.report_groups(report)).await?;
        }
        if dialer.has_changed().unwrap_or(true) {
            return Ok(());
        }
        asked = answer_to(leader.await_group_question(AwaitGroupQuestionRequest {})).await?;
    }
}

/// A connection that breaks or hangs counts as a lost leader.
async fn answer_to<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, Status> {
    match timeout(CALL_TIMEOUT, call).await {
        Ok(Ok(answer)) => Ok(answer.into_inner()),
        Ok(Err(refusal)) if std::error::Error::source(&refusal).is_none() => Err(refusal),
        Ok(Err(_)) | Err(_) => Err(Status::unavailable("the leader does not answer")),
    }
}
