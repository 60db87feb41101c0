//! The `rackem` binary: arguments in, tables out.

mod commands;
mod figures;

use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use rackem_client::Client;
use rackem_client::api::JobAction;
use rackem_text::Span;

use crate::commands::access::{hosts, login, ssh, tokens, users};
use crate::commands::cluster::{self, config};
use crate::commands::jobs::{control, exec, explain, logs, progress, submit, update};
use crate::commands::monitoring::{audit, events, web};
use crate::commands::nodes::{self, reservations};
use crate::commands::sharing::{budgets, report, simulate};
use crate::commands::topology::{self, place};
use crate::commands::trials::{chaos, demo, dev};
use crate::commands::{completions, daemons, doctor};
use rackem_console::block_on;
use rackem_console::exit::{self, Outcome};

/// A gang scheduler for rack-scale GPU clusters.
#[derive(Parser)]
#[command(name = "rackem", version, after_help = exit::HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

/// How to reach the cluster, beyond what the client file says.
#[derive(Args)]
struct Reach {
    /// How long to keep trying while the controllers have no leader
    #[arg(long, env = "RACKEM_RETRY_FOR", default_value = "20s", value_name = "DURATION")]
    retry_for: Span,
}

impl Reach {
    fn client(&self) -> Result<Client, rackem_client::Error> {
        Ok(Client::from_env()?.with_patience(self.retry_for.into()))
    }
}

/// The options of every command that reads.
#[derive(Args)]
struct Reading {
    /// Print one JSON document instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reach: Reach,
}

/// The options of every command that changes something.
#[derive(Args)]
struct Changing {
    /// Makes a repeat of this command take effect only once
    #[arg(long, value_name = "KEY", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    request_id: Option<String>,
    #[command(flatten)]
    reach: Reach,
}

impl Changing {
    fn client(&self) -> Result<Client, rackem_client::Error> {
        let client = self.reach.client()?;
        Ok(self.request_id.as_ref().map_or_else(|| client.clone(), |id| client.with_request_id(id)))
    }
}

#[derive(Subcommand)]
enum Command {
    /// Queue a job, and print its id
    Submit(submit::Submit),
    /// Queue a job, stream its output, and exit with its status
    Run(submit::Run),
    /// List jobs
    Jobs(control::List),
    /// Show one job
    Job(control::Show),
    /// Show what a job uses on each of its nodes, live
    Top(commands::jobs::usage::Top),
    /// List a job's steps, with what each has used
    Steps(commands::jobs::usage::Steps),
    /// Say what keeps a job from starting, and when it will
    Why(explain::Why),
    /// Print a job's output
    Logs(logs::Logs),
    /// Wait until a job has finished, and exit with its status
    Wait(control::Wait),
    /// Run a command inside a running job, in its sandbox
    Exec(exec::Exec),
    /// Reach ports on a job's node, such as Jupyter's, through ports on this host
    PortForward(commands::jobs::forward::PortForward),
    /// Send a signal to a running job's tasks
    Signal(exec::Signal),
    /// Inside a job: say that a step of training is done, or saved
    Progress(progress::Progress),
    /// Cancel jobs
    Cancel(control::Control),
    /// Keep jobs from starting
    Hold(control::Control),
    /// Let held jobs start
    Release(control::Release),
    /// Stop jobs, if they are running, and queue them again
    Requeue(control::Control),
    /// Change what a job asks for
    Update(update::Update),
    /// List nodes
    Nodes(Reading),
    /// Take nodes out of service, and put them back
    #[command(subcommand)]
    Node(nodes::Node),
    /// Test nodes in groups, and take the bad ones out of service
    Check(nodes::check::Check),
    /// Draw the racks, and show which segment sizes fit now
    Capacity(explain::Capacity),
    /// Show what each team has used and is owed, or change shares
    Budgets(budgets::Budgets),
    /// Show usage, waits, occupancy and stranded trays over a period
    Report(report::Report),
    /// Print an address that opens the web page as you, once and within 2 minutes
    Web(web::Web),
    /// Show what has happened to jobs, nodes and the cluster, or follow it
    Events(events::Events),
    /// Show who changed what
    Audit(audit::Audit),
    /// Book nodes for maintenance, an account or some users
    #[command(subcommand)]
    Reservation(reservations::Reservation),
    /// Discover the topology, and show, convert or apply Slurm's topology files
    #[command(subcommand)]
    Topology(topology::Topology),
    /// Try a placement on a topology file, with no cluster
    Place(place::Place),
    /// Replay a workload or a job log under a policy, with no cluster
    Simulate(simulate::Simulate),
    /// Expand or compress hostlists such as r[1-2]t[01-18]
    #[command(subcommand)]
    Hostlist(topology::Hostlist),
    /// Make a cluster, and look at, change, back up or restore its controllers
    #[command(subcommand)]
    Cluster(cluster::Cluster),
    /// Show or replace the cluster's configuration
    #[command(subcommand)]
    Config(config::Config),
    /// Manage people's tokens
    #[command(subcommand)]
    Token(tokens::Token),
    /// Disable and enable users, and show the Unix groups of budgets and partitions
    #[command(subcommand)]
    User(users::User),
    /// Get a token from this login host or through OpenID Connect, and write your client file
    Login(login::Login),
    /// Revoke the token that `login` got, and remove its client file
    Logout(Reach),
    /// Show your user, role, token and limits
    Whoami(Reading),
    /// On a new node or login host: get a certificate with a join token
    #[command(alias = "enroll")]
    Enrol(hosts::Enrol),
    /// List and revoke the certificates of nodes and login hosts
    #[command(subcommand)]
    Certificate(hosts::Certificate),
    /// On a node, as root: confine users' ssh sessions to their jobs, or stop doing so
    #[command(subcommand)]
    Ssh(ssh::Ssh),
    /// Use Slurm's commands: sbatch, srun, squeue and the rest
    #[command(subcommand)]
    Slurm(rackem_slurm::Slurm),
    /// Turn another scheduler's configuration into rackem's, with no cluster
    #[command(subcommand)]
    Import(rackem_slurm::import::Import),
    /// Check this host or the cluster, and say what to fix
    Doctor(doctor::Doctor),
    /// Print a script with which a shell completes commands and flags
    Completions(completions::Completions),
    /// Start a local cluster, run jobs through a leader kill, and clean up
    Demo,
    /// Run a local cluster with made-up GPUs
    Dev(dev::Dev),
    /// Try the promises under injected faults
    #[command(subcommand)]
    Chaos(chaos::Chaos),
    /// Run a controller
    Controller(daemons::Controller),
    /// Run a compute node's daemon
    NodeDaemon(daemons::NodeDaemon),
    /// Run a login host's daemon, which vouches for its users
    LoginDaemon(daemons::LoginDaemon),
}

fn main() -> ExitCode {
    rackem_proto::dial::prefer_cheap_handshakes();
    let own = || daemons::internal().unwrap_or_else(|| dispatch(Cli::parse().command));
    rackem_slurm::main().unwrap_or_else(|| exit::code(own()))
}

fn dispatch(command: Command) -> Outcome {
    match command {
        Command::Submit(submit) => block_on(submit.run()),
        Command::Run(run) => block_on(run.run()),
        Command::Jobs(list) => block_on(list.run()),
        Command::Job(show) => block_on(show.run()),
        Command::Top(top) => block_on(top.run()),
        Command::Steps(steps) => block_on(steps.run()),
        Command::Logs(logs) => block_on(logs.run()),
        Command::Wait(wait) => block_on(wait.run()),
        Command::Exec(exec) => block_on(exec.run()),
        Command::PortForward(forward) => block_on(forward.run()),
        Command::Signal(signal) => block_on(signal.run()),
        Command::Progress(progress) => {
            progress.run();
            Ok(())
        }
        Command::Cancel(control) => block_on(control.run(JobAction::Cancel)),
        Command::Hold(control) => block_on(control.run(JobAction::Hold)),
        Command::Release(release) => block_on(release.run()),
        Command::Requeue(control) => block_on(control.run(JobAction::Requeue)),
        Command::Update(update) => block_on(update.run()),
        Command::Nodes(reading) => block_on(nodes::list(reading)),
        Command::Node(node) => block_on(node.run()),
        Command::Check(check) => block_on(check.run()),
        Command::Cluster(cluster) => block_on(cluster.run()),
        Command::Config(config) => block_on(config.run()),
        Command::Token(token) => block_on(token.run()),
        Command::User(user) => block_on(user.run()),
        Command::Login(login) => block_on(login.run()),
        Command::Logout(reach) => block_on(login::logout(reach)),
        Command::Whoami(reading) => block_on(login::whoami(reading)),
        Command::Enrol(enrol) => block_on(enrol.run()),
        Command::Certificate(certificate) => block_on(certificate.run()),
        Command::Ssh(ssh) => ssh.run(),
        Command::Why(why) => block_on(why.run()),
        Command::Capacity(capacity) => block_on(capacity.run()),
        Command::Budgets(budgets) => block_on(budgets.run()),
        Command::Report(report) => block_on(report.run()),
        Command::Web(web) => block_on(web.run()),
        Command::Events(events) => block_on(events.run()),
        Command::Audit(audit) => block_on(audit.run()),
        Command::Reservation(reservation) => block_on(reservation.run()),
        Command::Topology(topology) => block_on(topology.run()),
        Command::Place(place) => place.run(),
        Command::Simulate(simulate) => simulate.run(),
        Command::Hostlist(hostlist) => hostlist.run(),
        Command::Slurm(slurm) => slurm.run(),
        Command::Import(import) => import.run(),
        Command::Doctor(doctor) => doctor.run(),
        Command::Completions(completions) => completions.run(),
        Command::Demo => block_on(demo::run()),
        Command::Dev(dev) => block_on(dev.run()),
        Command::Chaos(chaos) => chaos.run(),
        Command::Controller(controller) => controller.run(),
        Command::NodeDaemon(daemon) => daemon.run(),
        Command::LoginDaemon(daemon) => block_on(daemon.run()),
    }
}
