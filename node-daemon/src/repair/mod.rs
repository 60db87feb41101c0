//! Carries out the controller's repair orders, one at a time: the hook, then every check.

mod ledger;

use std::sync::Arc;

use anyhow::Context;
pub use ledger::Ledger;
use rackem_disk::{Survive, record};
use rackem_proto::node::{RepairOrder, Trouble};
use rackem_text::printable;
use tokio::sync::watch;

use crate::health;
use crate::health::board::{Source, Verdict, severity_word};
use crate::hooks::{self, once};
use crate::host::Host;
use rackem_supervisor::folder;
use rackem_supervisor::script;

/// With this status the hook says that it has asked for a reboot. It is sysexits' `EX_TEMPFAIL`.
pub const REBOOTING: i32 = 75;
const FILE: &str = "repairs";

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Wish {
    pub order: Option<RepairOrder>,
    /// Of every attempt, nothing is left or only what cannot be killed.
    pub is_empty: bool,
}

pub(crate) struct Mechanic {
    host: Arc<Host>,
    ledger: Ledger,
    wishes: watch::Receiver<Wish>,
}

impl Mechanic {
    pub fn resume(host: Arc<Host>, wishes: watch::Receiver<Wish>) -> anyhow::Result<Mechanic> {
        let path = host.folder.join(FILE);
        let ledger = match record::load(&path) {
            Err(error) if error.is_not_found() => Ledger::default(),
            loaded => Ledger(loaded.with_context(|| format!("cannot read {}", path.display()))?),
        };
        let mechanic = Mechanic { host, ledger, wishes };
        if mechanic.ledger.unfinished().is_some() {
            mechanic.withhold("it is being repaired");
        }
        Ok(mechanic)
    }

    pub async fn serve(mut self) {
        let _ = self.host.health.board.subscribe().wait_for(|board| board.is_ready).await;
        loop {
            if let Some((order, boot_id)) = self.ledger.unfinished() {
                // A reboot is as much as any hook can do, and this boot has no past to forget.
                let failure = if boot_id == self.host.boot_id { self.carry_out(&order).await.err() } else { None };
                tracing::info!(order = order.id, failure, "the repair has ended");
                self.ledger.finish(failure);
                if let Err(error) = self.save().await {
                    tracing::error!(%error, "cannot record the repair's end");
                }
                health::check_all(&self.host).await;
            }
            let Wish { order, is_empty } = self.wishes.borrow_and_update().clone();
            let repaired = self.ledger.answer(order.as_ref());
            self.host.health.board.send_if_modified(|board| {
                board.post(Source::Repair, [], 0) | (std::mem::replace(&mut board.repaired, repaired) != board.repaired)
            });
            match order.filter(|order| self.ledger.is_due(order, is_empty)) {
                Some(order) => self.take(order).await,
                None if self.wishes.changed().await.is_err() => return,
                None => {}
            }
        }
    }

    /// While this holds, no attempt can prepare.
    fn withhold(&self, why: &str) {
        self.host.health.post(Source::Repair, [Verdict::Fault.of("repair", why)]);
    }

    async fn save(&self) -> anyhow::Result<()> {
        let (path, repairs) = (self.host.folder.join(FILE), self.ledger.0.clone());
        Ok(tokio::task::spawn_blocking(move || record::save(&path, Survive::PowerCut, &repairs)).await??)
    }

    async fn take(&mut self, order: RepairOrder) {
        tracing::info!(order = order.id, order.only_check, order.cause, "repairing");
        self.withhold(if order.only_check { "it is being checked" } else { "it is being repaired" });
        let only_check = order.only_check;
        self.ledger.take(order, &self.host.boot_id);
        // A hook that reboots the node would otherwise run again after every boot.
        if let Err(error) = self.save().await
            && !only_check
        {
            self.ledger.finish(Some(format!("the hook was not run, because the repair cannot be recorded: {error}")));
        }
    }

    async fn carry_out(&mut self, order: &RepairOrder) -> Result<(), String> {
        if !order.only_check {
            self.run_hook(order).await?;
        }
        health::forgive(&self.host, order.only_check).await;
        Ok(())
    }

    async fn run_hook(&mut self, order: &RepairOrder) -> Result<(), String> {
        let host = &self.host;
        let hook = host.settings.repair.as_ref().filter(|hook| !script::is_empty(&hook.run));
        let hook = hook.ok_or("the node has no repair hook")?;
        let line = |one: &Trouble| format!("{}\t{}\t{}\n", severity_word(one), one.check, one.message);
        let variables = [
            ("RACKEM_NODE", host.name.clone()),
            ("RACKEM_REPAIR_ID", order.id.to_string()),
            ("RACKEM_REPAIR_CAUSE", printable(&order.cause)),
            ("RACKEM_TROUBLES", health::condition(host).troubles.iter().map(line).collect()),
        ];
        let (runs, name) = (host.this_boot().join("repair"), order.id.to_string());
        rackem_disk::private_folder(&runs).map_err(|error| format!("{error:#}"))?;
        let earlier = folder::entries(&runs).filter(|file| file.file_stem() != Some(name.as_ref()));
        earlier.for_each(|file| _ = std::fs::remove_file(file));
        let (file, script) = (runs.join(name), hooks::describe(&hook.run, hook.timeout, variables));
        let outcome = health::without_checks(host, once::run(&host.launcher, &file, script)).await;
        match outcome.status {
            Some(0) => Ok(()),
            Some(REBOOTING) => {
                self.withhold("it is waiting for the reboot that its repair hook asked for");
                let is_new = |wish: &Wish| wish.order.as_ref().is_some_and(|next| self.ledger.is_due(next, true));
                let _ = self.wishes.wait_for(is_new).await;
                Err("the node did not reboot".into())
            }
            _ => Err(format!("the repair hook failed: {}", outcome.message)),
        }
    }
}
