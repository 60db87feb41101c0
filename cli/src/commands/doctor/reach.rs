//! Whether each controller answers from here, and what its clock says. Health probes need no token.

use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use rackem_client::Code;
use rackem_proto::dial::{Dialer, describe};
use rackem_proto::node::PingRequest;
use rackem_proto::node::node_link_client::NodeLinkClient;
use rackem_text::count;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::report::{Report, Status};

const PATIENCE: Duration = Duration::from_secs(10);
const TOLERATED_SKEW_S: i64 = 5;

pub struct Answer {
    pub is_healthy: bool,
    /// How many seconds its clock is ahead of ours, at least.
    pub skew: Option<i64>,
}

pub type Answers = Vec<(String, Result<Answer, String>)>;

pub async fn ask(dialer: &Dialer, address: &str) -> Result<Answer, String> {
    let unix = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_secs() as i64);
    let call = async {
        let channel = dialer.endpoint(address)?.connect().await.map_err(|error| describe(&error))?;
        let sent = unix(SystemTime::now());
        let answer = HealthClient::new(channel).check(HealthCheckRequest::default()).await;
        let (answer, received) = (answer.map_err(|status| describe(&status))?, unix(SystemTime::now()).max(sent));
        let date = answer.metadata().get("date").and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok());
        let skew = date.map(unix).map(|theirs| theirs - theirs.clamp(sent, received));
        Ok(Answer { is_healthy: answer.get_ref().status() == ServingStatus::Serving, skew })
    };
    tokio::time::timeout(PATIENCE, call).await.unwrap_or_else(|_| Err("it does not answer".into()))
}

/// Why the cluster turns away the node whose certificate the dialer shows, if it does. Only the leader is sure, so all are asked.
pub async fn refusal_of_node(dialer: &Dialer, answers: &Answers) -> Option<String> {
    let reached = answers.iter().filter(|(_, answer)| answer.is_ok());
    join_all(reached.map(|(address, _)| refusal_by(dialer, address))).await.into_iter().flatten().next()
}

async fn refusal_by(dialer: &Dialer, address: &str) -> Option<String> {
    let call = async {
        let channel = dialer.endpoint(address).ok()?.connect().await.ok()?;
        NodeLinkClient::new(channel).ping(PingRequest {}).await.err()
    };
    let status = tokio::time::timeout(PATIENCE, call).await.ok()??;
    (status.code() == Code::Unauthenticated).then(|| status.message().to_owned())
}

pub async fn ask_all(dialer: &Dialer, endpoints: &[String]) -> Answers {
    join_all(endpoints.iter().map(async |address| (address.clone(), ask(dialer, address).await))).await
}

/// Gives whether any controller answered.
pub fn check(report: &mut Report, answers: &Answers) -> bool {
    let answered = || answers.iter().filter_map(|(address, answer)| Some((address, answer.as_ref().ok()?)));
    let any = answered().next().is_some();
    for (address, cause) in answers.iter().filter_map(|(address, answer)| Some((address, answer.as_ref().err()?))) {
        let fix = match cause.to_lowercase().contains("certificate") {
            true => "see that both hosts have the same cluster's ca.pem, and that their clocks are right",
            false => "start that controller and open its port to this host, or correct `endpoints`",
        };
        report.flag(
            if any { Status::Warning } else { Status::Failed },
            "reach",
            format_args!("{address}: {cause}"),
            fix,
        );
    }
    if any && answered().all(|(_, answer)| !answer.is_healthy) {
        report.fail("reach", "no controller that answers has a leader", "start a majority of the controllers");
    }
    report.otherwise_ok("reach", format_args!("{} answered", count(answers.len(), "controller")));

    let skews = Vec::from_iter(answered().filter_map(|(address, answer)| Some((address, answer.skew?))));
    for (address, skew) in skews.iter().filter(|(_, skew)| skew.abs() > TOLERATED_SKEW_S) {
        let way = if *skew > 0 { "behind" } else { "ahead of" };
        let message = format!("this host is {} s {way} the controller at {address}", skew.abs());
        report.warn("clock", message, "run chrony or systemd-timesyncd on both");
    }
    match skews.len() {
        0 => report.skip("clock", "there is no controller to compare it with"),
        n => report.otherwise_ok("clock", format_args!("within {TOLERATED_SKEW_S} s of {}", count(n, "controller"))),
    }
    any
}
