//! `nodes` and `node`.

pub mod check;
pub mod listing;
pub mod reservations;

use clap::{Args, Subcommand};
use rackem_client::api::NodeAction;

use crate::Changing;
use crate::Reading;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show;

pub async fn list(reading: Reading) -> Outcome {
    let nodes = show::fresh(reading.reach.client()?.nodes().await?);
    Ok(if reading.json { show::json(&nodes.iter().map(listing::to_json).collect()) } else { listing::list(&nodes) }?)
}

#[derive(Args)]
pub struct Target {
    /// Names or hostlists, such as r1t[01-04]
    #[arg(required = true, value_name = "HOSTLIST")]
    nodes: Vec<String>,
    #[command(flatten)]
    changing: Changing,
}

#[derive(Subcommand)]
pub enum Node {
    /// Give nodes no new work
    Drain {
        #[command(flatten)]
        target: Target,
        /// Shown by `rackem nodes`
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        /// Also stop and requeue their jobs
        #[arg(long)]
        now: bool,
    },
    /// Give nodes no new work, reboot each once its jobs have ended, and put it back
    Reboot {
        #[command(flatten)]
        target: Target,
        /// Shown by `rackem nodes`
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        /// Also put back those that were drained already
        #[arg(long)]
        resume: bool,
    },
    /// End a drain or a back-off, and call off a reboot; a node under repair checks itself, and returns if it passes
    Resume(Target),
    /// Vouch that nothing runs on silent nodes, which frees their resources and IMEX channels
    ConfirmDead(Target),
    /// Retire nodes that have no work: forget them, and revoke their certificates
    Remove {
        #[command(flatten)]
        target: Target,
        /// Shown by `rackem audit`
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
}

impl Node {
    pub async fn run(self) -> Outcome {
        let (target, action, reason) = match self {
            Node::Drain { target, reason, now } => {
                (target, if now { NodeAction::DrainNow } else { NodeAction::Drain }, reason)
            }
            Node::Reboot { target, reason, resume } => {
                (target, if resume { NodeAction::RebootAndResume } else { NodeAction::Reboot }, reason)
            }
            Node::Resume(target) => (target, NodeAction::Resume, None),
            Node::ConfirmDead(target) => (target, NodeAction::ConfirmDead, None),
            Node::Remove { target, reason } => (target, NodeAction::Remove, reason),
        };
        let nodes = target.nodes.join(",");
        rackem_client::options::forms::hosts(&nodes).map_err(Exit::bad_input)?;
        target.changing.client()?.control_nodes(&nodes, action, &reason.unwrap_or_default()).await?;
        if action == NodeAction::Remove {
            show::note(format_args!(
                "Removed {nodes}, and revoked each one's certificate. To bring one back, enrol it with a token from \
                 `rackem cluster join-token --replace`."
            ));
        }
        Ok(())
    }
}
