//! `doctor`: checks this host or the cluster, and says what to fix. Only `doctor gpu` runs anything.

mod certificates;
mod cluster;
mod controllers;
mod folders;
mod gpu;
mod host;
mod node;
mod nodes;
mod reach;
mod report;
mod ssh;

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use rackem_client::Config;

use self::report::Report;
use crate::Reading;
use rackem_console::exit::{Exit, Outcome};

const HELP: &str = "With no SCOPE and no --dir, it checks the host if it has one of rackem's folders or no client \
    file, and the cluster if there is a client file. A host with no folder is checked as a future node.\n\
    Exit status: 1 if a check failed, and otherwise 0, warnings or not.";

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Scope {
    /// This host, and the daemons' folders on it. Run it as their user
    Host,
    /// The controllers and nodes, through the client file
    Cluster,
    /// Runs a short job on each GPU of this host, and proves its filter, channel, CPUs and memory binding. It needs root
    Gpu,
}

#[derive(Args)]
#[command(after_help = HELP)]
pub struct Doctor {
    scope: Option<Scope>,
    /// A daemon's folder; can be repeated [default: those in /var/lib/rackem]
    #[arg(long, value_name = "FOLDER")]
    dir: Vec<PathBuf>,
    #[command(flatten)]
    reading: Reading,
}

impl Doctor {
    pub fn run(self) -> Outcome {
        let is_named = !self.dir.is_empty();
        if is_named && self.scope == Some(Scope::Cluster) {
            return Err(Exit::bad_input("--dir is for `doctor host`; `doctor cluster` reads the client file"));
        }
        let mut report = Report::default();
        if self.scope == Some(Scope::Gpu) {
            gpu::check(&mut report, &self.dir)?;
            return report.print(self.reading.json);
        }
        let folders = match self.scope {
            Some(Scope::Cluster) => Vec::new(),
            _ if is_named => self.dir.iter().map(|dir| host::Folder::named(dir)).collect::<Outcome<_>>()?,
            _ => host::Folder::usual(),
        };
        let of_cluster = self.scope.map_or(!is_named && Config::find().is_ok(), |scope| scope == Scope::Cluster);
        if !of_cluster || !folders.is_empty() {
            host::check(&mut report, &folders)?;
        }
        if of_cluster {
            rackem_console::block_on(cluster::check(&mut report, &Config::find()?, self.reading.reach.retry_for))?;
        }
        report.print(self.reading.json)
    }
}
