//! How a command ends: its message and its exit status.

use std::process::ExitCode;

use rackem_client::Error;

use crate::show::note;

pub const HELP: &str = "Exit status: 0 done, 1 refused, 2 bad usage or input, 3 outcome unknown. \
    `run` and `wait` exit with the job's status, and `exec` with the command's.\n\
    The client file is the one named by RACKEM_CONFIG, else ~/.config/rackem/client.toml, else /etc/rackem/client.toml.";

pub const REFUSED: u8 = 1;
pub const BAD_INPUT: u8 = 2;
pub const UNKNOWN: u8 = 3;

pub type Outcome<T = ()> = Result<T, Exit>;

/// Any end but success.
#[derive(Debug)]
pub struct Exit {
    pub status: u8,
    /// Empty if all has been said.
    pub message: String,
    /// With which a repeat of the command would take effect only once.
    pub request_id: Option<String>,
}

impl Exit {
    pub fn new(status: u8, message: impl std::fmt::Display) -> Exit {
        Exit { status, message: format!("{message:#}"), request_id: None }
    }

    pub fn bad_input(message: impl std::fmt::Display) -> Exit {
        Exit::new(BAD_INPUT, message)
    }

    /// The message, for a command that has `--request-id`.
    pub fn with_advice(&self) -> String {
        let flag = self.request_id.as_ref().map(|id| format!(" with --request-id {id}"));
        self.message.clone() + &flag.unwrap_or_default()
    }

    pub fn report(&self) {
        if !self.message.is_empty() {
            note(format_args!("rackem: {}", self.with_advice()));
        }
    }
}

impl From<Error> for Exit {
    fn from(error: Error) -> Exit {
        match &error {
            Error::Setup(_) => Exit::bad_input(error),
            Error::OutcomeUnknown { request_id, cause } => Exit {
                request_id: Some(request_id.clone()),
                ..Exit::new(UNKNOWN, format!("the outcome is unknown ({cause}); run the same command again"))
            },
            _ => Exit::new(REFUSED, error),
        }
    }
}

impl From<anyhow::Error> for Exit {
    fn from(error: anyhow::Error) -> Exit {
        Exit::new(REFUSED, error)
    }
}

impl From<std::io::Error> for Exit {
    fn from(error: std::io::Error) -> Exit {
        // As in `rackem jobs | head`: the reader has all that it wants.
        if error.kind() == std::io::ErrorKind::BrokenPipe { Exit::new(0, "") } else { Exit::new(REFUSED, error) }
    }
}

pub fn code(outcome: Outcome) -> ExitCode {
    outcome.inspect_err(Exit::report).map_or_else(|exit| exit.status.into(), |()| ExitCode::SUCCESS)
}
