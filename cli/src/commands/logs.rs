//! `logs`, and the printing of output that `run` shares.

use std::collections::BTreeMap;
use std::io::{self, Write};

use clap::Args;
use futures_util::TryStreamExt;
use rackem_client::{Client, JobRef, Output, OutputOptions};

use crate::exit::{Exit, Outcome, REFUSED};
use crate::{Reach, show};

/// A longer line is printed in pieces.
const LINE_BYTES: usize = 64 << 10;

#[derive(Args)]
pub struct Logs {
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
        let single =
            self.rank.is_some() || job.spec.is_some_and(|spec| spec.nodes() == 1 && spec.tasks_per_node() == 1);
        let mut options = OutputOptions::default();
        (options.attempt, options.rank, options.follow) = (self.attempt, self.rank, self.follow);
        match print(&client, job.id, options, Style { label: self.label, whole_lines: !single }).await? {
            Printed::All => Ok(()),
            Printed::Nothing => Err(Exit::new(REFUSED, "")),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Style {
    pub label: bool,
    /// Keeps different ranks' text off one line. A single task's bytes pass through untouched.
    pub whole_lines: bool,
}

pub enum Printed {
    /// Any gaps have been named.
    All,
    /// There were only gaps.
    Nothing,
}

pub async fn print(client: &Client, id: u64, options: OutputOptions, style: Style) -> Outcome<Printed> {
    let mut printer = Printer { style, unfinished: BTreeMap::new(), in_rank_order: !options.follow };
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

struct Printer {
    style: Style,
    /// Each task's last line, until it is whole.
    unfinished: BTreeMap<(u32, bool), Vec<u8>>,
    /// One task's output is over when the next one's begins.
    in_rank_order: bool,
}

impl Printer {
    async fn add(&mut self, rank: u32, stderr: bool, bytes: &[u8]) -> io::Result<()> {
        if !self.style.whole_lines && !self.style.label {
            return self.emit(rank, stderr, bytes).await;
        }
        if self.in_rank_order && !self.unfinished.contains_key(&(rank, stderr)) {
            self.finish().await?;
        }
        let text = self.unfinished.entry((rank, stderr)).or_default();
        text.extend(bytes);
        // A progress bar ends its lines with a carriage return.
        let whole = text.iter().rposition(|byte| b"\n\r".contains(byte)).map_or(0, |last| last + 1);
        let ready: Vec<u8> = text.drain(..if text.len() - whole > LINE_BYTES { text.len() } else { whole }).collect();
        self.emit(rank, stderr, &ready).await
    }

    async fn emit(&self, rank: u32, stderr: bool, text: &[u8]) -> io::Result<()> {
        let label = if self.style.label { format!("{rank}: ") } else { String::new() };
        let lines = text.split_inclusive(|byte| *byte == b'\n').flat_map(|line| [label.as_bytes(), line]);
        let bytes = lines.collect::<Vec<_>>().concat();
        // On another thread, so that Ctrl-C still works while a pager is not reading.
        let write = move || match stderr {
            true => io::stderr().write_all(&bytes),
            false => io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush()),
        };
        tokio::task::spawn_blocking(write).await?
    }

    async fn finish(&mut self) -> io::Result<()> {
        for ((rank, stderr), text) in std::mem::take(&mut self.unfinished) {
            if !text.is_empty() {
                self.emit(rank, stderr, &[&text[..], b"\n"].concat()).await?;
            }
        }
        Ok(())
    }
}
