//! `ssh enable` and `ssh disable`: who may ssh into this node.

use std::path::PathBuf;

use clap::Subcommand;
use rackem_console::exit::Outcome;
use rackem_console::show;
use rackem_node_daemon::ssh::{Admin, setup};

use crate::commands::daemons::NODE_FOLDER;

#[derive(Subcommand)]
pub enum Ssh {
    /// Let a user in only while they have a job here, and put the session in that job's sandbox
    Enable {
        /// Users and @groups who may always log in, outside any job, as root may. It replaces the earlier list
        #[arg(long, value_name = "NAMES", value_delimiter = ',')]
        admins: Vec<Admin>,
        /// The node daemon's folder
        #[arg(long, default_value = NODE_FOLDER)]
        dir: PathBuf,
    },
    /// Let every user in again, with no sandbox
    Disable,
}

impl Ssh {
    pub fn run(self) -> Outcome {
        match self {
            Ssh::Enable { admins, dir } => {
                let admins = setup::enable(admins, &dir)?;
                Ok(show::line(format_args!("ssh is confined to jobs, except for {admins}"))?)
            }
            Ssh::Disable => {
                setup::disable()?;
                Ok(show::line("ssh is not confined")?)
            }
        }
    }
}
