//! This release's numbers for refunds and back-offs, and logging them where the state has others.
//!
//! To change one, change it here. Old logs replay as they did, because `apply` reads only what has been logged.

use rackem_state::{Command, RestartRules, Span, State};
use tonic::Status;

use super::Proposer;

const OURS: RestartRules = RestartRules {
    // Nobody knows when a job last saved its work, and large jobs do so about this often.
    refund: Span::minutes(30),
    // Long enough for a large job to load its data and its checkpoint, which is where most broken ones fail.
    quick_failure: Span::minutes(10),
    // A job that requeues itself to carry on has done some work first.
    quick_requeue: Span::minutes(1),
    // Two may be bad luck.
    crash_loop: 3,
    // The pauses have reached their longest by then, so a passing outage has had its time to end.
    hopeless: 10,
    // Enough for other jobs to take the nodes, and little for one that would work the next time.
    first_pause: Span::secs(10),
    // Whatever has been mended is tried again before a person would wonder why not.
    longest_backoff: Span::minutes(10),
};

pub async fn keep_logged(state: &State, proposer: &Proposer) -> Result<(), Status> {
    if !state.at_level(3) || *state.restart_rules() == OURS {
        return Ok(());
    }
    let answer = proposer.propose(&Command::SetRestartRules(OURS)).await?;
    answer.map_err(|refusal| Status::internal(refusal.message))?;
    tracing::info!(rules = ?OURS, "the numbers for refunds and back-offs have changed");
    Ok(())
}

#[cfg(test)]
mod tests {
    use rackem_state::bench::Bench;

    use super::*;

    #[test]
    fn the_state_takes_our_numbers() {
        let mut bench = Bench::with_racks(&[]);
        bench.must(Command::SetRestartRules(OURS));
        assert_eq!(*bench.state.restart_rules(), OURS);
    }
}
