//! The audit trail, and the events.

use futures_util::stream::BoxStream;

use crate::api::{AuditEntry, Event, ListAuditRequest, WatchEventsRequest};
use crate::calls::rpc;
use crate::connection::{Stub, is_transient, refused};
use crate::streams::{RECONNECT_PAUSE, produce};
use crate::{Client, Error, Read};

impl Client {
    /// Who changed what: the newest `most` entries that pass the request's filters, newest first. For operators.
    ///
    /// To go on from there, ask again with the last entry's id as the `page_token`.
    pub async fn audit(&self, mut request: ListAuditRequest, most: usize) -> Result<Read<Vec<AuditEntry>>, Error> {
        let mut all = Read { value: Vec::new(), stale: false };
        while all.value.len() < most {
            request.page_size = (most - all.value.len()).try_into().unwrap_or(u32::MAX);
            let page = self.read(request.clone(), rpc!(list_audit), |page| page.stale).await?;
            all.value.extend(page.entries);
            all.stale |= page.stale;
            if page.next_page_token.is_empty() {
                break;
            }
            request.page_token = page.next_page_token;
        }
        Ok(all)
    }

    /// What happens, oldest first, with nothing lost or repeated by a failover.
    ///
    /// A reader that falls behind what the cluster keeps gets an event of the kind [`crate::GAP`], and
    /// then goes on. With `follow`, once the stream has begun it waits through any outage of the controllers.
    ///
    /// ```no_run
    /// use futures_util::TryStreamExt;
    /// use rackem_client::api::WatchEventsRequest;
    ///
    /// # async fn example(client: rackem_client::Client) -> Result<(), rackem_client::Error> {
    /// let kinds = vec!["node.down".into(), "job.failed".into()];
    /// let mut events = client.events(WatchEventsRequest { kinds, last: Some(0), follow: true, ..Default::default() });
    /// while let Some(event) = events.try_next().await? {
    ///     println!("{} {}: {}", event.kind, event.target, event.detail);
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub fn events(&self, mut request: WatchEventsRequest) -> BoxStream<'static, Result<Event, Error>> {
        let mut client = self.clone();
        produce(|sink| async move {
            loop {
                let mut pages = client.call(request.clone(), rpc!(watch_events)).await?;
                if request.follow {
                    client = client.with_patience(std::time::Duration::MAX);
                }
                loop {
                    match pages.message().await {
                        Ok(Some(page)) => {
                            for event in page.events {
                                sink.send(event).await;
                            }
                            request.after = page.cursor;
                        }
                        Ok(None) if !request.follow => return Ok(()),
                        Err(status) if !is_transient(&status) => return Err(refused(&status)),
                        Ok(None) | Err(_) => break,
                    }
                }
                tokio::time::sleep(RECONNECT_PAUSE).await;
            }
        })
    }
}
