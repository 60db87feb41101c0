//! Finding and reading the files of a workload.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use rackem_accounting::Team;
use rackem_text::Span;
use rackem_workload::{
    Checkpoints, Format, GPUS_PER_NODE, Import, MAX_BYTES, Parsed, Workload, read_faults, read_jobs,
};

use crate::commands::cluster::config;
use crate::commands::topology;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show;

/// Looked for if there is no `jobs.csv`.
const LOGS: [&str; 3] = ["jobs.swf", "sacct.txt", "history.json"];

#[derive(Clone, Copy, ValueEnum)]
enum FormatName {
    /// jobs.csv
    Csv,
    /// The Standard Workload Format
    Swf,
    /// sacct --parsable2
    Sacct,
    /// rackem jobs --all --json
    #[value(alias = "json")]
    History,
}

#[derive(Args)]
pub struct Inputs {
    /// A folder with topology.yaml, jobs.csv, and perhaps config.toml and faults.csv; or a job log in such a folder
    #[arg(required_unless_present = "jobs")]
    dir: Option<PathBuf>,
    /// The jobs [default: the folder's jobs.csv, else its jobs.swf, sacct.txt or history.json]
    #[arg(long, value_name = "FILE")]
    jobs: Option<PathBuf>,
    /// The jobs' format [default: as their contents suggest]
    #[arg(long, ignore_case = true)]
    format: Option<FormatName>,
    /// How many GPUs stand for one processor of a Standard Workload Format log [default: 1]
    #[arg(long, value_name = "RATIO", value_parser = ratio)]
    gpus_per_processor: Option<f64>,
    /// [default: the folder's topology.yaml, else its topology.conf]
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    /// [default: the folder's config.toml, else no budgets]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// [default: the folder's faults.csv, else no faults]
    #[arg(long, value_name = "FILE")]
    faults: Option<PathBuf>,
    /// Restart every job that has segments by segment, unless its own row says otherwise
    #[arg(long)]
    restart_segments: bool,
    /// How often jobs save their work, of which a fault undoes the rest
    #[arg(long, value_name = "DURATION", default_value_t = Checkpoints::default().interval, value_parser = interval)]
    checkpoint_interval: Span,
    /// What every start but a job's first spends before it does any work
    #[arg(long, value_name = "DURATION", default_value_t = Checkpoints::default().load_time, value_parser = whole_seconds)]
    load_time: Span,
}

fn whole_seconds(text: &str) -> Result<Span, String> {
    let span = text.parse::<Span>().map_err(|error| error.to_string())?;
    if span.0.is_multiple_of(1_000) { Ok(span) } else { Err("a simulation counts whole seconds".into()) }
}

fn interval(text: &str) -> Result<Span, String> {
    Some(whole_seconds(text)?).filter(|span| *span > Span::ZERO).ok_or("write 1s or more".into())
}

fn ratio(text: &str) -> Result<f64, &'static str> {
    text.trim().parse().ok().filter(|ratio| (1e-6..=1e3).contains(ratio)).ok_or("write a number from 0.000001 to 1000")
}

pub struct Files {
    pub jobs: PathBuf,
    topology: PathBuf,
    config: Option<PathBuf>,
    faults: Option<PathBuf>,
}

impl Files {
    pub fn all(&self) -> Vec<PathBuf> {
        [&self.jobs, &self.topology].into_iter().chain(&self.config).chain(&self.faults).cloned().collect()
    }
}

impl Inputs {
    pub fn find(&self) -> Outcome<Files> {
        let given = self.dir.as_deref().or(self.jobs.as_deref()).unwrap_or(Path::new("."));
        let kind =
            given.metadata().map_err(|error| Exit::bad_input(format!("cannot read {}: {error}", given.display())))?;
        let (folder, log) =
            if kind.is_dir() { (given.to_owned(), None) } else { (given.with_file_name(""), Some(given)) };
        if log.is_some() && self.dir.is_some() && self.jobs.is_some() {
            return Err(Exit::bad_input(format!("with --jobs, {} must be a folder", given.display())));
        }
        // A broken link is there, and is reported when it is read.
        let there = |name: &str| Some(folder.join(name)).filter(|path| path.symlink_metadata().is_ok());
        let lacks = |what: &str| Exit::bad_input(format!("{} has {what}", Path::new(".").join(&folder).display()));
        let jobs = match self.jobs.as_deref().or(log).map(Path::to_owned).or_else(|| there("jobs.csv")) {
            Some(jobs) => jobs,
            None => match &LOGS.into_iter().filter_map(there).collect::<Vec<_>>()[..] {
                [only] => only.clone(),
                [] => return Err(lacks(&format!("none of jobs.csv, {}; name the jobs with --jobs", LOGS.join(", ")))),
                _ => return Err(lacks("more than one job log; choose one with --jobs")),
            },
        };
        let topology = self.topology.clone().or_else(|| there("topology.yaml")).or_else(|| there("topology.conf"));
        Ok(Files {
            jobs,
            topology: topology.ok_or_else(|| lacks("no topology.yaml or topology.conf; name one with --topology"))?,
            config: self.config.clone().or_else(|| there("config.toml")),
            faults: self.faults.clone().or_else(|| there("faults.csv")),
        })
    }

    /// Prints the files' warnings.
    pub fn read(&self, files: &Files) -> Outcome<Workload> {
        let topologies = topology::read(&files.topology)?;
        let nodes = topologies.nodes().len() as u64;
        if nodes == 0 {
            return Err(Exit::bad_input(format!("{}: it names no node", files.topology.display())));
        }
        let config = files.config.as_deref().map(config::read).transpose()?.unwrap_or_default();
        let import = Import {
            format: self.format.map(|name| match name {
                FormatName::Csv => Format::Csv,
                FormatName::Swf => Format::Swf,
                FormatName::Sacct => Format::Sacct,
                FormatName::History => Format::History,
            }),
            gpus_per_processor: self.gpus_per_processor,
            cluster_gpus: Some(nodes * u64::from(GPUS_PER_NODE)),
            teams: Team::all_of(&config).into_iter().map(|team| team.account).collect(),
        };
        let jobs = rows(&files.jobs, |name, bytes| read_jobs(name, bytes, &import))?;
        let faults =
            files.faults.as_deref().map(|path| rows(path, |name, bytes| read_faults(name, bytes, &topologies)));
        let faults = faults.transpose()?.unwrap_or_default();
        let checkpoints = Checkpoints { interval: self.checkpoint_interval, load_time: self.load_time };
        let mut workload = Workload { topologies, config, jobs, faults, checkpoints };
        if self.restart_segments {
            workload.restart_by_segment();
        }
        Ok(workload)
    }
}

fn rows<T>(path: &Path, read: impl Fn(&str, &[u8]) -> Result<Parsed<T>, rackem_workload::Error>) -> Outcome<Vec<T>> {
    let bytes = rackem_disk::read_limited(path, MAX_BYTES).map_err(Exit::bad_input)?;
    let Parsed { rows, warnings } = read(&path.display().to_string(), &bytes).map_err(|error| {
        error.0.lines().for_each(|line| Exit::bad_input(line).report());
        Exit::bad_input("")
    })?;
    warnings.into_iter().for_each(show::warn);
    Ok(rows)
}
