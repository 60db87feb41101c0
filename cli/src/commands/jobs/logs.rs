//! `logs`, and the printing of output that `run` shares.

use std::collections::{BTreeMap, BTreeSet};

use clap::Args;
use futures_util::TryStreamExt;
use rackem_client::api::{JobKind, JobSpec, Resize, Restart};
use rackem_client::{Client, JobRef, Output, OutputOptions};

use crate::Reach;
use rackem_console::exit::{Exit, Outcome, REFUSED};
use rackem_console::show;
use rackem_console::show::output::{Origin, Printer, Style};
use rackem_console::show::roles;

#[derive(Args)]
pub struct Logs {
    /// A job, or a task of an array, such as 12_3
    id: JobRef,
    /// Go on until the job has finished
    #[arg(short, long)]
    follow: bool,
    /// Only each task's last N lines, from the last attempt that has started
    #[arg(short = 'n', long, value_name = "N")]
    tail: Option<u64>,
    /// Print what the operator's stall hook found on each node, such as stacks
    #[arg(long, conflicts_with_all = ["follow", "tail", "rank", "label"])]
    stall_hook: bool,
    /// Only the output of this role's tasks
    #[arg(long, value_name = "NAME")]
    role: Option<String>,
    /// Only this task's output; with roles, it counts within --role, or else within the first
    #[arg(long, value_name = "R")]
    rank: Option<u32>,
    /// Only this attempt's output [default: every attempt's, oldest first]
    #[arg(long, value_name = "A")]
    attempt: Option<u32>,
    /// Start each line with its task's role and rank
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
        let spec = job.spec.unwrap_or_default();
        self.role.as_ref().map(|name| roles::find(&spec, name)).transpose()?;
        let is_one_task = (self.rank.is_some() || has_one_task(&spec)) && !has_launches(&spec);
        let style = Style { label: self.label, whole_lines: !is_one_task && spec.kind() != JobKind::Batch };
        let mut options = OutputOptions::default();
        (options.attempt, options.role, options.rank, options.follow) =
            (self.attempt, self.role, self.rank, self.follow);
        (options.tail, options.stall_hook) = (self.tail, self.stall_hook);
        match print(&client, job.id, options, style).await? {
            Printed::All => Ok(()),
            Printed::Nothing => Err(Exit::new(REFUSED, "")),
        }
    }
}

pub fn has_one_task(spec: &JobSpec) -> bool {
    let has_one_node = spec.nodes.map_or(spec.nodelist.is_empty(), |nodes| nodes == 1) && spec.max_nodes.is_none();
    has_one_node && spec.tasks_per_node == Some(1) && spec.roles.is_empty() && !spec.run_on_spares
}

/// Whether a rank can start more than once in an attempt.
pub fn has_launches(spec: &JobSpec) -> bool {
    spec.resize() == Resize::Live || roles::specs(spec).any(roles::restarts_in_parts)
}

/// Notices the tasks that start again within one attempt.
#[derive(Default)]
struct Launches {
    /// By role and rank.
    latest: BTreeMap<(Option<String>, u32), u32>,
    told: BTreeSet<Origin>,
}

impl Launches {
    /// Whether this is the first output of a later launch of the rank.
    fn is_later(&mut self, origin: &Origin, rank: u32) -> bool {
        let latest = self.latest.entry((origin.role.clone(), rank)).or_insert(origin.launch);
        std::mem::replace(latest, origin.launch.max(*latest)) < origin.launch
    }
}

/// What has started again with this rank, such as `segment 2 of decode`. Output matters more than a call that fails.
async fn part_name(client: &Client, id: u64, origin: &Origin, rank: u32) -> String {
    let job = client.job(id).await.ok().and_then(|job| job.value.spec).unwrap_or_default();
    let role = origin.role.as_ref().and_then(|name| roles::find(&job, name).ok());
    let spec = role.and_then(|role| role.spec.as_ref()).unwrap_or(&job);
    let node = rank / spec.tasks_per_node().max(1);
    let own = match node.checked_div(spec.segment()) {
        Some(segment) if spec.restart() != Restart::Node => format!("segment {segment}"),
        None if spec.restart() == Restart::Segment && job.resize() != Resize::Live => {
            return origin.role.as_ref().map_or("the gang".into(), |name| format!("the role {name}"));
        }
        _ => format!("node {node}"),
    };
    origin.role.as_ref().map(|name| format!("{own} of {}", rackem_text::role_label(name))).unwrap_or(own)
}

pub enum Printed {
    /// Any gaps have been named.
    All,
    /// There were only gaps.
    Nothing,
}

pub async fn print(client: &Client, id: u64, options: OutputOptions, style: Style) -> Outcome<Printed> {
    let (in_rank_order, mut launches) = (!options.follow, Launches::default());
    let mut printer = Printer::new(style, in_rank_order);
    let (mut attempt, mut data, mut gaps) = (None, false, false);
    let mut output = client.output(id, options);
    while let Some(piece) = output.try_next().await? {
        match piece {
            Output::Data { rank, stderr, bytes } => {
                data = true;
                let origin = printer.origin.clone();
                if launches.is_later(&origin, rank) {
                    printer.finish_where(|earlier, own| (&earlier.role, own) == (&origin.role, rank)).await?;
                    // In rank order each rank's launches come together, so each rank needs the line between them.
                    if launches.told.insert(origin.clone()) || in_rank_order {
                        let part = part_name(client, id, &origin, rank).await;
                        show::note(format_args!("rackem: job {id}: {part} starts again"));
                    }
                }
                printer.add(rank, stderr, &bytes).await?;
            }
            Output::Origin { role, launch, .. } => printer.origin = Origin { role, launch },
            Output::Attempt(number) => {
                printer.finish().await?;
                (printer.origin, launches) = Default::default();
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
