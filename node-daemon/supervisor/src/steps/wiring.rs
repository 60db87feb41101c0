//! The pipes and the terminal between a step's tasks and the supervisor.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use rackem_proto::api::StepInput;
use rackem_proto::node::TaskSetup;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use tokio::net::unix::pipe::Sender;

use crate::output::named_files::NamedFiles;
use crate::output::spool::{self, Spool};
use crate::task::Ends;
use crate::task::stage::{Part, Stage};

#[derive(Default)]
pub struct Wiring {
    pub spools: Vec<Arc<Spool>>,
    pub named: NamedFiles,
    pub inputs: Vec<Sender>,
    /// Its master's end.
    pub terminal: Option<OwnedFd>,
}

impl Wiring {
    pub fn connect(&mut self, stage: &Stage, part: &Part, setup: &TaskSetup, rank: u32) -> anyhow::Result<Ends> {
        self.named.add(setup);
        let mut spool = |source: OwnedFd, stderr| {
            // Only the step's caller reads it, so it needs no name, and nobody has to remove it.
            let path = Path::new(&stage.plan.output_folder).join("spool");
            self.spools.push(Spool::start(source, &path, &stage.quota, rank, stderr)?);
            anyhow::Ok(std::fs::remove_file(&path)?)
        };
        if setup.terminal {
            let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
            let master = openpt(flags)?;
            unlockpt(&master)?;
            let theirs = spool::owned(ioctl_tiocgptpeer(&master, flags)?, stage.owner())?;
            spool(master.try_clone()?, false)?;
            self.inputs.push(Sender::from_owned_fd_unchecked(master.try_clone()?)?);
            self.terminal = Some(master);
            return Ok(Ends {
                input: Some(theirs.try_clone()?),
                output: Some(theirs.try_clone()?),
                error: Some(theirs),
                pmi: None,
            });
        }
        let mut pipe = |stderr| {
            let (reader, writer) = io::pipe()?;
            spool(reader.into(), stderr)?;
            anyhow::Ok(spool::owned(writer, stage.owner())?)
        };
        let mut ends = Ends {
            input: None,
            pmi: None,
            output: setup.output.is_none().then(|| pipe(false)).transpose()?,
            error: (setup.output.is_none() && setup.error.is_none()).then(|| pipe(true)).transpose()?,
        };
        if !part.spec.terminal
            && (part.spec.input() == StepInput::All || (part.spec.input(), rank) == (StepInput::First, 0))
        {
            let (reader, writer) = io::pipe()?;
            self.inputs.push(Sender::from_owned_fd_unchecked(spool::unblocked(writer)?)?);
            ends.input = Some(spool::owned(reader, stage.owner())?);
        }
        Ok(ends)
    }
}
