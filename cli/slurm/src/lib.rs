//! Slurm's commands, on the SDK. The binary is one of them when it is called by that name.

mod accounts;
mod binding;
mod components;
mod constraints;
mod distribution;
mod environment;
mod flags;
mod format;
pub mod import;
mod jobs;
mod json;
mod mail;
mod nodes;
mod options;
mod range;
mod request;
mod sacct;
mod salloc;
mod sbatch;
mod scancel;
mod scontrol;
mod script;
mod seff;
mod selection;
mod sinfo;
mod size;
mod squeue;
mod srun;
mod sstat;
mod steps;
mod table;
mod times;
mod usage;
mod values;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap::Subcommand;
use rackem_client::Client;
use rackem_text::Span;

use self::options::Options;
use rackem_console::attend::Ending;
use rackem_console::block_on;
use rackem_console::exit::{Exit, Outcome, REFUSED};
use rackem_console::show;

const COMMANDS: [&str; 12] = [
    "sbatch", "srun", "salloc", "squeue", "sinfo", "scancel", "scontrol", "sacct", "sacctmgr", "sshare", "sstat",
    "seff",
];
/// The release whose behaviour these follow. Tools read it from `--version` to choose their flags.
const FOLLOWS: &str = "26.05.3";

#[derive(Subcommand)]
pub enum Slurm {
    /// Link sbatch, srun, salloc, squeue, sinfo, scancel, scontrol, sacct, sacctmgr, sshare, sstat and seff to this binary
    Install {
        /// It is made if need be. Put it on the PATH, on the nodes too
        dir: PathBuf,
        /// Replace files of those names that are not links to rackem
        #[arg(long)]
        force: bool,
    },
}

impl Slurm {
    pub fn run(self) -> Outcome {
        let Slurm::Install { dir, force } = self;
        let binary = std::env::current_exe()?;
        std::fs::create_dir_all(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
        let links = COMMANDS.map(|command| dir.join(command));
        let is_ours = |link: &Path| link.read_link().is_ok_and(|target| target.file_name() == binary.file_name());
        if let Some(taken) = links.iter().find(|link| !force && link.symlink_metadata().is_ok() && !is_ours(link)) {
            return Err(Exit::new(REFUSED, format!("{} exists; --force replaces it", taken.display())));
        }
        for link in links {
            // By rename, so that a running job never finds a command missing.
            let made = tempfile::Builder::new().make_in(&dir, |path| std::os::unix::fs::symlink(&binary, path));
            made.and_then(|made| made.persist(&link).map_err(|error| error.error))
                .with_context(|| format!("cannot make {}", link.display()))?;
        }
        show::note(format_args!("rackem: {} now has {}", dir.display(), COMMANDS.join(", ")));
        Ok(())
    }
}

/// The command that this process was called as.
fn called_as() -> Option<&'static str> {
    let path = PathBuf::from(std::env::args_os().next()?);
    COMMANDS.into_iter().find(|command| path.file_name() == Some(command.as_ref()))
}

fn note(text: impl Display) {
    show::note(format_args!("{}: {text}", called_as().unwrap_or("rackem")));
}

fn warn(text: impl Display) {
    note(format_args!("warning: {text}"));
}

/// `None` unless the binary was called by one of Slurm's names.
pub fn main() -> Option<ExitCode> {
    let command = called_as()?;
    Some(match block_on(run(command)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(Exit { status, message, .. }) if message.is_empty() => status.into(),
        Err(exit) => {
            report(&exit);
            ExitCode::FAILURE
        }
    })
}

fn report(exit: &Exit) {
    // The others have no --request-id.
    let message = if called_as() == Some("sbatch") { exit.with_advice() } else { exit.message.clone() };
    note(format_args!("error: {message}"));
}

/// Ends the command with the status of what it ran.
fn exit_with(status: u32) -> Outcome {
    if status == 0 { Ok(()) } else { Err(Exit::new(status.min(255) as u8, "")) }
}

/// Ends the command as its step or its session did.
fn end_as(Ending { status, failure }: Ending) -> Outcome {
    failure.into_iter().for_each(|failure| note(format_args!("error: {failure}")));
    exit_with(status.into())
}

async fn run(command: &'static str) -> Outcome {
    let arguments = std::env::args_os().skip(1).map(|word| {
        word.into_string().map_err(|word| Exit::bad_input(format!("the argument {} is not UTF-8", word.display())))
    });
    let options = Options::from_command_line(command, arguments.collect::<Outcome<Vec<_>>>()?)?;
    if options.has("version") {
        return Ok(show::line(format_args!("slurm {FOLLOWS} (rackem {})", env!("CARGO_PKG_VERSION")))?);
    }
    if options.has("help usage") {
        return Ok(show::line(help(command))?);
    }
    names_the_cluster(&options)?;
    match command {
        "sbatch" => sbatch::run(options).await,
        "srun" => srun::run(options).await,
        "salloc" => salloc::run(options).await,
        "squeue" => squeue::run(options).await,
        "sinfo" => sinfo::run(options).await,
        "scancel" => scancel::run(options).await,
        "scontrol" => scontrol::run(options).await,
        "sacctmgr" => accounts::sacctmgr(options).await,
        "sshare" => accounts::sshare(options).await,
        "sstat" => sstat::run(options).await,
        "seff" => seff::run(options).await,
        _ => sacct::run(options).await,
    }
}

/// Whether `--clusters` is given. Any list must have this cluster in it, and no other.
fn names_the_cluster(options: &Options) -> Outcome<bool> {
    use rackem_client::slurm::CLUSTER_NAME;
    let Some(given) = options.get("clusters cluster") else { return Ok(false) };
    let is_ours = |name: &str| ["all", "-1", CLUSTER_NAME].iter().any(|ours| name.trim().eq_ignore_ascii_case(ours));
    match given.value.split(',').all(is_ours) {
        true => Ok(true),
        false => Err(given.error(format_args!("write all or {CLUSTER_NAME}; RACKEM_CONFIG chooses the cluster"))),
    }
}

fn help(command: &str) -> String {
    let words = match command {
        "sbatch" => " [: OPTIONS]... [SCRIPT [ARG...]]",
        "srun" => " COMMAND [ARG...] [: [OPTIONS] COMMAND [ARG...]]...",
        "salloc" => " [: OPTIONS]... [COMMAND [ARG...]]",
        "scancel" => " [JOB[_INDEX][.STEP]...]",
        "sstat" => " [JOB[.STEP]...]",
        "seff" => " JOB",
        "scontrol" => scontrol::USAGE,
        "sacctmgr" => accounts::USAGE,
        _ => "",
    };
    let mut text =
        format!("Usage: {command} [OPTIONS]{words}\n\nThis is rackem's {command}. Options mean what they do in Slurm.");
    for (verdict, heading) in
        [("works", "These work"), ("warns", "These are ignored, with a warning"), ("refused", "These are refused")]
    {
        text += &format!("\n\n{heading}:");
        for row in flags::rows(command).filter(|row| row.verdict() == verdict) {
            for some in Vec::from_iter(row.flags.split_whitespace()).chunks(5) {
                text += &format!("\n  {}", some.join("  "));
            }
            text.extend((!row.note.is_empty()).then(|| format!("\n      {}", row.plain_note())));
        }
    }
    text
}

/// Inside the job `about`, it has the attempt's own token, and waits through any outage.
fn client(about: Option<u64>) -> Outcome<Client> {
    let client = about.map_or_else(Client::from_env, Client::for_job)?;
    let is_inside = about.is_some() && about == job_in("RACKEM_JOB_ID");
    let Some(patience) = std::env::var("RACKEM_RETRY_FOR").ok().filter(|_| !is_inside) else { return Ok(client) };
    let patience: Span = patience.parse().map_err(|error| Exit::bad_input(format!("RACKEM_RETRY_FOR: {error}")))?;
    Ok(client.with_patience(patience.into()))
}

async fn is_at_level_3(client: &Client) -> Outcome<bool> {
    Ok(client.feature_level().await? >= 3)
}

fn job_in(variable: &str) -> Option<u64> {
    std::env::var(variable).ok()?.parse().ok()
}
