//! Operators' calls about the controllers themselves: members, leadership and backups.

use std::fs::File;
use std::io::{self, Seek, Write};

use tokio::time::Instant;

use crate::api::*;
use crate::calls::rpc;
use crate::connection::{Stub, is_transient, refused};
use crate::{Client, Error};

impl Client {
    /// Makes a controller a learner. For operators and join tokens.
    pub async fn add_controller(&self, request: AddControllerRequest) -> Result<AddControllerResponse, Error> {
        self.call(request, rpc!(add_controller)).await
    }

    /// Removes a controller, which then stops. Gives whether this call found it a member. For operators.
    pub async fn remove_controller(&self, name: &str) -> Result<bool, Error> {
        Ok(self.call(RemoveControllerRequest { name: name.into() }, rpc!(remove_controller)).await?.removed)
    }

    /// Moves leadership to this controller, or to any other, and gives the new leader's name. For operators.
    pub async fn transfer_leadership(&self, to: Option<&str>) -> Result<String, Error> {
        // With the present leader named, a retry does not move it twice.
        let from = if to.is_some() { None } else { self.cluster().await?.value.leader };
        let request = TransferLeadershipRequest { to: to.unwrap_or_default().into(), from: from.unwrap_or_default() };
        Ok(self.call(request, rpc!(transfer_leadership)).await?.leader)
    }

    /// Replaces the file's contents with a backup, and starts over after a failover. For operators.
    pub async fn backup(&self, file: &mut File) -> Result<(), Error> {
        let mut file: &File = file;
        let empty = move || -> io::Result<_> {
            file.set_len(0)?;
            file.rewind()?;
            Ok(file)
        };
        self.backup_to(empty).await.map(|_| ())
    }

    /// Streams a backup to the writer that `begin` makes, and gives that back. After a failover the backup starts
    /// over, so `begin` must discard what an earlier writer was given. For operators.
    pub async fn backup_to<W: Write>(&self, mut begin: impl FnMut() -> io::Result<W>) -> Result<W, Error> {
        let (start, unwritable) = (Instant::now(), |error| Error::Setup(format!("cannot write the backup: {error}")));
        loop {
            let mut chunks = self.call(BackupRequest {}, rpc!(backup)).await?;
            let mut output = begin().map_err(unwritable)?;
            let status = loop {
                match chunks.message().await {
                    Ok(Some(chunk)) => output.write_all(&chunk.data).map_err(unwritable)?,
                    Ok(None) => return Ok(output),
                    Err(status) => break status,
                }
            };
            if !is_transient(&status) {
                return Err(refused(&status));
            }
            if start.elapsed() > self.patience() {
                return Err(Error::Unavailable(status.message().to_owned()));
            }
        }
    }
}
