//! `submit` and `run`.

use std::path::PathBuf;

use clap::Args;
use rackem_client::options::JobFile;
use rackem_client::{Error, OutputOptions, Submission};
use rackem_console::attend::{narrate, submit_unless_interrupted};
use rackem_console::exit::{Exit, Outcome, UNKNOWN};
use rackem_console::show;
use rackem_console::show::output::Style;
use rackem_console::signals::StopSignals;
use serde_json::json;

use super::options::{OfSubmit, Options};
use super::{control, logs, pty};
use crate::Changing;

#[derive(Args)]
struct Description {
    /// A TOML file with `command`, these options as its keys, and any [roles.NAME]. Flags and a command that are given here override its top level
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    #[command(flatten)]
    options: Options<OfSubmit>,
    /// The program and its arguments; they never pass through a shell
    #[arg(required_unless_present = "file", trailing_var_arg = true)]
    command: Vec<String>,
}

impl Description {
    fn read(self) -> Outcome<Submission> {
        if let [only] = &self.command[..]
            && only.ends_with(".toml")
            && self.file.is_none()
        {
            return Err(Exit::bad_input(format!("{only} would be run as a program; write --file {only}")));
        }
        let mut job = self.file.as_deref().map(JobFile::read).transpose()?.unwrap_or_default();
        let all_have_commands = !job.roles.is_empty() && job.roles.iter().all(|role| !role.command.is_empty());
        let command = (all_have_commands && !self.command.is_empty()).then(|| "the command".to_owned());
        if let Some(what) = job.overruled(&self.options.given).or(command) {
            return Err(Exit::bad_input(format!("{what} would have no effect: every role in the file has its own")));
        }
        job.override_with(self.options.given);
        if !self.command.is_empty() {
            job.command = self.command;
        }
        if let Some(file) = self.file.filter(|_| job.command.is_empty() && job.roles.is_empty()) {
            return Err(Exit::bad_input(format!("{} has no `command`, and none follows the options", file.display())));
        }
        Ok(Submission::from_file(job)?.inherit_environment())
    }
}

async fn submit(changing: &Changing, submission: Submission) -> Outcome<u64> {
    let accepted = changing.client()?.submit(submission).await?;
    accepted.warnings.into_iter().for_each(show::warn);
    Ok(accepted.job_id)
}

#[derive(Args)]
pub struct Submit {
    /// Print {"id": N} instead of the bare id
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    job: Description,
    #[command(flatten)]
    changing: Changing,
}

impl Submit {
    pub async fn run(self) -> Outcome {
        let id = submit(&self.changing, self.job.read()?).await?;
        Ok(if self.json { show::json(&json!({"id": id})) } else { show::line(id) }?)
    }
}

#[derive(Args)]
#[command(mut_arg("array", |array| array.hide(true)))]
pub struct Run {
    /// Give the command a terminal; with several tasks, only rank 0. The job ends if rackem or its terminal does
    #[arg(long, conflicts_with_all = ["label", "role", "request_id"])]
    pty: bool,
    /// Start each line with its task's role and rank
    #[arg(short, long)]
    label: bool,
    /// Print only the output of this role's tasks; every role runs
    #[arg(long, value_name = "NAME")]
    role: Option<String>,
    #[command(flatten)]
    job: Description,
    #[command(flatten)]
    changing: Changing,
}

impl Run {
    pub async fn run(self) -> Outcome {
        let mut submission = self.job.read()?;
        let spec = &mut submission.spec;
        spec.separate_stderr = true;
        if !spec.array.is_empty() {
            return Err(Exit::bad_input("`run` follows one job; use `submit --array`, and then `wait`"));
        }
        let client = self.changing.reach.client()?;
        if self.pty {
            return pty::run(&client, submission).await;
        }
        self.role.as_ref().map(|name| show::roles::find(spec, name)).transpose()?;
        let single = logs::has_one_task(spec);
        let style = Style { label: self.label, whole_lines: !single || logs::has_launches(spec) };
        // Listening starts before the job exists, so that no moment leaves it running unwatched.
        let mut signals = StopSignals::listen()?;
        let (id, cancel_at_once) = submit_unless_interrupted(submit(&self.changing, submission), &mut signals).await?;

        let mut options = OutputOptions::default();
        (options.role, options.follow) = (self.role, true);
        let attend = async {
            let printed = logs::print(&client, id, options, style).await;
            if let Err(Exit { status, message, .. }) = printed {
                let cancelled =
                    if client.cancel(id).await.is_ok() { "was cancelled" } else { "could not be cancelled" };
                // A closed pipe is no error for a listing, but here 0 would say that the job completed.
                let (status, cause) =
                    if status == 0 { (128 + 13, "its output was closed".into()) } else { (status, message) };
                return Err(Exit::new(status, format!("job {id} {cancelled}: {cause}")));
            }
            let job = client.wait(id).await?;
            // Its last lines have been printed already, but among those of the other ranks.
            if let Some((attempt, failure)) = show::job::failure_with_lines(&job).filter(|_| !single) {
                let role = if failure.role.is_empty() { String::new() } else { format!(" --role {}", failure.role) };
                let rank = failure.rank();
                show::note(format_args!(
                    "rackem: `rackem logs {id} --attempt {attempt}{role} --rank {rank}` prints the output of the rank that failed first"
                ));
            }
            control::status_of(&job)
        };
        let cancel_on_signal = async {
            if !cancel_at_once {
                signals.next().await;
            }
            show::note(format_args!("rackem: cancelling job {id}; interrupt again to stop waiting for it"));
            match client.cancel(id).await {
                // It may have finished in the meantime, and then its status is what matters.
                Ok(()) | Err(Error::Refused { .. }) => signals.next().await,
                Err(error) => {
                    let cause = if let Error::OutcomeUnknown { cause, .. } = error { cause } else { error.to_string() };
                    return Err(Exit::new(
                        UNKNOWN,
                        format!("job {id} may still run ({cause}); run `rackem cancel {id}`"),
                    ));
                }
            }
            Err(Exit::new(UNKNOWN, format!("job {id} is cancelled, and may not have stopped yet")))
        };
        tokio::select! {
            outcome = attend => outcome,
            outcome = cancel_on_signal => outcome,
            () = narrate(&client, id, "rackem") => Ok(()),
        }
    }
}
