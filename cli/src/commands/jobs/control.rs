//! `jobs`, `job`, `wait`, `cancel`, `hold`, `release` and `requeue`.

use clap::Args;

use rackem_client::api::{Job, JobAction, JobState};
use rackem_client::{JobFilter, JobRef};
use rackem_console::show::listing::{JsonArray, each_page};
use rackem_text::Span;

use crate::Changing;
use crate::Reach;
use crate::Reading;
use rackem_console::exit::{Exit, Outcome, UNKNOWN};
use rackem_console::show;

#[derive(Args)]
pub struct List {
    /// Finished jobs too
    #[arg(short, long)]
    all: bool,
    /// Only this user's jobs
    #[arg(short, long, value_name = "NAME")]
    user: Option<String>,
    /// Only this array's tasks, each on a line of its own
    #[arg(long, value_name = "ID")]
    array: Option<u64>,
    #[command(flatten)]
    reading: Reading,
}

impl List {
    pub async fn run(self) -> Outcome {
        let mut filter = JobFilter::default();
        (filter.all, filter.user, filter.array) = (self.all, self.user, self.array);
        let client = self.reading.reach.client()?;
        if self.reading.json {
            let mut array = JsonArray::default();
            each_page(&client, &filter, async |jobs| Ok(array.print(jobs.iter().map(show::job::to_json))?)).await?;
            return Ok(array.finish()?);
        }
        let mut list = show::job::List::new(self.array.is_none());
        each_page(&client, &filter, async |jobs| Ok(list.add(jobs)?)).await?;
        Ok(list.finish()?)
    }
}

#[derive(Args)]
pub struct Show {
    /// A job, or a task of an array, such as 12_3
    id: JobRef,
    #[command(flatten)]
    reading: Reading,
}

impl Show {
    pub async fn run(self) -> Outcome {
        let client = self.reading.reach.client()?;
        let job = show::fresh(client.job(client.job_id(self.id).await?).await?);
        Ok(if self.reading.json { show::json(&show::job::to_json(&job)) } else { show::job::details(&job) }?)
    }
}

#[derive(Args)]
pub struct Wait {
    /// A job, an array, or one of its tasks, such as 12_3
    id: JobRef,
    /// Give up after this long, with status 3; the job goes on
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
    #[command(flatten)]
    reach: Reach,
}

impl Wait {
    pub async fn run(self) -> Outcome {
        let (client, name) = (self.reach.client()?, self.id);
        let wait = async {
            // The limit runs from the first answer, so that even `--timeout 0` tells a finished job's status.
            let id = client.job_id(name).await?;
            let mut jobs = vec![client.wait_for(id, |_| true).await?];
            let is_array = name.index.is_none() && jobs[0].array.is_some_and(|task| task.job_id == id);
            if is_array {
                let mut filter = JobFilter::default();
                (filter.all, filter.array) = (true, Some(id));
                jobs = client.jobs(&filter).await?.value;
            }
            let limit = self.timeout.map_or(std::time::Duration::MAX, Into::into);
            let patient = client.with_patience(limit);
            let rest =
                async { if is_array { patient.wait_array(id).await } else { Ok(vec![patient.wait(id).await?]) } };
            match jobs.iter().all(|job| job.state().is_finished()) {
                true => Ok(Some(jobs)),
                false => tokio::time::timeout(limit, rest).await.ok().transpose(),
            }
        };
        match wait.await {
            Ok(Some(jobs)) => {
                let failed = || jobs.iter().filter(|job| job.exit_code() != 0);
                let Some(first) = failed().min_by_key(|job| show::moment(job.ended_at)) else { return Ok(()) };
                if jobs.len() > 1 {
                    show::note(format_args!("rackem: {} of {} tasks did not complete", failed().count(), jobs.len()));
                }
                show::job::quote_last_lines(first).into_iter().for_each(show::note);
                status_of(first)
            }
            Ok(None) => Err(Exit::new(
                UNKNOWN,
                format!("job {name} has not finished after {}", self.timeout.unwrap_or_default()),
            )),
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
            let message =
                format!("job {} {}: {}", show::job::label(job), show::job::state(job).replace('_', " "), job.reason());
            Err(Exit::new(code.min(255) as u8, message))
        }
    }
}

#[derive(Args)]
pub struct Control {
    /// Jobs, arrays, or their tasks, such as 12_3
    #[arg(required = true, value_name = "ID", value_parser = rackem_console::named::job)]
    ids: Vec<JobRef>,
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
            let client = client.with_request_id(format!("{key}/{id}"));
            let control = async {
                match id.index {
                    None => client.control_array(id.id, action).await,
                    Some(_) => client.control_job(client.job_id(id).await?, action).await,
                }
            };
            match control.await {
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
    #[arg(required_unless_present = "restored", value_name = "ID", value_parser = rackem_console::named::job)]
    ids: Vec<JobRef>,
    /// Every waiting job that a restore has held, of those that are yours to release
    #[arg(long, conflicts_with = "ids")]
    restored: bool,
    #[command(flatten)]
    changing: Changing,
}

impl Release {
    pub async fn run(mut self) -> Outcome {
        if self.restored {
            // Only a job's owner and operators are shown its command.
            let is_ours = |job: &Job| job.spec.as_ref().is_some_and(|spec| !spec.command.is_empty());
            let is_held = |job: &Job| job.state() == JobState::Pending && job.held_by() == rackem_state::RESTORE;
            // An array's id would mean all of its tasks, so its first goes by its index.
            let name = |job: Job| match job.array {
                Some(task) if task.job_id == job.id => show::job::label(&job),
                _ => job.id.into(),
            };
            let choose = async |jobs: Vec<Job>| {
                self.ids.extend(jobs.into_iter().filter(is_held).filter(is_ours).map(name));
                Ok(())
            };
            each_page(&self.changing.reach.client()?, &JobFilter::default(), choose).await?;
            show::note(format_args!("Releasing {}.", rackem_text::count(self.ids.len(), "job")));
        }
        Control { ids: self.ids, changing: self.changing }.run(JobAction::Release).await
    }
}
