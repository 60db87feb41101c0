//! Follows a collection for ever, and says when something that matters has happened to it.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::client::{Call, MAX_ANSWER_BYTES, accepted, target};
use super::{Cluster, Detail, Object, Selector};
use crate::{Error, Nudge, Result, web};

/// The server is asked to end each stream after this long, so a longer silence is a dead connection.
const STREAM_LIFE: Duration = Duration::from_secs(240);
/// Between tries, once the quick ones have failed.
const LONG_PAUSE: Duration = Duration::from_secs(30);

/// Whether an object, now and before, differs in a way that matters.
pub type Differs<'a> = &'a (dyn Fn(&Object, &Object) -> bool + Sync);

#[derive(Deserialize)]
#[serde(tag = "type", content = "object", rename_all = "UPPERCASE")]
enum Event {
    Added(Object),
    Modified(Object),
    Deleted(Object),
    Bookmark(Object),
    Error(Value),
}

struct Watch<'a> {
    path: &'a str,
    differs: Differs<'a>,
    nudge: &'a Nudge,
    known: BTreeMap<String, Object>,
    version: String,
}

impl Watch<'_> {
    fn note(&mut self, line: &[u8]) -> Result<()> {
        let (object, verb) = match serde_json::from_slice(line).map_err(Error::upstream)? {
            Event::Error(status) => return Err(Error::upstream(&status["message"])),
            Event::Bookmark(object) => (object, None),
            Event::Deleted(object) => {
                self.known.remove(object.name());
                (object, Some("went"))
            }
            Event::Added(object) | Event::Modified(object) => {
                let old = self.known.insert(object.name().into(), object.clone());
                let verb = old.map_or(Some("came"), |old| (self.differs)(&object, &old).then_some("changed"));
                (object, verb)
            }
        };
        verb.inspect(|verb| (self.nudge)(&format!("{}/{} {verb}", self.path, object.name())));
        self.version = object.metadata.resource_version;
        Ok(())
    }

    async fn read(&mut self, body: axum::body::Body, silence: Duration) -> Result<()> {
        let (mut chunks, mut line) = (body.into_data_stream(), Vec::new());
        while let Some(chunk) = timeout(silence, chunks.next()).await.map_err(|_| Error::upstream("it went silent"))? {
            let chunk = chunk.map_err(|error| Error::upstream(web::innermost(&error)))?;
            for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
                line.extend(piece);
                if line.ends_with(b"\n") {
                    self.note(&std::mem::take(&mut line))?;
                } else if line.len() > MAX_ANSWER_BYTES {
                    return Err(Error::upstream(format!("an event is over {} MiB", MAX_ANSWER_BYTES >> 20)));
                }
            }
        }
        Ok(())
    }
}

impl Cluster {
    /// Nudges when an object comes, goes or `differs`, and after any time in which it could not have known.
    pub async fn watch(&self, path: &str, selector: &Selector, differs: Differs<'_>, nudge: &Nudge) {
        let mut failures = 0;
        loop {
            let started = Instant::now();
            let Err(error) = self.follow(path, selector, differs, nudge).await;
            tracing::warn!("the watch of {path} will start again: {error}");
            failures = if started.elapsed() > STREAM_LIFE { 1 } else { failures + 1 };
            if !self.patience.wait(failures, None).await {
                sleep(LONG_PAUSE).await;
            }
        }
    }

    async fn follow(&self, path: &str, selector: &Selector, differs: Differs<'_>, nudge: &Nudge) -> Result<Infallible> {
        let (objects, version) = self.snapshot(path, selector, Detail::Whole).await?;
        let known = objects.into_iter().map(|object| (object.name().into(), object)).collect();
        let mut watch = Watch { path, differs, nudge, known, version };
        let (life, mut after_gap) = (STREAM_LIFE.as_secs().to_string(), true);
        loop {
            let fixed = [("watch", "1"), ("allowWatchBookmarks", "true"), ("timeoutSeconds", &life)];
            let from = [("labelSelector", &*selector.0), ("resourceVersion", &watch.version)];
            let target = target(path, &[&fixed[..], &from].concat());
            let call = Call::get(&target, Detail::Whole);
            let response = self.send(&call).await?;
            if !response.status().is_success() {
                return Err(accepted(self.finish(&call, response).await?).err().expect("the status is a failure"));
            }
            // Not before now, or a server that lists and refuses to watch would cause a nudge at every try.
            if std::mem::take(&mut after_gap) {
                nudge(&format!("the watch of {path} started"));
            }
            watch.read(response.into_body(), STREAM_LIFE + self.patience.timeout).await?;
            self.patience.wait(1, None).await;
        }
    }
}
