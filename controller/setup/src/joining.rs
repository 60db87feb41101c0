//! The folder of a controller that joins a running cluster, always under a new id and with an empty store.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use rackem_disk::lock::{self, FolderLock};
use rackem_disk::{Survive, private_folder, record};
use rackem_proto::api::{AddControllerRequest, AddControllerResponse};
use rackem_proto::store::Identity;
use rackem_state::{FEATURE_LEVEL, NodeName};

use super::{Address, Keyring, clear, new_id, rename};
use crate::pki::is_same_cluster;
use crate::settings::{self, Settings};
use rackem_store::unix_ms;
use rackem_store::{self as store, Store};

const STAGING: &str = "store.joining";
/// It is kept in the store, so that whatever wipes the store wipes the id too.
const ID: &str = "id";

/// A join that has begun. Send its `request`, and give the answer to [`Joining::finish`].
pub struct Joining {
    folder: PathBuf,
    pub request: AddControllerRequest,
    _lock: Option<FolderLock>,
}

impl Joining {
    /// `ca` is the certificate of the cluster to join. If the controller is running in `folder`
    /// already, the request only verifies that it is a member, and there is nothing to finish.
    pub fn begin(
        folder: &Path,
        name: &NodeName,
        address: Option<&Address>,
        replace: bool,
        ca: &[u8],
    ) -> anyhow::Result<Joining> {
        let (store, staging, at) = (folder.join(store::FOLDER), folder.join(STAGING), folder.display());
        let address = address.map(|address| address.at(0)).unwrap_or_default();
        let mut request = AddControllerRequest {
            name: name.to_string(),
            address,
            replace,
            feature_level: FEATURE_LEVEL,
            ..Default::default()
        };
        let (mut earlier_id, mut held) = (record::load::<u64>(&staging.join(ID)).ok(), None);
        // A controller that waits for a store holds the lock, and needs no more than the last rename.
        if Store::exists(&store) {
            let own = Store::identity(&store).ok();
            if let Some(other) = own.as_ref().filter(|own| own.name != name.as_str()) {
                bail!("{at} is the folder of {}; use another --dir", other.name);
            }
            let is_foreign = std::fs::read(folder.join("ca.pem")).is_ok_and(|own| !is_same_cluster(&own, ca));
            ensure!(!is_foreign, "{at} belongs to another cluster; use another --dir");
            if let Some(running) = own.filter(|_| lock::holder(folder).is_some()) {
                (request.id, request.only_verify) = (running.controller_id, true);
                return Ok(Joining { folder: folder.to_owned(), request, _lock: None });
            }
            held = Some(FolderLock::take(folder)?);
            let unused = Store::is_unused(&store).then(|| record::load(&store.join(ID)).ok()).flatten();
            ensure!(replace || unused.is_some(), "{at} has a store. If it is damaged or out of date, give --replace");
            earlier_id = earlier_id.or(unused);
        }
        request.id = earlier_id.unwrap_or_else(new_id);
        private_folder(&staging)?;
        record::save(&staging.join(ID), Survive::PowerCut, &request.id)
            .with_context(|| format!("cannot write in {at}"))?;
        Ok(Joining { folder: folder.to_owned(), request, _lock: held })
    }

    /// Writes the folder. Gives the place to which an old store has been moved.
    pub fn finish(self, answer: AddControllerResponse) -> anyhow::Result<Option<PathBuf>> {
        let (folder, name) = (&self.folder, self.request.name);
        let (store, staging) = (folder.join(store::FOLDER), folder.join(STAGING));
        let address: Address = answer.address.parse().map_err(anyhow::Error::msg)?;
        let keyring = Keyring::decode(answer.ca_certificate, &answer.ca_key, &answer.keyring)?;
        keyring.create_controller(folder, &name, &address.host)?;
        // Settings that the operator has edited stay, unless the address is new.
        let old = folder.join(settings::FILE).exists().then(|| Settings::load(folder)).transpose()?;
        if old.is_none() || !self.request.address.is_empty() {
            let (addresses, notify, oidc) = old.map(|old| (old.addresses, old.notify, old.oidc)).unwrap_or_default();
            Settings { listen: address.listen_with_peer(&answer.peer_address), addresses, notify, oidc }
                .save(folder)?;
        }
        clear_but_for_id(&staging)?;
        let AddControllerResponse { cluster_id, epoch, joined_at, .. } = answer;
        let identity =
            Identity { cluster_id, epoch, controller_id: self.request.id, name, joined_at, ..Identity::default() };
        Store::create(&staging, &identity)?;

        let is_empty = store.read_dir().map_or(true, |mut entries| entries.next().is_none());
        let is_own = Store::is_unused(&store) && store.join(ID).exists();
        let aside = (!is_empty && !is_own).then(|| folder.join(format!("store.replaced-{}", unix_ms())));
        aside.as_ref().map_or_else(|| clear(&store), |aside| rename(&store, aside))?;
        rename(&staging, &store)?;
        Ok(aside)
    }
}

/// Removes whatever part of a store an interrupted run has made.
fn clear_but_for_id(staging: &Path) -> anyhow::Result<()> {
    for entry in staging.read_dir()? {
        let path = entry?.path();
        if path.is_dir() {
            clear(&path)?;
        } else if !path.ends_with(ID) {
            std::fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        }
    }
    Ok(())
}
