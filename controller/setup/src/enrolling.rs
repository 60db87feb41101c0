//! The key and the certificate of a node or a login host that enrols.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rackem_disk::{Survive, private_folder, read_limited, replace};
use rackem_proto::api::EnrolRequest;
use rackem_state::Host;
use rcgen::{KeyPair, PublicKeyData};

use crate::pki::{Claims, Holder, is_same_cluster};

/// An enrolment that has begun. Send its `request`, and give the certificate to [`Enrolling::finish`].
pub struct Enrolling {
    folder: PathBuf,
    pub request: EnrolRequest,
}

impl Enrolling {
    /// The name that the folder's certificate has, if it has one.
    pub fn name_in(folder: &Path) -> Option<String> {
        Some(Claims::from_pem(&read_limited(&folder.join("cert.pem"), 1 << 20).ok()?)?.name)
    }

    /// Keeps the folder's key if it has one, so that a repeat is the same request. `ca` is the cluster's certificate.
    pub fn begin(folder: &Path, host: &Host, ca: &[u8]) -> anyhow::Result<Enrolling> {
        let read = |name| read_limited(&folder.join(name), 1 << 20).ok().filter(|pem| Claims::from_pem(pem).is_some());
        let at = folder.display();
        if let Some(own) = read("cert.pem").and_then(|pem| Claims::from_pem(&pem)) {
            let is_ours = read("ca.pem").is_none_or(|own| is_same_cluster(&own, ca));
            ensure!(is_ours, "{at} belongs to another cluster; use another --dir");
            let is_own = own.holder == Some(Holder::Host(host.clone()));
            ensure!(is_own, "{at} has a certificate for {} that is not that of {host}; use another --dir", own.name);
        }
        private_folder(folder)?;
        replace(&folder.join("ca.pem"), Survive::PowerCut, ca).with_context(|| format!("cannot write in {at}"))?;
        let request = EnrolRequest { name: host.name.to_string(), public_key: Vec::new() };
        let (mut enrolling, file) = (Enrolling { folder: folder.to_owned(), request }, folder.join("key.pem"));
        if file.exists() {
            let key = KeyPair::from_pem(&String::from_utf8_lossy(&read_limited(&file, 1 << 20)?));
            let key = key.with_context(|| format!("{} is not a private key; remove it", file.display()))?;
            enrolling.request.public_key = key.subject_public_key_info();
        } else {
            enrolling.make_key()?;
        }
        Ok(enrolling)
    }

    /// In place of any that the folder has. It is on the disk before the cluster hears of it.
    pub fn make_key(&mut self) -> anyhow::Result<()> {
        let key = crate::pki::new_key()?;
        replace(&self.folder.join("key.pem"), Survive::PowerCut, key.serialize_pem().as_bytes())?;
        self.request.public_key = key.subject_public_key_info();
        Ok(())
    }

    pub fn finish(self, certificate: &str) -> anyhow::Result<()> {
        Ok(replace(&self.folder.join("cert.pem"), Survive::PowerCut, certificate.as_bytes())?)
    }
}
