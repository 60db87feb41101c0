//! The one entry to changing the state. Each command checks first and writes after, so a refusal changes nothing.

mod blame;
mod ca_rotation;
mod calls;
mod certificates;
mod fencing;
mod gates;
mod group_tests;
mod investigations;
mod launch;
mod layout;
mod members;
mod nodes;
mod notify;
mod people;
mod preempt;
mod removal;
mod reorder;
mod repair;
mod restart;
mod restore;
mod sizes;
mod slice_start;
mod slice_stop;
mod stop;
mod tokens;
mod training;
mod tray_records;
mod update;
mod usage;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
pub use update::Reach;

use crate::command::{Found, RaiseLevel};
use crate::{Command, Digest, Job, JobId, JobState, RequestKey, State, Target, Time, limits};

/// What a command that took effect has to say.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Reply {
    /// The job that a submission made.
    pub job: Option<JobId>,
    pub booking: Option<u64>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub investigation: Option<crate::InvestigationId>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RefusalKind {
    /// Wrong in any state.
    Invalid,
    NotFound,
    Denied,
    /// Wrong in this state.
    Conflict,
    /// A limit has been reached.
    Full,
}

impl RefusalKind {
    pub(crate) fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { kind: self, message: message.into() }
    }
}

/// A row for the store to write. `apply` never reads rows, and writing them again is harmless.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Effect {
    StoreBlob(Digest, Arc<[u8]>),
    /// A job has finished, or has changed since it did.
    Archive(Arc<Job>),
}

#[derive(Debug, Default)]
pub struct Applied {
    /// One for each command.
    pub results: Vec<Result<Reply, Refusal>>,
    pub effects: Vec<Effect>,
}

/// Sees the state on both sides of each command of an entry, and can change nothing.
pub trait Observer {
    fn before(&mut self, state: &State, command: &Command);
    fn after(&mut self, state: &State, result: &Result<Reply, Refusal>);
}

impl Observer for () {
    fn before(&mut self, _: &State, _: &Command) {}
    fn after(&mut self, _: &State, _: &Result<Reply, Refusal>) {}
}

impl State {
    /// Applies the commands of the log entry at `index`, which was proposed at `at`.
    pub fn apply(&mut self, index: u64, at: Time, commands: impl IntoIterator<Item = Command>) -> Applied {
        self.apply_observed(&mut (), index, at, commands)
    }

    /// [`State::apply`], with an observer.
    pub fn apply_observed(
        &mut self,
        observer: &mut impl Observer,
        index: u64,
        at: Time,
        commands: impl IntoIterator<Item = Command>,
    ) -> Applied {
        self.header.index = index;
        self.header.now = self.header.now.max(at);
        self.expire_requests();
        let healthy = self.healthy_gpus();
        self.ledger.advance(self.header.now, healthy, &self.header.config.policy);
        let mut change =
            Change { state: self, effects: Vec::new(), news: Default::default(), finished_tasks: BTreeMap::new() };
        change.expire_bookings();
        let run = |command| {
            observer.before(change.state, &command);
            let result = change.run(command);
            change.open_gates();
            change.notify_of_finished_arrays();
            observer.after(change.state, &result);
            result
        };
        let results = commands.into_iter().map(run).collect();
        change.state.want_within_caps();
        Applied { results, effects: change.effects }
    }

    /// For a job that is not in the state.
    fn missing(&self, id: JobId) -> Refusal {
        match id.0 > 0 && id <= self.last_job() {
            true if self.was_skipped(id) => {
                RefusalKind::NotFound.because(format!("job {id} is not in the restored backup"))
            }
            true => RefusalKind::Conflict.because(format!("job {id} finished too long ago to be changed")),
            false => RefusalKind::NotFound.because(format!("there is no job {id}")),
        }
    }

    /// The answer that this request has had before, if it has.
    pub fn earlier_answer(&self, request: &RequestKey) -> Option<Result<Reply, Refusal>> {
        self.requests.get(&request.key).map(|earlier| earlier.answer_to(request))
    }
}

struct Change<'a> {
    state: &'a mut State,
    effects: Vec<Effect>,
    news: gates::News,
    /// Of each array that notifies, the last task that this command has finished.
    finished_tasks: BTreeMap<Target, Arc<Job>>,
}

impl Change<'_> {
    fn run(&mut self, command: Command) -> Result<Reply, Refusal> {
        self.state.check_level(&command)?;
        let done = match command {
            Command::Found(found) => self.found(found),
            _ if self.state.cluster().is_none() => Err(RefusalKind::Conflict.because("the cluster is not founded yet")),
            Command::Call(call) => return self.call(call),
            Command::Register(register) => self.register(register),
            Command::SetLiveness(set) => self.set_liveness(set),
            Command::EndBackoff(end) => self.end_backoff(end),
            Command::Allocate(allocate) => self.allocate(allocate),
            Command::Commit(commit) => self.commit(commit),
            Command::MarkStarted(mark) => self.mark_started(mark),
            Command::Stop(stop) => self.stop(stop),
            Command::Release(release) => self.release(release),
            Command::RecordUsage(record) => self.record_usage(record),
            Command::Settle(settle) => self.settle(settle),
            Command::RaiseLevel(raise) => self.raise_level(raise),
            Command::Restore(restore) => self.restore(restore),
            Command::Adopt(adopt) => self.adopt(adopt),
            Command::Dismiss(dismiss) => self.dismiss(dismiss),
            Command::Reorder(reorder) => self.reorder(reorder),
            Command::Reserve(reserve) => self.reserve(reserve),
            Command::Preempt(preempt) => self.preempt(preempt),
            Command::Diagnose(diagnose) => self.diagnose(diagnose),
            Command::SetPhase(set) => self.set_phase(set),
            Command::Keep(keep) => self.keep(keep),
            Command::Flag(flag) => self.flag(flag),
            Command::RecordTraining(record) => self.record_training(record),
            Command::Wake(wake) => self.wake(wake),
            Command::Archive(archive) => self.archive(archive),
            Command::Redraw(redraw) => self.redraw(redraw),
            Command::Recertify(recertify) => self.recertify(recertify),
            Command::ProposeCa(propose) => self.propose_ca(propose),
            Command::AdvanceRotation(advance) => self.advance_rotation(advance),
            Command::ConfirmCa(confirm) => self.confirm_ca(confirm),
            Command::SetUnixGroups(set) => self.set_unix_groups(set),
            Command::Lead(_) => Ok(()),
            Command::Remind(remind) => self.remind(remind),
            Command::MarkNotified(mark) => self.mark_notified(mark),
            Command::Appoint(appoint) => self.appoint(appoint),
            Command::Retire(retire) => self.retire(retire),
            Command::Exempt(exempt) => self.exempt(exempt),
            Command::Fence(fence) => self.fence(fence),
            Command::Divert(divert) => self.divert(divert),
            Command::BackOff(back_off) => self.order_back_off(back_off),
            Command::Acquit(acquit) => self.acquit(acquit),
            Command::Detain(detain) => self.detain(detain),
            Command::Excuse(excuse) => self.excuse(excuse),
            Command::Recheck(recheck) => self.recheck(recheck),
            Command::Investigate(investigate) => self.investigate(investigate),
            Command::Pursue(pursue) => self.pursue(pursue),
            Command::EndTest(end) => self.end_test(end),
            Command::SetRestartRules(rules) => self.set_restart_rules(rules),
            Command::ChangeSlice(change) => self.change_slice(change),
            Command::ResizeGang(resize) => self.resize_gang(resize),
            Command::AddSpares(add) => self.add_spares(add),
            Command::EndGrowth(end) => self.end_growth(end),
        };
        done.map(|()| Reply::default())
    }

    fn found(&mut self, Found { cluster, config, topologies, operator }: Found) -> Result<(), Refusal> {
        if self.state.cluster().is_some() {
            return Err(RefusalKind::Conflict.because("the cluster has been founded already"));
        }
        State::check_layout(&config, &topologies)?;
        self.create_token(None, operator)?;
        self.state.header.topologies = Arc::new(topologies);
        self.state.header.cluster = Some(Arc::new(cluster));
        self.state.header.config = Arc::new(config);
        self.state.note_closures();
        self.state.recount();
        Ok(())
    }

    fn raise_level(&mut self, RaiseLevel { level }: RaiseLevel) -> Result<(), Refusal> {
        let cluster = self.state.header.cluster.as_mut().filter(|cluster| cluster.feature_level < level);
        let cluster = cluster.ok_or_else(|| RefusalKind::Conflict.because(format!("level {level} is not a raise")))?;
        Arc::make_mut(cluster).feature_level = level;
        Ok(())
    }

    /// Writes a job, and keeps its gates, its claim, the ledger, the history and the bound on finished jobs in step.
    fn save(&mut self, mut job: Job) {
        if job.id.is_test() {
            return self.save_test(job);
        }
        let old = self.state.job(job.id).cloned();
        self.cancel_if_hopeless(&mut job);
        self.hold_if_disabled(&mut job);
        self.share_conditions(&mut job);
        self.close_gates(old.as_deref(), &mut job);
        if !job.is_queued() {
            (job.claim, job.promised) = (None, None);
        }
        if !matches!(job.state, JobState::Stopping | JobState::Pending)
            || job.held_by.is_some()
            || job.cancelled_by.is_some()
            || job.is_gated()
        {
            job.kept = None;
        }
        job.not_before.take_if(|_| job.state != JobState::Pending);
        if job.held_by.as_deref() != Some(crate::CONTROLLER) {
            job.hold_reason = None;
        }
        // A job that has been changed may well start where it could not.
        let is_changed = old.as_ref().is_some_and(|old| job.false_starts.is_some() && old.spec.shape != job.spec.shape);
        if is_changed || job.state == JobState::Running || job.state.is_finished() {
            job.false_starts = None;
        }
        self.state.ledger.note(old.as_deref(), &job, &self.state.header.config);
        let job = Arc::new(job);
        if job.state.is_finished() {
            let row = self.for_history(&job);
            self.effects.push(Effect::Archive(row));
        }
        self.state.put_job(job.clone());
        self.note_news(old.as_deref(), &job);
        self.notify_owner(old.as_deref(), &job);
        if self.state.finished.len() > limits::FINISHED_JOBS
            && let Some(&(_, oldest)) = self.state.finished.get_min()
        {
            self.state.remove_job(oldest);
        }
    }
}
