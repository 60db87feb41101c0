//! Paces the launches' last lines on one stream to the leader.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rackem_proto::node as pb;
use rackem_supervisor::Id;
use tokio::sync::watch;

use crate::host::Host;

pub struct LastLines {
    all: watch::Receiver<BTreeMap<Id, String>>,
    sent_at: Instant,
}

impl LastLines {
    /// The first are held back like any others, since a new leader is busy.
    pub fn new(host: &Host) -> LastLines {
        let mut all = host.last_lines.subscribe();
        all.mark_changed();
        LastLines { all, sent_at: Instant::now() }
    }

    /// Those for the next report, if they have changed and are due.
    pub fn next(&mut self, heartbeat: Duration) -> Option<pb::LastLines> {
        if self.sent_at.elapsed() < heartbeat * 2 || !self.all.has_changed().unwrap_or(false) {
            return None;
        }
        self.sent_at = Instant::now();
        let all = self.all.borrow_and_update();
        let launches = all.iter().map(|(id, text)| pb::LaunchLines { id: (*id).into(), text: text.clone() });
        Some(pb::LastLines { launches: launches.collect() })
    }
}
