//! The daemon's one port, on which it asks the witnesses to renew its permits and answers as a witness itself.
//!
//! A node that hears no leader cannot tell an outage from its own partition. The witnesses can: in an outage they
//! have no leader either.

pub mod asking;
mod datagram;
pub mod vouching;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rackem_proto::node::datagram::Kind;
use rackem_proto::node::{self as pb, Renewal};
use tokio::net::{UdpSocket, lookup_host};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, sleep};

use self::asking::Asker;
use self::datagram::Seal;
use crate::daemon::Event;
use crate::host::Host;
use crate::settings::Settings;
use rackem_supervisor::uptime_ms;

pub const FILE: &str = "witnesses";
const USUAL_PORT: u16 = 7403;
/// Between looks at a witness's name, and after one that has failed.
const LOOKUP_INTERVALS: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(1)];

/// What the daemon knows that bears on asking.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Needs {
    pub panel: Option<pb::Panel>,
    pub has_attempts: bool,
    /// When the last report that a leader has confirmed was sent.
    pub confirmed_ms: Option<u64>,
}

/// Several daemons may share a host, so with no `witness_port` any port will do. The last one is the best,
/// because during an outage nobody can be told of another.
pub fn bind(settings: &Settings, last_port: u16) -> anyhow::Result<UdpSocket> {
    let own = settings.address.as_deref().and_then(|address| address.parse().ok()).filter(IpAddr::is_loopback);
    let hosts = own.map_or(vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()], |own| vec![own]);
    let unset = [last_port, USUAL_PORT].into_iter().filter(|port| *port != 0).chain([0]);
    let ports = settings.witness_port.map_or(unset.collect(), |port| vec![port]);
    let addresses = ports.iter().flat_map(|port| hosts.iter().map(|host| SocketAddr::new(*host, *port)));
    let socket = std::net::UdpSocket::bind(&Vec::from_iter(addresses)[..]);
    let socket = socket.with_context(|| format!("cannot listen on the UDP port {} (`witness_port`)", ports[0]))?;
    socket.set_nonblocking(true)?;
    Ok(UdpSocket::from_std(socket)?)
}

/// Runs for as long as the daemon does.
pub async fn serve(host: Arc<Host>, socket: UdpSocket, needs: watch::Receiver<Needs>, events: mpsc::Sender<Event>) {
    loop {
        let panel = needs.borrow().panel.clone();
        let sitting = async {
            let Some(panel) = &panel else { return std::future::pending().await };
            Sitting::new(&host, &socket, panel, &events).run(needs.clone()).await
        };
        let mut changes = needs.clone();
        tokio::select! {
            biased;
            changed = changes.wait_for(|now| now.panel != panel) => if changed.is_err() {
                return;
            },
            () = sitting => {}
        }
    }
}

/// The time in which one panel is the node's.
struct Sitting<'a> {
    host: &'a Host,
    socket: &'a UdpSocket,
    panel: &'a pb::Panel,
    events: &'a mpsc::Sender<Event>,
    /// Two during a rotation of the CA, when nodes change their key at different moments.
    seals: Vec<Seal>,
    /// Tells answers to this sitting's questions from all others.
    nonce: u64,
    asker: Asker,
    /// For each witness.
    addresses: Vec<watch::Receiver<Option<SocketAddr>>>,
    _lookups: JoinSet<()>,
}

impl<'a> Sitting<'a> {
    fn new(
        host: &'a Host,
        socket: &'a UdpSocket,
        panel: &'a pb::Panel,
        events: &'a mpsc::Sender<Event>,
    ) -> Sitting<'a> {
        let has_ipv6 = socket.local_addr().is_ok_and(|own| own.is_ipv6());
        let mut lookups = JoinSet::new();
        let addresses = panel.witnesses.iter().map(|seat| {
            let (found, address) = watch::channel(None);
            lookups.spawn(look_up(seat.clone(), has_ipv6, found));
            address
        });
        Sitting {
            host,
            socket,
            panel,
            events,
            seals: [&panel.key, &panel.previous_key].into_iter().filter_map(|key| Seal::new(key)).collect(),
            nonce: rand::random(),
            asker: Asker::new(panel.witnesses.len(), panel.permit_ms, panel.exempt),
            addresses: addresses.collect(),
            _lookups: lookups,
        }
    }

    /// Never returns.
    async fn run(mut self, needs: watch::Receiver<Needs>) {
        let mut ticks = interval(Duration::from_millis(self.asker.interval_ms()));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut buffer, mut told) = ([0; datagram::MAX_BYTES], None);
        loop {
            let renewal = tokio::select! {
                _ = ticks.tick() => self.tick(&needs.borrow()),
                Ok((length, from)) = self.socket.recv_from(&mut buffer) => self.receive(&buffer[..length], from),
            };
            // The daemon may have reported that it goes by another panel.
            if needs.borrow().panel.as_ref() != Some(self.panel) {
                return std::future::pending().await;
            }
            if let Some(renewal) = renewal {
                let _ = self.events.send(Event::Vouched(renewal)).await;
            }
            let reaches = self.asker.reaches_panel();
            if told.replace(reaches) != Some(reaches) {
                let _ = self.events.send(Event::ReachesPanel(reaches)).await;
            }
        }
    }

    fn tick(&mut self, needs: &Needs) -> Option<Renewal> {
        needs.confirmed_ms.into_iter().for_each(|sent_ms| self.asker.hear_leader(sent_ms));
        let due = self.asker.tick(needs.has_attempts, uptime_ms());
        for (seat, address) in self.panel.witnesses.iter().zip(&self.addresses) {
            let (Some(asking::Question { sent_ms, permit_ms }), Some(address)) = (due.question, *address.borrow())
            else {
                continue;
            };
            let question = pb::Question { witness: seat.node.clone(), nonce: self.nonce, sent_ms, permit_ms };
            self.send(Kind::Question(question), address);
        }
        due.renewal
    }

    fn receive(&mut self, bytes: &[u8], from: SocketAddr) -> Option<Renewal> {
        match self.seals.iter().find_map(|seal| seal.open(bytes))? {
            Kind::Question(question) if question.witness == self.host.name => {
                let leaderless_ms = self.host.witness().answer(question.permit_ms, uptime_ms());
                self.send(Kind::Answer(pb::Answer { question: Some(question), leaderless_ms }), from);
                None
            }
            Kind::Question(_) => None,
            Kind::Answer(pb::Answer { question, leaderless_ms }) => {
                let question = question.filter(|question| question.nonce == self.nonce)?;
                let place = self.panel.witnesses.iter().position(|seat| seat.node == question.witness)?;
                self.asker.hear(place, question.sent_ms, leaderless_ms, uptime_ms())
            }
        }
    }

    /// One that is not sent is like one that is lost, and one that is heard twice counts once.
    fn send(&self, kind: Kind, to: SocketAddr) {
        for seal in &self.seals {
            let _ = self.socket.try_send_to(&seal.sign(kind.clone()), to);
        }
    }
}

/// Keeps the last address that it has found, since whatever has taken the controllers may have taken DNS too.
async fn look_up(seat: pb::Seat, has_ipv6: bool, found: watch::Sender<Option<SocketAddr>>) {
    loop {
        let all = lookup_host((seat.host.as_str(), seat.port as u16)).await.into_iter().flatten();
        let address = all.filter(|address| has_ipv6 || address.is_ipv4()).min_by_key(SocketAddr::is_ipv6);
        if address.is_some() {
            found.send_replace(address);
        }
        sleep(LOOKUP_INTERVALS[usize::from(address.is_none())]).await;
    }
}
