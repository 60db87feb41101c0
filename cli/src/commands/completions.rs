//! `completions`: scripts with which shells complete commands and flags.

use std::io::Write;

use clap::{Args, Command, CommandFactory, ValueEnum};

use crate::Cli;
use crate::exit::Outcome;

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
        // The generators would offer the hidden commands, and panic on a closed pipe.
        let (all, mut script) = (Cli::command(), Vec::new());
        let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
        let mut command = Command::new("rackem").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
        clap_complete::generate(shell, &mut command, "rackem", &mut script);
        Ok(std::io::stdout().lock().write_all(&script)?)
    }
}
