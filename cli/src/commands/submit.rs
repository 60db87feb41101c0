//! `submit` and `run`.

use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};

use rackem_client::api::{JobSpec, Moment, RequeueOn, Warning};
use rackem_client::{OutputOptions, Submission};
use rackem_text::Span;
use rackem_text::features::Constraint;
use rackem_text::quantity::{parse_bandwidth, parse_size};
use serde_json::json;

use super::container::ContainerOptions;
use super::placement::Where;
use super::{jobs, logs};
use crate::attend::{narrate, submit_unless_interrupted};
use crate::exit::{Exit, Outcome};
use crate::show::output::Style;
use crate::signals::StopSignals;
use crate::{Changing, show};

#[derive(Args)]
struct JobOptions {
    #[command(flatten)]
    placement: Where,
    /// [default: the default one]
    #[arg(short, long, value_name = "NAME")]
    partition: Option<String>,
    /// The features that every node must have: a&b, a|b or a&(b|c)
    #[arg(short = 'C', long, value_name = "EXPR")]
    constraint: Option<Constraint>,
    /// The type of every node's GPUs, or whole words of it: gb200 means nvidia_gb200 too
    #[arg(long, value_name = "TYPE", value_parser = rackem_text::gpu_type::parse)]
    gpu_type: Option<String>,
    /// The team to charge, such as nlp/pretrain; rules and reservations match it too [default: your one team]
    #[arg(short = 'A', long, value_name = "PATH")]
    account: Option<String>,
    /// How many times the command runs on each node
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    tasks_per_node: u32,
    /// [default: all of the node's]
    #[arg(long, value_name = "N")]
    gpus_per_node: Option<u32>,
    /// [default: in proportion to the GPUs]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    cpus_per_node: Option<u32>,
    /// Per node, such as 64G; a bare number is MiB [default: in proportion to the GPUs]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    mem: Option<u64>,
    /// Network bandwidth to reserve on each node [default: in proportion to the GPUs]
    #[arg(long, value_name = "GBIT_PER_S", value_parser = parse_bandwidth)]
    bandwidth: Option<u64>,
    /// The limit for each attempt: 90s, 8h, or Slurm's forms such as 1-12:00:00 [default: the partition's, else none]
    #[arg(long, value_name = "DURATION", value_parser = time_limit, allow_negative_numbers = true)]
    time: Option<Span>,
    /// The lease: how long each attempt cannot be preempted; 0 is free and unprotected [default: the time limit; the cluster caps it]
    #[arg(long, value_name = "DURATION")]
    min_runtime: Option<Span>,
    /// Warn every task with this signal, this long before a time limit or a preemption, such as USR1@120 [default lead: 60]
    #[arg(long, value_name = "SIG@SECONDS", value_parser = rackem_text::signal::parse_warning)]
    signal: Option<(u32, Span)>,
    /// Between SIGTERM and SIGKILL when the job is stopped [default and cap: the cluster's]
    #[arg(long, value_name = "DURATION")]
    grace: Option<Span>,
    /// Stop the tasks on a node that hears from no leader for this long, even in an outage of the controllers; 0 is never [default: the cluster's]
    #[arg(long, value_name = "DURATION")]
    fence_after: Option<Span>,
    /// Higher goes first; with budgets, only among the jobs of one team
    #[arg(long, default_value_t = 0, value_name = "N", allow_negative_numbers = true)]
    priority: i32,
    /// More nodes for each segment, in its block: charged, unranked, and swapped in when a node fails
    #[arg(long, value_name = "N")]
    spares: Option<u32>,
    /// Also start again after these faults of the job's own, with commas between them
    #[arg(long, value_name = "FAULTS", value_delimiter = ',', ignore_case = true)]
    requeue_on: Vec<OwnFault>,
    /// End once this many attempts have ended by the job's own fault; alone, it means --requeue-on failure [default: after 10 quick failures in a row]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_attempts: Option<u32>,
    /// Abort an attempt whose tasks have not all started this long after it got its nodes [default: the cluster's]
    #[arg(long, value_name = "DURATION")]
    start_timeout: Option<Span>,
    /// Flag the job once a rank is absent, a heartbeat silent or every GPU idle for this long; 0 is never [default: the cluster's]
    #[arg(long, value_name = "DURATION")]
    stall_timeout: Option<Span>,
    /// Fail instead of starting again when a node is lost or the job is preempted
    #[arg(long, conflicts_with_all = ["spares", "requeue_on", "max_attempts"])]
    no_requeue: bool,
    /// Make a job for each index, such as 0-15 or 1,3,7 or 0-15:2; with %4 after it, 4 run at once
    #[arg(short, long, value_name = "INDEXES", value_parser = array)]
    array: Option<String>,
    /// Wait for other jobs: afterok:ID, afternotok:ID, afterany:ID, after:ID or singleton, joined by , for all or ? for any
    #[arg(short, long, value_name = "CONDITIONS", value_parser = dependency)]
    dependency: Option<String>,
    /// Join the queue only then: +2h, 16:00, tomorrow, or such as 2030-01-31T09:00; local if it has no offset
    #[arg(short, long, value_name = "TIME", value_parser = crate::moment::parse)]
    begin: Option<Moment>,
    /// A note that everyone who lists jobs can read
    #[arg(long, value_name = "TEXT")]
    comment: Option<String>,
    /// Stay pending until `rackem release`
    #[arg(long)]
    hold: bool,
    /// [default: the program's name]
    #[arg(long)]
    name: Option<String>,
    /// The folder in which tasks start
    #[arg(long, default_value = ".", value_name = "DIR")]
    chdir: PathBuf,
    /// Append output to this file: %j job, %x name, %u user, %N node, %n node rank, %t rank, %R attempt
    #[arg(long, value_name = "PATTERN", value_parser = output_pattern)]
    output: Option<String>,
    /// Set a variable, on top of the environment that the job inherits
    #[arg(long, value_name = "K=V", value_parser = variable)]
    env: Vec<(String, String)>,
    #[command(flatten)]
    changing: Changing,
    /// The program and its arguments; they never pass through a shell
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
    #[command(flatten)]
    container: ContainerOptions,
}

#[derive(Clone, Copy, ValueEnum)]
enum OwnFault {
    /// A task exits with a status other than 0
    Failure,
    /// The time limit passes
    Timeout,
    /// The job is flagged as stalled
    Stall,
}

impl From<OwnFault> for RequeueOn {
    fn from(fault: OwnFault) -> RequeueOn {
        match fault {
            OwnFault::Failure => RequeueOn::Failure,
            OwnFault::Timeout => RequeueOn::Timeout,
            OwnFault::Stall => RequeueOn::Stall,
        }
    }
}

/// Zero stands for no limit.
pub fn time_limit(text: &str) -> Result<Span, rackem_text::Error> {
    Span::parse_time_limit(text).map(Option::unwrap_or_default)
}

pub fn output_pattern(text: &str) -> Result<String, rackem_text::Error> {
    rackem_text::pattern::check(text).map(|()| text.to_owned())
}

fn array(text: &str) -> Result<String, rackem_text::Error> {
    text.parse::<rackem_text::array::Array>().map(|_| text.to_owned())
}

pub fn dependency(text: &str) -> Result<String, rackem_text::Error> {
    text.parse::<rackem_text::dependency::Dependency>().map(|_| text.to_owned())
}

pub fn variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("write NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

impl JobOptions {
    async fn submit(self, separate_stderr: bool) -> Outcome<u64> {
        let wire = |span: Option<Span>| span.and_then(|span| std::time::Duration::from(span).try_into().ok());
        let mut submission = Submission::new(self.command).inherit_environment().working_dir(&self.chdir)?;
        submission = self.env.into_iter().fold(submission, |submission, (name, value)| submission.env(name, value));
        submission = submission.requeue_on(self.requeue_on.into_iter().map(Into::into));
        submission.held = self.hold;
        submission.spec = self.placement.to_spec(JobSpec {
            partition: self.partition.unwrap_or_default(),
            constraint: self.constraint.as_ref().map(ToString::to_string).unwrap_or_default(),
            gpu_type: self.gpu_type.unwrap_or_default(),
            account: self.account.unwrap_or_default(),
            name: self.name.unwrap_or_default(),
            output: self.output.unwrap_or_default(),
            separate_stderr,
            tasks_per_node: Some(self.tasks_per_node),
            gpus_per_node: self.gpus_per_node,
            cpus_per_node: self.cpus_per_node,
            memory_bytes: self.mem,
            bandwidth_mbit: self.bandwidth,
            time_limit: wire(self.time),
            grace: wire(self.grace),
            fence_after: wire(self.fence_after),
            min_runtime: wire(self.min_runtime),
            warning: self.signal.map(|(signal, lead)| Warning { signal, lead: wire(Some(lead)), script: false }),
            priority: self.priority,
            spares: self.spares.unwrap_or(0),
            max_attempts: self.max_attempts,
            start_timeout: wire(self.start_timeout),
            stall_timeout: wire(self.stall_timeout),
            no_requeue: self.no_requeue,
            container: self.container.into_spec(),
            array: self.array.unwrap_or_default(),
            dependency: self.dependency.unwrap_or_default(),
            begin: self.begin,
            comment: self.comment.unwrap_or_default(),
            ..submission.spec
        });
        let accepted = self.changing.client()?.submit(submission).await?;
        accepted.warnings.into_iter().for_each(show::warn);
        Ok(accepted.job_id)
    }
}

#[derive(Args)]
pub struct Submit {
    /// Print {"id": N} instead of the bare id
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: JobOptions,
}

impl Submit {
    pub async fn run(self) -> Outcome {
        let id = self.options.submit(false).await?;
        Ok(if self.json { show::json(&json!({"id": id})) } else { show::line(id) }?)
    }
}

#[derive(Args)]
pub struct Run {
    /// Start each line with its task's rank
    #[arg(short, long)]
    label: bool,
    #[command(flatten)]
    options: JobOptions,
}

impl Run {
    pub async fn run(self) -> Outcome {
        if self.options.array.is_some() {
            return Err(Exit::bad_input("`run` follows one job; use `submit --array`, and then `wait`"));
        }
        let client = self.options.changing.reach.client()?;
        let single = self.options.placement.is_one_node() && self.options.tasks_per_node == 1;
        // Listening starts before the job exists, so that no moment leaves it running unwatched.
        let mut signals = StopSignals::listen()?;
        let (id, cancel_at_once) = submit_unless_interrupted(self.options.submit(true), &mut signals).await?;

        let mut options = OutputOptions::default();
        options.follow = true;
        let attend = async {
            let printed = logs::print(&client, id, options, Style { label: self.label, whole_lines: !single }).await;
            if let Err(Exit { status, message }) = printed {
                let cancelled =
                    if client.cancel(id).await.is_ok() { "was cancelled" } else { "could not be cancelled" };
                // A closed pipe is no error for a listing, but here 0 would say that the job completed.
                let (status, cause) =
                    if status == 0 { (128 + 13, "its output was closed".into()) } else { (status, message) };
                return Err(Exit::new(status, format!("job {id} {cancelled}: {cause}")));
            }
            let job = client.wait(id).await?;
            // Its last lines have been printed already, but among those of the other ranks.
            if let Some((attempt, rank, _)) = show::job::last_lines(&job).filter(|_| !single) {
                show::note(format_args!(
                    "rackem: `rackem logs {id} --attempt {attempt} --rank {rank}` prints the output of the rank that failed first"
                ));
            }
            jobs::status_of(&job)
        };
        let cancel_on_signal = async {
            if !cancel_at_once {
                signals.next().await;
            }
            show::note(format_args!("rackem: cancelling job {id}; interrupt again to stop waiting for it"));
            match client.cancel(id).await {
                // It may have finished in the meantime, and then its status is what matters.
                Ok(()) | Err(rackem_client::Error::Refused { .. }) => signals.next().await,
                Err(error) => return Err(error.into()),
            }
            Err(Exit::new(crate::exit::UNKNOWN, format!("job {id} is cancelled, and may not have stopped yet")))
        };
        tokio::select! {
            outcome = attend => outcome,
            outcome = cancel_on_signal => outcome,
            () = narrate(&client, id, "rackem") => Ok(()),
        }
    }
}
