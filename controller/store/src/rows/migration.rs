//! Moves the rows of a store that keeps them in sled.
//!
//! The new database gets its name only once it is whole and durable, and sled's folder goes only after that. So a
//! crash at any point leaves one of the two complete, and the next start carries on.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail};
use rackem_disk::record;
use rackem_proto::store as pb;

use super::{FLUSHED, Row, Rows};
use crate::codec::SpecRuns;
use crate::db::{self, RowsDb};
use crate::{ROWS, SLED_ROWS};

const PAGE_ROWS: usize = 32;
const WRITING: &str = "migrating rows/ to rows.redb, which is not compressed and can be many times as large";

pub fn run(folder: &Path) -> anyhow::Result<()> {
    let (old, new) = (folder.join(SLED_ROWS), folder.join(ROWS));
    if !old.try_exists()? {
        return Ok(());
    }
    if !new.try_exists()? {
        tracing::info!("moving the history to {}", new.display());
        let partial = folder.join(format!("{ROWS}.new"));
        match std::fs::remove_file(&partial) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
            _ => {}
        }
        if let Err(error) = Rows::create(folder, &partial).and_then(|rows| copy(&old, &rows)) {
            // It may be what fills the disk.
            let _ = std::fs::remove_file(&partial);
            return Err(error);
        }
        std::fs::rename(&partial, &new)?;
    }
    rackem_disk::sync_parent(&new)?;
    std::fs::remove_dir_all(&old).with_context(|| format!("cannot remove {}", old.display()))
}

fn copy(from: &Path, to: &Rows) -> anyhow::Result<()> {
    let (old, ()): (RowsDb, ()) = db::open(from, |_| Ok(())).context(SLED_ROWS)?;
    // Dropping it would flush, and write to a store that someone may want to examine.
    let old = std::mem::ManuallyDrop::new(old);
    let (mut after, mut specs, mut rows, mut bytes) = (Vec::new(), SpecRuns::default(), Vec::new(), 0);
    loop {
        let page: Vec<_> = old.range(&after[..]..).take(PAGE_ROWS).collect::<Result<_, _>>().context(SLED_ROWS)?;
        let Some((last, _)) = page.last() else { break };
        after = [&last[..], &[0]].concat();
        for (key, value) in page {
            // sled's cache never hears of what a short iterator has read, and so would never let it go.
            old.contains_key(&key).context(SLED_ROWS)?;
            bytes += value.len() as u64;
            rows.extend(row(&key, &value, &mut specs).context(SLED_ROWS)?);
        }
        if bytes >= super::TRANSACTION_BYTES {
            to.try_put(rows.drain(..)).context(WRITING)?;
            bytes = 0;
        }
    }
    to.try_put(rows).context(WRITING)?;
    let flushed = old.get(FLUSHED).context(SLED_ROWS)?;
    let flushed = flushed.map(|index| record::decode(&index)).transpose().context(SLED_ROWS)?;
    to.sync(flushed).context(WRITING)?;
    drop(std::mem::ManuallyDrop::into_inner(old));
    Ok(())
}

/// A key's first byte gives its kind.
fn row(key: &[u8], value: &[u8], specs: &mut SpecRuns) -> anyhow::Result<Option<Row>> {
    Ok(match key.first() {
        Some(b'b') => Some(Row::Blob(record::decode(value)?)),
        Some(b'j') => {
            let pb::HistoryRow { index, job, .. } = record::decode(value)?;
            Some(Row::Job { index, job: Arc::new(specs.decode(job.context("a row has no job")?)?) })
        }
        Some(b't') => Some(Row::Journal(record::decode(value)?)),
        // The index by end time is made anew.
        Some(b'e') => None,
        _ if key == FLUSHED => None,
        _ => bail!("a row is of a kind that this release does not know"),
    })
}
