//! A node that goes down with its job's last lines. Only a real leader has any.

use rackem_state::command::{LastLines, SetLiveness};
use rackem_state::{Command, JobId, Liveness, State};

pub fn lose_first_node(state: &State, job: JobId) -> Vec<Command> {
    let (attempt, running) = state.job(job).unwrap().live_attempt().unwrap();
    let first = &running.members[0];
    let last_lines = vec![LastLines { attempt, launch: first.launch, text: "step 99".into() }];
    vec![Command::SetLiveness(SetLiveness { node: first.node.clone(), liveness: Liveness::Down, last_lines })]
}
