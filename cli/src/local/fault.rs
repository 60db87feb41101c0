//! The kinds of `dev fault`.

use std::path::Path;

use clap::{Subcommand, value_parser};
use rackem_node_daemon::stand_in::faults;

use crate::exit::Outcome;

#[derive(Subcommand)]
pub enum Fault {
    /// The GPUs report this utilisation; they are idle otherwise
    Busy {
        #[arg(default_value_t = 100, value_parser = value_parser!(u8).range(..=100))]
        percent: u8,
    },
    /// Undo all of these
    Clear,
}

impl Fault {
    pub fn inject(self, stand_ins: &Path) -> Outcome {
        Ok(match self {
            Fault::Busy { percent } => faults::set_busy(stand_ins, percent),
            Fault::Clear => faults::clear(stand_ins),
        }?)
    }
}
