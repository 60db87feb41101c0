//! An attempt's nodes as they are now. The daemon stores what the leader says, and the supervisor shows it to the tasks.
//!
//! The tasks' file is beside the heartbeat files, in a folder that they and their containers can reach and not change.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rackem_disk::record;
use rackem_proto::node as pb;
use tokio::sync::watch;

use crate::folder::AttemptFolder;
use crate::rendezvous;

const FILE: &str = "members.json";
/// A node takes about 250 bytes.
const MAX_FILE_BYTES: u64 = 32 << 20;

pub struct Membership {
    stored: PathBuf,
    /// `RACKEM_MEMBERS_FILE`.
    pub file: PathBuf,
    /// That of the job's user, if that is not the supervisor's.
    group: Option<u32>,
    generation: u64,
    roles: watch::Sender<Vec<pb::RoleNodes>>,
    /// The loopback port that leads to each role's first node.
    pub ports: Vec<u16>,
}

impl Membership {
    /// Writes the file and opens the ports. `None` for a job of one world whose nodes never change.
    pub fn start(
        plan: &pb::Plan,
        folder: &AttemptFolder,
        owner: Option<&pb::Account>,
    ) -> anyhow::Result<Option<Membership>> {
        if !plan.launch.as_ref().is_some_and(|launch| launch.has_membership) {
            return Ok(None);
        }
        let stored = folder.membership();
        let first: pb::Membership = record::load(&stored).context("the node has not been told of the job's members")?;
        let file = Path::new(plan.heartbeat_folder.as_ref().context("the plan has no heartbeat folder")?).join(FILE);
        let group = owner.map(|owner| owner.gid);
        write(&file, &first.file, group)?;
        let count = first.roles.len();
        let roles = watch::Sender::new(first.roles);
        let ports = (0..count).map(|role| rendezvous::listen(role, roles.subscribe())).collect::<io::Result<_>>();
        let ports = ports.context("cannot listen for the rendezvous")?;
        Ok(Some(Membership { stored, file, group, generation: first.generation, roles, ports }))
    }

    /// Takes in what the daemon has stored, and gives the roles if that is new.
    pub fn refresh(&mut self) -> Option<Vec<pb::RoleNodes>> {
        let now = record::load::<pb::Membership>(&self.stored).ok().filter(|now| now.generation != self.generation)?;
        // Ahead of the file, so that a task which has read of a new first node is led to it.
        self.roles.send_replace(now.roles.clone());
        match write(&self.file, &now.file, self.group) {
            Ok(()) => self.generation = now.generation,
            // The next order brings another try.
            Err(error) => tracing::error!("{error:#}"),
        }
        Some(now.roles)
    }
}

fn write(path: &Path, compressed: &[u8], group: Option<u32>) -> anyhow::Result<()> {
    let replace = || {
        let mut text = Vec::new();
        zstd::Decoder::new(compressed)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut text)?;
        ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it would be larger than {} MiB", MAX_FILE_BYTES >> 20);
        let new = path.with_extension("new");
        let _ = fs::remove_file(&new);
        let mut file = File::options().write(true).create_new(true).mode(0o400).open(&new)?;
        file.write_all(&text)?;
        // An owner could make it writable, so the user reads it as a member of its group.
        fchown(&file, None, group)?;
        file.set_permissions(Permissions::from_mode(0o440))?;
        Ok(fs::rename(&new, path)?)
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_damaged_or_too_large_leaves_the_last_in_place() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(FILE);
        for text in ["first", "second"] {
            write(&path, &zstd::encode_all(text.as_bytes(), 1).unwrap(), None).unwrap();
        }
        let huge = zstd::encode_all(io::repeat(b' ').take(MAX_FILE_BYTES + 1), 1).unwrap();
        assert!(format!("{:#}", write(&path, &huge, None).unwrap_err()).contains("larger than 32 MiB"));
        assert!(write(&path, b"not zstd", None).is_err());
        assert_eq!(fs::read_to_string(&path).unwrap(), "second");
    }
}
