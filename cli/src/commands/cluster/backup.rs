//! `cluster backup`, `restore` and `recover`.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::{Args, value_parser};
use rackem_setup::{
    self as folders, BackupFile, BackupWriter, ClusterFolder, Founder, Identities, Recipients, Restored,
};
use rackem_text::count;

use super::init::{check_free, finish, founder};
use crate::Reach;
use crate::commands::daemons::CONTROLLER_FOLDER;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::named::own_user;
use rackem_console::show;

fn summary(backup: &folders::Backup) -> String {
    let (state, taken_at) = (backup.state(), jiff::Timestamp::from_millisecond(backup.taken_at().0 as i64));
    format!(
        "cluster {} at log index {}, taken at {:.0}, with {} and {}",
        state.cluster().map_or("", |cluster| &cluster.id),
        state.index(),
        taken_at.unwrap_or_default(),
        count(state.node_count(), "node"),
        count(state.jobs().filter(|job| !job.state.is_finished()).count(), "unfinished job"),
    )
}

#[derive(Args)]
pub struct Backup {
    /// Replaced only by a whole backup. It holds the CA's key and jobs' environments
    file: PathBuf,
    /// Encrypt it to this age public key, from `age-keygen`. Repeat it for more; any one of them can decrypt
    #[arg(long, value_name = "RECIPIENT")]
    encrypt_to: Vec<String>,
    /// Encrypt it to the age public keys in this file, one on each line. Repeat it for more
    #[arg(long, value_name = "FILE")]
    recipients_file: Vec<PathBuf>,
    #[command(flatten)]
    reach: Reach,
}

impl Backup {
    pub async fn run(self) -> Outcome {
        let recipients = Recipients::read(&self.encrypt_to, &self.recipients_file).map_err(Exit::bad_input)?;
        if recipients.is_none() && self.file.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("age")) {
            return Err(Exit::bad_input("a backup named .age needs --encrypt-to or --recipients-file"));
        }
        let (client, at) = (self.reach.client()?, self.file.display());
        if self.file.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return Err(Exit::bad_input(format!("{at} is not an ordinary file")));
        }
        let folder = self.file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let partial = tempfile::Builder::new().prefix(".rackem-backup-").tempfile_in(folder);
        let partial = partial.map_err(|error| Exit::bad_input(format!("cannot write {at}: {error}")))?;
        let mut stop = rackem_console::signals::StopSignals::listen()?;
        let begin = || BackupWriter::begin(partial.as_file(), recipients.as_ref());
        let writer = tokio::select! {
            fetched = client.backup_to(begin) => fetched?,
            () = stop.next() => return Err(anyhow::anyhow!("interrupted; {at} is as it was").into()),
        };
        writer.finish().with_context(|| format!("cannot write {at}"))?;
        let no_keys = Identities::default();
        let identities = recipients.as_ref().map_or(&no_keys, Recipients::throwaway);
        let written = BackupFile { file: partial.as_file(), identities };
        let backup =
            written.records().and_then(folders::Backup::check).context("what arrived is not a whole backup")?;
        partial.as_file().sync_all()?;
        let replaced = if self.file.exists() { " It has replaced the earlier file." } else { "" };
        partial.persist(&self.file).with_context(|| format!("cannot write {at}"))?;
        rackem_disk::sync_parent(&self.file)?;
        let kind = if recipients.is_some() { "an encrypted backup" } else { "a backup" };
        show::note(format_args!("{at} is {kind} of {}.{replaced}", summary(&backup)));
        Ok(())
    }
}

#[derive(Args)]
struct Skip {
    /// The first new job's id [default: a million past the last known, and 100 more for each second since]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..1 << 53))]
    next_job_id: Option<u64>,
}

fn announce(Restored { epoch, next_job, held_jobs }: Restored) {
    show::note(format_args!("The new epoch is {epoch}, and job ids go on from {next_job}."));
    show::note(format_args!(
        "Waiting jobs ({held_jobs}) are held, since any may have run or been cancelled. `rackem release --restored` lets them start."
    ));
    show::note(
        "Drains since the last entry are lost. Each tray brings its own back, and `rackem nodes` then shows it as \
         \"drained after the backup\". Drain again any tray that was down when it was drained.",
    );
}

#[derive(Args)]
pub struct Restore {
    file: PathBuf,
    /// A file of age secret keys, for an encrypted backup. Repeat it for more
    #[arg(long, value_name = "FILE")]
    identity: Vec<PathBuf>,
    /// Where to write, as for `cluster init`
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    /// Once for each [default: the controllers that voted at the time of the backup]
    #[arg(long = "controller", value_name = "NAME=HOST[:PORT]", value_parser = founder)]
    controllers: Vec<Founder>,
    /// The Unix user of the new operator's token [default: you]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    #[command(flatten)]
    skip: Skip,
}

impl Restore {
    pub fn run(self) -> Outcome {
        let (folder, at) = (ClusterFolder(self.dir), self.file.display());
        let file = File::open(&self.file).map_err(|error| Exit::bad_input(format!("cannot read {at}: {error}")))?;
        let identities = Identities::read(&self.identity).map_err(Exit::bad_input)?;
        let file = BackupFile { file: &file, identities: &identities };
        let backup = file.records().and_then(folders::Backup::check);
        let backup = backup.map_err(|error| Exit::bad_input(format!("{at} cannot be restored: {error:#}")))?;
        if !self.identity.is_empty() && !file.is_encrypted()? {
            show::note(format_args!("{at} is not encrypted, so --identity was not needed."));
        }
        show::note(format_args!("{at} is a backup of {}.", summary(&backup)));
        if folder.is_founded() && folder.has_origin(&backup.origin()) {
            show::note(format_args!(
                "It has been restored into {} already. For a new epoch, use another --dir.",
                folder.0.display()
            ));
        } else {
            check_free(&folder)?;
            let founders = if self.controllers.is_empty() { backup.controllers()? } else { self.controllers.clone() };
            let (operator, token) = (self.user.unwrap_or_else(own_user), rackem_client::new_secret());
            let restored = backup.restore(&file, &folder, &founders, (&operator, &token), self.skip.next_job_id);
            announce(restored.map_err(Exit::bad_input)?);
        }
        finish(&folder, &self.controllers).map(drop)
    }
}

#[derive(Args)]
pub struct Recover {
    /// The folder of the survivor with the latest log
    #[arg(long, default_value = CONTROLLER_FOLDER)]
    dir: PathBuf,
    #[command(flatten)]
    skip: Skip,
}

impl Recover {
    pub async fn run(self) -> Outcome {
        match folders::recover(&self.dir, &own_user(), self.skip.next_job_id).await? {
            None => show::note("This controller is a cluster by itself already."),
            Some((restored, aside)) => {
                announce(restored);
                show::note(format_args!("The old store is now {}. It must never be put back.", aside.display()));
            }
        }
        show::note("Start it, and then bring in each of the others with `rackem cluster add NAME=HOST --replace`.");
        Ok(())
    }
}
