//! `cluster.json`: a running local cluster's processes, and how to start each again.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rackem_disk::Survive;
use serde::{Deserialize, Serialize};

const FILE: &str = "cluster.json";

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub controllers: Vec<Process>,
    pub nodes: Vec<Process>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Process {
    pub name: String,
    pub pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grpc: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub http: Option<String>,
    pub argv: Vec<String>,
}

impl Process {
    pub fn new(name: &str, subcommand: &str, folder: &Path) -> anyhow::Result<Process> {
        let text =
            |path: &Path| path.to_str().map(String::from).with_context(|| format!("{} is not UTF-8", path.display()));
        let argv = vec![text(&std::env::current_exe()?)?, subcommand.into(), "--dir".into(), text(folder)?];
        Ok(Process { name: name.into(), pid: 0, grpc: None, http: None, argv })
    }

    /// Its lock there says which process it is now, whoever started that.
    pub fn folder(&self) -> PathBuf {
        self.argv.iter().skip_while(|word| *word != "--dir").nth(1).cloned().unwrap_or_default().into()
    }
}

impl Manifest {
    pub fn processes(&self) -> impl Iterator<Item = &Process> {
        self.controllers.iter().chain(&self.nodes)
    }

    pub fn load(folder: &Path) -> anyhow::Result<Manifest> {
        let bytes = std::fs::read(folder.join(FILE))
            .with_context(|| format!("no local cluster is running in {}", folder.display()))?;
        serde_json::from_slice(&bytes).with_context(|| folder.join(FILE).display().to_string())
    }

    pub fn save(&self, folder: &Path) -> io::Result<()> {
        rackem_disk::replace(&folder.join(FILE), Survive::Crash, &serde_json::to_vec_pretty(self)?)
    }

    pub fn remove(folder: &Path) -> io::Result<()> {
        std::fs::remove_file(folder.join(FILE))
            .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }
}
