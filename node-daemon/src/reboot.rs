//! Runs the reboot program, once for each of an operator's orders.

use std::sync::Arc;

use tokio::sync::watch;

use crate::health::board::{Source, Verdict};
use crate::hooks::{self, once};
use crate::host::Host;
use rackem_supervisor::script;

/// `orders` has an order only while nothing is left on the node that could still end by itself.
pub async fn serve(host: Arc<Host>, mut orders: watch::Receiver<Option<u64>>) {
    loop {
        let order = *orders.borrow_and_update();
        let failure = match order {
            Some(order) => run(&host, order).await.err(),
            None => None,
        };
        host.health.post(Source::Reboot, failure.map(|failure| Verdict::Fault.of("reboot", failure)));
        if orders.changed().await.is_err() {
            return;
        }
    }
}

async fn run(host: &Host, order: u64) -> Result<(), String> {
    let program = host.settings.reboot.as_ref().filter(|program| !script::is_empty(&program.run));
    let program = program.ok_or("it cannot reboot, because node.toml names no `[reboot]` program")?;
    let runs = host.this_boot().join("reboot");
    rackem_disk::private_folder(&runs).map_err(|error| format!("{error:#}"))?;
    tracing::info!(order, "rebooting");
    let script = hooks::describe(&program.run, program.timeout, [("RACKEM_NODE", host.name.clone())]);
    let outcome = once::run(&host.launcher, &runs.join(order.to_string()), script).await;
    if outcome.status == Some(0) { Ok(()) } else { Err(format!("the reboot program failed: {}", outcome.message)) }
}
