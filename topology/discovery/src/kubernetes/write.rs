//! Sends many changes at once, and carries on past those that the server refuses.

use futures_util::{StreamExt, stream};
use http::{Method, StatusCode};
use rackem_text::count;
use serde_json::Value;

use super::client::{Call, accepted};
use super::{Cluster, Detail};
use crate::error::may_pass;
use crate::web::Answer;
use crate::{Error, Result};

/// After so many writes in a row have used up their tries, the trouble is the server's.
const MAX_OUTAGES: usize = 64;
const FAILURES_QUOTED: usize = 3;

pub enum Write {
    /// An object in this collection.
    Create(String, Value),
    /// A JSON merge patch of the object at this path.
    Patch(String, Value),
    Delete(String),
}

impl Cluster {
    async fn change(&self, method: Method, target: &str, body: Option<&Value>) -> Result<Answer> {
        self.answer(&Call { method, target, body, detail: Detail::Metadata }).await
    }

    /// `None` if the object has gone since it was listed.
    async fn write(&self, write: Write) -> Result<Option<Answer>> {
        let answer = match write {
            Write::Create(collection, object) => {
                let path = format!("{collection}/{}", object["metadata"]["name"].as_str().unwrap_or_default());
                let answer = self.change(Method::POST, &collection, Some(&object)).await?;
                if answer.status != StatusCode::CONFLICT {
                    return Ok(Some(answer));
                }
                // Someone was quicker, or the answer to an earlier try was lost.
                self.change(Method::PATCH, &path, Some(&object)).await?
            }
            Write::Patch(path, patch) => self.change(Method::PATCH, &path, Some(&patch)).await?,
            Write::Delete(path) => self.change(Method::DELETE, &path, None).await?,
        };
        Ok(Some(answer).filter(|answer| answer.status != StatusCode::NOT_FOUND))
    }

    /// How many objects changed. A failure is reported once the others have been tried.
    pub async fn write_all(&self, writes: Vec<Write>) -> Result<usize> {
        let (total, mut done, mut failures, mut outages) = (writes.len(), 0, Vec::new(), 0);
        let mut answers = stream::iter(writes).map(|write| self.write(write)).buffer_unordered(self.concurrency);
        while outages < MAX_OUTAGES
            && let Some(answer) = answers.next().await
        {
            let Some(answer) = answer.transpose() else { continue };
            outages = if answer.as_ref().is_ok_and(|answer| !may_pass(answer.status)) { 0 } else { outages + 1 };
            match answer.and_then(accepted) {
                Ok(_) => done += 1,
                Err(error) => failures.push(error.message),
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
