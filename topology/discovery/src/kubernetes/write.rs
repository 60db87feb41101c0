//! Sends many changes at once, and carries on past those that the server refuses.

use futures_util::{StreamExt, stream};
use http::StatusCode;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use rackem_text::count;
use serde_json::Value;

use super::client::{failure, status};
use super::{Cluster, Collection};
use crate::error::may_pass;
use crate::{Error, Result};

/// After so many writes in a row have used up their tries, the trouble is the server's.
const MAX_OUTAGES: usize = 64;
const FAILURES_QUOTED: usize = 3;

/// A change to the object with this name.
pub enum Write {
    Create(String, Value),
    /// A JSON merge patch.
    Patch(String, Value),
    Delete(String),
}

/// Gives the call that it made last, and how that went.
async fn send(client: &kube::Client, collection: &Collection, write: Write) -> (String, kube::Result<()>) {
    let (api, path) = (collection.api(client), collection.path());
    let (name, patch) = match write {
        Write::Patch(name, patch) => (name, patch),
        Write::Delete(name) => {
            return (format!("DELETE {path}/{name}"), api.delete(&name, &DeleteParams::default()).await.map(drop));
        }
        Write::Create(name, object) => {
            // `Api::create` takes the type that it reads, and ours has only a few fields.
            let request = kube::core::Request::new(&path).create(&PostParams::default(), object.to_string().into());
            match async { client.request_text(request.map_err(kube::Error::BuildRequest)?).await }.await {
                // Someone was quicker, or the answer to an earlier try was lost.
                Err(error) if status(&error) == Some(StatusCode::CONFLICT) => (name, object),
                created => return (format!("POST {path}"), created.map(drop)),
            }
        }
    };
    let patched = api.patch_metadata(&name, &PatchParams::default(), &Patch::Merge(patch)).await;
    (format!("PATCH {path}/{name}"), patched.map(drop))
}

impl Cluster {
    /// How many objects changed. A failure is reported once the others have been tried.
    pub async fn write_all(&self, writes: Vec<(Collection, Write)>) -> Result<usize> {
        let client = &self.clients().await?.calls;
        let (total, mut done, mut failures, mut outages) = (writes.len(), 0, Vec::new(), 0);
        let calls = stream::iter(writes).map(|(collection, write)| {
            let client = client.clone();
            async move {
                let is_new = matches!(write, Write::Create(..));
                (is_new, send(&client, &collection, write).await)
            }
        });
        let mut answers = calls.buffer_unordered(self.concurrency);
        while outages < MAX_OUTAGES
            && let Some((is_new, (call, outcome))) = answers.next().await
        {
            let is_outage = outcome.as_ref().is_err_and(|error| status(error).is_none_or(may_pass));
            outages = if is_outage { outages + 1 } else { 0 };
            match outcome {
                Ok(()) => done += 1,
                // It has gone since it was listed.
                Err(error) if !is_new && status(&error) == Some(StatusCode::NOT_FOUND) => {}
                Err(error) => failures.push(failure(&call, &error).message),
            }
        }
        if failures.is_empty() {
            return Ok(done);
        }
        failures.sort();
        let ending = if outages == MAX_OUTAGES { ", so the rest were not tried" } else { "" };
        let (failed, quoted) = (failures.len(), failures[..failures.len().min(FAILURES_QUOTED)].join("; "));
        Err(Error::upstream(format!(
            "{done} of {} succeeded and {failed} failed{ending}: {quoted}",
            count(total, "write")
        )))
    }
}
