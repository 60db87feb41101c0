//! Who leads, and all that runs only on the leader.
//!
//! An [`Office`] is one unbroken stretch of leading with a quorum. Everything that a leader knows
//! beyond the state lives in it and ends with it.

mod ca_rotation;
mod claims;
mod clock;
mod coordinator;
pub mod forecasts;
pub mod handover;
pub mod members;
mod proposer;
mod restart_rules;

use std::sync::Arc;
use std::time::Duration;

pub use clock::Clock;
use openraft::async_runtime::WatchReceiver;
use openraft::{Instant, ReadPolicy, ServerState};
pub use proposer::Proposer;
use rackem_discovery::service::Service;
use rackem_state::command::{Lead, RaiseLevel};
use rackem_state::{Command, LOWEST_FEATURE_LEVEL};
use tokio_util::sync::CancellationToken;

use crate::api;
use crate::controller::Controller;
use crate::link::{self, Links};
use crate::metrics;
use rackem_store::codec::Wire;

/// openraft leaves a cut-off leader in place. This closes its office, so that nodes look elsewhere.
const QUORUM_SILENCE: Duration = Duration::from_millis(1_500);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub enum Leadership {
    Unknown,
    /// The leader's API address.
    Elsewhere(String),
    Here(Arc<Office>),
}

pub struct Office {
    pub clock: Arc<Clock>,
    pub proposer: Arc<Proposer>,
    pub discovery: Arc<Service>,
    pub links: Links,
    pub steps: crate::api::Callers,
    pub followers: crate::api::Followers,
    pub forecasts: crate::leader::forecasts::Published,
    pub census: metrics::Census,
    pub usage: crate::usage::Samples,
    /// The controllers that hold up a rotation of the CA.
    pub ca_laggards: tokio::sync::watch::Sender<Vec<String>>,
    /// Changes of the members and of the feature level go one at a time.
    members: tokio::sync::Mutex<()>,
    pub closed: CancellationToken,
}

/// What Raft says at one moment.
#[derive(Debug, PartialEq, Eq)]
enum Standing {
    Leading { term: u64 },
    Following { address: String },
    Leaderless,
}

fn standing(controller: &Controller) -> Standing {
    let receiver = controller.raft.metrics();
    let metrics = receiver.borrow_watched();
    if let Err(error) = &metrics.running_state {
        rackem_store::fatal(format_args!("Raft has failed: {error}"));
    }
    if metrics.state == ServerState::Leader {
        if let Some((_, address)) =
            controller.resigned.borrow().as_ref().filter(|(term, _)| *term == metrics.current_term)
        {
            return Standing::Following { address: address.clone() };
        }
        let alone = metrics.membership_config.voter_ids().count() == 1;
        let heard = metrics.last_quorum_acked.is_none_or(|acked| acked.elapsed() < QUORUM_SILENCE);
        return if alone || heard { Standing::Leading { term: metrics.current_term } } else { Standing::Leaderless };
    }
    let other = metrics.current_leader.filter(|id| *id != metrics.id);
    match other.and_then(|id| metrics.membership_config.get_node(&id)) {
        Some(member) => Standing::Following { address: controller.peers.api_address(member).to_owned() },
        None => Standing::Leaderless,
    }
}

/// Keeps `controller.leadership` true, and opens and closes offices.
pub async fn follow_raft(controller: Arc<Controller>) {
    let (mut changes, mut resignations) = (controller.raft.server_metrics(), controller.resigned.subscribe());
    loop {
        let now = standing(&controller);
        let closed = CancellationToken::new();
        controller.leadership.send_replace(match &now {
            Standing::Following { address } => Leadership::Elsewhere(address.clone()),
            Standing::Leading { .. } | Standing::Leaderless => Leadership::Unknown,
        });
        tracing::info!(standing = ?now, "leadership");
        let lead = async {
            if let Standing::Leading { term } = now {
                serve(&controller, term, closed.clone()).await;
            }
            std::future::pending::<()>().await;
        };
        let changed = async {
            while standing(&controller) == now {
                // The full metrics are published a moment after these.
                tokio::select! {
                    _ = tokio::time::timeout(CHECK_INTERVAL, changes.changed()) => {}
                    _ = resignations.changed() => {}
                }
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        tokio::select! {
            () = lead => {}
            () = changed => closed.cancel(),
        }
    }
}

/// Opens an office, whose tasks run until it is `closed`.
async fn serve(controller: &Arc<Controller>, term: u64, closed: CancellationToken) {
    let retry = || tokio::time::sleep(Duration::from_millis(20));
    // Once this passes, the state holds all that earlier leaders committed.
    while controller.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.is_err() {
        retry().await;
    }
    // An earlier office of this term may have left calls in the log, whose request keys this one must see.
    let (_, last) = controller.log.extent();
    let _ = controller.states.clone().wait_for(|state| Some(state.index()) >= last.map(|id| id.index)).await;
    let clock = Clock::agreed(controller, &closed).await;
    let proposer = Arc::new(Proposer::start(controller, term, clock.clone(), &closed));
    while controller.state().cluster().is_none() {
        let found = Wire::from_wire(controller.identity.found.clone());
        let found = found
            .unwrap_or_else(|error| rackem_store::fatal(format_args!("the store's identity is incomplete: {error}")));
        if proposer.propose(&Command::Found(found)).await.is_err() {
            retry().await;
        }
    }
    while !controller.state().at_level(LOWEST_FEATURE_LEVEL) {
        if proposer.propose(&Command::RaiseLevel(RaiseLevel { level: LOWEST_FEATURE_LEVEL })).await.is_err() {
            retry().await;
        }
    }
    let (own, lead) = (proposer.clone(), Command::Lead(Lead { controller: controller.identity.name.clone() }));
    // Calls do not wait for it, so that it adds nothing to a failover.
    tokio::spawn(async move { own.propose(&lead).await });
    let office = Arc::new(Office {
        clock,
        discovery: crate::discovery::open(controller, proposer.clone(), &closed),
        proposer,
        links: Links::default(),
        steps: Default::default(),
        followers: Default::default(),
        forecasts: Default::default(),
        census: Default::default(),
        usage: Default::default(),
        ca_laggards: Default::default(),
        members: Default::default(),
        closed: closed.clone(),
    });
    coordinator::start(controller.clone(), office.clone());
    crate::notify::start(controller, &office);
    tokio::spawn(closed.clone().run_until_cancelled_owned(crate::usage::follow(controller.clone(), office.clone())));
    tokio::spawn(closed.clone().run_until_cancelled_owned(members::steward(controller.clone(), office.clone())));
    tokio::spawn(closed.clone().run_until_cancelled_owned(ca_rotation::drive(controller.clone(), office.clone())));
    tokio::spawn(closed.clone().run_until_cancelled_owned(metrics::follow_jobs(controller.clone(), office.clone())));
    tokio::spawn(closed.clone().run_until_cancelled_owned(api::end_abandoned(controller.clone(), office.clone())));
    tokio::spawn(closed.run_until_cancelled_owned(link::dispatch(controller.clone(), office.clone())));
    controller.leadership.send_replace(Leadership::Here(office));
}
