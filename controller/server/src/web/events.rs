//! The latest events, or those after a cursor, for the page.

use rackem_proto::api as pb;
use rackem_text::array::JobRef;
use serde_json::{Value, json};
use tonic::Status;

use super::call::Call;
use super::time;

const LATEST: u32 = 200;

/// `behind` says that more than those have happened since the cursor. The page then asks for the latest.
pub async fn events(call: Call) -> Result<Value, Status> {
    let job = Some(call.text("job")).filter(|text| !text.is_empty()).map(str::parse::<JobRef>).transpose();
    let job = job.map_err(|error| Status::invalid_argument(error.0))?;
    let request = pb::WatchEventsRequest {
        user: call.text("user").into(),
        job_id: job.map(|job| job.id),
        task_index: job.and_then(|job| job.index),
        nodes: call.text("nodes").into(),
        kinds: call.text("kinds").split_terminator(',').map(String::from).collect(),
        after: call.text("after").into(),
        last: Some(LATEST),
        ..Default::default()
    };
    let mut pages = call.api().watch_events(call.request(request)).await?.into_inner();
    let (mut events, mut cursor) = (Vec::new(), String::new());
    while let Some(page) = pages.message().await? {
        events.extend(page.events.iter().map(event));
        cursor = page.cursor;
        if !call.text("after").is_empty() && events.len() > LATEST as usize {
            return Ok(json!({"behind": true}));
        }
    }
    Ok(json!({"events": events, "cursor": cursor}))
}

fn event(event: &pb::Event) -> Value {
    json!({
        "at": time(event.at), "kind": event.kind, "target": event.target, "detail": event.detail, "user": event.user,
        "job": event.job_id, "hostlist": event.nodes,
    })
}
