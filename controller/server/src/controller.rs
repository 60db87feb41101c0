//! What every service of one controller shares, and the two ways to its state: `read` and `call`.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use openraft::ReadPolicy;
use openraft::async_runtime::WatchReceiver;
use rackem_proto::store::Identity;
use rackem_scheduler::{Admission, Forecast};
use rackem_state::command::{Action, Call, Note};
use rackem_state::{Caller, Command, Job, JobId, Refusal, RefusalKind, Reply, RequestKey, State, Time};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

use crate::auth::attempt_tokens::AttemptTokens;
use crate::layers::{overloaded, reserve};
use crate::leader::{Leadership, Office};
use crate::raft::compaction;
use rackem_peers::Peers;
use rackem_setup::Keyring;
use rackem_setup::pki::Authority;
use rackem_store::raft::Metrics;
use rackem_store::raft::Raft;
use rackem_store::{Reader, Rows};

/// How long a call waits for a leader or a quorum. An election takes about a third of it.
pub const QUORUM_PATIENCE: Duration = Duration::from_millis(1_500);
const STALL: Duration = Duration::from_secs(2);

pub struct Controller {
    pub identity: Identity,
    pub store_folder: PathBuf,
    pub keys: crate::auth::keys::Keys,
    /// The highest that it lets the cluster be raised to.
    pub max_feature_level: u32,
    pub http_port: u16,
    pub discovery: crate::discovery::Host,
    pub notifier: crate::notify::Notifier,
    pub oidc: Option<crate::oidc::Provider>,
    pub anonymous_limits: crate::layers::anonymous::Limits,
    pub raft: Raft,
    pub peers: Arc<Peers>,
    pub log: Reader,
    pub rows: Rows,
    pub hasher: crate::raft::state_hash::StateHasher,
    pub meters: crate::metrics::Meters,
    pub group_lookups: crate::auth::unix_groups::Lookups,
    pub states: watch::Receiver<Arc<State>>,
    pub leadership: watch::Sender<Leadership>,
    /// The term that this controller has given up, and its successor's address. Raft on a stalled disk says so late.
    pub resigned: watch::Sender<Option<(u64, String)>>,
    /// Shared by the clients' calls that the leader is serving, and taken whole for a handover.
    pub calls: tokio::sync::RwLock<()>,
    pub stopping: CancellationToken,
    /// When a leader last sent this controller anything.
    pub leader_heard: watch::Sender<std::time::Instant>,
    /// These two and the planner each have their own index, so that none waits for another.
    pub admission: Mutex<Admission>,
    pub rehearsed: crate::leader::forecasts::Rehearsed,
    pub limiter: crate::layers::limit::Limiter,
}

/// The state for one read.
pub struct Reading {
    pub state: Arc<State>,
    pub stale: bool,
}

pub fn refused(refusal: Refusal) -> Status {
    let code = match refusal.kind {
        RefusalKind::Invalid => Code::InvalidArgument,
        RefusalKind::NotFound => Code::NotFound,
        RefusalKind::Denied => Code::PermissionDenied,
        RefusalKind::Conflict => Code::FailedPrecondition,
        RefusalKind::Full => Code::ResourceExhausted,
    };
    Status::new(code, refusal.message)
}

impl Controller {
    /// The latest that this controller has applied.
    pub fn state(&self) -> Arc<State> {
        self.states.borrow().clone()
    }

    pub fn folder(&self) -> &Path {
        self.store_folder.parent().unwrap_or(&self.store_folder)
    }

    /// As this state wants it, which the folder may be a moment behind.
    pub fn keyring(&self, state: &State) -> Result<Keyring, Status> {
        self.keys.held().map(|held| held.advanced(state.ca_stage())).ok_or_else(|| {
            Status::unimplemented(format!("{} lacks the CA's key; copy `secrets/ca.key` to it", self.identity.name))
        })
    }

    /// Only the leader's is used.
    pub fn oidc_provider(&self) -> Result<&crate::oidc::Provider, Status> {
        self.office()?;
        self.oidc.as_ref().ok_or_else(|| {
            Status::failed_precondition("OpenID Connect is not set up: the leader has no [oidc] in its controller.toml")
        })
    }

    /// The one that certifies hosts.
    pub fn authority(&self) -> Result<Arc<Authority>, Status> {
        Ok(self.keyring(&self.state())?.issuing().clone())
    }

    pub fn attempt_tokens(&self) -> AttemptTokens {
        self.keyring(&self.state()).map(|keyring| AttemptTokens::of(&keyring)).unwrap_or_default()
    }

    /// The members' API addresses.
    pub fn endpoints(&self) -> Vec<String> {
        let members = self.metrics().membership_config;
        members.nodes().map(|(_, member)| self.peers.api_address(member).to_owned()).collect()
    }

    pub fn metrics(&self) -> Metrics {
        self.raft.metrics().borrow_watched().clone()
    }

    /// Whether one use of the store has taken so long that another controller should lead.
    pub fn has_stalled(&self) -> bool {
        [self.log.busy_since(), self.rows.busy_since()].iter().flatten().any(|since| since.elapsed() > STALL)
    }

    /// Whether this controller leads, and a quorum has said so within this time.
    pub fn is_confirmed_within(&self, age: Duration) -> bool {
        let receiver = self.raft.metrics();
        let metrics = receiver.borrow_watched();
        let is_alone = metrics.membership_config.voter_ids().eq([metrics.id]);
        let is_recent = metrics.last_quorum_acked.is_some_and(|acked| openraft::Instant::elapsed(&*acked) < age);
        metrics.state.is_leader() && (is_alone || is_recent)
    }

    /// Cluster time, as well as this controller knows it.
    pub fn now(&self) -> Time {
        self.office()
            .map_or_else(|_| self.state().now().max(Time(rackem_store::unix_ms())), |office| office.clock.now())
    }

    /// The scheduler's forecast, for a reader of this state.
    pub async fn forecast(&self, state: &Arc<State>) -> Result<Arc<Forecast>, Status> {
        if let Ok(office) = self.office()
            && let Some(forecast) = office.forecasts.as_of(state).await
        {
            return Ok(forecast);
        }
        self.rehearsed.as_of(state, self.now()).await.map_err(|error| Status::internal(error.to_string()))
    }

    pub fn admission(&self) -> MutexGuard<'_, Admission> {
        self.admission.lock().expect("a panic stops the process")
    }

    /// A job from the state, or else from the history. The gang of a group check is no job to callers.
    pub fn job(&self, state: &State, id: JobId) -> Result<Arc<Job>, Status> {
        let job = state.job(id).cloned().or_else(|| self.rows.job(id).map(Arc::new));
        job.filter(|_| !id.is_test()).ok_or_else(|| {
            Status::not_found(match id.0 > 0 && id <= state.last_job() {
                true if state.was_skipped(id) => format!("job {id} is not in the restored backup"),
                true => format!("job {id} has expired from the history"),
                false => format!("there is no job {id}"),
            })
        })
    }

    /// This controller's term as leader, or a retryable error that names the leader.
    pub fn office(&self) -> Result<Arc<Office>, Status> {
        match &*self.leadership.borrow() {
            Leadership::Here(office) => Ok(office.clone()),
            Leadership::Elsewhere(address) => {
                let mut status = Status::unavailable(format!("{} does not lead", self.identity.name));
                if let Ok(address) = address.parse() {
                    status.metadata_mut().insert(rackem_proto::LEADER_HEADER, address);
                }
                Err(status)
            }
            Leadership::Unknown => Err(Status::unavailable("the controllers have no leader")),
        }
    }

    /// The state with every acknowledged write in it, confirmed by a quorum.
    pub async fn confirmed(&self) -> Result<Arc<State>, Status> {
        let deadline = Instant::now() + QUORUM_PATIENCE;
        while Instant::now() < deadline {
            self.office()?;
            if let Ok(Ok(_)) = timeout_at(deadline, self.raft.ensure_linearizable(ReadPolicy::ReadIndex)).await {
                return Ok(self.state());
            }
            sleep(Duration::from_millis(10)).await;
        }
        Err(Status::unavailable("the leader cannot reach a quorum"))
    }

    /// The confirmed state, or this controller's own once the wait for a quorum has been `given_up`.
    pub async fn read(&self, given_up: bool) -> Result<Reading, Status> {
        match self.confirmed().await {
            Ok(state) => Ok(Reading { state, stale: false }),
            Err(_) if given_up => Ok(Reading { state: self.state(), stale: true }),
            Err(status) => Err(status),
        }
    }

    pub fn can_lead(&self) -> bool {
        !self.stopping.is_cancelled() && !self.has_stalled()
    }

    /// Puts in the audit trail what a person does outside the state. After an error it must not be done.
    pub async fn note(&self, caller: &Caller, request: Option<RequestKey>, note: Note) -> Result<(), Status> {
        self.call(caller.clone(), request, |_| Ok(Action::Note(note))).await.map(drop)
    }

    /// A key is in the rows before a state without it is published, so the state is asked first.
    fn earlier_answer(&self, state: &State, request: &RequestKey, now: Time) -> Option<Result<Reply, Refusal>> {
        state.earlier_answer(request).or_else(|| Some(self.rows.request(&request.key, now)?.answer_to(request)))
    }

    /// Whether a request with this key has taken effect, whatever its body.
    pub fn remembers(&self, request: &RequestKey) -> bool {
        self.earlier_answer(&self.state(), request, self.now()).is_some()
    }

    /// Logs what a person asks for, once. `decide` is skipped for a retry, whose answer must not
    /// depend on what has happened since.
    pub async fn call(
        &self,
        caller: Caller,
        request: Option<RequestKey>,
        decide: impl FnOnce(&State) -> Result<Action, Status>,
    ) -> Result<Reply, Status> {
        let office = self.office()?;
        let claim = match request {
            Some(request) => Some(office.proposer.claim(&request).await?),
            None => None,
        };
        let earlier = |state: &State| self.earlier_answer(state, &request?, office.clock.now());
        let state = self.state();
        if let Some(answer) = earlier(&state) {
            return answer.map_err(refused);
        }
        let decided = decide(&state).and_then(|action| reserve::admit(self, &state, &caller, &action).map(|()| action));
        let action = match decided {
            Ok(action) => action,
            // A deposed leader may not have seen the first try take effect, so it must not refuse the second.
            Err(status) => {
                return earlier(&*self.confirmed().await?).map_or(Err(status), |answer| answer.map_err(refused));
            }
        };
        if matches!(action, Action::Submit(_)) && compaction::is_overdue(self) {
            return Err(overloaded("the leader's log is full until its next snapshot is written"));
        }
        self.limiter.admit_change(&state, &caller, &action)?;
        let command = Command::Call(Call { caller, request, action });
        state.check_level(&command).map_err(refused)?;
        office.proposer.propose_claimed(&command, claim).await?.map_err(refused)
    }
}
