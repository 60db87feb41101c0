//! What operators and discovery say of the cluster's shape: its configuration and budgets, its topologies, and its bookings.

use std::sync::Arc;

use rackem_text::excerpt;
use rackem_topology::Topologies;

use super::RefusalKind::{Conflict, Denied, Full, Invalid, NotFound};
use super::{Change, Refusal};
use crate::command::{Archive, Book, NewShare, Redraw, SetShares, Unbook};
use crate::config::Renames;
use crate::spec::check_account;
use crate::{Booking, CONTROLLER, Caller, Config, Job, JobSpec, State, limits};

impl State {
    /// Refuses a pair in which a partition names a topology that is not there.
    pub fn check_layout(config: &Config, topologies: &Topologies) -> Result<(), Refusal> {
        for partition in &config.partitions {
            if let Some(name) =
                partition.topology.as_deref().filter(|name| *name != "default" && topologies.get(Some(name)).is_none())
            {
                let names: Vec<_> = topologies.list.iter().map(|topology| topology.name.as_str()).collect();
                let known = if names.is_empty() {
                    "none has been applied".into()
                } else {
                    format!("there are {}", names.join(", "))
                };
                return Err(
                    Conflict.because(format!("partition {} uses the topology {name}, and {known}", partition.name))
                );
            }
        }
        Ok(())
    }
}

impl Change<'_> {
    pub(super) fn configure(&mut self, config: Config) -> Result<(), Refusal> {
        State::check_layout(&config, self.state.topologies())?;
        let config = Arc::new(config);
        let earlier = std::mem::replace(&mut self.state.header.config, config.clone());
        self.state.note_closures();
        self.forget_stale_figures(&earlier);
        if config.group_checks.is_empty() && !earlier.group_checks.is_empty() {
            self.clear_waiting_trays();
        }
        let renames = config.renames_since(&earlier);
        if !renames.is_empty() {
            self.rename_accounts(&renames);
        }
        self.state.recount();
        if earlier.budgets.is_empty() && !config.budgets.is_empty() {
            self.end_own_priorities();
        }
        Ok(())
    }

    /// With budgets, every priority counts within the job's team.
    fn end_own_priorities(&mut self) {
        let before = self.state.clone();
        for job in before.jobs().filter(|job| job.has_own_priority) {
            self.save(Job { has_own_priority: false, ..Job::clone(job) });
        }
    }

    /// Moves usage, unfinished jobs and bookings to their budgets' new paths.
    fn rename_accounts(&mut self, renames: &Renames) {
        self.state.ledger.rename(renames);
        let before = self.state.clone();
        let renamed = |account: &Option<String>| {
            renames.of(account.as_deref()?).filter(|new| before.config().place_of_budget(new).is_some())
        };
        let jobs = Vec::from_iter(before.jobs().filter(|job| !job.state.is_finished()));
        // An array's tasks go on sharing their spec.
        for alike in jobs.chunk_by(|a, b| a.spec == b.spec) {
            let Some(account) = renamed(&alike[0].spec.account) else { continue };
            let spec = Arc::new(JobSpec { account: Some(account), ..JobSpec::clone(&alike[0].spec) });
            for job in alike {
                self.save(Job { spec: spec.clone(), ..Job::clone(job) });
            }
        }
        for booking in before.bookings() {
            let Some(account) = renamed(&booking.account) else { continue };
            let booking = Booking { account: Some(account), ..Booking::clone(booking) };
            self.state.bookings.insert(booking.id, Arc::new(booking));
        }
    }

    pub(super) fn set_shares(&mut self, caller: &Caller, SetShares { shares }: SetShares) -> Result<(), Refusal> {
        let mut config = Config::clone(self.state.config());
        for NewShare { account, share } in shares {
            let place = config.place_of_budget(&account);
            let place =
                place.ok_or_else(|| NotFound.because(format!("there is no budget {}", excerpt(&account, 80))))?;
            let names_caller = |managers: &[String]| self.state.is_listed(managers, &caller.user);
            if !caller.is_operator() && !config.may_set_share(&account, names_caller) {
                return Err(Denied.because(format!(
                    "only an operator, or a manager of a budget within which {account} competes, may change its share"
                )));
            }
            if share.0 > Some(limits::SHARE * 1_000) {
                return Err(Invalid.because(format!("a share can be at most {}", limits::SHARE)));
            }
            config.budgets[place].share = share;
        }
        self.configure(config)
    }

    /// Nodes change blocks; running jobs stay as they are.
    pub(super) fn apply_topologies(&mut self, topologies: Topologies) -> Result<(), Refusal> {
        State::check_layout(self.state.config(), &topologies)?;
        self.state.header.topologies = Arc::new(topologies);
        self.follow_blocks();
        Ok(())
    }

    pub(super) fn redraw(&mut self, Redraw { discovered }: Redraw) -> Result<(), Refusal> {
        self.state.header.discovered = Arc::new(discovered);
        self.follow_blocks();
        Ok(())
    }

    fn follow_blocks(&mut self) {
        for node in self.state.clone().nodes() {
            let block = node.inventory.block_of(&node.name, self.state);
            if block != node.block {
                let stamp = self.state.stamp();
                self.state.edit_node(&node.name, |node| (node.block, node.since.moved) = (block, stamp));
            }
        }
    }

    pub(super) fn archive(&mut self, Archive { put, remove }: Archive) -> Result<(), Refusal> {
        remove.iter().for_each(|key| drop(self.state.records.remove(key)));
        self.state.records.extend(put.into_iter().map(|record| (record.key.clone(), record)));
        Ok(())
    }

    pub(super) fn book(
        &mut self,
        caller: &Caller,
        Book { mut nodes, start, duration, account, reason, name, mut users }: Book,
    ) -> Result<u64, Refusal> {
        account.as_deref().map(check_account).transpose().map_err(|cause| Invalid.because(cause))?;
        if nodes.is_empty() || duration.0 == 0 || reason.len() > limits::TEXT_BYTES {
            return Err(Invalid.because(format!(
                "a reservation needs nodes, a duration, and a reason of at most {} bytes",
                limits::TEXT_BYTES
            )));
        }
        if let Some(name) = &name {
            self.check_booking_name(name)?;
        }
        users.sort();
        users.dedup();
        if users.len() > limits::BOOKING_USERS {
            return Err(Invalid.because(format!("a reservation can name at most {} users", limits::BOOKING_USERS)));
        }
        users.iter().try_for_each(|user| Caller::check_user(user)).map_err(|cause| Invalid.because(cause))?;
        nodes.iter().try_for_each(|name| self.known(name).map(drop))?;
        let start = start.unwrap_or(self.state.now());
        let end = start + duration;
        if end <= self.state.now() {
            return Err(Conflict.because("the reservation would be over already"));
        }
        if self.state.bookings.len() >= limits::BOOKINGS {
            return Err(Full.because(format!("the cluster has its limit of {} reservations", limits::BOOKINGS)));
        }
        // Maintenance may fall inside anything, but two accounts cannot both be promised a node.
        let rivals = self.state.bookings().filter(|other| other.start < end && start < other.end);
        let is_for_jobs = account.is_some() || !users.is_empty();
        let is_for_others =
            |other: &Booking| !other.is_maintenance() && (other.account != account || other.users != users);
        for other in rivals.filter(|other| is_for_jobs && is_for_others(other)) {
            let whom = if other.account == account { "other users" } else { "another account" };
            if let Some(node) = nodes.iter().find(|node| other.has(node)) {
                return Err(Conflict.because(format!("reservation {} has {node} for {whom} in that time", other.id)));
            }
        }
        nodes.sort();
        nodes.dedup();
        self.state.header.last_booking += 1;
        let id = self.state.header.last_booking;
        self.state.bookings.insert(
            id,
            Arc::new(Booking { id, nodes, start, end, account, reason, by: caller.user.clone(), name, users }),
        );
        Ok(id)
    }

    fn check_booking_name(&self, name: &str) -> Result<(), Refusal> {
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        if !is_plain || name.len() > 64 || !name.starts_with(|c: char| c.is_ascii_alphabetic()) {
            return Err(Invalid.because("a reservation's name is a letter, and then up to 63 letters, digits and ._-"));
        }
        match self.state.booking(name) {
            Some(other) => Err(Conflict.because(format!("reservation {} has the name {name}", other.id))),
            None => Ok(()),
        }
    }

    /// Its jobs are held, or they would start on nodes that are no longer theirs. Those that run go on.
    pub(super) fn unbook(&mut self, Unbook { id }: Unbook) -> Result<(), Refusal> {
        let booking = self.state.bookings.remove(&id);
        let booking = booking.ok_or_else(|| NotFound.because(format!("there is no reservation {id}")))?;
        if booking.is_maintenance() {
            return Ok(());
        }
        let (label, before) = (booking.label(), self.state.clone());
        let reason = Arc::new(format!("its reservation {label} is over"));
        let is_kept_to_it = |job: &Job| job.spec.reservation.as_ref() == Some(&label) && !job.state.is_finished();
        for job in before.jobs().filter(|job| is_kept_to_it(job) && job.held_by.is_none()) {
            self.save(Job { held_by: Some(CONTROLLER.into()), hold_reason: Some(reason.clone()), ..Job::clone(job) });
        }
        Ok(())
    }

    pub(super) fn expire_bookings(&mut self) {
        let over: Vec<u64> =
            self.state.bookings().filter(|booking| booking.end <= self.state.now()).map(|booking| booking.id).collect();
        for id in over {
            let _ = self.unbook(Unbook { id });
            self.open_gates();
        }
    }
}
