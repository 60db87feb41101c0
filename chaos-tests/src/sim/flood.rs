//! Gives a state more finished jobs and request keys than it may keep, and counts those that it does.

use rackem_state::bench::{caller, spec, submit};
use rackem_state::command::{Action, Call, ControlJob, JobAction};
use rackem_state::{Command, JobId, Part, RequestKey, Role, Shape, State};

use crate::history::{Stock, Tally};

const ROUNDS: u64 = 50;
const JOBS_IN_A_ROUND: u64 = 50;

pub fn tallies(mut state: State) -> Vec<Tally> {
    let job = submit(spec(Shape { nodes: 1, ..Shape::default() }));
    let (mut tallies, mut finished, mut keys) = (Vec::new(), 0, 0);
    for _ in 0..ROUNDS {
        let first = state.last_job().0 + 1;
        let ids = first..first + JOBS_IN_A_ROUND;
        let cancel = |id| Action::ControlJob(ControlJob { job: JobId(id), action: JobAction::Cancel });
        keys += apply(&mut state, ids.clone().map(|_| job.clone()));
        let cancelled = apply(&mut state, ids.map(cancel));
        (finished, keys) = (finished + cancelled, keys + cancelled);
        // Keys leave at the start of an entry.
        apply(&mut state, std::iter::empty());

        let kept_jobs = state.jobs().filter(|job| job.state.is_finished()).count() as u64;
        let kept_keys = state.parts().filter(|part| matches!(part, Part::Request(_))).count() as u64;
        tallies.push(Tally { stock: Stock::FinishedJobs, made: finished, kept: kept_jobs });
        tallies.push(Tally { stock: Stock::RequestKeys, made: keys, kept: kept_keys });
    }
    tallies
}

/// As one log entry. Gives how many were accepted.
fn apply(state: &mut State, actions: impl Iterator<Item = Action>) -> u64 {
    let index = state.index() + 1;
    let call = |(place, action)| {
        let key = RequestKey::new("owner", &format!("flood-{index}-{place}"), &[]);
        Command::Call(Call { caller: caller("owner", Role::User), request: Some(key), action })
    };
    let results = state.apply(index, state.now(), Vec::from_iter(actions.enumerate().map(call))).results;
    results.iter().filter(|result| result.is_ok()).count() as u64
}
