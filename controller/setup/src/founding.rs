//! Makes a new cluster's folders: its CA, its first token, and one folder for each process.
//!
//! ```text
//! ca.pem   endpoints   secrets/{ca.pem, ca.key, operator.token, origin}   controllers/NAME/   nodes/NAME/
//! ```

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rackem_disk::{Survive, private_folder, replace};
use rackem_proto::store as pb;
use rackem_state::command::{CreateToken, Found};
use rackem_state::{Caller, Cluster, Config, Digest, NodeName, Role, State, Time};
use rackem_topology::Topologies;

use super::{Address, Keyring, clear, join, rename};
use crate::pki::Authority;
use crate::settings::{Listen, Settings};
use rackem_store::codec::Wire;
use rackem_store::raft::MAX_CONTROLLERS;
use rackem_store::raft::Member;
use rackem_store::raft::Membership;
use rackem_store::{self as store, Store};

/// Written last. It stays when the other folders have been moved to their hosts.
const ENDPOINTS: &str = "endpoints";
/// The controllers' folders, until all are whole.
const STAGING: &str = "controllers.new";
/// Written first: a hash of what the cluster is made from.
const ORIGIN: &str = "origin";

#[derive(Debug, Clone)]
pub struct Founder {
    pub name: NodeName,
    /// The name or IP address at which the others reach it.
    pub host: String,
    pub listen: Listen,
}

impl Founder {
    pub fn at(name: NodeName, address: &Address) -> Founder {
        Founder { name, host: address.host.clone(), listen: address.listen() }
    }

    pub fn api_address(&self) -> String {
        join(&self.host, self.listen.api.port())
    }

    fn member(&self) -> Member {
        let peer_address = join(&self.host, self.listen.peer.port());
        Member { name: self.name.to_string(), peer_address, api_address: self.api_address() }
    }
}

/// What a new cluster begins with.
pub struct Founding {
    /// The Unix user of the first operator's token.
    pub operator: String,
    pub config: Config,
    pub topologies: Topologies,
    pub feature_level: u32,
}

impl Founding {
    fn command(&self, cluster_id: &str, token: &str) -> Found {
        Found {
            cluster: Cluster { id: cluster_id.to_owned(), epoch: 1, feature_level: self.feature_level },
            config: self.config.clone(),
            topologies: self.topologies.clone(),
            operator: operator_token(&self.operator, token),
        }
    }

    /// The same for the same choices.
    pub fn origin(&self) -> String {
        let found: pb::Found = self.command("", "").to_wire();
        Digest::of(&prost::Message::encode_to_vec(&found)).to_string()
    }
}

pub(super) fn operator_token(user: &str, token: &str) -> CreateToken {
    let caller = Caller { user: user.to_owned(), role: Role::Operator };
    CreateToken { hash: Digest::of(token.as_bytes()), caller, lifetime: None, invitation: None }
}

/// The folder that holds a cluster's other folders.
#[derive(Debug, Clone)]
pub struct ClusterFolder(pub PathBuf);

impl ClusterFolder {
    pub fn ca(&self) -> PathBuf {
        self.0.join("ca.pem")
    }

    pub fn controllers(&self) -> PathBuf {
        self.0.join("controllers")
    }

    pub fn nodes(&self) -> PathBuf {
        self.0.join("nodes")
    }

    fn secret(&self, name: &str) -> PathBuf {
        self.0.join("secrets").join(name)
    }

    pub fn is_founded(&self) -> bool {
        self.0.join(ENDPOINTS).exists()
    }

    /// The founders' API addresses.
    pub fn endpoints(&self) -> anyhow::Result<Vec<String>> {
        Ok(read(&self.0.join(ENDPOINTS))?.split_whitespace().map(Into::into).collect())
    }

    pub fn operator_token(&self) -> anyhow::Result<String> {
        Ok(read(&self.secret("operator.token"))?.trim().to_owned())
    }

    /// Whether an interrupted run has begun here.
    pub fn is_begun(&self) -> bool {
        self.secret(ORIGIN).exists()
    }

    /// Whether the cluster here was made from these choices, or from this backup.
    pub fn has_origin(&self, origin: &str) -> bool {
        read(&self.secret(ORIGIN)).is_ok_and(|own| own == origin)
    }

    /// `token` becomes the first operator's.
    pub fn found(&self, founders: &[Founder], founding: &Founding, token: &str) -> anyhow::Result<()> {
        ensure!([1, 3, 5].contains(&founders.len()), "a new cluster has 1, 3 or 5 controllers, not {}", founders.len());
        let cluster_id = hex::encode(rand::random::<[u8; 8]>());
        let found = founding.command(&cluster_id, token);
        State::default().apply(1, Time(0), [rackem_state::Command::Found(found.clone())]).results.remove(0)?;
        let founders: Vec<_> = (1..).zip(founders).collect();
        let keyring = Keyring::from(Authority::create(&cluster_id)?);
        self.lay_out(&founders, &keyring, token, &founding.origin(), |store, identity, members| {
            let (founders, found) = (Some(members.to_wire()), found.to_wire());
            Store::create(
                store,
                &pb::Identity { cluster_id: cluster_id.clone(), epoch: 1, founders, found, ..identity },
            )
        })
    }

    /// What `lay_out` refuses before it writes anything.
    pub(super) fn check_lay_out(&self, founders: &[(u64, &Founder)]) -> anyhow::Result<()> {
        ensure!((1..=MAX_CONTROLLERS).contains(&founders.len()), "a cluster has 1 to {MAX_CONTROLLERS} controllers");
        let is_free = !self.is_founded() && (self.is_begun() || !self.controllers().exists());
        ensure!(is_free, "{} holds a cluster already", self.0.display());
        for (i, (_, founder)) in founders.iter().enumerate() {
            let clash = founders[..i]
                .iter()
                .find(|(_, other)| other.name == founder.name || other.api_address() == founder.api_address());
            ensure!(clash.is_none(), "controller {} repeats the name or the address of another", founder.name);
        }
        Ok(())
    }

    /// Writes everything. `make_store` is given a store's folder, its controller's id and name, and all of the members.
    pub(super) fn lay_out(
        &self,
        founders: &[(u64, &Founder)],
        keyring: &Keyring,
        token: &str,
        origin: &str,
        mut make_store: impl FnMut(&Path, pb::Identity, &Membership) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        self.check_lay_out(founders)?;
        fs::create_dir_all(&self.0).with_context(|| format!("cannot create {}", self.0.display()))?;
        private_folder(&self.secret(""))?;
        replace(&self.secret(ORIGIN), Survive::PowerCut, origin.as_bytes())?;
        clear(&self.controllers())?;
        let authority = keyring.issuing();
        authority.save(&self.secret(""))?;
        replace(&self.secret("operator.token"), Survive::PowerCut, format!("{token}\n").as_bytes())?;
        replace(&self.ca(), Survive::PowerCut, authority.certificate.as_bytes())?;
        fs::set_permissions(self.ca(), std::os::unix::fs::PermissionsExt::from_mode(0o644))?;

        let members: BTreeMap<_, _> = founders.iter().map(|(id, founder)| (*id, founder.member())).collect();
        let members = Membership::new(vec![members.keys().copied().collect()], members)?;
        let staging = self.0.join(STAGING);
        clear(&staging)?;
        for &(controller_id, founder) in founders {
            let (name, folder) = (founder.name.to_string(), staging.join(founder.name.as_str()));
            keyring.create_controller(&folder, &name, &founder.host)?;
            Settings { listen: founder.listen, addresses: Default::default(), notify: Default::default(), oidc: None }
                .save(&folder)?;
            make_store(
                &folder.join(store::FOLDER),
                pb::Identity { controller_id, name, ..Default::default() },
                &members,
            )?;
        }
        rename(&staging, &self.controllers())?;
        let endpoints: String = founders.iter().map(|(_, founder)| founder.api_address() + "\n").collect();
        Ok(replace(&self.0.join(ENDPOINTS), Survive::PowerCut, endpoints.as_bytes())?)
    }

    pub(super) fn has_ca_key(&self) -> bool {
        self.secret("ca.key").exists()
    }

    /// Removes the stores and the CA's key that a failed `lay_out` of this origin has written. It can then be run again.
    /// If the folder `had_ca_key` before, the key stays.
    pub(super) fn abandon(&self, origin: &str, had_ca_key: bool) -> anyhow::Result<()> {
        if self.is_founded() || !self.has_origin(origin) {
            return Ok(());
        }
        clear(&self.0.join(STAGING))?;
        clear(&self.controllers())?;
        let written: &[&str] = if had_ca_key { &["ca.key.new"] } else { &["ca.key", "ca.key.new"] };
        for file in written.iter().map(|name| self.secret(name)) {
            if file.exists() {
                fs::remove_file(&file).with_context(|| format!("cannot remove {}", file.display()))?;
            }
        }
        Ok(())
    }

    /// Gives each node that lacks one a folder with its certificate, and renews those that have expired.
    pub fn certify_nodes(&self, nodes: &[NodeName]) -> anyhow::Result<()> {
        let authority = Authority::load(&self.secret(""))?;
        for node in nodes {
            let folder = self.nodes().join(node.as_str());
            let file = folder.join("cert.pem");
            if !file.exists() {
                authority.node(node)?.save(&folder)?;
            } else if let Some(revived) = authority.revive(read(&file)?.as_bytes())? {
                replace(&file, Survive::PowerCut, revived.as_bytes())?;
            }
        }
        Ok(())
    }
}

fn read(path: &Path) -> anyhow::Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}
