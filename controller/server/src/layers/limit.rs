//! Each user's limits on calls. The leader counts them in memory, so a new one starts afresh.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use rackem_proto::RETRY_AFTER_HEADER;
use rackem_state::command::Action;
use rackem_state::{Allowance, Caller, Role};
use tonic::Status;

use super::{SCHEDULER, refuse, tether};
use crate::auth::attempt_tokens::Scope;
use crate::controller::Controller;

/// A user who has been quiet may make this long's calls at once.
const BURST: Duration = Duration::from_secs(5);
/// An eighth of the controller's own limit, so that one user's slow calls cannot fill that.
const UNANSWERED: u32 = 1_024;
const FULL_RETRY: Duration = Duration::from_millis(250);
/// A change counts as one call for each so many jobs that it writes, which keeps a user to a tenth of `apply`'s time.
const WRITES_PER_CALL: f64 = 100.0;
/// A submission counts as one call for each so many bytes that it logs, if that is more.
const BYTES_PER_CALL: u64 = 64 << 10;
/// What the calls that read much of the state count as.
const COSTS: [(&str, u32); 7] = [
    ("GetReport", 100),
    ("GetCluster", 20),
    ("ListJobs", 4),
    ("ListNodes", 4),
    ("GetTopologyModel", 4),
    ("Vouch", 100),
    ("FinishOidcLogin", 100),
];

/// Each has the user's limits to itself, so that a polling loop starves neither the user's jobs nor the next login.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Payer {
    Person,
    Jobs,
    Logins,
    Joiners,
    /// Changes to several jobs at once, and large submissions, whoever asks for them.
    LargeChanges,
}

type Key = (String, Payer);

struct Meter {
    /// When the calls so far will have been paid for, at the user's rate.
    paid_at: Instant,
    open: u32,
    unanswered: u32,
}

impl Meter {
    /// Fails with what is over its limit, and how long to wait.
    fn admit(&mut self, most: &Allowance, calls: f64, now: Instant) -> Result<(), (String, Duration)> {
        if self.open >= most.open_calls {
            return Err((format!("{} open calls (`open_calls`)", most.open_calls), FULL_RETRY));
        }
        if self.unanswered >= UNANSWERED {
            return Err((format!("{UNANSWERED} calls that await an answer"), FULL_RETRY));
        }
        let debt = self.paid_at.saturating_duration_since(now);
        if debt >= BURST {
            let mut limit = format!("{} calls a second (`calls_per_second`)", most.calls_per_second);
            if calls > 1.0 {
                limit = format!("{limit}, and this call counts as {}", (calls * 10.0).ceil() / 10.0);
            }
            return Err((limit, debt - BURST));
        }
        // Whatever the rate, no one call shuts its user out for long.
        self.paid_at = now + debt + (Duration::from_secs_f64(calls) / most.calls_per_second.max(1)).min(BURST);
        (self.open, self.unanswered) = (self.open + 1, self.unanswered + 1);
        Ok(())
    }
}

/// In calls. `None` for a small change to one job, which the rate of calls bounds well enough.
fn cost_of_change(state: &rackem_state::State, action: &Action) -> Option<f64> {
    let writes = state.work_of(action);
    let bytes = if let Action::Submit(submit) = action { submit.bytes() } else { 0 };
    let calls = (writes as f64 / WRITES_PER_CALL).max(bytes as f64 / BYTES_PER_CALL as f64);
    (writes > 1 || bytes > BYTES_PER_CALL).then_some(calls)
}

#[derive(Clone, Default)]
pub struct Limiter(Arc<Mutex<BTreeMap<Key, Meter>>>);

/// Counts as open until it is dropped.
pub struct OpenCall {
    limiter: Limiter,
    key: Key,
    is_answered: bool,
}

impl Limiter {
    fn table(&self) -> MutexGuard<'_, BTreeMap<Key, Meter>> {
        self.0.lock().expect("a panic stops the process")
    }

    /// Gives `None` for a caller who has no limits.
    pub fn admit(
        &self,
        state: &rackem_state::State,
        caller: &Caller,
        payer: Payer,
        call: &str,
    ) -> Result<Option<OpenCall>, Status> {
        let cost = COSTS.iter().find(|(name, _)| *name == call).map_or(1, |(_, cost)| *cost);
        self.charge(state, caller, payer, cost.into())
    }

    /// Paces the changes that would keep `apply` from everyone else's.
    pub fn admit_change(&self, state: &rackem_state::State, caller: &Caller, action: &Action) -> Result<(), Status> {
        let Some(calls) = cost_of_change(state, action) else { return Ok(()) };
        self.charge(state, caller, Payer::LargeChanges, calls).map(drop)
    }

    fn charge(
        &self,
        state: &rackem_state::State,
        caller: &Caller,
        payer: Payer,
        calls: f64,
    ) -> Result<Option<OpenCall>, Status> {
        let Some(most) = state.config().allowance(caller) else { return Ok(None) };
        let (mut table, key, now) = (self.table(), (caller.user.clone(), payer), Instant::now());
        if !table.contains_key(&key) {
            table.retain(|_, meter| meter.open > 0 || meter.paid_at > now);
        }
        let meter = table.entry(key.clone()).or_insert(Meter { paid_at: now, open: 0, unanswered: 0 });
        meter.admit(&most, calls, now).map_err(|(limit, wait)| {
            let mut status = Status::resource_exhausted(format!("{} is over the limit of {limit}", caller.user));
            status.metadata_mut().insert(RETRY_AFTER_HEADER, (wait.as_millis() as u64 + 1).into());
            status
        })?;
        Ok(Some(OpenCall { limiter: self.clone(), key, is_answered: false }))
    }
}

impl OpenCall {
    fn answered(&mut self) {
        if let Some(meter) = self.limiter.table().get_mut(&self.key) {
            (meter.unanswered, self.is_answered) = (meter.unanswered - 1, true);
        }
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        if let Some(meter) = self.limiter.table().get_mut(&self.key) {
            (meter.open, meter.unanswered) = (meter.open - 1, meter.unanswered - u32::from(!self.is_answered));
        }
    }
}

pub async fn layer(State(controller): State<Arc<Controller>>, request: Request, next: Next) -> Response {
    let call = request.uri().path().strip_prefix(SCHEDULER).unwrap_or_default();
    // A client that is finding a new leader must not be held up.
    let Some(caller) = request.extensions().get::<Caller>().filter(|_| call != "ProbeLeader") else {
        return next.run(request).await;
    };
    let payer = match request.extensions().get::<Scope>() {
        Some(_) => Payer::Jobs,
        None if caller.role == Role::Joiner => Payer::Joiners,
        None => Payer::Person,
    };
    match controller.limiter.admit(&controller.state(), caller, payer, call) {
        Err(status) => refuse(status),
        Ok(None) => next.run(request).await,
        Ok(Some(mut open)) => {
            let response = next.run(request).await;
            open.answered();
            response.map(|body| tether::holding(body, open))
        }
    }
}

#[cfg(test)]
mod tests {
    use rackem_state::bench::{Bench, caller, shape, spec, submission};
    use rackem_state::command::{ControlJob, JobAction, Submit};

    use super::*;

    #[test]
    fn a_change_counts_by_the_jobs_that_it_writes() {
        let mut bench = Bench::with_racks(&[1]);
        let job = bench.submit_gated(spec(shape(1, None)), "1-10000", "").unwrap();
        let (limiter, hold) = (Limiter::default(), ControlJob { job, action: JobAction::Hold });
        let admitted = |role, action: Action| {
            (0..100).take_while(|_| limiter.admit_change(&bench.state, &caller("ada", role), &action).is_ok()).count()
        };
        assert!((10..30).contains(&admitted(Role::User, Action::ControlArray(hold.clone()))));
        assert_eq!(admitted(Role::User, Action::ControlJob(hold.clone())), 100);
        assert_eq!(admitted(Role::Operator, Action::ControlArray(hold)), 100);
    }

    #[test]
    fn a_submission_costs_exactly_its_tasks_or_its_bytes() {
        let state = Bench::with_racks(&[1]).state;
        let cost = |array: &str, environment_bytes: usize| {
            let (array, environment) = (array.parse().ok(), vec![0; environment_bytes].into());
            cost_of_change(&state, &Action::Submit(Submit { array, environment, ..submission(spec(shape(1, None))) }))
        };
        assert_eq!([cost("1-99", 4_000), cost("1-199", 4_000), cost("1", 60_000)], [Some(0.99), Some(1.99), None]);
        assert_eq!(cost("1", 1 << 20).map(f64::round), Some(16.0));
    }

    #[test]
    fn a_refusal_says_what_a_dear_call_counts_as() {
        let most = Allowance { calls_per_second: 200, open_calls: 1_000, pending_jobs: 0, bytes: 0 };
        let now = Instant::now();
        let mut meter = Meter { paid_at: now + BURST, open: 0, unanswered: 0 };
        let mut refusal = |calls| meter.admit(&most, calls, now).unwrap_err().0;
        assert_eq!(refusal(1.0), "200 calls a second (`calls_per_second`)");
        assert!(refusal(100.0).ends_with(", and this call counts as 100"));
        assert!(refusal(1.01).ends_with(", and this call counts as 1.1"));
    }

    #[test]
    fn a_burst_is_let_through_and_then_the_rate() {
        let most = Allowance { calls_per_second: 10, open_calls: 1_000, pending_jobs: 0, bytes: 0 };
        let start = Instant::now();
        let mut meter = Meter { paid_at: start, open: 0, unanswered: 0 };
        let mut admitted = |after_s, cost| {
            let now = start + Duration::from_secs(after_s);
            (0..100).take_while(|_| meter.admit(&most, f64::from(cost), now).is_ok()).count()
        };
        assert_eq!(
            [admitted(0, 1), admitted(0, 1), admitted(2, 1), admitted(3, 5), admitted(60, 1)],
            [50, 0, 20, 2, 50]
        );
        assert_eq!([admitted(120, 1_000), admitted(121, 1)], [1, 10]);
    }
}
