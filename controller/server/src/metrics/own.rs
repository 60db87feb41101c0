//! What one controller says of itself: its process, its disk, and Raft as it sees that.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use openraft::Instant;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use rustix::time::{ClockId, clock_gettime};

use super::sheet::Sheet;
use crate::controller::Controller;
use crate::leader::Office;
use crate::ports::probe;
use rackem_store::raft::LogId;
use rackem_store::raft::Metrics;

/// Heartbeats are 50 ms apart.
const PEER_SILENCE: Duration = Duration::from_secs(2);

pub fn text(controller: &Controller, office: Option<&Office>) -> String {
    let (mut sheet, raft) = (Sheet::default(), controller.metrics());
    let build = [([controller.identity.name.as_str(), env!("CARGO_PKG_VERSION")], 1.0)];
    sheet.gauges("rackem_build_info", "The controller's name and release", ["controller", "version"], build);
    sheet.gauge("rackem_feature_level", "The cluster's feature level", controller.state().feature_level());
    sheet.gauge("rackem_raft_is_leader", "1 if it leads, with a quorum", office.is_some());
    sheet.gauge("rackem_raft_has_leader", "1 if it leads, or hears from a leader", probe::has_leader(controller));
    log(&mut sheet, &raft);
    if let Some(office) = office {
        peers(&mut sheet, &raft);
        sheet.gauge("rackem_nodes_connected", "Node daemons with a stream open", office.links.attached() as f64);
    }
    store(&mut sheet, controller);
    process(&mut sheet);
    controller.meters.write(&mut sheet);
    super::notifications::write(&mut sheet, controller, office);
    sheet.text()
}

fn log(sheet: &mut Sheet, raft: &Metrics) {
    let (index, members) = (|id: Option<LogId>| id.map_or(0.0, |id| id.index as f64), &raft.membership_config);
    sheet.gauge("rackem_raft_term", "Grows with each election", raft.current_term as f64);
    sheet.gauge("rackem_raft_last_index", "The last entry in its log", raft.last_log_index.unwrap_or(0) as f64);
    sheet.gauge("rackem_raft_applied_index", "The last entry in its state", index(raft.last_applied));
    sheet.gauge("rackem_raft_snapshot_index", "The last entry in its snapshot", index(raft.snapshot));
    sheet.gauge("rackem_raft_voters", "Controllers that vote", members.voter_ids().count() as f64);
    sheet.gauge(
        "rackem_raft_learners",
        "Those that do not yet",
        members.membership().non_write_voter_ids().count() as f64,
    );
}

fn peers(sheet: &mut Sheet, raft: &Metrics) {
    let others = || raft.membership_config.nodes().filter(|(id, _)| **id != raft.id);
    let up = others().map(|(id, member)| {
        let heard = raft.heartbeat.as_ref().and_then(|all| *all.get(id)?);
        ([member.name.as_str()], heard.is_some_and(|at| at.elapsed() < PEER_SILENCE).into())
    });
    sheet.gauges("rackem_raft_peer_up", "1 if it answers the leader", ["peer"], up);
    let lag = others().map(|(id, member)| {
        let matched = raft.replication.as_ref().and_then(|all| *all.get(id)?).map_or(0, |matched| matched.index);
        ([member.name.as_str()], raft.last_log_index.unwrap_or(0).saturating_sub(matched) as f64)
    });
    sheet.gauges("rackem_raft_peer_lag_entries", "Entries that it is not known to have", ["peer"], lag);
}

fn store(sheet: &mut Sheet, controller: &Controller) {
    sheet.gauge("rackem_store_stalled", "1 while one use of the disk has taken over 2 s", controller.has_stalled());
    sheet.add("rackem_store_flush_duration_seconds", "Making log entries durable", controller.log.flushes());
    sheet.add("rackem_store_appended_bytes", "Added to the log", ConstCounter::new(controller.log.appended_bytes()));
    if let Ok(disk) = rustix::fs::statvfs(&controller.store_folder) {
        let bytes = |blocks: u64| blocks as f64 * disk.f_frsize as f64;
        sheet.gauge("rackem_store_disk_free_bytes", "On the store's file system", bytes(disk.f_bavail));
        sheet.gauge("rackem_store_disk_size_bytes", "Of the store's file system", bytes(disk.f_blocks));
    }
}

fn process(sheet: &mut Sheet) {
    let (used, cpu) = (clock_gettime(ClockId::ProcessCPUTime), Counter::<f64, AtomicU64>::default());
    cpu.inc_by(used.tv_sec as f64 + used.tv_nsec as f64 / 1e9);
    sheet.add("process_cpu_seconds", "User and system time", cpu);
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    if let Some(pages) = sizes.split(' ').nth(1).and_then(|pages| pages.parse::<f64>().ok()) {
        sheet.gauge("process_resident_memory_bytes", "Resident memory", pages * rustix::param::page_size() as f64);
    }
}
