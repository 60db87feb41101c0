//! `logs`, and the printing of output that `run` shares.

use clap::Args;
use futures_util::TryStreamExt;
use rackem_client::api::JobKind;
use rackem_client::{Client, JobRef, Output, OutputOptions};

use crate::Reach;
use rackem_console::exit::{Exit, Outcome, REFUSED};
use rackem_console::show;
use rackem_console::show::output::{Printer, Style};

#[derive(Args)]
pub struct Logs {
    /// A job, or a task of an array, such as 12_3
    id: JobRef,
    /// Go on until the job has finished
    #[arg(short, long)]
    follow: bool,
    /// Only this task's output
    #[arg(long, value_name = "R")]
    rank: Option<u32>,
    /// Only this attempt's output [default: every attempt's, oldest first]
    #[arg(long, value_name = "A")]
    attempt: Option<u32>,
    /// Start each line with its task's rank
    #[arg(short, long)]
    label: bool,
    #[command(flatten)]
    reach: Reach,
}

impl Logs {
    pub async fn run(self) -> Outcome {
        let client = self.reach.client()?;
        let job = show::fresh(client.job(client.job_id(self.id).await?).await?);
        if job.attempt == 0 && !self.follow {
            show::note(format_args!("rackem: job {} has not started: {}", job.id, job.reason()));
        }
        let single = self.rank.is_some()
            || job
                .spec
                .is_some_and(|spec| (spec.nodes() == 1 && spec.tasks_per_node() == 1) || spec.kind() == JobKind::Batch);
        let mut options = OutputOptions::default();
        (options.attempt, options.rank, options.follow) = (self.attempt, self.rank, self.follow);
        match print(&client, job.id, options, Style { label: self.label, whole_lines: !single }).await? {
            Printed::All => Ok(()),
            Printed::Nothing => Err(Exit::new(REFUSED, "")),
        }
    }
}

pub enum Printed {
    /// Any gaps have been named.
    All,
    /// There were only gaps.
    Nothing,
}

pub async fn print(client: &Client, id: u64, options: OutputOptions, style: Style) -> Outcome<Printed> {
    let mut printer = Printer::new(style, !options.follow);
    let (mut attempt, mut data, mut gaps) = (None, false, false);
    let mut output = client.output(id, options);
    while let Some(piece) = output.try_next().await? {
        match piece {
            Output::Data { rank, stderr, bytes } => {
                data = true;
                printer.add(rank, stderr, &bytes).await?;
            }
            Output::Attempt(number) => {
                printer.finish().await?;
                if let Some(previous) = attempt.replace(number) {
                    say_how_it_ended(client, id, previous).await;
                    show::note(format_args!("rackem: job {id}, attempt {number}"));
                }
            }
            Output::Gap(gap) => {
                gaps = true;
                show::note(format_args!("rackem: {gap}"));
            }
            _ => {}
        }
    }
    printer.finish().await?;
    Ok(if gaps && !data { Printed::Nothing } else { Printed::All })
}

/// The output matters more, so a call that fails is passed over.
async fn say_how_it_ended(client: &Client, id: u64, number: u32) {
    let attempts = client.job(id).await.map(|job| job.value.attempts).unwrap_or_default();
    if let Some(attempt) = attempts.iter().find(|attempt| attempt.attempt == number) {
        show::note(format_args!("rackem: job {id}, attempt {number} ended: {}", show::job::ending(attempt)));
    }
}
