//! `jobs`, `job`, `wait`, `cancel`, `hold`, `release` and `requeue`.

use clap::Args;
use rackem_client::JobFilter;
use rackem_client::api::{Job, JobAction, JobState};
use rackem_text::Span;

use crate::exit::{Exit, Outcome, UNKNOWN};
use crate::{Changing, Reach, Reading, show};

#[derive(Args)]
pub struct List {
    /// Finished jobs too
    #[arg(short, long)]
    all: bool,
    /// Only this user's jobs
    #[arg(short, long, value_name = "NAME")]
    user: Option<String>,
    #[command(flatten)]
    reading: Reading,
}

impl List {
    pub async fn run(self) -> Outcome {
        let mut filter = JobFilter::default();
        (filter.all, filter.user) = (self.all, self.user);
        let jobs = show::fresh(self.reading.reach.client()?.jobs(&filter).await?);
        Ok(if self.reading.json {
            show::json(&jobs.iter().map(show::job::to_json).collect())
        } else {
            show::job::list(&jobs)
        }?)
    }
}

#[derive(Args)]
pub struct Show {
    id: u64,
    #[command(flatten)]
    reading: Reading,
}

impl Show {
    pub async fn run(self) -> Outcome {
        let job = show::fresh(self.reading.reach.client()?.job(self.id).await?);
        Ok(if self.reading.json { show::json(&show::job::to_json(&job)) } else { show::job::details(&job) }?)
    }
}

#[derive(Args)]
pub struct Wait {
    id: u64,
    /// Give up after this long, with status 3; the job goes on
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
    #[command(flatten)]
    reach: Reach,
}

impl Wait {
    pub async fn run(self) -> Outcome {
        let (client, id) = (self.reach.client()?, self.id);
        let wait = async {
            // The limit runs from the first answer, so that even `--timeout 0` tells a finished job's status.
            let job = client.wait_for(id, |_| true).await?;
            let limit = self.timeout.map_or(std::time::Duration::MAX, Into::into);
            match job.state().is_finished() {
                true => Ok(Some(job)),
                false => tokio::time::timeout(limit, client.with_patience(limit).wait(id)).await.ok().transpose(),
            }
        };
        match wait.await {
            Ok(Some(job)) => {
                show::job::quote_last_lines(&job).into_iter().for_each(show::note);
                status_of(&job)
            }
            Ok(None) => {
                Err(Exit::new(UNKNOWN, format!("job {id} has not finished after {}", self.timeout.unwrap_or_default())))
            }
            Err(error @ rackem_client::Error::Unavailable(_)) => Err(Exit::new(UNKNOWN, error)),
            Err(error) => Err(error.into()),
        }
    }
}

/// Ends the command as the finished job ended.
pub fn status_of(job: &Job) -> Outcome {
    match job.exit_code() {
        0 => Ok(()),
        code => {
            let message = format!("job {} {}: {}", job.id, show::job::state(job).replace('_', " "), job.reason());
            Err(Exit::new(code.min(255) as u8, message))
        }
    }
}

#[derive(Args)]
pub struct Control {
    #[arg(required = true, value_name = "ID")]
    ids: Vec<u64>,
    #[command(flatten)]
    changing: Changing,
}

impl Control {
    /// A refusal for one job does not spare the rest.
    pub async fn run(self, action: JobAction) -> Outcome {
        let client = self.changing.reach.client()?;
        let key = self.changing.request_id.unwrap_or_else(|| hex::encode(rand::random::<[u8; 12]>()));
        let mut outcome = Ok(());
        for id in self.ids {
            match client.with_request_id(format!("{key}/{id}")).control_job(id, action).await {
                Ok(()) => {}
                Err(rackem_client::Error::OutcomeUnknown { cause, .. }) => {
                    return Err(rackem_client::Error::OutcomeUnknown { request_id: key, cause }.into());
                }
                Err(error) => {
                    let exit = Exit::from(error);
                    exit.report();
                    outcome = Err(Exit::new(exit.status, ""));
                }
            }
        }
        outcome
    }
}

#[derive(Args)]
pub struct Release {
    #[arg(required_unless_present = "restored", value_name = "ID")]
    ids: Vec<u64>,
    /// Every waiting job that a restore has held, of those that are yours to release
    #[arg(long, conflicts_with = "ids")]
    restored: bool,
    #[command(flatten)]
    changing: Changing,
}

impl Release {
    pub async fn run(mut self) -> Outcome {
        if self.restored {
            let jobs = show::fresh(self.changing.reach.client()?.jobs(&JobFilter::default()).await?).into_iter();
            // Only a job's owner and operators are shown its command.
            let is_ours = |job: &Job| job.spec.as_ref().is_some_and(|spec| !spec.command.is_empty());
            let held = jobs.filter(|job| job.state() == JobState::Pending && job.held_by() == rackem_state::RESTORE);
            self.ids = held.filter(is_ours).map(|job| job.id).collect();
            show::note(format_args!("Releasing {}.", rackem_text::count(self.ids.len(), "job")));
        }
        Control { ids: self.ids, changing: self.changing }.run(JobAction::Release).await
    }
}
