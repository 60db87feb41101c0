//! Output files that this process writes for a step: those that nodes would share, and labelled ones.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use anyhow::Context;
use rackem_client::api::{Job, StepLayout};
use rackem_text::pattern;

pub struct Files {
    /// They are for this one of a heterogeneous step's.
    pub component: u32,
    /// The job's role in which that runs. Empty if it has none.
    pub role: String,
    /// Patterns. What has none goes to this process's own.
    pub output: Option<String>,
    /// Default: `output`.
    pub error: Option<String>,
    pub truncate: bool,
    pub job: Job,
}

impl Files {
    /// By rank, and whether it is standard error.
    pub fn open(&self, layout: &StepLayout) -> anyhow::Result<BTreeMap<(u32, bool), Arc<File>>> {
        let (mut by_path, mut by_stream) = (BTreeMap::new(), BTreeMap::new());
        let tasks =
            (0..).zip(&layout.nodes).flat_map(|(place, node)| node.ranks.iter().map(move |rank| (place, node, *rank)));
        for (node_rank, node, rank) in tasks.filter(|(_, node, _)| node.component == self.component) {
            let of_job =
                crate::show::job::pattern_values(&self.job, self.job.spec.as_ref().map_or("", |spec| &spec.name));
            let values = pattern::Values {
                node: &node.name,
                node_rank,
                rank,
                step: Some(layout.step),
                role: &self.role,
                ..of_job
            };
            for (stderr, pattern) in
                [(false, self.output.as_ref()), (true, self.error.as_ref().or(self.output.as_ref()))]
            {
                let Some(path) = pattern.map(|pattern| pattern::expand(pattern, &values)).transpose()? else {
                    continue;
                };
                if !by_path.contains_key(&path) {
                    rackem_supervisor::output::make_folder(path.as_ref())?;
                    let flags = if self.truncate { nix::libc::O_TRUNC } else { 0 };
                    let file = File::options().append(true).create(true).custom_flags(flags).open(&path);
                    by_path.insert(
                        path.clone(),
                        Arc::new(file.with_context(|| format!("cannot open the output file {path}"))?),
                    );
                }
                by_stream.insert((rank, stderr), by_path[&path].clone());
            }
        }
        Ok(by_stream)
    }
}
