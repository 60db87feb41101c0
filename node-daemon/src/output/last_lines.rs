//! Keeps each running launch's last lines at hand for the link, which sends them off the node in case it dies.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rackem_disk::record;
use rackem_proto::node as pb;
use rackem_proto::{LAST_LINES_BYTES_PER_NODE, LAST_LINES_LAUNCHES_PER_NODE};
use rackem_supervisor::Id;
use rackem_supervisor::folder::OUTPUT_INDEX;
use rackem_supervisor::output::{last_lines, readers};
use tokio::task::spawn_blocking;

use crate::host::Host;

const INTERVAL: Duration = Duration::from_secs(2);
/// A file that the user has named may be on a file system that thousands of nodes use.
const NAMED_INTERVAL: Duration = Duration::from_secs(30);

/// Ends soon after the launch's processes have.
pub async fn sample(host: Arc<Host>, id: Id) {
    let (mut own, mut due) = (None, Instant::now());
    loop {
        tokio::time::sleep(INTERVAL).await;
        if !host.attempts().contains_key(&id) {
            break;
        }
        own = own.or_else(|| own_files(&host, id));
        let Some((files, has_named)) = own.clone() else { continue };
        if files.is_empty() || Instant::now() < due || !has_place(&host, id) {
            continue;
        }
        if has_named {
            due = Instant::now() + NAMED_INTERVAL;
        }
        let room = LAST_LINES_BYTES_PER_NODE / host.attempts().len().clamp(1, LAST_LINES_LAUNCHES_PER_NODE);
        // A file that the user has named may be on a file system that hangs.
        let Ok(text) = spawn_blocking(move || last_lines::of_node(&files, room)).await else { break };
        if has_place(&host, id) {
            host.last_lines.send_if_modified(|all| all.insert(id, text.clone()) != Some(text));
        }
    }
    host.last_lines.send_if_modified(|all| all.remove(&id).is_some());
}

fn has_place(host: &Host, id: Id) -> bool {
    let all = host.last_lines.borrow();
    all.len() < LAST_LINES_LAUNCHES_PER_NODE || all.contains_key(&id)
}

/// With whether the user has named any of them. `None` until the tasks have started.
fn own_files(host: &Host, id: Id) -> Option<(Vec<pb::OutputFile>, bool)> {
    let index: pb::OutputIndex = record::load(&host.output().join(id.to_string()).join(OUTPUT_INDEX)).ok()?;
    let launch = record::load::<pb::Plan>(&host.attempt(id).plan()).ok()?.launch?;
    let files = readers::own_files(&launch, &index.files);
    let has_named = files.iter().any(|file| readers::file_pattern(&launch, file.stderr).is_some());
    Some((files, has_named))
}
