//! Partitions, loss and delay.

use rand::RngExt;
use tokio::time::sleep;

use super::{Draw, Kind};
use crate::history::Harm;
use crate::lab::locked;
use crate::lab::network::{Conditions, Host, Rule};
use crate::lab::site::{CONTROLLER_HOSTS, NODE_HOSTS, Site};
use crate::workload::{RACKS, TRAYS};

pub async fn harm(mut draw: Draw<'_>) -> anyhow::Result<()> {
    let leader = *locked(&draw.lab.leader);
    let follower = locked(&draw.lab.members).hosts.iter().copied().find(|host| *host != leader).unwrap_or(leader);
    let node = draw.random.random_range(NODE_HOSTS);
    let first = NODE_HOSTS.start() + draw.random.random_range(..RACKS as usize) * TRAYS as usize;
    let (peers, everyone) = (Vec::from_iter(CONTROLLER_HOSTS), Vec::from_iter(0..=*NODE_HOSTS.end()));
    let rack = Vec::from_iter(first..first + TRAYS as usize);

    // In turn, so that a short run has them all.
    let (what, from, to, both_ways): (_, Vec<Host>, Vec<Host>, _) = match (draw.kind, draw.round % 9) {
        (Kind::Partition, 0) => ("the leader isolated", vec![leader], everyone, true),
        (Kind::Partition, 1) => ("a rack cut off", rack, everyone, true),
        (Kind::Partition, 2) => ("the leader hears no peer", peers, vec![leader], false),
        (Kind::Partition, 3) => ("the leader cut from its peers", vec![leader], peers, true),
        (Kind::Partition, 4) => ("no peer hears the leader", vec![leader], peers, false),
        (Kind::Partition, 5) => ("a node hears nothing", everyone, vec![node], false),
        (Kind::Partition, 6) => ("the leader cut from one peer", vec![leader], vec![follower], true),
        (Kind::Partition, 7) => ("a rack cut from the controllers", rack, peers, true),
        (Kind::Partition, _) => ("nobody hears a node", vec![node], everyone, false),
        (_, round) if round % 3 == 0 => ("between the controllers", peers.clone(), peers, true),
        (_, round) if round % 3 == 1 => ("at a rack", rack, everyone, true),
        _ => ("at the leader", vec![leader], everyone, true),
    };
    let conditions = match draw.kind {
        Kind::Loss => Conditions { loss_percent: draw.random.random_range(2..25), ..Conditions::default() },
        Kind::Delay => Conditions { delay: draw.between(10, 150), ..Conditions::default() },
        _ => Conditions { cut: true, ..Conditions::default() },
    };
    let narrow = if from.len() <= to.len() { &from } else { &to };
    let names: Vec<_> = narrow.iter().copied().map(Site::name).collect();
    let hits_nodes = NODE_HOSTS.contains(&narrow[0]);
    let length = if hits_nodes && conditions.cut { draw.silence() } else { draw.between(500, 3_000) };
    let target = if narrow.len() == 1 { format!("{what}: {}", names[0]) } else { what.to_owned() };
    let harm = if hits_nodes { Harm::Silences(names) } else { Harm::None };
    let body = async {
        let _imposed = draw.lab.weather.impose(Rule { from, to, both_ways, conditions });
        sleep(length).await;
    };
    draw.inject(target, harm, body).await;
    Ok(())
}
