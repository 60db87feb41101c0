//! Holds all of an attempt's spools together, those of its steps too, to its part of the node's room for output.

use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rackem_proto::node as pb;

use crate::output::Disk;

/// What a quota needs of a spool.
pub trait Holder: Send + Sync {
    /// How much it could free.
    fn spare_bytes(&self) -> u64;
    /// Frees about this much of its oldest output. Returns whether it could.
    fn drop_oldest(&self, bytes: u64) -> bool;
}

pub struct Quota {
    /// Of each stream.
    pub stream_limit: u64,
    limits: pb::OutputQuota,
    usage: Mutex<Usage>,
}

#[derive(Default)]
struct Usage {
    holders: Vec<Weak<dyn Holder>>,
    kept: u64,
    /// The most that it has been. A disk that others fill stops the output from growing, and takes none away.
    peak: u64,
}

impl Quota {
    pub fn new(plan: &pb::Plan) -> Arc<Quota> {
        let limits = plan.output_quota.unwrap_or_default();
        Arc::new(Quota { stream_limit: plan.output_limit, limits, usage: Mutex::default() })
    }

    fn usage(&self) -> MutexGuard<'_, Usage> {
        self.usage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn admit(&self, holder: Weak<dyn Holder>) {
        let mut usage = self.usage();
        usage.holders.retain(|holder| holder.strong_count() > 0);
        usage.holders.push(holder);
    }

    pub fn charge(&self, bytes: u64) {
        let mut usage = self.usage();
        usage.kept += bytes;
        usage.peak = usage.peak.max(usage.kept);
    }

    pub fn refund(&self, bytes: u64) {
        self.usage().kept -= bytes;
    }

    /// Before `bytes` are added to `file`. Fails only if the disk is short and nothing can be dropped.
    pub fn make_room(&self, file: &File, bytes: u64) -> io::Result<()> {
        let pb::OutputQuota { most, least, reserve } = self.limits;
        let available = Disk::new(rustix::fs::fstatvfs(file)).free.saturating_sub(reserve);
        let limit = {
            let usage = self.usage();
            (usage.kept + available).max(usage.peak).max(least).min(most)
        };
        loop {
            let excess = (self.usage().kept + bytes).saturating_sub(limit);
            if excess == 0 {
                return Ok(());
            }
            if !self.drop_oldest(excess) {
                // What is left is each stream's last block, and what attached readers have yet to take.
                return if available >= bytes { Ok(()) } else { Err(io::Error::other("it is nearly full")) };
            }
        }
    }

    /// From the longest stream, so that a chatty task does not push out the others' output. Returns whether it could.
    pub fn drop_oldest(&self, bytes: u64) -> bool {
        let longest = self.usage().holders.iter().filter_map(Weak::upgrade).max_by_key(|holder| holder.spare_bytes());
        longest.is_some_and(|holder| holder.drop_oldest(bytes))
    }
}
