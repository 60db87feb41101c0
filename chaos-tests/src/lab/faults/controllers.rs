//! Faults of the controllers' processes, disks, clocks and membership. At most one store is in doubt at a time.

use std::time::Duration;

use anyhow::{Context, bail};
use rand::RngExt;
use rand::seq::IndexedRandom;
use rustix::process::Signal;
use tokio::time::{Instant, sleep};

use super::{Draw, Kind};
use crate::history::Harm;
use crate::lab::network::Host;
use crate::lab::site::{CONTROLLER_HOSTS, FOUNDERS, Site};
use crate::lab::{Lab, NODE_TIMEOUT, PATIENCE, SLACK, disk, locked};

pub struct Members {
    pub hosts: Vec<Host>,
    /// It has a flipped bit that it has not come across, and may stop for that at any time.
    tainted: Option<Host>,
}

impl Default for Members {
    fn default() -> Members {
        Members { hosts: FOUNDERS.collect(), tainted: None }
    }
}

/// Polls until it is true, and gives whether it came true in time.
pub(super) async fn within(limit: Duration, mut is_true: impl AsyncFnMut() -> bool) -> bool {
    let start = Instant::now();
    while start.elapsed() < limit {
        if is_true().await {
            return true;
        }
        sleep(Duration::from_millis(50)).await;
    }
    false
}

/// An operator's command, again and again, since the network's faults go on.
pub(super) async fn insist(lab: &Lab, words: &[&str], paths: &[&std::path::Path]) -> anyhow::Result<()> {
    let mut outcome = Ok(());
    within(PATIENCE, async || {
        outcome = lab.site.rackem(words, paths).await;
        outcome.is_ok()
    })
    .await;
    outcome
}

/// The controller's own line of `cluster status`, and the leader's.
async fn status(lab: &Lab, host: Host) -> Option<[rackem_client::api::Controller; 2]> {
    let all =
        lab.client.with_patience(Duration::ZERO).cluster().await.ok().filter(|status| !status.stale)?.value.controllers;
    let find = |chosen: &dyn Fn(&rackem_client::api::Controller) -> bool| all.iter().find(|one| chosen(one)).cloned();
    Some([find(&|one| one.name == Site::name(host))?, find(&|one| one.role == "leader")?])
}

/// Waits until the controller votes and is nearly level, and gives whether it is. It is not if it has stopped.
async fn catch_up(lab: &Lab, host: Host) -> anyhow::Result<bool> {
    let is_decided = async || {
        let is_level = |[own, leader]: [rackem_client::api::Controller; 2]| {
            own.role != "learner" && own.applied.is_some_and(|applied| applied + 20 >= leader.applied())
        };
        !lab.site.is_running(host) || status(lab, host).await.is_some_and(is_level)
    };
    match within(PATIENCE, is_decided).await {
        true => Ok(lab.site.is_running(host)),
        false => bail!("{} does not catch up", Site::name(host)),
    }
}

/// Gives the stopped controller, or the empty host, a new identity and an empty store.
async fn join(lab: &Lab, host: Host) -> anyhow::Result<()> {
    let (site, folder) = (&lab.site, lab.site.own_folder(host));
    let name = format!("{}={}", Site::name(host), site.network.address(host));
    insist(lab, &["cluster", "add", &name, "--replace", "--dir"], &[&folder]).await?;
    let entries =
        folder.read_dir()?.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with("store.replaced"));
    entries.into_iter().try_for_each(|entry| std::fs::remove_dir_all(entry.path()))?;
    locked(&lab.members).tainted.take_if(|tainted| *tainted == host);
    site.start(host)?;
    anyhow::ensure!(catch_up(lab, host).await?, "{} has ended by itself: {}", Site::name(host), site.last_words(host));
    Ok(())
}

/// Replaces a controller that has come across its flipped bit. Any other that has stopped is a failure.
pub async fn mend(lab: &Lab) -> anyhow::Result<()> {
    let (hosts, tainted) = {
        let members = locked(&lab.members);
        (members.hosts.clone(), members.tainted)
    };
    for host in hosts.into_iter().filter(|host| !lab.site.is_running(*host)) {
        anyhow::ensure!(
            tainted == Some(host),
            "{} has ended by itself: {}",
            Site::name(host),
            lab.site.last_words(host)
        );
        join(lab, host).await?;
    }
    Ok(())
}

pub async fn harm(mut draw: Draw<'_>) -> anyhow::Result<()> {
    let (lab, site, kind) = (draw.lab, &draw.lab.site, draw.kind);
    mend(lab).await?;
    let (leader, members, tainted) = {
        let members = locked(&lab.members);
        (*locked(&lab.leader), members.hosts.clone(), members.tainted)
    };
    let anyone = *members.choose(draw.random).context("there are no members")?;
    let prefers_leader = draw.round.is_multiple_of(2) || draw.random.random_bool(0.5);
    let host = match kind {
        Kind::BitFlip | Kind::Membership => tainted.unwrap_or(anyone),
        Kind::Snapshot => members.iter().copied().find(|host| *host != leader).unwrap_or(anyone),
        _ if prefers_leader && members.contains(&leader) => leader,
        _ => anyone,
    };
    let hits_all = match kind {
        Kind::PowerCut => draw.round.is_multiple_of(2),
        Kind::Kill => draw.round % 4 == 1,
        Kind::Outage => true,
        _ => false,
    };
    let (name, hosts) = (Site::name(host), if hits_all { members.clone() } else { vec![host] });
    let target = if hits_all {
        "all controllers".into()
    } else if host == leader {
        format!("the leader: {name}")
    } else {
        name.clone()
    };
    let (length, hours) =
        (draw.between(200, 2_500), draw.random.random_range(2..20) * if draw.round % 3 == 2 { -1 } else { 1 });
    let (mut random, moves) = (draw.random.clone(), draw.round % 2 == 1);

    let body = async {
        match kind {
            Kind::Pause => {
                site.signal(host, Signal::STOP);
                sleep(length).await;
                site.signal(host, Signal::CONT);
            }
            Kind::Restart => {
                site.stop(host, Signal::TERM).await;
                site.start(host)?;
            }
            Kind::Snapshot => {
                let behind = status(lab, host).await.map_or(0, |[_, leader]| leader.applied());
                site.stop(host, Signal::KILL).await;
                let is_purged =
                    async || status(lab, host).await.is_some_and(|[_, leader]| leader.purged() > behind + 20);
                within(Duration::from_secs(15), is_purged).await;
                site.start(host)?;
                catch_up(lab, host).await?;
            }
            Kind::BitFlip => {
                site.stop(host, Signal::KILL).await;
                let place = disk::flip_bit(&site.own_folder(host).join("store"), &mut random)?;
                locked(&lab.members).tainted = Some(host);
                site.start(host)?;
                catch_up(lab, host).await.with_context(|| format!("with a bit flipped in {place}"))?;
                mend(lab).await?;
            }
            Kind::Membership if moves => relocate(lab, host, &members).await?,
            Kind::Membership => {
                site.stop(host, Signal::KILL).await;
                std::fs::remove_dir_all(site.own_folder(host).join("store"))?;
                join(lab, host).await?;
            }
            Kind::FullDisk => {
                site.disk(host).fill()?;
                within(Duration::from_secs(15), async || !site.is_running(host)).await;
                site.stop(host, Signal::KILL).await;
                // As a service manager would, before anyone has made room.
                site.start(host)?;
                sleep(length / 2).await;
                site.stop(host, Signal::KILL).await;
                site.disk(host).make_room()?;
                site.start(host)?;
            }
            Kind::StalledDisk => {
                let mut frozen = site.disk(host).freeze().await?;
                sleep(Duration::from_millis(2_500) + length).await;
                let has_moved = within(PATIENCE / 4, async || *locked(&lab.leader) != host).await;
                frozen.wait().await?;
                anyhow::ensure!(has_moved, "{name} goes on leading");
            }
            Kind::ClockJump => {
                site.set_clock(host, hours)?;
                // A clock counts when a term begins, so both it and another get to lead.
                sleep(Duration::from_millis(1_100)).await;
                for to in [&["cluster", "transfer"][..], &["cluster", "transfer", &name]] {
                    let _ = site.rackem(to, &[]).await;
                    sleep(length / 4).await;
                }
                site.set_clock(host, 0)?;
                sleep(Duration::from_millis(1_100)).await;
            }
            _ => {
                hosts.iter().for_each(|host| site.signal(*host, Signal::KILL));
                for &host in &hosts {
                    site.stop(host, Signal::KILL).await;
                    if kind == Kind::PowerCut {
                        site.disk(host).cut_power().await?;
                    }
                }
                let absence = match kind {
                    // So long that a task frozen for want of a permit would show a gap.
                    Kind::Outage => Duration::from(NODE_TIMEOUT) + Duration::from_micros(SLACK) + length,
                    _ if hits_all => length / 4,
                    _ => length,
                };
                sleep(absence).await;
                hosts.iter().try_for_each(|host| site.start(*host))?;
            }
        }
        Ok(())
    };
    draw.inject(target, Harm::None, body).await
}

/// Adds a controller on a free host, and then removes this one, which must stop by itself.
async fn relocate(lab: &Lab, old: Host, members: &[Host]) -> anyhow::Result<()> {
    let new = CONTROLLER_HOSTS.cycle().skip(old).find(|host| !members.contains(host)).context("no host is free")?;
    join(lab, new).await?;
    locked(&lab.members).hosts.push(new);
    insist(lab, &["cluster", "remove", &Site::name(old)], &[]).await?;
    // One that the others refuse for its CA cannot hear of its removal.
    let is_shut_out = || {
        let [own, others] = [old, new].map(|host| std::fs::read(lab.site.own_folder(host).join("ca.pem")).ok());
        own != others
    };
    let has_stopped = within(PATIENCE, async || !lab.site.is_running(old) || is_shut_out()).await;
    anyhow::ensure!(has_stopped, "{} goes on after its removal", Site::name(old));
    lab.site.stop(old, Signal::KILL).await;
    let mut members = locked(&lab.members);
    members.hosts.retain(|host| *host != old);
    members.tainted.take_if(|tainted| *tainted == old);
    Ok(())
}
