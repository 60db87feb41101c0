//! A tray's trouble, from its Xid until it is back, with the operator and the reboot that it may need.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use rackem_client::api::NodeAction;
use rackem_stand_ins::faults::{self, Fault};
use tokio::time::{Instant, sleep};

use super::{Draw, Kind};
use crate::history::{Harm, Hook, Micros, Resume};
use crate::lab::network::Host;
use crate::lab::site::{NODE_HOSTS, Site};
use crate::lab::{Lab, PATIENCE, locked, task};
use crate::workload::{Remedy, Sickness};

const HOOK_LOG: &str = "hooks.log";

/// Has the tray's repair hook take a moment, and write down when it ran and whether it mends what there is.
pub fn wrap_hook(stand_ins: &Path) -> std::io::Result<()> {
    let hook = stand_ins.join(faults::REPAIR_HOOK);
    fs::rename(&hook, hook.with_extension("plain"))?;
    let note =
        format!("echo $RACKEM_REPAIR_ID $$ $(date +%s%6N) ${{#RACKEM_TROUBLES}} $mode >> \"${{0%/*}}/{HOOK_LOG}\"");
    let mode = format!("mode=$(cat \"${{0%/*}}/{}\")", faults::REPAIR_MODE);
    fs::write(&hook, format!("#!/bin/sh\n{mode}\n{note}\nsleep 0.7\n{note}\nexec \"$0.plain\"\n"))?;
    fs::set_permissions(&hook, PermissionsExt::from_mode(0o755))
}

/// Every run of a hook so far.
pub fn hooks(lab: &Lab) -> Vec<Hook> {
    let origin = jiff::Timestamp::now().as_microsecond() as Micros - lab.now();
    NODE_HOSTS.flat_map(|host| hooks_of(&lab.site, host, origin)).collect()
}

fn hooks_of(site: &Site, host: Host, origin: Micros) -> Vec<Hook> {
    let text = fs::read_to_string(site.disk(host).0.join(HOOK_LOG)).unwrap_or_default();
    let parse = |line: &str| {
        let (numbers, mode) = line.rsplit_once(' ')?;
        let numbers: Vec<u64> = numbers.split(' ').map(|word| word.parse().ok()).collect::<Option<_>>()?;
        let [order, pid, at, troubles] = numbers[..] else { return None };
        let (at, left_unwell) = (at.saturating_sub(origin), mode == "reboots" || (mode == "fails" && troubles > 0));
        Some((pid, Hook { node: Site::name(host), order, began: at, ended: at, left_unwell }))
    };
    let notes: Vec<(u64, Hook)> = text.lines().filter_map(parse).collect();
    notes
        .chunk_by(|a, b| a.0 == b.0)
        .map(|run| Hook { ended: run[run.len() - 1].1.ended, ..run[0].1.clone() })
        .collect()
}

pub async fn harm(mut draw: Draw<'_>, rack: usize) -> anyhow::Result<()> {
    let _no_menace = draw.lab.stand_ins.read().await;
    let (host, sickness) = (draw.tray(rack), Sickness::draw(draw.random));
    sicken(&draw, host, sickness).await
}

/// As an operator would.
pub async fn resume(lab: &Lab, node: &str) -> anyhow::Result<()> {
    let begin = lab.now();
    lab.client.control_nodes(node, NodeAction::Resume, "").await?;
    // An order to repair may still be on its way to the node.
    let end = lab.now() + 2 * crate::history::SECOND;
    locked(&lab.history).resumes.push(Resume { node: node.into(), begin, end });
    Ok(())
}

/// Returns once the tray is well again.
pub async fn sicken(draw: &Draw<'_>, host: Host, sickness: Sickness) -> anyhow::Result<()> {
    let lab = draw.lab;
    let (name, stand_ins) = (Site::name(host), lab.site.disk(host).0);
    let mode = match sickness.remedy {
        Remedy::Mends => "mends",
        Remedy::Fails => "fails",
        Remedy::Reboots => "reboots",
    };
    let reboot = Draw { lab, kind: Kind::Reboot, random: &mut draw.random.clone(), round: 0 };
    let body = async {
        let boot = {
            // A tray that is off logs nothing.
            let _tray = lab.trays[&host].lock().await;
            let before = lab.now();
            faults::inject(&stand_ins, Fault::Repair(mode))?;
            faults::inject(
                &stand_ins,
                Fault::Xid { number: if sickness.fatal { 79 } else { 109 }, detail: "made up" },
            )?;
            if sickness.crashes {
                task::break_gpus(&lab.site.folder, &name, before)?;
            }
            fs::read(stand_ins.join(rackem_stand_ins::BOOT_ID))?
        };
        let (start, hooks) = (Instant::now(), hooks_of(&lab.site, host, 0).len());
        let has_rebooted = || fs::read(stand_ins.join(rackem_stand_ins::BOOT_ID)).is_ok_and(|now| now != boot);
        let mut was_noticed = false;
        loop {
            sleep(Duration::from_millis(200)).await;
            ensure!(start.elapsed() < PATIENCE, "{name} has not returned from its trouble");
            was_noticed |= has_rebooted() || hooks_of(&lab.site, host, 0).len() > hooks;
            let nodes = lab.client.with_patience(Duration::ZERO).nodes().await.ok().filter(|nodes| !nodes.stale);
            let Some(node) = nodes.and_then(|nodes| nodes.value.into_iter().find(|node| node.name == name)) else {
                continue;
            };
            let is = |kinds: &[&str]| node.conditions.iter().any(|one| kinds.contains(&one.kind.as_str()));
            if node.reason().contains("waiting for the reboot") && !is(&["silent"]) {
                super::nodes::strike(&reboot, host, Duration::from_millis(300)).await?;
            } else if is(&["needs-person", "quarantined"]) {
                resume(lab, &name).await?;
                was_noticed = true;
            } else if was_noticed && !is(&["warning", "fatal", "repair", "silent"]) {
                return Ok(());
            }
        }
    };
    draw.inject(name.clone(), Harm::Sickens { node: name.clone(), fatal: sickness.fatal }, body).await
}
