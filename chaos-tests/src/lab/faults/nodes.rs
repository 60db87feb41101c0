//! Faults of one node: its daemon dies or hangs, or it reboots.

use rand::RngExt;
use rustix::process::Signal;
use tokio::time::sleep;

use super::{Draw, Kind};
use crate::history::Harm;
use crate::lab::site::{NODE_HOSTS, Site};
use crate::workload::TRAYS;

pub async fn harm(mut draw: Draw<'_>, rack: usize) -> anyhow::Result<()> {
    let host = NODE_HOSTS.start() + rack * TRAYS as usize + draw.random.random_range(..TRAYS as usize);
    let (site, name, length, kind) = (&draw.lab.site, Site::name(host), draw.silence(), draw.kind);
    anyhow::ensure!(site.is_running(host), "{name} has ended by itself: {}", site.last_words(host));
    let harm = if kind == Kind::Reboot { Harm::Reboots(name.clone()) } else { Harm::Silences(vec![name.clone()]) };
    let body = async {
        match kind {
            Kind::Pause => site.signal(host, Signal::STOP),
            Kind::Reboot => site.power_off(host).await?,
            _ => site.stop(host, Signal::KILL).await,
        }
        sleep(length).await;
        site.signal(host, Signal::CONT);
        if kind == Kind::Pause { Ok(()) } else { site.start(host) }
    };
    draw.inject(name, harm, body).await
}
