//! Removing nodes for good, and taking their names out of the bookings, reservations and jobs that have them.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::RefusalKind::Conflict;
use super::{Change, Refusal};
use crate::command::{RevokeCertificates, Unbook};
use crate::{Booking, Host, HostKind, Job, JobSpec, Liveness, Node, NodeName};

type Names = BTreeSet<NodeName>;

/// The spec without the removed nodes, if its `--nodelist` is a choice of nodes and has enough of them left.
fn without(spec: &JobSpec, removed: &Names) -> Option<JobSpec> {
    let listed = &spec.shape.nodelist;
    let left = listed.iter().filter(|name| !removed.contains(*name));
    let count = left.clone().count();
    // A shorter list would name nodes that it must have, and leave it free to take others. The placer then skips the names.
    let stays_a_choice = count > spec.shape.nodes as usize || count == spec.shape.largest() as usize;
    if count == listed.len() || !stays_a_choice {
        return None;
    }
    let mut spec = spec.clone();
    spec.shape.nodelist = left.cloned().collect();
    Some(spec)
}

impl Change<'_> {
    /// Removes all of them, or none.
    pub(super) fn remove_nodes(&mut self, names: &[NodeName]) -> Result<(), Refusal> {
        let removed = Names::from_iter(names.iter().cloned());
        let open = self.state.investigations.values().filter(|one| one.ended_at.is_none());
        let under_test = Names::from_iter(open.flat_map(|one| one.trays.iter().chain(&one.kept)).cloned());
        for name in &removed {
            let node = self.known(name)?;
            self.check_unused(&node)?;
            if under_test.contains(name) {
                return Err(Conflict.because(format!("{name} is in a group check; wait until that has ended")));
            }
        }
        // Or a daemon that still runs would bring its node back with its next report.
        let hosts = removed.iter().map(|name| Host { kind: HostKind::Node, name: name.clone() }).collect();
        self.revoke_certificates(RevokeCertificates { hosts })?;
        self.remove_from_jobs(&removed);
        self.remove_from_bookings(&removed);
        removed.iter().for_each(|name| self.state.remove_node(name));
        Ok(())
    }

    fn check_unused(&self, node: &Node) -> Result<(), Refusal> {
        let name = &node.name;
        let remedy = match node.liveness {
            Liveness::Alive if node.drain.is_some() => "wait until it is drained",
            Liveness::Alive => "drain it, and wait until it is drained",
            Liveness::Suspect | Liveness::Down => "power it off, and run `rackem node confirm-dead`",
        };
        if let Some(hold) = node.holds.first() {
            let job = hold.attempt.job;
            let work = if job.is_test() { "a group check".to_owned() } else { format!("job {job}") };
            return Err(Conflict.because(format!("{name} still has {work}; {remedy}")));
        }
        if let Some(job) = self.state.claimants(name).first() {
            return Err(Conflict.because(format!("job {job} keeps {name} for its start; wait until it has started")));
        }
        if node.unreported && node.liveness != Liveness::Down {
            return Err(Conflict.because(format!("{name} has not said what it runs since the restore")));
        }
        Ok(())
    }

    fn remove_from_jobs(&mut self, removed: &Names) {
        let before = self.state.clone();
        let unfinished = Vec::from_iter(before.jobs().filter(|job| !job.state.is_finished()));
        // An array's tasks go on sharing their spec.
        for alike in unfinished.chunk_by(|a, b| a.spec == b.spec) {
            let narrowed = without(&alike[0].spec, removed).map(Arc::new);
            for old in alike {
                let mut reserved = old.claim.iter().flat_map(|claim| claim.nodes.iter().chain(claim.spares.iter()));
                let loses_reservation = reserved.any(|name| removed.contains(name));
                if !loses_reservation && narrowed.is_none() {
                    continue;
                }
                let mut job = Job::clone(old);
                if loses_reservation {
                    (job.claim, job.promised) = (None, None);
                }
                if let Some(spec) = &narrowed {
                    job.spec = spec.clone();
                }
                self.save(job);
            }
        }
    }

    /// One that has no node left is deleted.
    fn remove_from_bookings(&mut self, removed: &Names) {
        let touched = self.state.bookings().filter(|booking| booking.nodes.iter().any(|name| removed.contains(name)));
        for mut booking in Vec::from_iter(touched.map(|booking| Booking::clone(booking))) {
            booking.nodes.retain(|name| !removed.contains(name));
            if booking.nodes.is_empty() {
                let _ = self.unbook(Unbook { id: booking.id });
            } else {
                self.state.bookings.insert(booking.id, Arc::new(booking));
            }
        }
    }
}
