//! How far the replacement of the cluster's CA has got. The state never holds a CA's key.

use serde::Serialize;

use crate::{Certificate, Digest, HostKind, Liveness, Span, State, Time};

/// A node's renewal costs the leader three handshakes, and heartbeats must not wait behind those.
const BETWEEN_RENEWALS: Span = Span(10);

/// In order. Each begins only once every controller has reached the one before.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum RotationPhase {
    /// The controllers get the new CA, and trust both.
    Sharing,
    /// The controllers show certificates from the new CA.
    Switching,
    /// Hosts and attempts get theirs from it, and trust only it.
    Renewing,
    /// The controllers forget the old CA.
    Retiring,
    #[default]
    Done,
}

impl RotationPhase {
    pub fn word(self) -> &'static str {
        match self {
            RotationPhase::Sharing => "sharing",
            RotationPhase::Switching => "switching",
            RotationPhase::Renewing => "renewing",
            RotationPhase::Retiring => "retiring",
            RotationPhase::Done => "done",
        }
    }
}

/// It only grows. The default is that of the CA with which the cluster was founded.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct CaStage {
    /// Numbers the newest CA. One that was lost with a leader before it was used takes a number too.
    pub generation: u32,
    pub phase: RotationPhase,
}

/// The latest rotation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct CaRotation {
    pub stage: CaStage,
    /// Of the new CA's certificate. `None` until a leader has made one.
    pub fingerprint: Option<Digest>,
    /// The generation that certifies hosts.
    pub issuing: u32,
    /// When the phase began.
    pub since: Time,
    /// The longest that `Renewing` waits for hosts.
    pub wait: Span,
}

impl State {
    pub fn ca_stage(&self) -> CaStage {
        self.header.ca_rotation.as_ref().map(|rotation| rotation.stage).unwrap_or_default()
    }

    /// The one that is under way.
    pub fn ca_rotation(&self) -> Option<&CaRotation> {
        self.header.ca_rotation.as_deref().filter(|rotation| rotation.stage.phase != RotationPhase::Done)
    }

    /// The generation of the CA that certifies hosts.
    pub fn issuing_ca(&self) -> u32 {
        self.header.ca_rotation.as_ref().map_or(0, |rotation| rotation.issuing)
    }

    /// Whether the host may still trust an earlier CA.
    pub fn is_behind(&self, known: &Certificate) -> bool {
        known.revoked_at.is_none() && known.ca_generation < self.issuing_ca()
    }

    /// What is left of the time over which nodes spread their renewals. That leaves half of the wait for the slow.
    pub fn renewal_window(&self, now: Time) -> Span {
        let renewing = self.ca_rotation().filter(|rotation| rotation.stage.phase == RotationPhase::Renewing);
        renewing.map_or(Span::ZERO, |rotation| {
            let whole = Span(BETWEEN_RENEWALS.0 * self.node_count() as u64).min(Span(rotation.wait.0 / 2));
            (rotation.since + whole).since(now)
        })
    }

    /// The hosts for which the old CA is kept. Any other that is behind catches up when it returns.
    pub fn awaited_hosts(&self, now: Time) -> impl Iterator<Item = &Certificate> {
        let is_waiting = self.ca_rotation().is_some_and(|rotation| {
            rotation.stage.phase == RotationPhase::Renewing && now < rotation.since + rotation.wait
        });
        let may_answer = move |known: &Certificate| match known.host.kind {
            HostKind::Node => self.node(&known.host.name).is_some_and(|node| node.liveness != Liveness::Down),
            HostKind::Login => known.expires_at.is_some_and(|end| now < end),
        };
        self.certificates().filter(move |known| is_waiting && self.is_behind(known) && may_answer(known))
    }
}
