//! The process that forks an attempt's tasks. It is a copy of the supervisor from just after the sandbox was built,
//! when that still had one thread. The tasks are the supervisor's children.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::forker::{self, Requests, Streams, set_name};
use crate::launcher::BeforeTask;

pub struct Spawner {
    pub pid: Pid,
    requests: Requests,
    has_failed: AtomicBool,
}

impl Spawner {
    /// The supervisor must have one thread.
    pub fn start(before_task: BeforeTask) -> io::Result<Spawner> {
        let (pid, requests) = forker::start("rackem-spawner", |_| {
            set_name("rackem-task");
            super::init::run(before_task)
        })?;
        Ok(Spawner { pid, requests, has_failed: AtomicBool::new(false) })
    }

    /// Gives the task's process id.
    pub fn spawn(&self, streams: &Streams) -> io::Result<i32> {
        if self.has_failed.load(Relaxed) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        self.requests.spawn(b"task", streams).inspect_err(|_| self.has_failed.store(true, Relaxed))?
    }

    /// Ends it and reaps it, which the supervisor must not have done.
    pub fn stop(self) {
        let _ = kill_process(self.pid, Signal::KILL);
        let _ = rustix::io::retry_on_intr(|| waitpid(Some(self.pid), WaitOptions::empty()));
    }
}
