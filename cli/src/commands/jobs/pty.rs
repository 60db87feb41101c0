//! `run --pty`. As with `srun --pty`, the job is a session, and its command is the step that ends it.

use std::mem::take;

use rackem_client::api::{Environment, JobKind, JobSpec, Resize, StepInput, StepShape, StepSpec};
use rackem_client::{Client, Submission};
use rackem_console::attend;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show::roles;

pub async fn run(client: &Client, mut submission: Submission) -> Outcome {
    check(&submission.spec)?;
    let step = take_step(&mut submission);
    let job = attend::session(client, submission, "rackem").await?;
    let options = attend::Options { program: "rackem", ..Default::default() };
    attend::run(client, job.id, job.attempt, step, options).await?.into_outcome()
}

/// A job file can set these too, so clap cannot refuse them.
fn check(spec: &JobSpec) -> Outcome {
    let once = "the command runs only once";
    let conflicts = [
        (!spec.roles.is_empty(), "roles", "submit the job, and use `rackem exec --role NAME --pty`"),
        (!spec.output.is_empty(), "--output", "the output goes to the terminal"),
        (spec.warning.is_some(), "--signal", "a command on a terminal gets no warning"),
        (spec.spares > 0, "--spares", once),
        (roles::restarts_in_parts(spec), "--restart", once),
        (spec.resize() != Resize::Unspecified, "--resize", once),
        (!spec.requeue_on.is_empty(), "--requeue-on", once),
        (!spec.requeue_on_exit.is_empty(), "--requeue-on-exit", once),
        (!spec.no_requeue_on_exit.is_empty(), "--no-requeue-on-exit", once),
        (spec.max_attempts.is_some(), "--max-attempts", once),
    ];
    if let Some((_, what, why)) = conflicts.into_iter().find(|(is_given, ..)| *is_given) {
        return Err(Exit::bad_input(format!("--pty rules out {what}: {why}")));
    }
    // The node would say so only after the wait in the queue.
    if spec.container.as_ref().is_some_and(|container| container.image.is_empty()) {
        return Err(Exit::bad_input("the options of a job's container need --container-image"));
    }
    Ok(())
}

/// Makes the job a session, and gives the step that runs what the job would have.
fn take_step(submission: &mut Submission) -> StepSpec {
    let (spec, environment) = (&mut submission.spec, &mut submission.environment);
    spec.set_kind(JobKind::Session);
    // Its caller would not be there for a second attempt.
    spec.no_requeue = true;
    StepSpec {
        // The session does not run its own copy, which names it in listings.
        command: spec.command.clone(),
        environment: Some(Environment {
            no_mpi: environment.no_mpi,
            cpu_bind: take(&mut environment.cpu_bind),
            mem_bind: take(&mut environment.mem_bind),
            ..Default::default()
        }),
        job_environment: true,
        // A shell is for running other steps from.
        shape: Some(StepShape { tasks_per_node: spec.tasks_per_node.take(), overlap: true, ..Default::default() }),
        input: StepInput::First.into(),
        terminal: true,
        kill_on_bad_exit: true,
        container: spec.container.take(),
        ends_job: true,
        ..Default::default()
    }
}
