//! The one outbound stream to the leader.

mod connections;
mod last_lines;
mod pace;
mod tunnel;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use rackem_disk::{Survive, record};
use rackem_proto::dial::{Dialer, Unreachable, bare};
use rackem_proto::node::node_link_client::NodeLinkClient;
use rackem_proto::node::to_node::Message;
use rackem_proto::node::{self as pb, from_node};
use rackem_proto::{LEADER_HEADER, MAX_MESSAGE_BYTES};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use self::connections::{Connections, is_an_answer, redial};
use self::last_lines::LastLines;
use self::pace::Pace;
use crate::certificate::CONTROLLERS_FILE;
use crate::daemon::Event;
use crate::host::Host;
use crate::output;

const ATTACH_TIMEOUT: Duration = Duration::from_secs(3);
const OUTPUT_READERS: usize = 256;
const TUNNELS: usize = 8_192;

struct Link {
    host: Arc<Host>,
    dialer: watch::Receiver<Dialer>,
    reports: watch::Receiver<Option<pb::Report>>,
    events: mpsc::Sender<Event>,
    readers: Arc<Semaphore>,
    tunnels: Arc<Semaphore>,
    /// A second connection to this leader, so that no chatty job or slow reader delays a heartbeat. Each call on it
    /// has its own flow control.
    side: Option<Channel>,
    /// As a leader last gave them. They outlast the controllers that `node.toml` names.
    members: pb::Controllers,
    pace: Pace,
    /// As the last leader asked, until it has been heeded.
    yield_for: Duration,
    /// When to ask for the new CA that the leader has named.
    renew_at: Option<Instant>,
}

/// A stream that the leader has accepted. Dropping it detaches the node, unless a later one has taken over.
struct Attached {
    outbound: mpsc::Sender<pb::FromNode>,
    inbound: Streaming<pb::ToNode>,
    sent: pb::Report,
}

/// Keeps the node attached to whichever controller leads. It ends only if the controller finds the node's settings wrong.
pub async fn run(
    host: Arc<Host>,
    dialer: watch::Receiver<Dialer>,
    mut reports: watch::Receiver<Option<pb::Report>>,
    events: mpsc::Sender<Event>,
    turns: Arc<Semaphore>,
) -> anyhow::Result<()> {
    reports.wait_for(Option::is_some).await?;
    let members = record::load(&host.folder.join(CONTROLLERS_FILE)).unwrap_or_default();
    let readers = Arc::new(Semaphore::new(OUTPUT_READERS));
    let tunnels = Arc::new(Semaphore::new(TUNNELS));
    let mut connections = Connections::new(dialer.clone());
    let mut link = Link {
        host,
        dialer,
        reports,
        events,
        readers,
        tunnels,
        side: None,
        members,
        pace: Pace::new(),
        yield_for: Duration::ZERO,
        renew_at: None,
    };
    let mut addresses = Vec::new();
    let (mut hint, mut complained) = (None::<String>, false);
    loop {
        link.refresh(&mut addresses);
        let hinted = hint.is_some();
        let order: Vec<String> = hint.take().into_iter().chain(addresses.iter().cloned()).collect();
        let turn = turns.acquire().await?;
        link.pace.began = Instant::now();
        let mut dialled_with = link.dialer.clone();
        dialled_with.mark_unchanged();
        let dialled = match connections.get(&order[0]) {
            Some(channel) => Ok((0, channel)),
            None if hinted || link.pace.is_congested() => link.dialer().any(&order[..1]).await,
            None => link.dialer().any(&order).await,
        };
        drop(turn);
        let cause = match dialled {
            Err(Unreachable { cause, .. }) => {
                addresses.sort_by_key(|address| *address == order[0]);
                cause
            }
            Ok((chosen, mut channel)) => {
                let others = Vec::from_iter(addresses.iter().filter(|address| **address != order[chosen]));
                let Err(status) = tokio::select! {
                    ended = link.stay(&order[chosen], &mut channel, &mut dialled_with) => ended,
                    never = connections.stand_by(&others, &turns) => match never {},
                };
                link.host.health.imex_domain.send_if_modified(|domain| domain.take().is_some());
                let is_current = !dialled_with.has_changed().unwrap_or(false);
                connections.set(&order[chosen], (is_current && is_an_answer(&status)).then_some(channel));
                // A controller refuses a certificate by closing the connection just after the handshake.
                if link.pace.failures > 0 && !is_an_answer(&status) && status.code() != Code::DeadlineExceeded {
                    link.host.certificate_doubts.notify_one();
                }
                if status.code() == Code::DeadlineExceeded && link.pace.failures == 0 {
                    connections.drop_silent().await;
                }
                anyhow::ensure!(
                    status.code() != Code::InvalidArgument,
                    "the controller refuses this node: {}",
                    status.message()
                );
                hint = status.metadata().get(LEADER_HEADER).and_then(|address| Some(address.to_str().ok()?.to_owned()));
                addresses.sort_by_key(|address| *address == order[chosen]);
                format!("{}: {}", order[chosen], status.message())
            }
        };
        complained &= link.pace.failures > 0;
        let (ceiling, failures) = (link.pace.fail(Instant::now()), link.pace.failures);
        if failures.is_multiple_of(60) || (failures >= 5 && !std::mem::replace(&mut complained, true)) {
            tracing::warn!(cause, "not attached to a leader; jobs go on");
        }
        if hint.is_none() || hinted {
            // Jitter keeps thousands of nodes from dialling in step.
            sleep(rand::random_range(ceiling / 3..ceiling)).await;
            link.let_others_go_first().await;
        }
    }
}

/// Whether the leader may be waiting for what has changed. It is not for a mere position, an attempt that has yet to
/// prepare, or one that has been forgotten.
fn has_news(sent: &pb::Report, now: &pb::Report) -> bool {
    let has_got_far = |held: &&pb::Held| {
        held.progress.as_ref().is_some_and(|own| own.prepared || own.failure.is_some() || own.killed || own.gone)
    };
    let of_node = |report: &pb::Report| pb::Report { acted_on: None, held: Vec::new(), ..report.clone() };
    now.held.iter().filter(has_got_far).any(|held| !sent.held.contains(held)) || of_node(sent) != of_node(now)
}

fn silent() -> Status {
    Status::deadline_exceeded("the controller does not answer")
}

impl Link {
    fn dialer(&self) -> Dialer {
        self.dialer.borrow().clone().for_heartbeats()
    }

    /// Makes `addresses` those of the settings and of the members, in the order that it has.
    fn refresh(&self, addresses: &mut Vec<String>) {
        let known = || self.host.settings.endpoints.iter().chain(&self.members.addresses).map(|address| bare(address));
        addresses.retain(|address| known().any(|one| one == address));
        for address in known() {
            if !addresses.iter().any(|one| one == address) {
                addresses.push(address.to_owned());
            }
        }
    }

    /// A new leader can start jobs sooner if it hears first from the nodes that are free or have news.
    async fn let_others_go_first(&mut self) {
        let runs_on = |held: &pb::Held| {
            held.progress
                .as_ref()
                .is_some_and(|now| now.started && !now.succeeded && now.failure.is_none() && !now.gone)
        };
        let is_needed = |report: &Option<pb::Report>| {
            report.as_ref().is_none_or(|report| report.held.is_empty() || !report.held.iter().all(runs_on))
        };
        let pause = std::mem::take(&mut self.yield_for).mul_f64(rand::random_range(0.5..1.0));
        let _ = timeout(pause, self.reports.wait_for(is_needed)).await;
    }

    fn take_keys(&mut self, keys: pb::Keys) {
        let pause = Duration::from_millis(rand::random_range(0..=keys.renew_within_ms));
        self.renew_at = keys.is_behind.then(|| Instant::now() + pause);
        self.host.keys.send_replace(keys);
    }

    fn learn(&mut self, members: pb::Controllers) {
        if std::mem::replace(&mut self.members, members) != self.members
            && let Err(error) = record::save(&self.host.folder.join(CONTROLLERS_FILE), Survive::PowerCut, &self.members)
        {
            tracing::warn!(%error, "cannot record the controllers' addresses");
        }
    }

    /// It has the inventory only if that differs from the one last `sent`.
    fn next_report(&mut self, sent: &mut pb::Report, leader_ms: Option<u64>) -> pb::FromNode {
        let mut report = self.reports.borrow_and_update().clone().unwrap_or_default();
        if std::mem::replace(sent, report.clone()).inventory == report.inventory {
            report.inventory = None;
        }
        let sent_ms = rackem_supervisor::uptime_ms();
        let unvouched_ms = self.host.witness().unvouched_ms(sent_ms);
        let testimony = leader_ms.map(|leader_ms| pb::Testimony { unvouched_ms, leader_ms });
        let (message, usage) = (Some(from_node::Message::Report(report)), self.host.meters.latest());
        pb::FromNode { message, sent_ms, testimony, usage, last_lines: None }
    }

    /// A connection goes on showing the certificate that it began with, and retiring a CA would cut every node off at
    /// once. So after a renewal the node moves to a new `channel`. It leaves the old one last, so that it stays attached.
    async fn stay(
        &mut self,
        address: &str,
        channel: &mut Channel,
        dialled_with: &mut watch::Receiver<Dialer>,
    ) -> Result<Infallible, Status> {
        let mut attached = self.attach(address, channel.clone()).await?;
        loop {
            *channel = tokio::select! {
                ended = self.converse(address, &mut attached) => return ended,
                renewed = redial(dialled_with, address) => renewed,
            };
            attached = self.attach(address, channel.clone()).await?;
        }
    }

    async fn attach(&mut self, address: &str, channel: Channel) -> Result<Attached, Status> {
        let (outbound, stream) = mpsc::channel(1);
        let mut sent = pb::Report::default();
        let _ = outbound.try_send(self.next_report(&mut sent, None));
        let mut client = NodeLinkClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let attach = timeout(ATTACH_TIMEOUT, client.attach(ReceiverStream::new(stream)));
        let inbound = attach.await.map_err(|_| silent())??.into_inner();
        self.side = None;
        self.pace.succeed();
        tracing::info!(leader = address, "attached");
        Ok(Attached { outbound, inbound, sent })
    }

    async fn converse(&mut self, address: &str, attached: &mut Attached) -> Result<Infallible, Status> {
        let Attached { outbound, inbound, sent } = attached;
        // The last answer with a quorum behind it, by this leader's clock.
        let mut leader_ms = None;
        let (mut heard, mut spoke, mut due) = (Instant::now(), Instant::now(), false);
        // A change that is no news waits until then for one that is.
        let mut deadline = None;
        let mut last_lines = LastLines::new(&self.host);
        loop {
            let heartbeat = self.pace.heartbeat;
            tokio::select! {
                biased;
                message = inbound.message() => {
                    heard = Instant::now();
                    match message?.ok_or_else(silent)?.message {
                        Some(Message::Ack(ack)) => {
                            self.pace.heartbeat = Duration::from_millis(ack.heartbeat_ms.max(50));
                            self.yield_for = Duration::from_millis(ack.yield_ms);
                            if let Some(sent_ms) = ack.confirmed_ms {
                                self.host.witness().hear_leader(rackem_supervisor::uptime_ms());
                                leader_ms = Some(ack.leader_ms);
                                let _ = self.events.send(Event::Confirmed(sent_ms, ack)).await;
                            }
                        }
                        Some(Message::Controllers(members)) => self.learn(members),
                        Some(Message::Keys(keys)) => self.take_keys(keys),
                        Some(Message::Launch(launch)) => drop(self.events.send(Event::Launch(Box::new(launch))).await),
                        Some(Message::Desired(desired)) => drop(self.events.send(Event::Desired(desired)).await),
                        Some(Message::OutputWanted(wanted)) => self.send_output(address, wanted),
                        Some(Message::TunnelWanted(wanted)) => self.open_tunnel(address, wanted),
                        Some(Message::ImexDomain(domain)) => drop(self.host.health.imex_domain.send_replace(Some(domain))),
                        Some(Message::Membership(now)) => drop(self.events.send(Event::Membership(now)).await),
                        None => {}
                    }
                }
                () = sleep_until(heard + (heartbeat * 3).max(Duration::from_secs(1))) => return Err(silent()),
                Ok(slot) = outbound.reserve(), if due => {
                    let last_lines = last_lines.next(heartbeat);
                    slot.send(pb::FromNode { last_lines, ..self.next_report(sent, leader_ms) });
                    (spoke, due, deadline) = (Instant::now(), false, None);
                }
                _ = self.reports.changed(), if !due => {
                    due = self.reports.borrow().as_ref().is_some_and(|now| has_news(sent, now));
                    deadline.get_or_insert(Instant::now() + (heartbeat / 10));
                }
                () = sleep_until(deadline.unwrap_or(spoke + heartbeat).min(spoke + heartbeat)), if !due => due = true,
                () = sleep_until(self.renew_at.unwrap_or(heard)), if self.renew_at.is_some() => {
                    self.renew_at = None;
                    self.host.certificate_doubts.notify_one();
                }
            }
        }
    }

    fn side(&mut self, address: &str) -> Option<Channel> {
        if self.side.is_none() || self.dialer.has_changed().unwrap_or(false) {
            self.side = self.dialer.borrow_and_update().endpoint(address).ok().map(|endpoint| endpoint.connect_lazy());
        }
        self.side.clone()
    }

    fn open_tunnel(&mut self, address: &str, wanted: pb::TunnelWanted) {
        let (Some(channel), Ok(slot)) = (self.side(address), self.tunnels.clone().try_acquire_owned()) else {
            tracing::warn!(limit = TUNNELS, "too many calls for steps");
            return;
        };
        let run = tunnel::run(self.host.clone(), channel, wanted);
        tokio::spawn(async move {
            run.await;
            drop(slot);
        });
    }

    fn send_output(&mut self, address: &str, wanted: pb::OutputWanted) {
        let (Some(channel), Ok(slot)) = (self.side(address), self.readers.clone().try_acquire_owned()) else {
            tracing::warn!(limit = OUTPUT_READERS, "too many readers of output");
            return;
        };
        let (host, reports) = (self.host.clone(), self.reports.clone());
        tokio::spawn(async move {
            let (parts, stream) = mpsc::channel(2);
            let mut client = NodeLinkClient::new(channel);
            let call = client.send_output(ReceiverStream::new(stream));
            let read = async {
                output::read(&host, wanted, reports, parts).await;
                std::future::pending().await
            };
            tokio::select! {
                _ = call => {}
                () = read => {}
            }
            drop(slot);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holding(progress: pb::Progress) -> pb::Report {
        pb::Report { held: vec![pb::Held { progress: Some(progress), ..Default::default() }], ..Default::default() }
    }

    #[test]
    fn only_what_the_leader_waits_for_is_news() {
        let (idle, none) = (pb::Report::default(), pb::Progress::default);
        let prepared = holding(pb::Progress { prepared: true, ..none() });
        let moved_on = pb::Report { acted_on: Some(pb::Position { epoch: 1, index: 2 }), ..prepared.clone() };
        for (sent, now, is_news) in [
            (&idle, holding(pb::Progress { sandboxed: true, ..none() }), false),
            (&prepared, moved_on, false),
            (&holding(pb::Progress { gone: true, ..none() }), idle.clone(), false),
            (&idle, prepared.clone(), true),
            (&idle, holding(pb::Progress { failure: Some(Default::default()), ..none() }), true),
            (&prepared, holding(pb::Progress { prepared: true, started: true, ..none() }), true),
            (&idle, pb::Report { fault: Some("broken".into()), ..idle.clone() }, true),
        ] {
            assert_eq!(has_news(sent, &now), is_news, "{now:?}");
        }
    }
}
