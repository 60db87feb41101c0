//! `--constraint`, and the types in `--gres` and `--gpus`.

use std::collections::BTreeSet;

use rackem_client::Client;
use rackem_client::api::{Job, Node};
use rackem_text::features::Constraint;
use rackem_text::gpu_type;

use super::options::Options;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show;

/// What every node must have. `None` is anything.
pub struct Constraints {
    pub features: Option<Constraint>,
    pub gpu_type: Option<String>,
}

impl Constraints {
    /// `gpu_types` are those that the GPU flags name.
    pub fn read(options: &Options, gpu_types: &BTreeSet<String>) -> Outcome<Constraints> {
        let given = options.get("constraint").filter(|given| !given.value.trim().is_empty());
        Ok(Constraints {
            features: given.map(|given| given.parse(str::parse)).transpose()?,
            gpu_type: one_type(gpu_types)?,
        })
    }

    /// The job's nodes on which a step with these may not run.
    pub async fn ruled_out(mut self, client: &Client, job: &Job) -> Outcome<Vec<String>> {
        // Scripts often repeat what the job asked for.
        if let Some(spec) = &job.spec {
            self.features.take_if(|features| features.to_string() == spec.constraint);
            self.gpu_type.take_if(|asked| *asked == spec.gpu_type);
        }
        if self.features.is_none() && self.gpu_type.is_none() {
            return Ok(Vec::new());
        }
        let nodes = show::fresh(client.nodes().await?);
        let suitable = BTreeSet::from_iter(nodes.iter().filter(|node| self.admit(node)).map(|node| &node.name));
        let unsuitable = Vec::from_iter(
            job.nodes.iter().filter(|node| !suitable.contains(&node.name)).map(|node| node.name.clone()),
        );
        if unsuitable.len() == job.nodes.len() {
            // No node can state them until then, and scripts must run on through an upgrade.
            if show::fresh(client.cluster().await?).feature_level < 3 {
                super::warn("a step's features and GPU type are ignored until the cluster reaches feature level 3");
                return Ok(Vec::new());
            }
            let features = self.features.map(|features| format!("the features {features}"));
            let wanted =
                Vec::from_iter(features.into_iter().chain(self.gpu_type.map(|name| format!("GPUs of type {name}"))));
            return Err(Exit::bad_input(format!("no node of job {} has {}", job.id, wanted.join(" and "))));
        }
        Ok(unsuitable)
    }

    fn admit(&self, node: &Node) -> bool {
        self.features.as_ref().is_none_or(|features| features.is_met_by(&node.features))
            && self.gpu_type.as_ref().is_none_or(|asked| gpu_type::matches(asked, node.gpu_type()))
    }
}

/// The type that all of `named` mean.
fn one_type(named: &BTreeSet<String>) -> Outcome<Option<String>> {
    let parsed: Result<Vec<String>, _> = named.iter().map(|name| gpu_type::parse(name)).collect();
    let parsed = parsed.map_err(Exit::bad_input)?;
    let Some(fullest) = parsed.iter().max_by_key(|name| name.len()) else { return Ok(None) };
    match parsed.iter().find(|name| !gpu_type::matches(name, fullest)) {
        Some(other) => {
            Err(Exit::bad_input(format!("a job has one type of GPU, and this asks for {other} and {fullest}")))
        }
        None => Ok(Some(fullest.clone())),
    }
}
