//! The line to the supervisor that started this process.

use std::io;

use rackem_proto::node::mpi_report::Report;
use rackem_proto::node::{MpiAbort, MpiReport};
use rackem_supervisor::frames;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Mutex, Notify};

pub struct Supervisor {
    reader: Mutex<OwnedReadHalf>,
    writer: Mutex<OwnedWriteHalf>,
    answered: Notify,
}

impl Supervisor {
    pub fn new(line: std::os::unix::net::UnixStream) -> io::Result<Supervisor> {
        let (reader, writer) = frames::into_async(line)?.into_split();
        Ok(Supervisor { reader: reader.into(), writer: writer.into(), answered: Notify::new() })
    }

    /// Reports are answered only while this is awaited.
    pub async fn until_gone(&self) {
        let mut reader = self.reader.lock().await;
        while frames::receive::<MpiReport>(&mut *reader).await.is_some() {
            self.answered.notify_one();
        }
    }

    pub async fn begun(&self) {
        self.report(Report::Begun(true)).await;
    }

    pub async fn connected(&self, rank: u32) {
        self.report(Report::Connected(rank)).await;
    }

    /// Returns once the supervisor knows, and so before the rank can exit.
    pub async fn finalized(&self, rank: u32) {
        self.report(Report::Finalized(rank)).await;
    }

    /// Has the step stopped.
    pub async fn abort(&self, abort: MpiAbort) {
        self.report(Report::Abort(abort)).await;
    }

    async fn report(&self, report: Report) {
        let mut writer = self.writer.lock().await;
        if frames::send(&mut *writer, &MpiReport { report: Some(report) }).await.is_ok() {
            self.answered.notified().await;
        }
    }
}
