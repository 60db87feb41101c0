//! `completions`: scripts with which shells complete commands and flags.

use std::io::Write;

use clap::{Args, CommandFactory, ValueEnum};

use crate::Cli;
use rackem_console::exit::Outcome;

const HELP: &str = "To install them:
  rackem completions bash > /etc/bash_completion.d/rackem
  rackem completions zsh > /usr/local/share/zsh/site-functions/_rackem
  rackem completions fish > ~/.config/fish/completions/rackem.fish";

#[derive(Clone, Copy, ValueEnum)]
enum Shell {
    Bash,
    Zsh,
    Fish,
}

#[derive(Args)]
#[command(after_help = HELP)]
pub struct Completions {
    shell: Shell,
}

impl Completions {
    pub fn run(self) -> Outcome {
        let shell = match self.shell {
            Shell::Bash => clap_complete::Shell::Bash,
            Shell::Zsh => clap_complete::Shell::Zsh,
            Shell::Fish => clap_complete::Shell::Fish,
        };
        // The generators would panic on a closed pipe.
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Cli::command(), "rackem", &mut script);
        Ok(std::io::stdout().lock().write_all(&script)?)
    }
}
