//! The CAs whose keys a controller holds: one, or two during a rotation, and which of them does what.
//!
//! Once a rotation has begun, the file `keyring` decides, because it is replaced in one step. `ca.pem`, `ca.key`,
//! `cert.pem` and `key.pem` are brought in line with it.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use prost::Message;
use rackem_disk::{Survive, private_folder, record, replace};
use rackem_proto::store as pb;
use rackem_state::{CaStage, RotationPhase};
use rackem_store::codec::Wire;

use crate::pki::{Authority, Claims, Credentials};

const FILE: &str = "keyring";

#[derive(Clone)]
pub struct Keyring {
    stage: CaStage,
    current: Arc<Authority>,
    next: Option<Arc<Authority>>,
}

impl From<Authority> for Keyring {
    /// For a cluster's first CA.
    fn from(first: Authority) -> Keyring {
        Keyring { stage: CaStage::default(), current: Arc::new(first), next: None }
    }
}

impl Keyring {
    pub fn stage(&self) -> CaStage {
        self.stage
    }

    /// The CA that a rotation replaces, until that is retired.
    pub fn current(&self) -> &Arc<Authority> {
        &self.current
    }

    pub fn next(&self) -> Option<&Arc<Authority>> {
        self.next.as_ref()
    }

    fn next_from(&self, phase: RotationPhase) -> &Arc<Authority> {
        self.next.as_ref().filter(|_| self.stage.phase >= phase).unwrap_or(&self.current)
    }

    /// The one that certifies controllers.
    pub fn serving(&self) -> &Arc<Authority> {
        self.next_from(RotationPhase::Switching)
    }

    /// The one that certifies hosts and signs tokens, and that hosts and clients are told to trust.
    pub fn issuing(&self) -> &Arc<Authority> {
        self.next_from(RotationPhase::Renewing)
    }

    /// Those whose certificates and tokens are accepted, the older first.
    pub fn trusted(&self) -> impl Iterator<Item = &Arc<Authority>> {
        [&self.current].into_iter().chain(&self.next)
    }

    /// As a state at this stage wants it. It never goes back, as the state does while the log replays.
    #[must_use]
    pub fn advanced(mut self, to: CaStage) -> Keyring {
        if to.generation == self.stage.generation && to > self.stage {
            self.stage = to;
        }
        if self.stage.phase >= RotationPhase::Retiring
            && let Some(next) = self.next.take()
        {
            self.current = next;
        }
        self
    }

    /// With a rotation's new CA, unless it has that one or a later one.
    #[must_use]
    pub fn with_next(self, generation: u32, next: Authority) -> Keyring {
        if generation <= self.stage.generation {
            return self;
        }
        Keyring { stage: CaStage { generation, phase: RotationPhase::Sharing }, next: Some(Arc::new(next)), ..self }
    }

    fn is_first(&self) -> bool {
        self.stage == CaStage::default()
    }

    fn to_wire(&self) -> pb::Keyring {
        pb::Keyring {
            stage: self.stage.to_wire(),
            current: Some(Authority::to_wire(&self.current)),
            next: self.next.as_deref().map(Authority::to_wire),
        }
    }

    fn from_wire(wire: pb::Keyring) -> anyhow::Result<Keyring> {
        Ok(Keyring {
            stage: Wire::from_wire(wire.stage)?,
            current: Arc::new(Authority::from_wire(wire.current.context("the keyring has no CA")?)?),
            next: wire.next.map(Authority::from_wire).transpose()?.map(Arc::new),
        })
    }

    /// For a backup or a new controller, beside the current CA's certificate and key. Empty if those say it all.
    pub fn encode(&self) -> Vec<u8> {
        if self.is_first() { Vec::new() } else { self.to_wire().encode_to_vec() }
    }

    pub fn decode(certificate: String, key: &str, encoded: &[u8]) -> anyhow::Result<Keyring> {
        if encoded.is_empty() {
            return Ok(Authority::from_pem(certificate, key)?.into());
        }
        Keyring::from_wire(pb::Keyring::decode(encoded).context("the keyring")?)
    }

    /// Whether the controller in this folder has taken part in a rotation.
    pub fn is_in(folder: &Path) -> bool {
        folder.join(FILE).exists()
    }

    pub fn load(folder: &Path) -> anyhow::Result<Keyring> {
        if !Keyring::is_in(folder) {
            return Ok(Authority::load(folder)?.into());
        }
        let file = folder.join(FILE);
        Keyring::from_wire(record::load(&file).with_context(|| format!("cannot read {}", file.display()))?)
    }

    fn trusted_pem(&self) -> Vec<u8> {
        String::from_iter(self.trusted().map(|authority| authority.certificate.as_str())).into_bytes()
    }

    /// Writes only what differs.
    fn save(&self, folder: &Path) -> anyhow::Result<()> {
        let put = |name: &str, bytes: &[u8]| {
            let file = folder.join(name);
            if std::fs::read(&file).is_ok_and(|old| old == bytes) {
                return Ok(());
            }
            replace(&file, Survive::PowerCut, bytes).with_context(|| format!("cannot write {}", file.display()))
        };
        private_folder(folder)?;
        if !self.is_first() {
            put(FILE, &record::encode(&self.to_wire()))?;
        } else if Keyring::is_in(folder) {
            std::fs::remove_file(folder.join(FILE)).with_context(|| format!("cannot write in {}", folder.display()))?;
        }
        put("ca.key", self.current.key().as_bytes())?;
        put("ca.pem", &self.trusted_pem())
    }

    /// Writes all of a new controller's keys.
    pub fn create_controller(&self, folder: &Path, name: &str, host: &str) -> anyhow::Result<()> {
        self.save(folder)?;
        Credentials { ca: self.trusted_pem(), ..self.serving().controller(name, host)? }.save(folder)
    }

    /// Brings a controller's folder in line. It can be interrupted anywhere and run again.
    pub fn install(&self, folder: &Path) -> anyhow::Result<Credentials> {
        self.save(folder)?;
        let own = Credentials::load(folder)?;
        if self.serving().has_issued(&own.certificate) {
            return Ok(own);
        }
        // Whoever copied the old CA's key from this folder has the controller's old key too.
        let claims = Claims::from_pem(&own.certificate).context("cert.pem holds no certificate")?;
        let new = Credentials { ca: own.ca, ..self.serving().rekey(&claims)? };
        new.save(folder)?;
        Ok(new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ten_rotations_each_survive_a_restart_at_every_phase() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path();
        Keyring::from(Authority::create("test").unwrap()).create_controller(folder, "c1", "::1").unwrap();
        for generation in 1..=10 {
            let (before, first) = (Keyring::load(folder).unwrap(), Credentials::load(folder).unwrap());
            let (old, new) = (before.current().clone(), before.current().successor(generation - 1).unwrap());
            let fingerprint = new.fingerprint();
            before.with_next(generation, new).install(folder).unwrap();
            for (phase, serves, issues, trusted) in [
                (RotationPhase::Sharing, false, false, 2),
                (RotationPhase::Switching, true, false, 2),
                (RotationPhase::Renewing, true, true, 2),
                (RotationPhase::Retiring, true, true, 1),
                // As while the log replays.
                (RotationPhase::Sharing, true, true, 1),
            ] {
                let keyring = Keyring::load(folder).unwrap().advanced(CaStage { generation, phase });
                let own = keyring.install(folder).unwrap();
                assert_eq!((old.has_issued(&own.certificate), own.key == first.key), (!serves, !serves), "{phase:?}");
                assert_eq!(
                    (keyring.issuing().fingerprint() == fingerprint, keyring.trusted().count()),
                    (issues, trusted)
                );
            }
            for file in folder.read_dir().unwrap() {
                let bytes = std::fs::read(file.unwrap().path()).unwrap();
                assert!(!String::from_utf8_lossy(&bytes).contains(&old.key()));
            }
            let shown = String::from_utf8(Credentials::load(folder).unwrap().certificate).unwrap();
            assert_eq!(shown.matches("BEGIN CERTIFICATE").count(), 1 + generation.min(4) as usize);
        }
    }

    #[test]
    fn a_certificate_with_another_key_is_no_ca() {
        let [ours, theirs] = ["ours", "theirs"].map(|name| Authority::create(name).unwrap().to_wire());
        assert!(Authority::from_wire(pb::Authority { key: theirs.key, ..ours.clone() }).is_err());
        assert!(Authority::from_wire(ours).is_ok());
    }
}
