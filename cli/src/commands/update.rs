//! `update`.

use std::time::Duration;

use clap::{ArgGroup, Args};
use rackem_client::JobRef;
use rackem_client::api::{Moment, UpdateJobRequest};
use rackem_text::Span;

use super::submit::{dependency, time_limit};
use crate::exit::Outcome;
use crate::{Changing, moment, show};

#[derive(Args)]
#[command(override_usage = "rackem update <ID> <OPTION>...")]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub struct Update {
    /// A job, an array, or one of its tasks, such as 12_3
    #[arg(value_parser = super::jobs::reference)]
    id: JobRef,
    /// What listings call it
    #[arg(long, group = "change")]
    name: Option<String>,
    /// A note that everyone who lists jobs can read
    #[arg(long, group = "change", value_name = "TEXT")]
    comment: Option<String>,
    /// Higher goes first
    #[arg(long, group = "change", value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// 0 is no limit; only an operator can raise that of a job that has started
    #[arg(long, group = "change", value_name = "DURATION", value_parser = time_limit, allow_negative_numbers = true)]
    time: Option<Span>,
    /// How many of an array's tasks may run at once; 0 is all
    #[arg(long, group = "change", value_name = "N")]
    throttle: Option<u32>,
    /// The lease; 0 is free and unprotected
    #[arg(long, group = "change", value_name = "DURATION", help_heading = PENDING)]
    min_runtime: Option<Span>,
    /// Where it runs
    #[arg(short, long, group = "change", value_name = "NAME", help_heading = PENDING)]
    partition: Option<String>,
    /// The team to charge
    #[arg(short = 'A', long, group = "change", value_name = "PATH", help_heading = PENDING)]
    account: Option<String>,
    /// '' clears it
    #[arg(long, group = "change", value_name = "HOSTLIST", value_parser = hosts, help_heading = PENDING)]
    nodelist: Option<String>,
    /// '' clears it
    #[arg(long, group = "change", value_name = "HOSTLIST", value_parser = hosts, help_heading = PENDING)]
    exclude: Option<String>,
    /// Replaces it; '' clears it
    #[arg(short, long, group = "change", value_name = "CONDITIONS", value_parser = dependency, help_heading = PENDING)]
    dependency: Option<String>,
    /// `now` ends the wait
    #[arg(short, long, group = "change", value_name = "TIME", value_parser = moment::parse, help_heading = PENDING)]
    begin: Option<Moment>,
    #[command(flatten)]
    changing: Changing,
}

const PENDING: &str = "Only while the job is pending";

fn hosts(text: &str) -> Result<String, String> {
    if text.is_empty() { Ok(String::new()) } else { super::placement::hosts(text).map_err(|error| error.to_string()) }
}

impl Update {
    pub async fn run(self) -> Outcome {
        let client = self.changing.client()?;
        let wire = |span: Option<Span>| span.and_then(|span| Duration::from(span).try_into().ok());
        let request = UpdateJobRequest {
            request_id: String::new(),
            job_id: client.job_id(self.id).await?,
            whole_array: self.id.index.is_none(),
            name: self.name,
            comment: self.comment,
            priority: self.priority,
            time_limit: wire(self.time),
            min_runtime: wire(self.min_runtime),
            partition: self.partition,
            account: self.account,
            nodelist: self.nodelist,
            exclude: self.exclude,
            dependency: self.dependency,
            begin: self.begin,
            throttle: self.throttle,
        };
        client.update_job(request).await?.into_iter().for_each(show::warn);
        Ok(())
    }
}
