//! `rackem progress`.

use clap::Args;
use rackem_client::progress;
use rackem_console::show;

#[derive(Args)]
pub struct Progress {
    /// The step of training that is done
    #[arg(long, value_name = "N")]
    step: u64,
    /// The step is saved, so the job could resume from it
    #[arg(long)]
    checkpoint: bool,
}

impl Progress {
    /// It only warns of a failure, which must not end a script that runs under `set -e`.
    pub fn run(self) {
        let report = if self.checkpoint { progress::checkpoint_saved } else { progress::step_done };
        if let Err(error) = report(self.step) {
            show::warn(format!("step {} is not recorded: {error}", self.step));
        }
    }
}
