//! A daemon's dealings with the witnesses, around the real asker and the real witness.

use rackem_node_daemon::witness::asking::{Asker, Question};
use rackem_node_daemon::witness::vouching::Witness;
use rackem_proto::node::Renewal;
use rackem_state::{NodeName, Span, State};
use rackem_supervisor::Id;

use crate::sim::World;

/// What the leader tells a node of the witnesses.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Panel {
    witnesses: Vec<NodeName>,
    permit: Span,
    is_exempt: bool,
    /// The last log index that the node must be seen to act on.
    awaited: u64,
}

impl Panel {
    pub fn of(state: &State, node: &rackem_state::Node) -> Option<Panel> {
        let panel = state.panel()?;
        Some(Panel {
            witnesses: panel.witnesses.iter().map(|seat| seat.node.clone()).collect(),
            permit: panel.permit,
            is_exempt: node.exemption.is_some_and(|exemption| exemption.revoked_at.is_none()),
            awaited: node.exemption.and_then(|exemption| exemption.revoked_at).unwrap_or(0).max(panel.generation),
        })
    }
}

pub struct Permits {
    pub witness: Witness,
    /// With a number that tells it from every other.
    asker: Option<(u64, Asker)>,
}

impl Permits {
    pub fn new(now: u64) -> Permits {
        Permits { witness: Witness::new(now), asker: None }
    }

    pub fn reaches_panel(&self) -> Option<bool> {
        self.asker.as_ref()?.1.reaches_panel()
    }

    pub fn hear_leader(&mut self, sent_ms: u64, now: u64) {
        self.witness.hear_leader(now);
        self.asker.iter_mut().for_each(|(_, asker)| asker.hear_leader(sent_ms));
    }
}

impl World {
    /// The daemon begins to go by the node's panel.
    pub(super) fn sit(&mut self, n: usize) {
        let (sitting, node) = (self.scheduled, &mut self.nodes[n]);
        let Some((daemon, panel)) = node.daemon.as_mut().zip(node.panel.as_ref()) else { return };
        daemon.permits.asker = Some((sitting, Asker::new(panel.witnesses.len(), panel.permit.0, panel.is_exempt)));
        self.after(0, move |world| world.tick(n, sitting));
    }

    fn asker(&mut self, n: usize, sitting: u64) -> Option<&mut Asker> {
        let (number, asker) = self.nodes[n].daemon.as_mut()?.permits.asker.as_mut()?;
        (*number == sitting).then_some(asker)
    }

    fn tick(&mut self, n: usize, sitting: u64) {
        let (now, has_attempts) = (self.now, !self.nodes[n].supervisors.is_empty());
        let Some(asker) = self.asker(n, sitting) else { return };
        let (before, due) = (asker.reaches_panel(), asker.tick(has_attempts, now));
        let (has_news, interval_ms) = (before != asker.reaches_panel(), asker.interval_ms());
        self.after(interval_ms, move |world| world.tick(n, sitting));
        self.renew_all(n, due.renewal);
        if let Some(question) = due.question {
            let names = self.nodes[n].panel.iter().flat_map(|panel| &panel.witnesses);
            let witnesses =
                Vec::from_iter(names.filter_map(|name| self.nodes.iter().position(|one| one.name == *name)));
            for (place, witness) in witnesses.into_iter().enumerate() {
                self.send_datagram(n, witness, move |world| world.answer(witness, question, (n, sitting, place)));
            }
        }
        if has_news {
            self.report(n, false);
        }
    }

    fn answer(&mut self, witness: usize, question: Question, (n, sitting, place): (usize, u64, usize)) {
        let Some(daemon) = &mut self.nodes[witness].daemon else { return };
        let leaderless_ms = daemon.permits.witness.answer(question.permit_ms, self.now);
        self.send_datagram(witness, n, move |world| {
            let now = world.now;
            let Some(asker) = world.asker(n, sitting) else { return };
            let (before, renewal) = (asker.reaches_panel(), asker.hear(place, question.sent_ms, leaderless_ms, now));
            let has_news = before != asker.reaches_panel();
            world.renew_all(n, renewal);
            if has_news {
                world.report(n, false);
            }
        });
    }

    fn send_datagram(&mut self, from: usize, to: usize, deliver: impl FnOnce(&mut World) + 'static) {
        let (sender, receiver) = (&self.nodes[from], &self.nodes[to]);
        let is_cut = sender.mute + receiver.deaf + sender.secluded + receiver.secluded > 0;
        let is_lossy = sender.lossy + receiver.lossy > 0;
        if from != to && (is_cut || (is_lossy && self.one_in(4))) {
            return;
        }
        let latency = self.latency();
        self.after(latency, deliver);
    }

    fn renew_all(&mut self, n: usize, renewal: Option<Renewal>) {
        let Some(renewal) = renewal else { return };
        for id in Vec::<Id>::from_iter(self.nodes[n].supervisors.keys().copied()) {
            self.renew(n, id, renewal);
        }
    }
}
