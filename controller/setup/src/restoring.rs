//! A new epoch: from a backup, or from the store of a controller that has outlived its quorum.
//!
//! Either may lack acknowledged writes, so both end in the same `Restore` command.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use rackem_disk::lock::FolderLock;
use rackem_proto::store::{BackupHeader, Identity};
use rackem_state::command::{Action, Call, Note, Restore};
use rackem_state::{Caller, Cluster, Command, JobId, RESTORE, Role, State, Time};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::founding::operator_token;
use super::{Address, BackupFile, ClusterFolder, Founder, Keyring, clear, new_id, rename};
use crate::pki::Credentials;
use crate::settings::Settings;
use rackem_peers::Peers;
use rackem_store::journal::Deed;
use rackem_store::raft::Membership;
use rackem_store::unix_ms;
use rackem_store::{self as store, Store, backup};

/// Job ids and attempt numbers each skip a fixed amount, and more for each second since the state's
/// last entry. The second term keeps two restores of one backup from giving out the same numbers.
const JOBS_SKIPPED: (u64, u64) = (1_000_000, 100);
const ATTEMPTS_SKIPPED: (u64, u64) = (1_000, 1);

/// What a new epoch begins with.
#[derive(Debug, Clone, Copy)]
pub struct Restored {
    pub epoch: u64,
    pub next_job: u64,
    pub held_jobs: usize,
}

impl Restored {
    fn of(state: &State) -> Restored {
        let held = state.jobs().filter(|job| job.held_by.as_deref() == Some(RESTORE) && !job.state.has_nodes());
        let epoch = state.cluster().map_or(0, |cluster| cluster.epoch);
        Restored { epoch, next_job: state.last_job().0 + 1, held_jobs: held.count() }
    }
}

/// Unix time outranks an epoch that the state knows nothing of, such as an earlier restore's.
fn next_epoch(after: u64) -> u64 {
    (after + 1).max(unix_ms() / 1_000)
}

fn restore(state: &State, epoch: u64, next_job: Option<u64>) -> Command {
    let age = Time(unix_ms()).since(state.now()).0 / 1_000;
    let [jobs, attempts] = [JOBS_SKIPPED, ATTEMPTS_SKIPPED].map(|(fixed, per_second)| fixed + per_second * age);
    let last_job = JobId(next_job.map_or(state.last_job().0.saturating_add(jobs), |next| next.saturating_sub(1)));
    Command::Restore(Restore { epoch, last_job, skipped_attempts: attempts.min(1 << 30) as u32 })
}

/// For the audit trail. Whoever can write a controller's folder has an operator's power.
fn note(user: &str, deed: Deed, state: &State, epoch: u64) -> Command {
    let detail = format!("from log index {}, into epoch {epoch}", state.index());
    let action = Action::Note(Note { done: true, ..deed.note("cluster", detail) });
    Command::Call(Call { caller: Caller { user: user.into(), role: Role::Operator }, request: None, action })
}

/// A backup that has been read from end to end.
pub struct Backup {
    header: BackupHeader,
    state: State,
}

impl Backup {
    pub fn check(input: impl Read) -> anyhow::Result<Backup> {
        backup::read(input, None).map(|(header, state)| Backup { header, state })
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn taken_at(&self) -> Time {
        Time(self.header.taken_at)
    }

    /// The same for the same backup.
    pub fn origin(&self) -> String {
        rackem_state::Digest::of(&prost::Message::encode_to_vec(&self.header)).to_string()
    }

    /// The controllers that the cluster had.
    pub fn controllers(&self) -> anyhow::Result<Vec<Founder>> {
        let mut founders = Vec::new();
        for member in &self.header.controllers {
            let address: Address = member.api_address.parse().map_err(anyhow::Error::msg)?;
            let listen = address.listen_with_peer(&member.peer_address);
            founders.push(Founder { listen, ..Founder::at(member.name.parse()?, &address) });
        }
        founders.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(founders)
    }

    /// Makes a cluster's folder from the `file` that was checked. `token` becomes one more operator's.
    pub fn restore(
        &self,
        file: &BackupFile<'_>,
        into: &ClusterFolder,
        founders: &[Founder],
        (operator, token): (&str, &str),
        next_job: Option<u64>,
    ) -> anyhow::Result<Restored> {
        let Cluster { id: cluster_id, epoch, .. } = self.state.cluster().context("it holds no cluster")?;
        if self.state.is_disabled(operator) {
            bail!("the user {operator} is disabled in this backup; name another with --user");
        }
        let (epoch, create) = (next_epoch(*epoch), operator_token(operator, token));
        let call = Call { caller: create.caller.clone(), request: None, action: Action::CreateToken(create) };
        let note = note(operator, Deed::Restore, &self.state, epoch);
        let commands = vec![restore(&self.state, epoch, next_job), note, Command::Call(call)];
        let keyring = Keyring::decode(self.header.ca_certificate.clone(), &self.header.ca_key, &self.header.keyring)?;
        let founders: Vec<_> = founders.iter().map(|founder| (new_id(), founder)).collect();
        // A refusal has written nothing, so it must not lead to the clean-up.
        into.check_lay_out(&founders)?;
        let had_ca_key = into.has_ca_key();
        ensure!(
            into.has_origin(&self.origin()) || (!had_ca_key && !into.controllers().exists()),
            "{} holds part of a cluster that was not made from this backup; use another --dir",
            into.0.display()
        );
        let mut restored = None;
        let laid_out = into.lay_out(&founders, &keyring, token, &self.origin(), |folder, identity, members| {
            let identity = Identity { cluster_id: cluster_id.clone(), epoch, ..identity };
            let fill = |rows: &_| Ok(backup::read(file.records()?, Some(rows))?.1);
            restored = Some(Restored::of(&Store::create_from(folder, &identity, members, fill, |_| commands.clone())?));
            Ok(())
        });
        if let Err(error) = laid_out {
            // What an encrypted backup held must not stay behind in the clear.
            if let Err(left) = into.abandon(&self.origin(), had_ca_key) {
                bail!("{error:#}; and {} still holds secrets: {left:#}", into.0.display());
            }
            return Err(error);
        }
        restored.context("there are no controllers")
    }
}

/// Makes the stopped controller in `folder` a cluster by itself. Gives the place to which its old
/// store has been moved, or `None` if it is the only voter already.
pub async fn recover(folder: &Path, user: &str, next_job: Option<u64>) -> anyhow::Result<Option<(Restored, PathBuf)>> {
    let (settings, credentials) = (Settings::load(folder)?, Credentials::load(folder)?);
    let _lock = FolderLock::take(folder).context("stop this controller first")?;
    let (live, staging) = (folder.join(store::FOLDER), folder.join("store.recovering"));
    let old = Store::open(&live)?;
    let ((members, last), own) = (old.members(), old.identity.clone());
    if let Some(why) = old.runs.retirement().filter(|why| why.starts_with(store::runs::REMOVED)) {
        bail!("recover another controller, because {why}");
    }
    if members.voter_ids().eq([own.controller_id]) {
        return Ok(None);
    }
    let me = members.nodes().map(|(_, member)| member).find(|member| member.name == own.name);
    let me = me.context("this controller has never had the cluster's state, or has been removed; recover another")?;

    let peers = Arc::new(Peers::new(
        own.clone(),
        old.runs.clone(),
        credentials.dialer(),
        settings.addresses,
        tokio::runtime::Handle::current(),
    ));
    let others = members.nodes().filter(|(id, _)| **id != own.controller_id);
    let peers = &peers;
    let answers = others.map(|(id, member)| async move { Some((*id, &member.name, peers.ask_address(member).await?)) });
    let mut answers: Vec<_> = futures_util::future::join_all(answers).await.into_iter().flatten().collect();
    for (_, name, theirs) in &answers {
        let remedy = store::remedy(&live, &format!("{}=HOST", own.name));
        ensure!(theirs.epoch <= own.epoch, "{name} is in a later epoch already. {remedy}");
        ensure!(!theirs.leads, "{name} leads, so the quorum is not lost");
    }
    answers.retain(|(id, _, theirs)| theirs.id == *id);
    let answering: Vec<_> = answers.iter().map(|(id, ..)| *id).chain([own.controller_id]).collect();
    let is_majority = |voters: &std::collections::BTreeSet<u64>| {
        answering.iter().filter(|id| voters.contains(id)).count() * 2 > voters.len()
    };
    if old.runs.retirement().is_none() && members.get_joint_config().iter().all(is_majority) {
        bail!("the quorum is not lost: with this controller, enough of them answer. Start it again");
    }
    if let Some((_, name, _)) = answers.iter().find(|(.., theirs)| (theirs.last_term, theirs.last_index) > last) {
        bail!("{name} has a later log; stop it, and recover it instead");
    }

    let identity = Identity {
        cluster_id: own.cluster_id,
        epoch: next_epoch(own.epoch),
        controller_id: new_id(),
        name: own.name,
        ..Identity::default()
    };
    let id = identity.controller_id;
    let alone = Membership::new(vec![[id].into()], std::collections::BTreeMap::from([(id, me.clone())]))?;
    clear(&staging)?;
    let commands = |state: &State| {
        vec![restore(state, identity.epoch, next_job), note(user, Deed::Recover, state, identity.epoch)]
    };
    let state = Store::create_from(&staging, &identity, &alone, |rows| old.salvage(rows), commands)?;
    drop(old);
    renameat_with(CWD, &staging, CWD, &live, RenameFlags::EXCHANGE).context("cannot exchange the stores")?;
    let aside = folder.join(format!("store.before-{}", identity.epoch));
    rename(&staging, &aside)?;
    Ok(Some((Restored::of(&state), aside)))
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use super::*;
    use crate::Identities;
    use crate::pki::Authority;

    #[test]
    fn a_failed_restore_removes_only_what_it_wrote() {
        let whole = File::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../store/fixtures/backup-v1-level-2")).unwrap();
        let (emptied, root) = (tempfile::tempfile().unwrap(), tempfile::tempdir().unwrap());
        // The fixture has no real CA.
        let (mut backup, authority) = (Backup::check(&whole).unwrap(), Authority::create("bench").unwrap());
        backup.header.ca_key = authority.key();
        backup.header.ca_certificate = authority.certificate.clone();
        let into = ClusterFolder(root.path().to_owned());
        let restore = |file: &File, founders: &[Founder]| {
            let identities = Identities::default();
            backup.restore(
                &BackupFile { file, identities: &identities },
                &into,
                founders,
                ("ada", "a new secret"),
                None,
            )
        };
        let address: Address = "127.0.0.1:7000".parse().unwrap();
        let founders = [Founder::at("c1".parse().unwrap(), &address)];

        restore(&emptied, &founders).unwrap_err();
        assert!(into.is_begun() && !into.has_ca_key() && !root.path().join("controllers.new").exists());

        restore(&whole, &founders).unwrap();
        // As if it had been interrupted before its last step.
        fs::remove_file(root.path().join("endpoints")).unwrap();
        restore(&whole, &[]).unwrap_err();
        assert!(into.controllers().exists() && into.has_ca_key());
        restore(&emptied, &founders).unwrap_err();
        assert!(into.has_ca_key());

        fs::write(root.path().join("secrets/origin"), "another").unwrap();
        let refusal = restore(&whole, &founders).unwrap_err().to_string();
        assert!(refusal.contains("not made from this backup") && into.has_origin("another"), "{refusal}");
    }
}
