//! Posts to the operator's webhook. Many may read what it gets, so it gets only what every user may see.

use anyhow::anyhow;
use http::StatusCode;
use rackem_discovery::{http_client, innermost, retry_after};
use rackem_setup::notify::{NotifySettings, SecretUrl, WebhookFormat};
use rackem_state::Span;
use rackem_text::printable;
use reqwest::{Client, Url};
use serde_json::{Value, json};

use super::SendError;
use super::message::{Audience, Message};
use crate::views::{job_state, timestamp};

/// These speak of the message. Any other failure is the receiver's, or that of its URL, and may be mended.
const FINAL_STATUSES: [StatusCode; 3] =
    [StatusCode::BAD_REQUEST, StatusCode::PAYLOAD_TOO_LARGE, StatusCode::UNPROCESSABLE_ENTITY];

pub struct Webhook {
    client: Client,
    url: Url,
}

impl Webhook {
    pub fn new(url: &SecretUrl) -> anyhow::Result<Webhook> {
        let url = url.0.parse().map_err(|error| anyhow!("controller.toml: notify.webhook: {error}"))?;
        Ok(Webhook { client: http_client().map_err(|error| anyhow!(error.message))?, url })
    }

    /// The answer's body is not read, since it may repeat the URL.
    pub async fn send(&self, settings: &NotifySettings, message: &Message) -> Result<(), SendError> {
        let body = match settings.webhook_format() {
            WebhookFormat::Json => as_json(message),
            WebhookFormat::Slack => for_slack(settings, message),
        };
        let request = self.client.post(self.url.clone()).header("idempotency-key", &message.id).json(&body);
        let answer = request.send().await;
        let answer =
            answer.map_err(|error| SendError::Passing { cause: innermost(&error.without_url()), pause: None })?;
        let cause = format!("the webhook answered {}", answer.status());
        match answer.status() {
            status if status.is_success() => Ok(()),
            status if FINAL_STATUSES.contains(&status) => Err(SendError::Refused { cause }),
            _ => {
                let pause = retry_after(answer.headers()).map(|pause| Span::from(pause.min(Span::MAX.into())));
                Err(SendError::Passing { cause, pause })
            }
        }
    }
}

pub(super) fn as_json(message: &Message) -> Value {
    let notification = &*message.notification;
    let state = job_state(notification.state).as_str_name().trim_start_matches("JOB_STATE_").to_lowercase();
    let one_job = notification.endings.is_none();
    json!({
        "id": message.id,
        "at": timestamp(notification.at).to_string(),
        "occasion": message.occasion(),
        "user": message.user,
        "job": one_job.then_some(notification.job.0),
        "array": notification.task.as_ref().map(|task| task.array.0),
        "index": notification.task.as_ref().filter(|_| one_job).map(|task| task.index),
        "name": notification.name,
        "state": state,
        "attempt": notification.attempt,
        "exit_code": notification.exit_code,
        "nodes": message.nodes(),
        "summary": message.headline(),
        "cause": message.cause(Audience::Everyone),
        "tasks": notification.endings.map(|tasks| json!({
            "completed": tasks.completed, "failed": tasks.failed, "timed_out": tasks.timed_out, "cancelled": tasks.cancelled,
        })),
        "dropped": notification.dropped,
    })
}

/// Someone's text as code, in which it can mention nobody, hide no link and change no format.
fn quoted(text: &str) -> String {
    let escaped = printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    // Services that take Slack's format may act on a bare `@channel`.
    format!("`{}`", escaped.replace('`', "'").replace('@', "@\u{200b}"))
}

pub(super) fn for_slack(settings: &NotifySettings, message: &Message) -> Value {
    let member = settings.slack_members.get(&message.user);
    let owner = member.map_or_else(|| quoted(&message.user), |id| format!("<@{id}>"));
    let mut lines = vec![format!("{owner} {}: {}.", quoted(&message.notification.name), message.headline())];
    lines.extend(message.cause(Audience::Everyone).map(|cause| format!("Cause: {}", quoted(&cause))));
    lines.extend(message.losses());
    lines.push(format!("Id: {}", message.id));
    json!({"text": lines.join("\n"), "unfurl_links": false, "unfurl_media": false})
}
