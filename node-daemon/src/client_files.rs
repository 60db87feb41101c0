//! Keeps the running attempts' client files in step with the token and the CA that the leader gives for each.

use std::sync::Arc;
use std::time::Duration;

use rackem_disk::record;
use rackem_proto::node as pb;
use rackem_supervisor::{Id, client_file};
use tokio::time::{Instant, timeout};

use crate::host::Host;

const RETRY: Duration = Duration::from_secs(1);
/// A launch that has no plan by then has ended, or was never begun.
const PLAN_PATIENCE: Duration = Duration::from_secs(60);

/// Never returns.
pub async fn keep_current(host: Arc<Host>) {
    let mut changes = host.keys.subscribe();
    loop {
        let (pb::Keys { ca, mut tokens, .. }, since) = (changes.borrow_and_update().clone(), Instant::now());
        loop {
            tokens.retain(|wanted| !update(&host, wanted, &ca).unwrap_or_else(|| since.elapsed() > PLAN_PATIENCE));
            let pause = if tokens.is_empty() { Duration::MAX } else { RETRY };
            if timeout(pause, changes.changed()).await.is_ok() {
                break;
            }
        }
    }
}

/// Gives whether it is done, or `None` if the launch has no plan.
fn update(host: &Host, wanted: &pb::LaunchToken, ca: &str) -> Option<bool> {
    let id = Id::from(wanted.id);
    let plan: pb::Plan = record::load(&host.attempt(id).plan()).ok()?;
    let updated = client_file::update(&plan, &wanted.token, ca);
    Some(updated.inspect_err(|error| tracing::warn!(%id, %error, "cannot replace the client file")).unwrap_or(false))
}
