//! One node's control stream, from its first report until either end lets go.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryFutureExt};
use openraft::async_runtime::WatchReceiver;
use rackem_lifecycle::{CONFIRMATION_AGE, Report, Testimony, orders, pace, permitted, reboot_order, suspect_after};
use rackem_proto::node::node_link_server::NodeLink;
use rackem_proto::node::to_node::Message;
use rackem_proto::node::wanted::Goal;
use rackem_proto::node::{self as pb, from_node, output_part::Part};
use rackem_state::{AttemptId, CaStage, Digest, LaunchId, NodeName, Span, State, Time};
use rackem_topology::hostlist;
use tokio::sync::{Notify, mpsc};
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::step_reports::NodeClock;
use super::{News, Session, desired, report};
use crate::auth::attempt_tokens::AttemptTokens;
use crate::auth::hosts::Speaker;
use crate::controller::Controller;
use crate::leader::{Leadership, Office};
use rackem_store::raft::StoredMembership;

/// A node that takes nothing for this long is let go; it will dial again.
const SEND_TIMEOUT: Duration = Duration::from_secs(10);
/// During an election a node waits here, which is cheaper than dialling again and again.
const ELECTION_PATIENCE: Duration = Duration::from_millis(700);
/// About as many nodes as one core of a new leader can take in.
const ATTACHES_PER_MS: u64 = 5;

pub struct LinkService(pub Arc<Controller>);

fn speaker<T>(request: &Request<T>) -> Result<NodeName, Status> {
    Speaker::of(request).map(|speaker| speaker.host.name)
}

#[tonic::async_trait]
impl NodeLink for LinkService {
    type AttachStream = BoxStream<'static, Result<pb::ToNode, Status>>;
    type TunnelStream = ReceiverStream<Result<pb::ToSupervisor, Status>>;

    async fn ping(&self, request: Request<pb::PingRequest>) -> Result<Response<pb::PingResponse>, Status> {
        speaker(&request).map(|_| Response::new(pb::PingResponse {}))
    }

    async fn tunnel(
        &self,
        request: Request<Streaming<pb::FromSupervisor>>,
    ) -> Result<Response<Self::TunnelStream>, Status> {
        let node = speaker(&request)?;
        self.0.office()?.links.accept_tunnel(&node, request.into_inner()).await.map(Response::new)
    }

    async fn attach(&self, request: Request<Streaming<pb::FromNode>>) -> Result<Response<Self::AttachStream>, Status> {
        let speaker = Speaker::of(&request)?;
        let mut leadership = self.0.leadership.subscribe();
        let _ = timeout(ELECTION_PATIENCE, leadership.wait_for(|now| !matches!(now, Leadership::Unknown))).await;
        let office = self.0.office()?;
        speaker.pin(&self.0).await?;
        let (node, mut inbound) = (speaker.host.name, request.into_inner());
        let first = timeout(SEND_TIMEOUT, next_report(&mut inbound)).await;
        let Heartbeat { report: first, sent_ms, usage, .. } =
            first.map_err(|_| Status::deadline_exceeded("the node sent no report"))??;
        let (feature_level, advice) = (first.feature_level, report::advice(&first));
        let state = self.0.state();
        let partly_read = report::partly_read(&state, &first);
        let node_clock = NodeClock::new(office.clock.now(), sent_ms);
        let first = report::read(&node, &state, node_clock, first, None)?;

        let (invitations, invited) = mpsc::channel(16);
        let session = Arc::new(Session {
            boot_id: first.boot_id.clone(),
            feature_level,
            heard: Mutex::new(office.clock.now()),
            advice: Mutex::new(advice),
            state_changed: Notify::new(),
            replaced: Notify::new(),
            invitations,
        });
        self.take_over(&office, &node, &session)?;
        office.usage.hear(&state, &node, office.clock.now(), usage);
        let (outbound, stream) = mpsc::channel(16);
        let controller = self.0.clone();
        let link = Link {
            controller,
            office,
            node,
            session,
            outbound,
            last: first,
            partly_read,
            sent_ms,
            node_clock,
            sent: None,
            launched: BTreeSet::new(),
            memberships: BTreeMap::new(),
            members: None,
            imex_domain: None,
            keys_sent: None,
        };
        tokio::spawn(link.run(inbound, invited));
        Ok(Response::new(ReceiverStream::new(stream).map(|message| *message).boxed()))
    }

    async fn send_output(
        &self,
        request: Request<Streaming<pb::OutputPart>>,
    ) -> Result<Response<pb::SendOutputResponse>, Status> {
        let node = speaker(&request)?;
        let mut parts = request.into_inner();
        let Some(Part::Ticket(ticket)) = parts.message().await?.and_then(|first| first.part) else {
            return Err(Status::invalid_argument("output must begin with its ticket"));
        };
        let reader =
            self.0.office()?.links.redeem(&node, ticket).ok_or_else(|| Status::not_found("nobody is waiting"))?;
        let mut next = Some(Part::Ticket(ticket));
        while let Some(part) = next
            && reader.send(part).await.is_ok()
        {
            next = tokio::select! {
                message = parts.message() => message?.and_then(|message| message.part),
                () = reader.closed() => None,
            };
        }
        Ok(Response::new(pb::SendOutputResponse {}))
    }
}

impl LinkService {
    fn take_over(&self, office: &Office, node: &NodeName, session: &Arc<Session>) -> Result<(), Status> {
        let mut tables = office.links.tables();
        if let Some(old) = tables.sessions.get(node) {
            // Two hosts with one certificate would look like endless reboots, each of which frees the node.
            let silence = office.clock.now().since(*old.heard.lock().expect("a panic stops the process"));
            if old.boot_id != session.boot_id && silence < suspect_after(self.0.state().policy()) {
                return Err(Status::already_exists(format!("another host is attached as {node}")));
            }
            old.replaced.notify_one();
        }
        tables.sessions.insert(node.clone(), session.clone());
        Ok(())
    }
}

struct Heartbeat {
    report: pb::Report,
    sent_ms: u64,
    testimony: Option<pb::Testimony>,
    last_lines: Option<pb::LastLines>,
    usage: Vec<pb::LaunchUsage>,
}

async fn next_report(inbound: &mut Streaming<pb::FromNode>) -> Result<Heartbeat, Status> {
    loop {
        let message = inbound.message().await?.ok_or_else(|| Status::cancelled("the node closed its stream"))?;
        if let Some(from_node::Message::Report(report)) = message.message {
            return Ok(Heartbeat {
                report,
                sent_ms: message.sent_ms,
                testimony: message.testimony,
                last_lines: message.last_lines,
                usage: message.usage,
            });
        }
    }
}

struct Link {
    controller: Arc<Controller>,
    office: Arc<Office>,
    node: NodeName,
    session: Arc<Session>,
    /// Boxed, because a channel sets room aside for 32 messages.
    outbound: mpsc::Sender<Box<Result<pb::ToNode, Status>>>,
    last: Report,
    /// The last inventory, while the feature level is too low for all of it.
    partly_read: Option<pb::Inventory>,
    /// When the node sent its last report, by its own clock.
    sent_ms: u64,
    node_clock: NodeClock,
    /// Without its position, and with the last log index that the node must be seen to act on.
    sent: Option<(pb::Desired, Option<u64>)>,
    launched: BTreeSet<LaunchId>,
    /// The generation that the node has of each attempt's membership.
    memberships: BTreeMap<AttemptId, u64>,
    /// The controllers that the node has been told of.
    members: Option<Arc<StoredMembership>>,
    /// As the node has been told.
    imex_domain: Option<Arc<pb::ImexDomain>>,
    /// The stage for which the node has been sent keys.
    keys_sent: Option<CaStage>,
}

impl Link {
    async fn run(mut self, inbound: Streaming<pb::FromNode>, invited: mpsc::Receiver<Box<Message>>) {
        let (office, session) = (self.office.clone(), self.session.clone());
        let status = tokio::select! {
            Err(status) = self.converse(inbound, invited) => status,
            () = session.replaced.notified() => Status::aborted("the node has attached again"),
            () = office.closed.cancelled() => Status::unavailable("this controller no longer leads"),
        };
        tracing::debug!(node = %self.node, cause = status.message(), "node detached");
        let heard = *session.heard.lock().expect("a panic stops the process");
        office.links.post(&self.node, &session, News { heard, report: None, testimony: None, attached: false });
        let _ = self.outbound.try_send(Err(status).into());
    }

    async fn converse(
        &mut self,
        mut inbound: Streaming<pb::FromNode>,
        mut invited: mpsc::Receiver<Box<Message>>,
    ) -> Result<(), Status> {
        self.acknowledge(true, None).await?;
        self.send_keys().await?;
        self.send_desired().await?;
        self.send_imex_domain().await?;
        loop {
            tokio::select! {
                wire = next_report(&mut inbound) => {
                    let Heartbeat { report: wire, sent_ms, testimony, last_lines, usage } = wire?;
                    if let Some(lines) = last_lines {
                        self.office.links.last_lines.replace(&self.node, lines);
                    }
                    self.node_clock.adjust(self.office.clock.now(), sent_ms);
                    let report = self.read(wire)?;
                    if report.boot_id != self.session.boot_id {
                        return Err(Status::invalid_argument("the boot id changed within a stream"));
                    }
                    // Before the planner hears of an end, so that the totals are there to be logged with it.
                    self.office.usage.hear(&self.controller.state(), &self.node, self.office.clock.now(), usage);
                    let changed = report != self.last;
                    (self.last, self.sent_ms) = (report, sent_ms);
                    self.acknowledge(changed, testimony).await?;
                    // The witnesses' key changes with them.
                    if self.send_keys().await? {
                        self.send_desired().await?;
                    }
                }
                () = self.session.state_changed.notified() => {
                    self.send_desired().await?;
                    self.send_imex_domain().await?;
                }
                Some(invitation) = invited.recv() => self.send(*invitation).await?,
            }
        }
    }

    fn read(&mut self, mut wire: pb::Report) -> Result<Report, Status> {
        let state = self.controller.state();
        *self.session.advice.lock().expect("a panic stops the process") = report::advice(&wire);
        wire.inventory = wire.inventory.or(self.partly_read.take());
        self.partly_read = report::partly_read(&state, &wire);
        report::read(&self.node, &state, self.node_clock, wire, Some(&self.last))
    }

    fn send(&self, message: Message) -> impl Future<Output = Result<(), Status>> {
        let sent = self.outbound.send_timeout(Ok(pb::ToNode { message: Some(message) }).into(), SEND_TIMEOUT);
        sent.map_err(|_| Status::unavailable("the node is not reading"))
    }

    async fn acknowledge(&mut self, changed: bool, testimony: Option<pb::Testimony>) -> Result<(), Status> {
        let heard = self.office.clock.now();
        *self.session.heard.lock().expect("a panic stops the process") = heard;
        let testimony = testimony.map(|said| Testimony::new(heard, Span(said.unvouched_ms), Time(said.leader_ms)));
        let news = News { heard, report: changed.then(|| self.last.clone()), testimony, attached: true };
        // The planner must know of every report that renews a fence or a permit, so this comes before the state is read.
        let is_posted = self.office.links.post(&self.node, &self.session, news);
        let is_confirmed =
            self.controller.is_confirmed_within(CONFIRMATION_AGE.into()) && !self.office.closed.is_cancelled();
        let state = self.controller.state();
        let node = state.node(&self.node).map(Arc::as_ref);
        let heartbeat_ms = pace(&state, node).0;
        let yield_ms = (state.node_count() as u64 / ATTACHES_PER_MS).min(heartbeat_ms);
        let mut ack = pb::Ack { heartbeat_ms, yield_ms, ..pb::Ack::default() };
        if is_posted && is_confirmed {
            ack.confirmed_ms = Some(self.sent_ms);
            ack.permitted = node.into_iter().flat_map(permitted).filter_map(desired::wire_id).collect();
            ack.permit_ms = state.panel().map_or(0, |panel| panel.permit.0);
            ack.leader_ms = heard.0;
        }
        self.send(Message::Ack(ack)).await?;
        self.send_memberships(&state).await?;
        self.send_members().await
    }

    async fn send_members(&mut self) -> Result<(), Status> {
        let members = self.controller.raft.server_metrics().borrow_watched().membership_config.clone();
        if self.members.replace(members.clone()).is_some_and(|sent| sent.log_id() == members.log_id()) {
            return Ok(());
        }
        self.send(Message::Controllers(pb::Controllers { addresses: self.controllers() })).await
    }

    /// Gives whether they had changed.
    async fn send_keys(&mut self) -> Result<bool, Status> {
        let state = self.controller.state();
        let (Some(node), Ok(keyring)) = (state.node(&self.node), self.controller.keyring(&state)) else {
            return Ok(false);
        };
        let stage = state.ca_stage();
        if self.session.feature_level < 3 || self.keys_sent.replace(stage) == Some(stage) {
            return Ok(false);
        }
        self.send(Message::Keys(desired::keys(&state, node, &keyring, self.office.clock.now()))).await?;
        Ok(true)
    }

    async fn send_imex_domain(&mut self) -> Result<(), Status> {
        let state = self.controller.state();
        let domain = state.node(&self.node).and_then(|node| self.office.links.tables().domains.of(node));
        match domain.filter(|new| self.imex_domain.as_ref().is_none_or(|sent| !Arc::ptr_eq(sent, new))) {
            Some(new) => {
                let message = Message::ImexDomain(pb::ImexDomain::clone(self.imex_domain.insert(new)));
                self.send(message).await
            }
            None => Ok(()),
        }
    }

    /// The nodes of a large gang get a change with their next heartbeat, unless it concerns them.
    async fn send_memberships(&mut self, state: &State) -> Result<(), Status> {
        let Some(node) = state.node(&self.node) else { return Ok(()) };
        self.memberships.retain(|id, _| node.holds_of(*id).any(|hold| !hold.spare));
        for hold in node.working_holds() {
            let Some(job) = state.holder(hold).filter(|job| job.spec.has_membership()) else { continue };
            let Some(attempt) = job.attempt() else { continue };
            // A new launch may begin after the node has forgotten the last one.
            let is_new =
                hold.stopped_at.is_none() && job.commit_of(hold).is_none() && !self.launched.contains(&hold.id());
            if self.memberships.insert(hold.attempt, attempt.slices.generation) != Some(attempt.slices.generation)
                || is_new
            {
                let membership = self.office.links.gangs.membership(state, job, hold.attempt, attempt);
                self.send(Message::Membership(pb::Membership::clone(&membership))).await?;
            }
        }
        Ok(())
    }

    /// As the node has been told.
    fn controllers(&self) -> Vec<String> {
        let members = self.members.iter().flat_map(|members| members.nodes());
        members.map(|(_, member)| self.controller.peers.api_address(member).to_owned()).collect()
    }

    async fn send_desired(&mut self) -> Result<(), Status> {
        let state = self.controller.state();
        self.send_memberships(&state).await?;
        let Some(node) = state.node(&self.node) else { return Ok(()) };
        let Some(orders) = orders(&state, node, &self.session.boot_id) else { return Ok(()) };
        let keyring = self.controller.keyring(&state).ok();
        let signer = keyring.as_ref().map(AttemptTokens::of).unwrap_or_default();
        let desired = pb::Desired {
            cluster_id: self.controller.identity.cluster_id.clone(),
            position: None,
            attempts: orders.into_iter().map(|(id, order)| desired::wanted(&state, node, id, order)).collect(),
            repair: desired::repair(node),
            reboot: reboot_order(node),
            panel: desired::panel(&state, node, &signer),
            recheck: node.recheck.unwrap_or(0),
            // One that is to end with a reboot must not come back without it.
            drain: node.drain.clone().filter(|_| node.reboot.is_none_or(|reboot| !reboot.resumes)),
        };
        // The planner waits for the node to have acted on these entries, even if they leave it as it was.
        let awaited = state.panel().map(|panel| panel.generation).max(node.exemption.and_then(|own| own.revoked_at));
        let wishes = (desired, awaited);
        if self.sent.as_ref() == Some(&wishes) {
            return Ok(());
        }
        self.launched.retain(|id| node.hold(*id).is_some());
        for (hold, wanted) in node.working_holds().zip(&wishes.0.attempts) {
            if wanted.goal() == Goal::Prepare
                && self.launched.insert(hold.id())
                && let Some((mut launch, environment)) = desired::launch(&state, node, hold, &self.office.links.gangs)
            {
                // A group check has no variables of its own.
                if launch.group_check.is_none() {
                    launch.first_step.get_or_insert_default().environment = self.blob(&environment).await?;
                }
                // A daemon of that level splits the list at its commas.
                if self.session.feature_level < 3 {
                    launch.hostlist = hostlist::expand(&launch.hostlist).unwrap_or_default().join(",");
                }
                launch.token = signer.issue(hold.attempt).unwrap_or_default();
                launch.first_token = keyring.as_ref().and_then(|keyring| desired::first_token(&state, hold, keyring));
                launch.controllers = self.controllers();
                self.send(Message::Launch(launch)).await?;
            }
        }
        let position = Some(pb::Position { epoch: self.controller.identity.epoch, index: state.index() });
        self.send(Message::Desired(pb::Desired { position, ..wishes.0.clone() })).await?;
        self.sent = Some(wishes);
        Ok(())
    }

    async fn blob(&self, hash: &Digest) -> Result<Vec<u8>, Status> {
        let rows = &self.controller.rows;
        if let Some(blob) = rows.blob(hash) {
            return Ok(blob.into());
        }
        // Rows run a moment ahead of the published state, so the job may simply be long gone.
        tokio::time::sleep(Duration::from_secs(1)).await;
        if self.controller.state().uses_blob(hash) && rows.blob(hash).is_none() {
            rows.report_missing(hash);
        }
        Err(Status::unavailable("the state has moved on"))
    }
}
