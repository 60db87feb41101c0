//! Faults of one node: its daemon dies or hangs, or it reboots.

use std::time::Duration;

use rustix::process::Signal;
use tokio::time::sleep;

use super::{Draw, Kind};
use crate::history::Harm;
use crate::lab::network::Host;
use crate::lab::site::Site;

pub async fn harm(mut draw: Draw<'_>, rack: usize) -> anyhow::Result<()> {
    let (host, length) = (draw.tray(rack), draw.silence());
    strike(&draw, host, length).await
}

pub async fn strike(draw: &Draw<'_>, host: Host, length: Duration) -> anyhow::Result<()> {
    let (site, name, kind) = (&draw.lab.site, Site::name(host), draw.kind);
    let _tray = draw.lab.trays[&host].lock().await;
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
