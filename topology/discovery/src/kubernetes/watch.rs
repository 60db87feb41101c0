//! Follows a collection for ever, and says when something that matters has happened to it.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::StreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use tokio::time::sleep;

use super::patient::cause;
use super::{Cluster, Collection, Object, Selector};
use crate::Nudge;

/// Between tries, once the quick ones have failed.
const LONG_PAUSE: Duration = Duration::from_secs(30);

/// Whether an object, now and before, differs in a way that matters.
pub type Differs<'a> = &'a (dyn Fn(&Object, &Object) -> bool + Sync);

fn describe(error: &watcher::Error) -> String {
    use watcher::Error::{InitialListFailed, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => cause(error),
        other => other.to_string(),
    }
}

impl Cluster {
    /// Nudges when an object comes, goes or `differs`, and after any time in which it could not have known.
    pub async fn watch(&self, collection: &Collection, selector: &Selector, differs: Differs<'_>, nudge: &Nudge) {
        let (path, mut failures) = (collection.path(), 0);
        loop {
            let cause = match self.clients().await {
                Ok(clients) => follow(&clients.calls, collection, selector, differs, nudge, &mut failures).await,
                Err(error) => error.message,
            };
            tracing::warn!("the watch of {path} will start again: {cause}");
            failures += 1;
            if !self.patient.patience.wait(failures, None).await {
                sleep(LONG_PAUSE).await;
            }
        }
    }
}

/// Lists the objects and follows them, until the first failure. Gives its cause.
async fn follow(
    client: &kube::Client,
    collection: &Collection,
    selector: &Selector,
    differs: Differs<'_>,
    nudge: &Nudge,
    failures: &mut u32,
) -> String {
    let path = collection.path();
    let mut events = watcher(collection.api(client), watcher::Config::default().labels(&selector.0)).boxed();
    let mut known = BTreeMap::<String, Object>::new();
    while let Some(event) = events.next().await {
        match event {
            Err(error) => return describe(&error),
            Ok(Event::Init) => known.clear(),
            Ok(Event::InitApply(object)) => _ = known.insert(object.name().into(), object),
            Ok(Event::InitDone) => nudge(&format!("the watch of {path} started")),
            Ok(Event::Apply(object)) => {
                *failures = 0;
                match known.get(object.name()) {
                    None => nudge(&format!("{path}/{} came", object.name())),
                    Some(old) if differs(&object, old) => nudge(&format!("{path}/{} changed", object.name())),
                    Some(_) => {}
                }
                known.insert(object.name().into(), object);
            }
            Ok(Event::Delete(object)) => {
                known.remove(object.name());
                nudge(&format!("{path}/{} went", object.name()));
            }
        }
    }
    "the server has ended it".into()
}
